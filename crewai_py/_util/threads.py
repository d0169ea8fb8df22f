"""What the process's threads share: daemon workers, locks that survive a fork, and open files.

`concurrent.futures` joins its threads at exit and caps their number, so one hung tool would keep
the process alive and a few would starve every other run. These workers do neither.

A forked child has its parent's memory but only one of its threads, so whatever outlives a run
registers here how it is reset.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import os
import queue
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def on_fork(**handlers: Callable[[], object]) -> None:
    """As `os.register_at_fork`, which Windows lacks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


def fork_safe_lock() -> threading.Lock:
    """A lock that is free in a forked child, whichever thread held it. For what outlives a run."""
    lock = threading.Lock()
    free_in_child(lock)
    return lock


def free_in_child(lock: threading.Lock | threading.RLock) -> None:
    _locks.add(lock)


def _free_locks() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # What `logging` and `threading` call for theirs.


on_fork(after_in_child=_free_locks)

T = TypeVar("T")
Work = Callable[[], None]

_IDLE_SECONDS = 30
_jobs: deque[Work] = deque()
"""Workers wake in any order, so each takes the oldest job and not the one that woke it."""
_idle: list[queue.SimpleQueue[None]] = []
on_fork(after_in_child=_idle.clear)  # Threads do not survive a fork.
on_fork(after_in_child=_jobs.clear)


class Interrupted(RuntimeError):
    """A worker's `KeyboardInterrupt`, in a form that does not stop a loop that others share."""


def on_worker(job: Work) -> None:
    """Start `job` at once, on an idle worker or a new one."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_work, args=(inbox,), name="crewai_py worker", daemon=True).start()
    _jobs.append(job)
    inbox.put(None)


def _work(inbox: queue.SimpleQueue[None]) -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            with contextlib.suppress(ValueError):  # Not idle after all: a job is on its way.
                _idle.remove(inbox)
                return
            continue
        _jobs.popleft()()
        _idle.append(inbox)


def in_thread(
    function: Callable[[], T], submit: Callable[[Work], None] = on_worker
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
            setter, outcome = future.set_exception, portable_error(error)
        with contextlib.suppress(RuntimeError):  # The loop has closed; nobody is waiting.
            loop.call_soon_threadsafe(settle, setter, outcome)

    submit(job)
    return future


_under_way: weakref.WeakValueDictionary[Hashable, asyncio.Future[Any]]
_under_way = weakref.WeakValueDictionary()


async def in_shared_thread(question: Hashable, answer: Callable[[], T]) -> T:
    """Run `answer` once for all who ask meanwhile: 1,000 requests must not start 1,000 threads."""
    key = id(asyncio.get_running_loop()), question
    future = _under_way.get(key)
    if future is None or future.done():
        future = _under_way[key] = in_thread(answer)
        future.add_done_callback(asyncio.Future.exception)  # All may have given up by then.
    await asyncio.wait([future])  # Unlike `await future`, one's cancellation spares the others.
    return cast(T, future.result())


def portable_error(error: BaseException) -> Exception:
    """A future refuses `StopIteration`, and `SystemExit` would stop a loop that others share."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    wrapped = RuntimeError(f"the function raised {error!r}")
    wrapped.__cause__ = error
    return wrapped


nesting = contextvars.ContextVar("crewai_py.nesting", default=0)
"""How many requests or streams are around this code. Each level has connections of its own."""


def file_limit() -> int:
    """The soft RLIMIT_NOFILE. Windows has no such limit on sockets."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return limit if limit > 0 else sys.maxsize
