"""A budget stops a model that never finishes, and a deadline or a token stops one that hangs."""

import asyncio
import threading

from crewai_py import Agent, CancelToken, LimitExceeded, Limits, RateLimit, RunCancelled, tool
from crewai_py.testing import MockLLM, ToolCall


@tool(cache=True, parallel=True)
def search(query: str) -> str:
    """Search the archive."""
    return "Nothing here. " * 1000


endless = Agent(
    "Researcher",
    llm=MockLLM(lambda request: ToolCall("search", {"query": "lamps"})),
    tools=[search],
    max_tool_output=500,
    max_rpm=RateLimit(requests=100, tokens=50_000),
)
try:
    endless.kickoff("Find it.", limits=Limits(cost=0.002, prices={"mock": (3.0, 15.0)}))
except LimitExceeded as error:
    print(error)
    print("From the cache:", [trace.cached for trace in error.partial.tool_traces])

hung = Agent("Thinker", llm=MockLLM(lambda request: asyncio.sleep(3600)))
try:
    hung.kickoff("Think.", limits=Limits(seconds=0.05))
except LimitExceeded as error:
    print(error)

token = CancelToken()
threading.Timer(0.05, token.cancel, ["The user left."]).start()
try:
    hung.kickoff("Think.", cancel=token)
except RunCancelled as error:
    print(error)
