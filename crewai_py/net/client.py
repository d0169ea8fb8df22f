"""A request from start to end: its signature, connection, redirects, deadline and reply.

A loop keeps the context of a socket's opener, and of a timer even after it is cancelled. Both are
given an empty one, or they would keep a whole run alive, with the user's `deps`.
"""

from __future__ import annotations

import asyncio
import math
import re
from collections.abc import AsyncIterator
from contextvars import Context
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from crewai_py._util.threads import nesting
from crewai_py.errors import ConfigError
from crewai_py.net.dial import ConnectionRoute, dial, proxy_for
from crewai_py.net.pool import HTTPConnection, RequestGroup, running_pool
from crewai_py.net.url import ParsedURL, join_url, parse_url
from crewai_py.net.wire import NetError, ReplyParser, encode_head, timed_out

if TYPE_CHECKING:
    import ssl
    import zlib

    from crewai_py.net.credentials import Credential, Headers
    from crewai_py.net.guard import AddressGuard

USER_AGENT = "crewai_py/0.1.0"  # A test holds it to the version in pyproject.toml.

_REDIRECTS = (301, 302, 303, 307, 308)
# Any header may hold a key, so only these follow a redirect to another origin.
_HARMLESS = ("accept", "accept-encoding", "accept-language", "content-type", "range", "user-agent")
_NO_HEADERS: Headers = {}
_INFLATE_BYTES = 4096


def request(
    method: str,
    url: str,
    *,
    headers: Headers | None = None,
    body: bytes = b"",
    credential: Credential | None = None,
    timeout: float | None = 600.0,
    connect_timeout: float = 10.0,
    max_bytes: int = 10 * 2**20,
    ssl_context: ssl.SSLContext | None = None,
    guard: AddressGuard | None = None,
    max_redirects: int = 0,
    once: bool = False,
) -> Exchange:
    """Use as `async with request(...) as response`. Leaving the block frees the connection.

    `timeout` covers everything up to the body's last byte. When it is up the socket closes, and
    the error comes from the next read, never from the caller's own code. `max_bytes` counts the
    decoded body. With `max_redirects=0`, a redirect is a reply like any other. With a `guard`,
    every hop is checked and no proxy is used. With `once`, it is never sent twice: it takes a new
    connection, since a kept one that was closed cannot be told from a server that died mid-call.

    A `credential` signs each try, and follows no redirect to another origin. To send it again,
    enter the same exchange again: after its `renew`, or after a wait that `net.retry` decides.

    Near the limit on open files it waits its turn for a connection, which neither timeout counts.
    """
    prepared = PreparedRequest(
        method=method.upper(),
        url=url,
        headers={name.lower(): value for name, value in (headers or {}).items()},
        credential=credential,
        timeout=math.inf if timeout is None else timeout,
        connect_timeout=connect_timeout,
        max_bytes=max_bytes,
        ssl_context=ssl_context,
        guard=guard,
        max_redirects=max_redirects,
        once=once,
    )
    return Exchange(prepared, body)


@dataclass(kw_only=True, repr=False, eq=False)
class PreparedRequest:
    """The arguments of `request` but for the body. Kept for many bodies, it encodes one head."""

    method: str
    url: str
    headers: Headers
    """By lower-case name."""
    credential: Credential | None
    timeout: float
    connect_timeout: float
    max_bytes: int
    ssl_context: ssl.SSLContext | None
    guard: AddressGuard | None = None
    max_redirects: int = 0
    once: bool = False
    _head: tuple[object, bytes] = field(default=(None, b""), init=False)
    """The proxy and signature of the latest request, and its head up to Content-Length."""

    def __getstate__(self) -> dict[str, Any]:
        """Without the encoded head, which may hold a key from the environment."""
        return {name: value for name, value in vars(self).items() if name != "_head"}

    def encode(
        self, target: ParsedURL, proxy: ParsedURL | None, signature: Headers, body: bytes
    ) -> bytes:
        made_for, head = self._head
        if made_for != (proxy, signature):
            head = self._encode_head(target, proxy, signature).removesuffix(b"\r\n")
            self._head = (proxy, signature), head
        if body or self.method in ("POST", "PUT", "PATCH") or "content-length" in self.headers:
            return b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body)
        return head + b"\r\n"

    def _encode_head(self, target: ParsedURL, proxy: ParsedURL | None, signature: Headers) -> bytes:
        headers = {"host": target.authority, "user-agent": USER_AGENT, "accept-encoding": "gzip"}
        if target.basic_auth:
            headers["authorization"] = target.basic_auth
        headers |= {**signature, **self.headers}
        for name in ("content-length", "transfer-encoding"):
            headers.pop(name, None)  # Framing is ours, whatever the caller says.
        if proxy and target.scheme == "http":  # No tunnel: the proxy itself reads this request.
            from crewai_py.net.proxy import proxy_headers

            return encode_head(self.method, target.url, headers | proxy_headers(proxy))
        return encode_head(self.method, target.path, headers)


class Exchange:
    """A request and its reply. Each `async with` sends it, so a retry enters it again."""

    signature = reply_headers = _NO_HEADERS
    """Of the latest try: the headers that the credential added, and those of any reply."""
    _was_renewed = _is_signed = False
    _group: RequestGroup | None = None  # While it has a place in the budget of connections.
    _connection: HTTPConnection | None = None

    def __init__(self, request: PreparedRequest, body: bytes) -> None:
        self._request, self._body = request, body

    async def __aenter__(self) -> Response:
        """Send the request, and wait for the head of its reply."""
        request = self._request
        if request.credential is not None and not self._is_signed:
            self.signature = request.credential.fixed_signature or await self._sign()
        self._is_signed, self.reply_headers = False, _NO_HEADERS
        self._pool = await running_pool()
        self._deadline = self._pool.loop.time() + request.timeout
        self._depth = nesting.get()
        redirects = 0
        try:
            connection = await self._send()
            while True:
                await connection.readable()
                parser = self._parser
                try:
                    first_bytes = connection.read(parser)
                except NetError as error:
                    # A server may close a kept connection just as we use it. Then try a new one.
                    if not connection.is_reused or parser.started or error.reason != "closed":
                        raise
                    self._release(keep_place=True)
                    connection = self._write(await self._dial())
                    continue
                if not parser.status:
                    continue
                if self._route.proxy and parser.status == 407:
                    from crewai_py.net.proxy import proxy_refusal

                    raise proxy_refusal(self._target, self._route.proxy, parser.status)
                moved = parser.status in _REDIRECTS and "location" in parser.headers
                if not (moved and request.max_redirects):
                    break
                redirects += 1
                connection = await self._follow_redirect(redirects)
        except BaseException:
            self._release()
            raise
        self.reply_headers = parser.headers
        nesting.set(self._depth + 1)
        return Response(self, connection, first_bytes)

    async def __aexit__(self, *exception: object) -> None:
        nesting.set(self._depth)  # Not `reset`: a generator may be closed in another context.
        if self._group:
            self._release()

    async def renew(self) -> bool:
        """After the server has refused the credential: True if there is a new signature to try.

        Call it outside the block, since a refresh may need a connection. It renews only once.
        """
        credential, refused = self._request.credential, self.signature
        if credential is None or self._was_renewed:
            return False
        self._was_renewed = True
        if await credential.answer_challenge(refused, self.reply_headers):
            self.signature = await self._sign()
        self._is_signed = self.signature != refused
        return self._is_signed

    async def _sign(self) -> Headers:
        request = self._request
        if request.credential is None:
            return _NO_HEADERS
        return await request.credential.sign(
            request.method, request.url, request.headers, self._body
        )

    async def _send(self) -> HTTPConnection:
        """Take a place, choose the route, and write to a kept connection or a new one."""
        request, guard = self._request, self._request.guard
        target = self._target = _parse_untrusted(request.url) if guard else parse_url(request.url)
        # A request inside another's block holds that one up. One with no deadline may last as long
        # as others need: MCP's GET stream waits for its POSTs, and both for the model's calls.
        endless_method = request.method if request.timeout == math.inf else None
        group = self._pool.groups[self._depth, endless_method]
        if not group.enter_at_once(may_reuse=not guard):  # A guard's lookup needs a file too.
            await self._wait_for_place(group)
        self._group = group
        self._addresses = await self._checked_addresses(guard) if guard else ()
        proxy = None if guard or target.is_loopback else proxy_for(target)
        self._route = ConnectionRoute(
            target.origin, proxy, request.ssl_context, frozenset(self._addresses)
        )
        kept = None if request.once else self._pool.take(self._route)
        return self._write(kept or await self._dial())

    def _write(self, connection: HTTPConnection) -> HTTPConnection:
        self._connection = connection
        self._parser = ReplyParser(self._request.method, self._target.origin)
        data = self._request.encode(self._target, self._route.proxy, self.signature, self._body)
        connection.set_deadline(self._deadline, self._expire)
        connection.send(data)
        return connection

    async def _wait_for_place(self, group: RequestGroup) -> None:
        left = self._deadline - self._pool.loop.time()
        await group.enter()
        self._deadline = self._pool.loop.time() + left

    async def _checked_addresses(self, guard: AddressGuard) -> tuple[str, ...]:
        origin = self._target.origin
        try:
            async with asyncio.timeout_at(self._deadline):
                addresses = await guard.check(self._target.url)
        except TimeoutError:
            raise timed_out(origin) from None
        if not addresses:  # A subclass forgot to return them; resolving again would be unchecked.
            raise NetError(f"The guard gave no address for {origin}.", reason="blocked")
        return tuple(addresses)

    async def _dial(self) -> HTTPConnection:
        request, target, route = self._request, self._target, self._route
        request.encode(target, route.proxy, self.signature, b"")  # Refuses a bad header early.

        async def in_time() -> HTTPConnection:
            try:
                async with asyncio.timeout_at(self._deadline):
                    return await dial(target, route, self._addresses, request.connect_timeout)
            except TimeoutError:
                raise timed_out(target.origin) from None

        self._pool.make_room()
        dialling = asyncio.create_task(in_time(), context=Context())
        try:
            return await dialling
        except asyncio.CancelledError:  # Perhaps just as the connection was made.
            if dialling.done() and not dialling.cancelled() and not dialling.exception():
                dialling.result().close()
            raise

    async def _follow_redirect(self, number: int) -> HTTPConnection:
        """Turn this into the request that the reply asks for, and send that."""
        self._release()
        request, source, status = self._request, self._target, self._parser.status
        url = join_url(source, self._parser.headers["location"])
        try:
            target = _parse_untrusted(url) if request.guard else parse_url(url)
        except ConfigError as error:
            message = f"{source.origin} redirects to a URL that cannot be followed. {error}"
            raise NetError(message, reason="protocol") from None
        if number > request.max_redirects:
            message = f"Gave up at {source.origin} after {request.max_redirects} redirects."
            raise NetError(message, reason="redirects")
        method, headers, credential = request.method, dict(request.headers), request.credential
        if target.origin != source.origin:
            headers = {name: headers[name] for name in _HARMLESS if name in headers}
            credential = None
        elif source.basic_auth and "authorization" not in self.signature:
            headers.setdefault("authorization", source.basic_auth)
        if (status == 303 and method != "HEAD") or (status in (301, 302) and method == "POST"):
            method, self._body = "GET", b""
            headers.pop("content-type", None)
        self._request = replace(
            request, method=method, url=url, headers=headers, credential=credential
        )
        self.signature = await self._sign()
        return await self._send()

    def _expire(self, connection: HTTPConnection) -> None:
        connection.close(timed_out(self._target.origin))
        self._release()  # Its reader may never come back.

    def _release(self, *, keep_place: bool = False) -> None:
        """Keep the connection if the whole reply has come, and otherwise close it."""
        if connection := self._connection:
            self._connection = connection.on_deadline = None
            if self._parser.reusable and not self._request.once:
                self._pool.keep(self._route, connection)
            else:
                connection.close()
        if (group := self._group) and not keep_place:
            self._group = None
            group.leave()


def _parse_untrusted(url: str) -> ParsedURL:
    from crewai_py.net.guard import parse_untrusted

    return parse_untrusted(url)


class Response:
    """A reply: its head at once, and then a decoded body of bounded size.

    `headers` are by lower-case name, with the values of repeated ones joined by commas.
    """

    def __init__(self, exchange: Exchange, connection: HTTPConnection, first_bytes: bytes) -> None:
        self._exchange, self._connection = exchange, connection
        self._target, self._parser = exchange._target, exchange._parser
        self.status, self.headers = self._parser.status, self._parser.headers
        self.media_type = self.headers.get("content-type", "").partition(";")[0].strip().lower()
        """Such as "text/html", in lower case; empty if the server named none."""
        self._max_bytes = self._room = exchange._request.max_bytes
        self._coding = self.headers.get("content-encoding", "").lower() or "identity"
        self._inflater: zlib._Decompress | None = None
        self._undecoded: bytes | memoryview = first_bytes
        self._ended = False
        self._error: NetError | None = None  # Raised by every later read, which must not end well.
        if self._coding == "identity" and (self._parser.length or 0) > self._max_bytes:
            self._error = self._too_large()
        self._body: bytes | None = None

    @property
    def url(self) -> str:
        """Where the reply came from, after any redirects. It includes the query."""
        return self._target.url

    @property
    def charset(self) -> str | None:
        """As the server declared it, in lower case. Python may not know it."""
        content_type = self.headers.get("content-type", "").lower()
        declared = re.search(r""";\s*charset\s*=\s*["']?([^\s"';,]+)""", content_type)
        return declared[1] if declared else None

    async def read(self) -> bytes:
        """The body, or what `chunks` has left of it."""
        if self._body is None:
            body = bytearray()  # A list of a trickle's tiny chunks would be many times the size.
            while not self._ended:
                body += await self._read_piece()
            self._body = bytes(body)
        return self._body

    def chunks(self) -> AsyncIterator[bytes]:
        """The body as it arrives. Not a generator: leaving one early costs a task to close it."""
        return self

    def __aiter__(self) -> Response:
        return self

    async def __anext__(self) -> bytes:
        while not self._ended:
            if piece := await self._read_piece():
                return piece
        raise StopAsyncIteration

    async def _read_piece(self) -> bytes:
        """The next part of the body, which may be empty. The last one frees the connection."""
        try:
            if self._error:
                raise self._error
            if not (self._undecoded or self._parser.done):
                await self._connection.readable()
                self._undecoded = self._connection.read(self._parser)
            if self._coding == "identity":
                piece, self._undecoded = bytes(self._undecoded), b""
            else:
                piece = self._inflate()
            self._room -= len(piece)
            if self._room < 0:
                raise self._too_large()
        except NetError as error:
            self._error = error
            self._exchange._release()
            raise
        if self._parser.done and not self._undecoded:
            self._exchange._release()
            if self._inflater and not self._inflater.eof:
                self._error = self._unreadable("is compressed, and cut short")
            else:
                self._ended = True
        return piece

    def _inflate(self) -> bytes:
        """A little at a time: zlib copies the input that it leaves over, and output may be huge."""
        import zlib

        rest = memoryview(self._undecoded)
        if not rest:
            return b""
        if self._coding not in ("gzip", "x-gzip", "deflate"):
            raise self._unreadable("has a Content-Encoding other than gzip")
        if not self._inflater or self._inflater.eof:  # One gzip member may follow another.
            self._inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)  # As gzip or as zlib.
        data = rest[:_INFLATE_BYTES]
        try:
            piece = self._inflater.decompress(data, min(self._room + 1, 2**30))
        except zlib.error as error:
            raise self._unreadable("is not the gzip that it claims to be") from error
        self._undecoded = rest[len(data) - len(self._inflater.unused_data) :]
        return piece

    def _too_large(self) -> NetError:
        return NetError(
            f"The reply from {self._target.origin} is over the limit of {self._max_bytes:,} bytes.",
            reason="too_large",
        )

    def _unreadable(self, fault: str) -> NetError:
        return NetError(f"The reply from {self._target.origin} {fault}.", reason="protocol")
