import codecs
import hashlib
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from crewai_py import ToolError
from crewai_py.tools import FileListTool, FileReadTool, FileWriteTool
from tests.builtin_tools.helpers import crew_calling, posix_only, refusal

TEXT = "Café “menu”\nprice;5 €\n"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root/sub").mkdir(parents=True)
    (tmp_path / "root-beside").mkdir()
    (tmp_path / "root-beside/secret.txt").write_text("SECRET")
    (tmp_path / "root/sub/a.txt").write_bytes(TEXT.encode())
    return tmp_path / "root"


def refused_by_all(root, path):
    write = FileWriteTool(root, overwrite=True)
    told = [refusal(FileReadTool(root), path), refusal(write, path, "x")]
    assert [each.read_text() for each in (root.parent / "root-beside").iterdir()] == ["SECRET"]
    return [*told, refusal(FileListTool(root), path)]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_file_reads_the_same_however_it_was_saved(root, encoding, newline):
    (root / "b.txt").write_bytes(f"\ufeff{TEXT}".replace("\n", newline).encode(encoding))
    assert FileReadTool(root)("b.txt") == FileReadTool(root, encoding="cp1252")("b.txt") == TEXT


def test_other_bytes_need_a_setting_which_the_refusal_names(root):
    (root / "b.txt").write_bytes(TEXT.encode("cp1252"))
    assert 'encoding="cp1252"' in refusal(FileReadTool(root), "b.txt")
    assert FileReadTool(root, encoding="cp1252")("b.txt") == TEXT


@pytest.mark.parametrize("data", [b"\x89PNG\r\n\x1a\n\0\0\0", "plain".encode("utf-16-le"), b"a\0"])
def test_a_binary_file_is_refused(root, data):
    (root / "b").write_bytes(data)
    assert "binary" in refusal(FileReadTool(root), "b")


def test_paths_are_relative_to_the_root_as_it_was_at_the_start(root, monkeypatch):
    monkeypatch.chdir(root)
    read = FileReadTool()
    monkeypatch.chdir(root / "sub")
    assert read("sub/a.txt") == read("sub/../sub/a.txt") == read(str(root / "sub/a.txt")) == TEXT
    assert "No such file" in refusal(read, "a.txt")
    assert str(root) not in refusal(read, "a.txt") + refusal(read, "sub")


def test_following_the_marks_gives_every_line_once(root):
    rng = random.Random(4)
    for _ in range(50):
        text = "\n".join("é" * rng.randrange(21) for _ in range(rng.randrange(30))) + "x"
        (root / "b.txt").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
        read, count = FileReadTool(root, max_chars=rng.randrange(21, 99)), rng.choice([None, 1, 3])
        whole, start = "", 1
        while start:
            page, _, mark = read("b.txt", int(start), count).partition("[")
            whole, start = whole + page, re.sub(r"\D", "", mark)
        assert whole == text


def test_the_edges_of_a_file_are_marked(root):
    (root / "b.txt").write_text("x" * 200_000 + "\nsecond")
    (root / "empty").touch()
    read = FileReadTool(root, max_chars=5)
    assert read("b.txt") == "xxxxx\n[This line goes on. For more, use start_line=2.]"
    assert FileReadTool(root)("b.txt", start_line=5) == "second"
    assert "ends at line 5" in refusal(FileReadTool(root), "b.txt", start_line=6)
    assert read("empty") == "[The file is empty.]"


@pytest.mark.parametrize("size", [1, 7, 30, 31])
def test_following_the_marks_reads_lines_longer_than_a_page(root, size):
    text = "short\n" + "é😀x" * 10 + "\n\n" + "0123456789" * 9
    (root / "b.txt").write_text(text, encoding="utf-8", newline="\r\n")
    read, whole, place = FileReadTool(root, max_chars=size), "", {"start_line": 1}
    while place:
        page, *mark = re.split(r"\[The file|\n\[This line", read("b.txt", **place))
        whole += page
        place = {name: int(n) for name, n in re.findall(r"(\w+)=(\d+)", "".join(mark))}
    assert whole == text


def test_a_read_makes_a_fact(root):
    [fact] = crew_calling(FileReadTool(root), {"path": "sub/a.txt"}).kickoff().facts
    assert (fact.claim, fact.tool) == ("Café “menu” price;5 €", "file_read")
    assert (fact.source_org, fact.source_url) == ("sub/a.txt", (root / "sub/a.txt").as_uri())
    assert fact.payload_hash == hashlib.sha256(TEXT.encode()).hexdigest()


def test_no_path_leads_out_of_the_root(root):
    for path in ("..", "../root-beside/secret.txt", "sub/../../x", f"{root}-beside/secret.txt"):
        assert all("outside the folder" in told for told in refused_by_all(root, path))
    assert all("Cannot use" in told for told in refused_by_all(root, "a\0b"))


@posix_only
def test_links_work_inside_the_root_and_never_lead_out(root):
    links = {"in": "sub/a.txt", "dir": "../root-beside", "file": "../root-beside/secret.txt"}
    for name, target in {**links, "new": "../root-beside/new.txt", "loop": "loop"}.items():
        (root / name).symlink_to(target)
    assert FileReadTool(root)("in") == TEXT
    for path in ("dir", "dir/secret.txt", "dir/new.txt", "file", "new", "loop/../file", "loop/a"):
        refused_by_all(root, path)
    assert FileListTool(root)(pattern="*.txt") == "sub/a.txt"
    (root.parent / "alias").symlink_to(root)
    assert FileReadTool(root.parent / "alias")("in") == TEXT


@posix_only
def test_a_pipe_is_refused_without_waiting_for_its_other_end(root):
    os.mkfifo(root / "pipe")
    assert all("pipe, socket or device" in told for told in refused_by_all(root, "pipe"))


def test_writing_makes_folders_and_overwrites_only_if_the_user_allows_it(root):
    write, file = FileWriteTool(root), root / "new/deep/b.txt"
    assert write("new/deep/b.txt", TEXT) == "Wrote 22 characters to new/deep/b.txt."
    assert "Wrote" in write("new/deep/b.txt", TEXT)  # A repeat does no harm.
    assert "another name" in refusal(write, "new/deep/b.txt", "other")
    assert file.read_bytes() == TEXT.encode()
    FileWriteTool(root, overwrite=True)("new/deep/b.txt", "other")
    assert (file.read_text(), list(file.parent.iterdir())) == ("other", [file])
    assert "is a folder" in refusal(write, "sub", "x")
    assert "is a folder" in refusal(FileWriteTool(root / "absent"), "", "x")
    assert "several files" in refusal(write, "big", "x" * 11_000_000)


@pytest.mark.parametrize("links", [True, False])
def test_of_writers_that_race_for_a_name_exactly_one_wins(root, monkeypatch, links):
    def no_links(*args):
        raise PermissionError

    def attempt(letter):
        try:
            return FileWriteTool(root)("b.txt", letter * 50_000) and letter
        except ToolError:
            return ""

    if not links:
        monkeypatch.setattr(Path, "hardlink_to", no_links)
    with ThreadPoolExecutor(6) as pool:
        [winner] = "".join(pool.map(attempt, "abcdef"))
    assert (root / "b.txt").read_text() == winner * 50_000
    assert sorted(each.name for each in root.iterdir()) == ["b.txt", "sub"]


def test_a_listing_gives_paths_that_the_reader_takes(root):
    (root / "B.TXT").touch()
    (root / "sub/c.csv").touch()
    show = FileListTool(root)
    assert (show(), show("sub")) == ("B.TXT\nsub/", "sub/a.txt\nsub/c.csv")
    assert show(pattern="*.txt") == show(pattern="**/*.txt") == "B.TXT\nsub/a.txt"
    assert show(pattern="sub/**/*.txt") == show(pattern="./sub/*.txt") == "sub/a.txt"
    (root / "[draft].md").touch()
    assert show(pattern="[draft].md") == "[draft].md"
    assert show(pattern="*.pdf") == "[No files.]"
    assert "Cannot use 'absent'" in refusal(show, "absent")


def test_a_long_listing_is_cut_with_a_mark(root):
    for number in range(1001):
        (root / f"{number}.txt").touch()
    *names, mark = FileListTool(root)().splitlines()
    assert (len(names), mark[:22]) == (1000, "[Cut at 1,000 entries.")
