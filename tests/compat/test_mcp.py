"""CrewAI's ways to reach an MCP server."""

import json
import sys
from types import SimpleNamespace

import pytest
from crewai import Crew
from crewai.mcp import MCPServerSSE, MCPServerStdio
from crewai.mcp.filters import create_static_tool_filter
from crewai.project import CrewBase, crew, task
from crewai_tools import MCPServerAdapter

from crewai_py import ConfigError
from crewai_py.testing import ToolCall
from tests.compat import helpers, mcp_server
from tests.compat.helpers import agent, run, script, told
from tests.support.server import Response, serve

PROGRAM = {"command": sys.executable, "args": ["-S", mcp_server.__file__]}


@pytest.fixture
def url():
    def handle(request):
        reply = request.method == "POST" and mcp_server.answer(json.loads(request.body))
        return Response(json=reply) if reply else Response(202 if reply is None else 405)

    with serve(handle) as server:
        yield f"{server.url}/mcp"


def used(**keywords):
    """The tools that an agent with these keywords is offered, once it has called `add`."""
    llm = script(ToolCall("add"), "Done.")
    assert told(run(llm, **keywords)) == ["add was called"]
    return [spec.name for spec in llm.requests[0].tools]


def test_mcps_takes_urls_and_configurations(url):
    assert used(mcps=[url]) == ["add", "drop"]
    assert used(mcps=[f"{url}#add"]) == ["add"]
    safe = create_static_tool_filter(blocked_tool_names=["drop"])
    assert used(mcps=[MCPServerSSE(url=url, tool_filter=safe, cache_tools_list=False)]) == ["add"]
    assert used(mcps=[MCPServerStdio(**PROGRAM)]) == ["add", "drop"]


def test_what_cannot_work_says_what_to_pass():
    with pytest.raises(ConfigError, match=r"hosted platform.*URL"):
        run(script(), mcps=["crewai-amp:weather"])


def test_a_filter_may_ask_who_the_agent_is(url):
    def admits(context, tool):
        return tool["name"] == "add" or context.agent.role == "Admin"

    server = MCPServerSSE(url=url, tool_filter=admits)
    assert used(mcps=[server]) == ["add"]
    assert used(mcps=[server], role="Admin") == ["add", "drop"]


def test_the_adapter_gives_tools_by_position_and_by_name(url):
    with MCPServerAdapter({"url": url, "transport": "streamable-http"}) as tools:
        assert used(tools=[tools["add"], tools[1]]) == ["add", "drop"]
    adapter = MCPServerAdapter(SimpleNamespace(**PROGRAM, env=None), "add")
    try:
        assert used(tools=adapter.tools) == ["add"]
    finally:
        adapter.stop()


def test_a_project_gets_the_tools_of_its_servers(url):
    @CrewBase
    class Project:
        mcp_server_params = [{"url": url}]  # noqa: RUF012 - As projects write it.

        @task
        def work(self):
            llm = script(ToolCall("add"), "Once.", ToolCall("add"), "Twice.")
            return helpers.task(agent(llm, tools=self.get_mcp_tools("add")))

        @crew
        def crew(self):
            return Crew(agents=self.agents, tasks=self.tasks)

    team = Project().crew()
    assert [told(team.kickoff()) for _ in range(2)] == [["add was called"]] * 2
