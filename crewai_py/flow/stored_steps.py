"""How the journal keeps a flow's state and steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from crewai_py.errors import ConfigError, CrewError, described
from crewai_py.flow.changes import Change
from crewai_py.flow.links import Link
from crewai_py.flow.packing import Packer
from crewai_py.run.node import label
from crewai_py.run.step import Keep
from crewai_py.schema import InvalidValue


@dataclass(frozen=True)
class Done:
    """What one run of a step came to."""

    result: Any = None
    labels: Sequence[str] = ()
    changes: Sequence[Change] = ()
    links: Sequence[Link] = ()
    error: Exception | None = None
    overwrites: bool = False
    """It was stored when the later step won a conflict, and its run may have built on that."""


class Unstorable(ConfigError):
    """It ends even a flow that goes on after errors, since the step's work would be lost."""


def step_key(name: str, occurrence: int) -> str:
    return f"/{label('step', name)}#{occurrence}"


def state_key(wave: int) -> str:
    """For wave 0, the first state. For any other, what a fork edited before that wave."""
    return f"/{label('state', str(wave))}#1"


class StoredSteps:
    def __init__(self) -> None:
        self._packer = Packer()
        self.state = Keep[Mapping[Any, Any]](self._store_state, self._packer.unpack, effect=True)
        self.done = Keep(self._store, self._load)

    def _store_state(self, parts: Mapping[Any, Any]) -> Any:
        return self._pack(dict(parts), "state")

    def _store(self, done: Done) -> dict[str, Any]:
        if done.error:
            return {"error": described(done.error)}
        changes = [
            [action, self._pack(list(path), "a key"), self._pack(value, "state", path)]
            for action, path, value in done.changes
        ]
        result = self._pack(done.result, "its result")
        links = [[self._pack(list(path), "a key") for path in link] for link in done.links]
        stored = {"result": result, "labels": list(done.labels), "changes": changes, "links": links}
        return stored | {"overwrites": done.overwrites}

    def _load(self, stored: dict[str, Any]) -> Done:
        if "error" in stored:
            return Done(error=CrewError(stored["error"]))
        unpack = self._packer.unpack
        changes = [Change(a, tuple(unpack(p)), unpack(value)) for a, p, value in stored["changes"]]
        links = [(tuple(place), tuple(source)) for place, source in unpack(stored["links"])]
        result, overwrites = unpack(stored["result"]), stored.get("overwrites", True)
        return Done(result, stored["labels"], changes, links, overwrites=overwrites)

    def _pack(self, value: Any, root: str, path: tuple[Any, ...] = ()) -> Any:
        try:
            return self._packer.pack(value, root, path)
        except InvalidValue as invalid:
            raise Unstorable(
                f"The journal cannot store this: {invalid}. Use plain data, dataclasses or "
                "pydantic models, and pass live objects as deps=."
            ) from None
