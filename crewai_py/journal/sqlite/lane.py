"""One connection and its queue. Whatever queued up during one commit shares the next."""

from __future__ import annotations

import atexit
import collections
import os
import threading
import weakref
from pathlib import Path
from typing import Any

from crewai_py._threads import on_worker
from crewai_py.errors import CrewError, JournalError
from crewai_py.journal.sqlite import file, locks
from crewai_py.journal.sqlite.tables import Tables
from crewai_py.journal.store import Job

_lanes: weakref.WeakSet[Lane] = weakref.WeakSet()
_census = threading.RLock()


class Lane:
    """Borrows a daemon worker while it has jobs, and has no thread otherwise."""

    def __init__(self, path: Path, timeout: float, *, writes: bool) -> None:
        self._path, self._timeout, self._writes = path, timeout, writes
        self._tables: Tables | None = None
        self.reset()
        with _census:
            _lanes.add(self)

    def reset(self) -> None:
        self._jobs: collections.deque[Job[Any]] = collections.deque()
        self._awake = False
        self.turn = threading.RLock()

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
        with self.turn:
            self._run_queued()
            self.disconnect()

    def disconnect(self) -> None:
        if self._tables:
            self._tables.db.close()  # This also undoes an open transaction.
            self._tables = None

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
        with self.turn:
            if group := [self._jobs.popleft() for _ in range(len(self._jobs))]:
                self._run(group)

    def _run(self, group: list[Job[Any]]) -> None:
        begun = False
        try:
            tables = self._tables or self._connect()
            tables.db.execute("BEGIN IMMEDIATE" if self._writes else "BEGIN")
            begun = True
            outcomes = [_attempt(job, tables) for job in group]
            tables.db.commit()
        except Exception as error:
            self.disconnect()
            if begun and len(group) > 1:  # One job may be to blame, so each gets its own try.
                for job in group:
                    self._run([job])
                return
            outcomes = [file.explain(error, self._path) for _ in group]
        for job, outcome in zip(group, outcomes, strict=True):
            job.finish(self._scrub() if job.mode == "erase" and outcome is None else outcome)

    def _connect(self) -> Tables:
        path = self._path.resolve()  # All the names of one file must share one lock file.
        db = file.connect(path, self._timeout)
        db.execute(f"PRAGMA query_only = {not self._writes}")
        self._tables = Tables(db, f"{path}-lock")
        return self._tables

    def _scrub(self) -> JournalError | None:
        """Empty the write-ahead log, which still has the pages as they were before a delete."""
        try:
            db = (self._tables or self._connect()).db
            if not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                return None
            reason = "someone else is still using it"
        except Exception as error:
            reason = str(error)
        return JournalError(
            f"The run is deleted, but its text cannot be wiped from {self._path} yet: {reason}. "
            "The next delete wipes it, as does closing the file's last connection."
        )


def _attempt(job: Job[Any], tables: Tables) -> Any:
    try:
        return job.work(tables)
    except CrewError as refusal:
        return refusal


@atexit.register
def _close_all() -> None:
    with _census:
        lanes = list(_lanes)
    for lane in lanes:
        lane.close()


def _before_fork() -> None:
    """A child that inherits a connection thinks that it has the parent's locks, and loses data."""
    _census.acquire()
    for lane in _lanes:
        lane.turn.acquire()
        lane.disconnect()


def _after_fork(*, child: bool) -> None:
    for lane in _lanes:
        lane.reset() if child else lane.turn.release()
    if child:
        locks.forget()
    _census.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(child=False),
        after_in_child=lambda: _after_fork(child=True),
    )
