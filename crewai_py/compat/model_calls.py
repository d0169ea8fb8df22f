"""What surrounds each call of a project's model: retries, events on the bus, and its usage."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import json
import uuid
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from crewai_py import llm as core
from crewai_py.compat import events
from crewai_py.compat.outputs import UsageMetrics
from crewai_py.errors import CrewError, message_of
from crewai_py.llm.dicts import as_dict
from crewai_py.outputs import Usage
from crewai_py.run.blocking import waiting_caller
from crewai_py.run.calling import running_step
from crewai_py.schema import Shape

_TRANSIENT = ("server", "unreachable", "timeout", "rate_limit")
_REPORTED = ("temperature", "top_p", "max_tokens", "stream", "seed", "n", "stop_sequences")

current_call: contextvars.ContextVar[ModelCall | None] = contextvars.ContextVar(
    "crewai_py.model_call", default=None
)
"""Within a project's own `call` method, the call that it serves. It may ask other models."""


class ModelCall:
    """`who` has the fields that say which task and agent ask."""

    def __init__(self, llm: Any, model: str, who: Mapping[str, Any]) -> None:
        self.llm, self.who = llm, who
        self.usage = Usage()
        """What a project's own `call` has reported so far."""
        self._fields = {"model": model, "call_id": str(uuid.uuid4()), **who}
        self._messages: list[dict[str, Any]] = []

    def send(self, kind: type[events.BaseEvent], **fields: Any) -> None:
        if not events.crewai_event_bus.is_heard():
            return
        event = kind(**self._fields | fields)

        def emit() -> None:
            events.crewai_event_bus.emit(self.llm, event)

        caller = None
        with contextlib.suppress(RuntimeError):  # A project's `call` is on no event loop.
            caller = waiting_caller()
        if caller:  # Its thread hears the run's other events, and so hears all in order.
            caller.submit(emit)
        else:
            emit()

    @contextlib.contextmanager
    def running(self, request: core.Request) -> Iterator[None]:
        if events.crewai_event_bus.is_heard():
            settings = {name: getattr(self.llm, name, None) for name in _REPORTED}
            self._messages, tools = [*map(as_dict, request.messages)], tool_dicts(request)
            self.send(events.LLMCallStartedEvent, messages=self._messages, tools=tools, **settings)
        token = current_call.set(self)
        try:
            yield
        except Exception as error:
            self.send(events.LLMCallFailedEvent, error=message_of(error))
            raise
        finally:
            current_call.reset(token)

    def report(self, reply: core.Reply) -> None:
        calls = call_objects(reply)
        self.send(
            events.LLMCallCompletedEvent,
            messages=self._messages,
            response=calls or reply.text,
            call_type=events.LLMCallType("tool_call" if calls else "llm_call"),
            usage=UsageMetrics.of(reply.usage).model_dump(),
            finish_reason=reply.finish_reason,
        )

    def streamed(self, request: core.Request) -> core.Request:
        """For a model with `stream=True`, whose reply goes to the bus piece by piece."""

        async def hear(delta: core.Delta) -> None:
            if delta.kind == "text":
                kind = events.LLMCallType.LLM_CALL
                self.send(events.LLMStreamChunkEvent, chunk=delta.text, call_type=kind)
            elif delta.kind == "reasoning":
                self.send(events.LLMThinkingChunkEvent, chunk=delta.text)

        step = running_step()
        if request.listener or (request.agent and step and step.context.queue):
            return request  # A streamed run passes its agents' words on, once they are checked.
        streams = getattr(self.llm, "stream", None) is True
        return dataclasses.replace(request, listener=hear) if streams else request


class ProjectModel(core.BaseLLM):
    """The core's `model` for the project's `source`, with the agent's `max_retry_limit`.

    `who` gives the task and the agent of a request, as an event's fields.
    """

    def __init__(
        self,
        model: core.BaseLLM,
        source: Any,
        retries: int,
        who: Callable[[core.Request], Mapping[str, Any]],
    ) -> None:
        self._model, self._source, self._retries, self._who = model, source, retries, who
        self.model, self.native_tools = model.model, model.native_tools
        self.context_window, self.takes_documents = model.context_window, model.takes_documents
        self.price, self.reports_cost = model.price, model.reports_cost
        self.models = getattr(model, "models", ())
        """Those of a `FallbackLLM`, whose prices a limit checks."""

    def check(self) -> None:
        self._model.check()

    async def suggest_tool_mode(self) -> str:
        return await self._model.suggest_tool_mode()

    async def complete(self, request: core.Request) -> core.Reply:
        wanted = getattr(self._source, "response_format", None)
        # With `stop`, tools are called in text, which a schema would rule out.
        if isinstance(wanted, type) and not (request.output_schema or request.stop):
            request = dataclasses.replace(request, output_schema=Shape(wanted).schema)
        for _ in range(self._retries):
            try:
                return await self._attempt(request)
            except Exception as error:
                if isinstance(error, CrewError) and getattr(error, "reason", "") not in _TRANSIENT:
                    raise
            if request.listener:
                await request.listener(core.Delta("", "restart"))
        return await self._attempt(request)

    async def _attempt(self, request: core.Request) -> core.Reply:
        call = ModelCall(self._source, self.model, self._who(request))
        with call.running(request):
            reply = await self._model.complete(call.streamed(request))
            if isinstance(self._model, core.LLM) and hasattr(self._source, "_count_usage"):
                self._source._count_usage(reply.usage)
        call.report(reply)
        return reply


def tool_dicts(request: core.Request) -> list[dict[str, Any]] | None:
    """The tools that it offers, in OpenAI's form."""
    offered = request.tools if request.tool_choice == "auto" else ()
    return [{"type": "function", "function": dataclasses.asdict(t)} for t in offered] or None


def call_objects(reply: core.Reply) -> list[Any]:
    """Its tool calls, with the attributes that OpenAI's client gives them."""
    return [
        SimpleNamespace(id=call.id, type="function", function=_function_of(call))
        for call in reply.tool_calls
    ]


def _function_of(call: core.ToolCall) -> SimpleNamespace:
    given = call.arguments
    text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    return SimpleNamespace(name=call.name, arguments=text)
