"""The class that a flow subclasses."""

from __future__ import annotations

import copy
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypedDict, TypeVar, Unpack, cast

from crewai_py._util.checks import (
    expect_count,
    expect_flag,
    expect_instance,
    expect_text,
    suggestion,
)
from crewai_py._util.frozen import changed
from crewai_py._util.lazy import lists_keywords
from crewai_py.errors import ConfigError
from crewai_py.flow.flow_run import FlowRun, FlowSettings, entries_for_fork
from crewai_py.flow.graph import graph_of, marks_of
from crewai_py.flow.outputs import FlowOutput
from crewai_py.flow.state import StateHolder, declared_type, made_from
from crewai_py.journal.base import Journal
from crewai_py.journal.decisions import Decision
from crewai_py.outputs import Value
from crewai_py.run.approvals import ask_until_usable
from crewai_py.run.blocking import run_blocking
from crewai_py.run.calling import enclosing_step
from crewai_py.run.events import EventQueue
from crewai_py.run.forks import forked
from crewai_py.run.hints import OutputType, Reviewer
from crewai_py.run.limits import Limits
from crewai_py.run.start import Inputs, OnEvent, RunConfig, RunOptions, as_listeners, run_config
from crewai_py.run.stream import RunStream
from crewai_py.schema import Shape

if TYPE_CHECKING:
    import os
    from pathlib import Path

    from crewai_py.flow.diagram import Diagram

if TYPE_CHECKING:
    import typing_extensions

    State = typing_extensions.TypeVar("State", default=Any)
else:
    State = TypeVar("State")

_TEXT: Any = str


class FlowOptions(TypedDict, total=False):
    name: str
    """In events and in the journal. By default the class's."""
    fail_fast: bool
    """If false, a failed step stops only the steps that wait for it."""
    max_passes: int
    """How often one step may run; 100 by default."""
    max_workers: int
    """Steps at once; by default all of a wave."""
    limits: Limits | None
    """For all the crews and agents that the steps kick off. The rest are as on a `Crew`."""
    journal: Journal | None
    reviewer: Reviewer | None
    decision_timeout: float | None
    on_event: OnEvent | Sequence[OnEvent] | None
    verbose: bool
    logger: logging.Logger | None


@lists_keywords
class Flow(Generic[State]):
    """Subclass `Flow[State]`, and mark methods with `@start()`, `@listen` and `@router`.

    An instance is one run at a time. Each kickoff begins with the state that it had before the
    first, and any fields that were assigned since the last.
    """

    initial_state: Any = None
    """The state's class, or a value to copy, in place of `Flow[State]`."""
    caller_inputs: Sequence[str] | None = None
    """The fields that a server's callers may set, besides those with no default."""
    output: FlowOutput | None = None
    """That of the latest run, even if it failed or paused."""
    _settings = FlowSettings()  # For a subclass whose `__init__` does not call ours.

    def __init__(self, state: State | None = None, **options: Unpack[FlowOptions]) -> None:
        self._settings = _checked_settings(options)
        if state is not None:
            self.state = state

    @property
    def state(self) -> State:
        return cast(State, self._holder.state)

    @state.setter
    def state(self, value: State) -> None:
        self._holder.state = value

    @functools.cached_property
    def _holder(self) -> StateHolder:
        return StateHolder(declared_type(type(self), Flow), self.initial_state)

    def kickoff(self, inputs: Inputs | None = None, **options: Unpack[RunOptions]) -> Any:
        """Put `inputs` into the state, run the steps, and return the last one's result."""
        return run_blocking(self.kickoff_async(inputs, **options))

    async def kickoff_async(
        self, inputs: Inputs | None = None, **options: Unpack[RunOptions]
    ) -> Any:
        return (await self._run(run_config(inputs, options, self._settings))).value

    def kickoff_stream(
        self,
        inputs: Inputs | None = None,
        *,
        hold: bool | None = None,
        **options: Unpack[RunOptions],
    ) -> RunStream[FlowOutput]:
        """The events of the steps, with the events and tokens of the crews in them."""
        config = run_config(inputs, options, self._settings)
        return RunStream(functools.partial(self._run, config), hold)

    def fork(
        self,
        source: str,
        /,
        *,
        at: Callable[..., Any] | str,
        occurrence: int = 1,
        state: Mapping[str, Any] | None = None,
        **options: Unpack[RunOptions],
    ) -> Any:
        """Start a new run at a step, from the state that the run `source` had before its wave.

        `occurrence` picks a pass of a loop. `state` has new values for some of the fields.
        """
        new = self.fork_async(source, at=at, occurrence=occurrence, state=state, **options)
        return run_blocking(new)

    async def fork_async(
        self,
        source: str,
        /,
        *,
        at: Callable[..., Any] | str,
        occurrence: int = 1,
        state: Mapping[str, Any] | None = None,
        **options: Unpack[RunOptions],
    ) -> Any:
        graph = graph_of(type(self))
        choose = functools.partial(entries_for_fork, graph, at, occurrence, state or {})
        config = await forked(run_config(None, options, self._settings), "flow", source, choose)
        return (await self._run(config)).value

    def ask(self, question: str, answer_type: OutputType[Value] = _TEXT) -> Value | Any:
        """In a step, ask a person. If they decline or time runs out: None, or False for a `bool`.

        A run that has to pause for the answer runs this step again from its top.
        """
        return run_blocking(Flow.ask_async(self, question, answer_type))

    async def ask_async(self, question: str, answer_type: OutputType[Value] = _TEXT) -> Value | Any:
        expect_text(question, "ask()", required=True)
        if (step := enclosing_step.get()) is None:
            raise ConfigError("ask() works only in a step of a running flow.")
        shape = Shape(answer_type)

        def answer(decision: Decision) -> Any:
            if answer_type is bool and decision.result is None:
                return decision.approve
            return shape.load(decision.result) if decision.approve else None

        shown = {"text": question, "schema": shape.schema}
        return (await ask_until_usable(step, "question", answer, **shown))[1]

    @classmethod
    def mermaid(cls) -> str:
        """The graph as the text of a Mermaid diagram."""
        return _diagram_of(cls).mermaid()

    @classmethod
    def plot(cls, filename: str | os.PathLike[str] | None = None, show: bool | None = None) -> Path:
        """Draw the graph in an HTML file, and return its path. Missing folders are made.

        With no `filename` it goes into a temporary folder, and by default opens in a browser.
        """
        from crewai_py.flow.plot import plot

        return plot(_diagram_of(cls), filename, filename is None if show is None else show)

    async def _run(self, config: RunConfig, queue: EventQueue | None = None) -> FlowOutput:
        run = FlowRun(self, graph_of(type(self)), self._settings, self._holder)
        try:
            return await run.run(changed(config, queue=queue))
        finally:
            self.output = run.output or self.output


def instance_of(given: Flow[Any] | type[Flow[Any]]) -> Flow[Any]:
    if not isinstance(given, type):
        return given
    try:
        return given()
    except TypeError as error:
        raise ConfigError(f"Cannot make a {given.__name__}: {error}. Pass an instance.") from None


def for_one_run(given: Flow[Any] | type[Flow[Any]], first_state: Any) -> Flow[Any]:
    """An instance is one run at a time, so each of many runs gets a new one or a copy.

    A copy's attributes are copied as a state is, or one run's data would be in the next one's.
    """
    if isinstance(given, type):
        return given()
    copied = copy.copy(given)
    ours = {*Flow.__annotations__, "_settings", "_holder"}
    own = {name: value for name, value in vars(given).items() if name not in ours}
    vars(copied).update(made_from(own, {}))
    copied._holder = StateHolder(given._holder.declared, first_state)
    return copied


def _diagram_of(flow: type) -> Diagram:
    from crewai_py.flow.diagram import Diagram

    return Diagram(flow, marks_of(flow), {step.name for step in graph_of(flow).first}, {})


def _checked_settings(options: Mapping[str, Any]) -> FlowSettings:
    known = ["state", *FlowOptions.__annotations__]
    for keyword in options.keys() - set(known):
        raise ConfigError(f"Flow() has no keyword {keyword!r}. {suggestion(keyword, known)}")
    settings = FlowSettings(**options)
    expect_text(settings.name, "Flow(name=)")
    expect_count(settings.max_passes, "Flow(max_passes=)", least=1)
    expect_count(settings.max_workers, "Flow(max_workers=)")
    expect_flag(settings.fail_fast, "Flow(fail_fast=)")
    expect_flag(settings.verbose, "Flow(verbose=)")
    expect_instance(settings.limits, Limits, "Flow(limits=)")
    expect_instance(settings.logger, logging.Logger, "Flow(logger=)")
    given = options.get("on_event")
    listeners = as_listeners(given, "Flow")
    return changed(
        settings, on_event=given if isinstance(given, list) else listeners
    )  # It may grow.
