"""The keywords that apply subschemas to a value or its members.

Each is a generator: it yields a `Query` and is sent the finished `Visit`. The validator keeps
these on a list of its own, so no schema or value can exhaust Python's stack.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

from crewai_py.schema.document import Node, Pattern
from crewai_py.schema.problems import Key, Problem, clip, excerpt, listing
from crewai_py.schema.values import KINDS, describe

Scope = tuple[tuple[str, Node], ...]
"""The dynamic anchors in force, the outermost of each name."""
Query = tuple[Node, Any]


class Visit:
    """One value held against one node."""

    __slots__ = ("evaluated", "node", "problems", "scope", "value")

    def __init__(self, node: Node, value: Any, scope: Scope) -> None:
        self.node = node
        self.value = value
        self.scope = scope
        self.problems: dict[Problem, None] = {}  # an ordered set: two routes may find one problem
        self.evaluated: set[Key] = set()  # the members that `unevaluated*` leaves alone

    def report(self, *problems: Problem) -> None:
        self.problems.update(dict.fromkeys(problems))

    def merge(self, other: Visit) -> None:
        """Take over a visit to the same value."""
        self.problems |= other.problems
        self.evaluated |= other.evaluated

    def adopt(self, key: Key, member: Visit) -> None:
        """Take over a visit to one member of the value."""
        self.evaluated.add(key)
        for problem in member.problems:
            self.problems[problem.under(key)] = None


Steps = Generator[Query, Visit, None]


def widened(scope: Scope, node: Node) -> Scope:
    """The scope inside `node`."""
    return tuple((node.dynamic_anchors | dict(scope)).items()) if node.dynamic_anchors else scope


def dynamic_target(scope: Scope, reference: tuple[str, Node]) -> Node:
    return dict(scope).get(*reference)


def member_nodes(node: Node, key: Key) -> list[Node]:
    """The subschemas that `node` itself has for one property or item."""
    keywords = node.keywords
    if isinstance(key, int):
        found, rest = keywords.get("prefixItems", [])[key : key + 1], "items"
    else:
        found = [sub for p, sub in keywords.get("patternProperties", {}).items() if p.search(key)]
        found += [keywords["properties"][key]] if key in keywords.get("properties", ()) else []
        rest = "additionalProperties"
    return found or ([keywords[rest]] if rest in keywords else [])


def wrong_kind(visit: Visit) -> bool:
    """Whether the value is not even of the type, or among the choices, that the node takes."""
    return any(problem.expected and not problem.path for problem in visit.problems)


def closest(failures: Sequence[Visit]) -> Visit:
    """The branch of a union that the value was most likely meant for."""

    def distance(visit: Visit) -> tuple[int, ...]:
        outermost = sum(not problem.path for problem in visit.problems)
        return wrong_kind(visit), bool(_wrong_tag(visit)), outermost, len(visit.problems)

    return min(failures, key=distance)


def _wrong_tag(visit: Visit) -> Problem | None:
    """The complaint about a property that has one allowed value, such as `"kind": "cat"`."""
    tags = (p for p in visit.problems if len(p.path) == len(p.expected) == 1)
    return next((tag for tag in tags if tag.expected[0] not in KINDS.values()), None)


def _explain(at: Visit, failures: Sequence[Visit]) -> None:
    best = closest(failures)
    if wrong_kind(best):
        at.report(_pooled([p for visit in failures for p in visit.problems if not p.path]))
    elif tag := _wrong_tag(best):
        at.report(_pooled([p for visit in failures for p in visit.problems if p.path == tag.path]))
    else:
        at.merge(best)


def _pooled(problems: list[Problem]) -> Problem:
    """One complaint with every branch's choices. Null is left out: it is rarely the fix."""
    choices = dict.fromkeys(c for problem in problems for c in problem.expected if c != "null")
    first = next(problem for problem in problems if problem.expected)
    return first._replace(expected=tuple(choices) or first.expected)


def _each(nodes: Iterable[Node], value: Any) -> Generator[Query, Visit, list[Visit]]:
    visits = []
    for node in nodes:
        visits.append((yield node, value))
    return visits


def _ref(at: Visit, target: Node) -> Steps:
    at.merge((yield target, at.value))


def _dynamic_ref(at: Visit, reference: tuple[str, Node]) -> Steps:
    return _ref(at, dynamic_target(at.scope, reference))


def _all_of(at: Visit, nodes: Iterable[Node]) -> Steps:
    for node in nodes:
        at.merge((yield node, at.value))


def _any_of(at: Visit, nodes: list[Node]) -> Generator[Query, Visit, int]:
    visits = yield from _each(nodes, at.value)
    passed = [visit for visit in visits if not visit.problems]
    for visit in passed:
        at.merge(visit)
    if not passed:
        _explain(at, visits)
    return len(passed)


def _one_of(at: Visit, nodes: list[Node]) -> Steps:
    if (count := (yield from _any_of(at, nodes))) > 1:
        at.report(Problem(f"{describe(at.value)} fits {count} alternatives, but must fit only one"))


def _not(at: Visit, node: Node) -> Steps:
    if not (yield node, at.value).problems:
        names = [excerpt(name) for name in node.keywords.get("required", ())]
        what = f"having {listing(names, 'and')}" if names else describe(at.value)
        at.report(Problem(f"{what} is not allowed here"))


def _if(at: Visit, condition: Node) -> Steps:
    test = yield condition, at.value
    if not test.problems:
        at.merge(test)
    if branch := at.node.keywords.get("else" if test.problems else "then"):
        at.merge((yield branch, at.value))


def _dependent_schemas(at: Visit, nodes: dict[str, Node]) -> Steps:
    return _all_of(at, (node for name, node in nodes.items() if name in at.value))


def _properties(at: Visit, nodes: dict[str, Node]) -> Steps:
    for name, item in at.value.items():
        if name in nodes:
            at.adopt(name, (yield nodes[name], item))


def _pattern_properties(at: Visit, nodes: dict[Pattern, Node]) -> Steps:
    for pattern, node in nodes.items():
        for name in filter(pattern.search, at.value):
            at.adopt(name, (yield node, at.value[name]))


def _other_properties(at: Visit, node: Node) -> Steps:
    for name in [name for name in at.value if name not in at.evaluated]:
        if node.forbids_all:
            at.evaluated.add(name)
            at.report(Problem(f"unknown property {excerpt(name)}; {_valid_names(at.node)}"))
        else:
            at.adopt(name, (yield node, at.value[name]))


def _valid_names(node: Node) -> str:
    keywords = node.keywords
    parts = [node]
    if "additionalProperties" not in keywords:  # `unevaluatedProperties` sees further
        parts += [keywords.get("$ref", node), *keywords.get("allOf", ())]
        parts += [part.keywords["$ref"] for part in parts if "$ref" in part.keywords]
    names = [excerpt(name, 100) for part in parts for name in part.keywords.get("properties", ())]
    names += [f"matches of {clip(p.source, 100)}" for p in keywords.get("patternProperties", ())]
    return f"use only {listing([*dict.fromkeys(names)], 'and')}" if names else "leave it out"


def _property_names(at: Visit, node: Node) -> Steps:
    for name in at.value:
        for problem in (yield node, name).problems:
            at.report(Problem(f"property name {excerpt(name)}: {problem}"))


def _prefix_items(at: Visit, nodes: list[Node]) -> Steps:
    for index, query in enumerate(zip(nodes, at.value, strict=False)):
        at.adopt(index, (yield query))


def _other_items(at: Visit, node: Node) -> Steps:
    for index, item in enumerate(at.value):
        if index not in at.evaluated:
            at.adopt(index, (yield node, item))


def _contains(at: Visit, node: Node) -> Steps:
    count, keywords = 0, at.node.keywords
    for index, item in enumerate(at.value):
        if not (yield node, item).problems:
            at.evaluated.add(index)
            count += 1
    least, most = keywords.get("minContains", 1), keywords.get("maxContains", count)
    if not least <= count <= most:
        limit = f"at least {least}" if count < least else f"at most {most}"
        at.report(Problem(f'expected {limit} of the items to fit "contains", got {count}'))


# Each keyword with the kind of value that it looks at (None for all). The order matters:
# `items` and `additionalProperties` take what the rows above them left, as do the last two.
APPLICATORS: dict[str, tuple[str | None, Callable[[Visit, Any], Generator[Query, Visit, Any]]]] = {
    "properties": ("object", _properties),
    "patternProperties": ("object", _pattern_properties),
    "additionalProperties": ("object", _other_properties),
    "propertyNames": ("object", _property_names),
    "dependentSchemas": ("object", _dependent_schemas),
    "prefixItems": ("array", _prefix_items),
    "items": ("array", _other_items),
    "contains": ("array", _contains),
    "$ref": (None, _ref),
    "$dynamicRef": (None, _dynamic_ref),
    "allOf": (None, _all_of),
    "anyOf": (None, _any_of),
    "oneOf": (None, _one_of),
    "not": (None, _not),
    "if": (None, _if),
    "unevaluatedProperties": ("object", _other_properties),
    "unevaluatedItems": ("array", _other_items),
}
