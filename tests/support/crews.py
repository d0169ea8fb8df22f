"""Small crews and tools that many tests use."""

import pytest

from crewai_py import Agent, Crew, Task, tool
from crewai_py.testing import MockLLM

both_modes = pytest.mark.parametrize("native", [False, True], ids=["react", "native"])


def crew_of(llm, tools=(), *, agent=None, task=None, **crew):
    """One agent with one task. `llm` may be a script for a `MockLLM`."""
    llm = MockLLM(llm, native_tools=True) if isinstance(llm, list) else llm
    worker = Agent("Clerk", "Help", llm=llm, tools=tools, **agent or {})
    return Crew([worker], [Task("Do the job.", agent=worker, **task or {})], **crew)


def spied_tools():
    """`search` and `add`, and the list in which they note their calls."""
    calls = []

    @tool
    def search(query: str, limit: int = 5) -> str:
        """Search the web."""
        calls.append(("search", query, limit))
        return f"results for {query}"

    @tool
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        calls.append(("add", a, b))
        return a + b

    return [search, add], calls


def last_told(llm):
    """The last message of the last request."""
    return llm.requests[-1].messages[-1].content
