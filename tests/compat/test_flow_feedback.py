"""A CrewAI flow that asks people: `@human_feedback`, pausing for it, and `ask()`."""

import contextlib
import sqlite3
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from crewai import CheckpointConfig
from crewai.flow import (
    Flow,
    HumanFeedbackPending,
    InputResponse,
    and_,
    human_feedback,
    listen,
    or_,
    start,
)
from crewai.flow.human_feedback import HumanFeedbackCollapseError
from crewai.flow.persistence import SQLiteFlowPersistence

from crewai_py import ConfigError, CrewError, RunPaused
from crewai_py.journal import SQLiteJournal
from tests.compat.helpers import script


class Later:
    def request_feedback(self, context, flow):
        raise HumanFeedbackPending(context, {"ticket": 7})


def typing(monkeypatch, *lines):
    left = list(lines)
    monkeypatch.setattr("builtins.input", lambda _: left.pop(0))


def editorial(ran, **options):
    class Editorial(Flow):
        @start()
        def outline(self):
            ran.append("outline")
            self.state["drafts"] = 0

        @human_feedback("Publish it?", emit=["publish", "revise"], **options)
        @listen(or_(outline, "revise"))
        def draft(self):
            ran.append("draft")
            self.state["drafts"] += 1
            return f"Draft {self.state['drafts']}"

        @listen(outline)
        def photo(self):
            ran.append("photo")
            return "A photo"

        @listen("publish")
        def accept(self, review):
            self.state["accepted"] = [review.output, review.feedback, review.outcome]

        @listen(and_(photo, accept))
        def print_it(self):
            return self.state["accepted"]

    return Editorial


def test_words_on_the_console_are_read_as_a_label_and_kept(monkeypatch, capsys):
    typing(monkeypatch, "Shorter.", "Fine by me.")
    llm = script("revise", '{"outcome": "publish"}')
    flow = editorial([], llm=llm)()
    assert flow.kickoff() == ["Draft 2", "Fine by me.", "publish"]
    assert [each.outcome for each in flow.human_feedback_history] == ["revise", "publish"]
    assert flow.last_human_feedback.method_name == "draft"
    assert "Shorter." in llm.requests[0].text and "Draft 1" in capsys.readouterr().out


def test_no_words_mean_the_default_outcome_and_need_no_model(monkeypatch):
    typing(monkeypatch, "")
    assert editorial([], default_outcome="publish")().kickoff() == ["Draft 1", "", "publish"]
    with pytest.raises(ValueError, match="must be one of"):
        editorial([], default_outcome="burn")


@pytest.mark.parametrize("reply", ["Do not publish", "publish or revise", "republish", "{}"])
def test_an_unclear_reply_is_never_taken_for_a_label(monkeypatch, reply):
    typing(monkeypatch, "Hm.")
    with pytest.raises(HumanFeedbackCollapseError):
        editorial([], llm=script(reply))().kickoff()


def test_with_no_labels_the_listener_gets_the_review_from_an_async_provider():
    class Soon:
        async def request_feedback(self, context, flow):
            return f"{context.message} No."

    class Comment(Flow):
        @start()
        @human_feedback("Comments?", provider=Soon(), metadata={"desk": 1})
        async def draft(self):
            return "A draft"

        @listen(draft)
        def read(self, review):
            return review.output, review.feedback, review.metadata

    assert Comment().kickoff() == ("A draft", "Comments? No.", {"desk": 1})


@pytest.mark.parametrize("journalled", [False, True])
def test_a_paused_flow_goes_on_in_a_new_instance_with_its_joins_and_loops(journalled):
    ran, llm = [], script("revise", "publish")
    kind = editorial(ran, llm=llm, provider=Later())
    with SQLiteJournal("runs.db") as journal:
        options = {"journal": journal} if journalled else {}
        paused = kind(**options).kickoff()
        assert (paused.context.method_output, paused.callback_info) == ("Draft 1", {"ticket": 7})
        id = paused.context.flow_id
        assert (
            kind.from_pending(id, **options).resume("Shorter.").context.method_output == "Draft 2"
        )
        assert kind.from_pending(id, **options).resume("Good.") == ["Draft 2", "Good.", "publish"]
        assert [run.status for run in journal.runs()] == ["completed"] * journalled
    assert sorted(ran) == ["draft", "draft", "outline", "photo"]
    with pytest.raises(ValueError, match="No pending feedback"):
        kind.from_pending(id)


def test_a_flow_that_pauses_in_a_step_does_not_pause_the_outer_one():
    inner = editorial([], provider=Later())

    class Outer(Flow):
        @start()
        def begin(self):
            return inner().kickoff().context.flow_id

    assert inner.from_pending(Outer().kickoff()).resume() == ["Draft 1", "", "publish"]


def test_a_resume_that_fails_to_read_the_words_can_be_tried_again():
    kind = editorial([], llm=script("What?", "publish"), provider=Later())
    id = kind().kickoff().context.flow_id
    with pytest.raises(HumanFeedbackCollapseError):
        kind.from_pending(id).resume("Hm.")
    assert kind.from_pending(id).resume("Yes.")[1] == "Yes."


def test_stored_pauses_are_resumed_and_a_newer_one_refused():
    sample = Path(__file__).with_name("samples") / "flow-pending-1.sql"
    ran, store = [], SQLiteFlowPersistence("states.db")
    kind = editorial(ran, provider=Later())
    with contextlib.closing(sqlite3.connect("states.db")) as db:
        db.executescript(sample.read_text())
    assert kind.from_pending("ours", store).resume() == ["Draft 1", "", "publish"]
    theirs = kind.from_pending("crewai's", store)  # It lists no finished steps.
    theirs.resume()
    assert theirs.state["accepted"] == ["Draft 1", "", "publish"] and ran == []
    with pytest.raises(CrewError, match="newer format"):
        kind.from_pending("newer", store)


def test_with_a_journal_and_no_provider_the_run_pauses_for_a_decision():
    ran = []
    kind = editorial(ran, llm=script("publish"))
    with SQLiteJournal("runs.db") as journal:
        with pytest.raises(RunPaused) as pause:
            kind().kickoff(journal=journal, run_id="1")
        assert "Draft 1" in pause.value.pending[0].text
        journal.decide("1", pause.value.pending[0], result="Good.")
        assert kind().kickoff(journal=journal, run_id="1") == ["Draft 1", "Good.", "publish"]
    assert ran == ["outline", "draft", "photo"]


def test_a_declined_review_is_not_the_first_label():
    with pytest.raises(HumanFeedbackCollapseError, match="declined"):
        editorial([])().kickoff(reviewer=lambda pending: False)


def test_the_end_of_input_names_the_ways_to_ask(monkeypatch):
    def ended(_):
        raise EOFError

    monkeypatch.setattr("builtins.input", ended)
    with pytest.raises(ConfigError, match="provider="):
        editorial([])().kickoff()


def test_lessons_are_kept_in_the_memory_and_applied_to_the_next_result(monkeypatch):
    kept = []
    memory = SimpleNamespace(
        remember_many=lambda lessons, source: kept.extend(lessons),
        recall=lambda *_, source: [
            SimpleNamespace(record=SimpleNamespace(content=k)) for k in kept
        ],
    )
    llm = script("- Cite sources.", "A draft [1]")

    class Learner(Flow):
        @start()
        @human_feedback("Comments?", llm=llm, learn=True)
        def draft(self):
            return "A draft"

    typing(monkeypatch, "Where is this from?", "")
    outputs = [Learner(memory=memory).kickoff().output for _ in range(2)]
    assert (outputs, kept) == (["A draft", "A draft [1]"], ["Cite sources."])
    assert "Cite sources." in llm.requests[1].text


@pytest.mark.interop
def test_lessons_revise_a_model_unless_that_would_lose_a_hidden_value(monkeypatch):
    pydantic = pytest.importorskip("pydantic")

    class Post(pydantic.BaseModel):
        title: str = pydantic.Field(alias="Title")
        note: str = pydantic.Field("", exclude=True)

    lesson = SimpleNamespace(record=SimpleNamespace(content="No capitals."))

    class Learner(Flow):
        memory = SimpleNamespace(recall=lambda *_, source: [lesson])

        @start()
        @human_feedback("Comments?", llm=script('{"Title": "lamps"}'), learn=True)
        def draft(self):
            return Post(Title="LAMPS", **self.state)

    typing(monkeypatch, "", "")
    assert Learner().kickoff({"note": "Mine."}).output.title == "LAMPS"
    assert Learner().kickoff().output.title == "lamps"


class Order(Flow):
    seconds: float | None = None
    fails: bool = False

    @start()
    def count(self):
        units = self.ask("How many?", timeout=self.seconds, metadata={"to": "buyer"})
        if self.fails:
            raise OSError
        return units


def provider(answer):
    return SimpleNamespace(request_input=lambda message, flow, metadata: answer())


def test_ask_goes_to_the_provider_or_the_console_and_is_listed(monkeypatch):
    flow = Order(input_provider=provider(lambda: InputResponse("5", {"by": "Ann"})))
    assert flow.kickoff() == "5"
    (entry,) = flow.input_history
    assert (entry["method_name"], entry["response_metadata"]) == ("count", {"by": "Ann"})
    typing(monkeypatch, " 6 ")
    assert Order().kickoff() == "6"


def test_ask_gives_none_if_time_runs_out_or_the_provider_fails():
    over = threading.Event()
    assert Order(input_provider=provider(over.wait), seconds=0.01).kickoff() is None
    over.set()
    assert Order(input_provider=provider(lambda: 1 / 0)).kickoff() is None


def test_a_resume_does_not_ask_again():
    with SQLiteJournal("runs.db") as journal:
        with pytest.raises(OSError):
            first = Order(journal=journal, input_provider=provider(lambda: "5"), fails=True)
            first.kickoff(run_id="1")
        again = Order(journal=journal, input_provider=provider(lambda: "6"))
        assert again.kickoff(run_id="1") == "5"


def order(ran):
    class Order(Flow):
        is_online: bool = True

        @start()
        @human_feedback("Buy?", provider=Later())
        def quote(self):
            ran.append("quote")
            self.state["count"] = 1

        @listen(quote)
        def charge(self):
            ran.append("charge")

        @listen(charge)
        def ship(self):
            if not self.is_online:
                raise ConnectionError
            return self.state["count"], self.last_human_feedback.feedback

    return Order


def test_a_checkpoint_from_after_the_feedback_is_restored():
    kind = order(ran := [])
    id = kind(checkpoint=True).kickoff().context.flow_id
    with pytest.raises(ConnectionError):
        kind.from_pending(id, checkpoint=True, is_online=False).resume("Yes.")
    restored = kind.from_checkpoint(CheckpointConfig(restore_from=".checkpoints"))
    assert (restored.kickoff(), ran) == ((1, "Yes."), ["quote", "charge"])


@pytest.mark.parametrize("path", ["runs.db", "other.db"])
def test_a_resume_keeps_edits_of_the_state_and_repeats_nothing_in_any_journal(path):
    kind = order(ran := [])
    with SQLiteJournal("runs.db") as journal:
        id = kind(journal=journal).kickoff().context.flow_id
    with SQLiteJournal(path) as journal:
        flow = kind.from_pending(id, journal=journal)
        flow.state["count"] = 2
        assert (flow.resume("Two."), ran) == ((2, "Two."), ["quote", "charge"])
