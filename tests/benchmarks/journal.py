"""What a journal costs, and how that grows.

python3 -m tests.benchmarks.journal [postgres|redis ...]
"""

import asyncio
import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

from crewai_py import Agent, BaseLLM, Crew, RunPaused, Task, tool
from crewai_py.journal import SQLiteJournal
from crewai_py.testing import Reply, ToolCall
from tests.server.support import journal_at, new_place


@tool
def look_up(number: int) -> str:
    """Gives 200 characters."""
    return f"{number:200}"


class Caller(BaseLLM):
    """Calls the tool so many times, one a turn, and answers."""

    native_tools = True

    def __init__(self, calls):
        self.calls = calls

    async def complete(self, request):
        last = request.messages[-1]
        done = int(last.content) if last.role == "tool" else 0
        if done == self.calls:
            return Reply("Done.")
        return Reply(tool_calls=[ToolCall("look_up", {"number": done + 1})])


def crew_of(calls, journal, **task):
    agent = Agent("Clerk", llm=Caller(calls), tools=[look_up], max_iter=calls + 1)
    return Crew([agent], [Task("Look them up.", **task)], journal=journal)


def growth(path, calls):
    """The run pauses for a review at its very end, so a resume replays every call."""
    seconds = []
    with SQLiteJournal(path) as journal:
        crew = crew_of(calls, journal, human_input=True)
        for _ in range(10):
            started = time.process_time()
            with contextlib.suppress(RunPaused):
                crew.kickoff(run_id="r")
            seconds.append(time.process_time() - started)
        assert journal.run("r").tool_calls == calls
        stored = len(journal.export("r"))
    print(
        f"{calls:5} tool calls: entries {stored / 1024:.0f} KB, "
        f"file {path.stat().st_size / 1024:.0f} KB, "
        f"CPU for the first run {seconds[0] * 1000:.0f} ms, "
        f"for a resume {statistics.median(seconds[1:]) * 1000:.1f} ms"
    )


async def cost(journal, at_once, runs=1000):
    crew = crew_of(1, journal)
    await crew.kickoff_async()
    cpu, wall = time.process_time(), time.perf_counter()
    for _ in range(runs // at_once):
        await asyncio.gather(*(crew.kickoff_async() for _ in range(at_once)))
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    print(
        f"{type(journal).__name__ if journal else 'No journal'}, {at_once} at once: a run takes "
        f"{cpu / runs * 1000:.2f} ms of CPU and {wall / runs * 1000:.2f} ms in all"
    )


def on_a_server(kind):
    """It starts the server that `.ci/peers` installs, whose CPU time is not counted."""
    with journal_at(new_place(kind, None)) as journal:
        for at_once in (1, 50):
            asyncio.run(cost(journal, at_once))


def on_sqlite():
    with tempfile.TemporaryDirectory() as folder:
        for calls in (100, 1000):
            growth(Path(folder, f"{calls}.db"), calls)
        with SQLiteJournal(Path(folder, "cost.db")) as journal:
            for at_once in (1, 50):
                asyncio.run(cost(None, at_once))
                asyncio.run(cost(journal, at_once))


if __name__ == "__main__":
    for kind in sys.argv[1:] or ["sqlite"]:
        on_sqlite() if kind == "sqlite" else on_a_server(kind)
