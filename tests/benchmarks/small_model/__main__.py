"""How many everyday jobs a small model solves. See docs/small-models.md.

python3 -m tests.benchmarks.small_model [--library crewai] [--model openai/smol] [NUMBER...]

For CrewAI, run it with a Python that has it.
"""

import argparse
import functools
import importlib
import os
import time
from collections import Counter

from tests.benchmarks.small_model import tools
from tests.benchmarks.small_model.jobs import JOBS
from tests.benchmarks.speed.bench import TELEMETRY_OFF

PERSONA = {"role": "Assistant", "goal": "Do what the user asks", "backstory": "You are careful."}
OLLAMA = "http://127.0.0.1:11434"


def attempt(solve, job):
    """Whether it was solved, and what happened."""
    called, story = [], []
    tools.STATE.clear()

    def watched(function):
        @functools.wraps(function)
        def call(*args, **kwargs):
            called.append(function.__name__)
            story.append(f"{function.__name__}{args or ''}{kwargs}")
            return function(*args, **kwargs)

        return call

    try:
        answer = solve(job, list(map(watched, job.tools)))
    except Exception as error:
        return False, [*story, repr(error)]
    return job.solved(answer, called), [*story, repr(answer)]


def solver(arguments):
    library = importlib.import_module(f"tests.benchmarks.small_model.with_{arguments.library}")
    model = {"model": arguments.model}
    if arguments.model.startswith("openai/"):
        model |= {"base_url": f"{OLLAMA}/v1", "api_key": "unused"}
    if "base_url" in model or arguments.library == "crewai":
        # Both go to /v1, where a temperature left unsaid is 1, and not the model's own.
        model["temperature"] = 0
    given = {"tool_mode": arguments.tool_mode, "max_iter": arguments.max_iter}
    options = {name: value for name, value in given.items() if value}
    return functools.partial(library.solve, persona=PERSONA, model=model, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", type=int, help="the jobs to run; all by default")
    parser.add_argument("--library", choices=["crewai_py", "crewai"], default="crewai_py")
    parser.add_argument("--model", default="ollama/smol")
    parser.add_argument("--tool-mode")
    parser.add_argument("--max-iter", type=int)
    arguments = parser.parse_args()
    os.environ |= TELEMETRY_OFF
    solve, tried, solved = solver(arguments), Counter(), Counter()
    for number in arguments.numbers or range(len(JOBS)):
        job, start = JOBS[number], time.monotonic()
        is_solved, story = attempt(solve, job)
        groups = [job.kind, "kept aside" if job.aside else "tuned on", "all"]
        tried.update(groups)
        solved.update(groups * is_solved)
        verdict = "solved" if is_solved else "FAILED"
        print(f"{number:2} {verdict} in {time.monotonic() - start:.0f} s: {job.description}")
        print(*(f"     {line[:200]}" for line in story), sep="\n", flush=True)
    for group in sorted(tried):
        print(f"{group}: {solved[group]} of {tried[group]}")


if __name__ == "__main__":
    main()
