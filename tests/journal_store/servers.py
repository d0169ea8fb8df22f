"""Journals on real servers."""

import contextlib

from crewai_py.journal import PostgresJournal, RedisJournal
from tests.support import databases

KINDS = (*databases.DRIVERS, "redis")


class Place(contextlib.ExitStack):
    """An empty database, and the journals opened on it."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.server = databases.redis() if kind == "redis" else databases.postgres()
        self.url = self.server.database() if kind == "redis" else self.server.database().url

    def journal(self, port=None, **options):
        url = self.url.replace(f":{self.server.port}/", f":{port or self.server.port}/")
        if self.kind == "redis":
            return self.enter_context(RedisJournal(url, **options))
        connect = databases.Database(url, self.kind).connect
        return self.enter_context(PostgresJournal(connect, **options))
