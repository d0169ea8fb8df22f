"""What a project's callbacks and hooks change of a crew that has been kicked off."""

from pathlib import Path

import pytest
from crewai.hooks import InterceptionPoint, on
from crewai.tools import tool

from crewai_py.journal import SQLiteJournal
from tests.compat.helpers import agent, crew, script, task

PAYLOAD = "crewai_trigger_payload"


@tool("Count")
def count() -> int:
    """Count the stock."""
    return 7


def test_edits_before_the_kickoff_take_effect():
    def prepare(inputs):
        first.description, first.output_file = "Count the {item}.", "{item}.md"
        first.agent.llm, first.agent.tools = llm, [count]
        team.tasks.append(task(first.agent, "Order more."))
        return {"item": "lamps"}

    llm, first = script("Seven.", "Ordered."), task(agent(script()), "Do {this}.")
    team = crew(first, before_kickoff_callbacks=[prepare])
    assert [each.raw for each in team.kickoff().tasks_output] == ["Seven.", "Ordered."]
    assert "Count the lamps." in llm.requests[0].text and llm.requests[0].tools[0].name == "count"
    assert Path("lamps.md").read_text() == first.output.raw == "Seven."
    assert team.usage_metrics.successful_requests == 2


def test_a_callback_may_edit_the_texts_of_a_later_task():
    def brief(output):
        second.description += f" Mind the {output.raw}"
        second.expected_output = "A {list}."

    llm = script("budget.", "Done.")
    second = task(agent(llm), "Buy {item}.", markdown=True)
    crew(task(agent(llm), callback=brief), second).kickoff({"item": "lamps"})
    asked = llm.requests[1].text
    assert "Buy lamps. Mind the budget." in asked and asked.count("Buy") == 1
    assert "A {list}.\nWrite the answer in Markdown." in asked


def test_such_an_edit_does_not_reach_the_next_kickoff():
    def brief(output):
        second.description += f" Quote {output.raw}"

    llm = script("Ann's price.", "Sent.", "Bob's price.", "Sent.")
    second = task(agent(llm), "Write to {name}.", context=[])
    team = crew(task(agent(llm), callback=brief), second)
    team.kickoff({"name": "Ann"})
    team.kickoff({"name": "Bob"})
    assert second.description == "Write to Bob. Quote Bob's price."
    assert second.description in llm.requests[3].text and "Ann" not in llm.requests[3].text


def test_a_task_that_is_added_to_a_running_crew_gives_a_warning():
    who = agent(script("Done."))
    team = crew(task(who, callback=lambda _: team.tasks.append(task(who))))
    with pytest.warns(UserWarning, match="a running crew's tasks"):
        assert team.kickoff().raw == "Done."


def test_a_hook_may_give_the_triggers_payload():
    on(InterceptionPoint.INPUT)(lambda context: {PAYLOAD: "Mail."})
    crew(task(agent(llm := script("Done.")))).kickoff()
    assert "Trigger Payload: Mail." in llm.requests[0].text


@pytest.mark.parametrize(("given", "left"), [("Mail.", None), (None, "Mail."), ("Raw.", "Mail.")])
def test_the_payload_is_what_the_callbacks_leave_also_in_a_resume(given, left):
    def kickoff(llm):
        callbacks = [lambda _: {PAYLOAD: left} if left else {"topic": "tea"}]
        team = crew(task(agent(llm)), before_kickoff_callbacks=callbacks, journal=journal)
        return team.kickoff({PAYLOAD: given}, run_id="r")

    failing, llm = script(), script("Done.")
    with SQLiteJournal("runs.db") as journal:
        with pytest.raises(AssertionError):
            kickoff(failing)
        assert kickoff(llm).raw == "Done."
    assert llm.requests[0].text == failing.requests[0].text
    assert llm.requests[0].text.count("Trigger Payload: Mail.") == bool(left)


def test_a_resume_has_the_texts_that_a_callback_edited_and_does_not_call_it():
    def team(llm):
        def prepare(inputs):
            calls.append(inputs)
            for each in tasks:
                each.description += " Be brief."
            who.backstory, tasks[1].output_file = "Sells {item}.", "{item}.md"

        who = agent(llm)
        tasks = [task(who, "Count {item}."), task(who, "Order {item}.")]
        return crew(*tasks, before_kickoff_callbacks=[prepare], journal=journal)

    calls, llm, forked = [], script("Ordered."), script("One.", "Two.")
    with SQLiteJournal("runs.db") as journal:
        with pytest.raises(AssertionError):
            team(script("Seven.")).kickoff({"item": "lamps"}, run_id="r")
        team(llm).kickoff(run_id="r")
        assert len(calls) == 1 and Path("lamps.md").read_text() == "Ordered."
        team(forked).fork("r", at="Task 1", inputs={"item": "rugs"})
    assert all(x in llm.requests[0].text for x in ("Order lamps. Be brief.", "Sells lamps."))
    assert "Count rugs." in forked.requests[0].text
    assert forked.requests[0].text.count("Be brief.") == 1


def test_a_resume_that_lacks_a_task_which_a_callback_added_is_refused():
    def kickoff(llm):
        team = crew(task(who := agent(llm)), journal=journal)
        team.before_kickoff_callbacks = [lambda _: team.tasks.append(task(who))]
        return team.kickoff(run_id="r")

    with SQLiteJournal("runs.db") as journal:
        with pytest.raises(AssertionError):
            kickoff(script("One."))
        with pytest.raises(ValueError, match="left this run with 2 tasks"):
            kickoff(script("Two."))


def test_what_a_callback_adds_before_one_kickoff_does_not_reach_the_next():
    def prepare(inputs):
        if note := inputs.get("note"):
            one.description += f" {note}"
        if "Brief." not in one.agent.goal:
            one.agent.goal += " Brief."

    llm = script(*["Sent."] * 4)
    team = crew(one := task(agent(llm), "Write to {name}."), before_kickoff_callbacks=[prepare])
    rows = [{"name": "Ann", "note": "Owes 5."}, {"name": "Bob", "note": "Paid."}, {"name": "Cy"}]
    asked = [team.kickoff(row).tasks_output[0].description for row in rows]
    assert asked == ["Write to Ann. Owes 5.", "Write to Bob. Paid.", "Write to Cy."]
    one.agent.goal = "Sell."
    team.kickoff(rows[2])
    assert [each.text.count("Brief.") for each in llm.requests] == [1] * 4
    assert one.agent.goal == "Sell. Brief."
