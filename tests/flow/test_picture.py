"""`plot()` and `mermaid()`. The geometry is read back from the page, as a browser would draw it."""

import enum
import itertools
import random
import re
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import pytest

from crewai_py import ConfigError, Flow
from crewai_py.evals import Case, evaluate
from crewai_py.flow import and_, listen, or_, router, start
from tests.support.browser import chromium
from tests.support.counting import lines_run
from tests.support.pictures import arrows, flow_of

REVIEW = flow_of(
    ("draft", None),
    ("review", or_("draft", "revise"), "needs_work", "approved"),
    ("revise", "needs_work"),
    ("publish", "approved"),
)
SHAPES = {
    "a loop": (
        REVIEW,
        "draft>or revise>or or>review review>needs_work>revise review>approved>publish",
    ),
    "two labels into one or_": (
        flow_of(("load", None), ("check", "load", "bad", "late"), ("tell", or_("bad", "late"))),
        "load>check check>bad>or check>late>or or>tell",
    ),
    "or_ in and_": (
        flow_of(("a", None), ("b", None), ("c", None), ("d", and_("a", or_("b", "c")))),
        "a>and b>or c>or or>and and>d",
    ),
    "and_ in or_": (
        flow_of(("a", None), ("b", None), ("c", None), ("d", or_("a", or_(and_("b", "c"))))),
        "a>or b>and c>and and>or or>d",
    ),
    "a loop of one step, and a label that ends": (
        flow_of(("poll", "wait", "wait", "ready", "gone"), ("fetch", "ready")),
        "poll>wait>poll poll>ready>fetch poll>gone>",
    ),
    "a label of two routers in and_": (
        flow_of(("a", None), ("x", "a", "ok"), ("y", "a", "ok"), ("z", and_("a", "ok"))),
        "a>x a>y a>and x>ok>or y>ok>or or>and and>z",
    ),
    "a step named after its label": (
        flow_of(("a", None), ("pick", "a", "pay"), ("pay", "pay"), ("log", "pay")),
        "a>pick pick>pay>pay pick>pay>log",
    ),
    "one step": (flow_of(("only", None)), ""),
}
ODD_TEXTS = [
    'say "hi"] --> x',
    "end",
    "</text><script>alert(1)</script> &amp;",
    "承認する",
    "موافق",
    "1. _one_ *two* `three`",
    "direction TB",
    "#35; $$x$$ %%{init}%%",
    " two  spaces",
]
ODD = flow_of(("开始", None), ("graph", "开始", *ODD_TEXTS), ("class", or_(*ODD_TEXTS)))


@dataclass
class Box:
    text: str
    left: float
    top: float
    right: float
    bottom: float

    def holds(self, point, margin=0.0):
        x, y = point
        return (
            self.left - margin < x < self.right + margin
            and self.top - margin < y < self.bottom + margin
        )

    def overlaps(self, other):
        is_beside = self.right <= other.left or other.right <= self.left
        return not (is_beside or self.bottom <= other.top or other.bottom <= self.top)


def points_in(text):
    return [tuple(map(float, pair.split(","))) for pair in text.split()]


def box_of(shape, text):
    if shape.tag == "polygon":
        xs, ys = zip(*points_in(shape.get("points")), strict=True)
        return Box(text, min(xs), min(ys), max(xs), max(ys))
    if shape.tag == "circle":
        x, y, r = (float(shape.get(name)) for name in ("cx", "cy", "r"))
        return Box(text, x - r, y - r, x + r, y + r)
    x, y, width, height = (float(shape.get(name)) for name in ("x", "y", "width", "height"))
    return Box(text, x, y, x + width, y + height)


def along(path):
    """Points on a path of lines and Bézier curves, near enough that no label fits between two."""
    points = []
    for given in re.findall(r"[MLC]([^MLC]+)", path):
        controls = points[-1:] + points_in(given)
        count = int(max(abs(a - b) for a, b in zip(controls[0], controls[-1], strict=True)) / 8) + 1
        for t in (step / count for step in range(1, count + 1)):
            level = [complex(*each) for each in controls]
            while len(level) > 1:
                level = [a + (b - a) * t for a, b in itertools.pairwise(level)]
            points.append((level[0].real, level[0].imag))
    return points


def drawn_arrows(path):
    """The source, label and target that the eye finds for each arrow. Fails if any is unclear."""
    page = path.read_text(encoding="utf-8")
    svg = ElementTree.fromstring(page[page.index("<svg") : page.index("</html>")])
    sheet = Box("", 0, 0, float(svg.get("width")), float(svg.get("height")))
    boxes = [box_of(g[0], g.findtext("text")) for g in svg if "node" in g.get("class")]
    lines = [g for g in svg if "arrow" in g.get("class")]
    labels = {g: box_of(g.find("rect"), g.findtext("text")) for g in lines if g.findtext("text")}
    everything = [*boxes, *labels.values()]
    assert [(a, b) for a, b in itertools.combinations(everything, 2) if a.overlaps(b)] == []
    assert all(sheet.holds((b.left, b.top)) and sheet.holds((b.right, b.bottom)) for b in boxes)
    found = set()
    for line in lines:
        points, label = along(line.find("path").get("d")), labels.get(line)
        tip = points_in(line.find("polygon").get("points"))[0]
        [source] = [box for box in boxes if box.holds(points[0], 0.5)]
        [target] = [box for box in boxes if box.holds(tip, 0.5)]
        near = [b for b in everything if not (b is source is target)]  # A loop starts on a slant.
        crossed = [box for box in near if any(box.holds(each, -0.5) for each in points)]
        assert crossed == ([label] if label else [])
        assert all(map(sheet.holds, points))
        found.add((source.text, label.text if label else "", target.text))
    return found


@pytest.mark.parametrize("name", SHAPES)
def test_both_pictures_have_each_label_on_its_own_arrow(name, tmp_path):
    flow, written = SHAPES[name]
    parts = [each.split(">") for each in written.split()]
    wanted = {(source, "".join(label), target) for source, *label, target in parts}
    assert arrows(flow) == wanted
    assert drawn_arrows(flow.plot(tmp_path / "flow")) == wanted


def random_flow(seed, most):
    """A step waits for earlier ones, and perhaps also for a label of any router."""
    chance = random.Random(seed)
    names = [f"s{n}" + "x" * chance.choice([0, 0, 5, 30]) for n in range(chance.randint(2, most))]
    words = [f"l{n}" + "語" * chance.choice([0, 0, 9]) for n in range(len(names) + 2)]
    labels = {
        n: chance.sample(words, chance.randint(1, 3)) for n in names[1:] if chance.random() < 0.4
    }
    every_label = [label for each in labels.values() for label in each]
    steps, earlier = [], []

    def trigger(depth):
        if depth and chance.random() < 0.35:
            parts = [trigger(depth - 1) for _ in range(chance.randint(1, 4))]
            return chance.choice([and_, or_])(*parts)
        return chance.choice(chance.choice([earlier, earlier[-2:], earlier[:1]]))

    for name in names:
        is_first = not steps or (name not in labels and chance.random() < 0.1)
        condition = None if is_first else trigger(2)
        if condition and every_label and chance.random() < 0.3:
            condition = or_(condition, chance.choice(every_label))
        steps.append((name, condition, *labels.get(name, ())))
        earlier += [name, *labels.get(name, ())]
    return flow_of(*steps)


@pytest.mark.parametrize(
    ("seeds", "most"), [(range(12), 8), pytest.param(range(12, 90), 22, marks=pytest.mark.slow)]
)
def test_nothing_overlaps_and_no_arrow_runs_through_a_box(seeds, most, tmp_path):
    for seed in seeds:
        flow = random_flow(seed, most)
        assert drawn_arrows(flow.plot(tmp_path / f"seed-{seed}")) == arrows(flow), seed


class Route(enum.Enum):
    LEFT = "left"
    RIGHT = "right"


UP = "up"


def test_a_router_whose_labels_cannot_be_read_gets_those_that_its_code_mentions():
    class Open(Flow):
        @start()
        def draft(self): ...

        @router("draft")
        def first(self):
            return Route.LEFT if self.state["draft"] else UP

        @router("left")
        def second(self):
            return {1: "right"}.get(self.state["n"], self.state["other"])

        @listen(or_("right", "up", "down"))
        def last(self): ...

    assert arrows(Open) == {
        ("draft", "", "first"),
        ("first", "left", "second"),
        ("first", "up", "or"),
        ("second", "right", "or"),
        ("first", "", "?"),
        ("second", "", "?"),
        ("?", "down", "or"),
        ("or", "", "last"),
    }


def test_the_mermaid_text_has_a_shape_for_each_kind_and_numbers_for_its_own_syntax():
    labels = ('say "hi"] --> x', "direction TB", "too_long", "_承認_")
    flow = flow_of(("end", None), ("sort", "end", *labels), ("z", and_("end", or_(*labels[:3]))))
    assert flow.mermaid().splitlines() == [
        "flowchart TD",
        '    s0(["end"])',
        '    s1{"sort"}',
        '    s2["z"]',
        '    s3[\\"and"/]',
        '    s4(("or"))',
        '    s5((("#32;")))',
        "    s0 --> s1",
        "    s3 --> s2",
        "    s0 --> s3",
        "    s4 --> s3",
        '    s1 -. "say#32;#34;hi#34;#93;#32;#45;#45;#62;#32;x" .-> s4',
        '    s1 -. "direction#32;TB" .-> s4',
        '    s1 -. "too_long" .-> s4',
        '    s1 -. "#95;承認#95;" .-> s5',
        "    style s0 stroke-width:3px",
    ]


def test_names_and_labels_stay_text(tmp_path):
    wanted = {("graph", text, "or") for text in ODD_TEXTS}
    assert drawn_arrows(ODD.plot(tmp_path / "odd")) == arrows(ODD) > wanted
    unprintable = flow_of(("a", None), ("b", "a", "x\ny\0\ud800"))
    assert ("b", r"x\ny\x00\ud800", "") in drawn_arrows(unprintable.plot(tmp_path / "odd"))


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ("name", "name.html"),
        ("new/dir/name", "new/dir/name.html"),
        ("dir/v1.2", "dir/v1.2.html"),
        (Path("dir/name.HTML"), "dir/name.HTML"),
        ("dir/", "dir/Drawn.html"),
    ],
)
def test_plot_writes_where_it_is_told_and_opens_nothing(given, written, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("webbrowser.open", pytest.fail)
    assert REVIEW().plot(given) == tmp_path / written
    assert [each for each in tmp_path.rglob("*") if each.is_file()] == [tmp_path / written]


def test_plot_with_no_name_opens_a_temporary_file(tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr("webbrowser.open", opened.append)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    path, _, named = REVIEW.plot(), REVIEW.plot(show=False), REVIEW.plot(tmp_path / "a", show=True)
    assert opened == [path.as_uri(), named.as_uri()]
    assert path.parent.parent == tmp_path and path.is_file()


def test_a_path_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"Cannot save the picture to .*name\.html"):
        REVIEW.plot(tmp_path / "file" / "name")
    with pytest.raises(ConfigError, match="a file's path"):
        REVIEW.plot(True)


def test_a_flow_may_keep_data_of_its_own_under_the_name_plot():
    class Story(Flow):
        @start()
        def write(self):
            self.plot.append("twist")
            lengths.append(len(self.plot))

    story, lengths = Story(), []
    story.plot = []
    evaluate(story, [Case({}, expected="")], repeat=2)
    assert lengths == [1, 1]


LARGE = {
    "chain": lambda count: [(f"s{n + 1}", f"s{n}") for n in range(count)],
    "fan": lambda count: [
        *((f"s{n + 1}", "s0") for n in range(count)),
        ("join", and_(*(f"s{n + 1}" for n in range(count)))),
    ],
    "one handler": lambda count: [
        *((f"r{n}", f"s{n}", f"s{n + 1}", "error") for n in range(count)),
        ("handle", "error"),
    ],
    "one setup": lambda count: [(f"s{n + 1}", and_("s0", f"s{n}")) for n in range(count)],
}


@pytest.mark.slow
@pytest.mark.parametrize("shape", LARGE)
def test_the_usual_large_flows_stay_narrow_and_their_work_grows_with_their_steps(shape, tmp_path):
    def measured(count):
        flow = flow_of(("s0", None), *LARGE[shape](count))
        flow.mermaid()  # The graph's checks are cached, and no part of the drawing.
        lines = lines_run("flow", flow.plot, tmp_path / "large")
        page = (tmp_path / "large.html").read_text(encoding="utf-8")
        return lines / count, min(map(float, re.search(r'0 0 (\S+) (\S+)"', page).groups()))

    (few, _), (many, breadth) = measured(25), measured(200)
    assert many < 1.5 * few
    assert breadth < 700


@pytest.mark.slow
def test_a_chain_may_be_longer_than_the_stack(tmp_path):
    flow = flow_of(("s0", None), *LARGE["chain"](1500))
    assert ">s1500<" in flow.plot(tmp_path / "long").read_text(encoding="utf-8")


@pytest.mark.interop
def test_in_a_browser_the_page_loads_nothing_and_each_text_fits_its_box(tmp_path):
    with chromium() as browser:
        browser.open(ODD.plot(tmp_path / "odd"))
        texts = browser.run(
            """return [...document.querySelectorAll("text")].map(text => [text.textContent,
                text.getBBox().width < text.previousElementSibling.getBBox().width])"""
        )
        assert dict(texts) == dict.fromkeys([*ODD_TEXTS, "开始", "graph", "class", "or"], True)
        assert browser.run("return performance.getEntriesByType('resource').length") == 0
        assert browser.run("return document.scripts.length") == 0
        assert browser.errors() == []
