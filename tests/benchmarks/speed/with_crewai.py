"""The job in CrewAI. Its crews hold a run's state, so each run has its own."""

import logging

from crewai import LLM, Agent, Crew, Task
from crewai.tools import tool

logging.disable(logging.WARNING)  # It warns on every call that it can only estimate tokens.


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def job(url):
    llm = LLM(model="openai/x", base_url=url, api_key="unused")

    async def run(a, b):
        clerk = Agent(role="Clerk", goal="Do sums", backstory="Careful.", llm=llm, tools=[add])
        task = Task(description="Add {a} and {b}.", expected_output="The sum.", agent=clerk)
        crew = Crew(agents=[clerk], tasks=[task], tracing=False)
        return (await crew.akickoff({"a": a, "b": b})).raw

    return run
