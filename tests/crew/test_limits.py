"""Budgets, deadlines and cancellation."""

import asyncio
import os
import signal
import subprocess
import sys
import threading

import pytest

from crewai_py import (
    Agent,
    CancelToken,
    Crew,
    LimitExceeded,
    Limits,
    RunCancelled,
    Task,
    ToolContext,
    Usage,
)
from crewai_py.llm import Fallback
from crewai_py.testing import MockLLM, Reply, ToolCall
from tests.support.crews import crew_of, spied_tools
from tests.support.model_server import model_server
from tests.support.server import STALL, eventually
from tests.support.shared import ROOT

ADD = ToolCall("add", {"a": 1, "b": 2})
PRICES = {"openai/mock": (2_000, 10_000, 1_000)}  # So a reply costs 0.08 + 0.06 + 0.1.


def costly(_):
    return Reply(tool_calls=[ADD], usage=Usage(100, 10, cached_prompt_tokens=60))


@pytest.mark.parametrize(
    ("limit", "model_calls", "tool_calls"),
    [
        ({"model_calls": 3}, 3, 3),
        ({"model_calls": 0}, 0, 0),
        ({"tool_calls": 2}, 3, 2),
        ({"tokens": 220}, 2, 2),
        ({"cost": 0.5}, 3, 3),
    ],
)
def test_each_limit_stops_the_run_and_names_itself(limit, model_calls, tool_calls):
    tools, calls = spied_tools()
    llm = MockLLM(costly, native_tools=True)
    with pytest.raises(LimitExceeded, match="Raise the limit") as caught:
        crew_of(llm, tools, limits=Limits(**limit, prices=PRICES), fail_fast=False).kickoff()
    assert (len(llm.requests), len(calls)) == (model_calls, tool_calls)
    assert caught.value.limit in limit
    assert caught.value.partial.token_usage.cost == pytest.approx(0.24 * model_calls)


def test_a_limit_is_exact_among_parallel_tasks_and_covers_delegates():
    ask = ToolCall("delegate_to_coworker", {"coworker": "B", "request": "Go."})
    llm = MockLLM(lambda request: ask if request.agent == "A" else "done")
    a = Agent("A", allow_delegation=True)
    tasks = [Task("x", agent=a, async_execution=True) for _ in range(6)]
    ended = []
    with pytest.raises(LimitExceeded):
        Crew(
            [a, Agent("B")], tasks, llm=llm, limits=Limits(model_calls=9), on_event=ended.append
        ).kickoff()
    assert sum(event.type == "llm_call_started" for event in ended) == 9


def test_an_answer_that_went_over_the_limit_is_kept_with_a_warning():
    result = crew_of([Reply("done", usage=Usage(90, 20))], limits=Limits(tokens=100)).kickoff()
    assert result.raw == "done"
    assert "over Limits(tokens=100), to 110" in result.warnings[0]


def test_a_fallback_is_priced_by_the_model_that_answered():
    from crewai_py import ModelError

    chain = Fallback(
        MockLLM([ModelError("Down.")], model="a"),
        MockLLM([Reply("x", usage=Usage(1, 0))], model="b"),
    )
    limits = Limits(cost=100, prices={"a": (1e6, 0), "b": (2e6, 0)})
    assert crew_of(chain, limits=limits).kickoff().token_usage.cost == 2


def by_limit(make, hung):
    with pytest.raises(LimitExceeded, match=r"seconds=0\.3"):
        make(limits=Limits(seconds=0.3)).kickoff()


def by_max_execution_time(make, hung):
    with pytest.raises(LimitExceeded, match="max_execution_time"):
        make(agent={"max_execution_time": 0.3}).kickoff()


def by_token(make, hung):
    token = CancelToken()
    threading.Thread(target=lambda: (eventually(hung), token.cancel("Enough."))).start()
    with pytest.raises(RunCancelled, match="Enough") as caught:
        make().kickoff(cancel=token)
    assert caught.value.partial.tasks_output == []


def by_cancelling_the_coroutine(make, hung):
    async def main():
        run = asyncio.create_task(make().kickoff_async())
        await asyncio.to_thread(eventually, hung)
        run.cancel()
        with pytest.raises(asyncio.CancelledError):
            await run

    asyncio.run(main())


def by_closing_the_stream(make, hung):
    stream = make().kickoff_stream()
    threading.Thread(target=lambda: (eventually(hung), stream.close())).start()
    assert list(stream)[-1].error == "RunCancelled"


INTERRUPTIONS = [
    by_limit,
    by_max_execution_time,
    by_token,
    by_cancelling_the_coroutine,
    by_closing_the_stream,
]


@pytest.mark.slow
@pytest.mark.parametrize("interrupt", INTERRUPTIONS)
def test_fault_15_a_hung_model_is_left_and_its_socket_closed(interrupt):
    with model_server([STALL]) as server:
        interrupt(lambda **options: crew_of(server.llm(), **options), lambda: server.requests)
        eventually(lambda: not server.http.open_connections)
    assert len(server.requests) == 1


@pytest.mark.slow
@pytest.mark.parametrize("interrupt", INTERRUPTIONS)
def test_fault_15_a_hung_tool_is_left_and_no_new_call_starts(interrupt):
    release, over, contexts, inner = threading.Event(), threading.Event(), [], MockLLM(["never"])

    def hang(ctx: ToolContext):
        contexts.append(ctx)
        release.wait()
        try:
            Agent("Late", llm=inner).kickoff("Anyone?")
        finally:
            over.set()

    llm = MockLLM([[ToolCall("hang"), ToolCall("hang")], "never"], native_tools=True)
    interrupt(lambda **options: crew_of(llm, [hang], **options), lambda: contexts)
    assert contexts[0].cancelled
    release.set()
    assert over.wait(5)
    assert (len(llm.requests), len(contexts), inner.requests) == (1, 1, [])


@pytest.mark.slow
def test_a_deadline_reaches_a_crew_nested_on_another_thread():
    with model_server([STALL]) as server:

        def nested():
            return Agent("Inner", llm=server.llm()).kickoff("Hi")

        with pytest.raises(LimitExceeded) as caught:
            crew_of([ToolCall("nested")], [nested], limits=Limits(seconds=0.3)).kickoff()
        eventually(lambda: not server.http.open_connections)
    assert "outcome is unknown" in caught.value.partial.warnings[0]


@pytest.mark.slow
def test_an_async_tool_that_ignores_cancellation_is_left_behind():
    async def stubborn(ctx: ToolContext):
        assert 0 < ctx.seconds_left <= 0.2
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            await asyncio.sleep(60)

    crew = crew_of([ToolCall("stubborn")], [stubborn], limits=Limits(seconds=0.2))
    with pytest.raises(LimitExceeded):
        asyncio.run(crew.kickoff_async())


def test_a_token_that_is_already_cancelled_starts_nothing():
    token = CancelToken()
    token.cancel()
    with pytest.raises(RunCancelled):
        crew_of([]).kickoff(cancel=token)


def test_one_agents_time_limit_fails_only_its_task():
    slow = Agent("Slow", llm=MockLLM(lambda _: asyncio.sleep(60)), max_execution_time=0.05)
    crew = Crew(
        [slow, Agent("Quick", llm=MockLLM(["ok"]))], [Task("1"), Task("2")], fail_fast=False
    )
    assert [output.status for output in crew.kickoff().tasks_output] == ["failed", "completed"]


CTRL_C = """
import signal, sys, time
from crewai_py import Agent, Crew, LLM, Task
signal.signal(signal.SIGINT, signal.default_int_handler)
def hang():
    print("hanging", flush=True)
    time.sleep(600)
agent = Agent("A", llm=LLM("openai/fake", base_url=sys.argv[1]), tools=[hang])
tasks = [Task("x", async_execution=True) for _ in range(int(sys.argv[2]))]
try:
    Crew([agent], [*tasks, Task("later")]).kickoff()
except KeyboardInterrupt:
    print("interrupted", flush=True)
    sys.stdin.read()
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
@pytest.mark.parametrize("tasks", [1, 2])
@pytest.mark.parametrize("step", [STALL, ToolCall("hang")], ids=["model", "tool"])
def test_ctrl_c_returns_at_once_and_the_process_can_exit(step, tasks):
    with model_server([step] * tasks) as server:
        command = [sys.executable, "-c", CTRL_C, f"{server.url}/v1", str(tasks)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(command, cwd=ROOT, **pipes) as child:
            eventually(lambda: len(server.requests) == tasks, 20)
            if step is not STALL:
                child.stdout.readline()
            child.send_signal(signal.SIGINT)
            assert any(b"interrupted" in line for line in child.stdout)
            if step is STALL:
                eventually(lambda: not server.http.open_connections)
            _, errors = child.communicate(timeout=20)
    assert (child.returncode, len(server.requests)) == (0, tasks)
    assert b"Traceback" not in errors


def test_a_token_limit_holds_on_a_model_that_reports_no_usage():
    class Wordy:
        def call(self, messages):
            return "word " * 500

    crew = Crew([Agent("A", llm=Wordy())], [Task("One."), Task("Two.")], limits=Limits(tokens=99))
    with pytest.raises(LimitExceeded) as stop:
        crew.kickoff()
    assert "estimated" in stop.value.partial.warnings[0]


def test_a_task_that_cannot_fit_the_window_is_a_warning():
    result = Agent("A", llm=MockLLM(["Done."], context_window=100)).kickoff("word " * 200)
    assert "too long for the model's context window" in result.warnings[0]
