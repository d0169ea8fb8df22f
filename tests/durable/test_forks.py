import pytest

from crewai_py import ConfigError, RunDiverged, RunNotFound
from crewai_py.testing import MockLLM
from tests.durable.helpers import pipeline, refund_call, refund_tool
from tests.support.crews import last_told
from tests.support.journals import pending_of


@pytest.fixture
def first_run(journal):
    crew = pipeline(MockLLM(["One", "Two", "Three"]), "A {x}", "B", "C {x} {y}", journal=journal)
    return crew.kickoff({"x": "old", "y": "kept"}, run_id="r", owner="ann")


def test_a_fork_takes_over_earlier_outputs_with_new_inputs_tasks_and_model(journal, first_run):
    llm, before = MockLLM(["Deux", "Trois"]), journal.export("r")
    crew = pipeline(llm, "Reworded {x}", "New B", "C {x} {y}", journal=journal)
    fork = crew.fork("r", at=crew.tasks[1], inputs={"x": "new"}, owner="ann")
    assert [task.raw for task in fork.tasks_output] == ["One", "Deux", "Trois"]
    assert all(text in last_told(llm) for text in ("C new kept", "One", "Deux"))
    assert fork.token_usage.successful_requests == journal.run(fork.run_id).model_calls == 2
    assert journal.export("r") == before
    assert crew.kickoff(run_id=fork.run_id, owner="ann") == fork


def test_replay_forks_the_latest_run_as_crewai_does(journal, first_run):
    crew = pipeline(MockLLM(["Again"]), "A {x}", "B", "C {x} {y}", journal=journal)
    result = crew.replay(task_id="t3", owner="ann")
    assert [task.raw for task in result.tasks_output] == ["One", "Two", "Again"]
    with pytest.raises(ConfigError, match="Kick the crew off first"):
        crew.replay(task_id="t3", owner="bo")


def test_a_fork_inherits_no_decision(journal):
    refund, paid = refund_tool(requires_approval=True)
    llm = MockLLM(["One", refund_call(5), "Two", refund_call(5)], native_tools=True)
    crew = pipeline(llm, "A", "B", tools=[refund], journal=journal)
    crew.kickoff(run_id="r", reviewer=lambda pending: True)
    assert (len(pending_of(crew.fork, "r", at="t2")), paid) == (1, [5])


def test_a_wrong_fork_says_what_is_wrong(journal, first_run):
    crew = pipeline(MockLLM([]), "A {x}", "B")
    with pytest.raises(ConfigError, match="Only a recorded run"):
        crew.fork("r", at="t2")
    crew.journal = journal
    with pytest.raises(ConfigError, match="t22"):
        crew.fork("r", at="t22")
    with pytest.raises(RunNotFound):
        crew.fork("r", at="t2", owner="bo")
    with pytest.raises(ConfigError, match="new run needs a new run_id"):
        crew.fork("r", at="t2", run_id="r")


@pytest.mark.parametrize("owner", [None, "bob"])
def test_nothing_of_a_run_reaches_another_owner(owner, journal, first_run):
    crew = pipeline(MockLLM(), "A {x}", "B", journal=journal)
    with pytest.raises(RunNotFound):
        crew.fork("r", at="t2", owner=owner)
    with pytest.raises(RunNotFound) as refusal:
        crew.kickoff(run_id="r", owner=owner)
    assert refusal.value.partial is None


def test_one_id_cannot_name_forks_at_two_points(journal, first_run):
    crew = pipeline(MockLLM(["Again"]), "A {x}", "B", "C {x} {y}", journal=journal)
    crew.fork("r", at="t3", run_id="f", owner="ann")
    with pytest.raises(RunDiverged, match="forked_at"):
        crew.fork("r", at="t2", run_id="f", owner="ann")


def test_replay_never_takes_the_run_of_another_unnamed_crew(journal):
    bees = pipeline(MockLLM(["Bees", "Poem", "Song"]), "Research.", "Write.", journal=journal)
    bees.kickoff()
    pipeline(MockLLM(["Payroll", "Sum"]), "Fetch.", "Write.", journal=journal).kickoff()
    bees.tasks[1].description = "Sing."
    assert [task.raw for task in bees.replay("t2").tasks_output] == ["Bees", "Song"]
