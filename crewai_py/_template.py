"""Fills `{name}` in a text. Every other brace, as in JSON or code, is left alone."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from crewai_py._keywords import suggestion
from crewai_py.errors import ConfigError

_NAME = r"[^\W\d][\w-]*"
_PLACE = re.compile(rf"\{{\{{(?P<literal>{_NAME})\}}\}}|\{{(?P<name>{_NAME})\}}")
# Any other name, such as a column's "Unit price", is filled only if there is such an input.
_FIELD = re.compile(rf"{_PLACE.pattern}|\{{(?P<column>[^{{}}\n]{{1,300}})\}}")


def placeholders(template: str) -> list[str]:
    return [found["name"] for found in _PLACE.finditer(template) if found["name"]]


def fields(template: str) -> list[str]:
    """The names that `fill` would fill, if it had a value for each."""
    return [
        name for found in _FIELD.finditer(template) if (name := found["name"] or found["column"])
    ]


def is_missing(value: object) -> bool:
    """None, or the NaN that a data frame has for an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def escaped(text: str) -> str:
    """The template that gives exactly `text`."""
    return _PLACE.sub(r"{\g<0>}", text)


def as_format(template: str) -> str:
    """For `str.format`, which is quicker than `fill` but has no advice on a missing name."""
    parts = iter(_PLACE.split(template))
    form = _doubled(next(parts))
    for literal, name, text in zip(parts, parts, parts, strict=True):
        form += (f"{{{name}!s}}" if name else _doubled(f"{{{literal}}}")) + _doubled(text)
    return form


def _doubled(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def fill(template: str, values: Mapping[str, Any], where: str) -> str:
    """One pass, so braces in a value stay text. `{{name}}` gives a literal `{name}`."""

    def replacement(found: re.Match[str]) -> str:
        if column := found["column"]:
            return str(values.get(column, found[0]))
        name = found["name"]
        if not name:
            return f"{{{found['literal']}}}"
        if name not in values:
            near = suggestion(name, [str(key) for key in values]) + " " if values else ""
            raise ConfigError(
                f"{where} needs the input {name!r}, which was not given. {near}"
                f"Pass inputs={{{name!r}: ...}}, or write {{{{{name}}}}} to keep the braces."
            )
        return str(values[name])

    return _FIELD.sub(replacement, template) if "{" in template else template
