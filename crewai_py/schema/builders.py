"""A type's two halves: its schema, and a builder that makes the Python value from valid JSON."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import cycle
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple
from uuid import UUID

from crewai_py.errors import ToolError, message_of
from crewai_py.schema.encoding import to_json
from crewai_py.schema.formats import read_duration
from crewai_py.schema.problems import Key, Problem, clip
from crewai_py.schema.validator import Validation
from crewai_py.schema.values import identity, kind_of

Schema = dict[str, Any]
Builder = Callable[[Any, Validation], Any]


class Part(NamedTuple):
    schema: Schema
    build: Builder = lambda value, _: value

    def noting(self, keywords: Schema) -> Part:
        return Part(self.schema | keywords, self.build)


class Rejected(Exception):
    """The JSON fits the schema, but a constructor or validator refused it."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)


def construct(make: Callable[[Any], Any], value: Any) -> Any:
    """Run a constructor, which may be a user's, and turn what it raises into problems."""
    try:
        return make(value)
    except RecursionError:
        raise
    except Exception as error:
        errors = getattr(error, "errors", None)
        if callable(errors) and hasattr(error, "error_count"):
            raise Rejected(_from_pydantic(each, value) for each in errors()) from error
        # A validator raises these to say what is wrong. Any other message is not for a model.
        refusal = isinstance(error, ValueError | TypeError | AssertionError | ToolError)
        told = clip(message_of(error), 300) if refusal else ""
        raise Rejected([Problem(told or type(error).__name__)]) from error


def _from_pydantic(error: Mapping[str, Any], value: Any) -> Problem:
    path = []
    for key in error["loc"]:  # it also holds the labels of union members, which are not places
        if key in (range(len(value)) if isinstance(value, list) else _names(value)):
            path.append(key)
            value = value[key]
    if error["type"] == "missing":
        path += error["loc"][-1:]
    reason = re.sub(r"^(Value error|Assertion failed), ", "", error["msg"])
    return Problem(clip(reason, 300), tuple(path))


def _names(value: Any) -> Iterable[str]:
    return value if isinstance(value, dict) else ()


def _build_all(members: Iterable[tuple[Key, Any, Part]], validation: Validation) -> list[Any]:
    built, problems, cause = [], [], None
    for key, value, part in members:
        try:
            built.append(part.build(value, validation))
        except Rejected as rejected:
            problems += [problem.under(key) for problem in rejected.problems]
            cause = cause or rejected.__cause__
    if problems:
        raise Rejected(problems) from cause
    return built


def made(schema: Schema, make: Callable[[Any], Any]) -> Part:
    return Part(schema, lambda value, _: construct(make, value))


def _text(form: str, make: Callable[[str], Any]) -> Part:
    return made({"type": "string", "format": form}, make)


_DECIMAL = {"type": "string", "pattern": r"^-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]{1,6})?$"}
ANYTHING = Part({})
SCALARS: dict[Any, Part] = {
    Any: ANYTHING,
    object: ANYTHING,
    type(None): Part({"type": "null"}),
    str: Part({"type": "string"}),
    bool: Part({"type": "boolean"}),
    int: made({"type": "integer"}, int),
    float: made({"type": "number"}, lambda n: float(n) if float(n) == n else n),
    Decimal: made({"anyOf": [{"type": "number"}, _DECIMAL]}, lambda n: Decimal(str(n))),
    datetime: _text("date-time", lambda text: datetime.fromisoformat(text.upper())),
    date: _text("date", date.fromisoformat),
    time: _text("time", lambda text: time.fromisoformat(text.upper())),
    timedelta: _text("duration", read_duration),
    UUID: _text("uuid", UUID),
    **{
        kind: made({"type": "string"}, kind)
        for kind in (Path, type(Path()), PurePath, PurePosixPath, PureWindowsPath)
    },
}


def choice(options: Iterable[Any], write: Callable[[Any], Any] = to_json) -> Part:
    pairs = [(write(option), option) for option in options]
    by_identity = {identity(written): option for written, option in pairs}
    kinds = {kind_of(written) for written, _ in pairs}
    schema: Schema = {"type": kinds.pop()} if len(kinds) == 1 else {}
    schema["enum"] = [written for written, _ in pairs]
    return made(schema, lambda value: by_identity[identity(value)])


def array(parts: Sequence[Part], make: Callable[[Any], Any], keywords: Schema) -> Part:
    """One part for all the items, or one for each."""

    def build(value: list[Any], validation: Validation) -> Any:
        members = zip(range(len(value)), value, cycle(parts))
        return construct(make, _build_all(members, validation))

    return Part({"type": "array", **keywords}, build)


def mapping(key: Part, item: Part, make: Callable[[Any], Any]) -> Part:
    def build(value: dict[str, Any], validation: Validation) -> Any:
        keys = _build_all(((name, name, key) for name in value), validation)
        items = _build_all(((name, each, item) for name, each in value.items()), validation)
        return construct(make, zip(keys, items, strict=True))

    schema: Schema = {"type": "object"}
    if key.schema not in ({}, {"type": "string"}):
        schema["propertyNames"] = key.schema
    if item.schema:
        schema["additionalProperties"] = item.schema
    return Part(schema, build)


def record(
    parts: Mapping[str, Part], required: list[str], make: Callable[[Any], Any], extra: bool
) -> Part:
    def build(value: dict[str, Any], validation: Validation) -> Any:
        members = ((name, each, parts.get(name, ANYTHING)) for name, each in value.items())
        return construct(make, dict(zip(value, _build_all(members, validation), strict=True)))

    schema: Schema = {"type": "object", "properties": {k: part.schema for k, part in parts.items()}}
    if required:
        schema["required"] = required
    if not extra:
        schema["additionalProperties"] = False
    return Part(schema, build)


def union(parts: Sequence[Part]) -> Part:
    """Builds the member that the value fits most exactly, and the first among equals."""

    def build(value: Any, validation: Validation) -> Any:
        ranked = []
        for part in parts:
            node = validation.document.nodes.get(id(part.schema))
            if node and not validation.visit(node, value).problems:
                ranked.append((_slack(node.keywords.get("$ref", node).keywords, value), part))
        return (
            min(ranked, key=lambda pair: pair[0])[1].build(value, validation) if ranked else value
        )

    return Part({"anyOf": [part.schema for part in parts]}, build)


def _slack(keywords: Schema, value: Any) -> int:
    if isinstance(value, dict):
        return len(keywords.get("properties", {}).keys() - value.keys())
    return "type" in keywords and kind_of(value) not in keywords["type"]  # 3 for a float
