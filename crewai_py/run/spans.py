"""A run's steps once it is over: what a result keeps for its report."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self


@dataclass(slots=True, eq=False, repr=False)
class Span:
    """Plain data, with no way back to the run's `deps`, models or journal."""

    kind: str
    name: str = ""
    key: str = ""
    agent: str = ""
    status: str = ""
    """Empty if it never began."""
    error: str = ""
    """The name of the error's class. Its message is `content["error"]`."""
    start: float | None = None
    """In seconds, on a clock that the spans of one run share."""
    duration: float = 0.0
    replayed: bool = False
    attrs: Mapping[str, Any] = field(default_factory=dict)
    content: dict[str, Any] = field(default_factory=dict)
    found: list[Any] = field(default_factory=list)
    """Its own facts, traces, `Spend`s and warnings."""
    children: list[Span] = field(default_factory=list)

    def walk(self) -> Iterator[Span]:
        yield self
        for child in self.children:
            yield from child.walk()

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A flow copies the results in its state at each step.
