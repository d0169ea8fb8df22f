"""What a journal brings back is what was put in, or the flow is refused with the field's name."""

import contextlib
from collections import Counter, OrderedDict, deque, namedtuple
from dataclasses import dataclass, field, replace
from datetime import datetime, time, timedelta, timezone, tzinfo
from typing import Annotated, TypedDict
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import pytest

from crewai_py import ConfigError, Flow, ModelError
from crewai_py.flow import Merge, listen, router, start
from tests.flow.test_merging import after, flow_of


def in_turn(*edits):
    """A flow's class, with a step for each edit."""
    steps = {}
    for index, edit in enumerate(edits):
        mark = listen(f"s{index - 1}") if index else start()
        steps[f"s{index}"] = mark(lambda self, *, edit=edit: edit(self.state))
    return type("InTurn", (Flow,), steps)


class Cents(namedtuple("Cents", "amount")):
    def __new__(cls, euros):
        return super().__new__(cls, euros * 100)


def faithful_values():
    yield from (datetime(2030, 1, 2, fold=1), time(3, tzinfo=timezone(timedelta(hours=1), "CET")))
    yield from (Cents(2), -(2**3000))
    with contextlib.suppress(ZoneInfoNotFoundError):  # Windows has no zones of its own.
        oslo = ZoneInfo("Europe/Oslo")
        yield from (datetime(2030, 3, 31, 2, 30, tzinfo=oslo), time(3, tzinfo=oslo))
        yield datetime(2030, 10, 27, 2, 30, tzinfo=oslo, fold=1)


def test_values_that_their_usual_text_would_change_come_back_the_same(journal):
    values = list(faithful_values())
    assert repr(in_turn(lambda state: values)(journal=journal).kickoff()) == repr(values)


class Summer(tzinfo):
    def utcoffset(self, moment):
        return moment and timedelta(hours=1 + (3 < moment.month < 11))


@dataclass
class Rows(list):
    title: str = ""


def labelled(container):
    container.label = "kept?"
    return container


def namesake():
    return dataclass(type("Twin", (), {}))()


@pytest.mark.parametrize(
    ("value", "why"),
    [
        (datetime(2030, 1, 2, tzinfo=Summer()), " has a Summer for its time zone"),
        (Rows(), " is a Rows"),
        (labelled(OrderedDict()), " is a OrderedDict with attributes"),
        ([namesake(), namesake()], r"\[1\] is of one of two classes"),
    ],
)
def test_what_would_come_back_changed_is_refused(value, why, journal):
    with pytest.raises(ConfigError, match=rf"state\.odd{why}"):
        in_turn(lambda state: state.update(odd=value))(journal=journal).kickoff()


def test_an_attribute_of_a_container_is_merged_and_a_journal_refuses_it(journal):
    edits = [lambda state: labelled(state["counts"]), lambda state: state["counts"].update("a")]
    counts = after({"counts": Counter()}, *edits)["counts"]
    assert (counts, counts.label) == ({"a": 1}, "kept?")
    with pytest.raises(ConfigError, match=r"state\.counts is a Counter with attributes"):
        after({"counts": Counter()}, *edits, journal=journal)


@dataclass(unsafe_hash=True)
class Name:
    text: str


def test_a_new_hash_for_a_member_of_a_set_is_refused(journal):
    def rename(state):
        name = state["names"].pop()
        name.text = "Bob"
        state["names"].add(name)

    with pytest.raises(ConfigError, match=r"hash of a record in state\.names"):
        in_turn(rename)({"names": {Name("Ann")}}, journal=journal).kickoff()


@dataclass(eq=False)
class Job:
    status: str = "new"


@dataclass
class Work:
    jobs: list[dict] = field(default_factory=list)
    queue: list[dict] = field(default_factory=list)
    log: str = ""


@pytest.mark.parametrize("kind", [dict, Work])
def test_inputs_and_a_forks_edits_keep_what_they_share(kind, journal):
    def parts(state):
        return state if kind is dict else vars(state)

    def shared(**more):
        job = {"status": "new", **more}
        return {"jobs": [job], "queue": [job]}

    flow = in_turn(lambda s: parts(s)["queue"].pop().update(status="done"), parts)(
        kind(), journal=journal
    )
    done = [{"status": "done"}]
    assert flow.kickoff(shared(), run_id="r")["jobs"] == flow.kickoff(run_id="r")["jobs"] == done
    forked = flow.fork("r", at="s0", state=shared(n=2))
    assert forked["jobs"] == [{"status": "done", "n": 2}]


def test_a_member_of_a_set_that_a_fork_put_there_can_be_edited(journal):
    def finish(state):
        for job in state["jobs"]:
            job.status = "done"

    flow = in_turn(finish, lambda state: [job.status for job in state["jobs"]])
    flow({"jobs": set()}, journal=journal).kickoff(run_id="r")
    forked = flow(journal=journal).fork("r", at="s0", state={"jobs": {Job(), Job()}}, run_id="f")
    assert forked == flow(journal=journal).kickoff(run_id="f") == ["done", "done"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "edit",
    [
        lambda flow: flow.state.queue.pop(),
        lambda flow: flow.state.queue.append(flow.state.queue.pop(0)),
        lambda flow: setattr(flow.state, "queue", [*flow.state.queue[1:], {}]),
        lambda flow: setattr(flow, "state", replace(flow.state, queue=[*flow.state.queue, {}])),
        lambda flow: flow.state.jobs.append(flow.state.jobs.popleft()),
    ],
)
def test_a_step_stores_its_change_however_large_the_state(edit, journal):
    class Once(Flow):
        @start()
        def change(self):
            edit(self)

        @router(change)
        def stop(self): ...

    items = [{"n": n} for n in range(500)]
    Once(Work(deque(items), items, "x" * 5000), journal=journal).kickoff(run_id="r")
    [entry] = [e for e in journal.entries("r") if e.type == "finished" and "change" in e.step]
    assert len(str(entry.data["value"])) < 600


def test_a_state_may_grow_deeper_than_the_stack_without_a_journal():
    chain = None
    for _ in range(3000):
        chain = [chain]
    assert after({"chain": chain}, lambda s: s["chain"].append(1), len)["chain"][1] == 1


@pytest.mark.parametrize("journalled", [False, True])
def test_new_versions_merge_as_edits_do_and_leave_the_old_one_alone(journalled, journal):
    def version(word):
        return lambda s: s.update(old=s["d"]["log"], d={**s["d"], "log": [*s["d"]["log"], word]})

    def other(state):
        state["d"] = {"log": state["d"]["log"] + ["b"], "new": 1}

    options = {"journal": journal} if journalled else {}
    state = after({"d": {"log": ["x"]}}, version("a"), other, **options)
    assert state == {"d": {"log": ["x", "a", "b"], "new": 1}, "old": ["x"]}


class Board(TypedDict):
    jobs: Annotated[dict, Merge("add")]


def test_a_merge_keeps_what_is_shared_or_names_the_field():
    def board():
        job = {"tries": 0}
        return {"jobs": (jobs := {"first": job}), "current": job, "all": jobs}

    state = after(board(), *(lambda s, k=k: s["jobs"].update({k: {}}) for k in "ab"), kind=Board)
    assert state["current"] is state["jobs"]["first"] and list(state["all"]) == ["first", "a", "b"]
    retry = [lambda s: s["jobs"]["first"].update(tries=1)] * 2
    with pytest.raises(ConfigError, match=r"state\.jobs, and its Merge would make two"):
        flow_of(
            {"jobs": (b := board())["jobs"], "now": [[b["current"]]]}, *retry, kind=Board
        ).kickoff()


class Declined(Exception):
    def __init__(self, code, card):
        self.code, self.card = code, card

    def __str__(self):
        return f"Declined with {self.code} for {self.card[:2]}"


@pytest.mark.parametrize(
    "error",
    [
        KeyError("a"),
        Declined(51, "4111222233334444"),
        FileNotFoundError(2, "No such file", "a.txt"),
        ModelError("Slow down.", reason="rate_limit", status=429),
    ],
)
def test_a_restored_failure_has_its_class_and_message(error, journal):
    def fail(state):
        raise error

    for _ in range(2):
        flow = flow_of({}, fail, len, journal=journal, fail_fast=False)
        flow.kickoff(run_id="r")
    restored = flow.output.errors["a"]
    assert restored is not error and isinstance(restored, type(error))
    assert (type(restored).__name__, str(restored)) == (type(error).__name__, str(error))
    for name in ("code", "status", "reason"):
        assert getattr(restored, name, None) == getattr(error, name, None)
    assert "4111222233334444" not in journal.export("r")


def test_a_failure_whose_class_needs_its_arguments_is_restored_by_name(journal):
    def fail(state):
        raise ExceptionGroup("two", [ValueError(1)])

    for _ in range(2):
        (flow := flow_of({}, fail, len, journal=journal, fail_fast=False)).kickoff(run_id="r")
    assert repr(flow.output.errors["a"]) == "CrewError('ExceptionGroup: two (1 sub-exception)')"


@pytest.mark.interop
def test_models_keep_what_they_share_when_parallel_steps_replace_the_state(journal):
    pydantic = pytest.importorskip("pydantic")

    class Key(pydantic.BaseModel, frozen=True):
        name: str

    class Order(pydantic.BaseModel):
        status: str = "new"

    class State(pydantic.BaseModel):
        orders: dict[Key, Order] = pydantic.Field({Key(name=n): Order() for n in "ab"})
        waiting: set[Key] = pydantic.Field({Key(name="a"), Key(name="b")})
        current: Order | None = None
        log: list[str] = pydantic.Field([])

    class Shop(Flow[State]):
        @start()
        def pick(self):
            current, log = self.state.orders[Key(name="a")], [*self.state.log, "pick"]
            self.state = self.state.model_copy(update={"current": current, "log": log})

        @start()
        def note(self):
            self.state.log.append("note")
            self.state.waiting.remove(Key(name="a"))

        @listen("note")
        def ship(self):
            self.state.current.status = "sent"
            return [each.status for each in self.state.orders.values()]

    for options in [{}, *[{"journal": journal, "run_id": "r"}] * 2]:
        assert (flow := Shop()).kickoff(**options) == ["sent", "new"]
        assert (flow.state.log, flow.state.waiting) == (["pick", "note"], {Key(name="b")})
