"""What is wrong with a value, and how that is worded.

These lines go back to a model, so each is short however large the value or the schema is.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from itertools import islice
from typing import Any, NamedTuple

from crewai_py.errors import CrewError

MAX_PROBLEMS = 50
MAX_CHOICES = 50

Key = str | int


class InvalidValue(CrewError, ValueError):
    """A value does not fit its shape. Each of `problems` reads `path: reason`."""

    def __init__(self, message: str, *, problems: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.problems = list(problems) or [message]


class Problem(NamedTuple):
    reason: str
    """With `expected`, only what came instead."""
    path: tuple[Key, ...] = ()
    """From the value being looked at, so that a result holds wherever that value occurs."""
    expected: tuple[str, ...] = ()
    """The types or choices that were allowed, kept apart so that a union can pool them."""

    def under(self, key: Key) -> Problem:
        return Problem(self.reason, (key, *self.path), self.expected)

    def __str__(self) -> str:
        where = "".join(map(_step, self.path)).removeprefix(".")
        wanted = f"expected {listing(self.expected, 'or')}, got " if self.expected else ""
        return f"{where}{': ' if where else ''}{wanted}{self.reason}"


def lines(problems: Collection[Problem]) -> list[str]:
    shown = [str(problem) for problem in islice(problems, MAX_PROBLEMS)]
    hidden = len(problems) - len(shown)
    return [*shown, f"and {hidden} more"] if hidden else shown


def invalid(problems: Collection[Problem]) -> InvalidValue:
    shown = lines(problems)
    return InvalidValue("; ".join(shown), problems=shown)


def listing(words: Sequence[str], conjunction: str) -> str:
    """`a, b or c`."""
    if len(words) > MAX_CHOICES:
        words = [*words[:MAX_CHOICES], f"{len(words) - MAX_CHOICES} others"]
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if words[1:] else words[0]


def clip(text: str, length: int) -> str:
    return text if len(text) <= length else text[:length] + "..."


def excerpt(value: Any, length: int = 40) -> str:
    """The start of a value, as JSON."""
    if isinstance(value, str):
        text = json.dumps(clip(value, length), ensure_ascii=False)
    else:
        try:
            text = clip(json.dumps(value, ensure_ascii=False), length)
        except ValueError:  # Python refuses to print an integer of thousands of digits.
            text = "(too long to show)"
    return text.encode(errors="backslashreplace").decode()  # a lone surrogate cannot be sent


def _step(key: Key) -> str:
    plain = isinstance(key, str) and len(key) <= 40 and key.isidentifier()
    return f".{key}" if plain else f"[{excerpt(key)}]"
