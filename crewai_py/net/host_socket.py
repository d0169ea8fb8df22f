"""One accepted socket, with backpressure in both directions and no knowledge of HTTP."""

from __future__ import annotations

import asyncio
import contextlib
from socket import IPPROTO_TCP, TCP_NODELAY
from typing import cast

_SLICE = 64 * 1024
_LINGER_SECONDS = 1.0


class Caller(asyncio.Protocol):
    """The end of its input counts as its leaving: on the wire, a close looks no different."""

    transport: asyncio.Transport

    def __init__(self, write_timeout: float) -> None:
        self.gone = False
        self._write_timeout = write_timeout
        self._unread = bytearray()
        self._write_paused = self._discarding = False
        self._changed = asyncio.Event()

    async def change(self) -> None:
        """Wait until anything happens."""
        await self._changed.wait()

    def notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def read(self) -> bytes:
        """The next bytes. Raises `ConnectionError` if there will be none."""
        while not self._unread:
            self._check_open()
            await self.change()
        data = bytes(self._unread)
        self._unread.clear()
        if len(data) > _SLICE and not self.gone:
            self.transport.resume_reading()
        return data

    async def write(self, data: bytes) -> None:
        """Raises `ConnectionError` if the caller has left, or stops reading and is dropped."""
        for start in range(0, len(data), _SLICE):
            self._check_open()
            self.transport.write(data[start : start + _SLICE])
            if self._write_paused:
                await self._drain()

    async def close(self, *, linger: bool) -> None:
        """Send what is left. `linger` is for a caller who may still be sending."""
        with contextlib.suppress(OSError):  # Of which TimeoutError is one.
            if linger and not self.gone:
                # Closing over unread input sends a reset, which can destroy the reply on its way.
                self._discarding = True
                self.transport.resume_reading()
                if self.transport.can_write_eof():
                    self.transport.write_eof()
                await self._left(_LINGER_SECONDS)
        if not self.transport.is_closing():
            self.transport.close()
        with contextlib.suppress(TimeoutError):
            await self._left(self._write_timeout)

    def abort(self) -> None:
        if not self.gone and hasattr(self, "transport"):
            self.transport.abort()
        self.connection_lost(None)

    async def _drain(self) -> None:
        try:
            async with asyncio.timeout(self._write_timeout):
                while self._write_paused and not self.gone:
                    await self.change()
        except TimeoutError:
            self.abort()
        self._check_open()

    async def _left(self, seconds: float) -> None:
        async with asyncio.timeout(seconds):
            while not self.gone:
                await self.change()

    def _check_open(self) -> None:
        if self.gone or self.transport.is_closing():
            raise ConnectionResetError("The caller has left.")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        # A write returns once its bytes have left, so an idle connection can be dropped at once.
        self.transport.set_write_buffer_limits(1, 0)
        with contextlib.suppress(OSError):  # asyncio sets it only on sockets of its own making.
            transport.get_extra_info("socket").setsockopt(IPPROTO_TCP, TCP_NODELAY, True)
        if hasattr(transport, "max_size"):  # As in connection.py.
            transport.max_size = _SLICE

    def data_received(self, data: bytes) -> None:
        if not self._discarding:
            self._unread += data
            if len(self._unread) > _SLICE:
                self.transport.pause_reading()
            self.notify()

    def connection_lost(self, exc: Exception | None) -> None:
        self.gone = True
        self.notify()

    def pause_writing(self) -> None:
        self._write_paused = True

    def resume_writing(self) -> None:
        self._write_paused = False
        self.notify()
