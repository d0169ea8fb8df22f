"""A run's side of its journal: what was recorded before, and what is added now.

Resuming is the ordinary code run again. Each step asks here, by its key, whether it has
finished before; if so, it is given that result in place of doing its work.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from crewai_py.errors import JournalError, RunDiverged
from crewai_py.journal.decisions import Decision, Pending

Body = dict[str, Any]

# Retuning an agent must not strand its paused runs, but a test should notice.
_TESTS_ONLY = ("agent", "tools", "context")
_FAILED_TASK = ("task", "failed")
_WHOLE = ("tool", "llm_call", "publish", "delegation", "kickoff", "flow", "batch")
_EFFECTS = ("llm_call", "tool", "decision", "recall", "task", "step")
_canonical = json.JSONEncoder(sort_keys=True, default=str).encode


class Writer(Protocol):
    """The hold that one worker has on a run: a journal's claim, or a test's tape."""

    entries: list[Body]
    read_only: bool

    def append(self, *bodies: Body) -> concurrent.futures.Future[None]: ...

    def defer(self, body: Body) -> None: ...

    def release(self, body: Body, /) -> concurrent.futures.Future[None]: ...


class Record:
    def __init__(self, writer: Writer, journal: Any, *, for_tests: bool = False) -> None:
        self.writer = writer
        self.journal = journal
        """None on a tape, which nobody can decide on later."""
        self.for_tests = for_tests
        """Keep the texts beside their digests, so that a divergence can show a diff."""
        self.rehearsal = for_tests and writer.read_only
        """Replay the effects, but run today's code for everything else."""
        self.header = writer.entries[0]
        self.finished: dict[str, Body] = {}
        self.intents: set[str] = set()
        """Tools that were about to start."""
        self.tasks_under: dict[str, set[str]] = {}
        """By the key of a kickoff, its tasks that have completed or have started a tool."""
        self.wasted: dict[str, list[Any]] = {}
        """By step, the usage of replies that were paid for and not kept."""
        self.pending: dict[str, Pending] = {}
        self.decisions: dict[str, Decision] = {}
        self.forgiven: set[str] = set()
        """Setbacks that failed the run. Resuming it gives them a new attempt."""
        self.has_unsaved = False
        self.seconds_before = 0.0
        self.status_before: Body = {"status": "interrupted"}
        self._given: dict[str, Body] = {}
        self._texts: dict[str, Body] = {}
        self._places: dict[tuple[str, str], list[int]] = {}
        self._placed: set[str] = set()
        self._setbacks: set[str] = set()
        self._paid_for: list[Body] = []
        self._reached: set[str] = set()
        self._opened = time.monotonic()
        for entry in writer.entries:
            with reading(entry):
                self._load(entry)

    def _load(self, entry: Body) -> None:
        key = entry.get("step", "")
        self.seconds_before = entry.get("active", self.seconds_before)
        if "spent" in entry:
            self._paid_for.append(entry)
        if entry["type"] == "setback" or (entry.get("kind"), entry.get("ending")) == _FAILED_TASK:
            self._setbacks.add(key)
        match entry:
            case {"type": "failed"}:
                self.wasted.setdefault(key, []).extend(entry.get("found", ()))
            case {"type": "decision"}:
                self.decisions.setdefault(entry["id"], Decision(**entry["decision"]))
            case {"type": "status", "status": "failed", "error": error}:
                self.status_before = {"status": "failed", "error": error}
                self._forgive()
            case {"type": "status", "status": "paused" | "interrupted" as status}:
                self.status_before = {"status": status}
            case _:
                self._note(entry)

    def _note(self, entry: Body) -> None:
        """Also for new entries: a second attempt at a tool replays the crews inside the first."""
        key = entry.get("step", "")
        match entry:
            case {"type": "given"}:
                self._given.setdefault(key, {}).update(entry["digests"])
                self._texts.setdefault(key, {}).update(entry.get("texts", {}))
            case {"type": "joined", "identity": identity}:
                stem, _, number = key.rpartition("#")
                self._places.setdefault((stem, identity), []).append(int(number))
                self._placed.add(key)
            case {"type": "intent"}:
                self.intents.add(key)
                self._note_work(key)
            case {"type": "withdrawn"}:
                self.intents.discard(key)
            case {"type": "finished"}:
                self.finished[key] = entry
                if entry["kind"] == "task" and entry.get("ending", "completed") == "completed":
                    self._note_work(key)
            case {"type": "pending"}:
                self.pending[entry["pending"]["id"]] = Pending(**entry["pending"])

    def _note_work(self, key: str) -> None:
        for task in re.finditer("/task:[^/]*", key):
            self.tasks_under.setdefault(key[: task.start()], set()).add(key[: task.end()])

    def _forgive(self) -> None:
        for key in self._setbacks:
            self.finished.pop(key, None)
        self.forgiven |= self._setbacks
        self._setbacks = set()

    def spent_under(self, key: str) -> Iterator[tuple[Body, str]]:
        """What each step below `key` spent before this attempt, and on which model or tool."""
        for entry in self._paid_for:
            if entry.get("step", "").startswith(f"{key}/"):
                name = entry.get("attrs", {}).get("answered_by") or entry.get("name", "")
                yield entry["spent"], name

    # Writing

    def add(self, body: Body) -> None:
        """Write `body` along with the next entry that is waited for."""
        if not self.writer.read_only:
            self._note(body)
            self.writer.defer(body)

    def postpone(self, body: Body) -> None:
        """As `add`, for a result that must be safe before anything acts on it."""
        self.add(self.timed(body))
        self.has_unsaved = True

    async def commit(self, *bodies: Body) -> None:
        """Write `bodies`, and wait until they and all before them are safe."""
        if not self.writer.read_only:
            for body in bodies:
                self._note(body)
            self.has_unsaved = False
            await asyncio.wrap_future(self.writer.append(*map(self.timed, bodies)))

    def timed(self, body: Body) -> Body:
        return body | {"active": round(self.seconds_before + time.monotonic() - self._opened, 3)}

    def add_setback(self, key: str) -> None:
        if key not in self._setbacks:
            self.add({"type": "setback", "step": key})

    def add_place(self, key: str, identity: str) -> None:
        if key not in self._placed:
            self.add({"type": "joined", "step": key, "identity": identity})

    def places(self, stem: str, identity: str) -> Sequence[int]:
        """The occurrences of the key `stem` that guests with this identity have had."""
        return self._places.get((stem, identity), ())

    # Comparing

    def compare(self, key: str, given: Mapping[str, Any]) -> None:
        """Record what the user supplied to a step, or raise if it is not what was recorded."""
        self._reached.add(key)
        known = self._given.get(key, {})
        new = {name: value for name, value in given.items() if name not in known}
        for name, value in given.items():
            matters = name in known and (self.rehearsal or name not in _TESTS_ONLY)
            if matters and known[name] != digest(value):
                raise diverged(key, name, self._texts[key].get(name, ...), value)
        if new:
            digests = {name: digest(value) for name, value in new.items()}
            texts = {"texts": new} if self.for_tests else {}
            self.add({"type": "given", "step": key, "digests": digests, **texts})

    def recall(self, key: str) -> Body | None:
        self._reached.add(key)
        return self.finished.get(key)

    def was_asked(self, key: str) -> bool:
        return key in self._given

    def not_recorded(self, key: str) -> RunDiverged:
        message = f"The step {key} is not in the recorded run, which is finished. {self.advice}"
        return RunDiverged(message, step=key, field="step")

    def check_all_reached(self) -> None:
        """In a rehearsal, work that no longer happens is a divergence too."""
        whole = tuple(f"{key}/" for key in self._reached if self._replays_whole(key))
        for key, entry in self.finished.items():
            if entry["kind"] in _EFFECTS and key not in self._reached and not key.startswith(whole):
                raise self.gone(key)

    def gone(self, key: str) -> RunDiverged:
        """Under a new name, a step that has done its work would do it again."""
        message = f"The recorded step {key} no longer happens. {self.advice}"
        return RunDiverged(message, step=key, field="step")

    def _replays_whole(self, key: str) -> bool:
        return self.finished.get(key, {}).get("kind") in _WHOLE

    @property
    def advice(self) -> str:
        if self.rehearsal:
            return "If the change is meant, record the run again."
        return "Undo the change, or fork the run to go on with it."


@contextlib.contextmanager
def reading(entry: Body) -> Iterator[None]:
    """A journal's entries are verified, but people edit recordings."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        where = f"The {entry['type']!r} entry of {entry.get('step') or 'the run'}"
        raise JournalError(f"{where} is malformed: {error!r}. Record the run again.") from error


def digest(value: Any, length: int = 16) -> str:
    import hashlib

    return hashlib.sha256(_canonical(value).encode()).hexdigest()[:length]


def diverged(key: str, field: str, before: Any, now: Any) -> RunDiverged:
    """`before` is `...` when only its digest was kept."""
    where = f"the step {key}" if key else "the run"
    if before is ...:
        detail = " Undo the change, or fork the run to go on with it."
    else:
        detail = "\n" + "\n".join(_diff(_lines(before), _lines(now)))
    return RunDiverged(f"In {where}, {field!r} is not as recorded.{detail}", step=key, field=field)


def _lines(value: Any) -> list[str]:
    if isinstance(value, str):
        return value.split("\n")
    return json.dumps(value, indent=1, sort_keys=True, ensure_ascii=False, default=str).split("\n")


def _diff(before: Sequence[str], now: Sequence[str]) -> Iterable[str]:
    import difflib
    import itertools

    lines = difflib.unified_diff(before, now, "recorded", "now", lineterm="", n=2)
    return (line[:500] for line in itertools.islice(lines, 60))
