"""Time, words, JSON and regular expressions."""

import json
import random
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from crewai_py.tools import CurrentTimeTool, JSONTool, RegexTool, WordCountTool
from tests.builtin_tools.helpers import crew_calling, refusal, traces

ZONES = {"UTC": 0, "z": 0, "UTC+2": 2, "GMT -3": -3, "+05:30": 5.5, "-0330": -3.5}
ZONES |= {"Asia/Kolkata": 5.5, "asia/tokyo": 9, "Hong Kong": 8}
DOCUMENT = '{"users": [{"name": "Zoë", "id": 12345678901234567890.10}], "a.b": null, "n": 1e999}'
JSON, REGEX = "action data path overlay", "action pattern text replacement"


def named(arguments, names):
    return dict(zip(names.split(), arguments, strict=False))


@pytest.mark.parametrize("zone", ZONES)
def test_the_time_is_now_in_the_zone_asked_for(zone):
    for told in CurrentTimeTool()(zone), CurrentTimeTool(zone)():
        time = datetime.fromisoformat(told.split()[0])
        assert time.utcoffset() == timedelta(hours=ZONES[zone])
        assert abs(time - datetime.now(UTC)) < timedelta(minutes=1)
        assert f"({time:%A}, " in told


def test_the_default_zone_is_the_machines():
    time = datetime.fromisoformat(CurrentTimeTool()().split()[0])
    assert time.utcoffset() == datetime.now().astimezone().utcoffset()


@pytest.mark.parametrize("zone", ["Mars", "../zoneinfo/UTC", "UTC+25", "Europe", "\0"])
def test_an_unknown_zone_is_refused_with_an_example(zone):
    assert "America/New_York" in refusal(CurrentTimeTool(), zone)


@pytest.mark.slow
def test_with_no_zone_database_offsets_work_and_names_say_what_to_install():
    code = (
        "import zoneinfo; zoneinfo.reset_tzpath([])\n"
        "from crewai_py.tools import CurrentTimeTool as T; print(T()('UTC+1')); T()('Asia/Tokyo')"
    )
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-Sc", code], cwd=root, capture_output=True, text=True)
    assert "+01:00" in done.stdout
    assert "pip install tzdata" in done.stderr.splitlines()[-1]


def test_words_are_split_at_white_space_and_characters_are_code_points():
    assert WordCountTool()(" olá\tmundo\n🙂 ") == "words=3 characters=13"
    assert WordCountTool()("") == "words=0 characters=0"


@pytest.mark.parametrize(
    ("arguments", "answer"),
    [
        (("query", DOCUMENT, "users.0.name"), '"Zoë"'),
        (("query", DOCUMENT, "$.users[-1]['id']"), "12345678901234567890.10"),
        (("query", DOCUMENT, '["a.b"]'), "null"),
        (("query", {"$ref": [1.5]}, "$ref"), "[1.5]"),
        (("parse", f"\ufeff {DOCUMENT}\r\n"), DOCUMENT),
        (("keys", DOCUMENT), '["a.b", "n", "users"]'),
        (("keys", DOCUMENT, "users.0"), '["id", "name"]'),
        (("validate", "[]"), "The JSON is valid."),
        (("merge", '{"a": {"x": 1}, "b": 2}', "", {"a": {}}), '{"a": {}, "b": 2}'),
    ],
)
def test_json_is_queried_with_its_numbers_unchanged(arguments, answer):
    assert JSONTool()(**named(arguments, JSON)) == answer


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("validate", '{"a":\n 1 2}'), "line 2 column 4"),
        (("validate", "[NaN]"), "NaN is not a number"),
        (("query", DOCUMENT, "user"), "the keys users, a.b, n"),
        (("query", DOCUMENT, "users.1"), "a list of 1"),
        (("query", DOCUMENT, "users.0.name.0"), "a single value"),
        (("keys", "[1]"), "must be a JSON object"),
        (("merge", "{}"), "overlay is not valid JSON"),
        (("parse", "[" * 102 + "]" * 102), "nested over 100"),
        (("parse", "[" * 400_000 + "]" * 400_000), "nested over 100"),
        (("parse", " " * 2**21), "over 1,048,576"),
        (("format", "[" * 90 + "0," * 30_000 + "0" + "]" * 90), "result is over"),
        (("sort", "{}"), "must be query"),
    ],
)
def test_a_json_refusal_names_the_cause(arguments, cause):
    assert cause in refusal(JSONTool(), **named(arguments, JSON))


def random_json(rng, depth):
    if not depth or rng.random() < 0.2:
        return rng.choice([None, True, False, 0, -1.5, 10**30, "", 'é"\\\n', "7"])
    items = [random_json(rng, depth - 1) for _ in range(rng.randrange(4))]
    return items if rng.random() < 0.5 else dict(zip(["a", "0", "ü b"], items, strict=False))


def test_random_json_is_printed_as_the_standard_library_prints_it_and_every_path_leads_there():
    rng, tool = random.Random(3), JSONTool()
    for _ in range(300):
        text, path = json.dumps(value := random_json(rng, 4)), []
        assert tool(text, action="format") == json.dumps(value, indent=2, ensure_ascii=False)
        while value and isinstance(value, list | dict) and rng.random() < 0.8:
            path.append(rng.choice(list(value) if isinstance(value, dict) else range(len(value))))
            value = value[path[-1]]
        assert tool(text, ".".join(map(str, path))) == json.dumps(value, ensure_ascii=False)


def test_a_model_may_give_json_as_text_or_as_itself():
    calls = [{"data": data, "path": "a"} for data in ('{"a": 1}', {"a": 2})]
    assert [each.output for each in traces(crew_calling(JSONTool(), *calls).kickoff())] == [
        "1",
        "2",
    ]


@pytest.mark.parametrize(
    ("arguments", "answer"),
    [
        (("match", r"(\w+)@(x)?", "to zoë@y"), {"match": "zoë@", "groups": ["zoë", None]}),
        (("match", "z", "abc"), None),
        (("find_all", "(?i)\bcat\b", "Cat concat cat"), ["Cat", "cat"]),
        (("replace", r"(\d+)-(\d+)", "1-2 🙂", r"\2-\1"), "2-1 🙂"),
        (("split", r",\s*", "a, b,c"), ["a", "b", "c"]),
        (("test", "[[a]$", "a" * 500_000), True),
    ],
)
def test_regular_expressions_are_pythons(arguments, answer):
    assert RegexTool()(**named(arguments, REGEX)) == answer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("test", "(a", ""), "missing ), unterminated subpattern"),
        (("replace", "a", "a", r"\3"), "invalid group reference"),
        (("replace", "", "a" * 100_000, "b" * 100_000), "too large"),
        (("find_all", "(?=(.*))", "a" * 100_000), "too large"),
        (("test", "a", "a" * 2**21), "over 1,048,576"),
        (("grep", "a", "a"), "must be find_all"),
    ],
)
def test_a_regex_refusal_names_the_cause(arguments, cause):
    assert cause in refusal(RegexTool(), **named(arguments, REGEX))


@pytest.mark.slow
def test_a_runaway_pattern_is_stopped_and_the_model_told_why():
    call = {"action": "test", "pattern": "(a+)+$", "text": "a" * 80 + "b"}
    [trace] = traces(crew_calling(RegexTool(timeout=0.2), call).kickoff())
    assert trace.failed
    assert "over 0.2 seconds. Simplify" in trace.output


def test_matching_does_not_load_files_from_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "json.py").write_text("raise SystemExit('loaded')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert RegexTool()("a", "a", "test") is True
