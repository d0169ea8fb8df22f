"""What a flow's run leaves behind."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from crewai_py.errors import described
from crewai_py.outputs import RunOutput, Usage


@dataclass(frozen=True, kw_only=True)
class StepTrace:
    """One run of one step."""

    name: str
    status: Literal["completed", "failed", "paused", "stopped"]
    result: Any = None
    error: Exception | None = field(default=None, compare=False)
    token_usage: Usage = field(default_factory=Usage)
    duration: float = field(default=0.0, compare=False)
    replayed: bool = field(default=False, compare=False)
    """It came from the journal, and did not run."""


@dataclass(kw_only=True)
class FlowOutput(RunOutput):
    """`value` is what the last step to complete returned, and `raw` the same as text."""

    state: Any = None
    steps: list[StepTrace] = field(default_factory=list, repr=False)
    """Wave by wave, and within a wave in the order of declaration."""
    skipped: list[str] = field(default_factory=list)
    """The steps that never started."""

    @property
    def errors(self) -> dict[str, Exception]:
        """By step, its latest failure."""
        return {step.name: step.error for step in self.steps if step.error}

    def _table(self) -> list[tuple[object, ...]]:
        ends = [(s, described(s.error) if s.error else s.result) for s in self.steps]
        rows = [(s.name, s.status, s.token_usage.total_tokens, end) for s, end in ends]
        return [("Step", "Status", "Tokens", "Result"), *rows]
