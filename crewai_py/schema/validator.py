"""Validates JSON values against a prepared schema.

An assertion is a keyword that judges a value by itself, and yields what is wrong. An applicator
applies subschemas: it yields a node and a value, and is sent the finished `Visit`. The validator
keeps the applicators on a stack of its own, so no schema or value can exhaust Python's stack.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Generator, Hashable, Iterable, Iterator, Sequence
from typing import Any, Literal

from crewai_py._util.checks import expect_flag
from crewai_py.schema.document import Node, Pattern, SchemaDocument, prepare
from crewai_py.schema.values import (
    KINDS,
    Key,
    Problem,
    clip,
    describe,
    excerpt,
    identity,
    is_whole_float,
    kind_of,
    lines,
    listing,
    not_json,
)

Scope = tuple[tuple[str, Node], ...]
"""The dynamic anchors in force, the outermost of each name."""
_Query = tuple[Node, Any]


_Steps = Generator[_Query, "Visit", None]

_Assertion = Callable[[Any, Any], Iterator[str]]


def validate(value: Any, schema: dict[str, Any] | bool, *, formats: bool = False) -> list[str]:
    """The problems of a JSON value under a JSON Schema, as `path: reason`; empty when valid.

    `format` is only checked with `formats=True`. A malformed schema raises `ConfigError`.
    """
    expect_flag(formats, "validate(formats=)")
    return lines(Validation(prepare(schema), "rfc" if formats else None).problems(value))


class Validation:
    """The checks made for one call.

    It remembers every verdict that took subschemas, so each pair of node and value is judged
    once, however many branches of nested unions lead to it.
    """

    is_lenient = False
    """Whether it passes some values that the schema refuses, which may still need repair."""

    def __init__(self, document: SchemaDocument, formats: Literal["rfc", "python"] | None) -> None:
        self.document = document
        self._formats = formats
        # A visit keeps its value alive, so the value's `id` cannot be reused.
        self._visits: dict[tuple[Node, int, Scope], Visit] = {}

    def problems(self, value: Any) -> Collection[Problem]:
        problem = not_json(value)
        return [problem] if problem else self.visit(self.document.root, value).problems

    def visit(self, node: Node, value: Any, scope: Scope = ()) -> Visit:
        stack: list[tuple[Visit, _Steps]] = []
        answer = self._begin(node, value, scope, stack)
        while stack:
            at, steps = stack[-1]
            try:
                # An applicator that has not started yet is waiting for no answer.
                node, value = next(steps) if answer is at else steps.send(answer)
            except StopIteration:
                answer = stack.pop()[0]
            else:
                answer = self._begin(node, value, at.scope, stack)
        return answer

    def _begin(self, node: Node, value: Any, scope: Scope, stack: list[Any]) -> Visit:
        """Judge the value by itself, and put any work on subschemas on the stack."""
        kind = KINDS.get(type(value)) or kind_of(value)
        may_mismatch, assertions, format_name, applicators = node.plans.get(kind) or _plan(
            node, kind
        )
        key = (node, id(value), scope)
        if applicators and key in self._visits:
            return self._visits[key]
        at = Visit(node, value, widened(scope, node) if node.dynamic_anchors else scope)
        if may_mismatch and (problem := mismatch(node, value)):
            at.report(problem)
            return at
        for check, argument in assertions:
            for reason in check(argument, value):
                at.report(Problem(reason))
        if format_name and self._formats:
            from crewai_py.schema.formats import example_if_invalid

            if example := example_if_invalid(value, format_name, self._formats):
                at.report(Problem(f'expected {format_name} like "{example}", got {excerpt(value)}'))
        if applicators:
            self._visits[key] = at
            for applicator, argument in reversed(applicators):
                stack.append((at, applicator(at, argument)))
        return at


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


def _plan(node: Node, kind: str) -> tuple[bool, list[Any], str | None, list[Any]]:
    """The node's checks for one kind of value, which are worked out once and kept on the node."""
    given = node.keywords
    may_mismatch = "const" in given or "enum" in given or not _takes_kind(node, kind)
    assertions = [(check, given[k]) for k, check in _ASSERTIONS.get(kind, {}).items() if k in given]
    format_name = given.get("format") if kind == "string" else None
    applicators = [
        (applicator, given[k])
        for k, (of_kind, applicator) in _APPLICATORS.items()
        if k in given and of_kind in (kind, None)
    ]
    plan = node.plans[kind] = may_mismatch, assertions, format_name, applicators
    if not any(plan):
        node.accepted.update(cls for cls, name in KINDS.items() if name == kind)
    return plan


def _takes_kind(node: Node, kind: str) -> bool:
    types = node.keywords.get("type")
    return types is None or kind in types or (kind == "integer" and "number" in types)


def widened(scope: Scope, node: Node) -> Scope:
    """The scope inside `node`."""
    return tuple((node.dynamic_anchors | dict(scope)).items())


def dynamic_target(scope: Scope, reference: tuple[str, Node]) -> Node:
    return dict(scope).get(*reference)


def mismatch(node: Node, value: Any) -> Problem | None:
    """A wrong type or choice. It is reported alone, as other complaints would be noise."""
    for keyword in ("const", "enum"):
        choices = node.keywords.get(keyword)
        if choices is not None and identity(value) not in choices.values:
            reason = describe(value) if choices.labels else "no value is allowed here"
            return Problem(reason, expected=choices.labels)
    if _takes_kind(node, kind_of(value)):
        return None
    types = node.keywords["type"]
    if "integer" in types and is_whole_float(value):
        return None
    return Problem(describe(value), expected=types)


def _bound(holds: Callable[[Any, Any], bool], words: str) -> _Assertion:
    def check(limit: Any, value: Any) -> Iterator[str]:
        if not holds(value, limit):
            yield f"expected {words} {excerpt(limit)}, got {excerpt(value)}"

    return check


def _size(holds: Callable[[Any, Any], bool], words: str, one: str, many: str) -> _Assertion:
    def check(limit: Any, value: Any) -> Iterator[str]:
        if not holds(len(value), limit):
            yield f"expected {words} {int(limit)} {one if limit == 1 else many}, got {len(value)}"

    return check


def _multiple_of(step: float, value: float) -> Iterator[str]:
    from fractions import Fraction

    # Exact, and by the digits as written: 0.3 is a multiple of 0.1, though not in binary.
    a, b = (Fraction(repr(n)) if isinstance(n, float) else n for n in (value, step))
    if a % b:
        yield f"expected a multiple of {excerpt(step)}, got {excerpt(value)}"


def _pattern(pattern: Pattern, value: str) -> Iterator[str]:
    if not pattern.search(value):
        yield f"expected a match for the pattern {clip(pattern.source, 200)}, got {excerpt(value)}"


def _unique_items(wanted: bool, value: list[Any]) -> Iterator[str]:
    if not wanted:
        return
    first: dict[Hashable, int] = {}
    for index, item in enumerate(value):
        if (earlier := first.setdefault(identity(item), index)) != index:
            yield f"expected unique items, but [{index}] repeats [{earlier}]"


def _required(names: list[str], value: dict[str, Any]) -> Iterator[str]:
    for name in names:
        if name not in value:
            yield f"missing required property {excerpt(name, 100)}"


def _dependent_required(rules: dict[str, list[str]], value: dict[str, Any]) -> Iterator[str]:
    for name, others in rules.items():
        if name in value:
            for reason in _required(others, value):
                yield f"{reason}, which goes with {excerpt(name, 100)}"


_NUMBERS: dict[str, _Assertion] = {
    "minimum": _bound(operator.ge, "at least"),
    "maximum": _bound(operator.le, "at most"),
    "exclusiveMinimum": _bound(operator.gt, "more than"),
    "exclusiveMaximum": _bound(operator.lt, "less than"),
    "multipleOf": _multiple_of,
}
_ASSERTIONS: dict[str, dict[str, _Assertion]] = {
    "integer": _NUMBERS,
    "number": _NUMBERS,
    "string": {
        "minLength": _size(operator.ge, "at least", "character", "characters"),
        "maxLength": _size(operator.le, "at most", "character", "characters"),
        "pattern": _pattern,
    },
    "array": {
        "minItems": _size(operator.ge, "at least", "item", "items"),
        "maxItems": _size(operator.le, "at most", "item", "items"),
        "uniqueItems": _unique_items,
    },
    "object": {
        "required": _required,
        "dependentRequired": _dependent_required,
        "minProperties": _size(operator.ge, "at least", "property", "properties"),
        "maxProperties": _size(operator.le, "at most", "property", "properties"),
    },
}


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


def _ref(at: Visit, target: Node) -> _Steps:
    at.merge((yield target, at.value))


def _dynamic_ref(at: Visit, reference: tuple[str, Node]) -> _Steps:
    return _ref(at, dynamic_target(at.scope, reference))


def _all_of(at: Visit, nodes: Iterable[Node]) -> _Steps:
    for node in nodes:
        at.merge((yield node, at.value))


def _any_of(at: Visit, nodes: list[Node]) -> Generator[_Query, Visit, int]:
    visits = []
    for node in nodes:
        visits.append((yield node, at.value))
    passed = [visit for visit in visits if not visit.problems]
    for visit in passed:
        at.merge(visit)
    if not passed:
        _explain(at, visits)
    return len(passed)


def _one_of(at: Visit, nodes: list[Node]) -> _Steps:
    if (count := (yield from _any_of(at, nodes))) > 1:
        at.report(Problem(f"{describe(at.value)} fits {count} alternatives, but must fit only one"))


def _not(at: Visit, node: Node) -> _Steps:
    if not (yield node, at.value).problems:
        names = [excerpt(name) for name in node.keywords.get("required", ())]
        what = f"having {listing(names, 'and')}" if names else describe(at.value)
        at.report(Problem(f"{what} is not allowed here"))


def _if(at: Visit, condition: Node) -> _Steps:
    test = yield condition, at.value
    if not test.problems:
        at.merge(test)
    if branch := at.node.keywords.get("else" if test.problems else "then"):
        at.merge((yield branch, at.value))


def _dependent_schemas(at: Visit, nodes: dict[str, Node]) -> _Steps:
    return _all_of(at, (node for name, node in nodes.items() if name in at.value))


def _properties(at: Visit, nodes: dict[str, Node]) -> _Steps:
    for name, item in at.value.items():
        if name not in nodes:
            continue
        if type(item) in nodes[name].accepted:
            at.evaluated.add(name)
        else:
            at.adopt(name, (yield nodes[name], item))


def _pattern_properties(at: Visit, nodes: dict[Pattern, Node]) -> _Steps:
    for pattern, node in nodes.items():
        for name in filter(pattern.search, at.value):
            at.adopt(name, (yield node, at.value[name]))


def _other_properties(at: Visit, node: Node) -> _Steps:
    for name, item in at.value.items():
        if name in at.evaluated:
            continue
        if node.forbids_all:
            at.evaluated.add(name)
            at.report(Problem(f"unknown property {excerpt(name)}; {_valid_names(at.node)}"))
        else:
            at.adopt(name, (yield node, item))


def _valid_names(node: Node) -> str:
    keywords = node.keywords
    parts = [node]
    if "additionalProperties" not in keywords:  # `unevaluatedProperties` sees further
        parts += [keywords.get("$ref", node), *keywords.get("allOf", ())]
        parts += [part.keywords["$ref"] for part in parts if "$ref" in part.keywords]
    names = [excerpt(name, 100) for part in parts for name in part.keywords.get("properties", ())]
    names += [f"matches of {clip(p.source, 100)}" for p in keywords.get("patternProperties", ())]
    return f"use only {listing([*dict.fromkeys(names)], 'and')}" if names else "leave it out"


def _property_names(at: Visit, node: Node) -> _Steps:
    for name in at.value:
        for problem in (yield node, name).problems:
            at.report(Problem(f"property name {excerpt(name)}: {problem}"))


def _prefix_items(at: Visit, nodes: list[Node]) -> _Steps:
    for index, query in enumerate(zip(nodes, at.value, strict=False)):
        at.adopt(index, (yield query))


def _other_items(at: Visit, node: Node) -> _Steps:
    for index, item in enumerate(at.value):
        if type(item) in node.accepted:
            at.evaluated.add(index)
        elif index not in at.evaluated:
            at.adopt(index, (yield node, item))


def _contains(at: Visit, node: Node) -> _Steps:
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
_APPLICATORS: dict[
    str, tuple[str | None, Callable[[Visit, Any], Generator[_Query, Visit, Any]]]
] = {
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
