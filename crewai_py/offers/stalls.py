"""Errors that are the server's and not the run's: it can go on once they are put right.

A served run that meets one is stalled. It stays open, says why, and is tried again. A try may pay
for a model call, so the delay doubles without limit; a new process tries at once.
"""

from __future__ import annotations

import asyncio
import contextlib

from crewai_py.errors import (
    ConfigError,
    CrewError,
    JournalError,
    ModelError,
    RunDiverged,
    public_description,
)
from crewai_py.journal.base import Journal
from crewai_py.journal.claims import arrival

FIRST_DELAY = 2.0

_MISCONFIGURED = ("auth", "quota", "not_found", "unreachable")


def is_stall(error: BaseException, *, resumed: bool) -> bool:
    """On a misconfigured server a new run fails: its caller is there, and can send it again."""
    if isinstance(error, ModelError):
        return resumed and error.reason in _MISCONFIGURED
    is_the_code = isinstance(error, RunDiverged | ConfigError)
    return isinstance(error, JournalError) or (resumed and is_the_code)


def delay_after(tries: int) -> float:
    return FIRST_DELAY * 2.0 ** min(tries - 1, 30)


def stall_notice(error: BaseException, *, in_full: bool = False) -> str:
    cause = public_description(error, trusted=in_full).removesuffix(".")
    return f"The run is held up by {cause}. It can go on once the server is put right."


async def reopen(journal: Journal, run_id: str, owner: str | None) -> None:
    """Have a run that a stall has failed count as interrupted, so that the next process goes on."""
    with contextlib.suppress(CrewError):
        if (await journal.run_async(run_id)).status == "failed":
            claim = await arrival(journal._claim(run_id, owner=owner, first=None))
            await asyncio.wrap_future(claim.release())
