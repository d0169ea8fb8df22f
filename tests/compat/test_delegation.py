import pytest
from crewai import Process
from crewai.events import (
    AgentExecutionCompletedEvent,
    AgentExecutionStartedEvent,
    ToolUsageErrorEvent,
    ToolUsageFinishedEvent,
    ToolUsageStartedEvent,
    crewai_event_bus,
)
from crewai.hooks import before_llm_call
from crewai.tools import tool
from crewai_files import TextFile

from crewai_py import Hooks, ModelError, RunPaused
from crewai_py.journal import SQLiteJournal
from crewai_py.testing import MockLLM, ToolCall
from tests.compat.helpers import agent, crew, script, task, told

TOOLS = ["delegate_work_to_coworker", "ask_question_to_coworker"]
MANAGED = {"process": Process.hierarchical}


def delegate(work, coworker, context=""):
    return ToolCall(TOOLS[0], {"task": work, "context": context, "coworker": coworker})


@tool
def rhyme(word: str) -> str:
    """A word that rhymes."""
    return "moon"


@pytest.mark.parametrize("keyword", ["manager_llm", "manager_agent"])
def test_a_manager_does_each_task_by_delegating(keyword):
    llm, poet = script(delegate("Write a verse.", "poet", "For June."), "Here."), script("A verse.")
    manager = {keyword: llm if keyword == "manager_llm" else agent(llm, "Crew Manager")}
    one = task()
    agents = [agent(script()), agent(poet, "Poet", allow_delegation=True)]
    result = crew(one, agents=agents, **MANAGED, **manager).kickoff()
    assert (result.raw, told(result)) == ("Here.", ["A verse."])
    assert (result.tasks_output[0].agent, one.delegations) == ("Crew Manager", 1)
    assert [each.name for each in llm.requests[0].tools] == TOOLS
    assert llm.requests[0].tools[0].description.endswith("- Clerk: Help.\n- Poet: Help.")
    assert ("For June." in poet.requests[0].text, poet.requests[0].tools) == (True, [])


def test_hooks_and_events_are_given_the_manager_and_the_coworker():
    asking, heard = [], []
    before_llm_call(lambda context: asking.append(context.agent.role))
    for kind in (AgentExecutionStartedEvent, AgentExecutionCompletedEvent):
        crewai_event_bus.on(kind)(lambda _, x: heard.append((x.agent.role, vars(x).get("output"))))
    llm = script(delegate("Write.", "Poet"), "Here.")
    crew(task(agent(script("A verse."), "Poet")), manager_llm=llm, **MANAGED).kickoff()
    assert asking == ["Crew Manager", "Poet", "Crew Manager"]
    started = [("Crew Manager", None), ("Poet", None)]
    assert heard == [*started, ("Poet", "A verse."), ("Crew Manager", "Here.")]


def test_a_task_with_an_agent_can_go_only_to_that_one():
    question = ToolCall(TOOLS[1], {"question": "Which rhyme?"})
    llm = script(delegate("Write.", "Clerk"), question, "Moon.")
    poet = agent(script("Moon"), "{kind} Poet", tools=[rhyme])
    team = crew(task(poet), agents=[agent(script()), poet], manager_llm=llm, **MANAGED)
    refusal, answer = told(team.kickoff({"kind": "Lyric"}))
    assert (refusal.endswith("Choose one of: Lyric Poet."), answer) == (True, "Moon")
    assert [each.name for each in llm.requests[0].tools] == ["rhyme", *TOOLS]


def test_a_manager_without_the_process_warns():
    with pytest.warns(UserWarning, match="A manager without"):
        assert crew(task(agent(script("Hi."))), manager_llm=script()).kickoff().raw == "Hi."


@pytest.mark.parametrize("tools", [None, [rhyme]])
def test_delegation_works_when_each_agent_was_made_twice(tools):
    llm = script(delegate("May we?", "Lawyer"), "No.", "We may not.", "Filed.")
    listed = [agent(llm, allow_delegation=True), agent(llm, "Lawyer")]
    tasks = [task(agent(llm, allow_delegation=True), tools=tools), task(agent(llm))]
    result = crew(*tasks, agents=listed).kickoff()
    assert (told(result), result.raw) == (["No."], "Filed.")


def test_an_agent_with_no_coworker_has_no_such_tools():
    llm = script("Done.")
    crew(task(agent(llm, allow_delegation=True))).kickoff()
    assert not llm.requests[0].tools


@pytest.mark.parametrize("began_natively", [True, False])
def test_a_paused_run_goes_on_as_it_began(tmp_path, began_natively):
    def kickoff(manager, poet, **keywords):
        agents = [agent(script()), agent(poet, "Poet")]
        keywords |= {"agents": agents, "manager_llm": manager, "journal": journal}
        return crew(task(human_input=True), **MANAGED, **keywords).kickoff(run_id="r")

    journal = SQLiteJournal(tmp_path / "runs.db")
    reviewing = MockLLM({"assign": ["Poet"], "review": [{"approved": True}]})
    delegating = script(delegate("Write.", "Poet"), "A verse.")
    manager, keywords = (reviewing, {"max_reviews": 2}) if began_natively else (delegating, {})
    with pytest.raises(RunPaused) as paused:
        kickoff(manager, script("A verse."), **keywords)
    journal.decide("r", paused.value.pending[0].id, approve=True)
    result = kickoff(script(), script())
    assert result.raw == "A verse."
    assert result.tasks_output[0].agent == ("Poet" if began_natively else "Crew Manager")


def test_a_manager_is_not_lent_tools_that_their_agents_hooks_guard():
    llm = script("Done.")
    poet = agent(script(), "Poet", tools=[rhyme], hooks=Hooks(before_tool=lambda _: False))
    crew(task(poet), manager_llm=llm, **MANAGED).kickoff()
    assert [each.name for each in llm.requests[0].tools] == TOOLS


@pytest.mark.parametrize("answer", ["A verse.", ModelError("Down.")])
def test_a_delegation_is_heard_as_the_askers_use_of_a_tool(answer):
    heard = []
    for kind in (ToolUsageStartedEvent, ToolUsageFinishedEvent, ToolUsageErrorEvent):
        crewai_event_bus.on(kind)(lambda _, event: heard.append(event))
    llm = script(delegate("Write.", "Poet"), "Here.")
    poet = agent(script(answer), "Poet", max_retry_limit=0)
    crew(task(poet), manager_llm=llm, **MANAGED).kickoff()
    assert [(x.tool_name, x.agent_role, x.tool_args["task"]) for x in heard] == [
        (TOOLS[0], "Crew Manager", "Write.")
    ] * 2
    assert heard[1].output == answer if isinstance(answer, str) else "Down." in heard[1].error


def test_a_coworker_is_given_the_files_of_the_kickoff():
    llm, clerk = script(delegate("Add it up.", "Clerk"), "40."), script("40.")
    team = crew(task(agent(clerk)), manager_llm=llm, **MANAGED)
    team.kickoff(input_files={"bill": TextFile(source=b"Lamp: 40")})
    assert "Lamp: 40" in clerk.requests[0].text
