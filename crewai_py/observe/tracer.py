"""Turns a run's events into OpenTelemetry spans, and records them with an app's own tracer.

A step's first and last events come from the coroutine that does its work, and all that it starts
inherits that coroutine's context variables. So the open spans are a stack in one such variable:
parallel work and nested runs find their parents there, and no table can outlive a run.
"""

from __future__ import annotations

import contextlib
import contextvars
import importlib
import json
import os
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from crewai_py._util.checks import expect, expect_flag, strict_keywords
from crewai_py._util.json import Json
from crewai_py._util.trace_context import SpanContext, callers_span, current_span
from crewai_py.errors import ConfigError
from crewai_py.llm.messages import Message, ToolCall
from crewai_py.net.client import USER_AGENT
from crewai_py.outputs import Usage
from crewai_py.run.events import Event
from crewai_py.run.listeners import BuiltinListener
from crewai_py.run.step import LOGGER, Step

SCOPE = dict(zip(("name", "version"), USER_AGENT.split("/"), strict=True))
"""OpenTelemetry's instrumentation scope: this library and its version."""

_Attributes = dict[str, Any]

_MAX_EVENTS = 128
_MAX_TEXT = 32_000
_MAX_HISTORY = 256_000
_CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_ENDINGS = ("_completed", "_failed", "_paused", "_skipped")
_SPAN_EVENTS = {
    "warning",
    "task_skipped",
    "tool_refused",
    "tool_cached",
    "structured_repair",
    "guardrail_blocked",
}
_OPERATIONS = {
    **dict.fromkeys(("kickoff", "flow", "batch"), "invoke_workflow"),
    **dict.fromkeys(("task", "delegation", "handoff", "plan"), "invoke_agent"),
    "llm_call": "chat",
    "tool": "execute_tool",
}
_NAMED_BY = {
    "invoke_workflow": "gen_ai.workflow.name",
    "invoke_agent": "gen_ai.agent.name",
    "chat": "gen_ai.request.model",
    "execute_tool": "gen_ai.tool.name",
}
_STANDARD_NAMES = {
    "answered_by": "gen_ai.response.model",
    "call_id": "gen_ai.tool.call.id",
    "mcp_method": "mcp.method.name",
}
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}


class Tracer(BuiltinListener):
    """A listener that opens and closes a span around each step. A subclass records them."""

    def __init__(self, capture_content: bool | None) -> None:
        where = f"{type(self).__name__}(capture_content=)"
        expect_flag(capture_content, where, optional=True)
        if capture_content is None:
            asked = os.environ.get(_CONTENT_VARIABLE, "").strip().lower()
            capture_content = asked in ("true", "span_only", "span_and_event")
        self.wants_content = capture_content
        self._has_failed = False
        self._relayed: dict[str, dict[str, contextvars.Context]] = {}

    @abstractmethod
    def _recording(
        self, span: OTelSpan, parent: SpanContext | None, remote: bool
    ) -> contextlib.AbstractContextManager[SpanContext | None]:
        """Entered as the step starts, and left once `span` is complete."""

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __call__(self, event: Event) -> None:
        """Take an event that other code passes on. Its step's context is gone: make up one."""
        steps, key = self._relayed.setdefault(event.run_id, {}), event.step
        while key and key not in steps:
            key = key.rpartition("/")[0]
        context = steps[key] if key in steps else contextvars.copy_context()
        if event.type.endswith("_started"):
            context = steps[event.step] = context.copy()
        elif event.type.endswith(_ENDINGS):
            steps.pop(event.step, None)
        context.run(self._hear, event)
        if not steps or (event.type.endswith(_ENDINGS) and not event.step):
            self._relayed.pop(event.run_id, None)

    def _hear(self, event: Event, step: Step | None = None) -> None:
        if event.type.startswith("wave_"):
            return
        with self._logging_errors():
            if event.type.endswith("_started"):
                self._start(event)
            elif event.type.endswith(_ENDINGS) and _end_spans(event):
                return
            elif event.type in _SPAN_EVENTS and (outer := self._innermost()):
                outer.span.note(event)

    def _innermost(self) -> _OpenSpan | None:
        return next((each for each in reversed(_stack.get()) if each.tracer is self), None)

    def _start(self, event: Event) -> None:
        outer, caller = self._innermost(), callers_span.get()
        remote = caller is not None and not (outer and outer.caller is caller)
        parent = outer.context if outer and not remote else caller
        span, closing = OTelSpan.starting(event), contextlib.ExitStack()
        context = closing.enter_context(self._recording(span, parent, remote))
        opened = _OpenSpan(self, (event.run_id, event.step), span, context, caller, closing)
        closing.callback(current_span.reset, current_span.set(context))
        closing.callback(_stack.reset, _stack.set((*_stack.get(), opened)))

    @contextlib.contextmanager
    def _logging_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            if not self._has_failed:
                LOGGER.exception(
                    "%s could not record a span; the run goes on.", type(self).__name__
                )
            self._has_failed = True


@dataclass(frozen=True, slots=True)
class _OpenSpan:
    tracer: Tracer
    step: tuple[str, str]
    span: OTelSpan
    context: SpanContext | None
    caller: SpanContext | None
    closing: contextlib.ExitStack


_stack = contextvars.ContextVar[tuple[_OpenSpan, ...]]("crewai_py.open_spans", default=())


def _end_spans(event: Event) -> bool:
    """Close the step's spans, innermost first, for every tracer: they share the variables."""
    stack = _stack.get()
    step = event.run_id, event.step
    first = next((index for index, each in enumerate(stack) if each.step == step), len(stack))
    for each in reversed(stack[first:]):
        with each.tracer._logging_errors(), each.closing:
            each.span.finish(event, each.tracer.wants_content)
    return first < len(stack)


@strict_keywords
class OTelBridge(Tracer):
    """A listener for `on_event=`. A run's spans nest in the app's, and its tools' in the run's.

    `tracer` is an `opentelemetry.trace.Tracer`; by default, the global provider gives one.
    """

    def __init__(self, tracer: Any = None, *, capture_content: bool | None = None) -> None:
        super().__init__(capture_content)
        ok = tracer is None or hasattr(tracer, "start_span")
        expect(ok, "OTelBridge(tracer=)", 'a tracer, from provider.get_tracer("name")', tracer)
        try:
            self._api = importlib.import_module("opentelemetry.trace")
        except ImportError:
            raise ConfigError(
                "OTelBridge is for an app that has OpenTelemetry, and this one cannot import it. "
                "Install opentelemetry-sdk, or use OTLPExporter, which needs nothing."
            ) from None
        self._tracer = tracer or self._api.get_tracer(SCOPE["name"], SCOPE["version"])

    @contextlib.contextmanager
    def _recording(
        self, span: OTelSpan, parent: SpanContext | None, remote: bool
    ) -> Iterator[SpanContext | None]:
        api = self._api
        theirs = self._tracer.start_span(
            span.name,
            context=self._parent_context(parent) if parent and remote else None,
            kind=api.SpanKind.CLIENT if span.is_client else api.SpanKind.INTERNAL,
            attributes=span.attributes,
            start_time=span.start,
        )
        try:
            with api.use_span(theirs, record_exception=False, set_status_on_exception=False):
                yield _context_of(theirs)
            theirs.set_attributes(span.attributes)
            for name, time, details in span.events:
                theirs.add_event(name, details, time)
            if span.error:
                theirs.set_status(api.Status(api.StatusCode.ERROR, span.error))
        finally:
            theirs.end(span.end)

    def _parent_context(self, caller: SpanContext) -> Any:
        """None, which means the current span, if the app has joined the caller's trace itself."""
        api, current = self._api, _context_of(self._api.get_current_span())
        if current and current.trace_id == caller.trace_id:
            return None
        context = api.SpanContext(
            int(caller.trace_id, 16),
            int(caller.span_id, 16),
            is_remote=True,
            trace_flags=api.TraceFlags(caller.sampled),
            trace_state=api.TraceState.from_header([caller.state]),
        )
        return api.set_span_in_context(api.NonRecordingSpan(context))


def _context_of(span: Any) -> SpanContext | None:
    """None if the app has not set up an SDK."""
    context = span.get_span_context()
    if not context.is_valid:
        return None
    ids = f"{context.trace_id:032x}", f"{context.span_id:016x}"
    return SpanContext(*ids, context.trace_flags.sampled, context.trace_state.to_header())


# What a span holds


@dataclass(slots=True)
class OTelSpan:
    """A step as OpenTelemetry's GenAI conventions describe it. Times are in epoch nanoseconds."""

    name: str
    is_client: bool
    attributes: _Attributes
    start: int
    end: int = 0
    events: list[tuple[str, int, _Attributes]] = field(default_factory=list)
    error: str = ""
    """Why it failed, if it did."""

    @classmethod
    def starting(cls, event: Event) -> OTelSpan:
        kind, remote = event.type.removesuffix("_started"), bool(event.attrs.get("remote"))
        operation = "invoke_agent" if remote else _OPERATIONS.get(kind)
        name = event.agent if operation == "invoke_agent" else event.name
        attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.agent.name": event.agent,
            "gen_ai.conversation.id": event.run_id,  # Joins the traces of a run that is resumed.
            "gen_ai.tool.type": "function" if operation == "execute_tool" else None,
            "crewai_py.kind": kind,
            "crewai_py.run_id": event.run_id,
            "crewai_py.step": event.step,
            "crewai_py.task": event.task,
        }
        if operation:
            attributes[_NAMED_BY[operation]] = name
        title = f"{operation or kind} {name}".strip()
        is_client = remote or operation == "chat"
        return cls(title, is_client, _without_blanks(attributes), _nanoseconds(event))

    def note(self, event: Event) -> None:
        if not self.end and len(self.events) < _MAX_EVENTS:
            details = {"name": event.name, "task": event.task, "text": event.text}
            self.events.append((event.type, _nanoseconds(event), _without_blanks(details)))

    def finish(self, event: Event, with_content: bool) -> None:
        self.end = max(self.start, _nanoseconds(event))
        attrs, content = dict(event.attrs), event.content if with_content else None
        if self.is_client:
            provider = attrs.pop("provider", "a2a" if attrs.get("remote") else "custom")
            self.attributes["gen_ai.provider.name"] = _PROVIDERS.get(provider, provider)
        if reason := attrs.pop("finish_reason", None):
            self.attributes["gen_ai.response.finish_reasons"] = [reason]
        more = {_STANDARD_NAMES.get(key, f"crewai_py.{key}"): each for key, each in attrs.items()}
        more["crewai_py.replayed"] = event.replayed or None
        more["crewai_py.paused"] = event.type.endswith("_paused") or None
        if event.type.endswith("_failed"):
            self.error = more["error.type"] = event.error or "_OTHER"
            if content and content.get("error"):
                self.error = _clipped(str(content["error"]))
        # Only where they were spent: back ends add up the tokens of every span.
        if event.usage and not event.replayed:
            more |= _tokens(event.usage)
        if content:
            more |= _content_attributes(self.attributes["crewai_py.kind"], content, reason)
        self.attributes |= _without_blanks(more)


def _tokens(usage: Usage) -> _Attributes:
    return {
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_prompt_tokens or None,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens or None,
        "crewai_py.cost": usage.cost,
    }


def _without_blanks(given: Mapping[str, Any]) -> _Attributes:
    return {key: value for key, value in given.items() if value not in (None, "")}


def _nanoseconds(event: Event) -> int:
    return int(event.time * 1e9)


# Prompts, replies, arguments and results, for those who ask for them


def _content_attributes(
    kind: str, content: Mapping[str, Any], finish_reason: str | None
) -> dict[str, str]:
    if kind == "tool":
        return {
            "gen_ai.tool.call.arguments": _json(_within_limit(content.get("arguments"))),
            "gen_ai.tool.call.result": _clipped(content.get("output", "")),
        }
    asked = content.get("description") or content.get("request")
    messages = content.get("messages")
    if asked and not messages:
        messages = [Message("user", asked)]
    found = {"gen_ai.input.messages": _history(messages)} if messages else {}
    said = content.get("text") or content.get("answer") or content.get("output") or ""
    if said or content.get("tool_calls"):
        text = said if isinstance(said, str) else _json(said)
        reply = _message(Message("assistant", text, tool_calls=content.get("tool_calls", ())))
        reply["finish_reason"] = finish_reason or "stop"
        found["gen_ai.output.messages"] = _json([reply])
    return found


def _history(messages: Sequence[Message]) -> str:
    """The newest messages that fit. The spans of earlier calls have the older ones."""
    kept, room = list[str](), _MAX_HISTORY
    for message in reversed(messages):
        text = _json(_message(message))
        if (room := room - len(text)) < 0 and kept:
            break
        kept.append(text)
    return f"[{', '.join(reversed(kept))}]"


def _message(message: Message) -> Json:
    text = _clipped(message.content)
    parts: list[Json] = [{"type": "text", "content": text}] if text else []
    if message.answers:
        parts = [{"type": "tool_call_response", "id": message.answers.id, "response": text}]
    parts += [{"type": "image"} for _ in message.images]
    parts += [{"type": "document"} for _ in message.documents]
    return {"role": message.role, "parts": [*parts, *map(_call, message.tool_calls)]}


def _call(call: ToolCall) -> Json:
    arguments = _within_limit(call.arguments)
    return {"type": "tool_call", "id": call.id, "name": call.name, "arguments": arguments}


def _within_limit(value: Any) -> Any:
    """Too long a value becomes text, so that the JSON around it stays valid."""
    return value if len(text := _json(value)) <= _MAX_TEXT else _clipped(text)


def _clipped(text: str) -> str:
    if len(text) <= _MAX_TEXT:
        return text
    return f"{text[:_MAX_TEXT]}[{len(text) - _MAX_TEXT:,} more characters]"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
