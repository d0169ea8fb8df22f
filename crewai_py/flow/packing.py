"""A flow's values as JSON that keeps their types, whether or not they are annotated.

What plain JSON would not bring back is `{"$": tag, "value": ...}`. This is no pickle: reading it
imports nothing, and makes only the types below and the program's own enums and records.
"""

from __future__ import annotations

import base64
import collections
import dataclasses
import enum
import math
from collections.abc import Callable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path as FilePath
from typing import Any
from uuid import UUID

from crewai_py import errors
from crewai_py.flow.changes import Path, path_text
from crewai_py.flow.parts import is_model, is_record, parts_of, put
from crewai_py.schema import InvalidValue

MAX_DEPTH = 100
_FIELDS_SET = "__fields_set__"

_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.Counter, collections.OrderedDict)}
_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}


def _write_datetime(moment: datetime) -> str:
    return f"{moment.isoformat()} {getattr(moment.tzinfo, 'key', '')}".strip()


def _read_datetime(text: str) -> datetime:
    import zoneinfo

    stamp, _, zone = text.partition(" ")
    moment = datetime.fromisoformat(stamp)
    return moment.astimezone(zoneinfo.ZoneInfo(zone)) if zone else moment


_SCALARS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "float": (float, str, float),  # NaN and the infinities
    "bytes": (bytes, lambda data: base64.b64encode(data).decode(), base64.b64decode),
    "datetime": (datetime, _write_datetime, _read_datetime),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, time.isoformat, time.fromisoformat),
    "timedelta": (
        timedelta,
        lambda t: [t.days, t.seconds, t.microseconds],
        lambda t: timedelta(*t),
    ),
    "Decimal": (Decimal, str, Decimal),
    "UUID": (UUID, str, UUID),
    "Path": (type(FilePath()), FilePath.as_posix, FilePath),
}
_SCALAR_TAGS = {kind: tag for tag, (kind, _, _) in _SCALARS.items()}


class Packer:
    """One for each run. Both directions raise `InvalidValue`."""

    def __init__(self) -> None:
        self._classes: dict[str, type] = {}

    def pack(self, value: Any, root: str, path: Path = ()) -> Any:
        """`root` and `path` name the value in an error."""
        kind = type(value)
        if value is None or kind in (str, int, bool) or (kind is float and math.isfinite(value)):
            return value
        if len(path) > MAX_DEPTH:
            raise InvalidValue(f"{path_text(path[:3], root)} holds itself, or is nested too deeply")
        if kind is list:
            return [self.pack(item, root, (*path, index)) for index, item in enumerate(value)]
        if kind is dict and "$" not in value and all(type(name) is str for name in value):
            return {name: self.pack(item, root, (*path, name)) for name, item in value.items()}
        if tag := _SCALAR_TAGS.get(kind):
            return {"$": tag, "value": _SCALARS[tag][1](value)}
        if (plain := self._as_collection(value) or self._as_own(value)) is None:
            raise InvalidValue(f"{path_text(path, root)} is a {kind.__name__}")
        return plain | {"value": self.pack(plain["value"], root, path)}

    def _as_collection(self, value: Any) -> dict[str, Any] | None:
        kind = type(value)
        tag = {"$": kind.__name__}
        if kind in _MAPPINGS.values():
            return tag | {"value": [list(pair) for pair in value.items()]}
        if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
            return tag | {"of": value.default_factory.__name__, "value": dict(value)}
        if kind is collections.deque:
            return tag | {"maxlen": value.maxlen, "value": list(value)}
        return tag | {"value": list(value)} if kind in _SEQUENCES.values() else None

    def _as_own(self, value: Any) -> dict[str, Any] | None:
        kind = type(value)
        if isinstance(value, errors.CrewError):  # In the output of a crew with a failed task.
            return {"$": "error", "class": kind.__name__, "value": str(value)}
        for tag, (is_one, write, _) in _OWN.items():
            if is_one(kind):
                name = f"{kind.__module__}:{kind.__qualname__}"
                self._classes[name] = kind
                return {"$": tag, "class": name, "value": write(value)}
        return None

    def unpack(self, stored: Any) -> Any:
        if isinstance(stored, list):
            return list(map(self.unpack, stored))
        if not isinstance(stored, dict):
            return stored
        if "$" not in stored:
            return {name: self.unpack(item) for name, item in stored.items()}
        value = self.unpack(stored.get("value"))
        try:
            return self._build(stored["$"], stored, value)
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            raise InvalidValue(f"{stored.get('class', stored['$'])}: {error}") from None

    def _build(self, tag: str, stored: dict[str, Any], value: Any) -> Any:
        if tag in _SCALARS:
            return _SCALARS[tag][2](value)
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(value))
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](value)
        if tag == "defaultdict":
            return collections.defaultdict(_FACTORIES[stored["of"]], value)
        if tag == "deque":
            return collections.deque(value, stored["maxlen"])
        if tag == "error":
            return errors.rebuilt(stored["class"], value)
        is_one, _, read = _OWN[tag]
        name = stored["class"]
        if name not in self._classes or not is_one(self._classes[name]):
            self._classes[name] = _find(name, is_one)
        return read(self._classes[name], value)


def _stored_parts(value: Any) -> dict[str, Any]:
    if is_model(type(value)):
        return parts_of(value) | {_FIELDS_SET: sorted(value.model_fields_set)}
    live = [each.name for each in dataclasses.fields(value) if each.metadata.get("live")]
    return {name: held for name, held in parts_of(value).items() if name not in live}


def _record(kind: Any, parts: dict[str, Any]) -> Any:
    """Not through its constructor: that has run already, and a step may have changed it since."""
    if is_model(kind):
        made = kind.model_construct(set(parts.pop(_FIELDS_SET, ())))
        missing = [name for name, each in kind.model_fields.items() if each.is_required()]
    else:
        made, missing = object.__new__(kind), []
        for each in dataclasses.fields(kind):
            if each.name in parts or each.default is not dataclasses.MISSING:
                put(made, each.name, each.default)
            elif each.default_factory is not dataclasses.MISSING:
                put(made, each.name, each.default_factory())
            elif each.init:
                missing.append(each.name)
    if lacking := [name for name in missing if name not in parts]:
        raise ValueError(f"its new field {lacking[0]!r} needs a default")
    for name, value in parts.items():
        if hasattr(made, name) or hasattr(made, "__dict__"):
            put(made, name, value)
    return made


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _is_url(kind: type) -> bool:
    return kind.__module__.startswith("pydantic") and hasattr(kind, "unicode_string")


_OWN: dict[str, tuple[Callable[[type], bool], Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    "enum": (lambda kind: issubclass(kind, enum.Enum), lambda x: x.value, lambda kind, x: kind(x)),
    "record": (is_record, _stored_parts, _record),
    "namedtuple": (_is_named_tuple, lambda x: x._asdict(), lambda kind, x: kind(**x)),
    "url": (_is_url, str, lambda kind, x: kind(x)),
}


def _find(name: str, is_one: Callable[[type], bool]) -> type:
    """The module only breaks ties: a script's `__main__` may be imported by name next time."""
    module, _, qualname = name.partition(":")
    namesakes = [k for k in _loaded_classes() if k.__qualname__ == qualname and is_one(k)]
    if exact := [kind for kind in namesakes if kind.__module__ == module]:
        return exact[-1]  # The latest, if a notebook or a function has defined it again.
    if len({kind.__module__ for kind in namesakes}) == 1:
        return namesakes[-1]
    raise LookupError("no such class is loaded. Import its module before the kickoff")


def _loaded_classes() -> Iterator[type]:
    found: list[type] = [object]
    seen = set()
    for kind in found:
        subclasses: list[type] = type.__subclasses__(kind)
        for subclass in subclasses:
            if id(subclass) not in seen:
                seen.add(id(subclass))
                found.append(subclass)
                yield subclass
