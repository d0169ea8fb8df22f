"""Steps that run side by side never lose a write."""

import random
from collections import Counter
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Annotated, NotRequired, TypedDict

import pytest

from crewai_py import ConfigError, Flow
from crewai_py.flow import Merge, start
from crewai_py.journal import SQLiteJournal


def flow_of(state, *edits, kind=dict, **options):
    """A flow with one parallel step for each of `edits`, named a, b, c."""

    class Base(Flow[kind]):
        pass

    def step(edit):
        return start()(lambda self: edit(self.state) and None)

    steps = {name: step(edit) for name, edit in zip("abc", edits, strict=False)}
    return type("Wave", (Base,), steps)(state, **options)


def after(state, *edits, **options):
    flow = flow_of(state, *edits, **options)
    flow.kickoff()
    assert flow.output.warnings == []
    return flow.state


def adds(**amounts):
    return lambda state: state.update({key: state[key] + n for key, n in amounts.items()})


def sets(**values):
    return lambda state: state.update(values)


@pytest.mark.parametrize(
    ("state", "first", "second", "where"),
    [
        ({"n": 100}, adds(n=-30), adds(n=-20), "state.n"),
        ({"n": 0}, adds(n=1), adds(n=1), "state.n"),
        ({"log": ""}, adds(log="."), adds(log="."), "state.log"),
        ({}, sets(seen=["a"]), sets(seen=["b"]), "state.seen"),
        ({"q": [1, 2]}, lambda s: s["q"].pop(), lambda s: s["q"].pop(), "state.q"),
        ({"q": [1]}, lambda s: s["q"].append(2), lambda s: s["q"].clear(), "state.q"),
        ({"d": {"n": 1}}, sets(d=None), lambda s: s["d"].update(n=2), "state.d"),
        ({"d": {"n": 1}}, lambda s: s["d"].update(n=2), lambda s: s["d"].pop("n"), "state.d.n"),
    ],
)
@pytest.mark.parametrize("fail_fast", [True, False])
def test_two_writes_to_one_place_fail_with_the_field_and_both_steps(
    state, first, second, where, fail_fast
):
    flow = flow_of(state | {"other": 0}, first, second, sets(other=1), fail_fast=fail_fast)
    with pytest.raises(ConfigError, match=f"'a' and 'b' both changed {where},.*Merge"):
        flow.kickoff()
    assert flow.state == state | {"other": 0}


def test_steps_may_agree_on_a_flag_or_a_label():
    done = sets(ready=True, status="done", error=None)
    state = after({"ready": False, "status": "new", "error": "late"}, done, done)
    assert state == {"ready": True, "status": "done", "error": None}


class Books(TypedDict):
    balance: Annotated[int, Merge("add")]
    log: "Annotated[str, Merge('add')]"
    counts: NotRequired[Annotated[Counter, Merge("add")]]
    note: Annotated[str, Merge("last")]
    peak: Annotated[int, Merge(lambda before, first, second: max(first, second))]
    unknown: "ImportedOnlyForTypeChecks"  # noqa: F821


def test_each_kind_of_merge_in_a_dict_state():
    def edit(amount, word):
        def step(state):
            adds(balance=amount, log=word)(state)
            state.setdefault("counts", Counter()).update([word, "all"])
            state.update(note=word, peak=-amount)

        return step

    state = {"balance": 100, "log": ">", "note": "", "peak": 0}
    assert after(state, edit(-30, "x"), edit(-40, "y"), edit(-20, "x"), kind=Books) == {
        "balance": 10,
        "log": ">xyx",
        "counts": {"x": 2, "y": 1, "all": 3},
        "note": "x",
        "peak": 40,
    }


@dataclass
class Account:
    balance: Annotated[Decimal, Merge("add")] = Decimal(100)


@dataclass
class Bank:
    accounts: list[Account] = field(default_factory=lambda: [Account(), Account()])
    payments: Annotated[int, Merge("add")] = 0


@pytest.mark.parametrize("seed", range(10))
def test_added_fields_at_any_depth_end_as_if_the_steps_ran_in_turn(seed, tmp_path):
    dice = random.Random(seed)

    def payment():
        index, amount = dice.randrange(2), Decimal(dice.randint(-999, 999)) / 100

        def pay(state):
            state.accounts[index].balance -= amount
            state.payments += 1

        return pay

    edits, expected = [payment() for _ in range(3)], Bank()
    for edit in edits:
        edit(expected)
    with SQLiteJournal(tmp_path / "runs.db") as journal:
        assert after(Bank(), *edits) == after(Bank(), *edits, journal=journal) == expected


def test_an_input_may_set_a_field_that_has_a_merge():
    flow = flow_of(Bank(), lambda state: None)
    flow.kickoff({"payments": "7"})
    assert flow.state.payments == 7


@pytest.mark.interop
def test_a_pydantic_state_declares_a_merge_in_the_same_way():
    pydantic = pytest.importorskip("pydantic")

    class State(pydantic.BaseModel):
        balance: Annotated[int, Merge("add")] = 100

    def pay(state):
        state.balance -= 30

    assert after(State(), pay, pay).balance == 40


def test_a_conflict_is_mended_by_declaring_the_merge_and_resuming_with_no_step_run_again(tmp_path):
    ran = []

    def pay(state):
        ran.append(1)
        state["balance"] -= 30

    with SQLiteJournal(tmp_path / "runs.db") as journal:
        with pytest.raises(ConfigError):
            flow_of({"balance": 100}, pay, pay, journal=journal).kickoff(run_id="r")
        flow = flow_of({"balance": 100}, pay, pay, kind=Books, journal=journal)
        flow.kickoff(run_id="r")
    assert (flow.state, len(ran)) == ({"balance": 40}, 2)


def test_a_merge_that_cannot_combine_the_values_names_the_field():
    with pytest.raises(ConfigError, match=r"both changed state\.log, and its Merge failed"):
        after({"log": "old"}, adds(log="."), sets(log="new"), kind=Books)
    with pytest.raises(ConfigError, match='"add", "last" or a function'):
        Merge("sum")
