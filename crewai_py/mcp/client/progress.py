"""Brings a call's progress reports from the connection's loop to the caller's."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from crewai_py.mcp.client.transport import Listener

T = TypeVar("T")
Report = tuple[float, float | None, str]
"""The progress, the total and a message."""

# So that a flood of reports costs little, those beyond this are dropped.
_AT_ONCE, _PER_SECOND = 100, 20


async def with_progress(
    work: Callable[[Listener], Coroutine[Any, Any, T]], report: Callable[[Report], Awaitable[None]]
) -> T:
    """Every report is made before the result is returned. One that raises cancels the work."""
    loop, began, count = asyncio.get_running_loop(), time.monotonic(), 0
    reports: asyncio.Queue[Report | None] = asyncio.Queue()

    def hear(params: dict[str, Any]) -> None:
        nonlocal count
        progress, total = params.get("progress"), params.get("total")
        allowed = _AT_ONCE + _PER_SECOND * (time.monotonic() - began)
        if isinstance(progress, int | float) and count < allowed:
            count += 1
            total = total if isinstance(total, int | float) else None
            heard = progress, total, str(params.get("message") or "")
            with contextlib.suppress(RuntimeError):  # The caller's loop has closed.
                loop.call_soon_threadsafe(reports.put_nowait, heard)

    def end(task: asyncio.Task[T]) -> None:
        if not task.cancelled():
            task.exception()  # Nobody may ask for it.
        reports.put_nowait(None)

    working = asyncio.create_task(work(hear))
    working.add_done_callback(end)
    try:
        while heard := await reports.get():
            await report(heard)
    finally:
        working.cancel()
    return working.result()
