"""Sending a handler's reply, and ending the work on it when the caller leaves."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine, Mapping
from typing import Any, TypeVar

from crewai_py.net.asgi_messages import EventStream, Reply, encode_event
from crewai_py.net.host_exchange import Send

T = TypeVar("T")

_EVERY_REPLY = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
_EVERY_STREAM = {"content-type": "text/event-stream", "x-accel-buffering": "no"}


@contextlib.asynccontextmanager
async def beside(work: Coroutine[Any, Any, T] | asyncio.Task[T]) -> AsyncIterator[asyncio.Task[T]]:
    """A task that is cancelled, and has cleaned up, when the block ends."""
    task = asyncio.ensure_future(work)
    try:
        yield task
    finally:
        if task.cancel():
            await asyncio.wait([task])
        if not task.cancelled():
            task.exception()  # Whoever wanted it has had it.


class CallerLeft(Exception):
    """Nobody is there to answer."""


class Sender:
    def __init__(self, send: Send, departure: asyncio.Task[None], headers: Mapping[str, str]):
        self._send, self._departure = send, departure
        self._headers = _EVERY_REPLY | dict(headers)
        self._turn = asyncio.Lock()  # Between a stream's events and its comments.

    async def unless_left(self, work: Coroutine[Any, Any, T]) -> T:
        async with beside(work) as task:
            await asyncio.wait([task, self._departure], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise CallerLeft
            return task.result()

    async def reply(self, reply: Reply) -> None:
        headers = {"content-type": reply.media_type} if reply.body else {}
        if reply.status not in (204, 304):
            headers["content-length"] = str(len(reply.body))
        await self._start(reply.status, headers | dict(reply.headers))
        await self._write(reply.body, more=False)

    async def stream(self, stream: EventStream, *, head_only: bool) -> None:
        try:
            await self._start(200, _EVERY_STREAM | dict(stream.headers))
            if not head_only:
                async with beside(self._keep_alive(stream.keep_alive)):
                    await self.unless_left(self._pump(stream))
        finally:
            await _close(stream)
        await self._write(b"", more=False)

    async def _pump(self, stream: EventStream) -> None:
        try:
            async for event in stream.events:
                await self._write(encode_event(event))
                await asyncio.sleep(0)  # Under a server whose send never waits, nothing else would.
        finally:
            await _close(stream)  # In the task that ran it, where its timeouts and context are.

    async def _keep_alive(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            await self._write(b": keep-alive\n\n")

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        merged = self._headers | {name.lower(): value for name, value in headers.items()}
        pairs = [(name.encode(), value.encode("latin-1")) for name, value in merged.items()]
        await self._emit({"type": "http.response.start", "status": status, "headers": pairs})

    async def _write(self, body: bytes, *, more: bool = True) -> None:
        await self._emit({"type": "http.response.body", "body": body, "more_body": more})

    async def _emit(self, event: dict[str, Any]) -> None:
        try:
            async with self._turn:
                await self._send(event)
        except OSError:
            raise CallerLeft from None


async def _close(stream: EventStream) -> None:
    if close := getattr(stream.events, "aclose", None):
        await close()
