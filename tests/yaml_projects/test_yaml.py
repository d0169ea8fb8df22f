import datetime
import json
import math
import re
from random import Random

import pytest

from crewai_py import ConfigError
from crewai_py.project import load_yaml
from tests.support.shared import shared
from tests.yaml_projects import documents


@pytest.fixture
def load(tmp_path):
    def load(text):
        path = tmp_path / "agents.yaml"
        path.unlink(missing_ok=True)  # Some file systems flush a file that is overwritten.
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_yaml(path)

    return load


def real_files():
    lines = shared("data/crew_yaml/cases.jsonl").read_bytes().splitlines()
    return [json.loads(line) for line in lines]


def test_the_files_of_real_projects_give_what_pyyaml_gives(load):
    cases = real_files()
    assert len(cases) > 100
    for case in cases:
        assert repr(load(case["text"])) == repr(case["expect"]), case["path"]


VALUES = {
    "": None,
    "# nothing yet": None,
    "[yes, No, ON, off, y, n, tRue]": [True, False, True, False, "y", "n", "tRue"],
    "[~, null, NULL, None, '~']": [None, None, None, "None", "~"],
    "[010, 08, 0o7, 0x1F, -0b11, 1_000, +7, ٣]": [8, "08", "0o7", 31, -3, 1000, 7, "٣"],
    "[1., .5, -.5, 1e3, 1.0e+3, -.inf, .NaN]": [1.0, 0.5, "-.5", "1e3", 1e3, -math.inf, math.nan],
    "[2024-01-02, 2024-1-2, 1:60]": [datetime.date(2024, 1, 2), "2024-1-2", "1:60"],
    "a: Write on {topic}, see http://x.y/#z # note": {"a": "Write on {topic}, see http://x.y/#z"},
    "a: one\n  two\n\n  three\nb:": {"a": "one two\nthree", "b": None},
    "a: >\n  one \n  two\n\n  # three\n    four\n  5\n\n": {"a": "one  two\n# three\n  four\n5\n"},
    "a: >\n  no final newline": {"a": "no final newline"},
    "- |-\n x\n y\n- |+\n x\n\n- >1\n  x\n- |\n \tx\n- >\n": ["x\ny", "x\n\n", " x\n", "\tx\n", ""],
    "- 'it''s\n  so'\n- \"\\u00e9\\t\\x41\\\n  b\\U0001F600\"": ["it's so", "é\tAb😀"],
    "a:\n- b: 1\n  c: 2\n- - 3\n-\nd: 4": {"a": [{"b": 1, "c": 2}, [3], None], "d": 4},
    '{"a":1, b: [c,\nd, ], e: }': {"a": 1, "b": ["c", "d"], "e": None},
    "# head\n--- # one\n1: a\n'on': b\n...\n# tail": {1: "a", "on": "b"},
    "- &a {x: 1, y: 1}\n- &b\n  y: 2\n  z: 2\n- z: 3\n  <<: [*a, *b]": [
        {"x": 1, "y": 1},
        {"y": 2, "z": 2},
        {"y": 1, "z": 3, "x": 1},
    ],
}


@pytest.mark.parametrize("text", VALUES)
def test_values(text, load):
    assert repr(load(text)) == repr(VALUES[text])


@pytest.mark.parametrize(
    ("text", "line", "advice"),
    [
        ("a:\n\trole: x", 2, "tab here. Replace it with spaces"),
        ("a:\n  goal: >\n\ttext", 3, "tab"),
        ("a:\tx", 1, "tab"),
        ("a: 1\nb\t: x", 2, "tab"),
        ("a:\n\xa0\xa0role: x", 2, "U+00A0"),
        (
            "a:\n  role: {topic}\n",
            2,
            "{topic} does, is taken for a mapping. Put the whole value in",
        ),
        ("a:\n  role: {topic} Analyst\n", 2, "in quotes"),
        ("a:\n  role: {{topic}}\n", 2, "{topic}"),
        ("a:\n  goal:\n    {topic} and more\n", 3, "{topic}"),
        ("a:\n  goal: Note: be brief", 2, "colon in unquoted text"),
        ("a:\n  goal: Cover these:\n    - x", 2, "below a '>'"),
        ("a\n  role: x", 2, "the colon of the key above"),
        ("a:\n  role: x\n   goal: y", 3, "check its indentation"),
        ("- &a {x: 1}\n- <<: *a\n  <<: *a", 3, "'<<' is given twice"),
        ("a:\n    role: x\n  goal: y", 3, "Line it up"),
        ("a:\n  role: x\n  goal:y\n", 3, "a colon and a space"),
        ("a:\n  goal: >\n  text\n", 3, "indent the line"),
        ("a: > text", 1, "Move it to the next line"),
        ("a: 1\n- b", 2, "Indent it below its key"),
        ("a: - b", 1, "in quotes"),
        ("a: [draft] text", 1, "'text' follows a value"),
        ("a: [b, c\nd: e", 1, "needs a ',' or a ']'"),
        ("a: [b,", 1, "the end of the file"),
        ("a: 'it's'", 1, "a quote inside it"),
        ('a: "open\nb: "x"', 1, "Close it"),
        ('a: 1\nb: "open\n', 2, "never closed"),
        ('a: "x\n  C:\\Users"', 2, "Double the backslash"),
        ('a: "\\U00110000"', 1, "not a valid escape"),
        ("a: **Bold**", 1, "in quotes"),
        ("a:\n  role:\xa0x\n  goal: y", 2, "U+00A0 looks like a space"),
        ("a:\n  role: x\n  goal:\xa0y", 3, "U+00A0 looks like a space"),
        ("```yaml\na: 1\n```", 1, "Markdown fence"),
        (f"{2**61 - 1}: x", 1, "over 18 digits"),
        ("- &a {x: 1}\n- &b {<<: *a, x: 2}\n- <<: [*a, *b]", 3, "one mapping twice"),
        ("a: @name", 1, "in quotes"),
        ("a: 10:30", 1, "base 60. Put it in quotes"),
        ("a: 2024-01-02 03:04:05", 1, "timestamp"),
        ("a: 2024-13-02", 1, "not a valid one"),
        ("a: !!python/object/apply:print [x]", 1, "Tags are not supported"),
        ("? a\n: b", 1, "not supported"),
        ("a: 1\n---\nb: 2", 2, "one document"),
        ("...", 1, "one document"),
        ("a: &base 1\nb: *bsae", 2, "Did you mean 'base'?"),
        ("a: &x [*x]", 1, "No anchor &x is complete"),
        ("a: &x 1\nb: &x 2", 2, "two anchors"),
        ("a: &x &y 1", 1, "another anchor"),
        ("a: 1\n<<: text", 2, "takes mappings"),
        ("a: 1\nb: x\u2028y", 2, "U+2028"),
        ("a: 1\r\nb: café".encode("cp1252"), 2, "Save the file as UTF-8"),
        ("a: 1".encode("utf-16-le"), 1, "save the file as UTF-8"),
    ],
)
def test_a_refusal_names_the_file_the_line_and_the_fix(text, line, advice, load):
    with pytest.raises(ConfigError, match=rf"agents\.yaml, line {line}: .*{re.escape(advice)}"):
        load(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_as_people_save_it_gives_the_same_value(encoding, newline, load):
    text = "a:\n  role: >\n    Café\n    owner\n".replace("\n", newline)
    assert load(text.encode(encoding)) == {"a": {"role": "Café owner\n"}}


def chain(links, width):
    lines = [f"- &a{n + 1} [{', '.join([f'*a{n}'] * width)}]" for n in range(links)]
    return "\n".join(["- &a0 text", *lines])


LIMITS = {
    "bytes": ("#" * 1_000_000, "#" * 1_000_001, "over 1,000,000 bytes"),
    "brackets": ("[" * 50 + "]" * 50, "[" * 100_000, "over 50 deep"),
    "dashes": ("- " * 50, "- " * 10_000, "over 50 deep"),
    "deep aliases": (chain(49, 1), chain(50, 1), "over 50 deep"),
    "wide aliases": (chain(5, 10), chain(12, 10), "over 10,000,000 characters"),
    "key": ("k" * 1000 + ":", "k" * 1025 + ":", "over 1024 characters"),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_limits(limit, load):
    within, beyond, cause = LIMITS[limit]
    load(within)
    with pytest.raises(ConfigError, match=cause):
        load(beyond)


def test_a_path_that_is_no_file(tmp_path):
    (tmp_path / "agents.yml").touch()
    with pytest.raises(ConfigError, match=r"no file .*agents\.yaml\. Did you mean .*agents\.yml"):
        load_yaml(tmp_path / "agents.yaml")
    with pytest.raises(ConfigError, match="cannot be read"):
        load_yaml(tmp_path)
    with pytest.raises(ConfigError, match="takes a path"):
        load_yaml(None)


def test_any_value_in_any_style_is_read_back(load):
    random = Random(1)
    for _ in range(300):
        value, text = documents.known(random)
        assert repr(load(text)) == repr(value), text


def test_any_text_gives_a_value_or_a_refusal_with_one_of_its_lines(load):
    random, refused = Random(2), 0
    for _ in range(1000):
        text = documents.any_document(random)
        try:
            load(text)
        except ConfigError as error:
            refused += 1
            line = int(re.search(r"\.yaml, line (\d+): \S", str(error))[1])
            assert line <= len(text.splitlines()) + 1, text
    assert 200 < refused < 800


@pytest.mark.interop
def test_whatever_is_read_is_what_pyyaml_reads(load):
    yaml = pytest.importorskip("yaml")
    random, read = Random(3), 0
    real = [case["text"][:600] for case in real_files()]
    texts = [documents.any_document(random) for _ in range(20_000)]
    texts += [documents.mutated(random, text) for text in real * 10]
    for text in [*VALUES, *texts]:
        try:
            value = load(text)
        except ConfigError:
            continue
        read += 1
        assert repr(value) == repr(yaml.safe_load(text)), text
    assert read > 6000


@pytest.mark.parametrize("text", ["Write about #bees and wasps", "Ticket #12"])
def test_a_text_is_not_cut_short_at_a_hash(tmp_path, text):
    (path := tmp_path / "a.yaml").write_text(f"a: true #false\nb: two words # note\nc: {text}\n")
    with pytest.raises(ConfigError, match=r"line 3.*would drop the text from '#"):
        load_yaml(path)


def test_a_key_given_twice_takes_its_last_value_with_a_warning(load, caplog):
    assert repr(load("a:\n  role: x\n  goal: y\n  role: z")) == "{'a': {'role': 'z', 'goal': 'y'}}"
    assert "line 4: The key 'role' replaces the one on line 2" in caplog.text
    assert load("a: 1\n" * 1000) == {"a": 1} and len(caplog.records) == 11
