"""The steps of a CrewAI flow, as a graph that the core accepts.

The core's steps only pass their name and their trigger's result to the `runner` of their instance.
Those that are added here have a space in their names, which no method has.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from crewai_py import flow as core
from crewai_py._util.checks import as_list
from crewai_py.compat.errors import familiar_errors
from crewai_py.flow.graph import Mark, Trigger, label_text, marks_of

Marks = Mapping[str, Mark]

NEVER = "no label"
"""What a router waits for that has no condition of its own."""
UNREVIEWED = ", unreviewed"
"""Ends the name of the step that does a method's work, if a person then reviews its result."""
BEGIN = "the start"
"""The core's one first step. The flow's own first steps listen to it."""

listen, or_, and_ = (familiar_errors()(each) for each in (core.listen, core.or_, core.and_))


@familiar_errors()
def start(condition: Any = None) -> Callable[[Any], Any]:
    """With no condition it is a first step, even if it is stacked with a `@listen`."""
    mark = core.start(condition)

    def as_first(method: Any) -> Any:
        method._flow_is_first = True
        return mark(method)

    return as_first if condition is None else mark


def steps_of(flow: type) -> dict[str, Mark]:
    marks = marks_of(flow)
    for name, mark in marks.items():
        is_first = getattr(getattr(flow, name), "_flow_is_first", False)
        if is_first and mark.trigger and not is_unconditional(mark):
            marks[name] = Mark(core.or_(BEGIN, mark.trigger), True, mark.routes)
    return marks


@familiar_errors()
def router(condition: Any = None, *, emit: Any = None) -> Callable[[Any], Any]:
    """With no condition it is stacked on `@start` or `@listen`. `emit` is for the picture."""
    mark = core.router(NEVER if condition is None else condition)

    def with_labels(method: Any) -> Any:
        method._flow_emit = [label_text(each) or str(each) for each in as_list(emit, "emit=")]
        return mark(method)

    return with_labels


def emitted_labels(method: object) -> list[str]:
    return getattr(method, "_flow_emit", [])


def with_review(marks: Marks, name: str, routes: bool) -> Marks:
    """The work and its review are two steps, so that a pause for the review keeps the work."""
    mark, work = marks[name], name + UNREVIEWED
    split = {
        work: Mark(mark.trigger, mark.starts),
        name: Mark(Trigger("text", work), routes=routes or mark.routes),
    }
    ordered: dict[str, Mark] = {}
    for each in marks:
        ordered |= split if each == name else {each: marks[each]}
    return ordered


def first_steps(marks: Marks) -> list[str]:
    starts = [name for name, mark in marks.items() if mark.starts]
    return [name for name in starts if is_unconditional(marks[name])] or starts


def is_unconditional(mark: Mark) -> bool:
    names = [leaf.name for leaf in mark.trigger.leaves()] if mark.trigger else [BEGIN]
    return BEGIN in names or names == [NEVER]


def reachable(marks: Marks, first: list[str], *, by_labels: bool = True) -> list[str]:
    """The core refuses a step that waits for what cannot happen. CrewAI just never runs it."""
    live = first
    while True:
        routes = by_labels and any(marks[name].routes for name in live)
        due = [n for n, m in marks.items() if n in live or _pruned(m.trigger, live, routes)]
        if len(due) == len(live):
            return due
        live = due


def core_flow(title: str, marks: Marks, first: list[str]) -> type[core.Flow[Any]]:
    live = reachable(marks, first)
    has_router = any(marks[name].routes for name in live)
    steps: dict[str, Any] = {BEGIN: core.start()(lambda self: self.runner.begin())}
    for name in live:
        mark = marks[name]
        trigger = _pruned(mark.trigger, live, has_router)
        if name in first:
            trigger = core.or_(BEGIN, trigger) if trigger else Trigger("text", BEGIN)
        assert trigger, "a step that can run is first, or waits for what can happen"
        decorator = core.router if mark.routes else core.listen
        steps[core_name(name)] = decorator(trigger)(_step(name, mark.routes))
    return type(title, (core.Flow,), steps)


def core_name(name: str) -> str:
    """A step or a label may have a name that the core's class has too."""
    return f"{name}()" if hasattr(core.Flow, name) or name == "runner" else name


def _pruned(trigger: Trigger | None, live: list[str], routes: bool) -> Trigger | None:
    """The part of it that can happen. With a router about, any label can."""
    if trigger is None:
        return None
    if not trigger.parts:
        return Trigger("text", core_name(trigger.name)) if routes or trigger.name in live else None
    parts = [part for each in trigger.parts if (part := _pruned(each, live, routes))]
    is_possible = len(parts) == len(trigger.parts) or (parts and trigger.kind == "or")
    return Trigger(trigger.kind, parts=tuple(parts)) if is_possible else None


def _step(name: str, routes: bool) -> Callable[..., Any]:
    async def step(self: Any, argument: Any) -> Any:
        result = await self.runner.step(name, argument)
        if not routes or result is None:
            return result
        return _texts(result) if isinstance(result, list | tuple) else _texts(result)[0]

    return step


def labels_in(result: Any) -> list[str]:
    """Those that a router has returned, as the core's steps listen for them."""
    return list(map(core_name, _texts(result)))


def _texts(result: Any) -> list[str]:
    given = result if isinstance(result, list | tuple) else [result]
    return [label_text(each) or str(each) for each in given if each is not None]
