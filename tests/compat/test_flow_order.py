"""The order of a CrewAI flow's steps, and races for an `or_`."""

import asyncio
import threading

import pytest
from crewai.flow import Flow, and_, listen, or_, router, start

from crewai_py.journal import SQLiteJournal
from tests.compat.helpers import run, script


def test_a_listener_starts_when_its_trigger_ends_and_not_when_the_others_do():
    class Relay(Flow):
        passed = threading.Event()

        @start()
        def slow(self):
            return self.passed.wait(30)

        @start()
        def quick(self):
            return self.state

        @listen(quick)
        def follow(self, state):
            assert state is self.state
            self.passed.set()

        @listen(and_(slow, follow))
        def join(self):
            return threading.current_thread()

    flow = Relay()
    assert flow.kickoff() is threading.current_thread() and True in flow.method_outputs


@pytest.mark.parametrize("journalled", [False, True])
def test_routers_run_first_then_all_after_the_step_then_all_after_the_labels(journalled):
    class Order(Flow):
        @start()
        def begin(self):
            return "begin"

        @listen("two")
        def on_two(self):
            return "on two"

        @listen("one")
        def on_one(self):
            return "on one"

        @listen(begin)
        def plain(self):
            return "plain"

        @listen(plain)
        def after_plain(self):
            return "after plain"

        @router(begin)
        async def first(self):
            await asyncio.sleep(0.01)
            return "one"

        @router(begin)
        def second(self):
            return "two"

    with SQLiteJournal("runs.db") as journal:
        flow = Order(journal=journal if journalled else None)
        assert flow.kickoff() == "on two"
    expected = ["begin", "one", "two", "plain", "after plain", "on one", "on two"]
    assert flow.method_outputs == expected


def test_a_routers_or_is_met_by_each_part_and_a_listeners_again_by_a_label():
    class Collect(Flow):
        left, right = start()(lambda self: "left"), start()(lambda self: "right")

        @router(or_("left", "right"))
        def count(self, side):
            self.state[side] = True
            return "both" if {"left", "right"} <= self.state.keys() else None

        @listen(or_("left", "right", "again"))
        def note(self):
            self.state["notes"] += 1

        @router("note")
        def once_more(self):
            return "again" if self.state["notes"] < 2 else None

    with SQLiteJournal("runs.db") as journal:
        (flow := Collect(notes=0)).kickoff(journal=journal)
    assert "both" in flow.method_outputs and flow.state["notes"] == 2


def test_a_label_may_have_the_name_of_a_flows_method():
    class Labels(Flow):
        route = router()(start()(lambda self: "ask"))
        by_step = listen("route")(lambda self, label: label)
        by_label = listen("ask")(lambda self, label: label)

    (flow := Labels()).kickoff()
    assert flow.method_outputs == ["ask"] * 3


def race(first, second):
    class Race(Flow):
        @start()
        def begin(self):
            self.state["heard"] = []

        one, other = listen(begin)(first), listen(begin)(second)

        @listen(or_("one", "other"))
        def settle(self, result):
            self.state["heard"].append(result)

        @listen(settle)
        def finish(self):
            return self.state["heard"]

    return Race()


def test_an_async_rival_is_cancelled_once_the_winner_and_its_listeners_are_done():
    async def never(self):
        try:
            await asyncio.sleep(30)
        finally:
            self.state["heard"].append("cancelled")

    flow = race(never, lambda self: run(script("Quick.")).raw)
    assert flow.kickoff() == ["Quick.", "cancelled"] and len(flow.method_outputs) == 4


def test_a_plain_rival_finishes_its_work_but_does_not_give_the_result():
    def slow(self):
        while len(self.method_outputs) < 4:
            threading.Event().wait(0.005)
        threading.Event().wait(0.05)
        self.state["saved"] = run(script("Saved.")).raw
        return "slow"

    flow = race(slow, lambda self: "quick")
    assert (flow.kickoff(), flow.state["saved"]) == (["quick"], "Saved.")


def failing(text):
    def fail(self):
        raise OSError(text)

    return fail


@pytest.mark.parametrize("journalled", [False, True])
def test_a_rivals_failure_is_a_warning_unless_all_fail(journalled, caplog):
    with SQLiteJournal("runs.db") as journal:
        options = {"journal": journal, "run_id": "1"} if journalled else {}
        with pytest.raises(OSError, match="Down"):
            race(failing("Down."), failing("Down too.")).kickoff(**options)
        for _ in range(2):
            assert race(failing("Down."), lambda self: "spare").kickoff(**options) == ["spare"]
    assert "failed with OSError" in caplog.text


def test_a_step_that_another_waits_for_is_no_rival():
    class Both(Flow):
        @start()
        def begin(self):
            pass

        @listen(begin)
        async def slow(self):
            await asyncio.sleep(0.02)

        @listen(begin)
        async def quick(self):
            pass

        @listen(or_(slow, quick))
        async def either(self):
            return "either"

        @router(slow)
        def route(self):
            return "needed"

        @listen("needed")
        def finish(self):
            return "finished"

    assert Both().kickoff() == "finished"


def test_a_failure_lets_started_steps_finish_and_starts_no_other():
    class Halt(Flow):
        @start()
        async def slow(self):
            await asyncio.sleep(0.02)
            self.state["slow"] = True

        broken = start()(failing("Broken."))

        @listen(slow)
        def later(self):
            self.state["later"] = True

    flow = Halt()
    with pytest.raises(OSError, match="Broken"):
        flow.kickoff()
    assert flow.state.keys() == {"id", "slow"}


@pytest.mark.slow
def test_a_loop_of_thousands_of_passes_with_branches_does_not_overflow():
    class Long(Flow):
        @start("again")
        async def add(self):
            self.state["count"] += 1

        left, right = listen(add)(lambda self: None), listen(add)(lambda self: None)

        @router(and_("left", "right"))
        async def judge(self):
            return "again" if self.state["count"] < 2000 else None

    flow = Long(max_method_calls=2000, count=0)
    flow.kickoff()
    assert flow.state["count"] == 2000


def test_quick_steps_side_by_side_begin_in_the_order_in_which_they_are_declared():
    class Three(Flow):
        @start()
        def first(self):
            begun.append(1)

        @start()
        def second(self):
            begun.append(2)

        @start()
        def third(self):
            begun.append(3)

    orders = []
    for _ in range(20):
        orders.append(begun := [])
        Three().kickoff()
    assert orders.count([1, 2, 3]) > 10  # The system may still interrupt a thread.
