"""A crew behind an HTTP API: a client starts a refund, approves it, and follows it to its end.

    python3 -m examples.server          # plays the client's part too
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

TOKEN = secrets.token_urlsafe()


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
        tokens={TOKEN: "ann"},
        crews={"refund": Crew([support, writer], [settle, reply])},
        llm=os.environ.get("MODEL") or MockLLM(scripted, native_tools=True),
    )


def play_the_client(url: str) -> None:
    def call(path, body=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {TOKEN}"}
        return urllib.request.urlopen(urllib.request.Request(f"{url}/api/v1/{path}", data, headers))

    call("crews/refund/kickoff", {"session_id": "A7", "inputs": {"order": "A7"}}).close()
    with call("stream/A7") as stream:
        for frame in (json.loads(line[5:]) for line in stream if line.startswith(b"data:")):
            print(frame["type"], frame.get("source", ""))
            for request in frame.get("payload", {}).get("pending", ()):
                print(f"  Approving {request['tool']}({request['arguments']})")
                call(f"sessions/A7/approvals/{request['id']}", {"approve": True}).close()
    with call("sessions/A7") as reply:
        session = json.load(reply)
    print(session.get("result") or session["error"])


if sys.argv[1:] == ["serve"]:
    print(f"Sign in with the token {TOKEN}", flush=True)
    make_app(SQLiteJournal("runs.db")).serve()
else:
    with (
        tempfile.TemporaryDirectory() as folder,
        SQLiteJournal(f"{folder}/runs.db") as journal,
        make_app(journal).serving() as url,
    ):
        play_the_client(url)
