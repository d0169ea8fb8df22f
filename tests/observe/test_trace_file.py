import json
import os
from datetime import UTC, datetime
from pathlib import Path

import pytest

from crewai_py import Agent, ConfigError, Crew, CrewError, Fact, Task, ToolResult, Usage, tool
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


@pytest.mark.parametrize("wrong", ["an answer", None, [1]])
def test_what_is_no_result_is_refused_and_overwrites_nothing(wrong, tmp_path):
    with pytest.raises(ConfigError, match="CrewOutput"):
        save_trace(wrong, tmp_path / "t.jsonl")
    assert list(tmp_path.iterdir()) == []
