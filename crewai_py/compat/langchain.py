"""A LangChain model, known by its `invoke`, and messages as the dicts that it takes."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Iterable
from typing import Any

from crewai_py._threads import in_thread
from crewai_py.errors import ConfigError, ModelError
from crewai_py.llm import BaseLLM, Message, Reply, Request, ToolCall
from crewai_py.llm.images import Image
from crewai_py.run.usage import Usage


class LangChainModel(BaseLLM):
    def __init__(self, target: Any) -> None:
        self._target = target
        self.model = name_of_model(target) or type(target).__name__
        self.native_tools = hasattr(target, "bind_tools")

    async def complete(self, request: Request) -> Reply:
        # Not `ainvoke`: its client would stay bound to the first of our event loops.
        return await in_thread(functools.partial(self._complete, request))

    def _complete(self, request: Request) -> Reply:
        if any(message.images for message in request.messages):
            raise ModelError('For images, pass llm="provider/name".', reason="bad_request")
        answer = self._bound(request).invoke([as_dict(each) for each in request.messages])
        if isinstance(answer, str):  # From a model that is no chat model.
            return Reply(answer)
        calls = [*getattr(answer, "tool_calls", ()), *getattr(answer, "invalid_tool_calls", ())]
        used = getattr(answer, "usage_metadata", None) or {}
        ending = getattr(answer, "response_metadata", {})
        is_cut = ending.get("finish_reason", ending.get("stop_reason")) in ("length", "max_tokens")
        return Reply(
            _text(answer.content),
            [ToolCall(each["name"] or "", each["args"], each.get("id") or "") for each in calls],
            "length" if is_cut else "tool_calls" if calls else "stop",
            Usage(used.get("input_tokens", 0), used.get("output_tokens", 0)),
        )

    def _bound(self, request: Request) -> Any:
        if not request.tools:
            return self._target
        tools = [{"type": "function", "function": dataclasses.asdict(t)} for t in request.tools]
        choice = {"tool_choice": "none"} if request.tool_choice == "none" else {}
        try:
            return self._target.bind_tools(tools, **choice)
        except NotImplementedError:
            self.native_tools = False
            raise ModelError(f"{self.model} cannot bind tools.", reason="no_tools") from None


def name_of_model(given: Any) -> str:
    names = (getattr(given, each, None) for each in ("model", "model_name", "deployment_name"))
    return next((name for name in names if name and isinstance(name, str)), "")


def as_dict(message: Message) -> dict[str, Any]:
    """In the form of OpenAI's Chat Completions, which LangChain and CrewAI's hooks both use."""
    data: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.answers:
        data["tool_call_id"] = message.answers.id
    if message.tool_calls:
        data["tool_calls"] = [_call_as_dict(call) for call in message.tool_calls]
    return data


def from_dicts(given: Iterable[Any]) -> list[Message]:
    """The other way, with text and images in parts too."""
    calls: dict[str, ToolCall] = {}
    messages = []
    for each in given:
        if isinstance(each, Message):
            messages.append(each)
            continue
        try:
            made = [_call_from_dict(call) for call in each.get("tool_calls") or ()]
            calls |= {call.id: call for call in made}
            answers = calls[each["tool_call_id"]] if each["role"] == "tool" else None
            content = each.get("content")
            parts = content if isinstance(content, list) else []
            urls = [part["image_url"]["url"] for part in parts if part["type"] != "text"]
            if not all(url.startswith(("data:", "http://", "https://")) for url in urls):
                raise ValueError  # A path would have a local file sent.
            images = [Image.load(url) for url in urls]
            messages.append(Message(each["role"], _text(content), images, made, answers))
        except (AttributeError, LookupError, TypeError, ValueError):
            raise ConfigError(
                "A message has a role and content, which is text or parts of the types text and "
                f"image_url. A tool's follows the call that it answers. Got {str(each)[:200]}."
            ) from None
    return messages


def _call_from_dict(call: Any) -> ToolCall:
    function = call["function"]
    return ToolCall(function["name"], json.loads(function["arguments"]), call["id"])


def _call_as_dict(call: ToolCall) -> dict[str, Any]:
    arguments = json.dumps(call.arguments if isinstance(call.arguments, dict) else {})
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _text(content: Any) -> str:
    blocks = [content] if isinstance(content, str) else content or ()
    return "".join(each if isinstance(each, str) else each.get("text", "") for each in blocks)
