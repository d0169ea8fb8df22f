"""Parsers for streamed bodies. They take bytes cut anywhere, in time linear in their number."""

from __future__ import annotations

from typing import NamedTuple


class LineSplitter:
    """Turns UTF-8 into lines, blank ones included, without their LF or CRLF or a leading BOM."""

    def __init__(self) -> None:
        self._tail = bytearray()
        self._encoding = "utf-8-sig"

    def feed(self, chunk: bytes) -> list[str]:
        # Split before decoding: a chunk may end inside a character.
        ended, newline, rest = chunk.rpartition(b"\n")
        self._tail += ended
        lines = self._flush() if newline else []
        self._tail += rest
        return lines

    def finish(self) -> list[str]:
        """The last line, if it lacks its line break."""
        return self._flush() if self._tail else []

    def _flush(self) -> list[str]:
        text = self._tail.decode(self._encoding, "replace")
        self._tail.clear()
        self._encoding = "utf-8"
        return [line.removesuffix("\r") for line in text.split("\n")]


class ServerEvent(NamedTuple):
    event: str  # "message" unless the server named it
    data: str
    id: str = ""  # the last one that the stream has given


class SSEParser:
    """Reads `text/event-stream`, as section 9.2.6 of the WHATWG HTML standard defines it."""

    def __init__(self) -> None:
        self._lines = LineSplitter()
        self._after_cr = False
        self._event = self._id = ""
        self._data: list[str] = []
        self.retry: float | None = None
        """The seconds that the server wants a client to wait before it reconnects."""

    def feed(self, chunk: bytes) -> list[ServerEvent]:
        if not chunk:
            return []
        # A CR ends its line at once, so the LF of a CRLF that was cut in two must not end another.
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        return self._read(self._lines.feed(chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")))

    def finish(self) -> list[ServerEvent]:
        """The last event, if it lacks its blank line. The standard drops it; servers mean it."""
        return self._read([*self._lines.finish(), ""])

    def _read(self, lines: list[str]) -> list[ServerEvent]:
        events = []
        for line in lines:
            field, _, value = line.partition(":")
            value = value.removeprefix(" ")
            if not line:
                if self._data:
                    data = "\n".join(self._data)
                    events.append(ServerEvent(self._event or "message", data, self._id))
                self._event, self._data = "", []
            elif field == "data":
                self._data.append(value)
            elif field == "event":
                self._event = value
            elif field == "id" and "\0" not in value:
                self._id = value
            elif field == "retry" and value.isascii() and value.isdigit() and len(value) < 10:
                self.retry = int(value) / 1000
        return events
