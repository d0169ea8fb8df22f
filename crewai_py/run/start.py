"""Opens a run, or joins the one that encloses the caller, and sees it to its end.

Crews, flows, batches and served tools all start in the same way: `run_config` checks what the
kickoff was given, and `async with open_run(...)` holds the work.
"""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import field
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypedDict

from crewai_py._util.checks import (
    as_list,
    expect,
    expect_callable,
    expect_instance,
    expect_positive,
    expect_text,
    suggestion,
)
from crewai_py._util.frozen import changed, frozen
from crewai_py._util.json import Json, digest
from crewai_py.errors import ConfigError, CrewError, RunNotFound
from crewai_py.run.blocking import blocking_call, waiting_caller
from crewai_py.run.calling import enclosing_step, refuse_stray_kickoff, running_step
from crewai_py.run.nested import Identity
from crewai_py.run.step import Step, StepContext, block_listeners, label
from crewai_py.schema import InvalidValue, to_json

if TYPE_CHECKING:
    from crewai_py.journal.base import Journal
    from crewai_py.journal.records import RunInfo
    from crewai_py.run.cancel import CancelToken
    from crewai_py.run.events import Event, EventQueue, Progress, StepKind
    from crewai_py.run.hints import ModelLike, Reviewer
    from crewai_py.run.limits import Limits, RateLimit
    from crewai_py.run.listeners import UserListener
    from crewai_py.run.replay import MemoryLog

OnEvent: TypeAlias = Callable[["Event"], Any]
Inputs = Mapping[str, Any]

_OUTSIDE = StepContext(run_id="")
_DEFAULTED = ("journal", "reviewer", "decision_timeout")


class RunOptions(TypedDict, total=False):
    """The keywords that every kind of kickoff takes."""

    run_id: str | None
    """By default a random one. With a journal, it starts, resumes or returns that run."""
    deps: Any
    """Your own object, for tools, guardrails and hooks to read. It never enters a prompt."""
    owner: str | None
    """Whom the run is for. Only the same owner can resume it."""
    llm: ModelLike | None
    """For this run, in place of every agent's own model."""
    cancel: CancelToken | None
    on_event: OnEvent | Sequence[OnEvent] | None
    """Listeners for this run, besides the crew's."""
    journal: Journal | MemoryLog | None
    """In place of the crew's or the flow's, as are the next two."""
    reviewer: Reviewer | None
    decision_timeout: float | None


@frozen
class RunConfig:
    """What one kickoff asks for."""

    inputs: Inputs
    options: RunOptions
    """Without those that are None."""
    queue: EventQueue | None = None
    batch: Step | None = None
    """The batch that the run is a row of."""
    part_of: str | None = None
    """In the journal, the id of that batch, or of the conversation that the run is a turn of."""
    conversation: Callable[[], Sequence[Any]] | None = None
    file_origins: Sequence[str] = ()
    """With its inputs, they tell a nested run from others."""
    header: Json = field(default_factory=dict)
    """More for the run's first entry, such as where a fork comes from."""
    inherited: Sequence[Json] = ()
    """The entries that a fork starts with."""
    saves_memories: bool = True
    """False in training and evaluation, whose runs must not learn from each other."""

    @property
    def journal(self) -> Journal | None:
        """None for a test's recording, too, in which nothing can be looked up later."""
        if (journal := self.options.get("journal")) is None:
            return None
        from crewai_py.run.replay import MemoryLog

        return None if isinstance(journal, MemoryLog) else journal

    @property
    def owner(self) -> str | None:
        """A run that is started from another is for the same person, even if it stands alone."""
        outer = self.batch or enclosing_step.get()
        return self.options.get("owner", outer.context.owner if outer else None)

    @property
    def llm(self) -> Any:
        """A flow's goes on to the crews of its steps. A crew in a tool keeps its own models."""
        outer = self.batch or enclosing_step.get()
        is_inherited = outer and outer.kind in ("step", "batch")
        return self.options.get("llm", outer.context.llm if outer and is_inherited else None)


@frozen(kw_only=True, eq=False)
class RunSettings:
    """What a crew or a flow declares for each of its runs."""

    kind: StepKind = "kickoff"
    name: str = ""
    limits: Limits | None = None
    rate_limit: RateLimit | None = None
    verbose: bool = False
    logger: logging.Logger | None = None
    on_event: Sequence[OnEvent] = ()
    on_progress: Callable[[Progress], Any] | None = None
    task_count: int = 0


class Declared(Protocol):
    """What tells a crew from others that a step may kick off."""

    @property
    def digests(self) -> Sequence[str]: ...
    @property
    def is_lone_agent(self) -> bool: ...
    def identity(self) -> list[str]: ...
    def has_tool(self, name: str) -> bool: ...


@contextlib.asynccontextmanager
async def open_run(
    config: RunConfig,
    settings: RunSettings,
    *,
    check_ready: Callable[[Step], None] | None = None,
    partial: Callable[[Step], Any] | None = None,
    declared: Declared | None = None,
) -> AsyncIterator[Step]:
    """The block runs inside the gate of a kickoff's step: claimed, limited and listened to.

    `check_ready` may refuse the run before the journal hears of it. `partial` gives the output so
    far, for an error to carry. The block may put its answer in `step.content["answer"]`, for the
    journal's listing.
    """
    step = _kickoff_step(config, settings, declared)
    _add_limits(step, settings)
    listeners, token = None, config.options.get("cancel")
    try:
        if check_ready and not step.context.is_read_only:  # A replay calls nothing.
            check_ready(step)
        listeners = _add_listeners(step, config, settings)
        async with _claim(step, config, declared):
            if step.budget:
                step.start_budget()
            with token._watching(step) if token else contextlib.nullcontext():
                async with step.gate():
                    yield step
    except Exception as error:
        from crewai_py._util.tracebacks import shorten_traceback

        shorten_traceback(error)
        if listeners is not None:  # The run has begun.
            await _flush(listeners, step)
            _attach_run(error, step, partial(step) if partial else None)
        raise
    if listeners:
        await _flush(listeners, step)


def _kickoff_step(config: RunConfig, settings: RunSettings, declared: Declared | None) -> Step:
    """A new run's root, or a child of the step that the kickoff was called in."""
    options, parent = config.options, config.batch or _step_to_join(config)
    outer = parent.context if parent else _OUTSIDE
    caller = waiting_caller() if blocking_call.get() else None
    is_interruptible = "cancel" in options or config.queue
    changes: dict[str, Any] = {
        "owner": config.owner,
        "deps": options.get("deps", outer.deps),
        "reviewer": options.get("reviewer") or outer.reviewer,
        "decision_timeout": options.get("decision_timeout") or outer.decision_timeout,
        "inputs": config.inputs,
        "conversation": config.conversation,
        "read_files": tuple,
        "llm": config.llm,
        "saves_memories": config.saves_memories and outer.saves_memories,
        "state": {},
        "earlier": (),
        "queue": config.queue or outer.queue,
        "caller": caller,
        "is_alone": not is_interruptible and (outer.is_alone or caller is not outer.caller),
    }
    # The rows of a batch are runs of their own, unless the batch itself is inside a run.
    if parent and (parent.kind != "batch" or parent.parent):
        step = _nested_step(parent, config, settings, declared)
        step.update(**changes)
        return step
    if not (parent or "run_id" in options or running_step()):
        refuse_stray_kickoff()
    random = os.urandom(24).hex()
    changes |= {"run_id": options.get("run_id") or random[:24], "nonce": random[24:]}
    changes |= {"can_pause": False, "is_read_only": False, "part_of": None}
    if journal := options.get("journal"):
        from crewai_py.run.resume import RecordedStep

        context = changed(outer, **changes)
        return RecordedStep.new_root(context, settings.kind, settings.name, parent, journal)
    return Step(changed(outer, **changes), settings.kind, settings.name, "", parent)


def _step_to_join(config: RunConfig) -> Step | None:
    step = running_step()
    if step is None or step.is_in_a_recording:
        return step  # Nothing may slip out of a test's recording.
    # A crew is on its own if it has a name for its run, or a journal that the enclosing run lacks.
    has_own_journal = "journal" in config.options and not step.is_recorded
    return None if "run_id" in config.options or has_own_journal else step


def _nested_step(
    parent: Step, config: RunConfig, settings: RunSettings, declared: Declared | None
) -> Step:
    inputs, owner = sorted(map(str, config.inputs.items())), config.owner
    inputs += config.file_origins

    def identify() -> Identity:
        if declared is None:
            return Identity(digest(["", owner]), owner)
        return Identity(
            digest([declared.identity(), owner]),
            owner,
            declared.digests,
            label_as if declared.is_lone_agent else None,
            declared.has_tool,
        )

    def label_as(name: str) -> str:
        return label(settings.kind, digest([name, inputs]))

    return parent.nested(settings.kind, settings.name, digest([settings.name, inputs]), identify)


def _add_limits(step: Step, settings: RunSettings) -> None:
    if settings.limits:
        from crewai_py.run.limits import Budget

        step.budget = Budget(settings.limits)
        step.update(budgets=(*step.context.budgets, step.budget))
    if settings.rate_limit:
        step.update(rate_limits=(*step.context.rate_limits, settings.rate_limit))


def _add_listeners(step: Step, config: RunConfig, settings: RunSettings) -> list[UserListener]:
    """Returns those that stand for functions of the user's."""
    if queue := config.queue:
        step.add_listeners(lambda event, _: queue.put(event))
    of_users = []
    given = config.options.get("on_event")
    is_logged = settings.logger or step.context.logger.isEnabledFor(logging.INFO)
    if given or settings.on_event or settings.on_progress or settings.verbose or is_logged:
        from crewai_py.run import listeners

        listeners.add_reporting(step, settings.verbose, settings.logger)
        added = [listeners.as_listener(each) for each in settings.on_event]
        if settings.on_progress:
            added.append(
                listeners.ProgressListener(settings.on_progress, step.key, settings.task_count)
            )
        added += map(listeners.as_listener, as_listeners(given, "kickoff"))
        step.add_listeners(*added)
        of_users = [each for each in added if isinstance(each, listeners.UserListener)]
    if around := block_listeners.get():
        step.add_listeners(*around)
    return of_users


async def _flush(listeners: Sequence[UserListener], step: Step) -> None:
    for listener in listeners:
        await listener.flush(hurry=step.stopped is not None)


def _claim(
    step: Step, config: RunConfig, declared: Declared | None
) -> AbstractAsyncContextManager[None]:
    """The root of a recorded run holds it in the journal, so that no other worker adds to it."""
    if step.key or not step.is_recorded:
        return contextlib.nullcontext()
    header: Json = {
        "type": "run",
        "kind": "crew" if step.kind == "kickoff" else step.kind,
        "name": step.name,
        "owner": step.context.owner,
        "batch": config.part_of,
        "inputs": stored_inputs(config.inputs),
        "nonce": step.context.nonce,
        **config.header,
    }
    if declared and step.kind == "kickoff":
        header["tasks"] = declared.digests
    return step.claimed(header, config.inherited)


def _attach_run(error: Exception, step: Step, partial: Any) -> None:
    """An error that ends a run carries the run's id and its output so far."""
    carried = {"run_id": step.context.run_id, "partial": partial}
    if not isinstance(error, CrewError):  # A flow step's own, whose attributes stay.
        vars(error).update({name: carried[name] for name in carried if not hasattr(error, name)})
    # A stop from above is the enclosing run's error, and carries that run's output.
    elif not (step.parent and error is step.parent.stop_reason()):
        vars(error).update(carried)


# What a kickoff is given


def run_config(
    inputs: Inputs | None, given: RunOptions, defaults: Any = None, also: Collection[str] = ()
) -> RunConfig:
    """Checks a kickoff's arguments. `defaults` is the crew or flow; `also` has more keywords."""
    options: Any = {name: getattr(defaults, name, None) for name in _DEFAULTED}
    options = {name: each for name, each in (*options.items(), *given.items()) if each is not None}
    if given or options:
        _check_options(given, options, also)
    if not (inputs is None or isinstance(inputs, Mapping)):
        expect(False, "kickoff(inputs=)", 'a dict such as {"topic": "bees"}', inputs)
    return RunConfig(inputs or {}, options)


def _check_options(given: RunOptions, options: RunOptions, also: Collection[str]) -> None:
    for keyword in given.keys() - RunOptions.__optional_keys__ - set(also):
        hint = suggestion(keyword, sorted({"inputs", *RunOptions.__annotations__, *also}))
        raise ConfigError(f"A kickoff has no keyword {keyword!r}. {hint}")
    if "run_id" in options:
        expect_text(options["run_id"], "kickoff(run_id=)", required=True)
    expect_text(options.get("owner"), "kickoff(owner=)")
    if "cancel" in options:
        from crewai_py.run.cancel import CancelToken

        expect_instance(options["cancel"], CancelToken, "kickoff(cancel=)")
    if "journal" in options:
        from crewai_py.journal.base import Journal
        from crewai_py.run.replay import MemoryLog

        journal, wanted = options["journal"], 'a journal such as SQLiteJournal("runs.db")'
        expect(isinstance(journal, Journal | MemoryLog), "journal=", wanted, journal)
    expect_callable(options.get("reviewer"), "reviewer=")
    expect_positive(options.get("decision_timeout"), "decision_timeout=")
    as_listeners(options.get("on_event"), "kickoff")


def as_listeners(given: Any, owner: str) -> list[OnEvent]:
    functions = as_list(given, f"{owner}(on_event=)")
    for function in functions:
        expect(callable(function), f"{owner}(on_event=)", "a function of an event", function)
    return functions


async def with_recorded_inputs(config: RunConfig) -> RunConfig:
    """With the inputs that a journal would give back, so a run is the same live and resumed."""
    outer = config.batch or _step_to_join(config)
    if not ("journal" in config.options or (outer and outer.is_recorded)):
        return config
    stored = stored_inputs(config.inputs)
    if not stored and not config.batch and (run := await _stored_run(config)):
        stored = dict(run.inputs)
        if stored and run.owner != config.owner:
            from crewai_py.journal.records import not_found

            raise not_found(run.run_id)
    return changed(config, inputs=loaded_inputs(stored))


async def refuse_if_new(config: RunConfig, mistake: ConfigError) -> None:
    """Raise `mistake` before the run is put in the journal, unless the run is there already."""
    if config.journal and not await _stored_run(config, config.owner):
        raise mistake


async def _stored_run(config: RunConfig, owner: str | None = None) -> RunInfo | None:
    if config.journal and (run_id := config.options.get("run_id")):
        with contextlib.suppress(RunNotFound):
            return await config.journal.run_async(run_id, owner=owner)
    return None


def stored_inputs(inputs: Inputs) -> dict[str, Any]:
    """As JSON. Paths are marked, since an output file trusts a path and not text."""
    if "$paths" in inputs:
        raise ConfigError("The journal keeps the name '$paths' for itself. Rename that input.")
    try:
        stored = dict(to_json(dict(inputs)))
    except InvalidValue as invalid:
        raise ConfigError(
            f"The journal cannot store the input {invalid}. Pass plain data as inputs, and live "
            "objects as deps=."
        ) from None
    paths = [str(name) for name, value in inputs.items() if isinstance(value, os.PathLike)]
    return stored | {"$paths": paths} if paths else stored


def loaded_inputs(stored: Inputs) -> dict[str, Any]:
    from pathlib import Path

    paths = stored.get("$paths", ())
    return {k: Path(v) if k in paths else v for k, v in stored.items() if k != "$paths"}
