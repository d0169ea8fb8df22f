"""Our tables in the user's Postgres, through connections that the user's own function opens.

Only what psycopg 3, psycopg2 and pg8000 have in common is used, and no setting of a connection is
changed, so that it may come from a pool. Every call blocks: make it on a worker thread.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from crewai_py._util.checks import expect
from crewai_py._util.forking import ForkAware
from crewai_py.errors import ConfigError, CrewError

Query = Callable[..., list[Any]]
"""Runs a statement with its values, with the tables' name in place of "@", and gives its rows."""

_MAX_CONNECTIONS = 8
# A driver's words about a failed connection may quote the password, so only these are repeated.
_REFUSALS = (
    "password authentication failed|no password supplied|no pg_hba.conf entry|permission denied"
    "|certificate verify failed|does not support SSL|refuses SSL"
    "|(?:database|role) .* does not exist"
)
_OUTAGES = (
    "connection refused|can't create a connection|starting up|shutting down|in recovery"
    "|not yet accepting|too many (?:clients|connections)|timed out|timeout expired|resolve host"
    "|translate host name|closed the connection"
)
# A lost connection, a conflict, a shutdown, a lock's timeout, and a standby after a fail-over.
_PASSING = ("08", "40", "57P", "25P03", "55P03", "25006")

# With "off", the server confirms a commit that a crash of its process would still lose.
_DURABLE = (
    "SELECT set_config('synchronous_commit', 'local', true) "
    "WHERE current_setting('synchronous_commit') = 'off'"
)
# Since Postgres 15, a new role may not make tables in the schema `public`.
_NO_PRIVILEGE, _NO_SCHEMA = "42501", "3F000"

_inherited: list[_DriverConnection] = []


class PostgresError(CrewError):
    """`passing` says that another try may succeed. If so, a commit may also have taken effect."""

    def __init__(self, message: str, *, passing: bool = False, code: str = "") -> None:
        super().__init__(message)
        self.passing, self.code = passing, code


class Database(ForkAware):
    """Connects on first use, and then makes the tables of `schema` unless they exist."""

    def __init__(self, connect: Callable[[], Any], name: str, *, schema: str, format: int) -> None:
        if not callable(connect) or inspect.iscoroutinefunction(connect):  # Unquoted: a URL, often.
            raise ConfigError(
                "connect= must be a plain function that returns a new connection, such as "
                f"lambda: psycopg.connect(url), not this {type(connect).__name__}."
            )
        plain = isinstance(name, str) and re.fullmatch("[a-z_][a-z0-9_]{0,39}", name) is not None
        expect(plain, "name=", "up to 40 lower-case letters, digits and underscores", name)
        self.name = name
        self._connect, self._schema, self._format = connect, schema, format
        self._prepared = False
        self._idle: list[_DriverConnection] = []
        self._slots = threading.Semaphore(_MAX_CONNECTIONS)
        weakref.finalize(self, _close_all, self._idle)
        super().__init__()

    @contextlib.contextmanager
    def transaction(self, *, snapshot: bool = False, patience: float = 30) -> Iterator[Query]:
        """Commits when the block ends, and undoes it all if the block raises.

        With `snapshot` it only reads, and sees one moment. `patience` is how many seconds it waits
        for a lock, and how long the server lets it keep its own if this process freezes.
        """
        mode = "REPEATABLE READ, READ ONLY" if snapshot else "READ COMMITTED"
        limit = max(1, round(patience * 1000))
        opening = (
            f"SET TRANSACTION ISOLATION LEVEL {mode}; SET LOCAL lock_timeout = {limit}; "
            f"SET LOCAL idle_in_transaction_session_timeout = {limit}; {_DURABLE}"
        )
        with self._slots:
            if not self._prepared:
                with self._begun("SET TRANSACTION ISOLATION LEVEL READ COMMITTED") as query:
                    self._prepare(query)
                self._prepared = True
            with self._begun(opening) as query:
                yield query

    def close(self) -> None:
        """Close the idle connections. A later transaction opens a new one."""
        _close_all(self._idle)

    def reset_in_child(self) -> None:
        self.close()
        self._slots = threading.Semaphore(_MAX_CONNECTIONS)

    @contextlib.contextmanager
    def _begun(self, opening: str) -> Iterator[Query]:
        connection = self._begin(opening)
        try:
            yield lambda statement, *values: connection.run(
                statement.replace("@", self.name), *values
            )
            connection.commit()
        except BaseException:
            connection.close()  # This undoes the transaction, whatever state the driver is in.
            raise
        self._idle.append(connection)

    def _begin(self, opening: str) -> _DriverConnection:
        """An idle connection that a restart has broken is replaced before any work is sent."""
        with contextlib.suppress(IndexError):
            while True:
                with contextlib.suppress(PostgresError):
                    return self._idle.pop().begin(opening)
        return _DriverConnection(self._connect).begin(opening)

    def _prepare(self, query: Query) -> None:
        query("SELECT 1 FROM pg_advisory_xact_lock(hashtext('@_format'))")
        if not query(
            "SELECT 1 FROM pg_class WHERE relname = '@_format' AND pg_table_is_visible(oid)"
        ):
            self._create(query)
        [[found]] = query("SELECT max(version) FROM @_format")
        if found != self._format:
            raise PostgresError(
                f"The tables {self.name}_* have format {found}, and this release reads "
                f"{self._format}. Upgrade crewai_py."
            )

    def _create(self, query: Query) -> None:
        try:
            query(f"{self._schema}; CREATE TABLE @_format AS SELECT {self._format} AS version")
        except PostgresError as error:
            if error.code not in (_NO_PRIVILEGE, _NO_SCHEMA):
                raise
            raise PostgresError(
                f"{error} The tables {self.name}_* are made on first use, so give this role a "
                "schema of its own, or GRANT CREATE ON SCHEMA public to it.",
                code=error.code,
            ) from error


class _DriverConnection:
    def __init__(self, connect: Callable[[], Any]) -> None:
        self._raw, self._process = _open(connect), os.getpid()
        self._autocommit = getattr(self._raw, "autocommit", False) is True
        if not self._autocommit:
            self.commit()  # Whatever the function did to set it up.

    def begin(self, opening: str) -> _DriverConnection:
        self.run(f"BEGIN; {opening}" if self._autocommit else opening)
        return self

    def run(self, statement: str, *values: object) -> list[Any]:
        with self._translated(), contextlib.closing(self._raw.cursor()) as cursor:
            if values:
                cursor.execute(statement, values)
            else:
                cursor.execute(statement)
            rows = cursor.fetchall() if cursor.description else ()
        return [tuple(row.values() if isinstance(row, Mapping) else row) for row in rows]

    def commit(self) -> None:
        if self._autocommit:
            self.run("COMMIT")
        else:
            with self._translated():
                self._raw.commit()

    def close(self) -> None:
        if self._process != os.getpid():
            _inherited.append(self)  # Kept open, since closing would end it for the parent too.
            return
        with contextlib.suppress(Exception):
            self._raw.close()

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.close()
            raise _explained(error) from error


def _open(connect: Callable[[], Any]) -> Any:
    try:
        raw = connect()
    except Exception as error:
        kind, words = type(error).__name__, str(error)
        passing = _is_about_the_link(error) or _code(error).startswith((*_PASSING, "53"))
    else:
        if not hasattr(raw, "cursor"):
            raise PostgresError(
                f"connect= must return a DB-API connection, not a {type(raw).__name__}."
            )
        return raw
    refusal = re.search(_REFUSALS, words, re.IGNORECASE)
    known = refusal or re.search(_OUTAGES, words, re.IGNORECASE)
    reason = re.sub(" .* does not", " does not", known[0].lower()) if known else kind
    raise PostgresError(  # Outside the handler, so that the driver's error is not its context.
        f"Cannot connect to Postgres ({reason}). Check that the server is up; to see the "
        "driver's own message, call your connect function yourself.",
        passing=passing and not refusal,
    )


def _explained(error: Exception) -> PostgresError:
    code = _code(error)
    words = (_fields(error).get("M") or str(error)).strip().partition("\n")[0].rstrip(".")
    if not code and _is_about_the_link(error):
        return PostgresError(f"The connection to Postgres was lost ({words}).", passing=True)
    return PostgresError(
        f"Postgres answered: {words}.", passing=code.startswith(_PASSING), code=code
    )


def _code(error: Exception) -> str:
    """The SQLSTATE, which each driver keeps in a place of its own."""
    found = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
    return str(found or _fields(error).get("C", ""))


def _fields(error: Exception) -> dict[str, str]:
    return error.args[0] if error.args and isinstance(error.args[0], dict) else {}


def _is_about_the_link(error: Exception) -> bool:
    names = {kind.__name__ for kind in type(error).__mro__}
    bare = type(error).__name__ == "DatabaseError" and not _code(error)  # As psycopg2 has it.
    return bare or bool(names & {"OperationalError", "InterfaceError", "OSError"})


def _close_all(idle: list[_DriverConnection]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            idle.pop().close()
