"""Going through a proxy. It is loaded only where the environment names one."""

from __future__ import annotations

import functools
import ipaddress
import re

from crewai_py.net.pool import HTTPConnection
from crewai_py.net.url import ParsedURL
from crewai_py.net.wire import NetError, ReplyParser, encode_head


@functools.lru_cache(maxsize=128)
def is_exempt(target: ParsedURL, no_proxy: str) -> bool:
    return any(_covers(entry, target) for entry in no_proxy.lower().replace(",", " ").split())


def _covers(entry: str, target: ParsedURL) -> bool:
    if entry == "*":
        return True
    if with_port := re.fullmatch(r"(\[.*\]|[^:]*):([0-9]+)", entry):
        return int(with_port[2]) == target.port and _covers(with_port[1], target)
    if isinstance(target.identity, str):
        return f".{target.identity}".endswith(f".{entry.strip('*.')}")
    try:
        return target.identity in ipaddress.ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        return False


async def tunnel(connection: HTTPConnection, target: ParsedURL, proxy: ParsedURL) -> None:
    place = target.origin.removeprefix("https://")
    connection.send(encode_head("CONNECT", place, {"Host": place, **proxy_headers(proxy)}))
    reply = ReplyParser("CONNECT", f"the proxy {proxy.origin}")
    try:
        while not reply.done:
            await connection.readable()
            connection.read(reply)
    except NetError as error:
        raise refused(target, proxy, "no valid reply") from error
    if reply.status >= 300:
        raise proxy_refusal(target, proxy, reply.status)


def proxy_headers(proxy: ParsedURL) -> dict[str, str]:
    return {"Proxy-Authorization": proxy.basic_auth} if proxy.basic_auth else {}


def proxy_refusal(target: ParsedURL, proxy: ParsedURL, status: int) -> NetError:
    advice = ": it wants a valid user:password@ in its URL" if status == 407 else ""
    return refused(target, proxy, f"HTTP {status}{advice}")


def refused(target: ParsedURL, proxy: ParsedURL, why: str) -> NetError:
    return NetError(
        f"Cannot reach {target.origin} through the proxy {proxy.origin} ({why}). Check "
        f"{target.scheme.upper()}_PROXY and ALL_PROXY, or add {target.host} to NO_PROXY.",
        reason="proxy",
    )
