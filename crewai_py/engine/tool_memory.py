"""What a task knows of its tool calls. Its retries and delegates share it."""

from __future__ import annotations

import json
from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from crewai_py.engine.tool_call import Outcome
from crewai_py.run.outputs import ToolTrace
from crewai_py.tools.base import Tool


@dataclass(eq=False, repr=False)
class ToolMemory:
    cache_all: bool = False
    in_doubt: set[str] = field(default_factory=set)
    """The names of the tools that are withheld."""
    _cache: ChainMap[tuple[int, str], Outcome] = field(default_factory=ChainMap)
    """The task's own results, over those that earlier waves committed."""

    def recall(self, tool: Tool, arguments: Any) -> Outcome | None:
        return self._cache.get(_key(tool, arguments)) if self._caches(tool) else None

    def remember(self, tool: Tool, arguments: Any, outcome: Outcome) -> None:
        if outcome.in_doubt:
            self.in_doubt.add(tool.name)
        if self._caches(tool) and not outcome.failed:
            self._cache.setdefault(_key(tool, arguments), outcome)

    def relearn(self, traces: Iterable[ToolTrace], role: str, tools: Sequence[Tool]) -> None:
        """From a task that the journal restored whole, so that a resume repeats no cached call."""
        by_name = {tool.name: tool for tool in tools}
        for trace in traces:
            if trace.agent == role and (tool := by_name.get(trace.tool)):
                outcome = Outcome(trace.output, trace.failed, tool.result_as_answer)
                self.remember(tool, trace.arguments, outcome)

    def branch(self) -> ToolMemory:
        """For work that runs beside other work: it reads what is here, and adds only its own."""
        return ToolMemory(self.cache_all, set(self.in_doubt), self._cache.new_child())

    def merge(self, branch: ToolMemory, *, doubts: bool = True) -> None:
        for key, outcome in branch._cache.maps[0].items():
            self._cache.setdefault(key, outcome)
        if doubts:
            self.in_doubt |= branch.in_doubt

    def _caches(self, tool: Tool) -> bool:
        return tool.cache or (self.cache_all and not tool.requires_approval)


def _key(tool: Tool, arguments: Any) -> tuple[int, str]:
    return id(tool), json.dumps(arguments, sort_keys=True, default=str)
