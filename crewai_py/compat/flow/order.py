"""Runs a flow's steps in CrewAI's order, in place of the core's waves.

When a step ends, its routers run, one after another. Then its listeners run side by side, each
followed at once by all that it leads to. Only then do the listeners of the routers' labels run.

`_Plan` holds that order and does no I/O, so steps that end in the same order lead to the same
next ones. `OrderedRun` runs the steps that are due: with a journal, one at a time.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from crewai_py._util.json import Json
from crewai_py.compat.flow.context import setting
from crewai_py.compat.flow.graph import BEGIN, UNREVIEWED, labels_in
from crewai_py.compat.flow.pending import HumanFeedbackPending
from crewai_py.flow.flow_run import FlowRun, FlowSettings, step_key
from crewai_py.flow.graph import DeclaredStep, Graph, ScheduledStep, Scheduler, Signal, Trigger
from crewai_py.flow.state import StateHolder
from crewai_py.run.step import PLAIN, Step
from crewai_py.run.waves import Pool

_ROUTED = ", routed"
"""Ends the name of a step that the first release added, to hold back listeners."""


@dataclass(eq=False)
class Call:
    """One run of a step.

    Listeners of one trigger are rivals if the same `or_`, and nothing else, waits for them. The
    others have lost once the first to end, and all that it leads to, is done.
    """

    scheduled: ScheduledStep
    rivals: list[Call] = field(default_factory=list)
    has_returned: bool = False
    has_failed: bool = False
    has_lost: bool = False
    _interrupter: asyncio.Timeout | None = None

    def lose(self) -> None:
        self.has_lost = True
        if self._interrupter:
            self._interrupter.reschedule(0)

    @contextlib.asynccontextmanager
    async def until_lost(self) -> AsyncIterator[None]:
        """If it loses, the block is cancelled and ends with no error."""
        try:
            async with asyncio.timeout(0 if self.has_lost else None) as self._interrupter:
                yield
        except TimeoutError:
            if not self.has_lost:
                raise
        finally:
            self._interrupter = None


class NotRecorded(Exception):
    """Ends a run that only restores."""


current_call = ContextVar[Call]("crewai_py.flow_call")

_Steps = Generator["Call | list[_Steps]", Any, Any]
"""It yields a call, and is sent its signals; or it yields others, and waits for them all."""


@dataclass
class _Branch:
    steps: _Steps
    parent: _Branch | None = None
    open_branches: int = 0


class _Scheduler(Scheduler):
    """In CrewAI an `or_` is met again within a pass if it is a router's, or by a later label."""

    meets_again = True

    def due_after(self, signal: Signal, just_due: list[ScheduledStep]) -> list[ScheduledStep]:
        """`just_due` are those that the same step's end, or a label after it, has set off."""
        self._just_due = {each.step for each in just_due}
        return self.next_wave([signal])

    def routes(self, step: DeclaredStep) -> bool:
        is_reviewed = step.name.endswith(UNREVIEWED)
        return self._graph.listeners[step.name][0].routes if is_reviewed else step.routes

    def _counts_for(self, signal: Signal, step: DeclaredStep) -> bool:
        is_later_label = signal.step is None and step not in self._just_due
        if self.meets_again and (self.routes(step) or is_later_label):
            return any(signal.meets(leaf, step) for leaf in step.leaves())
        return super()._counts_for(signal, step)


class _Plan:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.scheduler = graph, _Scheduler(graph)
        self.due: deque[Call] = deque()
        """The calls that may start, oldest first."""
        self._waiting: dict[Call, _Branch] = {}
        self._advance(_Branch(self._whole()), None)

    def end(self, call: Call, signals: Sequence[Signal]) -> None:
        """One that failed or lost has no `signals`."""
        self._advance(self._waiting.pop(call), signals)

    def _advance(self, branch: _Branch, sent: Any) -> None:
        """It does not recurse, since each pass of a loop is one level deeper."""
        ready = deque([(branch, sent)])
        while ready:
            branch, sent = ready.popleft()
            try:
                wanted = branch.steps.send(sent)
            except StopIteration:
                if parent := branch.parent:
                    parent.open_branches -= 1
                    if not parent.open_branches:
                        ready.append((parent, None))
                continue
            if isinstance(wanted, Call):
                self._waiting[wanted] = branch
                self.due.append(wanted)
            else:
                branch.open_branches = len(wanted)
                ready.extend((_Branch(each, branch), None) for each in wanted)

    def _whole(self) -> _Steps:
        (begin,) = self.scheduler.first_wave()
        signals = yield Call(begin)
        yield [self._branch(Call(each)) for each in self.scheduler.next_wave(signals)]

    def _branch(self, call: Call) -> _Steps:
        """A step, and all that it leads to."""
        signals = yield from self._reviewed(call)
        call.has_returned = bool(signals)
        has_won = signals and not any(each.has_returned for each in call.rivals)
        yield from self._after(signals)
        for rival in call.rivals if has_won else ():
            rival.lose()

    def _reviewed(self, call: Call) -> _Steps:
        signals = yield call
        if call.scheduled.step.name.endswith(UNREVIEWED):
            (review,) = self.scheduler.next_wave(signals)
            signals = yield Call(review)
        return signals

    def _after(self, signals: Iterable[Signal]) -> _Steps:
        unheard = deque(signals)
        groups: list[list[Call]] = []
        while unheard:
            earlier = [call.scheduled for calls in groups for call in calls]
            groups.append([])
            for due in self.scheduler.due_after(unheard.popleft(), earlier):
                if self.scheduler.routes(due.step):
                    ended, *labels = yield from self._reviewed(Call(due))
                    yield [self._after([ended])]
                    unheard.extend(labels)
                else:
                    groups[-1].append(Call(due))
        for calls in filter(None, groups):
            self._find_rivals(calls)
            yield list(map(self._branch, calls))

    def _find_rivals(self, calls: list[Call]) -> None:
        races: dict[DeclaredStep, list[Call]] = {}
        for call in calls:
            name = call.scheduled.step.name
            match self.graph.listeners.get(name):
                case [only] if not only.routes and name in _alternatives(only.trigger):
                    races.setdefault(only, []).append(call)
        for race in races.values():
            for call in race:
                call.rivals = [each for each in race if each is not call]


def _alternatives(trigger: Trigger | None) -> list[str]:
    if trigger is None or trigger.kind == "and":
        return []
    return [name for part in trigger.parts for name in _alternatives(part)] or [trigger.name]


class OrderedRun(FlowRun):
    def __init__(
        self, flow: object, graph: Graph, settings: FlowSettings, holder: StateHolder
    ) -> None:
        super().__init__(flow, graph, settings, holder)
        self._plan, self._counts, self._running = _Plan(graph), Counter[str](), 0
        self._earlier: list[tuple[str, Any]] = []
        self.finished: list[tuple[str, Any]] = []
        """The steps and their results, in the order in which they ended."""

    def go_on_after(self, finished: Iterable[tuple[str, Any]]) -> None:
        """Run none of the steps that an earlier run had as its `finished`."""
        self._earlier = [(BEGIN, None), *finished]

    def _skip_settled(self) -> None:
        """End the due calls that need not run, in the order in which they ended before."""
        due = self._plan.due
        while True:
            by_name = {each.scheduled.step.name: each for each in reversed(due)}
            known = (at for at, (name, _) in enumerate(self._earlier) if name in by_name)
            if (at := next(known, None)) is not None:
                name, result = self._earlier.pop(at)
                due.remove(call := by_name[name])
                self._end(call, result, labels_in(result) if call.scheduled.step.routes else [])
            elif lost := next((each for each in due if each.has_lost), None):
                due.remove(lost)
                self._plan.end(lost, [])
            else:
                return

    async def _run_waves(self, step: Step) -> None:
        await self._keep_first_state(step)
        self._skip_settled()
        if _recorded_in_waves(step, step.key + step_key(BEGIN, 1)):
            # Several steps may have begun, and each will be come to in its turn.
            names = [name + end for name in self._plan.graph.steps for end in ("", _ROUTED)]
            step.expect(("step", name) for name in names)
            self._plan.scheduler.meets_again = False
        while due := self._plan.due:
            if len(due) == 1 or step.is_recorded:
                await self._run_call(step, self._take_next(step))
            else:
                wave = step.wave(len(due))
                await wave.run(_GrowingPool(wave, self._take_due(wave)).run)
        self._warn_of_waiting(step, self._plan.scheduler)

    def _take_next(self, parent: Step) -> Call:
        """The oldest call, unless a later one ended before it in an earlier attempt."""
        due = self._plan.due
        ended = (call for call in due if parent.will_restore_next("step", call.scheduled.step.name))
        due.remove(call := next(ended, due[0]))
        return call

    def _take_due(self, wave: Step) -> list[_Job]:
        calls = [self._plan.due.popleft() for _ in range(len(self._plan.due))]
        self._running += len(calls)
        return [functools.partial(self._run_beside_others, wave, each) for each in calls]

    async def _run_beside_others(self, wave: Step, call: Call) -> list[_Job]:
        await self._run_call(wave, call)
        self._running -= 1
        # One that is left alone runs after the wave, where it may use the caller's thread.
        return self._take_due(wave) if self._running + len(self._plan.due) > 1 else []

    async def _run_call(self, parent: Step, call: Call) -> None:
        step = call.scheduled.step
        # Its key counts the starts of its step, which need not start in the order of the plan.
        self._counts[step.name] += 1
        counted = ScheduledStep(step, call.scheduled.argument, {step.name: self._counts[step.name]})
        with setting({current_call: call}):
            signals = await self._run_wave(parent, [counted], self._counts.total())
        if parent.will_restore_next("step", routed := step.name + _ROUTED):
            await parent.child("step", routed).keep(PLAIN, None)
        if signals and not call.has_lost:
            self._end(call, signals[0].result, [each.name for each in signals[1:]])
        else:
            call.has_failed = not call.has_lost
            self._plan.end(call, [])
        self._skip_settled()

    def _new_step(self, group: Step, scheduled: ScheduledStep, number: int) -> Step:
        key = group.key + step_key(scheduled.step.name, scheduled.occurrence)
        if recorded := _recorded_in_waves(group, key):
            number = recorded["wave"]
        step = super()._new_step(group, scheduled, number)
        if step.is_recorded:
            step.attrs["one_at_a_time"] = True
        return step

    def _labels(self, router: DeclaredStep, result: Any, step: Step) -> list[str]:
        return super()._labels(router, labels_in(result), step)

    def _end(self, call: Call, result: Any, labels: list[str]) -> None:
        if (name := call.scheduled.step.name) != BEGIN:
            self.finished.append((name, result))
        self._plan.end(call, call.scheduled.signals(result, labels))

    def _outlives(self, error: Exception) -> bool:
        """The `or_` can still be met by a rival."""
        call = current_call.get()
        call.has_failed = True
        has_hope = any(not each.has_failed for each in call.rivals)
        return has_hope and not isinstance(error, HumanFeedbackPending | NotRecorded)


def _recorded_in_waves(parent: Step, key: str) -> Json | None:
    """The step's attributes, if the first release recorded it.

    That ran steps side by side, met an `or_` once in a pass, numbered waves and not steps, and
    stored no state that they change.
    """
    recorded = parent.recorded_attrs(key)
    return None if "one_at_a_time" in (recorded or ()) else recorded


_Job = Callable[[], Awaitable[Any]]


class _GrowingPool(Pool[None]):
    """Each job returns further jobs, which start at once. None does after a failure or a pause."""

    def __init__(self, wave: Step, jobs: Sequence[_Job]) -> None:
        super().__init__(wave, [functools.partial(self._grow, each) for each in jobs], 0)

    async def _grow(self, job: _Job) -> None:
        for further in await job():
            if not (self._wave.stopped or self._pause):
                numbered = (len(self._tasks), functools.partial(self._grow, further))
                self._tasks.append(asyncio.create_task(self._work([numbered])))
