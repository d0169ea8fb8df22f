"""What a user's function starts in the run: crews, flows, questions and direct model calls.

The function may start them side by side and may catch their errors, out of the run's sight. So:

- A guest's pause lets the guests that are under way finish, and admits no new one.
- When the function raises, its guests are stopped and waited for, as in a wave.
- A failure that the function went on from is recorded, so that a resume takes the same path.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from crewai_py.errors import CrewError, RunCancelled, RunPaused


class SiblingFailed(RunCancelled):
    """Why the rest of a wave stopped. Unlike any other stop, it waits for tools that started."""


class Guest(Protocol):
    key: str
    stopped: CrewError | None


_clock = itertools.count()


class PoolJob:
    """One that a function has submitted to a thread pool."""

    def __init__(self) -> None:
        self.submitted = next(_clock)


pool_job: contextvars.ContextVar[PoolJob | None] = contextvars.ContextVar(
    "crewai_py.pool_job", default=None
)


class _Failure(NamedTuple):
    time: int
    job: PoolJob | None
    record: Callable[[], None]


class Guests:
    def __init__(self) -> None:
        self.pause: RunPaused | None = None
        self.failed: dict[str, BaseException] = {}
        """By the key of the guest."""
        self._unrecorded: dict[_Failure, bool] = {}
        self._running: dict[Guest, concurrent.futures.Future[None]] = {}

    @contextlib.contextmanager
    def visit(self, guest: Guest) -> Iterator[None]:
        guest.stopped = guest.stopped or self.pause
        if not self.pause:
            self.go_on(pool_job.get())
        ended = self._running[guest] = concurrent.futures.Future()
        ended.set_running_or_notify_cancel()  # So that a cancelled wait does not cancel it.
        try:
            yield
        finally:
            del self._running[guest]
            ended.set_result(None)

    def note_failure(self, guest: Guest, error: Exception, record: Callable[[], None]) -> None:
        self.failed[guest.key] = error
        self._unrecorded[_Failure(next(_clock), pool_job.get(), record)] = True

    def go_on(self, job: PoolJob | None = None) -> None:
        """The function has caught the failures so far and gone on, so record them for a replay.

        A `job` that was already queued when another failed does not show that.
        """
        for failure in list(self._unrecorded):
            was_queued = job and job is not failure.job and job.submitted < failure.time
            if not was_queued and self._unrecorded.pop(failure, False):  # Guests are in any thread.
                failure.record()

    async def see_off(self) -> None:
        for guest in list(self._running):
            if not self.pause:
                guest.stopped = guest.stopped or SiblingFailed("The code that started it failed.")
        for ended in list(self._running.values()):
            await asyncio.wrap_future(ended)
