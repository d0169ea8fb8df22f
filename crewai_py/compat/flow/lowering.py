"""Makes a `crewai_py.Flow` whose steps call those of a project's flow."""

from __future__ import annotations

import contextlib
import enum
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from crewai_py import flow as core
from crewai_py.compat import events
from crewai_py.compat.flow.persistence import persistence_of
from crewai_py.compat.flow.state import id_of
from crewai_py.compat.notices import warn_once
from crewai_py.flow.triggers import Mark, Trigger, marks_of

NEVER = "no label"
"""What a router waits for that has no condition of its own."""
_BEGIN = "the start"


def first_steps(marks: dict[str, Mark]) -> list[str]:
    starts = [name for name, mark in marks.items() if mark.starts]
    at_once = (None, Trigger("text", NEVER))
    return [name for name in starts if marks[name].trigger in at_once] or starts


def plain_flow(flow: type) -> type[core.Flow[Any]]:
    """Its instance finds the project's flow in `source`."""
    marks = marks_of(flow)
    live = _reachable(marks)
    if idle := [name for name in marks if name not in live]:
        warn_once(f"Nothing can set off these steps of {flow.__name__}: {', '.join(idle)}.")
    routers = [marks[name] for name in live if marks[name].routes]
    # In CrewAI a step's routers run before its listeners, who here wait for a relay beside them.
    routed = {leaf.name for each in routers if each.trigger for leaf in each.trigger.leaves()}
    first = first_steps(marks)
    steps: dict[str, Any] = {_BEGIN: core.start()(lambda _: None)}
    for name in live:
        mark = marks[name]
        relayed = set() if mark.routes else routed & {*live} - {name}
        trigger = _pruned(mark.trigger, live, bool(routers), relayed)
        step = _step(name, getattr(flow, name), mark)
        if name in first:
            trigger = core.or_(_BEGIN, trigger) if trigger else Trigger("text", _BEGIN)
        assert trigger, "a step that can run is first, or waits for what can happen"
        steps[_own(name)] = (core.router if mark.routes else core.listen)(trigger)(step)
        for leaf in mark.trigger.leaves() if mark.trigger else ():
            if leaf.name in relayed:
                steps[_relay(leaf.name)] = core.listen(_own(leaf.name))(lambda _, result: result)
    return type(flow.__name__, (core.Flow,), steps)


def _own(name: str) -> str:
    """A step may have a name that the core's class has too."""
    return f"{name}()" if hasattr(core.Flow, name) or name == "source" else name


def _relay(name: str) -> str:
    return f"{name}, routed"


def _reachable(marks: dict[str, Mark]) -> list[str]:
    """The core refuses a step that waits for what cannot happen. CrewAI just never runs it."""
    live = first_steps(marks)
    while True:
        routes = any(marks[name].routes for name in live)
        due = [n for n, m in marks.items() if n in live or _pruned(m.trigger, live, routes, set())]
        if len(due) == len(live):
            return due
        live = due


def _pruned(
    trigger: Trigger | None, live: list[str], routes: bool, relayed: set[str]
) -> Trigger | None:
    """The part of it that can happen. With a router about, any label can."""
    if trigger is None:
        return None
    if not trigger.parts:
        name = _relay(trigger.name) if trigger.name in relayed else _own(trigger.name)
        return Trigger("text", name) if routes or trigger.name in live else None
    parts = [part for each in trigger.parts if (part := _pruned(each, live, routes, relayed))]
    is_possible = len(parts) == len(trigger.parts) or (parts and trigger.kind == "or")
    return Trigger(trigger.kind, parts=tuple(parts)) if is_possible else None


def _step(name: str, method: Callable[..., Any], mark: Mark) -> Callable[..., Any]:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    takes_result = any(p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD) for p in parameters)
    has_default = takes_result and parameters[0].default is not parameters[0].empty
    count = takes_result and not (has_default and not mark.trigger)

    def step(self: Any, result: Any) -> Any:
        with _reported(self.source, name) as results:
            results.append(getattr(self.source, name)(*[result][:count]))
        return _label(results[0]) if mark.routes else results[0]

    async def step_async(self: Any, result: Any) -> Any:
        with _reported(self.source, name) as results:
            results.append(await getattr(self.source, name)(*[result][:count]))
        return _label(results[0]) if mark.routes else results[0]

    return step_async if inspect.iscoroutinefunction(inspect.unwrap(method)) else step


def _label(result: Any) -> Any:
    if isinstance(result, list | tuple):
        return [_label(each) for each in result]
    result = result.value if isinstance(result, enum.Enum) else result
    return None if result is None else _own(str(result))


@contextlib.contextmanager
def _reported(flow: Any, name: str) -> Iterator[list[Any]]:
    """Announces a step, keeps the result that is put in the list, and saves the state."""

    def announce(kind: type[events.BaseEvent], **fields: Any) -> None:
        event = kind(flow_name=type(flow).__name__, method_name=name, state=flow.state, **fields)
        events.crewai_event_bus.emit(flow, event)

    results: list[Any] = []
    announce(events.MethodExecutionStartedEvent)
    try:
        yield results
    except Exception as error:
        announce(events.MethodExecutionFailedEvent, error=error)
        raise
    flow.method_outputs.append(results[0])
    if marked := persistence_of(getattr(flow, name)) or persistence_of(type(flow)):
        (flow.persistence or marked).save_state(id_of(flow.state), name, flow.state)
    announce(events.MethodExecutionFinishedEvent, result=results[0])
