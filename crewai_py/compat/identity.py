"""The ids that CrewAI gives an agent, a task and a crew."""

from __future__ import annotations

import copy
import datetime
import hashlib
import uuid
from typing import Any, Self

from crewai_py._util.checks import expect
from crewai_py.compat.dumps import Dumpable
from crewai_py.compat.errors import refusals
from crewai_py.compat.templates import template_of

_NAMESPACE = uuid.UUID("f47ac10b-58cc-4372-a567-0e02b2c3d479")  # CrewAI's, so seeds agree.


class Fingerprint:
    """Its id and its time are its own. Only a seed or `from_dict` chooses them."""

    def __init__(self, *, metadata: dict[str, Any] | None = None, **_: Any) -> None:
        with refusals():
            _expect_metadata(metadata)
        self.metadata = metadata or {}
        self._id, self._time = str(uuid.uuid4()), datetime.datetime.now()

    def __str__(self) -> str:
        return self._id

    def __repr__(self) -> str:
        return f"Fingerprint({self._id!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and other._id == self._id

    def __hash__(self) -> int:
        return hash(self._id)

    @property
    def uuid_str(self) -> str:
        return self._id

    @property
    def created_at(self) -> datetime.datetime:
        return self._time

    @classmethod
    def generate(cls, seed: str | None = None, metadata: dict[str, Any] | None = None) -> Self:
        made = cls(metadata=metadata)
        if seed:
            made._id = str(uuid.uuid5(_NAMESPACE, seed))
        return made

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        made = cls(metadata=data.get("metadata"))
        made._id = data.get("uuid_str", made._id)
        if isinstance(time := data.get("created_at"), str):
            made._time = datetime.datetime.fromisoformat(time)
        return made

    def to_dict(self) -> dict[str, Any]:
        time = self._time.isoformat()
        return {"uuid_str": self._id, "created_at": time, "metadata": self.metadata}

    @property
    def uuid(self) -> Any:
        return uuid.UUID(self.uuid_str)


def _expect_metadata(given: Any) -> None:
    ok = given is None or (isinstance(given, dict) and all(isinstance(key, str) for key in given))
    expect(ok, "Fingerprint(metadata=)", "a dict whose keys are strings", given)


class SecurityConfig(Dumpable):
    fingerprint: Any

    def __init__(self, *, fingerprint: Fingerprint | dict[str, Any] | str | None = None) -> None:
        if isinstance(fingerprint, dict):
            fingerprint = Fingerprint.from_dict(fingerprint)
        with refusals():
            ok = isinstance(fingerprint, Fingerprint | None) or (
                isinstance(fingerprint, str) and bool(fingerprint.strip())
            )
            expect(ok, "SecurityConfig(fingerprint=)", "a Fingerprint or a seed", fingerprint)
        is_made = isinstance(fingerprint, Fingerprint)
        self.fingerprint = fingerprint if is_made else Fingerprint.generate(fingerprint)  # type: ignore[arg-type]

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(fingerprint=data.get("fingerprint"))

    def to_dict(self) -> dict[str, Any]:
        return {"fingerprint": self.fingerprint.to_dict()}


class Identified:
    @property
    def security_config(self) -> Any:
        if not isinstance(given := vars(self).get("security_config"), dict | None):
            return given
        made = vars(self)["security_config"] = SecurityConfig.from_dict(given or {})
        return made

    @security_config.setter
    def security_config(self, given: Any) -> None:
        vars(self)["security_config"] = given

    @property
    def fingerprint(self) -> Any:
        return self.security_config.fingerprint

    def set_fingerprint(self, fingerprint: Fingerprint) -> None:
        self.security_config.fingerprint = fingerprint

    def _new_copy(self) -> Self:
        """With an id and a fingerprint of its own. The fingerprint's metadata stays."""
        made = copy.copy(self)
        vars(made)["id"] = uuid.uuid4()
        made.security_config = {"fingerprint": {"metadata": dict(self.fingerprint.metadata)}}
        return made


def key_of(*texts: str) -> str:
    """The same before and after the inputs are filled in."""
    joined = "|".join(map(template_of, texts))
    return hashlib.md5(joined.encode(errors="replace"), usedforsecurity=False).hexdigest()
