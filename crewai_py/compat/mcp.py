"""Every way in which a CrewAI project reaches an MCP server, on `crewai_py.mcp`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from crewai_py import mcp as core
from crewai_py.compat.keywords import warn_if_idle
from crewai_py.compat.tools import snake_case
from crewai_py.errors import ConfigError
from crewai_py.tools import Tool

_HARMLESS = ("transport", "streamable")  # The client finds out which kind of HTTP it is.


def MCPServerStdio(**settings: Any) -> Any:
    return _server(core.MCPServerStdio, settings)


def MCPServerHTTP(**settings: Any) -> Any:
    return _server(core.MCPServerHTTP, settings)


MCPServerSSE = MCPServerHTTP


def create_static_tool_filter(
    allowed_tool_names: Collection[str] | None = None,
    blocked_tool_names: Collection[str] | None = None,
) -> Callable[[dict[str, Any]], bool]:
    def admits(tool: dict[str, Any]) -> bool:
        is_allowed = not allowed_tool_names or tool["name"] in allowed_tool_names
        return is_allowed and tool["name"] not in (blocked_tool_names or ())

    return admits


def core_sources(servers: Any) -> list[Any]:
    """For `Agent(mcps=)`, where a URL may end in `#tool`."""
    given = servers if isinstance(servers, list | tuple) else [servers] if servers else []
    return [_at_url(each) if isinstance(each, str) else each for each in given]


class ToolCollection(list[Tool]):
    """A list that can also be asked by name."""

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        if not (found := self.filter_by_names([key])):
            raise KeyError(f"No MCP tool is named {key!r}. There are: {[t.name for t in self]}.")
        return found[0]

    def filter_by_names(self, names: Collection[str] | None = None) -> ToolCollection:
        wanted = set(map(snake_case, names or ()))
        return ToolCollection(t for t in self if not wanted or snake_case(t.name) in wanted)


class MCPServerAdapter:
    """Connects at once to a server, or to each of a list. Its tools still work after `stop`."""

    def __init__(self, serverparams: Any, *tool_names: str, connect_timeout: float = 30) -> None:
        self._open: list[Any] = []
        try:
            for given in serverparams if isinstance(serverparams, list) else [serverparams]:
                self._open.append(_described(given, connect_timeout).open())
            found = ToolCollection(tool for server in self._open for tool in server.list_tools())
        except BaseException:
            self.stop()
            raise
        self.tools = found.filter_by_names(tool_names)

    def __enter__(self) -> ToolCollection:
        return self.tools

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self, *_: object) -> None:
        while self._open:
            self._open.pop().close()


def _described(given: Any, connect_timeout: float) -> Any:
    """From a dict, or the MCP SDK's `StdioServerParameters`."""
    read = ("command", "args", "env", "cwd")
    settings = given if isinstance(given, Mapping) else {n: getattr(given, n, None) for n in read}
    kind = core.MCPServerHTTP if settings.get("url") else core.MCPServerStdio
    return _server(kind, {"connect_timeout": connect_timeout, **settings})


def _at_url(reference: str) -> Any:
    url, _, name = reference.partition("#")
    if not url.startswith(("https://", "http://")):
        raise ConfigError(
            "A name in mcps= refers to CrewAI's hosted platform, for which there is no client. "
            "Pass the server's URL, MCPServerHTTP(url=) or MCPServerStdio(command=)."
        )
    return core.MCPServerHTTP(
        url, tool_filter=lambda tool: not name or snake_case(tool["name"]) == snake_case(name)
    )


def _server(kind: Any, settings: Mapping[str, Any]) -> Any:
    known = inspect.signature(kind).parameters
    for name in settings.keys() - known.keys() - set(_HARMLESS):
        warn_if_idle(kind.__name__, name, settings[name], list(known))
    passed = {n: value for n, value in settings.items() if n in known and value is not None}
    if callable(rule := passed.get("tool_filter")) and len(inspect.signature(rule).parameters) > 1:
        raise ConfigError(
            "A tool_filter= gets the tool's definition alone here, and no context. "
            "Give each agent a server with a filter of its own."
        )
    return kind(**passed)
