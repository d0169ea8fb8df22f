"""The few calls of Chroma's HTTP API (v2) that the store makes."""

from __future__ import annotations

import json
import ssl
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from crewai_py.memory.records import VERSION, batches, check_version
from crewai_py.memory.store import StoreError
from crewai_py.net import NetError, request

Where = dict[str, Any]

_BATCH = 2000  # Keys in one request.
_MAX_REPLY = 4 * 2**30
_SETTINGS = {"crewai_py.memory": VERSION, "hnsw:space": "ip"}
_ADVICE = dict.fromkeys((401, 403), "Pass its token in headers=.") | {
    404: "Check the URL, tenant= and database=, and that it is Chroma 1.0 or later."
}


class Record(NamedTuple):
    key: str
    fields: dict[str, Any]
    text: str | None = None
    vector: Sequence[float] | None = None


@dataclass(repr=False)
class Server:
    url: str  # Of the database's collections.
    origin: str
    headers: Mapping[str, str]
    ssl_context: ssl.SSLContext | None
    timeout: float
    _ids: dict[str, str] = field(default_factory=dict)

    async def call(self, collection: str, verb: str, **body: Any) -> Any:
        """Every call that the store makes may safely arrive twice."""
        if collection not in self._ids:
            made = await self._post("", name=collection, metadata=_SETTINGS, get_or_create=True)
            where = f"The collection {collection!r} at {self.origin}"
            if not (version := (made.get("metadata") or {}).get("crewai_py.memory")):
                raise StoreError(f"{where} holds something else. Choose another collection=.")
            check_version(version, where)
            self._ids[collection] = made["id"]
        return await self._post(f"/{self._ids[collection]}/{verb}", **body)

    async def _post(self, path: str, **body: Any) -> Any:
        try:
            async with request(
                "POST",
                self.url + path,
                headers={"Content-Type": "application/json", **self.headers},
                body=json.dumps(body).encode(),
                timeout=self.timeout,
                max_bytes=_MAX_REPLY,
                ssl_context=self.ssl_context,
            ) as response:
                data = await response.read()
        except NetError as error:
            raise StoreError(f"Cannot use Chroma. {error}") from error
        try:
            reply = json.loads(data)
        except ValueError:
            reply = None
        if response.status < 300 and isinstance(reply, dict):
            return reply
        if response.status == 404:
            self._ids.clear()  # A collection that someone deleted is made again by the next call.
        said = reply.get("message", "") if isinstance(reply, dict) else "That is not Chroma's API."
        advice = _ADVICE.get(response.status) or str(said)[:300]  # A 401 may quote the token.
        raise StoreError(f"Chroma at {self.origin} answered HTTP {response.status}. {advice}")


class Collection(NamedTuple):
    """It is made on first use."""

    server: Server
    name: str

    def of_vectors(self, size: int) -> Collection:
        """A collection takes vectors of one size only."""
        return Collection(self.server, f"{self.name}-{size}d")

    async def add(self, records: Sequence[Record]) -> None:
        """A key that is taken keeps its record."""
        for batch in batches(records, _size):
            keys, fields, texts, vectors = zip(*batch, strict=True)
            # Chroma wants a vector for every record, and indexes equal ones slowly.
            rows = [
                list(v or [hash(k) % 2**20 / 2**20]) for k, v in zip(keys, vectors, strict=True)
            ]
            await self._call("add", ids=keys, metadatas=fields, documents=texts, embeddings=rows)

    async def update(self, changes: Mapping[str, dict[str, Any]]) -> None:
        """Unknown keys are skipped, and None takes a field away."""
        for keys in pieces(list(changes), _BATCH):
            await self._call("update", ids=keys, metadatas=[changes[key] for key in keys])

    async def delete(self, keys: Sequence[str]) -> None:
        for some in pieces(keys, _BATCH):
            await self._call("delete", ids=some)

    async def get(self, keys: Sequence[str], *include: str) -> list[Record]:
        found = []
        for some in pieces(keys, _BATCH):
            found += _records(await self._call("get", ids=some, include=include))
        return found

    async def find(self, where: Where) -> list[Record]:
        """With their fields alone."""
        found = _records(await self._call("get", where=where, include=["metadatas"], limit=_BATCH))
        if len(found) < _BATCH:
            return found
        # Pages by offset would skip records when others are deleted meanwhile.
        keys = (await self._call("get", where=where, include=[]))["ids"]
        return await self.get(keys, "metadatas")

    async def nearest(self, vector: Sequence[float], where: Where, limit: int) -> list[str]:
        query = {"query_embeddings": [list(vector)], "n_results": limit}
        return list((await self._call("query", **query, where=where, include=[]))["ids"][0])

    async def _call(self, verb: str, **body: Any) -> Any:
        return await self.server.call(self.name, verb, **body)


def pieces(items: Sequence[str], size: int) -> Iterator[Sequence[str]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _size(record: Record) -> int:
    return len(json.dumps(record[:3])) + 24 * len(record.vector or ())


def _records(reply: dict[str, Any]) -> list[Record]:
    nothing = [None] * len(reply["ids"])
    columns = [reply.get(name) or nothing for name in ("metadatas", "documents", "embeddings")]
    return list(map(Record, reply["ids"], *columns))
