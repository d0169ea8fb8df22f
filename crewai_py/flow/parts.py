"""One way to read and write the parts of a dict, a list, a dataclass or a pydantic model."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any


def _remembered(test: Callable[[type], bool]) -> Callable[[type], bool]:
    """The two tests below are made of every object in a state, at every step."""
    return functools.lru_cache(maxsize=1024)(test)


@_remembered
def is_model(kind: type) -> bool:
    return hasattr(kind, "model_fields") and hasattr(kind, "model_construct")


@_remembered
def is_record(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or is_model(kind)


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
    return value[name] if isinstance(value, dict | list) else getattr(value, name)


def put(value: Any, name: Any, new: Any) -> None:
    """With no validation: `new` is what a step has already put in its own copy."""
    if isinstance(value, dict | list):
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
