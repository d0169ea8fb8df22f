"""What one caller may cost a server."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import TypeVar

from crewai_py.net.asgi_errors import HttpError

T = TypeVar("T")

MAX_BODY_BYTES = 4 * 1024 * 1024
_MIN_BYTES_PER_SECOND = 1024


@dataclass(frozen=True, slots=True)
class HostLimits:
    max_body_bytes: int = MAX_BODY_BYTES
    max_connections: int = 4096
    client_timeout: float = 30
    """For a handshake, a head, a pause in a body, and for reading each slice of a reply."""
    idle_timeout: float = 75
    """Between requests. Above the 60 s of most proxies, so that they close first."""
    shutdown_timeout: float = 5
    """For requests in progress to finish, and again for each later stage of a shutdown."""


class BodyMeter:
    """Holds one request's body to a size and to a pace. Only time spent waiting for it counts."""

    def __init__(self, limits: HostLimits, announced: int) -> None:
        self._limits = limits
        self._seconds = limits.client_timeout
        self._bytes = 0
        self._check(announced)

    async def wait(self, arrival: Awaitable[T]) -> T:
        start = time.monotonic()
        try:
            async with asyncio.timeout(self._seconds):
                return await arrival
        except TimeoutError:
            raise HttpError(408, "The request's body came too slowly.") from None
        finally:
            self._seconds -= time.monotonic() - start

    def count(self, piece: bytes) -> bytes:
        # Bytes earn time, so a trickle runs out of it and a large upload does not.
        earned = len(piece) / _MIN_BYTES_PER_SECOND
        self._seconds = min(self._seconds + earned, self._limits.client_timeout)
        self._bytes += len(piece)
        self._check(self._bytes)
        return piece

    def _check(self, size: int) -> None:
        if size > (limit := self._limits.max_body_bytes):
            message = f"The request's body is over this server's max_body_bytes={limit}."
            raise HttpError(413, message)
