"""What `Annotated` adds to a type. Other libraries' markers are known by their attributes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import MISSING
from decimal import Decimal
from typing import Any

from crewai_py.schema.builders import Part, Schema, construct
from crewai_py.schema.encoding import to_json
from crewai_py.schema.records import OPTIONAL, Field

_BOUNDS: dict[str, tuple[str, str, Callable[[Any, Any], bool]]] = {
    "ge": ("minimum", "at least", operator.ge),
    "le": ("maximum", "at most", operator.le),
    "gt": ("exclusiveMinimum", "more than", operator.gt),
    "lt": ("exclusiveMaximum", "less than", operator.lt),
    "multiple_of": ("multipleOf", "a multiple of", lambda value, step: not value % step),
}
_SIZES = {"string": "Length", "array": "Items", "object": "Properties"}


def is_field_info(marker: Any) -> bool:
    """Whether this is what pydantic's `Field(...)` returns, or something like it."""
    return all(hasattr(marker, name) for name in ("default", "default_factory", "description"))


def field_info(field: Field) -> Any:
    """The `Field(...)` that holds this field's default, as that default or inside `Annotated`."""
    if field.default is not MISSING:
        return field.default if is_field_info(field.default) else None
    return next(filter(is_field_info, getattr(field.annotation, "__metadata__", ())), None)


def default_of(info: Any) -> Any:
    """The default that a pydantic `Field(...)` stands for; `OPTIONAL` if a factory makes it."""
    if info.default_factory not in (None, MISSING):
        return OPTIONAL
    absent = info.default is ... or type(info.default).__name__ == "PydanticUndefinedType"
    return MISSING if absent or getattr(info, "is_required", bool)() else info.default


def annotated(part: Part, marker: Any) -> Part:
    if isinstance(marker, str):
        return part.noting({"description": marker})
    if isinstance(marker, dict):
        return part.noting(to_json(marker))
    for inner in getattr(marker, "metadata", ()) if is_field_info(marker) else ():
        part = annotated(part, inner)
    for name in _BOUNDS:
        if (limit := getattr(marker, name, None)) is not None:
            part = _bounded(part, name, limit)
    if type(marker).__name__ == "Predicate":
        part = _satisfying(part, marker.func)
    return part.noting(_keywords(marker, part.schema))


def _keywords(marker: Any, schema: Schema) -> Schema:
    pattern = getattr(marker, "pattern", None)
    keywords = {
        "description": getattr(marker, "description", getattr(marker, "documentation", None)),
        "pattern": getattr(pattern, "pattern", pattern),
    }
    for kind in _kinds(schema) & _SIZES.keys() or _SIZES:
        keywords["min" + _SIZES[kind]] = getattr(marker, "min_length", None) or None
        keywords["max" + _SIZES[kind]] = getattr(marker, "max_length", None)
    return {keyword: value for keyword, value in sorted(keywords.items()) if value is not None}


def _kinds(schema: Schema) -> set[str]:
    return {str(schema.get("type"))}.union(*map(_kinds, schema.get("anyOf", ())))


def _satisfying(part: Part, predicate: Callable[[Any], object]) -> Part:
    def check(built: Any) -> Any:
        if not predicate(built):
            raise ValueError(f"does not satisfy {getattr(predicate, '__name__', 'its predicate')}")
        return built

    return Part(part.schema, lambda value, seen: construct(check, part.build(value, seen)))


def _bounded(part: Part, name: str, limit: Any) -> Part:
    keyword, words, holds = _BOUNDS[name]

    def check(built: Any) -> Any:
        # Dates and decimals travel as strings, on which the schema's bounds have no hold.
        if not isinstance(built, int | float | str | None):
            exact = Decimal(str(limit)) if isinstance(built, Decimal) else limit
            if not holds(built, exact):
                raise ValueError(f"expected {words} {to_json(limit)}, got {to_json(built)}")
        return built

    checked = Part(part.schema, lambda value, seen: construct(check, part.build(value, seen)))
    if isinstance(limit, int | float | Decimal):
        return checked.noting({keyword: float(limit) if isinstance(limit, Decimal) else limit})
    return checked
