from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from crewai_py.engine.toolbox import listed
from crewai_py.errors import ConfigError, ToolError
from crewai_py.journal.base import Journal
from crewai_py.mcp.protocol import Marks, header_marks
from crewai_py.mcp.server.results import Answer, Json, output_schema
from crewai_py.run.launch import Inputs, RunOptions, launch_of
from crewai_py.schema import InvalidValue, Shape
from crewai_py.tools.base import model_name


@dataclass(frozen=True)
class Setting:
    """What the app has chosen for every run."""

    inputs: Inputs
    options: RunOptions
    has_owners: bool
    ask_caller: bool


class Offer(ABC):
    name: str
    description: str
    takes: Shape
    gives: Shape | None = None
    idempotent = False
    steps: int | None = None
    """How many tasks a run has, if that is known."""
    marks: Marks

    def __init__(self, setting: Setting, defaults: object = None) -> None:
        """`defaults` is whatever has a journal and a reviewer of its own."""
        self._setting = setting
        self.options = launch_of(setting.inputs, setting.options, defaults).options

    @property
    def journal(self) -> Journal | None:
        journal = self.options.get("journal")
        return journal if isinstance(journal, Journal) else None

    @abstractmethod
    async def run(self, inputs: Inputs, options: RunOptions) -> Answer: ...

    @abstractmethod
    def _needs_for_a_person(self) -> Iterable[str]: ...

    def check(self) -> None:
        """Find at the start what would otherwise fail the first caller."""
        try:
            self.marks = header_marks(self.takes.schema)
        except ValueError as error:
            raise ConfigError(f"The tool {self.name!r} cannot be served: {error}.") from None
        for need in () if self.journal else self._needs_for_a_person():
            if self._setting.ask_caller:
                raise ConfigError(
                    f"{need}, and ask_caller=True needs a place where the run can wait for the "
                    'answer. Give the MCPApp journal=SQLiteJournal("runs.db").'
                )
            if not self.options.get("reviewer"):
                raise ConfigError(
                    f"{need}, but a server has nobody to ask. Give the MCPApp a reviewer= "
                    "function, or a journal= so that the run can pause."
                )

    def listing(self) -> Json:
        schema = {"type": "object", "properties": {}} | self.takes.schema
        tool: Json = {"name": self.name, "description": self.description, "inputSchema": schema}
        if self.gives:
            tool["outputSchema"] = output_schema(self.gives)
        if self.idempotent:
            tool["annotations"] = {"idempotentHint": True}
        return tool

    def inputs_from(self, arguments: Json) -> Inputs:
        """Raises a `ToolError` that tells the calling model what to correct."""
        # The journal gives "$paths" a meaning, and a path is trusted where text is not.
        if "$paths" in arguments:
            raise self._wrong(["$paths: this name is reserved"])
        try:
            return self._read(arguments)
        except InvalidValue as invalid:
            raise self._wrong(invalid.problems) from None

    def _read(self, arguments: Json) -> Inputs:
        return {**self.takes.load(arguments), **self._setting.inputs}

    def _wrong(self, problems: list[str]) -> ToolError:
        told = f"The tool {self.name} was not run, since its arguments are wrong:"
        return ToolError(f"{told}\n{listed(problems)}")


def tool_name(title: str) -> str:
    """From "Senior Analyst" or "SeniorAnalyst" to "senior_analyst"."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", title.strip()).lower()
    return words and model_name(words)


def object_of(properties: dict[str, Any]) -> Shape:
    closed = {"required": list(properties), "additionalProperties": False}
    return Shape({"type": "object", "properties": properties, **closed})
