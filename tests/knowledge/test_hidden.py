"""What a document hides stays out of the index, and what it shows stays in."""

import pytest

from tests.knowledge.helpers import docx, read, row, texts, xlsx


@pytest.mark.parametrize("how", ['hidden="1"', 'hidden="true"', 'width="0" ht="0"'])
def test_hidden_rows_and_columns_are_left_out_with_a_warning(tmp_path, how):
    rows = row(1, "Item", "Cost", "Margin", "Price") + row(2, "Lamp", 9, 31, 40)
    rows += row(3, "Secret", 1, 2, 3, attributes=how) + row(4, "Rug", 1, 2, "ask")
    rows += row(5, "Mat", 1, 2, 7)
    data = xlsx(rows, before=f'<cols><col min="2" max="3" {how}/><col min="4" max="4"/></cols>')
    passages, (columns, rows) = read(tmp_path / "a.xlsx", data)
    assert passages == [
        ("sheet S, row 2", "Item: Lamp\nPrice: 40"),
        ("sheet S, row 4", "Item: Rug\nPrice: ask"),
        ("sheet S, row 5", "Item: Mat\nPrice: 7"),
    ]
    assert "hidden columns, such as column B" in columns
    assert "hidden rows, such as row 3" in rows


def test_a_merged_cell_that_starts_in_a_hidden_row_still_shows(tmp_path):
    rows = row(1, "Team", "Desks") + row(2, "Sales", 1, attributes='hidden="1"') + row(3, None, 2)
    data = xlsx(rows, '<mergeCell ref="A2:A3"/>')
    assert read(tmp_path / "a.xlsx", data)[0] == [("sheet S, row 3", "Team: Sales\nDesks: 2")]


@pytest.mark.parametrize(
    ("code", "kept"), [(";;;", "Lamp"), (";;", "Lamp | x"), ("0;0;0;", "A: Lamp | column C: 9")]
)
def test_a_format_that_shows_nothing_hides_its_cell(tmp_path, code, kept):
    styles = f'<s><numFmts><numFmt numFmtId="164" formatCode="{code}"/></numFmts>'
    styles += '<cellXfs><xf numFmtId="0"/><xf numFmtId="164"/></cellXfs></s>'
    cells = '<c t="str"><v>Lamp</v></c><c s="1" t="str"><v>x</v></c><c s="1"><v>9</v></c>'
    [(_, text)], [warning] = read(tmp_path / "a.xlsx", xlsx(f"<row>{cells}</row>", styles=styles))
    assert text.removeprefix("column ") == kept
    assert "hidden cells" in warning


STYLES = """<styles><style styleId="Off"><rPr><vanish/></rPr></style>
    <style styleId="Child"><basedOn val="Off"/></style>
    <style styleId="On"><basedOn val="Off"/><rPr><vanish val="0"/></rPr></style></styles>"""


def run(text, settings=""):
    return f"<r><rPr>{settings}</rPr><t>{text}</t></r>"


def styled(style, *runs):
    return f'<p><pPr><pStyle val="{style}"/></pPr>{"".join(runs)}</p>'


@pytest.mark.parametrize(
    "body",
    [
        styled("", run("SECRET", '<rStyle val="Child"/>'), run("shown", '<rStyle val="On"/>')),
        styled("Child", run("SECRET"), run("shown", '<vanish val="0"/>')),
        styled("Off", run("SECRET"), run("shown", '<rStyle val="Off"/>')),
        f"<p><r><txbxContent>{styled('Off', run('SECRET'))}</txbxContent></r>{run('shown')}</p>",
        f'<p><r><anchor><docPr hidden="1"/><p>{run("SECRET")}</p></anchor></r>{run("shown")}</p>',
        f"<tbl><tr><trPr><hidden/></trPr><tc><p>{run('SECRET')}</p></tc></tr></tbl><p>{run('shown')}</p>",
        f'<tbl><tblPr><tblStyle val="Off"/></tblPr><tr><tc><p>{run("SECRET")}</p></tc></tr></tbl>'
        f"<p>{run('shown')}</p>",
    ],
)
def test_a_document_hides_text_through_its_styles(tmp_path, body):
    assert texts(tmp_path / "a.docx", docx(body, styles=STYLES)) == ["shown"]


@pytest.mark.parametrize(
    ("page", "shown"),
    [
        ("<div hidden><div>SECRET</div>SECRET</div>a", "a"),
        ("<p hidden>SECRET<p>a", "a"),
        ("<ul><li hidden>SECRET<ul><li>SECRET</ul><li>a</ul>b", "- a\nb"),
        ("<table><tr hidden><td>SECRET<tr><td>a<td hidden>SECRET<td>b</table>", "a | b"),
        ("<p>a<span hidden>SECRET</p>b", "a\nb"),
        ("a<dialog>SECRET</dialog><dialog open>b</dialog>", "ab"),
        ('<b style="visibility:hidden">SECRET<i style="visibility:visible">a</i></b>', "a"),
        ('a<b style="font-size:0px">SECRET</b><b style="opacity: 0">SECRET</b>', "a"),
        ("<style>b, #x { display: none }</style><b>SECRET</b><i id=x>SECRET</i>a", "a"),
        ("<style>.b{display:block}.h{display:none}</style><p class='b h'>SECRET</p>a", "a"),
        (
            "<style>.t{display:none}.t.on{display:block}</style><p class=t>SECRET<p class='t on'>a",
            "a",
        ),
    ],
)
def test_a_page_hides_text_as_a_browser_does(tmp_path, page, shown):
    [(_, text)], [warning] = read(tmp_path / "a.html", page)
    assert (text, "hidden text" in warning) == (shown, True)


@pytest.mark.parametrize(
    "page",
    [
        '<p title="a hidden gem" class="hidden" aria-hidden="true" data-hidden>a</p>',
        '<input hidden><img style="display:none"><p hidden="until-found">a',
        '<style>body { display: none }</style><body hidden><p style="font-size:0.8em">a',
        "<style>@media print { p { display: none } } p::after { display: none }</style><p>a",
        '<style media="print">p { display: none }</style><p>a',
        r"<style>.h{display:none}@media (min-width:9em){.md\:b{display:block}}</style>"
        "<p class='h md:b'>a",
        '<style>p { display: none }</style><p style="display:block">a',
        '<svg><path d="x"/><svg></svg></svg><select><option>x</select>a',
    ],
)
def test_a_page_keeps_what_a_browser_shows(tmp_path, page):
    assert texts(tmp_path / "a.html", page) == ["a"]
