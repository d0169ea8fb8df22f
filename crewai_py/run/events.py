"""What a run tells its listeners."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Any, Literal, Protocol

from crewai_py._util.frozen import changed, frozen
from crewai_py.journal.decisions import Pending, decided_as
from crewai_py.outputs import RunOutput, Usage
from crewai_py.schema import InvalidValue, to_json

StepKind = Literal[
    "kickoff",
    "flow",
    "step",  # of a flow
    "state",  # a flow's, as it began or as a fork edited it; it has no events
    "turn",  # names the run of a conversation's turn that a step has sent; it has no events
    "batch",
    "stage",
    "wave",  # tasks, or a turn's tool calls, that run side by side
    "task",
    "condition",
    "connect",  # to a source of tools
    "files",  # that a kickoff or a task is given
    "ingest",  # of knowledge
    "recall",  # from memory, knowledge or the history
    "save",  # to memory
    "plan",
    "assignment",  # a manager's choice of who works
    "delegation",
    "handoff",  # the work of an agent that has taken a task over
    "instructions",  # an agent's, from its function
    "compaction",  # makes room in a history
    "llm_call",
    "call",  # holds a tool call's place in the order; it has no events of its own
    "hook",
    "tool",
    "check",  # a guardrail, an evaluation or a manager's review
    "decision",  # a person's
    "setback",  # marks where retries ran out; it has no events
    "publish",
]

EventType = Literal[
    "kickoff_started", "kickoff_completed", "kickoff_failed", "kickoff_paused",
    "flow_started", "flow_completed", "flow_failed", "flow_paused",
    "step_started", "step_completed", "step_failed", "step_paused",
    "batch_started", "batch_completed", "batch_failed", "batch_paused",
    "stage_started", "stage_completed", "stage_failed", "stage_paused",
    "wave_started", "wave_completed", "wave_failed", "wave_paused",
    "task_started", "task_completed", "task_failed", "task_paused",
    "condition_started", "condition_completed", "condition_failed", "condition_paused",
    "connect_started", "connect_completed", "connect_failed", "connect_paused",
    "files_started", "files_completed", "files_failed", "files_paused",
    "ingest_started", "ingest_completed", "ingest_failed", "ingest_paused",
    "recall_started", "recall_completed", "recall_failed", "recall_paused",
    "save_started", "save_completed", "save_failed", "save_paused",
    "plan_started", "plan_completed", "plan_failed", "plan_paused",
    "assignment_started", "assignment_completed", "assignment_failed", "assignment_paused",
    "delegation_started", "delegation_completed", "delegation_failed", "delegation_paused",
    "handoff_started", "handoff_completed", "handoff_failed", "handoff_paused",
    "instructions_started", "instructions_completed", "instructions_failed", "instructions_paused",
    "compaction_started", "compaction_completed", "compaction_failed", "compaction_paused",
    "llm_call_started", "llm_call_completed", "llm_call_failed", "llm_call_paused",
    "hook_started", "hook_completed", "hook_failed", "hook_paused",
    "tool_started", "tool_completed", "tool_failed", "tool_paused",
    "check_started", "check_completed", "check_failed", "check_paused",
    "decision_started", "decision_completed", "decision_failed", "decision_paused",
    "publish_started", "publish_completed", "publish_failed", "publish_paused",
    "task_skipped", "tool_refused", "tool_cached", "tool_progress",
    "structured_repair", "guardrail_blocked", "warning",
    # Only in a stream:
    "token", "reasoning", "discard", "earlier_answer", "result", "paused", "error",
]  # fmt: skip


@frozen(kw_only=True)
class Event:
    """Something that happened in a run. It holds no prompt, reply, argument or result."""

    type: EventType
    run_id: str
    time: float
    """Seconds since the epoch."""
    step: str = ""
    """The step's key: its path in the structure of the run."""
    name: str = ""
    """The step's own name: the tool, the model, the guardrail."""
    stage: str = ""
    task: str = ""
    agent: str = ""
    duration: float | None = None
    """In seconds, when a step ends."""
    usage: Usage | None = None
    """On "llm_call_completed"."""
    error: str = ""
    """The name of the error's class. Its message, which may quote a body, is in `content`."""
    text: str = ""
    """A warning; in a stream, also a token or the last event's message."""
    replayed: bool = False
    """The step's result came from the journal, and nothing was called."""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """Small details, such as a check's verdict."""
    content: Mapping[str, Any] | None = None
    """The bodies, only for a listener whose `wants_content` attribute is true."""
    output: RunOutput | None = None
    """On a stream's "result" and "earlier_answer"."""
    pending: Sequence[Pending] = ()
    """On a stream's "paused"."""

    @property
    def tool(self) -> str:
        return self.name if self.type.startswith("tool_") else ""

    def to_dict(self) -> dict[str, Any]:
        """The fields that are set, as JSON data that may go to a browser.

        Tool traces stay out of a result, and what awaits approval out of a request.
        """
        data = dict(vars(self))
        data["pending"] = [_without_draft(each) for each in self.pending]
        if self.output is not None:
            shown = ("raw", "token_usage", "facts", "warnings")
            data["output"] = {name: getattr(self.output, name) for name in shown}
            with contextlib.suppress(InvalidValue):  # A flow may return any object.
                data["output"]["value"] = to_json(self.output.value)
        data.pop("content")
        return {name: to_json(value) for name, value in data.items() if value}

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    def to_sse(self) -> str:
        """One frame of a `text/event-stream` response, for a browser's `onmessage`."""
        return f"data: {self.to_json()}\n\n"


@frozen
class Progress:
    """How far a run has come: `done` of `total` tasks, as of `event`."""

    done: int
    total: int
    event: Event


class EventQueue(Protocol):
    """Where the events of a streamed run go."""

    hold: bool | None
    """Whether an answer's text waits until it is accepted. None: only if its task has checks."""

    def put(self, event: Event) -> None: ...

    async def room(self) -> None:
        """Wait until the reader has caught up."""


def _without_draft(request: Pending) -> Pending:
    if decided_as(vars(request)) == "question":
        return request
    return changed(request, text="", arguments=None, problem="")
