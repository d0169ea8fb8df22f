"""One run of a flow: its waves in order, and what the journal keeps of them.

A wave is the steps whose triggers are met. Each works on its own draft of the state, and gives an
outcome: its result, its labels and its changes. When all have ended, their changes are merged into
the state, and the scheduler picks the next wave from their names and labels.

The journal keeps the first state and each outcome, and no later state. A resume runs the same waves
again: the gate restores the outcomes that it has, and merging those rebuilds the state. A fork is a
resume of a new run, which starts with the entries of an old one's earlier waves.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from crewai_py._util.checks import expect, expect_count, suggestion
from crewai_py._util.frozen import changed
from crewai_py._util.json import Json
from crewai_py.engine.tool_call import as_text
from crewai_py.errors import ConfigError, CrewError, LimitExceeded, RunPaused, described
from crewai_py.flow.changes_by_path import ByPath, overwrite
from crewai_py.flow.containers import Change, PathFinder, parts_of, put
from crewai_py.flow.graph import (
    DeclaredStep,
    Graph,
    ScheduledStep,
    Scheduler,
    Signal,
    label_text,
)
from crewai_py.flow.merging import merge
from crewai_py.flow.outputs import FlowOutput, StepTrace
from crewai_py.flow.packing import EntryReader, EntryWriter, LoadedObjects
from crewai_py.flow.state import StateHolder, StateRoot, made_from, updated
from crewai_py.journal.base import Journal
from crewai_py.outputs import Output
from crewai_py.run.approvals import require_person
from crewai_py.run.calling import RunContext, call_function, outlasting_siblings
from crewai_py.run.events import StepKind
from crewai_py.run.start import (
    RunConfig,
    RunSettings,
    open_run,
    with_recorded_inputs,
)
from crewai_py.run.step import Serializer, Step, label
from crewai_py.run.waves import side_by_side
from crewai_py.schema import InvalidValue


@dataclass(frozen=True, kw_only=True, eq=False)
class FlowSettings(RunSettings):
    """What `Flow(...)` was given. It is kept apart, so that a step can have any name."""

    kind: StepKind = "flow"
    fail_fast: bool = True
    max_passes: int = 100
    max_workers: int = 0
    journal: Journal | None = None
    reviewer: Callable[..., Any] | None = None
    decision_timeout: float | None = None


class FlowRun:
    def __init__(
        self, flow: object, graph: Graph, settings: FlowSettings, holder: StateHolder
    ) -> None:
        self._flow, self._graph, self._holder = flow, graph, holder
        self._settings = changed(settings, name=settings.name or graph.name)
        self._serializers = _Serializers()
        self._traces: list[StepTrace] = []
        self.output: FlowOutput | None = None
        """It is set after an error too."""

    async def run(self, given: RunConfig) -> FlowOutput:
        with self._holder.one_run() as template:
            self._holder.state = None  # So that a run which cannot start leaves nothing behind.
            config = await with_recorded_inputs(given)
            config = changed(config, header={"ties_turns": True, **config.header})
            self._holder.state = made_from(template, given.inputs or config.inputs)
            async with open_run(
                config, self._settings, check_ready=self._check_ready, partial=self._result
            ) as step:
                await self._run_waves(step)
                step.warn_of_overruns()
                step.check()
                step.content["answer"] = self._result(step).raw
            return self._result(step)

    def _check_ready(self, step: Step) -> None:
        for each in self._graph.steps.values():
            if each.asks:
                require_person(step, f"The step {each.name!r} asks a person")

    async def _run_waves(self, step: Step) -> None:
        await self._keep_first_state(step)
        scheduler, number = Scheduler(self._graph), 0
        wave = scheduler.first_wave()
        while wave:
            number += 1
            await self._apply_fork_edits(step, number)
            wave = scheduler.next_wave(await self._run_wave(step, wave, number))
        failures = [trace.error for trace in self._traces if trace.error]
        if len(failures) == len(self._traces):
            for trace in self._traces:
                step.retry_on_resume(step.key + step_key(trace.name, 1))
            raise failures[0]  # With no step done, there is no result to give.
        if not failures:
            self._warn_of_waiting(step, scheduler)

    def _warn_of_waiting(self, step: Step, scheduler: Scheduler) -> None:
        for name in scheduler.left_waiting():
            step.warn(f"The step {name!r} was left waiting: its and_() was only partly met.")

    def _outlives(self, error: Exception) -> bool:
        """Whether the flow goes on after a step has raised it."""
        return not self._settings.fail_fast

    async def _keep_first_state(self, step: Step) -> None:
        """A default such as an id or the time must be the same when the run is resumed."""
        if not step.is_recorded:
            return
        state, serializer = self._holder.state, self._serializers.for_state(0)
        stored = await step.child("state", "0").keep(serializer, parts_of(state))
        for name, value in stored.items():
            if isinstance(state, dict) or hasattr(state, name):
                put(state, name, value)

    async def _apply_fork_edits(self, step: Step, number: int) -> None:
        if step.recorded_attrs(step.key + _state_key(number)) is not None:
            serializer = self._serializers.for_state(number)
            updated(self._holder.state, await step.child("state", str(number)).keep(serializer, {}))

    async def _run_wave(
        self, parent: Step, wave: Sequence[ScheduledStep], number: int
    ) -> list[Signal]:
        workers = self._settings.max_workers
        group = parent.wave(len(wave), workers)
        steps = [self._new_step(group, scheduled, number) for scheduled in wave]
        traces: dict[int, StepTrace] = {}
        jobs = [
            functools.partial(self._run_step, scheduled, step, len(wave) == 1, traces)
            for scheduled, step in zip(wave, steps, strict=True)
        ]
        try:
            outcomes = await side_by_side(group, jobs, workers)
        finally:
            self._traces += [traces[index] for index in sorted(traces)]
        completed = [(s, each) for s, each in zip(wave, outcomes, strict=True) if not each.error]
        results = self._merge(parent, [(s.step.name, outcome) for s, outcome in completed])
        signals = []
        for (scheduled, outcome), result in zip(completed, results, strict=True):
            signals += scheduled.signals(result, outcome.labels)
        return signals

    def _new_step(self, group: Step, scheduled: ScheduledStep, number: int) -> Step:
        name, most = scheduled.step.name, self._settings.max_passes
        if scheduled.occurrence > most:
            raise LimitExceeded(
                f"The step {name!r} has run {most} times, and its loop has not ended. "
                "Check its router, or raise max_passes=.",
                limit="max_passes",
            )
        step = group.child("step", name)
        step.attrs["wave"] = number
        # Its recorded changes were made to the state as it was before that wave.
        if (recorded := step.recorded_attrs(step.key)) and recorded["wave"] != number:
            message = f"The recorded step {step.key} now comes after other steps than before."
            raise step.diverged(message)
        return step

    async def _run_step(
        self, scheduled: ScheduledStep, step: Step, alone: bool, traces: dict[int, StepTrace]
    ) -> _StepOutcome:
        """Takes the step through the gate, which restores its outcome or else calls its method."""
        serializer = self._serializers.for_step(scheduled, self._holder.root)
        outcome = _StepOutcome()
        status: Any = "stopped"
        try:
            outcome = await step.run(functools.partial(self._call, scheduled, alone), serializer)
            status = "failed" if outcome.error else "completed"
        except RunPaused:
            status = "paused"
            raise
        except Exception as error:
            if step.parent and step.parent.stop_reason():
                raise
            outcome, status = _StepOutcome(error=error), "failed"
            if isinstance(error, Unstorable) or not self._outlives(error):
                error.add_note(f"In the step {self._graph.name}.{step.name}.")
                raise
            step.warn_of(f"The step {step.name!r} failed with {type(error).__name__}.", error)
            await step.commit_failure(serializer, outcome, error)
        finally:
            traces[scheduled.step.index] = StepTrace(
                name=step.name,
                status=status,
                result=outcome.result,
                error=outcome.error,
                token_usage=Output()._add_findings(step.span).token_usage,
                duration=step.span.elapsed(),
                replayed=step.span.replayed,
            )
        return outcome

    async def _call(self, scheduled: ScheduledStep, alone: bool, step: Step) -> _StepOutcome:
        declared = scheduled.step
        # From the class, since a step named `output` is hidden by the attribute after one run.
        method = inspect.getattr_static(type(self._flow), declared.name).__get__(self._flow)
        keywords = {}
        if declared.context_parameter:
            keywords[declared.context_parameter] = RunContext[Any](step)
        # Where nobody needs to know what changed, the step works on the state itself.
        in_place = alone and self._settings.fail_fast and not step.is_recorded
        with self._holder.in_place() if in_place else self._holder.drafting(alone=alone) as draft:
            arguments = []
            if declared.takes_result:
                arguments.append(draft.copy_of(scheduled.argument) if draft else scheduled.argument)
            call = functools.partial(method, *arguments, **keywords)
            result = await outlasting_siblings(step, call_function(step, call))
        labels = self._labels(declared, result, step) if declared.routes else []
        if labels:
            step.attrs["labels"] = labels
        if not draft:
            return _StepOutcome(result, labels)
        changes = draft.changes(alone=alone)
        return _StepOutcome(draft.with_originals(result), labels, changes, draft.reused)

    def _labels(self, router: DeclaredStep, result: Any, step: Step) -> list[str]:
        if result is None:
            return []
        given = result if isinstance(result, list | tuple) else [result]
        if None in map(label_text, given):
            raise ConfigError(
                f"The router {router.name!r} returned a {type(result).__name__}. Return a label "
                "(a text or an enum), a list of labels, or None."
            )
        labels = list(dict.fromkeys(str(label_text(each)) for each in given))
        for text in labels:
            if text not in self._graph.listeners and text not in (router.labels or ()):
                hint = suggestion(text, [n for n in self._graph.listeners if n != router.name])
                told = f"The router {router.name!r} returned a label that no step listens for."
                step.warn(told, f"It is {text[:100]!r}. {hint}")
        return labels

    def _merge(self, parent: Step, outcomes: Sequence[tuple[str, _StepOutcome]]) -> list[Any]:
        """Puts the named steps' changes into the state. Returns the results for their listeners."""
        root, conflicts = self._holder.root, []
        by_path = [(name, each.by_path) for name, each in outcomes if each.by_path]
        try:
            if len(by_path) == len(outcomes):  # The first release recorded this whole wave.
                conflicts = overwrite(root.state, by_path)
            else:
                by_step = [(name, each.changes_to(root.state)) for name, each in outcomes]
                merge(root, self._holder.declared, by_step, [each.result for _, each in outcomes])
            results = [
                each.by_path.relinked(root.state, each.result) if each.by_path else each.result
                for _, each in outcomes
            ]
        except (LookupError, AttributeError, TypeError) as error:
            if not parent.is_recorded:
                raise
            message = f"The recorded changes do not fit the state: {error!r}."
            raise parent.diverged(message, field="state") from error
        for conflict in conflicts:
            parent.warn(f"{conflict}. The later one has won, since this run was recorded so.")
        return results

    def _result(self, step: Step) -> FlowOutput:
        completed = (each for each in reversed(self._traces) if each.status == "completed")
        value = next((each.result for each in completed), None)
        started = {trace.name for trace in self._traces}
        self.output = FlowOutput(
            raw="" if value is None else as_text(value),
            value=value,
            state=self._holder.state,
            steps=list(self._traces),
            skipped=[name for name in self._graph.steps if name not in started],
        )
        return step.fill_in(self.output)


@dataclass(frozen=True)
class _StepOutcome:
    """What one run of a step returned, and what it did to the state."""

    result: Any = None
    labels: Sequence[str] = ()
    changes: Sequence[Change] = ()
    reused: Collection[int] = ()
    """The ids of the objects in the result and the changes that were there before the step."""
    error: Exception | None = None
    by_path: ByPath | None = None
    """In place of `changes`, if the first release stored it."""

    def changes_to(self, state: Any) -> Sequence[Change]:
        return self.by_path.to_objects(state) if self.by_path else self.changes


# What the journal keeps


def step_key(name: str, occurrence: int) -> str:
    return f"/{label('step', name)}#{occurrence}"


def _state_key(wave: int) -> str:
    """For wave 0, the first state. For any other, what a fork edited before that wave."""
    return f"/{label('state', str(wave))}#1"


class _Serializers:
    """Those of one run, whose entries may refer to the objects of earlier ones."""

    def __init__(self) -> None:
        self._loaded = LoadedObjects()

    def for_state(self, wave: int) -> Serializer[Mapping[Any, Any]]:
        def store(parts: Mapping[Any, Any]) -> Any:
            with _storing():
                writer = EntryWriter(self._loaded, [parts], PathFinder())
                return writer.pack(dict(parts), ("state",))

        def load(stored: Any) -> Any:
            return EntryReader(self._loaded, _state_key(wave)).unpack(stored)

        return Serializer(store, load, is_effect=True)

    def for_step(self, scheduled: ScheduledStep, root: StateRoot) -> Serializer[_StepOutcome]:
        """An outcome is stored and loaded before its wave is merged, so both see the same state."""
        key = step_key(scheduled.step.name, scheduled.occurrence)
        roots = (root, {"argument": scheduled.argument})
        return Serializer(
            functools.partial(self._store, roots), functools.partial(self._load, key, roots)
        )

    def _store(self, roots: Sequence[Any], outcome: _StepOutcome) -> Json:
        values = [outcome.result]
        for change in outcome.changes:
            values += [change.name, change.value]
        writer = EntryWriter(self._loaded, values, PathFinder(*roots), outcome.reused)
        if error := outcome.error:
            return {"error": described(error), "exception": writer.pack_error(error)}
        with _storing():
            edits = list(map(writer.pack_change, outcome.changes))
            result = writer.pack(outcome.result, ("its result",))
        return {"edits": edits, "result": result, "labels": list(outcome.labels)}

    def _load(self, key: str, roots: Sequence[Any], stored: Json) -> _StepOutcome:
        reader = EntryReader(self._loaded, key, *roots)
        if "error" in stored:
            error = reader.unpack(stored.get("exception"))
            if error is None or type(error).__name__ != stored["exception"]["class"]:
                error = CrewError(stored["error"])
            return _StepOutcome(error=error)
        if "edits" in stored:
            changes = list(map(reader.unpack_change, stored["edits"]))
            return _StepOutcome(reader.unpack(stored["result"]), stored["labels"], changes)
        by_path = ByPath.load(stored, reader.unpack)
        return _StepOutcome(reader.unpack(stored["result"]), stored["labels"], by_path=by_path)


class Unstorable(ConfigError):
    """It ends even a flow that goes on after errors, since the step's work would be lost."""


@contextlib.contextmanager
def _storing() -> Iterator[None]:
    try:
        yield
    except InvalidValue as invalid:
        raise Unstorable(
            f"The journal cannot store this: {invalid}. Use plain data, dataclasses or "
            "pydantic models, and pass live objects as deps=."
        ) from None


def entries_for_fork(
    graph: Graph, at: Any, occurrence: int, edits: Mapping[str, Any], finished: list[Json]
) -> list[Json]:
    """Those of the waves before the one with the step `at`, and one for `edits` to the state."""
    name = getattr(at, "__name__", at)
    expect(isinstance(name, str), "fork(at=)", "a step or its name", at)
    expect_count(occurrence, "fork(occurrence=)", least=1)
    expect(isinstance(edits, Mapping), "fork(state=)", "a dict of the fields to change", edits)
    if name not in graph.steps:
        raise ConfigError(f"{graph.name} has no step {name!r}. {suggestion(name, graph.steps)}")
    entries = {entry["step"]: entry for entry in finished}
    scheduler, keys = Scheduler(graph), [_state_key(0)]
    wave = scheduler.first_wave()
    for number in itertools.count(1):
        keys.append(_state_key(number))
        if any((each.step.name, each.occurrence) == (name, occurrence) for each in wave):
            break
        by_key = {step_key(each.step.name, each.occurrence): each for each in wave}
        if not wave or not by_key.keys() <= entries.keys():
            key = step_key(name, occurrence)
            raise ConfigError(f"That run never came as far as {key}. Fork it at an earlier step.")
        keys += by_key
        signals = []
        for key, scheduled in by_key.items():
            if "error" not in (stored := entries[key]["value"]):
                signals += scheduled.signals(None, stored["labels"])
        wave = scheduler.next_wave(signals)
    if edits:
        key, serializer = keys[-1], _Serializers().for_state(number)
        earlier = serializer.load(entries.get(key, {}).get("value", {}))  # From a fork of a fork.
        value = serializer.store({**earlier, **edits})
        entries[key] = {"type": "finished", "step": key, "kind": "state", "value": value}
    return [entries[key] for key in keys if key in entries]
