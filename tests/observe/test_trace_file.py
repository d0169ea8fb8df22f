import json
import os
from datetime import UTC, datetime
from pathlib import Path

import pytest

from crewai_py import (
    Agent,
    ConfigError,
    Crew,
    CrewError,
    CrewOutput,
    Fact,
    Stage,
    Task,
    TaskOutput,
    ToolResult,
    Usage,
    tool,
)
from crewai_py.journal import SQLiteJournal
from crewai_py.llm import Reply, ToolCall
from crewai_py.observe import save_trace
from crewai_py.testing import MockLLM

SAMPLE = Path(__file__).with_name("trace-format-1.jsonl")


@tool
def look_up(name: str) -> ToolResult:
    """Find a company."""
    when = datetime(2026, 1, 2, tzinfo=UTC)
    fact = Fact("secret claim", "Registry", "https://example.com/1", collected_at=when)
    return ToolResult("secret result", facts=[fact])


def result_of(last):
    replies = [ToolCall("look_up", {"name": "secret"}), "secret é", last]
    replies = [
        Reply(each, usage=Usage(10, 2)) if isinstance(each, str) else each for each in replies
    ]
    replies[0] = Reply("", [replies[0]], usage=Usage(5, 1))
    agent = Agent("Clerk", llm=MockLLM(replies, native_tools=True), tools=[look_up])
    tasks = [Task("Find the secret.", name="find"), Task("Sum up.", name="sum")]
    return Crew([agent], tasks).kickoff(run_id="r1")


def lines_in(path):
    def timeless(fields):
        return {key: 0 if key.startswith("duration") else each for key, each in fields.items()}

    return [json.loads(line, object_hook=timeless) for line in path.read_text().splitlines()]


def test_a_trace_with_content_is_as_the_sample(tmp_path):
    save_trace(result_of("Done."), tmp_path / "new" / "t.jsonl", capture_content=True)
    assert lines_in(tmp_path / "new" / "t.jsonl") == lines_in(SAMPLE)


def test_by_default_it_has_no_content_and_is_private(tmp_path):
    path = tmp_path / "t.jsonl"
    save_trace([result_of("Done."), result_of("Done.")], str(path))
    assert "secret" not in path.read_text()
    assert [line["task"] for line in lines_in(path)] == ["find", "sum"] * 2
    assert lines_in(path)[0]["tools"] == [{"tool": "look_up", "failed": False, "duration": 0}]
    assert os.name == "nt" or path.stat().st_mode & 0o777 == 0o600


def test_a_failed_run_gives_the_tasks_that_completed(tmp_path):
    with pytest.raises(CrewError) as caught:
        result_of(ValueError())
    save_trace(caught.value.partial, tmp_path / "t.jsonl")
    assert [line["task"] for line in lines_in(tmp_path / "t.jsonl")] == ["find"]


def saved(result, tmp_path, **options):
    return lines_in(save_trace(result, tmp_path / "t.jsonl", capture_content=True, **options))


@pytest.mark.parametrize("staged", [False, True])
def test_each_line_has_its_wave_and_what_it_saw_also_when_restored(staged, tmp_path):
    agent = Agent("Clerk", llm=MockLLM({name: [name.upper()] for name in "abcde"}))
    contexts = {"a": ["c"], "b": None, "c": None, "skipped": None, "d": None, "e": []}
    tasks = [
        Task("Go.", name=name, agent=agent, context=context, async_execution=name < "d")
        for name, context in contexts.items()
    ]
    tasks[3].condition = lambda _: False
    stages = [Stage("first", tasks[:3]), *(Stage(each.name, [each]) for each in tasks[3:])]
    with SQLiteJournal(tmp_path / "runs.db") as journal:
        crew = Crew(journal=journal, **{"stages": stages} if staged else {"tasks": tasks})
        for result in crew.kickoff(run_id="r"), crew.kickoff(run_id="r"):
            lines = saved(result, tmp_path)
            assert [(each["task"], each["wave"], each["prompt"]["context"]) for each in lines] == [
                ("a", "2", "c:\nC"),
                ("b", "1", ""),
                ("c", "1", ""),
                ("d", "4", "a:\nA\n\nb:\nB\n\nc:\nC"),
                ("e", "5", ""),
            ]


def test_a_filter_chooses_the_lines(tmp_path):
    lines = saved(result_of("Done."), tmp_path, filter=lambda line: not line["tools"])
    assert [line["task"] for line in lines] == ["sum"]


def test_keys_are_masked_everywhere_and_nothing_is_cut(tmp_path):
    key, long = "sk-" + "a1" * 12, "word " * 1000

    @tool
    def log_in(form: dict) -> ToolResult:
        """Log in."""
        return ToolResult(key, facts=[Fact(key, "Shop", f"https://example.com/?key={key}")])

    form = {"password": "open sesame", "all": [{"api_key": 4711}, key, "swordfish"], "n": 3}
    replies = [ToolCall("log_in", {"form": form}), f"{key} \ud800 {long}", "Done."]
    agent = Agent("Clerk", llm=MockLLM(replies, native_tools=True), tools=[log_in])
    result = Crew([agent], [Task(f"Use {key}."), Task("Sum up.")]).kickoff()
    first, _ = lines = saved(result, tmp_path, redact=["swordfish"])
    assert key not in json.dumps(lines)
    mask = "[redacted]"
    hidden = {"password": mask, "all": [{"api_key": mask}, mask, mask], "n": 3}
    assert first["tools"][0]["args"] == {"form": hidden}
    assert first["output"] == f"{mask} \ud800 {long.strip()}"
    assert saved(result, tmp_path, redact=False)[0]["tools"][0]["args"] == {"form": form}
    assert key not in save_trace(result, tmp_path / "t.jsonl").read_text()


def test_a_result_made_by_hand_has_no_wave_and_a_bad_path_is_named(tmp_path):
    result = CrewOutput(tasks_output=[TaskOutput(name="a", description="Go.")])
    [line] = saved(result, tmp_path)
    assert ("wave" in line, line["prompt"]) == (False, {"description": "Go."})
    with pytest.raises(ConfigError, match="Cannot save to"):
        save_trace(result, tmp_path)


@pytest.mark.parametrize("wrong", ["an answer", None, [1]])
def test_what_is_no_result_is_refused_and_overwrites_nothing(wrong, tmp_path):
    with pytest.raises(ConfigError, match="CrewOutput"):
        save_trace(wrong, tmp_path / "t.jsonl")
    assert list(tmp_path.iterdir()) == []


def test_a_facts_url_loses_its_password_and_the_token_in_its_fragment(tmp_path):
    def look():
        return Fact("x", source_url="https://bob:hunter2@example.com/a/b#access_token=hunter2")

    result = Agent("Clerk", llm=MockLLM([ToolCall("look"), "Done."]), tools=[look]).kickoff("Look.")
    [fact] = json.loads(save_trace(result, tmp_path / "trace.jsonl").read_text())["facts"]
    assert fact["source_url"] == "https://bob:[redacted]@example.com/a/b#access_token=[redacted]"
