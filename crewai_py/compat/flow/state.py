"""A flow's state as in CrewAI: a dict or a model, which always has an `id`."""

from __future__ import annotations

import copy
import dataclasses
import functools
import typing
import uuid
from collections.abc import Mapping
from typing import Any

from crewai_py.compat.fields import Fields
from crewai_py.compat.notices import no_effect
from crewai_py.errors import ConfigError
from crewai_py.flow.state import updated
from crewai_py.schema import InvalidValue, to_json


class FlowState(Fields):
    id: str = dataclasses.field(default_factory=lambda: str(uuid.uuid4()))


def first_state(flow: Any) -> Any:
    template = _declared_type(type(flow)) if flow.initial_state is None else flow.initial_state
    template = typing.get_origin(template) or template
    if not isinstance(template, type):
        state = copy.deepcopy(template)
        if _is_model(state):
            kind: Any = type(state)
            state = _with_id(kind).model_validate(dict(state))
    else:
        try:
            state = (_with_id(template) if _is_model(template) else template)()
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
    if _is_model(state):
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
    try:
        valid = kind.model_validate({n: v for n, v in values.items() if n not in empty})
    except ValueError as error:
        raise ConfigError(f"The state {kind.__name__} cannot take that: {error}") from None
    for name in {*empty, *valid.model_fields_set}:  # A validator may have set others.
        (vars(state) if name in vars(state) else state.model_extra)[name] = getattr(valid, name)


def id_of(state: Any) -> str:
    return str(state.get("id", "") if isinstance(state, dict) else getattr(state, "id", ""))


def as_data(state: Any) -> dict[str, Any]:
    try:
        if _is_model(state):
            return dict(state.model_dump(mode="json"))
        return dict(to_json(state if isinstance(state, dict) else vars(state)))
    except (InvalidValue, ValueError) as error:
        raise ConfigError(f"@persist saves the state as JSON, and cannot: {error}") from error


def _is_model(value: Any) -> bool:
    return hasattr(value, "model_validate")


@functools.cache
def _with_id(model: Any) -> Any:
    if "id" in model.model_fields:
        return model
    members = {"__annotations__": {"id": str}, "id": "", "__module__": model.__module__}
    return type(model)(model.__name__, (model,), members)


def _declared_type(flow: type) -> Any:
    for each in flow.__mro__:
        for base in vars(each).get("__orig_bases__", ()):
            is_flow = hasattr(typing.get_origin(base), "initial_state")
            kind = typing.get_args(base)[0] if is_flow else Any
            if kind is not Any and not isinstance(kind, typing.TypeVar):
                return kind
    return dict
