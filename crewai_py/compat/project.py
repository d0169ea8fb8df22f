"""What CrewAI's `@CrewBase` has besides the core's: MCP tools, and methods that are hooks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from crewai_py import project as core
from crewai_py.compat.hooks import hooks_of
from crewai_py.compat.mcp import MCPServerAdapter


def CrewBase(cls: Any) -> Any:
    if isinstance(cls, type) and not hasattr(cls, "get_mcp_tools"):
        cls.get_mcp_tools = _get_mcp_tools  # type: ignore[attr-defined]
    return core.CrewBase(cls)


def crew(method: Callable[..., Any]) -> Any:
    assemble = core.crew(method)

    @functools.wraps(assemble)
    def with_hooks(self: Any, /, *args: Any, **keywords: Any) -> Any:
        made = assemble(self, *args, **keywords)
        made._project_hooks = hooks_of(self)
        return made

    return with_hooks


def _get_mcp_tools(self: Any, *tool_names: str) -> list[Any]:
    servers = getattr(self, "mcp_server_params", None)
    return MCPServerAdapter(servers, *tool_names).tools if servers else []
