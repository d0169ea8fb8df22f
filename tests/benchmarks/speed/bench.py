"""Starts the server, and takes each measurement in a process of its own."""

import contextlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent.absolute()
REPLY_MS = 200
OPEN_FILES = 8192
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
    at_once: bool = True


class Bench:
    def __init__(self, port, folder):
        self.port, self.folder = port, folder

    def measure(self, contender, what, *counts, reply_ms=0):
        """Each in an empty folder and environment. Only compiled bytecode is kept between them."""
        url = f"http://127.0.0.1:{self.port}/{reply_ms}/v1"
        command = [contender.python, HERE / "measure.py", contender.job, what, url]
        with tempfile.TemporaryDirectory(dir=self.folder) as home:
            paths = {"PYTHONPATH": str(HERE.parents[2]), "PYTHONPYCACHEPREFIX": self.folder}
            env = {"PATH": os.environ["PATH"], "HOME": home, **paths, **TELEMETRY_OFF}
            printed = subprocess.check_output(
                [*command, *map(str, counts)], cwd=home, env=env, stdin=subprocess.DEVNULL
            )
        return json.loads(printed.rpartition(b"\nfigures")[2].split(b"\n")[0])

    def start(self, contender):
        started = time.time()
        return self.measure(contender, "first") - started

    def compare(self, contenders, rounds, runs):
        """The contenders take turns, so that a change in the machine's load hits them alike."""
        figures = {each: [[], [], [], []] for each in contenders}
        for each in contenders:
            self.start(each)  # Compiles the bytecode.
        for turn in range(rounds):
            print(f"Round {turn + 1} of {rounds}", file=sys.stderr)
            for each, (start, cpu, wall, memory) in figures.items():
                start += [self.start(each) for _ in range(1 if each.is_peer else 3)]
                cpu.append(self.measure(each, "in_turn", runs // 10 if each.is_peer else runs))
                if each.at_once and not (each.is_peer and turn):
                    seconds, peak = self.measure(each, "at_once", runs, reply_ms=REPLY_MS)
                    wall.append(seconds)
                    memory.append(peak)
        return {
            each: [statistics.median(column) if column else None for column in columns]
            for each, columns in figures.items()
        }

    def growth(self, contender, sizes, rounds):
        """A smaller run is repeated, so that each size is measured over as many items."""
        turns = [
            [self.measure(contender, "per_item", size, max(sizes) // size) for size in sizes]
            for _ in range(rounds)
        ]
        return map(statistics.median, zip(*turns, strict=True))

    def profile(self, contender, runs):
        self.start(contender)
        return {
            "in turn": self.measure(contender, "shares_in_turn", runs * 3),
            "at once": self.measure(contender, "shares_at_once", runs, reply_ms=REPLY_MS),
        }


@contextlib.contextmanager
def bench():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([sys.executable, HERE / "server.py"], **pipes) as server,
    ):
        yield Bench(int(server.stdout.readline()), folder)
