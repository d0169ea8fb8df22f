"""One process's share of a journalled run: `python -m tests.loopgrid.worker URL JOURNAL MODE`."""

import sys
import threading

from crewai_py import RunPaused
from crewai_py.journal import SQLiteJournal
from crewai_py.testing import MockLLM, ToolCall
from tests.loopgrid.shop import ALLOWED, REVIEWED, bridge_to, decide, refund_tool
from tests.support.crews import crew_of

url, path, mode = sys.argv[1:]
bridge = bridge_to(url, capture_content=True)


def reply(request):
    paid = sum(message.role == "tool" for message in request.messages)
    return ToolCall("refund", {"order": "AB"[paid]}) if paid < 2 else "Done."


def pay(order):
    if mode in ("hang", "hang unsent") and order == "B":
        bridge.flush(None if mode == "hang" else 0.01)
        print("paying", flush=True)
        threading.Event().wait()
    return f"Refunded {order}."


asks = mode == "ask"
refund = refund_tool(pay, idempotent=True, requires_approval=lambda order: asks and order == "A")
crew = crew_of(MockLLM(reply, native_tools=True), [refund], journal=SQLiteJournal(path))
try:
    with bridge.decision_context(
        decide(bridge, REVIEWED if asks else ALLOWED, idempotency_key="r")
    ):
        print(crew.kickoff(run_id="r"))
except RunPaused as pause:
    print(pause.pending[0].id)
