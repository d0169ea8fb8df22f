"""Checks on what users pass in. Each names the keyword and what it takes."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from crewai_py.errors import ConfigError


def expect(ok: bool, where: str, wanted: str, value: object) -> None:
    if not ok:
        raise ConfigError(f"{where} takes {wanted}, not {_describe(value)}.")


def expect_text(value: object, where: str, *, required: bool = False) -> None:
    if required:
        expect(isinstance(value, str) and bool(value.strip()), where, "some text", value)
    expect(value is None or isinstance(value, str), where, "text", value)


def expect_count(value: object, where: str, *, least: int = 0) -> None:
    ok = isinstance(value, int) and not isinstance(value, bool) and value >= least
    expect(ok, where, f"a whole number, {least} or more", value)


def expect_positive(value: object, where: str) -> None:
    """None, which means no limit, passes."""
    ok = isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf
    expect(ok or value is None, where, "a number above 0, or None", value)


def expect_choice(value: object, choices: Sequence[str], where: str) -> None:
    if value not in choices:
        expect(False, where, " or ".join(map(repr, choices)), value)


def expect_callable(value: object, where: str) -> None:
    expect(value is None or callable(value), where, "a function", value)


def expect_instance(value: object, kind: type, where: str) -> None:
    expect(value is None or isinstance(value, kind), where, f"a {kind.__name__}(...)", value)


def as_list(value: Any, where: str, kind: type = object) -> list[Any]:
    """A list of `kind` from a list, any other iterable, a lone item or None."""
    many = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    items = list(value) if many and not callable(value) else [] if value is None else [value]
    for item in items:
        expect(isinstance(item, kind), where, f"a list of {kind.__name__} objects", item)
    return items


def _describe(value: object) -> str:
    if isinstance(value, str | int | float | type) or value is None:
        return reprlib.repr(value)
    return f"a {type(value).__name__}"  # Its repr could hold a key.
