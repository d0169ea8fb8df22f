"""Runs steps side by side, and fails fast."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, Generic, TypeVar

from crewai_py.errors import RunCancelled, RunPaused
from crewai_py.run.guests import SiblingFailed
from crewai_py.run.step import Step

T = TypeVar("T")

_CLEANUP_SECONDS = 0.25  # For an abandoned async tool to run its `finally` blocks.


def wave_step(parent: Step, size: int, workers: int = 0) -> Step:
    """The step under which to make the steps of `size` pieces of work."""
    if size == 1:
        return parent
    wave = parent.child("wave", alone=parent.scope.alone and workers == 1)
    wave.attrs["size"] = size
    return wave


async def side_by_side(
    wave: Step, jobs: Sequence[Callable[[], Awaitable[T]]], workers: int = 0
) -> list[T]:
    """The results of `jobs` in their order, running `workers` at a time (0: all of them).

    The first failure stops the others. Of several, the one declared first is raised. A pause
    stops nothing, and is raised once the rest have finished.
    """
    if len(jobs) == 1:
        return [await jobs[0]()]
    return await wave.gate(_Pool(wave, jobs, workers).run)


class _Pool(Generic[T]):
    def __init__(self, wave: Step, jobs: Sequence[Callable[[], Awaitable[T]]], size: int) -> None:
        self._wave = wave
        self._size = min(size or len(jobs), len(jobs))
        self._waiting = enumerate(jobs)
        self._tasks: list[asyncio.Task[None]] = []
        self._results: dict[int, T] = {}
        self._errors: dict[int, Exception] = {}
        self._pause: RunPaused | None = None

    async def run(self, wave: Step) -> list[T]:
        self._tasks = [asyncio.create_task(self._work()) for _ in range(self._size)]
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

    async def _work(self) -> None:
        for index, job in self._waiting:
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


def is_waited_for(step: Step) -> bool:
    return any(isinstance(each.stopped, SiblingFailed) for each in step.lineage())


async def outlasting_siblings(
    step: Step, work: Coroutine[Any, Any, T], *, in_thread: bool = False
) -> T:
    """Await a tool. A failure beside it lets it finish; any other interruption abandons it."""
    if in_thread and step.scope.alone:  # No sibling can fail, and the wait cannot resist a cancel.
        try:
            return await work
        except asyncio.CancelledError:
            _abandon(step)
            raise
    running = asyncio.create_task(work)
    try:
        try:
            await asyncio.wait([running])
        except asyncio.CancelledError:
            if not is_waited_for(step):
                raise
            if task := asyncio.current_task():
                task.uncancel()  # The wave's latch stops this task at its next gate instead.
            await asyncio.wait([running])
    except asyncio.CancelledError:
        _abandon(step)
        running.cancel()
        running.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.wait([running], timeout=_CLEANUP_SECONDS)
        raise
    return running.result()


def _abandon(step: Step) -> None:
    step.stop(step.stop_reason() or RunCancelled("The run was cancelled."))
