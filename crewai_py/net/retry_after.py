"""How long a server asks to be left alone."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping


def seconds_to_wait(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "").strip()):
            return float(value) * unit
    if not value:
        return None
    from email.utils import mktime_tz, parsedate_tz

    try:
        date = parsedate_tz(value)
        return max(0, mktime_tz(date) - time.time()) if date else None
    except (ValueError, OverflowError):
        return None
