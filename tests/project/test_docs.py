import re

import pytest

from tests.project import pages
from tests.project.programs import python
from tests.support.shared import ROOT

README = ROOT / "README.md"
INDEX = ROOT / "docs" / "README.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, *MANUAL]
FIRST_PAGES = [README, ROOT / "docs" / "tutorial.md"]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def read(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=() if page in FIRST_PAGES else pytest.mark.slow) for page in PAGES],
    ids=name_of,
)
def test_every_block_runs_and_prints_what_the_page_shows(page, tmp_path):
    assert len(pages.blocks(read(page))) == read(page).count("```py"), "A block is malformed."
    done = python(pages.__file__, page, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_lead_somewhere(page):
    for link in pages.links(read(page)):
        if not link.startswith(("http://", "https://")):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists(), link
            assert not anchor or anchor in pages.anchors(read(target)), link


def test_pages_that_the_code_names_exist():
    patterns = (
        "crewai_py/**/*.py",
        "crewai_py/**/*.in",
        "examples/**/*.py",
        "tests/benchmarks/**/*.py",
    )
    code = "\n".join(read(file) for pattern in patterns for file in ROOT.glob(pattern))
    named = re.findall(r"(?<![\w/])(docs/[\w-]+\.md)(?:#([\w-]+))?", code)
    assert named
    for name, anchor in named:
        assert (ROOT / name).exists(), name
        assert not anchor or anchor in pages.anchors(read(ROOT / name)), f"{name}#{anchor}"


def test_the_index_links_to_every_page_and_example():
    examples = (ROOT / "examples").glob("[!_]*.py")
    expected = {page.name for page in MANUAL} | {f"../examples/{file.name}" for file in examples}
    assert expected - set(pages.links(read(INDEX))) == {INDEX.name}


def test_the_readme_links_to_every_group_of_pages():
    groups = {f"docs/README.md#{anchor}" for anchor in pages.anchors(read(INDEX)) - {"the-manual"}}
    assert groups <= set(pages.links(read(README)))


def test_ci_runs_the_readmes_test_command():
    [command] = [line for line in read(README).splitlines() if line.startswith("python3 -m venv")]
    assert command in read(ROOT / ".ci" / "run").splitlines()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```python\nprint(1)\n```\n\n```text\n2\n```\n", "page.md:1 printed\n1\nand not\n2"),
        ("```python\nx = 0\n```\n\n```python\n1 / x\n```\n", "ZeroDivisionError"),
        ("<!-- not run: needs a key -->\n```python\nprint(\n```\n", "SyntaxError"),
    ],
)
def test_a_wrong_page_fails(text, complaint, tmp_path):
    (tmp_path / "page.md").write_text(text)
    done = python(pages.__file__, "page.md", cwd=tmp_path)
    assert done.returncode == 1
    assert complaint in done.stderr
