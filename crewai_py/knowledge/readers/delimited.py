"""CSV and TSV. The `csv` module reads on past a quote left open, and its size limit is global."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterator

from crewai_py.knowledge.document import Block, Document, Unreadable, over_limit
from crewai_py.knowledge.readers.headers import Row, figure, heads_figures
from crewai_py.knowledge.readers.sheets import sheet_blocks

MAX_COLUMNS = 16_384

_SEPARATORS = "\t;,|"  # The earlier wins a tie: a comma may be a decimal one.
_DECLARED = re.compile(r'"?sep=([^\w\n"])"?[,;\t]*\n', re.IGNORECASE)  # Excel's convention.


def read_csv(document: Document) -> Iterator[Block]:
    return sheet_blocks(document, csv_rows(document))


def csv_rows(document: Document, header: int | None = None) -> list[Row]:
    """The rows with text. `header` is the number of the header's row, if the user gave it."""
    text = document.unfenced
    if declared := _DECLARED.match(text):
        return list(_rows(text[declared.end() :], declared[1]))
    separator = max(_SEPARATORS, key=lambda each: _evenness(text[: 2**18], each))
    sample = list(itertools.islice(_rows(text[: 2**18], separator, lenient=True), 50))
    if header:
        one_column = any(row.number == header and row.width == 1 for row in sample)
    else:
        one_column = _is_one_column(document, text, separator, sample)
    return list(_rows(text, "" if one_column else separator))


def _is_one_column(document: Document, text: str, separator: str, sample: list[Row]) -> bool:
    """A first line with no separator is a table's title, or the name of the only column.

    One column needs no separator, so its values may hold commas with no quotes around them.
    """
    body = list(itertools.dropwhile(lambda row: row.width == 1, sample))
    if len(body) == len(sample) or not body:
        return False
    first, split = body[0], sum(row.width != 1 for row in body)
    is_set_apart = body[1:] and body[1].follows(first) and not first.follows(sample[-len(body) - 1])
    if split > len(body) / 2 and (is_set_apart or any(heads_figures(first, x) for x in body[1:4])):
        return False
    if sum(row.width == first.width for row in body) < len(body) * 3 / 4:
        return not (_looks_like_names(text, separator, first) and split > len(body) * 3 / 4)
    if body[1:] and _looks_like_names(text, separator, first):
        return False
    document.warn(
        "one column",
        f"Row {sample[0].number} may be a title, or the name of the only column. Put an empty row "
        f"below a title, or quotes around each value that holds {separator!r}.",
    )
    return True


def _looks_like_names(text: str, separator: str, row: Row) -> bool:
    """Neither like a sentence, with a space after each comma, nor like a decimal number."""
    cells = next(itertools.islice(_records(text, separator, lenient=True), row.number - 1, None))
    is_prose = separator in ",;" and all(cell.startswith(" ") for cell in cells[1:])
    return not is_prose and not (separator == "," and all(map(figure, row.cells.values())))


def _rows(text: str, separator: str, lenient: bool = False) -> Iterator[Row]:
    for number, cells in enumerate(_records(text, separator, lenient), 1):
        if filled := {at: value for at, cell in enumerate(cells) if (value := cell.strip())}:
            yield Row(number, filled, len(cells))


def _evenness(text: str, separator: str) -> tuple[float, float]:
    """The share of lines that it splits, and then the share that it splits into equally many."""
    sample = itertools.islice(_records(text, separator, lenient=True), 50)
    widths = collections.Counter(len(cells) for cells in sample if "".join(cells).strip())
    lines = widths.total() or 1
    del widths[1]
    return widths.total() / lines, max(widths.values(), default=0) / lines


def _records(text: str, separator: str, lenient: bool = False) -> Iterator[list[str]]:
    """With no `separator`, each record is one cell."""
    end = re.escape(separator or "\n")
    field = re.compile(rf'( *+"((?:[^"]++|"")*+)")?([^{end}\n]*+)({end}|\n|\Z)')
    cells: list[str] = []
    for found in field.finditer(text):
        quoted, inside, rest, stop = found.groups("")
        is_open = ("\n" in inside and rest.strip()) if quoted else rest.lstrip(" ").startswith('"')
        if is_open and not lenient:
            line = text.count("\n", 0, found.start()) + 1
            raise Unreadable(f'A quote opens in line {line} and is not closed. Write "" for one.')
        cells.append(quoted + rest if rest.strip() else inside.replace('""', '"'))
        if len(cells) > MAX_COLUMNS and not lenient:
            raise over_limit(f"{MAX_COLUMNS:,} columns")
        if stop != separator or not stop:
            yield cells
            cells = []
