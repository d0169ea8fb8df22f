"""Batches with a journal."""

import random
import time

import pytest

from crewai_py import (
    ConfigError,
    Crew,
    Limits,
    RunBusy,
    RunCancelled,
    RunDiverged,
    RunNotFound,
    Task,
)
from tests.benchmarks.journal_batch import run_killed_twice
from tests.journal_store.helpers import clerk, hang, ids, kill, outcome, say, shop, short_leased


def refunds_of(*amounts):
    return [{"say": f"refund {amount}"} for amount in amounts]


def test_each_row_is_a_run_and_a_finished_one_is_not_done_again(journal):
    paid = []
    crew = shop(journal, paid.append)
    first = crew.kickoff_for_each(refunds_of(1, 1, 2), owner="ann")
    again = crew.kickoff_for_each(refunds_of(1, 1, 2, 3), run_id=first.run_id, owner="ann")
    assert [row.raw for row in again] == [f"Done: refunded {n}" for n in (1, 1, 2, 3)]
    assert [row.output.replayed for row in again] == [True, True, True, False]
    assert (sorted(paid), len(crew.agents[0].llm.requests)) == ([1, 1, 2, 3], 8)
    assert again.token_usage.successful_requests == 8
    rows = journal.runs(batch=first.run_id, owner="ann")
    assert sorted(ids(rows)) == [f"{first.run_id}-{n}" for n in range(4)]
    with pytest.raises(RunNotFound):
        crew.kickoff_for_each(refunds_of(1), run_id=first.run_id, owner="bo")


def test_a_paused_or_failed_row_holds_up_no_other_and_is_taken_up_later(journal):
    paid, rows = [], [*refunds_of(500, 1), {"say": "fail"}, {"say": object()}, "text"]
    crew = shop(journal, paid.append)
    first = crew.kickoff_for_each(rows, run_id="b", concurrency=1)
    assert [row.status for row in first] == ["paused", "completed", "failed", "failed", "failed"]
    assert journal.run("b").raw == "1 completed, 3 failed, 1 paused"
    [waiting] = journal.runs(batch="b", status="paused")
    assert waiting.pending == first[0].error.pending
    journal.decide(waiting.run_id, waiting.pending[0])
    again = crew.kickoff_for_each(rows, run_id="b")
    assert (again[0].raw, paid) == ("Done: refunded 500", [1, 500])
    assert sum("fail" in request.text for request in crew.agents[0].llm.requests) == 2


def test_the_budget_remembers_what_was_spent(journal):
    crew, rows = shop(journal), refunds_of(1, 2, 3)

    def run(calls):
        limits = Limits(model_calls=calls)
        batch = crew.kickoff_for_each(rows, run_id="b", concurrency=1, limits=limits)
        return batch.counts["completed"], bool(batch.stopped), len(crew.agents[0].llm.requests)

    assert [run(3), run(3), run(4)] == [(1, True, 3), (1, True, 3), (2, True, 4)]
    assert journal.run("b").raw == "2 completed, ended early"
    assert [run(6), run(6)] == [(3, False, 6)] * 2


@pytest.mark.parametrize("amounts", [(9, 1, 2, 3), (2, 1, 3), (1, 3), (1, 2, 4, 3)])
def test_changed_or_shifted_rows_are_refused_before_any_work(journal, amounts):
    paid, seen = [], []
    crew = shop(journal, paid.append)
    crew.kickoff_for_each(refunds_of(1, 2, 3), run_id="b")
    with pytest.raises(RunDiverged, match="same order"):
        crew.kickoff_for_each(refunds_of(*amounts), run_id="b", concurrency=8, on_row=seen.append)
    assert sorted(paid) == [1, 2, 3]
    assert all(row.raw.split()[-1] == row.inputs["say"].split()[-1] for row in seen)
    assert crew.kickoff_for_each(refunds_of(1, 2, 3), run_id="b").counts == {"completed": 3}


def test_a_row_is_corrected_by_deleting_its_run(journal):
    crew = shop(journal)
    crew.kickoff_for_each([{"say": "fail"}, {"say": 1, "a": 2}], run_id="b")
    journal.delete("b-0")
    batch = crew.kickoff_for_each([{"say": "hi"}, {"a": 2, "say": 1}], run_id="b")
    assert [row.raw for row in batch] == ["Done: hi", "Done: 1"]
    with pytest.raises(RunDiverged):
        crew.kickoff_for_each([{"say": "hi"}, {"say": True, "a": 2}], run_id="b")


def orders(*numbers):
    return [{"id": number, "say": f"refund {number}"} for number in numbers]


@pytest.mark.parametrize("first", [None, "id"])
def test_with_a_key_rows_may_move_come_and_go(journal, first):
    chance, paid, given = random.Random(1), [], {1, 2, 3}
    crew = shop(journal, paid.append)
    crew.kickoff_for_each(orders(1, 2, 3), run_id="b", key=first)
    for key in ["id", ("id", "say"), lambda row: row["id"], "id"]:
        numbers = chance.sample(range(1, 9), 4)
        batch = crew.kickoff_for_each(orders(*numbers), run_id="b", key=key)
        assert [row.raw for row in batch] == [f"Done: refunded {n}" for n in numbers]
        assert [row.output.replayed for row in batch] == [n in given for n in numbers]
        given |= set(numbers)
    assert sorted(paid) == sorted(given)


def test_an_edited_or_repeated_key_fails_its_row_alone(journal):
    paid = []
    crew = shop(journal, paid.append)
    crew.kickoff_for_each(orders(1, 2), run_id="b", key="id")
    rows = [{"id": "2", "say": "refund 9"}, *orders(1, 1, 3, 3), {"id": " ", "say": "refund 8"}]
    batch = crew.kickoff_for_each(rows, run_id="b", key="id")
    causes = ["journal.delete('b-1')", "None", "Rows 1 and 2", "None", "Rows 3 and 4", "is empty"]
    assert all(cause in str(row.error) for cause, row in zip(causes, batch, strict=True))
    assert sorted(paid) == [1, 2, 3]
    journal.delete("b-1")
    assert crew.kickoff_for_each(rows[:1], run_id="b", key="id")[0].raw == "Done: refunded 9"


def test_a_paused_row_goes_on_from_its_new_place(journal):
    paid = []
    crew = shop(journal, paid.append)
    waiting = crew.kickoff_for_each(orders(500), run_id="b", key="id")[0].error
    journal.decide(waiting.run_id, waiting.pending[0])
    batch = crew.kickoff_for_each(orders(1, 500), run_id="b", key="id")
    assert ([row.output.run_id for row in batch], sorted(paid)) == (["b-1", "b-0"], [1, 500])


def test_a_key_that_the_stored_rows_lack_is_refused(journal):
    shop(journal).kickoff_for_each(refunds_of(1), run_id="b")
    with pytest.raises(ConfigError, match="does not fit the stored row 'b-0'"):
        shop(journal).kickoff_for_each(orders(1), run_id="b", key="id")


def test_a_row_that_moves_to_the_place_of_one_never_stored_is_not_done_again(journal):
    paid = []
    crew = shop(journal, paid.append)
    crew.kickoff_for_each([{"say": None}, *refunds_of(2)], run_id="b")
    assert (crew.kickoff_for_each(refunds_of(2), run_id="b")[0].output.replayed, paid) == (
        True,
        [2],
    )
    for _ in range(2):  # Two rows that are alike are still two.
        assert crew.kickoff_for_each(refunds_of(2, 2), run_id="b").counts == {"completed": 2}
        assert paid == [2, 2]


@pytest.mark.parametrize("hooks", [[], [lambda inputs: inputs | {"file": inputs["file"].lower()}]])
def test_a_stored_row_keeps_its_file_from_a_new_row(journal, tmp_path, hooks):
    task = Task("{say}", output_file=tmp_path / "{file}.md")
    crew = Crew([clerk()], [task], journal=journal, before_kickoff_callbacks=hooks)
    old, new = {"say": "old", "file": "A" if hooks else "a"}, {"say": "new", "file": "a"}
    crew.kickoff_for_each([old], run_id="b", key="say")
    for rows in ([new, old], [new]):
        batch = crew.kickoff_for_each(rows, run_id="b", key="say")
        assert [row.status for row in batch] == ["failed", "completed"][: len(rows)]
        assert "output file of 'b-0'" in str(batch[0].error)
    assert ((tmp_path / "a.md").read_text(), len(crew.agents[0].llm.requests)) == ("Done: old", 1)


def test_rows_that_were_stored_with_one_file_are_read_back(journal, tmp_path):
    crew = Crew([clerk()], [Task("{say}", output_file=tmp_path / "a.md")], journal=journal)
    crew.on_shared_file = "replace"
    crew.kickoff_for_each(refunds_of(1, 2), run_id="b")
    crew.on_shared_file = "fail"
    batch = crew.kickoff_for_each(refunds_of(1, 2, 3), run_id="b")
    assert [row.status for row in batch] == ["completed", "completed", "failed"]


def test_a_run_that_began_with_the_word_none_goes_on(journal, monkeypatch):
    crew = Crew([clerk()], [Task("refund 500\nNote: {note}")], journal=journal)
    with monkeypatch.context() as released:
        released.setattr("crewai_py.engine.spec.CrewSpec.missing_value", lambda *_: None)
        waiting = crew.kickoff_for_each([{"note": None}], run_id="b")[0].error
    journal.decide(waiting.run_id, waiting.pending[0])
    old, new = crew.kickoff_for_each([{"note": None}] * 2, run_id="b")
    assert (old.raw, new.status, ids(journal.runs(batch="b"))) == (
        "Done: refunded 500",
        "failed",
        ["b-0"],
    )


def test_a_changed_task_gets_no_old_answer(journal):
    shop(journal).kickoff_for_each([{"say": "hi"}], run_id="b")
    changed = Crew([clerk()], [Task("Shout {say}")], journal=journal)
    assert isinstance(changed.kickoff_for_each([{"say": "hi"}], run_id="b")[0].error, RunDiverged)


def test_a_run_that_only_has_a_rows_id_is_not_taken_for_it(journal):
    say(journal, "hi", "b-0")
    [row] = shop(journal).kickoff_for_each([{"say": "hi"}], run_id="b")
    assert "not part of 'b'" in str(row.error)
    journal.delete("b")
    assert ids(journal.runs(status="completed")) == ["b-0"]


def test_a_batch_inside_a_tool_is_part_of_that_run(journal):
    answers = []

    def inner(_):
        answers.extend(row.raw for row in shop(journal).kickoff_for_each([{"say": "hi"}] * 2))

    shop(journal, inner).kickoff({"say": "refund 5"}, run_id="r")
    assert (answers, ids(journal.runs())) == (["Done: hi"] * 2, ["r"])
    assert journal.run("r").model_calls == 4


def test_a_batch_has_one_worker(journal):
    seen = []
    crew = shop(journal, lambda _: seen.append(outcome(crew.kickoff_for_each, [], run_id="b")))
    crew.kickoff_for_each(refunds_of(1), run_id="b")
    assert isinstance(seen[0], RunBusy)


def test_cancelling_a_batch_stops_it_and_cancels_its_unfinished_rows(journal):
    paid = []

    def on_row(row):
        if row.index == 1:
            journal.cancel("b")

    with pytest.raises(RunCancelled, match="'b'"):
        shop(journal, paid.append).kickoff_for_each(
            refunds_of(500, 1, 2, 3), run_id="b", concurrency=1, on_row=on_row
        )
    statuses = {run.run_id: run.status for run in journal.runs()}
    assert (statuses, paid) == ({"b": "cancelled", "b-0": "cancelled", "b-1": "completed"}, [1])
    journal.delete("b")
    assert journal.runs() == []


def test_one_cancelled_row_does_not_stop_a_batch_and_an_idle_batch_can_be_cancelled(journal):
    crew, rows = shop(journal), refunds_of(500, 600, 1)
    crew.kickoff_for_each(rows, run_id="b")
    journal.cancel("b-0")
    again = crew.kickoff_for_each(rows, run_id="b", concurrency=1)
    assert [row.status for row in again] == ["failed", "paused", "completed"]
    journal.cancel("b")
    assert journal.runs(status="paused") == []


def hang_in_second_row(journal):
    crew = shop(journal, lambda amount: hang(amount) if amount == 2 else time.sleep(1.5))
    crew.kickoff_for_each(refunds_of(1, 2, 3), run_id="b", concurrency=1, limits=Limits(seconds=50))


@pytest.mark.slow
def test_a_crash_keeps_rows_and_time_spent_and_leaves_the_open_tool_to_a_person(journal, spawn):
    child, paid = spawn(hang_in_second_row, short_leased(journal)), []
    child.hear()
    kill(child, journal)
    crew, rows = shop(journal, paid.append), refunds_of(1, 2, 3)
    late = crew.kickoff_for_each(rows, run_id="b", limits=Limits(seconds=1.4))
    assert (late.stopped.limit, paid) == ("seconds", [])
    batch = crew.kickoff_for_each(rows, run_id="b")
    assert ([row.status for row in batch], paid) == (["completed", "paused", "completed"], [3])
    assert batch[1].error.pending[0].kind == "in_doubt"


@pytest.mark.slow
def test_a_batch_that_is_killed_twice_does_every_row_once(tmp_path):
    pytest.importorskip("resource")
    result = run_killed_twice(tmp_path, 300)
    assert (result["rows completed"], result["tools run"], result["distinct"]) == (300, 300, 300)
    assert result["model calls stored"] == 600
