"""Keeps a memory store in step with the documents, and finds passages in it.

One scope holds the passages, and a second a record of each document: what its passages were made
from. A record is blanked before its passages change and filled in after, so whenever the process
dies, no record vouches for passages that are not there, and no passage is without a record.
"""

from __future__ import annotations

import dataclasses
import hashlib
import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from crewai_py._util.checks import strict_keywords
from crewai_py._util.json import Json, digest
from crewai_py.errors import ConfigError
from crewai_py.knowledge.document import Unreadable
from crewai_py.knowledge.sources import Listing, Loader, Source, Withdrawn, left_out_warning
from crewai_py.memory.base import Memory
from crewai_py.memory.store import MemoryEntry
from crewai_py.outputs import Fact

_FORMAT = 1
"""That of records and passages. Raised, it has every index made again from its documents."""
_HASH_CHARS = 64
_BATCH_PASSAGES, _BATCH_SECONDS = 256, 1.0  # Small files share a write and a call of the embedder.
_RETRY_SECONDS = 60
_FIRST_LOOK = 8  # Passages. Of the usual size, that many exceed the usual budget.

OnProgress = Callable[[int, int, str], object]


@strict_keywords
@dataclass(frozen=True)
class Passage:
    text: str
    source: str
    """Such as "handbook/leave.md", a URL or a text's name. Never an absolute path."""
    place: str = ""
    """Such as "Leave > Sickness, lines 12-18" or "sheet Prices, row 4"."""
    _: KW_ONLY
    url: str = ""
    """If the source is one."""
    score: float = field(default=0.0, compare=False)
    """Higher is better. It means nothing from one search to the next."""

    @property
    def citation(self) -> str:
        return ", ".join(part for part in (self.source, self.place) if part)

    def __str__(self) -> str:
        return f"[{self.citation}]\n{self.text}"

    def as_fact(self) -> Fact:
        return Fact(self.text, self.place if self.url else self.citation, self.url, str(self))


@dataclass(frozen=True)
class Report:
    read: tuple[str, ...] = ()
    """The documents that this ingest found new or changed."""
    removed: tuple[str, ...] = ()
    documents: int = 0
    """In the index now, like `passages`."""
    passages: int = 0
    warnings: tuple[str, ...] = ()
    """All that hold now, and not only those of the documents in `read`."""


class _LastUpdate(NamedTuple):
    seen: object
    until: float
    """When a URL is due, or another try at a document that failed."""
    report: Report
    records: dict[str, Json]

    def holds_for(self, seen: object) -> bool:
        return seen == self.seen and time.time() < self.until


class DocumentIndex:
    """`update` and `clear` block, and only one of them may run at a time."""

    def __init__(
        self, memory: Memory, name: str, roots: list[Source], loader: Loader, url_ttl: float | None
    ) -> None:
        self._memory, self._roots, self._loader = memory, roots, loader
        self._passages, self._records = f"knowledge:{name}", f"knowledge-documents:{name}"
        self._url_ttl = math.inf if url_ttl is None else url_ttl
        self._failures: dict[str, tuple[Source, float, str]] = {}  # With when to try again.
        self._last: _LastUpdate | None = None

    async def search(self, query: str, limit: int) -> list[Passage]:
        hits = await self._memory.recall_async(
            query, scope=self._passages, limit=limit, max_chars=sys.maxsize
        )
        return list(map(_passage, hits))

    async def whole(self, max_chars: int) -> list[Passage]:
        """Every passage, or none if they exceed `max_chars`. The cost follows `max_chars`."""
        count = _FIRST_LOOK
        while True:
            passages = await self.search("", count)
            if sum(len(str(passage)) for passage in passages) > max_chars:
                return []
            if len(passages) < count:
                return sorted(passages, key=lambda passage: passage.source)
            count *= 4

    def clear(self) -> None:
        self._last = None
        self._note({name: {} for name in self._stored()})
        self._memory.reset(scope=self._passages)
        self._memory.reset(scope=self._records)

    def update(self, on_progress: OnProgress) -> Report:
        """`on_progress` is called before each document that is looked into, and may raise."""
        own = getattr(self._memory.store, "path", None)
        listing = Listing(self._roots, self._loader.suffixes, own and str(own))
        seen = listing.sources, listing.warnings
        # A server may have lost the index, or another `Knowledge` of this name rewritten it.
        if self._last and self._last.holds_for(seen) and self._stored() == self._last.records:
            return self._last.report
        self._last = None
        self._failures = {n: f for n, f in self._failures.items() if f[0] == listing.sources.get(n)}
        records = self._stored()
        removed = sorted(records.keys() - listing.sources.keys())
        self._write(records, dict.fromkeys(removed), [])
        if self._memory.embedder:
            self._memory.reembed(scope=self._passages)
        due = {name: self._due(each, records.get(name)) for name, each in listing.sources.items()}
        stale = [listing.sources[name] for name in due if due[name] <= time.time()]
        read = self._refresh(stale, records, on_progress)
        report = self._report(listing, records)
        due |= {each.name: self._due(each, records.get(each.name)) for each in stale}
        texts = {name for name, each in listing.sources.items() if each.kind == "text"}
        until = min((due[name] for name in due.keys() - texts), default=math.inf)
        self._last = _LastUpdate(seen, until, report, records)
        return dataclasses.replace(report, read=tuple(read), removed=tuple(removed))

    def _due(self, source: Source, record: Json | None) -> float:
        """When to look at its bytes again, if its stamp stays the same."""
        if failure := self._failures.get(source.name):
            can_wait = record if source.kind == "url" else source.stamp and not source.named
            return failure[1] if can_wait else 0
        if not (record and self._is_current(source, record)):
            return 0
        if source.kind == "url":
            return float(record["fetched_at"] + self._url_ttl)
        return math.inf if source.stamp and source.stamp == record["stamp"] else 0

    def _refresh(
        self, stale: list[Source], records: dict[str, Json], on_progress: OnProgress
    ) -> list[str]:
        read: list[str] = []
        changes: dict[str, Json | None] = {}
        entries: list[MemoryEntry] = []
        since = time.monotonic()
        for done, source in enumerate(stale):
            try:
                on_progress(done, len(stale), source.name)
            except BaseException:
                self._write(records, changes, entries)
                raise
            old = records.get(source.name)
            changes[source.name], new = self._read(source, old)
            if new is not None:
                read.append(source.name)
                entries += new
            if len(entries) >= _BATCH_PASSAGES or time.monotonic() - since > _BATCH_SECONDS:
                self._write(records, changes, entries)
                changes, entries, since = {}, [], time.monotonic()
        self._write(records, changes, entries)
        if stale:
            on_progress(len(stale), len(stale), "")
        return read

    def _read(
        self, source: Source, old: Json | None
    ) -> tuple[Json | None, list[MemoryEntry] | None]:
        """Its record, if it is to have one, and its passages, if they are new."""
        self._failures.pop(source.name, None)
        record: Json = {"settings": self._settings(source), "stamp": source.stamp}
        if source.kind == "url":
            record["fetched_at"] = time.time()
        if not (old and self._is_current(source, old)):
            old = None
        try:
            content = self._loader.load(source)
            record["hash"] = hashlib.sha256(content.data).hexdigest() + content.suffix
            record["revision"] = self._loader.revision(source, content.suffix)
            if old and _origin(old) == _origin(record):
                return old | record, None
            chunks, warnings = self._loader.parse(source, content)
        except Unreadable as error:
            self._failures[source.name] = source, time.time() + _RETRY_SECONDS, str(error)
            may_return = source.kind == "url" and not isinstance(error, Withdrawn)
            return old if may_return else None, None
        url = {"url": source.name.partition(" ")[0]} if source.kind == "url" else {}
        key = digest(source.name)
        title = source.name.removesuffix(content.suffix)
        entries = [
            MemoryEntry(
                f"{title} {chunk.section}\n{chunk.text}",  # The first line is only for searching.
                id=f"{key}-{number}",
                source=source.name,
                metadata={"place": chunk.place} | url,
            )
            for number, chunk in enumerate(chunks)
        ]
        # The last to be saved wins a tie, and the start of a document should.
        return record | {"passages": len(entries), "warnings": warnings}, entries[::-1]

    def _write(
        self,
        records: dict[str, Json],
        changes: dict[str, Json | None],
        entries: Sequence[MemoryEntry],
    ) -> None:
        """Apply `changes` to the store and to `records`. None removes a document."""
        changes = {name: new for name, new in changes.items() if new != records.get(name)}
        replaced = [
            name
            for name, new in changes.items()
            if new is None or _origin(new) != _origin(records.get(name, {}))
        ]
        if replaced:
            self._note({name: {} for name in replaced})
            self._memory.save(entries, scope=self._passages, replace=replaced)
        self._note(changes)
        for name, new in changes.items():
            records.pop(name, None)
            if new:
                records[name] = new

    def _note(self, records: dict[str, Json | None]) -> None:
        entries = [
            MemoryEntry(name, id=name, source=name, metadata=record)
            for name, record in records.items()
            if record is not None
        ]
        if records:
            Memory(self._memory.store).save(entries, scope=self._records, replace=list(records))

    def _stored(self) -> dict[str, Json]:
        return {each.id: dict(each.metadata) for each in self._memory.entries(scope=self._records)}

    def _is_current(self, source: Source, record: Json) -> bool:
        """Whether the bytes that it was made from would give the same passages today."""
        if record["settings"] != self._settings(source):
            return False
        suffix = record["hash"][_HASH_CHARS:]
        return bool(record.get("revision", 0) == self._loader.revision(source, suffix))

    def _settings(self, source: Source) -> str:
        return f"{_FORMAT} {digest(self._loader.settings(source))}"

    def _report(self, listing: Listing, records: dict[str, Json]) -> Report:
        warnings, errors = list(listing.warnings), []
        left_out: dict[str, list[str]] = {}  # By cause: without pypdf, every PDF has the same.
        for name, source in listing.sources.items():
            warnings += (f"{name}: {each}" for each in records.get(name, {}).get("warnings", ()))
            if name in self._failures:
                cause = self._failures[name][2]
                if name in records:
                    warnings.append(f"Using an older copy of {name}. {cause}")
                elif source.named:
                    errors.append(f"Cannot read {name}. {cause}")
                else:
                    left_out.setdefault(cause, []).append(name)
        if errors:
            raise ConfigError("\n".join(errors))
        warnings += (left_out_warning(names, cause) for cause, names in left_out.items())
        passages = sum(record["passages"] for record in records.values())
        return Report((), (), len(records), passages, tuple(warnings))


def _passage(entry: MemoryEntry) -> Passage:
    text = entry.content.partition("\n")[2]
    return Passage(text, str(entry.source), **entry.metadata, score=entry.score)


def _origin(record: Json) -> tuple[Any, ...]:
    return record.get("settings"), record.get("hash"), record.get("revision", 0)
