"""Whether a page's own CSS hides an element.

Only a selector of one tag, classes and an id can hide. Any rule that might apply can show, so that
a menu which opens on a wide screen, or a tab that is marked active, is kept.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

_COMMENT = re.compile(r"/\*.*?(?:\*/|\Z)", re.DOTALL)
_PART = re.compile(r"([^{}]*+)([{}]|\Z)")
_NAME = re.compile(r"(?:[.#]|^)(?:[\w-]|\\.)++")
_STATES = re.compile(r"(?<!\\)(?:\[[^\]]*+\]?|\([^)]*+\)?|:++[\w-]*+)")
_HIDING = {"display": ("none",), "visibility": ("hidden", "collapse")}
_ZERO = re.compile(r"(?:0++\.?0*+|\.0++)(?:[a-z]{2,3}|%)?")
_RULES_PER_NAME = 50  # Keeps the cost linear.


class _Rule(NamedTuple):
    rank: tuple[int, ...]
    """Importance, specificity and order. The highest wins."""
    names: frozenset[str]
    setting: str
    hides: bool


class Look(NamedTuple):
    """None is for what no rule decides."""

    removed: bool | None
    """By `display`, with all that it holds."""
    invisible: bool | None
    """By `visibility`, which the elements inside it may set again."""
    blank: bool
    """Its own text has no size or no opacity."""


class Styles:
    def __init__(self) -> None:
        self._rules: dict[str, list[_Rule]] = {}
        self._count = 0

    def add(self, sheet: str) -> None:
        for selectors, body, is_conditional in _blocks(sheet):
            stated = [(name, *rest) for name, rest in _declared(body).items() if name in _HIDING]
            for selector in selectors.split(",") if stated else ():
                for setting, value, is_important in stated:
                    hides = value in _HIDING[setting]
                    if not (hides and is_conditional):
                        self._add(selector.strip(), setting, hides, is_important)

    def look(self, tag: str, classes: str, identifier: str, style: str) -> Look:
        names = {tag, f"#{identifier}", *(f".{each}" for each in classes.split())}
        rules = [x for name in names for x in self._rules.get(name, ()) if x.names <= names]
        own = _declared(style)
        for setting in own.keys() & _HIDING.keys():
            value, is_important = own[setting]
            rules.append(
                _Rule((is_important, 2**30), frozenset(), setting, value in _HIDING[setting])
            )
        hides = {rule.setting: rule.hides for rule in sorted(rules, key=lambda rule: rule.rank)}
        is_animated = own.keys() & {"transform", "transition", "animation"}  # It will fade in.
        sizes = (own[name][0] for name in ("font-size", "opacity") if name in own)
        blank = not is_animated and any(map(_ZERO.fullmatch, sizes))
        return Look(hides.get("display"), hides.get("visibility"), blank)

    def _add(self, selector: str, setting: str, hides: bool, is_important: bool) -> None:
        last = re.split(r"[\s>+~]", _STATES.sub("", selector))[-1]
        names = [re.sub(r"\\(.)", r"\1", name) for name in _NAME.findall(last)]
        is_simple = "".join(_NAME.findall(selector)) == selector
        is_for_class = any(name[0] in ".#" for name in names)
        is_pseudo_element = re.search(":(:|before|after)", selector)
        if not names or not (is_simple or (is_for_class and not hides and not is_pseudo_element)):
            return
        self._count += 1
        classes = selector.count(".") + selector.count(":") + selector.count("[")
        rank = is_important, selector.count("#"), classes, self._count
        if len(rules := self._rules.setdefault(names[-1], [])) < _RULES_PER_NAME:
            rules.append(_Rule(rank, frozenset(names), setting, hides))


def _blocks(sheet: str) -> Iterator[tuple[str, str, bool]]:
    """Each rule's selectors and declarations, and whether it is inside another, such as @media."""
    heads: list[str] = []
    for text, brace in _PART.findall(_COMMENT.sub(" ", sheet)):
        if brace == "{":
            heads.append(text.rpartition(";")[2].strip())
        elif heads:
            head = heads.pop()
            outer = heads[0][:20] if heads else ""
            if outer != "@media print":
                is_plain = outer in ("@media screen", "@media all") or outer.startswith("@layer")
                yield head, text, bool(heads[1:] or (heads and not is_plain))


def _declared(body: str) -> dict[str, tuple[str, bool]]:
    """Each value, and whether it is `!important`."""
    pairs = (each.partition(":") for each in _COMMENT.sub("", body).lower().split(";"))
    return {
        name.strip(): (value.partition("!")[0].strip(), "!" in value) for name, _, value in pairs
    }
