"""What the stores in a SQL database share: each call is one transaction on one scope's rows."""

from __future__ import annotations

import abc
import collections
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, Self

from crewai_py.memory.entry import MemoryEntry

Counted = tuple[MemoryEntry, collections.Counter[str]]
"""An entry, and how often it has each of its terms."""


class Filter(NamedTuple):
    """The live entries that pass all of these that are not None."""

    ids: Collection[str] | None = None
    sources: Collection[str] | None = None
    owner: str | None = None
    embedded: bool | None = None


class ScopeRows(Protocol):
    def find(self, wanted: Filter, limit: int | None) -> list[MemoryEntry]: ...
    def search(self, terms: Sequence[str], limit: int) -> list[MemoryEntry]: ...
    def nearest(self, vector: Sequence[float], limit: int) -> list[MemoryEntry]: ...
    def add(self, entries: Sequence[Counted]) -> None: ...
    def set_vectors(self, entries: Sequence[MemoryEntry]) -> None: ...
    def delete(self, wanted: Filter) -> int: ...


class TableStore(abc.ABC):
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abc.abstractmethod
    def close(self) -> None:
        """Close the connections. Any later use opens them again."""

    def save(
        self, scope: str, entries: Sequence[MemoryEntry], *, replace: Collection[str] = ()
    ) -> None:
        counted = [(e, collections.Counter(e.terms())) for e in entries]  # Before the lock.
        with self._writing(scope) as rows:
            if replace:
                rows.delete(Filter(sources=replace))
            rows.add(counted)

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
        with self._reading(scope) as rows:
            return rows.find(Filter(ids, _alone(source), embedded=embedded), limit)

    def delete(
        self,
        scope: str,
        *,
        ids: Collection[str] | None = None,
        source: str | None = None,
        owner: str | None = None,
    ) -> int:
        with self._writing(scope) as rows:
            return rows.delete(Filter(ids, _alone(source), owner))

    def search(self, scope: str, terms: Sequence[str], limit: int) -> list[MemoryEntry]:
        with self._reading(scope) as rows:
            return rows.search(terms, limit)

    def nearest(self, scope: str, vector: Sequence[float], limit: int) -> list[MemoryEntry]:
        with self._reading(scope) as rows:
            return rows.nearest(vector, limit)

    @abc.abstractmethod
    def _reading(self, scope: str) -> AbstractContextManager[ScopeRows]:
        """The scope at one moment."""

    @abc.abstractmethod
    def _writing(self, scope: str) -> AbstractContextManager[ScopeRows]:
        """The scope, rid of what has expired, and with other writers kept waiting."""


def _alone(source: str | None) -> list[str] | None:
    return None if source is None else [source]
