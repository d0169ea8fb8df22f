"""Journals on a server: leases, and workers, links and servers that fail."""

import asyncio
import itertools
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from crewai_py import ConfigError, JournalError, RunBusy, RunCancelled
from tests.journal_store.helpers import (
    LEASE,
    ids,
    outcome,
    pause,
    say,
    shop,
    tell,
    until,
)
from tests.journal_store.servers import Link, commits

pytestmark = pytest.mark.interop
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
one_driver = pytest.mark.parametrize("place", ["psycopg", "redis"], indirect=True)


@pytest.fixture
def link(place):
    with Link(place.server.port) as link:
        yield link


def story(journal, run_id):
    return [(entry.type, entry.step) for entry in journal.entries(run_id)]


@one_driver
def test_a_lease_is_renewed_through_a_long_tool_whatever_the_workers_clock_says(place, monkeypatch):
    rival, seen = place.journal(), []

    def linger(_):
        time.sleep(1.5 * LEASE)
        monkeypatch.setattr(time, "time", lambda: 4e9)
        seen.extend([rival.run("r").status, type(outcome(shop(rival).kickoff, run_id="r"))])

    crew = shop(place.journal(lease_seconds=LEASE), linger)
    assert crew.kickoff({"say": "refund 5"}, run_id="r").raw == "Done: refunded 5"
    assert seen == ["running", RunBusy]


def wait_in_a_tool(journal, run_id):
    crew = shop(journal, lambda _: (tell("working"), os.read(0, 1)))
    tell(type(outcome(crew.kickoff, {"say": "refund 5"}, run_id=run_id)).__name__)


@posix
@one_driver
def test_a_worker_frozen_past_its_lease_commits_nothing_more_even_with_no_rival(place, spawn):
    journal, runs = place.journal(lease_seconds=LEASE), ["taken", "left"]
    children = [spawn(wait_in_a_tool, journal, run_id) for run_id in runs]
    for child in children:
        assert child.hear() == "working"
        child.process.send_signal(signal.SIGSTOP)
    until(lambda: len(journal.runs(status="interrupted")) == 2)
    assert outcome(shop(journal).kickoff, run_id="taken").pending[0].kind == "in_doubt"
    before = [journal.export(run_id) for run_id in runs]
    for child in children:
        child.process.send_signal(signal.SIGCONT)
    time.sleep(LEASE / 2)  # Time to renew a lease, if one that has ended could be.
    for child in children:
        child.go()
        assert child.hear() == "RunBusy"
    assert [journal.export(run_id) for run_id in runs] == before


@one_driver
def test_a_commit_that_is_held_up_past_the_lease_blocks_no_rival_and_is_refused(place, link):
    rival, stuck, go_on = place.journal(), threading.Event(), threading.Event()

    def hold_up(data):
        if commits(data):
            stuck.set()
        if stuck.is_set():
            go_on.wait(60)

    def pay(_):
        link.lose = hold_up

    crew = shop(place.journal(link.port, lease_seconds=LEASE), pay)
    with ThreadPoolExecutor() as pool:
        late = pool.submit(outcome, crew.kickoff, {"say": "refund 5"}, run_id="r")
        assert stuck.wait(60)
        until(lambda: rival.run("r").status == "interrupted")
        assert outcome(shop(rival).kickoff, run_id="r").pending[0].kind == "in_doubt"
        head = rival.verify("r")
        go_on.set()
    assert (type(late.result()), rival.verify("r")) == (RunBusy, head)


def test_lost_commits_and_lost_replies_store_each_entry_once_and_repeat_no_tool(place, link):
    journal, chance, paid = place.journal(link.port), random.Random(1), []
    journal.decide("unbroken", pause(journal, "unbroken"))
    shop(journal).kickoff(run_id="unbroken")
    link.lose = lambda data: commits(data) and chance.choice(["request", "reply", None, None, None])
    crew, rows = shop(journal, paid.append), [{"say": f"refund {n}"} for n in range(101, 106)]
    for row in crew.kickoff_for_each(rows, run_id="b", concurrency=3):
        journal.decide(row.error.run_id, *row.error.pending)
    assert {row.status for row in crew.kickoff_for_each(rows, run_id="b")} == {"completed"}
    journal.delete("b-4")
    direct = place.journal()
    assert sorted(paid) == list(range(101, 106))
    assert [story(direct, f"b-{n}") for n in range(4)] == [story(direct, "unbroken")] * 4
    assert set(link.losses) == {"request", "reply"}


@one_driver
@pytest.mark.parametrize("moment", range(1, 4))
def test_a_decision_that_a_rival_overtakes_between_two_reads_is_refused(place, link, moment):
    def overtake(data):
        if pending.id.encode() in data and next(reads) == moment:
            rival.decide("r", pending, approve=False)

    journal, rival, reads = place.journal(link.port), place.journal(), itertools.count(1)
    pending, link.lose = pause(journal), overtake
    with pytest.raises(ConfigError, match="already denied"):
        journal.decide("r", pending)


def test_a_write_whose_fate_stays_unknown_stops_the_run_before_its_tool(place, link):
    def cut_off_at_the_intent(data):
        seen.append(data)
        if commits(data) and any(b"intent" in each for each in seen):
            link.lose = lambda data: "request"
            return "reply"
        return None

    seen, paid, link.lose = [], [], cut_off_at_the_intent
    crew = shop(place.journal(link.port, timeout=1), paid.append)
    with pytest.raises(JournalError, match="may have been stored"):
        crew.kickoff({"say": "refund 5"}, run_id="r")
    assert (paid, story(place.journal(), "r")[-1][0]) == ([], "intent")


def test_runs_go_on_through_a_crash_of_the_server(place):
    journal, paid = place.journal(lease_seconds=120, timeout=120), []
    restart = threading.Timer(0.3, place.server.start)

    def pay(amount):
        paid.append(amount)
        if amount == 15:
            place.server.stop()
            restart.start()

    rows = [{"say": f"refund {n}"} for n in range(30)]
    batch = shop(journal, pay).kickoff_for_each(rows, run_id="b", concurrency=8)
    restart.join()
    assert [row.raw for row in batch] == [f"Done: refunded {n}" for n in range(30)]
    assert sorted(paid) == list(range(30))
    assert len({journal.verify(run.run_id) for run in journal.runs(status="completed")}) == 31


@one_driver
def test_an_outage_past_the_timeout_leaves_the_tool_in_doubt_and_the_loop_free(place):
    journal, paid = place.journal(lease_seconds=LEASE, timeout=1), []
    crew = shop(journal, lambda amount: (paid.append(amount), place.server.stop()))

    async def main():
        run, turns = asyncio.create_task(crew.kickoff_async({"say": "refund 5"}, run_id="r")), 0
        while not run.done():
            await asyncio.sleep(0.01)
            turns += bool(paid)
        return run.exception(), turns

    error, turns = asyncio.run(main())
    assert (type(error), turns > 5) == (JournalError, True)
    place.server.start()
    until(lambda: place.journal().run("r").status == "interrupted")
    assert (outcome(crew.kickoff, run_id="r").pending[0].kind, paid) == ("in_doubt", [5])


@one_driver
def test_a_busy_batch_is_cancelled_from_elsewhere(place):
    crew, other = shop(place.journal()), place.journal()
    with ThreadPoolExecutor() as pool:
        rows = [{"say": "refund 500"}, {"say": "refund 5"}] * 2000
        batch = pool.submit(outcome, crew.kickoff_for_each, rows, run_id="b", concurrency=20)
        until(lambda: len(other.runs()) == 100)
        other.cancel("b")
    assert isinstance(getattr(batch.result(), "stopped", batch.result()), RunCancelled)
    assert {run.status for run in other.runs(limit=4000)} == {"completed", "cancelled"}


@one_driver
def test_a_deleted_run_leaves_nothing_behind(place):
    journal = place.journal()
    journal.decide("secret", pause(journal, "secret", owner="secret"))
    assert "refund 500" in place.dump()
    journal.delete("secret")
    left = place.dump().splitlines()
    assert [line for line in left if "secret" in line or "refund" in line] == []
    assert sum(line.startswith(("INSERT", "[")) for line in left) <= 3  # Format, counter, receipt.


@one_driver
def test_damage_is_named_and_hides_no_other_run(place):
    journal = place.journal()
    say(journal, "hi", "a"), say(journal, "hi", "b")
    place.change(
        "UPDATE crewai_journal_entries SET body = 'x' WHERE run = 1 AND number = 1",
        ["LSET", "crewai_journal:entries:1", 0, "x"],
    )
    with pytest.raises(JournalError, match="'a' is damaged: entry 1 was changed"):
        shop(journal).kickoff(run_id="a")
    assert [bool(run.error) for run in journal.runs()] == [False, True]


@one_driver
def test_a_newer_layout_is_refused(place):
    say(place.journal(), "hi")
    place.change(
        "UPDATE crewai_journal_format SET version = 2", ["SET", "crewai_journal:format", 2]
    )
    with pytest.raises(JournalError, match=r"format 2.*Upgrade"):
        place.journal().runs()


@one_driver
def test_names_keep_journals_apart(place):
    name = "app:runs" if place.kind == "redis" else "other"
    first, second = place.journal(), place.journal(name=name)
    assert [say(first, "a", "r").raw, say(second, "b", "r").raw] == ["Done: a", "Done: b"]
    first.delete("r")
    assert (first.runs(), ids(second.runs())) == ([], ["r"])
