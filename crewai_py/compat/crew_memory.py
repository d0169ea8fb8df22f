"""The core's memory for a crew's or an agent's `memory=`, with CrewAI's two memory tools."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any

from crewai_py import memory as core
from crewai_py._util.json import Json
from crewai_py.compat.memory import Memory, MemoryView, Where
from crewai_py.compat.memory_records import as_entry, as_record, has_path, sanitize_scope_name
from crewai_py.compat.templates import template_of
from crewai_py.engine.recall import Recall, Remember
from crewai_py.engine.spec import AgentSpec
from crewai_py.engine.tool_call import Outcome
from crewai_py.run.step import Step


def core_memory(owner: Any, embedder: Any, llms: Iterable[Any]) -> Any:
    """True is the project's own store, of which each crew name and each role has a part."""
    given, role = owner.memory, getattr(owner, "role", "")
    is_own = isinstance(given, AgentsMemory) and given._role == template_of(role).strip()
    if role and (given is True or is_own):
        memory = AgentsMemory(role, llm=getattr(given, "llm", None), embedder=embedder)
        if is_own and given.embedder != embedder:  # The crew's, which has a file of its own.
            owner.memory = memory
        return _RunMemory(memory, memory._core_for(llms), memory._scope_rule)
    if isinstance(given, MemoryView):
        return _RunMemory(given, given._memory._core, given._memory._scope_rule)
    if given is not True:
        return given
    name = sanitize_scope_name(owner.name or "crew")
    crews = _CrewsPart(embedder=embedder, root_scope=f"/crew/{name}")
    return _RunMemory(crews, crews._core_for(llms))


class AgentsMemory(Memory):
    """What an agent's `memory=True` becomes: the part of the project's store for its role."""

    def __init__(self, role: str, **settings: Any) -> None:
        super().__init__(**settings)
        self._role = template_of(role).strip()

    def _scope_rule(self, run: Any) -> str:
        return f"agent {self._role!r} for {run.owner!r}"


class _CrewsPart(Memory):
    def _where(self, *args: Any, **keywords: Any) -> Where:
        """An entry with no path does not say which crew saved it, so every crew has it."""
        is_own = super()._where(*args, **keywords)
        return lambda entry: not has_path(entry) or is_own(entry)


class _RunMemory(core.Memory):
    """What `view` shows of whichever of the core's scopes the run has."""

    def __init__(self, view: MemoryView, whole: core.Memory, scope: Any = None) -> None:
        writes = not view.read_only
        super().__init__(whole.store, embedder=whole.embedder, scope=scope, save_outputs=writes)
        self._view, self._whole = view, whole
        self._own_tools = [_Search.described_as(_Search.purpose)]
        if writes:
            self._own_tools = [*self._own_tools, _Save.described_as(_Save.purpose)]

    async def save_async(self, entries: Iterable[core.MemoryEntry], **keywords: Any) -> None:
        records = list(map(as_record, entries))
        for record in records:
            record.scope = self._view._target(None)
            record.categories = list(self._view.categories or ())
            record.importance = self._view._memory.default_importance
        await self._whole.save_async(map(as_entry, records), **keywords)

    def _empty(self, scope: str) -> int:
        """Other crews' and flows' records stay, and so does all that a read-only view shows."""
        entries = [] if self._view.read_only else self.store.entries(scope)
        own = filter(self._view._where(include_private=True), entries)
        return self.store.delete(scope, ids=[entry.id for entry in own])

    async def _search(
        self, scope: str, query: str, words: list[str], limit: int
    ) -> list[core.MemoryEntry]:
        """A record that does not match is given only if it takes no room from one that does."""
        memory, where, room = self._view._memory, self._view._where(), self.max_chars
        entries = []
        for match in await memory._matches(self._whole, scope, query, limit, where):
            size = len(match.record.content)
            if "semantic" in match.match_reasons or size <= room:
                entries.append(as_entry(match.record))
                room -= size
        return entries


class _Search(Recall):
    name = "search_memory"
    purpose = "Search what you remember from earlier tasks and conversations."

    def run(self, queries: Annotated[list[str], "A few words for each thing."]) -> None:  # type: ignore[override]
        """Only its signature is used."""

    async def perform(self, step: Step, agent: AgentSpec, arguments: Json) -> Outcome:
        return await super().perform(step, agent, {"query": "\n".join(arguments["queries"])})


class _Save(Remember):
    name = "save_to_memory"
    purpose = "Save facts that will matter in later tasks or conversations."

    def run(self, contents: Annotated[list[str], "Each fact in a full sentence."]) -> None:  # type: ignore[override]
        """Only its signature is used."""

    async def perform(self, step: Step, agent: AgentSpec, arguments: Json) -> Outcome:
        return self.note(step, agent, arguments["contents"])
