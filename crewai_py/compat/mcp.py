"""Every way in which a CrewAI project reaches an MCP server. There is no MCP client yet."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, NoReturn

from crewai_py.errors import ConfigError


def _no_client() -> NoReturn:
    raise ConfigError(
        "crewai_py has no MCP client, so it cannot use mcps=, MCPServerAdapter or "
        "get_mcp_tools(). Pass the server's tools in tools=, as functions with @tool that call it."
    )


def core_sources(servers: Any) -> list[Any]:
    """For `Agent(mcps=)`: from URLs, and the `MCPServer...` classes below."""
    return _no_client() if servers else []


class MCPServerStdio(SimpleNamespace):
    pass


class MCPServerHTTP(SimpleNamespace):
    pass


class MCPServerSSE(SimpleNamespace):
    pass


class MCPServerAdapter:
    tools: list[Any]

    def __init__(self, serverparams: Any, *tool_names: str, connect_timeout: float = 30) -> None:
        _no_client()
