"""The user's documents, indexed and searched, by any number of callers at once."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import copy
import dataclasses
import os
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import Future, InvalidStateError
from typing import Any, Literal, NamedTuple, Self, Unpack

from crewai_py._util.checks import (
    expect,
    expect_callable,
    expect_choice,
    expect_count,
    expect_flag,
    expect_instance,
    expect_positive,
    strict_keywords,
)
from crewai_py._util.forking import ForkAware
from crewai_py._util.json import digest
from crewai_py._util.text import excerpt
from crewai_py._util.threads import on_worker, portable_error
from crewai_py.errors import ConfigError, CrewError, ToolError
from crewai_py.knowledge.document import MAX_BYTES, expect_encoding
from crewai_py.knowledge.index import DocumentIndex, OnProgress, Passage, Report
from crewai_py.knowledge.sources import Loader, UserReader, declared
from crewai_py.llm.embeddings import Embedder
from crewai_py.memory.base import Memory
from crewai_py.memory.store import MemoryStore, expect_name
from crewai_py.memory.vectors import EmbedderLike
from crewai_py.net import AddressGuard
from crewai_py.run.blocking import run_blocking
from crewai_py.run.calling import is_async, name_of
from crewai_py.tools.base import Tool, ToolContext, ToolOptions, ToolResult
from crewai_py.tools.builtin.base import AsyncTool

Location = str | os.PathLike[str]
_Listener = Callable[..., object]
_Work = Callable[[_Listener], Any]

_working: contextvars.ContextVar[object] = contextvars.ContextVar("crewai_py.shared", default=None)


_LIMIT = 5
_MAX_CHUNK_CHARS = 100_000
_TITLE_CHARS = 600  # A passage is embedded with its document's name and its headings.
# Looking at a file takes microseconds, so this keeps lazy callers' looks under 1% of the time.
_MANY_DOCUMENTS, _REST_PER_DOCUMENT = 100, 0.005


@strict_keywords
class Knowledge:
    """Files, folders and URLs in `sources`, and text itself in `texts`.

    Nothing is read until the first ingest or search. Any number of runs and threads may share one.
    """

    def __init__(
        self,
        sources: Location | Iterable[Location] = (),
        *,
        texts: str | Iterable[str] | Mapping[str, str] = (),
        store: MemoryStore | None = None,
        name: str | None = None,
        embedder: EmbedderLike | None = None,
        readers: Mapping[str, UserReader] | None = None,
        mode: Literal["prompt", "tool", "both"] = "prompt",
        limit: int | None = None,
        max_chars: int = 4000,
        chunk_chars: int = 1000,
        encoding: str | None = None,
        max_bytes: int = MAX_BYTES,
        url_ttl: float | None = 3600,
        timeout: float | None = 60,
        guard: AddressGuard | None = None,
        on_progress: OnProgress | None = None,
    ) -> None:
        self._roots = declared(sources, texts)
        expect(bool(self._roots), "Knowledge()", "some sources or texts=", None)
        expect_name(name, "Knowledge(name=)")
        expect_choice(mode, ("prompt", "tool", "both"), "Knowledge(mode=)")
        self._prompt_limit, limit = limit, _LIMIT if limit is None else limit
        _expect_budget(limit, max_chars)
        expect_count(chunk_chars, "Knowledge(chunk_chars=)", least=100)
        expect(chunk_chars <= _MAX_CHUNK_CHARS, "chunk_chars=", "100,000 at most", chunk_chars)
        expect_encoding(encoding, "Knowledge(encoding=)")
        expect_count(max_bytes, "Knowledge(max_bytes=)", least=1)
        expect_positive(url_ttl, "Knowledge(url_ttl=)")
        expect_positive(timeout, "Knowledge(timeout=)")
        expect_instance(guard, AddressGuard, "Knowledge(guard=)")
        _expect_plain(on_progress, "on_progress=")
        self.mode = mode
        """Whether an agent gets passages in its prompt, the search tool, or both."""
        self.limit, self.max_chars = limit, max_chars
        """The most passages that a search gives, and the most characters, citations included."""
        self._on_progress = on_progress
        memory = Memory(store, embedder=embedder, embed_chars=chunk_chars + _TITLE_CHARS)
        loader = Loader(_by_suffix(readers), chunk_chars, encoding, max_bytes, timeout, guard)
        self.name = name or self._default_name(loader, memory.embedder)
        """That of its index in the store."""
        self._index = DocumentIndex(memory, self.name, self._roots, loader, url_ttl)
        self._worker = _SharedWorker()
        self._recent: tuple[float, Report] = (0.0, Report())

    def __repr__(self) -> str:
        return f"Knowledge({self._listed()})"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @strict_keywords
    def ingest(self, *, lazy: bool = False, on_progress: OnProgress | None = None) -> Report:
        """Bring the index up to date, reading only what has changed.

        With `lazy`, a look at 100 documents or more stands for 5 ms each. `on_progress` takes the
        place of the constructor's.
        """
        return run_blocking(self.ingest_async(lazy=lazy, on_progress=on_progress))

    @strict_keywords
    async def ingest_async(
        self, *, lazy: bool = False, on_progress: OnProgress | None = None
    ) -> Report:
        _expect_plain(on_progress, "on_progress=")
        expect_flag(lazy, "ingest(lazy=)")
        good_until, report = self._recent
        if not (lazy and time.monotonic() < good_until):
            report = await self._worker.run(self._update, on_progress or self._on_progress)
        return report

    @strict_keywords
    def search(
        self, query: str, *, limit: int | None = None, max_chars: int | None = None
    ) -> list[Passage]:
        """The passages that best match `query`, best first, after a lazy ingest."""
        return run_blocking(self.search_async(query, limit=limit, max_chars=max_chars))

    @strict_keywords
    async def search_async(
        self, query: str, *, limit: int | None = None, max_chars: int | None = None
    ) -> list[Passage]:
        limit = self.limit if limit is None else limit
        max_chars = self.max_chars if max_chars is None else max_chars
        expect(isinstance(query, str), "search()", "text", query)
        _expect_budget(limit, max_chars)
        await self.ingest_async(lazy=True)
        return _within(await self._index.search(query, limit), max_chars) if query.strip() else []

    async def _for_prompt(self, query: str, limit: int | None = None) -> list[Passage]:
        """The best passages. If the whole index fits `max_chars`, all the others follow them."""
        best = await self.search_async(query, limit=limit)
        if whole := await self._index.whole(self.max_chars):
            others = [passage for passage in whole if passage not in best]
            return [*best, *others][: limit or self._prompt_limit]
        return best

    def as_tool(self, **options: Unpack[ToolOptions]) -> Tool:
        """A tool that searches, and makes a fact of each passage. It takes any tool's options."""
        options.setdefault("description", f"Search these documents: {self._listed()}.")
        return _KnowledgeTool(self.search_async, **options)

    def clear(self) -> None:
        """Delete its index from the store. The next ingest reads everything again."""
        run_blocking(self.clear_async())

    async def clear_async(self) -> None:
        await self._worker.run(self._clear)

    def _update(self, on_progress: OnProgress) -> Report:
        self._recent = 0.0, Report()
        report = self._index.update(on_progress)
        if report.documents >= _MANY_DOCUMENTS:
            good_until = time.monotonic() + report.documents * _REST_PER_DOCUMENT
            self._recent = good_until, dataclasses.replace(report, read=(), removed=())
        return report

    def _clear(self, on_progress: OnProgress) -> None:
        self._recent = 0.0, Report()
        self._index.clear()

    def _listed(self) -> str:
        return excerpt(", ".join(root.name or "." for root in self._roots), 200)

    def _default_name(self, loader: Loader, embedder: Any) -> str:
        """Objects that would disagree on an index each get their own."""
        named = isinstance(embedder, Embedder)
        model = [embedder.model, embedder.dimensions] if named else name_of(embedder)
        roots = sorted((root.name, root.kind, root.value) for root in self._roots)
        readers = {suffix: name_of(reader) for suffix, reader in loader.readers.items()}
        return digest([roots, readers, loader.chunk_chars, loader.encoding, model])


def _within(passages: list[Passage], room: int) -> list[Passage]:
    """Whole passages, while they fit. Only the best is ever cut."""
    kept: list[Passage] = []
    for passage in passages:
        if (room := room - len(str(passage))) < 0:
            if not kept and (end := len(passage.text) + room - 1) > 0:
                kept.append(dataclasses.replace(passage, text=f"{passage.text[:end]}…"))
            break
        kept.append(passage)
    return kept


def _by_suffix(readers: Mapping[str, UserReader] | None) -> dict[str, UserReader]:
    where, wanted = "Knowledge(readers=)", 'a dict such as {".pdf": function}'
    expect(isinstance(readers, Mapping | None), where, wanted, readers)
    for suffix, reader in (readers or {}).items():
        ok = isinstance(suffix, str) and suffix.removeprefix(".").isalnum()
        expect(ok, where, wanted, suffix)
        expect(callable(reader) and not is_async(reader), where, "plain functions", reader)
    return {f".{key.removeprefix('.').lower()}": each for key, each in (readers or {}).items()}


def _expect_budget(limit: int, max_chars: int) -> None:
    expect_count(limit, "limit=", least=1)
    expect_count(max_chars, "max_chars=", least=1)


def _expect_plain(function: object, where: str) -> None:
    expect_callable(function, where)
    expect(not is_async(function), where, "a plain function", function)


class _KnowledgeTool(AsyncTool):
    name = "search_knowledge"
    timeout = None  # The first search may have a long ingest to wait for.

    def __init__(
        self, search: Callable[[str], Awaitable[list[Passage]]], /, **options: Unpack[ToolOptions]
    ) -> None:
        super().__init__(**options)
        self._search = search

    async def run_async(self, query: str, *, context: ToolContext[Any] | None = None) -> ToolResult:
        """Search the documents.

        Args:
            query: A question, or a few words that the answer would hold.
        """
        if not query.strip():
            raise ToolError("The query is empty. Give a few words to search for.")
        try:
            async with asyncio.timeout(self._time_limit):
                passages = await self._search(query)
        except TimeoutError:
            raise ToolError("The search took too long. Try again.") from None
        except CrewError as error:
            if context:  # The cause may name a path, which is for the user and not the model.
                context._warn_of("The documents could not be searched.", error)
            raise ToolError("The documents cannot be searched now.") from error
        text = "\n\n".join(map(str, passages)) or "Nothing found. Try other words."
        return ToolResult(text, [passage.as_fact() for passage in passages])


class _SharedWorker(ForkAware):
    """Does one slow job for many callers, on any threads and event loops.

    It runs on a thread of its own, so it depends on no caller's loop. A caller is answered by a
    pass that began after it asked, and all who ask during one pass share the next.
    """

    def __init__(self) -> None:
        self._busy = False
        self._callers: dict[Future[Any], _WaitingCaller] = {}
        super().__init__()

    def reset_in_child(self) -> None:
        self._busy, self._callers = False, {}

    async def run(self, job: _Work, listener: _Listener | None = None) -> Any:
        """`job` reports through its argument, which raises once no caller is left."""
        if _working.get() is self:
            raise ConfigError("A Knowledge cannot be used by its own reader, embedder or callback.")
        future: Future[Any] = Future()
        with self.lock:
            if not self._busy:
                on_worker(lambda: contextvars.Context().run(self._work))
            self._callers[future], self._busy = _WaitingCaller(job, listener), True
        try:
            return await asyncio.wrap_future(future)
        finally:
            future.cancel()  # At once: asyncio would leave it to a loop that may be closing.

    def _work(self) -> None:
        _working.set(self)
        while True:
            with self.lock:
                callers = self._waiting()
                if not callers:
                    self._busy = False
                    return
            job = callers[0][1].job
            futures = [future for future, caller in callers if caller.job == job]
            try:
                result = job(self._tell)
            except _Abandoned:
                continue
            except BaseException as error:
                for future in futures:
                    _settle(future.set_exception, _own_copy(error))
            else:
                for future in futures:
                    _settle(future.set_result, result)

    def _waiting(self) -> list[tuple[Future[Any], _WaitingCaller]]:
        self._callers = {future: c for future, c in self._callers.items() if not future.done()}
        return list(self._callers.items())

    def _tell(self, *news: object) -> None:
        with self.lock:
            callers = self._waiting()
        # Callers with one listener share its calls. If it raises, they fail and the others go on.
        listeners = {id(each.listener): each.listener for _, each in callers if each.listener}
        for listener in listeners.values():
            try:
                listener(*news)
            except Exception as error:
                for future in (f for f, caller in callers if caller.listener is listener):
                    _settle(future.set_exception, _own_copy(error))
        if all(future.done() for future, _ in callers):
            raise _Abandoned


class _Abandoned(Exception):
    """Every caller has left."""


class _WaitingCaller(NamedTuple):
    job: _Work
    listener: _Listener | None


def _settle(setter: Callable[[Any], None], outcome: object) -> None:
    with contextlib.suppress(InvalidStateError):  # Its caller has just left.
        setter(outcome)


def _own_copy(error: BaseException) -> BaseException:
    """A run writes its id and its output on the error that ends it."""
    if isinstance(error, CrewError):
        twin = copy.copy(error).with_traceback(error.__traceback__)
        twin.__cause__ = error.__cause__
        return twin
    return portable_error(error)
