import codecs

import pytest

from crewai_py import ConfigError, read_document
from tests.knowledge.helpers import SAMPLES, package, read, write

OFFICE = sorted(SAMPLES.glob("*.???x"))


@pytest.mark.slow
@pytest.mark.parametrize("path", OFFICE, ids=lambda path: path.name)
def test_a_path_and_bytes_with_or_without_a_name_give_all_that_is_indexed(path):
    text, data = read_document(path), path.read_bytes()
    assert text == read_document(data) == read_document(data, name=path.name.upper())
    indexed = {line.strip() for _, passage in read(path)[0] for line in passage.splitlines()}
    assert indexed and indexed <= {line.strip() for line in text.splitlines()}


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        (None, "Zoë\r\n\r\n  %PDF-1.7\r\n", "Zoë\n\n  %PDF-1.7"),
        (None, codecs.BOM_UTF16_LE + "Zoë".encode("utf-16-le"), "Zoë"),
        ("a.md", "# A\n\nb\n\n## C\nd\n", "# A\n\nb\n\n## C\nd"),
        ("a.html", "<h1>A</h1><p>b</p><script>c</script>", "# A\nb"),
        (
            "a.csv",
            "Office;Desks\nLeeds;64\nPorto;22",
            "Office: Leeds\nDesks: 64\n\nOffice: Porto\nDesks: 22",
        ),
        ("a.json", '[{"n": 1}, {"n": 2}]', "[$[0]]\nn: 1\n\n[$[1]]\nn: 2"),
        ("a.docx", "", ""),
    ],
)
def test_each_format_gives_its_text(name, content, text):
    data = content.encode() if isinstance(content, str) else content
    assert read_document(data, name=name) == text


def test_sheets_are_named_and_what_was_left_out_is_logged(caplog):
    assert read_document(SAMPLES / "xlsxwriter.xlsx").startswith("[sheet Prices]\nPrice list\n\n")
    assert "xlsxwriter.xlsx: The sheet Salaries is hidden" in caplog.text


def test_a_name_outranks_the_path_and_no_suffix_goes_by_the_content(tmp_path):
    assert read_document(write(tmp_path / "a.py", "x = 1"), name="a.txt") == "x = 1"
    upload = write(tmp_path / "upload", (SAMPLES / "pandoc.docx").read_bytes())
    assert read_document(str(upload)) == read_document(SAMPLES / "pandoc.docx")
    assert read(upload)[0] == read(SAMPLES / "pandoc.docx")[0]
    assert read_document("Zoë".encode("cp1252"), encoding="cp1252") == "Zoë"


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("missing.txt", {}, "missing.txt. No such file"),
        (SAMPLES, {}, "a folder"),
        ("https://a.test/b.pdf?key=hunter2", {}, "not a path"),
        ("Some text\nhunter2", {}, "not a path"),
        (b"x", {"name": "a.odt"}, r"no reader for \.odt"),
        (b"12345", {"max_bytes": 4}, "max_bytes="),
        (b"Zo\xeb", {}, "encoding="),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", {}, "not a document"),
        (b"PK\3\4", {}, "not a docx, xlsx or pptx"),
        (package("<drawing/>", {}), {}, "not a docx, xlsx or pptx"),
        (7, {}, "a path or bytes"),
    ],
    ids=range(11),
)
def test_what_cannot_be_read_says_why(source, options, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        read_document(source, **options)
    assert "hunter2" not in str(caught.value)
