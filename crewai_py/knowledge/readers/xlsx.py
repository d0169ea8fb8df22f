"""Excel workbooks. The cost follows the cells that hold something, however far apart they lie."""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from crewai_py.knowledge.document import MAX_CHARS, MAX_PIECES, Block, Document, over_limit
from crewai_py.knowledge.readers.grid import MAX_MERGED
from crewai_py.knowledge.readers.number_formats import BUILT_IN, shown
from crewai_py.knowledge.readers.office import Package, open_package
from crewai_py.knowledge.readers.sheets import Row, read_rows

_ESCAPED = re.compile(r"_x([0-9A-Fa-f]{4})_")


def read_xlsx(document: Document) -> Iterator[Block]:
    with open_package(document.data, "xlsx") as package:
        _check_size(package)
    with open_package(document.data, "xlsx") as package:
        workbook = _Workbook(package, document)
        links = package.links(package.main)
        for sheet in workbook.sheets:
            name = f"sheet {sheet.attrib['name'][:100]}"
            if sheet.get("state", "visible") == "visible":
                yield from read_rows(document, workbook.rows(links[sheet.attrib["id"]][1]), name)
            else:
                document.warn(name, f"The {name} is hidden, and was left out. Unhide it to add it.")


def _check_size(package: Package) -> None:
    """Rows that have only formatting do not count: a sheet can hold a million by accident."""
    rows = 0
    for part in package.related(package.main, "worksheet"):
        for piece in package.pieces(part):
            rows += sum(b"v>" in row or b"is>" in row for row in piece.split(b"row>")[:-1])
            if rows > MAX_PIECES:
                raise over_limit(f"{MAX_PIECES:,} rows")


class _Workbook:
    def __init__(self, package: Package, document: Document) -> None:
        self._package, self._document = package, document
        [book] = package.elements(package.main, "workbook")
        self.sheets = book.findall("sheets/sheet")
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

    def rows(self, part: str) -> list[Row]:
        grid: dict[int, dict[int, str]] = {}
        merges, number = [], 0
        for element in self._package.elements(part, "row", "mergeCell"):
            if element.tag == "mergeCell":
                merges.append(element.attrib["ref"])
                continue
            number, column = int(element.get("r", number + 1)), -1
            for cell in element.findall("c"):
                column = _position(cell.attrib["r"])[1] if "r" in cell.attrib else column + 1
                if text := self._value(cell).strip():
                    grid.setdefault(number, {})[column] = self._counted(text)
        self._spread(grid, merges)
        return [Row(number, dict(sorted(grid[number].items()))) for number in sorted(grid)]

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
            return shown(value, self._formats.get(cell.get("s", "0"), ""), self._from_1904)
        return value.removesuffix("T00:00:00") if kind == "d" else _unescape(value)

    def _spread(self, grid: dict[int, dict[int, str]], merges: list[str]) -> None:
        """A merged cell's value counts in each row and column that it covers, if that is in use."""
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

    def _counted(self, text: str) -> str:
        self._chars += len(text)
        if self._chars > MAX_CHARS:
            raise over_limit(f"{MAX_CHARS:,} characters of text")
        return text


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
