"""How the stores on a server keep an entry. No I/O."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence

from crewai_py.memory.entry import MemoryEntry
from crewai_py.memory.store import StoreError

VERSION = 1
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


def check_version(found: object, where: str) -> None:
    if str(found) != str(VERSION):
        raise StoreError(
            f"{where} has format {found}, and this release reads {VERSION}. Upgrade crewai_py."
        )
