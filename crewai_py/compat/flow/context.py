"""What the code inside a CrewAI flow can know of it, and how a flow tells the event bus."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from crewai_py.compat import events
from crewai_py.compat.plain_data import state_data

current_flow_id = ContextVar[str | None]("crewai_py.flow_id", default=None)
"""That of the outermost flow, as is the name."""
current_flow_name = ContextVar[str | None]("crewai_py.flow_name", default=None)
current_flow_method_name = ContextVar[str]("crewai_py.flow_method_name", default="unknown")
flow_input_files = ContextVar[Mapping[str, Any] | None]("crewai_py.flow_files", default=None)
"""What the flow's kickoff was given as `input_files`, for every crew that its steps kick off."""


@contextlib.contextmanager
def setting(values: Mapping[ContextVar[Any], Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for variable, value in values.items():
            stack.callback(variable.reset, variable.set(value))
        yield


def name_of(flow: Any) -> str:
    return flow.name if flow.name and isinstance(flow.name, str) else type(flow).__name__


def announce(flow: Any, kind: type[events.BaseEvent], **fields: Any) -> None:
    """A `state` goes as plain data, so that a handler that keeps it sees no later change."""
    if "state" in fields and events.crewai_event_bus.is_heard():
        fields["state"] = state_data(fields["state"])
    events.crewai_event_bus.emit(flow, kind(flow_name=name_of(flow), **fields))
