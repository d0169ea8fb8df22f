"""An evaluation as HTML: its figures, and each case, which opens to show its runs in full."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple

from crewai_py.errors import RunPaused, described
from crewai_py.evals.cases import Case
from crewai_py.evals.results import CaseResult
from crewai_py.observe.report.markup import STYLE, block, line, seconds, table
from crewai_py.observe.report.page import body, document, framed
from crewai_py.observe.report.sources import ReportedRun, read_result

_IN_A_NOTEBOOK = 200
_TONES = {"passed": "good", "failed": "bad", "paused": "wait", "unfinished": "idle"}
# Text is escaped, its quotes included, so this finds only the page's own attributes.
_ANCHOR = re.compile(r'(?<= id=")|(?<= href="#)')
_STYLE = (
    STYLE
    + """
.totals { width: auto } .totals :is(th, td) { padding-right: 2.5rem; white-space: pre }
.totals :is(th, td):not(:first-child) { text-align: right } .totals th { font-size: 1em }
.case { border-top: 1px solid var(--rule) } .case > summary, .run > summary { padding: .4rem 0 }
.case > summary small { display: block; margin-left: 1rem }
.case > div { margin-bottom: 1rem } .run { margin-top: .5rem }
.run > div { margin: 0; padding: 0 1rem .5rem; border-left: 2px solid var(--rule) }
.run h1 { font-size: 1.1rem } .run h2 { font-size: 1em }
"""
)


class CaseRow(NamedTuple):
    case: Case
    remark: str
    """Why it deserves a look, if it does."""
    runs: Mapping[str, Sequence[CaseResult]]
    """By variant."""

    @property
    def label(self) -> str:
        return self.case.label


class Contents(NamedTuple):
    """All of it is plain text."""

    figures: Sequence[Sequence[str]]
    notes: Sequence[str]
    cases: Sequence[CaseRow]


def page_html(contents: Contents) -> str:
    return _page(contents, contents.cases, has_runs=True)


def notebook_html(contents: Contents) -> str:
    """Without the runs' steps, which would make the notebook's file large."""
    shown = sorted(contents.cases, key=lambda row: not row.remark)[:_IN_A_NOTEBOOK]
    note = f"This shows {len(shown):,} of {len(contents.cases):,} cases. save() has all the steps."
    contents = contents._replace(notes=[*contents.notes, note])
    return framed(_page(contents, shown, has_runs=False), "Evaluation")


def _page(contents: Contents, cases: Sequence[CaseRow], *, has_runs: bool) -> str:
    figures = "".join(
        "<tr>" + "".join(f"<{'td' if row[0] else 'th'}>{escape(cell)}" for cell in row)
        for row in contents.figures
    )
    numbers = itertools.count(1) if has_runs else None
    groups = {
        "To look at": [row for row in cases if row.remark],
        "The others" if any(row.remark for row in cases) else "Cases": [
            row for row in cases if not row.remark
        ],
    }
    html = f'<main><h1>Evaluation</h1><table class="totals">{figures}</table>'
    html += "".join(f"<p>{line(note, 600)}</p>" for note in contents.notes)
    for name, rows in groups.items():
        if rows:
            html += f"<h2>{name}</h2>" + "".join(_case(row, numbers) for row in rows)
    return document("Evaluation", f"{html}</main>", _STYLE)


def _case(row: CaseRow, numbers: Iterator[int] | None) -> str:
    badges = " ".join(_badge(name, results) for name, results in row.runs.items())
    remark = f"<small>{line(row.remark, 400)}</small>" if row.remark else ""
    given = f"<dt>Inputs<dd>{block(row.case.inputs)}"
    if row.case.expected is not None:
        given += f"<dt>Expected<dd>{block(row.case.expected)}"
    runs = "".join(
        _run(name, result, next(numbers) if numbers else None)
        for name, results in row.runs.items()
        for result in results
    )
    summary = f"<summary><bdi>{line(row.label)}</bdi> {badges}{remark}</summary>"
    return f'<details class="case">{summary}<div><dl>{given}</dl>{runs}</div></details>'


def _badge(variant: str, results: Sequence[CaseResult]) -> str:
    worst = next((each for each in results if not each.passed), results[0])
    count = f"passed {sum(each.passed for each in results)} of {len(results)}"
    said = count if len(results) > 1 else worst.status
    name = f"{line(variant, 30)}: " if variant else ""
    return f'<b class="badge {_TONES[worst.status]}">{name}{said}</b>'


def _run(variant: str, result: CaseResult, number: int | None) -> str:
    used = f"{seconds(result.seconds)} · {result.output.token_usage.total_tokens:,} tokens"
    ending = described(result.error) if result.error else result.output.raw
    said = line(ending, 120)
    rows = [
        (line(name), f"{score:.2g}", line(result.feedback.get(name, ""), 1000))
        for name, score in result.scores.items()
    ]
    html = table(("Check", "Score", "Feedback"), rows)
    if number and (run := _reported(result)):
        html += _ANCHOR.sub(f"r{number}-", body(run)[1])
    else:
        html += block(ending or "It has no answer.", 5000)
    summary = f"<summary>{_badge(variant, [result])} <bdi>{said}</bdi> <i>{used}</i></summary>"
    return f'<details class="run">{summary}<div>{html}</div></details>'


def _reported(result: CaseResult) -> ReportedRun | None:
    if result._recorded:
        return result._recorded
    is_own = result._is_scored or isinstance(result.error, RunPaused)  # And not its judge's.
    if result.error and is_own:
        return read_result(result.error)
    return read_result(result.output) if result.output.run_id else None
