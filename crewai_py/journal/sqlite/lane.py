"""One connection to the file, and the transactions of its queue."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from crewai_py._sqlite import empty_log
from crewai_py.errors import JournalError
from crewai_py.journal.lane import Lane
from crewai_py.journal.sqlite import file
from crewai_py.journal.sqlite.tables import Tables
from crewai_py.journal.store import Job


class FileLane(Lane):
    def __init__(self, path: Path, timeout: float, *, writes: bool) -> None:
        self._path, self._timeout, self._writes = path, timeout, writes
        self._tables: Tables | None = None
        super().__init__()

    def disconnect(self) -> None:
        if self._tables:
            self._tables.db.close()  # This also undoes an open transaction.
            self._tables = None

    def _run(self, group: list[Job[Any]]) -> None:
        begun = False
        try:
            tables = self._tables or self._connect()
            tables.db.execute("BEGIN IMMEDIATE" if self._writes else "BEGIN")
            begun = True
            outcomes = [job.attempt(tables) for job in group]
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
            if empty_log((self._tables or self._connect()).db, self._timeout):
                return None
            reason = "someone else is still using it"
        except Exception as error:
            reason = str(error)
        return JournalError(
            f"The run is deleted, but its text cannot be wiped from {self._path} yet: {reason}. "
            "The next delete wipes it, as does closing the file's last connection."
        )
