"""The state of a CrewAI flow: a dict or a model that always has an `id`."""

from __future__ import annotations

import copy
import dataclasses
import functools
import typing
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from crewai_py.compat.fields import Fields
from crewai_py.compat.keywords import no_effect
from crewai_py.compile import Declaration
from crewai_py.errors import ConfigError
from crewai_py.flow.containers import is_model
from crewai_py.flow.state import updated, validated
from crewai_py.schema import InvalidValue, to_json

_MAX_DEPTH = 100


class FlowState(Fields):
    id: str = dataclasses.field(default_factory=lambda: str(uuid.uuid4()))


def first_state(template: Any) -> Any:
    """`template` is its class, or an instance to copy."""
    template = typing.get_origin(template) or template
    if not isinstance(template, type):
        state = copy.deepcopy(template)
        if is_model(type(state)):
            kind: Any = type(state)
            state = _with_id(kind).model_validate(dict(state))
    else:
        try:
            state = (_with_id(template) if is_model(template) else template)()
        except (TypeError, ValueError) as error:
            message = f"Cannot make the state {template.__name__}. Give each field a default."
            raise ConfigError(f"{message}\n{error}") from error
    values = state if isinstance(state, dict) else vars(state)
    values["id"] = values.get("id") or str(uuid.uuid4())
    return state


def merge(state: Any, values: Mapping[str, Any]) -> None:
    """Values for a model are validated, and those that it has no field for are left out."""
    if isinstance(state, dict):
        state.update(values)
        return
    takes_any = getattr(state, "model_config", {}).get("extra") == "allow"
    known = {name: value for name, value in values.items() if takes_any or name in vars(state)}
    for name in values.keys() - known:
        no_effect(f"The input {name!r}", f"The state {type(state).__name__} has no such field.")
    if is_model(type(state)):
        if known:
            _validate_into(state, {**dict(state), **known})
        return
    if dataclasses.is_dataclass(state):
        updated(state, {name: known.pop(name) for name in [*known] if name != "id"})
    vars(state).update(known)


def _validate_into(state: Any, values: dict[str, Any]) -> None:
    kind = type(state)
    # `outline: Outline = None` is a common field, whose own default would be refused.
    empty = [n for n, f in kind.model_fields.items() if f.default is None and values[n] is None]
    given = {name: value for name, value in values.items() if name not in empty}
    try:
        valid = validated(kind, kind.model_validate, given)
    except ValueError as error:
        raise ConfigError(f"The state {kind.__name__} cannot take that: {error}") from None
    for name in {*empty, *valid.model_fields_set}:  # A validator may have set others.
        (vars(state) if name in vars(state) else state.model_extra)[name] = getattr(valid, name)


def id_of(state: Any) -> str:
    return str(state.get("id", "") if isinstance(state, dict) else getattr(state, "id", ""))


@functools.cache
def _with_id(model: Any) -> Any:
    if "id" in model.model_fields:
        return model
    names = {"__module__": model.__module__, "__qualname__": model.__qualname__}
    members = {"__annotations__": {"id": str}, "id": "", **names}
    return type(model)(model.__name__, (model,), members)


def fields_of(state: Any) -> dict[str, Any]:
    """By name, and not as a copy."""
    return state if isinstance(state, dict) else vars(state)


def state_data(state: Any, as_text: Callable[[Any], str] = str) -> dict[str, Any]:
    return dict(plain_data(state if is_model(type(state)) else fields_of(state), as_text))


def plain_data(value: Any, as_text: Callable[[Any], str] = str, depth: int = 0) -> Any:
    """`value` as JSON data, with `as_text` of each part that has no such form."""
    if depth > _MAX_DEPTH or isinstance(value, Declaration):  # An agent's fields may hold a key.
        return as_text(f"({type(value).__name__})")
    if isinstance(value, dict):
        items = list(value.items())  # A step beside this one may be adding to it.
        return {str(plain_data(k)): plain_data(v, as_text, depth + 1) for k, v in items}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain_data(each, as_text, depth + 1) for each in list(value)]
    try:
        return value.model_dump(mode="json") if is_model(type(value)) else to_json(value)
    except (InvalidValue, ValueError):
        if is_model(type(value)):
            return plain_data(value.model_dump(), as_text, depth + 1)
        return as_text(value)
