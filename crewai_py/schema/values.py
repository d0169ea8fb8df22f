"""What counts as a JSON value, and when two are equal."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

from crewai_py.schema.problems import Problem, excerpt

MAX_DEPTH = 128
TOO_DEEP = Problem(f"nested too deeply: the limit is {MAX_DEPTH} levels")

KINDS: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def kind_of(value: Any) -> str:
    """The JSON type of a value, or "" if it has none."""
    return KINDS.get(type(value)) or next((k for t, k in KINDS.items() if isinstance(value, t)), "")


def is_whole_float(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer()


def describe(value: Any) -> str:
    kind = kind_of(value)
    return kind if kind in ("null", "array", "object") else f"{kind} {excerpt(value)}"


def identity(value: Any) -> Hashable:
    """Equal for values that JSON holds equal: 1 is 1.0, but not true."""
    if isinstance(value, list):
        return ("array", *map(identity, value))
    if isinstance(value, dict):
        return frozenset(zip(value, map(identity, value.values()), strict=True))
    return ("boolean", value) if isinstance(value, bool) else value


def copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: copied(item) for name, item in value.items()}
    return [copied(item) for item in value] if isinstance(value, list) else value


def not_json(value: Any, depth: int = 0) -> Problem | None:
    """The first thing that keeps `value` from being JSON within the nesting limit."""
    kind = kind_of(value)
    if not kind:
        return Problem(f"a Python {type(value).__name__} is not a JSON value")
    if kind == "number" and not math.isfinite(value):
        return Problem(f"{excerpt(value)} is not a JSON number")
    if kind not in ("array", "object"):
        return None
    if depth == MAX_DEPTH:
        return TOO_DEEP
    for key, item in value.items() if kind == "object" else enumerate(value):
        if kind == "object" and not isinstance(key, str):
            return Problem(f"property names must be strings, got a Python {type(key).__name__}")
        if problem := not_json(item, depth + 1):
            return problem if problem is TOO_DEEP else problem.under(key)
    return None
