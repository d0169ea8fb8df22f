"""How the stores on a server keep an entry. No I/O."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from crewai_py.memory.entry import MemoryEntry
from crewai_py.memory.store import StoreError

T = TypeVar("T")

VERSION = 1
_BATCH, _BATCH_BYTES = 1000, 8 * 2**20  # Chroma takes 5,461 records and 40 MiB at once.
_DETAILS = ("id", "source", "owner", "metadata", "created_at", "expires_at")


def digest(*names: str) -> str:
    """What is indexed in place of names, which may be of any length and hold any character."""
    return hashlib.sha256("\0".join(names).encode()).hexdigest()[:32]


def details(entry: MemoryEntry) -> str:
    """ASCII JSON of all but the content and the embedding, so no server rounds or reorders it."""
    return json.dumps({name: getattr(entry, name) for name in _DETAILS}, separators=(",", ":"))


def rebuild(
    content: str,
    details: str,
    embedder: str | None,
    vector: Sequence[float] | None,
    score: float = 0.0,
) -> MemoryEntry:
    fields = json.loads(details)
    return MemoryEntry(content, **fields, embedder=embedder, vector=vector, score=score)


def batches(items: Sequence[T], size_of: Callable[[T], int]) -> Iterator[Sequence[T]]:
    """Pieces that one request can carry. `size_of` gives about the bytes that an item takes."""
    start = size = 0
    for end, item in enumerate(items, 1):
        size += size_of(item)
        if size > _BATCH_BYTES or end - start == _BATCH or end == len(items):
            yield items[start:end]
            start, size = end, 0


def check_version(found: object, where: str) -> None:
    if str(found) != str(VERSION):
        raise StoreError(
            f"{where} has format {found}, and this release reads {VERSION}. Upgrade crewai_py."
        )
