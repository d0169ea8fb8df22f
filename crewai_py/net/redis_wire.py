"""Redis's protocol, RESP2, without I/O."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from crewai_py.errors import CrewError

Command = Sequence[str | bytes | int | float]

MAX_BULK = 512 * 2**20  # The server's own limit.
MAX_LINE = 2**16
MAX_DEPTH = 32
_MORE = object()


class RedisError(CrewError):
    """The server refused a command. `code` is the first word of its answer, such as "OOM"."""

    def __init__(self, message: str, *, code: str = "ERR") -> None:
        super().__init__(message)
        self.code = code


def encode(command: Command) -> bytes:
    """Every argument goes with its length, so no text can become a command."""
    parts = [each if isinstance(each, bytes) else str(each).encode() for each in command]
    return b"*%d\r\n" % len(parts) + b"".join(b"$%d\r\n%b\r\n" % (len(p), p) for p in parts)


class ReplyParser:
    """Turns chunks, cut anywhere, into replies, at a cost in line with their size.

    A status is a `str`, a bulk string `bytes`, and a refusal a `RedisError` that is returned, not
    raised. Anything that is not RESP2 raises `ValueError`.
    """

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._arrays: list[tuple[int, list[Any]]] = []  # Unfinished ones: length and items so far.

    def feed(self, chunk: bytes) -> list[Any]:
        self._buffer += chunk
        replies = []
        while (value := self._next()) is not _MORE:
            while self._arrays:
                length, items = self._arrays[-1]
                items.append(value)
                if len(items) < length:
                    break
                value = self._arrays.pop()[1]
            else:
                replies.append(value)
        return replies

    def _next(self) -> Any:
        """The next value that has no parts, after opening the arrays that start before it."""
        buffer = self._buffer
        while (end := buffer.find(b"\r\n", 0, MAX_LINE)) >= 0:
            kind, line = buffer[:1], bytes(buffer[1:end])
            if kind == b"$" and line != b"-1":
                return self._bulk(end + 2, _length(line))
            del buffer[: end + 2]
            if kind != b"*" or line in (b"0", b"-1"):
                return _one_line(bytes(kind), line)
            if len(self._arrays) == MAX_DEPTH:
                raise ValueError("arrays nested too deeply")
            self._arrays.append((_length(line), []))
        if len(buffer) >= MAX_LINE:
            raise ValueError("a line without end")
        return _MORE

    def _bulk(self, start: int, length: int) -> Any:
        end = start + length
        if len(self._buffer) < end + 2:
            return _MORE
        if self._buffer[end : end + 2] != b"\r\n":
            raise ValueError("a string longer than its length")
        value = bytes(self._buffer[start:end])
        del self._buffer[: end + 2]
        return value


def _length(line: bytes) -> int:
    if not line.isdigit() or int(line) > MAX_BULK:
        raise ValueError("a bad length")
    return int(line)


def _one_line(kind: bytes, line: bytes) -> Any:
    text = line.decode(errors="replace")
    if kind == b"+":
        return text
    if kind == b"-":
        return RedisError(text, code=text.partition(" ")[0])
    if kind == b":":
        return int(line)
    if kind in (b"*", b"$"):
        return [] if line == b"0" else None
    raise ValueError("an unknown type")
