"""The outcome of an evaluation, and that of several side by side, as figures and as a table."""

from __future__ import annotations

import os
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from crewai_py._util.checks import expect
from crewai_py._util.text import excerpt
from crewai_py.errors import CrewError, described
from crewai_py.evals.cases import Case
from crewai_py.evals.page import CaseRow, Contents, notebook_html, page_html
from crewai_py.evals.results import CaseResult, Estimate, estimate, sign_test
from crewai_py.observe.report.markup import money
from crewai_py.observe.trace_file import save_text
from crewai_py.outputs import Usage

_MAX_LINES = 20


class _Shown:
    """A table in a terminal, in a failed `assert` and in a notebook, and a page in a file."""

    def _contents(self) -> Contents:
        raise NotImplementedError

    def __repr__(self) -> str:
        contents = self._contents()
        notable = [f"{row.label}: {row.remark}" for row in contents.cases if row.remark]
        if len(notable) > _MAX_LINES:
            notable[_MAX_LINES:] = [f"... and {len(notable) - _MAX_LINES:,} more"]
        parts = (as_table(contents.figures), contents.notes, notable)
        return "\n\n".join("\n".join(map(_printable, part)) for part in parts if part)

    def _repr_html_(self) -> str:
        return notebook_html(self._contents())

    @property
    def html(self) -> str:
        """One page with every case and its runs. It has no script and loads nothing."""
        return page_html(self._contents())

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the page, readable by its owner alone. Returns the file's absolute path."""
        return save_text(self.html, path, "save()")


@dataclass(eq=False, repr=False)
class EvalReport(_Shown):
    """It is true if every run passed."""

    results: list[CaseResult]
    """In the order of the cases, and then again for each repeat."""
    run_id: str = field(default="", kw_only=True)
    stopped: CrewError | None = field(default=None, kw_only=True)
    """Why the evaluation ended early."""
    pass_score: float = field(default=0.8, kw_only=True)

    def __bool__(self) -> bool:
        return not self.failures

    @property
    def pass_rate(self) -> float:
        """Of all runs. One that is paused or unfinished has not passed."""
        return self._passes.mean

    @property
    def interval(self) -> tuple[float, float]:
        """Where the pass rate on other cases like these lies, with 95% confidence."""
        return self._passes.low, self._passes.high

    @property
    def scores(self) -> dict[str, Estimate]:
        """By check, the `mean`, `low` and `high` of the scores that it gave."""
        scores, cases = defaultdict(list), defaultdict(set)
        for key, results in self._by_case.items():
            for name, score in (pair for each in results for pair in each.scores.items()):
                scores[name].append(score)
                cases[name].add(key)
        return {name: estimate(scores[name], len(cases[name])) for name in scores}

    @property
    def failures(self) -> list[CaseResult]:
        """The runs that did not pass."""
        return [each for each in self.results if not each.passed]

    @property
    def token_usage(self) -> Usage:
        """The target's, without that of the judges."""
        return sum((each.output.token_usage for each in self.results), Usage())

    @property
    def judge_usage(self) -> Usage:
        return sum((each.judge_usage for each in self.results), Usage())

    @property
    def seconds(self) -> float:
        """The mean working time of a run that was scored."""
        return statistics.fmean([each.seconds for each in self.results if each._is_scored] or [0])

    @property
    def _passes(self) -> Estimate:
        return estimate([each.passed for each in self.results], len(self._by_case))

    @cached_property
    def _by_case(self) -> dict[str, list[CaseResult]]:
        """The keys are the same in another report of the same cases."""
        repeats = defaultdict(list)
        for each in self.results:
            repeats[id(each.case)].append(each)
        groups, twins = {}, Counter[str]()
        for results in repeats.values():
            case = results[0].case
            key = repr(_in_order([case.name, case.inputs, case.expected, case.input_files]))
            twins[key] += 1
            groups[f"{key} {twins[key]}"] = results
        return groups

    def _contents(self) -> Contents:
        cases = []
        for results in self._by_case.values():
            first = next((each for each in results if not each.passed), None)
            is_unstarted = first and not (first._is_scored or first.error)
            remark = self._reason(first) if first and not is_unstarted else ""
            if remark and len(results) > 1:
                remark = f"passed {_count(results)}. {remark}"
            cases.append(CaseRow(results[0].case, remark, {"": results}))
        return Contents(_figures({"": self})[1:], list(self._notes()), cases)

    def _reason(self, result: CaseResult) -> str:
        if result.error:
            return excerpt(described(result.error), 200)
        name = next(name for name, score in result.scores.items() if score < self.pass_score)
        feedback = excerpt(result.feedback[name], 250) or f"scored {result.scores[name]:.2g}"
        return f"{name}: {feedback}"

    def _notes(self) -> Iterator[str]:
        counts = Counter(each.status for each in self.results)
        if unfinished := counts["unfinished"]:
            cause = f" {excerpt(described(self.stopped))}" if self.stopped else ""
            yield f"Unfinished, and counted as not passed: {unfinished:,}.{cause}"
        if paused := counts["paused"]:
            yield f"Waiting for a person, and counted as not passed: {paused:,}."
        if partial := sum(each._went_on_from_failure for each in self.results):
            yield f"Scored on the answer that was left after a task or step failed: {partial:,}."
        if restored := sum(each.restored for each in self.results):
            yield f"Read from the journal, and not run again: {restored:,}."


class ChangedCase(NamedTuple):
    """A case that passed more often under one variant than under another."""

    case: Case
    pass_rates: dict[str, float]
    """By variant."""


class Comparison(_Shown, Mapping[str, EvalReport]):
    """Reports by the name of their variant. The first is the baseline."""

    def __init__(self, reports: Mapping[str, EvalReport]) -> None:
        are_reports = isinstance(reports, Mapping) and bool(reports)
        are_reports = are_reports and all(isinstance(each, EvalReport) for each in reports.values())
        expect(are_reports, "Comparison()", "a dict of names and reports", reports)
        self._reports = dict(reports)

    def __getitem__(self, name: str) -> EvalReport:
        return self._reports[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._reports)

    def __len__(self) -> int:
        return len(self._reports)

    @property
    def changed(self) -> list[ChangedCase]:
        """A variant that has not scored a case is left out of it."""
        changed = filter(_has_changed, self._by_case())
        return [ChangedCase(_case_of(runs), _pass_rates(runs)) for runs in changed]

    def p_value(self, name: str) -> float:
        """How often chance alone gives a variant as many gains or losses against the baseline."""
        return sign_test(*self._gains_and_losses(name))

    def _gains_and_losses(self, name: str) -> tuple[int, int]:
        expect(name in self, "p_value()", f"one of {list(self)}", name)
        baseline, rates = next(iter(self)), (each.pass_rates for each in self.changed)
        gaps = [each[name] - each[baseline] for each in rates if name in each and baseline in each]
        return sum(gap > 0 for gap in gaps), sum(gap < 0 for gap in gaps)

    def _by_case(self) -> list[dict[str, list[CaseResult]]]:
        cases: dict[str, dict[str, list[CaseResult]]] = defaultdict(dict)
        for name, report in self.items():
            for key, results in report._by_case.items():
                cases[key][name] = results
        return list(cases.values())

    def _contents(self) -> Contents:
        baseline, *others = self
        notes = []
        for name in others:
            gains, losses = self._gains_and_losses(name)
            p_value = sign_test(gains, losses)
            verdict = "could be chance" if p_value > 0.05 else "is unlikely to be chance"
            notes.append(
                f"{name} against {baseline}: {gains:,} better and {losses:,} worse, which "
                f"{verdict} (p = {p_value:.2g})."
            )
        notes += [f"{name}: {note}" for name, report in self.items() for note in report._notes()]
        cases = []
        for runs in self._by_case():
            counts = ", ".join(f"{name} {_count(results)}" for name, results in runs.items())
            cases.append(CaseRow(_case_of(runs), counts if _has_changed(runs) else "", runs))
        return Contents(_figures(self), notes, cases)


def _in_order(value: object) -> object:
    """With the keys of its dicts sorted."""
    if isinstance(value, Mapping):
        return {key: _in_order(value[key]) for key in sorted(value, key=str)}
    return [*map(_in_order, value)] if isinstance(value, list | tuple) else value


def _case_of(runs: Mapping[str, list[CaseResult]]) -> Case:
    return next(iter(runs.values()))[0].case


def _pass_rates(runs: Mapping[str, list[CaseResult]]) -> dict[str, float]:
    scored = {name: [x.passed for x in results if x._is_scored] for name, results in runs.items()}
    return {name: statistics.fmean(passes) for name, passes in scored.items() if passes}


def _has_changed(runs: Mapping[str, list[CaseResult]]) -> bool:
    return len(set(_pass_rates(runs).values())) > 1


def _count(results: Sequence[CaseResult]) -> str:
    return f"{sum(each.passed for each in results):,} of {len(results):,}"


def _figures(reports: Mapping[str, EvalReport]) -> list[list[str]]:
    """A column for each report, under its name."""
    columns = list(reports.values())
    rows = [
        ["", *(excerpt(name, 30) for name in reports)],
        ["Passed", *(f"{_count(each.results)}, {each._passes}" for each in columns)],
    ]
    scores = [each.scores for each in columns]
    for name in list(dict.fromkeys(name for each in scores for name in each))[:_MAX_LINES]:
        rows.append([f"  {excerpt(name, 40)}", *(str(each.get(name, "-")) for each in scores)])
    rows += _usage_rows("Tokens", "Cost", [each.token_usage for each in columns])
    judged = [each.judge_usage for each in columns]
    if any(each.successful_requests for each in judged):
        rows += _usage_rows("Judge's tokens", "Judge's cost", judged)
    rows.append(["Seconds a run", *(f"{each.seconds:.1f}" for each in columns)])
    return rows


def _usage_rows(tokens: str, cost: str, usages: Sequence[Usage]) -> Iterator[list[str]]:
    yield [tokens, *(f"{each.total_tokens:,}" for each in usages)]
    if any(each.cost for each in usages):
        yield [cost, *(money(each.cost) for each in usages)]


def as_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    ]


def _printable(line: str) -> str:
    """An answer must not be able to steer a terminal."""
    return "".join(each if each.isprintable() else "\ufffd" for each in line)
