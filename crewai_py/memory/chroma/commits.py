"""Whole writes and steady reads on a server that has no transactions.

Chroma applies changes in order, and of two records with one key it keeps the first. So a writer

1. adds its entries under new random keys, hidden, since they are `born` in no version yet;
2. adds the scope's next version, a record whose key has the version's number, and which lists
   the keys to show and to drop. Whoever adds it first has committed, and the others plan again;
3. shows and drops them. Anyone who finds this step unfinished does it first. Keys are never used
   again, so doing it twice or late changes nothing.

A reader ignores what was born after its version, and starts again if anything was dropped.
No one holds a lock, so a process that dies or freezes blocks no one.
"""

from __future__ import annotations

import asyncio
import collections
import json
import os
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from crewai_py.memory.chroma.api import Collection, Record, Where
from crewai_py.memory.store import StoreError

T = TypeVar("T")

UNBORN = 2**31 - 1
_KEPT_VERSIONS = 1000  # The keys of older ones are free again, so a writer that slow is refused.
_FIRST = {"version": 0, "entries": 0, "length": 0, "added": 0, "dropped": 0, "expiring": False}


@dataclass
class Plan:
    show: list[tuple[Record, int]] = field(default_factory=list)  # Each with its number.
    drop: list[Record] = field(default_factory=list)


Planner = Callable[["View"], Awaitable[Plan]]
Reader = Callable[["View"], Awaitable[T]]


@dataclass
class View:
    """A scope at one version."""

    main: Collection
    scope: str  # Its digest.
    head: dict[str, Any]
    expired: list[Record] = field(default_factory=list)
    now: float = field(default_factory=lambda: time.time())

    async def find(self, *wheres: Where) -> list[Record]:
        """The live records that pass any of `wheres`, newest first."""
        found = {r.key: r for where in wheres for r in await self.main.find(where)}
        live = [r for r in found.values() if self.holds(r) and not self.has_expired(r)]
        return sorted(live, key=lambda record: -record.fields["number"])

    def holds(self, record: Record) -> bool:
        fields = record.fields
        return bool(fields["scope"] == self.scope and fields["born"] <= self.head["version"])

    def has_expired(self, record: Record) -> bool:
        fields = record.fields
        return "expires" in fields and json.loads(fields["details"])["expires_at"] <= self.now

    def totals(self, drop: Iterable[Record] = (), show: Iterable[Record] = ()) -> tuple[int, int]:
        """The live entries and their terms, after these changes."""
        gone = {r.key: r.fields["length"] for r in (*self.expired, *drop) if self.holds(r)}
        new = [record.fields["length"] for record in show]
        entries, length = self.head["entries"], self.head["length"]
        return entries - len(gone) + len(new), length - sum(gone.values()) + sum(new)


@dataclass
class Scope:
    main: Collection
    digest: str
    name: str | None = None

    async def read(self, reader: Reader[T], nothing: T) -> T:
        for pause in self._pauses():
            await asyncio.sleep(pause)
            view = await self._view()
            try:
                result = await reader(view) if view.head["entries"] else nothing
            except StoreError:  # Chroma fails a query whose records are deleted under it.
                if await self._is_steady(view):
                    raise
            else:
                if await self._is_steady(view):
                    break
        return result

    async def write(self, planner: Planner, records: Sequence[Record] = ()) -> Plan:
        """Commit what `planner` makes of the scope. It may show any of `records`."""
        keys = await self._stage(records)
        for pause in self._pauses():
            await asyncio.sleep(pause)
            view = await self._view()
            if len(await self.main.get(list(keys.values()))) < len(keys):  # `compact` took them.
                await self._drop(keys.values())
                keys = await self._stage(records)
                continue
            plan = await planner(view)
            show = {keys[record.key]: number for record, number in plan.show}
            if not (show or plan.drop or view.expired) or await self._commit(view, plan, show):
                break
        await self._drop(key for key in keys.values() if key not in show)
        return plan

    def _pauses(self) -> Iterator[float]:
        """The seconds to wait before each attempt. It raises when they have lasted too long."""
        yield 0
        deadline, longest = time.monotonic() + self.main.server.timeout, 0.02
        while time.monotonic() < deadline:
            yield random.uniform(0, longest := min(2 * longest, 0.5))
        raise StoreError(
            f"Others kept changing this scope in Chroma at {self.main.server.origin}. "
            "Try again, or raise timeout=."
        )

    async def _stage(self, records: Sequence[Record]) -> dict[str, str]:
        """The new key of each record, which ends in the size of its vector."""
        keys = {r.key: f"{os.urandom(12).hex()}-{len(r.vector or ())}" for r in records}
        hidden = {"scope": self.digest, "born": UNBORN}
        await self.main.add([Record(keys[r.key], r.fields | hidden, r.text) for r in records])
        vectors = {keys[record.key]: record.vector for record in records}
        for collection, some in by_size(self.main, vectors):
            await collection.add([Record(key, hidden, None, vectors[key]) for key in some])
        return keys

    async def _commit(self, view: View, plan: Plan, show: dict[str, int]) -> bool:
        head, shown = view.head, [record for record, _ in plan.show]
        version, drop = head["version"] + 1, [r.key for r in (*plan.drop, *view.expired)]
        entries, length = view.totals(plan.drop, shown)
        fields = {
            "head": self.digest,
            "latest": True,
            "name": (self.name or head.get("name", "")) if entries else "",
            "writer": os.urandom(12).hex(),
            "plan": json.dumps([show, list(dict.fromkeys(drop))]),
            "version": version,
            "entries": entries,
            "length": length,
            "added": max([head["added"], *show.values()]),
            "dropped": head["dropped"] + len(drop),
            "expiring": head["expiring"] or any("expires" in record.fields for record in shown),
        }
        await self.main.add([Record(self._key(version), fields)])
        winners = await self.main.get([self._key(version)], "metadatas")
        if (await self._head())["version"] >= version + _KEPT_VERSIONS:
            raise StoreError("A write to Chroma stalled too long to tell whether it was made.")
        return bool(winners[0].fields["writer"] == fields["writer"])

    async def _view(self) -> View:
        view = View(self.main, self.digest, await self._head())
        if view.head["expiring"]:
            due = {"$and": [{"scope": self.digest}, {"expires": {"$lte": int(view.now)}}]}
            found = await self.main.find(due)
            view.expired = [r for r in found if view.holds(r) and view.has_expired(r)]
        return view

    async def _is_steady(self, view: View) -> bool:
        heads = await self.main.find({"head": self.digest})
        return all(head.fields["dropped"] <= view.head["dropped"] for head in heads)

    async def _head(self) -> dict[str, Any]:
        """The latest version's fields, once it is finished."""
        if not (heads := await self.main.find({"head": self.digest})):
            return _FIRST
        *older, head = sorted(heads, key=lambda record: record.fields["version"])
        if "plan" in head.fields:
            await self._finish(head, older)
        return head.fields

    async def _finish(self, head: Record, older: list[Record]) -> None:
        version, (show, drop) = head.fields["version"], json.loads(head.fields["plan"])
        for collection, keys in by_size(self.main, show):
            await collection.update({key: {"born": version} for key in keys})
        await self._drop(drop)
        if version > _KEPT_VERSIONS:
            await self.main.delete([self._key(version - _KEPT_VERSIONS)])
        shown = {key: {"born": version, "number": number} for key, number in show.items()}
        retired = {r.key: dict.fromkeys(("head", "latest", "name", "plan")) for r in older}
        await self.main.update({**shown, **retired, head.key: {"plan": None}})  # In this order.

    async def _drop(self, keys: Iterable[str]) -> None:
        keys = list(keys)
        for collection, some in by_size(self.main, keys):  # First, so that none is left unlisted.
            await collection.delete(some)
        await self.main.delete(keys)

    def _key(self, version: int) -> str:
        return f"{self.digest}@{version}"


def by_size(main: Collection, keys: Iterable[str]) -> list[tuple[Collection, list[str]]]:
    """The keys of the records that have a vector, by the collection that it is in."""
    groups = collections.defaultdict(list)
    for key in keys:
        groups[int(key.rpartition("-")[2])].append(key)
    return [(main.of_vectors(size), some) for size, some in groups.items() if size]
