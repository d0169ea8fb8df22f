"""One crew over many rows of inputs."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import inspect
import itertools
import time
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any

from crewai_py._checks import expect, expect_callable, expect_count, expect_instance
from crewai_py._threads import in_thread
from crewai_py.errors import (
    CrewError,
    JournalError,
    LimitExceeded,
    ModelError,
    RunCancelled,
    RunPaused,
)
from crewai_py.journal.base import Journal
from crewai_py.process.batch_output import BatchOutput, Row
from crewai_py.process.casting import Casting
from crewai_py.process.crew_run import CrewRun
from crewai_py.process.stored_rows import is_completed, spent_before
from crewai_py.run.console import SCREEN
from crewai_py.run.launch import Inputs, RunOptions, launch_of
from crewai_py.run.limits import Limits
from crewai_py.run.parallel import side_by_side, wave_step
from crewai_py.run.start import conduct, open_run, set_limits
from crewai_py.run.step import Step

_END: Any = object()
_LOG_SECONDS = 10
_CLOCK_SECONDS = 1


class BatchOptions(RunOptions, total=False):
    """The keywords of `kickoff_for_each`. Row `n` of a batch with `run_id="x"` is the run "x-n"."""

    concurrency: int
    """Rows at once; 4 by default."""
    limits: Limits | None
    """One budget for all the rows. The crew's own `limits` still hold for each."""
    fail_fast: bool
    """Start no new row once one has failed."""
    on_row: Callable[[Row], Any] | None
    """Gets each row as it ends."""
    keep: bool
    """If false, the result holds counts and no rows, so memory stays flat. Use `on_row`."""
    progress: bool
    """Show the counts on standard error. By default the crew's `verbose`."""


class Batch:
    def __init__(
        self,
        casting: Casting,
        rows: Iterable[Inputs] | AsyncIterable[Inputs],
        options: BatchOptions,
    ) -> None:
        own = BatchOptions.__optional_keys__ - RunOptions.__optional_keys__
        self._launch = launch_of({}, options, casting.crew, own)
        many = isinstance(rows, Iterable | AsyncIterable) and not isinstance(rows, str | Mapping)
        expect(many, "kickoff_for_each()", "a list or other iterable of dicts", rows)
        self._concurrency = options.get("concurrency", 4)
        expect_count(self._concurrency, "kickoff_for_each(concurrency=)", least=1)
        expect_instance(options.get("limits"), Limits, "kickoff_for_each(limits=)")
        expect_callable(options.get("on_row"), "kickoff_for_each(on_row=)")
        self._casting, self._options, self._rows = casting, options, rows
        self._source: Iterator[Inputs] | AsyncIterator[Inputs] | None = None
        self._turn = asyncio.Lock()
        self._indices = itertools.count()
        self._unfinished: dict[int, Inputs] = {}
        self._crash: Exception | None = None
        self._pause: RunPaused | None = None
        self._logged = self._clocked = time.monotonic()
        self._result = BatchOutput()
        self._journal: Journal | None = None

    async def run(self) -> BatchOutput:
        step = open_run(self._launch, self._casting.crew.name, "batch", self._casting.identity)
        self._result.run_id = step.scope.run_id
        self._budget = set_limits(step, self._options.get("limits"))
        self._casting.check_ready(step, self._launch)
        step.rescope(alone=step.scope.alone and self._concurrency == 1)
        try:
            await conduct(step, self._launch, self._work, lambda: self._result)
        except CrewError as error:
            self._result.stopped = error
            if not isinstance(error, LimitExceeded) or error is not step.stopped:
                raise
        finally:
            self._finish(step)
        return self._result

    async def _work(self, step: Step) -> None:
        # Inside a run, the rows are steps of that run. Otherwise each is a run in the journal.
        self._journal = None if step.key else self._launch.store
        if self._journal and self._budget:
            async for spent in spent_before(self._journal, step):
                self._budget.carry_over(spent)
        lanes = [functools.partial(self._lane, step)] * self._concurrency
        await side_by_side(wave_step(step, len(lanes)), lanes)
        if self._crash:
            raise CrewError(
                f"The batch's inputs or on_row raised {self._crash!r}."
            ) from self._crash
        if step.key and self._pause:  # The run that it is a part of cannot go on without the row.
            raise step.pause(self._pause)
        summary = [f"{count} {status}" for status, count in sorted(self._result.counts.items())]
        step.content["answer"] = ", ".join(summary + ["ended early"] * bool(self._result.stopped))

    async def _lane(self, step: Step) -> None:
        while not (self._result.stopped or self._crash):
            async with self._turn:
                inputs = await self._as_caller(step, self._next)
                if inputs is _END:
                    return
                inputs = dict(inputs) if isinstance(inputs, dict) else inputs  # It may be reused.
                index = next(self._indices)
                self._unfinished[index] = inputs
                run_id = f"{step.scope.run_id}-{index}"
                # In order: once rows have shifted, the last would look new and be done twice.
                if not await self._may_start(step, run_id, inputs):
                    return
            await self._record(step, await self._row(step, run_id, index, inputs))

    async def _may_start(self, step: Step, run_id: str, inputs: Inputs) -> bool:
        if self._journal and await is_completed(self._journal, step, run_id, inputs):
            return True  # It costs nothing.
        if self._budget and not self._result.stopped:
            self._result.stopped = self._budget.refusal()
        return not self._result.stopped

    def _next(self) -> Any:
        if self._source is None:
            self._source = (
                aiter(self._rows) if isinstance(self._rows, AsyncIterable) else iter(self._rows)
            )
        if isinstance(self._source, AsyncIterator):
            return anext(self._source, _END)
        return next(self._source, _END)

    async def _as_caller(self, step: Step, function: Callable[[], Any]) -> Any:
        """On the thread that started the batch, whose cursor or file the function may be using."""
        caller = step.scope.caller
        try:
            result = await in_thread(function, caller.submit) if caller else function()
            return await result if inspect.isawaitable(result) else result
        except Exception as error:
            self._crash = self._crash or error
            return _END

    async def _row(self, step: Step, run_id: str, index: int, inputs: Inputs) -> Row:
        try:
            launch = launch_of(inputs, RunOptions(run_id=run_id, journal=self._journal))
            launch = dataclasses.replace(launch, batch=step, part_of=step.scope.run_id)
            output = await CrewRun(self._casting, launch).run()
        except CrewError as error:
            if error.partial:
                self._result.token_usage += error.partial.token_usage
            step.check()
            if isinstance(error, RunCancelled):
                await self._check_in(step)
            if isinstance(error, RunPaused):
                self._pause = error
                return Row(index, inputs, "paused", error=error)
            spent = self._is_spent(error)
            if spent or self._options.get("fail_fast"):
                self._result.stopped = self._result.stopped or error
            return Row(index, inputs, "stopped" if spent else "failed", error=error)
        self._result.token_usage += output.token_usage
        return Row(index, inputs, "completed", output)

    async def _check_in(self, step: Step) -> None:
        """Store the time that the batch has used. Raises if it was cancelled in the journal."""
        self._clocked = time.monotonic()
        if self._journal:
            await step.write({"type": "status", "status": "running"})

    def _is_spent(self, error: CrewError) -> bool:
        """Whether every later row would meet the same end."""
        if isinstance(error, ModelError):
            return error.reason in ("quota", "auth", "not_found")
        if isinstance(error, JournalError):
            return True
        if not (self._budget and isinstance(error, LimitExceeded)):
            return False
        refusals = map(self._budget.refusal, ("model_calls", "tool_calls"))
        return any(refusal and refusal.limit == error.limit for refusal in refusals)

    async def _record(self, step: Step, row: Row) -> None:
        if row.status != "stopped":
            del self._unfinished[row.index]
        if row.status == "failed":
            step.scope.logger.warning("Row %d failed with %s.", row.index, type(row.error).__name__)
        self._result.counts[row.status] += 1
        if self._options.get("keep", True):
            self._result.rows.append(row)
        self._show_progress()
        if on_row := self._options.get("on_row"):
            async with self._turn:
                await self._as_caller(step, functools.partial(on_row, row))
        if step.seconds_left() and time.monotonic() - self._clocked > _CLOCK_SECONDS:
            await self._check_in(step)

    def _finish(self, step: Step) -> None:
        result = self._result
        result.rows.sort(key=lambda row: row.index)
        unfinished = [self._unfinished[index] for index in sorted(self._unfinished)]
        unread = self._rows if self._source is None else self._source
        if isinstance(unread, AsyncIterable):
            result.remaining = _chain_async(unfinished, unread)
        else:
            result.remaining = itertools.chain(unfinished, unread)
        if result.stopped:
            step.scope.logger.warning("The batch stopped early: %s.", type(result.stopped).__name__)
        self._show_progress(last=True)

    def _show_progress(self, *, last: bool = False) -> None:
        if not self._options.get("progress", self._casting.crew.verbose):
            return
        counts, usage = self._result.counts, self._result.token_usage
        total = f"/{len(self._rows)}" if isinstance(self._rows, Sequence) else ""
        text = f"{counts['completed']}{total} rows done, {counts['failed']} failed"
        text += f", {usage.total_tokens:,} tokens"
        SCREEN.status(self, None if last else text)
        if last or (not SCREEN.live and time.monotonic() - self._logged > _LOG_SECONDS):
            self._logged = time.monotonic()
            SCREEN.line(text)


async def _chain_async(first: list[Inputs], rest: AsyncIterable[Inputs]) -> AsyncIterator[Inputs]:
    for inputs in first:
        yield inputs
    async for inputs in rest:
        yield inputs
