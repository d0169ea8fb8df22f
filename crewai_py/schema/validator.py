"""Holds values against a prepared schema."""

from __future__ import annotations

import functools
import json
from collections.abc import Collection
from typing import Any

from crewai_py.errors import ConfigError
from crewai_py.schema.applicators import APPLICATORS, Scope, Steps, Visit, widened
from crewai_py.schema.assertions import ASSERTIONS, mismatch
from crewai_py.schema.document import Document, Node
from crewai_py.schema.formats import RFC_FORMATS, Formats
from crewai_py.schema.problems import Problem, excerpt, lines
from crewai_py.schema.values import TOO_DEEP, kind_of, not_json


def validate(value: Any, schema: dict[str, Any] | bool, *, formats: bool = False) -> list[str]:
    """The problems of a JSON value under a JSON Schema, as `path: reason`; empty when valid.

    `format` is only checked with `formats=True`. A malformed schema raises `ConfigError`.
    """
    return lines(Validation(prepare(schema), RFC_FORMATS if formats else {}).problems(value))


def prepare(schema: Any) -> Document:
    """The document for a user's schema. It is cached by content, as the caller may edit theirs."""
    try:
        return _document(json.dumps(schema))
    except (TypeError, ValueError, RecursionError):
        raise ConfigError(
            f"The JSON Schema must be plain JSON, but: {not_json(schema) or TOO_DEEP}. "
            'Write types by name, as in {"type": "string"}, and recursion with "$ref".'
        ) from None


@functools.lru_cache(maxsize=256)
def _document(text: str) -> Document:
    return Document(json.loads(text))


class Validation:
    """The checks made for one call.

    It remembers every verdict that took subschemas, so each pair of node and value is judged
    once, however many branches of nested unions lead to it.
    """

    def __init__(self, document: Document, formats: Formats) -> None:
        self.document = document
        self._formats = formats
        # A visit keeps its value alive, so the value's `id` cannot be reused.
        self._visits: dict[tuple[Node, int, Scope], Visit] = {}

    def problems(self, value: Any) -> Collection[Problem]:
        problem = not_json(value)
        return [problem] if problem else self.visit(self.document.root, value).problems

    def visit(self, node: Node, value: Any, scope: Scope = ()) -> Visit:
        stack: list[tuple[Visit, Steps]] = []
        answer = self._begin(node, value, scope, stack)
        while stack:
            at, steps = stack[-1]
            try:
                node, value = next(steps) if answer is at else steps.send(answer)
            except StopIteration:
                answer = stack.pop()[0]
            else:
                answer = self._begin(node, value, at.scope, stack)
        return answer

    def _begin(self, node: Node, value: Any, scope: Scope, stack: list[Any]) -> Visit:
        """Judge the value by itself, and put any work on subschemas on the stack."""
        key = (node, id(value), scope)
        if known := self._visits.get(key):
            return known
        at = Visit(node, value, widened(scope, node))
        if problem := mismatch(node, value):
            at.report(problem)
            return at
        kind = kind_of(value)
        assertions, applicators = node.plans.get(kind) or _plan(node, kind)
        for check, argument in assertions:
            for reason in check(argument, value):
                at.report(Problem(reason))
        if kind == "string" and "format" in node.keywords:
            self._check_format(at, node.keywords["format"])
        if applicators:
            self._visits[key] = at
            stack.append((at, _apply(at, applicators)))
        return at

    def _check_format(self, at: Visit, name: str) -> None:
        if (known := self._formats.get(name)) and not known.accepts(at.value):
            at.report(Problem(f'expected {name} like "{known.example}", got {excerpt(at.value)}'))


def _plan(node: Node, kind: str) -> tuple[list[Any], list[Any]]:
    """The node's checks for one kind of value, with their arguments."""
    given = node.keywords
    plan = node.plans[kind] = (
        [(check, given[k]) for k, check in ASSERTIONS.get(kind, {}).items() if k in given],
        [
            (do, given[k])
            for k, (of, do) in APPLICATORS.items()
            if k in given and of in (kind, None)
        ],
    )
    return plan


def _apply(at: Visit, applicators: list[Any]) -> Steps:
    for applicator, argument in applicators:
        yield from applicator(at, argument)
