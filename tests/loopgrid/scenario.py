"""One application, run on either bridge: `python scenario.py ours|official URL KEY CAPTURE`.

The official bridge needs CrewAI for its event bus alone. A stub of that bus gives it the events
of the run that ours really makes.
"""

import enum
import sys
from types import SimpleNamespace

side, url, key, capture = sys.argv[1:]
ARGUMENTS = {"order": "Å7", "amount": 25.0}


def ours():
    from crewai_py import Agent, Crew, Task, tool
    from crewai_py.integrations.loopgrid import LoopGridCrewAI
    from crewai_py.testing import MockLLM, ToolCall

    @tool(requires_approval=True)
    def refund(order: str, amount: float) -> str:
        """Pay an order back."""
        return "Payé."

    def run(review):
        llm = MockLLM([ToolCall("refund", ARGUMENTS), "Done."], native_tools=True)
        clerk = Agent("Clerk", llm=llm, tools=[refund])
        Crew([clerk], [Task("Refund it.")], reviewer=lambda pending: review()).kickoff()

    return LoopGridCrewAI, run


def official():
    handlers = {}
    bus = SimpleNamespace(
        on=lambda kind: lambda handler: handlers.update({kind: handler}), flush=lambda timeout: True
    )

    class BaseEventListener:
        def __init__(self):
            self.setup_listeners(bus)

    sys.modules["crewai"] = SimpleNamespace()
    sys.modules["crewai.events.event_bus"] = SimpleNamespace(crewai_event_bus=bus)
    sys.modules["crewai.events"] = SimpleNamespace(
        BaseEventListener=BaseEventListener,
        LLMCallCompletedEvent="model",
        ToolUsageFinishedEvent="tool",
    )
    from loopgrid_crewai import LoopGridCrewAI

    kinds = enum.Enum("LLMCallType", "TOOL_CALL LLM_CALL")

    def emit(kind, **fields):
        handlers[kind](None, SimpleNamespace(agent_role="Clerk", task_id="Task 1", **fields))

    def run(review):
        asked = {"text": "", "tool_calls": [{"name": "refund", "arguments": ARGUMENTS}]}
        emit("model", call_id="1", model="mock", call_type=kinds.TOOL_CALL, response=asked)
        if review():
            emit("tool", tool_name="refund", tool_args=ARGUMENTS, output="Payé.")
        emit("model", call_id="2", model="mock", call_type=kinds.LLM_CALL, response="Done.")

    return LoopGridCrewAI, run


def settle(approved):
    id = bridge.start_decision(
        decision_type="refund",
        agent={"id": "billing", "version": "1"},
        authority={"scope": ["refund:create"]},
        model={"name": "mock"},
        context={"prompt_version": "1"},
        proposed_action={"tool": "refund", "amount": 25},
        policy={"policy_id": "refunds", "decision": "human_approval_required"},
        metadata={"sandbox": True},
    )["decision_id"]

    def review():
        bridge.record_human_review(id, reviewer="ann", approved=approved, reason="Checked.")
        return approved

    with bridge.decision_context(id):
        run(review)
    bridge.record_outcome(id, {"paid": approved}, observer="bank")


Bridge, run = ours() if side == "ours" else official()
bridge = Bridge(
    base_url=url, api_key=key, workspace_id="eu", agent_id="billing", capture_content=capture == "1"
)
bridge.install()
settle(approved=True)
settle(approved=False)
bridge.flush()
bridge.assert_healthy()
bridge.shutdown()
