"""Finds where in the state, or in a step's argument, a container is."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

from crewai_py.flow.parts import Unnamed, containers_in

Path = tuple[Any, ...]
"""Its first name is that of a root, such as "state"."""


class Places:
    """Of the ways to one object, the shortest in the first root that has one.

    It searches only as far as it must, and visits nothing twice. The roots must not change.
    """

    def __init__(self, *roots: Any) -> None:
        self._roots = deque(roots)
        self._waiting: deque[Any] = deque()
        self._slots: dict[int, tuple[Any, Any] | None] = {id(root): None for root in roots}

    def has(self, container: Any) -> bool:
        while id(container) not in self._slots and (self._waiting or self._roots):
            holder = (self._waiting or self._roots).popleft()
            for name, held in containers_in(holder):
                if id(held) not in self._slots:
                    self._slots[id(held)] = (holder, name)
                    self._waiting.append(held)
        return id(container) in self._slots

    def slots(self, container: Any) -> list[tuple[Any, Any]]:
        """From a root down to `container`: each holder, and its name for the next."""
        self.has(container)
        found = []
        while slot := self._slots[id(container)]:
            found.append(slot)
            container = slot[0]
        return found[::-1]

    def path(self, container: Any) -> Path:
        return tuple(name for _, name in self.slots(container))


def prefixes(path: Path) -> Iterator[Path]:
    return (path[:length] for length in range(1, len(path) + 1))


def path_text(path: Path) -> str:
    return str(path[0]) + "".join(map(_name_text, path[1:]))


def _name_text(name: Any) -> str:
    if isinstance(name, Unnamed):
        return name.value
    return f".{name}" if isinstance(name, str) and name.isidentifier() else f"[{name!r}]"
