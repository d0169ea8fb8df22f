"""What a flow's picture shows, as nodes and edges, and those as Mermaid's text."""

from __future__ import annotations

import enum
import inspect
import re
import types
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from crewai_py.flow.graph import Mark, Trigger, label_text, labels_of

Kind = Literal["step", "router", "and", "or", "end", "unknown", "missing"]
"""An "end" follows a label that no step waits for. "unknown" stands for several routers, any of
which may return a label. "missing" is something that a step waits for and nothing gives."""


@dataclass(frozen=True, eq=False)
class Node:
    kind: Kind
    text: str
    is_first: bool = False


@dataclass(frozen=True)
class Edge:
    source: Node
    target: Node
    label: str = ""


class Diagram:
    """A node for each step and for each `and_` or `or_`, and an edge for each trigger."""

    def __init__(
        self,
        flow: type,
        marks: Mapping[str, Mark],
        first: Collection[str],
        declared_labels: Mapping[str, Sequence[str]],
    ) -> None:
        """`declared_labels` has those of any router that lists them outside its own code."""
        self.title = flow.__name__
        self.nodes: list[Node] = []
        self.edges: list[Edge] = []
        self._steps = {
            name: self._add("router" if mark.routes else "step", name, name in first)
            for name, mark in marks.items()
        }
        self._named_after_labels = {
            name
            for name, mark in marks.items()
            if mark.trigger and Trigger("text", name) in mark.trigger.leaves()
        }
        self._routers: dict[str, list[Node]] = {}
        """By a label that they return."""
        self._open_routers: list[Node] = []
        """Those whose labels show only when they run."""
        self._likely_routers: dict[str, list[Node]] = {}
        """The open ones, by a text in their code."""
        self._unknown: Node | None = None

        routes: list[tuple[Node, str]] = []
        for name, node in self._steps.items():
            if node.kind == "router":
                labels = self._add_router(node, getattr(flow, name), declared_labels.get(name))
                routes += [(node, label) for label in labels if label]
        for name, mark in marks.items():
            if mark.trigger:
                self._connect(mark.trigger, self._steps[name], name)
        heard = {(edge.source, edge.label) for edge in self.edges}
        for router, label in routes:
            if (router, _visible(label)) not in heard:
                self.edges.append(Edge(router, self._add("end", ""), _visible(label)))
        self.edges = list(dict.fromkeys(self.edges))

    def mermaid(self) -> str:
        ids = {node: f"s{index}" for index, node in enumerate(self.nodes)}
        lines = [ids[node] + _mermaid_shape(node) for node in self.nodes]
        for edge in self.edges:
            arrow = f"-. {_mermaid_text(edge.label)} .->" if edge.label else "-->"
            lines.append(f"{ids[edge.source]} {arrow} {ids[edge.target]}")
        lines += [f"style {ids[node]} stroke-width:3px" for node in self.nodes if node.is_first]
        return "flowchart TD\n" + "".join(f"    {line}\n" for line in lines)

    def _add(self, kind: Kind, text: str, is_first: bool = False) -> Node:
        self.nodes.append(Node(kind, _visible(text), is_first))
        return self.nodes[-1]

    def _add_router(
        self, node: Node, method: Callable[..., Any], declared: Sequence[str] | None
    ) -> Sequence[str]:
        """Returns the labels that it is known to have."""
        labels = declared or labels_of(method)
        if labels is None:
            self._open_routers.append(node)
            for text in set(_texts_in(method)):
                self._likely_routers.setdefault(text, []).append(node)
        for label in labels or ():
            self._routers.setdefault(label, []).append(node)
        return labels or ()

    def _connect(self, trigger: Trigger, target: Node, listener: str) -> None:
        if not trigger.parts:
            self.edges += self._edges_for(trigger, target, listener)
            return
        if len(trigger.parts) > 1 and trigger.kind != target.kind:
            join = self._add("and", "and") if trigger.kind == "and" else self._add("or", "or")
            self.edges.append(Edge(join, target))
            target = join
        for part in trigger.parts:
            self._connect(part, target, listener)

    def _edges_for(self, leaf: Trigger, target: Node, listener: str) -> list[Edge]:
        label, is_text = _visible(leaf.name), leaf.kind == "text"
        sources = [(each, label) for each in self._routers.get(leaf.name, ()) if is_text]
        is_only_label = leaf.name == listener or (is_text and leaf.name in self._named_after_labels)
        if leaf.name in self._steps and not is_only_label:
            sources.append((self._steps[leaf.name], ""))
        elif is_text:
            sources += [(each, label) for each in self._likely_routers.get(leaf.name, ())]
        if not sources and is_text and self._open_routers:
            sources.append((self._any_open_router(), label))
        if not sources:
            sources.append((self._add("missing", leaf.name), ""))
        if len(sources) > 1 and target.kind == "and":  # It waits for only one of these.
            join = self._add("or", "or")
            return [Edge(join, target), *(Edge(source, join, text) for source, text in sources)]
        return [Edge(source, target, text) for source, text in sources]

    def _any_open_router(self) -> Node:
        """Several share a node, or each would need an edge for every such label."""
        if len(self._open_routers) == 1:
            return self._open_routers[0]
        if self._unknown is None:
            self._unknown = self._add("unknown", "?")
            self.edges += [Edge(router, self._unknown) for router in self._open_routers]
        return self._unknown


def _texts_in(router: Callable[..., Any]) -> Iterator[str]:
    """The texts that a router's code holds, or names as a global or as a member of an enum."""
    function = inspect.unwrap(router)
    found: list[object] = [getattr(function, "__code__", None)]
    while found:
        value = found.pop()
        if isinstance(value, types.CodeType):
            named = [function.__globals__.get(name) for name in value.co_names]
            for each in named:
                if isinstance(each, enum.EnumType):
                    found += map(each.__members__.get, value.co_names)
            found += [*value.co_consts, *filter(label_text, named)]
        elif isinstance(value, tuple | frozenset):
            found += value
        elif text := label_text(value):
            yield text


def _visible(text: str) -> str:
    """With line breaks, other control characters and lone surrogates as Python writes them."""
    return "".join(
        ascii(each)[1:-1] if unicodedata.category(each) in ("Cc", "Cs", "Zl", "Zp") else each
        for each in text
    )


_MERMAID_SHAPES: dict[Kind, tuple[str, str]] = {
    "step": ("[", "]"),
    "router": ("{", "}"),
    "and": ("[\\", "/]"),
    "or": ("((", "))"),
    "end": ("(((", ")))"),
    "unknown": ("{{", "}}"),
    "missing": (">", "]"),
}
# Mermaid reads even quoted text as Markdown and HTML, and finds "direction TB" anywhere in a line.
# So all is written by its number but words, and one space, hyphen or underscore between two words.
_MERMAID_SPECIAL = re.compile(r"(?<=direction) |[^\w -]|(?<![^\W_])[ _-]|[ _-](?![^\W_])")


def _mermaid_shape(node: Node) -> str:
    is_plain_start = node.is_first and node.kind == "step"
    opening, closing = ("([", "])") if is_plain_start else _MERMAID_SHAPES[node.kind]
    return opening + _mermaid_text(node.text or " ") + closing


def _mermaid_text(text: str) -> str:
    return '"' + _MERMAID_SPECIAL.sub(lambda found: f"#{ord(found[0])};", text) + '"'
