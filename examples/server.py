"""A crew behind an HTTP API: a customer asks for a refund, and a reviewer approves it.

    python3 -m examples.server          # plays both their parts too
    python3 -m examples.server serve    # serves on port 8000: open the page, and sign in

Set MODEL to use a real model.
"""

import json
import os
import secrets
import sys
import tempfile
import urllib.request

from crewai_py import Agent, Crew, Task, tool
from crewai_py.journal import SQLiteJournal
from crewai_py.server import create_app
from crewai_py.testing import MockLLM, ToolCall

CUSTOMER, REVIEWER = secrets.token_urlsafe(), secrets.token_urlsafe()


@tool(requires_approval=True)
def refund(order: str, amount: int) -> str:
    """Pay an amount in euros back for an order."""
    return f"Refunded {amount} euros for order {order}."


def scripted(request):
    last = request.messages[-1]
    if last.role == "tool":
        return last.content
    if not request.tools:
        return "Dear customer, we have looked into your order, and are sorry for the trouble."
    return ToolCall("refund", {"order": last.content.split()[2], "amount": 250})


def make_app(journal: SQLiteJournal):
    support = Agent("Support", "Settle complaints with your tools", tools=[refund])
    writer = Agent("Writer", "Write kindly and briefly")
    settle = Task("Refund order {order} with 250 euros.", "What the tool said.", name="Settle")
    reply = Task("Tell the customer what was done.", "A short letter.", name="Reply")
    return create_app(
        journal=journal,
        tokens={CUSTOMER: "ann"},
        reviewers={REVIEWER: "bo"},
        crews={"refund": Crew([support, writer], [settle, reply])},
        llm=os.environ.get("MODEL") or MockLLM(scripted, native_tools=True),
    )


def play_the_clients(url: str) -> None:
    def call(path, body=None, token=CUSTOMER):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {token}"}
        return urllib.request.urlopen(urllib.request.Request(f"{url}/api/v1/{path}", data, headers))

    def approve_what_waits():
        with call("reviews", token=REVIEWER) as reply:
            reviews = json.load(reply)["reviews"]
        for review in reviews:
            for request in review["pending"]:
                print(f"  Approving {request['tool']}({request['arguments']})")
                path = f"reviews/{review['id']}/approvals/{request['id']}"
                call(path, {"approve": True}, REVIEWER).close()

    call("crews/refund/kickoff", {"session_id": "A7", "inputs": {"order": "A7"}}).close()
    with call("stream/A7") as stream:
        for frame in (json.loads(line[5:]) for line in stream if line.startswith(b"data:")):
            print(frame["type"], frame.get("source", ""))
            if frame["type"] == "crew.kickoff.paused":
                approve_what_waits()
    with call("sessions/A7") as reply:
        session = json.load(reply)
    print(session.get("result") or session["error"])


if sys.argv[1:] == ["serve"]:
    print(f"A customer's token: {CUSTOMER}\nA reviewer's token: {REVIEWER}", flush=True)
    make_app(SQLiteJournal("runs.db")).serve()
else:
    with (
        tempfile.TemporaryDirectory() as folder,
        SQLiteJournal(f"{folder}/runs.db") as journal,
        make_app(journal).serving() as url,
    ):
        play_the_clients(url)
