"""Cancelling runs from outside."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from crewai_py.errors import RunCancelled
from crewai_py.run.step import Step


class CancelToken:
    """Give it to any number of kickoffs as `cancel=`, then call `cancel()` from any thread."""

    def __init__(self) -> None:
        self._reason: str | None = None
        self._steps: set[Step] = set()

    @property
    def cancelled(self) -> bool:
        return self._reason is not None

    def cancel(self, reason: str = "The run was cancelled.") -> None:
        """Make those runs raise `RunCancelled`, and any that start later with this token."""
        self._reason = reason
        for step in list(self._steps):
            step.stop(RunCancelled(reason))

    @contextlib.contextmanager
    def _watching(self, step: Step) -> Iterator[None]:
        self._steps.add(step)
        if self._reason is not None:
            step.stop(RunCancelled(self._reason))
        try:
            yield
        finally:
            self._steps.discard(step)
