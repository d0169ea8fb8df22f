"""Pieces of HTML, and their style. All text that is not the report's own is escaped here."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import TypeVar

from crewai_py._util.text import excerpt, shortened
from crewai_py.engine.tool_call import as_text
from crewai_py.llm.messages import ToolCall
from crewai_py.observe.report.sources import TROUBLE
from crewai_py.outputs import AgentUsage, Span

T = TypeVar("T")

_MAX_TEXT = 100_000
_WORTH_A_LINK = 1000  # Characters.

_KINDS = {"kickoff": "crew", "llm_call": "model"}
_TONES = dict.fromkeys((*TROUBLE, "denied"), "bad")
_TONES |= dict.fromkeys(("completed", "approved"), "good")
_TONES |= dict.fromkeys(("paused", "running", "interrupted", "cancelled"), "wait")


# Values


def line(value: object, length: int = 200) -> str:
    return escape(excerpt(as_text(value)[: 20 * length], length))


def block(value: object, length: int = _MAX_TEXT) -> str:
    # A browser drops one line break after <pre>, so it is given one to drop.
    return f"<pre>\n{escape(shortened(text_of(value), length))}</pre>"


def text_of(value: object) -> str:
    if isinstance(value, dict | list):
        try:
            return json.dumps(value, indent=2, ensure_ascii=False, default=as_text)
        except (TypeError, ValueError):  # Keys that JSON cannot hold, or a cycle.
            pass
    return as_text(value)


def is_blank(value: object) -> bool:
    """A flow's step may return an array, which has no truth value."""
    return value is None or (isinstance(value, str) and not value)


def call_text(call: ToolCall) -> str:
    return f"{call.name}({as_text(call.arguments)})"


def table(heads: Sequence[str], rows: Iterable[Sequence[str]], style: str = "list") -> str:
    """Cells are HTML. A column with nothing in it is left out, and so is such a table."""
    columns = [each for each in zip(heads, *rows, strict=True) if any(each[1:])]
    if not columns:
        return ""
    names, *cells = zip(*columns, strict=True)
    body = "".join(f"<tr><td>{'<td>'.join(row)}" for row in cells)
    return f'<table class="{style}"><thead><tr><th>{"<th>".join(names)}<tbody>{body}</table>'


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def money(cost: float | None) -> str:
    """As plain text, which is still to be escaped."""
    if cost is None:
        return "unknown"
    return "< 0.0001" if 0 < cost < 0.0001 else f"{cost:,.4f}"


def seconds(amount: float) -> str:
    if amount < 1:
        decimals = 0 if amount >= 0.01 else 1
        return f"{amount * 1000:.{decimals}f} ms"
    return f"{amount:.1f} s" if amount < 120 else f"{amount // 60:.0f} min {amount % 60 // 1:.0f} s"


# Steps


def title(span: Span) -> str:
    """With a badge, unless the step simply completed."""
    marks = []
    if span.status != "completed":
        marks.append(badge(span))
    if span.replayed:
        marks.append('<b class="badge idle">restored</b>')
    return f"<i>{line(kind_of(span))}</i> <bdi>{line(span.name, 80)}</bdi> {' '.join(marks)}"


def badge(span: Span) -> str:
    return f'<b class="badge {tone(span)}">{line(span.status)}</b>'


def tone(span: Span) -> str:
    return _TONES.get(span.status, "idle")


def kind_of(span: Span) -> str:
    return _KINDS.get(span.kind, span.kind)


def summary_of(span: Span, length: int = 200) -> str:
    """What came of a step, in one line."""
    content = span.content
    calls = ", ".join(map(call_text, content.get("tool_calls", ())))
    ends = (content.get("error"), calls, *map(content.get, ("text", "output", "answer")))
    return line(next((each for each in ends if not is_blank(each)), ""), length)


def tokens(spans: Iterable[Span]) -> int:
    found = (item for span in spans for each in span.walk() for item in each.found)
    return sum(item.usage.total_tokens for item in found if isinstance(item, AgentUsage))


class StepIndex:
    """Numbers the steps of a run, for links. No text of the run ever gets into an attribute."""

    def __init__(self, root: Span) -> None:
        self.number = {span: number for number, span in enumerate(root.walk())}
        self.parent = {child: span for span in self.number for child in span.children}
        self.steps = list(self.number)[1:]

    def found(self, kind: type[T]) -> Iterator[tuple[Span, T]]:
        return (
            (span, item) for span in self.number for item in span.found if isinstance(item, kind)
        )

    def link(self, span: Span, html: str) -> str:
        return f'<a href="#s{self.number[span]}">{html}</a>'

    def mention(self, span: Span) -> str:
        """A link that says which step it is, away from the timeline."""
        if span not in self.parent:
            return "The run"
        tasks = [each for each in self.path(span) if each.kind in ("task", "step")]
        where = f" <small>in {line(tasks[-1].name, 40)}</small>" if tasks else ""
        return self.link(span, f"<small>#{self.number[span]}</small> {title(span)}") + where

    def path(self, span: Span) -> list[Span]:
        """The steps above `span`, from the top."""
        parent = self.parent[span]
        return [*self.path(parent), parent] if parent in self.parent else []


class RepeatFolder:
    """Shows a long passage once: lines that came earlier in the same order become a link.

    A task's prompt holds the answers of all the tasks before it, so whole prompts would make the
    page grow with the square of the run.
    """

    def __init__(self) -> None:
        self._latest: dict[str, tuple[int, list[str], int]] = {}
        """By line: the number of the step that last showed it, that text's lines, its place."""

    def show(self, text: str, step: int, fold: bool) -> str:
        lines = text.split("\n")
        html = self._folded(lines) if fold and len(text) > _WORTH_A_LINK else block(text)
        if len(text) > _WORTH_A_LINK // 4:
            # Backwards, so that a line which a text has twice stands for its first place.
            for place in reversed(range(len(lines))):
                self._latest[lines[place]] = step, lines, place
        return html

    def _folded(self, lines: list[str]) -> str:
        parts: list[str] = []
        new: list[str] = []
        for step, run in self._runs(lines):
            text = "\n".join(run)
            if not step or len(text) < _WORTH_A_LINK:
                new.append(text)
                continue
            parts += _escaped(new)
            new = []
            link = f'<a href="#s{step}">{len(text):,} characters, as in step {step}</a>'
            parts.append(f"<small>{line(text, 80)} {link}</small>")
        return "<pre>\n" + "\n".join(parts + _escaped(new)) + "</pre>"

    def _runs(self, lines: list[str]) -> Iterator[tuple[int, list[str]]]:
        """Each with the step that has shown it, or 0."""
        start = 0
        while start < len(lines):
            step, earlier, place = self._latest.get(lines[start], (0, [], 0))
            length, most = 1, min(len(lines) - start, len(earlier) - place)
            while length < most and lines[start + length] == earlier[place + length]:
                length += 1
            yield step, lines[start : start + length]
            start += length


def _escaped(texts: list[str]) -> list[str]:
    return [escape(shortened("\n".join(texts), _MAX_TEXT))] if texts else []


STYLE = """
:root { color-scheme: light dark; --page: #fff; --ink: #1c2128; --soft: #59636e; --rule: #d9dee4;
  --well: #f5f7f9; --link: #0b5cc4; --good: #17753a; --bad: #c5202c; --wait: #8f5c00;
  --model: #5b74e0; --tool: #16a391; --other: #8b95a1; --whole: #dfe4ea }
@media screen and (prefers-color-scheme: dark) {
  :root { --page: #11151a; --ink: #e3e8ee; --soft: #9aa5b1; --rule: #2f3740; --well: #1a2027;
    --link: #78b4ff; --good: #57c879; --bad: #ff7d78; --wait: #e3b341; --model: #8499f5;
    --tool: #35c2ae; --other: #7d8793; --whole: #303944 } }
.good { --tone: var(--good) } .bad { --tone: var(--bad) } .wait { --tone: var(--wait) }
.idle { --tone: var(--soft) } .model { --tone: var(--model) } .tool { --tone: var(--tool) }
.other { --tone: var(--other) } .whole { --tone: var(--whole) }

* { box-sizing: border-box }
html { scroll-padding-top: 3.5rem }
body { margin: 0; background: var(--page); color: var(--ink); overflow-wrap: anywhere;
  font: 14px/1.5 system-ui, sans-serif; font-variant-numeric: tabular-nums }
main { max-width: 78rem; margin: auto; padding: 0 1.25rem 3rem }
nav { position: sticky; top: 0; z-index: 1; display: flex; gap: 1.5rem; overflow-x: auto;
  padding: .6rem max(1.25rem, 50% - 37.75rem); background: var(--page); white-space: nowrap;
  border-bottom: 1px solid var(--rule) }
a { color: var(--link); text-decoration: none } a:hover { text-decoration: underline }
h1 { font-size: 1.5rem; margin: 1rem 0 0 } h1 .badge { font-size: .9rem; vertical-align: .2em }
h2 { font-size: 1.1rem; margin: 2rem 0 .5rem } h3 { font-size: 1em; margin: 0 }
p { margin: .6rem 0 } #outcome p { margin-top: .2rem } #outcome b:not(.badge) { color: var(--ink) }
i, small, dt, th, #outcome p { color: var(--soft); font-style: normal; font-weight: 400 }
small, dt, th { font-size: 12.5px }
code, pre { font: 12.5px/1.5 ui-monospace, SFMono-Regular, Menlo, Consolas, monospace }
pre { margin: 0; padding: .4rem .6rem; max-height: 26rem; overflow: auto; white-space: pre-wrap;
  background: var(--well); border-radius: 4px }
pre small { display: inline-block; padding: 0 .4rem; border: 1px dashed var(--other) }
.badge { padding: 0 .5em; border: 1px solid; border-radius: 1em; color: var(--tone);
  font-size: 11.5px; font-weight: 600; white-space: nowrap }

section, article { margin: .75rem 0; padding: .6rem .9rem; border: 1px solid var(--rule);
  border-radius: 6px }
section, article.bad, article.wait { border-left: 4px solid var(--tone) }
section h2 { margin: 0 0 .4rem; color: var(--tone) }
section > pre { max-height: 11rem; font-size: 13.5px }
.go { display: inline-block; margin-right: .6rem; padding: .25rem .8rem; border-radius: 4px;
  background: var(--tone); color: var(--page); font-weight: 600 }
article:target { outline: 2px solid var(--link) }
article header { display: flex; flex-wrap: wrap; gap: 0 1rem; justify-content: space-between;
  align-items: baseline }
dl { display: grid; grid-template-columns: 7.5rem minmax(0, 1fr); gap: .3rem .5rem;
  align-items: baseline; margin: .4rem 0 0 }
dl:empty { display: none } dd { margin: 0 } dt { align-self: start; padding-top: .4rem }
dd > small { display: block; padding: .4rem .6rem }
dd.bad pre { color: var(--bad) }
dd.sent pre { background: none; box-shadow: inset 0 0 0 1px var(--rule) }

table { width: 100%; border-collapse: collapse }
th, td { padding: .25rem .75rem .25rem 0; text-align: left; vertical-align: top }
td { border-top: 1px solid var(--rule) }
.list :is(th, td):first-child { width: 40% }
.figures :is(th, td):nth-child(n + 3) { text-align: right; overflow-wrap: normal }

.row { display: flex; gap: .75rem; align-items: center; height: 1.65rem; white-space: nowrap }
.row:not(.head):hover { background: var(--well) }
.row > :first-child { flex: 1; min-width: 0; overflow: hidden; text-overflow: ellipsis }
.row > :first-child::before { content: ""; display: inline-block; width: 1rem; color: var(--soft) }
.row > :nth-child(2) { flex: none; width: min(42vw, 34rem) }
.row > :nth-child(n + 3) { flex: none; width: 4.2rem; text-align: right; color: var(--soft);
  font-size: 12.5px }
.row small { margin-left: .4rem } .row a { color: inherit }
.row svg { height: .75rem } path { fill: var(--tone) }
summary { cursor: pointer } summary.row > :first-child::before { content: "▸" }
[open] > summary.row > :first-child::before { content: "▾" }
summary bdi { font-weight: 600 } details > div { margin-left: 1rem }
.head { border-bottom: 1px solid var(--rule); color: var(--soft); font-size: 12.5px }
.axis { display: flex }
.axis span { flex: 1; padding-right: .3rem; border-right: 1px solid var(--rule); text-align: right }
.key { margin-right: .5rem; font-weight: 400 } .key::before { content: "■ "; color: var(--tone) }

@media (max-width: 50rem) {
  dl { grid-template-columns: minmax(0, 1fr); gap: 0 }
  .row > :nth-child(2) { width: 25vw }
  .row > :nth-child(4), .axis :not(:last-child) { display: none } }
@media print {
  nav, .go { display: none } main { padding: 0 } pre, section > pre { max-height: none }
  h2, article header { break-after: avoid } tr, .row { break-inside: avoid } }
"""
