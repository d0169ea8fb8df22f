"""CrewAI's MCP servers, their tool filters and `MCPServerAdapter`, on the core's client."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from crewai_py import mcp
from crewai_py._util.json import Json
from crewai_py.compat.keywords import warn_if_idle
from crewai_py.compat.tools import snake_case
from crewai_py.errors import ConfigError
from crewai_py.tools import Tool

_HARMLESS = ("transport", "streamable")  # The client finds out which kind of HTTP it is.
_REFERENCE = re.compile(r"https?://.+|(crewai-amp:)?[\w-]+(#[\w-]+)?")


def core_mcps(servers: Any, agent: Any = None) -> list[Any]:
    """For `Agent(mcps=)`, where a URL may end in `#tool`."""
    given = [x._server_for(agent) if isinstance(x, _Settings) else x for x in _listed(servers)]
    return [_at_url(each) if isinstance(each, str) else each for each in given]


def expect_references(servers: Any) -> None:
    if any(isinstance(each, str) and not _REFERENCE.fullmatch(each) for each in _listed(servers)):
        raise ConfigError("Invalid MCP reference in mcps=. Pass a server, or its https:// URL.")


def _listed(servers: Any) -> list[Any]:
    return list(servers) if isinstance(servers, list | tuple) else [servers] if servers else []


@dataclass
class ToolFilterContext:
    """What a `tool_filter` with two parameters gets first."""

    agent: Any
    server_name: str
    run_context: dict[str, Any] | None = None


class _Settings:
    """A server of the core's, whose keywords can be read as attributes."""

    name: str
    tool_filter: Any = None
    cache_tools_list = False
    _core: type

    def __init__(self, **settings: Any) -> None:
        self._keywords = _known(self._core, settings)
        super().__init__(**self._keywords | {"tool_filter": self._filter_for(None)})
        vars(self).update({n: v for n, v in settings.items() if v is not None})

    def _server_for(self, agent: Any) -> Any:
        """If the filter asks who the agent is, each agent has a server of its own."""
        if (rule := self._filter_for(agent)) is self._keywords.get("tool_filter"):
            return self
        return self._core(**self._keywords | {"tool_filter": rule})

    def _filter_for(self, agent: Any) -> Any:
        rule = self._keywords.get("tool_filter")
        if not callable(rule) or len(inspect.signature(rule).parameters) < 2:
            return rule
        return lambda tool: rule(ToolFilterContext(agent, self.name), tool)


class MCPServerStdio(_Settings, mcp.MCPServerStdio):
    _core = mcp.MCPServerStdio
    args: Any = ()
    env: Any = None


class MCPServerHTTP(_Settings, mcp.MCPServerHTTP):
    _core = mcp.MCPServerHTTP
    headers: Any = None
    streamable = True


class MCPServerSSE(MCPServerHTTP):
    streamable = False


def create_dynamic_tool_filter(filter_func: Callable[..., Any]) -> Callable[..., Any]:
    return filter_func


def create_static_tool_filter(
    allowed_tool_names: Collection[str] | None = None,
    blocked_tool_names: Collection[str] | None = None,
) -> Callable[[Json], bool]:
    def admits(tool: Json) -> bool:
        is_allowed = not allowed_tool_names or tool["name"] in allowed_tool_names
        return is_allowed and tool["name"] not in (blocked_tool_names or ())

    return admits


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


def _described(given: Any, connect_timeout: float) -> Any:
    """From a dict, or the MCP SDK's `StdioServerParameters`."""
    read = ("command", "args", "env", "cwd")
    settings = given if isinstance(given, Mapping) else {n: getattr(given, n, None) for n in read}
    kind = MCPServerHTTP if settings.get("url") else MCPServerStdio
    return kind(**{"connect_timeout": connect_timeout, **settings})


def _at_url(reference: str) -> Any:
    url, _, name = reference.partition("#")
    if not url.startswith(("https://", "http://")):
        raise ConfigError(
            "A name in mcps= refers to CrewAI's hosted platform, for which there is no client. "
            "Pass the server's URL, MCPServerHTTP(url=) or MCPServerStdio(command=)."
        )
    return mcp.MCPServerHTTP(
        url, tool_filter=lambda tool: not name or snake_case(tool["name"]) == snake_case(name)
    )


def _known(kind: Any, settings: Mapping[str, Any]) -> Any:
    known = inspect.signature(kind).parameters
    for name in settings.keys() - known.keys() - set(_HARMLESS):
        warn_if_idle(kind.__name__, name, settings[name], list(known))
    return {n: value for n, value in settings.items() if n in known and value is not None}
