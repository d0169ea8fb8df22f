"""The Model Context Protocol: using a server's tools, and serving your own."""

from typing import TYPE_CHECKING

from crewai_py._lazy import lazy_names

if TYPE_CHECKING:
    from crewai_py.mcp.server import MCPApp

__all__ = ["MCPApp"]

__getattr__, __dir__ = lazy_names(__name__, {".server": "MCPApp"})
