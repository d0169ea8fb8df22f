"""CSV and TSV. The `csv` module reads on past a quote left open, and its size limit is global."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterator

from crewai_py.knowledge.document import Block, Document, Unreadable, over_limit
from crewai_py.knowledge.readers.sheets import Row, read_rows

MAX_COLUMNS = 16_384

_SEPARATORS = "\t;,|"  # The earlier wins a tie: a comma may be a decimal one.
_DECLARED = re.compile(r'"?sep=([^\w\n"])"?[,;\t]*\n', re.IGNORECASE)  # Excel's convention.


def read_csv(document: Document) -> Iterator[Block]:
    text = document.unfenced
    if declared := _DECLARED.match(text):
        text, separator = text[declared.end() :], declared[1]
    else:
        separator = max(_SEPARATORS, key=lambda each: _evenness(text[: 2**18], each))
    rows = [
        Row(number, {at: text for at, cell in enumerate(cells) if (text := cell.strip())})
        for number, cells in enumerate(_records(text, separator), 1)
    ]
    return read_rows(document, rows)


def _evenness(text: str, separator: str) -> tuple[float, float]:
    """The share of lines that it splits, and then the share that it splits into equally many."""
    sample = itertools.islice(_records(text, separator, lenient=True), 50)
    widths = collections.Counter(len(cells) for cells in sample if "".join(cells).strip())
    lines = widths.total() or 1
    del widths[1]
    return widths.total() / lines, max(widths.values(), default=0) / lines


def _records(text: str, separator: str, lenient: bool = False) -> Iterator[list[str]]:
    end = re.escape(separator)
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
        if stop != separator:
            yield cells
            cells = []
