"""A refund waits for approval, its process ends, and another process finishes it.

With no argument, it plays all three parts in a temporary folder. To play them yourself:

    python3 -m examples.refund start
    python3 -m examples.refund approve    # or: deny
    python3 -m examples.refund finish

Set MODEL to use a real model.
"""

import os
import subprocess
import sys
import tempfile

from crewai_py import Agent, Crew, RunPaused, Task, tool
from crewai_py.journal import SQLiteJournal
from crewai_py.testing import MockLLM, ToolCall

RUN_ID = "refund-A7"
journal = SQLiteJournal(os.environ.get("JOURNAL", "refunds.db"))


@tool(requires_approval=lambda amount: amount > 100, result_as_answer=True)
def refund(order: str, amount: int) -> str:
    """Pay an amount in euros back for an order."""
    print(f"  The bank pays {amount} euros for {order}.")
    return f"Refunded {amount} euros."


def scripted(request):
    if request.messages[-1].role == "tool":  # Only a refusal comes back to the model.
        return "We cannot refund this order."
    return ToolCall("refund", {"order": "A7", "amount": 250})


def work() -> None:
    """Starting and resuming are the same call."""
    llm = os.environ.get("MODEL") or MockLLM(scripted, native_tools=True)
    support = Agent("Support", "Settle complaints with your tools", llm=llm, tools=[refund])
    task = Task(
        "Call the refund tool for order {order}, with the amount {amount}.", "What it said."
    )
    crew = Crew([support], [task], journal=journal)
    try:
        print(" ", crew.kickoff({"order": "A7", "amount": 250}, run_id=RUN_ID))
    except RunPaused as pause:
        for request in pause.pending:
            print(f"  Waiting for a person: {request.tool}({request.arguments})")


def decide(approve: bool) -> None:
    requests = [request for run in journal.runs(status="paused") for request in run.pending]
    for request in requests:
        journal.decide(request.run_id, request.id, approve=approve, by="the example's user")
    print(f"  {'Approved' if approve else 'Denied'}: {len(requests)}.")


def play_all() -> None:
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, "JOURNAL": f"{folder}/refunds.db"}
        for part in ("start", "approve", "finish"):
            print(f"A new process: {part}", flush=True)
            subprocess.run([sys.executable, "-m", "examples.refund", part], env=env, check=True)


match sys.argv[1:]:
    case []:
        play_all()
    case ["start" | "finish"]:
        work()
    case ["approve" | "deny" as verdict]:
        decide(verdict == "approve")
    case _:
        sys.exit(__doc__)
