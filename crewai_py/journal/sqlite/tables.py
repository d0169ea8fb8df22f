"""The `Store` in SQL."""

from __future__ import annotations

import dataclasses
import heapq
import itertools
import operator
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence

from crewai_py.journal.chain import Link
from crewai_py.journal.sqlite import locks
from crewai_py.journal.store import Head

_FIELDS = [field.name for field in dataclasses.fields(Head)]
_SELECT = f"SELECT {', '.join(_FIELDS)} FROM runs"
_INSERT = f"INSERT INTO runs ({', '.join(_FIELDS[:-1])}) VALUES (?{', ?' * (len(_FIELDS) - 2)})"
_values = operator.attrgetter(*_FIELDS[:-1])


class Tables:
    def __init__(self, db: sqlite3.Connection, lock_file: str) -> None:
        self.db = db
        self._lock_file = lock_file

    def head(self, run_id: str) -> Head | None:
        row = self.db.execute(f"{_SELECT} WHERE run_id = ?", (run_id,)).fetchone()
        return Head(*row) if row else None

    def heads(self, equal: Mapping[str, str], before: int | None, limit: int | None) -> list[Head]:
        dead: set[int] = set()

        def probe(head: Head) -> bool:
            if not self.is_held(head):
                dead.add(head.epoch)
            return head.epoch in dead

        page = self._page(equal, before, limit, probe)
        if dead and self._look_again():
            # A worker that has just finished looks dead too, in a snapshot from before it did.
            page = self._page(equal, before, limit, lambda head: head.epoch in dead)
        return page

    def _look_again(self) -> bool:
        """Move a reader on to the latest snapshot. A writer always has it."""
        reading = self.db.execute("PRAGMA query_only").fetchone()[0]
        if reading:
            self.db.executescript("BEGIN")  # This commits first.
        return bool(reading)

    def _page(
        self,
        equal: Mapping[str, str],
        before: int | None,
        limit: int | None,
        died: Callable[[Head], bool],
    ) -> list[Head]:
        status = equal.get("status")
        searches = [equal, {**equal, "status": "running"}] if status == "interrupted" else [equal]
        found = heapq.merge(
            *(self._search(each, before) for each in searches), key=lambda head: -head.position
        )
        page: list[Head] = []
        for head in found:
            if head.status == "running" and died(head):
                head.status = "interrupted"
            if status in (None, head.status):
                page.append(head)
            if len(page) == limit:
                break
        return page

    def _search(self, equal: Mapping[str, str], before: int | None) -> Iterator[Head]:
        where = "".join(f"{column} = ? AND " for column in equal)
        query = f"{_SELECT} WHERE {where} position < ? ORDER BY position DESC"
        return itertools.starmap(Head, self.db.execute(query, (*equal.values(), before or 2**62)))

    def create(self, head: Head) -> None:
        head.position = self.db.execute(_INSERT, _values(head)).lastrowid or 0

    def save(self, head: Head, links: Sequence[Link]) -> None:
        run = head.position
        self.db.executemany("INSERT INTO entries VALUES (?, ?, ?, ?)", [(run, *e) for e in links])
        self.db.execute(
            "UPDATE runs SET (updated_at, epoch, length, hash, outcome, spent) = (?, ?, ?, ?, ?, ?)"
            " WHERE position = ?",
            (head.updated_at, head.epoch, head.length, head.hash, head.outcome, head.spent, run),
        )
        # Apart, since setting a column rewrites its indexes even if the value is the same.
        change = "UPDATE runs SET status = :status WHERE position = :run AND status != :status"
        self.db.execute(change, {"status": head.status, "run": run})

    def links(self, head: Head) -> list[Link]:
        query = "SELECT number, hash, body FROM entries WHERE run = ? ORDER BY number"
        return list(itertools.starmap(Link, self.db.execute(query, (head.position,))))

    def text(self, head: Head, number: int) -> str:
        query = "SELECT body FROM entries WHERE run = ? AND number = ?"
        row = self.db.execute(query, (head.position, number)).fetchone()
        return row[0] or "" if row else ""

    def request(self, head: Head, pending_id: str) -> tuple[int, int]:
        query = "SELECT asked, decided FROM requests WHERE run = ? AND id = ?"
        return self.db.execute(query, (head.position, pending_id)).fetchone() or (0, 0)

    def set_request(self, head: Head, pending_id: str, asked: int, decided: int) -> None:
        row = (head.position, pending_id, asked, decided)
        self.db.execute("REPLACE INTO requests VALUES (?, ?, ?, ?)", row)

    def undecided(self, head: Head) -> list[int]:
        query = "SELECT asked FROM requests WHERE run = ? AND NOT decided ORDER BY asked"
        return [asked for (asked,) in self.db.execute(query, (head.position,))]

    def drop_undecided(self, head: Head) -> None:
        self.db.execute("DELETE FROM requests WHERE run = ? AND NOT decided", (head.position,))

    def remove(self, head: Head) -> None:
        for rows in ("entries WHERE run", "requests WHERE run", "runs WHERE position"):
            self.db.execute(f"DELETE FROM {rows} = ?", (head.position,))

    def hold(self, head: Head) -> None:
        locks.hold(self._lock_file, head.epoch)

    def is_held(self, head: Head) -> bool:
        return locks.is_held(self._lock_file, head.epoch)
