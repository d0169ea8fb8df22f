"""Flows as CrewAI runs them."""

import asyncio
import contextlib
import enum
import sqlite3
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest
from crewai.events import FlowFinishedEvent, MethodExecutionFinishedEvent, crewai_event_bus
from crewai.flow import Flow, FlowState, and_, listen, or_, router, start
from crewai.flow.persistence import SQLiteFlowPersistence, persist

from crewai_py import ConfigError, CrewError, LimitExceeded
from tests.compat.helpers import run, script


class Count(FlowState):
    count: int = 0


@dataclass
class PlainCount:
    count: int = 0


class Verdict(enum.Enum):
    DONE = "done"


class Loop(Flow[Count]):
    @start("again")
    def add(self):
        self.state.count += 1

    @router(add)
    def judge(self):
        return "again" if self.state.count < 3 else Verdict.DONE

    @listen("done")
    async def finish(self, label):
        return f"{label} {run(script('Hi.'))}"


def test_a_loop_with_a_typed_state():
    flow = Loop()
    assert flow.kickoff(inputs={"count": 1}) == "done Hi."
    assert (flow.state.count, len(flow.state.id), flow.flow_id) == (3, 36, flow.state.id)
    assert asyncio.run(flow.kickoff_async()) == "done Hi." and flow.state.count == 4
    with pytest.raises(LimitExceeded, match="100 times"):
        Loop(count=-100).kickoff()


@pytest.mark.parametrize("template", [None, {"count": 1}, PlainCount, PlainCount(1), Count])
def test_every_kind_of_state_gains_an_id_and_takes_inputs(template):
    class Show(Flow):
        initial_state = template

        @start()
        def show(self):
            return self.state if isinstance(self.state, dict) else vars(self.state)

    first, second = Show().kickoff({"count": 5}), Show().kickoff()
    assert first["count"] == 5 != second.get("count") and first["id"] != second["id"]


def test_an_input_with_no_field_warns():
    with pytest.warns(UserWarning, match="The input 'other' has no effect"):
        Loop().kickoff({"other": 1})


def test_siblings_run_at_once_on_one_state_and_are_joined():
    both, lock = threading.Barrier(2, timeout=30), threading.Lock()

    class Join(Flow[Count]):
        def work(self):
            both.wait()
            with lock:
                self.state.count += 1

        @start()
        def left(self):
            self.work()

        @start()
        def right(self):
            self.work()

        @listen(or_(left, right))
        def either(self):
            self.state.count += 10

        @listen(and_("left", right, either))
        def output(self):  # `crewai_py.Flow` has an attribute of this name.
            return self.state.count

    assert Join().kickoff() == 12


def test_routers_run_before_listeners_and_none_routes_nowhere():
    class Order(Flow):
        @start()
        def begin(self):
            return "begun"

        @listen(begin)
        def after(self, result):
            return result, self.state["routed"]

        @router(begin)
        async def route(self):
            await asyncio.sleep(0.01)
            self.state["routed"] = True

        @listen("label")
        def never(self):
            raise AssertionError

    assert Order().kickoff() == ("begun", True)


def test_a_first_step_may_route():
    class Fork(Flow):
        @start()
        def other(self):
            pass

        @start()
        @router(emit=["left"])
        def choose(self):
            return "left"

        @listen("left")
        def left(self):
            return "went left"

    assert Fork().kickoff() == "went left"


def test_a_step_that_nothing_sets_off_only_warns():
    class Loose(Flow):
        @start("later")
        def begin(self):
            return 1

        @listen(or_(begin, "typo"))
        def end(self, result):
            return result + 1

        @listen(and_(begin, "typo"))
        def stray(self):
            raise AssertionError

    with pytest.warns(UserWarning, match="steps of Loose: stray"):
        assert Loose().kickoff() == 2


@pytest.mark.parametrize("kind", [KeyError, SystemExit])
def test_a_steps_own_exception_reaches_the_caller(kind):
    class Broken(Flow):
        @start()
        def begin(self):
            raise kind("mine")

    with pytest.raises(kind, match="mine"):
        Broken().kickoff()


def test_listeners_hear_the_steps():
    heard = []
    crewai_event_bus.on(MethodExecutionFinishedEvent)(lambda _, e: heard.append(e.method_name))
    crewai_event_bus.on(FlowFinishedEvent)(lambda _, event: heard.append(event.result))
    Loop(count=2).kickoff()
    assert heard == ["add", "judge", "finish", "done Hi."]


@pytest.mark.parametrize("on_class", [True, False])
def test_persist_reloads_the_state_by_its_id_and_the_steps_run_again(on_class):
    mark_class, mark_step = (persist(), lambda x: x)[:: 1 if on_class else -1]

    @mark_class
    class Counter(Flow[Count]):
        @mark_step
        @start()
        def add(self):
            self.state.count += 1
            return self.state.count

    first = Counter()
    counts = [first.kickoff(), Counter().kickoff({"id": first.state.id}), Counter().kickoff()]
    assert counts == [1, 2, 1]
    assert Counter().kickoff({"id": first.state.id, "count": 10}) == 11


def test_a_stored_file_is_read_and_a_newer_or_broken_one_refused():
    sample = Path(__file__).with_name("samples") / "flow-states-1.sql"
    store = SQLiteFlowPersistence("states.db")
    with contextlib.closing(sqlite3.connect("states.db")) as db:
        db.executescript(sample.read_text())
        flow = Loop(persistence=store)
        assert flow.kickoff({"id": "sample"}) and flow.state.count == 8
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(CrewError, match="newer format"):
        store.load_state("sample")
    Path("states.db").write_text("Not a database.")
    with pytest.raises(CrewError, match="Cannot keep flow states"):
        store.load_state("sample")
    with pytest.raises(ConfigError, match="as JSON"):
        store.save_state("id", "step", {"lock": threading.Lock()})


def test_a_journal_is_refused_since_it_would_lose_the_state():
    with pytest.raises(ConfigError, match=r"crewai_py\.Flow"):
        Loop().kickoff(journal=object())


def test_plot_writes_a_page_that_loads_nothing_and_opens_it(monkeypatch, tmp_path):
    opened = []
    monkeypatch.setattr("webbrowser.open", opened.append)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    path, _ = Path(Loop().plot("loop")), Loop().plot(show=False)
    page = path.read_text()
    assert (opened, path.name) == ([path.as_uri()], "loop.html")
    assert all(f">{name}<" in page for name in ("add", "judge", "finish", "again", "done"))
    assert "http" not in page and "script" not in page


def test_the_state_can_be_read_and_replaced_by_its_private_name():
    class Reset(Flow[Count]):
        @start()
        def again(self):
            self._state = Count(count=self._state.count + 5)

    flow = Reset()
    flow.kickoff({"count": 1})
    assert flow.state.count == 6 and flow._state is flow.state


def test_the_writes_of_parallel_steps_both_count():
    class Bill(Flow):
        @start()
        def rent(self):
            self.state["balance"] -= 30

        @start()
        async def food(self):
            self.state["balance"] -= 20

    bill = Bill()
    bill.kickoff({"balance": 100})
    assert bill.state["balance"] == 50
