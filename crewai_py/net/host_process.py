"""A server's loop runs on a thread of its own, so that a signal never lands in its midst."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import threading
from collections.abc import Coroutine, Iterator
from typing import Any

_POLL_SECONDS = 0.2  # On Windows, Ctrl-C does not interrupt an endless wait.


def in_background(main: Coroutine[Any, Any, None]) -> threading.Event:
    """Run `main` on a new loop. The event is set when that has closed."""
    ended = threading.Event()

    def run() -> None:
        try:
            with asyncio.Runner() as runner:
                task = runner.get_loop().create_task(main)
                while not task.done():
                    # An async tool's sys.exit() stops the loop, but is for its own call to report.
                    with contextlib.suppress(SystemExit, KeyboardInterrupt):
                        runner.get_loop().run_until_complete(task)
        finally:
            ended.set()

    threading.Thread(target=run, name="crewai_py server", daemon=True).start()
    return ended


def wait_for(event: threading.Event) -> None:
    while not event.wait(_POLL_SECONDS):
        pass


@contextlib.contextmanager
def until_interrupted() -> Iterator[None]:
    """Ctrl-C or SIGTERM ends the block quietly. A second one has its usual effect."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.suppress(KeyboardInterrupt))
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
        yield
