"""Declaring a crew, and what a plain sequential run gives."""

import asyncio
import copy
import os
import pickle
import stat
from pathlib import Path

import pytest

from crewai_py import (
    Agent,
    ConfigError,
    Crew,
    CrewError,
    Limits,
    ModelError,
    Process,
    Prompts,
    Stage,
    Task,
    Usage,
)
from crewai_py.testing import MockLLM, Reply
from tests.support.crews import crew_of, spied_tools
from tests.support.model_server import model_server


def test_tasks_see_all_earlier_outputs_or_exactly_those_they_name():
    llm = MockLLM(["<one>", "<two>", "<three>", "<four>", "<five>"])
    first = Task("a")
    tasks = [first, Task("b", name="second"), Task("c"), Task("d", context=["second", first])]
    result = Crew([Agent("A", llm=llm)], [*tasks, Task("e", context=[])]).kickoff()
    seen = [[w for w in ("<one>", "<two>", "<three>") if w in r.text] for r in llm.requests]
    assert seen == [[], ["<one>"], ["<one>", "<two>"], ["<one>", "<two>"], []]
    assert result.raw == result.final == str(result) == "<five>"
    assert [output.name for output in result.tasks_output][:2] == ["Task 1", "second"]
    assert first.output.raw == "<one>"


def test_an_unassigned_task_goes_to_the_agent_at_its_position_or_the_last():
    crew = Crew([Agent("A"), Agent("B")], [Task("1"), Task("2"), Task("3")], llm=MockLLM(["x"] * 3))
    assert [output.agent for output in crew.kickoff().tasks_output] == ["A", "B", "B"]


def test_fault_30_only_names_are_filled_and_only_once():
    llm = MockLLM(["ok", "ok"])
    text = 'On {topic}, {my-n}: {"a": {"b": {my-n}}} {} {3} { x } {{kept}}'
    crew = Crew(tasks=[Task(text, "{topic}!", Agent("{topic} fan", "Love {topic}", llm=llm))])
    crew.kickoff({"topic": "{my-n} \\1", "my-n": 2})
    assert 'On {my-n} \\1, 2: {"a": {"b": 2}} {} {3} { x } {kept}' in llm.requests[0].text
    result = crew.kickoff({"topic": "bees", "my-n": 3})
    assert result.tasks_output[0].agent == "bees fan"
    assert "Love bees" in llm.requests[1].messages[0].content
    assert "Expected output: bees!" in llm.requests[1].text


@pytest.mark.parametrize("inputs", [None, {"topik": "bees"}])
def test_fault_30_a_missing_input_is_named_before_any_call(inputs):
    crew = Crew([Agent("A", llm=MockLLM([]))], [Task("First"), Task("About {topic}")])
    with pytest.raises(ConfigError, match=r"'Task 2' needs the input 'topic'.*Pass inputs="):
        crew.kickoff(inputs)


def agent():
    return Agent("A", llm=MockLLM([]))


def cycle():
    one, two = Task("1", async_execution=True), Task("2", async_execution=True)
    one.context, two.context = [two], [one]
    return Crew([agent()], [Task("0"), one, two])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Crew([agent(), Agent("B")], [Task("1"), Task("2")]), "'B' has no model.*llm="),
        (lambda: Crew([agent(), Agent("B", llm="openai/gpt-6-luna")], [Task("1")]), "API_KEY"),
        (lambda: Agent("A", backstroy="x"), "Did you mean 'backstory'"),
        (lambda: Task("x", ouput_file="x"), "Did you mean 'output_file'"),
        (lambda: Crew(task=[]), r"Crew\(\) has no keyword 'task'. Did you mean 'tasks'"),
        (lambda: Limits(token=1), "Did you mean 'tokens'"),
        (lambda: crew_of([]).kickoff(input={}), "Did you mean 'inputs'"),
        (lambda: agent().kickoff("Hi", output_typ=int), "Did you mean 'output_type'"),
        (lambda: crew_of([]).kickoff("bees"), "takes a dict"),
        (lambda: Agent(goal="x"), "role"),
        (lambda: Agent("A", tool_mode="text"), "'auto' or 'native' or 'react' or 'json'"),
        (lambda: Agent("A", llm=object()), r"call\(messages\)"),
        (lambda: Agent("A", max_iter=0), "1 or more"),
        (lambda: Task("x", agent="Clerk"), "Agent"),
        (lambda: Task(agent()), "not an Agent"),
        (lambda: Task("x", guardrail=lambda output, context, extra: True), "of one argument"),
        (lambda: Task("x", callback=lambda: None), r"callback=\) takes a function of one"),
        (lambda: crew_of([], task_callback=lambda: None), "of one argument"),
        (lambda: Task("x", output_type=dict, output_json=dict), "only one"),
        (lambda: Crew([agent()]), "nothing to do"),
        (lambda: Crew(tasks=[Task("x")]), "has no agent"),
        (lambda: Crew([Task("x")]), "list of Agent"),
        (lambda: Crew([agent()], [Task("x")] * 2), "twice"),
        (lambda: Crew([agent()], [Task("x", name="n"), Task("y", name="n")]), "named 'n'"),
        (lambda: Crew([agent()], [Task("x", context=[Task("stray")])]), "not a task of this crew"),
        (lambda: Crew([agent()], [Task("x", name="one"), Task("y", context=["on"])]), "mean 'one'"),
        (lambda: Crew([agent()], [Task("x", context=["Task 2"]), Task("y")]), "runs later"),
        (lambda: Crew([agent()], [Task("x", context=["Task 1"])]), "wait for each other"),
        (cycle, "Task 2 -> Task 3 -> Task 2"),
        (lambda: Crew([agent()], [Task("x")], process=Process.hierarchical), "manager_llm="),
        (lambda: Crew([agent()], [Task("x")], process="staged"), "stages="),
        (lambda: Crew([agent()], [Task("x")], stages=[Stage("s", [Task("y")])]), "none of the"),
        (lambda: Crew([agent()], [Task("x")], process="parallel"), "'sequential' or"),
        (lambda: Prompts(task="{descripton}"), "Did you mean 'description'"),
        (lambda: crew_of([], limits=Limits(cost=1)), "without a price for the model 'mock'"),
        (lambda: crew_of([], task={"images": ["nowhere.png"]}), "nowhere.png"),
    ],
)
def test_a_mistake_is_reported_before_any_model_call_with_the_fix(make, message):
    with pytest.raises(ConfigError, match=message):
        make().kickoff()  # Every mock here is unscripted, so a call would raise something else.


def test_an_agent_with_no_model_uses_the_one_that_the_environment_names(monkeypatch):
    with model_server(["Hello."]) as server:
        monkeypatch.setenv("MODEL", "ollama/fake")
        monkeypatch.setenv("OLLAMA_HOST", server.url)
        assert Agent("A").kickoff("Hi").raw == "Hello."


def test_an_agent_alone_answers_a_message_that_is_never_a_template():
    llm = MockLLM(["one", "2"])
    alone = Agent("{kind} expert", llm=llm)
    assert alone.kickoff("What is {x}?", inputs={"kind": "Maths"}).raw == "one"
    assert [m.content for m in llm.requests[0].messages] == [
        "You are Maths expert.",
        "What is {x}?",
    ]
    turns = [("user", "a"), ("assistant", "b"), ("user", "c")]
    messages = [{"role": role, "content": text} for role, text in turns]
    coroutine = alone.kickoff_async(messages, inputs={"kind": "x"}, response_format=int)
    assert asyncio.run(coroutine).value == 2
    assert [m.role for m in llm.requests[1].messages] == ["system", "user", "assistant", "user"]


def test_every_part_of_the_prompt_can_be_replaced():
    llm = MockLLM(["one", "", "two"])
    prompts = Prompts(
        task="{context}\n\nAUFGABE {description}", context_item="{output}!", empty="?"
    )
    writer = Agent("Autor", llm=llm, system_prompt="Du bist {role} in {city}.")
    Crew([writer], [Task("a"), Task("b")], prompts=prompts).kickoff({"city": "Wien"})
    assert llm.requests[-1].text == "Du bist Autor in Wien.\n\none!\n\nAUFGABE b\n\n?"


def test_fault_24_usage_is_the_sum_of_the_runs_own_replies():
    llm = MockLLM(lambda request: Reply("ok", usage=Usage(int(request.task), 1, 1)))
    one, two = Agent("A", llm=llm), Agent("B", llm=llm)
    tasks = [Task("x", "", who, name=name) for who, name in ((one, "10"), (two, "20"), (one, "40"))]
    crew = Crew(tasks=tasks)
    for result in (crew.kickoff(), crew.kickoff(), list(crew.kickoff_stream())[-1].output):
        assert result.token_usage == crew.usage_metrics == Usage(70, 3, 3, successful_requests=3)
        assert {k: u.prompt_tokens for k, u in result.usage_by_agent.items()} == {"A": 50, "B": 20}
        assert [usage.total_tokens for usage in result.usage_by_task.values()] == [11, 21, 41]


def test_an_error_carries_the_run_id_and_the_work_so_far_and_can_be_pickled():
    llm = MockLLM(["first", ModelError("Down.", reason="server", status=503)])
    with pytest.raises(ModelError) as caught:
        Crew([Agent("A", llm=llm)], [Task("1"), Task("2"), Task("3")]).kickoff(run_id="r")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.run_id, error.status, error.partial.raw) == ("r", 503, "first")
    assert "'Task 2'" in error.__notes__[0]


def test_a_crew_can_be_copied():
    crew = copy.deepcopy(
        Crew([Agent("A", llm="ollama/x", max_rpm=5)], [Task("x", output_type=int)])
    )
    crew.agents[0].llm = MockLLM(["1"])
    assert crew.kickoff().value == 1


def test_fault_36_an_output_file_is_private_utf8_in_a_folder_made_for_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    crew_of(["Žluťoučký 🍁\n2"], task={"output_file": "out/{name}.md"}).kickoff({"name": "a b"})
    (written,) = (tmp_path / "out").iterdir()
    assert (written.name, written.read_bytes()) == ("a b.md", "Žluťoučký 🍁\n2".encode())
    assert os.name == "nt" or stat.S_IMODE(written.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("out/{n}.md", "../x"),
        ("{n}.md", "/tmp/x"),
        ("out/{n}", "..\\x"),
        ("o/.{n}/x", "."),
        ("{n}", "\0"),
    ],
)
def test_an_inputs_text_cannot_lead_an_output_file_elsewhere(template, name, tmp_path):
    with pytest.raises(ConfigError, match="output file"):
        crew_of([], task={"output_file": template}, output_dir=tmp_path).kickoff({"n": name})


def test_a_path_input_may_choose_the_folder_unless_output_dir_forbids_it(tmp_path):
    task = {"output_file": "{folder}/x.md"}
    crew_of(["hi"], task=task).kickoff({"folder": tmp_path})
    assert (tmp_path / "x.md").read_text() == "hi"
    with pytest.raises(ConfigError, match="outside the crew's output_dir"):
        crew_of([], task=task, output_dir=tmp_path / "jail").kickoff({"folder": tmp_path})


@pytest.mark.parametrize("path", [".", "file/x.md"])
def test_an_unwritable_output_file_is_found_before_any_call(path, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="Choose another path"):
        crew_of([], task={"output_file": Path(path)}, output_dir=tmp_path).kickoff()


def test_an_answer_that_cannot_be_written_is_not_lost(tmp_path):
    def answer(_):
        (tmp_path / "x").mkdir()
        return "precious"

    with pytest.raises(CrewError, match="Cannot write") as caught:
        crew_of([answer], task={"output_file": tmp_path / "x"}).kickoff()
    (output,) = caught.value.partial.tasks_output
    assert (output.status, output.raw) == ("failed", "precious")


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda crew: setattr(crew.agents[0], "max_iter", 0), "max_iter"),
        (lambda crew: setattr(crew.agents[0], "max_iter", 25.0), "max_iter"),
        (lambda crew: crew.agents[0].tools.append("search"), "tools or functions"),
        (lambda crew: setattr(crew.agents[0].tools[0], "name", "add"), "two tools named"),
        (lambda crew: setattr(crew.tasks[0], "description", " "), "description"),
        (lambda crew: crew.tasks.append("Three."), "Task objects"),
        (lambda crew: crew.stages[0].tasks.pop(), "none of the crew's stages"),
    ],
)
def test_a_mistake_made_after_a_run_is_found_at_the_next(edit, complaint):
    agent = Agent("Clerk", llm=MockLLM(lambda _: "Done."), tools=spied_tools()[0], max_iter=25)
    tasks = [Task("One."), Task("Two.")]
    crew = Crew([agent], tasks, stages=[Stage("Both", tasks)])
    crew.kickoff()
    edit(crew)
    with pytest.raises(ConfigError, match=complaint):
        crew.kickoff()
