import pytest

from crewai_py import Agent, ConfigError, Crew, Task, tool
from crewai_py.flow import Flow, start
from crewai_py.integrations.agentfield import AgentFieldError, AgentFieldNode, Approval
from crewai_py.llm import ToolCall
from crewai_py.testing import MockLLM
from tests.agentfield.control_plane import until
from tests.support.server import CLOSE, Response, serve


@pytest.fixture
def refunded():
    return []


@pytest.fixture
def refund(refunded):
    @tool(requires_approval=True)
    def refund(amount: int) -> dict:
        refunded.append(amount)
        return {"refunded": amount}

    return refund


@pytest.mark.parametrize("decision", ["approved", "rejected", "request_changes", "expired"])
def test_request_status_and_wait(decision, plane, node):
    heard = []

    @node.reasoner
    def deploy():
        node.request_approval("a1", approval_request_url="/review/a1", expires_in_hours=2)
        heard.append(node.get_approval_status())
        heard.append(node.wait_for_approval())

    with node.serving():
        plane.start("shop.deploy", {})
        until(lambda: heard)
        asked = plane.decide(decision, "Mind: the docs")
    assert (asked["approval_request_url"], asked["expires_in_hours"]) == ("/review/a1", 2)
    assert heard[0] == Approval("pending")
    assert (heard[1].status, heard[1].feedback) == (decision, "Mind: the docs")
    assert heard[1].approved is (decision == "approved")


def test_a_wait_outlasts_an_outage_but_not_its_timeout_nor_nonsense():
    def wait(script, timeout=60):
        with serve(script) as server:
            return AgentFieldNode("shop", server.url).wait_for_approval("e1", timeout=timeout)

    approved = Response(json={"status": "approved", "response": "Fine"})
    assert wait([Response(503), approved]) == Approval("approved", "Fine", {"feedback": "Fine"})
    assert wait(Response(json={"status": "pending"}), 0.01) == Approval("expired")
    with pytest.raises(AgentFieldError, match="503"):
        wait(Response(503), 0.01)
    with pytest.raises(AgentFieldError, match="status that we do not know"):
        wait(Response(json={"status": ["approved"]}))
    erased = [Response(404, {"error": "no_approval_request"}), Response(json={})]
    assert wait([Response(json={"status": "pending"}), *erased]) == Approval("request_changes")
    with pytest.raises(AgentFieldError, match="no_approval_request"):
        wait(erased)


@pytest.mark.slow
def test_a_request_whose_answer_was_lost_is_found_to_have_arrived():
    waiting = Response(409, {"error": "invalid_state"})
    pending = Response(json={"status": "pending", "approval_request_id": "a1"})
    with serve([CLOSE, waiting, pending, waiting, pending]) as server:
        node = AgentFieldNode("shop", server.url)
        node.request_approval("a1", execution_id="e1")
        with pytest.raises(AgentFieldError, match="409"):
            node.request_approval("another", execution_id="e1")


def test_an_approval_needs_an_execution(node, refund):
    with pytest.raises(ConfigError, match="belongs to an execution"):
        node.request_approval("a1")
    agent = Agent("Clerk", llm=MockLLM([ToolCall("refund", {"amount": 5})]), tools=[refund])
    with pytest.raises(ConfigError, match="belongs to an execution"):
        agent.kickoff("Refund.", reviewer=node.reviewer())


def test_a_function_runs_only_once_approved_and_with_the_edit(plane, node, refund, refunded):
    shown = []
    reviewer = node.reviewer(lambda pending: shown.append(pending) or f"/review/{pending.id}")
    node.reasoner(refund, reviewer=reviewer)
    with node.serving():
        first = plane.start("shop.refund", {"amount": 250})
        plane.waiting()
        assert (refunded, shown[0].arguments) == ([], {"amount": 250})
        asked = plane.decide("approved", response={"arguments": {"amount": 200}})
        assert asked["approval_request_url"] == f"/review/{asked['approval_request_id']}"
        assert plane.ended(first)["result"] == {"refunded": 200}
        plane.start("shop.refund", {"amount": 900})
        plane.decide("rejected", "Too much")
    assert refunded == [200]
    assert "Too much" in plane.seen("exec-2/status")[0].json["error"]


def test_parallel_tasks_ask_in_turn_and_each_gets_its_own_answer(plane, node, refund, refunded):
    llm = MockLLM({f"t{n}": [ToolCall("refund", {"amount": n}), "Done."] for n in (1, 2)})
    clerk, shown = Agent("Clerk", llm=llm, tools=[refund]), {}
    tasks = [Task("Refund.", name=f"t{n}", agent=clerk, async_execution=True) for n in (1, 2)]
    reviewer = node.reviewer(lambda pending: shown.update({pending.id: pending.arguments}))
    node.reasoner(Crew(tasks=tasks, name="refunds", reviewer=reviewer))
    with node.serving():
        execution_id = plane.start("shop.refunds", {})
        plane.decide("request_changes", "Offer a voucher")
        approved = plane.decide("approved")
        assert plane.ended(execution_id)["status"] == "succeeded"
    assert refunded == [shown[approved["approval_request_id"]]["amount"]]
    assert sum("Offer a voucher" in each.messages[-1].content for each in llm.requests) == 1


def test_a_flows_question_is_answered_by_the_feedback(plane, node):
    class Paint(Flow):
        @start()
        def choose(self):
            return self.ask("Which colour?")

    node.reasoner(Paint, reviewer=node.reviewer())
    with node.serving():
        execution_id = plane.start("shop.paint", {})
        plane.decide("approved", "Blue")
        assert plane.ended(execution_id)["result"] == {"result": "Blue"}


@pytest.mark.slow
def test_a_request_that_nobody_answers_in_time_is_a_denial(plane, refund, refunded):
    node = AgentFieldNode("shop", plane.url, decision_timeout=2)
    node.reasoner(refund, reviewer=node.reviewer())
    with node.serving():
        assert "Nobody answered" in plane.ended(plane.start("shop.refund", {"amount": 1}))["error"]
    assert (refunded, plane.seen("request-approval")[0].json["expires_in_hours"]) == ([], 1)
