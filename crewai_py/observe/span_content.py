"""Prompts, replies, arguments and results as a span's attributes, for those who ask for them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from crewai_py.llm.messages import Message, ToolCall

_MAX_TEXT = 32_000
_MAX_HISTORY = 256_000


def attributes(kind: str, content: Mapping[str, Any], finish_reason: str | None) -> dict[str, str]:
    if kind == "tool":
        return {
            "gen_ai.tool.call.arguments": _json(_within_limit(content.get("arguments"))),
            "gen_ai.tool.call.result": clipped(content.get("output", "")),
        }
    asked = content.get("description") or content.get("request")
    messages = content.get("messages") or ([Message("user", asked)] if asked else [])
    found = {"gen_ai.input.messages": _history(messages)} if messages else {}
    said = content.get("text") or content.get("answer") or content.get("output") or ""
    if said or content.get("tool_calls"):
        text = said if isinstance(said, str) else _json(said)
        reply = _message(Message("assistant", text, tool_calls=content.get("tool_calls", ())))
        found["gen_ai.output.messages"] = _json(
            [reply | {"finish_reason": finish_reason or "stop"}]
        )
    return found


def clipped(text: str) -> str:
    if len(text) <= _MAX_TEXT:
        return text
    return f"{text[:_MAX_TEXT]}[{len(text) - _MAX_TEXT:,} more characters]"


def _history(messages: Sequence[Message]) -> str:
    """The newest messages that fit. The spans of earlier calls have the older ones."""
    kept, room = list[str](), _MAX_HISTORY
    for message in reversed(messages):
        text = _json(_message(message))
        if (room := room - len(text)) < 0 and kept:
            break
        kept.append(text)
    return f"[{', '.join(reversed(kept))}]"


def _message(message: Message) -> dict[str, Any]:
    text = clipped(message.content)
    parts: list[dict[str, Any]] = [{"type": "text", "content": text}] if text else []
    if message.answers:
        parts = [{"type": "tool_call_response", "id": message.answers.id, "response": text}]
    parts += [{"type": "image"}] * len(message.images)
    return {"role": message.role, "parts": [*parts, *map(_call, message.tool_calls)]}


def _call(call: ToolCall) -> dict[str, Any]:
    arguments = _within_limit(call.arguments)
    return {"type": "tool_call", "id": call.id, "name": call.name, "arguments": arguments}


def _within_limit(value: Any) -> Any:
    """Too long a value becomes text, so that the JSON around it stays valid."""
    return value if len(text := _json(value)) <= _MAX_TEXT else clipped(text)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
