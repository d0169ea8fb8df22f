"""The expressions of a declared flow: whole ones, and `${...}` in the texts of its data."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from datetime import UTC, datetime
from typing import Any, Self

from crewai_py.compat.flow import cel
from crewai_py.compat.flow.cel_syntax import (
    ExpressionError,
    closing_brace,
    fields_read,
    free_names,
    parse,
)
from crewai_py.compat.flow.state import fields_of
from crewai_py.compat.plain_data import plain_data


class Expression:
    """`value` is one expression; or a template, which is any data whose texts may hold some."""

    def __init__(
        self, value: Any, *, context: cel.Variables | None = None, now: datetime | None = None
    ) -> None:
        self.value, self.context, self.now = value, context or {}, now or datetime.now(UTC)

    @classmethod
    def from_flow(
        cls, value: Any, flow: Any, *, local_context: cel.Variables | None = None
    ) -> Self:
        """With the flow's `state` and `outputs`, and the variables and outputs of an `each`."""
        local = local_context or {}
        outputs = flow._flow_results | local.get("outputs", {})
        context = {**local, "state": fields_of(flow.state), "outputs": outputs}
        return cls(value, context=context, now=flow._flow_time)

    def validate_expression(self, *, allowed_roots: Collection[str], source: str = "") -> None:
        """`source` says where it stands, for an error's message."""
        _check(_bare(self.value), allowed_roots, source)

    def validate_template(self, *, allowed_roots: Collection[str], source: str = "") -> None:
        def check(text: str, place: str) -> None:
            for expression in _split(text, place)[1::2]:
                _check(expression, allowed_roots, place)

        _map_texts(check, self.value, source)

    def evaluate(self, context: cel.Variables | None = None) -> Any:
        return self._value(_bare(self.value), context)

    def render_template(self, context: cel.Variables | None = None) -> Any:
        """A text that is one `${...}` becomes its value. In a longer one, a value is JSON."""

        def rendered(text: str, place: str) -> Any:
            parts = _split(text, place)
            values = [self._value(expression, context) for expression in parts[1::2]]
            if len(values) == 1 and not (parts[0] + parts[2]).strip():
                return values[0]
            parts[1::2] = ["" if each is None else cel.as_text(each) for each in values]
            return "".join(parts)

        return _map_texts(rendered, self.value, "")

    def _value(self, expression: str, context: cel.Variables | None) -> Any:
        variables = self.context if context is None else context
        with _saying(f"failed to evaluate CEL expression {_quoted(expression)}"):
            tree = parse(expression)
            read = free_names(tree) & variables.keys()
            data = {name: _as_data(variables[name], fields_read(tree, name)) for name in read}
            return cel.evaluate(tree, data, self.now)


def _as_data(value: Any, fields: Collection[str] | None) -> Any:
    """Only the `fields` that are read, or each item of a list in the state would cost all of it."""
    if fields is not None and isinstance(value, dict):
        value = {name: value[name] for name in fields if name in value}
    return plain_data(value)


def _map_texts(change: Callable[[str, str], Any], data: Any, place: str) -> Any:
    if isinstance(data, dict):
        return {key: _map_texts(change, each, f"{place}.{key}") for key, each in data.items()}
    if isinstance(data, list):
        return [_map_texts(change, each, f"{place}[{index}]") for index, each in enumerate(data)]
    return change(data, place) if isinstance(data, str) else data


def _split(text: str, place: str) -> list[str]:
    """Literal text, then an expression, and so on in turn. It ends with literal text."""
    parts, at = [], 0
    while (start := text.find("${", at)) >= 0:
        if (end := closing_brace(text, start + 2)) is None:
            raise ExpressionError(
                f"unterminated ${{...}}{_at(place)}: {_quoted(text[start:])}. Close it with a "
                "brace. For those two characters as text, write ${'${'}."
            )
        parts += [text[at:start], text[start + 2 : end].strip()]
        at = end + 1
    return [*parts, text[at:]]


def _bare(expression: str) -> str:
    """Where an expression is expected, it may be written in `${...}` too."""
    text = expression.strip()
    return text[2:-1].strip() if text.startswith("${") and text.endswith("}") else text


def _check(expression: str, roots: Collection[str], place: str) -> None:
    if not expression:
        raise ExpressionError(f"empty CEL expression{_at(place)}. Write one, such as state.topic.")
    with _saying(f"invalid CEL expression{_at(place)}, {_quoted(expression)}"):
        unknown = free_names(parse(expression)).difference(roots)
    if unknown:
        raise ExpressionError(
            f"unknown CEL root{_at(place)}: {min(unknown)!r}. An expression there starts from "
            f"{' or '.join(sorted(roots))}. Put a literal text in quotes."
        )


@contextlib.contextmanager
def _saying(what: str) -> Iterator[None]:
    try:
        yield
    except ExpressionError as error:
        raise ExpressionError(f"{what}: {error}") from None


def _at(place: str) -> str:
    return f" at {place}" if place else ""


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 200 else f"{text[:200]}...")
