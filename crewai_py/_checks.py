"""Checks on what users pass in. Each names the keyword and what it takes."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from crewai_py.errors import ConfigError


def expect(ok: bool, where: str, wanted: str, value: object) -> None:
    if not ok:
        raise _refusal(where, wanted, value)


def expect_text(value: object, where: str, *, required: bool = False) -> None:
    if required and not (isinstance(value, str) and value.strip()):
        raise _refusal(where, "some text", value)
    if value is not None and not isinstance(value, str):
        raise _refusal(where, "text", value)


def expect_count(value: object, where: str, *, least: int = 0) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise _refusal(where, f"a whole number, {least} or more", value)


def expect_positive(value: object, where: str) -> None:
    """None, which means no limit, passes."""
    if value is not None:
        ok = isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf
        expect(ok, where, "a number above 0, or None", value)


def expect_choice(value: object, choices: Sequence[str], where: str) -> None:
    if value not in choices:
        raise _refusal(where, " or ".join(map(repr, choices)), value)


def expect_callable(value: object, where: str) -> None:
    if value is not None and not callable(value):
        raise _refusal(where, "a function", value)


def expect_instance(value: object, kind: type, where: str) -> None:
    if value is not None and not isinstance(value, kind):
        raise _refusal(where, f"a {kind.__name__}(...)", value)


def as_list(value: Any, where: str, kind: type = object) -> list[Any]:
    """A list of `kind` from a list, any other iterable, a lone item or None."""
    if value is None:
        return []
    items = list(value) if type(value) in (list, tuple) or _is_many(value) else [value]
    for item in items:
        if not isinstance(item, kind):
            raise _refusal(where, f"a list of {kind.__name__} objects", item)
    return items


def _is_many(value: object) -> bool:
    is_one = isinstance(value, str | bytes | Mapping) or callable(value)
    return isinstance(value, Iterable) and not is_one


def _refusal(where: str, wanted: str, value: object) -> ConfigError:
    return ConfigError(f"{where} takes {wanted}, not {_describe(value)}.")


def _describe(value: object) -> str:
    if isinstance(value, str | int | float | type) or value is None:
        return reprlib.repr(value)
    return f"a {type(value).__name__}"  # Its repr could hold a key.
