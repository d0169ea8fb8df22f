"""What CrewAI's `@CrewBase` has besides the core's: MCP tools, and methods that are hooks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from crewai_py import project as core
from crewai_py.compat.hooks import hooks_of
from crewai_py.project.methods import crew_method


def CrewBase(cls: Any) -> Any:
    if isinstance(cls, type) and not hasattr(cls, "get_mcp_tools"):
        cls.get_mcp_tools = _get_mcp_tools  # type: ignore[attr-defined]
    return core.CrewBase(cls)


def crew(method: Callable[..., Any]) -> Any:
    assemble = crew_method(method, inherits=False)

    @functools.wraps(assemble)
    def with_hooks(self: Any, /, *args: Any, **keywords: Any) -> Any:
        made = assemble(self, *args, **keywords)
        made._project_hooks = hooks_of(self)
        adapter = vars(self).get("_mcp_adapter")
        if adapter and adapter.stop not in made.after_kickoff_callbacks:
            made.after_kickoff_callbacks = [*made.after_kickoff_callbacks, adapter.stop]
        return made

    return with_hooks


def _get_mcp_tools(self: Any, *tool_names: str) -> list[Any]:
    if not (servers := getattr(self, "mcp_server_params", None)):
        return []
    from crewai_py.compat.mcp import MCPServerAdapter

    if "_mcp_adapter" not in vars(self):
        seconds = getattr(self, "mcp_connect_timeout", 30)
        self._mcp_adapter = MCPServerAdapter(servers, connect_timeout=seconds)
    return list(self._mcp_adapter.tools.filter_by_names(tool_names))
