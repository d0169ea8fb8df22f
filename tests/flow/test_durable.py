import collections
import enum
import threading
import uuid
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import pytest

from crewai_py import ConfigError, Flow, RunContext, RunDiverged, RunPaused, testing
from crewai_py.flow import and_, listen, or_, router, start
from crewai_py.testing import MockLLM
from tests.project.programs import python
from tests.support.crews import crew_of
from tests.support.journals import pending_of


class Colour(enum.Enum):
    RED = "red"


class Point(NamedTuple):
    x: int
    y: Decimal


@dataclass(frozen=True, slots=True)
class Sealed:
    colour: Colour
    anything: object = None


VALUES = [
    *(datetime(2030, 1, 2, 3, tzinfo=UTC), datetime(2030, 1, 2), date(2030, 1, 2), time(3, 4)),
    *(timedelta(1, 2, 3), Decimal("1.10"), uuid.UUID(int=1), Path("a/b"), b"\x00\xff"),
    *(float("inf"), (1, [2]), {3}, frozenset("a"), {1: "int key", "$": "sign"}, "\ud800"),
    *(collections.Counter("aab"), collections.deque([1], 5), collections.defaultdict(list, a=[])),
    Sealed(Colour.RED, Point(1, Decimal(2))),
]


class Everything(Flow):
    @start()
    def gather(self):
        print("gathered")
        self.state["values"] = VALUES
        return crew_of(["An answer"]).kickoff(), VALUES

    @listen(gather)
    def wait(self, gathered):
        self.ask("Go on?", bool)
        output, values = gathered
        return output.tasks_output[0].raw, repr(values), repr(self.state["values"])


@pytest.mark.slow
def test_fault_31_in_a_new_process_finished_steps_stay_finished_and_state_keeps_its_types(
    journal, tmp_path
):
    [asked] = pending_of(Everything(journal=journal).kickoff, run_id="r")
    journal.decide("r", asked.id)
    program = f"""
from crewai_py.journal import SQLiteJournal
from {__name__} import Everything
with SQLiteJournal("runs.db") as journal:
    print(ascii(Everything(journal=journal).kickoff(run_id="r")))"""
    done = python("-c", program, cwd=tmp_path)
    assert done.stdout == ascii(("An answer", repr(VALUES), repr(VALUES))) + "\n", done.stderr


@dataclass
class Post:
    topic: str = ""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    drafts: list[str] = field(default_factory=list)
    wanted: int = 2


class Writing(Flow[Post]):
    def __init__(self, llm=None, **options):
        super().__init__(**options)
        self.llm, self.ran = llm or MockLLM(lambda request: "Text"), []

    @start()
    def research(self):
        self.ran.append("research")

    @listen(or_(research, "again"))
    def write(self):
        self.ran.append("write")
        crew = crew_of(self.llm)
        crew.tasks[0].description = "Write on {topic}."
        text = crew.kickoff({"topic": self.state.topic}).raw
        self.state.drafts.append(f"{text} on {self.state.topic}")

    @router(write)
    def enough(self):
        return "again" if len(self.state.drafts) < self.state.wanted else "done"

    @listen("done")
    def publish(self):
        return self.state.drafts


def test_a_finished_run_gives_its_result_and_state_again_with_nothing_run(journal):
    first, second = Writing(journal=journal), Writing(journal=journal)
    result = first.kickoff({"topic": "bees"}, run_id="r")
    assert second.kickoff(run_id="r") == result == ["Text on bees"] * 2
    assert (second.ran, second.output.replayed) == ([], True)
    assert second.output == first.output  # The random id and the usage too.
    assert (journal.run("r").kind, journal.run("r").name) == ("flow", "Writing")
    with pytest.raises(RunDiverged, match="'inputs' is not as recorded"):
        second.kickoff({"topic": "wasps"}, run_id="r")


def test_an_unfinished_step_runs_again_but_its_crew_is_not_paid_for_twice(journal):
    llm, keys = MockLLM(["Paid once"]), []

    class Flaky(Flow):
        @start()
        def send(self, context: RunContext):
            answer = crew_of(llm).kickoff().raw
            keys.append(context.idempotency_key)
            self.state["attempts"] = self.state.get("attempts", 0) + 1
            if len(keys) == 1:
                raise ConnectionError
            return answer

    flow = Flaky(journal=journal)
    with pytest.raises(ConnectionError):
        flow.kickoff(run_id="r")
    assert journal.run("r").status == "failed"
    assert (flow.kickoff(run_id="r"), flow.state) == ("Paid once", {"attempts": 1})
    assert (len(llm.requests), len(set(keys))) == (1, 1)


def test_steps_beside_a_question_finish_first_and_a_wrong_answer_is_refused(journal):
    calls = []

    class Beside(Flow):
        @start()
        def question(self):
            try:
                return self.ask("When?", date)
            except RunPaused:
                return "swallowed"

        @start()
        def work(self):
            calls.append("work")

        @listen(and_(work, question))
        def use(self): ...

    flow = Beside(journal=journal)
    [asked] = pending_of(flow.kickoff, run_id="r")
    assert (asked.kind, asked.text) == ("question", "When?")
    assert [step.status for step in flow.output.steps] == ["paused", "completed"]
    with pytest.raises(ConfigError, match="does not fit"):
        journal.decide("r", asked.id, result="soon")
    journal.decide("r", asked.id, result="2030-01-02")
    flow.kickoff(run_id="r")
    assert (flow.output.steps[0].result, calls) == (date(2030, 1, 2), ["work"])


@pytest.mark.parametrize("fail_fast", [True, False])
@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda state: state.update(pool={"main": threading.Lock()}), "state.pool.main is a lock"),
        (lambda state: state.update(me=Sealed(Colour.RED, print)), "state.me.anything is a"),
        (lambda state: [object()], r"its result\[0\] is a object"),
        (
            lambda state: state.setdefault("me", []).append(state["me"]),
            r"state.me\[0\] holds itself",
        ),
    ],
)
def test_what_cannot_be_stored_fails_at_once_and_is_named(edit, named, fail_fast, journal):
    steps = {"fine": start()(lambda self: 1), "edit": listen("fine")(lambda self: edit(self.state))}
    with pytest.raises(ConfigError, match=named):
        type("Odd", (Flow,), steps)(journal=journal, fail_fast=fail_fast).kickoff()


def test_a_renamed_step_is_not_run_a_second_time(journal):
    def flow(name):
        steps = {name: start()(lambda self: sent.append(name))}
        steps["wait"] = listen(name)(lambda self: Flow.ask(self, "Well?"))
        return type("Mail", (Flow,), steps)(journal=journal)

    sent = []
    pending_of(flow("send").kickoff, run_id="r")
    with pytest.raises(RunDiverged, match="/step:send#1 no longer happens"):
        flow("send_mail").kickoff(run_id="r")
    assert (sent, journal.run("r").status) == (["send"], "paused")


def test_a_paused_run_takes_new_fields_with_defaults_and_names_one_without(journal):
    def flow(**fields):
        namespace = {"__annotations__": {"old": int} | dict.fromkeys(fields, int), "old": 0}
        defaults = {name: value for name, value in fields.items() if value}
        record = dataclass(type("Evolving", (), namespace | defaults), kw_only=True)
        steps = {"make": start()(lambda self: record(old=1))}
        steps["wait"] = listen("make")(lambda self, made: (Flow.ask(self, "?", bool), vars(made)))
        return type("Versions", (Flow,), steps)(journal=journal)

    [asked] = pending_of(flow().kickoff, run_id="r")
    journal.decide("r", asked.id)
    with pytest.raises(RunDiverged, match="new field 'added' needs a default"):
        flow(added=None).kickoff(run_id="r")
    assert flow(added=5).kickoff(run_id="r") == (True, {"old": 1, "added": 5})


def test_a_failure_that_the_flow_went_on_from_is_not_tried_again(journal):
    tries = []

    class Partly(Flow):
        @start()
        def breaks(self):
            tries.append(1)
            raise ValueError("no data")

        @start()
        def works(self):
            return "fine"

    for _ in range(2):
        flow = Partly(journal=journal, fail_fast=False)
        assert flow.kickoff(run_id="r") == "fine"
        assert "no data" in str(flow.output.errors["breaks"])
        assert (len(flow.output.warnings), len(tries)) == (1, 1)


@pytest.mark.slow
def test_the_journal_holds_only_what_each_step_changed(journal):
    sizes = []
    for wanted in (10, 100):
        Writing(journal=journal).kickoff({"topic": "x" * 500, "wanted": wanted}, run_id=f"{wanted}")
        sizes.append(len(journal.export(f"{wanted}")))
    assert sizes[1] < 10.5 * sizes[0]


def test_a_fork_goes_on_from_a_step_with_edited_state(journal):
    Writing(journal=journal).kickoff({"topic": "bees"}, run_id="r")
    flow = Writing(journal=journal)
    edits = {"topic": "wasps", "wanted": "3"}
    result = flow.fork("r", at=Writing.write, occurrence=2, state=edits, run_id="fork")
    assert result == ["Text on bees", "Text on wasps", "Text on wasps"]
    assert (flow.ran, flow.output.token_usage.successful_requests) == (["write", "write"], 2)
    assert flow.kickoff(run_id="fork") == result
    assert flow.fork("fork", at="write", occurrence=2, state={"wanted": 2}) == result[:2]
    assert flow.kickoff(run_id="r") == ["Text on bees"] * 2


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"at": "wrte"}, "Did you mean 'write'"),
        ({"at": "write", "occurrence": 3}, "never came as far as /step:write#3"),
        ({"at": "write", "state": {"topc": "x"}}, "Did you mean 'topic'"),
    ],
)
def test_a_wrong_fork_runs_nothing(options, complaint, journal):
    Writing(journal=journal).kickoff(run_id="r")
    flow = Writing(journal=journal)
    with pytest.raises(ConfigError, match=complaint):
        flow.fork("r", **options)
    assert flow.ran == []


def test_a_recorded_flow_replays_todays_steps_with_no_model(tmp_path):
    class Hasty(Writing):
        def enough(self):
            return "done" if self.state else "again"

    path, recorded = tmp_path / "post.jsonl", Writing()
    result = testing.record(recorded, path, {"topic": "bees"})
    flow = Writing(MockLLM([]))
    assert testing.replay(flow, path) == result
    assert (flow.ran, flow.state.id) == (recorded.ran, recorded.state.id)
    with pytest.raises(RunDiverged, match="/step:publish#1 now comes after other steps"):
        testing.replay(Hasty(MockLLM([])), path)


@pytest.mark.interop
def test_a_model_still_knows_which_of_its_fields_were_set(journal):
    pydantic = pytest.importorskip("pydantic")

    class Patch(pydantic.BaseModel):
        name: str = ""
        city: str = ""
        age: int = 0

    class Editing(Flow):
        @start()
        def begin(self):
            self.state["patch"] = Patch(name="Ann")

        @listen(begin)
        def move(self):
            self.state["patch"].city = "Oslo"

    for _ in range(2):
        (flow := Editing(journal=journal)).kickoff(run_id="r")
        assert flow.state["patch"].model_dump(exclude_unset=True) == {"name": "Ann", "city": "Oslo"}
