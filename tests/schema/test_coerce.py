import copy
from dataclasses import dataclass
from datetime import date
from typing import Any, Literal

import pytest

from crewai_py.schema import InvalidValue, Shape


@dataclass
class Query:
    text: str
    limit: int = 10
    after: int | None = 5


REPAIRS = [
    (int, " 12 ", 12),
    (int, "12.0", 12),
    (int, "1e23", 10**23),
    (int, 3.0, 3),
    (list[int | None], [3.0], [3]),
    (float, "1.5", 1.5),
    (bool, "True", True),
    (str, 12, "12"),
    (str | None, 15, "15"),
    (list[int], '[1, "2"]', [1, 2]),
    (list[int], "(1, 2)", [1, 2]),
    (dict[str, Any], "{'a': None, 'b': 'x\\n'}", {"a": None, "b": "x\n"}),
    (list[str], "a", ["a"]),
    (list[int] | None, "7", [7]),
    (tuple[int, str], ["1", 2], [1, "2"]),
    (int | list[int], "12", 12),
    (int | float, "12", 12),
    (Literal["red", "blue"], "RED", "red"),
    (Literal[1, "all"], "1", 1),
    (int | None, "None", None),
    (date | None, "null", None),
    (list[str] | None, "null", None),
    (Query, {"text": 1, "limit": None, "after": None}, {"text": "1", "after": None}),
    (list[Query] | None, ['{"text": "a", "limit": "3"}'], [{"text": "a", "limit": 3}]),
    ({"allOf": [{"$ref": "#/$defs/n"}], "$defs": {"n": {"type": "integer"}}}, "4", 4),
    (
        {"if": {"type": "object"}, "then": {"additionalProperties": {"const": 1}}},
        {"a": "1"},
        {"a": 1},
    ),
]
LEFT_ALONE = [
    *((int, value) for value in (3.7, "3.7", "1,250", "007", "1_000", "", True, "true", None, [1])),
    *((float, value) for value in ("nan", "1e999", "0.12345678901234567890123")),
    *((list[str], value) for value in ("", None, "None", '["a", "b', "['\\d']")),
    (bool, 1),
    (str, True),
    (str, 3.10),
    (str, {"a": 1}),
    (str | None, "null"),
    (int | str, "12"),
    (int | str, 3.7),
    (int | float, 3.0),
    (Any, 3.0),
    ({"anyOf": [{"type": "integer", "minimum": 0}, {"type": "string"}]}, -1),
    (list[int], "x"),
    (list[int], "(5)"),
    (list[float], "[NaN]"),
    (list[int] | list[str], "5"),
    (Literal["a", "A"], " a"),
    (Literal["none", "all"] | None, "None"),
    (Query, {"text": None}),
    (Query, {"text": "a"}),
    ({"type": "array", "items": {"$ref": "#"}}, 1),
]


@pytest.mark.parametrize(("spec", "given", "expected"), REPAIRS)
def test_a_slip_with_one_reading_is_repaired(spec, given, expected):
    before = copy.deepcopy(given)
    assert repr(Shape(spec).coerce(given)) == repr(expected)
    assert repr(given) == repr(before)


@pytest.mark.parametrize(("spec", "given"), LEFT_ALONE)
def test_what_is_valid_ambiguous_or_would_lose_something_is_left_alone(spec, given):
    assert Shape(spec).coerce(given) is given


def test_hostile_text_is_only_a_wrong_value():
    for text in ("[" * 50_000, "(" * 150 + "[", "[" + "-" * 50_000 + "1]", "9" * 9000, "[\0]"):
        assert Shape(list[int]).coerce(text) is text


def test_only_what_could_not_be_repaired_is_reported():
    with pytest.raises(InvalidValue) as caught:
        Shape(Query | None).load({"text": 5, "limit": "many"})
    assert caught.value.problems == ['limit: expected integer, got string "many"']


def test_a_json_schema_loads_as_coerced_json_with_formats_asserted():
    shape = Shape(
        {"properties": {"n": {"type": "integer", "default": 1}, "on": {"format": "date"}}}
    )
    assert shape.load({"n": "2", "on": "2025-01-31"}) == {"n": 2, "on": "2025-01-31"}
    assert shape.load({}) == {}
    assert shape.problems({"on": "soon"}) == ['on: expected date like "2025-01-31", got "soon"']
