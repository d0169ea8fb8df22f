"""One user's use of a server, over as many connections as that takes.

A request is sent again only if the server is known not to have acted on it. A broken connection is
replaced when the next request needs one, so a server that keeps dying is not started in a loop.
"""

from __future__ import annotations

import asyncio
import itertools
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from crewai_py._util.json import Json
from crewai_py._util.masking import masked
from crewai_py._util.trace_context import trace_headers
from crewai_py.errors import OutcomeUnknown, ToolError, told_as
from crewai_py.mcp import protocol
from crewai_py.mcp.client.transport import (
    Fault,
    LoginRequired,
    MCPError,
    ProgressHandler,
    Secrets,
    Transport,
)
from crewai_py.mcp.protocol import LEGACY_VERSIONS, MODERN_VERSIONS, UNSUPPORTED_VERSION, Marks
from crewai_py.net.client import USER_AGENT
from crewai_py.net.jsonrpc import METHOD_NOT_FOUND, Call

T = TypeVar("T")

_MAX_PAGES, _MAX_ITEMS = 1_000, 100_000
_MAX_ROUNDS = 10
_MAX_QUOTE = 600
_SILENCE_SECONDS = 3.0
_PING_SECONDS = 5.0
_CLIENT = dict(zip(("name", "version"), USER_AGENT.split("/"), strict=True))


class Session:
    """Its public methods may be called from any event loop. They work on the shared one."""

    def __init__(
        self,
        name: str,
        transport: Callable[[Secrets], Transport],
        secrets: Secrets,
        timeout: float | None,
        connect_timeout: float | None,
    ) -> None:
        self.name, self.secrets = name, secrets
        self.definitions: dict[str, Json] = {}
        """The tools as they were last listed, by name."""
        self._new_transport = transport
        self._timeout, self._connect_timeout = timeout, connect_timeout
        self._closed = False
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._connecting: asyncio.Task[_Connection] | None = None
        self._connections: list[_Connection] = []
        """The last is current. The others have expired, but someone still waits on them."""
        self._suspect = False
        """A request has timed out, so a health check comes before the next."""
        self._abandoned = False
        """The server may still be at work on the last request, though nobody waits for it."""

    async def connect(self) -> None:
        await _on_shared_loop(self._perform(lambda connection: asyncio.sleep(0), "the handshake"))

    async def ping(self) -> None:
        await _on_shared_loop(self._perform(_Connection.ping, "a health check", _PING_SECONDS))

    async def request(
        self,
        method: str,
        params: Json,
        marks: Marks,
        on_progress: ProgressHandler | None = None,
    ) -> Json:
        def ask(connection: _Connection) -> Awaitable[Json]:
            return connection.request(method, params, marks, on_progress)

        return await _on_shared_loop(self._perform(ask, method))

    async def listing(self, method: str, key: str) -> list[Json]:
        """The items of all pages; none if the server has no such feature."""
        return await _on_shared_loop(
            self._perform(lambda each: _all_pages(each, method, key), method)
        )

    async def close(self) -> None:
        """Once begun, it goes on even if the caller is cancelled."""
        await asyncio.shield(_on_shared_loop(self._close()))

    async def _perform(
        self, work: Callable[[_Connection], Awaitable[T]], what: str, most: float | None = None
    ) -> T:
        seconds = self._timeout
        if most and (seconds is None or most < seconds):
            seconds = most
        try:
            try:
                return await self._attempt(work, what, seconds)
            except Fault as fault:
                if not fault.stale:
                    raise
            return await self._attempt(work, what, seconds)
        except Fault as fault:
            in_doubt = fault.unanswered and what == "tools/call"
            error = error_for(fault, self.name, self.secrets, in_doubt)
        raise error

    async def _attempt(
        self, work: Callable[[_Connection], Awaitable[T]], what: str, seconds: float | None
    ) -> T:
        connection = await self._connection()
        self._abandoned = False
        try:
            async with asyncio.timeout(seconds):
                return await work(connection)
        except TimeoutError:
            # A server that works on one call at a time misses a ping, and has done no wrong.
            in_full = seconds == self._timeout
            self._suspect |= in_full or not connection.transport.busy
            advice = " If it is only slow, raise its timeout=." if in_full else ""
            late = f"did not answer {what} within {seconds:g} seconds.{advice}"
            raise _timeout_fault(late, connection.transport) from None
        except asyncio.CancelledError:
            self._abandoned = True
            raise
        except Fault as fault:
            if fault.code == UNSUPPORTED_VERSION:  # Another release now runs at that address.
                connection.transport.fault, fault.stale = fault, True
            raise

    async def _connection(self) -> _Connection:
        if self._pid != os.getpid():  # The pipes and sockets are the parent's.
            self._reset()
        if not self._closed and (self._connecting is None or self._connecting.done()):
            if self._connections and not (self._suspect or self._connections[-1].transport.fault):
                return self._connections[-1]
            self._connecting = asyncio.create_task(self._reconnect())
            self._connecting.add_done_callback(lambda task: task.cancelled() or task.exception())
        # Many may wait for one handshake, and one that gives up must not end it for the others.
        if connecting := self._connecting:
            await asyncio.wait([connecting])
        if self._closed or not connecting:
            raise Fault("has been closed.")
        return connecting.result()

    async def _reconnect(self) -> _Connection:
        if self._connections and await self._is_healthy(self._connections[-1]):
            self._suspect = False
            return self._connections[-1]
        done = [c for c in self._connections if not (c.transport.fault and c.transport.busy)]
        await self._drop(done, hurry=True)
        self._suspect = False
        self._connections.append(connection := _Connection(self._new_transport(self.secrets)))
        try:
            await self._open(connection)
        except Exception as error:
            await self._drop([connection], hurry=True)
            if isinstance(error, Fault):
                error.unanswered = error.stale = False  # That was said of the handshake alone.
            raise
        return connection

    async def _is_healthy(self, connection: _Connection) -> bool:
        if connection.transport.fault:
            return False
        try:
            await asyncio.wait_for(connection.ping(), min(self._timeout or 60, _PING_SECONDS))
        except (Fault, TimeoutError):
            return False
        return True

    async def _open(self, connection: _Connection) -> None:
        seconds = self._connect_timeout
        try:
            async with asyncio.timeout(seconds):
                await connection.open(min((seconds or 60) / 3, _SILENCE_SECONDS))
        except TimeoutError:
            late = f"did not connect within {seconds:g} seconds."
            advice = "If it is only slow, raise its connect_timeout=."
            raise _timeout_fault(f"{late} {advice}", connection.transport) from None

    async def _close(self) -> None:
        self._closed = True
        if self._pid != os.getpid():
            self._reset()
        interrupted = bool(self._connecting and self._connecting.cancel())
        if self._connecting:
            await asyncio.wait([self._connecting])
        await self._drop(self._connections, hurry=interrupted or self._suspect or self._abandoned)

    async def _drop(self, connections: list[_Connection], hurry: bool) -> None:
        for connection in list(connections):
            await connection.transport.close(hurry or connection.transport.busy)
            if connection in self._connections:
                self._connections.remove(connection)


def error_for(fault: Fault, name: str, secrets: Secrets, in_doubt: bool = False) -> ToolError:
    """Raise it outside the `except` block, or its context holds the server's words unhidden."""
    quote = masked(secrets.hide_in_error(fault.quote)).strip()
    if len(quote) > _MAX_QUOTE:  # A page says it at its start, and a log at its end.
        quote = f"{quote[: _MAX_QUOTE // 3]} … {quote[-_MAX_QUOTE * 2 // 3 :]}"
    ours = f"The MCP server {name!r} {fault.what}"
    message, public = f"{ours} {quote}".rstrip(), ours.rstrip(":.") + "."
    if fault.needs_login:
        advice = "Call its login(), or in a web app its start_login()."
        return told_as(public, LoginRequired(f"{message.rstrip(':.')}. {advice}", server=name))
    error = OutcomeUnknown(message) if in_doubt else MCPError(message, code=fault.code)
    # A JSON-RPC error is the server's answer to the model. A log or a network error is not.
    return told_as(public, error) if quote and fault.code is None else error


def _timeout_fault(what: str, transport: Transport) -> Fault:
    ours, theirs = transport.diagnostics()
    return Fault(f"{what} {ours}".rstrip(), theirs, unanswered=True)


async def _all_pages(connection: _Connection, method: str, key: str) -> list[Json]:
    items: list[Json] = []
    cursors: list[object] = []
    while len(cursors) < _MAX_PAGES and len(items) <= _MAX_ITEMS:
        try:
            page = await connection.request(method, {"cursor": cursors[-1]} if cursors else {}, {})
        except Fault as fault:
            if fault.code == METHOD_NOT_FOUND and not cursors:
                return []
            raise
        found = [] if page.get(key, False) in (None, {}) else page.get(key)  # Go's and Lua's [].
        if not isinstance(found, list):
            raise Fault(f"answered {method} without a list of {key}.")
        items += [item for item in found if isinstance(item, dict)]
        if (cursor := page.get("nextCursor")) is None:
            return items
        if cursor in cursors:
            raise Fault(f"answered {method} with pages that go round in a circle.")
        cursors.append(cursor)
    raise Fault(f"answered {method} with over {_MAX_PAGES:,} pages or {_MAX_ITEMS:,} items.")


# One connection


class _Connection:
    """A transport after its handshake, and all that differs between the protocol's two eras."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self._ids = itertools.count(1)

    async def open(self, silence: float) -> None:
        """A server that leaves the modern probe unanswered for `silence` is taken to be legacy."""
        await self.transport.open()
        try:
            await self._negotiate(silence)
        except Fault as fault:
            if not (fallback := self.transport.fallback(fault)):
                raise
            await self.transport.close(hurry=True)
            self.transport = fallback
            await fallback.open()
            await self._initialize()

    async def request(
        self,
        method: str,
        params: Json,
        marks: Marks,
        on_progress: ProgressHandler | None = None,
    ) -> Json:
        more: Json = {}
        for round in range(_MAX_ROUNDS):
            result = await self._ask(
                self.transport.version, method, params | more, marks, on_progress
            )
            if result.get("resultType") != "input_required":
                return result
            more = _continuation(result)
            await asyncio.sleep(round / 20)  # A server may be using the rounds to make us wait.
        raise Fault(f"still asked for more after {_MAX_ROUNDS} rounds.", unanswered=True)

    async def ping(self) -> None:
        modern = self.transport.version in MODERN_VERSIONS
        try:
            await self.request("server/discover" if modern else "ping", {}, {})
        except Fault as fault:
            if fault.code != METHOD_NOT_FOUND:  # Which proves it alive as well as any answer.
                raise

    async def _negotiate(self, silence: float) -> None:
        silent = False
        try:
            if await asyncio.wait_for(self._discover(), silence):
                return
        except TimeoutError:
            silent = True
        try:
            await self._initialize()
        except Fault as fault:
            # A server that was only slow to start has taken the probe, and become modern.
            if not (silent and fault.code is not None and await self._discover()):
                raise

    async def _discover(self) -> bool:
        """Whether the server is modern. A legacy one may refuse the probe in any way at all."""
        version = MODERN_VERSIONS[0]
        for _ in range(2):
            try:
                result = await self._ask(version, "server/discover", {}, {})
            except Fault as fault:
                if self.transport.fault or fault.status == 401:
                    raise
                if fault.code != UNSUPPORTED_VERSION or not isinstance(fault.data, dict):
                    return False
                if not (version := _best_modern(fault.data.get("supported"))):
                    return False
            else:
                self.transport.version = _best_modern(result.get("supportedVersions"))
                break
        return bool(self.transport.version)

    async def _initialize(self) -> None:
        offer = {"protocolVersion": LEGACY_VERSIONS[0], "capabilities": {}, "clientInfo": _CLIENT}
        version = (await self._ask("", "initialize", offer, {})).get("protocolVersion")
        if version not in LEGACY_VERSIONS:
            known = ", ".join((*MODERN_VERSIONS, *LEGACY_VERSIONS))
            raise Fault(f"speaks none of the protocol versions {known}, but:", repr(version))
        self.transport.version = version
        await self.transport.send(Call("notifications/initialized"), {})

    async def _ask(
        self,
        version: str,
        method: str,
        params: Json,
        marks: Marks,
        on_progress: ProgressHandler | None = None,
    ) -> Json:
        id, headers = next(self._ids), {}
        meta: Json = {"progressToken": id} if on_progress else {}
        meta |= trace_headers()
        if version in MODERN_VERSIONS:
            meta[protocol.META_VERSION] = headers[protocol.VERSION_HEADER] = version
            meta |= {protocol.META_CAPABILITIES: {}, protocol.META_CLIENT: _CLIENT}
            headers |= protocol.routing_headers(method, params, marks)
        if meta:
            params = params | {"_meta": meta}
        result = await self.transport.ask(Call(method, params, id), headers, on_progress)
        if result == []:  # PHP's {}.
            return {}
        if not isinstance(result, dict):
            raise Fault(f"answered {method} with something that is not MCP.", unanswered=True)
        return result


def _best_modern(offered: object) -> str:
    versions = offered if isinstance(offered, list) else []
    return next((version for version in MODERN_VERSIONS if version in versions), "")


def _continuation(result: Json) -> Json:
    """What to repeat a request with. We declare no capability, so a question is dismissed."""
    more = {"requestState": result["requestState"]} if "requestState" in result else {}
    questions = result.get("inputRequests")
    if not isinstance(questions, dict):
        return more
    for key, question in questions.items():
        method = question.get("method") if isinstance(question, dict) else None
        if method != "elicitation/create":
            raise Fault("needs something that this client does not offer:", repr(method))
        more.setdefault("inputResponses", {})[key] = {"action": "cancel"}
    return more


# The event loop that all connections share


_loops: dict[int, asyncio.AbstractEventLoop] = {}  # By process, as threads do not survive a fork.


def _on_shared_loop(work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    """Starts `work`, with the caller's context variables. Cancelling the future cancels it."""
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, _shared_loop()))


def _shared_loop() -> asyncio.AbstractEventLoop:
    """A connection may serve runs on many loops, and outlive each, so it belongs to none of them.

    Callers send their work here, which also lets any thread close it. No user's code runs here.
    """
    if os.getpid() not in _loops:
        new = asyncio.new_event_loop()
        if _loops.setdefault(os.getpid(), new) is new:
            threading.Thread(target=new.run_forever, name="crewai_py mcp", daemon=True).start()
        else:
            new.close()  # Another thread was quicker.
    return _loops[os.getpid()]
