"""Entries in one SQLite file."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import sqlite3
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Self

from crewai_py._keywords import strict_keywords
from crewai_py.memory.database import Lane
from crewai_py.memory.entry import MemoryEntry
from crewai_py.memory.rows import Rows
from crewai_py.memory.store import StoreError, locate

_READERS = 4


@strict_keywords
class SQLiteStore:
    """A `MemoryStore` that the threads and processes of one machine can share.

    The file is made on first use. `timeout` is how many seconds to wait for another process.
    """

    def __init__(self, path: str | os.PathLike[str], *, timeout: float = 30.0) -> None:
        self.path, self.timeout = locate(path, timeout), timeout
        self._writer = Lane(self.path, timeout)
        self._readers = [Lane(self.path, timeout) for _ in range(_READERS)]

    def __repr__(self) -> str:
        return f"SQLiteStore({str(self.path)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(SQLiteStore, timeout=self.timeout), (self.path,)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections. Any later use opens them again."""
        for lane in (*self._readers, self._writer):
            with lane.lock:
                lane.let_go()

    def save(
        self, scope: str, entries: Sequence[MemoryEntry], *, replace: Collection[str] = ()
    ) -> None:
        terms = [collections.Counter(entry.terms()) for entry in entries]  # Before the lock.
        with self._writing(scope) as rows:
            for source in replace:
                rows.delete(source=source)
            rows.add(entries, terms)

    def update(self, scope: str, entries: Sequence[MemoryEntry]) -> None:
        with self._writing(scope) as rows:
            rows.set_vectors(entries)

    def entries(
        self,
        scope: str,
        *,
        ids: Collection[str] | None = None,
        source: str | None = None,
        embedded: bool | None = None,
        limit: int | None = None,
    ) -> list[MemoryEntry]:
        with self._reading() as db:
            return Rows(db, scope).find(limit, ids=ids, source=source, embedded=embedded)

    def delete(
        self,
        scope: str,
        *,
        ids: Collection[str] | None = None,
        source: str | None = None,
        owner: str | None = None,
    ) -> int:
        with self._writing(scope) as rows:
            return rows.delete(ids=ids, source=source, owner=owner)

    def search(self, scope: str, terms: Sequence[str], limit: int) -> list[MemoryEntry]:
        with self._reading() as db:
            return Rows(db, scope).search(terms, limit)

    def nearest(self, scope: str, vector: Sequence[float], limit: int) -> list[MemoryEntry]:
        with self._reading() as db:
            return Rows(db, scope).nearest(vector, limit)

    def scopes(self, *, owner: str | None = None) -> list[str]:
        owned = "number IN (SELECT scope FROM entries WHERE owner = :owner)"
        query = f"SELECT name FROM scopes WHERE {'1' if owner is None else owned} ORDER BY name"
        with self._reading() as db:
            return [name for (name,) in db.execute(query, {"owner": owner})]

    def compact(self) -> None:
        with self._writer.transaction("BEGIN IMMEDIATE") as db:
            for (name,) in db.execute("SELECT name FROM scopes").fetchall():
                rows = Rows(db, name)
                rows.expire()
                rows.finish()
            db.commit()
            # Deleting zeroes a row, but not the copies that it left when it moved between pages.
            db.execute("VACUUM")
            blocked = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        if blocked:
            raise StoreError(
                f"The entries are deleted, but their text cannot be wiped from {self.path} while "
                "someone else is reading it. Try again."
            )

    def _reading(self) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        free = (lane for lane in self._readers if not lane.lock.locked())
        return next(free, self._readers[0]).transaction("BEGIN")

    @contextlib.contextmanager
    def _writing(self, scope: str) -> Iterator[Rows]:
        with self._writer.transaction("BEGIN IMMEDIATE") as db:
            db.execute("INSERT OR IGNORE INTO scopes VALUES (NULL, ?, 0, 0, 0)", [scope])
            rows = Rows(db, scope)
            rows.expire()
            yield rows
            rows.finish()
