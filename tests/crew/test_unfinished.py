"""An answer counts as completed only if the agent was done with it."""

import random

import pytest

from crewai_py import (
    Agent,
    ConfigError,
    Crew,
    GuardrailError,
    LimitExceeded,
    OutputError,
    Process,
    Task,
)
from crewai_py.journal import SQLiteJournal
from crewai_py.llm import Reply
from crewai_py.testing import MockLLM, ToolCall
from tests.support.crews import both_modes, crew_of, last_told, spied_tools

ADD = ToolCall("add", {"a": 1, "b": 2})
REJECT = {"approved": False, "feedback": "The sum is wrong."}


@pytest.fixture
def journal(tmp_path):
    with SQLiteJournal(tmp_path / "runs.db") as journal:
        yield journal


def cut(text):
    return Reply(text, finish_reason="length")


def writer_of(text, room):
    """A model that writes `room` characters at a time, and goes on as it is told to."""
    done = 0

    def reply(request):
        nonlocal done
        told = request.messages[-1].content
        repeated = told.partition("exactly:\n")[2]
        start = len(text[:done].rstrip()) - len(repeated)
        done = start + room
        return cut(text[start:done]) if done < len(text) else text[start:]

    return MockLLM(reply, native_tools=True)


@pytest.mark.parametrize("seed", range(40))
def test_an_answer_cut_off_anywhere_is_continued_to_exactly_the_whole(seed):
    dice = random.Random(seed)
    words = ["1,250", "euros", "the", "| a | b |", "\n\n", "\n  - ", "账单" * 9, "aaaa", "x" * 70]
    words = dice.sample(words, dice.randint(1, len(words)))
    text = f"So {dice.choice(['', ' ']).join(dice.choices(words, k=400))[:600].strip()} END"
    result = crew_of(writer_of(text, dice.randint(220, 500))).kickoff()
    assert (result.raw, result.warnings) == (text, [])


@pytest.mark.parametrize(
    "rest",
    [
        "and the total of the invoice is 1,250 euros.",
        "... the total of the invoice is 1,250 euros.",
        "We checked twice, and the total of the invoice is 1,250 euros.",
    ],
)
def test_a_continuation_may_repeat_more_than_it_was_asked_to(rest):
    llm = MockLLM([cut("We checked twice, and the total of the invoice is 1,2"), rest])
    assert (
        crew_of(llm).kickoff().raw.endswith("twice, and the total of the invoice is 1,250 euros.")
    )


def test_a_model_that_starts_over_in_other_words_replaces_its_answer():
    again = "We checked the invoice twice, and it comes to 1,250."
    llm = MockLLM([cut("We checked the invoice twice, and the total of it is 1,2"), again])
    assert crew_of(llm).kickoff().raw == again


@pytest.mark.parametrize(
    "rest", ["50 euros.", "The total is 1,2", 'I last wrote "The total is 1,2".', cut("Hm")]
)
def test_a_cut_off_answer_that_is_not_soundly_continued_fails_and_publishes_nothing(tmp_path, rest):
    file, called = tmp_path / "total.md", []
    file.write_text("Old.")
    task = {"output_file": file, "callback": called.append}
    with pytest.raises(OutputError, match="Raise the model's max_tokens") as caught:
        crew_of([cut("The total is 1,2"), rest, cut("It is 1,")], task=task).kickoff()
    assert (caught.value.raw, file.read_text(), called) == ("The total is 1,2", "Old.", [])


def test_a_model_that_cannot_continue_is_asked_for_a_shorter_answer_without_its_first():
    llm = MockLLM([cut("The total is 1,2"), "50 euros.", "1,250."])
    result = crew_of(llm).kickoff()
    assert (result.raw, "1,2" in llm.requests[-1].text) == ("1,250.", False)
    assert "answered more briefly" in result.warnings[0]


@both_modes
def test_a_cut_off_text_that_was_leading_up_to_a_call_may_still_make_it(native):
    tools, calls = spied_tools()
    llm = MockLLM([cut("I will add them, and"), ADD, "3."], native)
    assert (crew_of(llm, tools).kickoff().raw, calls) == ("3.", [("add", 1, 2)])
    assert llm.requests[1].tool_choice == "auto"


def test_the_history_and_the_stream_hold_a_continued_answer_once():
    llm = MockLLM([cut("It was a dark and"), "It was a dark and stormy night.", "Short."])
    crew_of(llm, task={"guardrail": lambda output: len(output.raw) < 9}).kickoff()
    said = [each.content for each in llm.requests[-1].messages if each.role == "assistant"]
    assert said == ["It was a dark and stormy night."]
    events = list(crew_of([cut("It was a dark and"), said[0]]).kickoff_stream())
    assert "".join(each.text for each in events if each.type == "token") == said[0]
    assert "discard" not in [each.type for each in events]


def test_a_resume_asks_afresh_for_an_answer_that_stayed_cut_off(journal):
    llm = MockLLM([*[cut("The total is 1,2")] * 3, "1,250 euros."])
    crew = crew_of(llm, journal=journal)
    with pytest.raises(OutputError):
        crew.kickoff(run_id="r")
    assert crew.kickoff(run_id="r").raw == "1,250 euros."
    assert llm.requests[-1].messages == llm.requests[0].messages


def test_a_cut_off_plan_or_coworkers_reply_is_continued_too():
    ask = ToolCall("delegate_to_coworker", {"coworker": "Lawyer", "request": "May we?"})
    writer = Agent("Writer", llm=MockLLM([ask, "Done."]), allow_delegation=True)
    lawyer = Agent("Lawyer", llm=MockLLM([cut("You may"), "You may not."]))
    planner = MockLLM([cut("1. Pay 1"), "1. Pay 100."])
    tasks = [Task("Write.", agent=writer)]
    result = Crew([writer, lawyer], tasks, planning=True, planning_llm=planner).kickoff()
    assert result.tool_traces[0].output == "You may not."
    assert "1. Pay 100." in writer.llm.requests[0].text


def test_a_typed_answer_that_was_cut_off_is_asked_for_again_even_if_it_is_valid():
    assert crew_of([cut("12"), "125"], task={"output_type": int}).kickoff().value == 125
    closed = crew_of([cut("[1, 2]\n\n\n")], task={"output_type": list[int]})
    assert closed.kickoff().value == [1, 2]


def test_a_models_own_call_raises_when_it_is_cut_off():
    with pytest.raises(OutputError, match="max_tokens") as caught:
        MockLLM([cut("1,2")]).call("The total?")
    assert caught.value.raw == "1,2"


@both_modes
def test_an_answer_forced_out_at_max_iter_fails_and_is_on_the_error(native, tmp_path):
    llm, file = MockLLM([ADD, ADD, "All sent."], native), tmp_path / "out.md"
    crew = crew_of(llm, spied_tools()[0], agent={"max_iter": 2}, task={"output_file": file})
    stream = crew.kickoff_stream()
    assert not [event for event in stream if event.type == "token"]
    with pytest.raises(LimitExceeded, match="Raise max_iter") as caught:
        stream.result  # noqa: B018
    assert (caught.value.limit, caught.value.raw, file.exists()) == ("max_iter", "All sent.", False)


def test_on_max_iter_accept_settles_for_the_best_answer_with_a_warning():
    agent = {"max_iter": 1, "on_max_iter": "accept"}
    result = crew_of([ADD, cut("About"), "About 3."], spied_tools()[0], agent=agent).kickoff()
    assert result.raw == "About 3."
    assert "reached max_iter" in result.warnings[0]
    with pytest.raises(ConfigError, match="on_max_iter"):
        Agent("Clerk", on_max_iter="answer")


@pytest.mark.parametrize("max_iter", [2, 9])
def test_a_resume_after_max_iter_goes_on_with_its_tools_and_drops_the_forced_answer(
    journal, max_iter
):
    tools, calls = spied_tools()
    llm = MockLLM([ADD, ADD, "All sent.", ToolCall("add", {"a": 5, "b": 5}), "10."], True)
    with pytest.raises(LimitExceeded):
        crew_of(llm, tools, agent={"max_iter": 2}, journal=journal).kickoff(run_id="r")
    result = crew_of(llm, tools, agent={"max_iter": max_iter}, journal=journal).kickoff(run_id="r")
    assert (result.raw, len(calls)) == ("10.", 3)
    assert "All sent." not in llm.requests[-1].text
    assert "cannot use tools" not in llm.requests[-1].text


def test_an_answer_after_only_broken_tool_calls_is_not_done():
    broken = '<tool_call>{"name": "add", "arguments": {"a": }}</tool_call>'
    with pytest.raises(OutputError, match="no usable tool call") as caught:
        crew_of([broken] * 3 + ["I have added them."], spied_tools()[0]).kickoff()
    assert caught.value.raw == "I have added them."


def test_a_coworker_who_runs_out_of_turns_is_reported_as_failed():
    ask = ToolCall("delegate_to_coworker", {"coworker": "Clerk", "request": "Send them."})
    lead = Agent("Lead", llm=MockLLM([ask, "It failed."]), allow_delegation=True)
    clerk = Agent("Clerk", llm=MockLLM([ADD, "All sent."]), tools=spied_tools()[0], max_iter=1)
    result = Crew([lead, clerk], [Task("Bill.", agent=lead)]).kickoff()
    assert "All sent." not in last_told(lead.llm)
    assert "A request to 'Clerk' failed" in result.warnings[0]


def managed(reviews, answers, **keywords):
    clerk = Agent("Clerk", llm=MockLLM(answers))
    task = Task("Add 2 and 2.", output_file=keywords.pop("file", None))
    manager = MockLLM({"review": reviews})
    return Crew([clerk], [task], process=Process.hierarchical, manager_llm=manager, **keywords)


def test_an_answer_that_the_manager_always_rejects_fails_until_a_resume_mends_it(tmp_path, journal):
    file = tmp_path / "sum.md"
    crew = managed(
        [*[REJECT] * 3, {"approved": True}], ["5", "5", "5", "4"], file=file, journal=journal
    )
    with pytest.raises(GuardrailError, match="Raise max_reviews") as caught:
        crew.kickoff(run_id="r")
    assert (caught.value.raw, caught.value.feedback) == ("5", "The sum is wrong.")
    assert not file.exists()
    assert crew.kickoff(run_id="r").raw == file.read_text() == "4"


def test_on_max_reviews_accept_lets_the_last_answer_stand_with_a_warning():
    result = managed([REJECT] * 3, ["5", "6", "7"], on_max_reviews="accept").kickoff()
    assert result.raw == "7"
    assert "stands as it is" in result.warnings[0]
