"""docx and xlsx: as real programs write them, in their corners, and past their limits."""

import zipfile

import pytest

from crewai_py import ConfigError
from tests.knowledge.helpers import SAMPLES, cell, docx, package, read, texts, xlsx


@pytest.mark.parametrize("producer", ["openpyxl", "xlsxwriter", "libreoffice"])
def test_a_real_workbook(producer):
    passages, warnings = read(SAMPLES / f"{producer}.xlsx")
    calculated = producer == "libreoffice"
    lamp = "Item: Lamp\nPrice: 19.9 €\nDiscount: 7.5%\nSince: 2024-03-01\nOpens: 09:30\nZip: 02134"
    total = "39.8" if calculated else "=B4*2"
    assert passages[1] == (
        "sheet Prices, row 4",
        f"Price list\n{lamp}\nIn stock: TRUE\nTotal: {total}",
    )
    assert "Since: 2023-12-24 18:05\n" in passages[2][1]
    assert passages[3:] == [
        ("sheet Rota, row 3", "Team: Sales\nName: Zoë\nHours Mon: 8\nHours Tue: 6"),
        ("sheet Rota, row 4", "Team: Sales\nName: 李明\nHours Mon: Away\nHours Tue: Away"),
    ]
    assert ("H4 has no stored result" in warnings[0]) != calculated
    assert "sheet Salaries is hidden" in warnings[-1]


@pytest.mark.parametrize("producer", ["python-docx", "pandoc", "libreoffice"])
def test_a_real_document(producer):
    passages, warnings = read(SAMPLES / f"{producer}.docx")
    plain = producer == "python-docx"
    steps = "1. Book it" if plain else "[Note: Pro rata.]\n1. Book it\n  a. online\n  b. early"
    assert passages[:2] == [
        ("Leave, paragraphs 1-2", "Leave\nAsk first."),
        (
            f"Leave > Holiday, paragraphs 3-{7 if plain else 9}",
            f"Holiday\nYou get 28 days.\n{steps}\n2. Tell Zoë\n- Rest",
        ),
    ]
    assert passages[2][1] == "Rates\nCountry | City | Rate\nFrance | Paris | 90\nFrance | Lyon | 70"
    assert passages[3:] == ([("page footer", "Valid from May")] if plain else [])
    assert warnings == ()


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        ("0.30000000000000004", "General", "0.3"),
        ("1.2E+3", "#,##0.00;[Red]-#,##0.00", "1200"),
        ("1E-7", "0.00E+00", "0.0000001"),
        ("-0.07", "0%", "-7%"),
        ("7", '0"%"', "7%"),
        ("-5", "_([$€-407]* #,##0_);_([$€-407]* (#,##0)", "-€5"),
        ("3", '0 "days"', "3 days"),
        ("0", '"Yes";"Yes";"No"', "No"),
        ("-1", '"Yes";"Yes";"No"', "Yes"),
        ("-50", '0.00" Cr";0.00" Dr"', "50 Dr"),
        ("0", '0.00" Cr";0.00" Dr"', "0 Cr"),
        ("-0.05", "▲0%;▼0%", "▼5%"),
        ("-5", '0" kg";[Red]0" kg"', "-5 kg"),
        ("-5", '"Gain "0;"Loss "-0', "-Loss 5"),
        ("-5", "#,##0\\ [$€-407];\\-#,##0\\ [$€-407]", "-5 €"),
        ("-5", '"$"#,##0_);[Red]\\("$"#,##0\\)', "-$5"),
        ("-5", "0;0-", "-5"),
        ("0", '_("$"* #,##0_);_("$"* \\(#,##0\\);_("$"* "-"??_);_(@_)', "$0"),
        ("0", "0;-0;;@", "0"),
        ("0", '0;-0;"none; ask"', "none; ask"),
        ("0", 'yyyy-mm-dd;;"never"', "never"),
        ("45352", "m/d/yy;@", "2024-03-01"),
        ("7", '"INV-"0000', "INV-0007"),
        ("1", '[=1]0" day";0" days"', "1 day"),
        ("-3", '[=1]0" day";0" days"', "-3 days"),
        ("49", '[Green][&gt;=50]"pass";[Red]"fail"', "fail"),
        ("7", '[=1]"Yes";[=0]"No";General', "7"),
        ("7", '[=1]"Yes";[=0]"No"', "7"),
        ("-8", '[&lt;0]0" below";0" above"', "8 below"),
        ("2500000", '[&gt;=1000000]0.0,,"M";[&gt;=1000]0.0,"K";0', "2500000"),
        ("5551234567", "[&lt;=9999999]###\\-####;\\(###\\)\\ ###\\-####", "5551234567"),
        ("2500", '$0.0,"k"', "$2500"),
        ("45352", "[$-F800]dddd\\,\\ mmmm\\ dd", "2024-03-01"),
        ("45352", "mmm-yy", "2024-03"),
        ("59", "d/m/yy", "1900-02-28"),
        ("1.5", "[h]:mm", "36:00"),
        ("0.75001157", "h:mm:ss AM/PM", "18:00:01"),
        ("99999999", "yyyy-mm-dd", "99999999"),
    ],
)
def test_a_number_reads_as_its_format_means_it(tmp_path, value, code, shown):
    styles = f"""<s><numFmts><numFmt numFmtId="164" formatCode='{code}'/></numFmts>
        <cellXfs><xf numFmtId="0"/><xf numFmtId="164"/></cellXfs></s>"""
    data = xlsx(f'<row><c s="1"><v>{value}</v></c></row>', styles=styles)
    assert texts(tmp_path / "a.xlsx", data) == [shown]


def test_the_kinds_of_cell(tmp_path):
    strings = "<sst><si><r><t>東</t></r><r><t>京_x000A_</t></r><rPh><t>トウ</t></rPh></si></sst>"
    row = """<row><c t="s"><v>0</v></c><c t="e"><v>#N/A</v></c><c t="str"><f>A1</f><v>x</v></c>
        <c t="d"><v>2024-03-01T00:00:00</v></c><c t="str"><f>""</f><v/></c></row>"""
    data = xlsx(row, sharedStrings=strings)
    assert texts(tmp_path / "a.xlsx", data) == ["東京 | #N/A | x | 2024-03-01"]


def test_a_sparse_sheet_costs_only_its_cells(tmp_path):
    rows = f"""<row r="1">{cell("A1", "a")}{cell("XFD1", "b")}</row>
        <row r="2">{cell("A2", "x")}</row><row r="1048576">{cell("XFD1048576", "y")}</row>"""
    data = xlsx(rows, '<mergeCell ref="A2:XFC1048576"/>')
    assert read(tmp_path / "a.xlsx", data)[0][-1] == ("sheet S, row 1048576", "a: x\nb: y")


def run(text, settings=""):
    return f"<r><rPr>{settings}</rPr><t>{text}</t></r>"


def test_a_document_reads_as_word_shows_it(tmp_path):
    box = f"<txbxContent><p>{run('Boxed')}</p></txbxContent>"
    body = f"""<p><pPr><pStyle val="Mine"/></pPr>{run("Regeln")}</p>
        <sdt><sdtContent><p>{run("10")}{run("2", '<vertAlign val="superscript"/>')}<r><tab/></r>
        {run("old", "<strike/>")}{run("hidden", "<vanish/>")}{run("!", '<vanish val="0"/>')}
        <moveFrom>{run("moved")}</moveFrom><r><instrText>PAGE</instrText></r>
        <r><endnoteReference id="2"/></r></p></sdtContent></sdt>
        <p><r><AlternateContent><Choice>{box}</Choice><Fallback>{box}</Fallback></AlternateContent>
        </r></p><tbl><tr><trPr><del/></trPr><tc><p>{run("gone")}</p></tc></tr></tbl>"""
    styles = """<styles><style styleId="Mine"><name val="Mine"/><basedOn val="berschrift1"/></style>
        <style styleId="berschrift1"><pPr><outlineLvl val="0"/></pPr><basedOn val="Mine"/></style>
        </styles>"""
    notes = f'<endnotes><endnote id="2"><p>{run("Roughly.")}</p></endnote></endnotes>'
    assert read(tmp_path / "a.docx", docx(body, styles=styles, endnotes=notes))[0] == [
        ("Regeln, paragraphs 1-3", "Regeln\n10^2\t~~old~~!\n[Note: Roughly.]\nBoxed")
    ]


def test_clauses_get_their_numbers(tmp_path):
    level = '<lvl ilvl="{}"><start val="{}"/><numFmt val="{}"/><lvlText val="{}"/></lvl>'.format
    rules = f"""<numbering><abstractNum abstractNumId="7">{level(0, 4, "upperRoman", "%1.")}
        {level(1, 1, "decimal", "%1.%2")}</abstractNum><num numId="1"><abstractNumId val="7"/></num>
        <num numId="2"><abstractNumId val="7"/>
        <lvlOverride ilvl="0"><startOverride val="1"/></lvlOverride></num></numbering>"""
    body = "".join(
        f'<p><pPr><numPr><ilvl val="{depth}"/><numId val="{key}"/></numPr></pPr>{run("x")}</p>'
        for key, depth in ["10", "11", "11", "10", "11", "20", "20", "00"]
    )
    assert texts(tmp_path / "a.docx", docx(body, numbering=rules)) == [
        "IV. x\n  IV.1 x\n  IV.2 x\nV. x\n  V.1 x\nI. x\nII. x\nx"
    ]


def crossed_merges():
    rows = "".join(f'<row r="{n}">{"<c/>" * (n - 1)}<c><v>1</v></c></row>' for n in range(1, 101))
    return xlsx(rows, '<mergeCell ref="A1:ZZ100"/>' * 101)


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("a.docx", lambda: docx(" " * 8_000_000), "200 times its size"),
        ("a.docx", lambda: package('<!DOCTYPE d [<!ENTITY a "b">]><document/>', {}), "DOCTYPE"),
        ("a.docx", lambda: docx("<p>" * 200 + "</p>" * 200), "100 levels"),
        ("a.docx", lambda: package("<document/>", {}, zipfile.ZIP_BZIP2), "damaged"),
        ("a.docx", lambda: xlsx(""), "not a docx"),
        ("a.docx", lambda: docx("<p>"), "damaged"),
        ("a.xlsx", lambda: b"item,cost", "not a xlsx"),
        ("a.xlsx", lambda: b"\xd0\xcf\x11\xe0" + bytes(600), "password"),
        ("a.xlsx", lambda: xlsx('<row><c t="s"><v>9</v></c></row>'), "damaged"),
        pytest.param("a.xlsx", crossed_merges, "merged cells", marks=pytest.mark.slow),
        (
            "a.xlsx",
            lambda: xlsx(
                '<row><c t="s"><v>0</v></c></row>' * 201,
                sharedStrings=f"<si><t>{'x' * 10**6}</t></si>",
            ),
            "characters of text",
        ),
        (
            "a.docx",
            lambda: docx('<tbl><tr><tc><tcPr><gridSpan val="999999999"/></tcPr></tc></tr></tbl>'),
            "merged cells",
        ),
    ],
)
def test_a_file_past_a_limit_or_damaged_is_refused(tmp_path, name, make, cause):
    with pytest.raises(ConfigError, match=f"Cannot read {name}.*{cause}"):
        read(tmp_path / name, make())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("a.txt", lambda n: "a\n" * n, "lines"),
        ("a.html", lambda n: "<p>a" * n, "lines"),
        ("a.json", lambda n: "[" + '{"a":1},' * n, "objects"),
        ("a.xlsx", lambda n: xlsx("".join(f"<row><c><v>{i}</v></row>" for i in range(n))), "rows"),
    ],
)
def test_too_many_pieces_are_refused_before_they_are_parsed(tmp_path, name, make, cause):
    """The JSON and the XML are broken, which a parser would report first."""
    with pytest.raises(ConfigError, match=f"2,000,000 {cause}"):
        read(tmp_path / name, make(2_001_000))
