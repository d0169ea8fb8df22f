"""Objects that a fork waits for, such as a database's connection."""

from __future__ import annotations

import threading
import weakref
from typing import Self

from crewai_py._util.threads import free_in_child, on_fork


class ForkAware:
    """An object that threads use in turns, and that a forked child cannot take over as it is.

    A fork waits for `lock`, so no child gets the object halfway through a change. Whoever holds the
    lock must therefore wait for no other such lock. Objects that work together share one.
    """

    def __init__(self, lock: threading.RLock | None = None) -> None:
        """Call it last: from here on, another thread's fork may call the methods below."""
        self.lock = lock or threading.RLock()
        free_in_child(self.lock)
        with _registry_lock:
            _registry.add(self)

    @classmethod
    def instances(cls) -> list[Self]:
        with _registry_lock:
            return [each for each in _registry if isinstance(each, cls)]

    def before_fork(self) -> None:
        """Drop what a child must not inherit. The lock is held."""

    def reset_in_child(self) -> None:
        """Forget the work of the parent's other threads, which the child does not have."""


_registry: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_registry_lock = threading.RLock()
free_in_child(_registry_lock)
_held_for_fork: list[ForkAware] = []


def _before_fork() -> None:
    _registry_lock.acquire()
    for each in list(_registry):
        each.lock.acquire()
        _held_for_fork.append(each)
        each.before_fork()


def _after_fork_in_parent() -> None:
    while _held_for_fork:
        _held_for_fork.pop().lock.release()
    _registry_lock.release()


def _after_fork_in_child() -> None:
    while _held_for_fork:
        _held_for_fork.pop().reset_in_child()


on_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
