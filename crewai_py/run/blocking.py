"""How a blocking call wraps the async engine.

The coroutine runs on an event loop in a daemon thread, borrowed for this call alone, so it does
not matter whether the caller's thread has a running loop, and nested calls cannot deadlock.
Meanwhile the calling thread takes jobs: the user's plain functions run there, with no loop of
ours in sight, which is what sqlite3 connections and Django's ORM need. Loops are kept between
calls because connections belong to a loop.

A loop takes three open files, so near that limit calls share loops. Only calls of one depth of
nesting do, since an async tool blocks its loop while it waits for a deeper call.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import queue
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Coroutine, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from crewai_py._util.threads import Work, file_limit, fork_safe_lock, on_fork

T = TypeVar("T")

_MAX_IDLE_LOOPS = 8
_CLEANUP_SECONDS = 2.0  # How long Ctrl-C waits for the run to close its sockets.
_POLL_SECONDS = 0.2  # On Windows, Ctrl-C does not interrupt an endless wait.
_FILES_FOR_EACH_LOOP = 16  # It takes three, and leaves the rest to connections and tools.

_idle_loops: list[asyncio.AbstractEventLoop] = []
_borrowers: defaultdict[int, Counter[asyncio.AbstractEventLoop]] = defaultdict(Counter)
"""For each depth of nesting, how many calls each loop has."""
_lending = fork_safe_lock()
on_fork(after_in_child=_idle_loops.clear)
on_fork(after_in_child=_borrowers.clear)

blocking_call: contextvars.ContextVar[BlockingCall[Any] | None] = contextvars.ContextVar(
    "crewai_py.blocking_call", default=None
)
"""The blocking call whose coroutine this code is part of."""


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` to its end from any thread. Ctrl-C cancels it."""
    call = BlockingCall(coroutine)
    with contextlib.closing(call):
        for _ in call.serve():
            pass
    try:
        return call.result()
    except Exception as error:
        from crewai_py._util.tracebacks import shorten_traceback

        shorten_traceback(error)
        raise


def waiting_caller() -> BlockingCall[Any] | None:
    """The blocking call that the running code serves, if its thread is there to take jobs."""
    call = blocking_call.get()
    # A tool that starts a loop of its own inherits the variable, but holds up the caller.
    if call and call.loop is asyncio.get_running_loop() and not call.finished.is_set():
        return call
    return None


class Origin(NamedTuple):
    """Where the user's code is running."""

    runner: object
    """Its task, or outside a loop its thread."""
    thread: threading.Thread
    handling: BaseException | None
    """The exception whose `except` or `finally` block it is in."""


def origin() -> Origin:
    """In the coroutine of a blocking call, that of the call."""
    call, task, thread = blocking_call.get(), _blocked_task(), threading.current_thread()
    if call and task and task is call._task:
        return call.origin
    return Origin(task or thread, thread, sys.exception())


class BlockingCall(Generic[T]):
    """One coroutine on a borrowed loop, and the jobs that it has for the calling thread.

    Serve it inside the block that closes it, or a Ctrl-C in between would leave it running.
    """

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        outer = blocking_call.get()
        self._depth: int = outer._depth + 1 if outer else 0
        self.loop = _borrow_loop(self._depth)
        self.finished = threading.Event()
        self.origin = origin()
        self._thread = threading.get_ident()
        self._served = False
        self._coroutine = coroutine
        self._task: asyncio.Task[T] | None = None
        # A call nested on one thread serves the outer call's listeners too, so they stay live.
        nested = outer and outer._thread == self._thread and not outer._served
        self._jobs: queue.SimpleQueue[Work] = (
            outer._jobs if outer and nested else queue.SimpleQueue()
        )
        self._context = contextvars.copy_context()
        self._context.run(blocking_call.set, self)

    def submit(self, job: Work) -> None:
        self._jobs.put(job)

    def serve(self) -> Iterator[None]:
        """Start the coroutine, and run its jobs in order until it ends. Yields after each."""
        task = _blocked_task()
        cancels = task.cancelling() if task else 0
        if self._task is None:  # After that count, which must not include a Ctrl-C during the run.
            self.loop.call_soon_threadsafe(self._started_task)
        while not self._served:
            if task and task.cancelling() > cancels:  # This is all that Ctrl-C does in asyncio.run.
                raise asyncio.CancelledError
            try:
                job = self._jobs.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            job()
            yield

    def result(self) -> T:
        assert self._task, "it has been served to its end"
        return self._task.result()

    def close(self) -> None:
        """Cancel the coroutine if it is still running, and let it clean up."""
        if self.finished.is_set():
            return
        self.loop.call_soon_threadsafe(lambda: self._started_task().cancel())
        if self.finished.wait(_CLEANUP_SECONDS):
            # Listeners still hear how the run ended; cancelled jobs skip themselves.
            for _ in self.serve():
                pass

    def _started_task(self) -> asyncio.Task[T]:
        if self._task is None:
            self._task = self.loop.create_task(self._coroutine, context=self._context)
            self._task.add_done_callback(self._end)
        return self._task

    def _end(self, task: asyncio.Task[T]) -> None:
        if not task.cancelled():
            task.exception()  # After Ctrl-C nobody asks, and asyncio would complain.
        _return_loop(self.loop, self._depth)
        self.finished.set()
        self._jobs.put(lambda: setattr(self, "_served", True))


def _blocked_task() -> asyncio.Task[Any] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:  # No loop runs on this thread.
        return None


def _borrow_loop(depth: int) -> asyncio.AbstractEventLoop:
    with _lending:
        borrowers = _borrowers[depth]
        if _idle_loops:
            loop = _idle_loops.pop()
        elif len(borrowers) > file_limit() // _FILES_FOR_EACH_LOOP:
            loop = min(borrowers, key=borrowers.__getitem__)
        else:
            loop = asyncio.new_event_loop()
            name = "crewai_py loop"
            threading.Thread(target=_run_loop, args=(loop,), name=name, daemon=True).start()
        borrowers[loop] += 1
        return loop


def _return_loop(loop: asyncio.AbstractEventLoop, depth: int) -> None:
    with _lending:
        borrowers = _borrowers[depth]
        borrowers[loop] -= 1
        if borrowers[loop]:
            return
        del borrowers[loop]
        if len(_idle_loops) < _MAX_IDLE_LOOPS:
            _idle_loops.append(loop)
        else:
            loop.stop()


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:  # It cleans up as asyncio.run does.
        while True:
            # An async tool's sys.exit() is on its task too, and reaches the caller from there.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                runner.get_loop().run_forever()
                return
