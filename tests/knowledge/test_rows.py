"""`read_rows`: a CSV file or a workbook as the inputs of a batch."""

import pytest

from crewai_py import Agent, ConfigError, Crew, Task, read_rows
from crewai_py.testing import MockLLM
from tests.knowledge.helpers import SAMPLES, row, write, xlsx

ROWS = [{"item": "lamp", "cost": "12"}, {"item": "Zoë, rug", "cost": "30"}]
CLEAN = 'item,cost\nlamp,12\n"Zoë, rug",30\n'


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        "item\tcost\nlamp\0\t12\nZoë, rug\t30".encode("utf-16"),
        "Prices;\n;\nitem;cost\nlamp;12\n;\nZoë, rug;30\n;\n",
        'item,cost\nlamp,12,\n"Zoë, rug",30,\n',
        CLEAN.replace("cost\n", "cost\n,€\n"),
        CLEAN.replace("12\n", "12\nitem,cost\n"),
        f"{CLEAN}Total,42\n",
        f"Prices, May\n\n{CLEAN}",
    ],
)
def test_rows_are_the_same_however_the_file_was_saved(tmp_path, saved):
    assert read_rows(write(tmp_path / "a.csv", saved)) == ROWS


@pytest.mark.parametrize(
    ("saved", "cause", "fix", "last"),
    [
        (
            "size,36\nlamp,2",
            "Row 1 looks like data.*header=",
            {"header": 1},
            {"size": "lamp", "36": "2"},
        ),
        (
            "a,,c\nq,r,s",
            "Row 1 may be the header",
            {"header": 1},
            {"a": "q", "column B": "r", "c": "s"},
        ),
        ("name\nDoe, Jo\nRoe, Al", "title, or the name", {"header": 1}, {"name": "Roe, Al"}),
        ("Staff\nname, job\nAl, cook", "title, or", {"header": 2}, {"name": "Al", "job": "cook"}),
        (
            "Staff, May\n\nname,job\nAl,cook",
            "may be a title",
            {"header": 3},
            {"name": "Al", "job": "cook"},
        ),
        ("Staff\n\nname\nAl", "header=3", {"header": 3}, {"name": "Al"}),
        (f"{CLEAN}Total,5", "Row 4 may be a total", {"header": 1}, {"item": "Total", "cost": "5"}),
        (f"{CLEAN}\nBy Ann", "Row 5 may be a note", {"header": 1}, {"item": "By Ann", "cost": ""}),
        (
            f"{CLEAN}\nname,age\nAl,3",
            "Row 5 seems to start",
            {"header": 1},
            {"item": "Al", "cost": "3"},
        ),
        (CLEAN.encode("cp1252"), 'encoding="cp1252"', {"encoding": "cp1252"}, ROWS[1]),
    ],
)
def test_a_file_that_reads_two_ways_names_a_fix_that_works(tmp_path, saved, cause, fix, last):
    path = write(tmp_path / "a.csv", saved)
    with pytest.raises(ConfigError, match=f"rows of a.csv.*{cause}"):
        read_rows(path)
    assert read_rows(path, **fix)[-1] == last


@pytest.mark.parametrize(
    ("name", "saved", "options", "cause"),
    [
        ("a.csv", f"{CLEAN}Bright, hot,5", {"header": 1}, "Row 4 has more cells"),
        ("a.csv", "a,b,a\n1,2,3", {}, "2 columns are named 'a'"),
        ("a.csv", CLEAN, {"header": 9}, "Row 9 is empty"),
        ("a.csv", CLEAN, {"max_bytes": 9}, "over 9 bytes"),
        ("a.csv", "a@x.io\nb@x.io", {}, "Row 1 looks like data"),
        ("a.csv", "item,review\nlamp,Bright, but hot\nchair", {}, "Row 2 has more cells"),
        ("a.csv", "", {}, "It is empty"),
        ("a.xls", "x", {}, "Save it as xlsx"),
        ("a.xlsx", xlsx(row(1, "a") + "<row><c><f>1+1</f></c></row>"), {}, "no stored result"),
    ],
    ids=range(9),
)
def test_a_faulty_file_gives_no_rows(tmp_path, name, saved, options, cause):
    with pytest.raises(ConfigError, match=cause):
        read_rows(write(tmp_path / name, saved), **options)


def test_one_column_may_hold_commas_and_follow_comments(tmp_path):
    path = write(tmp_path / "a.csv", "# From: shop\nreview\nGood, but slow\nFine\nBad")
    assert [each["review"] for each in read_rows(path)] == ["Good, but slow", "Fine", "Bad"]


def test_a_real_workbook_feeds_a_batch():
    with pytest.raises(ConfigError, match=r"\['Prices', 'Rota'\].*sheet="):
        read_rows(SAMPLES / "libreoffice.xlsx")
    with pytest.raises(ConfigError, match="Did you mean 'Rota'"):
        read_rows(SAMPLES / "libreoffice.xlsx", sheet="rota")
    echo = Agent("Echo", llm=MockLLM(lambda request: request.messages[-1].content))
    crew = Crew([echo], [Task("{Item}: {Price}, {In stock}")])
    batch = crew.kickoff_for_each(read_rows(SAMPLES / "libreoffice.xlsx", sheet="Prices"))
    assert batch[0].raw == "Lamp: 19.9 €, TRUE"


def test_filtered_rows_are_read_or_left_out_only_when_asked(tmp_path):
    rows = row(1, "item", "cost") + row(2, "lamp", 12) + row(3, "rug", 30, attributes='hidden="1"')
    path = write(tmp_path / "a.xlsx", xlsx(rows, before='<col min="2" max="2" hidden="1"/>'))
    with pytest.raises(ConfigError, match=r"row 3.*hidden=False"):
        read_rows(path)
    assert read_rows(path, hidden=False) == [{"item": "lamp"}]
    assert read_rows(path, hidden=True) == [ROWS[0], {"item": "rug", "cost": "30"}]
