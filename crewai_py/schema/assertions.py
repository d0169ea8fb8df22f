"""The keywords that judge a value by itself. Each check yields what is wrong."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from crewai_py.schema.document import Node, Pattern
from crewai_py.schema.problems import Problem, clip, excerpt
from crewai_py.schema.values import describe, identity, is_whole_float, kind_of

Assertion = Callable[[Any, Any], Iterator[str]]


def mismatch(node: Node, value: Any) -> Problem | None:
    """A wrong type or choice. It is reported alone, as other complaints would be noise."""
    for keyword in ("const", "enum"):
        choices = node.keywords.get(keyword)
        if choices is not None and identity(value) not in choices.values:
            reason = describe(value) if choices.labels else "no value is allowed here"
            return Problem(reason, expected=choices.labels)
    types, kind = node.keywords.get("type"), kind_of(value)
    if types is None or kind in types or (kind == "integer" and "number" in types):
        return None
    if "integer" in types and is_whole_float(value):
        return None
    return Problem(describe(value), expected=types)


def _bound(holds: Callable[[Any, Any], bool], words: str) -> Assertion:
    def check(limit: Any, value: Any) -> Iterator[str]:
        if not holds(value, limit):
            yield f"expected {words} {excerpt(limit)}, got {excerpt(value)}"

    return check


def _size(holds: Callable[[Any, Any], bool], words: str, one: str, many: str) -> Assertion:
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
    first: dict[Hashable, int] = {}
    for index, item in enumerate(value if wanted else ()):
        if (earlier := first.setdefault(identity(item), index)) != index:
            yield f"expected unique items, but [{index}] repeats [{earlier}]"


def _required(names: list[str], value: dict[str, Any]) -> Iterator[str]:
    for name in names:
        if name not in value:
            yield f"missing required property {excerpt(name, 100)}"


def _dependent_required(rules: dict[str, list[str]], value: dict[str, Any]) -> Iterator[str]:
    for name, others in rules.items():
        for reason in _required(others, value) if name in value else ():
            yield f"{reason}, which goes with {excerpt(name, 100)}"


_NUMBERS: dict[str, Assertion] = {
    "minimum": _bound(operator.ge, "at least"),
    "maximum": _bound(operator.le, "at most"),
    "exclusiveMinimum": _bound(operator.gt, "more than"),
    "exclusiveMaximum": _bound(operator.lt, "less than"),
    "multipleOf": _multiple_of,
}
ASSERTIONS: dict[str, dict[str, Assertion]] = {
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
