"""The control plane times out an execution whose record stays the same for too long."""

import contextlib
import threading

import pytest

from crewai_py.integrations.agentfield import AgentFieldNode
from tests.agentfield.control_plane import until
from tests.support.server import Response


@contextlib.contextmanager
def working(plane):
    """The record of an execution that runs until the block ends."""
    node, done = AgentFieldNode("lab", plane.url, heartbeat_interval=0.002), threading.Event()

    @node.reasoner
    def research() -> str:
        done.wait(60)
        return "The report."

    with node.serving():
        try:
            yield plane.executions[plane.start("lab.research", {})]
        finally:
            done.set()


def look_again(plane, times=2):
    enough = len(plane.seen("/executions/exec-1")) + times
    until(lambda: len(plane.seen("/executions/exec-1")) >= enough)


def test_a_silent_reasoner_keeps_its_record_changing(plane, caplog):
    with working(plane) as execution:
        until(lambda: len(execution.get("notes", ())) >= 2)
    assert (execution["status"], execution["result"]) == ("succeeded", {"result": "The report."})
    assert not caplog.records


@pytest.mark.slow
def test_a_wait_for_a_person_gets_no_notes_and_stays_a_wait(plane):
    with working(plane) as execution:
        execution["status"] = "waiting"
        look_again(plane)
        before = len(plane.seen("/note"))
        look_again(plane)
        assert (len(plane.seen("/note")), execution["status"]) == (before, "waiting")
        execution["status"] = "running"
        until(lambda: len(plane.seen("/note")) > before)


@pytest.mark.slow
def test_refused_notes_are_one_warning_and_the_work_goes_on(plane, caplog):
    plane.faults["/note"] = Response(403, {"error": "Not yours."})
    with working(plane) as execution:
        until(lambda: len(plane.seen("/note")) >= 3)
    assert execution["status"] == "succeeded"
    [warning] = caplog.messages
    assert "exec-1 may be timed out" in warning


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "is_lost"),
    [("timeout", True), ("failed", True), ("cancelled", False), ("succeeded", False)],
)
def test_a_result_that_came_too_late_is_logged(plane, caplog, status, is_lost):
    with working(plane) as execution:
        until(lambda: execution.get("notes"))
        execution["status"] = status
    assert ("'lab.research-exec-1'" in caplog.text) == is_lost
