"""Takes the library's own frames out of a traceback, so that the user's stand out."""

from __future__ import annotations

import itertools
import sys
from types import TracebackType

from crewai_py.errors import CrewError

_PLUMBING = {"crewai_py", "asyncio", "concurrent", "contextlib", "threading"}


def shorten_traceback(error: BaseException) -> None:
    """In place, for `error` and those behind it. Under `python -X dev`, every frame stays."""
    errors = [] if sys.flags.dev_mode else [error]
    for each in errors:
        _shorten(each)
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for other in (each.__cause__, each.__context__, *members):
            if other is not None and not any(other is seen for seen in errors):
                errors.append(other)


def _shorten(error: BaseException) -> None:
    """Of each stretch of our frames the first stays, to show where the library was called.

    A `CrewError` explains itself. Any other error that ends in our frames may be a bug of ours, so
    that last stretch stays whole.
    """
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    stretches = [(is_ours, [*same]) for is_ours, same in itertools.groupby(entries, _is_plumbing)]
    following: TracebackType | None = None
    for is_ours, stretch in reversed(stretches):
        if is_ours and (following or isinstance(error, CrewError)):
            # Each of them, since `contextlib` and futures set an older head again.
            for each in stretch:
                each.tb_next = following
        following = stretch[0]


def _is_plumbing(entry: TracebackType) -> bool:
    return str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0] in _PLUMBING
