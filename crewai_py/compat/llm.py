"""CrewAI's `LLM`: its keywords, its direct calls, and the core's client that it stands for."""

from __future__ import annotations

import dataclasses
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from crewai_py import llm as core
from crewai_py.compat.base_llm import BaseLLM
from crewai_py.compat.errors import ConfigValueError
from crewai_py.compat.files import with_their_files
from crewai_py.compat.keywords import added_fields, take_defaults, warn_if_idle
from crewai_py.compat.model_calls import ProjectModel, call_objects, current_call
from crewai_py.engine.structured import read_structured
from crewai_py.errors import OutputError
from crewai_py.llm.base import Prompt, as_messages, call_directly
from crewai_py.llm.presets import Preset, for_model, split_model
from crewai_py.llm.windows import window_of
from crewai_py.net.credentials import from_environment
from crewai_py.run.blocking import run_blocking
from crewai_py.schema import InvalidValue, Shape

_AWS_SETTINGS = ("region_name", "aws_access_key_id", "aws_secret_access_key", "aws_session_token")
_CONVERSE_FIELDS = {
    "guardrail_config": "guardrailConfig",
    "guardrailConfig": "guardrailConfig",
    "additional_model_response_field_paths": "additionalModelResponseFieldPaths",
}
_SETTINGS = [
    "base_url",
    "api_key",
    "api_version",
    "temperature",
    "top_p",
    "max_tokens",
    "seed",
    "stop",
    "reasoning_effort",
    "stream",
    "timeout",
    "max_retries",
    "headers",
    "context_window",
    "price",
    "thinking",
    "api",
    *_AWS_SETTINGS,
]
_SPELLINGS = {
    "api_base": "base_url",
    "account_url": "base_url",
    "aws_region_name": "region_name",
    "aws_bedrock_runtime_endpoint": "base_url",
    "endpoint": "base_url",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "stop_sequences": "stop",
    "num_retries": "max_retries",
    "extra_headers": "headers",
    "default_headers": "headers",
    "context_window_size": "context_window",
    "custom_llm_provider": "provider",
    "model_name": "model",
}
# These steer CrewAI or LiteLLM, and a provider would refuse them.
_IDLE = [
    "callbacks",
    "interceptor",
    "drop_params",
    "additional_drop_params",
    "prefer_upload",
    "verbose",
    "organization",
    "project",
    "client_params",
    "llm_type",
    "location",
    "auto_chain",
    "auto_chain_reasoning",
    "builtin_tools",
    "parse_tool_outputs",
    "safety_settings",
]
_NUMBERS = ("temperature", "top_p", "max_tokens", "seed", "timeout", "max_retries")
_OWN_KEYWORDS = ("model", "provider", "response_format", "is_litellm")
_PASSED_ON = ("frequency_penalty", "presence_penalty", "n")
"""Attributes that go to the provider as they are."""
_UNSET = ("logit_bias", "logprobs", "top_logprobs", "top_k", "instructions", "store", "include")
"""What can be read although it was not given, besides the settings and the idle keywords."""
_USUAL_WINDOW = 8192
_SEES_IMAGES = re.compile(r"gpt-4(o|\.1|-turbo|-vision)|gpt-[5-9]|(^|/)o[134](-pro|-\d|$)|claude-3")
CONTEXT_WINDOW_USAGE_RATIO = 0.85
"""CrewAI reports this much of a window, which leaves room for the reply."""


class _FromProvider:
    """What a setting reads as if it was not given. The client is left to find that itself, since
    it alone knows where a key from the environment may be sent."""

    def __init__(self, read: Callable[[Preset], str]) -> None:
        self._read = read

    def __get__(self, llm: LLM | None, owner: type) -> str | None:
        if llm is None or not llm.model:
            return None
        return self._read(split_model(llm._full_name(), llm._stated("base_url"))[0]) or None


class LLM(BaseLLM):
    """Its attributes are read when it is used, so they and the environment may be set late."""

    api_key: Any = _FromProvider(lambda preset: from_environment(preset.key_variables))
    response_format: Any = None
    additional_params: Mapping[str, Any] = {}
    """What goes to the provider as it is."""
    _given: tuple[object, str] = (None, "")
    """`provider` and `model` as the constructor left them, and the name that they came from."""
    _made: tuple[object, core.LLM] | None = None
    _is_default = False
    """An agent was given no model, and nothing has been set on this one."""

    def __init__(self, model: str = "", **settings: Any) -> None:
        extra = settings.pop("additional_params", None) or {}
        extra = {**extra, **(settings.pop("extra_body", None) or {})}
        take_defaults(self)
        self.model, self.stop = model or self.model, self.stop
        if settings.pop("custom_openai", False):
            settings["provider"] = "openai"
        own = (*_SETTINGS, *_PASSED_ON, *_OWN_KEYWORDS, *added_fields(self))
        for given, value in settings.items():
            name = _SPELLINGS.get(given, given)
            if name in _IDLE:
                warn_if_idle("LLM", name, value)
            if value is None:
                continue
            if name in own or name in _IDLE:
                setattr(self, name, value)
            else:
                extra[name] = value
        self.additional_params = extra
        if not isinstance(self.model, str) or not self.model.strip():
            raise ConfigValueError('LLM() needs the name of a model, as in model="ollama/qwen3".')
        self._split_name()
        self.model_post_init(None)

    def __getattr__(self, name: str) -> Any:
        """A keyword can be read under any of its spellings, and is None if it was not given."""
        if name in _SPELLINGS:
            return getattr(self, _SPELLINGS[name])
        if name in self.additional_params or name in (*_SETTINGS, *_IDLE, *_UNSET):
            return self.additional_params.get(name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        is_spelling = name in ("api_base", "max_completion_tokens", "max_output_tokens")
        super().__setattr__(_SPELLINGS[name] if is_spelling else name, value)
        if not name.startswith("_"):
            self._is_default = False

    def call(self, messages: Prompt, *args: Any, **keywords: Any) -> Any:
        """The reply's text; with a `response_format` or a `response_model`, an instance of that.

        If the model calls one of `tools`, the result of that function in `available_functions`,
        or with none of those the list of its calls.
        """
        call = _DirectCall(self, messages, *args, **keywords)
        return call.result(run_blocking(call.send()))

    async def acall(self, messages: Prompt, *args: Any, **keywords: Any) -> Any:
        call = _DirectCall(self, messages, *args, **keywords)
        return call.result(await call.send())

    def supports_function_calling(self) -> bool:
        return self._made[1].native_tools if self._made else True

    def supports_stop_words(self) -> bool:
        """Whether the server does. If not, the client cuts the reply itself."""
        return "stop" not in for_model(*split_model(self._full_name(), self.base_url)).refuses

    def supports_multimodal(self) -> bool:
        return bool(_SEES_IMAGES.search(self.model) or self._core_client().takes_documents)

    def get_context_window_size(self) -> int:
        name = self.model.removeprefix(f"{self.provider}/")
        maker = self.provider or ""
        if maker == "bedrock" and "anthropic." in name:
            maker, name = "anthropic", name.partition("anthropic.")[2]
        known = window_of(maker, name) or _USUAL_WINDOW
        return int(self.context_window or known * CONTEXT_WINDOW_USAGE_RATIO)

    def to_config_dict(self) -> dict[str, Any]:
        stated = super().to_config_dict() | {"base_url": self._stated("base_url")}
        return {n: v for n, v in stated.items() if v is not None} | {"model": self._full_name()}

    def _split_name(self) -> None:
        """CrewAI takes the prefix off a model that it has a client for, and gives that a class."""
        name = self.model.strip()
        prefix, slash, rest = name.partition("/")
        if self.provider:
            self.model = name.removeprefix(f"{self.provider}/")
            name = f"{self.provider}/{self.model}"
        elif slash:
            self.provider = _ALIASES.get(prefix.lower(), prefix.lower())
            is_known = rest.startswith(_FAMILIES.get(self.provider, ""))
            self.is_litellm |= not (is_known or (self.provider == "openai" and self.base_url))
        else:
            self.provider = split_model(name, self.base_url)[0].name
        self.is_litellm |= self.provider not in _CLASSES
        if not self.is_litellm:
            self.model = name.partition("/")[2] or name
            if type(self) is LLM:
                self.__class__ = _CLASSES[self.provider]
        self._given = (self.provider, self.model), name
        if self.provider in _OLLAMA and not self.is_litellm and (url := self._stated("base_url")):
            self.base_url = _below_v1(url)

    def _full_name(self) -> str:
        if self._given[0] == (self.provider, self.model):
            return self._given[1]
        prefix = f"{self.provider}/" if self.provider else ""
        return prefix + self.model.removeprefix(prefix)

    def _stated(self, name: str) -> Any:
        is_found = isinstance(inspect.getattr_static(self, name, None), _FromProvider)
        return None if is_found else getattr(self, name)

    def _core_client(self) -> core.LLM:
        """Kept while the settings stay, since a client learns what its server refuses."""
        options = {n: v for n in _SETTINGS if (v := self._stated(n)) not in (None, "", (), [])}
        extra = {n: v for n in _PASSED_ON if (v := getattr(self, n)) is not None}
        extra |= self.additional_params
        if isinstance(self.response_format, dict):
            extra["response_format"] = self.response_format
        if "stop" in options:
            options["stop"] = tuple(options["stop"])  # Or an append would not count as a change.
        settings = (self._full_name(), options, extra)
        if not self._made or self._made[0] != settings:
            self._made = (settings, _connected(*settings))
        return self._made[1]


class OpenAICompletion(LLM):
    provider = "openai"


class AnthropicCompletion(LLM):
    provider = "anthropic"


class AzureCompletion(LLM):
    provider = "azure"
    base_url: Any = _FromProvider(lambda preset: from_environment(preset.url_variables))


class GeminiCompletion(LLM):
    provider = "gemini"


class BedrockCompletion(LLM):
    provider = "bedrock"
    region_name = _FromProvider(lambda _: from_environment(("AWS_REGION", "AWS_DEFAULT_REGION")))


class SnowflakeCompletion(LLM):
    provider = "snowflake"


def _compatible_url(preset: Preset) -> str:
    url = from_environment(preset.url_variables) or preset.url
    return _below_v1(url) if preset.name == "ollama" else url


def _below_v1(url: str) -> str:
    """CrewAI reaches Ollama there. Our client takes that path off again."""
    return re.sub(r"(/v1|/api(/chat)?)?/*$", "/v1", url, count=1)


class OpenAICompatibleCompletion(OpenAICompletion):
    base_url: Any = _FromProvider(_compatible_url)


_COMPATIBLE = "openrouter deepseek ollama ollama_chat hosted_vllm cerebras dashscope deepinfra"
_CLASSES: dict[str | None, type[LLM]] = {
    **{each.provider: each for each in LLM.__subclasses__()},
    **dict.fromkeys(_COMPATIBLE.split(), OpenAICompatibleCompletion),
}
_OLLAMA = ("ollama", "ollama_chat")
_ALIASES = {"claude": "anthropic", "azure_openai": "azure", "google": "gemini", "aws": "bedrock"}
_FAMILIES = {
    "openai": ("gpt-", "chatgpt-", "o1", "o3", "o4"),
    "anthropic": ("claude-",),
    "gemini": ("gemini-", "gemma-"),
}


class _DirectCall:
    """Hooks and functions run before and after `send`, and so on the caller's own thread."""

    def __init__(
        self,
        llm: LLM,
        messages: Prompt,
        tools: Sequence[Any] | None = None,
        callbacks: Any = None,
        available_functions: Mapping[str, Any] | None = None,
        from_task: Any = None,
        from_agent: Any = None,
        response_model: Any = None,
        **_: Any,
    ) -> None:
        self._llm, self._functions = llm, available_functions
        self._who = {"from_task": from_task, "from_agent": from_agent}
        self._tools = [_tool_spec(each) for each in tools or ()]
        self._outer = current_call.get()
        wanted = response_model or llm.response_format
        self._shape = Shape(wanted) if isinstance(wanted, type) else None
        # What LiteLLM serves answers in text, and the run checks an answer for an agent.
        self._gives_instance = bool(response_model or not llm.is_litellm) and not self._outer
        as_messages(messages)  # A mistake shows before any hook is given it.
        self._messages = llm._format_messages(messages)
        llm._invoke_before_llm_call_hooks(self._messages, from_agent)

    async def send(self) -> core.Reply:
        schema = self._shape.schema if self._shape else None
        messages = as_messages(with_their_files(self._messages, as_text=True))
        request = core.Request(messages, self._tools, output_schema=schema)
        try:
            text = await call_directly(self._llm._core_client(), self._complete, request)
        except OutputError as cut_off:  # Projects use a low max_tokens to get a short text.
            if self._shape or self._tools:
                raise
            return core.Reply(cut_off.raw)
        text, calls = json.loads(text) if self._tools else (text, ())
        return core.Reply(text, [core.ToolCall(*each) for each in calls])

    async def _complete(self, request: core.Request) -> core.Reply:
        client = self._llm._core_client()
        if self._outer:  # A subclass's `call` asks, and its call is the one that is reported.
            reply = await client.complete(self._outer.streamed(request))
            self._llm._count_usage(reply.usage)
        else:
            reply = await ProjectModel(client, self._llm, 0, lambda _: self._who).complete(request)
        if not self._tools or reply.finish_reason == "refusal":
            return reply
        # A journal keeps only the text of a direct call, so the calls travel in that.
        calls = [dataclasses.astuple(each) for each in reply.tool_calls]
        return dataclasses.replace(reply, text=json.dumps([reply.text, calls]))

    def result(self, reply: core.Reply) -> Any:
        llm = self._llm
        if reply.tool_calls and not self._functions:
            return call_objects(reply)
        for call in reply.tool_calls[:1]:
            arguments = call.arguments if isinstance(call.arguments, dict) else {}
            done = llm._handle_tool_execution(
                call.name, arguments, self._functions or {}, **self._who
            )
            if done is not None:
                return done
        text = llm._invoke_after_llm_call_hooks(self._messages, reply.text, self._who["from_agent"])
        if not (self._shape and self._gives_instance):
            return text
        try:
            return self._shape.load(read_structured(text, self._shape))
        except InvalidValue as invalid:
            raise InvalidValue(f"The reply of {llm.model} is not as asked: {invalid}") from None


def _tool_spec(given: Any) -> core.ToolSpec:
    """From a dict in the form of OpenAI or of Anthropic."""
    function = given.get("function", given) if isinstance(given, Mapping) else {}
    if not function.get("name"):
        raise ConfigValueError(
            'Each of the tools= of a call is {"type": "function", "function": {"name": ..., '
            f'"description": ..., "parameters": ...}}}}. Got {str(given)[:200]}.'
        )
    schema = function.get("parameters") or function.get("input_schema")
    schema = schema or {"type": "object", "properties": {}}
    return core.ToolSpec(function["name"], function.get("description", ""), schema)


def _connected(model: str, given: dict[str, Any], extra: dict[str, Any]) -> core.LLM:
    options = {name: _number(value) if name in _NUMBERS else value for name, value in given.items()}
    if isinstance(thinking := options.get("thinking"), dict):
        options["thinking"] = thinking.get("budget_tokens") or thinking.get("type") != "disabled"
    kind = core.LLM(model, base_url=options.get("base_url"))
    if "base_url" in options:
        options.setdefault("api_key", _gateway_key(model, options["base_url"], kind))
    if kind.provider != "azure":
        options.pop("api_version", None)
    if kind.provider == "bedrock":
        extra = _for_converse(extra)
    else:
        options = {name: value for name, value in options.items() if name not in _AWS_SETTINGS}
    if extra and isinstance(kind, core.OpenAI):
        options.setdefault("api", "completions")  # They were written for that format.
    if extra and isinstance(kind, core.Ollama):
        extra = {"options": extra}
    return core.LLM(model, extra_body=extra, **options)


def _for_converse(extra: dict[str, Any]) -> dict[str, Any]:
    """What is not a field of Converse itself, such as `top_k`, is one of the model's own."""
    body = {_CONVERSE_FIELDS[name]: extra[name] for name in extra if name in _CONVERSE_FIELDS}
    own = {name: value for name, value in extra.items() if name not in _CONVERSE_FIELDS}
    own.pop("response_format", None)
    own |= own.pop("additional_model_request_fields", {})
    return {**body, "additionalModelRequestFields": own} if own else body


def _gateway_key(model: str, url: str, client: core.LLM) -> str | None:
    """CrewAI's projects name a provider's model at a gateway, whose key is in that variable."""
    preset, name = split_model(model, url)
    is_named = name != model.strip() or "/" not in model  # Unlike "Qwen/Qwen3-8B".
    if is_named and preset.hosted and client.provider in (preset.name, "compatible"):
        return from_environment(preset.key_variables) or None
    return None


def _number(given: Any) -> Any:
    """CrewAI reads "0.3", as from the environment."""
    if isinstance(given, str) and re.fullmatch(r"\d+|\d*\.\d+", given):
        return float(given) if "." in given else int(given)
    return given
