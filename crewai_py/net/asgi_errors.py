"""How a server refuses a request."""

from __future__ import annotations

from collections.abc import Mapping


class HttpError(Exception):
    """Raise it in a handler to answer with this status. The caller reads the message."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(status, message)
        self.status, self.message, self.headers = status, message, dict(headers or {})
