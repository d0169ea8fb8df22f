"""`@persist`, and where the states of flows and the flows that wait for feedback are saved."""

from __future__ import annotations

import contextlib
import datetime
import json
import os
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from crewai_py._util.checks import suggestion
from crewai_py.compat.errors import ConfigValueError
from crewai_py.compat.flow.pending import PendingFeedbackContext
from crewai_py.compat.flow.state import id_of
from crewai_py.compat.keywords import Extensible, take_defaults, warn_once
from crewai_py.compat.plain_data import plain_data, state_data
from crewai_py.compat.storage import storage_path
from crewai_py.errors import CrewError
from crewai_py.flow.graph import marks_of
from crewai_py.run.step import LOGGER

Paused = tuple[dict[str, Any], PendingFeedbackContext]

_MARK = "__crewai_persistence__"
_VERSION = 1
# CrewAI's own tables, so that a file of its making goes on being used.
_TABLES = """
CREATE TABLE IF NOT EXISTS flow_states (
    id INTEGER PRIMARY KEY AUTOINCREMENT, flow_uuid TEXT NOT NULL, method_name TEXT NOT NULL,
    timestamp DATETIME NOT NULL, state_json TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS idx_flow_states_uuid ON flow_states (flow_uuid);
CREATE TABLE IF NOT EXISTS pending_feedback (
    id INTEGER PRIMARY KEY AUTOINCREMENT, flow_uuid TEXT NOT NULL UNIQUE,
    context_json TEXT NOT NULL, state_json TEXT NOT NULL, created_at DATETIME NOT NULL);
"""

_factory: Callable[[], FlowPersistence] | None = None


class _Mark(NamedTuple):
    store: FlowPersistence
    verbose: bool


def persist(persistence: Any = None, verbose: bool = False) -> Any:
    """For a flow's class or for one step, with or without its brackets."""
    if callable(persistence) and not hasattr(persistence, "save_state"):
        return persist()(persistence)

    def mark(target: Any) -> Any:
        store = default_flow_persistence() if persistence is None else persistence
        setattr(target, _MARK, _Mark(store, verbose))
        return target

    return mark


def set_flow_persistence_factory(factory: Callable[[], FlowPersistence] | None) -> None:
    global _factory
    _factory = factory


def default_flow_persistence() -> FlowPersistence:
    return _factory() if _factory else SQLiteFlowPersistence()


def first_store(*candidates: Any) -> Any:
    """A store that keeps its states in a dict of its own may be false while that is empty."""
    return next((each for each in candidates if each is not None), None)


def never_persist(target: Any) -> Any:
    """For a step, whatever its flow's class says."""
    setattr(target, _MARK, None)
    return target


def store_from(given: Any) -> Any:
    """A declaration has a store's fields, with the name of its class as `persistence_type`."""
    if not isinstance(given, dict):
        return given
    kinds = FlowPersistence.__subclasses__()
    for kind in kinds:
        kinds += kind.__subclasses__()
    by_name = {kind.__name__: kind for kind in kinds}
    if (name := str(given.get("persistence_type"))) not in by_name:
        raise ConfigValueError(
            f"Cannot resolve the persistence_type {name!r}. Import its class before the flow is "
            f"declared. {suggestion(name, by_name)}"
        )
    return by_name[name](**{k: v for k, v in given.items() if k != "persistence_type"})


def mark_of(target: object) -> _Mark | None:
    return getattr(target, _MARK, None)


def marked_store(target: object) -> FlowPersistence | None:
    return mark.store if (mark := mark_of(target)) else None


def store_of(flow: Any) -> Any:
    """The one that its saved states are read from, if any."""
    kind = flow._flow_class
    of_steps = (marked_store(getattr(kind, name)) for name in marks_of(kind))
    return first_store(flow.persistence, marked_store(kind), *of_steps)


def _mark_for(flow: Any, name: str) -> Any:
    return getattr(flow._flow_method(name), _MARK, mark_of(flow._flow_class))


def is_persisted(flow: Any, name: str) -> bool:
    return _mark_for(flow, name) is not None


def save_after(flow: Any, name: str) -> None:
    """For a step that `is_persisted`. The instance's own store comes before the marked ones."""
    mark, own = _mark_for(flow, name), flow.persistence
    is_given = own is not None and own is not marked_store(flow._flow_class)
    if mark.verbose:
        print(told := f"Saving flow state {id_of(flow.state)} after {name}.")
        LOGGER.info("%s", told)
    (own if is_given else mark.store).save_state(id_of(flow.state), name, flow.state)


class FlowPersistence(Extensible):
    """Subclass it, and write `save_state` and `load_state`. For a flow to pause, the rest too."""

    persistence_type: str = "base"

    def __init__(self, **fields: Any) -> None:
        take_defaults(self)
        vars(self).update(fields)
        self.model_post_init(None)

    def model_dump(self, **_: Any) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return {**plain_data(fields), "persistence_type": type(self).__name__}

    def init_db(self) -> None:
        pass

    def save_state(self, flow_uuid: str, method_name: str, state_data: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define `save_state`.")

    def load_state(self, flow_uuid: str) -> dict[str, Any] | None:
        raise NotImplementedError(f"{type(self).__name__} must define `load_state`.")

    def save_pending_feedback(
        self, flow_uuid: str, context: PendingFeedbackContext, state_data: Any
    ) -> None:
        self.save_state(flow_uuid, context.method_name, state_data)

    def load_pending_feedback(self, flow_uuid: str) -> Paused | None:
        return None

    def clear_pending_feedback(self, flow_uuid: str) -> None:
        pass


class SQLiteFlowPersistence(FlowPersistence):
    persistence_type = "SQLiteFlowPersistence"

    def __init__(self, db_path: str | os.PathLike[str] | None = None, **fields: Any) -> None:
        self.db_path = db_path
        super().__init__(**fields)

    def init_db(self) -> None:
        with self._opened():
            pass

    def save_state(self, flow_uuid: str, method_name: str, state_data: Any) -> None:
        row = (flow_uuid, method_name, _now(), _as_json(state_data))
        with self._opened() as db:
            db.execute("INSERT INTO flow_states VALUES (NULL, ?, ?, ?, ?)", row)

    def load_state(self, flow_uuid: str) -> dict[str, Any] | None:
        query = "SELECT state_json FROM flow_states WHERE flow_uuid = ? ORDER BY id DESC LIMIT 1"
        with self._opened() as db:
            row = db.execute(query, (flow_uuid,)).fetchone()
        return dict(json.loads(row[0])) if row else None

    def save_pending_feedback(
        self, flow_uuid: str, context: PendingFeedbackContext, state_data: Any
    ) -> None:
        super().save_pending_feedback(flow_uuid, context, state_data)
        row = (flow_uuid, json.dumps(context.to_dict()), _as_json(state_data), _now())
        with self._opened() as db:
            db.execute("INSERT OR REPLACE INTO pending_feedback VALUES (NULL, ?, ?, ?, ?)", row)

    def load_pending_feedback(self, flow_uuid: str) -> Paused | None:
        query = "SELECT state_json, context_json FROM pending_feedback WHERE flow_uuid = ?"
        with self._opened() as db:
            row = db.execute(query, (flow_uuid,)).fetchone()
        if row is None:
            return None
        return dict(json.loads(row[0])), PendingFeedbackContext.from_dict(json.loads(row[1]))

    def clear_pending_feedback(self, flow_uuid: str) -> None:
        with self._opened() as db:
            db.execute("DELETE FROM pending_feedback WHERE flow_uuid = ?", (flow_uuid,))

    @contextlib.contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        path = Path(self.db_path or storage_path() / "flow_states.db")
        try:
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch(0o600)
            with contextlib.closing(sqlite3.connect(path, timeout=30)) as db, db:
                (version,) = db.execute("PRAGMA user_version").fetchone()
                if version > _VERSION:
                    raise CrewError(f"{path} has the newer format {version}. Upgrade crewai_py.")
                db.executescript(_TABLES)
                if not version:
                    db.execute(f"PRAGMA user_version = {_VERSION}")
                yield db
        except (sqlite3.Error, OSError) as error:
            raise CrewError(f"Cannot keep flow states in {path}: {error}.") from error


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat()


def _as_json(state: Any) -> str:
    def as_text(value: Any) -> str:
        warn_once(f"A flow's state is saved as JSON, so a {type(value).__name__} is saved as text.")
        return str(value)

    return json.dumps(state_data(state, as_text))
