"""CrewAI's checkpoints, for crews and flows, as places in a journal.

A checkpoint holds no state. It names a run, and the task or step after which it was taken. To
restore the last checkpoint of an unfinished run is to resume that run, so that not even a tool call
of the task that was under way is made again. Any other is restored as a fork from there.
"""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from crewai_py._util.checks import as_list, expect, expect_count
from crewai_py._util.files import write_private
from crewai_py._util.json import Json
from crewai_py.compat import events
from crewai_py.compat.errors import ConfigValueError
from crewai_py.errors import log_error
from crewai_py.journal.base import Journal
from crewai_py.run.blocking import run_blocking
from crewai_py.run.events import Event
from crewai_py.run.forks import forked
from crewai_py.run.listeners import BuiltinListener
from crewai_py.run.replay import MemoryLog
from crewai_py.run.start import RunConfig, stored_inputs
from crewai_py.run.step import LOGGER, Step

CheckpointEventType = str

_VERSION = 1
_JOURNAL = "journal.db"
_MAIN = "main"
# A task or a step of the run itself. A step with a space in its name is none of the project's.
_PLACE = re.compile(r"/(task:[^/]*|step:[^/ ]*)#\d+")


@dataclass
class JsonProvider:
    """A folder with the journal, and a folder for each branch with a file for each checkpoint."""

    provider_type: str = "json"


@dataclass
class SqliteProvider:
    """The journal alone. A checkpoint's location is the file's path, `#` and an id."""

    provider_type: str = "sqlite"


@dataclass(kw_only=True)
class CheckpointConfig:
    location: str | os.PathLike[str] = "./.checkpoints"
    on_events: Sequence[str] = field(default_factory=lambda: ["task_completed"])
    """Whatever it names, there is a checkpoint after each task or step."""
    provider: JsonProvider | SqliteProvider = field(default_factory=JsonProvider)
    max_checkpoints: int | None = None
    """How many files a branch keeps."""
    restore_from: str | os.PathLike[str] | None = None
    """A checkpoint's location; or a `location`, for the latest one there."""
    branch: str | None = None
    """If set, restoring is always a fork, whose checkpoints go to that branch."""

    def __post_init__(self) -> None:
        if self.max_checkpoints is not None:
            expect_count(self.max_checkpoints, "CheckpointConfig(max_checkpoints=)")
        is_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", self.branch or _MAIN)
        expect(bool(is_name), "branch=", 'a name such as "experiment-a"', self.branch)
        if isinstance(self.provider, SqliteProvider) and not Path(self.location).suffix:
            self.location = f"{self.location}.db"


def on_branch(config: CheckpointConfig, branch: str | None) -> CheckpointConfig:
    return dataclasses.replace(config, branch=branch or f"fork/{os.urandom(4).hex()}")


class Arguments(NamedTuple):
    """For a kickoff of the core's."""

    inputs: Mapping[str, Any] | None
    options: dict[str, Any]


@contextlib.contextmanager
def recording(
    config: Any, kind: str, inputs: Mapping[str, Any] | None, options: Mapping[str, Any]
) -> Iterator[Arguments]:
    """A kickoff's arguments, changed so that it writes checkpoints, and restores one if asked.

    `config` is what was given as `from_checkpoint=`, or else as `checkpoint=`. `kind` is "crew" or
    "flow". A kickoff that has a journal of its own and restores nothing is left as it is.
    """
    config = CheckpointConfig() if config is True else config
    is_on = isinstance(config, CheckpointConfig)
    if not is_on or (options.get("journal") and not config.restore_from):
        yield Arguments(inputs, dict(options))
        return
    place = _find(config.restore_from) if config.restore_from else None
    store = place.store if place else _new_store(config)
    if config.branch and store.folder:
        store = store._replace(folder=store.journal.parent / config.branch)
    with store.open() as journal:
        listeners = as_list(options.get("on_event"), "kickoff(on_event=)")
        changes = {"journal": journal, "on_event": [*listeners, _Writer(store, config)]}
        if place:
            inputs, changes["run_id"] = _run_from(journal, place, kind, inputs, bool(config.branch))
        yield Arguments(inputs, {**options, **changes})


def as_log(config: CheckpointConfig, kind: str) -> tuple[Mapping[str, Any], MemoryLog]:
    """The inputs of the run that `config` restores, and its entries up to the checkpoint."""
    if not config.restore_from:
        raise ConfigValueError("Name the checkpoint, as in CheckpointConfig(restore_from=path).")
    place = _find(config.restore_from)
    with place.store.open() as journal:
        inputs, entries = _fork(journal, place, kind, None)
    return inputs, MemoryLog(entries)


# Where checkpoints are


class _Store(NamedTuple):
    journal: Path
    folder: Path | None
    """For the files of one branch."""

    def open(self) -> Journal:
        from crewai_py.journal.sqlite import SQLiteJournal

        return SQLiteJournal(self.journal)


class _Place(NamedTuple):
    store: _Store
    run_id: str
    after: str
    """The key of a task or a step."""


def _new_store(config: CheckpointConfig) -> _Store:
    location = Path(config.location).absolute()
    is_file = isinstance(config.provider, SqliteProvider)
    store = _Store(location, None) if is_file else _Store(location / _JOURNAL, location / _MAIN)
    store.journal.parent.mkdir(parents=True, exist_ok=True)
    return store


class _Writer(BuiltinListener):
    """It hears of a task or a step once the journal has its result, and before the next starts."""

    def __init__(self, store: _Store, config: CheckpointConfig) -> None:
        self._store, self._config = store, config

    def __call__(self, event: Event) -> None:
        self._hear(event)

    def _hear(self, event: Event, step: Step | None = None) -> None:
        if (
            event.type.endswith("_completed")
            and _PLACE.fullmatch(event.step)
            and not event.replayed
        ):
            try:
                self._write(event)
            except OSError as error:
                log_error(LOGGER, "A checkpoint could not be written; the run goes on.", error)

    def _write(self, event: Event) -> None:
        if folder := self._store.folder:
            now = datetime.datetime.now(datetime.UTC)
            id = f"{now:%Y%m%dT%H%M%S%f}_{os.urandom(4).hex()}"
            location = str(folder / f"{id}.json")
            data = {"version": _VERSION, "run_id": event.run_id, "after": event.step}
            write_private(Path(location), json.dumps(data).encode())
            if (most := self._config.max_checkpoints) is not None:
                for old in sorted(_files_in(folder), reverse=True)[most:]:
                    old.unlink(missing_ok=True)
        else:
            id = event.run_id + event.step
            location = f"{self._store.journal}#{id}"
        about = {"location": location, "checkpoint_id": id, "branch": self._config.branch or _MAIN}
        events.crewai_event_bus.emit(self._config, events.CheckpointCompletedEvent(**about))


def _files_in(folder: Path) -> list[Path]:
    """Not those that CrewAI has left there, whose names have no microseconds."""
    return [f for f in folder.glob("*.json") if re.fullmatch(r"\d{8}T\d{12}_\w{8}", f.stem)]


def _find(location: str | os.PathLike[str]) -> _Place:
    path = Path(location).absolute()
    if path.is_dir():
        path = max(_files_in(path / _MAIN) or _files_in(path), default=path)
    if path.suffix == ".json" and path.is_file():
        return _read(path)
    named = re.fullmatch(rf"(.+?)#([^/]+)({_PLACE.pattern})", os.fspath(location))
    if named and Path(named[1]).is_file():
        return _Place(_Store(Path(named[1]).absolute(), None), named[2], named[3])
    if path.is_file():
        with (store := _Store(path, None)).open() as journal:
            for run in journal.runs():
                if places := _places_in(journal, run.run_id):
                    return _Place(store, run.run_id, places[-1])
    raise ConfigValueError(
        f"There is no checkpoint at {os.fspath(location)!r}. Give restore_from= a checkpoint's "
        "file, or the location of a run that has finished a task or a step."
    )


def _read(path: Path) -> _Place:
    try:
        data = json.loads(path.read_bytes())
        version, run_id, after = int(data["version"]), str(data["run_id"]), str(data["after"])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ConfigValueError(
            f"{path} is no checkpoint of this library's. If CrewAI wrote it, finish that run with "
            "CrewAI, or start it again."
        ) from None
    if version > _VERSION:
        raise ConfigValueError(f"{path} has the newer format {version}. Upgrade crewai_py.")
    for folder in path.parents:
        if (folder / _JOURNAL).is_file():
            return _Place(_Store(folder / _JOURNAL, path.parent), run_id, after)
    raise ConfigValueError(f"{path} needs the {_JOURNAL} of its location. Copy the whole folder.")


def _places_in(journal: Journal, run_id: str) -> list[str]:
    finished = (each.data for each in journal.entries(run_id) if each.data["type"] == "finished")
    return [each["step"] for each in finished if _PLACE.fullmatch(each["step"])]


# Going on from one


def _run_from(
    journal: Journal, place: _Place, kind: str, inputs: Mapping[str, Any] | None, is_fork: bool
) -> tuple[Mapping[str, Any], str]:
    """The inputs and the id of the run to resume, which may be a new fork."""
    merged, entries = _fork(journal, place, kind, inputs)
    run = journal.run(place.run_id)
    is_last = _places_in(journal, run.run_id)[-1] == place.after
    is_open = run.status not in ("completed", "cancelled")
    if is_last and is_open and not is_fork and entries[0]["inputs"] == run.inputs:
        return merged, run.run_id
    run_id = os.urandom(12).hex()
    journal._claim(run_id, owner=run.owner, first=entries).result().release().result()
    return merged, run_id


def _fork(
    journal: Journal, place: _Place, kind: str, inputs: Mapping[str, Any] | None
) -> tuple[Mapping[str, Any], list[Json]]:
    """The inputs and the first entries of a run that goes on from `place`."""

    def choose(finished: list[Json]) -> list[Json]:
        own = [each for each in finished if each["step"].count("/") == 1]
        if place.after not in (keys := [each["step"] for each in own]):
            raise ConfigValueError(f"The run {place.run_id!r} has not finished {place.after}.")
        return [e for e in own[: keys.index(place.after) + 1] if e.get("ending") != "failed"]

    old = journal.entries(place.run_id)[0].data
    asked = RunConfig(inputs or {}, {"journal": journal, "owner": old["owner"]})
    fork = run_blocking(forked(asked, kind, place.run_id, choose))
    header = {name: value for name, value in old.items() if name not in ("v", "time")}
    header |= {**fork.header, "inputs": stored_inputs(fork.inputs), "nonce": os.urandom(12).hex()}
    return fork.inputs, [header, *fork.inherited]
