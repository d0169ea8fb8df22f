"""ASGI's lifespan protocol: the host's side, and the early warning that the protocol lacks."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from crewai_py.errors import CrewError
from crewai_py.net.host_exchange import ASGIApp, Event, log

_CLOSING = "crewai_py.closing"


@contextlib.asynccontextmanager
async def lifespan(
    app: ASGIApp, state: dict[str, Any], closing: list[Callable[[], None]]
) -> AsyncIterator[None]:
    """The app may add to `closing`, for the host to call before it waits for requests."""
    to_app: asyncio.Queue[Event] = asyncio.Queue()
    from_app: asyncio.Queue[Event] = asyncio.Queue()

    async def run() -> None:
        scope = {"type": "lifespan", "asgi": {"version": "3.0"}, "state": state}
        scope["extensions"] = {_CLOSING: closing}
        try:
            await app(scope, to_app.get, from_app.put)
        except Exception:  # By the specification, this is how an app says that it has none.
            log.debug("The app left the lifespan protocol.", exc_info=True)
        for _ in range(2):  # Nobody must wait for an answer to either question.
            from_app.put_nowait({"type": ""})

    async def failure_of(stage: str) -> str | None:
        to_app.put_nowait({"type": f"lifespan.{stage}"})
        answer = await from_app.get()
        return answer.get("message", "") if answer["type"].endswith(".failed") else None

    task = asyncio.create_task(run())
    try:
        if (message := await failure_of("startup")) is not None:
            raise CrewError(f"The app failed to start. {message}")
        yield
        if (message := await failure_of("shutdown")) is not None:
            log.error("The app failed to shut down. %s", message)
    finally:
        task.cancel()


@contextlib.contextmanager
def on_closing(scope: Event, close: Callable[[], None] | None) -> Iterator[None]:
    """Call `close` when the server begins to stop.

    A server waits for open streams before it ends the lifespan, and uvicorn waits for ever. So
    under a server other than ours, this listens in on the signals that the server handles.
    """
    loop, ours = asyncio.get_running_loop(), (scope.get("extensions") or {}).get(_CLOSING)

    def listen_in(number: int, handler: Callable[..., Any]) -> None:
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
                    listen_in(number, handler)
        yield
