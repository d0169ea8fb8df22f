"""CSV, and how the header of any sheet is found."""

import pytest

from crewai_py import ConfigError
from tests.knowledge.helpers import read, texts

CLEAN = 'item,cost,note\nlamp,12.5,"a, ""b"""\ndesk,1300,ok\n'
ROWS = ['item: lamp\ncost: 12.5\nnote: a, "b"', "item: desk\ncost: 1300\nnote: ok"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.csv"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\r\n").encode("utf-8-sig"),
        'item\tcost\tnote\nlamp\t12.5\t"a, ""b"""\ndesk\t1300\tok'.encode("utf-16"),
        'item;cost;note;\nlamp;12.5;a, "b";\n;;;\ndesk;1300;ok;\n;;;',
        'sep=^\nitem^cost^note\nlamp^12.5^a, "b"\ndesk^1300^ok',
        '"item", "cost", "note"\n lamp , 12.5, "a, ""b""" \ndesk\0, 1300, ok',
        f"```csv\n{CLEAN}```\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(path, saved):
    assert texts(path, saved) == ROWS


def test_a_title_goes_with_each_row_and_rows_are_numbered_as_in_a_spreadsheet(path):
    assert read(path, 'Prices 2024,\nExported:,today\n,\nitem,cost\n"two\nlines",1\nmat,2')[0] == [
        ("rows 1-2", "Prices 2024\nExported: | today"),
        ("row 5", "Prices 2024\nitem: two\nlines\ncost: 1"),
        ("row 6", "Prices 2024\nitem: mat\ncost: 2"),
    ]


@pytest.mark.parametrize(
    ("content", "last"),
    [
        ("item;cost\nlamp;1.234,5\nmat;2,5", "item: mat\ncost: 2,5"),
        (",a,b\n0,x,y\n1,z,w", "column A: 1\na: z\nb: w"),
        ("land,2023,2024\nFrance,5,6", "land: France\n2023: 5\n2024: 6"),
        ("# of items,name\nfew,lamp\nmany,mat", "# of items: many\nname: mat"),
        ("item,weight\n,kg\nlamp,2", "item: lamp\nweight kg: 2"),
        ("item,weight,n\n-,kg,-\nlamp,2,3", "item: lamp\nweight kg: 2\nn: 3"),
        ("item,cost\n,-\nlamp,2", "item: lamp\ncost: 2"),
        ("a,b,Hours,\n,,Mon,Tue\nx,y,8,6\n,z,Away,", "b: z\nHours Mon: Away"),
        ("a,Hours,,b\n,Mon,Tue,\nx,8,6,y", "a: x\nHours Mon: 8\nHours Tue: 6\nb: y"),
        ("Sales,,\n,north,south\nlamp,1,2", "Sales\ncolumn A: lamp\nnorth: 1\nsouth: 2"),
        (",Q1,,Q2,\nx,in,out,in,out\ny,1,2,3,4", "x: y\nQ1 in: 1\nQ1 out: 2\nQ2 in: 3\nQ2 out: 4"),
        ("item,cost\nlamp,1\n\nStaff\nname,age\nAda,36", "Staff\nname: Ada\nage: 36"),
        ("item,cost\nlamp,1\n\ndesk,n/a\nmat,2", "item: mat\ncost: 2"),
        ("a,b,c,d\nx\ny,z", "a: y\nb: z"),
        ("Notes\nBe kind.\nBe brief.", "Notes\nBe kind.\nBe brief."),
        ("item,cost", "item | cost"),
        ("Shop,2022,2023\nNorth,1950,2400\nZug,700,900", "Shop: Zug\n2022: 700\n2023: 900"),
        ("x,2020,2010,2000\ny,1999,5,6\nz,7,8,9", "x: z\n2020: 7\n2010: 8\n2000: 9"),
        ("Shop,Staff,2023\nNorth,4,1950\nZug,5,700", "Shop: Zug\nStaff: 5\n2023: 700"),
        ("Name,City,,\nAnn,Leeds,3,4\nBob,Rome,5,", "Name: Bob\nCity: Rome\ncolumn C: 5"),
        (
            "Comment\nGood, but slow\nBad, very bad\nFine",
            "Comment\nGood, but slow\nBad, very bad\nFine",
        ),
        ("Mail\na@x.io\nb@x.io;c@x.io\nd@x.io", "Mail\na@x.io\nb@x.io;c@x.io\nd@x.io"),
        ("Staff\nname,city\nAnn,Leeds", "Staff\nname: Ann\ncity: Leeds"),
        ("Prices\nitem, cost\nlamp, 12", "Prices\nitem: lamp\ncost: 12"),
        ("land,1990,2020\nPeru,22,33", "land: Peru\n1990: 22\n2020: 33"),
        ("land,2020\nPeru,33\nMali,21", "land: Mali\n2020: 21"),
        ("a,b\nx,y\na,b\nz,w", "a: z\nb: w"),
        (
            "a,b\nx,y\n\nStaff\nname,job,city\nAnn,Cook,Rome",
            "Staff\nname: Ann\njob: Cook\ncity: Rome",
        ),
        ('size,n\n5" disk,1\n"Best" lamp,2', 'size: "Best" lamp\nn: 2'),
    ],
)
def test_cells_get_the_names_that_a_person_would_give_them(path, content, last):
    assert texts(path, content)[-1] == last


@pytest.mark.parametrize(
    ("content", "last", "warning"),
    [
        ("lamp,12\ndesk,30", "lamp | 12\ndesk | 30", "Row 1 looks like data"),
        ("A,B\nitem,cost\nlamp,12\nmat,3", "A: mat\nB: 3", "Row 2 has words above figures"),
        ("item,cost\nlamp,1\n\nname,age\nAda,36", "name: Ada\nage: 36", "Row 4 was read as the"),
        ("Ann,5\nBob,\nCy,7", "Ann | 5\nBob\nCy | 7", "Row 1 looks like data"),
        ("Ann,n/a\nBob,5", "Ann | n/a\nBob | 5", "Row 1 looks like data"),
        ("Ann,a@x.io\nBob,b@x.io", "Ann | a@x.io\nBob | b@x.io", "Row 1 looks like data"),
        ("INV-7,lamp\nINV-12,mat", "INV-7 | lamp\nINV-12 | mat", "Row 1 looks like data"),
        ("Ann,Leeds\nBob,Leeds", "Ann | Leeds\nBob | Leeds", "Row 1 looks like data"),
        ("Ann,1950,2020\nBo,1961,2011", "Ann | 1950 | 2020\nBo | 1961 | 2011", "Row 1 looks like"),
        ("Shop,2023\nZug,700", "Shop: Zug\n2023: 700", "Row 1 has a year"),
        ("Shop,2022,2023\nZug,1950,2050", "Shop: Zug\n2022: 1950\n2023: 2050", "Row 1 has a year"),
        ("a,b,,\nq,r,s,t\nw,x,y,z", "a: w\nb: x\ncolumn C: y\ncolumn D: z", "Row 1 may be the"),
        ("a,,c\nq,r,s\nw,x,y", "a: w\ncolumn B: x\nc: y", "Row 1 may be the header"),
        ("a,tel,tel\nq,r,s\nw,x,y", "a: w\ntel: x\ntel: y", "Row 1 may be the header"),
        ("Name,Desk\nAnn,1\n\nCy,vacant\nDi,4", "Name: Di\nDesk: 4", "Row 4 follows a gap"),
        ("Name\nDoe, Jo\nRoe, Al", "Name\nDoe, Jo\nRoe, Al", "Row 1 may be a title"),
        ("Preis\n1,5\n2,5", "Preis\n1,5\n2,5", "Row 1 may be a title"),
        ("a,b,c\nq,r,\nw,x,\nDoe, Jo,v,", "a: Doe\nb: Jo\nc: v", "Row 4 has more cells"),
        ("a,b\nx,y\nz,w\nDoe, Jo,v", "a: Doe\nb: Jo\ncolumn C: v", "Row 4 has more cells"),
    ],
)
def test_a_doubtful_table_loses_nothing_and_warns(path, content, last, warning):
    passages, [said] = read(path, content)
    assert passages[-1][1] == last
    assert said.startswith(f"a.csv: {warning}")


@pytest.mark.parametrize("rest", ["desk,2", 'desk,"wide",2'])
def test_an_open_quote_does_not_swallow_rows(path, rest):
    with pytest.raises(ConfigError, match="quote opens in line 2"):
        read(path, f'item,cost\n"lamp,1\n{rest}\n')


def test_too_many_columns_are_refused(path):
    with pytest.raises(ConfigError, match="16,384 columns"):
        read(path, "a," * 20_000)
