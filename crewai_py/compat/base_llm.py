"""CrewAI's `BaseLLM`, with what it offers to a project's own model class."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import datetime
import functools
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from crewai_py._util.threads import fork_safe_lock, in_thread
from crewai_py.compat import events, streaming
from crewai_py.compat.interception import LLMCallHookContext, Point, dispatch
from crewai_py.compat.keywords import Extensible, take_defaults
from crewai_py.compat.model_calls import ModelCall, current_call
from crewai_py.compat.outputs import UsageMetrics
from crewai_py.errors import ConfigError, ModelError, log_error, message_of
from crewai_py.llm.base import CHARACTERS_PER_TOKEN, Prompt, as_messages, estimate_tokens
from crewai_py.llm.dicts import to_dicts
from crewai_py.outputs import Usage
from crewai_py.run.calling import running_step
from crewai_py.run.step import LOGGER

T = TypeVar("T")
U = TypeVar("U")

_USAGE_NAMES = (
    ("prompt_tokens", "prompt_token_count", "input_tokens"),
    ("completion_tokens", "candidates_token_count", "output_tokens"),
    ("cached_tokens", "cached_prompt_tokens", "cache_read_input_tokens"),
    ("reasoning_tokens",),
)
"""For each of the first fields of `Usage`, what providers call it."""
_counting = fork_safe_lock()
_in_hook = contextvars.ContextVar("crewai_py.in_model_hook", default=False)


class BaseLLM(Extensible):
    """Subclass it and write `call(messages)`, which returns text.

    `call` also gets those of `tools`, `from_task`, `from_agent` and `response_model` that it takes.
    If `supports_function_calling()` is true, it may return a list of tool calls.
    """

    model: str = ""
    provider: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    stream: bool | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    n: int | None = None
    base_url: str | None = None
    api_key: str | None = None
    stop: Sequence[str] = ()
    additional_params: Mapping[str, Any] = {}
    is_litellm = False
    _usage_so_far = Usage()

    def __init__(self, model: str = "", temperature: float | None = None, **settings: Any) -> None:
        take_defaults(self)
        self.model = model or self.model
        self.temperature = self.temperature if temperature is None else temperature
        self.stop = self.stop
        extra = {n: v for n, v in settings.items() if not hasattr(self, n)}
        for name, value in settings.items():
            setattr(self, name, value)
        self.additional_params = {**self.additional_params, **extra}
        if "provider" not in settings and type(self).provider is None:
            self.provider = self.model.partition("/")[0] if "/" in self.model else "openai"
        self.model_post_init(None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("stop", "stop_sequences"):
            name, value = "stop", [value] if isinstance(value, str) else list(value or ())
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(model={self.model!r})"

    @property
    def stop_sequences(self) -> Sequence[str]:
        return self.stop

    def call(self, messages: Prompt, *args: Any, **keywords: Any) -> Any:
        raise ConfigError(f"{type(self).__name__} must define `call(self, messages)`.")

    async def acall(self, messages: Prompt, *args: Any, **keywords: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define `acall`. Use call().")

    def stream_events(self, *args: Any, **keywords: Any) -> Any:
        """A `call` as a `StreamSession` of frames."""

        async def call() -> Any:
            model = streaming.streaming_model(self)
            return await in_thread(functools.partial(model.call, *args, **keywords))

        return streaming.StreamSession.of(call)

    def supports_stop_words(self) -> bool:
        return True

    def supports_multimodal(self) -> bool:
        return False

    def get_context_window_size(self) -> int:
        return 4096

    def get_input_tokens_count(self, messages: Prompt, *_: Any, **__: Any) -> int:
        """An estimate, which is rounded up."""
        text = "".join(each.content for each in as_messages(messages))
        return estimate_tokens(text + " " * (CHARACTERS_PER_TOKEN - 1))

    def is_context_window_overflowing_threshold(self, messages: Prompt, *_: Any, **__: Any) -> bool:
        return self.get_input_tokens_count(messages) > self.get_context_window_size()

    def get_token_usage_summary(self) -> UsageMetrics:
        """Of all its calls so far."""
        return UsageMetrics.of(self._usage_so_far)

    def to_config_dict(self) -> dict[str, Any]:
        """The keywords for an `LLM` like it, less the key."""
        name = self.model if "/" in self.model else f"{self.provider}/{self.model}"
        settings = {"temperature": self.temperature, "base_url": self.base_url, "stop": self.stop}
        return {"model": name} | {n: v for n, v in settings.items() if v not in (None, [], ())}

    def _count_usage(self, usage: Usage) -> None:
        with _counting:
            self._usage_so_far += dataclasses.replace(usage, successful_requests=1)
            if call := current_call.get():
                call.usage += usage

    # For a subclass's `call`. What the run does for an agent's call is not done again.

    def _track_token_usage_internal(self, usage_data: Mapping[str, Any]) -> None:
        counts = [next(filter(None, map(usage_data.get, names)), 0) for names in _USAGE_NAMES]
        self._count_usage(Usage(*counts))

    def _format_messages(self, messages: Prompt, **_: Any) -> list[dict[str, Any]]:
        if isinstance(messages, str):
            return [{"role": "user", "content": messages}]
        return [dict(x) if isinstance(x, Mapping) else to_dicts([x])[0] for x in messages]

    def _apply_stop_words(self, content: str) -> str:
        found = re.search("|".join(map(re.escape, self.stop)), content) if self.stop else None
        return content[: found.start()].strip() if found else content

    def _invoke_before_llm_call_hooks(self, messages: Any, from_agent: Any = None) -> bool:
        before_direct_call(messages, self, from_agent)
        return True

    def _invoke_after_llm_call_hooks(
        self, messages: Any, response: Any, from_agent: Any = None
    ) -> Any:
        if not isinstance(response, str):
            return response
        context = LLMCallHookContext(None, response, messages, self, from_agent)
        _dispatch_once(Point.POST_MODEL_CALL, context)
        return context.response

    def _emit_call_started_event(self, messages: Any, **fields: Any) -> None:
        self._emit_once(events.LLMCallStartedEvent, messages=messages, **fields)

    def _emit_call_completed_event(
        self, response: Any, call_type: Any = None, **fields: Any
    ) -> None:
        self._emit_once(
            events.LLMCallCompletedEvent, response=response, call_type=call_type, **fields
        )

    def _emit_call_failed_event(self, error: str, **fields: Any) -> None:
        self._emit_once(events.LLMCallFailedEvent, error=error, **fields)

    def _emit_stream_chunk_event(self, chunk: str, **fields: Any) -> None:
        if call := current_call.get():
            call.send(events.LLMStreamChunkEvent, chunk=chunk, **fields)
        self._emit_once(events.LLMStreamChunkEvent, chunk=chunk, **fields)

    def _emit_once(self, kind: type[events.BaseEvent], **fields: Any) -> None:
        if not current_call.get():
            ModelCall(self, self.model, {"call_id": _call_id.get()}).send(kind, **fields)

    def _handle_tool_execution(
        self,
        function_name: str,
        function_args: dict[str, Any],
        available_functions: Mapping[str, Any],
        from_task: Any = None,
        from_agent: Any = None,
    ) -> str | None:
        """The function's result as text. None if there is no such function, or if it raises."""
        if function_name not in available_functions:
            LOGGER.warning("The model called %r, which is not available.", function_name[:100])
            return None
        emit, start = events.crewai_event_bus.emit, datetime.datetime.now()
        call = {"tool_name": function_name, "tool_args": function_args}
        call |= {"from_task": from_task, "from_agent": from_agent}
        emit(self, events.ToolUsageStartedEvent(**call))
        try:
            result = available_functions[function_name](**function_args)
        except Exception as error:
            log_error(LOGGER, f"The function {function_name!r} raised.", error)
            emit(self, events.ToolUsageErrorEvent(**call, error=message_of(error)))
            return None
        times = {"started_at": start, "finished_at": datetime.datetime.now()}
        emit(self, events.ToolUsageFinishedEvent(**call, **times, output=result))
        return str(result)


def before_direct_call(messages: list[Any], llm: Any, agent: Any = None) -> None:
    """Call the hooks, which may edit `messages` in place."""
    context = LLMCallHookContext(messages=messages, llm=llm, agent=agent)
    _dispatch_once(Point.PRE_MODEL_CALL, context)
    if isinstance(context.messages, list) and context.messages is not messages:
        messages[:] = context.messages


def _dispatch_once(point: Point, context: LLMCallHookContext) -> None:
    """Not within an agent's call, which has passed the hooks; nor for a hook's own call."""
    if _in_hook.get() or ((step := running_step()) and step.kind == "llm_call"):
        return
    token = _in_hook.set(True)
    try:
        dispatch(point, context)
    finally:
        _in_hook.reset(token)


_call_id = contextvars.ContextVar("crewai_py.call_id", default="")


@contextlib.contextmanager
def llm_call_context() -> Iterator[str]:
    """The events that a model class sends within it have one `call_id`."""
    token = _call_id.set(str(uuid.uuid4()))
    try:
        yield _call_id.get()
    finally:
        _call_id.reset(token)


class BaseInterceptor(Generic[T, U]):
    """For `LLM(interceptor=)`, which warns that it has no effect: our clients do not use httpx."""


class LLMContextLengthExceededError(ModelError):
    """For a model class of your own to raise: the history is then cut, and the call repeated."""

    def __init__(self, message: str = "The prompt is too long.") -> None:
        super().__init__(message, reason="overflow")

    def _is_context_limit_error(self, message: str) -> bool:
        signs = (
            "context length",
            "context_length",
            "context window",
            "too many tokens",
            "too long",
        )
        return any(sign in message.lower() for sign in signs)
