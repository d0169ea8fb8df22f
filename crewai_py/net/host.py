"""A small HTTP/1.1 host for any ASGI app. It has no HTTP/2, no WebSockets and one process."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import ssl
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from typing import Any

from crewai_py.errors import ConfigError
from crewai_py.net.host_exchange import ASGIApp, Exchange, log
from crewai_py.net.host_lifespan import lifespan
from crewai_py.net.host_limits import HostLimits
from crewai_py.net.host_process import in_background, wait_for
from crewai_py.net.host_socket import Caller

_ACCEPT_PAUSE_SECONDS = 0.2


@contextlib.contextmanager
def hosting(
    app: ASGIApp,
    host: str = "127.0.0.1",
    port: int = 0,
    *,
    ssl_context: ssl.SSLContext | None = None,
    limits: HostLimits | None = None,
) -> Iterator[str]:
    """Serve `app` from a thread of its own until the block ends, and give its URL."""
    started: Future[_Host] = Future()

    async def main(listener: socket.socket) -> None:
        try:
            await _Host(app, ssl_context, limits or HostLimits()).run(listener, started)
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)

    with _listen(host, port) as listener:
        shown = f"[{host}]" if ":" in host else host
        url = f"{'https' if ssl_context else 'http'}://{shown}:{listener.getsockname()[1]}"
        ended = in_background(main(listener))
        running = started.result()
        try:
            yield url
        finally:
            running.stop()
            wait_for(ended)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "No such address"
        raise ConfigError(
            f"Cannot listen on {host}, port {port}: {cause}. Choose another host= or port=."
        ) from error
    listener.setblocking(False)
    return listener


class _Host:
    def __init__(self, app: ASGIApp, tls: ssl.SSLContext | None, limits: HostLimits) -> None:
        self._app, self._tls, self._limits = app, tls, limits
        self._loop = asyncio.get_running_loop()
        self._stopping = asyncio.Event()
        self._state: dict[str, Any] = {}
        self._tasks: dict[asyncio.Task[None], Caller] = {}
        self._idle: dict[asyncio.Task[None], None] = {}  # With no request yet, longest first.

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)

    async def run(self, listener: socket.socket, started: Future[_Host]) -> None:
        closing: list[Callable[[], None]] = []
        async with lifespan(self._app, self._state, closing):
            accepting = asyncio.create_task(self._accept(listener))
            started.set_result(self)
            await self._stopping.wait()
            await self._stop_accepting(accepting, listener)
            for close in closing:
                close()
            await self._cancel(list(self._idle))
            await self._wait(self._tasks)
            for caller in self._tasks.values():
                caller.abort()  # The app hears of a disconnect, and can clean up.
            await self._wait(self._tasks)
            await self._cancel(self._tasks)

    async def _accept(self, listener: socket.socket) -> None:
        while not self._stopping.is_set():
            try:
                sock, _ = await self._loop.sock_accept(listener)
            except ConnectionError:
                continue
            except OSError as error:  # Usually out of file descriptors.
                if not self._drop_idlest():
                    log.warning("Cannot accept a connection: %s", error)
                await asyncio.sleep(_ACCEPT_PAUSE_SECONDS)
                continue
            if len(self._tasks) < self._limits.max_connections or self._drop_idlest():
                caller = Caller(self._limits.client_timeout)
                task = asyncio.create_task(self._attend(sock, caller))
                self._tasks[task], self._idle[task] = caller, None
            else:
                sock.close()
            await asyncio.sleep(0)  # The task starts, and so will close its socket in any case.

    async def _stop_accepting(self, accepting: asyncio.Task[None], listener: socket.socket) -> None:
        """Cancelling `sock_accept` as a caller arrives would leave that caller's socket open."""
        with contextlib.suppress(NotImplementedError):  # Windows' loop has no readers.
            self._loop.remove_reader(listener)
        await asyncio.sleep(0)  # A socket that is already accepted gets its task.
        await self._cancel([accepting])
        listener.close()

    def _drop_idlest(self) -> bool:
        """Make room, so that callers who say nothing cannot keep out those who do."""
        if task := next(iter(self._idle), None):
            del self._idle[task]
            task.cancel()
        return task is not None

    async def _attend(self, sock: socket.socket, caller: Caller) -> None:
        task = asyncio.current_task()
        assert task
        handshake = self._limits.client_timeout if self._tls else None
        try:
            with contextlib.suppress(OSError):  # The caller left, stalled or failed at TLS.
                await self._loop.connect_accepted_socket(
                    lambda: caller, sock, ssl=self._tls, ssl_handshake_timeout=handshake
                )
                await self._converse(caller, task)
        finally:
            caller.abort()
            del self._tasks[task]
            self._idle.pop(task, None)

    async def _converse(self, caller: Caller, task: asyncio.Task[None]) -> None:
        async def app(*arguments: Any) -> None:
            self._idle.pop(task, None)
            await self._app(*arguments)

        start, patience = b"", self._limits.client_timeout
        while True:
            try:
                async with asyncio.timeout(patience):
                    start = start or await caller.read()
            except TimeoutError:
                return await caller.close(linger=False)
            exchange = Exchange(caller, self._limits)
            await exchange.run(app, start, self._state)
            start, patience = exchange.request.rest, self._limits.idle_timeout
            if not exchange.keep_alive or caller.gone or self._stopping.is_set():
                return await caller.close(linger=bool(start) or not exchange.request.done)
            self._idle[task] = None

    async def _cancel(self, tasks: Collection[asyncio.Task[None]]) -> None:
        for task in tasks:
            task.cancel()
        await self._wait(tasks)

    async def _wait(self, tasks: Collection[asyncio.Task[None]]) -> None:
        if tasks:
            await asyncio.wait(list(tasks), timeout=self._limits.shutdown_timeout)
