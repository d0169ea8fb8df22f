"""Remembering and recalling, on any store, and the scopes that keep one user's entries apart."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
import time
import uuid
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Self

from crewai_py._util.checks import (
    as_list,
    expect,
    expect_callable,
    expect_count,
    expect_flag,
    expect_instance,
    expect_positive,
    strict_keywords,
)
from crewai_py._util.text import fill, placeholders
from crewai_py._util.threads import in_thread
from crewai_py.errors import ConfigError, CrewError, crashed
from crewai_py.journal.base import Journal
from crewai_py.memory.in_memory import InMemoryStore
from crewai_py.memory.ranking import terms
from crewai_py.memory.store import MemoryEntry, MemoryStore, call, expect_name, storable
from crewai_py.memory.vectors import EmbedderLike, ScopeVectors, Vectorizer
from crewai_py.run.calling import RunContext, is_async
from crewai_py.run.twins import blocking_twin

PRIVATE = "owner::"
"""Starts the scope of a conversation, a batch's row or a served call that has no owner."""
_OF_NO_OWNER = "owner:"
_MAX_QUERY_CHARS = 100_000
_LEAST_SHARE = 40  # Characters. Fewer would tell a reader nothing.
_DEEPER = 10
_MAX_HITS = 2**31 - 1  # `limit=sys.maxsize` means all, and not every store can count that far.


@strict_keywords
class Memory:
    """Entries in a store, recalled by relevance. Each method has an `_async` form.

    A method works in the `scope=` that it is given, taken as it is, or else in
    `scope_for(owner=owner)`. No method reads from two scopes.
    """

    _own_tools: Sequence[Any] = ()
    """What a subclass gives agents in place of the engine's memory tools."""

    def __init__(
        self,
        store: MemoryStore | None = None,
        *,
        embedder: EmbedderLike | None = None,
        scope: str | Callable[[RunContext[Any]], object] | None = None,
        limit: int = 8,
        max_chars: int = 4000,
        ttl: float | None = None,
        embed_chars: int = 2000,
        save_outputs: bool = True,
        tools: bool = False,
    ) -> None:
        ok = isinstance(store, MemoryStore | None) and not isinstance(store, type)
        expect(ok, "store=", "a MemoryStore, such as SQLiteStore(path)", store)
        ok = isinstance(scope, str | None) or (callable(scope) and not is_async(scope))
        expect(ok, "scope=", "a text or a plain function", scope)
        expect_count(limit, "limit=")
        expect_count(max_chars, "max_chars=", least=1)
        expect_count(embed_chars, "embed_chars=", least=1)
        expect_positive(ttl, "ttl=")
        expect_flag(save_outputs, "save_outputs=")
        expect_flag(tools, "tools=")
        self.store: MemoryStore = InMemoryStore() if store is None else store
        self._vectors = None if embedder is None else Vectorizer(embedder, embed_chars)
        self.embedder = self._vectors.embedder if self._vectors else None
        """An `Embedder`, or a function from a list of texts to their vectors."""
        self.scope = scope
        self._template = _ScopeTemplate(scope) if isinstance(scope, str) else None
        self.limit, self.max_chars = limit, max_chars
        """The most entries that a recall gives, and the most characters in all of them."""
        self.ttl = ttl
        """Seconds until an entry expires, unless it says otherwise."""
        self.save_outputs, self.tools = save_outputs, tools
        """Whether a crew saves its tasks' outputs, and gives its agents the memory tools."""

    def __repr__(self) -> str:
        return f"Memory(store={type(self.store).__name__}, scope={self.scope!r})"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @strict_keywords
    def scope_for(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        owner: str | None = None,
        context: RunContext[Any] | None = None,
    ) -> str:
        """The scope of a run with these inputs and this owner.

        A scope function gets `context`; with none, one that has only `inputs` and `owner`.
        """
        expect(isinstance(inputs, Mapping | None), "inputs=", "a dict", inputs)
        expect_name(owner, "owner=")
        if self._template:
            return self._template.fill(inputs or {}, owner)
        if not callable(self.scope):
            return _OF_NO_OWNER if owner is None else _OF_OWNER.fill({}, owner)
        stand_in: Any = SimpleNamespace(inputs=inputs or {}, owner=owner)
        try:
            scope = self.scope(context or stand_in)
        except CrewError:
            raise
        except Exception as error:
            hint = "" if context else "Outside a run, pass scope=."
            raise crashed(ConfigError, "The memory's scope function", error, hint) from error
        return _as_name(scope, "The result of the memory's scope function")

    @strict_keywords
    async def remember_async(
        self,
        content: str,
        *,
        scope: str | None = None,
        owner: str | None = None,
        source: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        ttl: float | None = None,
    ) -> MemoryEntry:
        """Save one text, for `ttl` seconds if that is given."""
        expect_positive(ttl, "ttl=")
        entry = MemoryEntry(content, source=source, metadata={} if metadata is None else metadata)
        entry = _stamped(entry, owner, ttl or self.ttl)
        await self.save_async([entry], scope=scope, owner=owner)
        return entry

    @strict_keywords
    async def save_async(
        self,
        entries: Iterable[MemoryEntry],
        *,
        scope: str | None = None,
        owner: str | None = None,
        replace: str | Iterable[str] = (),
    ) -> None:
        """Save all of `entries` or none, in place of those whose source is in `replace`.

        An entry whose id is taken is skipped, and not embedded, so saving twice changes nothing.
        """
        scope = self._resolve(scope, owner)
        given = as_list(entries, "save()", MemoryEntry)
        sources = set(as_list(replace, "replace=", str))
        for source in sources:
            expect_name(source, "replace=")
        new = await in_thread(lambda: [_stamped(entry, owner, self.ttl) for entry in given])
        if self._vectors and new:
            stored = await call(self.store.entries, scope, ids=[entry.id for entry in new])
            taken = {entry.id for entry in stored if entry.source not in sources}
            unknown = [entry for entry in new if entry.id not in taken]
            new = await ScopeVectors(self.store, scope, self._vectors).embed(unknown)
        await call(self.store.save, scope, new, replace=sources)

    @strict_keywords
    async def recall_async(
        self,
        query: str = "",
        *,
        scope: str | None = None,
        owner: str | None = None,
        limit: int | None = None,
        max_chars: int | None = None,
        exclude: Iterable[str] = (),
        where: Callable[[MemoryEntry], object] | None = None,
    ) -> list[MemoryEntry]:
        """The entries that best match `query`, best first; with no query, the newest.

        Their contents come to `max_chars` at most: long ones are cut to the part that matches.
        Those whose ids are in `exclude` are left out, and those for which `where` is false.
        """
        scope = self._resolve(scope, owner)
        expect(isinstance(query, str), "recall()", "text", query)
        limit = self.limit if limit is None else limit
        max_chars = self.max_chars if max_chars is None else max_chars
        expect_count(limit, "limit=")
        expect_count(max_chars, "max_chars=", least=1)
        unwanted = set(as_list(exclude, "exclude=", str))
        expect_callable(where, "where=")
        expect(not is_async(where), "where=", "a plain function", where)
        return await self._recall(query, [scope], limit, max_chars, unwanted, where)

    async def _recall(
        self,
        query: str,
        sources: Iterable[str],
        limit: int,
        max_chars: int,
        unwanted: set[str],
        where: Callable[[MemoryEntry], object] | None = None,
    ) -> list[MemoryEntry]:
        """The scopes in `sources` take turns, since the scores of two cannot be compared."""
        if not limit:
            return []
        query = storable(query.strip()[:_MAX_QUERY_CHARS])
        wanted, many = dict.fromkeys(terms(query)), min(limit + len(unwanted), _MAX_HITS)
        found = []
        for scope in sources:
            search = functools.partial(self._search, scope, query, list(wanted))
            found.append(await (_filtered(search, many, where) if where else search(many)))
        in_turn = itertools.chain.from_iterable(itertools.zip_longest(*found))
        hits = [hit for hit in in_turn if hit and hit.id not in unwanted][:limit]
        return await in_thread(lambda: _fit(hits, max_chars, wanted))

    async def _search(
        self, scope: str, query: str, words: list[str], limit: int
    ) -> list[MemoryEntry]:
        if query and self._vectors:
            return await ScopeVectors(self.store, scope, self._vectors).search(query, words, limit)
        if query:
            return await call(self.store.search, scope, words, limit)
        return await call(self.store.entries, scope, limit=limit)

    @strict_keywords
    async def entries_async(
        self, *, scope: str | None = None, owner: str | None = None, source: str | None = None
    ) -> list[MemoryEntry]:
        """All that the scope holds, or holds from one source: whole, and newest first."""
        expect_name(source, "source=")
        return await call(self.store.entries, self._resolve(scope, owner), source=source)

    @strict_keywords
    async def forget_async(
        self,
        ids: str | MemoryEntry | Iterable[str | MemoryEntry] | None = None,
        *,
        scope: str | None = None,
        owner: str | None = None,
        source: str | None = None,
    ) -> int:
        """Delete these entries, or those of one source, and say how many there were."""
        if ids is None and source is None:
            raise ConfigError("forget() needs entries, their ids or source=. To drop all, reset().")
        names = [e.id if isinstance(e, MemoryEntry) else e for e in as_list(ids, "forget()")]
        for name in names:
            expect_name(name, "forget()", required=True)
        expect_name(source, "source=")
        scope = self._resolve(scope, owner)
        chosen = None if ids is None else names
        return await call(self.store.delete, scope, ids=chosen, source=source)

    @strict_keywords
    async def reset_async(self, *, scope: str | None = None, owner: str | None = None) -> int:
        """Delete all of one scope's entries, and say how many there were.

        The scope of no owner takes along those of its conversations, rows and served calls.
        """
        doomed = [self._resolve(scope, owner)]
        if doomed == [_OF_NO_OWNER]:
            doomed += [s for s in await call(self.store.scopes) if s.startswith(PRIVATE)]
        return sum([await call(self._empty, each) for each in doomed])

    @strict_keywords
    async def erase_async(
        self, *, owner: str | None = None, scope: str | None = None, journal: Journal | None = None
    ) -> int:
        """Wipe one end user from the files, and say how many entries there were.

        That is `owner`'s entries in any scope, the scopes that are `owner`'s alone, all of
        `scope`, and `owner`'s runs and server sessions in `journal`. If it fails, call it again.
        """
        expect_name(scope, "scope=")
        expect_name(owner, "owner=", required=scope is None or journal is not None)
        expect_instance(journal, Journal, "journal=")
        # The runs go first: one that was resumed meanwhile would save its memories again.
        if journal and owner:
            await journal._erase_owner(owner)
        return await call(self._erase, owner, scope)

    @strict_keywords
    async def reembed_async(self, *, scope: str | None = None, owner: str | None = None) -> int:
        """Embed the entries that have no vector or another embedder's, and say how many.

        It costs little when there are none, and goes on where it stopped if it is interrupted.
        """
        scope = self._resolve(scope, owner)
        if not self._vectors:
            raise ConfigError("reembed() needs a Memory(embedder=...).")
        return await ScopeVectors(self.store, scope, self._vectors).reembed()

    remember = blocking_twin(remember_async)
    save = blocking_twin(save_async)
    recall = blocking_twin(recall_async)
    entries = blocking_twin(entries_async)
    forget = blocking_twin(forget_async)
    reset = blocking_twin(reset_async)
    erase = blocking_twin(erase_async)
    reembed = blocking_twin(reembed_async)

    def _resolve(self, scope: str | None, owner: str | None) -> str:
        expect_name(scope, "scope=")
        expect_name(owner, "owner=")
        return self.scope_for(owner=owner) if scope is None else scope

    def _empty(self, scope: str) -> int:
        return self.store.delete(scope)

    def _erase(self, owner: str | None, scope: str | None) -> int:
        store = self.store
        count = 0 if scope is None else store.delete(scope)
        if owner is not None:
            template = self._template or _OF_OWNER
            count += sum(store.delete(s) for s in store.scopes() if template.belongs_to(owner, s))
            count += sum(store.delete(s, owner=owner) for s in store.scopes(owner=owner))
        store.compact()
        return count


async def _filtered(
    search: Callable[[int], Awaitable[list[MemoryEntry]]],
    limit: int,
    where: Callable[[MemoryEntry], object],
) -> list[MemoryEntry]:
    """No store can apply a function, so the search goes deeper until enough hits pass."""
    depth = limit
    while True:
        depth = min(depth * _DEEPER, _MAX_HITS)
        hits = await search(depth)
        passed = list(filter(where, hits))
        if len(passed) >= limit or len(hits) < depth:
            return passed[:limit]


def _stamped(entry: MemoryEntry, owner: str | None, ttl: float | None) -> MemoryEntry:
    """With the owner and expiry that it lacks, and no vector from wherever it was before."""
    expires_at = time.time() + ttl if ttl and entry.expires_at is None else entry.expires_at
    owner = entry.owner or owner
    if (owner, expires_at) == (entry.owner, entry.expires_at) and entry.vector is None:
        return entry
    return dataclasses.replace(
        entry, owner=owner, expires_at=expires_at, vector=None, embedder=None
    )


class _ScopeTemplate:
    """A scope with placeholders, filled so that different values never give one scope.

    A value's `%` and `:` are escaped, and so is the punctuation between the placeholders. The
    filled text can then be read back in only one way, and no bare value can pose as one of the
    library's own scopes, which all hold a colon.
    """

    def __init__(self, text: str) -> None:
        expect_name(text, "scope=", required=True)
        self._text, self._where = text, f"The memory's scope {text!r}"
        self._names = placeholders(text)
        self._literals = fill(text, dict.fromkeys(self._names, "\0"), self._where).split("\0")
        gaps = [{c for c in gap if not c.isalnum() and c != "%"} for gap in self._literals[1:-1]]
        if not all(gaps):
            raise ConfigError(
                f"{self._where} could be the same for different inputs. Put punctuation between "
                'its placeholders, as in "{team}/{user}".'
            )
        self._reserved = {"%", ":"}.union(*gaps)

    def fill(self, inputs: Mapping[str, Any], owner: str | None) -> str:
        """`{owner}` is the run's owner, never an input: inputs can come from the end user."""
        if owner is None and "owner" in self._names:
            raise ConfigError(f"{self._where} needs an owner. Pass owner=.")
        values = {**inputs, "owner": owner}
        escaped = {name: self._escape(name, values[name]) for name in self._names if name in values}
        others = dict.fromkeys(filter(str.isidentifier, map(str, inputs)))  # For suggestions.
        return fill(self._text, others | escaped, self._where)

    def belongs_to(self, owner: str, scope: str) -> bool:
        """Whether `scope` is what this template gives for `owner`, with any inputs."""
        if "owner" not in self._names:
            return False
        anything = f"[^{re.escape(''.join(self._reserved - {'%'}))}]+"
        own = re.escape(self._escape("owner", owner))
        places = [own if name == "owner" else anything for name in self._names]
        pairs = zip(self._literals, [*places, ""], strict=True)
        return bool(re.fullmatch("".join(re.escape(text) + place for text, place in pairs), scope))

    def _escape(self, name: str, value: object) -> str:
        text = _as_name(value, f"{self._where}: {name!r}")
        return "".join(
            "%" + c.encode().hex("%").upper() if c in self._reserved else c for c in text
        )


_OF_OWNER = _ScopeTemplate("owner:{owner}")


def _as_name(value: object, where: str) -> str:
    """Other objects are refused, since two can print alike. 7 and "7" are one id."""
    ok = isinstance(value, str | int | uuid.UUID) and not isinstance(value, bool)
    expect(ok, where, "some text, a whole number or a UUID", value)
    expect_name(str(value), where)
    return str(value)


def _fit(hits: Sequence[MemoryEntry], budget: int, wanted: Collection[str]) -> list[MemoryEntry]:
    """Each hit gets an equal share of `budget`, and the long ones share what the short leave."""
    if sum(len(hit.content) for hit in hits) <= budget:
        return list(hits)
    hits = hits[: max(1, budget // _LEAST_SHARE)]
    shares = {}
    for served, hit in enumerate(sorted(hits, key=lambda hit: len(hit.content))):
        shares[hit.id] = min(len(hit.content), budget // (len(hits) - served))
        budget -= shares[hit.id]
    return [
        dataclasses.replace(hit, content=_passage(hit.content, shares[hit.id], wanted))
        for hit in hits
    ]


def _passage(text: str, size: int, wanted: Collection[str]) -> str:
    """The stretch with the most of the `wanted` terms, with an ellipsis where it was cut."""
    if len(text) <= size:
        return text
    if (width := size - 2) < 2:
        return "…"
    last = len(text) - width
    starts = [*range(0, last, width // 2), last] if wanted else [0]
    found = [len({t for t in terms(text[at : at + width]) if t in wanted}) for at in starts]
    best = found.index(max(found))
    if best and found[best + 1 : best + 2] == [found[best]]:  # Keep what follows the words, too.
        start = (starts[best] + starts[best + 1]) // 2
    else:
        start = starts[best]
    before = "…" if start > 0 else ""
    after = "…" if start < last else ""
    return before + text[start : start + width] + after
