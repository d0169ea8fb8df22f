"""Opening a connection: TCP, then a proxy's tunnel, then TLS."""

from __future__ import annotations

import asyncio
import errno
import os
import socket
import ssl
from collections.abc import Sequence
from typing import NamedTuple

from crewai_py.net.connection import Connection
from crewai_py.net.errors import NetError
from crewai_py.net.lookups import default_tls_context, resolve
from crewai_py.net.url import Target
from crewai_py.net.wire import ReplyParser, encode_head

_MIN_SHARE = 0.2  # Of the time left, for an address that is one of many.


class Route(NamedTuple):
    """How to reach a server. Only requests with equal routes share a connection."""

    origin: str
    proxy: Target | None
    ssl_context: ssl.SSLContext | None
    addresses: tuple[str, ...]  # Sorted: those that a guard has checked, if there is one.


async def dial(target: Target, route: Route, checked: Sequence[str], seconds: float) -> Connection:
    """Connect within `seconds`, to one of the `checked` addresses if there are any."""
    connection, proxy = None, route.proxy
    try:
        async with asyncio.timeout(seconds) as limit:
            first = proxy or target
            connection = await _reach(checked or await _addresses(first), first.port, limit)
            if proxy:
                await _secure(connection, proxy, route.ssl_context)
                if target.scheme == "https":
                    await _tunnel(connection, target, proxy)
            await _secure(connection, target, route.ssl_context)
            return connection
    except BaseException as error:
        if connection:
            connection.close()
        if isinstance(error, OSError):
            raise _unreachable(target, proxy, error) from error
        raise


async def _addresses(target: Target) -> list[str]:
    named = isinstance(target.identity, str)
    return await resolve(target.host) if named else [str(target.identity)]


async def _reach(addresses: Sequence[str], port: int, limit: asyncio.Timeout) -> Connection:
    """Try each address in turn. A silent one may use only its share of the time."""
    loop = asyncio.get_running_loop()
    for tried, address in enumerate(addresses[:-1]):
        share = max(1 / (len(addresses) - tried), _MIN_SHARE)
        try:
            async with asyncio.timeout(((limit.when() or 0) - loop.time()) * share):
                return (await loop.create_connection(Connection, address, port))[1]
        except OSError:
            continue
    return (await loop.create_connection(Connection, addresses[-1], port))[1]


async def _secure(connection: Connection, peer: Target, context: ssl.SSLContext | None) -> None:
    if peer.scheme != "https":
        return
    try:
        await connection.start_tls(context or await default_tls_context(), peer.host.rstrip("."))
    except ssl.SSLCertVerificationError as error:
        raise NetError(
            f"The certificate of {peer.origin} is not trusted: {error.verify_message.rstrip('.')}. "
            "If a private authority or a company proxy signed it, set SSL_CERT_FILE to a file "
            "with that authority's certificate, or pass an ssl context that trusts it.",
            reason="tls",
        ) from error
    except ssl.SSLError as error:
        raise NetError(
            f"The TLS handshake with {peer.origin} failed ({error.reason}). "
            "If it speaks plain HTTP, write http:// in its URL.",
            reason="tls",
        ) from error


async def _tunnel(connection: Connection, target: Target, proxy: Target) -> None:
    place = target.origin.removeprefix("https://")
    connection.send(encode_head("CONNECT", place, {"Host": place, **proxy_headers(proxy)}))
    reply = ReplyParser("CONNECT", f"the proxy {proxy.origin}")
    try:
        while not reply.done:
            await connection.receive(reply)
    except NetError as error:
        raise _refused(target, proxy, "no valid reply") from error
    if reply.status >= 300:
        raise proxy_refusal(target, proxy, reply.status)


def proxy_headers(proxy: Target) -> dict[str, str]:
    return {"Proxy-Authorization": proxy.basic_auth} if proxy.basic_auth else {}


def proxy_refusal(target: Target, proxy: Target, status: int) -> NetError:
    advice = ": it wants a valid user:password@ in its URL" if status == 407 else ""
    return _refused(target, proxy, f"HTTP {status}{advice}")


def _refused(target: Target, proxy: Target, why: str) -> NetError:
    return NetError(
        f"Cannot reach {target.origin} through the proxy {proxy.origin} ({why}). Check "
        f"{target.scheme.upper()}_PROXY and ALL_PROXY, or add {target.host} to NO_PROXY.",
        reason="proxy",
    )


def _unreachable(target: Target, proxy: Target | None, error: OSError) -> NetError:
    if error.errno == errno.EMFILE:
        return NetError(
            f"Cannot connect to {target.origin}: this process has too many open files. "
            "Raise `ulimit -n`, or run less at once.",
            reason="connect",
        )
    if isinstance(error, socket.gaierror):
        why = "the name does not resolve"
    elif isinstance(error, ConnectionRefusedError):  # Its errno misleads on Windows.
        why = "connection refused"
    elif isinstance(error, TimeoutError):
        why = "no connection in time"
    else:
        why = os.strerror(error.errno) if error.errno else "it closed the connection"
    if proxy:
        return _refused(target, proxy, why)
    return NetError(
        f"Cannot connect to {target.origin} ({why}). Check the address and that the server is up.",
        reason="connect",
    )
