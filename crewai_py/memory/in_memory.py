"""Entries in this process's memory."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import heapq
import itertools
import time
from collections.abc import Collection, Iterable, Iterator, Sequence

from crewai_py._util.forking import ForkAware
from crewai_py.memory.ranking import WordIndex
from crewai_py.memory.store import MemoryEntry, nearest_of


class InMemoryStore:
    """A `MemoryStore` that lasts as long as the object."""

    def __init__(self) -> None:
        self._scopes: dict[str, _ScopeEntries] = {}
        self._guard = ForkAware()  # No child gets a store that is halfway through a call.

    def __repr__(self) -> str:
        return "InMemoryStore()"

    def save(
        self, scope: str, entries: Sequence[MemoryEntry], *, replace: Collection[str] = ()
    ) -> None:
        with self._opened(scope) as held:
            gone = {old.id for source in replace for old in held.find(None, source)}
            new: dict[str, MemoryEntry] = {}
            for entry in entries:
                if entry.id in gone or entry.id not in held.numbers:
                    new.setdefault(entry.id, dataclasses.replace(entry, score=0.0))
            self._change(scope, sorted(gone), list(new.values()))

    def update(self, scope: str, entries: Sequence[MemoryEntry]) -> None:
        with self._opened(scope) as held:
            changed = [
                dataclasses.replace(old, vector=new.vector, embedder=new.embedder)
                for new in entries
                for old in held.find([new.id], None)
            ]
            self._change(scope, [], changed)

    def entries(
        self,
        scope: str,
        *,
        ids: Collection[str] | None = None,
        source: str | None = None,
        embedded: bool | None = None,
        limit: int | None = None,
    ) -> list[MemoryEntry]:
        with self._opened(scope) as held:
            found = (e for e in held.find(ids, source) if embedded in (None, e.vector is not None))
            # Copies, since a caller can change an entry's metadata.
            return [dataclasses.replace(entry) for entry in itertools.islice(found, limit)]

    def delete(
        self,
        scope: str,
        *,
        ids: Collection[str] | None = None,
        source: str | None = None,
        owner: str | None = None,
    ) -> int:
        with self._opened(scope) as held:
            gone = [entry.id for entry in held.find(ids, source) if owner in (None, entry.owner)]
            self._change(scope, gone, [])
            return len(gone)

    def search(self, scope: str, terms: Sequence[str], limit: int) -> list[MemoryEntry]:
        with self._opened(scope) as held:
            ranked = held.best(terms, limit)
            return [dataclasses.replace(held.entries[n], score=score) for score, n in ranked]

    def nearest(self, scope: str, vector: Sequence[float], limit: int) -> list[MemoryEntry]:
        with self._opened(scope) as held:
            entries = dict(held.entries)
        return nearest_of(vector, entries, limit)  # It is long, so other scopes do not wait for it.

    def scopes(self, *, owner: str | None = None) -> list[str]:
        with self._exclusive():
            return sorted(
                scope
                for scope, held in self._scopes.items()
                if any(owner in (None, entry.owner) for entry in held.entries.values())
            )

    def compact(self) -> None:
        with self._exclusive():
            self._compact()

    def _compact(self) -> None:
        for held in self._scopes.values():
            held.expire()
        self._scopes = {name: held for name, held in self._scopes.items() if held.entries}

    def _exclusive(self) -> contextlib.AbstractContextManager[object]:
        """Sole use of the scopes, which are up to date."""
        return self._guard.lock

    @contextlib.contextmanager
    def _opened(self, scope: str) -> Iterator[_ScopeEntries]:
        with self._exclusive():
            held = self._scopes.get(scope) or _ScopeEntries()
            held.expire()
            yield held

    def _change(self, scope: str, gone: list[str], entries: list[MemoryEntry]) -> None:
        """Every write comes down to this."""
        held = self._scopes.get(scope) or self._scopes.setdefault(scope, _ScopeEntries())
        for id in gone:
            held.remove(id)
        for entry in entries:
            held.put(entry)
        if not held.entries:
            del self._scopes[scope]


class _ScopeEntries:
    """One scope's entries, numbered in order of saving. Words are indexed at the next search."""

    def __init__(self) -> None:
        self.entries: dict[int, MemoryEntry] = {}
        self.numbers: dict[str, int] = {}
        self._counter = itertools.count()
        self._sources: dict[str | None, set[int]] = collections.defaultdict(set)
        self._expiries: list[tuple[float, int]] = []
        self._unindexed: set[int] = set()
        self._words = WordIndex()
        self._length = 0

    def put(self, entry: MemoryEntry) -> None:
        """One that is here already keeps its place."""
        if (number := self.numbers.get(entry.id)) is None:
            number = self.numbers[entry.id] = next(self._counter)
        else:
            self._unlist(number)
        self.entries[number] = entry
        self._sources[entry.source].add(number)
        self._unindexed.add(number)
        if entry.expires_at is not None:
            heapq.heappush(self._expiries, (entry.expires_at, number))

    def remove(self, id: str) -> None:
        if (number := self.numbers.pop(id, None)) is not None:
            self._unlist(number)
            del self.entries[number]

    def expire(self) -> None:
        while self._expiries and self._expiries[0][0] <= time.time():
            when, number = heapq.heappop(self._expiries)
            if (entry := self.entries.get(number)) and entry.expires_at == when:
                self.remove(entry.id)

    def find(self, ids: Collection[str] | None, source: str | None) -> Iterator[MemoryEntry]:
        numbers: Iterable[int] = reversed(self.entries)
        if ids is not None:
            numbers = sorted({self.numbers[id] for id in ids if id in self.numbers}, reverse=True)
        elif source is not None:
            numbers = sorted(self._sources.get(source, ()), reverse=True)
        return (self.entries[n] for n in numbers if source in (None, self.entries[n].source))

    def best(self, terms: Sequence[str], limit: int) -> list[tuple[float, int]]:
        for number in sorted(self._unindexed):
            counts = collections.Counter(self.entries[number].terms())
            self._words.add(number, counts, counts.total())
            self._length += counts.total()
        self._unindexed = set()
        return self._words.best(terms, (len(self.entries), self._length), limit)

    def _unlist(self, number: int) -> None:
        entry = self.entries[number]
        self._sources[entry.source].remove(number)
        if not self._sources[entry.source]:
            del self._sources[entry.source]
        if number in self._unindexed:
            self._unindexed.remove(number)
        else:
            self._words.remove(number, terms := entry.terms())
            self._length -= len(terms)
