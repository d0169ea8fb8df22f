"""Reads an expression of the Common Expression Language (https://cel.dev) into a tree.

It has all of the language's syntax but bytes and protocol buffers. The tree's depth is limited,
so that whatever walks it may recurse.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeVar

from crewai_py.compat.errors import ConfigValueError

T = TypeVar("T")

MAX_LENGTH = 20_000
MAX_DEPTH = 100
MACROS = {"all": (1,), "exists": (1,), "exists_one": (1,), "filter": (1,), "map": (1, 2)}
"""With how many expressions each takes after its variable."""

_TOKEN = re.compile(
    r"""(?P<space>\s+|//[^\n]*)
    |(?P<raw>[rR](?:'''.*?'''|\"\"\".*?\"\"\"|'[^'\n]*'|"[^"\n]*"))
    |(?P<text>'''(?:[^\\]|\\.)*?'''|\"\"\"(?:[^\\]|\\.)*?\"\"\"
        |'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")
    |(?P<float>\d*\.\d+(?:[eE][+-]?\d+)?|\d+[eE][+-]?\d+)
    |(?P<int>(?:0[xX][0-9a-fA-F]{1,16}|\d{1,20})[uU]?(?!\w))
    |(?P<name>[A-Za-z_]\w*)
    |(?P<sign>&&|\|\||[<>=!]=|[-+*/%<>!?:.,()\[\]{}])""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_ESCAPE = re.compile(
    r"\\(?:[0-3][0-7]{2}|[xX][\dA-Fa-f]{2}|(?:u|U000[\dA-Fa-f]|U0010)[\dA-Fa-f]{4}|.)", re.ASCII
)
_LETTERS = dict(zip("abfnrtv\\'\"`?", "\a\b\f\n\r\t\v\\'\"`?", strict=True))
_WORDS = {"true": True, "false": False, "null": None}
_LEVELS = ("||", "&&", "< <= > >= == != in", "+ -", "* / %")
_PRECEDENCE = {sign: level for level, signs in enumerate(_LEVELS, 1) for sign in signs.split()}


class ExpressionError(ConfigValueError):
    """An expression cannot be read, or has no value."""


class Node(NamedTuple):
    kind: Literal["value", "name", "list", "map", "field", "has", "operator", "call", "macro"]
    value: Any = None
    """A literal's value; or the name of the variable, field, operator, function or macro."""
    parts: tuple[Node, ...] = ()
    """A method's first is its receiver. A macro's second is its variable. A map's alternate."""
    depth: int = 1


class _Token(NamedTuple):
    kind: str
    text: str
    at: int


@functools.lru_cache(maxsize=1024)
def parse(source: str) -> Node:
    if len(source) > MAX_LENGTH:
        raise ExpressionError(f"it is over {MAX_LENGTH:,} characters. Use a code action.")
    parser = _Parser(source)
    tree = parser.expression()
    parser.expect("")
    return tree


def closing_brace(text: str, start: int) -> int | None:
    """The index of the brace that ends the expression which begins at `start`."""
    depth = 0
    for token in _tokens(text, start):
        depth += {"{": 1, "}": -1}.get(token.text, 0)
        if depth < 0:
            return token.at
    return None


def free_names(node: Node) -> set[str]:
    """The variables that it reads, and that no macro in it binds."""
    if node.kind == "name":
        return {node.value}
    if node.kind == "macro":
        receiver, variable, *body = node.parts
        return free_names(receiver) | (set().union(*map(free_names, body)) - {variable.value})
    return set().union(*map(free_names, node.parts))


def fields_read(node: Node, name: str) -> set[str] | None:
    """Those of the variable `name` that it reads. None if it takes the variable as a whole."""
    if node.kind in ("field", "has") and node.parts[0][:2] == ("name", name):
        return {node.value}
    found = [fields_read(each, name) for each in node.parts]
    is_whole = None in found or node[:2] == ("name", name)
    return None if is_whole else set().union(*filter(None, found))


def _tokens(text: str, at: int = 0) -> Iterator[_Token]:
    while at < len(text):
        found = _TOKEN.match(text, at)
        token = _Token(str(found.lastgroup), found[0], at) if found else _Token("odd", text[at], at)
        if token.kind != "space":
            yield token
        at += len(token.text)
    yield _Token("end", "", at)


class _Parser:
    def __init__(self, source: str) -> None:
        self._tokens = _tokens(source)
        self._next = next(self._tokens)
        self._nesting = 0

    def expression(self) -> Node:
        self._nesting += 1
        _expect_depth(self._nesting)
        node = self._binary(1)
        if self._takes("?"):
            chosen = self._binary(1)
            self.expect(":")
            node = _node("operator", "?:", node, chosen, self.expression())
        self._nesting -= 1
        return node

    def expect(self, text: str) -> None:
        if not self._takes(text):
            raise self._unexpected(repr(text) if text else "an operator or the end")

    def _binary(self, least: int) -> Node:
        node = self._unary()
        while (level := _PRECEDENCE.get(self._next.text, 0)) >= least:
            sign = self._take().text
            self._nesting += 1
            node = _node("operator", sign, node, self._binary(level + 1))
            self._nesting -= 1
        return node

    def _unary(self) -> Node:
        signs = []
        while self._next.text in ("!", "-"):
            signs.append(self._take().text)
        node = self._members(self._primary())
        for sign in reversed(signs):
            node = _node("operator", sign, node)
        return node

    def _members(self, node: Node) -> Node:
        while True:
            if self._takes("["):
                node = _node("operator", "[]", node, self.expression())
                self.expect("]")
            elif not self._takes("."):
                return node
            elif self._next.kind != "name":
                raise self._unexpected("a field's name")
            else:
                name = self._take().text
                is_call = self._takes("(")
                node = self._method(name, node) if is_call else _node("field", name, node)

    def _primary(self) -> Node:
        if self._takes("("):
            node = self.expression()
            self.expect(")")
            return node
        if self._takes("["):
            return _node("list", None, *self._until("]", self.expression))
        if self._takes("{"):
            pairs = self._until("}", self._pair)
            return _node("map", None, *(each for pair in pairs for each in pair))
        if self._next.kind in ("sign", "odd", "end") or self._next.text == "in":
            raise self._unexpected("a value")
        token = self._take()
        if token.kind != "name" or token.text in _WORDS:
            return Node("value", _literal(token))
        return self._function(token.text) if self._takes("(") else Node("name", token.text)

    def _function(self, name: str) -> Node:
        arguments = self._until(")", self.expression)
        if name != "has":
            return _node("call", name, *arguments)
        if [each.kind for each in arguments] != ["field"]:
            raise ExpressionError("has() takes one field, as in has(state.topic).")
        return arguments[0]._replace(kind="has")

    def _method(self, name: str, receiver: Node) -> Node:
        arguments = self._until(")", self.expression)
        if name not in MACROS:
            return _node("call", name, receiver, *arguments)
        if len(arguments) - 1 not in MACROS[name] or arguments[0].kind != "name":
            raise ExpressionError(f"{name}() takes a name and an expression: {name}(x, x > 0).")
        return _node("macro", name, receiver, *arguments)

    def _pair(self) -> tuple[Node, Node]:
        key = self.expression()
        self.expect(":")
        return key, self.expression()

    def _until(self, end: str, read: Callable[[], T]) -> list[T]:
        items = []
        while not self._takes(end):
            items.append(read())
            if self._next.text != end and not self._takes(","):
                raise self._unexpected(f"',' or {end!r}")
        return items

    def _take(self) -> _Token:
        token, self._next = self._next, next(self._tokens, self._next)
        return token

    def _takes(self, text: str) -> bool:
        return self._next.text == text and bool(self._take())

    def _unexpected(self, wanted: str) -> ExpressionError:
        found = repr(self._next.text[:30]) if self._next.text else "the end"
        return ExpressionError(f"expected {wanted} at character {self._next.at + 1}, not {found}.")


def _node(kind: Any, value: Any, *parts: Node) -> Node:
    depth = 1 + max((each.depth for each in parts), default=0)
    _expect_depth(depth)
    return Node(kind, value, parts, depth)


def _expect_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ExpressionError(f"it is over {MAX_DEPTH} levels deep. Split it among several steps.")


def _literal(token: _Token) -> Any:
    if token.kind == "name":
        return _WORDS[token.text]
    if token.kind == "float":
        return float(token.text)
    if token.kind == "int":
        return int(token.text.rstrip("uU"), 16 if "x" in token.text.lower() else 10)
    quoted = token.text[1:] if token.kind == "raw" else token.text
    inner = quoted[3:-3] if quoted[:3] in ("'''", '"""') else quoted[1:-1]
    return inner if token.kind == "raw" else _ESCAPE.sub(_unescaped, inner)


def _unescaped(escape: re.Match[str]) -> str:
    """An unknown escape stays as it is, since patterns are often written as '\\d+'."""
    code = escape[0][1:]
    if len(code) == 1:
        return _LETTERS.get(code, escape[0])
    return chr(int(code, 8) if code[0].isdigit() else int(code[1:], 16))
