"""The base of our ASGI apps: what each one checks, and how its replies are sent."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import re
import signal
import ssl
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote

from crewai_py._util.checks import (
    expect,
    expect_count,
    expect_flag,
    expect_positive,
    expect_text,
    strict_keywords,
)
from crewai_py._util.trace_context import continue_trace
from crewai_py.errors import ConfigError, log_error
from crewai_py.net.wire import ServerEvent, joined
from crewai_py.serving import log
from crewai_py.serving.access import Sites, Tokens, is_loopback, is_remote
from crewai_py.serving.host import hosting, until_interrupted, wait_for
from crewai_py.serving.http import (
    CLOSING,
    FAILED,
    MAX_BODY_BYTES,
    AsgiMessage,
    BodyMeter,
    HostLimits,
    HttpError,
    Receive,
    Send,
)

T = TypeVar("T")

_LINE_BREAK = re.compile(rb"\r\n|\r|\n")
_EVERY_REPLY = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
_EVERY_STREAM = {"content-type": "text/event-stream", "x-accel-buffering": "no"}


class App(ABC):
    """An ASGI app. A subclass writes `_handle`, and calls `request.owner()` on private routes."""

    _allow_anonymous = False

    def __init__(
        self,
        *,
        tokens: Mapping[str, str] | None = None,
        allowed_hosts: Iterable[str] = (),
        allowed_origins: Iterable[str] = (),
        max_body_bytes: int = MAX_BODY_BYTES,
    ) -> None:
        expect_count(max_body_bytes, "max_body_bytes=", least=1)
        self._owner_of = None if tokens is None else Tokens(tokens).owner_of
        """From a bearer token to its owner, if it has one. None for an app that is open."""
        self._sites = Sites(allowed_hosts, allowed_origins)
        self._limits = HostLimits(max_body_bytes=max_body_bytes)

    @property
    def allow_anonymous(self) -> bool:
        """Whether, with no tokens, it takes callers from other machines. `serve` can set it too."""
        return self._allow_anonymous

    @allow_anonymous.setter
    def allow_anonymous(self, allow: bool) -> None:
        expect_flag(allow, "allow_anonymous=")
        self._allow_anonymous = allow

    @abstractmethod
    async def _handle(self, request: HttpRequest) -> HttpReply | EventStream:
        """Cancelled if the caller leaves, once the body has been read."""

    def _refusal(self, error: HttpError) -> HttpReply:
        return HttpReply.json({"error": error.message}, error.status, error.headers)

    def _startup(self) -> Callable[[], None] | None:
        """Called before the first request, unless the app is mounted in another.

        It may give a function, to be called as soon as the server begins to close.
        """
        return None

    async def _shutdown(self) -> None:  # noqa: B027
        """Called after the last request, unless the app is mounted in another."""

    @strict_keywords
    def serve(
        self,
        host: str = "127.0.0.1",
        port: int = 8000,
        *,
        ssl_context: ssl.SSLContext | None = None,
        allow_anonymous: bool = False,
        max_connections: int = 4096,
        client_timeout: float = 30,
    ) -> None:
        """Serve HTTP until Ctrl-C or SIGTERM.

        Beyond loopback the app needs `tokens=`, unless `allow_anonymous` is set.
        """
        running = self.serving(
            host,
            port,
            ssl_context=ssl_context,
            allow_anonymous=allow_anonymous,
            max_connections=max_connections,
            client_timeout=client_timeout,
        )
        with running as url, until_interrupted():
            print(f"Serving on {url}. Press Ctrl-C to stop.", file=sys.stderr, flush=True)
            wait_for(threading.Event())

    @strict_keywords
    def serving(
        self,
        host: str = "127.0.0.1",
        port: int = 0,
        *,
        ssl_context: ssl.SSLContext | None = None,
        allow_anonymous: bool = False,
        max_connections: int = 4096,
        client_timeout: float = 30,
    ) -> contextlib.AbstractContextManager[str]:
        """Serve in the background, by default on a free port: `with app.serving() as url:`."""
        expect_text(host, "host=", required=True)
        expect(type(port) is int and 0 <= port < 2**16, "port=", "a number up to 65535", port)
        expect_count(max_connections, "max_connections=", least=1)
        expect_positive(client_timeout or 0, "client_timeout=")
        for_servers = getattr(ssl_context, "protocol", None) not in (None, ssl.PROTOCOL_TLS_CLIENT)
        wanted = "a server's context, from ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)"
        expect(ssl_context is None or for_servers, "ssl_context=", wanted, ssl_context)
        self.allow_anonymous = allow_anonymous or self.allow_anonymous
        self._check_exposure(host)
        self._limits = dataclasses.replace(
            self._limits, max_connections=max_connections, client_timeout=client_timeout
        )
        return hosting(self, host, port, ssl_context=ssl_context, limits=self._limits)

    def _check_exposure(self, host: str) -> None:
        if not (is_loopback(host) or self._owner_of or self.allow_anonymous):
            raise ConfigError(
                f"On host={host!r}, anyone on the network could call this app. Give it tokens=, "
                "or pass allow_anonymous=True if something in front of it checks callers."
            )

    def _owner(self, request: HttpRequest) -> str | None:
        if self._owner_of:
            return request.bearer(self._owner_of)
        # Under another server, the app cannot know to which address it is bound.
        if is_remote(request.client) and not self.allow_anonymous:
            raise HttpError(
                403,
                "This server has no tokens=, so it takes no callers from other machines. If "
                "something in front of it checks them, set app.allow_anonymous = True.",
            )
        return None

    async def __call__(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            request = HttpRequest(scope, receive, self._limits, self._owner)
            with contextlib.suppress(_CallerLeft), continue_trace(request.headers):
                await self._serve_request(request, send)

    async def _lifespan(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        await receive()
        with _on_closing(scope, self._startup()):
            await send({"type": "lifespan.startup.complete"})
            await receive()
        try:
            await self._shutdown()
        except Exception:
            log.exception("%s failed to shut down.", type(self).__name__)
        await send({"type": "lifespan.shutdown.complete"})

    async def _serve_request(self, request: HttpRequest, send: Send) -> None:
        async with beside(request.departure()) as departure:
            sender = _Sender(send, departure, self._cors_headers(request))
            reply = await sender.unless_left(self._answer(request))
            if isinstance(reply, HttpReply):
                await sender.reply(reply)
            else:  # Past its head, all that a failure can do is have the host cut the stream.
                await sender.stream(reply, head_only=request.method == "HEAD")

    async def _answer(self, request: HttpRequest) -> HttpReply | EventStream:
        try:
            self._sites.check(request.headers)
            if request.method == "OPTIONS" and self._cors_headers(request):
                return _preflight(request)
            reply = await self._handle(request)
            if isinstance(reply, EventStream):
                await request.body()  # Or we would never hear of the caller's leaving.
            return reply
        except HttpError as error:
            return self._refusal(error)
        except Exception as error:
            log_error(log, f"{type(self).__name__} failed on a {request.method} request.", error)
            return self._refusal(HttpError(500, FAILED))

    def _cors_headers(self, request: HttpRequest) -> dict[str, str]:
        """The headers with which a browser lets a page of a listed origin read a reply."""
        if not self._sites.lists(origin := request.headers.get("origin", "")):
            return {}
        return {
            "access-control-allow-origin": origin,
            "access-control-expose-headers": "*",
            "vary": "origin",
        }


def _preflight(request: HttpRequest) -> HttpReply:
    asked = request.headers.get
    allowed = {
        "access-control-allow-methods": asked("access-control-request-method", ""),
        "access-control-allow-headers": asked("access-control-request-headers", ""),
        "access-control-max-age": "600",
    }
    return HttpReply(status=204, headers=allowed)


@contextlib.contextmanager
def _on_closing(scope: AsgiMessage, close: Callable[[], None] | None) -> Iterator[None]:
    """Call `close` when the server begins to stop, which ASGI's lifespan does not tell.

    A server waits for open streams before it ends the lifespan, and uvicorn waits for ever. So
    under a server other than ours, this wraps the server's signal handlers.
    """
    loop, ours = asyncio.get_running_loop(), (scope.get("extensions") or {}).get(CLOSING)

    def wrap(number: int, handler: Callable[..., Any]) -> None:
        def both(*arguments: Any) -> None:
            assert close
            loop.call_soon_threadsafe(close)
            handler(*arguments)

        signal.signal(number, both)
        stack.callback(lambda: signal.getsignal(number) is both and signal.signal(number, handler))

    with contextlib.ExitStack() as stack:
        if close and ours is not None:
            ours.append(close)
        elif close and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if callable(handler := signal.getsignal(number)):
                    wrap(number, handler)
        yield


# What a handler takes and gives


class HttpRequest:
    def __init__(
        self,
        scope: AsgiMessage,
        receive: Receive,
        limits: HostLimits,
        owner_of: Callable[[HttpRequest], str | None],
    ) -> None:
        self.method: str = scope["method"]
        self.headers = joined(
            (name.decode("latin-1").lower(), value.decode("latin-1"))
            for name, value in scope["headers"]
        )
        """By lower-case name, repeats joined by commas."""
        self._mount: str = scope.get("root_path", "").rstrip("/")
        path: str = scope["path"]
        mounted = f"{path}/".startswith(f"{self._mount}/")  # Older servers have taken it off.
        self.path = (path.removeprefix(self._mount) if mounted else path) or "/"
        """Decoded, and relative to where the app is mounted."""
        self._scope, self._receive = scope, receive
        self._limits, self._owner_of = limits, owner_of
        self._body = b""
        self._body_read = asyncio.Event()

    @property
    def base_url(self) -> str:
        """Of the mount, as the caller sees it, with no slash at the end."""
        # Anyone can send this header, but it only changes the links in their own reply.
        forwarded = self.headers.get("x-forwarded-proto", "").startswith("https")
        scheme = "https" if forwarded else self._scope.get("scheme", "http")
        return f"{scheme}://{self.headers['host']}{quote(self._mount)}"

    @property
    def client(self) -> str:
        """The caller's address; empty if the server does not know it."""
        return str((self._scope.get("client") or [""])[0])

    @property
    def query(self) -> dict[str, str]:
        text = self._scope.get("query_string", b"").decode("latin-1")
        return dict(parse_qsl(text, keep_blank_values=True))

    @property
    def media_type(self) -> str:
        """Such as "application/json", in lower case; empty if the caller named none."""
        return self.headers.get("content-type", "").partition(";")[0].strip().lower()

    def owner(self) -> str | None:
        """Whose token the caller has, or None if the app takes no tokens. Raises a 401 or a 403."""
        return self._owner_of(self)

    def bearer(self, identify: Callable[[str], T | None]) -> T:
        """What `identify` makes of the caller's token. Raises a 401 if that is None."""
        scheme, _, token = self.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            message = "This server needs a token. Send the header 'Authorization: Bearer <token>'."
            raise HttpError(401, message, {"www-authenticate": "Bearer"})
        if (found := identify(token.strip())) is None:
            challenge = {"www-authenticate": 'Bearer error="invalid_token"'}
            raise HttpError(401, "This server does not accept that token.", challenge)
        return found

    async def body(self) -> bytes:
        """Raises a 408 or a 413. Nothing is read before this, so ask for the owner first."""
        if not self._body_read.is_set():
            length = self.headers.get("content-length", "")
            meter = BodyMeter(self._limits, int(length[:20]) if length.isdecimal() else 0)
            body, more = bytearray(), True
            while more:
                event = await meter.wait(self._receive())
                if event["type"] == "http.disconnect":
                    raise HttpError(400, "The request's body was cut short.")
                body += meter.count(event.get("body", b""))
                more = event.get("more_body", False)
            self._body = bytes(body)
            self._body_read.set()
        return self._body

    async def departure(self) -> None:
        """Wait for the caller to leave. That news comes behind the body, if there is one."""
        length = self.headers.get("content-length", "0")
        framed = self._scope.get("http_version", "1.1").startswith("1")
        if framed and length == "0" and "transfer-encoding" not in self.headers:
            self._body_read.set()
        await self._body_read.wait()
        while (await self._receive())["type"] != "http.disconnect":
            pass


@dataclass(frozen=True, slots=True)
class HttpReply:
    body: bytes = b""
    status: int = 200
    media_type: str = "application/json"
    headers: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def json(
        cls, value: Any, status: int = 200, headers: Mapping[str, str] | None = None
    ) -> HttpReply:
        body = json.dumps(value, separators=(",", ":"), allow_nan=False).encode()
        return cls(body, status, headers=headers or {})


@dataclass(frozen=True, slots=True)
class EventStream:
    """Server-sent events: each item is one event's data, or a whole `ServerEvent`.

    A generator is closed when the caller leaves. One that was never started runs no `finally`,
    so acquire things inside it.
    """

    events: AsyncIterator[bytes | str | ServerEvent]
    headers: Mapping[str, str] = field(default_factory=dict)
    keep_alive: float = 15
    """Seconds between the comments that stop proxies from closing a quiet stream."""


# Sending a reply, and ending the work on it when the caller leaves


class _Sender:
    def __init__(self, send: Send, departure: asyncio.Task[None], headers: Mapping[str, str]):
        self._send, self._departure = send, departure
        self._headers = _EVERY_REPLY | dict(headers)
        self._lock = asyncio.Lock()  # Between a stream's events and its comments.

    async def unless_left(self, work: Coroutine[Any, Any, T]) -> T:
        async with beside(work) as task:
            await asyncio.wait([task, self._departure], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise _CallerLeft
            return task.result()

    async def reply(self, reply: HttpReply) -> None:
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
                await self._write(_encode_event(event))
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
            async with self._lock:
                await self._send(event)
        except OSError:
            raise _CallerLeft from None


class _CallerLeft(Exception):
    """Nobody is there to answer."""


def _encode_event(event: bytes | str | ServerEvent) -> bytes:
    head = b""
    if isinstance(event, ServerEvent):
        for name, value in (("event", event.event), ("id", event.id)):
            if value and (name, value) != ("event", "message"):
                head += _LINE_BREAK.sub(b" ", f"{name}: {value}".encode()) + b"\n"
        event = event.data
    data = event.encode(errors="replace") if isinstance(event, str) else event
    return head + b"data: " + _LINE_BREAK.sub(b"\ndata: ", data) + b"\n\n"


async def _close(stream: EventStream) -> None:
    if close := getattr(stream.events, "aclose", None):
        await close()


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
