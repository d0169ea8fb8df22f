"""The `Store` on a server. It reads as it goes, keeps its writes here, and sends them at the end.

The server applies them only if the runs that they rest on are unchanged. So no lock is held while
Python runs, and a worker that freezes holds up nobody.
"""

from __future__ import annotations

import dataclasses
import heapq
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from crewai_py.journal.chain import Link
from crewai_py.journal.shared.backend import Changes, Conflict, Row, Session, key
from crewai_py.journal.store import Head, Store

_LAPSED = 2**41
"""Shown in place of an epoch whose lease has ended. No claim has it, so each is fenced out."""
_END = 2**53
_PAGE = 500


class Transaction:
    def __init__(self, session: Callable[[], Session], writer: str) -> None:
        self._session = session
        self._changes = Changes(writer, stamp=os.urandom(8).hex())
        self._read: dict[str, Row | None] = {}
        self._written: dict[str, Head | None] = {}
        self._alive: set[int] = set()
        self.later: list[Callable[[Store], None]] = []

    def changes(self) -> Changes:
        """Call it once, at the end."""
        changes = self._changes
        for run_id, new in self._written.items():
            old = row.head if (row := self._read[run_id]) else None
            if old and new and old.position == new.position:
                changes.updated.append((old, new))
            else:
                changes.removed += [old] if old else []
                changes.created += [new] if new else []
            if old and old.epoch not in (0, new and new.epoch):
                changes.freed.add(old.epoch)
        changes.held -= changes.freed
        return changes

    def head(self, run_id: str) -> Head | None:
        if run_id not in self._read:
            self._remember(run_id, self._session().row(key(run_id)))
        self._rest_on(run_id)
        return self._current(run_id)

    def heads(self, equal: Mapping[str, str], before: int | None, limit: int | None) -> list[Head]:
        if "run_id" in equal:
            found: Iterable[Head | None] = [self.head(equal["run_id"])]
        else:
            found = self._candidates(equal, before or _END, min(limit or _PAGE, _PAGE))
        matching = (
            head
            for head in map(self._as_listed, filter(None, found))
            if head.position < (before or _END)
            and all(getattr(head, name) == value for name, value in equal.items())
        )
        return list(itertools.islice(matching, limit))

    def create(self, head: Head) -> None:
        self._read.setdefault(head.run_id, None)
        head.position = self._session().new_position()
        self.save(head, ())

    def save(self, head: Head, links: Sequence[Link]) -> None:
        self._rest_on(head.run_id)
        self._written[head.run_id] = dataclasses.replace(head)
        if links:
            self._changes.links.setdefault(head.position, []).extend(links)

    def links(self, head: Head) -> list[Link]:
        return self._links(head, 1, head.length)

    def text(self, head: Head, number: int) -> str:
        return "".join(link.text for link in self._links(head, number, number))

    def request(self, head: Head, pending_id: str) -> tuple[int, int]:
        changed, name = self._changes.requests.get(head.position, {}), key(pending_id)
        if name in changed:
            return changed[name] or (0, 0)
        numbers, row = self._session().request(head.position, name), self._read[head.run_id]
        if row and max(numbers) > row.head.length:
            raise Conflict  # It is newer than the head, and a job that writes nothing is unchecked.
        return numbers

    def set_request(self, head: Head, pending_id: str, asked: int, decided: int) -> None:
        self._changes.requests.setdefault(head.position, {})[key(pending_id)] = asked, decided

    def undecided(self, head: Head) -> list[int]:
        return sorted(self._undecided(head).values())

    def drop_undecided(self, head: Head) -> None:
        dropped = dict.fromkeys(self._undecided(head))
        self._changes.requests.setdefault(head.position, {}).update(dropped)

    def remove(self, heads: Sequence[Head]) -> None:
        for head in heads:
            self._rest_on(head.run_id)
            self._written[head.run_id] = None
            self._changes.links.pop(head.position, None)
            self._changes.requests.pop(head.position, None)

    def hold(self, head: Head) -> None:
        self._alive.add(head.epoch)
        self._changes.held.add(head.epoch)

    def let_go(self, epoch: int, *, leased: bool) -> None:
        if leased or epoch in self._changes.held:
            self._changes.freed.add(epoch)

    def is_held(self, head: Head) -> bool:
        return head.epoch in self._alive and head.epoch not in self._changes.freed

    def afterwards(self, work: Callable[[Store], None]) -> None:
        self.later.append(work)

    def _remember(self, run_id: str, row: Row | None) -> None:
        """The first sight of a run stands for the whole transaction."""
        if self._read.setdefault(run_id, row) is row and row and row.held:
            self._alive.add(row.head.epoch)

    def _rest_on(self, run_id: str) -> None:
        self._changes.expected[key(run_id)] = self._read[run_id]

    def _current(self, run_id: str) -> Head | None:
        """A copy, since the caller may change it and then not save it."""
        row = self._read[run_id]
        if (head := self._written.get(run_id, row.head if row else None)) is None:
            return None
        lapsed = head.epoch and not self.is_held(head)
        return dataclasses.replace(head, epoch=_LAPSED if lapsed else head.epoch)

    def _as_listed(self, head: Head) -> Head:
        if head.status == "running" and not self.is_held(head):
            head.status = "interrupted"
        return head

    def _candidates(
        self, equal: Mapping[str, str], before: int, page: int
    ) -> Iterator[Head | None]:
        """Newest first: all that may match, be they on the server or only here so far."""
        searches = [equal]
        if equal.get("status") == "interrupted":
            searches.append({**equal, "status": "running"})
        here = sorted(filter(None, self._written.values()), key=_age)
        there = (self._search(each, before, page) for each in searches)
        for (_, run_id), _ in itertools.groupby(heapq.merge(here, *there, key=_age), _age):
            yield self._current(run_id)

    def _search(self, equal: Mapping[str, str], before: int, page: int) -> Iterator[Head]:
        keys = {name: key(value) for name, value in equal.items()}
        while rows := self._session().search(keys, before, page):
            for row in rows:
                self._remember(row.head.run_id, row)
                yield row.head
            if len(rows) < page:
                return
            before, page = rows[-1].head.position, min(4 * page, _PAGE)

    def _links(self, head: Head, first: int, last: int) -> list[Link]:
        unsent = self._changes.links.get(head.position, [])
        end = min(last, unsent[0].number - 1) if unsent else last
        found = self._session().links(head.position, first, end) if 0 < first <= end else []
        if len(found) <= end - first:
            row = self._session().row(key(head.run_id))
            if row is None or row.head.position != head.position:
                raise Conflict  # It was deleted just now, which must not pass for damage.
        return found + [link for link in unsent if first <= link.number <= last]

    def _undecided(self, head: Head) -> dict[str, int]:
        found = self._session().undecided(head.position)
        for name, numbers in self._changes.requests.get(head.position, {}).items():
            found.pop(name, None)
            if numbers and not numbers[1]:
                found[name] = numbers[0]
        return found


def _age(head: Head) -> tuple[int, str]:
    return -head.position, head.run_id
