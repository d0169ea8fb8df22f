"""Facts: what a tool found, and where."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import InitVar, dataclass, field
from datetime import UTC, datetime

from crewai_py._checks import expect_text
from crewai_py._keywords import strict_keywords
from crewai_py._secrets import without_password


@strict_keywords
@dataclass(frozen=True)
class Fact:
    """A claim with its source. Only tools make facts; a model's text never becomes one."""

    claim: str
    source_org: str = ""
    source_url: str = ""
    payload: InitVar[object] = None
    """The raw data behind the claim: bytes, text or JSON. Only its hash is kept."""
    payload_hash: str = ""
    """SHA-256 in hex, of `payload` or else of the claim."""
    collected_at: datetime = field(default_factory=lambda: datetime.now(UTC), compare=False)
    agent: str = ""
    """Set by the run, like `task`, `tool` and `step`."""
    task: str = ""
    tool: str = ""
    step: str = ""
    """The key of the tool call that made it, as in that call's trace and events."""

    def __post_init__(self, payload: object) -> None:
        expect_text(self.claim, "Fact(claim=)", required=True)
        if "@" in str(self.source_url):  # A fact goes into later prompts, and to callers.
            object.__setattr__(self, "source_url", without_password(str(self.source_url)))
        if not self.payload_hash:
            digest = _sha256(self.claim if payload is None else payload)
            object.__setattr__(self, "payload_hash", digest)

    def __str__(self) -> str:
        source = ", ".join(filter(None, (self.source_org, self.source_url)))
        return f"{self.claim} ({source})" if source else self.claim


def distinct(facts: Iterable[Fact]) -> list[Fact]:
    """The first of each. One payload can bear several claims, so the hash alone is not enough."""
    first: dict[tuple[str, str], Fact] = {}
    for fact in facts:
        first.setdefault((fact.payload_hash, fact.claim), fact)
    return list(first.values())


def _sha256(payload: object) -> str:
    import hashlib

    if not isinstance(payload, bytes):
        text = payload if isinstance(payload, str) else json.dumps(payload, default=str)
        payload = text.encode(errors="backslashreplace")
    return hashlib.sha256(payload).hexdigest()
