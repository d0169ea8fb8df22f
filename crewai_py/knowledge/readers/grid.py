"""A table inside a document, as lines with `|` between the cells."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from crewai_py.knowledge.document import over_limit

MAX_MERGED = 1_000_000
_MAX_REPEATED = 200


class Cell(NamedTuple):
    text: str | None
    """None continues the cell above, which is how Word merges."""
    across: int = 1
    down: int = 1


def grid_lines(rows: Iterable[Iterable[Cell]]) -> Iterator[tuple[str, str]]:
    """Each row, and the header above it. A merged cell is repeated, so that columns line up."""
    header: list[str] = []
    is_header = True
    for cells in _spread(rows):
        if not any(cells):
            continue
        is_title = len(cells) > 1 and len(set(cells)) == 1 and not header
        line = cells[0] if is_title else " | ".join(cells)
        yield line, "" if is_header else " / ".join(header)
        if is_header and not is_title:
            header.append(line[:1000])
            # Names that span columns are those of groups, and the columns' own come next.
            is_header = len(header) < 3 and any(a and a == b for a, b in itertools.pairwise(cells))


def _spread(rows: Iterable[Iterable[Cell]]) -> Iterator[list[str]]:
    above: list[tuple[str, int]] = []  # Each column's text, and how many more rows it covers.
    room = MAX_MERGED
    for row in rows:
        here: list[tuple[str, int]] = []
        for text, across, down in itertools.chain(row, [Cell("", 0)]):
            while len(here) < len(above) and (over := above[len(here)])[1]:
                here.append((over[0][:_MAX_REPEATED], over[1] - 1))
                room -= 1
            if (room := room - max(across - 1, 0)) < 0:
                raise over_limit(f"{MAX_MERGED:,} merged cells")
            if text is None:
                text = above[len(here)][0][:_MAX_REPEATED] if len(here) < len(above) else ""
            here += [(text[: _MAX_REPEATED if i else None], down - 1) for i in range(across)]
        yield [text for text, _ in here]
        above = here
