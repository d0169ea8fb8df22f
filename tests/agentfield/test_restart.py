"""A node with a journal outlives its process."""

import contextlib
import sys

import pytest

from crewai_py import Agent, Crew, Task, tool
from crewai_py.integrations.agentfield import AgentFieldNode
from crewai_py.journal import SQLiteJournal
from crewai_py.llm import ToolCall
from crewai_py.testing import MockLLM
from tests.agentfield.control_plane import ask, until
from tests.support.peers import free_port, listening
from tests.support.shared import ROOT

SERVICE = """
import sys, time
from crewai_py import tool
from crewai_py.integrations.agentfield import AgentFieldNode
from crewai_py.journal import SQLiteJournal

node = AgentFieldNode("shop", sys.argv[1], journal=SQLiteJournal(sys.argv[3]))
refund = tool(lambda amount: [amount, node.ctx.actor_id], name="refund", requires_approval=True)
node.reasoner(refund, reviewer=node.reviewer())
node.reasoner(lambda: time.sleep(600), name="refund-slowly")
node.serve(port=int(sys.argv[2]))
"""


@pytest.fixture
def journal(tmp_path):
    with SQLiteJournal(tmp_path / "runs.db") as journal:
        yield journal


class Shop:
    """Two refunds side by side, each of which needs approval."""

    def __init__(self, plane, journal):
        self.plane, self.journal, self.refunded, self.shown = plane, journal, [], []
        self.llm = MockLLM({f"t{n}": [ToolCall("refund", {"amount": n}), "Done."] for n in (1, 2)})

    def serving(self, order=(1, 2), wording="Refund."):
        @tool(requires_approval=True)
        def refund(amount: int):
            self.refunded.append(amount)

        node = AgentFieldNode("shop", self.plane.url, journal=self.journal, shutdown_timeout=0.01)
        clerk = Agent("Clerk", llm=self.llm, tools=[refund])
        tasks = [Task(wording, name=f"t{n}", agent=clerk, async_execution=True) for n in order]
        node.reasoner(Crew(tasks=tasks, name="refunds"), reviewer=node.reviewer(self.shown.append))
        return node.serving()

    def interrupt(self):
        with self.serving():
            execution_id = self.plane.start("shop.refunds", {})
            until(lambda: self.plane.seen("approval-status"))
        assert self.plane.executions[execution_id]["status"] == "waiting"
        return execution_id, self.shown[0].arguments["amount"]


@pytest.mark.slow
@pytest.mark.parametrize("decision", ["approved", "request_changes"])
def test_an_answer_given_while_the_node_was_down_goes_to_its_own_request(decision, plane, journal):
    shop = Shop(plane, journal)
    execution_id, first = shop.interrupt()
    plane.decide(decision)
    with shop.serving(order=(3 - first, first)):  # The other task now asks first.
        plane.decide("request_changes" if decision == "approved" else "approved")
        assert plane.ended(execution_id)["status"] == "succeeded"
    assert shop.refunded == [first if decision == "approved" else 3 - first]
    assert len(shop.shown) == len(plane.seen("request-approval")) == 2
    assert len({each.json["instance_id"] for each in plane.seen("/register")}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("wording", ["Repay.", "Refund {order}."])
def test_an_execution_outlasts_a_bad_deploy(wording, plane, journal, caplog):
    shop = Shop(plane, journal)
    execution_id, _ = shop.interrupt()
    plane.decide("approved")
    with shop.serving(wording=wording):
        until(lambda: "is held up" in caplog.text)
    assert plane.seen("/status") == []
    with shop.serving():
        plane.decide("approved")
        assert plane.ended(execution_id)["status"] == "succeeded"
    assert sorted(shop.refunded) == [1, 2]


def test_an_execution_that_is_held_up_can_be_cancelled(plane, journal, caplog):
    shop = Shop(plane, journal)
    execution_id, _ = shop.interrupt()
    with shop.serving(wording="Repay.") as url:
        until(lambda: "is held up" in caplog.text)
        assert ask(f"{url}/_internal/executions/{execution_id}/cancel", {})[0] == 200
        assert plane.ended(execution_id)["status"] == "cancelled"


@pytest.mark.slow
def test_an_execution_that_was_rejected_meanwhile_is_left_alone(plane, journal):
    shop = Shop(plane, journal)
    execution_id, _ = shop.interrupt()
    plane.decide("rejected")
    with shop.serving():
        until(lambda: plane.seen(f"executions/{execution_id}"))
    assert (shop.refunded, len(shop.shown), plane.seen("/status")) == ([], 1, [])


@pytest.mark.slow
def test_a_delivery_to_a_second_process_does_not_fail_the_execution(plane, journal):
    shop = Shop(plane, journal)
    with shop.serving():
        execution_id = plane.start("shop.refunds", {})
        plane.waiting()
        with shop.serving() as url:
            assert ask(f"{url}/reasoners/refunds", {}, {"x-execution-id": execution_id})[0] == 202
        for _ in "12":
            plane.decide("approved")
        assert plane.ended(execution_id)["status"] == "succeeded"


@pytest.mark.slow
def test_after_a_kill_the_wait_goes_on_and_other_work_is_reported_lost(plane, journal, tmp_path):
    @contextlib.contextmanager
    def service():
        port = free_port()
        command = [sys.executable, "-c", SERVICE, plane.url, port, tmp_path / "runs.db"]
        with listening(command, port, PYTHONPATH=str(ROOT)) as process:
            yield
            process.kill()
            process.wait()

    with service():
        until(lambda: plane.seen("/heartbeat"))
        waits = plane.start("shop.refund", {"amount": 5}, {"x-actor-id": "ann"})
        works = plane.start("shop.refund-slowly", {})
        until(lambda: plane.seen("approval-status") and len(journal.runs()) == 2)
    with service():
        assert plane.ended(works)["error"] == "The node stopped while it was running."
        plane.decide("approved")
        assert plane.ended(waits)["result"] == {"result": [5, "ann"]}
    assert len(plane.seen("request-approval")) == 1
