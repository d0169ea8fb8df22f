"""Reads type hints into parts. Every type is written in place, unless it contains itself."""

from __future__ import annotations

import collections
import json
import sys
import types
import typing
from collections import abc
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass
from enum import Enum, Flag
from typing import Annotated, Any, Literal, NewType, TypeVar, get_args, get_origin

from crewai_py.schema import builders, records
from crewai_py.schema.builders import ANYTHING, SCALARS, Part, Schema
from crewai_py.schema.constraints import annotated, default_of, field_info, is_field_info
from crewai_py.schema.document import ONE_SCHEMA, SCHEMA_LIST, SCHEMA_MAP
from crewai_py.schema.encoding import key_text, to_json
from crewai_py.schema.problems import InvalidValue
from crewai_py.schema.records import OPTIONAL, Field

_ARRAYS: dict[Any, type] = {
    **dict.fromkeys([list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable], list),
    **dict.fromkeys([set, abc.Set, abc.MutableSet], set),
    **{kind: kind for kind in (frozenset, tuple, collections.deque)},
}
_MAPPINGS: dict[Any, type] = {
    **dict.fromkeys([dict, abc.Mapping, abc.MutableMapping], dict),
    collections.OrderedDict: collections.OrderedDict,
}
_INTEGER_KEY = builders.made({"type": "string", "pattern": "^(0|-?[1-9][0-9]*)$"}, int)
_USE = (
    "Use str, int, float, bool, a date, an Enum or Literal, a dataclass, TypedDict or pydantic "
    "model, or a list, dict or union of these"
)


@dataclass(eq=False, repr=False)
class _Named:
    key: Any
    part: Part | None = None  # None while it is being read
    reference: Schema | None = None  # set once it is found inside itself


class Reader:
    """Reads the types of one shape. It notes each mistake and goes on, to report them together."""

    def __init__(self) -> None:
        self.definitions: dict[str, Schema] = {}
        self.mistakes: list[str] = []
        self._named_types: list[_Named] = []  # searched by equality, as a hint may not hash
        self._neighbours: dict[tuple[str, str], dict[str, type]] = {}

    def read(self, hint: Any, where: str) -> Part:
        origin, arguments = get_origin(hint) or hint, get_args(hint)
        if (inner := _stands_for(hint)) is not MISSING:
            return self.read(inner, where)
        if origin is Annotated and arguments:
            marked = self._annotated(self.read(arguments[0], where), arguments[1:], where)
            if any(map(_is_pydantic_validator, arguments[1:])):
                return self._built_by_pydantic(marked, hint, where)
            return marked
        if origin in (typing.Union, types.UnionType) and arguments:
            return builders.union([self.read(member, where) for member in arguments])
        if origin is Literal and arguments:
            return self._choice(arguments, where)
        if type(origin).__name__ == "TypeAliasType":
            return self._named(hint, origin.__name__, lambda: self._alias(origin, arguments, where))
        if isinstance(hint, str | typing.ForwardRef):
            fix = "Use the type itself, or define it at the top level of its module"
            return self._mistake(where, f"the name {hint!r} cannot be looked up. {fix}")
        if isinstance(origin, type) and (part := self._class(hint, origin, arguments, where)):
            return part
        name = hint.__name__ if isinstance(hint, type) else repr(hint)
        return self._mistake(where, f"{name} has no JSON form. {_USE}")

    def fields(
        self, fields: Sequence[Field], make: Callable[[Any], Any], owner: str, extra: bool = False
    ) -> Part:
        parts, required = {}, []
        for field in fields:
            where = f"{owner}.{field.name}" if owner else field.name
            part, default = self.read(field.annotation, where), field.default
            if field.description:
                part = part.noting({"description": field.description})
            if is_field_info(default):
                part = self._annotated(part, [default], where)
            if (info := field_info(field)) is not None:
                default = default_of(info)
            if default is MISSING:
                required.append(field.name)
            parts[field.name] = part.noting(_shown_default(default))
        return builders.record(parts, required, make, extra)

    def _mistake(self, where: str, advice: str) -> Part:
        self.mistakes.append(f"{where}: {advice}." if where else f"{advice}.")
        return ANYTHING

    def _class(self, hint: Any, cls: type, arguments: Sequence[Any], where: str) -> Part | None:
        if cls in SCALARS:
            return SCALARS[cls]
        if cls is tuple and hasattr(hint, "__args__") and ... not in arguments:
            parts = [self.read(each, where) for each in arguments]
            each = {"prefixItems": [part.schema for part in parts]} if parts else {}
            size = {"minItems": len(parts), "maxItems": len(parts)}
            return builders.array(parts, tuple, each | size)
        if cls in _ARRAYS:
            item = self.read(arguments[0], where) if arguments else ANYTHING
            unique = {"uniqueItems": True} if issubclass(cls, abc.Set) else {}
            return builders.array([item], _ARRAYS[cls], {"items": item.schema, **unique})
        if cls in _MAPPINGS:
            key, value = (*arguments, Any, Any)[:2]
            return builders.mapping(self._key(key, where), self.read(value, where), _MAPPINGS[cls])
        if issubclass(cls, Flag):
            return builders.made({"type": "integer"}, cls)
        if issubclass(cls, Enum):
            return _described(self._choice(list(cls), where), cls)
        if hasattr(cls, "model_json_schema") and hasattr(cls, "model_validate"):
            return self._model(cls, where)
        if records.is_record(cls):
            return self._named(hint, cls.__name__, lambda: self._record(cls, arguments, where))
        return None

    def _annotated(self, part: Part, markers: Sequence[Any], where: str) -> Part:
        try:
            for marker in markers:
                part = annotated(part, marker)
        except InvalidValue as error:
            return self._mistake(where, f"its schema keywords must be JSON ({error})")
        return part

    def _built_by_pydantic(self, part: Part, hint: Any, where: str) -> Part:
        """Only pydantic knows how to call its validators. Their user has imported it already."""
        try:
            adapter = sys.modules["pydantic"].TypeAdapter(hint)
        except Exception as error:
            reason = str(error).partition("\n")[0]
            return self._mistake(where, f"pydantic cannot run its validator ({reason})")
        return builders.made(part.schema, lambda value: adapter.validate_json(json.dumps(value)))

    def _choice(self, options: Sequence[Any], where: str) -> Part:
        try:
            return builders.choice(options)
        except InvalidValue:
            return self._mistake(where, "its choices have no JSON form. Use strings or numbers")

    def _key(self, hint: Any, where: str) -> Part:
        part = self.read(hint, where)
        if not part.schema or part.schema.get("type") == "string":
            return part
        if "enum" in part.schema and all(names := [key_text(v) for v in part.schema["enum"]]):
            written = dict(zip(names, part.schema["enum"], strict=True))
            return Part({"enum": names}, lambda name, seen: part.build(written[name], seen))
        if part.schema.get("type") == "integer":
            return _INTEGER_KEY
        return self._mistake(where, "JSON has no such keys. Use str, int or an Enum for the keys")

    def _named(self, key: Any, name: str, read: Callable[[], Part]) -> Part:
        """Read a type once. One that turns up inside itself goes into `$defs`."""
        entry = next((each for each in self._named_types if each.key == key), None)
        if entry is None:
            self._named_types.append(entry := _Named(key))
            entry.part = read()
            if entry.reference:
                self.definitions[entry.reference["$ref"].rpartition("/")[2]] = entry.part.schema
        elif entry.part is None and entry.reference is None:
            while name in self.definitions:
                name += "_"
            self.definitions[name] = {}
            entry.reference = {"$ref": f"#/$defs/{name}"}
        if entry.part:
            return Part(entry.reference or entry.part.schema, entry.part.build)
        late: Any = entry
        return Part(late.reference, lambda value, seen: late.part.build(value, seen))

    def _alias(self, alias: Any, arguments: Sequence[Any], where: str) -> Part:
        try:
            holder = types.SimpleNamespace(__annotations__={"value": alias.__value__})
            module = getattr(sys.modules.get(alias.__module__), "__dict__", {})
            hints = typing.get_type_hints(holder, module, {alias.__name__: alias}, True)
        except NameError as error:
            return self._mistake(where, f"{error}. Define it before {alias.__name__} is used")
        bindings = dict(zip(alias.__type_params__, arguments, strict=False))
        return self.read(records.substitute(hints["value"], bindings), where)

    def _record(self, cls: type, arguments: Sequence[Any], where: str) -> Part:
        where = where or cls.__name__
        # Classes from one function can name each other even after it has returned.
        known = self._neighbours.setdefault(
            (cls.__module__, cls.__qualname__.rpartition(".")[0]), {}
        )
        known[cls.__name__] = cls
        try:
            fields = records.fields_of(cls, arguments, known)
        except (NameError, AttributeError, SyntaxError, TypeError) as error:
            fix = "Define or import its types at the top level of its module, at run time"
            return self._mistake(where, f"an annotation cannot be read ({error}). {fix}")
        return _described(self.fields(fields, lambda given: cls(**given), where), cls)

    def _model(self, cls: Any, where: str) -> Part:
        def make(value: Any) -> Any:
            # A strict model takes a date or a tuple from JSON text, but not from a str or list.
            if hasattr(cls, "model_validate_json"):
                return cls.model_validate_json(json.dumps(value))
            return cls.model_validate(value)

        try:
            schema = cls.model_json_schema()
            return builders.made(self._inlined(schema, schema.get("$defs", {})), make)
        except Exception as error:
            reason = str(error).partition("\n")[0]
            return self._mistake(where, f"{cls.__name__} has no JSON Schema ({reason}). {_USE}")

    def _inlined(self, schema: Any, definitions: dict[str, Any]) -> Any:
        """A model's schema in our form: no titles, and references only for recursion."""
        if not isinstance(schema, dict):
            return schema
        tidy: Schema = {}
        if "$ref" in schema:
            name = schema["$ref"].removeprefix("#/$defs/")
            key, target = (name, definitions), definitions[name]
            tidy |= self._named(key, name, lambda: Part(self._inlined(target, definitions))).schema
        for keyword, value in schema.items():
            if keyword in ONE_SCHEMA:
                tidy[keyword] = self._inlined(value, definitions)
            elif keyword in SCHEMA_LIST:
                tidy[keyword] = [self._inlined(each, definitions) for each in value]
            elif keyword in SCHEMA_MAP - {"$defs"}:
                tidy[keyword] = {k: self._inlined(each, definitions) for k, each in value.items()}
            elif keyword == "default":
                tidy |= _shown_default(value)
            elif keyword not in ("title", "$defs", "discriminator", "$ref"):
                tidy[keyword] = value
        return tidy


def _is_pydantic_validator(marker: Any) -> bool:
    kind = type(marker)
    names = ("AfterValidator", "BeforeValidator", "PlainValidator", "WrapValidator")
    return kind.__module__.startswith("pydantic.") and kind.__name__ in names


def _shown_default(default: Any) -> Schema:
    if default is not MISSING and default is not OPTIONAL:
        with suppress(InvalidValue):
            return {"default": to_json(default)}
    return {}


def _described(part: Part, cls: type) -> Part:
    text = records.docstring(cls)
    return part.noting({"description": text}) if text else part


def _stands_for(hint: Any) -> Any:
    """The type behind one that adds nothing to it, else `MISSING`."""
    if hint is None:
        return type(None)
    if hint is typing.LiteralString:
        return str
    if isinstance(hint, NewType):
        return hint.__supertype__
    if isinstance(hint, TypeVar):
        return typing.Union[hint.__constraints__ or (hint.__bound__ or Any,)]  # noqa: UP007
    return get_args(hint)[0] if records.qualifier(hint) else MISSING
