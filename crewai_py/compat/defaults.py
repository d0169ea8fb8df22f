"""Attributes that read as they do in CrewAI, and that the core takes in another form."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

from crewai_py.agent import checked_rate
from crewai_py.run.limits import RateLimit


class _NotSpecified(enum.Enum):
    NOT_SPECIFIED = "NOT_SPECIFIED"

    def __repr__(self) -> str:
        return self.name


NOT_SPECIFIED = _NotSpecified.NOT_SPECIFIED
"""The `context` of a task that sees all earlier answers. One with None sees none."""


class _Unnamed(str):
    """False, since it is no name of the project's: a run and its files are not named after it."""

    def __bool__(self) -> bool:
        return False


UNNAMED = _Unnamed("crew")


def context_of(task: Any) -> Sequence[Any] | None:
    """As the core has it, where None is all earlier answers."""
    if task.context is None and hasattr(task, "used_tools"):
        return []
    return None if task.context is NOT_SPECIFIED else task.context


def show_rate(owner: Any, given: Any) -> None:
    """Leave `max_rpm` a number. The count of requests stays with `owner` and its copies."""
    owner._rate = owner.max_rpm
    owner.max_rpm = owner._rate_of = given


def rate_of(owner: Any) -> RateLimit | None:
    if not hasattr(owner, "_rate"):  # One of crewai_py's own.
        return checked_rate(owner.max_rpm, "max_rpm=")
    if owner.max_rpm != owner._rate_of:
        owner._rate, owner._rate_of = checked_rate(owner.max_rpm or None, "max_rpm="), owner.max_rpm
    return owner._rate  # type: ignore[no-any-return]
