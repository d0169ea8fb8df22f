"""What came of one run of a case, and the statistics of many."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from crewai_py.evals.cases import Case
from crewai_py.observe.report.sources import ReportedRun
from crewai_py.outputs import RunOutput, Usage

_Z = statistics.NormalDist().inv_cdf(0.975)


@dataclass(eq=False)
class CaseResult:
    case: Case
    status: Literal["passed", "failed", "paused", "unfinished"] = "unfinished"
    """It is "unfinished" if the evaluation stopped first, or its judge could not be asked."""
    output: RunOutput = field(default_factory=RunOutput, repr=False)
    """After an error, the result so far."""
    error: Exception | None = None
    scores: dict[str, float] = field(default_factory=dict)
    """From 0 to 1, by the name of the check."""
    feedback: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    """The target's working time, in this evaluation or in the one that stored the run."""
    judge_usage: Usage = field(default_factory=Usage, repr=False)
    restored: bool = field(default=False, repr=False)
    """The run had ended before, and was read from the journal."""
    _recorded: ReportedRun | None = field(default=None, repr=False, init=False)
    """The journal's account of a run that began earlier, which has all of its steps."""

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def _is_scored(self) -> bool:
        return self.status in ("passed", "failed")

    @property
    def _went_on_from_failure(self) -> bool:
        """As with `fail_fast=False`, where the answer may be an earlier task's or step's."""
        parts = [*getattr(self.output, "tasks_output", ()), *getattr(self.output, "steps", ())]
        return self._is_scored and not self.error and any(each.error for each in parts)


class Estimate(NamedTuple):
    """A mean from 0 to 1, and its 95% interval."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{_percent(self.mean)} ({self.low * 100:.0f}-{self.high:.0%})"


def estimate(scores: Sequence[float], cases: int) -> Estimate:
    """Wilson's interval. Repeats of a case are not independent, so only the cases narrow it."""
    mean, spread = statistics.fmean(scores), _Z**2 / cases
    centre = (mean + spread / 2) / (1 + spread)
    half = math.sqrt(spread * mean * (1 - mean) + spread**2 / 4) / (1 + spread)
    return Estimate(mean, max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half)))


def sign_test(better: int, worse: int) -> float:
    """How often chance alone splits the cases that changed at least as unevenly."""
    changed, tail, ways = better + worse, 0, 1
    for count in range(min(better, worse) + 1):
        tail += ways
        ways = ways * (changed - count) // (count + 1)
    return min(1.0, 2 * tail / (1 << changed))


def _percent(share: float) -> str:
    """Only all is 100%, and only none is 0%."""
    return f"{share if share in (0, 1) else min(max(share, 0.01), 0.99):.0%}"
