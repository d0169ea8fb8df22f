"""CrewAI's checkpoints, for crews and flows, as places in a journal.

A checkpoint holds no state. It names a run, and the task or step after which it was taken. To
restore the last checkpoint of an unfinished run is to resume that run, so that not even a tool call
of the task that was under way is made again. Any other is restored as a fork from there.

Beside a crew's run, the journal's file has the crew's recipe, for `Crew.from_checkpoint`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import json
import os
import re
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

from crewai_py._util.checks import as_list, expect_count
from crewai_py._util.files import write_private
from crewai_py._util.json import Json
from crewai_py.compat import events
from crewai_py.compat.errors import ConfigValueError
from crewai_py.compat.flow.context import setting
from crewai_py.compat.keywords import warn_if_idle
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
Location = str | os.PathLike[str]

_VERSION = 1
_JOURNAL = "journal.db"
_MAIN = "main"
# A task or a step of the run itself. A step with a space in its name is none of the project's.
_PLACE = re.compile(r"/(task:[^/]*|step:[^/ ]*)#\d+")


@dataclass(init=False)
class JsonProvider:
    """A folder with the journal, and a folder for each branch with a file for each checkpoint."""

    provider_type: str = "json"

    def __init__(self, **keywords: Any) -> None:
        for name, value in keywords.items():
            warn_if_idle("JsonProvider", name, value)

    def checkpoint(self, data: str, location: Location, *, branch: str = _MAIN) -> str:
        """Write a new file, and return its path."""
        name = f"{datetime.datetime.now(datetime.UTC):%Y%m%dT%H%M%S%f}_{os.urandom(4).hex()}.json"
        write_private(path := _folder_of(location, branch) / name, data.encode())
        return str(path)

    def prune(self, location: Location, max_keep: int, *, branch: str = _MAIN) -> int:
        """Delete the branch's files but for the newest, and return how many went."""
        files = _folder_of(location, branch).glob("*.json")
        return _prune(sorted(files, key=lambda each: (each.stat().st_mtime, each)), max_keep)

    def extract_id(self, location: Location) -> str:
        return Path(location).stem

    def from_checkpoint(self, location: Location) -> str:
        return Path(location).read_text(encoding="utf-8")


def _folder_of(location: Location, branch: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", branch):
        cause = "escapes checkpoint directory" if ".." in branch else "is no name for a folder"
        raise ConfigValueError(f'branch={branch!r} {cause}. Give one such as "experiment-a".')
    return Path(location, branch)


def _prune(oldest_first: list[Path], keep: int) -> int:
    for old in (dropped := oldest_first[::-1][keep:]):
        old.unlink(missing_ok=True)
    return len(dropped)


@dataclass
class SqliteProvider:
    """The journal alone. A checkpoint's location is the file's path, `#` and an id."""

    provider_type: str = "sqlite"


@dataclass(kw_only=True)
class CheckpointConfig:
    location: Location = "./.checkpoints"
    on_events: Sequence[str] = field(default_factory=lambda: ["task_completed"])
    """Whatever it names, there is a checkpoint after each task or step."""
    provider: JsonProvider | SqliteProvider = field(default_factory=JsonProvider)
    max_checkpoints: int | None = None
    """How many files a branch keeps."""
    restore_from: Location | None = None
    """A checkpoint's location; or a `location`, for the latest one there."""
    branch: str | None = None
    """If set, restoring is always a fork, whose checkpoints go to that branch."""

    def __post_init__(self) -> None:
        if self.max_checkpoints is not None:
            expect_count(self.max_checkpoints, "CheckpointConfig(max_checkpoints=)")
        _folder_of(self.location, self.branch or _MAIN)
        if isinstance(given := cast(object, self.provider), Mapping):
            is_file = given.get("provider_type") == "sqlite"
            self.provider = SqliteProvider() if is_file else JsonProvider()
        if isinstance(self.provider, SqliteProvider) and not Path(self.location).suffix:
            self.location = f"{self.location}.db"


def on_branch(config: CheckpointConfig, branch: str | None) -> CheckpointConfig:
    return dataclasses.replace(config, branch=branch or f"fork/{os.urandom(4).hex()}")


class Restorable:
    """A base for `Crew` and `Agent`."""

    checkpoint: Any

    @classmethod
    def from_checkpoint(cls, config: CheckpointConfig) -> Self:
        """Built from the recipe of `config.restore_from`. Its next kickoff goes on from there."""
        from crewai_py.compat.recipes import built_from

        place = _place_of(config)
        made = built_from(place.store.recipe(place.run_id))
        if not isinstance(made, cls):
            kind = type(made).__name__
            raise ConfigValueError(
                f"That checkpoint is of a {kind}. Call {kind}.from_checkpoint()."
            )
        made.checkpoint = config
        return made


class Fork:
    """On a class, CrewAI's `fork(config, branch)`. On an instance, the core's `fork`, if any."""

    def __get__(self, instance: Any, kind: Any) -> Callable[..., Any]:
        def fork(config: CheckpointConfig, branch: str | None = None) -> Any:
            return kind.from_checkpoint(on_branch(config, branch))

        methods = (vars(each).get("fork") for each in kind.__mro__)
        core = next((each for each in methods if each and not isinstance(each, Fork)), None)
        return core.__get__(instance) if core and instance is not None else fork


class Arguments(NamedTuple):
    """For a kickoff of the core's."""

    inputs: Mapping[str, Any] | None
    options: dict[str, Any]


@contextlib.contextmanager
def recording(
    config: Any,
    kind: str,
    inputs: Mapping[str, Any] | None,
    options: Mapping[str, Any],
    owner: Any = None,
) -> Iterator[Arguments]:
    """A kickoff's arguments, changed so that it writes checkpoints, and restores one if asked.

    `config` is what was given as `from_checkpoint=`, or else as `checkpoint=`. `kind` is "crew" or
    "flow". A kickoff that has a journal of its own and restores nothing is left as it is. `owner`
    is the crew or the agent.
    """
    config = CheckpointConfig() if config is True else config
    is_on = isinstance(config, CheckpointConfig)
    if not is_on or (options.get("journal") and not config.restore_from):
        yield Arguments(inputs, dict(options))
        return
    place = _place_of(config) if config.restore_from else None
    store = place.store if place else _new_store(config)
    if config.branch and store.folder:
        store = store._replace(folder=store.journal.parent / config.branch)
    if place and owner and owner.checkpoint is config:  # Its later kickoffs start afresh.
        owner.checkpoint = dataclasses.replace(config, restore_from=None)
    writer = _Writer(store, config, owner)
    with store.open() as journal, setting({events.write_checkpoint: writer.write_to}):
        listeners = as_list(options.get("on_event"), "kickoff(on_event=)")
        changes = {"journal": journal, "on_event": [writer, *listeners]}
        if place:
            inputs, changes["run_id"] = _run_from(journal, place, kind, inputs, bool(config.branch))
        yield Arguments(inputs, {**options, **changes})


def as_log(config: CheckpointConfig, kind: str) -> tuple[Mapping[str, Any], MemoryLog]:
    """The inputs of the run that `config` restores, and its entries up to the checkpoint."""
    place = _place_of(config)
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

    def keep_recipe(self, run_id: str, recipe: Json) -> None:
        row = (run_id, _VERSION, json.dumps(recipe))
        with self._recipes() as db:
            db.execute("INSERT OR REPLACE INTO recipes VALUES (?, ?, ?)", row)

    def recipe(self, run_id: str) -> Json | None:
        with self._recipes() as db:
            query = "SELECT version, body FROM recipes WHERE run_id = ?"
            version, body = db.execute(query, (run_id,)).fetchone() or (_VERSION, "null")
        _expect_known(version, self.journal)
        return cast(Json | None, json.loads(body))

    @contextlib.contextmanager
    def _recipes(self) -> Iterator[sqlite3.Connection]:
        with contextlib.closing(sqlite3.connect(self.journal, timeout=30)) as db, db:
            db.execute("CREATE TABLE IF NOT EXISTS recipes (run_id PRIMARY KEY, version, body)")
            yield db


class _Place(NamedTuple):
    store: _Store
    run_id: str
    after: str
    """The key of a task or a step. Empty for a checkpoint that came before any had finished."""


def _new_store(config: CheckpointConfig) -> _Store:
    location = Path(config.location).absolute()
    is_file = isinstance(config.provider, SqliteProvider)
    store = _Store(location, None) if is_file else _Store(location / _JOURNAL, location / _MAIN)
    store.journal.parent.mkdir(parents=True, exist_ok=True)
    return store


class _Writer(BuiltinListener):
    """It hears of a task or a step once the journal has its result, and before the next starts."""

    def __init__(self, store: _Store, config: CheckpointConfig, owner: Any) -> None:
        from crewai_py.compat.recipes import recipe_of

        self._store, self._config, self._recipe = store, config, owner and recipe_of(owner)
        self._run_id = self._after = ""

    def __call__(self, event: Event) -> None:
        self._hear(event)

    def _hear(self, event: Event, step: Step | None = None) -> None:
        self._run_id = self._run_id or event.run_id
        if event.type.endswith("_completed") and _PLACE.fullmatch(event.step):
            self._after = event.step
            try:
                if not event.replayed:
                    self._write()
            except (OSError, sqlite3.Error) as error:
                log_error(LOGGER, "A checkpoint could not be written; the run goes on.", error)

    def write_to(self, location: Location) -> str:
        folder = _folder_of(location, self._config.branch or _MAIN).absolute()
        return self._write(folder)

    def _write(self, folder: Path | None = None) -> str:
        if self._recipe:
            self._store.keep_recipe(self._run_id, self._recipe)
            self._recipe = None
        if folder := folder or self._store.folder:
            data = {"version": _VERSION, "run_id": self._run_id, "after": self._after}
            if not folder.is_relative_to(self._store.journal.parent) or not self._store.folder:
                data["journal"] = str(self._store.journal)
            location = JsonProvider().checkpoint(
                json.dumps(data), folder.parent, branch=folder.name
            )
            id = Path(location).stem
            if (most := self._config.max_checkpoints) is not None:
                _prune(sorted(_files_in(folder)), most)
        else:
            id = self._run_id + self._after
            location = f"{self._store.journal}#{id}"
        about = {"location": location, "checkpoint_id": id, "branch": self._config.branch or _MAIN}
        events.crewai_event_bus.emit(self._config, events.CheckpointCompletedEvent(**about))
        return location


def _files_in(folder: Path) -> list[Path]:
    """Not those that CrewAI has left there, whose names have no microseconds."""
    return [f for f in folder.glob("*.json") if re.fullmatch(r"\d{8}T\d{12}_\w{8}", f.stem)]


def _place_of(config: CheckpointConfig) -> _Place:
    if not (location := config.restore_from):
        raise ConfigValueError("Name the checkpoint, as in CheckpointConfig(restore_from=path).")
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
    _expect_known(version, path)
    named = [Path(str(data["journal"]))] if "journal" in data else []
    for journal in named or [folder / _JOURNAL for folder in path.parents]:
        if journal.is_file():
            return _Place(_Store(journal, path.parent), run_id, after)
    needed = named[0] if named else f"the {_JOURNAL} of its location"
    raise ConfigValueError(f"{path} needs {needed}. Copy the whole folder.")


def _expect_known(version: int, path: Path) -> None:
    if version > _VERSION:
        raise ConfigValueError(f"{path} has the newer format {version}. Upgrade crewai_py.")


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
    is_last = ["", *_places_in(journal, run.run_id)][-1] == place.after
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
        if has_new_inputs:  # What the `before_kickoff` callbacks returned has the old ones.
            own = [each for each in own if each["kind"] != "hook"]
        if place.after not in (keys := ["", *(each["step"] for each in own)]):
            raise ConfigValueError(f"The run {place.run_id!r} has not finished {place.after}.")
        return [e for e in own[: keys.index(place.after)] if e.get("ending") != "failed"]

    old = journal.entries(place.run_id)[0].data
    has_new_inputs = old["inputs"] | stored_inputs(inputs or {}) != old["inputs"]
    asked = RunConfig(inputs or {}, {"journal": journal, "owner": old["owner"]})
    fork = run_blocking(forked(asked, kind, place.run_id, choose))
    header = {name: value for name, value in old.items() if name not in ("v", "time")}
    header |= {**fork.header, "inputs": stored_inputs(fork.inputs), "nonce": os.urandom(12).hex()}
    return fork.inputs, [header, *fork.inherited]
