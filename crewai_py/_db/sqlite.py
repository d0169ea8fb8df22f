"""Our SQLite files: private, durable, of the expected kind and format, and wiped on request."""

from __future__ import annotations

import abc
import collections
import contextlib
import sqlite3
import time
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from crewai_py._util.forking import ForkAware
from crewai_py._util.threads import fork_safe_lock, on_worker
from crewai_py.errors import CrewError

ADVICE = {
    sqlite3.SQLITE_BUSY: "Someone else kept it locked for too long: stop them, or raise timeout=.",
    sqlite3.SQLITE_FULL: "The disk is full: free some space, then resume.",
    sqlite3.SQLITE_IOERR: "The disk may be full, or failing: check it, then resume.",
    sqlite3.SQLITE_CORRUPT: "The file is corrupt: restore it from a backup.",
    sqlite3.SQLITE_NOTADB: "The file is corrupt or is not a journal: check the path.",
    sqlite3.SQLITE_CANTOPEN: "Check that the path is a file's, and that you may write there.",
    sqlite3.SQLITE_READONLY: "Check that you may write to the file and its folder.",
}
_WIPE_PAUSE_SECONDS = 0.2
_creating = fork_safe_lock()


class FileKind(NamedTuple):
    noun: str
    error: type[CrewError]
    application_id: int
    format: int
    schema: str


class LogInUse(Exception):
    """Someone else, such as a backup, kept reading the write-ahead log until the timeout."""


class SharedConnection(ForkAware, abc.ABC):
    """One connection, opened on demand. Threads take turns with it by holding `lock`."""

    def __init__(self, path: Path, timeout: float) -> None:
        self.path, self.timeout = path, timeout
        self._connection: sqlite3.Connection | None = None
        self._wipes: collections.deque[tuple[Future[None], float]] = collections.deque()
        """The requests that wait for the log to be emptied, each with its deadline."""
        self._is_wiping = False
        super().__init__()

    @abc.abstractmethod
    def _open(self) -> sqlite3.Connection: ...

    def connect(self) -> sqlite3.Connection:
        if self._connection is None:
            self._connection = self._open()
        return self._connection

    def close(self) -> None:
        """This also undoes an open transaction."""
        with self.lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    def before_fork(self) -> None:
        """A child that inherits a connection believes that it has the locks, and loses data."""
        self.close()

    def reset_in_child(self) -> None:
        self._wipes.clear()
        self._is_wiping = False

    def wipe_log(self) -> Future[None]:
        """Empty the write-ahead log, which keeps deleted text. The future may hold `LogInUse`.

        All writers wait while an attempt waits for readers, and a backup may read for minutes. So
        an attempt is brief, and one worker repeats it for all requests, with pauses in between.
        """
        wiped: Future[None] = Future()
        with self.lock:
            self._wipes.append((wiped, time.monotonic() + self.timeout))
            if not self._is_wiping:
                self._attempt_wipe()
                if self._is_wiping:
                    try:
                        on_worker(self._keep_wiping)
                    except RuntimeError:  # No thread can start, as when the interpreter is exiting.
                        self._keep_wiping()
        return wiped

    def _keep_wiping(self) -> None:
        while True:
            time.sleep(_WIPE_PAUSE_SECONDS)
            with self.lock:
                self._attempt_wipe()
                if not self._is_wiping:
                    return

    def _attempt_wipe(self) -> None:
        wipes = self._wipes
        try:
            is_empty = _truncate_log(self.connect())
        except Exception as error:
            self.close()
            while wipes:
                wipes.popleft()[0].set_exception(error)
        else:
            while wipes and is_empty:
                wipes.popleft()[0].set_result(None)
            while wipes and wipes[0][1] < time.monotonic():
                wipes.popleft()[0].set_exception(LogInUse("someone else is still using it"))
        self._is_wiping = bool(wipes)


class _SelfClosing(sqlite3.Connection):
    def __del__(self) -> None:  # A file need not be closed, so this gives no ResourceWarning.
        with contextlib.suppress(sqlite3.Error):
            self.close()


def open_file(path: Path, kind: FileKind, timeout: float) -> sqlite3.Connection:
    # SQLite gives its side files this one's mode. An existing file must not be touched: closing a
    # descriptor of it would drop the locks of this process's other connections.
    with _creating, contextlib.suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)
    db = sqlite3.connect(
        path, timeout=timeout, isolation_level=None, check_same_thread=False, factory=_SelfClosing
    )
    try:
        empty = _is_empty(db, path, kind)
        db.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")
        _use_wal(db, time.monotonic() + timeout)
        if empty:
            db.execute("BEGIN IMMEDIATE")
            if _is_empty(db, path, kind):  # Another process may have been first.
                _create(db, kind)
            db.commit()
    except BaseException:
        db.close()
        raise
    return db


def code_of(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _truncate_log(db: sqlite3.Connection) -> bool:
    """False if the log is in use."""
    [usual] = db.execute("PRAGMA busy_timeout").fetchone()
    db.execute("PRAGMA busy_timeout = 100")
    try:
        return not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
    finally:
        db.execute(f"PRAGMA busy_timeout = {usual}")


def _create(db: sqlite3.Connection, kind: FileKind) -> None:
    for statement in kind.schema.split(";"):
        db.execute(statement)
    db.execute(f"PRAGMA application_id = {kind.application_id}")
    db.execute(f"PRAGMA user_version = {kind.format}")


def _is_empty(db: sqlite3.Connection, path: Path, kind: FileKind) -> bool:
    """Raises for a file that is neither empty nor one that this release can use."""
    application, version, used = db.execute(
        "SELECT *, EXISTS (SELECT 1 FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != kind.application_id and (application or version or used):
        raise kind.error(
            f"{path} is a database of another kind. Give the {kind.noun} its own file."
        )
    if version > kind.format:
        raise kind.error(
            f"The {kind.noun} {path} has format {version}, and this release reads up to "
            f"{kind.format}. Upgrade crewai_py."
        )
    return not application


def _use_wal(db: sqlite3.Connection, deadline: float) -> None:
    """Of several that switch a new file at once, SQLite refuses some without waiting."""
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if code_of(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
