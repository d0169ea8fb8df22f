"""Nothing is published or streamed before every check that may reject it has passed."""

import re

import pytest

from crewai_py import (
    Agent,
    AgenticLoop,
    Crew,
    GuardrailError,
    ModelError,
    Process,
    RunPaused,
    Stage,
    Task,
)
from crewai_py.journal import SQLiteJournal
from crewai_py.llm import Reply
from crewai_py.memory import Memory
from crewai_py.testing import MockLLM, ToolCall
from tests.support.crews import crew_of

CARD = "Your card is VISA-X."


def no_card(output):
    return "VISA" not in output.raw


def frames(stream):
    return "".join(event.to_sse() for event in stream)


def tokens(events):
    return [event.text for event in events if event.type == "token"]


@pytest.mark.parametrize(
    "rule",
    [lambda output: re.search("ORD", output.raw), lambda output: (None, "No id."), print],
)
def test_a_guardrail_that_comes_out_as_none_is_an_error_that_names_the_fix(rule):
    with pytest.raises(GuardrailError, match=r"returned None .* Return True") as caught:
        crew_of(["Not found."], task={"guardrail": rule}).kickoff()
    assert caught.value.raw == "Not found."


LAST_DOES_NOT_COMPLETE = {
    "skipped": lambda first: {"tasks": [first, Task("B", condition=lambda last: False)]},
    "failed": lambda first: {"tasks": [first, Task("B")], "fail_fast": False},
    "optional": lambda first: {"stages": [Stage("a", [first]), Stage("b", [Task("B")], True)]},
}


@pytest.mark.parametrize("shape", LAST_DOES_NOT_COMPLETE.values(), ids=LAST_DOES_NOT_COMPLETE)
def test_an_answer_that_stands_in_is_published_only_as_the_crews_guardrail_leaves_it(
    tmp_path, shape
):
    file, called, memory = tmp_path / "letter.md", [], Memory()

    def crew(rule):
        first = Task("Write a letter.", output_file=file, callback=lambda o: called.append(o.raw))
        agent = Agent("Writer", llm=MockLLM([CARD, ModelError("Down.")]))
        return Crew([agent], guardrails=[rule], memory=memory, **shape(first))

    stream = crew(no_card).kickoff_stream(owner="ann")
    assert "VISA" not in frames(stream)
    with pytest.raises(GuardrailError):
        stream.result  # noqa: B018
    assert (file.exists(), called, memory.recall("card", owner="ann")) == (False, [], [])

    events = list(crew(lambda output: (True, "Masked.")).kickoff_stream(owner="ann"))
    assert [file.read_text()] == called == tokens(events) == ["Masked."]
    [remembered] = memory.recall("letter", owner="ann")
    assert "Masked." in remembered.content


@pytest.mark.parametrize("fail_fast", [True, False])
def test_an_answer_that_is_superseded_is_published_unchecked_and_in_order(tmp_path, fail_fast):
    called = []
    first = Task("Look it up.", output_file=tmp_path / "notes.md")
    last = Task("Write.", condition=lambda last: True, output_file=tmp_path / "letter.md")
    agent = Agent("Writer", llm=MockLLM([CARD, CARD, "Dear Ann."]))
    keywords = {"guardrails": [no_card], "task_callback": lambda output: called.append(output.raw)}
    events = list(Crew([agent], [first, last], fail_fast=fail_fast, **keywords).kickoff_stream())
    assert called == tokens(events) == [CARD, "Dear Ann."]
    assert [(tmp_path / name).read_text() for name in ("notes.md", "letter.md")] == called


def test_a_task_that_has_passed_its_condition_finds_the_file_of_the_one_before(tmp_path):
    notes = tmp_path / "notes.md"
    llm = MockLLM(lambda request: notes.read_text() + "!" if notes.exists() else "Notes")
    tasks = [Task("A", output_file=notes), Task("B", condition=lambda last: True)]
    assert Crew([Agent("Writer", llm=llm)], tasks, guardrails=[no_card]).kickoff().raw == "Notes!"


def test_an_answer_that_waits_is_published_once_across_pauses_and_not_by_a_fork(tmp_path):
    called = []
    tasks = [Task(name, name=name, human_input=name != "a") for name in "abc"]
    agent = Agent("Writer", llm=MockLLM(lambda request: request.task))
    keywords = {"guardrails": [no_card], "task_callback": lambda output: called.append(output.raw)}
    with SQLiteJournal(tmp_path / "runs.db") as journal:
        crew = Crew([agent], tasks, fail_fast=False, journal=journal, **keywords)
        for _ in range(2):
            with pytest.raises(RunPaused) as pause:
                crew.kickoff(run_id="r")
            journal.decide("r", pause.value.pending[0], approve=True)
        assert crew.kickoff(run_id="r").raw == crew.kickoff(run_id="r").raw == "c"
        assert called == ["a", "b", "c"]
        crew.fork("r", at="c", reviewer=lambda request: True)
    assert called == ["a", "b", "c", "c"]


def reviewed():
    manager = MockLLM({"review": [{"approved": False}, {"approved": True}]})
    return {"process": Process.hierarchical, "manager_llm": manager}


CHECKS = {
    "guardrail": lambda: {"task": {"guardrail": no_card}},
    "crew": lambda: {"guardrails": [no_card]},
    "type": lambda: {"task": {"output_type": list[str]}},
    "person": lambda: {"task": {"human_input": True}, "reviewer": lambda p: "VISA" not in p.text},
    "manager": reviewed,
    "evaluation": lambda: {
        "task": {
            "loop": AgenticLoop(evaluator=Agent("E", llm=MockLLM([{"score": 1}, {"score": 99}])))
        }
    },
}


@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
def test_a_stream_shows_a_checked_tasks_drafts_only_when_asked_to(check):
    def crew():
        return crew_of([Reply(CARD, reasoning="It is VISA."), '["No."]'], **check())

    events = list(crew().kickoff_stream())
    assert "VISA" not in frames(events)
    assert tokens(events) == ['["No."]']
    assert "VISA" in "".join(tokens(crew().kickoff_stream(hold=False)))


def test_a_stream_holds_what_coworkers_and_nested_agents_say_to_a_checked_task():
    def look_up() -> str:
        """Ask the archive."""
        return Agent("Archive", llm=MockLLM([CARD])).kickoff("The card?").raw

    ask = ToolCall("delegate_to_coworker", {"coworker": "Clerk", "request": "The card?"})
    llm = MockLLM([ask, ToolCall("look_up", {}), "I cannot say."])
    lead = Agent("Lead", llm=llm, allow_delegation=True, tools=[look_up])
    team = [lead, Agent("Clerk", llm=MockLLM([CARD]))]
    assert "VISA" not in frames(Crew(team, [Task("Answer.", guardrail=no_card)]).kickoff_stream())


def test_a_stream_holds_the_parts_of_a_checked_task_that_a_manager_splits():
    shares = {"assignments": [{"agent": "A"}, {"agent": "B"}]}
    manager = MockLLM({"assign": [shares], "Manager": ["I cannot say."]})
    team = [Agent(role, llm=MockLLM([CARD])) for role in "AB"]
    keywords = {"process": Process.hierarchical, "manager_llm": manager, "max_reviews": 0}
    stream = Crew(team, [Task("Answer.", guardrail=no_card)], **keywords).kickoff_stream()
    assert "VISA" not in frames(stream)
    assert stream.result.raw == "I cannot say."


def test_a_task_with_no_check_still_streams_word_by_word_beside_one_that_is_held():
    agent = Agent("Writer", llm=MockLLM(["One two three.", "Four five six."]))
    tasks = [Task("A", guardrail=no_card), Task("B")]
    held, *live = tokens(Crew([agent], tasks).kickoff_stream())
    assert (held, "".join(live)) == ("One two three.", "Four five six.")
    assert len(live) > 1


@pytest.mark.parametrize(
    "task",
    [
        {"guardrail": lambda output: (False, f"Leave out {output.raw}")},
        {"output_type": {"type": "string", "enum": ["yes", "no"]}},
    ],
)
@pytest.mark.parametrize("fail_fast", [True, False])
def test_what_is_wrong_with_a_rejected_answer_does_not_quote_it_to_a_stream(task, fail_fast):
    agent = Agent("Writer", llm=MockLLM(lambda request: CARD if request.task == "a" else "Fine."))
    tasks = [Task("A", name="a", **task), Task("B")]
    sent = frames(Crew([agent], tasks, fail_fast=fail_fast).kickoff_stream())
    assert "VISA" not in sent
    assert "'a'" in sent
