"""Runs a crew several times: to train it on a person's feedback, or to score it."""

from __future__ import annotations

import functools
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from crewai_py._util.checks import expect, expect_count
from crewai_py._util.frozen import changed
from crewai_py._util.json import Json
from crewai_py._util.text import excerpt
from crewai_py.compile import compile_crew
from crewai_py.engine.advice import Advice, add_advice, read_advice, write_advice
from crewai_py.engine.crew import CrewRun
from crewai_py.engine.prompts import Prompts
from crewai_py.engine.spec import CrewSpec
from crewai_py.errors import (
    ConfigError,
    CrewError,
    RunBusy,
    RunCancelled,
    RunDiverged,
    RunPaused,
    message_of,
)
from crewai_py.evals.cases import Case
from crewai_py.evals.checks import TOP_GRADE, AskJudge, Check, Judge, Verdict, named_checks
from crewai_py.evals.report import as_table
from crewai_py.evals.results import CaseResult
from crewai_py.evals.run import Evaluation, Trial
from crewai_py.evals.targets import CrewTarget
from crewai_py.llm.adapters import as_llm
from crewai_py.outputs import CrewOutput, Usage
from crewai_py.run.approvals import has_terminal
from crewai_py.run.start import RunConfig
from crewai_py.run.step import Step

OutputCheck = Callable[[CrewOutput], Any]
OutputChecks = OutputCheck | Sequence[OutputCheck] | Mapping[str, OutputCheck]
MAX_ITERATIONS = 1000


@dataclass(kw_only=True)
class ScoredRun:
    output: CrewOutput = field(repr=False)
    """After an error, the result so far."""
    error: CrewError | None = None
    scores: dict[str, float] = field(default_factory=dict)
    """From 0 to 10, by the name of the task or the check. A skipped task has none."""
    feedback: dict[str, str] = field(default_factory=dict)
    judge_usage: Usage = field(default_factory=Usage, repr=False)
    passed: bool = False
    """It ended with no error, and no score is under `pass_score`."""


@dataclass
class Scorecard:
    """`str()` gives the table."""

    runs: list[ScoredRun]

    @property
    def passed(self) -> bool:
        return all(run.passed for run in self.runs)

    @property
    def pass_rate(self) -> float:
        return statistics.fmean(run.passed for run in self.runs)

    @property
    def means(self) -> dict[str, float]:
        """Each task's and check's mean score."""
        names = dict.fromkeys(name for run in self.runs for name in run.scores)
        return {
            name: statistics.fmean(run.scores[name] for run in self.runs if name in run.scores)
            for name in names
        }

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        runs = self.runs
        passed = ["yes" if run.passed else "error" if run.error else "no" for run in runs]
        rows = [
            ["", *(f"Run {number}" for number in range(1, len(runs) + 1)), "Mean"],
            *(_figures(name, [run.scores.get(name) for run in runs], 1) for name in self.means),
            _figures("Seconds", [run.output.duration for run in runs], 1),
            _figures("Tokens", [run.output.token_usage.total_tokens for run in runs], 0),
            ["Passed", *passed, f"{self.pass_rate:.0%}"],
        ]
        failed = [(number, run.error) for number, run in enumerate(runs, 1) if run.error]
        errors = [f"Run {number}: {excerpt(message_of(error))}" for number, error in failed]
        return "\n".join(as_table(rows) + errors)


def _figures(name: str, values: Sequence[float | None], digits: int) -> list[str]:
    mean = statistics.fmean(value for value in values if value is not None)
    return [excerpt(name, 40), *("-" if v is None else f"{v:.{digits}f}" for v in (*values, mean))]


async def train(
    crew: Any, n_iterations: int, filename: str | os.PathLike[str], config: RunConfig
) -> Advice:
    """A person reviews every answer, and what they say is kept as advice. `crew` is a `Crew`."""
    expect(isinstance(filename, str | os.PathLike), "train(filename=)", "a path", filename)
    _expect_iterations(n_iterations, "train")
    if not ("reviewer" in config.options or "journal" in config.options or has_terminal()):
        raise ConfigError("Training needs a person: a terminal, a reviewer= or a journal=.")
    if not Path(filename).exists():
        write_advice(filename, {})
    read_advice(filename)  # A file of another kind is refused before the crew comes to rely on it.
    crew.training = filename
    keep = functools.partial(add_advice, filename)

    def compile() -> CrewSpec:
        spec = compile_crew(crew)  # With the latest advice.
        tasks = [changed(task, human_input=True, keep_feedback=keep) for task in spec.tasks]
        return changed(spec, tasks=tasks)

    for number in range(1, n_iterations + 1):
        options = config.options
        if run_id := options.get("run_id"):  # So that a journal can resume each.
            options = options | {"run_id": f"{run_id}/{number}"}
        await CrewRun(compile, changed(config, options=options, saves_memories=False)).run()
    return read_advice(filename)


def _expect_iterations(count: int, verb: str) -> None:
    where = f"{verb}(n_iterations=)"
    expect_count(count, where, least=1)
    expect(count <= MAX_ITERATIONS, where, f"{MAX_ITERATIONS} at most", count)


async def score_crew(
    crew: Any, config: RunConfig, count: int, eval_llm: Any, checks: OutputChecks, pass_score: float
) -> Scorecard:
    """An evaluation of one repeated case, with scores out of ten. `crew` is a `Crew`."""
    spec = compile_crew(crew)
    is_score = isinstance(pass_score, int | float) and 0 <= pass_score <= TOP_GRADE
    expect(is_score, "test(pass_score=)", "a number from 0 to 10", pass_score)
    _expect_iterations(count, "test")
    tasks = [task.name for task in spec.tasks]
    named = named_checks(checks, "test(checks=)", taken=tasks, top=TOP_GRADE)
    if needy := [name for name, check in named.items() if check._needs_expected]:
        raise ConfigError(
            f"The check {needy[0]!r} needs an expected answer, and test() has none. Use "
            "evaluate(crew, [Case(inputs, expected)])."
        )
    model = as_llm(eval_llm, "test(eval_llm=)") or (None if named else spec.first_model)
    judges: dict[str, Check] = {n: _TaskJudge(model, n, spec.prompts) for n in tasks if model}
    options: dict[str, Any] = {**config.options, "concurrency": 1, "progress": False}
    case = Case(config.inputs, input_files=options.pop("input_files", None))
    target = CrewTarget(crew)
    trials = [Trial(target, judges | named, CaseResult(case)) for _ in range(count)]
    await _CrewTest(trials, options, pass_score / TOP_GRADE).run()
    return Scorecard([_out_of_ten(trial.result) for trial in trials])


class _CrewTest(Evaluation):
    """Its runs are numbered, and all that keeps one from being scored is raised."""

    mistakes = (ConfigError, RunBusy, RunCancelled, RunDiverged, RunPaused)

    def __init__(self, trials: Sequence[Trial], options: dict[str, Any], pass_score: float) -> None:
        self._name = options.get("run_id")  # It may be the id of a run of the crew, too.
        options = options | {"run_id": self._name and f"{self._name}/test"}
        super().__init__(trials, options, "test", pass_score)

    async def run(self) -> CrewError | None:
        if stopped := await super().run():
            raise stopped
        return None

    def _run_ids(self) -> list[str]:
        return [f"{self._name or self.run_id}/{n}" for n in range(1, len(self._trials) + 1)]

    def _place(self, step: Step) -> Json:
        """In a journal they stand alone, as those of `train` do."""
        return {"batch": step}

    def _note_unscored(self, error: CrewError) -> None:
        self._mistake = error


class _TaskJudge(Judge):
    def __init__(self, llm: Any, task: str, prompts: Prompts) -> None:
        super().__init__(llm, name=task, prompts=prompts)

    async def score(self, result: CaseResult, ask: AskJudge) -> Verdict | None:
        outputs = getattr(result.output, "tasks_output", ())
        output = next((each for each in outputs if each.name == self.name), None)
        if output is None or output.status == "failed":
            return Verdict(0)
        if output.status == "skipped":
            return None
        return await self._grade(ask, output.description, output.expected_output, output.raw)


def _out_of_ten(result: CaseResult) -> ScoredRun:
    return ScoredRun(
        output=result.output if isinstance(result.output, CrewOutput) else CrewOutput(),
        error=cast(CrewError | None, result.error),
        scores={name: round(score * TOP_GRADE, 12) for name, score in result.scores.items()},
        feedback=result.feedback,
        judge_usage=result.judge_usage,
        passed=result.passed,
    )
