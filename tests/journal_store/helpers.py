"""A shop whose refunds over 100 need approval, and processes to run it in."""

import json
import pickle
import subprocess
import sys
import time

import pytest

from crewai_py import Agent, Crew, CrewError, ModelError, RunPaused, Task, tool
from crewai_py.testing import MockLLM, ToolCall
from tests.support.shared import ROOT

LEASE = 3


def clerk(on_refund=lambda amount: None):
    """Refunds on "refund N", fails on "fail", and otherwise repeats what it is told."""

    @tool(requires_approval=lambda arguments: arguments["amount"] > 100)
    def refund(amount: int) -> str:
        """Give money back."""
        on_refund(amount)
        return f"refunded {amount}"

    def reply(request):
        last = request.messages[-1]
        said = last.content.split("\n")[0]
        if last.role == "user" and said.startswith("refund "):
            return ToolCall("refund", {"amount": int(said.split()[1])})
        return ModelError("Down.") if said == "fail" else f"Done: {said}"

    return Agent("Clerk", llm=MockLLM(reply, native_tools=True), tools=[refund])


def shop(journal, on_refund=lambda amount: None, **options):
    return Crew([clerk(on_refund)], [Task("{say}")], journal=journal, **options)


def say(journal, text, run_id=None, **options):
    return shop(journal).kickoff({"say": text}, run_id=run_id, **options)


def pause(journal, run_id="r", **options):
    with pytest.raises(RunPaused) as paused:
        say(journal, "refund 500", run_id, **options)
    return paused.value.pending[0]


def ids(runs):
    return [run.run_id for run in runs]


def outcome(function, *args, **keywords):
    """What it returns, or the library's error."""
    try:
        return function(*args, **keywords)
    except CrewError as error:
        return error


def tell(value):
    """In a child: send a value to the test."""
    print(json.dumps(value), flush=True)


def wait_for_go(value="ready"):
    """In a child: say `value`, and wait until the test lets it go on."""
    tell(value)
    input()


def hang(value):
    """In a child: say `value`, and wait to be killed."""
    tell(value)
    time.sleep(60)


_CHILD = """
import pickle, sys
function, args = pickle.loads(bytes.fromhex(sys.argv[1]))
function(*args)
"""


class Child:
    def __init__(self, function, *args):
        command = [sys.executable, "-c", _CHILD, pickle.dumps((function, args)).hex()]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, text=True)

    def hear(self):
        return json.loads(self.process.stdout.readline())

    def go(self):
        print(file=self.process.stdin, flush=True)

    def close(self):
        """With SIGKILL, if it is still running."""
        with self.process:
            self.process.kill()


def start_together(children):
    assert [child.hear() for child in children] == ["ready"] * len(children)
    for child in children:
        child.go()


def short_leased(journal):
    """The same journal, for a child that is to be killed."""
    settings = journal.__getstate__()
    return type(journal)(**settings | {"lease_seconds": LEASE}) if "name" in settings else journal


def kill(child, journal):
    """And wait until its claims have ended, which on a server takes a lease."""
    child.close()
    until(lambda: not journal.runs(status="running"))


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
