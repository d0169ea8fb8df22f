"""The steps of a CrewAI flow, as a graph that the core accepts and runs in CrewAI's order.

The core's steps only pass their name and their trigger's result to the `runner` of their instance.
Those that are added here have a space in their names, which no method has.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from typing import Any

from crewai_py import flow as core
from crewai_py.flow.graph import Mark, Trigger, label_text

Marks = Mapping[str, Mark]

NEVER = "no label"
"""What a router waits for that has no condition of its own."""
UNREVIEWED = ", unreviewed"
"""Ends the name of the step that does a method's work, if a person then reviews its result."""
_BEGIN = "the start"


def router(condition: Any = None, *, emit: Any = None) -> Callable[[Any], Any]:
    """With no condition it is stacked on `@start` or `@listen`. `emit` is for the picture."""
    mark = core.router(NEVER if condition is None else condition)

    def with_labels(method: Any) -> Any:
        method._flow_emit = [label_text(each) or str(each) for each in emit or ()]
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
    at_once = (None, Trigger("text", NEVER))
    return [name for name in starts if marks[name].trigger in at_once] or starts


def reachable(marks: Marks, first: list[str], *, by_labels: bool = True) -> list[str]:
    """The core refuses a step that waits for what cannot happen. CrewAI just never runs it."""
    live = first
    while True:
        routes = by_labels and any(marks[name].routes for name in live)
        due = [n for n, m in marks.items() if n in live or _pruned(m.trigger, live, routes, set())]
        if len(due) == len(live):
            return due
        live = due


def core_flow(title: str, marks: Marks, first: list[str]) -> type[core.Flow[Any]]:
    live = reachable(marks, first)
    routers = [marks[name] for name in live if marks[name].routes]
    # In CrewAI a step's routers run before its listeners. So here the listeners wait for an added
    # step, which runs beside the routers and passes the result on.
    routed = {leaf.name for each in routers if each.trigger for leaf in each.trigger.leaves()}
    steps: dict[str, Any] = {_BEGIN: core.start()(lambda self: self.runner.begin())}
    for name in live:
        mark = marks[name]
        delayed = set() if mark.routes else routed & {*live} - {name}
        trigger = _pruned(mark.trigger, live, bool(routers), delayed)
        step = _step(name, mark.routes)
        if name in first:
            trigger = core.or_(_BEGIN, trigger) if trigger else Trigger("text", _BEGIN)
        assert trigger, "a step that can run is first, or waits for what can happen"
        steps[core_name(name)] = (core.router if mark.routes else core.listen)(trigger)(step)
        for leaf in mark.trigger.leaves() if mark.trigger else ():
            if leaf.name in delayed:
                steps[_after_routers(leaf.name)] = core.listen(core_name(leaf.name))(
                    lambda _, result: result
                )
    return type(title, (core.Flow,), steps)


def core_name(name: str) -> str:
    """A step or a label may have a name that the core's class has too."""
    return f"{name}()" if hasattr(core.Flow, name) or name == "runner" else name


def _after_routers(name: str) -> str:
    return f"{name}, routed"


def _pruned(
    trigger: Trigger | None, live: list[str], routes: bool, delayed: set[str]
) -> Trigger | None:
    """The part of it that can happen. With a router about, any label can."""
    if trigger is None:
        return None
    if not trigger.parts:
        name = _after_routers(trigger.name) if trigger.name in delayed else core_name(trigger.name)
        return Trigger("text", name) if routes or trigger.name in live else None
    parts = [part for each in trigger.parts if (part := _pruned(each, live, routes, delayed))]
    is_possible = len(parts) == len(trigger.parts) or (parts and trigger.kind == "or")
    return Trigger(trigger.kind, parts=tuple(parts)) if is_possible else None


def _step(name: str, routes: bool) -> Callable[..., Any]:
    async def step(self: Any, argument: Any) -> Any:
        result = await self.runner.step(name, argument)
        return _label(result) if routes else result

    return step


def _label(result: Any) -> Any:
    if isinstance(result, list | tuple):
        return [_label(each) for each in result]
    result = result.value if isinstance(result, enum.Enum) else result
    return None if result is None else core_name(str(result))
