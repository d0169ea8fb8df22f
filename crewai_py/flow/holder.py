"""Where `flow.state` comes from: each step that runs beside others sees its own."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from crewai_py.errors import RunBusy
from crewai_py.flow.changes import Draft
from crewai_py.flow.parts import is_record, parts_of
from crewai_py.flow.state import made_from

_drafts: contextvars.ContextVar[dict[Holder, Draft]] = contextvars.ContextVar("crewai_py.drafts")


@dataclass
class _Cell:
    value: Any = None


class Holder:
    def __init__(self, declared: Any, initial: Any) -> None:
        self.declared = initial if isinstance(initial, type) else declared
        """The state's class. For a dict it may be a `TypedDict`, which no instance remembers."""
        self._template = declared if initial is None else initial
        self._main: _Cell | Draft = _Cell()
        self._left: tuple[Any, dict[Any, Any]] | None = None
        """The state that the last run left, and its parts at that time."""
        self._busy = threading.Lock()

    @property
    def state(self) -> Any:
        cell = self._cell()
        if cell.value is None:
            cell.value = made_from(self._template, {})
        return cell.value

    @state.setter
    def state(self, value: Any) -> None:
        self._cell().value = value

    def _cell(self) -> _Cell | Draft:
        return _drafts.get({}).get(self, self._main)

    @contextlib.contextmanager
    def one_run(self) -> Iterator[Any]:
        """Gives what to make the run's state from: the state as it was before the first run."""
        if not self._busy.acquire(blocking=False):
            raise RunBusy("This flow is already running. Make an instance for each run.")
        try:
            self._take_assignments()
            yield self._template
        finally:
            state = self._main.value
            if isinstance(state, dict) or is_record(type(state)):
                self._left = (state, dict(parts_of(state)))
            self._busy.release()

    def _take_assignments(self) -> None:
        state = self._main.value
        if self._left is None or state is not self._left[0]:
            self._template = self._template if state is None else state
            return
        before = self._left[1]
        new = {k: v for k, v in parts_of(state).items() if k not in before or before[k] is not v}
        if new:
            self._template = made_from(self._template, new)

    @contextlib.contextmanager
    def drafting(self, *, alone: bool) -> Iterator[Draft]:
        """A lone step's draft also shows in threads that it starts, which have no context."""
        main, draft = self._main, Draft(self._main.value)
        token = _drafts.set({**_drafts.get({}), self: draft})
        self._main = draft if alone else main
        try:
            yield draft
        finally:
            self._main = main
            _drafts.reset(token)
