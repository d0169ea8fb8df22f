"""A flow's diagram as one HTML file, which loads nothing and runs no script."""

from __future__ import annotations

import itertools
import os
import tempfile
import unicodedata
import webbrowser
from collections.abc import Iterator
from html import escape
from pathlib import Path

from crewai_py._util.checks import expect
from crewai_py._util.files import write_private
from crewai_py.errors import ConfigError
from crewai_py.flow.diagram import Diagram, Node
from crewai_py.flow.layout import CORNER, Arrow, Layout, Size, Slot

_CELL = 8
"""The width of a character, with a little to spare, in the page's 13-pixel monospaced font."""
_TIP = 8
"""The length of an arrow's head."""
_KEY = {
    "first": "Runs first",
    "router": "A router",
    "route": "A router's label",
    "back": "Leads back: a loop",
    "and": "Waits for all",
    "or": "Waits for any one",
    "end": "No step waits for this label",
    "unknown": "?: any of these routers may return the label",
    "missing": "No such step or label",
}
_STYLE = """
:root { color-scheme: light dark; --page: #fff; --ink: #1c2128; --line: #59636e; --step: #f1f4f8;
  --first: #d5f2dc; --router: #fdf0cd; --route: #8f5c00; --back: #0b5cc4; --bad: #c5202c }
@media screen and (prefers-color-scheme: dark) {
  :root { --page: #11151a; --ink: #e3e8ee; --line: #9aa5b1; --step: #222a33; --first: #17452a;
    --router: #4a3a10; --route: #e3b341; --back: #78b4ff; --bad: #ff7d78 } }
body { margin: 20px; background: var(--page); color: var(--ink); font: 14px system-ui, sans-serif }
h1 { font-size: 20px; margin: 0 }
ul { display: flex; flex-wrap: wrap; gap: 6px 20px; padding: 0; list-style: none }
li::before { content: ""; display: inline-block; width: 20px; height: 12px; margin-right: 6px;
  vertical-align: -2px; border: 1px solid var(--edge); border-radius: 4px; background: var(--fill) }
li.route::before, li.back::before { height: 0; vertical-align: 4px }
li.or::before, li.end::before { width: 12px; border-radius: 50% }
svg { display: block; margin: auto; max-width: 100%; height: auto }
:checked ~ svg { max-width: none }
text { font: 13px ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace; white-space: pre;
  text-anchor: middle; dominant-baseline: central; fill: var(--ink) }
g, li { --edge: var(--line); --fill: var(--step) }
.router, .unknown { --edge: var(--route); --fill: var(--router) } .first { --fill: var(--first) }
.and, .end { --fill: var(--line) } .and text { fill: var(--page) } .or { --fill: var(--page) }
.missing { --edge: var(--bad); --fill: var(--page); stroke-dasharray: 4 3 }
.route { --edge: var(--route) } .back { --edge: var(--back) }
.box { fill: var(--fill); stroke: var(--edge) } .first .box { stroke-width: 2.5 }
.arrow path { fill: none; stroke: var(--edge); stroke-width: 1.4 }
.arrow:hover path { stroke-width: 4 }
.arrow polygon, .arrow text { fill: var(--edge) }
.arrow rect { fill: var(--page); stroke: var(--edge); stroke-width: .6 }
"""


def plot(diagram: Diagram, filename: str | os.PathLike[str] | None, show: bool) -> Path:
    """Write the page, to a new temporary folder if there is no `filename`. Returns its path."""
    is_path = isinstance(filename, str | os.PathLike | None)
    expect(is_path, "plot(filename=)", "a file's path", filename)
    folder, name = (temporary_folder(), "") if filename is None else os.path.split(filename)
    if not name.lower().endswith((".html", ".htm")):
        name = f"{name or diagram.title}.html"
    path = Path(folder, name).expanduser().absolute()
    try:
        write_private(path, _page(diagram).encode(), mode=0o666)  # It holds only names.
    except OSError as error:
        raise ConfigError(f"Cannot save the picture to {path}: {error.strerror}.") from error
    if show:
        webbrowser.open(path.as_uri())
    return path


def temporary_folder() -> str:
    return tempfile.mkdtemp(prefix="crewai_flow_")


def _page(diagram: Diagram) -> str:
    layout = Layout(diagram, _node_size, _label_size)
    shown = {name for each in layout.boxes for name in _node_classes(each)}
    shown |= {_arrow_class(each) for each in layout.arrows}
    key = "".join(f'<li class="{name}">{text}</li>' for name, text in _KEY.items() if name in shown)
    width, height, title = _number(layout.width), _number(layout.height), escape(diagram.title)
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width,initial-scale=1">',
            f"<title>{title}</title><style>{_STYLE}</style>",
            f"<h1>{title}</h1><ul>{key}</ul>",
            '<input type="checkbox" id="full"> <label for="full">Full size</label>',
            f'<svg width="{width}" height="{height}" viewBox="0 0 {width} {height}">',
            *map(_arrow, layout.arrows),
            *itertools.starmap(_node, layout.boxes.items()),
            "</svg></html>\n",
        ]
    )


def _text_width(text: str) -> int:
    """Beyond Latin, Greek and Cyrillic the font may not be monospaced, so two cells are allowed."""
    drawn = (each for each in text if unicodedata.category(each) not in ("Mn", "Cf"))
    return _CELL * sum(1 if each < "\u0530" else 2 for each in drawn)


def _node_size(node: Node) -> Size:
    if node.kind == "end":
        return 2 * CORNER, 14
    if node.kind in ("and", "or", "unknown"):
        return 56, 24
    return _text_width(node.text) + 2 * CORNER + 16, 40


def _label_size(label: str) -> Size:
    return (_text_width(label) + 14, 20) if label else (0, 0)


def _node_classes(node: Node) -> list[str]:
    return [node.kind, "first"] if node.is_first else [node.kind]


def _arrow_class(arrow: Arrow) -> str:
    if arrow.leads_back:
        return "back"
    return "route" if arrow.edge.label else "plain"


def _node(node: Node, box: Slot) -> str:
    if node.kind == "end":
        shape = f'<circle class="box" cx="{_number(box.x)}" cy="{_number(box.y)}" r="7"/>'
    elif node.kind in ("router", "unknown"):
        shape = f'<polygon class="box" points="{_hexagon(box)}"/>'
    else:
        radius = {"and": 0, "or": box.height / 2}.get(node.kind, 6)
        shape = f'<rect class="box" {_rectangle(box, radius)}/>'
    return f'<g class="node {" ".join(_node_classes(node))}">{shape}{_text(node.text, box)}</g>'


def _hexagon(box: Slot) -> str:
    tip, corner, half = box.width / 2, box.width / 2 - CORNER + 4, box.height / 2
    right = [(corner, -half), (tip, 0), (corner, half)]
    corners = [*right, *((-x, -y) for x, y in right)]
    return " ".join(_point(box.x + x, box.y + y) for x, y in corners)


def _rectangle(slot: Slot, radius: float) -> str:
    x, y = _number(slot.x - slot.width / 2), _number(slot.y - slot.height / 2)
    return f'x="{x}" y="{y}" width="{slot.width:g}" height="{slot.height:g}" rx="{radius:g}"'


def _text(text: str, slot: Slot) -> str:
    return f'<text x="{_number(slot.x)}" y="{_number(slot.y)}">{escape(text)}</text>'


def _arrow(arrow: Arrow) -> str:
    edge, (x, y) = arrow.edge, arrow.points[-1]
    if edge.source is edge.target:
        line, (dx, dy) = _loop(arrow), (_TIP, 0)
    else:
        dx, dy = 0, _TIP if arrow.leads_back else -_TIP
        line = " ".join(_line(arrow, y + dy))
    head = [(x, y), (x + dx + dy / 2, y + dy + dx / 2), (x + dx - dy / 2, y + dy - dx / 2)]
    parts = [
        f"<title>{escape(edge.source.text)} → {escape(edge.target.text or 'the end')}</title>",
        f'<path d="{line}"/>',
        f'<polygon points="{" ".join(itertools.starmap(_point, head))}"/>',
    ]
    if arrow.label:
        parts += [f"<rect {_rectangle(arrow.label, 10)}/>", _text(edge.label, arrow.label)]
    return f'<g class="arrow {_arrow_class(arrow)}">{"".join(parts)}</g>'


def _line(arrow: Arrow, last_y: float) -> Iterator[str]:
    """Straight within the rows, and an S across each gap. It stops at `last_y`, for the head."""
    clip = max if arrow.leads_back else min
    points = [(x, clip(y, last_y)) for x, y in arrow.points]
    yield f"M{_point(*points[0])}"
    for (x1, y1), (x2, y2) in itertools.pairwise(points):
        middle = (y1 + y2) / 2
        if x1 != x2:
            yield f"C{_point(x1, middle)} {_point(x2, middle)} {_point(x2, y2)}"
        elif y1 != y2:
            yield f"L{_point(x2, y2)}"


def _loop(arrow: Arrow) -> str:
    (side, bottom), (far, _), (_, top), _ = arrow.points
    middle, bend = (top + bottom) / 2, far - 10
    return (
        f"M{_point(side, bottom)} L{_point(bend, bottom)} "
        f"C{_point(far, bottom)} {_point(far, bottom)} {_point(far, middle)} "
        f"C{_point(far, top)} {_point(far, top)} {_point(bend, top)} L{_point(side + _TIP, top)}"
    )


def _point(x: float, y: float) -> str:
    return f"{_number(x)},{_number(y)}"


def _number(value: float) -> str:
    return f"{value:.1f}".removesuffix(".0")
