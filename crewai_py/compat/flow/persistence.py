"""`@persist`, which saves a flow's state after its steps."""

from __future__ import annotations

import contextlib
import datetime
import json
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from crewai_py.compat.flow.state import as_data
from crewai_py.compat.storage import storage_path
from crewai_py.errors import CrewError

_MARK = "__crewai_persistence__"
_VERSION = 1
# CrewAI's own table, so that a file of its making goes on being used.
_TABLE = """
CREATE TABLE IF NOT EXISTS flow_states (
    id INTEGER PRIMARY KEY AUTOINCREMENT, flow_uuid TEXT NOT NULL, method_name TEXT NOT NULL,
    timestamp DATETIME NOT NULL, state_json TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS idx_flow_states_uuid ON flow_states (flow_uuid);
"""


class FlowPersistence:
    def init_db(self) -> None:
        pass

    def save_state(self, flow_uuid: str, method_name: str, state_data: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define `save_state`.")

    def load_state(self, flow_uuid: str) -> dict[str, Any] | None:
        raise NotImplementedError(f"{type(self).__name__} must define `load_state`.")


class SQLiteFlowPersistence(FlowPersistence):
    def __init__(self, db_path: str | os.PathLike[str] | None = None) -> None:
        self.db_path = db_path

    def save_state(self, flow_uuid: str, method_name: str, state_data: Any) -> None:
        now = datetime.datetime.now(datetime.UTC).isoformat()
        row = (flow_uuid, method_name, now, json.dumps(as_data(state_data)))
        with self._opened() as db:
            db.execute("INSERT INTO flow_states VALUES (NULL, ?, ?, ?, ?)", row)

    def load_state(self, flow_uuid: str) -> dict[str, Any] | None:
        query = "SELECT state_json FROM flow_states WHERE flow_uuid = ? ORDER BY id DESC LIMIT 1"
        with self._opened() as db:
            row = db.execute(query, (flow_uuid,)).fetchone()
        return dict(json.loads(row[0])) if row else None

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
                if not version:
                    db.executescript(f"{_TABLE} PRAGMA user_version = {_VERSION};")
                yield db
        except (sqlite3.Error, OSError) as error:
            raise CrewError(f"Cannot keep flow states in {path}: {error}.") from error


def persist(persistence: Any = None, verbose: bool = False) -> Any:
    """For a flow's class or for one step, with or without its brackets."""
    if callable(persistence):
        return persist()(persistence)

    def mark(target: Any) -> Any:
        setattr(target, _MARK, persistence or SQLiteFlowPersistence())
        return target

    return mark


def persistence_of(target: object) -> FlowPersistence | None:
    return getattr(target, _MARK, None)
