"""A flow's graph as a Mermaid diagram."""

from __future__ import annotations

import re
from collections.abc import Iterator

from crewai_py.flow.graph import Declared, Graph
from crewai_py.flow.triggers import Trigger


def diagram(graph: Graph) -> str:
    lines = []
    for step in graph.steps.values():
        shape = "{%s}" if step.routes else "([%s])" if step in graph.first else "[%s]"
        lines.append(f"s{step.index}" + shape % _quoted(step.name))
    for step in graph.steps.values():
        if step.trigger:
            lines += _edges(graph, step, step.trigger, f"s{step.index}", f"s{step.index}")
    return "flowchart TD\n" + "".join(f"    {line}\n" for line in lines)


def _edges(graph: Graph, step: Declared, trigger: Trigger, to: str, place: str) -> Iterator[str]:
    """An `and_` is a node of its own. The arrows of an `or_` meet at their target."""
    if trigger.kind == "and":
        yield f'{place}_all(("all")) --> {to}'
        to = f"{place}_all"
    for index, part in enumerate(trigger.parts):
        yield from _edges(graph, step, part, to, f"{place}_{index}")
    if not trigger.parts:
        ended, routers = graph.step_of(trigger, step), graph.routers_of(trigger)
        certain = [each for each in routers if each.labels is not None]
        yield from (f"s{each.index} --> {to}" for each in ended)
        for each in certain if certain or ended else routers:
            yield f"s{each.index} -. {_quoted(trigger.name)} .-> {to}"


def _quoted(text: str) -> str:
    return '"' + re.sub(r"[^\w .,-]|^_", lambda found: f"#{ord(found[0])};", text) + '"'
