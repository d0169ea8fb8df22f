"""A flow that has stopped to wait for a person's feedback: the signal, and what is saved of it."""

from __future__ import annotations

import dataclasses
import datetime
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from crewai_py.compat.plain_data import plain_data
from crewai_py.errors import CrewError

_VERSION = 1


@dataclass
class PendingFeedbackContext:
    flow_id: str
    flow_class: str
    method_name: str
    method_output: Any
    message: str
    emit: list[str] | None = None
    default_outcome: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    llm: dict[str, Any] | str | None = None
    """The model's name. A resume uses the decorator's own model, so that no key is saved."""
    requested_at: datetime.datetime = field(default_factory=datetime.datetime.now)
    execution_uuid: str | None = None
    """The `run_id`, if the run is in a journal."""
    finished: list[tuple[str, Any]] | None = field(default=None, repr=False)
    """The steps that had finished, with their results. None in what CrewAI has saved."""
    results: dict[str, Any] = field(default_factory=dict, repr=False)
    """What the expressions of a declared flow had as `outputs`."""

    def to_dict(self) -> dict[str, Any]:
        return {"version": _VERSION, **plain_data(vars(self))}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        if data.get("version", _VERSION) > _VERSION:
            raise CrewError(f"The paused flow has the newer format {data['version']}. Upgrade.")
        known = {
            each.name: data[each.name] for each in dataclasses.fields(cls) if each.name in data
        }
        if isinstance(when := known.pop("requested_at", None), str):
            when = datetime.datetime.fromisoformat(when)
        defaults: dict[str, Any] = {"method_output": None, "message": ""}
        return cls(**defaults | known, requested_at=when or datetime.datetime.now())


class HumanFeedbackPending(Exception):
    """A provider raises it to pause the flow. The kickoff then saves the flow, and returns it."""

    def __init__(
        self,
        context: PendingFeedbackContext,
        callback_info: dict[str, Any] | None = None,
        message: str | None = None,
    ) -> None:
        self.context, self.callback_info = context, callback_info or {}
        waiting = f"The flow {context.flow_id!r} waits for feedback on {context.method_name!r}."
        super().__init__(message or waiting)
