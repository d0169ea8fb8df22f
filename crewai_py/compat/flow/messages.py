"""The messages that a flow keeps in its state, and the functions that add and read them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from crewai_py.compat.errors import ConfigValueError
from crewai_py.compat.flow.state import FlowState, fields_of
from crewai_py.flow.containers import is_model

Message = dict[str, Any]


class _Record:
    """A dataclass, so that a journal can store it with or without pydantic."""

    def model_dump(self, *, exclude_none: bool = False, **_: Any) -> dict[str, Any]:
        return {n: v for n, v in vars(self).items() if v is not None or not exclude_none}


@dataclass
class ConversationMessage(_Record):
    role: str
    content: Any
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    files: dict[str, Any] | None = None
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class AgentMessage(_Record):
    role: str = "assistant"
    content: Any
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass
class ConversationEvent(_Record):
    type: str
    payload: dict[str, Any] = field(default_factory=dict)
    agent_name: str | None = None
    visibility: str = "private"


class ChatState(FlowState):
    """For a flow that keeps its messages itself, as dicts."""

    messages: list[dict[str, Any]] = field(default_factory=list)
    last_user_message: str | None = None
    last_intent: str | None = None
    session_ready: bool = False


class ConversationState(FlowState):
    messages: list[ConversationMessage] = field(default_factory=list)
    current_user_message: str | None = None
    last_user_message: str | None = None
    last_intent: str | None = None
    ended: bool = False
    events: list[ConversationEvent] = field(default_factory=list)
    agent_threads: dict[str, list[AgentMessage]] = field(default_factory=dict)
    session_ready: bool = False


class ConversationalInputs(TypedDict, total=False):
    id: str
    user_message: str | Message
    last_intent: str


def append_message(flow: Any, role: str, content: Any, **extra: Any) -> None:
    message = {"role": role, "content": content, **extra}
    is_typed = isinstance(flow.state, ConversationState)
    get_conversation_messages(flow).append(ConversationMessage(**message) if is_typed else message)


def get_conversation_messages(flow: Any) -> list[Any]:
    """The state's own list; or if it has none, one that the flow keeps."""
    messages = fields_of(flow.state).get("messages")
    if not isinstance(messages, list):
        messages = vars(flow).setdefault("_conversation_messages", [])
    return messages


def set_state_field(flow: Any, name: str, value: Any) -> None:
    if isinstance(flow.state, dict) or name in vars(flow.state):
        fields_of(flow.state)[name] = value


def message_to_llm_dict(message: Any) -> Message:
    if isinstance(message, str):
        return {"role": "user", "content": message}
    data = message if isinstance(message, dict) else message.model_dump(exclude_none=True)
    return {name: value for name, value in data.items() if name != "metadata"}


def message_text(message: Any) -> str:
    return str(message.get("content", message) if isinstance(message, dict) else message)


def text_of(result: Any) -> str:
    if is_model(type(result)) and not hasattr(result, "raw"):
        return str(result.model_dump_json())
    return str(getattr(result, "raw", result))


def revive(state: Any) -> None:
    """With no pydantic to validate it, a state that was loaded holds its records as dicts."""

    def revived(kind: type, items: list[Any]) -> list[Any]:
        return [each if dataclasses.is_dataclass(each) else kind(**each) for each in items]

    state.messages = revived(ConversationMessage, state.messages)
    state.events = revived(ConversationEvent, state.events)
    state.agent_threads = {n: revived(AgentMessage, v) for n, v in state.agent_threads.items()}


# For a project that takes turns itself


@dataclass
class ConversationalConfig:
    default_intents: Sequence[str] | None = None
    intent_llm: Any = None
    interactive_prompt: str = "You: "
    interactive_timeout: float | None = None
    exit_commands: Sequence[str] = ("exit", "quit")
    defer_trace_finalization: bool = True


def get_conversational_config(flow: Any) -> Any:
    return flow.conversational_config


def normalize_kickoff_inputs(
    inputs: Mapping[str, Any] | None, *, user_message: Any = None, session_id: str | None = None
) -> dict[str, Any] | None:
    named = {"id": session_id, "user_message": user_message}
    given = {name: value for name, value in named.items() if value is not None}
    return {**(inputs or {}), **given} if given or inputs is not None else None


def receive_user_message(flow: Any, text: str, **options: Any) -> Any:
    return flow.receive_user_message(text, **options)


def prepare_conversational_turn(
    flow: Any,
    *,
    user_message: Any = None,
    intents: Sequence[str] | None = None,
    intent_llm: Any = None,
    config: ConversationalConfig | None = None,
) -> None:
    """Add the message, by default the state's `user_message`, and classify it afresh."""
    text = message_text(user_message or fields_of(flow.state).get("user_message") or "")
    if text.strip():
        set_state_field(flow, "last_intent", None)
        take_message(flow, text, intents, intent_llm, config or ConversationalConfig())


def take_message(flow: Any, text: str, intents: Any, llm: Any, config: Any) -> None:
    intents, llm = intents or config.default_intents, llm or config.intent_llm
    if intents and llm is None:
        raise ConfigValueError("intent_llm is required, to tell which of the intents is meant.")
    flow.receive_user_message(text, outcomes=intents, llm=llm)


def input_history_to_messages(entries: Sequence[Mapping[str, Any]]) -> list[Message]:
    roles = {"message": "assistant", "response": "user"}
    return [
        {"role": role, "content": str(entry[key])}
        for entry in entries
        for key, role in roles.items()
        if entry.get(key)
    ]
