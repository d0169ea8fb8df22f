"""What a run costs, beside no library at all and beside others. See docs/performance.md."""

import argparse
import os
import platform
import subprocess
import sys
from pathlib import Path

from tests.benchmarks.speed.bench import Contender, bench

FLOOR = Contender("Floor", "with_nothing.job")
OURS = {
    "async": Contender("crewai_py", "with_crewai_py.job"),
    "fresh": Contender("crewai_py, a new crew for each run", "with_crewai_py.fresh"),
    "blocking": Contender(
        "crewai_py, blocking `kickoff`", "with_crewai_py.blocking", at_once=False
    ),
    "journal": Contender("crewai_py, SQLite journal", "with_crewai_py.journalled"),
}
PEERS = {"agno": "agno", "crewai": "CrewAI"}
GROWTH = {"tasks": ("with_crewai_py.chain", 1), "tokens": ("with_crewai_py.stream", 100)}
"""Each with its job, and how many of it stand for one of `--runs`."""
NAMES = [*OURS, *PEERS, *GROWTH]


def peer(package, python):
    python = str(Path(python).absolute())  # Not resolved, which would leave its environment.
    ask = "import importlib.metadata as m, platform; "
    ask += f"print(m.version({package!r}), platform.python_version())"
    version, its_python = subprocess.check_output([python, "-c", ask], text=True).split()
    if its_python != platform.python_version():
        sys.exit(f"{python} is Python {its_python}. Use {platform.python_version()} for all.")
    return Contender(f"{PEERS[package]} {version}", f"with_{package}.job", python, is_peer=True)


def contenders(given):
    peers = {name: getattr(given, name) for name in PEERS if name in given.only}
    known = OURS | {name: peer(name, python) for name, python in peers.items() if python}
    return [
        each._replace(at_once=each.at_once and name not in given.not_at_once)
        for name, each in known.items()
        if name in given.only
    ]


def print_comparison(figures, runs):
    print(f"| | Start to first answer | CPU a run | {runs:,} runs at once | Their memory |")
    print("|---|---|---|---|---|")
    units = [(1, "{:.2f} s"), (1e3, "{:.2f} ms"), (1, "{:.2f} s"), (1e-6, "{:.0f} MB")]
    for contender, row in figures.items():
        cells = [
            form.format(figure * scale) + f" ({figure / least:.1f}×)" * (contender != FLOOR)
            if figure
            else ""
            for figure, least, (scale, form) in zip(row, figures[FLOOR], units, strict=True)
        ]
        print(f"| {contender.title} | {' | '.join(cells)} |")
    print(flush=True)


def print_growth(machine, items, given):
    job, scale = GROWTH[items]
    few, many = given.runs * scale // 10, given.runs * scale
    small, large = machine.growth(Contender(items, job), (few, many), given.rounds)
    print(
        f"- In a run of {few:,} {items} each takes {small * 1e6:.0f} µs of CPU, "
        f"and in one of {many:,}, {large * 1e6:.0f} µs.",
        flush=True,
    )


def arguments():
    parser = argparse.ArgumentParser("python3 -m tests.benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--agno", metavar="PYTHON", help="an interpreter that has agno and openai")
    add("--crewai", metavar="PYTHON", help="an interpreter that has crewai")
    names = {"nargs": "+", "choices": NAMES, "metavar": "NAME"}
    add("--only", **names, default=NAMES, help=f"beside the floor; of {', '.join(NAMES)}")
    add("--not-at-once", **names, default=[], help="leave out the last two columns for these")
    add("--rounds", type=int, default=5, help="each figure is the median of these (5)")
    add("--runs", type=int, default=1000, help="in turn, and at once (1000)")
    add("--profile", action="store_true", help="print where crewai_py's time goes instead")
    given = parser.parse_args()
    if given.runs < 10 or given.rounds < 1:
        parser.error("it needs at least 10 runs and one round")
    for name in PEERS:
        if given.only is not NAMES and name in given.only and not getattr(given, name):
            parser.error(f"--only {name} needs --{name} PYTHON")
    return given


def main():
    given = arguments()
    chosen = contenders(given)
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores\n", flush=True)
    with bench() as machine:
        if given.profile:
            for each in filter(lambda each: not each.is_peer and each.at_once, chosen):
                for how, shares in machine.profile(each, given.runs).items():
                    print(f"- {each.title}, {how}: {shares}", flush=True)
            return
        if chosen:
            figures = machine.compare([FLOOR, *chosen], given.rounds, given.runs)
            print_comparison(figures, given.runs)
        for items in filter(GROWTH.get, given.only):
            print_growth(machine, items, given)


if __name__ == "__main__":
    main()
