"""Projects with a `crew.jsonc`, and the reader of their files."""

import json
import sys
from pathlib import Path
from random import Random

import pytest
from crewai.project import load_agent, load_crew, load_crew_and_kickoff
from crewai.project.crew_loader import load_crew_from_definition
from crewai.project.json_loader import JSONProjectError, parse_jsonc, validate_crew_project

from crewai_py.testing import ToolCall
from tests.compat.helpers import script, told

WRITER = {"role": "{topic} writer", "goal": "Write", "backstory": "Plain."}
NOTE = {
    "name": "note",
    "description": "On {topic}.",
    "expected_output": "A note.",
    "agent": "writer",
}
CREW = """{
  // Each has a file in agents/.
  "agents": ["writer",], /* "critic" */
  "tasks": [
    {"name": "note", "description": "On {topic} // é, ]", "expected_output": "A note.",
     "agent": "writer"},
  ],
  "inputs": {"topic": "tea"},
}"""


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")


def project(folder="desk", writer=None, tasks=(NOTE,), **keys):
    write(f"{folder}/agents/writer.jsonc", WRITER | (writer or {}))
    crew = {"agents": ["writer"], "tasks": tasks, "inputs": {"topic": "tea"}} | keys
    write(f"{folder}/crew.jsonc", crew)
    return Path(folder, "crew.jsonc")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_project_loads_however_it_was_saved(encoding, newline):
    path = project(
        writer={"settings": {"max_iter": 3}, "llm": {"model": "m", "provider": "ollama"}}
    )
    path.write_text(CREW, encoding, newline=newline)
    crew, inputs = load_crew(path)
    assert (crew.tasks[0].description, inputs) == ("On {topic} // é, ]", {"topic": "tea"})
    assert crew.tasks[0].agent is crew.agents[0] and crew.agents[0].max_iter == 3
    assert crew.agents[0].llm.provider == "ollama"


def test_references_types_context_and_input_files():
    write("desk/brief.txt", "Be brief.")
    write(
        "desk/parts/code.py",
        "from crewai_py.testing import MockLLM\n"
        "llm = MockLLM(['First.', 'Second.'])\n"
        "def is_first(output): return output.raw == 'First.'\n"
        "def louder(inputs): return {'topic': inputs['topic'].upper()}\n"
        "def shout(result): return [request.text for request in llm.requests]\n",
    )
    second = NOTE | {"name": "more", "type": "ConditionalTask", "context": ["note"]}
    path = project(
        writer={"llm": {"python": "parts.code.llm"}},
        tasks=[
            NOTE | {"input_files": {"brief": "brief.txt"}},
            second | {"condition": {"python": "parts.code.is_first"}},
        ],
        before_kickoff_callbacks=[{"python": "parts.code.louder"}],
        after_kickoff_callbacks=[{"python": "parts.code.shout"}],
    )
    before = list(sys.path)
    first, second = load_crew_and_kickoff(path, {"topic": "figs"})
    assert "On FIGS." in first and "Be brief." in first and "First." in second
    assert sys.path == before


def test_two_projects_with_modules_of_one_name_each_get_their_own():
    for name in ("one", "two"):
        write(f"{name}/shared/texts.py", f"def goal(step): return {name!r}")
        project(name, {"step_callback": {"python": "shared.texts.goal"}})
    agents = [load_agent(f"{name}/agents/writer.jsonc") for name in ("one", "two", "one")]
    assert [each.step_callback(None) for each in agents] == ["one", "two", "one"]


def test_tools_by_name_by_import_and_from_the_tools_folder():
    write(
        "desk/tools/stock.py",
        "from crewai.tools import BaseTool\n"
        "from crewai_tools import FileReadTool\n"
        "class Stock(BaseTool):\n"
        "    name: str = 'stock'\n"
        "    description: str = 'Units in stock.'\n"
        "    def _run(self, product: str): return 7\n",
    )
    names = ["custom:stock", "FileReadTool", "directory_read", "crewai_tools:FileWriterTool"]
    crew, inputs = load_crew(project(writer={"tools": names}))
    kinds = [type(each).__name__ for each in crew.agents[0].tools]
    assert kinds == ["Stock", "FileReadTool", "DirectoryReadTool", "FileWriterTool"]
    crew.agents[0].llm = script(ToolCall("stock", {"product": "tea"}), "Seven.")
    assert told(crew.kickoff(inputs)) == ["7"]


def test_a_manager_is_no_member_and_a_crew_can_be_given_inline():
    agents = [WRITER | {"name": "writer"}, {"boss": WRITER | {"role": "Boss"}}]
    keys = {"process": "hierarchical", "manager_agent": "boss"}
    crew, inputs = load_crew_from_definition({"agents": agents, "tasks": [NOTE]} | keys)
    assert (len(crew.agents), crew.manager_agent.role, inputs) == (1, "Boss", {})


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"writer": {"goal": None}}, r"writer.jsonc: missing required field 'goal'"),
        ({"writer": {"tools": "FileReadTool"}}, "'tools' must be a list"),
        ({"writer": {"tools": ["Absent"]}}, "Unknown tool 'Absent'"),
        ({"writer": {"tools": ["custom:absent"]}}, "Put its class in"),
        ({"writer": {"tools": ["custom:../x"]}}, "Invalid custom tool name"),
        ({"writer": {"type": "Robot"}}, '"type" must be Agent'),
        ({"writer": {"max_iter": "many"}}, "writer.jsonc: .*max_iter"),
        ({"task_callback": {"python": "json.dumps"}}, "in the project root"),
        ({"task_callback": {"python": "dumps"}}, "module.attribute"),
        ({"tasks": [NOTE | {"agent": "writter"}]}, r"tasks\[0\].*Did you mean 'writer'"),
        ({"tasks": [NOTE | {"context": ["note"]}]}, "no task above it"),
        ({"tasks": [NOTE | {"input_files": {"a": "../a.txt"}}]}, "outside the project root"),
        ({"tasks": ["note"]}, "expected a JSON object"),
        ({"agents": [3]}, "3 is not the name"),
        ({"id": "1"}, "runtime-only"),
    ],
)
def test_a_mistake_names_its_file_and_cause(keys, cause):
    with pytest.raises(JSONProjectError, match=cause):
        load_crew(project(**keys))


def test_validation_reports_every_fault_and_runs_no_code():
    write("desk/tools/mine.py", "raise SystemExit")
    writer = {"tools": ["custom:mine"], "step_callback": {"python": "tools.mine.step"}}
    assert validate_crew_project(project(writer=writer)).agent_names == ["writer"]
    with pytest.raises(JSONProjectError) as caught:
        validate_crew_project(project(writer={"role": None}, tasks=[{"description": "x"}]))
    assert len(caught.value.errors) == 2
    with pytest.raises(FileNotFoundError, match=r"critic\.jsonc"):
        load_crew(project(agents=["critic"]))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('/* a\nb */ {"a": 1\n "b": 2}', "line 3, column 2"),
        ("{}\n/* a", "line 2, column 1: This comment has no closing"),
        ("[" * 100_000, "maximum depth of 64"),
        ('"\\' * 100_000, "line 1"),
        ("// Nothing yet.", "but the text ends"),
        ("{\u201ca\u201d: 1}", "double quotes, at '\u201c'"),
        ("1" * 5000, "digits"),
    ],
    ids=range(7),
)
def test_bad_json_is_refused_with_its_place(text, cause):
    with pytest.raises(JSONProjectError, match=cause):
        parse_jsonc(text)


PIECES = ['"', "\\", "//", "/*", "*", "/", ",", "]", "}", "[", " ", "é", "a", ",]", "\u2028"]


def words(random):
    return "".join(random.choices(PIECES, k=random.randrange(6)))


def gap(random):
    block = words(random).replace("*/", "* /")
    return random.choice(["", " ", "\n", f"//{words(random)}\n", f"/*{block}\n*/", "/**/"])


def generated(random, depth=0):
    """A value, and a way to write it."""
    if depth == 3 or random.random() < 0.3:
        value = random.choice([None, True, -1.5, 7, words(random), words(random) + "*/"])
        return value, gap(random) + json.dumps(value, ensure_ascii=False) + gap(random)
    items = {words(random): generated(random, depth + 1) for _ in range(random.randrange(4))}
    end = ("," if items and random.random() < 0.5 else "") + gap(random)
    if random.random() < 0.5:
        return [v for v, _ in items.values()], f"[{','.join(t for _, t in items.values())}{end}]"
    pairs = (f"{gap(random)}{json.dumps(key)}:{text}" for key, (_, text) in items.items())
    return {key: value for key, (value, _) in items.items()}, f"{{{','.join(pairs)}{end}}}"


def test_comments_and_trailing_commas_change_nothing_and_damage_is_refused():
    for seed in range(1000):
        random = Random(seed)
        value, text = generated(random)
        assert parse_jsonc(text) == value, seed
        at = random.randrange(len(text))
        try:
            parse_jsonc(text[:at] + random.choice(PIECES) + text[at + 1 :])
        except JSONProjectError as error:
            assert "line" in str(error), seed
