"""An agent uses the tools of an MCP server, which its run starts and stops."""

import sys
from pathlib import Path

from crewai_py import Agent
from crewai_py.mcp import MCPServerStdio
from crewai_py.testing import MockLLM, ToolCall

# Any server will do, such as MCPServerStdio("uvx", ["mcp-server-time"]) or MCPServerHTTP(url).
shop = MCPServerStdio(
    command=sys.executable,
    args=["-m", "examples.mcp_server", "stdio"],
    cwd=Path(__file__).resolve().parents[1],
    name="shop",
    tool_filter=["stock"],
)

llm = MockLLM([ToolCall("stock", {"product": "lamp"}), "We have 12 lamps."])
result = Agent("Clerk", llm=llm, mcps=[shop]).kickoff("How many lamps are left?")
for trace in result.tool_traces:
    print(f"{trace.tool}({trace.arguments}) -> {trace.output}")
print(result.raw)

with shop:  # One process for all of the block, with no agent.
    shop.ping()
    print("Tools:", [tool.name for tool in shop.list_tools()])
    print("Desks:", shop.call_tool("stock", {"product": "desk"}).text)
