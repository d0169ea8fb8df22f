"""Staying usable in a forked child, which has its parent's memory but only one of its threads."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def on_fork(**handlers: Callable[[], object]) -> None:
    """As `os.register_at_fork`, which Windows lacks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


def fork_safe_lock() -> threading.Lock:
    """A lock that is free in a forked child, whichever thread held it. For what outlives a run."""
    lock = threading.Lock()
    free_in_child(lock)
    return lock


def free_in_child(lock: threading.Lock | threading.RLock) -> None:
    _locks.add(lock)


def _free_locks() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # What `logging` and `threading` call for theirs.


on_fork(after_in_child=_free_locks)
