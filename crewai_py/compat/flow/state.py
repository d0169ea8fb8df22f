"""The state of a CrewAI flow: a dict or a model that always has an `id`."""

from __future__ import annotations

import copy
import dataclasses
import functools
import typing
import uuid
from collections.abc import Mapping
from typing import Any

from crewai_py.compat.fields import Fields
from crewai_py.compat.keywords import no_effect
from crewai_py.errors import ConfigError
from crewai_py.flow.containers import is_model
from crewai_py.flow.state import updated, validated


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
