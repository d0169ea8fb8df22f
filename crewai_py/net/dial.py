"""Opening a connection: the choice of a proxy, then TCP, a proxy's tunnel and TLS.

Two things block: resolving a name and loading the trusted certificates. They run on daemon workers,
since `asyncio.run` and the interpreter both wait for the loop's own executor, and so for a resolver
that hangs.
"""

from __future__ import annotations

import asyncio
import errno
import itertools
import os
import socket
import ssl
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeVar

from crewai_py._util.threads import in_shared_thread
from crewai_py.errors import ConfigError
from crewai_py.net.pool import HTTPConnection
from crewai_py.net.url import ParsedURL, parse_url
from crewai_py.net.wire import NetError

T = TypeVar("T")

_MIN_SHARE = 0.2  # Of the time left, for an address that is one of many.

_tls_contexts: dict[Hashable, ssl.SSLContext] = {}


class ConnectionRoute(NamedTuple):
    """How to reach a server. Only requests with equal routes share a connection."""

    origin: str
    proxy: ParsedURL | None
    ssl_context: ssl.SSLContext | None
    addresses: frozenset[str]  # Those that a guard has checked, if there is one.


async def dial(
    target: ParsedURL, route: ConnectionRoute, checked: Sequence[str], seconds: float
) -> HTTPConnection:
    """Connect within `seconds`, to one of the `checked` addresses if there are any."""
    connection, proxy = None, route.proxy
    try:
        async with asyncio.timeout(seconds) as limit:
            first = proxy or target
            connection = await _reach(checked or await _addresses(first), first.port, limit)
            if proxy:
                await _secure(connection, proxy, route.ssl_context)
                if target.scheme == "https":
                    from crewai_py.net.proxy import tunnel

                    await tunnel(connection, target, proxy)
            await _secure(connection, target, route.ssl_context)
            return connection
    except BaseException as error:
        if connection:
            connection.close()
        if isinstance(error, OSError):
            raise _unreachable(target, proxy, error) from error
        raise


async def _addresses(target: ParsedURL) -> list[str]:
    named = isinstance(target.identity, str)
    return await resolve(target.host) if named else [str(target.identity)]


async def _reach(addresses: Sequence[str], port: int, limit: asyncio.Timeout) -> HTTPConnection:
    """Try each address in turn. A silent one may use only its share of the time."""
    loop = asyncio.get_running_loop()
    for tried, address in enumerate(addresses[:-1]):
        share = max(1 / (len(addresses) - tried), _MIN_SHARE)
        try:
            async with asyncio.timeout(((limit.when() or 0) - loop.time()) * share):
                return (await loop.create_connection(HTTPConnection, address, port))[1]
        except OSError:
            continue
    return (await loop.create_connection(HTTPConnection, addresses[-1], port))[1]


async def _secure(
    connection: HTTPConnection, peer: ParsedURL, context: ssl.SSLContext | None
) -> None:
    if peer.scheme != "https":
        return
    try:
        await connection.start_tls(context or await _default_tls_context(), peer.host.rstrip("."))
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


def _unreachable(target: ParsedURL, proxy: ParsedURL | None, error: OSError) -> NetError:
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
        from crewai_py.net.proxy import refused

        return refused(target, proxy, why)
    return NetError(
        f"Cannot connect to {target.origin} ({why}). Check the address and that the server is up.",
        reason="connect",
    )


def proxy_for(target: ParsedURL) -> ParsedURL | None:
    """What the environment names, by curl's conventions. Loopback needs none, so do not ask."""
    name, url = _setting(f"{target.scheme}_proxy")
    if not url:
        name, url = _setting("all_proxy")
    if not url:
        return None
    from crewai_py.net.proxy import is_exempt

    if is_exempt(target, _setting("no_proxy")[1]):
        return None
    try:
        return parse_url(url if "://" in url else f"http://{url}")
    except ConfigError:
        raise NetError(
            f"{name} is not the URL of an HTTP proxy (SOCKS is not supported). Write it like "
            f"http://user:password@host:3128, or add {target.host} to NO_PROXY.",
            reason="proxy",
        ) from None


def _setting(name: str) -> tuple[str, str]:
    if (value := os.environ.get(name)) is None:
        name = name.upper()
        value = os.environ.get(name, "")
    return name, value.strip()


async def resolve(name: str) -> list[str]:
    """The addresses of `name`, with IPv6 and IPv4 in turn in case one of them leads nowhere."""
    found = await in_shared_thread(
        name, lambda: socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    )
    families: dict[int, list[str]] = {}
    for family, *_, address in found:
        families.setdefault(family, []).append(str(address[0]))
    in_turn = itertools.chain(*itertools.zip_longest(*families.values()))
    return list(dict.fromkeys(address for address in in_turn if address))


async def _default_tls_context() -> ssl.SSLContext:
    roots = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
    if roots not in _tls_contexts:
        _tls_contexts[roots] = await in_shared_thread(roots, ssl.create_default_context)
    return _tls_contexts[roots]
