"""One open socket.

This is a protocol of its own because a `StreamReader` throws away what it holds when the peer
resets, which is how an early 413 arrives, and tells nobody when an idle connection ends.
"""

from __future__ import annotations

import asyncio
import contextvars
import ssl
from typing import cast

from crewai_py.net.errors import NetError
from crewai_py.net.wire import ReplyParser

_MAX_UNREAD_BYTES = 256 * 1024  # Beyond this, a slow reader slows the server.
# asyncio allocates 256 KiB for each read, which malloc maps and unmaps: a quarter of our CPU time.
_READ_BYTES = 64 * 1024


class Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self.idle = self.closed = False
        self._layers: list[asyncio.Transport] = []  # TCP, then each TLS session inside it.
        self._unread = bytearray()
        self._waiter: asyncio.Future[None] | None = None
        self._clean_end = False
        self._error: NetError | None = None

    @property
    def settled(self) -> bool:
        """Open, with nothing left to send or to read."""
        if self.closed or self._unread:
            return False
        return not any(layer.get_write_buffer_size() for layer in self._layers)

    async def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        loop = asyncio.get_running_loop()
        layer = await loop.start_tls(self._layers[-1], self, context, server_hostname=host)
        if layer is None:
            raise ConnectionResetError
        self._layers.append(layer)

    def send(self, data: bytes) -> None:
        """Does not wait for the bytes to leave: a server may answer without reading them all."""
        if not self.closed:
            self._layers[-1].write(data)

    async def receive(self, parser: ReplyParser) -> bytes:
        """Give `parser` the next bytes to arrive, and return those that belong to the body."""
        while not (self._unread or self.closed):
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self._unread:
            data = bytes(self._unread)
            self._unread.clear()
            if len(data) > _MAX_UNREAD_BYTES and not self.closed:
                # The socket keeps the context that it is resumed in, and outlives this request.
                contextvars.Context().run(self._layers[-1].resume_reading)
            return parser.feed(data)
        if self._error:
            raise self._error
        parser.finish(clean=self._clean_end)
        return b""

    def close(self, error: NetError | None = None) -> None:
        """Close at once. A reader gets what has already arrived, and then `error`."""
        if not self.closed:
            self.closed, self._error = True, error
            for layer in reversed(self._layers):
                layer.abort()
            self._wake()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._layers.append(cast(asyncio.Transport, transport))
        if hasattr(transport, "max_size"):
            transport.max_size = _READ_BYTES

    def data_received(self, data: bytes) -> None:
        if self.idle:  # Usually a 408, and never the answer to the next request.
            self.close()
            return
        self._unread += data
        if len(self._unread) > _MAX_UNREAD_BYTES:
            self._layers[-1].pause_reading()
        self._wake()

    def eof_received(self) -> None:
        self._clean_end = not self.closed

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
