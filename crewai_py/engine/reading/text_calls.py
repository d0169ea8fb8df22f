"""Reads tool calls that a model wrote as JSON in its text."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from crewai_py.engine.reading.decisions import AskAgain, Decision, UseTools
from crewai_py.engine.reading.loose_json import CutOff, NotJSON, parse, parse_at
from crewai_py.llm.messages import ToolCall

CALL_TAG = re.compile(
    r"(?<!`)(?:<(?:tool_call|function_call|tool_use)s?>|\[TOOL_CALLS\]|<\|python_tag\|>)"
    r"(?:\s*```(?:json)?)?(?=\s*(?:[{\[]|\Z))"
)
_BETWEEN_CALLS = re.compile(r"\s*(?:```)?\s*(?:</\w+>)?\s*")
_FENCED = re.compile(r"```[\w-]*\s(.*?)(?:```)?", re.DOTALL)
_NAMES = ("name", "tool", "tool_name", "function", "action")
_ARGUMENTS = ("arguments", "parameters", "args", "input", "tool_input", "action_input")


def read_tagged_calls(text: str, tag: re.Match[str]) -> Decision:
    """The calls from `tag` on, for as long as one follows another."""
    said = text[: tag.start()].strip()
    calls: list[ToolCall] = []
    found: re.Match[str] | None = tag
    while found:
        try:
            value, end = parse_at(text, found.end())
        except NotJSON as error:
            return AskAgain("cut_off" if isinstance(error, CutOff) else "bad_call", text)
        if not (more := _as_calls(value)):
            return AskAgain("bad_call", text)
        calls += more
        gap = _BETWEEN_CALLS.match(text, end)
        found = CALL_TAG.match(text, gap.end() if gap else end)
    return UseTools(calls, said)


def whole_json(text: str) -> Any:
    """The object or array that is all of `text`, fenced or not; otherwise None."""
    fenced = _FENCED.fullmatch(text)
    body = (fenced[1] if fenced else text).strip()
    try:
        return parse(body) if body.startswith(("{", "[")) else None
    except NotJSON:
        return None


def read_bare_calls(value: Any, is_tool: Callable[[str], bool]) -> list[ToolCall]:
    """With no tag, JSON is a call only if it names a real tool and gives arguments."""
    calls = _as_calls(value, bare=True)
    return calls if all(is_tool(call.name) for call in calls) else []


def _as_calls(value: Any, *, bare: bool = False) -> list[ToolCall]:
    calls = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict) and isinstance(item.get("function"), dict):
            item = item["function"]
        if not isinstance(item, dict):
            return []
        name = next((key for key in _NAMES if isinstance(item.get(key), str)), None)
        arguments = next((key for key in _ARGUMENTS if key in item), None)
        others = {
            key: item[key] for key in item.keys() - {name, arguments, "type", "id", "thought"}
        }
        if name is None or (bare and (arguments is None or others)):
            return []
        calls.append(ToolCall(item[name], item[arguments] if arguments else others))
    return calls
