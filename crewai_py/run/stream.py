"""A run as a stream of events."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any, Generic, Self, TypeVar

from crewai_py._util.checks import expect_flag
from crewai_py._util.frozen import changed
from crewai_py._util.threads import nesting
from crewai_py.errors import (
    ConfigError,
    RunCancelled,
    RunPaused,
    is_public,
    log_error,
    public_description,
    public_message,
)
from crewai_py.outputs import RunOutput
from crewai_py.run.blocking import BlockingCall
from crewai_py.run.events import Event, EventQueue
from crewai_py.run.step import LOGGER

R = TypeVar("R", bound=RunOutput)

BUFFER_EVENTS = 256


class RunStream(Generic[R]):
    """Read it with `for` or `async for`, once. The run starts at the first read.

    The last event is "result", "paused" or "error"; reading never raises the run's error.
    Closing the stream, leaving its `with` block or dropping it cancels the run.
    """

    def __init__(self, run: Callable[[EventQueue], Awaitable[R]], hold: bool | None) -> None:
        expect_flag(hold, "hold=", optional=True)
        # The readers know the channel but not this object, so that dropping it closes them.
        self._channel = _Channel(run, hold)
        self._reader: Generator[Event, None, None] | None = None
        self._async_reader: AsyncGenerator[Event, None] | None = None

    @property
    def result(self) -> R:
        """The run's output, once the stream has ended. Raises the error that ended the run."""
        outcome = self._channel.outcome
        if outcome is None:
            raise ConfigError("The run has no result yet. Read the stream to its end first.")
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        self._reader = self._reader or self._channel.read()
        return next(self._reader)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        self._async_reader = self._async_reader or self._channel.read_async()
        return await anext(self._async_reader)

    def close(self) -> None:
        """Cancel the run. Any thread may call it."""
        self._channel.cancel()
        if self._reader:
            with contextlib.suppress(ValueError):  # Another thread is reading, and will finish.
                self._reader.close()

    async def aclose(self) -> None:
        self._channel.cancel()
        if self._async_reader:
            with contextlib.suppress(RuntimeError):  # Another task is reading, and will finish.
                await self._async_reader.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()


class _Channel(Generic[R]):
    """The `EventQueue`: a bounded buffer from a run, which may span threads, to one reader."""

    def __init__(self, run: Callable[[EventQueue], Awaitable[R]], hold: bool | None) -> None:
        self.hold = hold
        self.outcome: R | Exception | None = None
        self._run = run
        self._events: deque[Event] = deque()
        self._lock = threading.Lock()
        self._writers: list[concurrent.futures.Future[None]] = []
        self._wake_reader: Callable[[], Any] = lambda: None
        self._woken = False
        self._task: asyncio.Task[Any] | None = None
        self._run_id = ""

    def put(self, event: Event) -> None:
        self._run_id = event.run_id
        self._events.append(changed(event, content=None) if event.content else event)
        if not self._woken:  # Once for a burst: a wake-up costs more than a token does.
            self._woken = True
            self._wake_reader()

    async def room(self) -> None:
        with self._lock:
            if len(self._events) < BUFFER_EVENTS:
                return
            waiter: concurrent.futures.Future[None] = concurrent.futures.Future()
            self._writers.append(waiter)
        await asyncio.wrap_future(waiter)

    def cancel(self) -> None:
        self.outcome = self.outcome if self.outcome is not None else _closed()
        if self._task:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    def read(self) -> Generator[Event, None, None]:
        with contextlib.closing(BlockingCall(self._produce())) as call:
            self._wake_reader = lambda: call.submit(lambda: None)
            for _ in call.serve():
                yield from self._take()

    async def read_async(self) -> AsyncGenerator[Event, None]:
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        self._wake_reader = lambda: loop.is_closed() or loop.call_soon_threadsafe(ready.set)
        task = asyncio.create_task(self._produce())
        task.add_done_callback(lambda _: ready.set())
        try:
            while self._events or not task.done():
                await ready.wait()
                ready.clear()
                for event in self._take():
                    yield event
        finally:
            task.cancel()
            await asyncio.wait([task])

    def _take(self) -> Generator[Event, None, None]:
        self._woken = False
        while self._events:
            with self._lock:
                event = self._events.popleft()
                if len(self._events) <= BUFFER_EVENTS // 2:
                    while self._writers:
                        with contextlib.suppress(concurrent.futures.InvalidStateError):
                            self._writers.pop().set_result(None)
            yield event

    async def _produce(self) -> None:
        # The run may hold a connection until its reader goes on, and the reader may need one.
        nesting.set(nesting.get() + 1)
        self._task = asyncio.current_task()
        try:
            if self.outcome is None:
                self.outcome = await self._run(self)
        except asyncio.CancelledError:
            self.outcome = _closed()
        except Exception as error:
            self.outcome = error
        self._task = None
        self.put(self._last_event())

    def _last_event(self) -> Event:
        common: dict[str, Any] = {"run_id": self._run_id, "time": time.time()}
        if isinstance(self.outcome, RunOutput):
            return Event(type="result", output=self.outcome, **common)
        if isinstance(self.outcome, RunPaused):
            return Event(type="paused", pending=self.outcome.pending, **common)
        assert self.outcome is not None
        text = public_message(self.outcome) if is_public(self.outcome) else ""
        if not text:  # The event may go to a browser.
            text = f"The run failed with {public_description(self.outcome)}. The log has the cause."
            log_error(LOGGER, "A streamed run failed.", self.outcome, run_id=self._run_id)
        return Event(type="error", error=type(self.outcome).__name__, text=text, **common)


def _closed() -> RunCancelled:
    return RunCancelled("The stream was closed before the run ended.")
