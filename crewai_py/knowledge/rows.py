"""The rows of a CSV file or a workbook as dicts, for a batch.

They come from the readers of `Knowledge`. What is a warning there is an error here, since a batch
acts on every row.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import os
import re
from pathlib import Path

from crewai_py._util.checks import (
    expect,
    expect_count,
    expect_flag,
    expect_text,
    strict_keywords,
    suggestion,
)
from crewai_py.errors import ConfigError
from crewai_py.knowledge.document import (
    MAX_BYTES,
    RawDocument,
    Unreadable,
    clean,
    expect_encoding,
    over_limit,
    read_file,
)
from crewai_py.knowledge.excel import Sheet, Workbook, open_workbook
from crewai_py.knowledge.tables import (
    Table,
    TableRow,
    column_name,
    csv_rows,
    figure,
    find_tables,
    is_data,
    table_at,
)

_WORKBOOKS = (".xlsx", ".xlsm")
_TEXTS = (".csv", ".tsv", ".txt", "")
_MAX_CELLS = 50_000_000
_TOTAL = re.compile(
    r"(grand |sub-?)?totals?:?|sum(me)?:?|gesamt:?|totale:?|合[计計]", re.IGNORECASE
)
_COMMENT = re.compile("#.*:")


@strict_keywords
def read_rows(
    path: str | os.PathLike[str],
    *,
    sheet: str | None = None,
    header: int | None = None,
    hidden: bool | None = None,
    encoding: str | None = None,
    max_bytes: int = MAX_BYTES,
) -> list[dict[str, str]]:
    """A dict for each row of a CSV file or a workbook, from its columns' names to their text.

    A file that reads two ways is a `ConfigError`. `sheet` names one of several sheets, `header` is
    the number of the row with the names, and `hidden` says whether to read what a workbook hides.
    """
    expect(isinstance(path, str | os.PathLike), "read_rows()", "a path", path)
    expect_text(sheet, "read_rows(sheet=)")
    expect_count(1 if header is None else header, "read_rows(header=)", least=1)
    expect_flag(hidden, "read_rows(hidden=)", optional=True)
    expect_encoding(encoding, "read_rows(encoding=)")
    expect_count(max_bytes, "read_rows(max_bytes=)", least=1)
    file = Path(path).expanduser()
    try:
        if (suffix := file.suffix.lower()) not in _WORKBOOKS + _TEXTS:
            raise Unreadable(f"Rows cannot be read from {suffix} files. Save it as xlsx or CSV.")
        document = RawDocument(read_file(file, max_bytes), encoding=encoding)
        if suffix in _WORKBOOKS:
            rows = _sheet_rows(document, sheet, hidden)
        else:
            rows = csv_rows(document, header)
        for warning in document.warnings.values():
            raise Unreadable(warning)
        if not rows:
            raise Unreadable("It is empty. Save it again, with a header and the rows.")
        table = _table(rows, header)
        return _dicts(table, _records(table, is_sure=bool(header)))
    except Unreadable as error:
        raise ConfigError(f"Cannot read the rows of {file.name}. {error}") from error.__cause__


def _sheet_rows(document: RawDocument, title: str | None, hidden: bool | None) -> list[TableRow]:
    with open_workbook(document) as workbook:
        rows, left_out = _chosen_sheet(workbook, title, bool(hidden))
    if hidden is None and "rows" in left_out:
        raise Unreadable(
            f"It has hidden or filtered rows, such as {left_out['rows']}. Pass hidden=False to "
            "leave them out, or hidden=True to read them."
        )
    return rows


def _chosen_sheet(workbook: Workbook, title: str | None, hidden: bool) -> Sheet:
    if title is not None:
        if title not in workbook.titles:
            raise Unreadable(
                f"It has no sheet {title!r}. {suggestion(title, list(workbook.titles))}"
            )
        return workbook.sheet(title, hidden=hidden)
    visible = [title for title, is_visible in workbook.titles.items() if is_visible]
    sheets = {title: workbook.sheet(title, hidden=hidden) for title in visible}
    filled = [title for title in visible if any(sheets[title])]
    if filled[1:]:
        longest = max(filled, key=lambda title: len(sheets[title].rows))
        raise Unreadable(f"It has the sheets {filled}. Name one, as in sheet={longest!r}.")
    return sheets[filled[0]] if filled else Sheet([], {})


def _table(rows: list[TableRow], header: int | None) -> Table:
    if header:
        start = next((at for at, row in enumerate(rows) if row.number == header), None)
        if start is None:
            raise Unreadable(f"Row {header} is empty. Give header= the row with the names.")
        table = table_at(rows, start, start + 1)
    elif len({at for row in rows for at in row.cells}) == 1:
        return _one_column(rows)
    else:
        *tables, last = find_tables(rows)
        # A title in several cells looks like a table with no rows.
        table, *others = [each for each in tables if each.data or each.captions[1:]] + [last]
        for other in others:
            raise Unreadable(
                f"Row {(other.captions + other.header)[0].number} seems to start another table. "
                "Move that to a file of its own, or pass header= if all is one table."
            )
        if not (table.names or table.doubts):
            raise Unreadable("No row looks like a header. Add one, or give its number as header=.")
    for row, doubt in table.doubts:
        hint = "" if header else " To say which row has the names, pass header=."
        raise Unreadable(f"Row {row.number} {doubt}{hint}")
    return table


def _one_column(rows: list[TableRow]) -> Table:
    rows = list(itertools.dropwhile(lambda row: _COMMENT.match(row.cells.get(0, "")), rows)) or rows
    if is_data(rows[0], rows[1:50]):
        raise Unreadable(f"Row {rows[0].number} looks like data. Add the column's name above it.")
    if rows[2:] and rows[2].follows(rows[1]) and not rows[1].follows(rows[0]):
        raise Unreadable(
            f"Row {rows[0].number} may be a title, or the name of the only column. "
            f"Pass header={rows[1].number} or header={rows[0].number}."
        )
    return table_at(rows, 0, 1)


def _records(table: Table, is_sure: bool) -> list[TableRow]:
    """Without its totals. `is_sure` says that any other row below the header is data."""
    part: list[TableRow] = []  # Those since the last subtotal.
    kept: list[TableRow] = []
    for above, row in itertools.pairwise([table.header[-1], *table.data]):
        words = [text for text in row.cells.values() if not figure(text)]
        is_total = len(words) == 1 and len(row.cells) > 1 and _TOTAL.fullmatch(words[0])
        if is_total and (_adds_up(row, part) or (row is table.data[-1] and _adds_up(row, kept))):
            part = []
            continue
        is_apart = not row.follows(above) or (row.width == 1 and len(table.names) > 2)
        is_note = words and is_apart and len(row.cells) == 1 and len(table.names) > 1
        if (is_total or is_note) and not is_sure:
            raise Unreadable(
                f"Row {row.number} may be a {'total' if is_total else 'note'} and not data. Remove "
                f"it, or pass header={table.header[-1].number} to read it as data."
            )
        if is_total:
            part = []  # Or each such row would add them all up again.
        part.append(row)
        kept.append(row)
    return kept


def _adds_up(total: TableRow, rows: list[TableRow]) -> bool:
    """Whether one of its figures is the sum of those above it, with a point or a decimal comma."""
    for at, point in itertools.product(total.cells, ".,"):
        with contextlib.suppress(ValueError):
            texts = (row.cells.get(at, "0") for row in [total, *rows])
            stated, *parts = (_amount(text, point) for text in texts)
            if parts[1:] and stated and math.isclose(stated, sum(parts), abs_tol=0.005):
                return True
    return False


def _amount(text: str, point: str) -> float:
    return float(re.sub(rf"[^-\d{point}]", "", text).replace(",", "."))


def _dicts(table: Table, rows: list[TableRow]) -> list[dict[str, str]]:
    # A group's name or a unit is added to the names only where they need it to differ.
    whole = (x.cells for x in table.header if len(set(x.cells.values())) == len(table.names))
    given = next(whole, table.names)
    columns = sorted({*given, *(at for row in rows for at in row.cells)})
    names = {at: " ".join(clean(given.get(at) or column_name(at)).split()) for at in columns}
    for name, count in collections.Counter(names.values()).items():
        if count > 1:
            raise Unreadable(f"{count} columns are named {name!r}. Give each a name of its own.")
    if len(columns) * len(rows) > _MAX_CELLS:
        raise over_limit(f"{_MAX_CELLS:,} cells, with or without text")
    return [{name: clean(row.cells.get(at, "")) for at, name in names.items()} for row in rows]
