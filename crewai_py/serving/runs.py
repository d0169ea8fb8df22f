"""Manages the runs that an app's callers start, in one way for every protocol.

A `RunPool` knows which runs this process is working on. `attempt` runs one until it ends or has to
wait, and gives an `Outcome` for the protocol to put in its own words.

Invariants:

- A pool checks for room and adds a run with no `await` in between. So its limits hold, and an
  owner's id has at most one run. The run leaves with its task, even one that never began.
- Runs are found by owner and id, so no caller can join or cancel another's.
- Cancelling a run's token or task only stops this process's work on it. In a journal the run can
  still be resumed, unless it is cancelled there too.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from crewai_py._util.trace_context import continue_trace
from crewai_py.engine.recall import private_memory
from crewai_py.errors import (
    ConfigError,
    CrewError,
    JournalError,
    ModelError,
    RunDiverged,
    RunNotFound,
    RunPaused,
    ToolError,
    log_error,
    public_description,
    public_message,
)
from crewai_py.journal.base import Journal
from crewai_py.journal.claims import arrival
from crewai_py.journal.decisions import Pending
from crewai_py.journal.records import Entry
from crewai_py.run.cancel import CancelToken
from crewai_py.run.events import Event
from crewai_py.run.resume import RecordedStep
from crewai_py.run.start import Inputs, OnEvent, RunOptions, as_listeners
from crewai_py.run.step import Step, listening
from crewai_py.serving import log
from crewai_py.serving.targets import Target, TargetResult

R = TypeVar("R", bound="ServedRun")

FIRST_DELAY = 2.0

_CANCEL_SECONDS = 5  # At a shutdown, for cancelled runs to clean up and report.
_CANCELLED = "The run was cancelled."
_MISCONFIGURED = ("auth", "quota", "not_found", "unreachable")


class ServedRun:
    """A run that this process is working on. A protocol may subclass it to keep more."""

    task: asyncio.Task[Any]
    """Set by the pool."""

    def __init__(self, owner: str | None, id: str) -> None:
        self.owner, self.id, self.token = owner, id, CancelToken()


class NoRoom(Exception):
    """A pool takes no new run just now."""

    def __init__(self, reason: Literal["closed", "limit_per_owner", "limit"]) -> None:
        super().__init__(reason)
        self.reason = reason


class RunPool(Generic[R]):
    """The runs that one app is working on."""

    def __init__(self, limit: int, limit_per_owner: int | None = None) -> None:
        self.limit, self.limit_per_owner = limit, limit_per_owner
        self.is_closed = False
        self._runs: dict[tuple[str | None, str], R] = {}
        self._counts: Counter[str | None] = Counter()

    @property
    def is_full(self) -> bool:
        return len(self._runs) >= self.limit

    def get(self, owner: str | None, id: str) -> R | None:
        return self._runs.get((owner, id))

    def start(self, run: R, work: Callable[[R], Coroutine[Any, Any, Any]]) -> R:
        """Do `work(run)` in a task of its own, which outlives its caller. Raises `NoRoom`.

        If a run with that id is under way, this starts nothing and gives that run.
        """
        if running := self.get(run.owner, run.id):
            return running
        self._add(run)
        run.task = asyncio.create_task(work(run))
        run.task.add_done_callback(lambda _: self._remove(run))
        return run

    @contextlib.contextmanager
    def running(self, run: R) -> Iterator[R]:
        """As `start`, for a run with a new id that the current task does in this block."""
        task = asyncio.current_task()
        assert task and not self.get(run.owner, run.id)
        self._add(run)
        run.task = task
        try:
            yield run
        finally:
            self._remove(run)

    def cancel(self, owner: str | None, id: str, reason: str = _CANCELLED) -> R | None:
        """Have that run raise `RunCancelled`, if it is here."""
        if run := self.get(owner, id):
            run.token.cancel(reason)
        return run

    async def drain(self, seconds: float, reason: str = _CANCELLED) -> None:
        """Take no more runs. Those that do not end in `seconds` are cancelled, and waited for."""
        self.is_closed = True
        await self._wait(seconds)
        for run in self._runs.values():
            run.token.cancel(reason)
        await self._wait(_CANCEL_SECONDS)

    def abort(self) -> list[R]:
        """Cancel the task of every run that is left, and give those runs."""
        return [run for run in self._runs.values() if run.task.cancel()]

    def _add(self, run: R) -> None:
        if self.is_closed:
            raise NoRoom("closed")
        if self.limit_per_owner and self._counts[run.owner] >= self.limit_per_owner:
            raise NoRoom("limit_per_owner")
        if self.is_full:
            raise NoRoom("limit")
        self._runs[run.owner, run.id] = run
        self._counts[run.owner] += 1

    def _remove(self, run: R) -> None:
        del self._runs[run.owner, run.id]
        self._counts[run.owner] -= 1
        if not self._counts[run.owner]:
            del self._counts[run.owner]

    async def _wait(self, seconds: float) -> None:
        if self._runs:
            await asyncio.wait([run.task for run in self._runs.values()], timeout=seconds)


# One attempt at a run, and its outcomes


async def attempt(
    target: Target,
    inputs: Inputs,
    *,
    run_id: str,
    owner: str | None,
    resumed: bool,
    may_stall: bool = True,
    cancel: CancelToken | None = None,
    listeners: Sequence[OnEvent] = (),
    trace: Mapping[str, Any] | None = None,
    is_local: bool = False,
) -> Outcome:
    """Start or resume a run for a caller. Only the cancelling of the task is raised.

    The run joins the trace in `trace`, or else that of the HTTP request. Its memories are its
    own, unless it has an owner or `is_local` says that the caller started this process.
    """
    requests: dict[str, NotedRequest] = {}

    def note_request(event: Event, step: Step) -> None:
        pending = step.span.details.get("waits_for") if event.type == "decision_paused" else None
        if pending and isinstance(step, RecordedStep) and step.journal:
            requests[pending.id] = NotedRequest(pending, step.journal)

    on_event = [*as_listeners(target.options.get("on_event"), "kickoff"), *listeners]
    own: RunOptions = {"run_id": run_id, "owner": owner, "cancel": cancel, "on_event": on_event}
    memory = contextlib.nullcontext() if is_local else private_memory()
    try:
        with continue_trace(trace or {}), memory, listening(note_request):
            return Completed(await target.run(inputs, target.options | own))
    except Exception as error:
        if not target.journal:  # Nothing could resume it.
            return Failed(error)
        if isinstance(error, RunPaused) and error.run_id == run_id:
            return Paused(error, requests)
        return failure_of(error, resumed=resumed) if may_stall else Failed(error)


def failure_of(error: BaseException, *, resumed: bool) -> Failed | Stalled:
    """What `error` means for a run in a journal.

    On a misconfigured server a new run fails: its caller is there, and can send it again.
    """
    if isinstance(error, ModelError):
        is_misconfigured = error.reason in _MISCONFIGURED
    else:
        is_misconfigured = isinstance(error, RunDiverged | ConfigError)
    if isinstance(error, JournalError) or (resumed and is_misconfigured):
        return Stalled(error)
    return Failed(error)


@dataclass(frozen=True)
class Completed:
    result: TargetResult


@dataclass(frozen=True)
class Paused:
    error: RunPaused
    requests: Mapping[str, NotedRequest]
    """By id."""


@dataclass(frozen=True)
class Failed:
    """Also a run that was cancelled (`RunCancelled`), or that another worker has (`RunBusy`)."""

    error: BaseException

    def message(self, *, in_full: bool = False, logged_as: str = "") -> str:
        """What the caller is told. `in_full` is for one who may know all about the server, and
        `logged_as` is the id by which the log names the run."""
        message = public_message(self.error, trusted=in_full)
        if isinstance(self.error, ToolError):
            return message
        told = f"The run failed with {public_description(self.error, trusted=in_full)}"
        where = f", under the run id {logged_as}" if logged_as else ""
        return told if message else f"{told}. The server's log has the cause{where}."

    def log(self, subject: str, logger: logging.Logger = log, level: int = logging.ERROR) -> None:
        log_error(logger, f"{subject} failed.", self.error, level)


@dataclass(frozen=True)
class Stalled:
    """The fault is the server's, so the run stays open, says why, and is tried again."""

    error: BaseException

    def message(self, *, in_full: bool = False) -> str:
        cause = public_description(self.error, trusted=in_full).removesuffix(".")
        return f"The run is held up by {cause}. It can go on once the server is put right."

    def log(self, subject: str, logger: logging.Logger = log, level: int = logging.ERROR) -> None:
        log_error(logger, f"{subject} is held up.", self.error, level)


Outcome = Completed | Paused | Failed | Stalled


class NotedRequest(NamedTuple):
    """A request that a served run has paused for, and where it is decided.

    A flow or a tool may kick off a run of its own, with another id or even another journal. When
    that one pauses, so does the served run, whose entries then hold no request. Only the run as it
    happens can say where the request is.
    """

    pending: Pending
    journal: Journal

    async def is_open(self) -> bool:
        with contextlib.suppress(RunNotFound):
            run = await self.journal.run_async(self.pending.run_id)
            return any(each.id == self.pending.id for each in run.pending)
        return False


# After a stall or a cancel


def delay_after(tries: int) -> float:
    """A try may pay for a model call, so the delay keeps doubling. A new process tries at once."""
    return FIRST_DELAY * 2.0 ** min(tries - 1, 30)


async def reopen(journal: Journal, run_id: str, owner: str | None) -> None:
    """Have a run that a stall has failed count as interrupted, so that the next process goes on."""
    with contextlib.suppress(CrewError):
        if (await journal.run_async(run_id)).status == "failed":
            claim = await arrival(journal._claim(run_id, owner=owner, first=None))
            await asyncio.wrap_future(claim.release())


def cancel_notice(entries: Iterable[Entry]) -> str:
    """What a caller who cancels a run must know: its tools may have acted already."""
    started: dict[str, str] = {}
    ended: list[str] = []
    for each in entries:
        if each.type == "intent":
            started[each.step] = each.data["name"]
        elif each.type == "withdrawn":
            started.pop(each.step, None)
        elif each.type == "finished" and each.step in started:
            ended.append(started.pop(each.step))
    told = [_CANCELLED]
    for name in dict.fromkeys(started.values()):
        told.append(f"The tool {name} had started, and may have done its work.")
    if ended:
        told.append(f"These tools had run, which is not undone: {', '.join(dict.fromkeys(ended))}.")
    return " ".join(told)
