"""What a kind of storage must provide. The rules of a journal are written once, on top of it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, Protocol, TypeVar

from crewai_py.errors import CrewError
from crewai_py.journal.chain import Link

T = TypeVar("T")


@dataclass(slots=True)
class Head:
    """A run's summary. Its size is fixed: whatever has text is in the entries."""

    run_id: str
    kind: str
    name: str
    owner: str | None
    batch: str | None
    created_at: float
    updated_at: float = 0.0
    status: str = "running"
    epoch: int = 0
    """The claim that may append, or 0. Random, so that no two claims ever share one."""
    length: int = 0
    hash: str = ""
    outcome: int = 0
    """The number of the entry that set `status`, or 0."""
    spent: str = "{}"
    """The totals, as JSON."""
    position: int = 0
    """Set by the store: higher for a newer run."""


def new_epoch() -> int:
    return int.from_bytes(os.urandom(5)) + 1


class Store(Protocol):
    """One transaction. It writes only if the runs that it read by id, or saves, are unchanged."""

    def head(self, run_id: str) -> Head | None: ...

    def heads(self, equal: Mapping[str, str], before: int | None, limit: int | None) -> list[Head]:
        """Those whose fields match, newest first. One whose worker died counts as interrupted."""

    def create(self, head: Head) -> None: ...

    def save(self, head: Head, links: Sequence[Link]) -> None:
        """Store the changes to `head`, and its new entries."""

    def links(self, head: Head) -> list[Link]: ...

    def text(self, head: Head, number: int) -> str:
        """One entry's text; empty if it is missing."""

    def request(self, head: Head, pending_id: str) -> tuple[int, int]:
        """The numbers of the entries that asked and that decided, or 0."""

    def set_request(self, head: Head, pending_id: str, asked: int, decided: int) -> None: ...

    def undecided(self, head: Head) -> list[int]:
        """The numbers of the entries that ask for a decision and have none, in order."""

    def drop_undecided(self, head: Head) -> None: ...

    def remove(self, heads: Sequence[Head]) -> None:
        """Erase these runs, with their entries and requests."""

    def hold(self, head: Head) -> None:
        """Make `is_held` true for everyone, until this process lets go of the epoch or dies."""

    def is_held(self, head: Head) -> bool:
        """Whether a live worker has it. Nobody has the epoch 0."""

    def afterwards(self, work: Callable[[Store], None]) -> None:
        """Do `work` before the job ends, in this transaction or in a later one."""


@dataclass(slots=True)
class Job(Generic[T]):
    """Work for one transaction, which may be shared with other jobs, undone and tried again.

    A `CrewError` from `work` is a refusal: what it wrote is kept. Any other error undoes it.
    """

    work: Callable[[Store], T]
    mode: Literal["read", "write", "erase"]
    then: Callable[[Exception | None], None] | None = None
    """Told of the end before the caller is, when the future can no longer be cancelled."""
    future: Future[T] = field(default_factory=Future)

    def attempt(self, store: Store) -> T | CrewError:
        try:
            return self.work(store)
        except CrewError as refusal:
            return refusal

    def finish(self, outcome: Any) -> None:
        """Call it once, with the result or the error, after the transaction has ended."""
        wanted = self.future.set_running_or_notify_cancel()
        error = outcome if isinstance(outcome, Exception) else None
        if self.then:
            self.then(error)
        if wanted and error:
            self.future.set_exception(error)
        elif wanted:
            self.future.set_result(outcome)
