"""The journal in Redis. A commit is one script: its checks, then a list of plain commands."""

from __future__ import annotations

import contextlib
import json
import math
import ssl
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from crewai_py._db.redis import TOO_MANY_CLIENTS, Command, Redis, RedisError
from crewai_py._util.checks import expect, expect_flag, strict_keywords
from crewai_py.journal.chain import Link
from crewai_py.journal.shared import (
    FILTERS,
    RECEIPT_SECONDS,
    Changes,
    ServerFailure,
    SharedJournal,
    StoredHead,
    WriteConflict,
    decode_row,
    encode_head,
    key,
    keys_of,
)
from crewai_py.journal.store import Head
from crewai_py.net.wire import NetError

_FORMAT = 1
_PASSING = ("LOADING", "BUSY", "READONLY", "MASTERDOWN", "NOREPLICAS", TOO_MANY_CLIENTS)
_ROW = """
local prefix = ARGV[1]
local function row(id)
  local run = redis.call('HMGET', prefix .. 'run:' .. id, 'head', 'stamp', 'epoch')
  return run[1] and {run[1], run[2], redis.call('EXISTS', prefix .. 'lease:' .. run[3])}
end
"""
_GET = f"{_ROW} return row(ARGV[2])"
_SEARCH = f"""{_ROW}
local rows = redis.call('ZREVRANGEBYSCORE', KEYS[1], '(' .. ARGV[2], 0, 'LIMIT', 0, ARGV[3])
for i, id in ipairs(rows) do rows[i] = row(id) end
return rows
"""
# A position is checked too, since a server that lost its last writes hands one out again.
_COMMIT = f"""{_ROW}
for id, expected in pairs(cjson.decode(ARGV[2])) do
  local run = row(id) or {{'', '', 0}}
  if run[2] ~= expected[1] or run[3] < expected[2] then return 0 end
end
for _, position in ipairs(cjson.decode(ARGV[3])) do
  if redis.call('ZCOUNT', KEYS[1], position, position) > 0 then return 0 end
end
local at = 4
while ARGV[at] do
  local last = at + tonumber(ARGV[at])
  redis.call(unpack(ARGV, at + 1, last))
  at = last + 1
end
return 1
"""


@strict_keywords
class RedisJournal(SharedJournal):
    """A journal that workers on many machines can share.

    `url` is `redis://[[user]:password@]host[:port][/database]`, or `rediss://...` for TLS. Every
    key starts with `name`. A worker that is silent for `lease_seconds` loses its runs. `timeout` is
    how many seconds to keep trying while the server is away. No run starts on a server that keeps
    no append-only file, unless you `allow_data_loss`.
    """

    def __init__(
        self,
        url: str,
        *,
        name: str = "crewai_journal",
        lease_seconds: float = 30.0,
        timeout: float = 30.0,
        ssl_context: ssl.SSLContext | None = None,
        allow_data_loss: bool = False,
    ) -> None:
        plain = isinstance(name, str) and bool(name.strip()) and name.isprintable()
        expect(plain, "name=", "printable text, for its keys to start with", name)
        expect_flag(allow_data_loss, "allow_data_loss=")
        self.allow_data_loss = allow_data_loss
        self.name, self._url, self._ssl_context = name, url, ssl_context
        self._redis = Redis(url, ssl_context=ssl_context, timeout=timeout)
        keys = _RedisBackend(self._redis, f"{name}:", lease_seconds, allow_data_loss)
        super().__init__(keys, lease_seconds, timeout)

    def __repr__(self) -> str:
        return f"RedisJournal({str(self._redis.address)!r}, name={self.name!r})"

    def __getstate__(self) -> dict[str, Any]:
        names = ("name", "lease_seconds", "timeout", "allow_data_loss")
        settings = {name: getattr(self, name) for name in names}
        return {"url": self._url, "ssl_context": self._ssl_context, **settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        RedisJournal.__init__(self, **state)


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except NetError as error:
        raise ServerFailure(str(error), passing=error.reason != "protocol") from None
    except RedisError as error:
        raise ServerFailure(str(error), passing=error.code in _PASSING) from None


class _RedisBackend:
    """Both the backend and its session, since no command depends on a connection."""

    def __init__(self, redis: Redis, prefix: str, lease: float, allow_data_loss: bool) -> None:
        self._redis, self._prefix, self._lease = redis, prefix, lease
        self._may_start_runs = allow_data_loss
        self.has_answered = False

    @contextlib.contextmanager
    def session(self) -> Iterator[_RedisBackend]:
        if not self.has_answered:
            self._check_server()
            self.has_answered = True
        yield self

    def close(self) -> None:
        self._redis.close()

    def row(self, run_key: str) -> StoredHead | None:
        found = self._script(_GET, [], run_key)
        return _row(found) if found else None

    def search(self, keys: Mapping[str, str], before: int, limit: int) -> list[StoredHead]:
        narrowest = next((name for name in FILTERS if name in keys), "")
        index = self._index(keys, narrowest, "status")
        return [_row(found) for found in self._script(_SEARCH, [index], before, limit)]

    def links(self, run: int, first: int, last: int) -> list[Link]:
        found = self._call("LRANGE", self._key("entries", run), first - 1, last - 1)
        texts = (each.decode(errors="replace").partition(" ") for each in found)
        return [Link(number, hash, text) for number, (hash, _, text) in enumerate(texts, first)]

    def request(self, run: int, request_key: str) -> tuple[int, int]:
        found = self._call("HGET", self._key("requests", run), request_key)
        asked, decided = map(int, (found or b"0 0").split())
        return asked, decided

    def undecided(self, run: int) -> dict[str, int]:
        found = self._call("HGETALL", self._key("undecided", run))
        return dict(zip(map(bytes.decode, found[::2]), map(int, found[1::2]), strict=True))

    def new_position(self) -> int:
        return int(self._call("INCR", f"{self._prefix}positions"))

    def receipt(self, writer: str) -> str | None:
        found = self._call("GET", self._key("receipt", writer))
        return found.decode() if found else None

    @_translated()
    def renew(self, epochs: Collection[int]) -> None:
        self._redis.pipeline([["PEXPIRE", self._key("lease", e), self._lease_ms] for e in epochs])

    def commit(self, changes: Changes) -> None:
        if changes.created and not self._may_start_runs:
            self._check_persistence()
            self._may_start_runs = True
        expected = {
            run_key: [row.stamp, int(row.held)] if row else ["", 0]
            for run_key, row in changes.expected.items()
        }
        checks = json.dumps(expected), json.dumps([str(head.position) for head in changes.created])
        commands = () if changes.is_empty() else self._commands(changes)
        words = (word for command in commands for word in (len(command), *command))
        if not self._script(_COMMIT, [self._index({})], *checks, *words):
            raise WriteConflict

    def _commands(self, changes: Changes) -> Iterator[Command]:
        """A full server refuses only a script's first write, so none is left half done."""
        for head in changes.removed:
            parts = (
                self._key(part, head.position) for part in ("entries", "requests", "undecided")
            )
            yield ["DEL", self._key("run", key(head.run_id)), *parts]
            yield from (["ZREM", index, key(head.run_id)] for index in self._indexes(head))
        for old, new in [*((None, head) for head in changes.created), *changes.updated]:
            yield from self._saving(old, new, changes.stamp)
        for run, links in changes.links.items():
            yield from (["RPUSH", self._key("entries", run), f"{e.hash} {e.text}"] for e in links)
        for run, requests in changes.requests.items():
            for name, numbers in requests.items():
                yield from self._requesting(run, name, *numbers or (0, 0))
        for epoch in changes.held:
            yield ["SET", self._key("lease", epoch), 1, "PX", self._lease_ms]
        yield from (["DEL", self._key("lease", epoch)] for epoch in changes.freed)
        yield ["SET", self._key("receipt", changes.writer), changes.stamp, "EX", RECEIPT_SECONDS]

    def _saving(self, old: Head | None, new: Head, stamp: str) -> Iterator[Command]:
        run_key, before, after = key(new.run_id), self._indexes(old), self._indexes(new)
        fields: Command = ["head", encode_head(new), "stamp", stamp, "epoch", new.epoch]
        yield ["HSET", self._key("run", run_key), *fields]
        yield from (["ZREM", index, run_key] for index in before - after)
        for index in after - before:
            yield ["ZADD", index, new.position, run_key]

    def _requesting(self, run: int, name: str, asked: int, decided: int) -> Iterator[Command]:
        every, undecided = self._key("requests", run), self._key("undecided", run)
        yield ["HDEL", every, name]
        yield ["HDEL", undecided, name]
        if asked or decided:
            yield ["HSET", every, name, f"{asked} {decided}"]
        if asked and not decided:
            yield ["HSET", undecided, name, asked]

    def _indexes(self, head: Head | None) -> set[str]:
        """All runs, and those of each field's value: alone, and with the status."""
        if head is None:
            return set()
        keys = keys_of(head)
        return {self._index(keys, name, also) for name in ("", *keys) for also in ("", "status")}

    def _index(self, keys: Mapping[str, str], *by: str) -> str:
        tests = (f"{name}={keys[name]}" for name in FILTERS if name in by and name in keys)
        return self._key("runs", ",".join(tests))

    def _key(self, kind: str, which: str | int) -> str:
        return f"{self._prefix}{kind}:{which}"

    @property
    def _lease_ms(self) -> int:
        return math.ceil(self._lease * 1000)

    @_translated()
    def _check_server(self) -> None:
        place = f"{self._prefix}format"
        if (found := self._redis.call("GET", place)) is None:
            self._redis.call("SET", place, _FORMAT, "NX")
        elif found != b"%d" % _FORMAT:
            raise ServerFailure(
                f"Its keys have format {found.decode(errors='replace')}, and this release reads "
                f"{_FORMAT}. Upgrade crewai_py."
            )
        with contextlib.suppress(RedisError):  # The user may not be allowed to ask.
            memory = self._redis.call("INFO", "memory")
            if b"maxmemory_policy:allkeys" in memory and b"\nmaxmemory:0\r" not in memory:
                raise ServerFailure(
                    "This server is a cache, which drops keys when it is full. Set its "
                    "maxmemory-policy to noeviction."
                )

    @_translated()
    def _check_persistence(self) -> None:
        """Only before a new run, so that those which it already has can be read and finished."""
        with contextlib.suppress(RedisError):  # The user may not be allowed to ask.
            if b"aof_enabled:0" in self._redis.call("INFO", "persistence"):
                raise ServerFailure(
                    "This server forgets its latest writes in a crash, and a resume would then "
                    "repeat tools. Set appendonly to yes, or pass allow_data_loss=True."
                )

    @_translated()
    def _call(self, *command: str | int) -> Any:
        return self._redis.call(*command)

    @_translated()
    def _script(self, source: str, keys: Command, *arguments: str | bytes | int | float) -> Any:
        return self._redis.script(source, keys, [self._prefix, *arguments])


def _row(found: list[Any] | None) -> StoredHead:
    if found is None:
        raise ServerFailure("A run that is listed has lost its key. Restore it from a backup.")
    return decode_row(found[0], found[1].decode(), bool(found[2]))
