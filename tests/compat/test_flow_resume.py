"""CrewAI's flows and crews with a journal or checkpoints: what is done is not done again."""

import contextlib
import dataclasses
import json
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from crewai import CheckpointConfig
from crewai.events import CheckpointCompletedEvent, crewai_event_bus
from crewai.flow import Flow, FlowState, and_, listen, or_, router, start
from crewai.state import SqliteProvider
from crewai.tools import tool
from crewai_files import TextFile

from crewai_py import Agent, Crew, CrewError, ModelError, RunDiverged, Task
from crewai_py import flow as native
from crewai_py.journal import SQLiteJournal
from crewai_py.testing import MockLLM, ToolCall
from tests.compat.helpers import agent, crew, run, script, task
from tests.support.shared import ROOT

SAMPLES = Path(__file__).with_name("samples")


class Account(FlowState):
    balance: int = 0
    paid: list = dataclasses.field(default_factory=list)

    def __eq__(self, other):  # Without pydantic it has none.
        return vars(self) == vars(other)

    __hash__ = None


@dataclasses.dataclass
class PlainAccount:
    balance: int = 0
    paid: list = dataclasses.field(default_factory=list)

    def __eq__(self, other):  # Without pydantic it has none.
        return vars(self) == vars(other)

    __hash__ = None


class Bills(Flow):
    initial_state = Account
    fails_in: str = ""
    ran: list = dataclasses.field(default_factory=list)

    def pay(self, name, amount):
        fields = self.state if isinstance(self.state, dict) else vars(self.state)
        fields["balance"] -= amount
        fields["paid"].append(name)
        self.ran.append(name)
        if name == self.fails_in:
            raise OSError(name)
        return fields["balance"], fields["paid"].copy()

    @start()
    def rent(self):
        self.pay("rent", 30)

    @start()
    async def food(self, crewai_trigger_payload=None):
        self.pay("food", crewai_trigger_payload or 20)

    @router(and_(rent, food))
    def check(self):
        self.pay("fee", 1)
        return "tip"

    @listen("tip")
    def finish(self):
        return self.pay("tip", 2)


ALL = ["rent", "food", "fee", "tip"]


@pytest.fixture
def journal():
    with SQLiteJournal("runs.db") as opened:
        yield opened


@pytest.mark.slow
@pytest.mark.parametrize("fails_in", ALL)
@pytest.mark.parametrize("state", [Account, PlainAccount, {"paid": []}])
def test_a_resume_has_the_state_of_the_finished_steps_and_runs_the_rest(journal, state, fails_in):
    first = Bills(initial_state=state, journal=journal, fails_in=fails_in)
    with pytest.raises(OSError):
        first.kickoff({"balance": 100, "crewai_trigger_payload": 10}, run_id="1")
    second, third = Bills(initial_state=state), Bills(initial_state=state)
    assert second.kickoff(journal=journal, run_id="1") == (57, ALL)
    assert second.ran == ALL[ALL.index(fails_in) :] and second.flow_id == first.flow_id
    assert third.kickoff(journal=journal, run_id="1") == (57, ALL)
    assert (third.ran, third.state, len(third.method_outputs)) == ([], second.state, 4)


def test_other_inputs_are_not_the_same_run(journal):
    Bills(journal=journal).kickoff({"balance": 100}, run_id="1")
    with pytest.raises(RunDiverged, match="inputs"):
        Bills(journal=journal).kickoff({"balance": 5}, run_id="1")


def test_the_crews_in_an_unfinished_step_replay(journal):
    llm, failures = script("A poem."), [OSError()]

    class Poem(Flow):
        @start()
        def write(self):
            self.state["poem"] = run(llm)
            if failures:
                raise failures.pop()
            return self.state["poem"]

    with pytest.raises(OSError):
        Poem().kickoff(journal=journal, run_id="1")
    for _ in range(2):
        assert Poem().kickoff(journal=journal, run_id="1").raw == "A poem."
    assert len(llm.requests) == 1


KILLED = """
import os, sys
sys.modules["pydantic"] = None
import crewai_py.compat; crewai_py.compat.install()
from crewai import CheckpointConfig
from crewai.flow import Flow, FlowState, listen, start

class Count(FlowState):
    count: int = 0

class Steps(Flow[Count]):
    @start()
    def one(self):
        print("one", flush=True)
        self.state.count += 1

    @listen(one)
    def two(self):
        self.state.count += 10
        return self.state.count if os.path.exists("mended") else os._exit(9)

again = CheckpointConfig(restore_from=".checkpoints") if os.path.exists("mended") else None
print(Steps(checkpoint=True).kickoff(from_checkpoint=again))
"""


@pytest.mark.slow
def test_a_killed_process_with_no_pydantic_goes_on_from_its_checkpoint(monkeypatch):
    def printed():
        command = [sys.executable, "-c", KILLED]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        return done.stdout.split(), done.stderr

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    assert printed() == (["one"], "")
    Path("mended").touch()
    assert printed() == (["11"], "")


@pytest.fixture
def locations():
    heard = []
    crewai_event_bus.on(CheckpointCompletedEvent)(lambda _, event: heard.append(event.location))
    return heard


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"provider": SqliteProvider()}])
def test_a_flow_goes_on_from_any_of_its_checkpoints_any_number_of_times(locations, options):
    first = Bills(checkpoint=CheckpointConfig(location="kept", **options))
    assert first.kickoff({"balance": 100}) == (47, ALL)
    for done, location in [*enumerate(locations, 1), (2, locations[1])]:
        flow = Bills.from_checkpoint(CheckpointConfig(restore_from=location))
        assert (flow.state.paid, flow.flow_id) == (ALL[:done], first.flow_id)
        assert (flow.kickoff(), flow.ran) == ((47, ALL), ALL[done:])


def test_a_fork_has_a_new_id_its_own_branch_and_the_edits(locations):
    first = Bills(checkpoint=True)
    first.kickoff({"balance": 100})
    fork = Bills.fork(CheckpointConfig(restore_from=locations[1]), branch="cheap")
    fork.state.paid.clear()
    assert fork.kickoff({"balance": 10}) == (7, ["fee", "tip"]) and fork.flow_id != first.flow_id
    assert [Path(each).parent.name for each in locations] == ["main"] * 4 + ["cheap"] * 2
    again = Bills.from_checkpoint(CheckpointConfig(restore_from=locations[4]))
    assert (again.kickoff(), again.flow_id) == ((7, ["fee", "tip"]), fork.flow_id)


def test_only_the_newest_files_are_kept(locations):
    Bills(checkpoint=CheckpointConfig(max_checkpoints=2)).kickoff()
    assert [Path(each).exists() for each in locations] == [False, False, True, True]


@pytest.mark.interop  # The sample's state is a pydantic model.
def test_a_stored_checkpoint_is_restored():
    Path("kept/main").mkdir(parents=True)
    with contextlib.closing(sqlite3.connect("kept/journal.db")) as db:
        db.executescript((SAMPLES / "checkpoint-1.sql").read_text())
    path = shutil.copy(SAMPLES / "checkpoint-1.json", "kept/main")
    flow = Bills()
    assert flow.kickoff(from_checkpoint=CheckpointConfig(restore_from=path)) == (47, ALL)
    assert flow.ran == ["fee", "tip"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "There is no checkpoint at"),
        ({"entities": []}, "If CrewAI wrote it"),
        ({"version": 2, "run_id": "", "after": ""}, "newer format"),
        ({"version": 1, "run_id": "", "after": ""}, "Copy the whole folder"),
    ],
)
def test_a_checkpoint_that_cannot_be_used_says_why(content, message):
    if content:
        Path("it.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=message):
        Bills.from_checkpoint(CheckpointConfig(restore_from="it.json"))


def test_a_branch_stays_in_its_location():
    with pytest.raises(CrewError, match="branch="):
        Bills.fork(CheckpointConfig(restore_from="kept"), branch="../elsewhere")


def test_a_crew_goes_on_without_repeating_a_task_or_a_tool_call(locations):
    sent = []

    @tool
    def send() -> str:
        """Send the letter."""
        sent.append(1)
        return "Sent."

    def team(*replies):
        clerk = agent(script(*replies), tools=[send], max_retry_limit=0)
        return crew(task(clerk, "Write to {name}."), task(clerk, "Send it."), checkpoint=True)

    with pytest.raises(ModelError):
        team("A letter.", ToolCall("send", {}), ModelError("Down.")).kickoff({"name": "Ann"})
    restore = CheckpointConfig(restore_from=locations[0])
    result = team("Done.").kickoff(from_checkpoint=restore)
    assert ([each.raw for each in result.tasks_output], sent) == (["A letter.", "Done."], [1])
    fork = team("Kept back.").kickoff(from_checkpoint=restore)
    assert [each.raw for each in fork.tasks_output] == ["A letter.", "Kept back."]


def nested_errand(ran):
    """A flow of CrewAI's, which pauses half way in a step of a journalled flow."""

    def note(name):
        return lambda self: ran.append(name)

    class Errand(Flow):
        shop, post = start()(note("shop")), start()(note("post"))
        route = router("shop")(lambda self: ran.append("route") or "home")
        unpack = listen("shop")(note("unpack"))

        @listen("home")
        def confirm(self):
            return Day().ask("Anything else?")

    class Day(native.Flow):
        @native.start()
        def morning(self):
            return Errand().kickoff()

    return Day


def test_a_flow_that_the_first_release_recorded_inside_a_run_goes_on():
    with contextlib.closing(sqlite3.connect("runs.db")) as db:
        db.executescript((SAMPLES / "nested-flow-1.sql").read_text())
    with SQLiteJournal("runs.db") as journal:
        assert nested_errand(ran := [])(journal=journal).kickoff(run_id="1") == "No."
    assert ran == []


def nested_chores(ran):
    """Two of its steps pause side by side, each after an effect, and others end beside them."""

    def note(name):
        return lambda self: ran.append(name)

    def reviewed(name):
        def step(self):
            noted = Task(name, agent=Agent(name, llm=MockLLM([name])), callback=ran.append)
            checked = Task("Check.", agent=Agent("B", llm=MockLLM([name])), human_input=True)
            Crew(tasks=[noted, checked]).kickoff()

        return step

    class Chores(Flow):
        wake = start()(note("wake"))
        plan = router("wake")(lambda self: ran.append("plan") or "out")
        wash, cook = listen("wake")(reviewed("wash")), listen("wake")(reviewed("cook"))
        sweep, shop = listen("wake")(note("sweep")), listen("out")(note("shop"))
        serve = router(and_("wash", "cook"))(lambda self: ran.append("serve") or "ready")
        call = listen(or_("ready", "wake"))(note("call"))

    class Day(native.Flow):
        @native.start()
        def morning(self):
            Chores().kickoff()

    return Day


def test_steps_that_the_first_release_left_half_done_side_by_side_go_on():
    with contextlib.closing(sqlite3.connect("runs.db")) as db:
        db.executescript((SAMPLES / "parallel-flow-1.sql").read_text())
    with SQLiteJournal("runs.db") as journal:
        day = nested_chores(ran := [])(journal=journal, reviewer=lambda request: True)
        day.kickoff(run_id="1")
    assert ran == ["serve"]


def test_rows_with_no_key_are_runs_of_their_own_and_resume():
    def kickoff(*answers):
        team = crew(task(agent(script(*answers)), "Count {item}."), journal=journal)
        rows = [{"item": item} for item in ("lamps", "lamps", "rugs")]
        return [each.raw for each in team.kickoff_for_each(rows, run_id="stock")]

    with SQLiteJournal("runs.db") as journal:
        with pytest.raises(AssertionError):
            kickoff("One.", "Two.")
        assert kickoff("Three.") == ["One.", "Two.", "Three."]


def test_a_resumed_flow_has_the_files_of_its_kickoff():
    class Bills(Flow):
        @start()
        def add_up(self):
            who = agent(llm)
            return crew(task(who, "Read {bill}."), task(who)).kickoff().raw

    Path("bill.txt").write_text("Lamp: 40")
    with SQLiteJournal("runs.db") as journal:
        llm = script("Read.")
        with pytest.raises(AssertionError):
            Bills(journal=journal).kickoff(input_files={"bill": TextFile("bill.txt")}, run_id="r")
        Path("bill.txt").unlink()
        llm = script("40.")
        assert Bills(journal=journal).kickoff(run_id="r") == "40."
    assert "Lamp: 40" in llm.requests[0].text
