"""A durable batch that is killed twice. python3 -m tests.benchmarks.journal_batch [ROWS]"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from crewai_py import Agent, BaseLLM, Crew, Limits, Task, tool
from crewai_py.journal import Decision, SQLiteJournal
from crewai_py.testing import Reply, ToolCall

ROOT = Path(__file__).resolve().parents[2]


class Sender(BaseLLM):
    """Unlike `MockLLM`, it keeps no requests, so any growth in memory is the library's."""

    native_tools = True

    async def complete(self, request):
        last = request.messages[-1]
        if last.role == "tool":
            return Reply("Sent.")
        return Reply(tool_calls=[ToolCall("send", {"row": int(last.content.split()[1])})])


def work(folder, rows):
    """Prints its peak memory after each row."""
    import resource

    outbox = Path(folder, "outbox")

    @tool
    def send(row: int) -> str:
        """Not idempotent."""
        with outbox.open("a") as file:
            file.write(f"{row}\n")
        return "sent"

    def look_in_the_outbox(doubt):
        with outbox.open() as lines:
            return Decision(result="sent" if f"{doubt.arguments['row']}\n" in lines else None)

    def report(_):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(round(peak / (2**20 if sys.platform == "darwin" else 2**10), 1), flush=True)

    journal = SQLiteJournal(Path(folder, "runs.db"))
    agent = Agent("Sender", llm=Sender(), tools=[send])
    crew = Crew([agent], [Task("Send {row}")], journal=journal, reviewer=look_in_the_outbox)
    options = {"concurrency": 16, "keep": False, "limits": Limits(tool_calls=2 * rows)}
    crew.kickoff_for_each(({"row": n} for n in range(rows)), run_id="b", on_row=report, **options)


def run_killed_twice(folder, rows):
    program = f"from tests.benchmarks.journal_batch import work; work({str(folder)!r}, {rows})"
    started, memory = time.monotonic(), {}
    for kill_at in (rows // 3, 2 * rows // 3, None):
        command = [sys.executable, "-c", program]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as child:
            for done, line in enumerate(child.stdout, 1):
                if done in (kill_at, rows):
                    memory[done] = float(line)
                if done == kill_at:
                    child.kill()
                    break
    seconds = round(time.monotonic() - started, 1)
    sent = (folder / "outbox").read_text().split()
    with SQLiteJournal(folder / "runs.db") as journal:
        runs = journal.runs(batch="b", status="completed", limit=2 * rows)
    return {
        "rows completed": len(runs),
        "tools run": len(sent),
        "distinct": len(set(sent)),
        "model calls stored": sum(run.model_calls for run in runs),
        "peak MB of each process, by rows done": memory,
        "file MB": round(journal.path.stat().st_size / 2**20, 1),
        "seconds": seconds,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        rows = int(sys.argv[1]) if sys.argv[1:] else 20_000
        print(json.dumps(run_killed_twice(Path(name), rows), indent=1))
