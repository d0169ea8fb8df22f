"""Opening the journal's file, and saying what is wrong with it."""

from __future__ import annotations

import contextlib
import sqlite3
import threading
import time
from pathlib import Path

from crewai_py.errors import JournalError

_APPLICATION_ID = int.from_bytes(b"CREW")
_FORMAT = 1
_SCHEMA = f"""
CREATE TABLE runs (
    position INTEGER PRIMARY KEY AUTOINCREMENT, run_id TEXT NOT NULL UNIQUE, kind TEXT NOT NULL,
    name TEXT NOT NULL, owner TEXT, batch TEXT, created_at REAL, updated_at REAL,
    status TEXT, epoch INTEGER, length INTEGER, hash TEXT, outcome INTEGER, spent TEXT);
CREATE TABLE entries (run INTEGER, number INTEGER, hash TEXT, body TEXT, UNIQUE (run, number));
CREATE TABLE requests (
    run INTEGER, id TEXT, asked INTEGER, decided INTEGER, PRIMARY KEY (run, id)) WITHOUT ROWID;
CREATE INDEX by_status ON runs (status);
CREATE INDEX by_name ON runs (name);
CREATE INDEX by_name_and_status ON runs (name, status);
CREATE INDEX by_owner ON runs (owner) WHERE owner IS NOT NULL;
CREATE INDEX by_owner_and_status ON runs (owner, status) WHERE owner IS NOT NULL;
CREATE INDEX by_batch ON runs (batch) WHERE batch IS NOT NULL;
CREATE INDEX by_batch_and_status ON runs (batch, status) WHERE batch IS NOT NULL;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {_FORMAT}
"""
_ADVICE = {
    sqlite3.SQLITE_BUSY: "Someone else kept it locked for too long: stop them, or raise timeout=.",
    sqlite3.SQLITE_FULL: "The disk is full: free some space, then resume.",
    sqlite3.SQLITE_IOERR: "The disk may be full, or failing: check it, then resume.",
    sqlite3.SQLITE_CORRUPT: "The file is corrupt: restore it from a backup.",
    sqlite3.SQLITE_NOTADB: "The file is corrupt or is not a journal: check the path.",
    sqlite3.SQLITE_CANTOPEN: "Check that the path is a file's, and that you may write there.",
    sqlite3.SQLITE_READONLY: "Check that you may write to the file and its folder.",
}
_creating = threading.Lock()


class _Connection(sqlite3.Connection):
    def __del__(self) -> None:  # A journal need not be closed, so this gives no ResourceWarning.
        with contextlib.suppress(sqlite3.Error):
            self.close()


def connect(path: Path, timeout: float) -> sqlite3.Connection:
    if not path.parent.is_dir():  # Perhaps a volume is not mounted: a new file would forget all.
        raise JournalError(f"Cannot use the journal {path}: its folder does not exist. Make it.")
    # SQLite gives its side files this one's mode. An existing file must not be touched: closing a
    # descriptor of it would drop the locks of this process's other connections.
    with _creating, contextlib.suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)
    db = sqlite3.connect(
        path, timeout=timeout, isolation_level=None, check_same_thread=False, factory=_Connection
    )
    try:
        db.text_factory = lambda data: data.decode(errors="replace")  # The chain finds damage.
        empty = _is_empty(db, path)
        db.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")
        _use_wal(db, time.monotonic() + timeout)
        if empty:
            db.execute("BEGIN IMMEDIATE")
            for statement in _SCHEMA.split(";") if _is_empty(db, path) else ():
                db.execute(statement)
            db.commit()
    except BaseException:
        db.close()
        raise
    return db


def _is_empty(db: sqlite3.Connection, path: Path) -> bool:
    """Raises for a file that is neither empty nor a journal that this release can use."""
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != _APPLICATION_ID and (application or version or tables):
        raise JournalError(f"{path} is another program's database. Give the journal its own file.")
    if version > _FORMAT:
        raise JournalError(
            f"The journal {path} has format {version}, and this release reads up to {_FORMAT}. "
            "Upgrade crewai_py."
        )
    return not application


def _use_wal(db: sqlite3.Connection, deadline: float) -> None:
    """Of several that switch a new file at once, SQLite refuses some without waiting."""
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def explain(error: Exception, path: Path) -> JournalError:
    """A new error each time, since every run that it ends writes its id on it."""
    code = sqlite3.SQLITE_CANTOPEN if isinstance(error, PermissionError) else _code(error)
    reason = getattr(error, "strerror", None) or error
    message = f"Cannot use the journal {path}: {reason}. {_ADVICE.get(code, '')}".strip()
    explained = JournalError(str(error) if isinstance(error, JournalError) else message)
    explained.__cause__ = error
    return explained


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
