"""The state of a CrewAI flow: a dict or a model that always has an `id`."""

from __future__ import annotations

import copy
import dataclasses
import functools
import json
import typing
import uuid
import warnings
from collections.abc import Mapping
from typing import Any

from crewai_py._util.json import Json, digest
from crewai_py.compat.fields import Fields
from crewai_py.compat.keywords import no_effect
from crewai_py.compat.plain_data import plain_data
from crewai_py.errors import ConfigError
from crewai_py.flow.containers import is_model
from crewai_py.flow.state import StateDraft, updated, validated
from crewai_py.schema import InvalidValue, Shape

_SHAPE = "__crewai_state_shape__"
OF_A_SESSION = (
    "state",
    "human_feedback_history",
    "last_human_feedback",
    "pending_feedback",
    "input_history",
)
"""The attributes of a flow that hold what one session's person has said."""


class FlowState(Fields):
    id: str = dataclasses.field(default_factory=lambda: str(uuid.uuid4()))


def first_state(template: Any) -> Any:
    """`template` is its class, or an instance to copy."""
    template = typing.get_origin(template) or template
    if not isinstance(template, type):
        state = copy.deepcopy(template)
        kind: Any = type(state)
        if is_model(kind) and _with_id(kind) is not kind:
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


def state_class(base: type, schema: Json) -> Any:
    """A subclass of `base` with the properties of a JSON Schema, which checks its inputs."""
    Shape(schema)  # It refuses a malformed one.
    return _state_class(base, json.dumps(schema))


@functools.cache
def _state_class(base: Any, text: str) -> Any:
    schema = json.loads(text)
    own = {n: p for n, p in schema.get("properties", {}).items() if n not in base.model_fields}
    members = {n: p.get("default") if isinstance(p, dict) else None for n, p in own.items()}
    members |= {"__annotations__": dict.fromkeys(own, Any), "__module__": __name__}
    members["__qualname__"] = f"{base.__name__}[{digest(text)}]"  # A journal finds it by this.
    with warnings.catch_warnings(action="ignore"):  # Of a property named `json` or `copy`.
        kind = type(base)(base.__name__, (base,), members)
    setattr(kind, _SHAPE, Shape(schema))
    return kind


def with_defaults(kind: Any, defaults: Mapping[str, Any]) -> Any:
    """An instance, which may still lack fields that a kickoff's inputs are to give."""
    kind, defaults = _with_id(kind) if is_model(kind) else kind, copy.deepcopy(defaults)
    try:
        return kind(**defaults)
    except ValueError as error:
        if {each["type"] for each in getattr(error, "errors", list)()} != {"missing"}:
            raise ConfigError(f"Invalid defaults for the state {kind.__name__}: {error}") from None
    return kind.model_construct(**defaults)


def copy_of(state: Any) -> Any:
    made = copy.copy(state)
    fields_of(made).update(StateDraft(dict(fields_of(state))).value)
    return made


def load(state: Any, saved: Mapping[str, Any]) -> None:
    """A key that is not among the `saved` was deleted, so a dict does not keep it."""
    if isinstance(state, dict):
        state.clear()
    merge(state, saved)


def merge(state: Any, values: Mapping[str, Any]) -> None:
    """Values for a model are validated, and those that it has no field for are left out."""
    if isinstance(state, dict):
        state.update(values)
        return
    by_alias = {alias: name for name, alias in _aliases(type(state)).items()}
    values = {by_alias.get(name, name): value for name, value in values.items()}
    takes_any = getattr(state, "model_config", {}).get("extra") == "allow"
    names = {*vars(state), *getattr(type(state), "model_fields", ())}
    known = {name: value for name, value in values.items() if takes_any or name in names}
    for name in values.keys() - known:
        no_effect(f"The input {name!r}", f"The state {type(state).__name__} has no such field.")
    if known.keys() - {"id"} and (shape := getattr(type(state), _SHAPE, None)):
        known |= _fitted(shape, vars(state) | known)
    if known.keys() == {"id"} and isinstance(known["id"], str):  # The rest may be yet to come.
        vars(state).update(known)
    elif is_model(type(state)):
        if known:
            _validate_into(state, {**dict(state), **known})
    else:
        if dataclasses.is_dataclass(state):
            updated(state, {name: known.pop(name) for name in [*known] if name != "id"})
        vars(state).update(known)


def _fitted(shape: Shape, values: Json) -> Json:
    """None stands for a property that is absent, unless the schema requires it and allows null."""
    properties, required = shape.schema.get("properties", ()), shape.schema.get("required", ())
    given = {
        n: v for n, v in values.items() if n in properties and (v is not None or n in required)
    }
    try:
        return dict(shape.load(plain_data(given)))
    except InvalidValue as error:
        raise ConfigError(f"Invalid inputs for the flow's state: {error}") from None


def _validate_into(state: Any, values: dict[str, Any]) -> None:
    kind = type(state)
    # `outline: Outline = None` is a common field, whose own default would be refused.
    empty = [n for n, f in kind.model_fields.items() if f.default is None and values[n] is None]
    aliases = _aliases(kind)
    given = {aliases.get(name, name): value for name, value in values.items() if name not in empty}
    try:
        valid = validated(kind, kind.model_validate, given)
    except ValueError as error:
        raise ConfigError(f"Invalid inputs for the state {kind.__name__}: {error}") from None
    for name in {*empty, *valid.model_fields_set}:  # A validator may have set others.
        (vars(state) if name in kind.model_fields else state.model_extra)[name] = getattr(
            valid, name
        )


def _aliases(kind: Any) -> dict[str, str]:
    """By a field's name, the one under which a model reads it."""
    fields = kind.model_fields if is_model(kind) else {}
    return {n: f.validation_alias for n, f in fields.items() if isinstance(f.validation_alias, str)}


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
