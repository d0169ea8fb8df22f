"""A function, offered to programs: they get the value that it returns, and not a text of it."""

from __future__ import annotations

import copy
import functools
import inspect
import json
from collections.abc import Callable
from typing import Any

from crewai_py._threads import in_thread
from crewai_py.errors import CrewError, ToolError
from crewai_py.integrations.agentfield.plane import log
from crewai_py.mcp.server.offers.tools import ToolOffer
from crewai_py.offers.base import Setting
from crewai_py.run.context import is_async, name_of
from crewai_py.run.outputs import Output
from crewai_py.schema import InvalidValue, to_json
from crewai_py.tools.base import Tool
from crewai_py.tools.context import ToolResult

_MARK = '{"returned": '


class FunctionOffer(ToolOffer):
    """A run keeps only the text of a tool's result, so the function's twin returns marked JSON."""

    def __init__(self, tool: Tool, setting: Setting) -> None:
        super().__init__(tool, setting)
        self._relays, self._tool = False, copy.copy(tool)
        self._tool._signature = copy.copy(tool._signature)
        self._tool._signature._function = functools.partial(_marked, tool._signature._function)

    def _value_in(self, text: str) -> Any:
        """Without the mark, a reviewer has given the result in the function's place."""
        return json.loads(text)["returned"] if text.startswith(_MARK) else super()._value_in(text)


async def _marked(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> dict[str, Any]:
    call = functools.partial(function, *args, **keywords)
    try:
        value = call() if is_async(function) else await in_thread(call)
        value = await value if inspect.isawaitable(value) else value
    except Exception as error:
        if not isinstance(error, CrewError):  # The run would keep its message alone.
            log.exception("The function %s raised.", name_of(function))
        raise
    value = value.output if isinstance(value, ToolResult) else value
    if isinstance(value, Output):
        value = value.raw if value.value is None else value.value
    try:
        return {"returned": to_json(value)}
    except InvalidValue as invalid:
        raise ToolError(f"The function ran, but its result is not JSON: {invalid}.") from None
