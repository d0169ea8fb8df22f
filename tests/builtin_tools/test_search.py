import pytest

from crewai_py.tools import FileListTool, FileSearchTool
from tests.builtin_tools.helpers import crew_calling, posix_only, refusal, traces


def save(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.fixture
def search(tmp_path):
    return FileSearchTool(tmp_path)


@pytest.mark.slow
def test_an_agent_gets_the_path_number_and_text_of_each_line(search, tmp_path):
    save(tmp_path, {"b.py": "x\n  Bee\n", "a/c.py": "bee\nbeen\n", "a/d.md": "a bee"})
    calls = (
        {"pattern": "bee\b", "ignore_case": True, "files": "*.py"},
        {"pattern": "bee$", "path": "a"},
        {"pattern": "e", "path": "b.py"},
    )
    assert [each.output for each in traces(crew_calling(search, *calls).kickoff())] == [
        "a/c.py:1:bee\nb.py:2:  Bee",
        "a/c.py:1:bee\na/d.md:1:a bee",
        "b.py:2:  Bee",
    ]


@pytest.mark.slow
def test_files_are_found_however_they_were_saved(search, tmp_path):
    ways = {"utf-8": "\r", "utf-8-sig": "\r\n", "utf-16": "\r\n", "utf-32": "\n"}
    save(tmp_path, {way: f"é\f{end}café{end}".encode(way) for way, end in ways.items()})
    save(tmp_path, {"western": "\ncafé".encode("cp1252")})
    found = [f"{way}:2:café" for way in sorted(ways)]
    assert search("^caf.$").splitlines() == [*found, "western:2:caf\ufffd"]
    assert FileSearchTool(tmp_path, encoding="cp1252")("é", "western") == "western:2:café"


@pytest.mark.slow
def test_secrets_and_binary_files_are_left_out(search, tmp_path):
    key = "bee\n-----BEGIN PRIVATE KEY-----\n" + "A" * 64
    save(tmp_path, {".env": "bee", "a/.aws/config": "bee", "a.json": key, "a.png": "bee\0"})
    assert search("bee").startswith("[No matches. Binary files, hidden files, secrets")
    for path, told in {".env": "credentials", "a.json": "credentials", "a.png": "binary"}.items():
        assert told in refusal(search, "bee", path)
    assert "outside the folder" in refusal(search, "bee", "..")
    assert "Check the path" in refusal(search, "bee", "missing")
    assert FileSearchTool(tmp_path, allow=[".env"])("bee") == ".env:1:bee"


@posix_only
def test_links_are_not_followed(tmp_path):
    save(tmp_path, {"out/a": "bee", "in/.env": "bee", "in/b": "bee"})
    for name, target in {"folder": "../out", "file": "../out/a", "env": ".env", "o": "o"}.items():
        (tmp_path / "in" / name).symlink_to(target)
    assert FileSearchTool(tmp_path / "in")("bee") == "b:1:bee"


@pytest.mark.slow
def test_search_and_listing_pass_over_what_is_generated_and_say_so(tmp_path):
    folders = ".git", "__pycache__", "build", "py311", "web/node_modules"
    save(tmp_path, {f"{name}/a.py": "bee" for name in folders} | {"py311/pyvenv.cfg": ""})
    note = "[Passed over: py311/, web/node_modules/. To look in one, give it as the path.]"
    search, listing = FileSearchTool(tmp_path, allow=["*"]), FileListTool(tmp_path)
    assert search("bee") == "build/a.py:1:bee\n" + note.replace(": ", ": .git/, ")
    assert listing(pattern="*.py") == f"build/a.py\n{note}"
    assert search("bee", "web/node_modules") == "web/node_modules/a.py:1:bee"
    assert listing("py311", "*.py") == "py311/a.py"


@pytest.mark.slow
def test_every_cut_is_marked(tmp_path):
    save(tmp_path, {"a": "x" * 2_000_000 + "bee" + "y" * 500 + "\nbee\nbee"})
    long, short, mark = FileSearchTool(tmp_path, max_lines=2)("bee").splitlines()
    assert (long, short) == (f"a:1:…{'x' * 100}bee{'y' * 197}…", "a:2:bee")
    assert mark.startswith("[Cut at 2 lines.")
    assert "Cut" not in FileSearchTool(tmp_path, max_lines=3)("bee")


@pytest.mark.slow
def test_a_pattern_that_never_ends_is_stopped_with_what_it_found(tmp_path):
    save(tmp_path, {"a": "aa\n" + "a" * 60 + "!"})
    told = refusal(FileSearchTool(tmp_path, timeout=2), "(a+)+$")
    assert told.startswith("a:1:aa\n[Stopped after 2 seconds, so there may be more.")


def test_a_bad_pattern_is_explained(search):
    assert "write \\(" in refusal(search, "total(")
    assert "1 to 10,000 characters" in refusal(search, "")


@pytest.mark.slow
@pytest.mark.parametrize("files", ["*.{py,js}", "*.py, *.js", "**/{a,b}.{js,py}", "/*.??"])
def test_several_kinds_of_name_at_once(search, tmp_path, files):
    save(tmp_path, dict.fromkeys(["a.py", "b.js", "c.txt"], "bee"))
    assert search("bee", files=files) == "a.py:1:bee\nb.js:1:bee"
    assert FileListTool(tmp_path)(pattern=files) == "a.py\nb.js"


def test_a_name_with_a_comma_or_braces_matches_itself(tmp_path):
    save(tmp_path, {"a, {b,c}.txt": ""})
    assert FileListTool(tmp_path)(pattern="a, {b,c}.txt") == "a, {b,c}.txt"


@pytest.mark.slow
def test_a_search_says_when_it_could_not_have_matched(search, tmp_path):
    save(tmp_path, {"western": "café".encode("cp1252")})
    assert "[No file has a name like 'py'" in search("caf", files="py")
    assert search("café").endswith("[Not utf-8 text, so matches may be missed: western.]")


@pytest.mark.slow
def test_a_long_line_is_searched_whole(search, tmp_path):
    save(tmp_path, {"a": "x" * (2**20 - 1) + "bee"})
    assert search("bee$").endswith("xbee")
    assert search("^ee").startswith("[No matches.")


@pytest.mark.slow
def test_a_line_over_the_limit_is_named(search, tmp_path):
    save(tmp_path, {"a": "x" * 2**25 + "bee\nbee"})
    assert search("bee") == "a:2:bee\n[A line is too long to search to its end in: a.]"
