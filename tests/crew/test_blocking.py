"""Blocking calls work from anywhere, and plain functions run where users expect."""

import asyncio
import contextlib
import contextvars
import os
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from crewai_py import Agent, Crew, LimitExceeded, Limits, RunCancelled, RunPaused, Task, ToolContext
from crewai_py.journal import SQLiteJournal
from crewai_py.testing import MockLLM, ToolCall
from tests.support.crews import crew_of
from tests.support.shared import ROOT

tenant = contextvars.ContextVar("tenant")


def using(function, **crew):
    """A crew that calls `function` once and answers with its result."""
    llm = MockLLM(
        lambda r: r.messages[-1].content if r.messages[-1].answers else ToolCall(function.__name__),
        native_tools=True,
    )
    return crew_of(llm, [function], **crew)


def test_plain_functions_run_on_the_calling_thread_with_no_loop_in_sight():
    heard = set()

    def count(ctx: ToolContext):
        with pytest.raises(RuntimeError):
            asyncio.get_running_loop()  # Django's ORM refuses to work where there is one.
        return ctx.deps.execute("select 7").fetchone()[0]

    def guardrail(output, context):
        return context.deps.execute("select 1").fetchone() == (1,)

    crew = using(count, guardrails=[guardrail], on_event=lambda _: heard.add(threading.get_ident()))
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        assert crew.kickoff(deps=db).raw == "7"
    assert heard == {threading.get_ident()}


def test_under_a_deadline_they_run_on_a_daemon_worker_with_the_callers_context():
    def where():
        return f"{threading.current_thread().daemon} {tenant.get()}"

    tenant.set("acme")
    assert using(where, limits=Limits(seconds=60)).kickoff().raw == "True acme"
    assert asyncio.run(using(where).kickoff_async()).raw == "True acme"
    assert using(where).kickoff().raw == "False acme"


def test_fault_26_kickoff_and_async_tools_work_from_plain_code_and_a_running_loop():
    async def inner():
        await asyncio.sleep(0)
        return "deep"

    async def outer():
        return using(inner).kickoff().raw  # It blocks the loop that the outer run is on.

    async def main():
        return using(outer).kickoff().raw, (await using(outer).kickoff_async()).raw

    assert using(outer).kickoff().raw == "deep"
    assert asyncio.run(main()) == ("deep", "deep")


def test_a_crew_kicked_off_in_a_tool_joins_the_run_unless_it_has_a_run_id():
    inner = Agent("Inner", llm=MockLLM(lambda _: "hi"))

    def ask(ctx: ToolContext):
        return [inner.kickoff("a").run_id == ctx.run_id, inner.kickoff("b", run_id="own").run_id]

    result = using(ask).kickoff()
    assert result.raw == '[true, "own"]'
    assert result.usage_by_agent["Inner"].successful_requests == 1


def test_a_limit_latches_even_when_a_tool_swallows_it():
    inner = MockLLM(lambda _: "hi")

    def greedy():
        for _ in range(5):
            with contextlib.suppress(LimitExceeded):
                Agent("Inner", llm=inner).kickoff("more")
        return "all fine"

    greedy_crew = using(greedy, limits=Limits(model_calls=3))
    greedy_crew.agents[0].tools[0].result_as_answer = True
    with pytest.raises(LimitExceeded, match="model_calls=3"):
        greedy_crew.kickoff()
    assert len(inner.requests) == 2


def echoing_crew():
    async def echo(request):
        await asyncio.sleep(0.001)
        return " ".join(word for word in request.text.split() if word.startswith("#"))

    agent = Agent("A", llm=MockLLM(echo))
    return Crew([agent], [Task("{word} " + "{pad}", async_execution=True), Task("Repeat.")])


def check_isolated(results):
    for n, result in enumerate(results):
        assert [output.raw for output in result.tasks_output] == [f"#{n}", f"## #{n}"]
        assert result.token_usage.prompt_tokens - n == results[0].token_usage.prompt_tokens
    assert len({result.run_id for result in results}) == len(results)


@pytest.mark.slow
def test_one_crew_serves_200_runs_at_once_and_none_sees_anothers_text_or_usage():
    crew = echoing_crew()
    rows = [{"word": f"#{n}", "pad": "x " * n} for n in range(200)]

    async def all_at_once():
        return await asyncio.gather(*map(crew.kickoff_async, rows))

    check_isolated(asyncio.run(all_at_once()))
    with ThreadPoolExecutor(200) as pool:
        check_isolated(list(pool.map(crew.kickoff, rows)))


def run_python(code, **env):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_can_kick_off_after_its_parent_did():
    code = """
import os
from tests.support.model_server import model_server
from crewai_py import Agent
with model_server(["parent", "child", "parent again"]) as server:
    agent = Agent("A", llm=server.llm())
    print(agent.kickoff("Hi"), flush=True)
    if os.fork() == 0:
        print(agent.kickoff("Hi"), flush=True)
        os._exit(0)
    os.wait()
    print(agent.kickoff("Hi"), server.http.connections)
"""
    assert run_python(code).stdout.decode().splitlines() == ["parent", "child", "parent again 2"]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("meanwhile", ["prints", "is in the mock", "waits for a rate limit"])
def test_a_worker_that_is_forked_beside_a_busy_thread_can_kick_off(meanwhile):
    code = """
import io, os, signal, sys, threading, time
from crewai_py import Agent, RateLimit
from crewai_py.testing import MockLLM

parent, busy = os.getpid(), threading.Event()

def linger(doing):
    if doing == os.environ["MEANWHILE"] and os.getpid() == parent and not busy.is_set():
        busy.set()
        time.sleep(0.2)

class Terminal(io.RawIOBase):
    def writable(self):
        return True
    def write(self, data):
        linger("prints")
        return len(data)

class Requests(list):
    def append(self, request):
        linger("is in the mock")

llm = MockLLM(lambda request: "Done.")
llm.requests = Requests()
agent = Agent("A", llm=llm, verbose=True, max_rpm=RateLimit(1, seconds=0.2))
sys.stderr = io.TextIOWrapper(io.BufferedWriter(Terminal()))
threading.Thread(target=lambda: (agent.kickoff("1"), busy.set(), agent.kickoff("2"))).start()
busy.wait()
time.sleep(0.05)
if os.fork() == 0:
    signal.alarm(10)
    print(agent.kickoff("3"), flush=True)
    os._exit(0)
os.wait()
"""
    assert run_python(code, MEANWHILE=meanwhile).stdout.strip() == b"Done."


@pytest.mark.slow
def test_fault_36_verbose_on_a_cp1252_console_never_raises():
    code = """
from crewai_py import Agent
from crewai_py.testing import MockLLM
import sys
sys.stderr.reconfigure(encoding="cp1252", errors="strict")
Agent("Žena 京都", llm=MockLLM(["café 🍁"]), verbose=True).kickoff("紅葉?")
"""
    assert "café ?" in run_python(code).stderr.decode("cp1252")


@pytest.mark.slow
def test_fault_37_importing_everything_needs_no_package_and_has_no_effect():
    code = """
import sys, os, pkgutil, importlib, threading
before = set(sys.modules)
def forbid(event, args):
    writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
    assert not (writes or event.startswith(("socket.", "subprocess."))), (event, args)
sys.addaudithook(forbid)
import crewai_py
assert "asyncio" not in set(sys.modules) - before
for module in pkgutil.walk_packages(crewai_py.__path__, "crewai_py."):
    if not module.name.startswith("crewai_py.compat."):  # It uses a project's pydantic, if any.
        importlib.import_module(module.name)
assert threading.active_count() == 1
loaded = {name.split(".")[0] for name in set(sys.modules) - before if name[0] != "_"}
print(loaded - sys.stdlib_module_names)
"""
    assert run_python(code, PYTHONDONTWRITEBYTECODE="1").stdout.strip() == b"{'crewai_py'}"


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="it needs POSIX signals")
def test_ctrl_c_stops_a_blocking_kickoff_inside_asyncio_run():
    code = """
import asyncio, os, signal
from crewai_py import Agent
from crewai_py.testing import MockLLM

async def hang(request):
    os.kill(os.getpid(), signal.SIGINT)
    await asyncio.sleep(600)

async def main():
    Agent("A", llm=MockLLM(hang)).kickoff("Go.")

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    asyncio.run(main())
except KeyboardInterrupt:
    print("stopped")
"""
    assert run_python(code).stdout.strip() == b"stopped"


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("handed_over", [False, True])
def test_ctrl_c_as_a_run_is_handed_to_its_loop_ends_it(handed_over, streamed, monkeypatch):
    hand_over, loops, go = asyncio.BaseEventLoop.call_soon_threadsafe, [], asyncio.Event()

    def interrupted(loop, *args, **keywords):
        monkeypatch.undo()
        loops.append(loop)
        if handed_over:
            hand_over(loop, *args, **keywords)
        raise KeyboardInterrupt

    async def other_tasks():
        return asyncio.all_tasks() - {asyncio.current_task()}

    async def hang(request):
        await go.wait()

    crew = crew_of(MockLLM(hang))
    monkeypatch.setattr(asyncio.BaseEventLoop, "call_soon_threadsafe", interrupted)
    with pytest.raises(KeyboardInterrupt):
        list(crew.kickoff_stream()) if streamed else crew.kickoff()
    assert asyncio.run_coroutine_threadsafe(other_tasks(), loops[0]).result(10) == set()


@pytest.mark.parametrize("raised_in", ["tool", "guardrail"])
def test_a_keyboard_interrupt_on_a_worker_cancels_that_run_and_no_other(raised_in):
    def convert():
        if raised_in == "tool":
            raise KeyboardInterrupt

    def check(output):
        raise KeyboardInterrupt

    async def both():
        runs = using(convert, guardrails=[check]), crew_of(["Fine."])
        gathered = asyncio.gather(*(run.kickoff_async() for run in runs), return_exceptions=True)
        return await asyncio.wait_for(gathered, 20)

    stopped, other = asyncio.run(both())
    assert isinstance(stopped, RunCancelled)
    assert "raised KeyboardInterrupt" in str(stopped)
    assert other.raw == "Fine."


def test_a_tool_that_raised_keyboard_interrupt_on_a_worker_is_in_doubt(tmp_path):
    def convert():
        raise KeyboardInterrupt

    with SQLiteJournal(tmp_path / "runs.db") as journal:
        crew = using(convert, journal=journal, limits=Limits(seconds=20))
        with pytest.raises(RunCancelled):
            crew.kickoff(run_id="r")
        with pytest.raises(RunPaused) as paused:
            crew.kickoff(run_id="r")
    assert [each.kind for each in paused.value.pending] == ["in_doubt"]
