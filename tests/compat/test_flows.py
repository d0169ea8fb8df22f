"""Flows as CrewAI runs them."""

import asyncio
import contextlib
import enum
import sqlite3
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest
from crewai.events import (
    FlowFailedEvent,
    FlowFinishedEvent,
    FlowStartedEvent,
    MethodExecutionFinishedEvent,
    crewai_event_bus,
)
from crewai.flow import Flow, FlowState, and_, human_feedback, listen, or_, router, start
from crewai.flow.persistence import SQLiteFlowPersistence, persist
from crewai.hooks import HookAborted, InterceptionPoint, on

from crewai_py import CrewError, LimitExceeded
from tests.compat.helpers import run, script
from tests.support.pictures import arrows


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
    with pytest.raises(LimitExceeded, match="100 times") as caught:
        Loop(count=-100).kickoff()
    assert isinstance(caught.value, RecursionError)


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


def test_what_json_cannot_hold_is_saved_as_text_with_a_warning():
    store = SQLiteFlowPersistence("states.db")
    with pytest.warns(UserWarning, match="a complex is saved as text"):
        store.save_state("id", "step", {"root": 1j, "seen": {1}})
    assert store.load_state("id") == {"root": "1j", "seen": [1]}


def test_restore_from_state_id_copies_a_saved_state_under_a_new_id():
    @persist()
    class Counter(Flow[Count]):
        @start()
        def add(self):
            self.state.count += 1
            return self.state.count

    first, second = Counter(), Counter()
    first.kickoff({"count": 4})
    assert second.kickoff(restore_from_state_id=first.flow_id) == 6
    assert second.flow_id != first.flow_id
    assert Counter().kickoff({"id": first.flow_id}) == 6  # The first one's history is as it was.
    assert Counter().kickoff(restore_from_state_id="unknown") == 1


@pytest.mark.parametrize("template", [dict, Count])
def test_a_trigger_payload_goes_to_the_first_steps_that_name_it(template):
    class Triggered(Flow):
        initial_state = template

        @start()
        async def other(self):
            pass

        @start()
        def begin(self, crewai_trigger_payload="none"):
            return crewai_trigger_payload

        @listen(begin)
        def end(self, result):
            return result

    assert Triggered().kickoff({"crewai_trigger_payload": {"topic": "tea"}}) == {"topic": "tea"}
    assert Triggered().kickoff() == "none"


def test_listening_to_a_flow_leaves_an_iterator_in_its_state_unread():
    class Pages(Flow):
        @start()
        def read(self):
            return list(self.state["pages"])

    crewai_event_bus.on(FlowFinishedEvent)(lambda *_: None)
    assert Pages().kickoff({"pages": iter([1, 2])}) == [1, 2]


def test_a_listener_gets_a_label_as_it_was_returned():
    class Labelled(Flow):
        @start()
        @router()
        def choose(self):
            return "output"  # `crewai_py.Flow` has an attribute of this name.

        @listen("output")
        def end(self, label):
            return label

    assert Labelled().kickoff() == "output"


def test_usage_metrics_add_up_crews_and_direct_calls_for_each_kickoff():
    class Spender(Flow):
        @start()
        def first(self):
            run(script("One."))

        @listen(first)
        def second(self):
            so_far = self.usage_metrics.successful_requests
            script("Two.").call("Again.")
            return so_far

    flow = Spender()
    assert flow.usage_metrics.total_tokens == 0
    for _ in range(2):
        assert (flow.kickoff(), flow.usage_metrics.successful_requests) == (1, 2)


def test_input_files_go_to_the_crews_in_its_steps():
    Path("prices.txt").write_text("A lamp costs 12.")
    llm = script("Twelve.")

    class Reader(Flow):
        @start()
        def read(self):
            return run(llm).raw

    assert Reader().kickoff(input_files={"prices": "prices.txt"}) == "Twelve."
    assert "A lamp costs 12." in llm.requests[0].text


def test_hooks_edit_a_flows_inputs_steps_and_result_and_can_abort_it():
    class Echo(Flow):
        @start()
        def begin(self):
            return self.state["word"]

        @listen(begin)
        def end(self, word):
            return word

    ends = []
    on(InterceptionPoint.INPUT)(lambda context: {"word": context.payload["word"] + " in"})
    on(InterceptionPoint.PRE_STEP)(lambda c: {k: f"{v} pre" for k, v in c.payload.items()})
    on(InterceptionPoint.POST_STEP)(lambda context: f"{context.payload} {context.step_name}")
    on(InterceptionPoint.OUTPUT)(lambda context: f"{context.payload} out")
    on(InterceptionPoint.EXECUTION_END)(lambda context: ends.append(context.status))
    assert Echo().kickoff({"word": "a"}) == "a in begin pre end out"

    @on(InterceptionPoint.PRE_STEP)
    def refuse(context):
        raise HookAborted("No.")

    with pytest.raises(HookAborted):
        Echo().kickoff({"word": "a"})
    assert ends == ["completed", "failed"]


def test_a_flow_remembers_in_a_scope_of_its_own():
    class Notes(Flow):
        @start()
        def note(self):
            self.remember(self.state["notes"])
            return [match.record.content for match in self.recall("lamps")]

    assert Notes().kickoff({"notes": ["Lamps cost 12."]}) == ["Lamps cost 12."]
    assert Notes().kickoff({"notes": []}) == ["Lamps cost 12."]
    assert Flow(name="Other").recall("lamps") == []


def test_plot_writes_a_page_that_loads_nothing_and_opens_it(monkeypatch, tmp_path):
    opened = []
    monkeypatch.setattr("webbrowser.open", opened.append)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    path, _ = Path(Loop().plot("loop")), Loop().plot(show=False)
    page = path.read_text()
    assert (opened, path.name) == ([path.as_uri()], "loop.html")
    assert all(f">{name}<" in page for name in ("add", "judge", "finish", "again", "done"))
    assert "http" not in page and "<script" not in page


def test_plot_writes_to_the_folder_that_it_is_given(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for given, written in [("dir/name", "dir/name"), ("./here", "here"), (Path("path"), "path")]:
        assert Loop().plot(given, show=False) == str(tmp_path / f"{written}.html")
        assert ">judge<" in (tmp_path / f"{written}.html").read_text(encoding="utf-8")


def test_the_picture_has_declared_labels_and_steps_that_cannot_run():
    class Post(Flow):
        @start()
        @router(emit=["write", "skip"])
        def pick(self):
            return self.state["choice"]

        @listen("write")
        @human_feedback(message="Good?", emit=["approved", "write"])
        def write(self):
            return "A draft."

        @listen(or_("approved", "aproved"))
        def publish(self): ...

    assert arrows(Post) == {
        ("pick", "write", "write"),
        ("pick", "skip", ""),
        ("write", "write", "write"),
        ("write", "approved", "or"),
        ("aproved", "", "or"),
        ("or", "", "publish"),
    }


def test_the_picture_of_a_conversation_has_its_built_in_steps():
    class Chat(Flow):
        conversational = True

        @listen("order")
        def take_order(self): ...

    assert arrows(Chat) == {
        ("route_conversation", "converse", "converse_turn"),
        ("route_conversation", "end", "end_conversation"),
        ("route_conversation", "answer_from_history", "answer_from_history_turn"),
        ("route_conversation", "order", "take_order"),
    }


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


@pytest.mark.parametrize("point", [InterceptionPoint.EXECUTION_START, InterceptionPoint.INPUT])
def test_a_kickoff_that_a_hook_aborts_is_still_heard_to_start_and_fail(point):
    heard = []
    for kind in (FlowStartedEvent, FlowFailedEvent):
        crewai_event_bus.on(kind)(lambda _, event: heard.append(event.type))

    @on(point)
    def refuse(context):
        raise HookAborted("Closed.")

    with pytest.raises(HookAborted):
        Loop().kickoff()
    assert heard == ["flow_started", "flow_failed"]


def test_a_flow_whose_memory_is_none_says_so():
    flow = Loop()
    flow.memory = None
    with pytest.raises(ValueError, match="No memory configured"):
        flow.recall("tea")


@pytest.mark.parametrize("decorator", [start, listen, router, or_, and_])
def test_a_condition_of_no_known_kind_is_a_value_error(decorator):
    with pytest.raises(ValueError, match=r"takes a step, a label, .* not 123"):
        decorator(123)(lambda self: None)


def test_a_saved_state_does_not_get_back_a_key_that_was_deleted():
    @persist()
    class Shop(Flow):
        initial_state = {"coupon": 5}  # noqa: RUF012

        @start()
        def redeem(self):
            return self.state.pop("coupon", 0)

    assert [Shop().kickoff({"id": "ann"}) for _ in range(2)] == [5, 0]
    assert Shop().kickoff(restore_from_state_id="ann") == 0


def test_one_instance_keeps_the_saved_states_of_several_ids_apart():
    @persist()
    class Notes(Flow):
        @start()
        def note(self):
            self.state["notes"].append(self.state.pop("note"))
            return "".join(self.state["notes"])

    flow = Notes(notes=["-"])
    turns = [("ann", "a"), ("bob", "b"), ("ann", "A"), ("ann", "!")]
    said = [flow.kickoff({"id": id, "note": note}) for id, note in turns]
    assert said == ["-a", "-b", "-aA", "-aA!"]
    flow.state["private"] = "Ann's"
    assert flow.kickoff({"note": "c"}, restore_from_state_id="bob") == "-bc"
    assert "private" not in flow.state
