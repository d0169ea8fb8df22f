"""Tools that live elsewhere, behind a connection that a run opens and closes."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple

from crewai_py.errors import ConfigError
from crewai_py.llm.messages import ToolSpec
from crewai_py.schema import Shape
from crewai_py.tools.base import Tool, portable_name


class SourceTool(Tool):
    """A tool that another program describes. The model is shown its schema as it came."""

    def __init__(self, name: str, description: str, schema: Mapping[str, Any]) -> None:
        self.name, self.description = name, description
        self._schema = {"type": "object", "properties": {}, **schema}
        self.flaw = ""
        """Why its arguments are left for the other program to check, if they are."""
        try:
            self.args_schema = Shape(self._schema).schema
        except ConfigError as error:
            self.args_schema, self.flaw = {"type": "object"}, str(error)

    @property
    def spec(self) -> ToolSpec:
        return ToolSpec(portable_name(self.name), self.description, self._schema)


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
