"""How a request to an MCP server fails."""

from __future__ import annotations

from typing import Any

from crewai_py.errors import ToolError


class MCPError(ToolError):
    """The server could not be reached, or refused. `code` is its JSON-RPC code, if it gave one."""

    def __init__(self, message: str, *, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class Fault(Exception):
    """A failure below the session, which turns it into an error that holds no secret."""

    def __init__(
        self,
        what: str,
        quote: str = "",
        *,
        unanswered: bool = False,
        stale: bool = False,
        status: int | None = None,
        code: int | None = None,
        data: Any = None,
    ) -> None:
        self.what = what
        """Our own words, which go on from "The MCP server 'x'"."""
        self.quote = quote
        """The server's words, uncut: a secret cut in two could not be found."""
        self.unanswered = unanswered
        """The request went out, and the server may have acted on it."""
        self.stale = stale
        """The server did nothing, since it no longer knows this connection."""
        self.status, self.code, self.data = status, code, data
