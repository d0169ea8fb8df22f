"""The effects that earlier attempts at a run have recorded, and that this one has yet to reach.

They are kept as a tree of step keys, from which a branch is pruned once all its effects have been
reached. So the tree is empty for a new run, and for a resumed one as soon as it has caught up.
Reaching an effect costs the depth of its key.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple


class Effect(NamedTuple):
    key: str
    position: int
    """Of its entry in the journal."""
    kind: str
    name: str
    arguments: Any = None


class UnreachedEffects:
    def __init__(self, effects: Iterable[Effect]) -> None:
        self._effects = {effect.key: effect for effect in effects}
        self._branches: dict[str, dict[str, None]] = {}
        """By key, the keys of its children that lead to an effect, in the order of the journal."""
        self._lock = threading.Lock()
        for key in self._effects:
            for branch in ancestry(key):
                self._branches.setdefault(parent_of(branch), {})[branch] = None

    def __bool__(self) -> bool:
        return bool(self._branches)

    def branches_of(self, key: str) -> list[str]:
        return list(self._branches.get(key, ()))

    def leads_to_one(self, key: str) -> bool:
        return key in self._effects or key in self._branches

    def first_in(self, key: str) -> Effect | None:
        """The step's own effect, or the earliest below it."""
        with self._lock:
            while key not in self._effects and key in self._branches:
                key = next(iter(self._branches[key]))
            return self._effects.get(key)

    def reach(self, key: str) -> None:
        """The step `key` has been met. The effects below it stay to be reached."""
        if key in self._effects:
            with self._lock:
                self._effects.pop(key, None)
                if key not in self._branches:
                    self._prune(key)

    def settle(self, key: str) -> None:
        """The step `key` has been accounted for, with all that is below it."""
        if self.leads_to_one(key):
            with self._lock:
                self._forget(key)
                self._prune(key)

    def _forget(self, key: str) -> None:
        self._effects.pop(key, None)
        for branch in self._branches.pop(key, ()):
            self._forget(branch)

    def _prune(self, key: str) -> None:
        for branch in ancestry(key):
            parent = parent_of(branch)
            siblings = self._branches.get(parent, {})
            siblings.pop(branch, None)
            if siblings:
                return
            self._branches.pop(parent, None)
            if parent in self._effects:
                return


def parent_of(key: str) -> str:
    return key.rpartition("/")[0]


def label_in(key: str) -> str:
    """The kind and the name of the step."""
    return key.rpartition("/")[2].rpartition("#")[0]


def ancestry(key: str) -> Iterator[str]:
    """`key`, then the keys above it, less the root's."""
    while key:
        yield key
        key = parent_of(key)
