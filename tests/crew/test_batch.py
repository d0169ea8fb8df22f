import asyncio
import contextlib
import csv
import io
import itertools
import os
import sqlite3

import pytest

from crewai_py import (
    Agent,
    CancelToken,
    ConfigError,
    Crew,
    CrewError,
    Limits,
    ModelError,
    RunCancelled,
    RunPaused,
    Task,
    tool,
)
from crewai_py.journal import SQLiteJournal
from crewai_py.testing import MockLLM, ToolCall
from tests.support.crews import crew_of


def doubler(model=lambda n: n * 2, **options):
    async def reply(request):
        n = int(request.messages[-1].content.split()[1])
        await asyncio.sleep(0.001 * (n % 3))
        result = model(n)
        return await result if asyncio.iscoroutine(result) else result

    return Crew([Agent("A", llm=MockLLM(reply))], [Task("Double {n}", output_type=int)], **options)


def numbers(count=None):
    return ({"n": n} for n in itertools.islice(itertools.count(), count))


def test_rows_come_back_in_order_each_with_its_output_or_error():
    crew = doubler(lambda n: ModelError("Down.") if n == 2 else n * 2)
    batch = crew.kickoff_for_each(inputs=[{"m": 0}, *numbers(5)], run_id="b")
    assert [row.status for row in batch] == [
        "failed",
        "completed",
        "completed",
        "failed",
        "completed",
        "completed",
    ]
    assert [row.value for row in batch if row.output] == [0, 2, 6, 8]
    assert (batch[1].raw, batch[1].output.run_id, batch[3].error.run_id) == ("0", "b-1", "b-3")
    assert (batch.stopped, list(batch.remaining)) == (None, [])
    assert batch.token_usage.successful_requests == 4
    with pytest.raises(ConfigError, match="needs the input 'n'"):
        batch[0].raw  # noqa: B018


def test_inputs_are_read_lazily_within_the_concurrency():
    read, ended, ahead = [], [], []

    def rows():
        for row in numbers(30):
            read.append(row)
            ahead.append(len(read) - len(ended))
            yield row

    batch = doubler().kickoff_for_each(rows(), concurrency=3, on_row=ended.append, keep=False)
    assert (max(ahead), len(ended), len(batch), batch.counts) == (3, 30, 0, {"completed": 30})


def test_a_cursor_and_on_row_are_used_on_the_thread_that_started_the_batch():
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.execute("create table done (n)")
        rows = ({"n": n} for (n,) in db.execute("values (1), (2), (3)"))
        doubler().kickoff_for_each(
            rows, on_row=lambda row: db.execute("insert into done values (?)", [row.value])
        )
        assert db.execute("select sum(n) from done").fetchone() == (12,)


def test_a_spent_budget_stops_new_rows_without_failing_them():
    batch = doubler().kickoff_for_each(numbers(), limits=Limits(model_calls=10))
    assert (batch.counts["completed"], batch.counts["failed"]) == (10, 0)
    assert batch.stopped.limit == "model_calls"
    assert [next(batch.remaining)["n"] for _ in range(6)] == [10, 11, 12, 13, 14, 15]
    assert doubler().kickoff_for_each(numbers(10), limits=Limits(model_calls=10)).stopped is None


def test_a_row_cut_short_by_the_batchs_budget_is_stopped_but_by_its_own_has_failed():
    def crew(**options):
        return Crew([Agent("A", llm=MockLLM(lambda _: "ok"))], [Task("a"), Task("b")], **options)

    limits = Limits(model_calls=3)
    batch = crew().kickoff_for_each(numbers(3), limits=limits, concurrency=1)
    assert ([row.status for row in batch], len(list(batch.remaining))) == (
        ["completed", "stopped"],
        2,
    )
    own = crew(limits=Limits(model_calls=1)).kickoff_for_each(
        numbers(3), limits=Limits(model_calls=9)
    )
    assert (own.counts, own.stopped) == ({"failed": 3}, None)


def test_an_exhausted_quota_stops_the_batch_and_the_rest_can_be_run_later():
    crew = doubler(lambda n: ModelError("No credit.", reason="quota") if n >= 5 else n)
    batch = crew.kickoff_for_each(numbers(100))
    assert (batch.counts["completed"], batch.counts["failed"], batch.stopped.reason) == (
        5,
        0,
        "quota",
    )
    assert [row.inputs["n"] for row in doubler().kickoff_for_each(batch.remaining)] == list(
        range(5, 100)
    )


def test_fail_fast_starts_no_row_after_a_failure():
    crew = doubler(lambda n: ModelError("Down.") if n == 1 else n)
    batch = crew.kickoff_for_each(numbers(), fail_fast=True, concurrency=1)
    assert [row.status for row in batch] == ["completed", "failed"]


@pytest.mark.slow
def test_a_deadline_ends_the_batch_and_keeps_what_is_done():
    crew = doubler(lambda n: asyncio.sleep(60) if n >= 2 else n)
    batch = crew.kickoff_for_each(numbers(8), limits=Limits(seconds=1))
    assert (batch.counts, batch.stopped.limit) == ({"completed": 2}, "seconds")
    assert [row["n"] for row in batch.remaining] == [2, 3, 4, 5, 6, 7]


def test_a_cancel_or_a_broken_iterable_raises_with_the_finished_rows():
    def broken():
        yield from numbers(3)
        raise OSError("disk")

    with pytest.raises(CrewError, match="disk") as caught:
        doubler().kickoff_for_each(broken())
    assert [row.value for row in caught.value.partial] == [0, 2, 4]
    token = CancelToken()
    with pytest.raises(RunCancelled) as caught:
        doubler().kickoff_for_each(numbers(), cancel=token, on_row=lambda _: token.cancel())
    assert caught.value.partial[0].value == 0


def test_an_async_batch_takes_an_async_iterable_and_shows_progress(capsys):
    async def rows():
        for row in numbers(6):
            yield row

    async def main():
        first = await doubler().kickoff_for_each_async(rows(), limits=Limits(model_calls=2))
        return await doubler().kickoff_for_each_async(first.remaining, progress=True)

    assert [row.value for row in asyncio.run(main())] == [4, 6, 8, 10]
    assert "4 rows done, 0 failed" in capsys.readouterr().err


def test_a_batch_in_a_tool_counts_toward_the_enclosing_run():
    def many():
        return [row.value for row in doubler().kickoff_for_each(numbers(3))]

    result = crew_of([ToolCall("many"), "ok"], [many]).kickoff()
    assert (result.tool_traces[0].output, result.token_usage.successful_requests) == (
        "[0, 2, 4]",
        5,
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: doubler().kickoff_for_each({"n": 1}), "iterable of dicts"),
        (lambda: doubler().kickoff_for_each([], concurency=2), "Did you mean 'concurrency'"),
        (lambda: doubler().kickoff_for_each([], key=3), "name of an input"),
        (lambda: Crew([Agent("A")], [Task("x")]).kickoff_for_each(numbers()), "no model"),
    ],
)
def test_a_mistake_in_the_batch_raises_instead_of_failing_every_row(call, message):
    with pytest.raises(ConfigError, match=message):
        call()


def test_a_row_keeps_its_inputs_when_the_iterable_reuses_one_dict():
    def rows():
        shared = {}
        for shared["n"] in range(3):
            yield shared

    crew = Crew([Agent("A", llm=MockLLM(lambda request: "Done."))], [Task("Do {n}.")])
    assert [row.inputs for row in crew.kickoff_for_each(rows())] == [{"n": n} for n in range(3)]


def echo(*tasks, **options):
    return Crew([Agent("A", llm=MockLLM(lambda r: r.messages[-1].content))], tasks, **options)


def test_a_ragged_row_fails_before_any_call_unless_its_missing_cell_is_unused():
    text = "item,review,note\nlamp,Bright, but,hot\nchair\nrug,Soft\nmat,,\n"
    crew = echo(Task("Review: {review}"))
    long, short, *others = crew.kickoff_for_each(csv.DictReader(io.StringIO(text)))
    assert "more cells than the header" in str(long.error)
    assert "'review' is None" in str(short.error)
    assert [row.raw for row in others] == ["Review: Soft", "Review:"]
    assert len(crew.agents[0].llm.requests) == 2


@pytest.mark.parametrize("value", [None, float("nan")])
@pytest.mark.parametrize("task", [Task("{a b}"), Task("x", output_file="{a b}.md")])
def test_a_missing_value_is_never_filled_in_as_a_word(value, task):
    with pytest.raises(ConfigError, match=f"'a b' is {value}"):
        echo(task).kickoff({"a b": value})
    with pytest.raises(ConfigError, match=f"'a b' is {value}"):
        echo(task, before_kickoff_callbacks=[lambda _: {"a b": value}]).kickoff()


def test_a_callback_may_supply_a_missing_value_and_any_column_name_is_filled():
    crew = echo(
        Task('{Price (€)} {"a": 1} {x y}'), before_kickoff_callbacks=[lambda _: {"Price (€)": 5}]
    )
    assert crew.kickoff({"Price (€)": None}).raw == '5 {"a": 1} {x y}'


def test_a_repeated_key_is_not_run_twice():
    batch = doubler().kickoff_for_each([{"n": 1}, {"n": "1 "}, {"m": 2}], key="n")
    assert [row.status for row in batch] == ["completed", "failed", "failed"]
    assert "needs the input 'n'" in str(batch[2].error)


def test_one_file_for_all_rows_is_refused_before_any_call(tmp_path):
    crew = echo(Task("{n}", output_file=tmp_path / "a.md"))
    with pytest.raises(ConfigError, match="Every row would write"):
        crew.kickoff_for_each(numbers())
    assert not crew.agents[0].llm.requests
    assert crew.kickoff_for_each([{"n": 1}]).counts == {"completed": 1}
    crew.on_shared_file = "replace"
    crew.kickoff_for_each(numbers(3), concurrency=1)
    assert (tmp_path / "a.md").read_text() == "2"


def test_a_file_belongs_to_the_first_row_that_names_it(tmp_path):
    crew = echo(
        Task("{n}", output_file="{f}.md"), Task("x", output_file="{f}-2.md"), output_dir=tmp_path
    )
    rows = [{"n": n, "f": name} for n, name in enumerate(["a", "b", "./a", "b-2"])]
    batch = crew.kickoff_for_each(rows, run_id="r")
    assert [row.status for row in batch] == ["completed", "completed", "failed", "failed"]
    assert "output file of 'r-1'" in str(batch[3].error)
    assert ((tmp_path / "a.md").read_text(), len(crew.agents[0].llm.requests)) == ("0", 4)


@pytest.mark.skipif(os.name == "nt", reason="Its null device is no path.")
def test_rows_may_share_a_device():
    batch = echo(Task("{n}", output_file=os.devnull)).kickoff_for_each(numbers(2))
    assert batch.counts == {"completed": 2}


def test_two_tasks_share_a_file_only_if_asked_to(tmp_path):
    tasks = [
        Task(text, output_file=tmp_path / name, context=[])
        for text, name in [("a", "x"), ("b", "{n}")]
    ]
    with pytest.raises(ConfigError, match=r"would both write.*on_shared_file"):
        echo(*tasks).kickoff({"n": "x"})
    echo(*tasks, on_shared_file="replace").kickoff({"n": "x"})
    assert (tmp_path / "x").read_text() == "b"


def test_a_run_that_began_with_a_shared_file_goes_on_and_a_new_one_is_not_stored(tmp_path):
    tasks = [Task(text, output_file=tmp_path / "x", context=[], human_input=True) for text in "ab"]
    with SQLiteJournal(tmp_path / "runs.db") as journal:
        with pytest.raises(RunPaused):
            echo(*tasks, on_shared_file="replace", journal=journal).kickoff(run_id="old")
        crew = echo(*tasks, journal=journal, reviewer=lambda request: True)
        assert crew.kickoff(run_id="old").raw == "b"
        with pytest.raises(ConfigError, match="would both write"):
            crew.kickoff(run_id="new")
        assert [run.run_id for run in journal.runs()] == ["old"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limits", "idempotent", "statuses", "left"),
    [
        (Limits(model_calls=3), False, ["completed", "failed"], [2]),
        (Limits(model_calls=3), True, ["completed", "stopped"], [1, 2]),
        (Limits(tool_calls=1), False, ["completed", "stopped"], [1, 2]),
        (Limits(seconds=0.5), False, ["failed"], [1, 2]),
    ],
)
def test_a_row_cut_short_after_an_effect_is_not_offered_again(limits, idempotent, statuses, left):
    @tool(idempotent=idempotent)
    async def pay() -> str:
        """Pay."""
        await asyncio.sleep(60 if limits.seconds else 0)
        return "paid"

    llm = MockLLM(
        lambda r: "ok" if r.messages[-1].role == "tool" else ToolCall("pay"), native_tools=True
    )
    batch = crew_of(llm, [pay]).kickoff_for_each(numbers(3), limits=limits, concurrency=1)
    assert ([row.status for row in batch], [row["n"] for row in batch.remaining]) == (
        statuses,
        left,
    )
