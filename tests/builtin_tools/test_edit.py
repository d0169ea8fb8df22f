import contextlib
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from crewai_py.tools import FileEditTool, FileReadTool, FileWriteTool
from tests.builtin_tools.helpers import crew_calling, posix_only, refusal, traces

KEY = "-----BEGIN PRIVATE KEY-----\n" + "A" * 64


@pytest.fixture
def file(tmp_path):
    return tmp_path / "a.txt"


@pytest.fixture
def edit(tmp_path):
    return FileEditTool(tmp_path)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("last", ["", "\n"])
@pytest.mark.parametrize("codec", ["", "utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_the_file_stays_as_it_was_saved(edit, file, codec, last, end):
    def saved(text):
        return (("\ufeff" if codec else "") + (text + last).replace("\n", end)).encode(
            codec or "utf-8"
        )

    file.write_bytes(saved("café\ntwo\nthree"))
    assert edit("a.txt", "café\ntwo", "thé\n1½\n2") == "Edited a.txt at line 1."
    assert file.read_bytes() == saved("thé\n1½\n2\nthree")


@pytest.mark.parametrize(
    ("old", "new", "after"),
    [
        ("a\nb\nc\n", "a\nB\nc\n", b"a\r\nB\nc\r\nd\ne"),
        ("a\nb\nc\n", "x\na\nb\nc\n", b"x\r\na\r\nb\nc\r\nd\ne"),
        ("a\nb\nc\n", "b\nc\n", b"b\nc\r\nd\ne"),
        ("c", "c\nx", b"a\r\nb\nc\r\nx\r\nd\ne"),
        ("e", "e\nf", b"a\r\nb\nc\r\nd\ne\nf"),
        ("a\r\nb", "b", b"b\nc\r\nd\ne"),
    ],
)
def test_mixed_line_ends_stay_with_their_lines(edit, file, old, new, after):
    file.write_bytes(b"a\r\nb\nc\r\nd\ne")
    edit("a.txt", old, new)
    assert file.read_bytes() == after


@pytest.mark.slow
def test_any_edit_gives_what_the_model_would_expect_and_touches_nothing_else(edit, file):
    rng = random.Random(1)
    for _ in range(150):
        pieces = rng.choices(["a", "b", "é", " ", "\f", "\u2028", "\n", "\r\n"], k=20)
        start = rng.randrange(20)
        text = "".join(pieces).replace("\r", "")
        old = "".join(pieces[start : start + rng.randint(1, 6)]).replace("\r", "")
        new = "X" + "".join(rng.choices("ab\n", k=rng.randrange(5)))
        file.write_bytes("".join(pieces).encode())
        edit("a.txt", old, new, replace_all=True)
        assert FileReadTool(file.parent)("a.txt") == text.replace(old, new)
        untouched = re.split(re.escape(old).replace("\\\n", "\r?\n"), "".join(pieces))
        assert file.read_bytes().decode().startswith(untouched[0])
        assert file.read_bytes().decode().endswith(untouched[-1])


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("x = 1", "y", "more than once, at lines 2, 4, so nothing changed"),
        ("aa", "b", "more than once, at lines 5, 5,"),
        ("def g():\n    x = 1", "y", "The nearest, from line 3, is:\ndef g():\n\tx = 1"),
        ("missing", "y", "Read the file"),
        ("def h():", "def g():", "this edit may have been made"),
        (" \n \n", "y", "not in the file"),
        ("", "y", "old_text is empty"),
        ("aaa", "aaa", "are the same"),
        ("aaa", "\ud800", "has no '\\ud800'"),
    ],
)
def test_a_refused_edit_says_what_to_do_and_changes_nothing(edit, file, old, new, told):
    file.write_bytes(before := b"def f():\n\tx = 1\ndef g():\n\tx = 1\naaa\n")
    assert told in refusal(edit, "a.txt", old, new)
    assert (file.read_bytes(), list(file.parent.iterdir())) == (before, [file])


def test_an_agent_replaces_every_match_when_it_asks_to(edit, file):
    file.write_text("a\nx x\nx")
    call = {"path": "a.txt", "old_text": "x", "new_text": r"\1x"}
    first, second = traces(crew_calling(edit, call, call | {"replace_all": True}).kickoff())
    assert "replace_all" in first.output
    assert second.output == "Edited a.txt in 3 places, from line 2 on."
    assert file.read_text() == "a\n\\1x \\1x\n\\1x"


def test_another_encoding_must_be_named_and_is_kept(edit, file):
    file.write_bytes("café 5".encode("cp1252"))
    assert 'FileEditTool(encoding="cp1252")' in refusal(edit, "a.txt", "5", "6")
    western = FileEditTool(file.parent, encoding="cp1252")
    western("a.txt", "5", "6 €")
    assert "has no" in refusal(western, "a.txt", "6", "六")
    assert file.read_bytes() == "café 6 €".encode("cp1252")
    file.write_bytes(b"\x87\x90 5")
    assert "other text" in refusal(FileEditTool(file.parent, encoding="cp932"), "a.txt", "5", "6")


@pytest.mark.parametrize(
    ("name", "content", "told"),
    [
        ("../out.txt", "A", "outside the folder"),
        (".env", "A", "credentials"),
        ("account.json", KEY, "credentials"),
        ("image.png", "A\0", "binary"),
        ("large.txt", "A" + " " * 10 * 2**20, "too large"),
    ],
    ids=range(5),
)
def test_it_keeps_to_the_rules_of_the_other_file_tools(tmp_path, name, content, told):
    (root := tmp_path / "root").mkdir()
    (root / name).write_text(content)
    assert told in refusal(FileEditTool(root), name, "A", "B", replace_all=True)
    assert (root / name).read_text() == content


def test_it_makes_no_file_and_no_huge_one(edit, file):
    assert "Check the path" in refusal(edit, "a.txt", "a", "b")
    assert not file.exists()
    file.write_text("a" * 100_000)
    assert "would be over" in refusal(edit, "a.txt", "a", "b" * 100_000, replace_all=True)


@posix_only
def test_permissions_and_links_are_kept(edit, file):
    file.write_text("a")
    file.chmod(0o751)
    (link := file.with_name("link")).symlink_to(file)
    edit("link", "a", "b")
    assert (file.read_text(), file.stat().st_mode & 0o777, link.is_symlink()) == ("b", 0o751, True)


def test_a_read_only_file_is_left_alone(edit, file):
    file.write_text("a")
    file.chmod(0o444)
    assert "read-only" in refusal(edit, "a.txt", "a", "b")


def test_edits_from_several_runs_do_not_undo_each_other(edit, file):
    file.write_text("".join(f"<{n}>" for n in range(20)))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: edit("a.txt", f"<{n}>", "."), range(20)))
    assert file.read_text() == "." * 20


@posix_only
def test_a_changed_file_keeps_its_owner_group_and_attributes(edit, file, tmp_path):
    def access():
        names = os.listxattr(file) if hasattr(os, "listxattr") else []
        return file.stat().st_uid, file.stat().st_gid, file.stat().st_mode, names

    file.write_text("one")
    os.chown(file, *((1234, 1234) if os.getuid() == 0 else (-1, max(os.getgroups(), default=-1))))
    with contextlib.suppress(AttributeError, OSError):  # Not every system has them.
        os.setxattr(file, "user.label", b"kept")
    os.utime(file, (0, 0))
    before = access()
    edit("a.txt", "one", "two")
    assert access() == before
    assert file.stat().st_mtime > 0
    FileWriteTool(tmp_path, overwrite=True)("a.txt", "three")
    assert (access(), file.read_text(), list(tmp_path.iterdir())) == (before, "three", [file])
