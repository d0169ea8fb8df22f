import base64

import pytest

from crewai_py.journal import SQLiteJournal
from crewai_py.observe import RunReport
from tests.observe import report_runs as runs
from tests.support.browser import chromium

pytestmark = pytest.mark.interop

IN_VIEW = """const box = document.querySelector(arguments[0])?.getBoundingClientRect();
    return box && box.top >= 0 && box.top + Math.min(box.height, 60) <= innerHeight"""
COLOURS = "const s = getComputedStyle(document.body); return [s.color, s.backgroundColor]"


@pytest.fixture(scope="module")
def browser():
    with chromium(1280, 720) as browser:
        yield browser


@pytest.fixture(params=["result", "journal"])
def show(request, browser, tmp_path):
    def show(run):
        with SQLiteJournal(tmp_path / "runs.db") as journal:
            result = run(journal=journal, run_id="r")
            report = RunReport(result) if request.param == "result" else RunReport(journal, "r")
        browser.open(report.save(tmp_path / "run.html"))

    yield show
    assert browser.errors() == []


@pytest.mark.parametrize(
    ("run", "cause", "step"),
    [
        (runs.failed, "overloaded", "Order more lamps."),
        (runs.paused, "refund", "A7"),
        (runs.long, "Out of credit.", "Out of credit."),
    ],
)
def test_the_cause_is_on_the_first_screen_and_one_click_from_its_step(
    browser, show, run, cause, step
):
    browser.devtools("Emulation.setScriptExecutionDisabled", value=True)
    try:
        show(run)
        assert cause in browser.text("section")
        assert browser.run(IN_VIEW, "section pre")
        assert browser.run(IN_VIEW, ".go")
        browser.click(".go")
        browser.wait(IN_VIEW, "article:target")
        assert step in browser.text("article:target")
        assert browser.run("return document.querySelector('.timeline').offsetHeight") < 1500
    finally:
        browser.devtools("Emulation.setScriptExecutionDisabled", value=False)


def test_parallel_tasks_overlap_and_the_next_one_follows(browser, show):
    show(lambda **options: runs.parallel(0.05, **options))
    *wave, advice = browser.run(
        """return [...document.querySelectorAll('summary path.whole')]
            .map(bar => bar.getBoundingClientRect()).map(box => [box.left, box.right])"""
    )
    assert len(wave) == 3
    assert max(left for left, _ in wave) < min(right for _, right in wave)
    assert max(right for _, right in wave) <= advice[0] + 3
    browser.click("summary svg")
    assert browser.run("return document.querySelector('details').open") is False


def test_markup_shows_as_text_and_fits_a_phone(browser, show):
    show(runs.hostile)
    assert browser.text("h1").startswith(runs.MARKUP[:70])
    assert any(
        text.startswith(runs.MARKUP)
        for text in browser.run(
            """return [...document.querySelectorAll('dt')].filter(dt => dt.innerText == 'Reply')
                .map(dt => dt.nextSibling.innerText)"""
        )
    )
    assert browser.run("return document.scripts.length + document.images.length") == 0
    assert browser.run("return document.title") != "owned"
    browser.resize(400, 720)
    overflow = browser.run(
        "const e = document.documentElement; return e.scrollWidth - e.clientWidth"
    )
    browser.resize(1280, 720)
    assert overflow == 0


def test_it_follows_the_dark_scheme_prints_light_and_lets_nothing_else_run(browser, tmp_path):
    browser.open(RunReport(runs.failed()).save(tmp_path / "run.html"))
    light = browser.run(COLOURS)
    browser.emulate(dark=True)
    assert browser.run(COLOURS) != light
    browser.emulate(dark=True, media="print")
    assert browser.run(COLOURS) == light
    assert base64.b64decode(browser.command("POST", "/print", {})).startswith(b"%PDF")
    browser.emulate()
    page = tmp_path / "edited.html"
    page.write_bytes((tmp_path / "run.html").read_bytes() + b"<script>document.title=1</script>")
    browser.open(page)
    assert browser.run("return document.title") == "Stock: failed"
    assert "Content Security Policy" in browser.errors()[0]


def test_in_a_notebook_the_page_keeps_its_style_and_the_report_its_links(browser, tmp_path):
    failure = runs.failed()
    cells = failure.partial._repr_html_() + RunReport(failure)._repr_html_()
    style = """const style = getComputedStyle(document.querySelector('h1'));
        return [style.color, style.font, style.marginTop, document.styleSheets.length]"""
    styles = []
    for name, shown in (("empty", ""), ("notebook", cells)):
        page = tmp_path / f"{name}.html"
        page.write_text(f"<!doctype html><meta charset=utf-8><h1>Notes</h1>{shown}", "utf-8")
        browser.open(page)
        styles.append(browser.run(style))
    assert styles[0] == styles[1]
    browser.command("POST", "/frame", {"id": 0})
    browser.click(".go")
    assert "Order more lamps." in browser.text("article:target")
    assert browser.errors() == []
