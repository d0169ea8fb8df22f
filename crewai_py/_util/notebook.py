"""How a notebook shows an output."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from crewai_py._util.text import excerpt, shortened

_MAX_ROWS_SHOWN = 30
_MAX_ANSWER_SHOWN = 20_000
_CELL = "text-align:left;vertical-align:top;padding:.2em .8em .2em 0"
_TEXT = "white-space:pre-wrap;overflow-wrap:anywhere;margin:.5em 0;max-height:30em;overflow:auto"


def notebook_html(
    title: str, answer: str, warnings: Sequence[str], table: Sequence[Sequence[object]]
) -> str:
    """Styles are inline and colours inherited, so that the notebook's page stays as it is."""

    def row_html(values: Sequence[object], tag: str) -> str:
        cells = (f'<{tag} style="{_CELL}">{escape(excerpt(str(v), 120))}</{tag}>' for v in values)
        return f"<tr>{''.join(cells)}</tr>"

    heading, *rows = table
    notes = [f"Warning: {excerpt(each)}" for each in warnings[:_MAX_ROWS_SHOWN]]
    for count, what in ((len(rows), "rows"), (len(warnings), "warnings")):
        if count > _MAX_ROWS_SHOWN:
            notes.append(f"… and {count - _MAX_ROWS_SHOWN:,} more {what}")
    body = "".join(row_html(row, "td") for row in rows[:_MAX_ROWS_SHOWN])
    page = (
        # The classes keep MathJax from reading "$5 and $6" as a formula.
        '<div class="tex2jax_ignore mathjax_ignore" '
        'style="border-left:3px solid #8886;padding:.2em 1em">'
        f'<div style="opacity:.75">{escape(title)}</div>'
        f'<pre style="{_TEXT}">{escape(shortened(answer, _MAX_ANSWER_SHOWN))}</pre>'
        + (f'<table style="margin-left:0">{row_html(heading, "th")}{body}</table>' if rows else "")
        + "".join(f"<div>{escape(note)}</div>" for note in notes)
        + "</div>"
    )
    return page.encode(errors="replace").decode()  # Half an emoji must not break the kernel.
