"""CrewAI's `Memory` and its views, on the core's, and the memory classes that it once had."""

from __future__ import annotations

import abc
import collections
import contextlib
import copy
import dataclasses
import datetime
import functools
import os
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from crewai_py import memory as core
from crewai_py._util.checks import as_list, expect, expect_count, expect_text
from crewai_py._util.json import Json
from crewai_py._util.threads import in_thread
from crewai_py.compat import events
from crewai_py.compat.embedders import core_embedder, default_embedder, store_for
from crewai_py.compat.keywords import warn_if_idle
from crewai_py.compat.memory_analysis import Filing, facts_in, filing_of
from crewai_py.compat.memory_records import (
    MemoryConfig,
    MemoryMatch,
    MemoryRecord,
    ScopeInfo,
    as_entry,
    as_record,
    compute_composite_score,
    is_under,
    join_scope_paths,
    normalize_scope_path,
    seconds_of,
)
from crewai_py.memory.ranking import terms
from crewai_py.run.blocking import run_blocking
from crewai_py.run.calling import running_step

_EMBEDDING_MODEL = "text-embedding-3-large"
_BUILT_IN_STORES = (None, "lancedb", "qdrant-edge")
_CANDIDATES = 3  # For each match asked for. Recency and importance choose among them.
_ALIKE = 20  # The entries among which a text's duplicate is looked for.

Where = Callable[[core.MemoryEntry], bool]


def _owner() -> str | None:
    """In a flow's step or a tool, the records are those of the run's owner, if it has one."""
    step = running_step()
    return step.context.owner if step else None


def _async_twin(name: str) -> Callable[..., Awaitable[Any]]:
    async def twin(self: object, /, *args: Any, **keywords: Any) -> Any:
        return await in_thread(functools.partial(getattr(self, name), *args, **keywords))

    return twin


class MemoryView(abc.ABC):
    """The records under some paths of a `Memory`."""

    read_only: bool
    categories: Sequence[str] | None = None

    @property
    @abc.abstractmethod
    def _memory(self) -> Memory: ...

    @abc.abstractmethod
    def _paths(self, scope: str | None = None) -> list[str]:
        """The full paths that `scope` stands for."""

    def _target(self, scope: str | None) -> str:
        """The full path at which a record is saved."""
        return self._paths(scope)[0]

    def remember(self, content: str, *args: Any, **keywords: Any) -> MemoryRecord | None:
        """It takes what `_save` does. None if the memory is read-only."""
        expect_text(content, "remember()", required=True)
        return next(iter(self._save([content], *args, **keywords)), None)

    def remember_many(self, contents: Iterable[str], *args: Any, **keywords: Any) -> list[Any]:
        """All is saved when it returns. The list is empty, as CrewAI's is, which saves later."""
        texts = as_list(contents, "remember_many()", str)
        self._save([text for text in texts if text.strip()], *args, **keywords)
        return []

    def extract_memories(self, content: str) -> list[str]:
        return self._memory.extract_memories(content)

    def recall(
        self,
        query: str,
        scope: str | None = None,
        categories: list[str] | None = None,
        limit: int = 10,
        depth: str = "deep",
        source: str | None = None,
        include_private: bool = False,
    ) -> list[MemoryMatch]:
        """The best matches, then the newest of the others. Either `depth` is one search."""
        expect_count(limit, "limit=")
        memory = self._memory
        where = self._where(scope, categories, source, include_private)
        with memory._announced("Query", query=query, limit=limit, score_threshold=None) as outcome:
            found = run_blocking(
                memory._matches(memory._core, memory._core_scope(), query, limit, where)
            )
            outcome["results"] = found
        return found

    aremember = _async_twin("remember")
    aremember_many = _async_twin("remember_many")
    aextract_memories = _async_twin("extract_memories")
    arecall = _async_twin("recall")

    def list_records(
        self, scope: str | None = None, limit: int = 200, offset: int = 0
    ) -> list[MemoryRecord]:
        """Newest first."""
        records = sorted(self._records(scope), key=lambda each: each.created_at, reverse=True)
        return records[offset:][:limit] if offset >= 0 else []

    def list_scopes(self, path: str | None = None) -> list[str]:
        return self.info(path).child_scopes

    def list_categories(self, path: str | None = None) -> dict[str, int]:
        return dict(collections.Counter(c for each in self._records(path) for c in each.categories))

    def info(self, path: str | None = None) -> ScopeInfo:
        return _info(self._paths(path), self._records(path))

    def tree(self, path: str | None = None, max_depth: int = 3) -> str:
        def lines(root: str, among: list[MemoryRecord], depth: int) -> Iterator[str]:
            records = [each for each in among if is_under(each.scope, root)]
            yield f"{'  ' * depth}{root} ({len(records)} records)"
            for child in _info([root], records).child_scopes if depth < max_depth else ():
                yield from lines(child, records, depth + 1)

        records = self._records(path)
        return "\n".join(line for root in self._paths(path) for line in lines(root, records, 0))

    def _records(self, scope: str | None) -> list[MemoryRecord]:
        entries = self._memory._store.entries(self._memory._core_scope())
        return list(map(as_record, filter(self._where(scope, include_private=True), entries)))

    def _where(
        self,
        scope: str | None = None,
        categories: Sequence[str] | None = None,
        source: str | None = None,
        include_private: bool = False,
    ) -> Where:
        roots = self._paths(scope)
        wanted = set(as_list(categories or self.categories, "categories=", str))

        def admits(entry: core.MemoryEntry) -> bool:
            record = as_record(entry)
            is_own = source is not None and record.source == source
            return (
                any(is_under(record.scope, root) for root in roots)
                and not (wanted and wanted.isdisjoint(record.categories))
                and (not record.private or is_own or include_private)
            )

        return admits

    def _save(
        self,
        texts: Sequence[str],
        scope: str | None = None,
        categories: list[str] | None = None,
        metadata: dict[str, Any] | None = None,
        importance: float | None = None,
        source: str | None = None,
        private: bool = False,
        agent_role: str | None = None,
        root_scope: str | None = None,
    ) -> list[MemoryRecord]:
        """The model chooses what is not given of `scope`, `categories` and `importance`."""
        if self.read_only or not texts:
            return []
        memory, view = self._memory, self if root_scope is None else self._memory._at(root_scope)
        stated: Json = {
            "scope": None if scope is None else view._target(scope),
            "categories": None if categories is None else as_list(categories, "categories=", str),
            "importance": importance,
        }
        given = {name: value for name, value in stated.items() if value is not None}
        given |= {"metadata": dict(metadata or {}), "source": source, "private": private}
        value, records = "\n".join(texts), []
        with memory._announced("Save", value=value, metadata=metadata, agent_role=agent_role):
            for text in {tuple(text.split()): text for text in texts}.values():
                filing = filing_of(text, memory.llm) if None in stated.values() else None
                new = MemoryRecord(content=text, **view._filed(filing) | given)
                records.append(view._duplicate(text, given) or new)
            # The core skips a duplicate, whose id it has.
            memory._core.save(map(as_entry, records), owner=_owner())
        return records

    def _filed(self, filing: Filing | None) -> dict[str, Any]:
        if filing is None:
            return {"scope": self._target(None), "importance": self._memory.default_importance}
        return {
            "scope": join_scope_paths(self._target(None), filing.scope),
            "categories": filing.categories,
            "importance": min(max(filing.importance, 0), 1),
        }

    def _duplicate(self, content: str, given: Mapping[str, Any]) -> MemoryRecord | None:
        """A record with this text, which agrees with all that the caller has said of it."""
        alike = self._memory._store.search(self._memory._core_scope(), terms(content), _ALIKE)
        for record in map(as_record, filter(self._where(include_private=True), alike)):
            agrees = all(getattr(record, name) == value for name, value in given.items())
            if agrees and record.content.split() == content.split():
                return record
        return None


def _info(roots: Sequence[str], records: Sequence[MemoryRecord]) -> ScopeInfo:
    children = {
        join_scope_paths(root, record.scope.removeprefix(root).lstrip("/").partition("/")[0])
        for root in roots
        for record in records
        if record.scope != root and is_under(record.scope, root)
    }
    times = [record.created_at for record in records]
    return ScopeInfo(
        path=roots[0] if len(roots) == 1 else "/",
        record_count=len(records),
        categories=sorted({each for record in records for each in record.categories}),
        oldest_record=min(times, default=None),
        newest_record=max(times, default=None),
        child_scopes=sorted(children),
    )


class _Branch(MemoryView):
    """A view of one path, which can also delete."""

    def forget(
        self,
        scope: str | None = None,
        categories: list[str] | None = None,
        older_than: datetime.datetime | None = None,
        metadata_filter: dict[str, Any] | None = None,
        record_ids: list[str] | None = None,
    ) -> int:
        """Delete and count the records that pass every filter given."""
        ids = None if record_ids is None else set(as_list(record_ids, "record_ids=", str))
        wanted = None if categories is None else set(as_list(categories, "categories=", str))
        doomed = [
            record.id
            for record in self._records(scope)
            if (ids is None or record.id in ids)
            and (wanted is None or not wanted.isdisjoint(record.categories))
            and (older_than is None or seconds_of(record.created_at) < seconds_of(older_than))
            and (metadata_filter or {}).items() <= record.metadata.items()
        ]
        return self._memory._store.delete(self._memory._core_scope(), ids=doomed)

    def reset(self, scope: str | None = None) -> None:
        self.forget(scope)


class Memory(_Branch):
    """Records in a tree of scopes. Nothing is opened or sent until it is used."""

    def __init__(
        self,
        *,
        llm: Any = None,
        storage: Any = "lancedb",
        embedder: Any = None,
        read_only: bool = False,
        root_scope: str | None = None,
        **settings: Any,
    ) -> None:
        ok = isinstance(storage, str | os.PathLike | core.MemoryStore | None)
        expect(ok, "Memory(storage=)", "a folder, or a store of crewai_py.memory", storage)
        self.llm, self.storage, self.embedder = llm, storage, embedder
        self.read_only, self.root_scope = read_only, root_scope
        known = [*MemoryConfig.model_fields]
        for name in settings.keys() - known:
            warn_if_idle("Memory", name, settings[name], known)
        config = MemoryConfig(**{name: settings[name] for name in settings.keys() & known})
        vars(self).update(settings, **config.model_dump())

    default_importance: float
    _scope_rule: Callable[..., str] | None = None
    """Names the core's scope that holds its records, if that is not the usual one."""

    def __repr__(self) -> str:
        return f"Memory(root_scope={self.root_scope!r})"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def extract_memories(self, content: str) -> list[str]:
        return facts_in(content, self.llm) if content and content.strip() else []

    def scope(self, path: str) -> MemoryScope:
        return MemoryScope(memory=self, root_path=path)

    def slice(
        self, scopes: list[str], categories: list[str] | None = None, read_only: bool = True
    ) -> MemorySlice:
        return MemorySlice(memory=self, scopes=scopes, categories=categories, read_only=read_only)

    def update(
        self,
        record_id: str,
        content: str | None = None,
        scope: str | None = None,
        categories: list[str] | None = None,
        metadata: dict[str, Any] | None = None,
        importance: float | None = None,
    ) -> MemoryRecord:
        if not (found := self._store.entries(self._core_scope(), ids=[record_id])):
            raise ValueError(f"Record not found: {record_id}. Take an id from list_records().")
        old = as_record(found[0])
        if self.read_only:
            return old
        changes: Json = {"content": content, "categories": categories, "metadata": metadata}
        changes |= {"importance": importance, "scope": scope and normalize_scope_path(scope)}
        new = MemoryRecord(**old.model_dump() | {k: v for k, v in changes.items() if v is not None})
        entry, owner = as_entry(new), _owner()
        if found[0].source != record_id:
            # No one write can replace it, so a copy stands in while it is gone.
            self._core.save([dataclasses.replace(entry, id=f"{record_id}-new")], owner=owner)
            self._core.forget(record_id, owner=owner)
        self._core.save([entry], replace=record_id, owner=owner)
        return new

    def reset_all(self) -> None:
        """Also what lies outside `root_scope`."""
        core.Memory(self._store, scope=self._scope_rule).reset(owner=_owner())

    def drain_writes(self) -> None:
        """No write is ever pending."""

    def close(self) -> None:
        """A later call opens the store again."""
        if close := getattr(self._store, "close", None):
            close()

    @property
    def _memory(self) -> Memory:
        return self

    def _paths(self, scope: str | None = None) -> list[str]:
        return [join_scope_paths(self.root_scope, scope)]

    def _at(self, root_scope: str) -> Memory:
        twin = copy.copy(self)
        twin.root_scope = root_scope
        return twin

    @functools.cached_property
    def _named_embedder(self) -> Any:
        return core_embedder(self.embedder)

    @functools.cached_property
    def _store(self) -> core.MemoryStore:
        """The default embedder has no file of its own, so setting a key hides no record."""
        if isinstance(self.storage, core.MemoryStore):
            return self.storage
        folder = None if self.storage in _BUILT_IN_STORES else Path(self.storage).expanduser()
        return store_for("memory", self._named_embedder, folder)

    @functools.cached_property
    def _core(self) -> core.Memory:
        return self._core_for([self.llm])

    def _core_for(self, llms: Iterable[Any]) -> core.Memory:
        embedder = (
            self._named_embedder if self.embedder else default_embedder(_EMBEDDING_MODEL, llms)
        )
        return core.Memory(self._store, embedder=embedder, scope=self._scope_rule)

    def _core_scope(self) -> str:
        return core.Memory(scope=self._scope_rule).scope_for(owner=_owner())

    async def _matches(
        self, memory: core.Memory, scope: str, query: str, limit: int, where: Where
    ) -> list[MemoryMatch]:
        """`scope` is the core's. A search by meaning always finds something, so this does too."""
        config = MemoryConfig(**{name: getattr(self, name) for name in MemoryConfig.model_fields})
        find = functools.partial(
            memory.recall_async, scope=scope, where=where, max_chars=sys.maxsize
        )
        hits = await find(query, limit=limit * _CANDIDATES)
        best = max((hit.score for hit in hits), default=0) or 1
        matches = _ranked(hits, best, config)[:limit]
        others = await find(limit=limit - len(matches), exclude=[hit.id for hit in hits])
        for match in _ranked(others, best, config):
            match.score = min(match.score, matches[-1].score) if matches else match.score
            matches.append(match)
        return matches

    @contextlib.contextmanager
    def _announced(self, kind: str, **fields: Any) -> Iterator[dict[str, Any]]:
        """The events of a "Save" or a "Query". What is put in the dict goes into the last."""

        def send(ending: str, **more: Any) -> None:
            if events.crewai_event_bus.handlers:
                event = getattr(events, f"Memory{kind}{ending}Event")
                sent = event(**fields, **more, source_type="unified_memory")
                events.crewai_event_bus.emit(self, sent)

        outcome: dict[str, Any] = {}
        send("Started")
        start = time.perf_counter()
        try:
            yield outcome
        except Exception as error:
            send("Failed", error=str(error))
            raise
        outcome[f"{kind.lower()}_time_ms"] = (time.perf_counter() - start) * 1000
        send("Completed", **outcome)


def _ranked(
    hits: Iterable[core.MemoryEntry], best: float, config: MemoryConfig
) -> list[MemoryMatch]:
    matches = []
    for hit in hits:
        record = as_record(hit)
        score, reasons = compute_composite_score(record, hit.score / best, config)
        matches.append(MemoryMatch(record=record, score=score, match_reasons=reasons))
    return sorted(matches, key=lambda match: match.score, reverse=True)


class MemoryScope(_Branch):
    """One path of a `Memory`, from which all of its own paths start."""

    def __init__(self, *, memory: Memory, root_path: str = "/") -> None:
        self._whole, self.root_path = memory, root_path

    @property
    def read_only(self) -> bool:  # type: ignore[override]
        return self._whole.read_only

    def subscope(self, path: str) -> MemoryScope:
        return self._whole.scope(join_scope_paths(self.root_path, path))

    @property
    def _memory(self) -> Memory:
        return self._whole

    def _paths(self, scope: str | None = None) -> list[str]:
        return self._whole._paths(join_scope_paths(self.root_path, scope))

    def _filed(self, filing: Filing | None) -> dict[str, Any]:
        return super()._filed(filing) | {"scope": self._target(None)}


class MemorySlice(MemoryView):
    """Several paths of a `Memory`. A record with no scope is saved under the first."""

    def __init__(
        self,
        *,
        memory: Memory,
        scopes: Iterable[str],
        categories: list[str] | None = None,
        read_only: bool = True,
    ) -> None:
        self._whole, self.categories = memory, categories
        self.scopes = list(map(normalize_scope_path, as_list(scopes, "scopes=", str)))
        expect(bool(self.scopes), "scopes=", "at least one path", scopes)
        self.read_only = read_only or memory.read_only

    @property
    def _memory(self) -> Memory:
        return self._whole

    def _paths(self, scope: str | None = None) -> list[str]:
        """A path within the slice means itself. Any other is looked for under each of them."""
        path = normalize_scope_path(scope)
        is_full = scope and any(is_under(path, root) for root in self.scopes)
        paths = [path] if is_full else [join_scope_paths(root, path) for root in self.scopes]
        return [self._whole._target(each) for each in paths]


def LanceDBStorage(path: Any = None, *_: Any, **__: Any) -> Any:
    """For `Memory(storage=)`, which keeps its own file in that folder."""
    return path


class _Retired:
    """It can be made and passed, so that old projects run. The crew says that it is not used."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        vars(self).update(settings)


class LongTermMemory(_Retired):
    pass


class ShortTermMemory(_Retired):
    pass


class EntityMemory(_Retired):
    pass


class RAGStorage(_Retired):
    pass


class LTMSQLiteStorage(_Retired):
    pass
