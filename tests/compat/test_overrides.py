"""A crew calls a project's own `execute_task`, `execute_sync` and `kickoff`."""

import asyncio
from pathlib import Path
from unittest import mock

import pytest
from crewai import Agent, Crew, Task, TaskOutput
from crewai.agents.agent_adapters.base_agent_adapter import BaseAgentAdapter
from crewai.tools.agent_tools.agent_tools import AgentTools

from crewai_py.errors import RunPaused
from crewai_py.journal import SQLiteJournal
from crewai_py.testing import ToolCall
from tests.compat.helpers import agent, crew, script, task


class Echo(BaseAgentAdapter):
    asked: list = []  # noqa: RUF012 - A model copies it.

    def configure_tools(self, tools=None):
        pass

    def configure_structured_output(self, task):
        pass

    def execute_task(self, task, context=None, tools=None):
        self.asked.append((task.description, context))
        return f"Answer {len(self.asked)}"


def test_an_adapter_needs_no_model_and_its_answers_are_checked():
    echo = Echo(role="Echo")
    first = task(agent(script("Seven.")))
    second = task(
        echo,
        "Repeat {word}.",
        guardrail=lambda output: "2" in output.raw or (False, "Again."),
        output_file="out.txt",
    )
    assert crew(first, second).kickoff({"word": "it"}).raw == "Answer 2"
    assert echo.asked[0] == ("Repeat it.", "Seven.")
    assert "Seven." in echo.asked[1][1] and "Again." in echo.asked[1][1]
    assert Path("out.txt").read_text() == "Answer 2"


def test_an_adapter_is_given_a_coworkers_request():
    echo = Echo(role="Echo")
    llm = script(ToolCall("delegate_work_to_coworker", {"task": "Sum.", "coworker": "Echo"}), "Ok.")
    boss = agent(llm, allow_delegation=True)
    result = crew(task(boss), agents=[boss, echo]).kickoff()
    assert ([asked for asked, _ in echo.asked], result.tool_traces[-1].output) == (
        ["Sum."],
        "Answer 1",
    )


def test_an_adapters_answer_is_not_asked_for_again_on_a_resume(tmp_path):
    echo, journal = Echo(role="Echo"), SQLiteJournal(tmp_path / "runs.db")
    team = crew(task(echo, human_input=True), journal=journal)
    with pytest.raises(RunPaused):
        team.kickoff(run_id="one")
    assert (
        team.model_copy(update={"reviewer": lambda _: True}).kickoff(run_id="one").raw == "Answer 1"
    )
    assert len(echo.asked) == 1


@pytest.mark.parametrize("is_async", [False, True])
def test_the_inherited_method_does_the_work_once_with_the_overrides_edits(is_async):
    class Discreet(Agent):
        def execute_task(self, task, context=None, tools=None):
            return super().execute_task(task, context.replace("1234", "****"), tools).upper()

    class DiscreetAsync(Agent):
        async def aexecute_task(self, task, context=None, tools=None):
            return (await super().aexecute_task(task, context.replace("1234", "****"))).upper()

    llm, seen = script("Noted."), []
    who = (DiscreetAsync if is_async else Discreet)(role="Teller", llm=llm)
    result = crew(task(agent(script("PIN 1234"))), task(who, callback=seen.append)).kickoff()
    assert "PIN ****" in llm.requests[0].text and "1234" not in llm.requests[0].text
    assert (result.raw, [each.raw for each in seen]) == ("NOTED.", ["NOTED."])
    assert result.token_usage.successful_requests == 2


def test_a_tasks_override_sees_only_the_answer_that_has_passed_its_guardrail():
    class Logged(Task):
        def execute_sync(self, agent=None, context=None, tools=None):
            self.description += " Be brief."
            output = super().execute_sync(agent, context, tools)
            seen.append(output.raw)
            output.raw += "!"
            return output

    seen, llm = [], script("Long.", "Ok")
    job = Logged(description="Say.", agent=agent(llm), guardrail=lambda x: (len(x.raw) < 3, None))
    assert (crew(job).kickoff().raw, seen) == ("Ok!", ["Ok"])
    assert "Say. Be brief." in llm.requests[0].text


def test_an_override_may_give_the_task_to_another_agent():
    class Rerouted(Task):
        def execute_sync(self, agent=None, context=None, tools=None):
            return super().execute_sync(other, context, tools)

    other, seen = agent(script("Other."), role="Other"), []
    job = Rerouted(description="Say.", agent=agent(script()), callback=seen.append)
    assert (crew(job).kickoff().raw, len(seen)) == ("Other.", 1)


def test_a_test_may_patch_either_method():
    team = crew(task(agent(None)))
    with mock.patch.object(Agent, "execute_task", return_value="From the agent."):
        assert team.kickoff().raw == team.tasks[0].execute_sync().raw == "From the agent."
    with mock.patch.object(Task, "execute_sync", return_value=TaskOutput(raw="From the task.")):
        assert team.kickoff().raw == "From the task."
    failing = mock.patch.object(Agent, "execute_task", side_effect=KeyError("mine"))
    with failing, pytest.raises(KeyError):
        team.kickoff()


def test_an_agent_that_is_asked_directly_leaves_the_tasks_file_and_callback_alone():
    job = task(output_file="out.txt", callback=pytest.fail, guardrail=pytest.fail)
    assert agent(script("Mine.")).execute_task(job) == "Mine."
    assert not Path("out.txt").exists()


def test_kickoff_async_calls_a_subclasss_kickoff():
    class Stamped(Crew):
        def kickoff(self, inputs=None):
            return f"[{super().kickoff(inputs)}]"

    team = Stamped(tasks=[task(agent(script("A", "B")))])
    assert asyncio.run(team.kickoff_async()) == "[A]"
    assert asyncio.run(team.kickoff_for_each_async([{}])) == ["[B]"]


def test_the_delegation_tools_work_outside_a_crew():
    llm = script("Four.")
    delegate, ask = AgentTools([agent(llm, role="Senior Clerk")]).tools()
    assert ask.run(question="2 + 2?", context="In tens.", coworker="senior clerk") == "Four."
    assert "In tens." in llm.requests[0].text
    assert "Senior Clerk" in delegate.run(task="Add.", coworker="Senior Clark")


def test_a_task_may_be_given_a_mock_for_an_agent():
    worker = mock.Mock(role="Clerk", **{"execute_task.side_effect": ["Bad.", "Good."]})
    job = task(guardrail=lambda output: output.raw == "Good.")
    output = job.execute_sync(agent=worker)
    assert worker.execute_task.call_args.kwargs["task"] is job
    assert (output.raw, output.agent) == ("Good.", "Clerk")
