"""Results may share a commit, but each is on disk before the user's code or a model acts on it."""

from dataclasses import dataclass

import pytest

from crewai_py import Hooks, tool
from crewai_py.journal import SQLiteJournal
from crewai_py.testing import MockLLM, ToolCall
from tests.durable.helpers import pipeline
from tests.support.crews import crew_of

PAY = ToolCall("pay", {"amount": 5})


@tool
def pay(amount: int) -> str:
    """Pay."""
    return "Paid."


@pytest.fixture
def witness(journal):
    """A function that notes which results another process would find, each time it is called."""

    def look(*_):
        entries = [entry.data for entry in other.entries("r")]
        look.saw.append([each["kind"] for each in entries if each["type"] == "finished"])

    look.saw = []
    with SQLiteJournal(journal.path) as other:
        yield look


def test_a_reply_is_stored_before_its_tool_runs(journal, witness):
    spied = tool(lambda amount: witness(), name="pay", description="Pay.")
    crew_of([PAY, "Done."], [spied], journal=journal).kickoff(run_id="r")
    assert witness.saw == [["llm_call"]]


def test_a_reply_is_stored_before_an_approval_rule_or_a_hook_sees_it(journal, witness):
    ruled = tool(pay, requires_approval=lambda amount: witness())
    crew_of([PAY, "Done."], [ruled], journal=journal).kickoff(run_id="r")
    journal.delete("r")
    hooks = Hooks(before_tool=witness)
    crew_of([PAY, "Done."], [pay], hooks=hooks, journal=journal).kickoff(run_id="r")
    assert witness.saw == [["llm_call"]] * 2


@pytest.mark.parametrize("keyword", ["guardrail", "callback"])
def test_an_answer_is_stored_before_a_function_of_the_task_gets_it(keyword, journal, witness):
    task = {keyword: lambda output: witness(output) or True}
    crew_of(["Done."], task=task, journal=journal).kickoff(run_id="r")
    assert witness.saw == [["llm_call"]]


@pytest.mark.parametrize("where", ["argument", "args_schema", "output_type"])
def test_a_reply_is_stored_before_the_validator_of_a_type_sees_it(where, journal, witness):
    @dataclass
    class Payment:
        amount: int

        def __post_init__(self):
            witness()

    def nested(payment: Payment):
        """Pay."""

    crew = {
        "argument": crew_of([ToolCall("nested", {"payment": {"amount": 5}}), "Ok."], [nested]),
        "args_schema": crew_of([PAY, "Ok."], [tool(pay, args_schema=Payment)]),
        "output_type": crew_of(['{"amount": 5}'], task={"output_type": Payment}),
    }[where]
    crew.kickoff(run_id="r", journal=journal)
    assert witness.saw[0] == ["llm_call"]


def test_all_that_went_before_is_stored_when_a_model_is_asked(journal, witness):
    replies = iter([ToolCall("unknown", {}), PAY, "One.", "Two."])
    llm = MockLLM(lambda _: witness() or next(replies), native_tools=True)
    pipeline(llm, "First.", "Second.", tools=[pay], journal=journal).kickoff(run_id="r")
    witness()
    everything = ["llm_call", "llm_call", "tool", "llm_call", "task", "llm_call", "task"]
    assert witness.saw == [everything[:count] for count in (0, 1, 3, 5, 7)]


def test_a_result_is_stored_before_a_listener_hears_of_it(journal, witness):
    def listener(event):
        if event.type == "llm_call_completed":
            witness()

    crew_of(["Done."], on_event=listener, journal=journal).kickoff(run_id="r")
    assert witness.saw[0][0] == "llm_call"
