"""A crew that refunds an order, and the decision that it acts on."""

from crewai_py import tool
from crewai_py.integrations.loopgrid import LoopGridCrewAI
from crewai_py.testing import MockLLM, ToolCall
from tests.loopgrid.core import KEY
from tests.support.crews import crew_of

FACTS = {
    "decision_type": "refund",
    "agent": {"id": "billing"},
    "authority": {"limit": 100},
    "model": {"name": "mock"},
    "context": {"prompt_version": "1"},
    "proposed_action": {"tool": "refund", "amount": 25},
}
ALLOWED = {"policy_id": "refunds", "decision": "auto_allowed"}
REVIEWED = {"policy_id": "refunds", "decision": "human_approval_required"}
CALL = ToolCall("refund", {"order": "A7"})
MODEL, REQUESTED, EXECUTED = "model_completed", "tool_requested", "tool_executed"
ONE_RUN = [MODEL, REQUESTED, EXECUTED, MODEL]


def bridge_to(url, **settings):
    return LoopGridCrewAI(**{"base_url": url, "api_key": KEY, "agent_id": "billing"} | settings)


def decide(bridge, policy=None, **changes):
    return bridge.start_decision(policy=policy, **FACTS | changes)["decision_id"]


def refund_tool(work=lambda order: f"Refunded {order}.", **options):
    @tool(**options)
    def refund(order: str) -> str:
        """Pay an order back."""
        return work(order)

    return refund


def shop(refund=None, call=CALL, **crew):
    llm = MockLLM(lambda r: "Done." if r.messages[-1].role == "tool" else call, native_tools=True)
    return crew_of(llm, [refund or refund_tool()], **crew)


def observe(bridge, work, policy=None):
    """The id of a new decision, once `work` has been done under it and its evidence delivered."""
    decision_id = decide(bridge, policy)
    with bridge.decision_context(decision_id):
        work()
    bridge.assert_healthy()
    return decision_id
