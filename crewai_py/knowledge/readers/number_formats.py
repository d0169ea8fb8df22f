"""A cell's number as its format means it: a date, a time, a percentage, an amount or a code.

Dates are ISO 8601 whatever the format's order, and no number is rounded or grouped.
A format has up to four sections, for positive numbers, negative ones, zero and text. A condition in
brackets changes which numbers a section is for (ECMA-376 part 1, 18.8.31).
"""

from __future__ import annotations

import functools
import math
import operator
import re
from datetime import datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

# ECMA-376 part 1, 18.8.30. The ids from 27 to 36 and from 50 to 58 are East Asian.
BUILT_IN = {
    **dict.fromkeys((9, 10), "0%"),
    **dict.fromkeys((14, 15, 16, 22, *range(27, 32), 36, *range(50, 59)), "yyyy-mm-dd"),
    **dict.fromkeys((18, 19, 20, 21, 32, 33, 34, 35, 45, 47), "h:mm"),
    17: "mmm-yy",
    46: "[h]:mm",
}
_TOKEN = re.compile(r'"([^"]*)"?|\\(.)|\[\$([^\]-]*)[^\]]*\]|(\[[^\]]*\]|general|[_*]?.)', re.I)
_SIGNS = "$€£¥₹"
_SHAPING = re.compile(r"[0#?%.,/ymdhs@]|\[(h+|m+|s+)\]", re.IGNORECASE)
_CONDITION = re.compile(r"\[(<>|[<>]=?|=) *(-?\d+\.?\d*|-?\.\d+)\]")
_TESTS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_TESTS |= {"=": operator.eq, "<>": operator.ne}
_MINUS = re.compile(r"^\W*[-−(][^)]*$|\s[-−(]\s*$")  # But not the hyphen of "INV-".
_NO_MARKS = str.maketrans("", "", "-−()")


class _Section(NamedTuple):
    before: str
    form: str
    """The symbols that shape the number."""
    after: str
    has_minus: bool
    """Or brackets, which mean the same."""
    condition: tuple[str, float] | None

    @property
    def label(self) -> str:
        return "".join(c for c in self.before + self.after if c not in f"{_SIGNS}+ \xa0")


_PLAIN = _Section("", "#", "", False, None)


def hides(code: str, is_text: bool) -> bool:
    """Whether the format shows nothing of any text, or of any number, as ";;;" does."""
    if ";" not in code:
        return False
    sections = _sections(code)
    own = sections[3:] if is_text else [each for each in sections[:3] if "@" not in each.form]
    return bool(own) and not any(each.form or each.label for each in own)


def shown(value: str, code: str, from_1904: bool) -> str:
    try:
        number = float(value)
    except ValueError:
        return value
    if not math.isfinite(number):
        return value
    sections = _sections(code)
    section, is_for_negatives = _section_for(number, sections)
    if not re.search("[0#ymdhs@]", section.form):
        if section.label:  # Words in place of the number.
            return (section.before + section.after).strip()
        section = sections[0] if sections[0].form else _PLAIN  # A dash or a blank is a zero still.
    before, form, after = section[:3]
    if re.search("[ymdhs]", form) and (moment := _moment(number, form, from_1904)):
        return moment
    exact = abs(Decimal(value if value.isdecimal() else f"{number:.15g}"))  # 0.1 + 0.2 is 0.3.
    if "%" in form:
        digits = f"{exact.scaleb(2):f}%"
    else:
        digits = f"{exact:f}" if abs(exact.adjusted()) < 25 else str(exact)
    if re.fullmatch("0+", form) and digits.isdecimal():
        digits = digits.zfill(len(form))  # Postal codes and part numbers.
    # In "50 Dr" the label is the sign. Red alone is one too, which text must show as a minus.
    labelled = is_for_negatives and section.label not in (
        "",
        _section_for(-number, sections)[0].label,
    )
    minus = "-" if number < 0 and (section.has_minus or not labelled) else ""
    return minus + f"{before}{digits}{after}".strip()


def _section_for(number: float, sections: list[_Section]) -> tuple[_Section, bool]:
    """And whether it is for negative numbers alone."""
    numeric = [each for each in sections[:3] if "@" not in each.form] or [_PLAIN]
    usual = {2: [(">=", 0.0), None], 3: [(">", 0.0), ("<", 0.0), None]}.get(len(numeric), [None])
    for section, otherwise in zip(numeric, usual, strict=True):
        if not (condition := section.condition or otherwise):
            return section, section is not numeric[0] and not numeric[0].condition
        if _TESTS[condition[0]](number, condition[1]):
            return section, condition[0] in ("<", "<=") and condition[1] <= 0
    return _PLAIN, False


@functools.lru_cache(maxsize=256)
def _sections(code: str) -> list[_Section]:
    groups: list[list[tuple[str, ...]]] = [[]]
    for token in _TOKEN.findall(code or "General"):
        if token[-1] == ";":
            groups.append([])
        else:
            groups[-1].append(token)
    return [_section(tokens) for tokens in groups]


def _section(tokens: list[tuple[str, ...]]) -> _Section:
    before = form = after = ""
    condition = None
    for quoted, escaped, currency, symbol in tokens:
        if found := _CONDITION.fullmatch(symbol):
            condition = found[1], float(found[2])
        elif symbol.lower() == "general":
            form += "#"
        elif _SHAPING.fullmatch(symbol):
            form, after = form + symbol.lower(), ""
        else:
            is_literal = len(symbol) == 1 and (symbol in "$ -()" or not symbol.isascii())
            text = quoted + escaped + currency + (symbol if is_literal else "")
            before, after = (before, after + text) if form else (before + text, after)
    has_minus = bool(_MINUS.search(before)) or after.strip() == "-"
    # A final comma shows thousands, so a "k" beside it is not true of the whole number.
    if form.endswith(",") or ",." in form:
        before, after = ("".join(c for c in text if c in _SIGNS) for text in (before, after))
    if has_minus or not (before + after).translate(_NO_MARKS).strip(" –—"):
        before, after = (text.translate(_NO_MARKS).strip("–—") for text in (before, after))
    return _Section(before, form, after, has_minus, condition)


def _moment(days: float, form: str, from_1904: bool) -> str:
    """Nothing, if the number is out of range."""
    if not -1e6 < days < 2_957_000:
        return ""
    seconds = round(days * 86400)
    has_date = bool(re.search("[yd]|mmm", form)) or not re.search("[hs]", form)
    if "[" in form or (not has_date and days < 366):
        minutes, second = divmod(abs(seconds), 60)
        return f"{'-' * (days < 0)}{minutes // 60:02}:{minutes % 60:02}:{second:02}".removesuffix(
            ":00"
        )
    if days < 0:
        return ""
    # Excel counts a 29 February in 1900.
    start = datetime(1904, 1, 1) if from_1904 else datetime(1899, 12, 31 if days < 60 else 30)
    text = (start + timedelta(seconds=seconds)).isoformat(" ")
    if has_date and "d" not in form and text.endswith("-01 00:00:00"):
        return text[:7]
    return text.removesuffix(" 00:00:00") if seconds % 86400 == 0 else text.removesuffix(":00")
