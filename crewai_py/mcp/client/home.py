"""The event loop on which every MCP connection lives.

A connection may serve runs on many loops, and outlive each. So it belongs to none of them: callers
send their work here, which also lets any thread close it. No code of the user's runs here.
"""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # By process, as threads do not survive a fork.


def at_home(work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    """Starts `work`, with the caller's context variables. Cancelling the future cancels it."""
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, _loop()))


def _loop() -> asyncio.AbstractEventLoop:
    if os.getpid() not in _loops:
        new = asyncio.new_event_loop()
        if _loops.setdefault(os.getpid(), new) is new:
            threading.Thread(target=new.run_forever, name="crewai_py mcp", daemon=True).start()
        else:
            new.close()  # Another thread was quicker.
    return _loops[os.getpid()]
