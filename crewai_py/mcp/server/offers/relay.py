"""Tools that are annotated `-> MCPResult`, whose content blocks reach the caller as they are."""

from __future__ import annotations

import copy
import functools
import json
from typing import Any

from crewai_py._checks import expect
from crewai_py._threads import in_thread
from crewai_py.mcp.client.results import MCPResult
from crewai_py.offers.base import Answer
from crewai_py.run.context import is_async
from crewai_py.schema import to_json
from crewai_py.tools.base import Tool


def relaying(tool: Tool) -> Tool:
    """A twin whose result is JSON, since a run keeps only the text of what a tool returns."""
    function = tool._signature._function

    async def relay(*args: Any, **keywords: Any) -> dict[str, Any]:
        call = functools.partial(function, *args, **keywords)
        result = await (call() if is_async(function) else in_thread(call))
        expect(isinstance(result, MCPResult), "Its annotation", "an MCPResult", result)
        images = [image.as_url for image in result.images]
        kept = {"text": result.text, "value": result.value, "images": images}
        return {"relayed": to_json(kept | {"blocks": result.content})}

    twin = copy.copy(tool)
    twin._signature = copy.copy(tool._signature)
    twin._signature._function = relay
    return twin


def relayed(text: str) -> Answer:
    """A reviewer may have given another result in the tool's place."""
    return Answer(**json.loads(text)["relayed"]) if text.startswith('{"relayed"') else Answer(text)
