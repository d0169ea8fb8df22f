"""No call is sent twice, and no two calls share a key."""

import subprocess
import sys

import pytest

from crewai_py import OutcomeUnknown, RunPaused
from crewai_py.journal import Decision, SQLiteJournal
from crewai_py.observe import RunReport
from tests.loopgrid.shop import EXECUTED, MODEL, ONE_RUN, observe, refund_tool, shop
from tests.project.programs import python
from tests.support.crews import crew_of
from tests.support.server import Response
from tests.support.shared import ROOT

WORKER = ("-m", "tests.loopgrid.worker")
TWO_CALLS = [*ONE_RUN[:3], *ONE_RUN]


def sent_by_runs(core):
    return [r.json["event_type"] for r in core.requests if r.json.get("event_type") in ONE_RUN]


def work(core, tmp_path, mode):
    done = python(*WORKER, core.url, tmp_path / "runs.db", mode, cwd=tmp_path)
    assert done.stderr == ""
    return done.stdout.strip()


@pytest.mark.slow
def test_a_killed_run_that_is_resumed_sends_nothing_twice(core, tmp_path):
    command = [sys.executable, *WORKER, core.url, tmp_path / "runs.db", "hang"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as first:
        said = first.stdout.readline()
        first.kill()
    assert (said, sent_by_runs(core)) == ("paying\n", ONE_RUN)
    assert [work(core, tmp_path, "finish") for _ in range(2)] == ["Done.", "Done."]
    assert sent_by_runs(core) == TWO_CALLS
    assert list(core.decisions) == ["dec_1"]
    assert core.types("dec_1") == ["policy_evaluated", *TWO_CALLS]
    assert [p["output"] for p in core.payloads("dec_1", EXECUTED)] == ["Refunded A.", "Refunded B."]


@pytest.mark.slow
def test_a_resume_sends_what_a_killed_process_had_queued(core, tmp_path):
    core.fault = lambda request: request.json.get("event_type") in ONE_RUN and Response(status=503)
    command = [sys.executable, *WORKER, core.url, tmp_path / "runs.db", "hang unsent"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as first:
        said = first.stdout.readline()
        first.kill()
    assert (said, core.types("dec_1")) == ("paying\n", ["policy_evaluated"])
    core.fault = None
    assert work(core, tmp_path, "finish") == "Done."
    assert core.types("dec_1") == ["policy_evaluated", *TWO_CALLS]
    assert [p["output"] for p in core.payloads("dec_1", EXECUTED)] == ["Refunded A.", "Refunded B."]
    with SQLiteJournal(tmp_path / "runs.db") as journal:
        assert "Refunded B." in RunReport(journal, "r").html


@pytest.mark.slow
def test_a_run_that_waits_for_approval_goes_on_in_another_process(core, bridge, tmp_path):
    pending_id = work(core, tmp_path, "ask")
    bridge.record_human_review("dec_1", reviewer="ann", approved=True)
    SQLiteJournal(tmp_path / "runs.db").decide("r", pending_id, approve=True, by="ann")
    assert work(core, tmp_path, "ask") == "Done."
    bridge.record_outcome("dec_1", {"paid": True})
    review = ["policy_evaluated", MODEL, "human_approved"]
    assert core.types("dec_1") == [*review, *TWO_CALLS[1:], "outcome_observed"]
    assert (sent_by_runs(core), core.refusals) == (TWO_CALLS, [])


def test_a_resumed_run_sends_only_what_is_new(core, bridge, tmp_path):
    journal = SQLiteJournal(tmp_path / "runs.db")
    crew = shop(refund_tool(requires_approval=True), journal=journal)

    def pause_and_resume():
        with pytest.raises(RunPaused) as paused:
            crew.kickoff(run_id="r")
        journal.decide("r", paused.value.pending[0].id, approve=True)
        crew.kickoff(run_id="r")
        crew.kickoff(run_id="r")

    assert core.types(observe(bridge, pause_and_resume)) == sent_by_runs(core) == ONE_RUN


def test_runs_that_are_alike_down_to_their_id_share_no_key(core, bridge, tmp_path):
    journal = SQLiteJournal(tmp_path / "runs.db")

    def five_runs():
        shop().kickoff(run_id="r")
        shop().kickoff(run_id="r")
        shop(journal=journal).kickoff(run_id="r")
        journal.delete("r")
        shop(journal=journal).kickoff(run_id="r")
        shop(journal=journal).fork("r", at="Task 1")

    assert (core.types(observe(bridge, five_runs)), core.repeats) == (ONE_RUN * 5, 0)


def test_a_crew_that_runs_again_in_a_tools_second_attempt_is_recorded_again(core, bridge):
    attempts = []

    def ask_a_crew(order):
        attempts.append(crew_of(["Yes."]).kickoff())
        if len(attempts) == 1:
            raise OutcomeUnknown("The bank hung up.")
        return "Paid."

    crew = shop(refund_tool(ask_a_crew), reviewer=lambda pending: Decision(True))
    id = observe(bridge, crew.kickoff)
    assert (core.types(id).count(MODEL), core.repeats) == (4, 0)
