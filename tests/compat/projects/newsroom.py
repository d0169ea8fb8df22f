"""A @CrewBase project: YAML, inputs, context, callbacks and an output file."""

from pathlib import Path

from crewai import Agent, Crew, Process, Task
from crewai.agents.agent_builder.base_agent import BaseAgent
from crewai.project import CrewBase, after_kickoff, agent, before_kickoff, crew, task

seen = []


@CrewBase
class Newsroom:
    agents: list[BaseAgent]
    tasks: list[Task]

    @before_kickoff
    def add_year(self, inputs):
        return inputs | {"year": 1990}

    @after_kickoff
    def sign(self, output):
        output.raw += " (signed)"
        return output

    @agent
    def writer(self):
        return Agent(config=self.agents_config["writer"])

    @agent
    def researcher(self):
        return Agent(config=self.agents_config["researcher"])

    @task
    def research(self):
        return Task(config=self.tasks_config["research"])

    @task
    def draft(self):
        return Task(config=self.tasks_config["draft"], callback=self.drafted)

    @task
    def aside(self):
        return Task(config=self.tasks_config["aside"])

    @task
    def headline(self):
        return Task(config=self.tasks_config["headline"])

    def drafted(self, output):
        seen.append(["callback", output.raw, self.research().output.raw])

    @crew
    def crew(self):
        return Crew(
            agents=self.agents,
            tasks=self.tasks,
            process=Process.sequential,
            task_callback=lambda output: seen.append(output.name),
        )


def main():
    newsroom = Newsroom().crew()
    result = newsroom.kickoff(inputs={"topic": "bees", "count": 3})
    return {
        "result": [result.raw, str(result), result.pydantic, result.json_dict, result.to_dict()],
        "tasks": [[each.name, each.agent.strip(), each.raw] for each in result.tasks_output],
        "file": Path("out/bees.md").read_text(),
        "seen": seen,
        "name": newsroom.name,
    }
