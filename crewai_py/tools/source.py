"""Tools that live elsewhere, behind a connection that a run opens and closes."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple

from crewai_py.tools.base import Tool


class Toolset(NamedTuple):
    tools: Sequence[Tool]
    catalog: Any
    """JSON from which `_rebuilt` makes the same tools. It goes into the journal, so no secret."""
    warnings: Sequence[str] = ()


class ToolSource(abc.ABC):
    """A declaration, like an agent: any number of runs may have it open at once."""

    name: str
    """Goes before a tool's name, if the agent has another tool of that name."""

    @abc.abstractmethod
    def _opened(self) -> AbstractAsyncContextManager[Toolset]:
        """Entered before a run's first model call, and left when the run ends or pauses."""

    @abc.abstractmethod
    def _rebuilt(self, catalog: Any) -> Sequence[Tool]:
        """For a replay, which connects to nothing and so never calls them."""
