"""Runs the cases as the rows of one batch, and scores each as it ends.

A run's id is a digest of its variant, its target and its case's inputs. So under one `run_id`,
cases may be added, removed and reordered, and checks changed, and only what is new is paid for.
Each question to a judge is a run of the batch too, named by a digest of that question.
"""

from __future__ import annotations

import collections
import functools
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, Unpack, cast

from crewai_py._util.checks import expect, expect_count, expect_text, suggestion
from crewai_py._util.frozen import changed
from crewai_py._util.json import Json, digest
from crewai_py._util.threads import in_thread
from crewai_py.agent import Agent, prompt_run
from crewai_py.engine.batch import Batch, BatchOptions, BatchOutput, Row
from crewai_py.errors import (
    ConfigError,
    CrewError,
    GuardrailError,
    LimitExceeded,
    OutputError,
    RunBusy,
    RunCancelled,
    RunDiverged,
    RunPaused,
    described,
)
from crewai_py.evals.cases import Case, fingerprint, read_cases
from crewai_py.evals.checks import Check, Judge, Score, equals, named_checks
from crewai_py.evals.report import Comparison, EvalReport
from crewai_py.evals.results import CaseResult
from crewai_py.evals.targets import Target, as_target
from crewai_py.journal.base import Journal
from crewai_py.journal.records import RunInfo
from crewai_py.observe.report.sources import read_journal
from crewai_py.outputs import RunOutput, Usage
from crewai_py.run.blocking import run_blocking
from crewai_py.run.limits import Limits
from crewai_py.run.start import Declared, RunConfig, RunOptions, run_config
from crewai_py.run.step import Step

T = TypeVar("T")
MAX_RUNS = 100_000
Cases: TypeAlias = Iterable[Case] | str | os.PathLike[str]


class EvalOptions(RunOptions, total=False):
    """The keywords of `evaluate` and `compare`."""

    checks: Any
    """One, a list, or a dict by name. By default the answer is compared with `expected`."""
    pass_score: float
    """A run passes if no check gives it less; 0.8 by default."""
    repeat: int
    """Runs of each case; 1 by default."""
    concurrency: int
    """Runs at once; 4 by default, or 1 for a crew that writes output files."""
    limits: Limits | None
    """One budget for all the runs and their judges."""
    progress: bool
    """Show the counts on standard error. By default the target's `verbose`."""


_OWN_KEYWORDS = EvalOptions.__optional_keys__ - RunOptions.__optional_keys__
_FILE_KEYWORDS = ("sheet", "header", "hidden", "encoding", "max_bytes")


def evaluate(target: Any, cases: Cases, **options: Unpack[EvalOptions]) -> EvalReport:
    """Run an agent, a crew or a flow on each case, and score the answers.

    `target` may also be a function that makes one of those for a case. `cases` may be a file.
    """
    return run_blocking(evaluate_async(target, cases, **options))


async def evaluate_async(target: Any, cases: Cases, **options: Unpack[EvalOptions]) -> EvalReport:
    return await _evaluated({"": target}, cases, options, "evaluate", lambda reports: reports[""])


def compare(
    variants: Mapping[str, Any], cases: Cases, **options: Unpack[EvalOptions]
) -> Comparison:
    """Evaluate several targets, by name, on the same cases and within one budget."""
    return run_blocking(compare_async(variants, cases, **options))


async def compare_async(
    variants: Mapping[str, Any], cases: Cases, **options: Unpack[EvalOptions]
) -> Comparison:
    wanted = 'a dict such as {"old": crew, "new": other}'
    expect(isinstance(variants, Mapping) and bool(variants), "compare()", wanted, variants)
    for name in variants:
        expect_text(name, "The name of a variant", required=True)
    return await _evaluated(variants, cases, options, "compare", Comparison)


async def _evaluated(
    variants: Mapping[str, Any],
    cases: Cases,
    options: EvalOptions,
    verb: str,
    finish: Callable[[dict[str, EvalReport]], T],
) -> T:
    _refuse_unknown_keywords(options, verb)
    pass_score = options.get("pass_score", 0.8)
    is_score = isinstance(pass_score, int | float) and 0 <= pass_score <= 1
    expect(is_score, f"{verb}(pass_score=)", "a number from 0 to 1", pass_score)
    trials = _planned(variants, _listed(cases, verb), options, verb)
    evaluation = Evaluation(trials, options, verb, pass_score)

    def reports(stopped: CrewError | None) -> T:
        results = {name: [t.result for t in trials if t.variant == name] for name in variants}
        shared: Any = {"run_id": evaluation.run_id, "stopped": stopped, "pass_score": pass_score}
        return finish({name: EvalReport(results[name], **shared) for name in variants})

    try:
        return reports(await evaluation.run())
    except CrewError as error:
        error.partial = reports(error)
        raise


def _refuse_unknown_keywords(options: EvalOptions, verb: str) -> None:
    for keyword in options.keys() - EvalOptions.__optional_keys__:
        hint = suggestion(keyword, sorted(EvalOptions.__optional_keys__))
        if keyword in ("inputs", "input_files", "expected"):
            hint = "Give that to each Case."
        if keyword in _FILE_KEYWORDS:
            hint = f"In place of the path, pass read_cases(path, {keyword}=...)."
        raise ConfigError(f"{verb}() has no keyword {keyword!r}. {hint}")


@dataclass
class Trial:
    """One run of one case, by one variant."""

    target: Target
    checks: Mapping[str, Check]
    result: CaseResult
    variant: str = ""
    run_id: str = ""


def _listed(cases: Cases, verb: str) -> list[Case]:
    if isinstance(cases, str | os.PathLike):
        cases = read_cases(cases)
    wanted = "a list of Case(...), or the path of a file of cases"
    expect(
        isinstance(cases, Iterable) and not isinstance(cases, Mapping), f"{verb}()", wanted, cases
    )
    listed: list[Case] = []
    for case in cases:
        expect(isinstance(case, Case), f"{verb}()", wanted, case)
        listed.append(case)
        _refuse_too_many(len(listed))
    if not listed:
        raise ConfigError("There are no cases to evaluate. Give at least one.")
    return listed


def _refuse_too_many(runs: int) -> None:
    if runs > MAX_RUNS:
        raise ConfigError(f"An evaluation has up to {MAX_RUNS:,} runs. Split the cases.")


def _planned(
    variants: Mapping[str, Any], cases: Sequence[Case], options: EvalOptions, verb: str
) -> list[Trial]:
    """Case by case, so that a budget which runs out leaves every variant with the same ones."""
    repeat = options.get("repeat", 1)
    expect_count(repeat, f"{verb}(repeat=)", least=1)
    _refuse_too_many(len(cases) * len(variants) * repeat)
    fixed = {name: as_target(given) for name, given in variants.items()}
    once = []
    for case in cases:
        checks = _checks_of(case, options.get("checks"), verb)
        for name, given in variants.items():
            target = fixed[name] or _made_for(case, given, verb)
            target.check_case(case)
            once.append((name, target, checks, case))
    return [
        Trial(target, checks, CaseResult(case), name)
        for _ in range(repeat)
        for name, target, checks, case in once
    ]


def _made_for(case: Case, make: Any, verb: str) -> Target:
    made = make(case) if callable(make) and not isinstance(make, type) else make
    target = as_target(made)
    wanted = "crewai_py's Agent, Crew or Flow, or a function that makes one for a case"
    expect(target is not None, f"{verb}()", wanted, made)
    return cast(Target, target)


def _checks_of(case: Case, shared: Any, verb: str) -> dict[str, Check]:
    if shared is None:
        shared = () if case.expected is None and case.checks else equals
    checks = named_checks(shared, f"{verb}(checks=)")
    checks |= named_checks(case.checks, "Case(checks=)", taken=checks)
    if not checks:
        raise ConfigError(f"Nothing checks the case {case.label!r}. Give it a check.")
    if case.expected is None and any(each._needs_expected for each in checks.values()):
        raise ConfigError(
            f"The case {case.label!r} has no expected answer to compare with. Give it one, or pass "
            "checks=. A file has the answers in a column named 'expected'."
        )
    return checks


class Evaluation:
    """A batch's `RowWork`, in which each row is a `Trial`."""

    name = "Evaluation"
    declared: Declared | None = None
    mistakes: tuple[type[Exception], ...] = (RunBusy, RunDiverged)
    """The errors of a run that say nothing of how good it is, and so end the evaluation."""

    def __init__(self, trials: Sequence[Trial], options: Any, verb: str, pass_score: float) -> None:
        self._trials, self._verb, self._pass_score = trials, verb, pass_score
        self._targets = list(dict.fromkeys(trial.target for trial in trials))
        own = next((each.journal for each in self._targets if each.journal), None)
        # The runs of a case, and perhaps of all cases, write the same files.
        at_once = 1 if any(each.writes_files for each in self._targets) else 4
        self._options = {
            "concurrency": at_once,
            **options,
            "journal": options.get("journal") or own,
        }
        config = run_config({}, cast(RunOptions, self._options), also=_OWN_KEYWORDS)
        self._config: RunConfig = changed(config, saves_memories=False)
        self.verbose = any(each.verbose for each in self._targets)
        self.run_id = ""
        self._journal: Journal | None = None
        self._stored: dict[str, RunInfo] = {}
        self._mistake: Exception | None = None
        self._ended = self._passed = self._tokens = 0

    async def run(self) -> CrewError | None:
        """Fills in the trials' results. Returns why it stopped early, if it did."""
        options = cast(BatchOptions, self._options)
        batch = await Batch(self, self._rows(), self._config, options, self._verb).run()
        if self._mistake:
            raise self._mistake
        for row in batch:
            if row.status == "stopped":  # By the budget or the account, so it is no failure.
                result = cast(Trial, row.inputs).result
                result.status, result.scores, result.feedback = "unfinished", {}, {}
        return batch.stopped

    def _rows(self) -> Iterator[Trial]:
        """Those that cost nothing come first, since a spent budget lets no later row start."""
        for trial in sorted(self._trials, key=lambda trial: not self._has_ended(trial)):
            if self._mistake:
                return
            yield trial

    # What the batch asks of it

    def check_ready(self, step: Step) -> None:
        for target in self._targets:
            target.check_ready(step, self._config)
        checks = {check for trial in self._trials for check in trial.checks.values()}
        for judge in (each for each in checks if isinstance(each, Judge)):
            judge._check_ready(step)

    async def begin(
        self, step: Step, journal: Journal | None, stored: AsyncIterator[RunInfo]
    ) -> None:
        self.run_id, self._journal = step.context.run_id, journal
        self._stored = {each.run_id: each async for each in stored}
        for trial, run_id in zip(self._trials, await in_thread(self._run_ids), strict=True):
            trial.run_id = run_id

    def job(self, step: Step, index: int, inputs: Trial) -> _Job:
        return _Job(functools.partial(self._run_trial, step, inputs), self._has_ended(inputs))

    def note_failure(self, step: Step, row: Row) -> None:
        """Nothing is logged, since the report has every failure."""

    def progress(self, result: BatchOutput) -> str:
        done = f"{self._ended}/{len(self._trials)} runs done"
        return f"{done}, {self._passed} passed, {self._tokens:,} tokens"

    # Which run a trial is

    def _run_ids(self) -> list[str]:
        if not self._journal:
            return [f"{self.run_id}-{index}" for index in range(len(self._trials))]
        of_target = {target: target.fingerprint(self._config) for target in self._targets}
        cases = {id(trial.result.case): trial.result.case for trial in self._trials}
        of_case = {key: fingerprint(case) for key, case in cases.items()}
        ids, occurrences = [], collections.Counter[str]()
        for trial in self._trials:
            key = digest([trial.variant, of_target[trial.target], of_case[id(trial.result.case)]])
            occurrences[key] += 1
            ids.append(f"{self.run_id}/{key}-{occurrences[key]}")
        return ids

    def _place(self, step: Step) -> Json:
        return {"batch": step, "part_of": self.run_id}

    def _has_ended(self, trial: Trial) -> bool:
        stored = self._stored.get(trial.run_id)
        return stored is not None and (stored.status == "completed" or bool(_own_failure(stored)))

    # One trial

    async def _run_trial(self, step: Step, trial: Trial) -> RunOutput:
        result = trial.result
        try:
            await self._run_target(step, trial)
            if isinstance(result.error, self.mistakes):
                self._mistake = self._mistake or result.error
            elif isinstance(result.error, RunPaused):
                result.status = "paused"
            elif not (isinstance(result.error, RunCancelled) or step.stop_reason()):
                await self._score(step, trial)
        finally:
            self._ended, self._passed = self._ended + 1, self._passed + result.passed
            self._tokens += (result.output.token_usage + result.judge_usage).total_tokens
        if isinstance(result.error, CrewError):
            raise result.error
        if result.error:  # A flow's step may raise anything.
            raise CrewError(described(result.error)) from result.error
        return result.output

    async def _run_target(self, step: Step, trial: Trial) -> None:
        result, run_id = trial.result, trial.run_id
        stored, options = self._stored.get(run_id), self._row_options(run_id)
        if stored and (failure := _own_failure(stored)):
            result.output = RunOutput(run_id=run_id, token_usage=stored.token_usage, replayed=True)
            result.error = failure
        else:
            try:
                result.output = await trial.target.run(result.case, options, self._place(step))
            except Exception as error:
                result.output = getattr(error, "partial", None) or RunOutput()
                result.error = error
        result.seconds, result.restored = result.output.duration, result.output.replayed
        if stored and self._journal:  # The output has only the time and steps of this attempt.
            read = functools.partial(read_journal, self._journal, run_id, None)
            result._recorded = recorded = await in_thread(read)
            result.seconds = recorded.root.duration

    def _row_options(self, run_id: str) -> dict[str, Any]:
        """A reviewer is passed on, or else the target's own would take its place."""
        given = {name: self._config.options.get(name) for name in ("reviewer", "decision_timeout")}
        return {**given, "run_id": run_id, "journal": self._journal}

    async def _score(self, step: Step, trial: Trial) -> None:
        result = trial.result
        grades: dict[str, Score] = {}

        async def ask(judge: Agent, question: str) -> Score:
            name = f"{trial.run_id}/score/{digest([question, judge.llm.model])}"
            if name not in grades or not self._journal:  # Or it would be restored, and count twice.
                options: Any = {**self._row_options(name), "output_type": Score, "llm": judge.llm}
                judged = await prompt_run(judge, question, options, **self._place(step)).run()
                result.judge_usage += judged.token_usage
                grades[name] = judged.value
            return grades[name]

        for name, check in trial.checks.items():
            try:
                verdict = await check.score(result, ask)
            except CrewError as error:
                result.judge_usage += error.partial.token_usage if error.partial else Usage()
                result.error, result.scores, result.feedback = error, {}, {}
                self._note_unscored(error)
                return
            if verdict:
                result.scores[name], result.feedback[name] = verdict
        is_good = all(score >= self._pass_score for score in result.scores.values())
        result.status = "passed" if is_good and not result.error else "failed"

    def _note_unscored(self, error: CrewError) -> None:
        """A judge's failure costs one result. A mistake in a check would cost them all."""
        if isinstance(error, (ConfigError, *self.mistakes)):
            self._mistake = self._mistake or error


@dataclass
class _Job:
    work: Callable[[], Any]
    is_completed: bool

    async def run(self) -> Any:
        return await self.work()

    def has_had_effects(self) -> bool:
        """An evaluation hands no rows on to another, so none is kept from running again."""
        return False


def _own_failure(stored: RunInfo) -> CrewError | None:
    """Its error, if it failed by its own work. Another attempt would be a second chance to pass."""
    if stored.status != "failed":
        return None
    kind, _, message = stored.error.partition(": ")
    if kind == "LimitExceeded" and "had not finished after max_iter=" in message:
        return LimitExceeded(message, limit="max_iter")
    own = {each.__name__: each for each in (GuardrailError, OutputError)}
    return own[kind](message) if kind in own else None
