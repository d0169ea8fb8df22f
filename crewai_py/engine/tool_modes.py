"""Tool modes spell one history in several ways: natively, as ReAct, or as in `json_mode.py`.

The history holds calls and results as structured messages. A mode writes them the way its model can
read, and reads a reply back into a `NextAction`, so the loop can change mode midway.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from crewai_py._util.json import as_json
from crewai_py._util.text import render
from crewai_py.engine.history import joined
from crewai_py.engine.parsers import (
    Answer,
    AskAgain,
    IsTool,
    NextAction,
    UseTools,
    example_input,
    without_thinking,
)
from crewai_py.engine.prompts import Prompts
from crewai_py.llm.messages import Message, Reply, Request, ToolSpec

if TYPE_CHECKING:
    from crewai_py.engine.streaming import Live

_SIGNS_OF_A_CALL = frozenset("{[<(:：")
"""Every form of a call in text has one of them."""
_PLAIN_SCHEMAS = [{"type": kind} for kind in ("string", "integer", "number", "boolean")]


class ToolMode(Protocol):
    restates_work: bool

    def write(self, request: Request) -> Request: ...

    def live(self) -> Live:
        """A reader for the reply to what was last written, while it streams."""

    def read(self, reply: Reply, is_tool: IsTool) -> NextAction: ...


class NativeMode:
    """Also serves an agent with no tools. It still reads calls that arrive as text."""

    restates_work = _expects_react = _is_held_to_schema = False

    def write(self, request: Request) -> Request:
        # Some servers stop calling tools when they are given a schema as well.
        if request.output_schema and request.tools and request.tool_choice == "auto":
            request = dataclasses.replace(request, output_schema=None)
        self._is_held_to_schema = request.output_schema is not None
        return request

    def live(self) -> Live:
        from crewai_py.engine.streaming import LiveText

        return LiveText(react=self._expects_react)

    def read(self, reply: Reply, is_tool: IsTool) -> NextAction:
        cut_off = reply.finish_reason == "length"
        text = self._text_of(reply)
        if reply.tool_calls:
            action: NextAction = UseTools(reply.tool_calls, (text or "").strip())
        elif text is None or not text.strip():
            return AskAgain("cut_off" if cut_off or text is None else "empty")
        else:
            action = self._read_text(text.strip(), is_tool)
        if cut_off and isinstance(action, UseTools):
            last = action.calls[-1].arguments
            # Only a whole object shows that the arguments were finished.
            return action if last and isinstance(last, dict) else AskAgain("cut_off")
        return Answer(action.text, cut_off) if cut_off and isinstance(action, Answer) else action

    def _text_of(self, reply: Reply) -> str | None:
        if self._is_held_to_schema and reply.finish_reason == "stop" and not reply.text.strip():
            # A server may hold the thinking to the schema, and the reply then ends with that.
            return reply.reasoning if reply.reasoning.lstrip().startswith(("{", "[")) else ""
        return without_thinking(reply.text)

    def _read_text(self, text: str, is_tool: IsTool) -> NextAction:
        if _SIGNS_OF_A_CALL.isdisjoint(text):
            return Answer(text)
        from crewai_py.engine.text_calls import read_text

        return read_text(text, is_tool, expects_react=self._expects_react)


class ReactMode(NativeMode):
    _expects_react = True

    def __init__(self, prompts: Prompts) -> None:
        self._prompts = prompts
        self._stop: tuple[str, ...] = ()

    def write(self, request: Request) -> Request:
        request = super().write(request)
        messages = [self._as_text(message) for message in request.messages]
        offered = request.tools if request.tool_choice == "auto" else ()
        if offered:
            first_turn = not any(message.answers for message in request.messages)
            messages = self._with_manual(messages, offered, first_turn)
        stop = self._stop if offered else ()
        return dataclasses.replace(
            request, messages=joined(messages), tools=(), tool_choice="auto", stop=stop
        )

    def read(self, reply: Reply, is_tool: IsTool) -> NextAction:
        action = super().read(reply, is_tool)
        # A stop sequence would also cut, unseen, an answer that has such a line. So only a model
        # that has wasted tokens on an invented observation gets one.
        if isinstance(action, UseTools) and "\nObservation:" in reply.text:
            self._stop = ("\nObservation:",)
        return action

    def _with_manual(
        self, messages: list[Message], tools: Sequence[ToolSpec], first_turn: bool
    ) -> list[Message]:
        manual = render(self._prompts.react, tools="\n\n".join(map(self._entry, tools)))
        given = [messages.pop(0).content] if messages[0].role == "system" else []
        if first_turn and (reminder := render(self._prompts.react_reminder)):
            messages.append(Message("user", reminder))
        return [Message("system", "\n\n".join([*given, manual])), *messages]

    def _entry(self, tool: ToolSpec) -> str:
        values = {"name": tool.name, "description": tool.description}
        entry = render(self._prompts.react_tool, **values, example=example_input(tool)).strip()
        properties = tool.parameters.get("properties", {})
        plain = all(each in _PLAIN_SCHEMAS for each in properties.values())
        if plain and len(properties) == len(tool.parameters.get("required", ())):
            return entry
        return f"{entry}\n{render(self._prompts.react_schema, schema=as_json(tool.parameters))}"

    def _as_text(self, message: Message) -> Message:
        if message.role == "tool":
            return Message("user", render(self._prompts.observation, result=message.content))
        if not message.tool_calls:
            return message
        # Written afresh, so that the model sees the right form whatever form it used.
        lines = [
            f"Action: {call.name}\nAction Input: {as_json(call.arguments)}"
            for call in message.tool_calls
        ]
        return Message("assistant", "\n".join([message.content, *lines]).strip())
