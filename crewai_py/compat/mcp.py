"""Every way in which a CrewAI project reaches an MCP server. There is no MCP client yet."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from crewai_py.errors import ConfigError


def tools_of(server: Any) -> list[Any]:
    """The tools of `server`: a URL, a dict, an `MCPServer...` below, or a list of those."""
    raise ConfigError(
        "crewai_py has no MCP client, so it cannot use mcps=, MCPServerAdapter or "
        "get_mcp_tools(). Pass the server's tools in tools=, as functions with @tool that call it."
    )


class MCPServerStdio(SimpleNamespace):
    pass


class MCPServerHTTP(SimpleNamespace):
    pass


class MCPServerSSE(SimpleNamespace):
    pass


class MCPServerAdapter:
    def __init__(self, serverparams: Any, *tool_names: str, connect_timeout: float = 30) -> None:
        found = tools_of(serverparams)
        self.tools = [each for each in found if not tool_names or each.name in tool_names]
