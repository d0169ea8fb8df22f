"""Evidence in LoopGrid of three refunds: one allowed by policy, one approved, one rejected.

Set LOOPGRID_URL and LOOPGRID_API_KEY to use your own Core. Without them, a stand-in on this
machine prints what it is sent.
"""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from crewai_py import Agent, Crew, Task, tool
from crewai_py.integrations.loopgrid import LoopGridCrewAI
from crewai_py.journal import Decision, Pending
from crewai_py.testing import MockLLM, ToolCall

LIMIT = 100
bank: dict[str, int] = {}


@tool(requires_approval=lambda amount: amount > LIMIT)
def refund(order: str, amount: int) -> str:
    """Pay an amount in euros back for an order."""
    bank[order] = amount
    return f"Refunded {amount} euros."


def settle(bridge: LoopGridCrewAI, order: str, amount: int, approve: bool = False) -> None:
    verdict = "human_approval_required" if amount > LIMIT else "auto_allowed"
    decision_id = bridge.start_decision(
        decision_type="refund",
        agent={"id": "support"},
        authority={"scope": ["refund"], "limit_eur": LIMIT},
        model={"name": "mock"},
        context={"order": order},
        proposed_action={"tool": "refund", "amount": amount},
        policy={"policy_id": "refund-limit", "decision": verdict},
        metadata={"example": True},
    )["decision_id"]

    def reviewer(pending: Pending) -> Decision:
        # Your application asks a person here. Core must hear of it before the tool runs.
        bridge.record_human_review(decision_id, reviewer="example", approved=approve)
        return Decision(approve, by="example")

    llm = MockLLM([ToolCall("refund", {"order": order, "amount": amount}), "Settled."])
    support = Agent("Support", llm=llm, tools=[refund])
    crew = Crew([support], [Task(f"Refund {amount} euros for {order}.")], reviewer=reviewer)
    with bridge.decision_context(decision_id):
        crew.kickoff()

    if order in bank:  # The outcome is the bank's word, never the model's.
        bridge.record_outcome(decision_id, {"paid_eur": bank[order]}, observer="bank")
    bridge.assert_healthy()


class StandIn(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "event_type" in body:
            print(f"  {body['event_type']} ({body['actor_id']})")
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"decision_id": body["idempotency_key"]}).encode())

    def log_message(self, *details: object) -> None:
        pass


def start_stand_in() -> str:
    server = HTTPServer(("127.0.0.1", 0), StandIn)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


bridge = LoopGridCrewAI(
    base_url=os.environ.get("LOOPGRID_URL") or start_stand_in(),
    api_key=os.environ.get("LOOPGRID_API_KEY"),
    agent_id="support",
)
print("A tool call within the limit")
settle(bridge, "A1", 25)
print("An approval")
settle(bridge, "A2", 250, approve=True)
print("A rejection")
settle(bridge, "A3", 900, approve=False)
bridge.shutdown()
