"""Text, Markdown, HTML and JSON, and how they are cut."""

import pytest

from crewai_py import ConfigError
from tests.knowledge.helpers import read, texts

GUIDE = """\
---
title: Guide
---
# Leave

## Holiday ##

28 days in Zürich.

```sh
# not a heading
```

Sickness
--------
Call in.

# C#
"""


@pytest.mark.parametrize(
    "saved",
    [
        GUIDE.encode(),
        GUIDE.replace("\n", "\r\n").encode("utf-8-sig"),
        GUIDE.replace("\n", " \r").encode("utf-16"),
        GUIDE.replace("ü", "u\u0308").encode(),
    ],
    ids=["plain", "windows", "utf-16", "macos"],
)
def test_markdown_is_cut_at_its_headings_however_it_was_saved(tmp_path, saved):
    assert read(tmp_path / "a.MD", saved)[0] == [
        ("lines 1-3", "---\ntitle: Guide\n---"),
        (
            "Leave > Holiday, lines 6-12",
            "## Holiday ##\n\n28 days in Zürich.\n\n```sh\n# not a heading\n```",
        ),
        ("Leave > Sickness, lines 14-16", "Sickness\n--------\nCall in."),
        ("C#, line 18", "# C#"),
    ]


def test_a_heading_may_have_a_no_break_space(tmp_path):
    [(place, _)], _ = read(tmp_path / "a.md", "#\xa0Paid\xa0leave\n28 days.")
    assert place == "Paid leave, lines 1-2"


def test_long_text_is_cut_at_paragraphs_and_then_at_sentences(tmp_path):
    one, two = "First words here. " * 3, "Then a longer sentence goes on for a while. "
    assert read(tmp_path / "a.txt", f"{one}\n\n{two * 3}", chunk_chars=100)[0] == [
        ("line 1", one.strip()),
        ("line 3", (two * 2).strip()),
        ("line 3", two.strip()),
    ]


@pytest.mark.parametrize(
    ("name", "top", "row"),
    [
        ("a.md", "Item | Cost\n--|--\n", "lamp | 12\n"),
        ("a.html", "<table><tr><th>Item<th>Cost", "<tr><td>lamp<td>12"),
    ],
)
def test_every_piece_of_a_long_table_has_its_header(tmp_path, name, top, row):
    pieces = texts(tmp_path / name, top + row * 30, chunk_chars=100)
    assert len(pieces) > 2
    assert all(piece.startswith("Item | Cost\n") for piece in pieces)
    assert sum(piece.count("lamp | 12") for piece in pieces) == 30


def test_html_keeps_headings_merged_cells_and_struck_text(tmp_path):
    page = """<meta charset=latin1><script>no()</script><h1>Caf\xe9</h1><h2>Rates</h2>
        <table><tr><th>Land<th>City<th>Rate
        <tr><td rowspan=2>France<td>Paris<td><del>80</del> 90
        <tr><td><ul><li>Lyon<li>Nice</ul><td>70<tr><td><td colspan="2">none</table><p>Ask."""
    rows = "France | Paris | ~~80~~ 90\nFrance | Lyon Nice | 70\n | none | none"
    assert read(tmp_path / "a.htm", page.encode("latin1"))[0] == [
        ("Café > Rates", f"## Rates\nLand | City | Rate\n{rows}\nAsk.")
    ]


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.html"])
def test_another_encoding_is_refused_until_it_is_named(tmp_path, name):
    with pytest.raises(ConfigError, match=r'not UTF-8.*encoding="cp1252"'):
        read(tmp_path / name, "café €5".encode("cp1252"))
    assert texts(tmp_path / name, encoding="cp1252") == ["café €5"]
    assert texts(tmp_path / name, "café €5", encoding="cp1252") == ["café €5"]


def test_json_gives_each_record_with_its_path_and_its_numbers_as_written(tmp_path):
    data = """// Exported
        {"shop": "Larkspur", "items": [
          {"name": "lamp", "v": 1.10, "id": 12345678901234567890, "size": {"cm": [3, 4]}},
          {"name": "desk\\ud800", "name": "table", "sold": true, "note": null}]}"""
    assert read(tmp_path / "a.json", data, chunk_chars=100)[0] == [
        ("", "shop: Larkspur"),
        ("$.items[0]", "name: lamp\nv: 1.10\nid: 12345678901234567890\nsize.cm: 3, 4"),
        ("$.items[1]", "name: desk\ufffd\nname: table\nsold: true\nnote: null"),
    ]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_json_lines_gives_each_line(tmp_path, name):
    assert read(tmp_path / name, '{"a": "x\u2028y"}\r\n\r\n{"a": 2}')[0] == [
        ("line 1", "a: x\u2028y"),
        ("line 3", "a: 2"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"a": 1}\n{"a": 2,}', "line 2.*Remove the comma"),
        ("a.json", '{"a": [1, 2', "not valid JSON.*line 1"),
        ("a.json", "[" * 150 + "]" * 150, "100 levels"),
        ("a.json", "[" * 100_000, "100 levels"),
        ("a.txt", "text".encode("utf-16-le"), "NUL bytes"),
        ("a.txt", "\n" * 2_000_001, "2,000,000 lines"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, name, content, cause):
    with pytest.raises(ConfigError, match=f"Cannot read {name}.*{cause}"):
        read(tmp_path / name, content)
