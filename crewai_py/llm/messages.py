"""What goes to a model and what comes back, in no provider's format."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import field
from typing import Any, Literal

from crewai_py._frozen import frozen
from crewai_py.errors import ModelError
from crewai_py.llm.images import Image
from crewai_py.run.usage import Usage

Role = Literal["system", "user", "assistant", "tool"]
FinishReason = Literal["stop", "tool_calls", "length", "refusal", "other"]

Purpose = Literal["task", "delegation", "plan", "judge", "evaluate", "assign", "review"]


@frozen
class ToolCall:
    """A model's request to run a tool."""

    name: str
    arguments: Any = field(default_factory=dict)
    """Normally a dict. What is not valid JSON stays text, for the engine to repair or refuse."""
    id: str = ""
    """May be empty or repeated in a reply. The engine makes ids unique before it sends them."""


@frozen
class ToolSpec:
    """A tool as a model sees it. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: Mapping[str, Any]


@frozen
class Message:
    role: Role
    content: str = ""
    images: Sequence[Image] = ()
    tool_calls: Sequence[ToolCall] = ()
    """On an assistant message: the calls that it made."""
    answers: ToolCall | None = None
    """On a tool message: the call whose result this is."""
    failed: bool = False
    """On a tool message: `content` describes a failure."""
    provider_data: Mapping[str, Any] | None = None
    """On an assistant message: the reply's `provider_data`, unchanged."""


@frozen
class Delta:
    """A piece of a reply on its way. "restart" withdraws all before it: the call is retried."""

    text: str
    kind: Literal["text", "reasoning", "restart"] = "text"


@frozen
class Request:
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    tool_choice: Literal["auto", "none"] = "auto"
    """With "none" the model must answer; `tools` is still given, for formats that need it."""
    output_schema: Mapping[str, Any] | None = None
    """Hold the answer to this JSON Schema if the server can. The prompt states it as well."""
    stop: Sequence[str] = ()
    """Stop before any of these texts if the server can."""
    listener: Callable[[Delta], Awaitable[None]] | None = None
    """When set, stream: await it with each piece of the reply."""
    task: str = ""
    """The name of the task that asks. Like `agent` and `purpose`, it is never sent."""
    agent: str = ""
    purpose: Purpose = "task"

    @property
    def text(self) -> str:
        """All of the messages' text, for a test to look into."""
        return "\n\n".join(message.content for message in self.messages)


@frozen
class Reply:
    text: str = ""
    tool_calls: Sequence[ToolCall] = ()
    finish_reason: FinishReason = "stop"
    usage: Usage = field(default_factory=Usage)
    reasoning: str = ""
    """Thinking that the server gave apart from the text, or its words of refusal."""
    provider_data: Mapping[str, Any] | None = None
    """JSON that the same provider wants back on the next turn, such as signed thinking."""
    model: str = ""
    """Set by a model that hands the call to another: the `model` of the one that answered."""


def unless_refused(reply: Reply, model: str) -> Reply:
    if reply.finish_reason == "refusal":
        said = (reply.text or reply.reasoning)[:300] or "It gave no reason."
        raise ModelError(f"{model} refused to answer: {said}", reason="refusal")
    return reply
