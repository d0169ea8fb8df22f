import collections
import copy
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import date

import pytest

from crewai_py import ConfigError, Flow, RunPaused
from crewai_py.flow import listen, start
from crewai_py.journal import Decision


@dataclass
class Line:
    product: str
    units: int = 1


@dataclass
class Order:
    count: int = 0
    due: date | None = None
    lines: list[Line] = field(default_factory=list)
    notes: dict = field(default_factory=dict)
    tags: set = field(default_factory=set)


@pytest.fixture(params=["unrecorded", "journalled"])
def options(request, journal):
    return {"journal": journal} if request.param == "journalled" else {}


def side_by_side(state, *edits, **options):
    """Each edit is a first step of its own, named "s0", "s1" and so on."""
    steps = {f"s{i}": start()(lambda self, *, f=f: f(self.state)) for i, f in enumerate(edits)}
    flow = type("Edits", (Flow,), steps)(state, **options)
    flow.kickoff()
    return flow.output


class Idle(Flow[Order]):
    @start()
    def count(self):
        self.state.lines.append(Line("extra"))
        return self.state.count


def test_inputs_become_the_types_of_the_state(options):
    flow = Idle(**options)
    given = {"count": "3", "due": "2030-01-02", "lines": [{"product": "lamp"}]}
    assert flow.kickoff(given) == 3
    assert flow.state == Order(3, date(2030, 1, 2), [Line("lamp"), Line("extra")])


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [({"cuont": 1}, "Did you mean 'count'"), ({"count": "many"}, "'count' cannot take that")],
)
def test_wrong_inputs_leave_no_run_behind(inputs, complaint, journal):
    with pytest.raises(ConfigError, match=complaint):
        Idle(journal=journal).kickoff(inputs)
    assert journal.runs() == []


def test_a_state_with_a_required_field_takes_it_from_the_inputs():
    class Needs(Flow[Line]):
        @start()
        def name(self):
            return self.state.product

    assert Needs().kickoff({"product": "lamp"}) == "lamp"
    with pytest.raises(ConfigError, match="Give each field a default"):
        Needs().kickoff()


def test_each_kickoff_begins_from_the_same_state_and_edits_nothing_of_the_callers():
    flow, lines = Idle(), [Line("lamp")]
    flow.state.count = 7
    assert [flow.kickoff({"lines": lines}), flow.kickoff()] == [7, 7]
    assert (flow.state.lines, lines) == ([Line("extra")], [Line("lamp")])


def test_a_state_of_another_kind_is_refused():
    with pytest.raises(ConfigError, match="dataclass, a pydantic model or a dict, not a list"):
        side_by_side([], print)


def test_appends_and_new_keys_are_all_kept_in_declared_order_whatever_the_timing(options):
    def edit(name, delay):
        def step(state):
            time.sleep(delay)
            assert state == Order(lines=[Line("old")])
            state.lines.append(Line(name))
            state.notes[name] = 1
            state.tags.add(name)

        return step

    output = side_by_side(Order(lines=[Line("old")]), edit("a", 0.03), edit("b", 0), **options)
    assert [line.product for line in output.state.lines] == ["old", "a", "b"]
    assert (list(output.state.notes), output.state.tags) == (["a", "b"], {"a", "b"})
    assert output.warnings == []


def appends(state):
    state.lines.append(Line("c"))


def reverses(state):
    state.lines.reverse()


def clears(state):
    state.lines = []


def doubles_first(state):
    state.lines[0].units = 2


def renames_first(state):
    state.lines[0].product = "z"


def test_edits_to_different_places_merge(options):
    edits = [doubles_first, renames_first, appends]
    output = side_by_side(Order(lines=[Line("a"), Line("b")]), *edits, **options)
    assert output.state.lines == [Line("z", 2), Line("b"), Line("c")]


@pytest.mark.parametrize(
    "edits",
    [(appends, clears), (clears, appends), (doubles_first, reverses), (reverses, doubles_first)],
)
def test_a_step_may_not_replace_what_one_beside_it_changed(edits, options):
    with pytest.raises(ConfigError, match=r"'s0' and 's1' both changed state\.lines,"):
        side_by_side(Order(lines=[Line("a"), Line("b")]), *edits, **options)


def test_steps_may_fill_different_places_of_one_list(options):
    fills = [lambda state, i=i: state["slots"].__setitem__(i, i) for i in range(3)]
    output = side_by_side({"slots": [None] * 3}, *fills, **options)
    assert (output.state, output.warnings) == ({"slots": [0, 1, 2]}, [])


def test_live_objects_and_cycles_are_fine_without_a_journal():
    lock, ring = threading.Lock(), []
    ring.append(ring)
    edits = [lambda state: state["ring"].append(1), lambda state: state.update(same=state["lock"])]
    state = side_by_side({"lock": lock, "ring": ring}, *edits).state
    assert state["same"] is state["lock"] is lock
    assert state["ring"][1] == 1


def test_what_a_step_writes_from_its_own_threads_is_recorded(journal):
    class Threads(Flow[Order]):
        @start()
        def fan_out(self):
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda n: self.state.tags.add(n), range(3)))

        @listen(fan_out)
        def replace(self):
            self.state = Order(count=1, tags=self.state.tags)

    for _ in range(2):
        flow = Threads(journal=journal)
        flow.kickoff(run_id="r")
        assert flow.state == Order(count=1, tags={0, 1, 2})


def random_value(rng, depth=0):
    items = [random_value(rng, depth + 1) for _ in range(rng.randrange(4) * (depth < 3))]
    keys = rng.sample(["a", "$", 1, (2, 3), None], len(items))
    return rng.choice(
        [
            *(rng.randrange(3), True, 1.0, "x", None, date(2030, 1, 1 + rng.randrange(2))),
            *(items, items, tuple(items), collections.deque(items), set(keys)),
            *[dict(zip(keys, items, strict=True))] * 2,
            Line("p", items),
        ]
    )


def edit_at_random(rng, value):
    if isinstance(value, Line):
        value = vars(value) if rng.random() < 0.3 else value.units
        if isinstance(value, dict) and "product" in value:
            value["units"] = random_value(rng, 2)
            return
    inner = list(value.values() if isinstance(value, dict) else value) if can_hold(value) else []
    if inner and rng.random() < 0.6:
        edit_at_random(rng, rng.choice(inner))
    elif isinstance(value, set):
        value ^= {rng.choice(["a", 1, 5])}
    elif isinstance(value, dict):
        key = rng.choice(["a", "$", 1, "new"])
        value.pop(key, None)
        value.update({key: random_value(rng, 2)} if rng.random() < 0.7 else {})
    elif isinstance(value, list | collections.deque):
        place = rng.randint(0, len(value))
        edits = [value.reverse, value.clear, lambda: value.insert(place, random_value(rng, 2))]
        rng.choice([*edits, lambda: value.append(random_value(rng, 2))])()


def can_hold(value):
    return isinstance(value, dict | list | tuple | collections.deque)


def spelt_out(value):
    """Unlike ==, it tells 1 from True, and sees the order of a dict."""
    if isinstance(value, Line | dict):
        parts = value if isinstance(value, dict) else vars(value)
        return type(value), [(key, spelt_out(item)) for key, item in parts.items()]
    return type(value), [*map(spelt_out, value)] if can_hold(value) else value


@pytest.mark.slow
def test_property_any_edit_is_kept_live_and_comes_back_from_the_journal(journal):
    rng = random.Random(5)
    for seed in range(60):
        first = {"data": {name: random_value(rng) for name in "abcd"}}

        def edit(state, seed=seed):
            own = random.Random(seed)
            for _ in range(8):
                edit_at_random(own, state["data"])

        expected = copy.deepcopy(first)
        edit(expected)
        live = side_by_side(first, edit, journal=journal)
        flow = type("Edits", (Flow,), {"s0": start()(lambda self: 1 / 0)})(journal=journal)
        flow.kickoff(run_id=live.run_id)
        unrecorded = side_by_side(first, edit, lambda state: None).state
        for state in (live.state, flow.state, unrecorded):
            assert spelt_out(state) == spelt_out(expected), seed


@pytest.mark.interop
def test_a_pydantic_state_is_validated_merged_and_restored(journal):
    pydantic = pytest.importorskip("pydantic")

    class Source(pydantic.BaseModel, extra="allow"):
        url: pydantic.HttpUrl

    class State(pydantic.BaseModel):
        count: int = 0
        sources: list[Source] = pydantic.Field(default_factory=list)
        _secret: str = ""

    class Gather(Flow[State]):
        @start()
        def one(self):
            self.state.sources.append(Source(url="https://a.example", rank=1))
            self.state._secret = "kept"

        @start()
        def two(self):
            self.state.sources.append(Source(url="https://b.example"))
            return self.state.sources[0]

    with pytest.raises(ConfigError, match="valid integer"):
        Gather().kickoff({"count": "many"})
    with pytest.raises(ConfigError, match="valid integer"):
        Gather(State()).kickoff({"count": "many"})
    both = [Source(url="https://a.example", rank=1), Source(url="https://b.example")]
    for options in [{}, *[{"journal": journal, "run_id": "r"}] * 2]:
        flow = Gather()
        assert flow.kickoff({"count": "2"}, **options) == both[1]
        assert (flow.state.count, flow.state.sources, flow.state._secret) == (2, both, "kept")


@pytest.mark.interop
@pytest.mark.parametrize("from_instance", [False, True])
def test_a_strict_state_resumes_and_forks_with_its_stored_inputs(from_instance, journal):
    pydantic = pytest.importorskip("pydantic")

    class Stop(pydantic.BaseModel, strict=True):
        day: date

    class Trip(pydantic.BaseModel, strict=True):
        due: date = pydantic.Field(date.min, alias="dueDate")
        stops: tuple[Stop, ...] = ()
        seats: int = 1

    class Plan(Flow[Trip]):
        @start()
        def confirm(self):
            return self.ask("Go?", bool), self.state.due, self.state.stops

    def plan():
        return Plan(Trip() if from_instance else None, journal=journal)

    day = date(2030, 1, 2)
    for name in ("due", "dueDate"):
        with pytest.raises(RunPaused) as paused:
            plan().kickoff({name: day, "stops": (Stop(day=day),)}, run_id=name)
        journal.decide(name, paused.value.pending[0], approve=True)
        assert plan().kickoff(run_id=name) == (True, day, (Stop(day=day),))
        forked = plan().fork(name, at="confirm", reviewer=lambda _: Decision(False))
        assert forked[:2] == (False, day)
    for wrong in ({"seats": "2"}, {"due": "soon"}, {"due": "2030-01-02", "seats": 1.5}):
        with pytest.raises(ConfigError, match=r"valid (integer|date)"):
            plan().kickoff(wrong)
