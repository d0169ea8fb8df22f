"""Evaluates a tree of the Common Expression Language over JSON data.

An expression reaches only the data that it is given, and the functions in this file's tables.
Unlike the standard, it lets whole numbers and fractions mix.
"""

from __future__ import annotations

import json
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from crewai_py._util.checks import suggestion
from crewai_py.compat.flow.cel_syntax import ExpressionError, Node

MAX_ITEMS = 1_000_000
"""How many the macros of one expression may visit. Nested macros multiply."""
MAX_SIZE = 50_000_000
"""Of what one expression builds, in characters. Each `.map(x, x + x)` doubles it."""
_ITEM_SIZE = 8

_TYPES = {
    bool: "bool",
    int: "int",
    float: "double",
    str: "string",
    list: "list",
    dict: "map",
    type(None): "null",
    datetime: "timestamp",
    timedelta: "duration",
}
_SECONDS = {"d": 86400, "h": 3600, "ms": 1e-3, "m": 60, "s": 1, "us": 1e-6, "ns": 1e-9}
_SPAN = rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_SECONDS)})"

Variables = Mapping[str, Any]


def evaluate(tree: Node, variables: Variables, now: datetime) -> Any:
    """The value as JSON data, in which a timestamp or a duration is text."""
    try:
        return _as_data(_Evaluation(now).value(tree, variables))
    except RecursionError:
        raise ExpressionError("its value is nested too deeply. Use a code action.") from None


class _TooMuchWork(ExpressionError):
    """Unlike other errors, it is not set aside when the other side of `&&` or `||` decides."""


class _Evaluation:
    def __init__(self, now: datetime) -> None:
        self._now, self._visited, self._measured = now, 0, 0
        self._sizes: dict[int, tuple[Any, int]] = {}
        """By id, the lists and maps that it has measured."""

    def value(self, node: Node, variables: Variables) -> Any:
        value = self._value(node, variables)
        is_built = node.kind in ("list", "map", "macro") or node[:2] == ("operator", "+")
        if is_built and max(self._size(value), self._measured * _ITEM_SIZE) > MAX_SIZE:
            raise _TooMuchWork(f"it builds over {MAX_SIZE:,} characters. Use a code action.")
        return value

    def _size(self, value: Any) -> int:
        """About that of its JSON, in which a part counts each time that it occurs."""
        if not isinstance(value, list | dict):
            return len(value) if isinstance(value, str) else _ITEM_SIZE
        if id(value) not in self._sizes:
            self._measured += len(value)
            parts = value.values() if isinstance(value, dict) else value
            self._sizes[id(value)] = value, sum(_ITEM_SIZE + self._size(each) for each in parts)
        return self._sizes[id(value)][1]

    def _value(self, node: Node, variables: Variables) -> Any:
        if node.kind == "value":
            return node.value
        if node.kind == "name":
            return _item(variables, node.value)
        if node.kind == "macro":
            return self._macro(node, variables)
        if node.kind == "operator" and node.value in ("&&", "||"):
            return self._decided(node.value == "||", ((each, variables) for each in node.parts))
        if node.kind == "operator" and node.value == "?:":
            condition, chosen, otherwise = node.parts
            return self.value(chosen if self._holds(condition, variables) else otherwise, variables)
        if node.kind == "has":
            return self._has(node, variables)
        parts = [self.value(each, variables) for each in node.parts]
        match node.kind:
            case "list":
                return parts
            case "map":
                return dict(zip(map(_key, parts[::2]), parts[1::2], strict=True))
            case "field":
                return _item(parts[0], node.value)
        return self._now if (node.value, parts) == ("now", []) else _called(node.value, parts)

    def _has(self, node: Node, variables: Variables) -> bool:
        """False also if a field on the way to it is absent."""
        (holder,) = node.parts
        if holder.kind == "field" and not self._has(holder, variables):
            return False
        return isinstance(value := self.value(holder, variables), dict) and node.value in value

    def _holds(self, node: Node, variables: Variables) -> bool:
        if not isinstance(value := self.value(node, variables), bool):
            raise ExpressionError(f"a condition must be a bool, and this is a {_type(value)}.")
        return value

    def _decided(self, deciding: bool, conditions: Iterable[tuple[Node, Variables]]) -> bool:
        """One condition with the `deciding` value settles it, even if others have no value."""
        failure = None
        for node, variables in conditions:
            try:
                if self._holds(node, variables) is deciding:
                    return deciding
            except _TooMuchWork:
                raise
            except ExpressionError as error:
                failure = failure or error
        if failure:
            raise failure
        return not deciding

    def _macro(self, node: Node, variables: Variables) -> Any:
        receiver, variable, *body = node.parts
        if not isinstance(items := self.value(receiver, variables), list | dict):
            raise ExpressionError(f"{node.value}() takes a list or a map, not a {_type(items)}.")
        scopes = self._scopes(variables, variable.value, items)
        if node.value in ("all", "exists"):
            return self._decided(node.value == "exists", ((body[0], each) for each in scopes))
        if node.value != "map" or len(body) == 2:
            scopes = (each for each in scopes if self._holds(body[0], each))
        values = [self.value(body[-1] if node.value == "map" else variable, s) for s in scopes]
        return len(values) == 1 if node.value == "exists_one" else values

    def _scopes(self, variables: Variables, name: str, items: Iterable[Any]) -> Iterator[Variables]:
        for item in items:
            self._visited += 1
            if self._visited > MAX_ITEMS:
                raise _TooMuchWork(f"it visits over {MAX_ITEMS:,} items. Use a code action.")
            yield {**variables, name: item}


def _called(name: str, arguments: list[Any]) -> Any:
    types = " ".join(map(_type, arguments))
    for pattern, function in _FUNCTIONS.get(name, {}).items():
        if re.fullmatch(pattern, types):
            try:
                return _in_range(function(*arguments))
            except ExpressionError:
                raise
            except (
                ArithmeticError,
                LookupError,
                TypeError,
                ValueError,
                OSError,
                re.error,
            ) as error:
                raise ExpressionError(f"{name!r} failed: {error}.") from None
    if name not in _FUNCTIONS:
        named = ["now", *filter(str.isidentifier, _FUNCTIONS)]
        raise ExpressionError(f"there is no function {name!r}. {suggestion(name, named)}")
    raise ExpressionError(f"{name!r} does not take ({types.replace(' ', ', ')}).")


def _in_range(value: Any) -> Any:
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise OverflowError("the result needs over 64 bits")
    return value


def _type(value: Any) -> str:
    return _TYPES.get(type(value), type(value).__name__)


def _key(value: Any) -> Any:
    if not isinstance(value, str | int):
        raise ExpressionError(f"a map's key cannot be a {_type(value)}.")
    return value


def _item(holder: Any, key: Any) -> Any:
    if not isinstance(holder, Mapping):
        raise ExpressionError(f"a {_type(holder)} has no field {key!r}.")
    if _key(key) not in holder:
        raise ExpressionError(f"no such key {key!r}. To test for one, write has(map.key).")
    return holder[key]


def _element(items: list[Any], index: int) -> Any:
    if not -len(items) <= index < len(items):
        raise ExpressionError(f"a list of {len(items)} has no index {index}.")
    return items[index]


def _is_equal(one: Any, other: Any) -> bool:
    """As Python's `==`, but `true` is not 1."""
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_is_equal, one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_is_equal(one[k], other[k]) for k in one)
    return isinstance(one, bool) == isinstance(other, bool) and bool(one == other)


def _quotient(one: int, other: int) -> int:
    """Rounded towards zero."""
    return abs(one) // abs(other) * (-1 if (one < 0) != (other < 0) else 1)


def _timestamp(text: str) -> datetime:
    moment = datetime.fromisoformat(text)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _duration(text: str) -> timedelta:
    if not re.fullmatch(rf"[-+]?({_SPAN})+", text):
        raise ValueError(f"{text!r} is not of the form '1h30m'")
    seconds = sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_SPAN, text))
    return timedelta(seconds=-seconds if text.startswith("-") else seconds)


def _of_moment(read: Callable[[datetime], int]) -> dict[str, Callable[..., Any]]:
    def in_zone(moment: datetime, zone: str = "+00:00") -> int:
        import zoneinfo

        is_offset = zone.startswith(("+", "-"))
        found = datetime.strptime(zone, "%z").tzinfo if is_offset else zoneinfo.ZoneInfo(zone)
        return read(moment.astimezone(found))

    return {"timestamp( string)?": in_zone}


def _of_span(unit: str) -> dict[str, Callable[..., Any]]:
    return {"duration": lambda span: int(span / timedelta(seconds=_SECONDS[unit]))}


def _as_data(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_data, value))
    if isinstance(value, dict):
        return {as_text(key): _as_data(each) for key, each in value.items()}
    if isinstance(value, datetime):
        return value.isoformat(timespec="seconds").replace("+00:00", "Z")
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}".rstrip("0").rstrip(".") + "s"
    return value


def as_text(value: Any) -> str:
    data = _as_data(value)
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)


_NUMBERS = "(int|double) (int|double)"
_ORDERED = rf"{_NUMBERS}|(?P<type>bool|string|timestamp|duration) (?P=type)"
_TIMES = "timestamp duration|duration duration"

# By name, and then by a pattern for the types of the arguments, of which a receiver is the first.
_FUNCTIONS: dict[str, dict[str, Callable[..., Any]]] = {
    "!": {"bool": operator.not_},
    "+": {f"{_NUMBERS}|string string|list list|{_TIMES}|duration timestamp": operator.add},
    "-": {
        "int|double|duration": operator.neg,
        f"{_NUMBERS}|{_TIMES}|timestamp timestamp": operator.sub,
    },
    "*": {_NUMBERS: operator.mul},
    "/": {"int int": _quotient, _NUMBERS: operator.truediv},
    "%": {"int int": lambda one, other: one - other * _quotient(one, other)},
    "<": {_ORDERED: operator.lt},
    "<=": {_ORDERED: operator.le},
    ">": {_ORDERED: operator.gt},
    ">=": {_ORDERED: operator.ge},
    "==": {".*": _is_equal},
    "!=": {".*": lambda one, other: not _is_equal(one, other)},
    "[]": {"list int": _element, r"map \w+": _item},
    "in": {
        r"\w+ list": lambda item, items: any(_is_equal(item, each) for each in items),
        "(string|int|bool) map": lambda key, holder: key in holder,
    },
    "min": {"list": min},
    "size": {"string|list|map": len},
    "contains": {r"string string|map string|list \w+": operator.contains},
    "startsWith": {"string string": str.startswith},
    "endsWith": {"string string": str.endswith},
    "matches": {"string string": lambda text, pattern: bool(re.search(pattern, text))},
    "type": {r"\w+": _type},
    "dyn": {r"\w+": lambda value: value},
    "string": {r"\w+": as_text},
    "int": {"int|double|string": int, "timestamp": lambda moment: int(moment.timestamp())},
    "uint": {"int|double|string": int},
    "double": {"int|double|string": float},
    "bool": {"bool": bool, "string": lambda text: {"true": True, "false": False}[text.lower()]},
    "timestamp": {"string": _timestamp, "timestamp": lambda moment: moment},
    "duration": {"string": _duration, "duration": lambda span: span},
    "getFullYear": _of_moment(lambda moment: moment.year),
    "getMonth": _of_moment(lambda moment: moment.month - 1),
    "getDate": _of_moment(lambda moment: moment.day),
    "getDayOfMonth": _of_moment(lambda moment: moment.day - 1),
    "getDayOfWeek": _of_moment(lambda moment: moment.isoweekday() % 7),
    "getDayOfYear": _of_moment(lambda moment: moment.timetuple().tm_yday - 1),
    "getHours": _of_moment(lambda moment: moment.hour) | _of_span("h"),
    "getMinutes": _of_moment(lambda moment: moment.minute) | _of_span("m"),
    "getSeconds": _of_moment(lambda moment: moment.second) | _of_span("s"),
    "getMilliseconds": _of_moment(lambda moment: moment.microsecond // 1000) | _of_span("ms"),
}
