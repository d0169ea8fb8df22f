"""Python values to JSON values."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set, ValuesView
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from crewai_py.schema.formats import write_duration
from crewai_py.schema.problems import InvalidValue, Key, Problem, clip, excerpt, invalid
from crewai_py.schema.values import MAX_DEPTH, TOO_DEEP

_SCALARS: list[tuple[Any, Callable[[Any], Any]]] = [
    (bool | None, lambda value: value),
    (str, str.__str__),  # these three turn an instance of a subclass into the plain type
    (int, int.__int__),
    (float, float.__float__),
    (date | time, lambda value: value.isoformat()),
    (timedelta, write_duration),
    (Decimal | UUID, str),
    (PurePath, PurePath.as_posix),
]


def to_json(value: Any) -> Any:
    """`value` as plain JSON data, which `Shape(its type).load` turns back into it.

    Raises `InvalidValue` with the path of anything that JSON cannot hold.
    """
    return _encode(value, (), set())


def key_text(key: Any, enclosing: Iterable[int] = ()) -> str | None:
    """The property name that stands for a dict's key, if it can have one."""
    try:
        name = _encode(key, (), set(enclosing))
    except InvalidValue:
        return None
    return str(name) if type(name) in (str, int) else None


def _refusal(reason: str, path: tuple[Key, ...]) -> InvalidValue:
    return invalid([Problem(reason, path)])


def _encode(value: Any, path: tuple[Key, ...], enclosing: set[int]) -> Any:
    if type(value) in (str, int, bool):
        return value
    if isinstance(value, Enum):
        return _encode(value.value, path, enclosing)
    if (isinstance(value, float) and not math.isfinite(value)) or (
        isinstance(value, Decimal) and not value.is_finite()
    ):
        raise _refusal(f"{value} is not a JSON number", path)
    for kind, write in _SCALARS:
        if isinstance(value, kind):
            return write(value)
    if hasattr(type(value), "model_dump"):
        return _encode(_dump(value, path), path, enclosing)
    if id(value) in enclosing:
        raise _refusal("this value contains itself, which JSON cannot hold", path)
    if len(path) == MAX_DEPTH:
        raise invalid([TOO_DEEP])
    enclosing.add(id(value))
    encoded = _container(value, path, enclosing)
    enclosing.remove(id(value))
    return encoded


def _dump(model: Any, path: tuple[Key, ...]) -> Any:
    try:
        return model.model_dump(mode="json", by_alias=True)
    except (TypeError, ValueError) as error:
        raise _refusal(clip(str(error), 200), path) from error


def _container(value: Any, path: tuple[Key, ...], enclosing: set[int]) -> Any:
    if (pairs := _pairs(value)) is not None:
        encoded = {}
        for key, item in pairs:
            name = key if type(key) is str else key_text(key, enclosing)
            if name is None:
                raise _refusal(f"a {type(key).__name__} key cannot be a property name", path)
            if name in encoded:
                raise _refusal(f"two keys would both become {excerpt(name)}", path)
            encoded[name] = _encode(item, (*path, name), enclosing)
        return encoded
    binary = isinstance(value, bytes | bytearray | memoryview)
    if binary or not isinstance(value, Sequence | Set | ValuesView):
        advice = "use a dataclass, dict, list, string or number"
        raise _refusal(f"a Python {type(value).__name__} cannot be JSON; {advice}", path)
    items = [_encode(item, (*path, index), enclosing) for index, item in enumerate(value)]
    return sorted(items, key=_order) if isinstance(value, Set) else items


def _pairs(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f.name, getattr(value, f.name)) for f in dataclasses.fields(value) if f.init]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=True)
    return None


def _order(item: Any) -> tuple[str, Any]:
    plain = isinstance(item, str | int | float)
    return type(item).__name__, item if plain else json.dumps(item)
