"""The labels of Word's lists. A file holds only the rules, yet people cite "clause 3.2"."""

from __future__ import annotations

import re
from collections.abc import Iterable
from xml.etree.ElementTree import Element

_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}


def setting(element: Element, path: str) -> str | None:
    """Word keeps a setting in the `val` of an element of its own."""
    for name in path.split("/"):  # A path with no slash takes ElementTree's fast way.
        if (found := element.find(name)) is None:
            return None
        element = found
    return element.get("val", "")


class Numbering:
    def __init__(self, elements: Iterable[Element]) -> None:
        rules: dict[str | None, dict[int, Element]] = {}
        self._lists: dict[str | None, tuple[str | None, dict[int, Element]]] = {}
        self._restarts: dict[tuple[str | None, int], int] = {}
        self._counts: dict[str | None, dict[int, int]] = {}  # Lists of one rule count on together.
        for element in elements:  # The rules come first.
            levels = {int(each.get("ilvl", 0)): each for each in element.iter("lvl")}
            if element.tag == "abstractNum":
                rules[element.get("abstractNumId")] = {n: levels[n] for n in levels if 0 <= n < 9}
                continue
            key, rule = element.get("numId"), setting(element, "abstractNumId")
            self._lists[key] = rule, rules.get(rule, {}) | levels
            for override in element.findall("lvlOverride"):
                if start := setting(override, "startOverride"):
                    self._restarts[key, int(override.get("ilvl", 0))] = int(start)

    def next_label(self, key: str | None, level: int) -> str:
        rule, levels = self._lists.get(key, (None, {}))
        if level not in levels or not 0 <= level < 9:
            return ""
        counts = {n: count for n, count in self._counts.get(rule, {}).items() if n <= level}
        following = counts[level] + 1 if level in counts else _start(levels[level])
        counts[level] = self._restarts.pop((key, level), following)
        self._counts[rule] = counts
        if setting(levels[level], "numFmt") == "bullet":
            return "  " * level + "- "
        legal = setting(levels[level], "isLgl") is not None

        def number(found: re.Match[str]) -> str:
            its = levels.get(at := int(found[1]) - 1, levels[level])
            count = counts.setdefault(at, _start(its))
            return _spelt(count, "" if legal else setting(its, "numFmt") or "")

        label = re.sub(r"%([1-9])", number, (setting(levels[level], "lvlText") or "")[:100])
        return label.strip() and f"{'  ' * level}{label} "


def _start(level: Element) -> int:
    return int(setting(level, "start") or 0)


def _spelt(count: int, form: str) -> str:
    text = "" if form == "none" else f"{count:02}" if form == "decimalZero" else str(count)
    if form.endswith("Letter") and 0 < count < 800:
        text = chr(ord("a") + (count - 1) % 26) * ((count + 25) // 26)
    elif form.endswith("Roman") and 0 < count < 4000:
        text = ""
        for letters, worth in _ROMAN.items():
            times, count = divmod(count, worth)
            text += letters * times
    return text.upper() if form.startswith("upper") else text
