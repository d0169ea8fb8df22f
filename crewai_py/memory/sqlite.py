"""Entries in one SQLite file.

The word index is a plain table, not FTS5, which ranks by the statistics of all scopes together
and keeps deleted words until it next merges. Here a search reads only its own scope's rows.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import json
import os
import sqlite3
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Self

from crewai_py._keywords import strict_keywords
from crewai_py.memory.database import Lane
from crewai_py.memory.entry import MemoryEntry, pack, unpack
from crewai_py.memory.ranking import K1, B, closest, term_weights
from crewai_py.memory.store import StoreError, locate

_READERS = 4
_PLAIN = ("id", "source", "owner", "created_at", "expires_at", "embedder", "content")
_COLUMNS = ", ".join((*_PLAIN, "metadata", "vector"))
_EXPIRED = "FROM entries INDEXED BY by_expiry WHERE scope = :scope AND expires_at <= :now"
_FILTERS = {  # In order of preference for its index, which the planner has no statistics to choose.
    "ids": ("by_id", "id IN (SELECT value FROM json_each(:ids))"),
    "source": ("by_source", "source = :source"),
    "owner": ("by_owner", "owner = :owner"),
    "embedded": ("with_vector", "vector IS NOT NULL"),
    "bare": ("without_vector", "vector IS NULL"),
    "now": ("by_age", "(expires_at IS NULL OR expires_at > :now)"),
}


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
                rows.remove(*rows.where(source=source))
            rows.add(entries, terms)

    def update(self, scope: str, entries: Sequence[MemoryEntry]) -> None:
        with self._writing(scope) as rows:
            rows.db.executemany(
                "UPDATE entries SET vector = ?, embedder = ? WHERE scope = ? AND id = ?",
                ((_packed(entry), entry.embedder, rows.scope, entry.id) for entry in entries),
            )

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
            clause, values = _Rows(db, scope).where(ids=ids, source=source, embedded=embedded)
            query = f"SELECT {_COLUMNS} {clause} ORDER BY number DESC LIMIT :limit"
            found = db.execute(query, {**values, "limit": -1 if limit is None else limit})
            return [_entry(row) for row in found]

    def delete(
        self,
        scope: str,
        *,
        ids: Collection[str] | None = None,
        source: str | None = None,
        owner: str | None = None,
    ) -> int:
        with self._writing(scope) as rows:
            return rows.remove(*rows.where(ids=ids, source=source, owner=owner))

    def search(self, scope: str, terms: Sequence[str], limit: int) -> list[MemoryEntry]:
        with self._reading() as db:
            return _scored(db, _Rows(db, scope).best(terms, limit))

    def nearest(self, scope: str, vector: Sequence[float], limit: int) -> list[MemoryEntry]:
        with self._reading() as db:
            clause, values = _Rows(db, scope).where(embedded=True)
            found = db.execute(f"SELECT number, vector {clause}", values)
            return _scored(db, closest(vector, ((n, unpack(data)) for n, data in found), limit))

    def scopes(self, *, owner: str | None = None) -> list[str]:
        owned = "number IN (SELECT scope FROM entries WHERE owner = :owner)"
        query = f"SELECT name FROM scopes WHERE {'1' if owner is None else owned} ORDER BY name"
        with self._reading() as db:
            return [name for (name,) in db.execute(query, {"owner": owner})]

    def compact(self) -> None:
        with self._writer.transaction("BEGIN IMMEDIATE") as db:
            for (name,) in db.execute("SELECT name FROM scopes").fetchall():
                rows = _Rows(db, name)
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
    def _writing(self, scope: str) -> Iterator[_Rows]:
        with self._writer.transaction("BEGIN IMMEDIATE") as db:
            db.execute("INSERT OR IGNORE INTO scopes VALUES (NULL, ?, 0, 0)", [scope])
            rows = _Rows(db, scope)
            rows.expire()
            yield rows
            rows.finish()


class _Rows:
    """One scope's rows, within one transaction."""

    def __init__(self, db: sqlite3.Connection, name: str) -> None:
        self.db = db
        query = "SELECT number, entries, length FROM scopes WHERE name = ?"
        row: tuple[int, int, int] = db.execute(query, [name]).fetchone() or (0, 0, 0)
        self.scope, self._entries, self._length = row
        self._values: dict[str, Any] = {"scope": self.scope, "now": time.time()}

    def where(
        self, ids: Collection[str] | None = None, embedded: bool | None = None, **equal: str | None
    ) -> tuple[str, dict[str, Any]]:
        """The FROM clause, and its values, for the live entries that pass the filters given."""
        values = self._values | {name: value for name, value in equal.items() if value is not None}
        if ids is not None:
            values["ids"] = json.dumps(list(ids), ensure_ascii=False)
        if embedded is not None:
            values["embedded" if embedded else "bare"] = True
        indexes, tests = zip(*(_FILTERS[name] for name in _FILTERS if name in values), strict=True)
        condition = " AND ".join(("scope = :scope", *tests))
        return f"FROM entries INDEXED BY {indexes[0]} WHERE {condition}", values

    def add(self, entries: Sequence[MemoryEntry], terms: list[collections.Counter[str]]) -> None:
        postings = collections.defaultdict(list)
        for entry, counts in zip(entries, terms, strict=True):
            length = counts.total()
            fields = [getattr(entry, name) for name in _PLAIN]
            added = self.db.execute(
                f"INSERT OR IGNORE INTO entries ({_COLUMNS}, scope, length, terms) "
                "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                # The terms are kept since another Python's Unicode tables could give others.
                [
                    *fields,
                    json.dumps(entry.metadata),
                    _packed(entry),
                    self.scope,
                    length,
                    " ".join(counts),
                ],
            )
            if added.rowcount:
                self._entries += 1
                self._length += length
                for term, count in counts.items():
                    postings[term].append((self.scope, term, added.lastrowid, count, length))
        in_order = (row for term in sorted(postings) for row in postings[term])
        self.db.executemany("INSERT INTO postings VALUES (?, ?, ?, ?, ?)", in_order)

    def remove(self, clause: str, values: dict[str, Any]) -> int:
        found = self.db.execute(f"SELECT number, length, terms {clause}", values).fetchall()
        self._entries -= len(found)
        self._length -= sum(length for _, length, _ in found)
        if self._entries:
            self.db.executemany(
                "DELETE FROM postings WHERE scope = ? AND term = ? AND entry = ?",
                ((self.scope, term, n) for n, _, terms in found for term in terms.split(" ")),
            )
        else:
            self.db.execute("DELETE FROM postings WHERE scope = ?", [self.scope])
        self.db.executemany("DELETE FROM entries WHERE number = ?", (row[:1] for row in found))
        return len(found)

    def expire(self) -> None:
        self.remove(_EXPIRED, self._values)

    def finish(self) -> None:
        query = "UPDATE scopes SET entries = ?, length = ? WHERE number = ?"
        self.db.execute(query, [self._entries, self._length, self.scope])
        if not self._entries:
            self.db.execute("DELETE FROM scopes WHERE number = ?", [self.scope])

    def best(self, terms: Sequence[str], limit: int) -> list[tuple[float, int]]:
        count = "SELECT count(*) FROM postings WHERE scope = ? AND term = ?"
        holders = {term: self.db.execute(count, [self.scope, term]).fetchone()[0] for term in terms}
        if not (weights := term_weights(holders, self._entries)):
            return []
        values = self._values | {"base": K1 * (1 - B), "limit": limit}
        values["slope"] = K1 * B * self._entries / self._length
        for n, (term, weight) in enumerate(weights.items()):
            values |= {f"term{n}": term, f"weight{n}": weight}
        parts = " UNION ALL ".join(
            f"SELECT entry, :weight{n} * count / (count + :base + :slope * length) AS part "
            f"FROM postings WHERE scope = :scope AND term = :term{n}"
            for n in range(len(weights))
        )
        query = (
            f"SELECT sum(part), entry FROM ({parts}) GROUP BY entry "
            f"HAVING entry NOT IN (SELECT number {_EXPIRED}) ORDER BY 1 DESC, 2 DESC LIMIT :limit"
        )
        return self.db.execute(query, values).fetchall()


def _packed(entry: MemoryEntry) -> bytes | None:
    return pack(entry.vector) if entry.vector else None


def _entry(row: Sequence[Any], score: float = 0.0) -> MemoryEntry:
    *plain, metadata, vector = row
    fields = dict(zip(_PLAIN, plain, strict=True))
    vector = unpack(vector) if vector else None
    return MemoryEntry(**fields, metadata=json.loads(metadata), vector=vector, score=score)


def _scored(db: sqlite3.Connection, ranked: list[tuple[float, int]]) -> list[MemoryEntry]:
    query = f"SELECT {_COLUMNS} FROM entries WHERE number = ?"
    return [_entry(db.execute(query, [number]).fetchone(), score) for score, number in ranked]
