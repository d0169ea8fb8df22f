"""A Knowledge as a tool."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Unpack

from crewai_py.errors import CrewError, ToolError
from crewai_py.knowledge.passage import Passage
from crewai_py.tools.base import ToolOptions
from crewai_py.tools.builtin.base import AsyncTool
from crewai_py.tools.context import ToolContext, ToolResult


class KnowledgeTool(AsyncTool):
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
