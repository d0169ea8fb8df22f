import asyncio
import enum
import threading
from typing import Literal

import pytest

from crewai_py import ConfigError, Flow, LimitExceeded, RunBusy, RunContext
from crewai_py.flow import and_, listen, or_, router, start


def ran(flow):
    return [step.name for step in flow.output.steps]


def test_results_pass_down_a_chain_of_plain_and_async_steps():
    class Chain(Flow):
        @listen("double")
        def show(self, number):
            return f"{number} for {self.state['who']}"

        @start()
        def begin(self):
            return 21

        @listen(begin)
        async def double(self, number):
            return number * 2

    flow = Chain()
    assert flow.kickoff({"who": "Ann"}) == "42 for Ann"
    assert [(s.name, s.status, s.result) for s in flow.output.steps] == [
        ("begin", "completed", 21),
        ("double", "completed", 42),
        ("show", "completed", "42 for Ann"),
    ]
    assert asyncio.run(Chain().kickoff_async({"who": "Bo"})) == "42 for Bo"


def test_the_steps_of_a_wave_really_run_side_by_side_and_and_waits_for_all():
    both = threading.Barrier(2, timeout=5)

    class Fan(Flow):
        @start()
        def left(self):
            both.wait()

        @start()
        def right(self):
            both.wait()

        @listen(right)
        def longer(self):
            return "last to arrive"

        @listen(and_(longer, left))
        def join(self, result):
            return result

    flow = Fan()
    assert flow.kickoff() == "last to arrive"
    assert ran(flow) == ["left", "right", "longer", "join"]


def test_fault_27_or_lets_every_branch_finish_and_fires_once_in_each_pass():
    class Race(Flow):
        @start("again")
        def begin(self):
            self.state["passes"] = self.state.get("passes", 0) + 1

        @listen(begin)
        def fast(self):
            return "fast"

        @listen(begin)
        async def slow(self):
            await asyncio.sleep(0.01)

        @listen(slow)
        def slower(self):
            return "slower"

        @listen(or_(slower, fast))
        def first(self, winner):
            self.state.setdefault("winners", []).append(winner)

        @router(first)
        def decide(self):
            return "again" if self.state["passes"] < 3 else "done"

    flow = Race()
    flow.kickoff()
    assert flow.state == {"passes": 3, "winners": ["fast"] * 3}
    assert ran(flow).count("slower") == 3


def test_a_loop_inside_the_slower_branch_is_no_new_pass_for_or():
    class Retrying(Flow):
        @start()
        def begin(self): ...

        @listen(or_(begin, "retry"))
        def attempt(self):
            self.state["tries"] = self.state.get("tries", 0) + 1

        @router(attempt)
        def check(self):
            return "retry" if self.state["tries"] < 3 else "fetched"

        @listen(or_(begin, "fetched"))
        def once(self): ...

        @listen(or_("retry", "fetched"))
        def each_time(self): ...

    flow = Retrying()
    flow.kickoff()
    assert [ran(flow).count(name) for name in ("attempt", "once", "each_time")] == [3, 1, 3]


class Route(enum.Enum):
    POST = "post"
    FILE = "file"


def test_fault_28_every_outcome_of_sibling_routers_is_followed():
    class Siblings(Flow):
        @listen("b")
        def on_b(self): ...

        @start()
        def begin(self): ...

        @router(begin)
        def one(self):
            return "a"

        @router(begin)
        def two(self):
            return "b"

        @router(begin)
        def many(self) -> list[Route]:
            return list(Route)

        @router(begin)
        def none(self): ...

        @listen(and_("a", Route.POST, "file"))
        def on_all(self): ...

    flow = Siblings()
    flow.kickoff()
    assert ran(flow) == ["begin", "one", "two", "many", "none", "on_b", "on_all"]


class Triage(Flow):
    @start()
    @router("never")
    def sort(self) -> Literal["urgent", "later", "never"]:
        return self.state["kind"]

    @listen("urgent")
    def urgent(self, label):
        return label.upper()

    @listen("later")
    def queue(self):
        return "queued"

    @listen(or_(urgent, queue))
    def report(self, what):
        return f"It is {what}."


@pytest.mark.parametrize(
    ("kind", "result", "skipped"),
    [("urgent", "It is URGENT.", ["queue"]), ("later", "It is queued.", ["urgent"])],
)
def test_branches_rejoin_and_a_step_may_be_named_after_its_label(kind, result, skipped):
    flow = Triage()
    assert flow.kickoff({"kind": kind}) == result
    assert (flow.output.skipped, flow.output.warnings) == (skipped, [])


def test_a_label_that_nothing_hears_is_a_warning_and_a_non_label_an_error():
    flow = Triage()
    flow.kickoff({"kind": "urgnet"})
    assert "It is 'urgnet'. Did you mean 'urgent'?" in flow.output.warnings[0]
    with pytest.raises(ConfigError, match="router 'sort' returned a bool"):
        flow.kickoff({"kind": True})


@pytest.mark.parametrize(("options", "passes"), [({}, 100), ({"max_passes": 3}, 3)])
def test_a_loop_is_bounded(options, passes):
    flow = Triage(**options)
    with pytest.raises(LimitExceeded, match=f"'sort' has run {passes} times") as caught:
        flow.kickoff({"kind": "never"})
    assert len(caught.value.partial.steps) == passes


def test_an_and_that_one_branch_can_never_complete_is_not_silent():
    class Stuck(Triage):
        @listen(and_("queue", "report"))
        def archive(self): ...

    flow = Stuck()
    flow.kickoff({"kind": "urgent"})
    assert flow.output.warnings == [
        "The step 'archive' was left waiting: its and_() was only partly met."
    ]


def test_a_subclass_replaces_a_step_by_overriding_it_and_need_not_call_init():
    class Quiet(Triage):
        def __init__(self, word):
            self.word = word

        def report(self, what):
            return self.word

    assert Quiet("hush").kickoff({"kind": "later"}) == "hush"


def must_not_run(self):
    raise AssertionError("A step ran.")


def step(decorator):
    return decorator(lambda self: must_not_run(self))


def says_yes(self):
    return "yes" if self.state else None


WRONG_GRAPHS = {
    "has no first step": {"a": step(listen("b")), "b": step(listen("a"))},
    "'begn', which is no other step.*Did you mean 'begin'": {
        "begin": step(start()),
        "b": step(listen("begn")),
    },
    "'yess'.*Did you mean 'yes'": {
        "a": step(start()),
        "says_yes": router("a")(says_yes),
        "c": step(listen("yess")),
    },
    "waits for 'b', which is no other step": {"a": step(start()), "b": step(listen("b"))},
    "can never run.*: b, c": {
        "a": step(start()),
        "b": step(listen(and_("a", "c"))),
        "c": step(listen("b")),
    },
    "repeat without end: b, c": {
        "a": step(start()),
        "b": step(listen(or_("a", "c"))),
        "c": step(listen("b")),
    },
    "Nothing can fill 'y'": {"a": step(start()), "b": listen("a")(lambda self, x, y: None)},
    "cannot be named 'state'": {"state": step(start())},
}


@pytest.mark.parametrize("complaint", WRONG_GRAPHS)
def test_a_wrong_graph_fails_before_any_step_runs(complaint):
    with pytest.raises(ConfigError, match=complaint):
        type("Wrong", (Flow,), WRONG_GRAPHS[complaint])().kickoff()


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda: start(must_not_run), r"Write @start\(\) with its brackets"),
        (lambda: listen(must_not_run), "must_not_run is not a step"),
        (lambda: listen(3), "takes a step, a label"),
        (lambda: or_(), "at least one"),
        (lambda: Triage(journl=None), "Did you mean 'journal'"),
        (lambda: Triage(max_passes=0), "1 or more"),
        (lambda: Triage().kickoff(runid="x"), "Did you mean 'run_id'"),
        (lambda: Triage().ask("Why?"), "only in a step"),
    ],
)
def test_a_slip_names_its_fix(mistake, complaint):
    with pytest.raises(ConfigError, match=complaint):
        mistake()


def test_a_lone_plain_step_runs_on_the_calling_thread_and_can_see_its_run():
    class Looks(Flow):
        @start()
        def look(self, context: RunContext):
            with pytest.raises(RunBusy, match="instance for each run"):
                self.kickoff()
            return threading.get_ident(), context.deps, context.run_id

    assert Looks().kickoff(deps="db", run_id="r") == (threading.get_ident(), "db", "r")
