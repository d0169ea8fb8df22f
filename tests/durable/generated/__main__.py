"""Checks the seeds from FIRST to LAST, and prints those that fail."""

import argparse
import sys
from collections import Counter
from pathlib import Path

from .workers import trials


def checkout(text):
    if not Path(text, "crewai_py").is_dir():
        raise argparse.ArgumentTypeError(f"{text} has no folder crewai_py")
    return Path(text).absolute()


def main():
    parser = argparse.ArgumentParser("python -m tests.durable.generated", description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--on", type=checkout, help="the checkout to test, if not this one")
    parser.add_argument("--first-on", type=checkout, help="a checkout for the first attempts")
    parser.add_argument("--jobs", type=int, default=8, help="seeds at once")
    parser.add_argument("--brief", action="store_true", help="print no programs or histories")
    given = parser.parse_args()
    seeds = range(given.first, given.last + 1)
    failed, faults, endings = 0, Counter(), Counter()
    for trial in trials(seeds, given.on, given.first_on, given.jobs):
        faults.update(trial.faults.keys())
        endings.update(outcome.ending for _, outcome in trial.log)
        if trial.faults:
            failed += 1
            brief = f"Seed {trial.seed}: {', '.join(trial.faults)}; edits: {trial.edits()}"
            print(brief if given.brief else trial, flush=True)
    print("Attempts:", ", ".join(f"{count} {ending}" for ending, count in endings.most_common()))
    print(f"{failed} of {len(seeds)} seeds failed.")
    for kind, count in faults.most_common():
        print(f"{count:6} {kind}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
