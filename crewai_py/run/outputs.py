"""What a run gives back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from crewai_py._frozen import frozen
from crewai_py.facts import Fact
from crewai_py.run.spans import Span
from crewai_py.run.usage import Usage
from crewai_py.schema import to_json


@frozen
class ToolTrace:
    """One tool call that a model asked for, whether or not the tool ran."""

    tool: str
    arguments: Any
    """As JSON, after coercion; for a call that was refused, as the model gave them."""
    output: str
    """The result as text, or what the model was told of the failure."""
    failed: bool = False
    duration: float = field(default=0.0, compare=False)
    """In seconds."""
    cached: bool = False
    delegated: bool = False
    """The call asked a coworker or the memory, so `output` is a model's text."""
    agent: str = ""
    step: str = ""
    """The call's key in the run; empty if the tool did not run."""


@dataclass(kw_only=True)
class Output:
    """What the outputs of a task, a crew and a flow have in common."""

    raw: str = ""
    """The answer as text; with an `output_type`, as JSON."""
    value: Any = None
    """The answer as the task's `output_type`; None without one."""
    token_usage: Usage = field(default_factory=Usage)
    usage_by_agent: dict[str, Usage] = field(default_factory=dict, repr=False)
    facts: list[Fact] = field(default_factory=list, repr=False)
    warnings: list[str] = field(default_factory=list)
    tool_traces: list[ToolTrace] = field(default_factory=list, repr=False)
    duration: float = field(default=0.0, compare=False)
    """In seconds."""

    @property
    def final(self) -> str:
        return self.raw

    @property
    def pydantic(self) -> Any:
        """`value`, if it is a pydantic model."""
        return self.value if hasattr(self.value, "model_dump") else None

    @property
    def json_dict(self) -> dict[str, Any] | None:
        """`value` as plain JSON data, if that is an object."""
        data = to_json(self.value)
        return data if isinstance(data, dict) else None

    def to_dict(self) -> dict[str, Any]:
        return self.json_dict or {}

    def __getitem__(self, name: str) -> Any:
        if self.value is None:
            raise KeyError(f"{name!r}: this output has no fields. Give the task an output_type=.")
        if isinstance(self.value, dict) or not hasattr(self.value, name):
            return self.to_dict()[name]
        return getattr(self.value, name)

    def __str__(self) -> str:
        return self.raw

    def _repr_html_(self) -> str:
        from crewai_py.run.notebook import summary

        tokens = f"{self.token_usage.total_tokens:,} tokens"
        title = " · ".join(filter(None, [*self._heading(), tokens, f"{self.duration:.2f} s"]))
        return summary(title, self.raw, self.warnings, self._table())

    def _heading(self) -> list[str]:
        return []

    def _table(self) -> list[tuple[object, ...]]:
        rows = [(t.tool, t.arguments, "Failed: " * t.failed + t.output) for t in self.tool_traces]
        return [("Tool", "Arguments", "Result"), *rows]


@dataclass(kw_only=True)
class TaskOutput(Output):
    """What one task came to."""

    name: str = ""
    description: str = field(default="", repr=False)
    expected_output: str = field(default="", repr=False)
    agent: str = ""
    """The role of the agent that gave the answer."""
    status: Literal["completed", "failed", "skipped"] = "completed"
    """Only the answer of a completed task reaches other tasks."""
    error: Exception | None = field(default=None, compare=False)

    def _heading(self) -> list[str]:
        return [self.name, self.agent, self.status, str(self.error or "")]


@dataclass(kw_only=True)
class RunOutput(Output):
    """The output of a whole run, which also keeps its steps for a report."""

    # A slot and not a field, so that no prompt goes along when a result is stored or sent as JSON.
    __slots__ = ("_history",)

    run_id: str = ""
    replayed: bool = field(default=False, compare=False, repr=False)
    """The run had finished before, and this is its recorded result."""

    def _keep(self, history: Span) -> None:
        self._history = history

    def _heading(self) -> list[str]:
        history = getattr(self, "_history", None)
        return [f"Run {self.run_id}", history.status if history else ""]


@dataclass(kw_only=True)
class CrewOutput(RunOutput):
    """`raw` and `value` are those of the last task that completed; the rest covers the run."""

    tasks_output: list[TaskOutput] = field(default_factory=list, repr=False)
    """In the order of declaration, failed and skipped tasks included."""

    @property
    def usage_by_task(self) -> dict[str, Usage]:
        return {output.name: output.token_usage for output in self.tasks_output}

    def _table(self) -> list[tuple[object, ...]]:
        rows = [
            (t.name, t.agent, t.status, t.token_usage.total_tokens, t.error or t.raw)
            for t in self.tasks_output
        ]
        return [("Task", "Agent", "Status", "Tokens", "Answer"), *rows]
