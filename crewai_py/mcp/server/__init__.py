"""Serves tools, agents, crews and flows as the tools of an MCP server.

`app` is the way in. `http` and `stdio` carry messages to `methods`, which knows the two eras.
`calls` sees one tool call through its pauses, and `catalog` lists what is served as tools.
"""

from crewai_py.mcp.server.app import MCPApp

__all__ = ["MCPApp"]
