"""The event bus, and what a run sends on it."""

import asyncio
import json
from unittest import mock

import pytest
from crewai import LLM, events
from crewai.events import BaseEventListener, Depends, crewai_event_bus
from crewai.hooks import HookAborted, InterceptionPoint, on
from crewai.knowledge.source.string_knowledge_source import StringKnowledgeSource
from crewai.state.runtime import RuntimeState
from crewai.tools import tool

from crewai_py import ConfigError
from crewai_py.testing import ToolCall
from tests.compat.helpers import agent, crew, run, script, task
from tests.compat.test_hooks import say, saying
from tests.support.model_server import KEY, model_server


def kinds_of(base):
    return [kind for each in base.__subclasses__() for kind in (each, *kinds_of(each))]


class Everything(BaseEventListener):
    def setup_listeners(self, bus):
        self.heard = []
        for kind in kinds_of(events.BaseEvent):
            bus.on(kind)(lambda source, event: self.heard.append((source, event)))

    @property
    def types(self):
        return [event.type for _, event in self.heard if not event.type.startswith("llm")]

    def first(self, kind):
        return next(pair for pair in self.heard if isinstance(pair[1], kind))


def test_a_listener_hears_a_run():
    listener, team = Everything(), crew(task(agent(saying("hi", ""), tools=[say])), name="Team")
    result = team.kickoff({"a": 1})
    assert listener.types == [
        "crew_kickoff_started",
        "task_started",
        "agent_execution_started",
        *("tool_usage_started", "tool_usage_finished", "tool_usage_started", "tool_usage_error"),
        "tool_failure_detected",
        "agent_execution_completed",
        "task_completed",
        "crew_kickoff_completed",
    ]
    source, ended = listener.first(events.CrewKickoffCompletedEvent)
    assert (source, ended.crew_name, ended.output) == (team, "Team", result)
    source, done = listener.first(events.TaskCompletedEvent)
    assert (source, done.output.raw) == (team.tasks[0], "Done.")
    _, used = listener.first(events.ToolUsageFinishedEvent)
    assert (used.tool_args, used.output, used.agent_role) == ({"word": "hi"}, "hi", "Clerk")
    assert listener.first(events.LLMCallCompletedEvent)[1].messages[0]["role"] == "system"


def test_a_nested_crew_is_heard_once_and_a_failure_too():
    @tool
    def ask():
        """Ask another crew."""
        return run(script(ConfigError("Down."))).raw

    listener = Everything()
    run(script(ToolCall("ask"), "Done."), tools=[ask])
    counted = ("task_started", "task_failed", "crew_kickoff_failed", "task_completed")
    assert [listener.types.count(each) for each in counted] == [2, 1, 1, 1]


def test_a_handler_that_raises_is_logged_and_an_unknown_event_warns(caplog):
    crewai_event_bus.on(events.TaskStartedEvent)(lambda source, event: 1 / 0)
    assert run(script("Hi.")).raw == "Hi." and "ZeroDivisionError" in caplog.text
    with pytest.warns(UserWarning, match="A2APollingStartedEvent is never sent"):
        crewai_event_bus.on(events.A2APollingStartedEvent)(print)


def test_a_handler_may_take_the_runtime_state_as_a_third_argument():
    heard, on_task = [], crewai_event_bus.on(events.TaskCompletedEvent)
    on_task(lambda source, event, state: heard.append((event.output.raw, state)))
    on_task(lambda source, event, tag="own": heard.append(tag))
    run(script("Done."))
    assert heard == [("Done.", mock.ANY), "own"] and isinstance(heard[0][1], RuntimeState)


def test_a_models_events_come_in_order_and_say_who_asks():
    listener = Everything()
    with model_server(["One two."]) as server:
        llm = LLM("openai/x", base_url=server.url, api_key=KEY, stream=True, temperature=0.5)
        one = task(agent(llm))
        crew(one).kickoff()
    heard = [event for _, event in listener.heard]
    assert list(dict.fromkeys(each.type for each in heard))[2:7] == [
        "agent_execution_started",
        "llm_call_started",
        "llm_stream_chunk",
        "llm_call_completed",
        "agent_execution_completed",
    ]
    own = [each for each in heard if each.type.startswith("llm")]
    who = {(each.call_id, each.agent_id, each.task_id) for each in own}
    assert who == {(own[0].call_id, str(one.agent.id), str(one.id))}
    assert "Do it." in own[0].messages[1]["content"] and own[0].temperature == 0.5
    assert (own[-1].response, own[-1].usage["total_tokens"]) == ("One two.", 15)
    assert KEY not in json.dumps([each.to_json() for each in heard])


def test_a_direct_call_is_heard_once_in_a_run_and_outside():
    listener = Everything()
    with model_server(["A.", "B."]) as server:
        llm = LLM("x", base_url=server.url)
        llm.call("One.")
        run(
            script(ToolCall("ask"), "Done."),
            tools=[tool("ask", description="Ask.")(lambda: llm.call("Two."))],
        )
    ends = [e.response for s, e in listener.heard if s is llm and e.type == "llm_call_completed"]
    assert ends == ["A.", "B."]


def test_a_guardrails_verdicts():
    def polite(output):
        return (True, output) if "please" in output.raw else (False, "Say please.")

    listener = Everything()
    crew(task(agent(script("Go.", "Go, please.")), guardrail=polite)).kickoff()
    ends = [e for _, e in listener.heard if e.type == "llm_guardrail_completed"]
    assert [(e.success, e.error, e.retry_count) for e in ends] == [
        (False, "Say please.", 0),
        (True, None, 1),
    ]
    assert listener.first(events.LLMGuardrailStartedEvent)[1].guardrail_name == "polite"


def test_memory_and_knowledge():
    listener, source = Everything(), StringKnowledgeSource(content="Bikes go in the yard.")
    who = agent(script("Bikes go outside.", "Still outside."))
    team = crew(task(who, "Where do bikes go?"), memory=True, knowledge_sources=[source])
    team.kickoff()
    assert listener.first(events.MemorySaveCompletedEvent)[1].value == "Bikes go outside."
    found = listener.first(events.KnowledgeRetrievalCompletedEvent)[1]
    assert found.query == "Where do bikes go?" and "the yard" in found.retrieved_knowledge
    listener.heard.clear()
    team.kickoff()
    assert "go outside" in listener.first(events.MemoryRetrievalCompletedEvent)[1].memory_content


def test_an_agents_own_kickoff():
    listener = Everything()
    agent(script("Hello.")).kickoff("Hi.")
    started, ended = (e for _, e in listener.heard if e.type.startswith("lite_agent"))
    assert (started.agent_info["role"], started.messages, ended.output) == (
        "Clerk",
        "Hi.",
        "Hello.",
    )


def test_a_hooks_abort_is_reported():
    @on(InterceptionPoint.PRE_TOOL_CALL)
    def refuse(context):
        raise HookAborted("Not today.")

    listener = Everything()
    run(saying("hi"), tools=[say])
    _, event = listener.first(events.HookDispatchedEvent)
    assert (event.outcome, event.abort_reason, event.abort_source) == (
        "aborted",
        "Not today.",
        "refuse",
    )
    assert "tool_failure_detected" not in listener.types


def test_a_projects_own_event_and_handlers_that_depend_on_others():
    class Paid(events.BaseEvent):
        type: str = "paid"
        amount: int = 0

    heard = []

    async def first(source, event):
        heard.append(event.amount)

    crewai_event_bus.on(Paid, depends_on=Depends(first))(lambda source, event: heard.append("then"))
    with pytest.raises(Exception, match="depends_on"):
        crewai_event_bus.validate_dependencies()
    crewai_event_bus.on(Paid)(first)
    crewai_event_bus.emit(None, Paid(amount=3)).result()
    asyncio.run(crewai_event_bus.aemit(None, Paid()))
    assert heard == [3, "then", 0]
