"""Getting a queue's jobs committed once each, through conflicts, outages and lost replies."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from crewai_py.errors import JournalError
from crewai_py.journal.lane import Lane
from crewai_py.journal.shared.backend import Backend, Changes, Conflict, Failure
from crewai_py.journal.shared.leases import Leases
from crewai_py.journal.shared.transaction import Transaction
from crewai_py.journal.store import Job

_chance = random.SystemRandom()  # The global one is the user's to seed.


class _Done(NamedTuple):
    outcome: Any
    later: list[Job[None]]


class ServerLane(Lane):
    def __init__(
        self, backend: Backend, label: str, *, lease: float, timeout: float, writes: bool
    ) -> None:
        self._backend, self._label = backend, label
        self._lease, self._timeout, self._writes = lease, timeout, writes
        super().__init__()

    def reset(self) -> None:
        """A forked child is another writer, and has none of its parent's leases."""
        super().reset()
        self._writer = os.urandom(8).hex()
        self._leases = Leases(self._backend, self._lease)

    def disconnect(self) -> None:
        self._backend.close()

    def let_go(self, epoch: int) -> None:
        """Through the queue, where the job that takes the lease may still be waiting."""

        def work(store: Any) -> None:
            store.let_go(epoch, leased=epoch in self._leases)

        self.submit(Job(work, "write", lambda _: self._leases.update(set(), {epoch})))

    def _run(self, group: list[Job[Any]]) -> None:
        try:
            results = self._commit(group) if len(group) > 1 else self._insist(group)
        except Exception as error:
            if len(group) > 1 and not isinstance(error, Failure):  # One job may be to blame.
                self._run(group[: len(group) // 2])
                self._run(group[len(group) // 2 :])
                return
            results = [_Done(self._explain(error), []) for _ in group]
        for job, (outcome, later) in zip(group, results, strict=True):
            if later:
                self._run(later)
            job.finish(next(filter(None, (each.future.exception() for each in later)), outcome))

    def _insist(self, group: list[Job[Any]]) -> list[_Done]:
        pauses = _Pauses(self._timeout, first=0.002)
        while True:
            with contextlib.suppress(Conflict):
                return self._commit(group)
            if not pauses.wait():
                raise Failure("Others kept changing the same runs. Try again.")

    def _commit(self, group: list[Job[Any]]) -> list[_Done]:
        """Once changes have been sent, it is they that are sent again: the work is not redone."""
        results: list[_Done] = []
        sent: Changes | None = None

        def attempt() -> None:
            nonlocal sent
            if sent:
                self._send_again(sent)
                return
            with contextlib.ExitStack() as stack:
                session = functools.cache(lambda: stack.enter_context(self._backend.session()))
                transaction = Transaction(session, self._writer)
                results[:] = [_do(job, transaction) for job in group]
                if self._writes and (changes := transaction.changes()).must_be_sent():
                    sending, sent = session(), changes
                    sending.commit(changes)

        try:
            self._outlast(attempt)
        except Failure as failure:
            if sent and failure.passing:
                raise Failure(f"{failure} The last write may have been stored.") from None
            raise
        if sent:
            self._leases.update(sent.held, sent.freed)
        return results

    def _send_again(self, changes: Changes) -> None:
        """If the first copy arrived, this one conflicts with it, and the receipt tells."""
        try:
            with self._backend.session() as session:
                session.commit(changes)
        except Conflict:
            with self._backend.session() as session:
                if session.receipt(changes.writer) != changes.stamp:
                    raise

    def _outlast(self, attempt: Callable[[], None]) -> None:
        """A server that has never answered is more likely a wrong address than a restart."""
        pauses = _Pauses(self._timeout, first=0.02)
        while True:
            try:
                return attempt()
            except Failure as failure:
                if not (failure.passing and self._backend.has_answered and pauses.wait()):
                    raise

    def _explain(self, error: Exception) -> JournalError:
        """A new error each time, since every run that it ends writes its id on it."""
        explained = JournalError(f"Cannot use {self._label}: {error}")
        explained.__cause__ = None if isinstance(error, Failure) else error
        return explained


def _do(job: Job[Any], transaction: Transaction) -> _Done:
    transaction.later = []
    outcome = job.attempt(transaction)
    return _Done(outcome, [Job(work, "write") for work in transaction.later])


class _Pauses:
    """Growing and random, so that rivals part. The time counts from the first."""

    def __init__(self, seconds: float, *, first: float) -> None:
        self._seconds, self._next = seconds, first
        self._deadline: float | None = None

    def wait(self) -> bool:
        self._deadline = self._deadline or time.monotonic() + self._seconds
        if time.monotonic() >= self._deadline:
            return False
        time.sleep(_chance.uniform(0, self._next))
        self._next = min(2 * self._next, 0.5)
        return True
