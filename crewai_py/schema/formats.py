"""The string formats that can be asserted. Any other `format` is only an annotation."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import NamedTuple


class Format(NamedTuple):
    test: Callable[[str], object]
    """Fails by returning something false or by raising `ValueError`."""
    example: str

    def accepts(self, text: str) -> bool:
        try:
            return bool(self.test(text))
        except ValueError:
            return False


Formats = Mapping[str, Format]

_DAY = r"\d{4}-\d\d-\d\d"
_AMOUNT = r"(\d+(?:\.\d+)?)"
_DURATION = (
    rf"(-?)P(?!$)(?:(\d+)Y)?(?:(\d+)M)?(?:{_AMOUNT}W)?(?:{_AMOUNT}D)?"
    rf"(?:T(?!$)(?:{_AMOUNT}H)?(?:{_AMOUNT}M)?(?:{_AMOUNT}S)?)?"
)
_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]*:"
_URI_TEXT = r"(?:[\w.~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*+"
_URI_REST = rf"(?://(?:[\w.~:%-]*@)?\[[0-9A-Fa-f:.]+\])?{_URI_TEXT}(?:#{_URI_TEXT})?"
_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"
_LABEL = r"(?!-)[A-Za-z0-9-]{1,63}(?<!-)"
_EMAIL = rf'(?:{_WORD}(?:\.{_WORD})*|"(?:[ !#-\[\]-~]|\\.)*")@(?:{_LABEL}(?:\.{_LABEL})*|\[\S+\])'


def _like(pattern: str) -> Callable[[str], re.Match[str] | None]:
    return lambda text: re.fullmatch(pattern, text, re.ASCII)


def _date(text: str) -> object:
    return _like(_DAY)(text) and date.fromisoformat(text)


def _time(text: str) -> bool:
    found = _like(r"((?!24)\d\d:\d\d):([0-5]\d|60)(?:\.\d+)?(Z|[+-]\d\d:[0-5]\d)")(text.upper())
    if not found:
        return False
    minute = datetime.fromisoformat(f"2000-01-01T{found[1]}{found[3]}")
    return found[2] != "60" or minute.utctimetuple()[3:5] == (23, 59)  # a leap second


def _date_time(text: str) -> object:
    return text[10:11] in ("T", "t") and _date(text[:10]) and _time(text[11:])


def _duration(text: str) -> object:
    return _like(r"P\d+W|P[\dYMDTHS]+")(text) and _like(_DURATION)(text)


RFC_FORMATS: Formats = {
    "date-time": Format(_date_time, "2025-01-31T09:30:00Z"),
    "date": Format(_date, "2025-01-31"),
    "time": Format(_time, "09:30:00Z"),
    "duration": Format(_duration, "P2DT1H30M"),
    "email": Format(_like(_EMAIL), "ada@example.com"),
    "uri": Format(_like(_SCHEME + _URI_REST), "https://example.com/page"),
    "uri-reference": Format(_like(rf"(?:{_SCHEME}|(?![^/?#]*:)){_URI_REST}"), "/page?q=1"),
    "uuid": Format(
        _like(r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"),
        "123e4567-e89b-12d3-a456-426614174000",
    ),
    "ipv4": Format(ipaddress.IPv4Address, "192.0.2.1"),
    "ipv6": Format(lambda text: "%" not in text and ipaddress.IPv6Address(text), "2001:db8::1"),
}

# Python's types hold more than RFC 3339 allows: times with no offset, and durations that are
# negative or have a fraction. Their shapes must accept all that `to_json` writes.
PYTHON_FORMATS: Formats = {
    **RFC_FORMATS,
    "date-time": Format(
        lambda text: re.match(_DAY, text) and datetime.fromisoformat(text.upper()),
        "2025-01-31T09:30:00Z",
    ),
    "time": Format(lambda text: text[2:3] == ":" and time.fromisoformat(text.upper()), "09:30:00"),
    "duration": Format(_like(_DURATION), "P2DT1H30M"),
}


def read_duration(text: str) -> timedelta:
    found = _like(_DURATION)(text)
    if not found or int(found[2] or 0) or int(found[3] or 0):
        raise ValueError('years and months vary in length, so give days, as in "P30D"')
    amounts = zip(found.groups("0")[3:], (604800, 86400, 3600, 60, 1), strict=True)
    seconds = sum(Decimal(amount) * unit for amount, unit in amounts)
    return timedelta(microseconds=round(seconds * 10**6) * (-1 if found[1] else 1))


def write_duration(span: timedelta) -> str:
    size = abs(span)
    minutes, seconds = divmod(size.seconds, 60)
    exact = f"{seconds}.{size.microseconds:06}".rstrip("0").rstrip(".")
    units = zip((minutes // 60, minutes % 60, exact), "HMS", strict=True)
    clock = "".join(f"{amount}{unit}" for amount, unit in units if str(amount) != "0")
    days = f"{size.days}D" if size.days or not clock else ""
    return f"{'-' if span.days < 0 else ''}P{days}{'T' if clock else ''}{clock}"
