"""The ids that CrewAI gives an agent, a task and a crew."""

from __future__ import annotations

import dataclasses
import datetime
import functools
import hashlib
import uuid
from dataclasses import dataclass
from typing import Any, Self

from crewai_py.compat.templates import template_of

_NAMESPACE = uuid.UUID("f47ac10b-58cc-4372-a567-0e02b2c3d479")  # CrewAI's, so seeds agree.


@dataclass(kw_only=True, unsafe_hash=True)
class Fingerprint:
    uuid_str: str = dataclasses.field(default_factory=lambda: str(uuid.uuid4()))
    created_at: datetime.datetime = dataclasses.field(
        default_factory=datetime.datetime.now, compare=False
    )
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        return self.uuid_str

    @classmethod
    def generate(cls, seed: str | None = None, metadata: dict[str, Any] | None = None) -> Self:
        made = uuid.uuid5(_NAMESPACE, seed) if seed else uuid.uuid4()
        return cls(uuid_str=str(made), metadata=metadata or {})

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        made = cls(**{name: data[name] for name in ("uuid_str", "metadata") if name in data})
        if "created_at" in data:
            made.created_at = datetime.datetime.fromisoformat(data["created_at"])
        return made

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"created_at": self.created_at.isoformat()}

    @property
    def uuid(self) -> Any:
        return uuid.UUID(self.uuid_str)


class SecurityConfig:
    def __init__(self, *, fingerprint: Fingerprint | dict[str, Any] | str | None = None) -> None:
        if isinstance(fingerprint, dict):
            fingerprint = Fingerprint.from_dict(fingerprint)
        is_made = isinstance(fingerprint, Fingerprint)
        self.fingerprint: Any = fingerprint if is_made else Fingerprint.generate(fingerprint)  # type: ignore[arg-type]

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(fingerprint=data.get("fingerprint"))

    def to_dict(self) -> dict[str, Any]:
        return {"fingerprint": self.fingerprint.to_dict()}


class Identified:
    @functools.cached_property
    def security_config(self) -> Any:
        return SecurityConfig()

    @property
    def fingerprint(self) -> Any:
        return self.security_config.fingerprint


def key_of(*texts: str) -> str:
    """The same before and after the inputs are filled in."""
    joined = "|".join(map(template_of, texts))
    return hashlib.md5(joined.encode(errors="replace"), usedforsecurity=False).hexdigest()
