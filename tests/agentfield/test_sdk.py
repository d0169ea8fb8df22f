"""Against the official SDK. The control plane between the two is our fake."""

import contextlib
import itertools
import re
from pathlib import Path

import pytest

from crewai_py import Agent, Crew, Task
from crewai_py.integrations.agentfield import AgentFieldError, AgentFieldNode
from crewai_py.llm import ToolCall
from crewai_py.testing import MockLLM
from tests.agentfield.control_plane import control_plane, until
from tests.support.peers import free_port, listening, sdk_python
from tests.support.shared import ROOT

pytestmark = pytest.mark.interop

KEY = "the-key"
NOT_COMPARED = re.compile(r"/logs|/workflow/|/memory/|/nodes/depot/|/shop\.order")
VARYING = {"base_url", "instance_id", "last_heartbeat", "registered_at", "timestamp"}
VARYING |= {"completed_at", "duration_ms"}
ONLY_THEIRS = {
    *("features", "metadata", "websocket_endpoint"),  # Of the node, as is an empty proposed_tags.
    *("memory_config", "return_type_hint", "vc_enabled", "accepts_webhook"),  # Of its entries.
    *("x-execution-id", "x-workflow-run-id", "x-root-workflow-id"),  # Repeats of other headers.
}
ONLY_OURS = {"additionalProperties"}


@contextlib.contextmanager
def official_shop(plane, home):
    port, script = free_port(), Path(__file__).with_name("sdk_node.py")
    command = [sdk_python("agentfield"), script, plane.url, port]
    with listening(command, port, HOME=str(home), AGENTFIELD_DISABLE_IP_DETECTION="1") as process:
        until(lambda: plane.seen("/shop/heartbeat"))
        yield
        process.terminate()
        process.wait(60)


def our_shop(plane):
    """What sdk_node.py does."""
    node = AgentFieldNode("shop", plane.url, api_key=KEY)

    @node.skill(tags=["math"])
    def add(a: int, b: int) -> int:
        """Adds two numbers."""
        return a + b

    @node.reasoner(tags=["sales"])
    def order(item: str) -> dict:
        """Orders an item."""
        [stock] = node.discover(tags=["stock"])
        left = node.call(stock.target, item=item)
        node.request_approval("a1", approval_request_url="/review/a1")
        return {"left": left, "approval": node.wait_for_approval().status}

    @node.reasoner
    def relay(target: str) -> dict:
        """Calls another node."""
        return {"got": node.call(target)}

    return node.serving()


def comparable(value, left_out):
    if isinstance(value, list):
        return [comparable(each, left_out) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        name: type(each) if name in VARYING else comparable(each, left_out)
        for name, each in value.items()
        if name not in left_out and (name, each) != ("proposed_tags", [])
    }


def requests_of(shop, left_out):
    with control_plane() as plane:
        depot = AgentFieldNode("depot", plane.url)
        depot.skill(lambda item: 7, name="stock", tags=["stock"])
        with depot.serving(), shop(plane):
            plane.start("shop.order", {"item": "lamp"}, {"x-session-id": "s1", "x-actor-id": "ann"})
            plane.decide("approved")
            assert plane.ended("exec-1")["result"] == {"left": 7, "approval": "approved"}
    sent = [each for each in plane.server.requests if not NOT_COMPARED.search(each.path)][1:]
    sent = [each for each in sent if "heartbeat" not in each.path] + plane.seen("shop/heartbeat")[
        :1
    ]
    described = (
        {
            "request": f"{each.method} {each.path}",
            "query": each.query,
            "headers": {name: v for name, v in each.headers.items() if name.startswith("x-")},
            "body": each.json if each.body else None,
        }
        for each in sent
    )
    return comparable([each for each, _ in itertools.groupby(described)], left_out)  # Polls repeat.


def test_our_requests_are_those_of_the_official_sdk(tmp_path):
    theirs = requests_of(lambda plane: official_shop(plane, tmp_path), ONLY_THEIRS)
    assert [each["request"].replace("/api/v1", "") for each in theirs] == [
        "POST /nodes/register",
        "GET /discovery/capabilities",
        "POST /execute/async/depot.stock",
        "GET /executions/exec-2",
        "POST /agents/shop/executions/exec-1/request-approval",
        "GET /agents/shop/executions/exec-1/approval-status",
        "POST /executions/exec-1/status",
        "POST /nodes/shop/shutdown",
        "POST /nodes/shop/heartbeat",
    ]
    assert requests_of(our_shop, ONLY_OURS) == theirs


def test_an_official_node_and_ours_call_each_other(plane, tmp_path):
    llm = MockLLM([ToolCall("shop__add", {"a": 2, "b": 3}), "Five."])
    ours = AgentFieldNode("desk", plane.url, timeout=60)
    clerk = Agent("Clerk", llm=llm, mcps=[ours.tools(tags="math")])
    ours.reasoner(Crew(tasks=[Task("Add two and three.", agent=clerk)], name="sum"))
    ours.reasoner(lambda: {"result": 1}, name="tricky")
    ours.reasoner(lambda: 1 / 0, name="broken")
    with ours.serving(), official_shop(plane, tmp_path):
        assert ours.call("shop.relay", target="desk.sum") == {"got": "Five."}
        assert ours.call("shop.relay", target="desk.tricky") == {"got": {"result": 1}}
        assert "ZeroDivisionError" in ours.call("shop.relay", target="desk.broken")["problem"]
        with pytest.raises(AgentFieldError, match="422"):
            ours.call("shop.add", a=1)
    assert "5" in llm.requests[1].messages[-1].content
    chain = [plane.executions[f"exec-{number}"] for number in (1, 2, 3)]
    assert [each["target"] for each in chain] == ["shop.relay", "desk.sum", "shop.add"]
    parents = [each["headers"].get("x-parent-execution-id") for each in chain]
    assert parents == [None, "exec-1", "exec-2"]
    assert len({each["run_id"] for each in chain}) == 1


def test_a_node_that_is_mounted_in_fastapi_registers_and_drains(plane):
    port = free_port()
    command = [sdk_python("agentfield"), "-m", "tests.agentfield.mounted", plane.url, port]
    with listening(command, port, PYTHONPATH=str(ROOT)) as process:
        execution_id = plane.start("shop.think", {})
        plane.waiting()
        process.terminate()
        until(lambda: plane.seen("/shutdown"))
        plane.decide("approved")
        assert plane.ended(execution_id)["result"] == {"result": "approved"}
