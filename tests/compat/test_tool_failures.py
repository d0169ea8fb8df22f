"""`ToolFailure`, and the policies for failed calls."""

import pytest
from crewai.events import ToolFailureDetectedEvent, ToolUsageFinishedEvent, crewai_event_bus
from crewai.tools import ToolExecutionFailedError, ToolFailure, tool

from crewai_py.testing import ToolCall
from tests.compat.helpers import agent, crew, run, script, task, told


@tool
def post(channel: str):
    """Post a message."""
    return ToolFailure(message="No such channel.", code="gone") if channel else 1 / 0


def posting(channel):
    return script(ToolCall("post", {"channel": channel}), "Done.")


def test_failures_are_told_recorded_and_sent():
    heard = []
    for kind in (ToolUsageFinishedEvent, ToolFailureDetectedEvent):
        crewai_event_bus.on(kind)(lambda source, event: heard.append(event.failure.code))
    calls = [ToolCall("post", {"channel": name}) for name in ("news", "")]
    result = run(script(*calls, ToolCall("post"), ToolCall("fax"), "Done."), tools=[post])
    assert told(result)[0] == "No such channel. (code: gone)" and result.has_tool_failures
    reasons = [each.failure.reason for each in result.tool_failures]
    assert reasons == ["tool_reported", "exception", "invalid_input", "unknown_tool"]
    assert result.tasks_output[0].tool_failures[0].tool_args == {"channel": "news"}
    assert heard == ["gone", "gone", "ZeroDivisionError", None, None]


@pytest.mark.parametrize("channel", ["news", ""])
def test_the_nearest_policy_holds(channel):
    with pytest.raises(ToolExecutionFailedError, match="'post' failed") as raised:
        crew(task(agent(posting(channel), tools=[post])), tool_failure_policy="raise").kickoff()
    assert raised.value.record.agent_role == "Clerk"
    who = agent(posting(channel), tools=[post], tool_failure_policy="raise")
    result = crew(task(who, tool_failure_policy="ignore")).kickoff()
    assert (result.raw, result.tool_failures) == ("Done.", [])


def test_an_agents_own_kickoff_has_its_failures():
    who = agent(posting("news"), tools=[post])
    assert who.kickoff("Post.").tool_failures == who.last_tool_failures != []


@pytest.mark.parametrize(("name", "reason"), [("post", "invalid_input"), ("fax", "unknown_tool")])
def test_a_refused_call_raises_too(name, reason):
    who = agent(script(ToolCall(name), "Done."), tools=[post], tool_failure_policy="raise")
    for kickoff in (crew(task(who)).kickoff, lambda: who.kickoff("Post.")):
        who.llm = script(ToolCall(name), "Done.")
        with pytest.raises(ToolExecutionFailedError) as raised:
            kickoff()
        assert (raised.value.record.failure.reason, len(who.llm.requests)) == (reason, 1)
