"""Daemon worker threads for the user's plain functions.

`concurrent.futures` joins its threads at exit and caps their number, so one hung tool would keep
the process alive and a few would starve every other run. These workers do neither.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from crewai_py._fork import on_fork

T = TypeVar("T")
Job = Callable[[], None]

_IDLE_SECONDS = 30
_idle: list[queue.SimpleQueue[Job]] = []
on_fork(after_in_child=_idle.clear)  # Threads do not survive a fork.


class Interrupted(RuntimeError):
    """A worker's `KeyboardInterrupt`, in a form that does not stop a loop that others share."""


def on_worker(job: Job) -> None:
    """Start `job` at once, on an idle worker or a new one."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_work, args=(inbox,), name="crewai_py worker", daemon=True).start()
    inbox.put(job)


def _work(inbox: queue.SimpleQueue[Job]) -> None:
    while True:
        try:
            job = inbox.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            with contextlib.suppress(ValueError):  # Not idle after all: a job is on its way.
                _idle.remove(inbox)
                return
            continue
        job()
        del job
        _idle.append(inbox)


def in_thread(
    function: Callable[[], T], submit: Callable[[Job], None] = on_worker
) -> asyncio.Future[T]:
    """Run `function` on another thread, with this one's context variables.

    Cancelling the future abandons a function that has started, and skips one that has not.
    """
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()
    context = contextvars.copy_context()

    def settle(setter: Callable[[Any], None], outcome: Any) -> None:
        if not future.done():
            setter(outcome)

    def job() -> None:
        if future.cancelled():
            return
        setter: Callable[[Any], None]
        outcome: Any
        try:
            setter, outcome = future.set_result, context.run(function)
        except KeyboardInterrupt:
            if submit is not on_worker:
                raise  # Ctrl-C belongs to the thread that it hit, which cancels the run.
            setter, outcome = future.set_exception, Interrupted("it raised KeyboardInterrupt")
        except BaseException as error:
            setter, outcome = future.set_exception, _portable(error)
        with contextlib.suppress(RuntimeError):  # The loop has closed; nobody is waiting.
            loop.call_soon_threadsafe(settle, setter, outcome)

    submit(job)
    return future


def _portable(error: BaseException) -> Exception:
    """A future refuses `StopIteration`, and `SystemExit` would stop a loop that others share."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    wrapped = RuntimeError(f"the function raised {error!r}")
    wrapped.__cause__ = error
    return wrapped
