"""What a run costs, beside no library at all and beside others. See docs/performance.md.

python3 -m tests.benchmarks.speed [--crewai PYTHON] [--agno PYTHON] [--quick]
"""

import argparse
import contextlib
import os
import platform
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent.absolute()
REPLY_MS = 200
TELEMETRY_OFF = {
    "AGNO_TELEMETRY": "false",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_TRACKING": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "OTEL_SDK_DISABLED": "true",
}


class Contender(NamedTuple):
    title: str
    job: str
    python: str = sys.executable
    is_peer: bool = False
    """It takes so long that it does a tenth of the runs in turn, and the runs at once only once."""


OURS = [
    Contender("Floor", "with_nothing.job"),
    Contender("crewai_py", "with_crewai_py.job"),
    Contender("crewai_py, a new crew for each run", "with_crewai_py.fresh"),
    Contender("crewai_py, blocking `kickoff`", "with_crewai_py.blocking"),
    Contender("crewai_py, SQLite journal", "with_crewai_py.journalled"),
]


def peer(title, package, python):
    ask = f"import importlib.metadata as m; print(m.version({package!r}))"
    version = subprocess.check_output([python, "-c", ask], text=True).strip()
    return Contender(f"{title} {version}", f"with_{package}.job", python, is_peer=True)


class Bench:
    def __init__(self, port, folder):
        self.port, self.folder = port, folder

    def measure(self, contender, what, count=1, reply_ms=0):
        """Each in an empty folder and environment. Only compiled bytecode is kept between them."""
        url = f"http://127.0.0.1:{self.port}/{reply_ms}/v1"
        command = [contender.python, HERE / "measure.py", contender.job, what, url, str(count)]
        with tempfile.TemporaryDirectory(dir=self.folder) as home:
            paths = {"PYTHONPATH": str(HERE.parents[2]), "PYTHONPYCACHEPREFIX": self.folder}
            env = {"PATH": os.environ["PATH"], "HOME": home, **paths, **TELEMETRY_OFF}
            printed = subprocess.check_output(
                command, cwd=home, env=env, stdin=subprocess.DEVNULL, text=True
            )
        return [float(each) for each in printed.rpartition("\nfigures")[2].split("\n")[0].split()]

    def start(self, contender):
        started = time.time()
        return self.measure(contender, "first")[0] - started

    def compare(self, contenders, rounds, runs):
        """The contenders take turns, so that a change in the machine's load hits them alike."""
        figures = defaultdict(lambda: [[], [], [], []])
        for each in contenders:
            self.start(each)  # Compiles the bytecode.
        for turn in range(rounds):
            for each in contenders:
                start, cpu, wall, memory = figures[each]
                start += [self.start(each) for _ in range(1 if each.is_peer else 3)]
                cpu += self.measure(each, "in_turn", runs // 10 if each.is_peer else runs)
                if not (each.job.endswith("blocking") or (each.is_peer and turn)):
                    seconds, peak = self.measure(each, "at_once", runs, REPLY_MS)
                    wall.append(seconds)
                    memory.append(peak)
        return {
            each: [statistics.median(column) if column else None for column in columns]
            for each, columns in figures.items()
        }

    def growth(self, job, sizes, rounds):
        ours = Contender("", f"with_crewai_py.{job}")
        turns = [[self.measure(ours, "per_item", n)[0] for n in sizes] for _ in range(rounds)]
        return zip(sizes, map(statistics.median, zip(*turns, strict=True)), strict=True)


@contextlib.contextmanager
def bench():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([sys.executable, HERE / "server.py"], **pipes) as server,
    ):
        yield Bench(int(server.stdout.readline()), folder)


def print_comparison(figures, runs):
    print(f"| | Start to first answer | CPU a run | {runs:,} runs at once | Their memory |")
    print("|---|---|---|---|---|")
    units = [(1, "{:.2f} s"), (1e3, "{:.2f} ms"), (1, "{:.2f} s"), (1e-6, "{:.0f} MB")]
    floor = figures[OURS[0]]
    for contender, row in figures.items():
        cells = [
            f"{form.format(figure * scale)} ({figure / least:.1f}×)" if figure else ""
            for figure, least, (scale, form) in zip(row, floor, units, strict=True)
        ]
        print(f"| {contender.title} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crewai", metavar="PYTHON", help="an interpreter that has crewai")
    parser.add_argument("--agno", metavar="PYTHON", help="an interpreter that has agno and openai")
    parser.add_argument("--rounds", type=int, default=5, help="each figure is the median of these")
    parser.add_argument("--quick", action="store_true", help="one round at a tenth of the size")
    given = parser.parse_args()
    rounds, runs = (1, 100) if given.quick else (given.rounds, 1000)
    peers = [("agno", "agno", given.agno), ("CrewAI", "crewai", given.crewai)]
    others = [peer(title, name, Path(python).absolute()) for title, name, python in peers if python]
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, 8192), hard), hard))
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores\n", flush=True)
    with bench() as machine:
        print_comparison(machine.compare(OURS + others, rounds, runs), runs)
        print("\n| One run of | CPU for each |\n|---|---|")
        for job, items, most in (("chain", "tasks", runs), ("stream", "tokens", runs * 100)):
            for size, seconds in machine.growth(job, (most // 10, most), rounds):
                print(f"| {size:,} {items} | {seconds * 1e6:.1f} µs |", flush=True)


if __name__ == "__main__":
    main()
