"""A connection that outlives a run must keep nothing of that run alive."""

import asyncio
import gc
import weakref

import pytest

from crewai_py import Limits
from crewai_py.testing import ToolCall
from tests.support.crews import crew_of, spied_tools
from tests.support.model_server import model_server
from tests.support.server import eventually


class Database:
    pass


def is_freed(watched):
    gc.collect()
    return watched() is None


@pytest.mark.slow
@pytest.mark.parametrize("limits", [None, Limits(seconds=600)], ids=["plain", "deadline"])
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_deps_are_freed_while_the_models_connection_is_kept(limits, stream):
    async def main(llm):
        deps = Database()
        crew = crew_of(llm, spied_tools()[0], limits=limits)
        result = await crew.kickoff_async(deps=deps)
        watched, deps = weakref.ref(deps), None
        await asyncio.sleep(0)  # The callback that woke this task holds the last context.
        return result.raw, eventually(lambda: is_freed(watched))  # So may the tool's thread.

    with model_server([ToolCall("add", {"a": 1, "b": 2}), "3"]) as server:
        assert asyncio.run(main(server.llm(stream=stream))) == ("3", True)
        assert server.http.connections == 1
