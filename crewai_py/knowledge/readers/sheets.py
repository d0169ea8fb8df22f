"""The rows of a CSV file or a worksheet, each with the names of its columns.

Nothing in those formats marks a header, so it is told by its looks. Whatever is decided, no cell's
text is dropped, and none is converted: "1.234" and "01/02/2024" stay as they were typed.
"""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from crewai_py._text import excerpt
from crewai_py.knowledge.document import Block, Document

_SAMPLE = 50
_DASHES = "-–—"
_FIGURES = {
    "year": re.compile(r"(19|20)\d\d"),
    "date": re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}([ T][\d:.+Z-]+)?|\d{4}-\d\d|\d\d?:[\d:]+"),
    "number": re.compile(r"[^\w]{0,3}\d[\d\s.,'’]{0,40}([eE][-+]?\d+)?[^\w]{0,3}"),
}
_NO_FIGURE = re.compile(r"n/?a|nan|null|none|tb[acd]|unknown|[-–—?]+|#\S+[!?A]", re.IGNORECASE)

_NO_HEADER = "looks like data and not a header, so the columns have no names. Add a row of names."
_SECOND_HEADER = "has words above figures, and was read as data. If it is a header, put it first."
_NEW_TABLE = "was read as the header of another table. If it is data, remove the gap above it."
_TOO_WIDE = "has more cells than the header. Put quotes around a value that holds the separator."


class Row(NamedTuple):
    number: int
    cells: dict[int, str]
    """Those with text, from left to right, by their column from 0."""


def read_rows(document: Document, rows: list[Row], sheet: str = "") -> Iterator[Block]:
    above: list[Row] = []
    for table in _tables([row for row in rows if row.cells]):
        start, end = _find_header(table)
        names, data = _names(table[start:end]), table[end:]
        for row, doubt in _doubts(above, table, names, data, in_csv=not sheet):
            document.warn(doubt, f"Row {row.number}{sheet and f' of {sheet}'} {doubt}")
        above, data = table, data if names else []
        # The header is a passage too, unless the rows repeat all of it.
        used = {at for row in data for at in row.cells}
        repeated = all(at in used and not name.endswith("…") for at, name in names.items())
        for row in table[: start if data and repeated else len(table) - len(data)]:
            yield Block(_unnamed(row), sheet, "row", row.number)
        title = excerpt(_unnamed(table[0]), 100) if start and _is_title(table[0]) else ""
        for row in data:
            lines = (f"{names.get(at) or _letters(at)}: {text}" for at, text in row.cells.items())
            yield Block("\n".join(lines), sheet, "row", row.number, title, alone=True)


def _doubts(
    above: list[Row], table: list[Row], names: dict[int, str], data: list[Row], in_csv: bool
) -> Iterator[tuple[Row, str]]:
    if above[1:] and above[-1].cells.keys() == table[0].cells.keys():  # "desk,free" is data.
        yield table[0], _NEW_TABLE
    if not names and table[1:] and not all(map(_is_title, table)):
        yield table[0], _NO_HEADER
    if names and data[1:] and all(_heads_figures(data[0], row) for row in data[1:4]):
        yield data[0], _SECOND_HEADER
    last = max(names, default=0)
    if names and in_csv:
        yield from ((row, _TOO_WIDE) for row in data if max(row.cells) > last)


def _tables(rows: list[Row]) -> Iterator[list[Row]]:
    """After an empty row, and perhaps a title, words above figures start another table."""
    start, has_data = 0, False
    for at, row in enumerate(rows):
        if has_data and row.number > rows[at - 1].number + 1:
            top = list(itertools.dropwhile(_is_title, rows[at : at + 4]))
            if top[1:] and top[1].number == top[0].number + 1 and _heads_figures(*top[:2]):
                yield rows[start:at]
                start, has_data = at, False
        has_data = has_data or not (_is_title(row) or _is_caption(row))
    if rows:
        yield rows[start:]


def _heads_figures(row: Row, below: Row) -> bool:
    over = [row.cells.get(at, "-") for at, text in below.cells.items() if _figure(text)]
    worded = (text for text in over if not _NO_FIGURE.fullmatch(text))
    return not _is_data(row, below) and any(worded)


def _find_header(table: list[Row]) -> tuple[int, int]:
    """The slice of rows that name the columns: perhaps groups, the names, and perhaps units."""
    sample = table[:_SAMPLE]
    wide = [row for row in sample if not _is_title(row)]
    if _is_title(sample[0]) and len(wide) < 2:  # One column is a list, or notes.
        return 0, 0
    counts = collections.Counter(at for row in wide for at in row.cells)
    # The first column often has no name.
    usual = {at for at, count in counts.items() if count >= len(wide) / 2} - {min(counts)}
    for at, (row, below) in enumerate(itertools.pairwise([*sample, Row(0, {})])):
        if _has_subnames(table[at : at + 3]):
            return at, at + 2
        if _is_caption(row) or (usual and len(usual & row.cells.keys()) <= len(usual) * 2 / 3):
            continue
        if _is_data(row, below):
            break
        if _spans(row) and below.cells and not any(map(_figure, below.cells.values())):
            continue
        grouped = at > 0 and _names_groups(table[at - 1], row)
        return at - grouped, at + 1 + _has_units(table[at : at + 3])
    return 0, 0


def _names(rows: list[Row]) -> dict[int, str]:
    if rows[1:] and rows[1].cells.keys() - rows[0].cells.keys() and not _spans(rows[0]):
        groups, name = {}, ""  # A group's name stands above the first of its columns alone.
        for at in sorted(rows[0].cells | rows[1].cells):
            groups[at] = name = rows[0].cells.get(at, name)
        rows = [Row(0, groups), *rows[1:]]
    columns = {at: [row.cells.get(at, "") for row in rows] for row in rows for at in row.cells}
    return {at: _name(*parts) for at, parts in columns.items()}


def _name(first: str, *others: str) -> str:
    parts = [first, *(text for text in others if text.strip(_DASHES))]
    return excerpt(" ".join(dict.fromkeys(parts)), 300)


def _is_title(row: Row) -> bool:
    return len(set(row.cells.values())) == 1


def _is_caption(row: Row) -> bool:
    """A title, a comment, or a label with its value. One name right of a nameless column is not."""
    first, *others = row.cells.values()
    if _is_title(row):
        return bool(others) or 0 in row.cells
    return (first[0] == "#" and ":" in first) or (first[-1] == ":" and others[0][-1] != ":")


def _is_data(row: Row, below: Row) -> bool:
    """Years and dates may be names, unless their like is below them."""
    kinds = {at: _figure(text) for at, text in row.cells.items()}
    return any(kind and kind == _figure(below.cells.get(at, "")) for at, kind in kinds.items())


def _spans(row: Row) -> bool:
    return any(text == row.cells.get(at + 1) for at, text in row.cells.items())


def _names_groups(row: Row, header: Row) -> bool:
    left = min(header.cells)
    beyond = min(row.cells) > left or (not _is_title(row) and max(row.cells) > left + 1)
    return beyond and row.number + 1 == header.number and not _is_caption(row)


def _has_units(rows: list[Row]) -> bool:
    """Under the header, a row with nothing but a short word above some figures."""
    return _has_second_line(rows) and all(len(text) < 12 for text in rows[1].cells.values())


def _has_subnames(rows: list[Row]) -> bool:
    """A header that has lost its merges, as in "Name,Hours," above ",Mon,Tue"."""
    if not _has_second_line(rows) or _is_caption(rows[0]):
        return False
    names, subnames = rows[0].cells.keys(), rows[1].cells.keys()
    return min(subnames) in names and bool(subnames - names)


def _has_second_line(rows: list[Row]) -> bool:
    """The second of three rows has only words above figures, or a dash, and no row's label."""
    if len(rows) < 3:
        return False
    words = {at: text for at, text in rows[1].cells.items() if text.strip(_DASHES)}
    return bool(words) and all(
        not (_figure(text) or _NO_FIGURE.fullmatch(text))
        and at > min(rows[0].cells)
        and _figure(rows[2].cells.get(at, ""))
        for at, text in words.items()
    )


def _figure(text: str) -> str:
    return next((kind for kind, form in _FIGURES.items() if form.fullmatch(text)), "")


def _unnamed(row: Row) -> str:
    """Letters show which cells are missing, which a sparse row's separators would do at length."""
    if _is_title(row) and not _figure(text := next(iter(row.cells.values()))):
        return text
    if max(row.cells) < len(row.cells):
        return " | ".join(row.cells.values())
    return " | ".join(f"{_letters(at)}: {text}" for at, text in row.cells.items())


def _letters(column: int) -> str:
    rest, last = divmod(column, 26)
    return (_letters(rest - 1) if rest else "column ") + chr(ord("A") + last)
