import pickle
import re

import pytest

from crewai_py.errors import ConfigError, CrewError
from crewai_py.schema import InvalidValue, Shape, validate

INT, STR, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


def obj(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def nested(depth, wrap, value=None):
    for _ in range(depth):
        value = wrap(value)
    return value


PETS = {"oneOf": [obj(kind={"const": "cat"}, lives=INT), obj(kind={"const": "dog"}, breed=STR)]}


@pytest.mark.parametrize(
    ("value", "schema", "problem"),
    [
        (
            {"items": [{"age": 1}, {"age": 2}, {"age": "old"}]},
            obj(items={"items": obj(age=INT)}),
            'items[2].age: expected integer, got string "old"',
        ),
        ({"a": {}}, obj(a=obj(b=INT)), 'a: missing required property "b"'),
        ({"a": 1, "b": 1, "c": 1}, obj(a=INT, b=INT), 'unknown property "c"; use only "a" and "b"'),
        ({"c": 1}, obj(), 'unknown property "c"; leave it out'),
        (
            {"c": 1},
            {"allOf": [{"properties": {"a": INT}}], "unevaluatedProperties": False},
            'unknown property "c"; use only "a"',
        ),
        ({"a b": []}, {"additionalProperties": INT}, '["a b"]: expected integer, got array'),
        (3, {**STR, "enum": ["a", "b", "c"]}, 'expected "a", "b" or "c", got integer 3'),
        (True, INT, "expected integer, got boolean true"),
        (True, {"enum": [1]}, "expected 1, got boolean true"),
        ("x", {"anyOf": [INT, NULL]}, 'expected integer, got string "x"'),
        ([], {"anyOf": [INT, STR]}, "expected integer or string, got array"),
        ({"a": None}, {"anyOf": [NULL, obj(a=INT)]}, "a: expected integer, got null"),
        (0, {"anyOf": [STR, {**INT, "minimum": 1}]}, "expected at least 1, got 0"),
        ({"kind": "dog"}, PETS, 'missing required property "breed"'),
        ({"kind": "cow"}, PETS, 'kind: expected "cat" or "dog", got string "cow"'),
        (1, {"oneOf": [INT, {}]}, "integer 1 fits 2 alternatives, but must fit only one"),
        ([1, 2, 1.0], {"uniqueItems": True}, "expected unique items, but [2] repeats [0]"),
        ("", {"minLength": 1}, "expected at least 1 character, got 0"),
        ([1], {"items": False}, "[0]: no value is allowed here"),
        ({"a": 1}, {"not": {"required": ["a"]}}, 'having "a" is not allowed here'),
        ([float("nan")], {}, "[0]: NaN is not a JSON number"),
        (float("inf"), {"type": "number"}, "Infinity is not a JSON number"),
        ({"a": b""}, {}, "a: a Python bytes is not a JSON value"),
        ({1: 1}, {}, "property names must be strings, got a Python int"),
        ("\ud800", INT, 'expected integer, got string "\\ud800"'),
    ],
)
def test_a_problem_gives_the_path_and_the_reason(value, schema, problem):
    assert validate(value, schema) == [problem]


def test_problems_stay_short_however_large_the_value():
    long = "x" * 100_000
    schema = obj(a=INT, b={"enum": list(range(5000))}, c={"pattern": "y"}, d={"maximum": 1})
    problems = validate({"a": long, "b": [long], "c": long, "d": 10**5000, long: 1}, schema)
    assert len(problems) == 5
    assert max(map(len, problems)) < 300
    assert validate(["x"] * 1000, {"items": INT})[50:] == ["and 950 more"]


def test_numbers_are_exact_at_any_size():
    assert validate(10**400, {"multipleOf": 0.5, "minimum": 1e308}) == []
    assert validate(10**400 + 1, {"multipleOf": 2})
    assert validate(0.3, {"multipleOf": 0.1}) == []


@pytest.mark.slow
def test_unique_items_copes_with_a_long_array():
    assert validate([{"n": [n]} for n in range(30_000)], {"uniqueItems": True}) == []


@pytest.mark.slow
def test_deep_values_work_up_to_the_limit_and_are_refused_past_it():
    hops = nested(20, lambda inner: {"allOf": [inner]}, {"$ref": "#"})
    schema = {"type": ["array", "integer"], "items": hops}
    assert validate(nested(128, lambda v: [v], 1), schema) == []
    assert Shape(schema).load(nested(128, lambda v: [v], "1")) == nested(128, lambda v: [v], 1)
    cycle = []
    cycle += [cycle, cycle]
    for value in (nested(129, lambda v: [v]), nested(50_000, lambda v: {"a": v}), cycle):
        assert validate(value, schema) == ["nested too deeply: the limit is 128 levels"]
        assert Shape(schema).coerce(value) is value


def test_a_schema_may_spell_out_a_hundred_levels():
    assert validate(nested(100, lambda v: {"a": v}, 1), nested(100, lambda s: obj(a=s), INT)) == []


def test_nested_unions_do_not_multiply_the_work():
    """At three branches a level, this would never end if they did."""
    schema = {"anyOf": [*(obj(op={"const": op}, of={"$ref": "#"}) for op in "abc"), INT]}
    wrap = lambda v: {"op": "c", "of": v}  # noqa: E731
    [problem] = validate(nested(100, wrap, "x"), schema)
    assert problem.endswith('of.of: expected object or integer, got string "x"')
    assert Shape(schema).load(nested(100, wrap, "7")) == nested(100, wrap, 7)
    steps = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}
    assert len(validate("x", {"$ref": "#/$defs/0", "$defs": {**steps, "60": INT}})) == 1


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        ("^a$", "a", "a\n"),
        (r"^\d\w$", "1a", "٣é"),
        (r"^\s\S$", "\u2003é", "\u2003\ufeff"),
        (r"^[\S]$", "é", "\xa0"),
        ("^.$", "😀", "\r"),
        (r"^(?<a>.)\k<a>(?<!b)$", "aa", "ab"),
        (r"^[\p{Lu}\d]\P{L}$", "É-", "éa"),
        (r"^[\w-.]+$", "a-b.c", "a,b"),
        ("^[[&&$.]+$", "[&$.", "a"),
        ("^[^]$|[]", "\n", "ab"),
        (r"^\u{1F600}\ud83d\ude00\cJ\$$", "😀😀\n$", "u"),
        ("^a{,2}$", "a{,2}", "aa"),
    ],
)
def test_patterns_mean_what_they_do_in_javascript(pattern, good, bad):
    assert validate(good, {"pattern": pattern}) == []
    assert validate(bad, {"pattern": pattern})


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        (
            "date-time",
            "2025-01-31T09:30:00.5+02:00 1998-12-31t23:59:60z",
            "2025-01-31T09:30:00 2025-01-31",
        ),
        ("date", "2024-02-29", "2025-02-29 20250131 2025-1-3 ২০২৫-01-31"),
        ("time", "09:30:00Z 15:59:60-08:00", "24:00:00Z 09:30:00 12:00:60Z 01:00:00+24:00"),
        ("duration", "P1Y2M3DT4H5M6S P2W PT0S", "P PT P1DT P1H P1Y2W P2D1Y 1D"),
        ("email", 'a.b+c@example.com "a@b"@c', "a a@ .a@b.c a..b@c.d a@-b.c"),
        ("uri", "https://a.b/c?d=%20#e urn:a:b ldap://[::1]/c", "/path //a.b a:%zz a:b#c#d a:é"),
        ("uri-reference", "/path ../a?b #c https://a.b", "\\\\share #a\\b 1:b"),
        ("uuid", "123E4567-e89b-12d3-a456-426614174000", "123e4567e89b12d3a456426614174000"),
        ("ipv4", "192.0.2.1", "192.0.2 256.0.0.1 01.0.0.1"),
        ("ipv6", "2001:db8::1", "1::2::3 fe80::1%eth0"),
    ],
)
def test_formats_are_asserted_only_on_request(name, good, bad):
    for text in good.split():
        assert validate(text, {"format": name}, formats=True) == []
        assert validate(text + "\n", {"format": name}, formats=True)
    for text in bad.split():
        assert validate(text, {"format": name}) == []
        assert validate(text, {"format": name}, formats=True)[0].startswith(f"expected {name} like")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"definitions": {"n": INT}, "$ref": "#/definitions/n", "minimum": 5}, 1, "x"),
        ({"definitions": {"n": {"$id": "#n", **INT}}, "items": {"$ref": "#n"}}, [1], ["x"]),
        ({"items": [INT, STR], "additionalItems": False}, [1, "a"], [1, "a", 2]),
        ({"items": [INT], "properties": {"a": {"$ref": "#/items/0"}}}, {"a": 1}, {"a": "x"}),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"dependencies": {"a": {"required": ["b"]}}}, {"c": 1}, {"a": 1}),
        ({"minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"components": {"n": INT}, "items": {"$ref": "#/components/n"}}, [1], ["x"]),
    ],
)
def test_older_drafts_work(schema, good, bad):
    assert validate(good, DRAFT_7 | schema) == []
    assert validate(bad, DRAFT_7 | schema)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (obj(a={"type": "str"}), '#/properties/a/type: it must be "null", "boolean"'),
        (obj(a={"required": True}), "#/properties/a/required: it must be a list of property names"),
        (obj(a="string"), '#/properties/a: it must be a schema such as {"type": "string"}'),
        (obj(a={"type": str}), "properties.a.type: a Python type is not a JSON value"),
        ({"pattern": "("}, "#/pattern: correct the regular expression (missing )"),
        ({"patternProperties": {r"\p{Klingon}": {}}}, "is not a general category"),
        ({"$ref": "#/$defs/gone"}, "#/$ref: '#/$defs/gone' points at nothing"),
        ({"$ref": "#"}, "leads back to it without end"),
        ({"anyOf": [INT, {"not": {"$ref": "#"}}]}, "leads back to it without end"),
        ({"$ref": "other.json"}, "never fetches a schema"),
        ({"$id": "https://example.com/", "$ref": "//["}, "must be a URI"),
        ({"multipleOf": 0}, "a number above 0"),
        ({"anyOf": []}, "a list of schemas"),
        (None, "#: it must be a schema"),
    ],
)
def test_a_malformed_schema_is_refused_with_the_place_and_the_fix(schema, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        validate(1, schema)


def test_a_bottomless_schema_is_refused():
    with pytest.raises(ConfigError, match="nested too deeply"):
        validate(1, {"const": nested(5000, lambda v: {"a": v})})


def test_editing_a_schema_takes_effect():
    schema = {"type": "string"}
    assert validate(1, schema)
    schema["type"] = "integer"
    assert validate(1, schema) == []


def test_invalid_value_survives_pickling():
    with pytest.raises(InvalidValue) as caught:
        Shape(list[int]).load(["a", "b"])
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, CrewError) and isinstance(copy, ValueError)
    assert (str(copy), copy.problems) == (str(caught.value), caught.value.problems)
    assert len(copy.problems) == 2
