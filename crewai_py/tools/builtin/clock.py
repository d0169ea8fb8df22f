"""The time, here or elsewhere."""

from __future__ import annotations

import datetime
import functools
import re
import zoneinfo
from typing import Unpack

from crewai_py.errors import ConfigError, ToolError
from crewai_py.tools.base import ToolOptions
from crewai_py.tools.builtin.base import BuiltinTool

_OFFSET = re.compile(r"(?:utc|gmt|z)?(?:([-+])([01]?\d|2[0-3])(?::?([0-5]\d))?)?")
_zone_names = functools.cache(zoneinfo.available_timezones)  # It opens hundreds of files.


class CurrentTimeTool(BuiltinTool):
    """`timezone` serves when the model names none. By default it is the machine's."""

    name = "current_time"

    def __init__(self, timezone: str = "", **options: Unpack[ToolOptions]) -> None:
        super().__init__(**options)
        try:
            self._zone = _zone(str(timezone or ""))
        except ToolError as error:
            raise ConfigError(str(error)) from None

    def run(self, timezone: str = "") -> str:
        """The current date and time.

        Args:
            timezone: Such as Europe/Paris or UTC+2. Leave it out for local time.
        """
        now = datetime.datetime.now(datetime.UTC).astimezone(_zone(timezone) or self._zone)
        return f"{now.isoformat(timespec='seconds')} ({now:%A}, {now.tzinfo})"


def _zone(name: str) -> datetime.tzinfo | None:
    wanted = name.strip().lower().replace(" ", "_")
    if wanted in ("", "local"):
        return None
    if offset := _OFFSET.fullmatch(wanted.replace("_", "")):
        span = datetime.timedelta(hours=int(offset[2] or 0), minutes=int(offset[3] or 0))
        return datetime.timezone(-span if offset[1] == "-" else span)
    if not _zone_names():
        raise ToolError(
            "This machine has no time zone database. Give an offset such as UTC+2, "
            "or run `pip install tzdata`."
        )
    found = [each for each in _zone_names() if each.lower() == wanted]
    found = found or sorted(each for each in _zone_names() if each.lower().endswith(f"/{wanted}"))
    if len(found) != 1:
        advice = " or ".join(found) or "a name such as America/New_York, or an offset such as UTC+2"
        raise ToolError(f"There is no time zone {name[:50]!r}. Give {advice}.")
    return zoneinfo.ZoneInfo(found[0])
