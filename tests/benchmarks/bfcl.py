"""Whether a model makes the right calls, on cases of the Berkeley Function Calling Leaderboard.

python3 -m tests.benchmarks.bfcl [--model ollama/smol] [--each 10] [--tune] [--journal FILE]

It compares an agent on default settings with one plain request that has native tools. The first
ten cases of each kind are for reporting, and --tune takes those after them.
"""

import argparse
import contextlib
import json
import re
from collections import defaultdict
from functools import partial

from crewai_py import LLM, Agent, Flow, Tool
from crewai_py.evals import Case, Comparison, evaluate
from crewai_py.flow import start
from crewai_py.journal import SQLiteJournal
from crewai_py.llm import Message, Request, ToolSpec
from tests.benchmarks.small_model.__main__ import PERSONA
from tests.support.shared import SHARED

REPORTED = 10


def cases(each, *, tune=False):
    by_kind = defaultdict(list)
    with (SHARED / "data/bfcl/cases.jsonl").open(encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            case = Case({"message": row["question"]}, row["calls"], name=row["id"], metadata=row)
            by_kind[row["kind"]].append(case)
    parts = (
        each_kind[REPORTED:] if tune else each_kind[:REPORTED] for each_kind in by_kind.values()
    )
    return [case for part in parts for case in part[:each]]


class Stub(Tool):
    """The cases have no results, so every call just succeeds."""

    def run(self, **arguments):
        return "Done."


def agent(llm, case):
    tools = [
        Stub(name=each["name"], description=each["description"], args_schema=each["parameters"])
        for each in case.metadata["tools"]
    ]
    return Agent(**PERSONA, llm=llm, tools=tools, max_iter=10, on_max_iter="accept")


def plain_request(llm, case):
    class PlainRequest(Flow):
        @start()
        async def ask(self):
            tools = [ToolSpec(**each) for each in case.metadata["tools"]]
            reply = await llm.complete(
                Request([Message("user", self.state["message"])], tools=tools)
            )
            return [[call.name, call.arguments] for call in reply.tool_calls]

    return PlainRequest


def right_calls(output, case):
    """Those that ran are the expected ones, in any order and with none to spare."""
    ran = [[each.tool, each.arguments] for each in output.tool_traces if not each.failed]
    calls = output.value if isinstance(output.value, list) else ran
    was_tried = output.tool_traces and not case.expected
    return not was_tried and _pair_up(calls, case.expected), json.dumps(calls)


def _pair_up(calls, expected):
    if not calls or len(calls) != len(expected):
        return len(calls) == len(expected)
    (name, arguments), *rest = calls
    return any(
        name == each["name"]
        and _fits(arguments, each["accepted"])
        and _pair_up(rest, expected[:at] + expected[at + 1 :])
        for at, each in enumerate(expected)
    )


def _fits(value, accepted):
    """`accepted` is one value, in which a dict maps each key to a list of such values."""
    if isinstance(accepted, dict):
        return (
            isinstance(value, dict)
            and value.keys() <= accepted.keys()
            and all(
                any(_fits(value[key], one) for one in choices) if key in value else "" in choices
                for key, choices in accepted.items()
            )
        )
    if isinstance(accepted, list):
        is_as_long = isinstance(value, list) and len(value) == len(accepted)
        return is_as_long and all(map(_fits, value, accepted))
    if isinstance(accepted, str) and isinstance(value, str):
        return _bare(value) == _bare(accepted)
    return value == accepted and isinstance(value, bool) == isinstance(accepted, bool)


def _bare(text):
    return re.sub(r"[ ,./\-_*^]", "", text).lower()


def measure(llm, cases, **options):
    """One after the other, since taking turns would empty a local server's cache of the prompt."""
    options = {"checks": right_calls, "concurrency": 1} | options
    reports = {
        make.__name__: evaluate(partial(make, llm), cases, run_id=make.__name__, **options)
        for make in (plain_request, agent)
    }
    return Comparison(reports)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ollama/smol")
    parser.add_argument("--each", type=int, default=REPORTED, help="cases of each kind")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--concurrency", type=int, default=1, help="for a server with more slots")
    parser.add_argument("--journal", help="a file to resume from; delete it after a change")
    parser.add_argument("--page", help="a file for the HTML page")
    given = parser.parse_args()
    with SQLiteJournal(given.journal) if given.journal else contextlib.nullcontext() as journal:
        chosen = cases(given.each, tune=given.tune)
        options = {"journal": journal, "concurrency": given.concurrency, "progress": True}
        comparison = measure(LLM(given.model), chosen, **options)
    print(comparison)
    for name, report in comparison.items():
        passes = defaultdict(list)
        for each in report.results:
            passes[each.case.metadata["kind"]].append(each.passed)
        print(name, *(f"  {kind}: {sum(x)} of {len(x)}" for kind, x in passes.items()), sep="\n")
    if given.page:
        comparison.save(given.page)


if __name__ == "__main__":
    main()
