"""Idle connections, kept for the event loop that they belong to.

Connections refer to their loop, so a table that held pools would keep dead loops alive. Instead a
loop holds its pool, through the timer that sweeps it, and the table is weak.
"""

from __future__ import annotations

import asyncio
import contextvars
import os
import weakref
from collections.abc import AsyncIterator

from crewai_py.net.connection import Connection

MAX_IDLE = 100  # Few enough for a crawl of many hosts to stay within a limit of 256 open files.
MAX_IDLE_ON_ONE_ROUTE = 1000  # Runs that are calling their tools will be back for their model.
IDLE_SECONDS = 30.0

_pools: weakref.WeakValueDictionary[int, Pool] = weakref.WeakValueDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)  # The sockets are still the parent's.


async def running_pool() -> Pool:
    loop = asyncio.get_running_loop()
    if (pool := _pools.get(id(loop))) is None:
        pool = _pools[id(loop)] = Pool(loop)
        await anext(pool.lifetime)
    return pool


class Pool:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.lifetime = self._until_shutdown()
        self._open = True
        self._idle: dict[Connection, tuple[object, float]] = {}  # Route and expiry, oldest first.
        self._sweep()

    def take(self, route: object) -> Connection | None:
        """The newest connection along `route`, which the server is least likely to have closed."""
        now = self.loop.time()
        for connection, (its_route, expiry) in reversed(self._idle.items()):
            if its_route == route and now < expiry and not connection.closed:
                del self._idle[connection]
                connection.idle = False
                return connection
        return None

    def keep(self, route: object, connection: Connection) -> None:
        connection.idle = True
        self._idle[connection] = route, self.loop.time() + IDLE_SECONDS
        oldest, (its_route, _) = next(iter(self._idle.items()))
        most = MAX_IDLE_ON_ONE_ROUTE if its_route == route else MAX_IDLE
        if len(self._idle) > most or not self._open:
            self._drop(oldest)

    def _drop(self, connection: Connection) -> None:
        del self._idle[connection]
        connection.close()

    def _sweep(self) -> None:
        now = self.loop.time()
        for connection in [each for each, (_, expiry) in self._idle.items() if expiry <= now]:
            self._drop(connection)
        due = min((expiry for _, expiry in self._idle.values()), default=now + IDLE_SECONDS)
        # In a context of its own, or the timer would hold the first request's variables for ever.
        self.loop.call_at(due, self._sweep, context=contextvars.Context())

    async def _until_shutdown(self) -> AsyncIterator[None]:
        """A loop has no hook for its end, but `asyncio.run` closes its async generators then."""
        try:
            yield
        finally:
            self._open = False
            for connection in list(self._idle):
                self._drop(connection)
