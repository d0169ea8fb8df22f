"""What projects call on an agent, a task, a crew or their settings, as on a pydantic model."""

from __future__ import annotations

import copy
import dataclasses
import datetime
import inspect
import json
import os
import uuid
import warnings
from collections.abc import Collection, Mapping
from typing import Any, Self

from crewai_py._util.masking import masked
from crewai_py.compat.defaults import NOT_SPECIFIED
from crewai_py.compat.keywords import added_fields

_LEFT_BY_A_RUN = ("id", "output", "start_time", "end_time", "processed_by_agents", "usage_metrics")
_UNLISTED = ("config", "crew", "last_messages", "last_tool_failures")
_SECRETS = ("key", "token", "secret", "password", "headers")
_WITH_URLS = ("llm", "embedder", "mcps")
"""These two are how the names of such settings end."""


class Dumpable:
    def model_dump(
        self,
        *,
        mode: str = "python",
        include: Collection[str] | None = None,
        exclude: Collection[str] | None = None,
        exclude_none: bool = False,
        **_: Any,
    ) -> dict[str, Any]:
        """With `mode="json"`, settings are given without their keys and passwords, and a
        function or anything else that is no data is left out with a warning."""
        names = [
            n for n in self._field_names() if n in (include or [n]) and n not in (exclude or ())
        ]
        data = {name: _dumped(getattr(self, name, None), name, mode) for name in names}
        return {name: each for name, each in data.items() if each is not None or not exclude_none}

    def model_dump_json(self, *, indent: int | None = None, **options: Any) -> str:
        return json.dumps(self.model_dump(mode="json", **options), indent=indent)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        made = copy.deepcopy(self) if deep else copy.copy(self)
        for name, value in (update or {}).items():
            setattr(made, name, value)
        return made

    @classmethod
    def model_validate(cls, data: Any, **_: Any) -> Self:
        if isinstance(data, cls):
            return data
        fields = getattr(cls, "__dataclass_fields__", {})
        defaults = {name: each.default for name, each in fields.items()}
        unset = {"context": NOT_SPECIFIED.value}
        given = {
            n: v for n, v in data.items() if v != (defaults | unset).get(n, dataclasses.MISSING)
        }
        return cls(**{name: each for name, each in given.items() if name not in _LEFT_BY_A_RUN})

    @classmethod
    def model_validate_json(cls, text: str | bytes, **_: Any) -> Self:
        return cls.model_validate(json.loads(text))

    def _field_names(self) -> list[str]:
        ours = [each for each in type(self).__mro__ if each.__module__.startswith("crewai_py.")]
        names = [name for each in reversed(ours) for name in inspect.get_annotations(each)]
        names = [*vars(self).keys() & {"id"}, *names, *added_fields(self)]
        return [n for n in dict.fromkeys(names) if not n.startswith("_") and n not in _UNLISTED]


def _dumped(value: Any, name: str, mode: str) -> Any:
    if isinstance(value, Dumpable):
        if name == "context":  # It only refers to a task.
            return vars(value)["name"] or vars(value)["description"]
        return value.model_dump(mode=mode)
    if isinstance(value, list | tuple | set):
        items = [(each, _dumped(each, name, mode)) for each in value]
        return [data for each, data in items if data is not None or each is None]
    if mode == "json" and isinstance(value, str) and name.endswith(_WITH_URLS):
        return masked(value)
    if mode != "json" or isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        keys = (key for key in value if not str(key).lower().endswith(_SECRETS))
        return {str(key): _dumped(value[key], name, mode) for key in keys}
    if isinstance(value, uuid.UUID | datetime.datetime | os.PathLike) or value is NOT_SPECIFIED:
        return str(getattr(value, "value", value))
    if name == "fingerprint":
        return value.to_dict()
    if hasattr(value, "to_config_dict"):
        return _dumped(value.to_config_dict(), name, mode)
    if name in ("output", "usage_metrics"):
        return value.model_dump()
    if name == "tools" and hasattr(value, "description"):
        return {"name": value.name, "description": value.description}
    what = f"A {type(value).__name__} in {name}="
    warnings.warn(f"crewai_py: {what} cannot be JSON-serialized, and is left out.", stacklevel=2)
    return None
