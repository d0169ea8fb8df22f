"""What every kind of journal does."""

import asyncio
import hashlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from crewai_py import ConfigError, JournalError, ModelError, RunBusy, RunCancelled, RunNotFound
from crewai_py.journal import Decision
from tests.journal_store.helpers import (
    ids,
    outcome,
    pause,
    say,
    shop,
    start_together,
    tell,
    wait_for_go,
)

ODD = [
    "a\0b",
    "\udcff",
    "🐝\u2028é",
    "'; DROP TABLE runs; --",
    '"%_*?\\',
    "../a\n",
    "007",
    "x" * 5000,
]


def test_a_listing_is_an_inbox_with_results_errors_and_open_requests(journal):
    assert journal.runs() == []
    output = say(journal, "refund 5", "done")
    assert isinstance(outcome(say, journal, "fail", "broken"), ModelError)
    pending = pause(journal, "waiting")

    waiting, broken, done = journal.runs()
    assert (waiting.status, waiting.pending) == ("paused", [pending])
    assert (broken.status, broken.error) == ("failed", "ModelError: Down.")
    assert (done.status, done.raw, done.inputs) == ("completed", output.raw, {"say": "refund 5"})
    assert (done.token_usage, done.model_calls, done.tool_calls) == (output.token_usage, 2, 1)
    assert done.created_at <= done.updated_at <= time.time()
    assert journal.runs(status="paused") == [waiting] == [journal.run("waiting")]


def test_filters_combine(journal):
    shop(journal, name="north").kickoff({"say": "hi"}, run_id="a", owner="ann")
    outcome(shop(journal, name="north").kickoff, {"say": "fail"}, run_id="b", owner="ann")
    shop(journal, name="south").kickoff({"say": "hi"}, run_id="c", owner="bo")
    assert ids(journal.runs(name="north")) == ids(journal.runs(owner="ann")) == ["b", "a"]
    assert ids(journal.runs(status="completed")) == ["c", "a"]
    assert ids(journal.runs(status="completed", name="north", owner="ann")) == ["a"]
    assert journal.runs(name="south", owner="ann") == journal.runs(owner="") == []


def test_paging_skips_and_repeats_nothing_while_runs_come_and_go(journal):
    for run_id in "abcdef":
        say(journal, "hi", run_id)
    first = journal.runs(limit=2)
    assert (ids(first), ids(journal.runs(limit=2, before="e"))) == (["f", "e"], ["d", "c"])
    for run_id in "fed":
        journal.delete(run_id)
    say(journal, "hi", "new")
    second = journal.runs(limit=2, before=first[-1])
    third = journal.runs(limit=2, before=second[-1])
    assert (ids(second), ids(third), journal.runs(before=third[-1])) == (["c", "b"], ["a"], [])


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda journal: journal.runs(status="done"), "completed"),
        (lambda journal: journal.runs(state="paused"), "status"),
        (lambda journal: journal.runs(limit=0), "limit="),
        (lambda journal: journal.runs(before=3), "before="),
        (lambda journal: journal.runs(owner=7), "owner="),
        (lambda journal: journal.run(None), "run_id="),
        (lambda journal: journal.export("r", 1), "path="),
        (lambda journal: journal.decide("r", "p", "no"), "approve="),
        (lambda journal: journal.decide("r", "p", Decision(), by="ann"), "not both"),
    ],
)
def test_a_bad_argument_is_named(journal, call, named):
    with pytest.raises(ConfigError, match=named):
        call(journal)


def test_another_owners_run_looks_like_no_run(journal):
    def refusals():
        methods = ["run", "entries", "verify", "export", "delete", "cancel"]
        errors = [outcome(getattr(journal, name), "r", owner="bo") for name in methods]
        errors.append(outcome(journal.decide, "r", "p", owner="bo"))
        errors.append(outcome(journal.runs, before="r", owner="bo"))
        return {(type(error), str(error)) for error in errors}

    absent = refusals()
    pending = pause(journal, owner="ann")
    assert refusals() == absent == {(RunNotFound, "The journal has no run 'r'.")}
    for other in ("bo", None):
        with pytest.raises(RunNotFound):
            shop(journal).kickoff(run_id="r", owner=other)
    assert journal.run("r").pending == journal.run("r", owner="ann").pending == [pending]


def test_the_first_decision_stands_and_repeating_it_is_harmless(journal):
    pending = pause(journal)
    with pytest.raises(ConfigError, match=pending.id):
        journal.decide("r", "typo")
    with pytest.raises(ConfigError, match="amount"):
        journal.decide("r", pending, arguments={"amount": "lots"})
    for _ in range(2):
        journal.decide("r", pending.id, by="ann", arguments={"amount": 50})
    with pytest.raises(ConfigError, match="already approved by 'ann'"):
        journal.decide("r", pending, False, by="bo")
    assert journal.run("r").pending == []
    assert shop(journal).kickoff(run_id="r").raw == "Done: refunded 50"
    assert [entry.type for entry in journal.entries("r")].count("decision") == 1


def test_of_threads_that_decide_at_once_one_wins(journal):
    pending = pause(journal)
    with ThreadPoolExecutor(8) as pool:
        said = pool.map(lambda by: outcome(journal.decide, "r", pending, by=by), "abcdefgh")
    assert sorted(type(each).__name__ for each in said) == ["ConfigError"] * 7 + ["Decision"]


def decide_in_child(journal, pending_id, amount):
    journal.runs()
    wait_for_go()
    tell(
        isinstance(outcome(journal.decide, "r", pending_id, arguments={"amount": amount}), Decision)
    )


@pytest.mark.slow
def test_of_processes_that_decide_at_once_one_wins(journal, spawn):
    pending = pause(journal)
    children = [spawn(decide_in_child, journal, pending.id, amount) for amount in range(6)]
    start_together(children)
    [winner] = [amount for amount, child in enumerate(children) if child.hear()]
    assert shop(journal).kickoff(run_id="r").raw == f"Done: refunded {winner}"


def test_an_expired_request_leaves_the_inbox_and_counts_as_denied(journal, monkeypatch):
    pending, refunds = pause(journal, decision_timeout=60), []
    assert journal.run("r").pending == [pending]
    monkeypatch.setattr(time, "time", lambda: pending.expires_at + 1)
    assert journal.run("r").pending == []
    with pytest.raises(ConfigError, match="expired"):
        journal.decide("r", pending)
    shop(journal, refunds.append).kickoff(run_id="r")
    assert (journal.run("r").status, refunds) == ("completed", [])


def test_cancel_is_final(journal):
    pending = pause(journal)
    journal.cancel("r")
    head = journal.verify("r")
    journal.cancel("r")
    with pytest.raises(ConfigError, match="cancelled"):
        journal.decide("r", pending)
    with pytest.raises(RunCancelled, match="final"):
        shop(journal).kickoff(run_id="r")
    run = journal.run("r")
    assert (run.status, run.pending, journal.verify("r")) == ("cancelled", [], head)


def test_a_completed_run_cannot_be_cancelled(journal):
    say(journal, "hi", "r")
    with pytest.raises(ConfigError, match="has completed"):
        journal.cancel("r")
    assert shop(journal).kickoff(run_id="r").raw == "Done: hi"


def test_cancel_stops_a_worker_and_keeps_what_its_tool_did(journal):
    crew = shop(journal, lambda _: journal.cancel("r"))
    with pytest.raises(RunCancelled):
        crew.kickoff({"say": "refund 5"}, run_id="r")
    assert (journal.run("r").status, len(crew.agents[0].llm.requests)) == ("cancelled", 1)
    assert "refunded 5" in journal.export("r")
    journal.delete("r")  # The worker has let go.


def test_a_run_at_work_can_be_read_but_not_joined_or_deleted(journal):
    seen = []

    def during(_):
        seen.extend([journal.run("r").status, journal.entries("r")[-1].type])
        seen.append(type(outcome(journal.delete, "r")))
        seen.append(type(outcome(shop(journal).kickoff, run_id="r")))

    shop(journal, during).kickoff({"say": "refund 5"}, run_id="r")
    assert seen == ["running", "intent", RunBusy, RunBusy]


def test_a_deleted_run_is_gone_with_its_decisions(journal):
    say(journal, "hi", "kept")
    head, pending = journal.verify("kept"), pause(journal)
    journal.decide("r", pending)
    journal.delete("r")
    assert isinstance(outcome(journal.entries, "r"), RunNotFound)
    assert (ids(journal.runs()), journal.verify("kept")) == (["kept"], head)
    assert pause(journal).id != pending.id


def test_an_export_can_be_checked_without_the_library(journal, tmp_path):
    say(journal, "refund 5", "r")
    text = journal.export("r", tmp_path / "r.jsonl")
    assert (tmp_path / "r.jsonl").read_bytes() == text.encode("ascii")
    previous = ""
    for line, entry in zip(text.splitlines(), journal.entries("r"), strict=True):
        stored = line.partition(',"entry":')[2][:-1]
        previous = hashlib.sha256(f"{previous}\nr\n{entry.number}\n{stored}".encode()).hexdigest()
        expected = {"run_id": "r", "number": entry.number, "hash": previous, "entry": entry.data}
        assert json.loads(line) == expected
    assert journal.verify("r") == previous
    with pytest.raises(JournalError, match="Cannot export"):
        journal.export("r", tmp_path)


def test_a_head_hash_holds_as_its_run_grows_and_for_no_other_run(journal):
    journal.decide("r", pause(journal))
    earlier = journal.verify("r")
    shop(journal).kickoff(run_id="r")
    assert journal.verify("r", earlier) == journal.entries("r")[-1].hash != earlier
    say(journal, "hi", "other")
    with pytest.raises(JournalError, match="another run's"):
        journal.verify("other", head=earlier)


@pytest.mark.parametrize("odd", ODD, ids=range(len(ODD)))
def test_any_text_can_be_an_id_an_owner_a_name_or_content(journal, odd):
    say(journal, "hi", "a")
    crew, inputs = shop(journal, name=odd), {"say": "refund 500", odd: odd}
    [pending] = outcome(crew.kickoff, inputs, run_id=odd, owner=odd).pending
    assert isinstance(outcome(journal.decide, odd, odd), ConfigError)
    journal.decide(odd, pending, by=odd, result=f"<{odd}>".replace("\n", ""))
    answer = crew.kickoff(run_id=odd, owner=odd).raw
    assert answer == f"Done: <{odd}>".replace("\n", "") == crew.kickoff(run_id=odd, owner=odd).raw
    [run] = journal.runs(owner=odd, name=crew.name)
    assert (run.run_id, run.owner, run.name, run.inputs) == (odd, odd, crew.name, inputs)
    assert {json.loads(line)["run_id"] for line in journal.export(odd).splitlines()} == {odd}
    journal.delete(odd)
    assert ids(journal.runs()) == ["a"]


def test_each_method_has_an_async_form(journal):
    pending = pause(journal)

    async def main():
        assert await journal.runs_async() == [await journal.run_async("r")] == journal.runs()
        assert (await journal.decide_async("r", pending, by="ann")).by == "ann"
        assert (await journal.entries_async("r"))[-1].hash == await journal.verify_async("r")
        assert await journal.export_async("r") == journal.export("r")
        await journal.cancel_async("r")
        assert journal.run("r").status == "cancelled"
        await journal.delete_async("r")
        await journal.close_async()
        with pytest.raises(RunNotFound):
            await journal.run_async("r")

    asyncio.run(main())


@pytest.mark.slow
def test_a_kickoff_cancelled_at_any_moment_can_be_resumed_at_once(journal):
    crew = shop(journal)

    async def main():
        for turns in range(1, 25):
            task = asyncio.create_task(crew.kickoff_async({"say": "hi"}, run_id=f"r{turns}"))
            for _ in range(turns):
                time.sleep(0.0003)  # Lets the journal answer while the loop cannot hear it.
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            assert (await crew.kickoff_async({"say": "hi"}, run_id=f"r{turns}")).raw == "Done: hi"

    asyncio.run(main())


def resume_in_child(journal):
    journal.runs()
    wait_for_go()
    tell(
        type(outcome(shop(journal, lambda _: wait_for_go("working")).kickoff, run_id="r")).__name__
    )


@pytest.mark.slow
def test_of_eight_processes_that_resume_a_run_exactly_one_works(journal, spawn):
    journal.decide("r", pause(journal))
    children = [spawn(resume_in_child, journal) for _ in range(8)]
    start_together(children)
    said = [child.hear() for child in children]
    assert sorted(said) == ["RunBusy"] * 7 + ["working"]
    worker = children[said.index("working")]
    worker.go()
    assert (worker.hear(), journal.run("r").raw) == ("CrewOutput", "Done: refunded 500")
