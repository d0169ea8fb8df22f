"""A function, offered to programs: they get the value that it returns, whatever its annotation."""

from __future__ import annotations

import json
from typing import Any

from crewai_py.errors import ToolError
from crewai_py.integrations.agentfield.plane import log
from crewai_py.offers.base import Setting
from crewai_py.offers.tools import ToolOffer
from crewai_py.run.outputs import Output
from crewai_py.schema import InvalidValue, to_json
from crewai_py.tools.base import Tool


class FunctionOffer(ToolOffer):
    def __init__(self, tool: Tool, setting: Setting) -> None:
        super().__init__(tool, setting)
        self._tool.on_error = tool.on_error or self._log

    def _keeps_values(self) -> bool:
        return True

    def _encoded(self, value: Any) -> str:
        if isinstance(value, Output):
            value = value.raw if value.value is None else value.value
        try:
            return json.dumps(to_json(value), ensure_ascii=False)
        except InvalidValue as invalid:
            raise ToolError(f"The function ran, but its result is not JSON: {invalid}.") from None

    def _log(self, error: Exception) -> None:
        """The run keeps its message alone."""
        log.error("The function %s raised.", self.name, exc_info=error)
