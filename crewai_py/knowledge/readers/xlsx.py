"""Excel workbooks. The cost follows the cells that hold something, however far apart they lie."""

from __future__ import annotations

import bisect
import contextlib
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element

from crewai_py.knowledge.document import MAX_CHARS, MAX_PIECES, Block, Document, over_limit
from crewai_py.knowledge.readers.delimited import MAX_COLUMNS
from crewai_py.knowledge.readers.grid import MAX_MERGED
from crewai_py.knowledge.readers.headers import Row, column_name
from crewai_py.knowledge.readers.number_formats import BUILT_IN, hides, shown
from crewai_py.knowledge.readers.office import Package, open_package
from crewai_py.knowledge.readers.sheets import sheet_blocks

_ESCAPED = re.compile(r"_x([0-9A-Fa-f]{4})_")


class Sheet(NamedTuple):
    rows: list[Row]
    left_out: dict[str, str]
    """For each of "rows", "columns" and "cells" of which it hides some, the first with a value."""


def read_xlsx(document: Document) -> Iterator[Block]:
    with open_workbook(document) as workbook:
        for title, is_visible in workbook.titles.items():
            name = f"sheet {title[:100]}"
            if not is_visible:
                document.warn(name, f"The {name} is hidden, and was left out. Unhide it to add it.")
                continue
            rows, left_out = workbook.sheet(title)
            for kind, first in left_out.items():
                said = f"The {name} has hidden {kind}, such as {first}, which were left out."
                document.warn(f"{name} {kind}", f"{said} Unhide them to add them.")
            yield from sheet_blocks(document, rows, name)


@contextlib.contextmanager
def open_workbook(document: Document) -> Iterator[Workbook]:
    with open_package(document.data, "xlsx") as package:
        _check_size(package)
    with open_package(document.data, "xlsx") as package:
        yield Workbook(package, document)


def _check_size(package: Package) -> None:
    """Rows that have only formatting do not count: a sheet can hold a million by accident."""
    rows = 0
    for part in package.related(package.main, "worksheet"):
        for piece in package.pieces(part):
            rows += sum(b"v>" in row or b"is>" in row for row in piece.split(b"row>")[:-1])
            if rows > MAX_PIECES:
                raise over_limit(f"{MAX_PIECES:,} rows")


class Workbook:
    def __init__(self, package: Package, document: Document) -> None:
        self._package, self._document = package, document
        [book] = package.elements(package.main, "workbook")
        sheets, links = book.findall("sheets/sheet"), package.links(package.main)
        self.titles = {x.attrib["name"]: x.get("state", "visible") == "visible" for x in sheets}
        """Those of its sheets, and whether each is visible."""
        self._parts = {x.attrib["name"]: links[x.attrib["id"]][1] for x in sheets}
        self._from_1904 = _is_on(book, "workbookPr", "date1904")
        # Libraries that cannot calculate set this, and some store 0 as every formula's result.
        self._uncalculated = _is_on(book, "calcPr", "fullCalcOnLoad")
        self._strings = [_string(each) for each in package.side_elements("sharedStrings", "si")]
        styles = Element("styles")
        styles.extend(list(package.side_elements("styles", "numFmts", "cellXfs")))
        codes = BUILT_IN | {
            int(each.attrib["numFmtId"]): each.get("formatCode", "")[:255]
            for each in styles.iter("numFmt")
        }
        self._formats = {
            str(at): codes.get(int(each.get("numFmtId", 0)), "")
            for at, each in enumerate(styles.iter("xf"))
        }
        self._chars = self._merged = 0

    def sheet(self, title: str, *, hidden: bool = False) -> Sheet:
        """With `hidden`, what it hides is read too."""
        grid: dict[int, dict[int, str]] = {}
        hiding, merges, number = _Hiding(), [], 0
        for element in self._package.elements(self._parts[title], "col", "row", "mergeCell"):
            if element.tag == "col":
                hiding.note_columns(element)
            elif element.tag == "mergeCell":
                merges.append(element.attrib["ref"])
            else:
                number, column = int(element.get("r", number + 1)), -1
                hiding.note_row(element, number)
                for cell in element.findall("c"):
                    column = _position(cell.attrib["r"])[1] if "r" in cell.attrib else column + 1
                    if not (text := self._value(cell).strip()):
                        continue
                    if not hidden and hides(self._format(cell), cell.get("t", "n") != "n"):
                        hiding.left_out.setdefault(
                            "cells", f"{column_name(column)} of row {number}"
                        )
                    else:
                        grid.setdefault(number, {})[column] = self._counted(text)
        merged = self._spread(grid, merges)  # First, since a merge may start in a hidden cell.
        rows = [Row(n, dict(sorted(grid[n].items())), merged=n in merged) for n in sorted(grid)]
        return Sheet(rows, {}) if hidden else Sheet(list(hiding.shown(rows)), hiding.left_out)

    def _format(self, cell: Element) -> str:
        return self._formats.get(cell.get("s", "0"), "")

    def _value(self, cell: Element) -> str:
        kind, value, formula = cell.get("t", "n"), cell.findtext("v") or "", cell.findtext("f")
        missing = (not value and kind != "str") or (value == "0" and self._uncalculated)
        if formula is not None and missing:
            self._document.warn(
                "formula",
                f"The formula in {cell.get('r', 'a cell')} has no stored result, so it is given as "
                "written. Recalculate the file in a spreadsheet program, and save it.",
            )
            return f"={formula}"
        if (inline := cell.find("is")) is not None:
            return _string(inline)
        if value and kind == "s":
            return self._strings[int(value)]
        if value and kind == "b":
            return "TRUE" if value in ("1", "true") else "FALSE"
        if value and kind == "n":
            return shown(value, self._format(cell), self._from_1904)
        return value.removesuffix("T00:00:00") if kind == "d" else _unescape(value)

    def _spread(self, grid: dict[int, dict[int, str]], merges: list[str]) -> set[int]:
        """A merged cell's value counts in each row and column that it covers, if that is in use.

        Returns the numbers of those rows.
        """
        merged = set()
        rows, columns = sorted(grid), sorted({at for cells in grid.values() for at in cells})
        for merge in merges:
            first, _, last = merge.partition(":")
            (top, left), (bottom, right) = _position(first), _position(last or first)
            if text := grid.get(top, {}).get(left):
                down, across = _between(rows, top, bottom), _between(columns, left, right)
                self._merged += len(down) * len(across)
                if self._merged > MAX_MERGED:
                    raise over_limit(f"{MAX_MERGED:,} merged cells")
                for at in down:
                    grid[rows[at]].update({columns[each]: self._counted(text) for each in across})
                    merged.add(rows[at])
        return merged

    def _counted(self, text: str) -> str:
        self._chars += len(text)
        if self._chars > MAX_CHARS:
            raise over_limit(f"{MAX_CHARS:,} characters of text")
        return text


class _Hiding:
    """The rows and columns that a sheet hides, by a filter, an outline or a size of nothing."""

    def __init__(self) -> None:
        self._rows: set[int] = set()
        self._columns = bytearray(MAX_COLUMNS)
        self.left_out: dict[str, str] = {}

    def note_row(self, row: Element, number: int) -> None:
        if _is_hidden(row, "ht"):
            self._rows.add(number)

    def note_columns(self, columns: Element) -> None:
        if _is_hidden(columns, "width"):
            span = slice(max(int(columns.attrib["min"]) - 1, 0), int(columns.attrib["max"]))
            self._columns[span] = b"\1" * len(self._columns[span])

    def shown(self, rows: list[Row]) -> Iterator[Row]:
        hidden_rows = sorted(self._rows)
        for row in rows:
            if row.number in self._rows:
                self.left_out.setdefault("rows", f"row {row.number}")
                continue
            for at in [at for at in row.cells if at < MAX_COLUMNS and self._columns[at]]:
                self.left_out.setdefault("columns", column_name(at))
                del row.cells[at]
            if row.cells:
                yield row._replace(hidden_above=bisect.bisect(hidden_rows, row.number))


def _is_hidden(element: Element, size: str) -> bool:
    return element.get("hidden") in ("1", "true") or float(element.get(size) or 1) == 0


def _between(ordered: list[int], low: int, high: int) -> range:
    return range(bisect.bisect_left(ordered, low), bisect.bisect_right(ordered, high))


def _position(reference: str) -> tuple[int, int]:
    """The row from 1 and the column from 0. A whole column, as in "A:A", has no row."""
    letters = reference.rstrip("0123456789")
    return int(reference[len(letters) :] or 0), _column(letters)


@functools.lru_cache(maxsize=1024)
def _column(letters: str) -> int:
    digits = (int(letter, 36) - 9 for letter in letters.replace("$", "")[:4])
    return max(functools.reduce(lambda total, digit: total * 26 + digit, digits, 0) - 1, 0)


def _is_on(book: Element, name: str, setting: str) -> bool:
    return any(each.get(setting) in ("1", "true") for each in book.findall(name))


def _string(item: Element) -> str:
    """Its runs, without the phonetic guide that Japanese text has beside them."""
    pieces = [item.findtext("t", "")]
    for run in item.findall("r"):
        raised = run.find("rPr/vertAlign[@val='superscript']") is not None
        text = run.findtext("t", "")
        pieces.append(f"^{text}" if raised and text[:1].isdigit() else text)
    return _unescape("".join(pieces))


def _unescape(text: str) -> str:
    return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), text).replace("\r\n", "\n")
