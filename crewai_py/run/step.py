"""A run is a tree of steps, and each step passes through one gate.

The gate checks for a stop, counts the step against the limits, consults the journal and tells the
listeners. This file has the gate, and what it does in a run with no journal. A run with one has the
`RecordedStep` of `resume.py`, which overrides `_admit`, `_finish` and all under "The journal".

Invariants:

- A key is the path in the structure: kind, name and occurrence within the parent. Steps that
  will run side by side are made first, in declared order, so no key depends on timing.
- A step writes what it does and finds into its `Span`, and results are read off that tree.
- A stop is a latch. It holds for the step and all below it, and catching the error does not
  clear it: the next gate raises it again.
- A crew nested in a tool works on another thread and loop, so all of this is thread-safe.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import field
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, Self, TypeAlias, TypeVar

from crewai_py._util.frozen import changed, frozen
from crewai_py._util.json import Json
from crewai_py.errors import (
    CrewError,
    LimitExceeded,
    RunPaused,
    described,
    is_public,
    log_error,
    message_of,
    public_message,
)
from crewai_py.outputs import Finding, RunOutput, Span, TaskOutput, Usage
from crewai_py.run.blocking import BlockingCall, Origin
from crewai_py.run.nested import AgentTools, Identity, NestedRuns

if TYPE_CHECKING:
    from crewai_py.journal.decisions import Pending
    from crewai_py.run.events import Event, EventQueue, StepKind
    from crewai_py.run.limits import Budget, RateLimit

T = TypeVar("T")
R = TypeVar("R", bound=RunOutput)
Listener: TypeAlias = "Callable[[Event, Step], None]"

LOGGER = logging.getLogger("crewai_py")
GROUPS = ("stage", "wave")
"""Regrouping tasks must not change their keys, so these kinds add nothing to the path."""

_RUNS = ("kickoff", "flow", "batch")
_COUNTERS = {"llm_call": "model_calls", "tool": "tool_calls"}
# The results of other kinds are in `content`, or may be any object of the user's.
_PLAIN_RESULTS = ("llm_call", "tool", "check", "decision", "condition")
_ESCAPES = str.maketrans({"%": "%25", "/": "%2F", "#": "%23"})

block_listeners = contextvars.ContextVar[tuple[Listener, ...]]("crewai_py.listeners", default=())
"""They hear every run that starts inside a `with listening(...)` block."""


@frozen(eq=False)
class StepContext:
    """What a step inherits from its parent."""

    run_id: str
    owner: str | None = None
    deps: Any = None
    inputs: Mapping[str, Any] = field(default_factory=dict)
    nonce: str = ""
    """Random for each run, so that a fork shares no idempotency key or request with its source."""
    part_of: str | None = None
    """The batch or the conversation that the journal lists this run under."""
    conversation: Callable[[], Sequence[Any]] | None = None
    """In a run that answers a message, reads the messages before that one. It may block."""
    read_files: Callable[[], Sequence[str]] = tuple
    """For a check: gives the texts of the files that the task has had. It may block."""
    llm: Any = None
    """The model that the kickoff was given, in place of its agents' own."""
    stage: str = ""
    task: str = ""
    agent: str = ""
    earlier: Sequence[TaskOutput] = ()
    """The outputs committed before this wave."""
    state: Mapping[str, Any] = field(default_factory=dict)
    """What the task's tools have kept, as of the calls before this wave. It is never edited."""
    budgets: tuple[Budget, ...] = ()
    """Outermost first."""
    rate_limits: tuple[RateLimit, ...] = ()
    saves_memories: bool = True
    can_pause: bool = False
    is_read_only: bool = False
    """The run had finished before, so nothing may be done anew."""
    reviewer: Callable[..., Any] | None = None
    decision_timeout: float | None = None
    listeners: tuple[Listener, ...] = ()
    logger: logging.Logger = LOGGER
    queue: EventQueue | None = None
    """In a streamed run."""
    is_checked: bool = False
    """What is written here leads to an answer that a check may reject."""
    caller: BlockingCall[Any] | None = None
    is_alone: bool = True
    """Nothing runs beside it and nothing may interrupt it, so `caller` can run its functions."""


@frozen
class Serializer(Generic[T]):
    """How a step's result goes into the journal, as JSON, and comes back."""

    store: Callable[[T], Any]
    load: Callable[[Any], T]
    is_effect: bool = False
    """The step reaches outside the program, so even a test's replay must not do it again."""
    is_automatic: bool = True
    """If false, only what is passed to `commit` is stored; otherwise the step runs again."""


PLAIN: Serializer[Any] = Serializer(lambda value: value, lambda stored: stored)
PLAIN_EFFECT = changed(PLAIN, is_effect=True)


class EarlierCall(NamedTuple):
    asked_approval: bool = False
    started_tool: bool = False
    was_refused: bool = False
    """The model was told that the call did not run."""
    was_acted_on: bool = False
    """A tool was started or a person asked, so the call may no longer change."""
    asked_ahead: str = ""
    """The digest of what a person was asked to approve before the call's turn had come."""


_NO_EARLIER_CALL = EarlierCall()


class Step:
    ending: Literal["completed", "failed", "skipped"] = "completed"
    """Work whose result is a failure sets it, as when a tool has raised."""
    result: Any = None
    has_ended = False
    is_restored = False
    """Its result came from the journal, so it has no work to do."""
    stopped: CrewError | None = None
    budget: Budget | None = None
    """The one that this step has set."""
    usage: Usage | None = None
    prompt: Sequence[str] = ()
    """What a model is told that no other entry of the journal holds."""
    request: Pending | None = None
    """What a decision asks of a person."""
    nested_runs: NestedRuns | None = None
    """While a function of the user's runs in this step."""
    origin: Origin | None = None
    """In a recorded run, where that function runs; or, with none, where the step was started."""

    _serializer: Serializer[Any] | None = None
    _deadline: tuple[float, LimitExceeded] | None = None
    _interrupter: _Interrupter | None = None
    _started_among: NestedRuns | None = None
    _messages: Sequence[object] | None = None
    _messages_before: Sequence[object] = ()
    _latest_call: tuple[Span | None, Sequence[object]] = None, ()
    """Of its children, the one that last sent messages to a model, and those messages."""

    def __init__(
        self, context: StepContext, kind: StepKind, name: str, key: str, parent: Self | None = None
    ) -> None:
        """With an empty `key` it is the root of a run. The root of a batch's row has a parent."""
        self.context, self.kind, self.name, self.key, self.parent = context, kind, name, key, parent
        self.prefix = key
        """Of its children's keys."""
        self.span = span = Span(kind, name, key, context.agent)
        self.attrs, self.content = span.attrs, span.content
        self._numbers: dict[str, Iterator[int]] = {}
        self._latest: dict[str, int] = {}
        self._on_stop: list[Callable[[], None]] = []
        if parent and key:
            span.found_before = len(parent.span.found)
            parent.span.children.append(span)

    # The gate

    async def run(
        self, work: Callable[[Step], Awaitable[T]], serializer: Serializer[T] | None = None
    ) -> T:
        """Take `work` through the gate, and return its result or the one that was recorded."""
        async with self.gate(serializer):
            if not self.is_restored:
                self.result = await work(self)
        result: T = self.result
        return result

    def gate(self, serializer: Serializer[Any] | None = None) -> Self:
        """For `async with`. Unless the step `is_restored`, the block works and sets `result`.

        With no `serializer` nothing is recorded: a resume runs the block again, and the steps
        inside it are restored.
        """
        self._serializer = serializer
        return self

    async def __aenter__(self) -> None:
        if self.parent and (siblings := self.parent.nested_runs):
            self._started_among = siblings
            siblings.enter(self)
        try:
            if self.context.queue:
                await self.context.queue.room()
            self.check()
            await self._admit()
            if self.is_restored:
                return
            self.span.status, self.span.start = "running", time.perf_counter()
            if self.context.listeners:
                self.emit(f"{self.kind}_started")
            # A whole run may be interrupted by its parent or by a `CancelToken`.
            is_exposed = self.kind in _RUNS and (self.parent or not self.context.is_alone)
            if self._deadline or is_exposed:
                self._interrupter = _Interrupter(self)
                await self._interrupter.start()
                self.check()
        except BaseException as error:
            await self.__aexit__(type(error), error, None)  # Python calls it only after an entry.
            raise

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if self.span.status != "running":  # It was restored, or never admitted.
                return
            try:
                if self._interrupter:
                    await self._interrupter.finish(error)
                if error is None:
                    await self._finish()
            except BaseException as later_error:
                self._end_with_error(later_error)
                raise
            if error is None:
                self._end_with_result(self.span.elapsed())
            else:
                self._end_with_error(error)
        finally:
            self._serializer = None  # It may lead back here, and a cycle would outlive the run.
            if self._started_among:
                self._started_among.leave(self)

    async def _admit(self) -> None:
        """Before the work: count a model call or a tool call, or raise if there is no room."""
        for budget in self.context.budgets if self.kind in _COUNTERS else ():
            try:
                budget.admit(_COUNTERS[self.kind])
            except LimitExceeded as error:
                owner = next(step for step in self.lineage() if step.budget is budget)
                if owner.kind == "batch":  # Only this row stops: others may have no call left.
                    owner = next(step for step in self.lineage() if step.parent is owner)
                owner.stopped = error
                raise

    async def _finish(self) -> None:
        """After the work has returned."""
        is_kept = self._serializer and self._serializer.is_automatic
        if is_kept and self.span.children and not self.is_whole():
            self.check()  # If the work caught a stop, its result is not the real one.

    def _end_with_result(self, duration: float) -> None:
        span = self.span
        span.status, span.duration, span.has_result = self.ending, duration, True
        self.has_ended, self._deadline = True, None
        if self.result is not None and self.kind in _PLAIN_RESULTS:
            span.details["result"] = self.result
        if self.context.listeners:
            self.emit(f"{self.kind}_{self.ending}", error=span.error)

    def _end_with_error(self, error: BaseException) -> None:
        span = self.span
        cause = error if isinstance(error, Exception) else self.stop_reason() or error
        span.duration, self.has_ended = span.elapsed(), True
        span.status = "paused" if isinstance(cause, RunPaused) else "failed"
        span.error, self.content["error"] = type(cause).__name__, message_of(cause)
        self._record_failure(error, cause)
        self.emit(f"{self.kind}_{span.status}", error=span.error if span.status == "failed" else "")

    # The tree

    def child(
        self, kind: StepKind, name: str = "", *, keyed_by: str | None = None, **changes: Any
    ) -> Self:
        """The next step under this one. `changes` apply to its context.

        Its key has its name, or `keyed_by` where the name may change between attempts.
        """
        owner = self
        while owner.kind in GROUPS and owner.parent:
            owner = owner.parent
        part = label(kind, name if keyed_by is None else keyed_by)
        number = owner._latest[part] = next(owner._numbers.setdefault(part, itertools.count(1)))
        context = changed(self.context, **changes) if changes else self.context
        return type(self)(context, kind, name, f"{owner.prefix}/{part}#{number}", self)

    def nested(
        self, kind: StepKind, name: str, asked: str, identify: Callable[[], Identity]
    ) -> Self:
        """A child that the user's code starts. Its key has `asked`, a digest of its request,
        since that code may start its children in another order each time."""
        return self.child(kind, name, keyed_by=asked)

    def wave(self, size: int, workers: int = 0) -> Self:
        """The step under which to make the steps of `size` pieces of work that run side by side."""
        if size == 1:
            return self
        wave = self.child("wave", is_alone=self.context.is_alone and workers == 1)
        wave.attrs["size"] = size
        return wave

    def update(self, **changes: Any) -> None:
        """Change what this step, and the children that it has yet to make, inherit."""
        self.context = changed(self.context, **changes)

    def lineage(self) -> Iterator[Self]:
        """This step, then its ancestors."""
        step: Self | None = self
        while step:
            yield step
            step = step.parent

    @property
    def root(self) -> Self:
        return next(step for step in self.lineage() if not step.key)

    def is_whole(self) -> bool:
        """Whether every step that it started has a result."""
        return all(child.has_result for child in self.span.children)

    def fill_in(self, output: R) -> R:
        """Give the output of this kickoff all that the run has found, and its steps."""
        output.run_id, output.replayed = self.context.run_id, self.context.is_read_only
        output._add_findings(self.span)._keep(self.span)
        self.span.details["time"] = time.time() - output.duration
        self.span.details["inputs"] = {
            str(name): each if type(each) in (str, int, float, bool) else f"({type(each).__name__})"
            for name, each in self.context.inputs.items()
        }
        return output

    # Stopping

    def check(self) -> None:
        if reason := self.stop_reason():
            raise reason

    def stop_reason(self) -> CrewError | None:
        """The outermost stop that holds here."""
        reason = None
        step: Step | None = self
        while step:
            # The clock is read here too, since a blocked loop fires its timers late.
            if step._deadline and not step.stopped and time.monotonic() >= step._deadline[0]:
                step.stopped = step._deadline[1]
            reason, step = step.stopped or reason, step.parent
        return reason

    def stop(self, error: CrewError) -> None:
        """Latch `error`, and interrupt the work. Any thread may call it."""
        self.stopped = self.stopped or error
        for interrupt in list(self._on_stop):
            interrupt()

    def end_run(self, error: CrewError) -> CrewError:
        """Latch `error` on the whole run, and return it to be raised. Started tools may finish."""
        self.root.stopped = self.root.stopped or error
        return error

    def pause(self, error: RunPaused) -> RunPaused:
        """Latch `error` only as far up as work runs beside it, so that that can finish first."""
        for step in self.lineage():
            if step.nested_runs and step is not self:
                step.nested_runs.pause = step.nested_runs.pause or error
                break
            if step.kind in ("wave", "batch") and step is not self:
                break
            step.stopped = step.stopped or error
            if not step.key:
                break
        return error

    def expire_in(self, seconds: float, error: LimitExceeded) -> None:
        """Give the step a deadline. Call it just before its gate."""
        self._deadline = (time.monotonic() + seconds, error)
        self.update(is_alone=False)

    def start_budget(self, seconds_used: float = 0) -> None:
        """Start the clock of the limits that this step has set."""
        seconds = self.budget and self.budget.limits.seconds
        if seconds and not self.context.is_read_only:
            message = f"Reached Limits(seconds={seconds}). Raise the limit to go further."
            self.expire_in(seconds - seconds_used, LimitExceeded(message, limit="seconds"))

    def seconds_left(self) -> float | None:
        deadlines = [step._deadline[0] for step in self.lineage() if step._deadline]
        return max(0.0, min(deadlines) - time.monotonic()) if deadlines else None

    # Reporting

    def add_listeners(self, *listeners: Listener) -> None:
        """One that is given to a crew and to a crew nested in it hears each event once."""
        if new := [each for each in listeners if each not in self.context.listeners]:
            self.update(listeners=(*self.context.listeners, *dict.fromkeys(new)))

    def event(self, type: Any, **details: Any) -> Event:
        from crewai_py.run.events import Event

        context = self.context
        return Event(
            type=type,
            run_id=context.run_id,
            time=time.time(),
            step=self.key,
            stage=context.stage,
            task=context.task,
            agent=context.agent,
            **{"name": self.name, "replayed": self.span.replayed, **details},
        )

    def emit(self, type: str, **details: Any) -> None:
        """Tell the listeners. By default the event describes this step as it now stands."""
        if not self.context.listeners:
            return
        messages = {} if self._messages is None else {"messages": self._messages}
        state = {
            "duration": self.span.duration if self.has_ended else None,
            "usage": self.usage,
            "attrs": dict(self.attrs),
            "content": messages | self.content,
        }
        event = self.event(type, **state | details)
        for listener in self.context.listeners:
            listener(event, self)

    def note_messages(self, messages: Sequence[object]) -> None:
        """What a model is sent.

        Listeners get all of it. The span keeps only what is new since the call before it in the
        tree, or a result would grow with the square of its turns.
        """
        assert self.parent, "a model call is part of a run"
        if self._messages is None:  # Or this is a retry, with a shorter history.
            latest, sent = self.parent._latest_call
            calls = (
                span for span in reversed(self.parent.span.children) if span.kind == "llm_call"
            )
            # If another call was started beside this one, nothing is taken to be repeated.
            is_next = next(calls, None) is self.span and next(calls, None) is latest
            self._messages_before = sent if is_next else ()
        repeated = 0
        for old, new in zip(self._messages_before, messages, strict=False):
            if old is not new and old != new:
                break
            repeated += 1
        self._messages, self.parent._latest_call = messages, (self.span, messages)
        self.span.details |= {"messages": messages[repeated:], "repeated": repeated}

    def warn(self, text: str, detail: str = "") -> None:
        """Add a warning. `detail` may quote a body, so it goes to the result alone."""
        self.remark(f"{text} {detail}".rstrip())
        self.context.logger.warning("%s", text, extra={"run_id": self.context.run_id})
        self.emit("warning", text=text, duration=None, attrs={}, content={"detail": detail})

    def warn_of(self, text: str, error: BaseException) -> None:
        """Add a warning about `error`. Callers read warnings, so a private cause is logged."""
        if is_public(error):
            self.warn(text, public_message(error))
            return
        self.remark(f"{text} {public_message(error)}".rstrip() + " The log has the cause.")
        log_error(self.context.logger, text, error, logging.WARNING, run_id=self.context.run_id)
        content = {"detail": described(error)}
        self.emit("warning", text=text, duration=None, attrs={}, content=content)

    def warn_of_overruns(self) -> None:
        for overrun in self.budget.overruns() if self.budget else ():
            self.warn(overrun)

    # The journal. With none, nothing is stored and no step has been met before.

    is_recorded = False

    @property
    def is_in_a_recording(self) -> bool:
        """Whether a test is recording or replaying this run."""
        return self.is_recorded and not self.context.can_pause

    def claimed(self, header: Json, inherited: Sequence[Json]) -> AbstractAsyncContextManager[None]:
        """For a run's root: hold the run in the journal, and store how it ends."""
        return contextlib.nullcontext()

    def remark(self, finding: Finding) -> None:
        """Add a finding, and store it now: if the task fails, no other entry holds it."""
        self.span.found.append(finding)

    async def commit(self, serializer: Serializer[T], result: T) -> T:
        """Record `result` as this step's, and return it as a resume would have it."""
        return result

    async def keep(self, serializer: Serializer[T], value: T) -> T:
        """Record `value`, with no work and no event; or give what was recorded in its place."""
        self.span.has_result = True
        return value

    def mark_failed(self, error: Exception) -> None:
        """The run is about to go on from `error`, as this step's result."""
        self.ending, self.span.error = "failed", type(error).__name__

    async def commit_failure(self, serializer: Serializer[T], result: T, error: Exception) -> T:
        """After the gate has raised `error`: record that the run goes on with `result` instead."""
        self.mark_failed(error)
        self.span.status = "failed"
        return await self.commit(serializer, result)

    async def write(self, *entries: Json) -> None:
        """Wait until `entries`, and all before them, are on disk."""

    async def save(self) -> None:
        """Wait until every result so far is on disk. It comes before any code of the user's."""

    def compare(self, given: Callable[[], Mapping[str, Any]], *, may_change: bool = False) -> None:
        """Hold what the user supplied to this step to what was recorded."""

    def compare_ahead(self, steps: Iterable[tuple[str, Callable[[], Mapping[str, Any]]]]) -> None:
        """The same for later steps, by key, so that a change is found before any new effect."""

    def expect(self, children: Iterable[tuple[StepKind, str]]) -> None:
        """Give the kinds and names of the children that may have effects, before any is made."""

    def will_replay(self, serializer: Serializer[Any]) -> bool:
        """Whether the gate will restore this step."""
        return False

    def will_restore_next(self, kind: StepKind, keyed_by: str = "") -> bool:
        """Whether the next such child, which has yet to be made, has a recorded result."""
        return False

    def was_reached(self, key: str) -> bool:
        """Whether an earlier attempt has compared what it supplied to the step `key`."""
        return False

    def former_roles(self, agents: Iterable[AgentTools]) -> dict[int, list[str]]:
        """By index, the roles that this kickoff's agents had in earlier attempts, oldest first."""
        return {}

    def is_inherited(self) -> bool:
        """Whether a fork took this step over from another run."""
        return False

    def earlier_call(self, tool: str) -> EarlierCall:
        """What earlier attempts did about this tool call."""
        return _NO_EARLIER_CALL

    async def withdraw_approval(self) -> None:
        """If this call's first request for approval is still open, nobody need answer it."""

    def earlier_entries(self) -> Sequence[Json]:
        return ()

    def was_interrupted(self) -> bool:
        """Whether this tool was started before, and gave no result."""
        return False

    def give_up(self) -> None:
        """This interrupted tool will not run again, and so neither will the crews inside it."""

    def settle_late(self, result: str) -> None:
        """This tool was abandoned, and has returned after all. Any thread may call it."""

    def recorded_attrs(self, key: str) -> Json | None:
        """Those of the step `key`, if its result is recorded."""
        return None

    def retries_reset(self) -> bool:
        """Call it when retries have run out. True if that has failed the run before, and a resume
        is now giving it a new attempt."""
        return False

    def retry_on_resume(self, key: str) -> None:
        """The failure of the step `key` ends the run, so a resume must not just meet it again."""

    def diverged(self, message: str, field: str = "step") -> CrewError:
        """End the run, because the code no longer fits what was recorded."""
        raise AssertionError("only a recorded run can diverge")

    def _record_failure(self, error: BaseException, cause: BaseException) -> None:
        """`cause` is `error`, or the stop that it was cancelled for."""


class _Interrupter:
    """Cancels a step's work at its deadline, or when any thread stops the step or its parent."""

    def __init__(self, step: Step) -> None:
        self._step, self._loop = step, asyncio.get_running_loop()
        self._alarm = asyncio.timeout(step._deadline and step._deadline[0] - time.monotonic())
        # Cancelling a task does not reach a crew nested on another thread; its parent's stop does.
        self._watched = [step, step.parent] if step.parent else [step]

    async def start(self) -> None:
        for step in self._watched:
            step._on_stop.append(self._interrupt)
        await self._alarm.__aenter__()

    async def finish(self, error: BaseException | None) -> None:
        """If `error` is the cancellation that it has caused, raise the step's stop instead."""
        step = self._step
        step._interrupter = None
        for each in self._watched:
            each._on_stop.remove(self._interrupt)
        try:
            await self._alarm.__aexit__(type(error) if error else None, error, None)
        except TimeoutError as timeout:
            error = timeout
        if isinstance(error, TimeoutError) and self._alarm.expired():
            if step._deadline and not step.stop_reason():
                step.stopped = step._deadline[1]  # Timers may fire a tick early.
            raise step.stop_reason() or error

    def _interrupt(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._ring)

    def _ring(self) -> None:
        with contextlib.suppress(RuntimeError):  # It has rung already, or the work is over.
            self._alarm.reschedule(0)


@functools.lru_cache(maxsize=1024)
def label(kind: StepKind, name: str) -> str:
    """A step's part of its key, less its number."""
    return f"{kind}:{name.translate(_ESCAPES)}" if name else kind


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """For the library's own listeners, which must not raise."""
    token = block_listeners.set((*block_listeners.get(), listener))
    try:
        yield
    finally:
        block_listeners.reset(token)
