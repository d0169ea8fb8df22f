"""Where a diagram's boxes, labels and arrows go: a layered drawing, after Sugiyama.

Nodes go into rows, so that every edge leads downwards but those that close a loop. An edge gets a
slot in each row that it passes, and its label takes one of these. Slots never overlap, an edge is
vertical inside a row, and it bends only in the empty gap between two rows. That is why no arrow can
run through a box or through another's label, whatever order the slots are in.

Long edges with a common end share their slots, so the usual large flows, in which every step can
lead to one handler or waits for one setup step, need no more slots than they have steps.
"""

from __future__ import annotations

import bisect
import enum
import graphlib
import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from crewai_py.flow.diagram import Diagram, Edge, Node

Point = tuple[float, float]
Size = tuple[float, float]

CORNER = 14
"""No arrow meets a box this near to its left or right end, which may be round or pointed."""
_MARGIN = 16
_BETWEEN_PORTS = 14
_BESIDE_BOX, _BESIDE_LINE = 14, 8
_LEAST_GAP, _MOST_GAP = 30, 150
_LOOP_REACH, _LOOP_HEIGHT = 22, 30
_SWEEPS = 8


class Link(enum.IntEnum):
    """What joins two slots in neighbouring rows. The higher, the more it should be vertical."""

    BOX_TO_WAY_BACK = 0
    BOX_TO_LONG_EDGE = 1
    BOX_TO_LAST_STEP = 2
    BOX_TO_NEXT_STEP = 3
    LABEL_TO_LINE = 4
    LINE_TO_LINE = 5


@dataclass(eq=False)
class Slot:
    """Room in a row for a box, a label or a passing line. `x` and `y` are its centre."""

    row: int
    width: float = 0
    height: float = 0
    is_box: bool = False
    loop_width: float = 0
    """Room on its right, for an edge to itself."""
    x: float = 0
    y: float = 0
    above: dict[Slot, Link] = field(default_factory=dict, repr=False)
    below: dict[Slot, Link] = field(default_factory=dict, repr=False)


@dataclass
class Trunk:
    """A box, and from there outwards the slots that the long edges at that box share."""

    slots: list[Slot]
    bends: list[tuple[Slot, Slot]] | None = None
    """The neighbours that are not in line. Found once, however many edges pass them."""


@dataclass(frozen=True)
class Route:
    """An edge follows a trunk up to `fork`, and goes through a slot of its own to the box `tip`."""

    trunk: Trunk
    fork: Slot
    own: Slot
    tip: Slot


@dataclass(frozen=True)
class Arrow:
    edge: Edge
    points: list[Point]
    """From the source's border to the target's."""
    label: Slot | None
    leads_back: bool


class Layout:
    def __init__(
        self, diagram: Diagram, node_size: Callable[[Node], Size], label_size: Callable[[str], Size]
    ) -> None:
        self._label_size = label_size
        edges = [edge for edge in diagram.edges if edge.source is not edge.target]
        loops = [edge for edge in diagram.edges if edge.source is edge.target]
        # The odd rows are for labels. Those that stay empty take no room.
        self.boxes = {
            node: Slot(2 * rank, *node_size(node), is_box=True)
            for node, rank in _ranks(diagram.nodes, edges).items()
        }
        for edge in loops:
            self.boxes[edge.source].loop_width = _LOOP_REACH + label_size(edge.label)[0]
        routes = self._routes(edges)
        for box in self.boxes.values():
            links = max(len(box.above), len(box.below))
            box.width = max(box.width, 2 * CORNER + _BETWEEN_PORTS * (links - 1))

        rows = _ordered_rows([self.boxes[node] for node in diagram.nodes])
        self.width = _place_across(rows)
        self._ports = {pair: x for box in self.boxes.values() for pair, x in _ports(box).items()}
        self._half_heights: dict[int, float] = {}
        self.height = self._place_down(rows)
        self.arrows = [*map(self._arrow, edges, routes), *map(self._loop, loops)]

    def _routes(self, edges: list[Edge]) -> list[Route]:
        """Makes the slots between the boxes, and links them all."""
        ends = [(self.boxes[edge.source], self.boxes[edge.target]) for edge in edges]
        long = [(source, target) for source, target in ends if abs(source.row - target.row) > 2]
        leaving, arriving = Counter(each for each, _ in long), Counter(each for _, each in long)
        leading_on = {source for source, target in ends if source.row < target.row}
        trunks: dict[tuple[Slot, bool, bool, int], Trunk] = {}
        routes = []
        for edge, (source, target) in zip(edges, ends, strict=True):
            # An edge shares slots at one end only, or a line could be followed to a wrong target.
            # Its own slot, with the label, is at the other end, and by choice near the router.
            fans_out = leaving[source] > max(arriving[target], 3)
            root, tip = (source, target) if fans_out else (target, source)
            step = 1 if root.row < tip.row else -1
            trunk = trunks.setdefault((root, fans_out, bool(edge.label), step), Trunk([root]))
            at_box = _link_at_box(source, target, target in leading_on)
            length = abs(tip.row - root.row) - 1
            while len(trunk.slots) < length:
                last = trunk.slots[-1]
                trunk.slots.append(Slot(last.row + step))
                _link(last, trunk.slots[-1], at_box if last is root else Link.LINE_TO_LINE)
            fork = trunk.slots[length - 1]
            own = Slot(tip.row - step, *self._label_size(edge.label))
            _link(fork, own, at_box if fork is root else Link.LABEL_TO_LINE)
            _link(own, tip, at_box)
            routes.append(Route(trunk, fork, own, tip))
        return routes

    def _place_down(self, rows: list[list[Slot]]) -> float:
        """A gap grows with the width that its lines cross, so that they stay apart."""
        y: float = _MARGIN
        for index, row in enumerate(rows):
            half = self._half_heights[index] = max(slot.height for slot in row) / 2
            for slot in row:
                slot.y = y + half
            y += 2 * half
            runs = [abs(self._x(a, b) - self._x(b, a)) for a in row for b in a.below]
            if runs:
                y += min(max(_LEAST_GAP, 14 + 3 * max(runs) ** 0.5), _MOST_GAP)
        return y + _MARGIN

    def _x(self, slot: Slot, towards: Slot) -> float:
        return self._ports.get((slot, towards), slot.x)

    def _bends(self, slots: Sequence[Slot]) -> list[tuple[Slot, Slot]]:
        return [(a, b) for a, b in itertools.pairwise(slots) if self._x(a, b) != self._x(b, a)]

    def _arrow(self, edge: Edge, route: Route) -> Arrow:
        trunk, root, tip = route.trunk, route.trunk.slots[0], route.tip
        step = 1 if root.row < tip.row else -1
        if trunk.bends is None:
            trunk.bends = self._bends(trunk.slots)
        passed = [(a, b) for a, b in trunk.bends if step * b.row <= step * route.fork.row]
        first = route.own if route.fork is root else trunk.slots[1]
        points = [(self._x(root, first), root.y + step * root.height / 2)]
        for one, other in passed + self._bends([route.fork, route.own, tip]):
            points.append((self._x(one, other), one.y + step * self._half_heights[one.row]))
            points.append((self._x(other, one), other.y - step * self._half_heights[other.row]))
        points.append((points[-1][0], tip.y - step * tip.height / 2))
        source, target = self.boxes[edge.source], self.boxes[edge.target]
        return Arrow(
            edge,
            points if root is source else points[::-1],
            route.own if edge.label else None,
            leads_back=target.row < source.row,
        )

    def _loop(self, edge: Edge) -> Arrow:
        """Out of the right side and in again. A step has at most one."""
        box, (width, height) = self.boxes[edge.source], self._label_size(edge.label)
        right = box.x + box.width / 2
        label = Slot(box.row, width, height, x=right + _LOOP_REACH + width / 2, y=box.y)
        side = right - CORNER / 2  # Where the router's slanted side is, at the loop's height.
        top, bottom = box.y - _LOOP_HEIGHT / 2, box.y + _LOOP_HEIGHT / 2
        points = [(side, bottom), (label.x, bottom), (label.x, top), (side, top)]
        return Arrow(edge, points, label, leads_back=True)


def _link(one: Slot, other: Slot, link: Link) -> None:
    upper, lower = (one, other) if one.row < other.row else (other, one)
    upper.below[lower] = lower.above[upper] = link


def _link_at_box(source: Slot, target: Slot, leads_on: bool) -> Link:
    if target.row < source.row:
        return Link.BOX_TO_WAY_BACK
    if target.row > source.row + 2:
        return Link.BOX_TO_LONG_EDGE
    return Link.BOX_TO_NEXT_STEP if leads_on else Link.BOX_TO_LAST_STEP


# Which row each node is in


def _ranks(nodes: list[Node], edges: list[Edge]) -> dict[Node, int]:
    """Each node is below all that lead to it, but for the edges that close a loop."""
    targets: defaultdict[Node, list[Node]] = defaultdict(list)
    for edge in edges:
        targets[edge.source].append(edge.target)
    roots = sorted(nodes, key=lambda node: not node.is_first)
    order = _postorder(roots, targets.__getitem__)[::-1]
    places = {node: place for place, node in enumerate(order)}
    lower: defaultdict[Node, list[Node]] = defaultdict(list)
    for edge in edges:
        one, other = sorted((edge.source, edge.target), key=places.__getitem__)
        lower[one].append(other)
    ranks = dict.fromkeys(nodes, 0)
    for node in order:
        for other in lower[node]:
            ranks[other] = max(ranks[other], ranks[node] + 1)
    for node in nodes:
        if node.kind == "missing":
            ranks[node] = ranks[lower[node][0]] - 1
    return ranks


def _postorder(roots: Iterable[Node], targets: Callable[[Node], list[Node]]) -> list[Node]:
    """Depth first, with no recursion, since a chain of steps may be longer than the stack."""
    done: list[Node] = []
    seen: set[Node] = set()
    path: list[Node] = []
    left = [iter(roots)]
    while left:
        if node := next((each for each in left[-1] if each not in seen), None):
            seen.add(node)
            path.append(node)
            left.append(iter(targets(node)))
        else:
            left.pop()
            done += path[-1:]
            del path[-1:]
    return done


# The order within each row


def _ordered_rows(boxes: list[Slot]) -> list[list[Slot]]:
    """Sorts each row by its neighbours' places, down and up in turn, and keeps the best try."""
    rows: list[list[Slot]] = [[] for _ in range(max((box.row + 1 for box in boxes), default=0))]
    seen: set[Slot] = set()
    stack = sorted(boxes, key=lambda box: box.row)[::-1]
    while stack:  # The first order is that of declaration, with the ways back on the right.
        if (slot := stack.pop()) not in seen:
            seen.add(slot)
            rows[slot.row].append(slot)
            back = [each for each, link in slot.below.items() if link is Link.BOX_TO_WAY_BACK]
            stack += [*slot.below, *back][::-1]
    best, fewest = list(rows), _crossings(rows)
    for sweep in range(_SWEEPS):
        if not fewest:
            break
        indexes = range(len(rows))[:: -1 if sweep % 2 else 1]
        for fixed, free in itertools.pairwise(indexes):
            rows[free] = _sorted_by(rows[fixed], rows[free], flips_ties=sweep % 4 > 1)
        if (crossings := _crossings(rows)) < fewest:
            best, fewest = list(rows), crossings
    return best


def _sorted_by(fixed: list[Slot], free: list[Slot], *, flips_ties: bool) -> list[Slot]:
    """A slot with no link to the fixed row keeps its place."""
    places = {slot: place for place, slot in enumerate(fixed)}
    means = {
        slot: statistics.fmean([places[each] for each in linked])
        for slot in free
        if (linked := slot.above if fixed[0].row < slot.row else slot.below)
    }
    moved = iter(sorted(reversed(means) if flips_ties else means, key=means.__getitem__))
    return [next(moved) if slot in means else slot for slot in free]


def _crossings(rows: list[list[Slot]]) -> int:
    count = 0
    for upper, lower in itertools.pairwise(rows):
        places = {slot: place for place, slot in enumerate(lower)}
        passed: list[int] = []
        for slot in upper:
            for place in sorted(places[each] for each in slot.below):
                count += len(passed) - bisect.bisect_right(passed, place)
                bisect.insort(passed, place)
    return count


# Positions from left to right, after Brandes and Köpf


def _place_across(rows: list[list[Slot]]) -> float:
    """Lines the slots up from each of the four corners, and takes the middle. Returns the width."""
    if not rows:
        return 2 * _MARGIN
    tries = [
        _packed([row[::sideways] for row in rows[::downwards]], sideways)
        for downwards, sideways in itertools.product((1, -1), repeat=2)
    ]
    narrowest = min(tries, key=lambda xs: max(xs.values()) - min(xs.values()))
    shifts = [
        edge(narrowest.values()) - edge(xs.values())
        for xs, edge in zip(tries, (min, max, min, max), strict=True)
    ]
    slots = [slot for row in rows for slot in row]
    for slot in slots:
        slot.x = round(
            statistics.median(xs[slot] + by for xs, by in zip(tries, shifts, strict=True))
        )
    left = min(slot.x - slot.width / 2 for slot in slots)
    for slot in slots:
        slot.x += _MARGIN - left
    return max(slot.x + slot.width / 2 + slot.loop_width for slot in slots) + _MARGIN


def _columns(rows: list[list[Slot]]) -> dict[Slot, Slot]:
    """For each slot, the first of those that it is to be in line with. No two columns cross."""
    heads = {slot: slot for row in rows for slot in row}
    for before, row in itertools.pairwise(rows):
        places = {slot: place for place, slot in enumerate(before)}
        wishes = []
        for index, slot in enumerate(row):
            links = slot.above if before[0].row < slot.row else slot.below
            if (best := max(links.values(), default=0)) > Link.BOX_TO_WAY_BACK:
                wanted = sorted(places[each] for each, link in links.items() if link == best)
                middle = wanted[(len(wanted) - 1) // 2 : len(wanted) // 2 + 1]
                wishes += [(-best, index, place) for place in middle]
        granted = [(-1, -1), (len(row), len(before))]
        for _, index, place in sorted(wishes):
            at = bisect.bisect(granted, (index, place))
            (left, left_place), (right, right_place) = granted[at - 1 : at + 1]
            if left < index < right and left_place < place < right_place:
                granted.insert(at, (index, place))
                heads[row[index]] = heads[before[place]]
    return heads


def _packed(rows: list[list[Slot]], sideways: int) -> dict[Slot, float]:
    """Pushes every column to the near side, and then back up against its next neighbour."""
    heads = _columns(rows)
    after: dict[Slot, list[tuple[Slot, float]]] = {head: [] for head in heads.values()}
    for row in rows:
        for one, other in itertools.pairwise(row):
            after[heads[one]].append((heads[other], _distance(*(one, other)[::sideways])))
    graph = {head: [other for other, _ in others] for head, others in after.items()}
    from_far_side = list(graphlib.TopologicalSorter(graph).static_order())
    xs = dict.fromkeys(after, 0.0)
    for head in reversed(from_far_side):
        for other, distance in after[head]:
            xs[other] = max(xs[other], xs[head] + distance)
    for head in from_far_side:
        xs[head] = min((xs[other] - distance for other, distance in after[head]), default=xs[head])
    return {slot: sideways * xs[head] for slot, head in heads.items()}


def _distance(left: Slot, right: Slot) -> float:
    """The least between the centres of two neighbours."""
    room = sum(_BESIDE_BOX if each.is_box else _BESIDE_LINE for each in (left, right))
    return (left.width + right.width) / 2 + left.loop_width + room


def _ports(box: Slot) -> dict[tuple[Slot, Slot], float]:
    """Where each link meets the box: as near to its neighbour as there is room for."""
    ports: dict[tuple[Slot, Slot], float] = {}
    reach = box.width / 2 - CORNER
    for side in (box.above, box.below):
        others = sorted(side, key=lambda other: other.x)
        xs = _spread([other.x for other in others], box.x - reach, box.x + reach)
        ports |= {(box, other): x for other, x in zip(others, xs, strict=True)}
    return ports


def _spread(wanted: Sequence[float], least: float, most: float) -> list[float]:
    """The slots of a row are further apart than ports, so only the bounds can move one."""
    last = len(wanted) - 1
    return [
        min(max(x, least + index * _BETWEEN_PORTS), most - (last - index) * _BETWEEN_PORTS)
        for index, x in enumerate(wanted)
    ]
