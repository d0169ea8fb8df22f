"""A run is a tree of steps, and every step passes through one gate.

Invariants:

- A step's key is its path in the structure: kind, name and occurrence within its parent. Steps
  that will run side by side are made first, in declared order, so no key depends on timing.
- What a step finds goes on its `trail`, between its children. Results are read off that tree,
  which is why they come in the order of declaration and never of completion.
- A stop is a latch. It holds for the step and all below it, and catching the error does not
  clear it: the next gate raises it again.
- A crew nested in a tool works on another thread and loop, so all of this is thread-safe.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from crewai_py.errors import CrewError, LimitExceeded
from crewai_py.run.blocking import BlockingCall
from crewai_py.run.events import Event, StepKind
from crewai_py.run.limits import Budget
from crewai_py.run.outputs import TaskOutput
from crewai_py.run.rates import RateLimit
from crewai_py.run.usage import Usage

T = TypeVar("T")

LOGGER = logging.getLogger("crewai_py")

_COUNTERS = {"llm_call": "model_calls", "tool": "tool_calls"}
# Regrouping tasks must not change their keys, so these kinds add nothing to the path.
_GROUPS = ("stage", "wave")
_ESCAPES = str.maketrans({"%": "%25", "/": "%2F", "#": "%23"})


class Sink(Protocol):
    """Where a stream's events go."""

    hold: bool
    """Whether an answer's text waits until it has passed its checks."""

    def put(self, event: Event) -> None: ...

    async def room(self) -> None:
        """Wait until the reader has caught up."""


class Spend(NamedTuple):
    agent: str
    usage: Usage


@dataclass(slots=True)
class Scope:
    """What a step inherits from its parent. Replaced, never changed."""

    run_id: str
    owner: str | None = None
    deps: Any = None
    inputs: Mapping[str, Any] = field(default_factory=dict)
    user_messages: Sequence[str] = ()
    """In a conversation, all that the user has said."""
    stage: str = ""
    task: str = ""
    agent: str = ""
    earlier: Sequence[TaskOutput] = ()
    """The outputs committed before this wave."""
    budgets: tuple[tuple[Budget, Step], ...] = ()
    """Each with the step that set it, outermost first."""
    rate_limits: tuple[RateLimit, ...] = ()
    listeners: tuple[Callable[[Event], None], ...] = ()
    logger: logging.Logger = LOGGER
    sink: Sink | None = None
    caller: BlockingCall[Any] | None = None
    alone: bool = True
    """Nothing runs beside it and nothing may interrupt it, so `caller` can run its functions."""


class Step:
    def __init__(
        self, scope: Scope, kind: StepKind, name: str, key: str, parent: Step | None = None
    ) -> None:
        self.scope, self.kind, self.name, self.key, self.parent = scope, kind, name, key, parent
        self.trail: list[Any] = []
        """Child steps, facts, tool traces, `Spend`s and warnings."""
        self.attrs: dict[str, Any] = {}
        self.content: dict[str, Any] = {}
        """Bodies, for the listeners that ask for them."""
        self.usage: Usage | None = None
        self.failure = ""
        """The name of an error that the work has turned into its result, as a tool's call does."""
        self.stopped: CrewError | None = None
        self.duration: float | None = None
        """None until it has ended."""
        self._started: float | None = None
        self._deadline: tuple[float, LimitExceeded] | None = None
        self._on_stop: list[Callable[[], None]] = []
        self._occurrences: dict[str, Iterator[int]] = {}

    def child(self, kind: StepKind, name: str = "", **changes: Any) -> Step:
        """The next step under this one; `changes` apply to its scope."""
        owner = self
        while owner.kind in _GROUPS and owner.parent:
            owner = owner.parent
        label = f"{kind}:{name.translate(_ESCAPES)}" if name else kind
        occurrence = next(owner._occurrences.setdefault(label, itertools.count(1)))
        scope = dataclasses.replace(self.scope, **changes) if changes else self.scope
        step = Step(scope, kind, name, f"{owner.key}/{label}#{occurrence}", self)
        self.trail.append(step)
        return step

    def rescope(self, **changes: Any) -> None:
        """Change what this step, and the children that it has yet to make, inherit."""
        self.scope = dataclasses.replace(self.scope, **changes)

    async def gate(self, work: Callable[[Step], Awaitable[T]]) -> T:
        """Do this step's work: refuse it if the run has stopped, count it, and report it."""
        if self.scope.sink:
            await self.scope.sink.room()
        self.check()
        if self.kind in _COUNTERS:
            self._admit(_COUNTERS[self.kind])
        self._started = time.perf_counter()
        self.emit(f"{self.kind}_started")
        try:
            interruptible = self._deadline or self.kind in ("kickoff", "batch")
            result = await (self._interruptibly(work) if interruptible else work(self))
        except BaseException as error:
            self.duration = self.elapsed()
            cause = error if isinstance(error, Exception) else self.stop_reason() or error
            self.content["error"] = str(cause)
            self.emit(f"{self.kind}_failed", error=type(cause).__name__)
            raise
        self.duration = self.elapsed()
        self.emit(f"{self.kind}_{'failed' if self.failure else 'completed'}", error=self.failure)
        return result

    def elapsed(self) -> float:
        if self.duration is not None or self._started is None:
            return self.duration or 0.0
        return time.perf_counter() - self._started

    # Spending

    def _admit(self, counter: str) -> None:
        for budget, owner in self.scope.budgets:
            try:
                budget.admit(counter)
            except LimitExceeded as error:
                # A batch's budget stops this row only: others may have no call left to make.
                rows = (step for step in self.lineage() if step.parent is owner)
                (next(rows) if owner.kind == "batch" else owner).stopped = error
                raise

    def spend(self, usage: Usage, model: str) -> None:
        """Count one reply of `model`."""
        costs = [budget.spend(usage, model) for budget, _ in self.scope.budgets]
        cost = next((each for each in reversed(costs) if each is not None), 0.0)
        self.usage = dataclasses.replace(usage, successful_requests=1, cost=cost)
        self.trail.append(Spend(self.scope.agent, self.usage))

    # Stopping

    def lineage(self) -> Iterator[Step]:
        """This step, then its ancestors."""
        step: Step | None = self
        while step:
            yield step
            step = step.parent

    @property
    def root(self) -> Step:
        """The outermost kickoff of this run."""
        return [self, *(step for step in self.lineage() if step.kind == "kickoff")][-1]

    def expire_in(self, seconds: float, error: LimitExceeded) -> None:
        """Give the step a deadline. Call it just before `gate`."""
        self._deadline = (time.monotonic() + seconds, error)
        self.rescope(alone=False)

    def seconds_left(self) -> float | None:
        deadlines = [step._deadline[0] for step in self.lineage() if step._deadline]
        return max(0.0, min(deadlines) - time.monotonic()) if deadlines else None

    def stop(self, error: CrewError) -> None:
        """Latch `error`, and interrupt the work. Any thread may call it."""
        self.stopped = self.stopped or error
        for interrupt in list(self._on_stop):
            interrupt()

    def stop_reason(self) -> CrewError | None:
        """The outermost stop that holds here."""
        reason = None
        for step in self.lineage():
            # The clock is read here too, since a blocked loop fires its timers late.
            if step._deadline and not step.stopped and time.monotonic() >= step._deadline[0]:
                step.stopped = step._deadline[1]
            reason = step.stopped or reason
        return reason

    def check(self) -> None:
        if reason := self.stop_reason():
            raise reason

    async def _interruptibly(self, work: Callable[[Step], Awaitable[T]]) -> T:
        loop = asyncio.get_running_loop()
        alarm = asyncio.timeout(self._deadline[0] - time.monotonic() if self._deadline else None)

        def ring() -> None:
            with contextlib.suppress(RuntimeError):  # It has rung already, or the work is over.
                alarm.reschedule(0)

        def interrupt() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(ring)

        # Cancelling a task does not reach a crew nested on another thread; its parent's stop does.
        watched = [self, self.parent] if self.parent else [self]
        for step in watched:
            step._on_stop.append(interrupt)
        try:
            async with alarm:
                self.check()
                return await work(self)
        except TimeoutError:
            if not alarm.expired():
                raise
            if self._deadline and not self.stop_reason():
                self.stopped = self._deadline[1]  # Timers may fire a tick early.
            self.check()
            raise
        finally:
            for step in watched:
                step._on_stop.remove(interrupt)

    # Reporting

    def event(self, type: str, **details: Any) -> Event:
        scope = self.scope
        return Event(
            type=type,
            run_id=scope.run_id,
            time=time.time(),
            step=self.key,
            stage=scope.stage,
            task=scope.task,
            agent=scope.agent,
            **{"name": self.name, **details},
        )

    def emit(self, type: str, **details: Any) -> None:
        """Tell the listeners. By default the event describes this step as it now stands."""
        if self.scope.listeners:
            state = {
                "duration": self.duration,
                "usage": self.usage,
                "attrs": dict(self.attrs),
                "content": dict(self.content),
            }
            event = self.event(type, **state | details)
            for listener in self.scope.listeners:
                listener(event)

    def warn(self, text: str, detail: str = "") -> None:
        """Add a warning. `detail` may quote a body, so it goes to the result alone."""
        self.trail.append(f"{text} {detail}".rstrip())
        self.scope.logger.warning("%s", text, extra={"run_id": self.scope.run_id})
        self.emit("warning", text=text, duration=None, attrs={}, content={"detail": detail})
