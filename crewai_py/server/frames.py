"""The frames of a session's stream, in Gocrewwai's words where it has them.

A tenant reads them, so they hold no prompt, reply, argument or feedback. There are two exceptions,
which no stream sends on: a request is cut down for its reader, and a `cause` is stored apart.
"""

from __future__ import annotations

import time
from datetime import UTC, datetime
from typing import Any

from crewai_py._util.json import Json
from crewai_py.journal.decisions import Decision, Pending
from crewai_py.run.events import Event
from crewai_py.run.step import Step

_TYPES = {
    "task_started": ("task.started", "agent.execution.started"),
    "task_completed": ("agent.execution.completed", "task.completed"),
    "task_failed": ("agent.execution.error", "task.failed"),
    "task_paused": ("task.paused",),
    "task_skipped": ("task.skipped",),
    "delegation_started": ("agent.execution.started",),
    "delegation_completed": ("agent.execution.completed",),
    "delegation_failed": ("agent.execution.error",),
    "handoff_started": ("agent.execution.started",),
    "handoff_completed": ("agent.execution.completed",),
    "handoff_failed": ("agent.execution.error",),
    "llm_call_started": ("llm.call.started",),
    "llm_call_completed": ("llm.call.completed",),
    "llm_call_failed": ("llm.call.failed",),
    "tool_started": ("tool.usage.started",),
    "tool_completed": ("tool.usage.finished",),
    "tool_failed": ("tool.usage.error",),
    "tool_refused": ("tool.usage.refused",),
    "step_started": ("flow.step.started",),
    "step_completed": ("flow.step.completed",),
    "step_failed": ("flow.step.failed",),
    "step_paused": ("flow.step.paused",),
    "check_completed": ("guardrail.rejected",),
}
_DETAILS = ("step", "name", "task", "agent", "duration", "usage")
_BY_A_PERSON = "a person"  # The name of the check that `human_input` adds.


def frames_of(event: Event) -> list[Json]:
    """None for a replayed step, which the stream has already told of."""
    if event.replayed or event.type not in _TYPES:
        return []
    if event.type == "check_completed" and not is_rejection(event.name, dict(event.attrs)):
        return []
    source, payload = event.agent or event.name, _payload(event)
    return [
        frame(each, source=source, payload=payload, error=event.error)
        for each in _TYPES[event.type]
    ]


def decision_frames(event: Event, step: Step) -> list[Json]:
    """A request is told at once, though its run pauses only when the work beside it is done."""
    if event.type == "decision_paused" and (request := step.span.details.get("waits_for")):
        type, details = "decision.requested", {"pending": [as_json(request)]}
    elif event.type == "decision_completed" and not event.replayed:
        type, details = "decision.made", {name: event.attrs[name] for name in ("approved", "by")}
    else:
        return []
    return [frame(type, source=event.agent, payload=_payload(event) | details)]


def warning_frame(event: Event, cause: str) -> Json:
    return frame("warning", payload=_payload(event) | {"text": event.text}, cause=cause)


def is_rejection(check: str, attrs: Json) -> bool:
    """A person's is left out, since it is told as a decision."""
    return attrs.get("passed") is False and check != _BY_A_PERSON


def _payload(event: Event) -> Json:
    details = event.to_dict()
    return {name: details[name] for name in _DETAILS if name in details}


def frame(type: str, **fields: Any) -> Json:
    return {"type": type, "timestamp": timestamp(), **{k: v for k, v in fields.items() if v}}


def as_json(record: Pending | Decision) -> Json:
    shown = {name: held for name, held in vars(record).items() if held not in (None, "")}
    if "expires_at" in shown:
        shown["expires_at"] = timestamp(shown["expires_at"])
    return shown


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.fromtimestamp(time.time() if seconds is None else seconds, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
