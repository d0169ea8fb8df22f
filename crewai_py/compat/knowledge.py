"""CrewAI's `Knowledge` and its storage, which become a `crewai_py.knowledge.Knowledge`."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from crewai_py import knowledge as core
from crewai_py._util.checks import as_list, expect_count
from crewai_py._util.json import Json, digest
from crewai_py._util.threads import in_thread
from crewai_py.compat.embedders import core_embedder, default_embedder, store_for
from crewai_py.compat.fields import Fields
from crewai_py.compat.keywords import warn_if_idle
from crewai_py.compat.knowledge_sources import (
    CHUNK_SIZE,
    TextFileKnowledgeSource,
    _read_text,
    as_source,
)
from crewai_py.compat.templates import template_of
from crewai_py.errors import ConfigError
from crewai_py.knowledge.index import Report
from crewai_py.knowledge.pdf import pdf_package, read_pdf
from crewai_py.knowledge.readers import READERS
from crewai_py.run.blocking import run_blocking

_EMBEDDING_MODEL = "text-embedding-3-small"
_RESULTS = 5
_BUDGET = 3 * CHUNK_SIZE  # Characters. That much of a crew's knowledge is in a prompt of CrewAI's.
_CITATION_CHARS = 200


class KnowledgeConfig(Fields):
    results_limit: int = _RESULTS
    score_threshold: float = 0.6
    """It has no effect, since a score here only compares the passages of one search."""


class BaseKnowledgeStorage(Fields):
    """A storage of your own writes `save`, `search` and `reset`, and is then used for the index."""

    collection_name: str | None = None
    embedder: Any = None


class KnowledgeStorage(BaseKnowledgeStorage):
    """The core's index, of the sources of a `Knowledge` and of the texts that were saved here."""

    _sources: Sequence[Any] = ()
    _texts: Sequence[str] = ()
    _llms: Sequence[Any] = (None,)

    def save(self, documents: Iterable[str]) -> None:
        self._texts = list(dict.fromkeys([*self._texts, *documents]))

    def search(
        self,
        query: Sequence[str],
        limit: int = _RESULTS,
        metadata_filter: Json | None = None,
        score_threshold: float = 0.6,
    ) -> list[Json]:
        warn_if_idle("KnowledgeStorage.search", "metadata_filter", metadata_filter)
        if not (self._sources or self._texts):
            return []
        text = " ".join(as_list(query, "query=", str))
        passages = run_blocking(self._indexed(limit)._for_prompt(text))
        best = max((passage.score for passage in passages), default=0) or 1
        return [
            {
                "id": digest(str(passage)),
                "content": passage.text,
                "metadata": {"source": passage.source, "place": passage.place},
                "score": passage.score / best,
            }
            for passage in passages
        ]

    def reset(self) -> None:
        """The sources are read again when they are next searched."""
        if self._sources or self._texts:
            self._indexed(None).clear()
        self._texts = ()

    async def asave(self, documents: Iterable[str]) -> None:
        self.save(documents)

    async def asearch(self, *args: Any, **keywords: Any) -> list[Json]:
        return await in_thread(functools.partial(self.search, *args, **keywords))

    async def areset(self) -> None:
        await in_thread(self.reset)

    def _indexed(self, limit: int | None, llms: Sequence[Any] = ()) -> core.Knowledge:
        locations: list[str | Path] = []
        texts: list[str] = []
        as_text: set[str] = set()
        for source in self._sources:
            own_locations, own_texts = source._documents()
            locations += own_locations
            texts += own_texts
            if isinstance(source, TextFileKnowledgeSource):
                as_text |= {Path(each).suffix.lower() for each in own_locations}
        texts = list(dict.fromkeys([*texts, *self._texts]))
        if not (locations or texts):
            raise ConfigError(f"The knowledge {self.collection_name!r} is empty. Give it sources.")
        if self.embedder:
            embedder = core_embedder(self.embedder)
        else:
            embedder = default_embedder(_EMBEDDING_MODEL, llms or self._llms)
        sizes = [each.chunk_size for each in self._sources if each.chunk_size != CHUNK_SIZE]
        settings = {"chunk_chars": min(max(min(sizes), 100), 100_000)} if sizes else {}
        room = (limit or _RESULTS) * (settings.get("chunk_chars", 1000) + _CITATION_CHARS)
        budget = {"limit": limit, "max_chars": max(room, _BUDGET)}
        return indexed(locations, texts, embedder, as_text, **settings, **budget)


class Knowledge:
    """Its sources are read when it is first searched, and again when a file has changed."""

    def __init__(
        self,
        collection_name: str = "knowledge",
        sources: Iterable[Any] = (),
        embedder: Any = None,
        storage: Any = None,
        **others: Any,
    ) -> None:
        for name, value in others.items():
            warn_if_idle("Knowledge", name, value)
        self.collection_name, self.embedder = collection_name, embedder
        self.sources = list(map(as_source, as_list(sources, "knowledge_sources=")))
        self.storage = storage or KnowledgeStorage(
            collection_name=collection_name, embedder=embedder
        )

    def add_sources(self) -> None:
        if not _is_built_in(self.storage):
            for source in self.sources:
                source.storage = self.storage
                source.add()
        elif self.sources:
            self._storage()._indexed(None).ingest()

    def query(
        self, query: Sequence[str], results_limit: int = _RESULTS, score_threshold: float = 0.6
    ) -> list[Json]:
        found = self._storage().search(query, limit=results_limit, score_threshold=score_threshold)
        return list(found)

    def reset(self) -> None:
        self._storage().reset()

    async def aadd_sources(self) -> None:
        await in_thread(self.add_sources)

    async def aquery(self, *args: Any, **keywords: Any) -> list[Json]:
        return await in_thread(functools.partial(self.query, *args, **keywords))

    async def areset(self) -> None:
        await in_thread(self.reset)

    def _storage(self) -> Any:
        """Ours is told of the sources, which a project may have changed."""
        if _is_built_in(self.storage):
            self.storage._sources = self.sources
        return self.storage


class _OfSources(Knowledge):
    """What a crew's or an agent's `knowledge_sources` became."""


def _is_built_in(storage: Any) -> bool:
    return getattr(type(storage), "search", None) is KnowledgeStorage.search


# In a crew


def attach_knowledge(owner: Any, embedder: Any, llms: Sequence[Any]) -> list[Any]:
    """All of a crew's or an agent's knowledge. Unless it was given a `knowledge`, that becomes
    the one of its `knowledge_sources`."""
    given = [k for k in as_list(owner.knowledge, "knowledge=") if not isinstance(k, _OfSources)]
    if not (sources := getattr(owner, "knowledge_sources", None)):
        return given
    storage = getattr(owner, "knowledge_storage", None)
    made = _OfSources(
        template_of(getattr(owner, "role", "crew")), sources, owner.embedder or embedder, storage
    )
    if _is_built_in(made.storage):
        made.storage._llms = llms
    if not given:
        owner.knowledge = made
    return [*given, made]


def core_knowledge(owner: Any, embedder: Any, llms: Sequence[Any], agents: Any) -> list[Any]:
    """`agents` are those that read it, and the largest of their limits counts."""
    limits = [_limit_of(getattr(each, "knowledge_config", None)) for each in (owner, *agents)]
    limit = max(filter(None, limits), default=None)
    made = []
    for each in attach_knowledge(owner, embedder, llms):
        if not isinstance(each, Knowledge):
            made.append(each)
        elif _is_built_in(each.storage):
            made.append(each._storage()._indexed(limit, llms))
        else:
            made.append(_InOwnStorage(each, limit or _RESULTS))
    return made


def _limit_of(config: Any) -> int | None:
    if config is None:
        return None
    limit = (KnowledgeConfig(**config) if isinstance(config, Mapping) else config).results_limit
    expect_count(limit, "KnowledgeConfig(results_limit=)", least=1)
    return int(limit)


class _InOwnStorage(core.Knowledge):
    """A project's storage, as the engine uses a `Knowledge`."""

    def __init__(self, given: Knowledge, limit: int) -> None:
        super().__init__(texts={given.collection_name: ""}, limit=limit)
        self._given = given

    async def ingest_async(self, **_: Any) -> Report:
        if any(source.storage is not self._given.storage for source in self._given.sources):
            await self._given.aadd_sources()
        return Report()

    async def clear_async(self) -> None:
        await self._given.areset()
        for source in self._given.sources:
            source.storage, source.chunks = None, []

    async def _for_prompt(self, query: str, limit: int | None = None) -> list[core.Passage]:
        found = await self._given.aquery([query], self.limit)
        return [core.Passage(each["content"], self._given.collection_name) for each in found]


# Indexes


def indexed(
    locations: list[str | Path],
    texts: Any,
    embedder: Any,
    as_text: Iterable[str] = (),
    **settings: Any,
) -> core.Knowledge:
    """Vectors cost money, so an index that has them is kept on disk."""
    places = tuple(each.absolute() if isinstance(each, Path) else each for each in locations)
    build = _index if embedder else _recent_index
    return build(places, tuple(texts), embedder, frozenset(as_text), **settings)


def _index(
    locations: tuple[str | Path, ...],
    texts: Any,
    embedder: Any,
    as_text: frozenset[str],
    **settings: Any,
) -> core.Knowledge:
    readers: dict[str, Any] = dict.fromkeys(as_text - READERS.keys(), _read_text)
    store = store_for("knowledge", embedder) if embedder else None
    settings |= {"texts": texts, "embedder": embedder, "store": store}
    make = functools.partial(core.Knowledge, locations, **settings)
    # An index is named after its readers, and the names of those on disk count the one for PDFs.
    counted: dict[str, Any] = {".pdf": read_pdf} if pdf_package() else {}
    return make(readers=readers, name=make(readers=readers | counted).name)


# Each kickoff asks again. An index follows its files, so it need not be made twice.
_recent_index = functools.lru_cache(maxsize=16)(_index)
