"""The job in agno."""

from agno.agent import Agent
from agno.models.openai import OpenAIChat


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def job(url):
    model = OpenAIChat(id="x", base_url=url, api_key="unused")
    clerk = Agent(role="Clerk", instructions="Do sums", model=model, tools=[add], telemetry=False)

    async def run(a, b):
        return (await clerk.arun(f"Add {a} and {b}.")).content

    return run
