"""Pieces of HTML. All text that is not the report's own goes through `escape` here."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import TypeVar

from crewai_py._text import excerpt, shortened
from crewai_py.engine.tool_values import as_text
from crewai_py.observe.report.outline import TROUBLE
from crewai_py.run.spans import Span
from crewai_py.run.trail import Spend

T = TypeVar("T")

MAX_TEXT = 100_000

_KINDS = {"kickoff": "crew", "llm_call": "model"}
_TONES = dict.fromkeys(TROUBLE, "bad") | dict.fromkeys(("completed", "approved"), "good")
_TONES |= dict.fromkeys(("paused", "running", "interrupted", "cancelled"), "wait")


def line(value: object, length: int = 200) -> str:
    return escape(excerpt(as_text(value)[: 20 * length], length))


def text_of(value: object) -> str:
    if isinstance(value, dict | list):
        try:
            return json.dumps(value, indent=2, ensure_ascii=False, default=as_text)
        except (TypeError, ValueError):  # Keys that JSON cannot hold, or a cycle.
            pass
    return as_text(value)


def block(value: object, length: int = MAX_TEXT) -> str:
    # A browser drops one line break after <pre>, so it is given one to drop.
    return f"<pre>\n{escape(shortened(text_of(value), length))}</pre>"


def table(heads: Sequence[str], rows: Iterable[Sequence[str]], style: str = "") -> str:
    """Cells are HTML. With no rows there is no table."""
    body = "".join(f"<tr><td>{'<td>'.join(row)}" for row in rows)
    return (
        body and f'<table class="{style}"><thead><tr><th>{"<th>".join(heads)}<tbody>{body}</table>'
    )


def tone(span: Span) -> str:
    return _TONES.get(span.status, "idle")


def badge(span: Span) -> str:
    return f'<b class="badge {tone(span)}">{line(span.status)}</b>'


def kind_of(span: Span) -> str:
    return _KINDS.get(span.kind, span.kind)


def title(span: Span) -> str:
    """With a badge, unless the step simply completed."""
    marks = [badge(span)] * (span.status != "completed")
    marks += ['<b class="badge idle">restored</b>'] * span.replayed
    return f"<i>{line(kind_of(span))}</i> <bdi>{line(span.name, 80)}</bdi> {' '.join(marks)}"


def gist(span: Span) -> str:
    """What came of a step, in one line."""
    content = span.content
    calls = [f"{call.name}({as_text(call.arguments)})" for call in content.get("tool_calls", ())]
    ends = (content.get(name) for name in ("error", "text", "output", "answer"))
    return line(next(filter(None, ends), ", ".join(calls)))


def seconds(amount: float) -> str:
    if amount < 1:
        return f"{amount * 1000:.{0 if amount >= 0.01 else 1}f} ms"
    return f"{amount:.1f} s" if amount < 120 else f"{amount // 60:.0f} min {amount % 60 // 1:.0f} s"


def tokens(spans: Iterable[Span]) -> int:
    found = (item for span in spans for each in span.walk() for item in each.found)
    return sum(item.usage.total_tokens for item in found if isinstance(item, Spend))


class Index:
    """Numbers the steps of a run, for links. No text of the run ever gets into an attribute."""

    def __init__(self, root: Span) -> None:
        self.number = {span: number for number, span in enumerate(root.walk())}
        self.parent = {child: span for span in self.number for child in span.children}
        self.steps = list(self.number)[1:]

    def found(self, kind: type[T]) -> Iterator[tuple[Span, T]]:
        return (
            (span, item) for span in self.number for item in span.found if isinstance(item, kind)
        )

    def link(self, span: Span, html: str = "") -> str:
        number = self.number[span]
        return f'<a href="#s{number}">{html or title(span)}</a>' if number else "the run"

    def path(self, span: Span) -> list[Span]:
        """The steps above `span`, from the top."""
        parent = self.parent[span]
        return [*self.path(parent), parent] if parent in self.parent else []
