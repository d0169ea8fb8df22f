"""One way to read and write the parts of a container: a built-in one, a dataclass or a model."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

ATOMS = frozenset({str, int, float, bool, type(None)})
SEQUENCES = (list, deque, bytearray)
BUILT_IN = (dict, set, tuple, frozenset, *SEQUENCES)


class Unnamed(enum.Enum):
    """In place of a name, for a part that has none."""

    KEY = "{...}"
    """A member of a set, or a key of a dict."""
    ATTRIBUTES = ".__dict__"
    """Those of a subclass of a built-in container."""


def _remembered(test: Callable[[type], bool]) -> Callable[[type], bool]:
    """The tests below are made of every object in a state, at every step."""
    return functools.lru_cache(maxsize=1024)(test)


@_remembered
def is_model(kind: type) -> bool:
    return hasattr(kind, "model_fields") and hasattr(kind, "model_construct")


@_remembered
def is_record(kind: type) -> bool:
    has_fields = dataclasses.is_dataclass(kind) or is_model(kind)
    return has_fields and not issubclass(kind, (enum.Enum, *BUILT_IN))


@_remembered
def is_container(kind: type) -> bool:
    if issubclass(kind, enum.Enum):
        return False
    if issubclass(kind, tuple | frozenset):  # Others cannot be made again from their items.
        return kind in (tuple, frozenset) or hasattr(kind, "_make")
    return issubclass(kind, BUILT_IN) or is_record(kind)


@_remembered
def is_hashed_by_value(kind: type) -> bool:
    method: object = kind.__hash__
    return method is not None and method is not object.__hash__


def is_flat(items: Iterable[Any]) -> bool:
    """Most of a large state is so, and is then handled in bulk, with no call for each item."""
    return ATOMS.issuperset(map(type, items))


def has_attributes(value: Any) -> bool:
    return isinstance(value, BUILT_IN) and hasattr(value, "__dict__")


def contents(value: Any) -> Any:
    """What a container holds now, as a new dict or list."""
    if isinstance(value, dict):
        return dict(value.items())
    return parts_of(value).copy() if is_record(type(value)) else list(value)


def containers_in(value: Any) -> list[tuple[Any, Any]]:
    """Those that the container `value` holds directly, each after its name."""
    held, found = contents(value), list[tuple[Any, Any]]()
    if isinstance(value, dict | set | frozenset) and not is_flat(held):
        found += [(Unnamed.KEY, key) for key in held]
    if isinstance(held, dict):
        found += [] if is_flat(held.values()) else held.items()
    elif not isinstance(value, set | frozenset) and not is_flat(held):
        found += enumerate(held)
    if has_attributes(value):
        found.append((Unnamed.ATTRIBUTES, vars(value)))
    return [(name, each) for name, each in found if is_container(type(each))]


def walk(values: Iterable[Any], skip: Container[int] = ()) -> Iterator[Any]:
    """Each container in `values`, once for each place that holds it, but for the ids in `skip`."""
    entered: set[int] = set()
    waiting = [each for each in values if is_container(type(each))]
    for value in waiting:
        if id(value) not in skip:
            yield value
            if id(value) not in entered:
                entered.add(id(value))
                waiting += [each for _, each in containers_in(value)]


def parts_of(value: Any) -> dict[Any, Any]:
    """A dict's items or a record's attributes, by name. It is not always a copy."""
    if isinstance(value, dict):
        return value
    if is_model(type(value)):
        extra, private = value.__pydantic_extra__ or {}, value.__pydantic_private__ or {}
        return {**vars(value), **extra, **private}
    own: dict[str, Any] = getattr(value, "__dict__", {})
    if value.__dataclass_fields__.keys() <= own.keys():
        return own
    names = (each.name for each in dataclasses.fields(value))
    return {name: getattr(value, name) for name in names if hasattr(value, name)} | own


def part(value: Any, name: Any) -> Any:
    return value[name] if isinstance(value, (dict, tuple, *SEQUENCES)) else getattr(value, name)


def put(value: Any, name: Any, new: Any) -> None:
    """With no validation: `new` is what a step has already put in its own copy."""
    if isinstance(value, (dict, *SEQUENCES)):
        value[name] = new
    elif is_model(type(value)):
        _holder(value, name)[name] = new
    else:
        object.__setattr__(value, name, new)


def assign(value: Any, name: Any, new: Any) -> None:
    """As `put`, and a model counts the field as set, for `exclude_unset`."""
    put(value, name, new)
    if is_model(type(value)) and name in type(value).model_fields:
        value.model_fields_set.add(name)


def remove(value: Any, name: Any) -> None:
    if isinstance(value, dict):
        del value[name]
    elif is_model(type(value)):
        del _holder(value, name)[name]
    else:
        object.__delattr__(value, name)


def _holder(model: Any, name: str) -> Any:
    if name in type(model).__private_attributes__:
        return model.__pydantic_private__
    is_extra = name not in type(model).model_fields and model.__pydantic_extra__ is not None
    return model.__pydantic_extra__ if is_extra else vars(model)
