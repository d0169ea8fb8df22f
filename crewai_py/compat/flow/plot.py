"""A flow's steps as a drawing in an HTML file."""

from __future__ import annotations

import html
import tempfile
from collections import Counter
from pathlib import Path

from crewai_py.compat.flow.graph import NEVER, first_steps
from crewai_py.flow.graph import labels_of, marks_of

_Link = tuple[str, str, str]
"""From a step to a step, with the label if a router's leads there."""

_COLUMN, _ROW, _WIDTH, _HEIGHT = 320, 110, 260, 40
_PAGE = """<!doctype html>
<meta charset="utf-8">
<title>{title}</title>
<style>
  text {{ font: 13px sans-serif; text-anchor: middle }}
  rect {{ fill: #eef; stroke: #446 }} .router {{ fill: #ffd }} .start {{ fill: #dfd }}
  path {{ fill: none; stroke: #446; marker-end: url(#tip) }}
</style>
<svg width="{width}" height="{height}">
<marker id="tip" refX="8" refY="4" markerWidth="8" markerHeight="8" orient="auto">
<polygon points="0,0 8,4 0,8"/></marker>
{shapes}
</svg>
"""


def plot(flow: type, filename: str, show: bool) -> str:
    """Draw the flow as one HTML file, which loads nothing from anywhere."""
    name = f"{Path(filename).name.removesuffix('.html')}.html"
    path = Path(tempfile.mkdtemp(prefix="crewai_flow_"), name)
    path.write_text(_page(flow), encoding="utf-8")
    if show:
        import webbrowser

        webbrowser.open(path.as_uri())
    return str(path)


def _page(flow: type) -> str:
    marks, links = marks_of(flow), _links(flow)
    places = _places(first_steps(marks), list(marks), links)
    shapes = [_arrow(places[source], places[target], label) for source, target, label in links]
    for name, (x, y) in places.items():
        kind = "start" if marks[name].starts else "step"
        if marks[name].routes:
            kind = "router"
        size = f'width="{_WIDTH}" height="{_HEIGHT}" rx="8"'
        shapes.append(f'<rect class="{kind}" x="{x - _WIDTH // 2}" y="{y}" {size}/>')
        shapes.append(f'<text x="{x}" y="{y + 25}">{html.escape(name)}</text>')
    return _PAGE.format(
        title=html.escape(flow.__name__),
        width=max((x for x, _ in places.values()), default=0) + _COLUMN,
        height=max((y for _, y in places.values()), default=0) + _ROW,
        shapes="\n".join(shapes),
    )


def _links(flow: type) -> list[_Link]:
    marks = marks_of(flow)
    routers = {name: labels_of(getattr(flow, name)) for name in marks if marks[name].routes}
    links: list[_Link] = []
    for name, mark in marks.items():
        for leaf in mark.trigger.leaves() if mark.trigger else ():
            if leaf.name in marks and leaf.name != name:
                links.append((leaf.name, name, ""))
            elif leaf.name != NEVER:
                able = [r for r, labels in routers.items() if labels is None or leaf.name in labels]
                links += [(router, name, leaf.name) for router in able]
    return links


def _places(first: list[str], steps: list[str], links: list[_Link]) -> dict[str, tuple[int, int]]:
    """The middle of each box's top edge. A step is one row below the first that leads to it."""
    rows = dict.fromkeys(first, 0)
    for name in (queue := [*first]):
        reached = {target for source, target, _ in links if source == name} - rows.keys()
        rows |= dict.fromkeys(reached, rows[name] + 1)
        queue.extend(sorted(reached))
    filled: Counter[int] = Counter()
    places = {}
    for name in steps:
        row = rows.get(name, 0)
        places[name] = (filled[row] * _COLUMN + _COLUMN // 2, row * _ROW + 20)
        filled[row] += 1
    return places


def _arrow(source: tuple[int, int], target: tuple[int, int], label: str) -> str:
    (x1, y1), (x2, y2) = source, target
    if y2 > y1:
        y1, bend = y1 + _HEIGHT, 0
    else:  # Back up, around the right side.
        x1, x2, y1, y2, bend = x1 + _WIDTH // 2, x2 + _WIDTH // 2, y1 + 30, y2 + 10, 80
    x, y = (x1 + x2) // 2 + bend, (y1 + y2) // 2
    text = f'<text x="{x}" y="{y}">{html.escape(label)}</text>' if label else ""
    return f'<path d="M{x1} {y1} Q{x} {y} {x2} {y2}"/>{text}'
