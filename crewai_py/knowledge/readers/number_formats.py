"""A cell's number as its format means it: a date, a time, a percentage, an amount or a code.

Dates are ISO 8601 whatever the format's order, and no number is rounded or grouped.
"""

from __future__ import annotations

import functools
import math
import re
from datetime import datetime, timedelta
from decimal import Decimal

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


def shown(value: str, code: str, from_1904: bool) -> str:
    try:
        number = float(value)
    except ValueError:
        return value
    if not math.isfinite(number):
        return value
    before, form, after = _parse(code)
    if re.search("[ymdhs]", form) and (moment := _moment(number, form, from_1904)):
        return moment
    exact = Decimal(value if value.isdecimal() else f"{number:.15g}")  # 0.1 + 0.2 shows as 0.3.
    if "%" in form:
        return f"{exact.scaleb(2):f}%"
    digits = f"{abs(exact):f}" if abs(exact.adjusted()) < 25 else str(abs(exact))
    if re.fullmatch("0+", form) and digits.isdecimal():
        digits = digits.zfill(len(form))  # Postal codes and part numbers.
    return f"{'-' * (number < 0)}{before}{digits}{after}".strip()


@functools.lru_cache(maxsize=256)
def _parse(code: str) -> tuple[str, str, str]:
    """The text before the number, the symbols that shape it, and the text after it."""
    before = form = after = ""
    for quoted, escaped, currency, symbol in _TOKEN.findall(code):
        if symbol == ";":
            break
        if symbol.lower() == "general":
            form += "#"
        elif re.fullmatch(r"[0#?%.,/ymdhs]|\[(h+|m+|s+)\]", symbol, re.I):
            form, after = form + symbol.lower(), ""
        else:
            text = quoted + escaped + currency + (symbol if symbol in f"{_SIGNS} " else "")
            before, after = (before, after + text) if form else (before + text, after)
    # A final comma shows thousands, so a "k" beside it is not true of the whole number. Nor is a
    # unit that depends on a condition, or the bracket that opens a telephone number.
    if form.endswith(",") or ",." in form or re.search(r"\[[<>=]", code) or "(" in before:
        return "".join(sign for sign in before if sign in _SIGNS), form, ""
    return before, form, after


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
