"""Opens a run, or joins the one that encloses the caller."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import os
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, TypeVar

from crewai_py._checks import as_list, expect, expect_instance, expect_text
from crewai_py._keywords import suggestion
from crewai_py.errors import ConfigError, LimitExceeded
from crewai_py.run.blocking import waiting_caller
from crewai_py.run.cancel import CancelToken
from crewai_py.run.context import enclosing_step
from crewai_py.run.events import Event, StepKind
from crewai_py.run.limits import Budget, Limits
from crewai_py.run.listeners import Listener
from crewai_py.run.step import Scope, Sink, Step

T = TypeVar("T")
OnEvent = Callable[[Event], Any]


class RunOptions(TypedDict, total=False):
    """The keywords that every kind of kickoff takes."""

    run_id: str | None
    """A name for the run; by default a random one."""
    deps: Any
    """Your own object, for tools, guardrails and hooks to read. It never enters a prompt."""
    owner: str | None
    """Whom the run is for."""
    cancel: CancelToken | None
    on_event: OnEvent | Sequence[OnEvent] | None
    """Listeners for this run, besides the crew's."""


@dataclass(frozen=True, slots=True)
class Launch:
    """How one run was asked for."""

    inputs: Mapping[str, Any]
    options: RunOptions
    also: Collection[str] = ()
    """Further keywords in `options`, which the caller reads."""
    sink: Sink | None = None
    batch: Step | None = None
    """The batch that the run is a row of."""
    user_messages: Sequence[str] = ()

    def __post_init__(self) -> None:
        options = self.options
        for keyword in options.keys() - RunOptions.__optional_keys__ - set(self.also):
            hint = suggestion(keyword, sorted({"inputs", *RunOptions.__annotations__, *self.also}))
            raise ConfigError(f"A kickoff has no keyword {keyword!r}. {hint}")
        wanted = 'a dict such as {"topic": "bees"}'
        expect(isinstance(self.inputs, Mapping), "kickoff(inputs=)", wanted, self.inputs)
        if options.get("run_id") is not None:
            expect_text(options["run_id"], "kickoff(run_id=)", required=True)
        expect_text(options.get("owner"), "kickoff(owner=)")
        expect_instance(options.get("cancel"), CancelToken, "kickoff(cancel=)")


def open_run(launch: Launch, name: str, kind: StepKind = "kickoff") -> Step:
    """The step of a kickoff: a new run's root, or a child of the step that it was called in."""
    options = launch.options
    parent = launch.batch or (None if options.get("run_id") else _joinable())
    outer = parent.scope if parent else Scope(run_id="")
    caller = waiting_caller()
    interruptible = options.get("cancel") or launch.sink
    scope = dataclasses.replace(
        outer,
        owner=options.get("owner") or outer.owner,
        deps=outer.deps if options.get("deps") is None else options["deps"],
        inputs=launch.inputs,
        user_messages=launch.user_messages,
        earlier=(),
        sink=launch.sink or outer.sink,
        caller=caller,
        alone=not interruptible and (outer.alone or caller is not outer.caller),
    )
    # The rows of a batch are runs of their own, unless the batch itself is inside a run.
    if parent and (parent.kind != "batch" or parent.parent):
        step = parent.child(kind, _digest(launch.inputs))
        step.scope, step.name = scope, name
    else:
        scope.run_id = options.get("run_id") or os.urandom(12).hex()
        step = Step(scope, kind, name, "", parent)
    if launch.sink:
        add_listener(step, launch.sink.put)
    return step


def set_limits(step: Step, limits: Limits | None) -> Budget | None:
    if limits is None:
        return None
    budget = Budget(limits)
    step.rescope(budgets=(*step.scope.budgets, (budget, step)))
    if limits.seconds:
        message = f"Reached Limits(seconds={limits.seconds}). Raise the limit to go further."
        step.expire_in(limits.seconds, LimitExceeded(message, limit="seconds"))
    return budget


def add_listener(step: Step, listener: Callable[[Event], None]) -> None:
    if listener not in step.scope.listeners:
        step.rescope(listeners=(*step.scope.listeners, listener))


def set_reporting(step: Step, verbose: bool, logger: logging.Logger | None) -> None:
    """Print and log what happens at and below `step`, as a crew or an agent asks."""
    if verbose:
        from crewai_py.run.console import show

        add_listener(step, show)
    logger = logger or step.scope.logger
    if logger is not step.scope.logger or logger.isEnabledFor(logging.INFO):
        from crewai_py.run.logs import EventLog

        others = tuple(each for each in step.scope.listeners if not isinstance(each, EventLog))
        listeners = (*others, EventLog(logger))
        step.rescope(logger=logger, listeners=listeners)


async def conduct(
    step: Step,
    options: RunOptions,
    listeners: Sequence[Listener],
    work: Callable[[Step], Awaitable[T]],
) -> T:
    """Pass the outermost step through its gate, with its token watching and listeners hearing."""
    listeners = [*listeners, *map(Listener, as_listeners(options.get("on_event"), "kickoff"))]
    for listener in listeners:
        add_listener(step, listener)
    token = options.get("cancel")
    with token._watching(step) if token else contextlib.nullcontext():
        try:
            result = await step.gate(work)
        except Exception:
            await _flush(listeners, step)
            raise
    await _flush(listeners, step)
    return result


def as_listeners(given: Any, owner: str) -> list[OnEvent]:
    functions = as_list(given, f"{owner}(on_event=)")
    for function in functions:
        expect(callable(function), f"{owner}(on_event=)", "a function of an event", function)
    return functions


async def _flush(listeners: Sequence[Listener], step: Step) -> None:
    for listener in listeners:
        await listener.flush(hurry=step.stopped is not None)


def _joinable() -> Step | None:
    step = enclosing_step.get()
    # Work that a tool left running in the background is on its own once the tool has returned.
    return step if step and (step.duration is None or step.stopped) else None


def _digest(inputs: Mapping[str, Any]) -> str:
    import hashlib

    ordered = sorted(inputs.items(), key=lambda item: str(item[0]))
    text = json.dumps(ordered, default=str, skipkeys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]
