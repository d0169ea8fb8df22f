"""The expressions of declared flows."""

import contextlib
import datetime
import json
import random

import pytest
from crewai.flow.expressions import Expression, ExpressionError

STATE = {"n": 7, "text": "Tea", "items": [1, 2, 3], "person": {"name": "Zoë", "age": None}}
NOW = datetime.datetime(2026, 3, 1, 12, tzinfo=datetime.UTC)


def value(source):
    return Expression(source, context={"state": STATE}, now=NOW).evaluate()


def rendered(template):
    return Expression(template, context={"state": STATE}).render_template()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("[1 + 2 * 3, -7 / 2, -7 % 2, 7.0 / 2, 0x10, 1e2]", [7, -3, -1, 3.5, 16, 100.0]),
        ("${ state.n > 5 ? 'big' : 'small' }", "big"),
        (r"""'\u00e9\n' + r'\n' + '''a'b'''""", "é\n\\na'b"),
        ("[has(state.person.age), has(state.other), 'n' in state, 4 in state.items]", [1, 0, 1, 0]),
        ("[state.other || true, false && state.other, true == 1]", [True, False, False]),
        ("state.items.filter(x, x > 1).map(x, {'n': x * state.n})", [{"n": 14}, {"n": 21}]),
        ("[state.items.all(x, x > 0), state.items.exists_one(state, state > 1)]", [True, False]),
        ("[size(state.text), state.text.startsWith('T'), state.text.matches('^t')]", [3, 1, 0]),
        ("[string(state.n), int('12'), double(1), state['person']['name']]", ["7", 12, 1.0, "Zoë"]),
        ("[state.items[-1], has(state.other.name), state.items.min()]", [3, False, 1]),
        ("[now() - duration('36h'), now().getMonth()]", ["2026-02-28T00:00:00Z", 2]),
    ],
)
def test_an_expression_has_its_value(source, expected):
    assert value(source) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("state.other", "no such key 'other'"),
        ("state.items[3]", "no index 3"),
        ("state.text + 1", r"'\+' does not take \(string, int\)"),
        ("1 / 0", "by zero"),
        ("state.text.startswith('T')", "Did you mean 'startsWith'"),
        ("state.text.__class__", "a string has no field"),
        ("1 ? 2 : 3", "must be a bool"),
        ("(" * 101 + "1" + ")" * 101, "100 levels"),
        ("1" + " + 1" * 101, "100 levels"),
        ("-" * 5000 + "1", "100 levels"),
        ("1" + " " * 20_000 + "+ 1", "20,000 characters"),
        ("['ab']" + ".map(x, x + x)" * 60, "over 50,000,000"),
        ("[9]" + ".map(x, x * x)" * 60, "64 bits"),
        ("[1]" + ".map(x, [x, x, x, x])" * 40, "over 50,000,000"),
    ],
    ids=range(14),
)
def test_one_with_no_value_says_why(source, message):
    with pytest.raises(ExpressionError, match=message):
        value(source)


@pytest.mark.slow
def test_nested_macros_have_a_limit():
    with pytest.raises(ExpressionError, match="over 1,000,000 items"):
        value("state.items.all(x, " * 20 + "true" + ")" * 20)


def test_a_template_keeps_the_type_of_a_lone_expression_and_writes_others_as_json():
    template = {"a": [" ${state.items} ", "${state.person}: ${state.person.age}${'}'}", 1, "$ {"]}
    assert rendered(template) == {"a": [[1, 2, 3], '{"name": "Zoë", "age": null}: }', 1, "$ {"]}
    with pytest.raises(ExpressionError, match="unterminated"):
        rendered("${state.n")


def drawn(draw, depth):
    """An expression of whole numbers, and its value."""
    if not depth:
        return draw.choice([("state.n", 7), (str(number := draw.randrange(9)), number)])
    (a, x), (b, y), (c, z) = (drawn(draw, draw.randrange(depth)) for _ in range(3))
    return draw.choice([
        (f"({a} - {b} * {c})", x - y * z),
        (f"({a} - {b} - -{c})", x - y + z),
        (f"({a} < {b} || !({b} != {c}) && true ? {a} : {c})", x if x < y or y == z else z),
        (f"[{a}, {b},].map(v, v + {c})[1]", y + z),
        (f"{{'k': {a}}}.k", x),
    ])  # fmt: skip


@pytest.mark.parametrize("seed", range(10))
def test_drawn_expressions_have_their_values_and_damaged_ones_only_our_error(seed):
    draw = random.Random(seed)
    for _ in range(10):
        source, expected = drawn(draw, 3)
        assert value(source) == expected and rendered(f"=${{{source}}}") == f"={expected}"
        text = "".join(draw.choices("a\"'\\${}\né😀", k=6))
        assert value(json.dumps(text, ensure_ascii=False)) == text
        for piece in draw.choices([*"()[]{}'\"\\.,?:!é", "null", " in ", "1e999", "now()"], k=8):
            at = draw.randrange(len(source))
            with contextlib.suppress(ExpressionError):
                json.dumps(value(source[:at] + piece + source[at + draw.randrange(3) :]))
