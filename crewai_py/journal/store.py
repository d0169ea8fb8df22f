"""What a kind of storage must provide: transactions, and a queue that runs jobs in them.

The rules of a journal are written once, in `records.py`, on top of these.
"""

from __future__ import annotations

import abc
import atexit
import collections
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, Literal, Protocol, TypeVar

from crewai_py._util.forking import ForkAware
from crewai_py._util.threads import on_worker
from crewai_py.errors import CrewError
from crewai_py.journal.chain import Link

T = TypeVar("T")
Mode = Literal["read", "write", "erase"]


@dataclass(slots=True, eq=False)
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

    def links(self, head: Head, first: int = 1) -> list[Link]: ...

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


def searches_for(equal: Mapping[str, str]) -> list[Mapping[str, str]]:
    """The filters that find all that `Store.heads` may give. A dead worker's run says "running"."""
    if equal.get("status") == "interrupted":
        return [equal, {**equal, "status": "running"}]
    return [equal]


class Job(Generic[T]):
    """Work for one transaction, which may be shared with other jobs, undone and tried again.

    A `CrewError` from `work` is a refusal: what it wrote is kept. Any other error undoes it.
    `then` is told of the end before the caller is, when the future can no longer be cancelled.
    """

    __slots__ = ("future", "mode", "then", "work")

    def __init__(
        self,
        work: Callable[[Store], T],
        mode: Mode,
        then: Callable[[Exception | None], None] | None = None,
    ) -> None:
        self.work, self.mode, self.then = work, mode, then
        self.future: Future[T] = Future()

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


class WriteQueue(ForkAware, abc.ABC):
    """Does jobs in order. Those that queue up during one commit share the next.

    It borrows a daemon worker while it has jobs, and has no thread otherwise. A journal has a
    second one for its reads.
    """

    def __init__(self, lock: threading.RLock | None = None) -> None:
        self._jobs: collections.deque[Job[Any]] = collections.deque()
        self._awake = False
        super().__init__(lock)

    @abc.abstractmethod
    def _run(self, group: list[Job[Any]]) -> None:
        """Do the jobs and finish each, in order. Never raises."""

    @abc.abstractmethod
    def _disconnect(self) -> None: ...

    def submit(self, job: Job[Any]) -> None:
        """Takes no lock, so it is safe in a finaliser. A second worker would only wait its turn."""
        self._jobs.append(job)
        if not self._awake:
            try:
                self._awake = True
                on_worker(self._serve)
            except RuntimeError:  # No thread can start, as when the interpreter is exiting.
                self._serve()
            except KeyboardInterrupt:
                self._awake = False
                raise

    def close(self) -> None:
        with self.lock:
            self._run_queued()
            self._disconnect()

    def before_fork(self) -> None:
        self._disconnect()

    def reset_in_child(self) -> None:
        self._jobs.clear()
        self._awake = False

    def _serve(self) -> None:
        while True:
            try:
                self._run_queued()
            finally:
                self._awake = False
            if not self._jobs:
                return
            self._awake = True

    def _run_queued(self) -> None:
        with self.lock:
            if group := [self._jobs.popleft() for _ in range(len(self._jobs))]:
                self._run(group)


@atexit.register
def _close_all() -> None:
    for queue in WriteQueue.instances():
        queue.close()
