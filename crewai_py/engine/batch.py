"""Many runs with one budget: the rows of `kickoff_for_each`, or the cases of an evaluation."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import inspect
import itertools
import time
from collections import Counter
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Iterable,
    Iterator,
    Sequence,
)
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias, overload

from crewai_py._util.checks import expect_callable, expect_count, expect_flag, expect_instance
from crewai_py._util.threads import in_thread
from crewai_py.engine.crew import KickoffOptions
from crewai_py.errors import (
    CrewError,
    JournalError,
    LimitExceeded,
    ModelError,
    RunCancelled,
    RunPaused,
)
from crewai_py.journal.base import Journal
from crewai_py.journal.records import RunInfo
from crewai_py.outputs import CrewOutput, Usage
from crewai_py.run.limits import Limits
from crewai_py.run.listeners import SCREEN
from crewai_py.run.start import Declared, Inputs, RunConfig, RunSettings, open_run
from crewai_py.run.step import Step
from crewai_py.run.waves import side_by_side

_END: Any = object()
_LOG_SECONDS = 10
_CLOCK_SECONDS = 1
_PAGE = 500
Key: TypeAlias = str | Sequence[str] | Callable[[Inputs], Any]
Status = Literal["completed", "failed", "paused", "stopped"]


class BatchOptions(KickoffOptions, total=False):
    """The keywords of `kickoff_for_each`. Row `n` of a batch with `run_id="x"` is the run "x-n"."""

    key: Key | None
    """What tells rows apart: an input's name, several names, or a function of a row's inputs.

    A resumed batch then finds each row's run wherever the row has moved, and a new row gets the
    next free number.
    """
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


@dataclass(frozen=True, slots=True)
class Row:
    index: int
    inputs: Inputs
    status: Status
    """A row is "stopped" when the batch's budget or the account ran out, and it can run again."""
    output: CrewOutput | None = None
    error: CrewError | None = None

    @property
    def raw(self) -> str:
        """Like `value`, it raises the row's error rather than pass for an empty answer."""
        return self._answer().raw

    @property
    def value(self) -> Any:
        return self._answer().value

    def _answer(self) -> CrewOutput:
        if self.output is None:
            raise self.error or CrewError(f"Row {self.index} was stopped before it had an answer.")
        return self.output


@dataclass
class BatchOutput(Sequence[Row]):
    """The rows that were started, in the order of their inputs."""

    rows: list[Row] = field(default_factory=list, repr=False)
    counts: Counter[Status] = field(default_factory=Counter)
    token_usage: Usage = field(default_factory=Usage)
    stopped: CrewError | None = None
    """Why the batch ended before its inputs did."""
    remaining: Any = field(default=(), repr=False, metadata={"live": True})
    """The inputs of stopped and unread rows: an iterator to give to another batch."""
    run_id: str = ""
    """With a journal, give it and all the inputs again to go on with this batch."""

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        return self.rows[index]


class RowJob(Protocol):
    """The work of one row."""

    @property
    def is_completed(self) -> bool:
        """An earlier kickoff has finished it, so it costs nothing."""

    async def run(self) -> Any:
        """Gives the row's output, or raises a `CrewError`."""

    def has_had_effects(self) -> bool:
        """Whether it has started a tool that is not idempotent."""


class RowWork(Protocol):
    """What a batch does for its rows."""

    name: str
    verbose: bool
    declared: Declared | None

    def check_ready(self, step: Step) -> None: ...

    async def begin(
        self, step: Step, journal: Journal | None, stored: AsyncIterator[RunInfo]
    ) -> None:
        """Before the first row. It reads all of `stored`, the runs of earlier kickoffs."""

    def job(self, step: Step, index: int, inputs: Any) -> RowJob:
        """Called for each row in order. Raises a `CrewError` if that row may not run."""

    def note_failure(self, step: Step, row: Row) -> None: ...

    def progress(self, result: BatchOutput) -> str: ...


class Batch:
    def __init__(
        self,
        work: RowWork,
        rows: Iterable[Any] | AsyncIterable[Any],
        config: RunConfig,
        options: BatchOptions,
        verb: str,
    ) -> None:
        """`verb` is the function that the user called, for messages."""
        self._concurrency = options.get("concurrency", 4)
        expect_count(self._concurrency, f"{verb}(concurrency=)", least=1)
        expect_instance(options.get("limits"), Limits, f"{verb}(limits=)")
        expect_callable(options.get("on_row"), f"{verb}(on_row=)")
        for name in ("fail_fast", "keep", "progress"):
            expect_flag(options.get(name, False), f"{verb}({name}=)")
        self._work, self._rows, self._config, self._options = work, rows, config, options
        self._source: Iterator[Inputs] | AsyncIterator[Inputs] | None = None
        self._turn = asyncio.Lock()
        self._indices = itertools.count()
        self._unfinished: dict[int, Inputs] = {}
        self._crash: Exception | None = None
        self._pause: RunPaused | None = None
        self._logged = self._clocked = time.monotonic()
        self._result = BatchOutput()
        self._journal: Journal | None = None
        self._step: Step | None = None

    async def run(self) -> BatchOutput:
        work, result = self._work, self._result
        settings = RunSettings(kind="batch", name=work.name, limits=self._options.get("limits"))
        try:
            async with open_run(
                self._config,
                settings,
                check_ready=work.check_ready,
                partial=self._partial,
                declared=work.declared,
            ) as step:
                self._step, self._budget, result.run_id = step, step.budget, step.context.run_id
                step.update(is_alone=step.context.is_alone and self._concurrency == 1)
                await self._run_rows(step)
        except CrewError as error:
            result.stopped = error
            if not (
                isinstance(error, LimitExceeded) and self._step and error is self._step.stopped
            ):
                raise
        finally:
            if self._step:
                self._finish(self._step)
        return result

    def _partial(self, step: Step) -> BatchOutput:
        self._step, self._result.run_id = step, step.context.run_id
        return self._result

    async def _run_rows(self, step: Step) -> None:
        # Inside a run, the rows are steps of that run. Otherwise each is a run in the journal.
        self._journal = None if step.key else self._config.journal
        await self._work.begin(step, self._journal, self._stored_runs(step))
        workers = [functools.partial(self._take_rows, step)] * self._concurrency
        await side_by_side(step.wave(len(workers)), workers)
        if self._crash:
            raise CrewError(
                f"The batch's inputs or on_row raised {self._crash!r}."
            ) from self._crash
        if step.key and self._pause:  # The run that it is a part of cannot go on without the row.
            raise step.pause(self._pause)
        summary = [f"{count} {status}" for status, count in sorted(self._result.counts.items())]
        if self._result.stopped:
            summary.append("ended early")
        step.content["answer"] = ", ".join(summary)

    async def _stored_runs(self, step: Step) -> AsyncIterator[RunInfo]:
        """Those of earlier kickoffs, a page at a time. What they spent goes into the budget."""
        if self._journal is None:
            return
        read, last = functools.partial(self._journal.runs_async, batch=step.context.run_id), None
        while page := await read(limit=_PAGE, before=last):
            for last in page:
                if self._budget:
                    calls = {"model_calls": last.model_calls, "tool_calls": last.tool_calls}
                    self._budget.carry_over(dataclasses.asdict(last.token_usage) | calls)
                yield last

    async def _take_rows(self, step: Step) -> None:
        while not (self._result.stopped or self._crash):
            async with self._turn:
                inputs = await self._as_caller(step, self._next)
                if inputs is _END:
                    return
                inputs = dict(inputs) if isinstance(inputs, dict) else inputs  # It may be reused.
                index = next(self._indices)
                self._unfinished[index] = inputs
                job = self._job(step, index, inputs)
                if not self._may_start(job):
                    return
            if isinstance(job, CrewError):
                await self._record(step, self._ended_by(job, index, inputs))
            else:
                await self._record(step, await self._row(step, job, index, inputs))

    def _job(self, step: Step, index: int, inputs: Inputs) -> RowJob | CrewError:
        try:
            return self._work.job(step, index, inputs)
        except CrewError as error:
            if error is step.stop_reason():
                raise
            return error

    def _may_start(self, job: RowJob | CrewError) -> bool:
        if not isinstance(job, CrewError) and job.is_completed:
            return True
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
        caller = step.context.caller
        try:
            result = await in_thread(function, caller.submit) if caller else function()
            return await result if inspect.isawaitable(result) else result
        except Exception as error:
            self._crash = self._crash or error
            return _END

    async def _row(self, step: Step, job: RowJob, index: int, inputs: Inputs) -> Row:
        try:
            output = await job.run()
        except BaseException as error:
            # With no journal to go on from, another batch would do its effects again.
            is_final = not step.is_recorded and job.has_had_effects()
            if isinstance(error, CrewError) and error.partial:
                self._result.token_usage += error.partial.token_usage
            if is_final and (cause := step.stop_reason()):
                self._count(step, Row(index, inputs, "failed", error=cause))
            if not isinstance(error, CrewError):
                raise
            step.check()
            if isinstance(error, RunCancelled):
                await self._check_in(step)
            return self._ended_by(error, index, inputs, is_final=is_final)
        self._result.token_usage += output.token_usage
        return Row(index, inputs, "completed", output)

    def _ended_by(
        self, error: CrewError, index: int, inputs: Inputs, *, is_final: bool = False
    ) -> Row:
        if isinstance(error, RunPaused):
            self._pause = error
            return Row(index, inputs, "paused", error=error)
        spent = self._is_spent(error)
        if spent or self._options.get("fail_fast"):
            self._result.stopped = self._result.stopped or error
        return Row(index, inputs, "stopped" if spent and not is_final else "failed", error=error)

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

    def _count(self, step: Step, row: Row) -> None:
        if row.status != "stopped":
            del self._unfinished[row.index]
        if row.status == "failed":
            self._work.note_failure(step, row)
        self._result.counts[row.status] += 1
        if self._options.get("keep", True):
            self._result.rows.append(row)

    async def _record(self, step: Step, row: Row) -> None:
        self._count(step, row)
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
            step.context.logger.warning(
                "The batch stopped early: %s.", type(result.stopped).__name__
            )
        self._show_progress(last=True)

    def _show_progress(self, *, last: bool = False) -> None:
        if not self._options.get("progress", self._work.verbose):
            return
        text = self._work.progress(self._result)
        SCREEN.status(self, None if last else text)
        if last or (not SCREEN.live and time.monotonic() - self._logged > _LOG_SECONDS):
            self._logged = time.monotonic()
            SCREEN.line(text)


async def _chain_async(first: list[Inputs], rest: AsyncIterable[Inputs]) -> AsyncIterator[Inputs]:
    for inputs in first:
        yield inputs
    async for inputs in rest:
        yield inputs
