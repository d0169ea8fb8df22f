"""Tasks side by side, a batch, a coroutine, and context from another crew."""

import asyncio

from crewai import Agent, Crew, Task


def task(text, **keywords):
    agent = Agent(role="Scout", goal="Look", backstory="Quick.", llm="openai/gpt-4o-mini")
    return Task(description=text, expected_output="It.", agent=agent, **keywords)


def crew(*tasks):
    return Crew(agents=[each.agent for each in tasks], tasks=list(tasks))


def main():
    north, south = task("<north>", async_execution=True), task("<south>", async_execution=True)
    survey = crew(north, south, task("<merge>")).kickoff()
    cities = crew(task("<city> <<{name}>>")).kickoff_for_each(
        [{"name": "Oslo"}, {"name": ["A", 1]}]
    )
    later = asyncio.run(crew(task("<later>", context=[south])).kickoff_async())
    return {
        "survey": [each.raw for each in survey.tasks_output],
        "cities": [type(cities).__name__, [each.raw for each in cities]],
        "later": [later.raw, later.token_usage.total_tokens],
    }
