"""The example and `serve()`, each in a process of its own."""

import sys

import pytest

from tests.agentfield.control_plane import until
from tests.project.programs import python
from tests.support.peers import free_port, listening
from tests.support.shared import ROOT

pytestmark = pytest.mark.slow

SERVICE = """
import sys
from crewai_py.integrations.agentfield import AgentFieldNode

node = AgentFieldNode("shop", sys.argv[1])

@node.reasoner
def ask():
    node.request_approval("a1")
    return node.wait_for_approval().status

node.serve(port=int(sys.argv[2]))
"""


@pytest.mark.parametrize("with_a_plane", [False, True])
def test_the_examples_crew_calls_the_other_node(with_a_plane, plane, tmp_path):
    server = plane.url if with_a_plane else ""
    done = python(ROOT / "examples" / "agentfield.py", cwd=tmp_path, AGENTFIELD_SERVER=server)
    assert done.stdout.endswith("We have 12 lamps.\n"), done.stderr
    assert "['depot.stock', 'shop.answer']" in done.stdout
    assert len(plane.executions) == (2 if with_a_plane else 0)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to handle")
def test_sigterm_lets_a_reasoner_finish(plane):
    port = free_port()
    command = [sys.executable, "-W", "error", "-c", SERVICE, plane.url, port]
    with listening(command, port, PYTHONPATH=str(ROOT)) as process:
        until(lambda: plane.seen("/heartbeat"))
        execution_id = plane.start("shop.ask", {})
        plane.waiting()
        process.terminate()
        until(lambda: plane.seen("/shutdown"))
        plane.decide("approved")
        assert process.wait(60) == 0
    assert plane.executions[execution_id]["result"] == {"result": "approved"}
