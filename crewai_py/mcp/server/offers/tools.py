from __future__ import annotations

import typing
from collections.abc import Iterable
from typing import Any

from crewai_py.engine.consent import run_with_consent
from crewai_py.engine.tool_call import Outcome
from crewai_py.errors import ConfigError, ToolError
from crewai_py.facts import Fact
from crewai_py.mcp.client.results import MCPResult
from crewai_py.mcp.server.offers.relay import relayed, relaying
from crewai_py.mcp.server.results import Json
from crewai_py.net.jsonrpc import RPCError, parse_json
from crewai_py.offers.base import Answer, Offer, Setting
from crewai_py.prompts import Prompts
from crewai_py.run.launch import Inputs, RunOptions, launch_of
from crewai_py.run.outputs import Output
from crewai_py.run.start import conduct, open_run, set_reporting
from crewai_py.run.step import Step
from crewai_py.schema import Shape
from crewai_py.tools.base import Tool
from crewai_py.tools.context import ToolResult

_PROMPTS = Prompts(
    tool_in_doubt="The tool {name} gave no result, so its outcome is unknown: it may have done "
    "its work. Do not call it again before that has been checked."
)


class _Stranger:
    """The calling model, which is not ours."""

    role, prompts, hooks = "", _PROMPTS, ()


class ToolOffer(Offer):
    """A call is a run with one step, so approval, timeouts and doubt work as they do in a crew."""

    def __init__(self, tool: Tool, setting: Setting) -> None:
        super().__init__(setting)
        hint = _return_hint(tool)
        self._relays, self.idempotent = hint is MCPResult, tool.idempotent
        self._tool = relaying(tool) if self._relays else tool
        self.name, self.description = tool.spec.name, tool.spec.description
        self.takes = tool._signature.shape
        self.gives = _shape_of(hint)

    async def run(self, inputs: Inputs, options: RunOptions) -> Answer:
        launch = launch_of(inputs, options)
        step = open_run(launch, self.name)
        set_reporting(step, False, None)

        async def work(step: Step) -> Outcome:
            call = step.child("call")
            call.name, arguments = self._tool.name, self._tool._signature.read(dict(inputs))
            outcome, *_ = await run_with_consent(call, _Stranger(), self._tool, arguments)
            step.check()
            step.content["answer"] = outcome.text
            return outcome

        outcome = await conduct(step, launch, work, lambda: None)
        if outcome.failed:
            raise ToolError(outcome.text)
        if self._relays:
            return relayed(outcome.text)
        return Answer(outcome.text, self._value_in(outcome.text), outcome.images)

    def _value_in(self, text: str) -> Any:
        """A run keeps a tool's result as text: JSON, unless it was a string to begin with."""
        if self.gives is None:
            return None
        try:
            value = parse_json(text)
        except RPCError:
            return text
        return text if self.gives.problems(value) and not self.gives.problems(text) else value

    def _read(self, arguments: Json) -> Inputs:
        return self._tool._signature.read(arguments).json

    def _needs_for_a_person(self) -> Iterable[str]:
        return [f"The tool {self.name!r} requires approval"] if self._tool.requires_approval else []


def _return_hint(tool: Tool) -> Any:
    try:
        return typing.get_type_hints(tool._signature._function, include_extras=True).get("return")
    except (NameError, TypeError):  # A local type, or a callable that is no function.
        return None


def _shape_of(hint: Any) -> Shape | None:
    if hint in (None, type(None), Any, object, str) or _is_told_as_text(hint):
        return None
    try:
        return Shape(hint)
    except ConfigError:
        return None


def _is_told_as_text(hint: Any) -> bool:
    special = hint in (ToolResult, MCPResult, Fact) or Output in getattr(hint, "__mro__", ())
    return special or any(map(_is_told_as_text, typing.get_args(hint)))
