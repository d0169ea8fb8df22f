import asyncio
import json
import random
import threading
import time
from collections import defaultdict

import pytest

from crewai_py import (
    Agent,
    BaseLLM,
    ConfigError,
    Crew,
    GuardrailError,
    Hooks,
    RunCancelled,
    Task,
    tool,
)
from crewai_py.journal import SQLiteJournal
from crewai_py.llm import Delta, Reply
from crewai_py.testing import MockLLM, ToolCall
from tests.support.crews import both_modes, crew_of, spied_tools
from tests.support.model_server import APIS, cut_short, model_server
from tests.support.server import STALL, eventually

ADD = ToolCall("add", {"a": 1, "b": 2})


def on_screen(events):
    """What a browser would show for each task."""
    shown = defaultdict(str)
    for event in events:
        if event.type in ("token", "discard"):
            shown[event.task] = shown[event.task] + event.text if event.type == "token" else ""
    return dict(shown)


def texts(events, kind):
    return [event.text for event in events if event.type == kind]


async def read_async(stream):
    return [event async for event in stream]


@both_modes
@pytest.mark.parametrize("read", [list, lambda stream: asyncio.run(read_async(stream))])
def test_tokens_are_tagged_by_task_and_agent_with_tools_and_in_parallel(read, native):
    llm = MockLLM({"a": [ADD, "It is three."], "b": ["No tool needed here."]}, native)
    agents = [Agent(role, llm=llm, tools=spied_tools()[0]) for role in "AB"]
    stream = Crew(agents, [Task("x", name=n, async_execution=True) for n in "ab"]).kickoff_stream()
    events = read(stream)
    assert on_screen(events) == {"a": "It is three.", "b": "No tool needed here."}
    tokens = [(event.task, event.agent) for event in events if event.type == "token"]
    assert (len(tokens), set(tokens)) == (7, {("a", "A"), ("b", "B")})
    assert (events[-1].type, events[-1].output) == ("result", stream.result)


@pytest.mark.parametrize("api", APIS)
def test_a_retried_call_withdraws_what_it_had_sent(api):
    with model_server([cut_short("Half of"), "The whole answer."]) as server:
        events = list(crew_of(server.llm(api)).kickoff_stream())
    assert "".join(texts(events, "token")).startswith("Half")
    assert on_screen(events) == {"Task 1": "The whole answer."}


class Chopped(BaseLLM):
    """Streams its replies cut at random places."""

    def __init__(self, replies, rng):
        self.replies, self.rng = iter(replies), rng

    async def complete(self, request):
        text = rest = next(self.replies)
        while rest:
            size = self.rng.choice([1, 1, 2, 5, 40])
            await request.listener(Delta(rest[:size]))
            rest = rest[size:]
        return Reply(text)


@pytest.mark.slow
@pytest.mark.parametrize(
    "final",
    [
        "Thought: now I know.\nFinal Answer: {}",
        "<think>Final Answer: 9</think>\n**Thought:** so.\n**Final Answer:** {}\n",
        "<think>hm</think>\n\n{}",
        "{}",
    ],
)
def test_property_markup_and_reasoning_never_come_as_tokens_however_the_text_is_cut(final):
    answer = "The sum <b>is</b> 3.\n- Then [1] more\nActually, that is all."
    action = 'Thought: add them.\nAction: add\nAction Input: {"a": 1, "b": 2}\nFinal Answer: 9'
    for seed in range(40):
        llm = Chopped([action, final.format(answer)], random.Random(seed))
        events = list(crew_of(llm, spied_tools()[0]).kickoff_stream())
        assert "".join(texts(events, "token")) == answer
        assert len(texts(events, "token")) > 1
        assert "add them." in "".join(texts(events, "reasoning"))


def test_a_first_word_is_not_held_back():
    class Pausing(BaseLLM):
        async def complete(self, request):
            await request.listener(Delta("Hello"))
            await asyncio.sleep(60)

    with crew_of(Pausing()).kickoff_stream() as stream:
        assert next(event for event in stream if event.type == "token").text == "Hello"


@pytest.mark.parametrize("hold", [False, True])
def test_a_rejected_answer_is_discarded_or_never_shown(hold):
    task = {"guardrail": lambda output: output.raw != "bad one" and (True, output.raw.upper())}
    events = list(crew_of(["bad one", "good one"], task=task).kickoff_stream(hold=hold))
    assert on_screen(events) == {"Task 1": "GOOD ONE"}
    assert ("bad" in texts(events, "token")) != hold


def test_a_failed_run_ends_with_an_error_event_and_an_empty_screen():
    task = {"guardrail": lambda _: (False, "No."), "guardrail_max_retries": 0}
    stream = crew_of(["bad one"], task=task).kickoff_stream(run_id="r", hold=False)
    with pytest.raises(ConfigError, match="no result yet"):
        stream.result  # noqa: B018
    events = list(stream)
    assert on_screen(events) == {"Task 1": ""}
    assert (events[-1].type, events[-1].error, events[-1].run_id) == (
        "error",
        "GuardrailError",
        "r",
    )
    with pytest.raises(GuardrailError):
        stream.result  # noqa: B018


def test_text_that_a_hook_may_redact_is_not_streamed_before_it():
    crew = crew_of(["the secret"], hooks=Hooks(after_model=lambda reply: "the ***"))
    assert texts(crew.kickoff_stream(), "token") == ["the ***"]


def test_a_coworkers_words_are_not_the_answer():
    ask = ToolCall("delegate_to_coworker", {"coworker": "B", "request": "Go."})
    llm = MockLLM({"A": [ask, "Mine."], "B": ["Theirs."]}, native_tools=True)
    events = list(
        Crew([Agent("A", allow_delegation=True), Agent("B")], [Task("x")], llm=llm).kickoff_stream()
    )
    spoken = [(e.type, e.agent, e.text) for e in events if e.text]
    assert spoken == [("reasoning", "B", "Theirs."), ("token", "A", "Mine.")]


def test_every_event_is_one_sse_frame_of_json():
    agent = Agent("A", llm=MockLLM([ADD, {"text": "a\n\ndata: b"}]), tools=spied_tools()[0])
    frames = [event.to_sse() for event in agent.kickoff_stream("Hi", output_type=dict[str, str])]
    assert all(frame.count("\n") == 2 for frame in frames)
    last = [json.loads(frame.removeprefix("data: ")) for frame in frames][-1]
    assert last["output"]["value"] == {"text": "a\n\ndata: b"}
    assert "tool_traces" not in last["output"]


def test_the_buffer_is_bounded_so_a_slow_reader_slows_the_model():
    sent = []

    class Flood(BaseLLM):
        async def complete(self, request):
            for _ in range(3000):
                await request.listener(Delta("x"))
                sent.append(1)
            return Reply("x" * 3000)

    stream = crew_of(Flood()).kickoff_stream()
    next(stream)
    time.sleep(0.1)
    assert 0 < len(sent) < 300
    assert on_screen(stream) == {"Task 1": "x" * 3000}


def test_dropping_or_closing_a_stream_cancels_the_run():
    async def leave_async(crew):
        async with crew.kickoff_stream() as stream:
            async for event in stream:
                if event.type == "llm_call_started":
                    await asyncio.to_thread(eventually, lambda: len(server.requests) == 2)
                    break
        with pytest.raises(RunCancelled):
            stream.result  # noqa: B018

    with model_server([STALL, STALL]) as server:
        crew = crew_of(server.llm())
        for event in crew.kickoff_stream():
            if event.type == "llm_call_started":
                eventually(lambda: server.requests)
                break
        eventually(lambda: not server.http.open_connections)
        asyncio.run(leave_async(crew))
        eventually(lambda: not server.http.open_connections)


def test_a_stream_may_be_read_from_changing_threads_as_web_frameworks_do():
    stream, events = crew_of([ADD, "3"], spied_tools()[0]).kickoff_stream(), []
    while not events or events[-1].type != "result":
        thread = threading.Thread(target=lambda: events.append(next(stream)))
        thread.start()
        thread.join()
    assert events[-1].output.raw == "3"


@pytest.mark.parametrize("reply", ["Card 4111.", ToolCall("charge", {"card": "4111"})])
def test_a_paused_frame_holds_nothing_that_awaits_approval(reply, tmp_path):
    @tool(requires_approval=True)
    def charge(card: str) -> str:
        """Charge a card."""
        return "Charged."

    agent = Agent("Clerk", llm=MockLLM([reply]), tools=[charge])
    with SQLiteJournal(tmp_path / "runs.db") as journal:
        crew = Crew([agent], [Task("Bill.", human_input=True)], journal=journal)
        *_, last = crew.kickoff_stream(run_id="bill")
    [request], [sent] = last.pending, json.loads(last.to_json())["pending"]
    assert "4111" in f"{request.text} {request.arguments}"
    assert (sent["id"], sent["text"], sent["arguments"]) == (request.id, "", None)
