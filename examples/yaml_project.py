"""A crew as a class, with its texts in YAML files. Set MODEL to use a real model."""

import os

from crewai_py import Agent, Crew, Task
from crewai_py.project import CrewBase, agent, before_kickoff, crew, llm, task, tool
from crewai_py.testing import MockLLM, ToolCall


def units_in_stock(product: str) -> int:
    """Units of a product in stock."""
    return {"lamps": 412}.get(product, 0)


@CrewBase
class Shop:
    agents_config = "data/agents.yaml"
    tasks_config = "data/tasks.yaml"

    @llm
    def model(self):
        look_up = ToolCall("units_in_stock", {"product": "lamps"})
        script = [look_up, "412 lamps are left.", "Only 412 lamps left. Light up your desk!"]
        return os.environ.get("MODEL") or MockLLM(script)

    @tool
    def stock(self):
        return units_in_stock

    @agent
    def clerk(self):
        return Agent(config=self.agents_config["clerk"])

    @agent
    def writer(self):
        return Agent(config=self.agents_config["writer"])

    @task
    def count(self):
        return Task(config=self.tasks_config["count"])

    @task
    def advertise(self):
        return Task(config=self.tasks_config["advertise"])

    @before_kickoff
    def tidy(self, inputs):
        return {"product": inputs["product"].strip().lower()}

    @crew
    def crew(self):
        return Crew(agents=self.agents, tasks=self.tasks)


for output in Shop().crew().kickoff(inputs={"product": " Lamps"}).tasks_output:
    print(f"{output.name}: {output.raw}")
