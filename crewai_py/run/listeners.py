"""Who hears a run's events: the user's functions, the log, and the screen of `verbose=True`.

Each gets them in order, and none can fail a run.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import json
import logging
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from crewai_py._util.frozen import changed
from crewai_py._util.masking import MASK, masked
from crewai_py._util.threads import on_fork
from crewai_py.errors import log_error
from crewai_py.outputs import AgentUsage, Usage
from crewai_py.run.blocking import waiting_caller
from crewai_py.run.calling import is_async, name_of
from crewai_py.run.events import Event, Progress
from crewai_py.run.step import LOGGER, Listener, Step

_TASK_ENDS = ("task_completed", "task_failed", "task_skipped")
_PROGRESS = (*_TASK_ENDS, "task_started", "stage_started", "stage_completed", "tool_completed")
# Too eager for errors, in which it would hide ids and file names; a filter is asked for.
_KEY_LIKE = re.compile(
    r"""
      (?P<keep> \bbearer\s+
              | (?:api[_-]?key|token|secret|password) ["']? \s?[=:]\s? ["']? )
      [^\s&"',}]+
    | (?<![\w.-]) (?=[\w.-]*\d) (?=[\w.-]*[a-z]) [\w.-]{20,}  # long, with letters and digits
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+")
_GREEN, _YELLOW, _RED, _DIM, _BOLD = "32", "33", "31", "2", "1"
_TICK_SECONDS = 0.25


class BuiltinListener:
    """One of our own that a user gives as `on_event=`. It needs each event where it happens."""

    def _hear(self, event: Event, step: Step | None = None) -> None:
        """It gets the content too. It must not block, nor raise."""


def as_listener(function: Callable[[Event], Any]) -> Listener:
    return function._hear if isinstance(function, BuiltinListener) else UserListener(function)


class UserListener:
    """One function of the user's, for one run.

    An async function gets its events on the run's loop. A plain one gets them on the thread that
    waits in a blocking kickoff, or else where they happen. The run waits for neither of the first
    two until it ends.
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._wants_content = getattr(function, "wants_content", False) is True
        self._is_async = is_async(function)
        self._caller = waiting_caller()
        self._loop = asyncio.get_running_loop()
        self._turn = asyncio.Lock()
        self._last: concurrent.futures.Future[None] | None = None

    def __call__(self, event: Event, step: Step) -> None:
        self.send(event if self._wants_content else changed(event, content=None))

    def send(self, value: object) -> None:
        if self._is_async:
            if not self._loop.is_closed():
                self._last = asyncio.run_coroutine_threadsafe(self._await(value), self._loop)
        elif self._caller:
            self._caller.submit(functools.partial(self._call, value))
        else:
            self._call(value)

    async def flush(self, *, hurry: bool) -> None:
        """Wait for an async function to catch up, but not for long after a cancel or a limit."""
        if self._last:
            await asyncio.wait([asyncio.wrap_future(self._last)], timeout=1 if hurry else None)

    def _call(self, value: object) -> None:
        try:
            self._function(value)
        except Exception as error:
            self._log_crash(error)

    async def _await(self, value: object) -> None:
        async with self._turn:
            try:
                await self._function(value)
            except Exception as error:
                self._log_crash(error)

    def _log_crash(self, error: Exception) -> None:
        log_error(LOGGER, f"The listener {name_of(self._function)} raised; the run goes on.", error)


class ProgressListener(UserListener):
    """Counts the tasks of the kickoff whose key is `kickoff`, and not those of nested crews."""

    def __init__(self, function: Callable[[Progress], Any], kickoff: str, total: int) -> None:
        super().__init__(function)
        self._kickoff, self._done, self._total = kickoff, 0, total

    def __call__(self, event: Event, step: Step) -> None:
        if event.type in _TASK_ENDS and event.step.rpartition("/")[0] == self._kickoff:
            self._done += 1
        if event.type in _PROGRESS:
            self.send(Progress(self._done, self._total, changed(event, content=None)))


def add_reporting(step: Step, verbose: bool, logger: logging.Logger | None) -> None:
    """Print and log what happens at and below `step`, as a crew or an agent asks."""
    if verbose:
        step.add_listeners(_show)
    logger = logger or step.context.logger
    if logger is not step.context.logger or logger.isEnabledFor(logging.INFO):
        others = [each for each in step.context.listeners if not isinstance(each, _EventLog)]
        step.update(logger=logger, listeners=(*others, _EventLog(logger)))


# The log


class _EventLog:
    """The listener that logs: events at INFO, and their bodies too at DEBUG."""

    def __init__(self, logger: logging.Logger) -> None:
        self.logger = logger

    def __call__(self, event: Event, step: Step) -> None:
        if event.type == "warning":  # The step has logged it, at its own level.
            return
        extra = {"run_id": event.run_id, "event": event.to_dict()}
        self.logger.info("%s %s", event.type, event.step, extra=extra)
        if event.content and self.logger.isEnabledFor(logging.DEBUG):
            content = masked(str(event.content))
            self.logger.debug("%s %s %s", event.type, event.step, content, extra=extra)


class RedactingFilter(logging.Filter):
    """Masks what looks like a key, and each of `secrets`, in messages, tracebacks and events.

    Add it to a handler or a logger. It shortens nothing else.
    """

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        super().__init__()
        self._secrets = [secrets] if isinstance(secrets, str) else list(secrets)

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self._redact(record.getMessage()), None
        if record.exc_info:
            record.exc_text = self._redact(logging.Formatter().formatException(record.exc_info))
            record.exc_info = None
        if isinstance(event := getattr(record, "event", None), dict):
            record.event = {name: self._redact_field(name, value) for name, value in event.items()}
        return True

    def _redact_field(self, name: str, value: Any) -> Any:
        return self._redact(value) if isinstance(value, str) and name != "run_id" else value

    def _redact(self, text: str) -> str:
        return _KEY_LIKE.sub(
            lambda found: (found["keep"] or "") + MASK, masked(text, self._secrets)
        )


# The screen


class Screen:
    """Standard error: lines, and on a terminal a status line below them that is redrawn.

    Concurrent runs share the one screen, so that their lines do not tear each other.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._statuses: dict[object, tuple[str, float]] = {}
        self._ticker: threading.Thread | None = None
        # A fork waits for a write, during which `sys.stderr` has a lock of its own held.
        lock = self._lock
        on_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=self._forked)

    def _forked(self) -> None:
        self._statuses.clear()
        self._lock.release()

    @property
    def live(self) -> bool:
        # The old Windows console prints escape codes as they are.
        capable = os.environ.get("TERM") != "dumb" and (
            os.name != "nt" or "WT_SESSION" in os.environ or "TERM" in os.environ
        )
        return capable and bool(getattr(sys.stderr, "isatty", bool)())

    def line(self, text: str, colour: str = "") -> None:
        text = _CONTROL.sub(" ", text)  # A model's text must not move the cursor.
        if self.live and colour and not os.environ.get("NO_COLOR"):
            text = f"\x1b[{colour}m{text}\x1b[0m"
        with self._lock:
            self._write(("\r\x1b[K" if self.live else "") + text + "\n")
            self._draw()

    def status(self, owner: object, text: str | None) -> None:
        """Show what `owner` is waiting for, or with None that it has finished."""
        if not self.live:
            return
        with self._lock:
            if text is None:
                self._statuses.pop(owner, None)
                self._write("\r\x1b[K")
            else:
                since = self._statuses.get(owner, ("", time.monotonic()))[1]
                self._statuses[owner] = (_CONTROL.sub(" ", text), since)
            self._draw()
            if self._statuses and not (self._ticker and self._ticker.is_alive()):
                self._ticker = threading.Thread(target=self._tick, daemon=True)
                self._ticker.start()

    def _tick(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                if not self._statuses:
                    self._ticker = None
                    return
                self._draw()

    def _draw(self) -> None:
        if self._statuses:
            now = time.monotonic()
            parts = (f"{text} {now - since:.0f}s" for text, since in self._statuses.values())
            width = shutil.get_terminal_size().columns - 1
            self._write("\r\x1b[K" + f"... {' | '.join(parts)}"[:width] + "\r")

    def _write(self, text: str) -> None:
        encoding = getattr(sys.stderr, "encoding", None) or "utf-8"
        # Progress must never fail a run: not on a cp1252 console, a closed pipe or no console.
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stderr.write(text.encode(encoding, "replace").decode(encoding))
            sys.stderr.flush()


SCREEN = Screen()


def _show(event: Event, step: Step) -> None:
    """The listener behind `verbose=True`."""
    kind, _, phase = event.type.rpartition("_")
    if event.replayed:
        if event.type in ("task_completed", "step_completed"):
            SCREEN.line(f"[{event.name}] restored from the journal", _DIM)
        return
    if kind == "llm_call":
        waiting = f"{event.agent} is thinking" if phase == "started" else None
        SCREEN.status((event.run_id, event.step), waiting)
    if described := _describe(event, event.content or {}, step):
        text, colour = described
        SCREEN.line(f"[{event.task}] {text}" if event.task else text, colour)


def _describe(event: Event, content: Any, step: Step) -> tuple[str, str] | None:
    took = f"{event.duration or 0:.1f}s"
    match event.type.split("_"):
        case ["stage", "started"]:
            return f"Stage {event.name}", _BOLD
        case ["step", "started" | "completed" | "failed" as phase]:
            return f"Step {event.name} {phase}", _RED if phase == "failed" else _BOLD
        case ["decision", "paused"]:
            return f"  waits for a person ({event.name})", _YELLOW
        case ["task", "started"]:
            return f"{event.agent} starts: {_shown(content['description'])}", _BOLD
        case ["task", "completed"]:
            return f"done in {took}{_spent(step)}: {_shown(content.get('answer', ''))}", _GREEN
        case ["kickoff" | "flow", "completed"] if spent := _spent(step):
            return f"Finished in {took}{spent}", _BOLD
        case ["task" | "kickoff" | "tool" | "delegation", "failed"] | ["tool", "refused"]:
            return f"  {event.name or 'The run'} failed: {_shown(content['error'])}", _RED
    return _describe_work(event, content)


def _describe_work(event: Event, content: Any) -> tuple[str, str] | None:
    """What an agent does within its task."""
    match event.type.split("_"):
        case ["handoff", "started"]:
            return f"  {event.agent} takes over from {event.attrs['from']}", _BOLD
        case ["compaction", "completed"]:
            moved, summarized = event.attrs["moved"], event.attrs["summarized"]
            return f"  made room: {moved} messages moved out, {summarized} summarised", _DIM
        case ["delegation", "started"]:
            return f"  {event.agent} is asked: {_shown(content['request'])}", ""
        case ["tool", "started" | "cached"]:
            return f"  {event.name}({_shown(content['arguments'])})", ""
        case ["tool" | "delegation" | "plan", "completed"]:
            return f"  -> {_shown(content.get('output', ''))}", _DIM
        case ["recall", "completed"]:
            return f"  from {event.name}: {_shown(content['output'])}", _DIM
        case ["guardrail", "blocked"] | ["structured", "repair"]:
            return f"  answer rejected by {event.name}: {_shown(content['feedback'])}", _YELLOW
    return None


def _spent(step: Step) -> str:
    """The tokens of all model calls below a step, and their cost if it is known."""
    usage = sum((each.usage for each in step.span.findings_of(AgentUsage)), Usage())
    if not usage.total_tokens:
        return ""
    cached = f", {usage.cached_prompt_tokens:,} cached" if usage.cached_prompt_tokens else ""
    tokens = f"{usage.prompt_tokens:,} in{cached}, {usage.completion_tokens:,} out"
    decimals = 4 if (usage.cost or 0) >= 0.001 else 6
    cost = "" if usage.cost is None else f", cost {usage.cost:,.{decimals}f}"
    return f", {usage.total_tokens:,} tokens ({tokens}){cost}"


def _shown(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    text = " ".join(text[:1000].split())
    return text if len(text) <= 200 else text[:197] + "..."
