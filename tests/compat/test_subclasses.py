"""Projects subclass CrewAI's classes as the pydantic models that they are there."""

import dataclasses

import pytest
from crewai import Agent, BaseLLM, Crew
from crewai.flow import Flow, start
from crewai.tools import BaseTool

from tests.compat.helpers import agent, crew, script, task


def test_each_flow_has_its_own_fields():
    class Chat(Flow):
        user: str = "nobody"
        said: list = []  # noqa: RUF012 - A model copies it.

        def model_post_init(self, context):
            self.said.append(self.user)

        @start()
        def begin(self):
            return self.said

    assert [Chat(user=name).kickoff() for name in ("Ada", "Bo")] == [["Ada"], ["Bo"]]


def test_an_agent_class_gives_defaults():
    class Clerk(Agent):
        role: str = "Clerk"
        notes: list = dataclasses.field(default_factory=list)

    assert crew(task(Clerk(llm=script("Done.")))).kickoff().tasks_output[0].agent == "Clerk"
    assert (Clerk(role="Chief").role, Clerk().notes, Clerk(notes=[1]).notes) == ("Chief", [], [1])


@pytest.mark.interop
def test_pydantic_fields_of_and_in_the_classes():
    pydantic = pytest.importorskip("pydantic")

    class Echo(BaseLLM):
        model: str = "echo"
        asked: list = pydantic.Field(default_factory=list)
        _answer: str = pydantic.PrivateAttr(default="Final Answer: Hello.")

        def call(self, messages):
            self.asked.append(messages)
            return self._answer

    class Ask(BaseTool):
        name: str = "Ask"
        description: str = "Ask the crew."
        team: Crew

        def _run(self):
            return self.team.kickoff().raw

    llm = Echo()
    assert Ask(team=crew(task(agent(llm)))).run() == "Hello."
    assert (llm.model, len(llm.asked), Echo().asked) == ("echo", 1, [])
