"""The two HTTP transports: streamable HTTP, and the HTTP+SSE that it replaced."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping

from crewai_py.mcp.client.endpoint import EVENT_STREAM, Endpoint, body_of, events_in, message_in
from crewai_py.mcp.client.errors import Fault
from crewai_py.mcp.client.transport import Transport, at_best, refused
from crewai_py.mcp.protocol import MODERN_VERSIONS, SESSION_HEADER, VERSION_HEADER
from crewai_py.net import NetError, Response, SSEParser
from crewai_py.net.jsonrpc import Call, Failure, Message, encode

_RESUME_SECONDS, _LEAST_RESUME_SECONDS = 1.0, 0.05


class Streamable(Transport):
    """One POST for each message. Its reply is JSON, or a stream that ends with the answer."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__()
        self._endpoint = endpoint
        self._session_id = ""
        self._expired = False

    async def send(self, message: Message, headers: Mapping[str, str]) -> None:
        headers = {"accept": f"application/json, {EVENT_STREAM}", **self._headers(), **headers}
        asks = isinstance(message, Call) and message.id is not None
        method = message.method if isinstance(message, Call) else ""
        stream = _Stream(self)
        try:
            async with self._endpoint.exchange(
                "POST", headers, encode(message), once=method == "tools/call"
            ) as response:
                if method == "initialize":
                    self._session_id = response.headers.get(SESSION_HEADER, "")
                if not asks or await stream.read(response, message):
                    return
        except Fault as fault:
            # The standard says 404 for a session that has ended, but some servers say 400.
            ended = fault.status == 404 or (fault.status == 400 and fault.code in (None, -32000))
            if ended and SESSION_HEADER in headers:
                self._expired, self.fault, fault.stale = True, fault, True
            raise
        await self._resume(stream, message)

    def fallback(self, fault: Fault) -> Transport | None:
        return OldSSE(self._endpoint, fault) if fault.status in (400, 404, 405) else None

    def cancels_by_leaving(self) -> bool:
        return self.version in MODERN_VERSIONS

    async def _resume(self, stream: _Stream, call: Message) -> None:
        """A legacy server may end a stream early, and give the rest to whoever asks for it."""
        with contextlib.suppress(Fault):
            while stream.last_id and self.version not in MODERN_VERSIONS:
                await asyncio.sleep(max(stream.retry, _LEAST_RESUME_SECONDS))
                headers = {"accept": EVENT_STREAM, "last-event-id": stream.last_id}
                async with self._endpoint.exchange("GET", self._headers() | headers) as response:
                    if await stream.read(response, call):
                        return
        raise Fault("ended its reply without an answer.", unanswered=True)

    async def _release(self, hurry: bool) -> None:
        if self._session_id and not self._expired:
            await at_best(self._end_session(), 0.25 if hurry else 2)

    async def _end_session(self) -> None:
        async with self._endpoint.exchange("DELETE", self._headers()):
            self._expired = True

    def _headers(self) -> dict[str, str]:
        known = {VERSION_HEADER: self.version, SESSION_HEADER: self._session_id}
        return {name: value for name, value in known.items() if value}


class _Stream:
    """The reply to one request, which may take more than one exchange."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.last_id, self.retry = "", _RESUME_SECONDS

    async def read(self, response: Response, call: Message) -> bool:
        """Whether the answer came."""
        if response.media_type != EVENT_STREAM:
            body = await body_of(response)
            return bool(body) and self._take(message_in(body), call)
        parser = SSEParser()
        try:
            async with contextlib.aclosing(events_in(response, parser)) as events:
                async for event in events:
                    self.last_id = event.id or self.last_id
                    has_message = event.event == "message" and event.data.strip()
                    if has_message and self._take(message_in(event.data), call):
                        return True
        except NetError:
            if not self.last_id:
                raise
        self.retry = self.retry if parser.retry is None else parser.retry
        return False

    def _take(self, message: Message, call: Message) -> bool:
        if isinstance(message, Failure) and message.id is None:
            raise refused(message.error)
        self._transport.receive(message)
        return not isinstance(message, Call) and message.id == call.id


class OldSSE(Transport):
    """One long GET carries all that the server says. Its first event tells where to POST."""

    def __init__(self, endpoint: Endpoint, refusal: Fault) -> None:
        super().__init__()
        self._endpoint = endpoint
        self._refusal: Fault | None = refusal
        """Of streamable HTTP. Until a stream opens this is only a guess, so that says more."""
        self._inbox = ""
        self._settled = asyncio.Event()
        self._listening: asyncio.Task[None] | None = None

    async def open(self) -> None:
        self._listening = asyncio.create_task(self._listen())
        await self._settled.wait()
        if self.fault:
            raise self._refusal or self.fault

    async def send(self, message: Message, headers: Mapping[str, str]) -> None:
        once = isinstance(message, Call) and message.method == "tools/call"
        body = encode(message)
        async with self._endpoint.exchange("POST", {}, body, url=self._inbox, once=once) as reply:
            await body_of(reply)

    async def _listen(self) -> None:
        try:
            async with self._endpoint.exchange("GET", {"accept": EVENT_STREAM}) as response:
                if response.media_type == EVENT_STREAM:
                    self._refusal = None
                    await self._read(response)
            self.fail("ended its stream.")
        except Fault as fault:
            self.fail(fault.what, fault.quote)
        finally:
            self._settled.set()

    async def _read(self, response: Response) -> None:
        async with contextlib.aclosing(events_in(response, SSEParser())) as events:
            async for event in events:
                if event.event == "endpoint":
                    self._inbox = self._endpoint.within_origin(response, event.data.strip())
                    self._settled.set()
                elif event.event == "message" and event.data.strip():
                    self.receive(message_in(event.data))

    async def _release(self, hurry: bool) -> None:
        if self._listening:
            self._listening.cancel()
            await asyncio.wait([self._listening])
