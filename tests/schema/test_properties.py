"""Seeded random types, schemas and values."""

import copy
import dataclasses
import json
import random
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict
from uuid import UUID

import pytest

from crewai_py.errors import ConfigError
from crewai_py.schema import Shape, to_json, validate

Mixed = Enum("Mixed", {"A": "a", "B": 2})
ZONES = [None, UTC, timezone(timedelta(hours=-5, minutes=-30))]
WORDS = ["", "a", "A", "ab", "12", "1.5", "true", "null", "[1]", "é😀", "2025-01-31"]
KEYS = {
    str: lambda r: r.choice(WORDS),
    int: lambda r: r.randint(-(10**20), 10**20),
    Mixed: lambda r: r.choice(list(Mixed)),
    date: lambda r: date.fromordinal(r.randint(1, 3_000_000)),
    UUID: lambda r: UUID(int=r.getrandbits(128)),
}
SCALARS = KEYS | {
    bool: lambda r: r.random() < 0.5,
    float: lambda r: r.choice([3.0, 1e300, r.random()]),
    Decimal: lambda r: Decimal(r.randint(-999, 999)).scaleb(r.randint(-30, 30)),
    datetime: lambda r: datetime(2025, 1, 31, 9, 30, 0, r.choice([0, 5]), r.choice(ZONES)),
    time: lambda r: time(r.randrange(24), 30, 0, r.choice([0, 5]), r.choice(ZONES)),
    timedelta: lambda r: timedelta(
        r.choice([0, -3, 10**8]), r.choice([0, 10, 3660]), r.randrange(2)
    ),
    Path: lambda r: Path("a", r.choice(WORDS)),
    Literal[1, "one", None]: lambda r: r.choice([1, "one", None]),
}


def random_type(r, depth):
    """A type, and a function that makes values of it."""
    scalar, make_scalar = r.choice(list(SCALARS.items()))
    if depth == 0:
        return scalar, make_scalar
    key, make_key = r.choice(list(KEYS.items()))
    (a, make_a), (b, make_b) = random_type(r, depth - 1), random_type(r, r.randrange(depth))
    data = dataclasses.make_dataclass("Data", [("a", a), ("b", b)])
    named = NamedTuple("named", [("a", a)])  # noqa: UP014
    keyed = TypedDict("keyed", {"a b": a})

    def some(make):
        return [make(r) for _ in range(r.randrange(4))]

    return r.choice(
        [
            (list[a], lambda r: some(make_a)),
            (tuple[a, ...], lambda r: tuple(some(make_a))),
            (tuple[a, b], lambda r: (make_a(r), make_b(r))),
            (frozenset[scalar], lambda r: frozenset(some(make_scalar))),
            (dict[key, a], lambda r: {k: make_a(r) for k in some(make_key)}),
            (a | None, lambda r: r.choice([None, make_a(r)])),
            (list[a] | scalar, lambda r: r.choice([some(make_a), make_scalar(r)])),
            (data, lambda r: data(make_a(r), make_b(r))),
            (named, lambda r: named(make_a(r))),
            (keyed, lambda r: {"a b": make_a(r)}),
        ]
    )


def random_value(r, depth=2):
    kind = r.randrange(4 if depth else 2)
    if kind < 2:
        return r.choice([WORDS, [None, True, False, 0, 1, 1.0, 2, 2.5, -3, 12]][kind])
    items = {name: random_value(r, depth - 1) for name in r.sample("abc", r.randrange(4))}
    return items if kind == 2 else list(items.values())


def random_schema(r, depth=3):
    if r.random() < 0.1:
        return r.random() < 0.7
    kinds = ["null", "boolean", "integer", "number", "string", "array", "object"]
    counts = [
        m + of for m in ("min", "max") for of in ("Length", "Items", "Properties", "Contains")
    ]
    makers = {
        "type": lambda: r.sample(kinds, r.randint(1, 3)),
        "enum": lambda: [random_value(r, 1) for _ in range(3)],
        "const": lambda: random_value(r, 1),
        "required": lambda: r.sample("abc", r.randrange(3)),
        "dependentRequired": lambda: {"a": ["b"]},
        "uniqueItems": lambda: True,
        "pattern": lambda: r.choice(["^a", "[0-9]$"]),
        "minimum exclusiveMaximum multipleOf": lambda: r.choice([0.5, 1, 2]),
        " ".join(counts): lambda: r.randrange(3),
    }
    if depth:

        def sub():
            return random_schema(r, depth - 1)

        makers |= {
            "allOf anyOf oneOf prefixItems": lambda: [sub(), sub()],
            "anyOf oneOf": lambda: [sub(), sub(), sub()],
            "not if then else contains propertyNames": sub,
            "items additionalProperties": lambda: r.choice([sub(), {"$ref": "#"}]),
            "unevaluatedItems unevaluatedProperties": sub,
            "properties patternProperties dependentSchemas": lambda: {"a": sub(), "b": sub()},
        }
    picked = r.sample(list(makers), r.randint(1, 3))
    return {r.choice(names.split()): makers[names]() for names in picked}


def test_a_typed_value_survives_the_trip_through_json():
    for seed in range(400):
        r = random.Random(seed)
        hint, make = random_type(r, r.randrange(4))
        shape = Shape(hint)
        for value in (make(r) for _ in range(5)):
            stored = json.loads(json.dumps(to_json(value), allow_nan=False))
            assert shape.problems(stored) == [], seed
            assert shape.load(stored) == value, seed


@pytest.mark.slow
def test_coercion_keeps_valid_values_and_never_edits_its_input():
    for seed in range(1000):
        r = random.Random(seed)
        shape = Shape({"allOf": [random_schema(r)]})
        for value in (random_value(r) for _ in range(8)):
            before = copy.deepcopy(value)
            coerced = shape.coerce(value)
            assert repr(value) == repr(before), seed
            assert shape.problems(value) or (coerced == value and not shape.problems(coerced)), seed


def test_any_value_under_any_keyword_works_or_is_a_config_error():
    r = random.Random(0)
    samples = [random_schema(r, 1) for _ in range(500)]
    keywords = {keyword for each in samples if isinstance(each, dict) for keyword in each}
    keywords |= {"$ref", "$id", "$anchor", "$dynamicRef", "$dynamicAnchor", "$defs", "$schema"}
    keywords |= {"format", "dependencies", "additionalItems", "exclusiveMinimum"}
    accepted = 0
    for _ in range(5000):
        schema = {keyword: random_value(r) for keyword in r.sample(sorted(keywords), 2)}
        with suppress(ConfigError):
            shape = Shape(schema)
            accepted += isinstance(shape.problems(shape.coerce(random_value(r))), list)
    assert 100 < accepted < 4900


@pytest.mark.interop
def test_verdicts_agree_with_the_jsonschema_package():
    jsonschema = pytest.importorskip("jsonschema")
    verdicts = []
    for seed in range(5000):
        r = random.Random(seed)
        schema = random_schema(r)
        theirs = jsonschema.Draft202012Validator(schema)
        for value in (random_value(r) for _ in range(10)):
            verdicts.append(not validate(value, schema))
            assert verdicts[-1] == theirs.is_valid(value), (schema, value)
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8
