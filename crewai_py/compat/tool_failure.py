"""CrewAI's records of tool calls that failed, and the policy that says what follows from one."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from crewai_py.errors import CrewError
from crewai_py.outputs import ToolTrace
from crewai_py.run.calling import RunContext


class ToolFailureReason(enum.StrEnum):
    TOOL_REPORTED = "tool_reported"
    EXCEPTION = "exception"
    MCP_ERROR = "mcp_error"
    USAGE_LIMIT = "usage_limit"
    UNKNOWN_TOOL = "unknown_tool"
    INVALID_INPUT = "invalid_input"
    REPEATED_CALL = "repeated_call"


class ToolFailurePolicy(enum.StrEnum):
    IGNORE = "ignore"
    WARN = "warn"
    RAISE = "raise"


@dataclass(frozen=True, kw_only=True)
class ToolFailure:
    """What a tool returns to say that it has not done its work."""

    message: str
    reason: ToolFailureReason = ToolFailureReason.TOOL_REPORTED
    code: str | None = None
    retryable: bool = False
    details: dict[str, Any] = field(default_factory=dict)

    def as_agent_message(self) -> str:
        return f"{self.message} (code: {self.code})" if self.code else self.message

    def model_dump(self, **_: Any) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclass(frozen=True, kw_only=True)
class ToolFailureRecord:
    tool_name: str
    failure: ToolFailure
    tool_args: Any = None
    agent_role: str | None = None
    task_name: str | None = None
    task_id: str | None = None

    @property
    def message(self) -> str:
        return self.failure.message

    def summary(self) -> str:
        where = f" during '{self.task_name}'" if self.task_name else ""
        return f"Tool '{self.tool_name}' failed{where}: {self.failure.as_agent_message()}"

    def model_dump(self, **_: Any) -> dict[str, Any]:
        return dataclasses.asdict(self)


class ToolExecutionFailedError(CrewError):
    """A tool failed under the policy "raise"."""

    def __init__(self, record: ToolFailureRecord) -> None:
        super().__init__(record)
        self.record = record

    def __str__(self) -> str:
        return self.record.summary()


class ToolFailures:
    """Those of one kickoff. The run's traces say which calls failed, and this adds how."""

    def __init__(self, originals: Any) -> None:
        self._originals = originals
        self._details: dict[str, ToolFailure] = {}
        """By the key of the call's step. A call that the journal restored has none."""
        self.blocked: set[str] = set()
        """What the model was told of calls that a hook blocked, which are no failures."""

    def note(self, trace: ToolTrace, task: str, failure: ToolFailure) -> None:
        """Raises if the policy says so."""
        self._details[trace.step] = failure
        if self.policy(trace, task) == ToolFailurePolicy.RAISE:
            raise ToolExecutionFailedError(self.records([trace], task)[0])

    def may_raise(self) -> bool:
        known = self._originals
        owners = (known.crew, *known.agents, *known.tasks.values(), *known.tools.values())
        return any(getattr(each, "tool_failure_policy", None) == "raise" for each in owners)

    def enforce(self, _: object, run: RunContext[Any]) -> None:
        """Before a model's turn, for the failures that passed no tool of the project's: those of
        an MCP server, and calls that were refused."""
        step = run._step
        while step.parent and step.kind not in ("task", "delegation"):
            step = step.parent
        for trace in step.span.findings_of(ToolTrace):
            if self.policy(trace, run.task) == ToolFailurePolicy.RAISE:
                for record in self.records([trace], run.task):
                    raise ToolExecutionFailedError(record)

    def policy(self, trace: ToolTrace, task: str) -> ToolFailurePolicy:
        """That of the tool, the task, the agent or the crew: the first that has one."""
        known = self._originals
        owners = known.tools.get(trace.tool), known.tasks.get(task), known.agent(trace.agent, task)
        policies = (getattr(each, "tool_failure_policy", None) for each in (*owners, known.crew))
        return ToolFailurePolicy(next(filter(None, policies), "warn"))

    def records(self, traces: Iterable[ToolTrace], task: str = "") -> list[ToolFailureRecord]:
        """Of the calls that were made in the task of this name."""
        given = self._originals.tasks.get(task)
        return [
            ToolFailureRecord(
                tool_name=trace.tool,
                failure=self.failure(trace),
                tool_args=trace.arguments,
                agent_role=trace.agent,
                task_name=given and (given.name or given.description),
                task_id=str(given.id) if hasattr(given, "id") else None,
            )
            for trace in traces
            if trace.failed
            and trace.output not in self.blocked
            and self.policy(trace, task) != ToolFailurePolicy.IGNORE
        ]

    def failure(self, trace: ToolTrace) -> ToolFailure:
        is_own = trace.tool in self._originals.tools
        if trace.step and not is_own and any(each.mcps for each in self._originals.agents):
            reason = ToolFailureReason.MCP_ERROR
        elif trace.step:
            reason = ToolFailureReason.EXCEPTION
        elif is_own:
            reason = ToolFailureReason.INVALID_INPUT
        else:
            reason = ToolFailureReason.UNKNOWN_TOOL
        return self._details.get(trace.step) or ToolFailure(message=trace.output, reason=reason)
