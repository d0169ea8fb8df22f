"""CrewAI's `Flow`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar, cast

from crewai_py import flow as core
from crewai_py.compat import events
from crewai_py.compat.extensible import Extensible, added_fields, take_defaults
from crewai_py.compat.flow.lowering import NEVER, plain_flow
from crewai_py.compat.flow.persistence import FlowPersistence, persistence_of
from crewai_py.compat.flow.plot import plot
from crewai_py.compat.flow.state import first_state, id_of, merge
from crewai_py.compat.keywords import warn_if_idle
from crewai_py.compat.kickoff import TRIGGER_INPUT, familiar_errors
from crewai_py.compat.notices import no_effect
from crewai_py.errors import ConfigError
from crewai_py.flow.state import declared_type
from crewai_py.flow.triggers import marks_of
from crewai_py.run.blocking import run_blocking

State = TypeVar("State")

_SETTINGS = ("initial_state", "name", "persistence", "max_method_calls")
_IDLE = ("tracing", "stream", "memory", "checkpoint", "suppress_flow_events", "input_provider")


class Flow(Extensible, Generic[State]):
    initial_state: Any = None
    name: Any = None
    persistence: FlowPersistence | None = None
    max_method_calls: int = 100

    def __init__(self, persistence: FlowPersistence | None = None, **keywords: Any) -> None:
        """Keywords that are neither settings nor the class's own fields go into the state."""
        _refuse_journal(keywords)
        take_defaults(self)
        self.persistence = persistence or self.persistence
        for name in [*keywords]:
            if name in _IDLE:
                warn_if_idle("Flow", name, keywords.pop(name))
            elif name in (*_SETTINGS, *added_fields(self)):
                setattr(self, name, keywords.pop(name))
        if keywords:
            with familiar_errors():
                merge(self.state, keywords)
        self.model_post_init(None)

    @functools.cached_property
    def state(self) -> State:
        given = self.initial_state
        return cast(State, first_state(declared_type(type(self), Flow) if given is None else given))

    @property
    def _state(self) -> State:
        """CrewAI's `state` cannot be assigned, so projects assign this."""
        return self.state

    @_state.setter
    def _state(self, value: State) -> None:
        self.state = value

    @functools.cached_property
    def method_outputs(self) -> list[Any]:
        """The results of the latest kickoff's steps, in the order in which they finished."""
        return []

    @property
    def flow_id(self) -> str:
        return id_of(self.state)

    def kickoff(self, inputs: Mapping[str, Any] | None = None, **options: Any) -> Any:
        return run_blocking(self.kickoff_async(inputs, **options))

    async def kickoff_async(self, inputs: Mapping[str, Any] | None = None, **options: Any) -> Any:
        """Merge `inputs` into the state, run the steps, and return the last result."""
        _refuse_journal(options)
        with familiar_errors():
            flow: Any = plain_flow(type(self))(max_passes=self.max_method_calls)
            self.__take(inputs or {})
        flow.source, self.method_outputs = self, []
        self.__announce(events.FlowStartedEvent, inputs=inputs)
        try:
            await flow.kickoff_async(**options)
        except Exception as error:
            if isinstance(error.__cause__, SystemExit):  # A step called exit() on its thread.
                raise error.__cause__ from None
            self.__announce(events.FlowFailedEvent, error=error)
            raise
        result = self.method_outputs[-1] if self.method_outputs else None
        self.__announce(events.FlowFinishedEvent, result=result, state=self.state)
        return result

    akickoff = kickoff_async

    def plot(self, filename: str = "crewai_flow.html", show: bool = True) -> str:
        """Draw the steps in an HTML file in a temporary folder, open it, and return its path."""
        return plot(type(self), filename, show)

    def __take(self, inputs: Mapping[str, Any]) -> None:
        if TRIGGER_INPUT in inputs and isinstance(self.state, dict):  # A model warns by itself.
            no_effect(f"A step's parameter {TRIGGER_INPUT!r}", "Read it from the state.")
        marked = [type(self), *(getattr(self, name) for name in marks_of(type(self)))]
        store = self.persistence or next(filter(None, map(persistence_of, marked)), None)
        stored = store.load_state(str(inputs["id"])) if store and "id" in inputs else None
        merge(self.state, {**(stored or {}), **inputs})

    def __announce(self, kind: type[events.BaseEvent], **fields: Any) -> None:
        events.crewai_event_bus.emit(self, kind(flow_name=type(self).__name__, **fields))


def router(condition: Any = None, *, emit: Any = None) -> Callable[[Any], Any]:
    """With no condition it is stacked on `@start` or `@listen`. `emit` only documents labels."""
    return core.router(NEVER if condition is None else condition)


def _refuse_journal(keywords: Mapping[str, Any]) -> None:
    if "journal" in keywords:  # It would restore the steps' results without their state.
        raise ConfigError("journal= is for crewai_py.Flow. Subclass that, or use @persist().")
