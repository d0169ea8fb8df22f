"""Makes a flow's first state, and puts a caller's values into it."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Mapping
from typing import Any

from crewai_py._keywords import suggestion
from crewai_py.errors import ConfigError
from crewai_py.flow.changes import Draft
from crewai_py.flow.parts import is_model, is_record, put
from crewai_py.schema import InvalidValue, Shape, to_json


def made_from(template: Any, values: Mapping[str, Any]) -> Any:
    """A new state. `template` is its class, or an instance to copy."""
    kind = typing.get_origin(template) or template
    if not isinstance(kind, type):
        kind = type(template)
        if issubclass(kind, dict) or is_record(kind):
            return updated(Draft(template).value, values)
    if issubclass(kind, dict):
        return updated({}, values)
    if not is_record(kind):
        raise ConfigError(
            f"A flow's state is a dataclass, a pydantic model or a dict, not a {kind.__name__}."
        )
    checked = _checked(kind, values)
    try:
        return kind(**checked)
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"Cannot make the state {kind.__name__}: {error}\n"
            "Give each field a default, or a valid value in the kickoff's inputs."
        ) from error


def updated(state: Any, values: Mapping[str, Any]) -> Any:
    kind: Any = type(state)
    for name, value in _checked(kind, values).items():
        if not is_model(kind):
            put(state, name, value)
            continue
        try:
            kind.__pydantic_validator__.validate_assignment(state, name, value)
        except ValueError as error:
            raise ConfigError(f"The state {kind.__name__} cannot take that: {error}") from error
    return state


def _checked(kind: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    values = Draft(dict(given)).value  # Steps must not edit the caller's own lists.
    if is_model(kind):
        names = [n for key, each in kind.model_fields.items() for n in (key, each.alias) if n]
        takes_any = kind.model_config.get("extra") == "allow"
    else:
        takes_any = issubclass(kind, dict)
        names = [] if takes_any else [each.name for each in dataclasses.fields(kind)]
    for name in values:
        if name not in names and not takes_any:
            hint = suggestion(str(name), names)
            raise ConfigError(f"The state {kind.__name__} has no field {name!r}. {hint}")
    if not dataclasses.is_dataclass(kind):
        return dict(values)
    return {name: _as_field(kind, name, value) for name, value in values.items()}


def _as_field(kind: Any, name: str, value: Any) -> Any:
    """JSON, as from a request or the journal, becomes the field's type. Objects stay."""
    try:
        shape = Shape(typing.get_type_hints(kind, include_extras=True)[name])
        data = to_json(value)
    except (NameError, ConfigError, InvalidValue):  # A local or a live type: nothing to hold it to.
        return value
    try:
        loaded = shape.load(data)
    except InvalidValue as invalid:
        raise ConfigError(f"The state's field {name!r} cannot take that: {invalid}.") from None
    return loaded if data == value or type(loaded) is not type(value) else value
