"""Every kind of journal, shared by threads and processes."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from crewai_py import RunBusy
from tests.journal_store.helpers import (
    hang,
    ids,
    kill,
    outcome,
    say,
    shop,
    short_leased,
    start_together,
    tell,
    wait_for_go,
)
from tests.journal_store.servers import KINDS, on_servers


def work_on_threads(journal, name):
    """Each run has its own journal object, as in a web handler that makes one."""

    def work(n):
        with copy.copy(journal) as own:
            say(own if n % 2 else journal, f"refund {n}", f"{name}{n}")
            assert own.run(f"{name}{n}").raw == f"Done: refunded {n}"
            assert own.runs(status="interrupted") == []

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(24)))


@pytest.mark.slow
def test_threads_share_a_new_journal(journal):
    work_on_threads(journal, "r")
    assert len({journal.verify(run.run_id) for run in journal.runs()}) == 24


def work_in_child(journal, name):
    wait_for_go()
    work_on_threads(journal, name)
    tell("done")


@pytest.mark.slow
def test_processes_share_a_new_journal(journal, spawn):
    children = [spawn(work_in_child, journal, name) for name in "abcd"]
    start_together(children)
    assert [child.hear() for child in children] == ["done"] * 4
    assert len({journal.verify(run.run_id) for run in journal.runs(limit=500)}) == 4 * 24


def fork_inside_a_run(journal):
    def fork(_):
        if os.fork() == 0:
            tell(type(outcome(shop(journal).kickoff, run_id="r")).__name__)
            work_on_threads(journal, "child")
            journal.close()
            wait_for_go("the child is done")
            os._exit(0)
        work_on_threads(journal, "parent")
        os.wait()
        tell(journal.run("r").status)

    tell(shop(journal, fork).kickoff({"say": "refund 5"}, run_id="r").raw)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
@pytest.mark.slow
@pytest.mark.parametrize("journal", ["sqlite", *on_servers(*KINDS)], indirect=True)
def test_both_sides_of_a_fork_go_on_and_the_claim_stays_with_the_parent(journal, spawn):
    child = spawn(fork_inside_a_run, journal)
    assert [child.hear(), child.hear()] == ["RunBusy", "the child is done"]
    assert journal.run("r").status == "running"
    child.go()
    assert [child.hear(), child.hear()] == ["running", "Done: refunded 5"]
    assert len({journal.verify(run.run_id) for run in journal.runs(status="completed")}) == 49


def hang_in_a_tool(journal):
    shop(journal, hang).kickoff({"say": "refund 5"}, run_id="r")


@pytest.mark.slow
def test_a_killed_workers_claim_ends_with_it(journal, spawn):
    child = spawn(hang_in_a_tool, short_leased(journal))
    child.hear()
    assert (ids(journal.runs(status="running")), journal.runs(status="interrupted")) == (["r"], [])
    assert isinstance(outcome(shop(journal).kickoff, run_id="r"), RunBusy)
    kill(child, journal)
    assert (journal.runs(status="running"), ids(journal.runs(status="interrupted"))) == ([], ["r"])
    assert outcome(shop(journal).kickoff, run_id="r").pending[0].kind == "in_doubt"
