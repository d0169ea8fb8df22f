"""A type or a JSON Schema, prepared once for checking, repairing and building values."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import MISSING
from typing import Any

from crewai_py.errors import ConfigError
from crewai_py.schema.builders import ANYTHING, Part, Rejected
from crewai_py.schema.constraints import default_of, field_info
from crewai_py.schema.document import Document
from crewai_py.schema.formats import PYTHON_FORMATS, RFC_FORMATS
from crewai_py.schema.hints import Reader
from crewai_py.schema.problems import invalid, lines
from crewai_py.schema.records import OPTIONAL, Field
from crewai_py.schema.repair import fitted, repaired
from crewai_py.schema.validator import Validation, prepare
from crewai_py.schema.values import TOO_DEEP, copied


class Shape:
    """What a value must look like: a Python type, or a JSON Schema as a dict.

    Raises `ConfigError` for a type with no JSON form or a malformed schema. A shape keeps
    nothing between calls, so threads can share it.
    """

    schema: dict[str, Any]
    """A self-contained JSON Schema. It is a copy: editing it does not change the shape."""

    def __init__(self, spec: Any) -> None:
        if isinstance(spec, dict):
            self._document, self._formats, self._build = prepare(spec), RFC_FORMATS, ANYTHING.build
            self.schema = json.loads(json.dumps(spec))
        else:
            self._read(lambda reader: reader.read(spec, ""))

    def problems(self, value: Any) -> list[str]:
        """What keeps a JSON value from fitting, formats included; empty when it fits."""
        return lines(self._validation().problems(value))

    def coerce(self, value: Any) -> Any:
        """A JSON value with the slips repaired that have exactly one reading, such as "12"."""
        return repaired(value, self._validation())

    def load(self, value: Any) -> Any:
        """Coerce, validate and build the Python value, or raise `InvalidValue`."""
        validation = self._validation()
        return self._built(fitted(value, validation), validation)

    def _load_both(self, value: Any) -> tuple[Any, Any]:
        """The valid JSON, and the Python value, which shares nothing with it."""
        validation = self._validation()
        data = fitted(value, validation)
        return data, self._built(copied(data), validation)

    def _built(self, value: Any, validation: Validation) -> Any:
        try:
            return self._build(value, validation)
        except Rejected as rejected:
            raise invalid(rejected.problems) from rejected.__cause__
        except RecursionError:
            raise invalid([TOO_DEEP]) from None

    def _validation(self) -> Validation:
        return Validation(self._document, self._formats)

    def _read(self, read: Callable[[Reader], Part]) -> None:
        reader = Reader()
        try:
            schema, self._build = read(reader)
        except RecursionError:
            raise ConfigError(
                "This type is nested too deeply, or without end. Flatten it."
            ) from None
        if reader.mistakes:
            raise ConfigError("\n".join(dict.fromkeys(reader.mistakes)))
        if target := reader.definitions.get(str(schema.get("$ref")).removeprefix("#/$defs/")):
            # Providers want to see the type at the root, not a reference to it.
            schema = target | {k: value for k, value in schema.items() if k != "$ref"}
        if reader.definitions:
            schema = schema | {"$defs": reader.definitions}
        # Not through the cache: a union's builder finds its members' nodes by identity.
        # A pattern on a Python type means what it does to pydantic: `\w` takes "ë".
        self._document, self._formats = Document(schema, re.UNICODE), PYTHON_FORMATS
        self.schema = json.loads(json.dumps(schema))


def shape_of_fields(fields: Sequence[Field], *, extra: bool = False) -> Shape:
    """The shape of a function's parameters; `extra` admits other names, for `**kwargs`.

    It loads as a dict of the values given. Only the defaults that a pydantic `Field(...)`
    holds are filled in, since the function would get the `Field` itself.
    """
    infos = {each.name: info for each in fields if (info := field_info(each)) is not None}

    def make(given: dict[str, Any]) -> dict[str, Any]:
        for name, info in infos.items():
            if name not in given and (default := default_of(info)) is not MISSING:
                made = info.default_factory() if default is OPTIONAL else copy.deepcopy(default)
                given[name] = made
        return given

    shape = Shape.__new__(Shape)
    shape._read(lambda reader: reader.fields(fields, make, "", extra))
    return shape
