"""Runs steps side by side, and fails fast."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Generic, TypeVar

from crewai_py.errors import RunCancelled, RunPaused
from crewai_py.run.nested import SiblingFailed
from crewai_py.run.step import Step

T = TypeVar("T")


async def side_by_side(
    wave: Step, jobs: Sequence[Callable[[], Awaitable[T]]], workers: int = 0
) -> list[T]:
    """The results of `jobs` in their order, running `workers` at a time (0: all of them).

    The first failure stops the others. Of several, the one declared first is raised. A pause
    stops nothing, and is raised once the rest have finished.
    """
    if len(jobs) == 1:
        return [await jobs[0]()]
    return await wave.run(Pool(wave, jobs, workers).run)


class Pool(Generic[T]):
    def __init__(self, wave: Step, jobs: Sequence[Callable[[], Awaitable[T]]], size: int) -> None:
        self._wave = wave
        self._size = min(size or len(jobs), len(jobs))
        self._waiting = enumerate(jobs)
        self._tasks: list[asyncio.Task[None]] = []
        self._results: dict[int, T] = {}
        self._errors: dict[int, Exception] = {}
        self._pause: RunPaused | None = None

    async def run(self, wave: Step) -> list[T]:
        self._tasks = [asyncio.create_task(self._work(self._waiting)) for _ in range(self._size)]
        await self._join()
        if self._errors:
            raise self._errors[min(self._errors)]
        wave.check()
        if self._pause:
            raise wave.pause(self._pause)
        for task in self._tasks:
            task.result()  # Only a cancellation from inside a job is left to find.
        return [self._results[index] for index in sorted(self._results)]

    async def _join(self) -> None:
        """No worker outlives the wave, even when the wave itself is cancelled."""
        interruption = None
        while not all(task.done() for task in self._tasks):
            try:
                await asyncio.wait(self._tasks)
            except asyncio.CancelledError as error:
                interruption = error
                self._halt(RunCancelled("The run was cancelled."))
        if interruption:
            raise interruption

    async def _work(self, jobs: Iterable[tuple[int, Callable[[], Awaitable[T]]]]) -> None:
        for index, job in jobs:
            try:
                self._results[index] = await job()
            except SiblingFailed:
                pass
            except RunPaused as pause:
                self._pause = pause
            except Exception as error:
                self._errors[index] = error
                if not self._wave.stopped:
                    self._halt(SiblingFailed("Stopped because work beside it failed."))
            if self._wave.stopped:
                return

    def _halt(self, reason: RunCancelled) -> None:
        self._wave.stopped = reason
        for task in self._tasks:
            if task is not asyncio.current_task():
                task.cancel()
