"""A result in a notebook. Styles are inline and colours inherited, so the page stays as it is."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from crewai_py._text import excerpt, shortened

MAX_ROWS = 30
MAX_ANSWER = 20_000

_CELL = "text-align:left;vertical-align:top;padding:.2em .8em .2em 0"
_TEXT = "white-space:pre-wrap;overflow-wrap:anywhere;margin:.5em 0;max-height:30em;overflow:auto"


def summary(
    title: str, answer: str, warnings: Sequence[str], table: Sequence[Sequence[object]]
) -> str:
    """The first row of `table` names its columns."""
    notes = [f"Warning: {excerpt(each)}" for each in warnings[:MAX_ROWS]]
    rows = [_row(row, "td" if n else "th") for n, row in enumerate(table[: MAX_ROWS + 1])]
    for left, what in ((len(table) - 1 - MAX_ROWS, "rows"), (len(warnings) - MAX_ROWS, "warnings")):
        notes += [f"… and {left:,} more {what}"] * (left > 0)
    page = (
        # The classes keep MathJax from reading "$5 and $6" as a formula.
        '<div class="tex2jax_ignore mathjax_ignore" '
        'style="border-left:3px solid #8886;padding:.2em 1em">'
        f'<div style="opacity:.75">{escape(title)}</div>'
        f'<pre style="{_TEXT}">{escape(shortened(answer, MAX_ANSWER))}</pre>'
        + (f'<table style="margin-left:0">{"".join(rows)}</table>' if len(rows) > 1 else "")
        + "".join(f"<div>{escape(note)}</div>" for note in notes)
        + "</div>"
    )
    return page.encode(errors="replace").decode()  # Half an emoji must not break the kernel.


def _row(values: Sequence[object], tag: str) -> str:
    cells = (f'<{tag} style="{_CELL}">{escape(excerpt(str(v), 120))}</{tag}>' for v in values)
    return f"<tr>{''.join(cells)}</tr>"
