"""CrewAI's memory records and their paths, and how a record is kept in a `MemoryEntry`.

The core's scopes keep owners apart. CrewAI's scopes are paths that one search spans, so all of an
owner's records share a core scope, and each has its path in its metadata.
"""

from __future__ import annotations

import dataclasses
import datetime
import re
import uuid
from collections.abc import Sequence
from typing import Any

from crewai_py._util.checks import expect
from crewai_py.compat.fields import Fields
from crewai_py.errors import ConfigError
from crewai_py.memory import MemoryEntry, StoreError

_KEY, _VERSION = "crewai_record", 1
_KEPT = ("scope", "categories", "importance", "source", "private")


def _utc(seconds: float | None = None) -> datetime.datetime:
    """With no zone, as CrewAI's times are."""
    zone, times = datetime.UTC, datetime.datetime
    moment = times.now(zone) if seconds is None else times.fromtimestamp(seconds, zone)
    return moment.replace(tzinfo=None)


def seconds_of(moment: datetime.datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()


class MemoryRecord(Fields):
    content: str
    id: str = dataclasses.field(default_factory=lambda: str(uuid.uuid4()))
    scope: str = "/"
    categories: list[str] = dataclasses.field(default_factory=list)
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    importance: float = 0.5
    created_at: datetime.datetime = dataclasses.field(default_factory=_utc)
    last_accessed: datetime.datetime = dataclasses.field(default_factory=_utc)
    source: str | None = None
    private: bool = False
    _vector: Sequence[float] | None = None

    def __init__(self, /, embedding: Sequence[float] | None = None, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._vector = embedding
        if not 0 <= self.importance <= 1:
            raise ValueError(f"importance= is from 0 to 1, not {self.importance}.")

    @property
    def embedding(self) -> list[float] | None:
        """It is no field, so that it stays out of dumps and logs."""
        return list(self._vector) if self._vector else None


class MemoryMatch(Fields):
    record: MemoryRecord
    score: float
    match_reasons: list[str] = dataclasses.field(default_factory=list)
    evidence_gaps: list[str] = dataclasses.field(default_factory=list)

    def format(self) -> str:
        details = {"categories": ", ".join(self.record.categories) or None} | self.record.metadata
        lines = (f"\n  {name}: {value}" for name, value in details.items() if value is not None)
        return f"- (score={self.score:.2f}) {self.record.content}{''.join(lines)}"


class ScopeInfo(Fields):
    path: str
    record_count: int = 0
    categories: list[str] = dataclasses.field(default_factory=list)
    oldest_record: datetime.datetime | None = None
    newest_record: datetime.datetime | None = None
    child_scopes: list[str] = dataclasses.field(default_factory=list)


class MemoryConfig(Fields):
    """What a match's score is made of."""

    semantic_weight: float = 0.5
    recency_weight: float = 0.3
    importance_weight: float = 0.2
    recency_half_life_days: float = 30
    default_importance: float = 0.5

    def model_post_init(self, context: Any, /) -> None:
        if self.recency_half_life_days <= 0:
            raise ConfigError("recency_half_life_days= must be above 0.")


def compute_composite_score(
    record: MemoryRecord, semantic_score: float, config: MemoryConfig
) -> tuple[float, list[str]]:
    """With the reasons for it."""
    days = max(seconds_of(_utc()) - seconds_of(record.created_at), 0) / 86_400
    recency = 0.5 ** (days / config.recency_half_life_days)
    parts = {  # Each with its weight, and the value above which it is a reason.
        "semantic": (semantic_score, config.semantic_weight, 0),
        "recency": (recency, config.recency_weight, 0.5),
        "importance": (record.importance, config.importance_weight, 0.5),
    }
    score = sum(value * weight for value, weight, _ in parts.values())
    return score, [name for name, (value, _, least) in parts.items() if value > least]


# Entries


def as_entry(record: MemoryRecord) -> MemoryEntry:
    """Its source is its id, by which a store can replace it in one write."""
    kept = {"version": _VERSION} | {name: getattr(record, name) for name in _KEPT}
    return MemoryEntry(
        record.content,
        id=record.id,
        source=record.id,
        metadata=record.metadata | {_KEY: kept},
        created_at=seconds_of(record.created_at),
    )


def as_record(entry: MemoryEntry) -> MemoryRecord:
    """An entry that the core saved by itself is a record at the root."""
    metadata = dict(entry.metadata)
    kept = metadata.pop(_KEY, {"version": _VERSION, "source": entry.source})
    if kept["version"] != _VERSION:
        raise StoreError("This memory was written by a newer crewai_py. Upgrade it.")
    when = _utc(entry.created_at)
    return MemoryRecord(
        id=entry.id,
        content=entry.content,
        metadata=metadata,
        created_at=when,
        last_accessed=when,
        embedding=entry.vector,
        **{name: kept[name] for name in _KEPT if name in kept},
    )


def has_path(entry: MemoryEntry) -> bool:
    return _KEY in entry.metadata


# Paths


def join_scope_paths(root: str | None, inner: str | None) -> str:
    for path in (root, inner):
        expect(isinstance(path, str | None), "A memory's scope", 'a path such as "/team"', path)
    return "/" + "/".join(filter(None, f"{root or ''}/{inner or ''}".split("/")))


def normalize_scope_path(path: str | None) -> str:
    return join_scope_paths(path, None)


def sanitize_scope_name(name: str | None) -> str:
    """Letters of any script stay, so that two such names do not become one scope."""
    return "-".join(re.findall(r"\w+", (name or "").lower())) or "unknown"


def is_under(path: str, root: str) -> bool:
    return f"{path}/".startswith(f"{root.rstrip('/')}/")
