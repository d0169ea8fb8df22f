"""Typed answers, guardrails and conditional tasks."""

import json
from pathlib import Path

from crewai import Agent, Crew, Task
from crewai.tasks.conditional_task import ConditionalTask
from pydantic import BaseModel


class Part(BaseModel):
    name: str


class Lamp(BaseModel):
    price: int
    parts: list[Part]


def short(output):
    if len(output.raw.split()) > 2:
        return False, "<<Too long.>>"
    return True, output.raw


def described(output):
    model = output.pydantic and output.pydantic.model_dump()
    return [str(output), model, output.json_dict, output.to_dict(), output.output_format.value]


def main():
    agent = Agent(role="Maker", goal="Make", backstory="Exact.", llm="openai/gpt-4o-mini")
    common = {"expected_output": "It.", "agent": agent}
    tasks = [
        Task(description="<model> Design <<{it}>>.", output_pydantic=Lamp, **common),
        ConditionalTask(description="<dear>", condition=lambda o: o.pydantic.price > 9, **common),
        Task(
            description="<slogan>",
            guardrail=lambda output: (False, "Never asked."),
            guardrails=[short, lambda output: (True, output.raw + "!")],
            **common,
        ),
        ConditionalTask(
            description="<loud>", condition=lambda o: "!" in o.raw, context=[], **common
        ),
        Task(description="<json>", output_json=Lamp, output_file="/lamp.json", **common),
    ]
    result = Crew(agents=[agent], tasks=tasks).kickoff()
    return {
        "result": [str(result), result["parts"], result.pydantic, result.json_dict],
        "tasks": [described(each) for each in result.tasks_output],
        "price": tasks[0].output.pydantic.price,
        "file": json.loads(Path("lamp.json").read_text()),
    }
