"""Every provider and model quirk as data, and the way from "provider/name" and a URL to them.

A `Preset` is immutable. What a model learns from a server's complaints is a changed copy.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import field
from typing import Any, Literal
from urllib.parse import urlsplit

from crewai_py._util.checks import suggestion
from crewai_py._util.frozen import changed, frozen
from crewai_py.errors import ConfigError
from crewai_py.net.credentials import from_environment

Api = Literal["completions", "responses", "messages", "ollama", "converse", "converse-stream"]


@frozen
class Preset:
    name: str
    url: str
    key_variables: tuple[str, ...] = ()
    url_variables: tuple[str, ...] = ()
    hosted: bool = True
    """Whether a call to `url` needs a key."""
    may_use_key: bool = True
    """False at an address that is not the provider's, where `key_variables` are not read."""
    client: str = "OpenAI"
    """The public class that serves it."""
    api: Api = "completions"
    key_header: str = "Authorization"
    token_header: str = ""
    """Where a token from a function goes, if not in `key_header`."""
    headers: Mapping[str, str] = field(default_factory=dict)
    body: Mapping[str, Any] = field(default_factory=dict)
    """Added to every request."""
    renames: Mapping[str, str] = field(default_factory=dict)
    refuses: tuple[str, ...] = ()
    """Parameters that are left out, as dotted paths into the body."""
    schema_mode: Literal["json_schema", "json_object"] = "json_schema"
    schema_with_tools: bool = False
    """Most servers stop calling tools when they are held to a schema."""
    learned: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `Quirks` that the server's refusals have shown."""
    reasoning_billed_apart: bool = False
    """`completion_tokens` leaves out the reasoning, which shows in `total_tokens`."""
    reports_cost: bool = False
    tools_need_responses: bool = False
    adaptive_thinking: bool = True
    prefill: bool = False
    """Whether a conversation may end on an assistant turn, in the Messages format."""
    max_tokens: int = 16_000
    """The default where the format demands a value."""
    context_window: int | None = None
    searches: bool = False
    embedding_batch: int = 100
    """Texts in one request; 0 where the provider has no embeddings."""
    default_model: str = ""
    successor: str = ""
    """What to use once this model is retired."""


_NEW_LIMIT = {"max_tokens": "max_completion_tokens"}

# In the order in which `default_llm` looks for a key.
_PRESETS = (
    Preset(
        "openai",
        "https://api.openai.com/v1",
        ("OPENAI_API_KEY",),
        ("OPENAI_API_BASE", "OPENAI_BASE_URL"),
        api="responses",
        renames=_NEW_LIMIT,
        schema_with_tools=True,
        searches=True,
        embedding_batch=2048,
        default_model="gpt-6-luna",
    ),
    Preset(
        "anthropic",
        "https://api.anthropic.com",
        ("ANTHROPIC_API_KEY",),
        ("ANTHROPIC_BASE_URL",),
        client="Anthropic",
        api="messages",
        key_header="x-api-key",
        headers={"anthropic-version": "2023-06-01"},
        schema_with_tools=True,
        searches=True,
        embedding_batch=0,
        default_model="claude-sonnet-5",
    ),
    Preset(
        "openrouter",
        "https://openrouter.ai/api/v1",
        ("OPENROUTER_API_KEY",),
        ("OPENROUTER_BASE_URL",),
        reports_cost=True,
        default_model="openai/gpt-6-luna",
    ),
    Preset(
        "gemini",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        reasoning_billed_apart=True,
        default_model="gemini-3.6-flash",
    ),
    Preset(
        "groq",
        "https://api.groq.com/openai/v1",
        ("GROQ_API_KEY",),
        ("GROQ_API_BASE",),
        default_model="openai/gpt-oss-120b",
    ),
    Preset(
        "mistral",
        "https://api.mistral.ai/v1",
        ("MISTRAL_API_KEY",),
        ("MISTRAL_API_BASE",),
        renames={"seed": "random_seed", "dimensions": "output_dimension"},
        refuses=("stream_options",),
        default_model="mistral-large-latest",
    ),
    Preset(
        "deepseek",
        "https://api.deepseek.com",
        ("DEEPSEEK_API_KEY",),
        ("DEEPSEEK_BASE_URL", "DEEPSEEK_API_BASE"),
        schema_mode="json_object",
        default_model="deepseek-flash",
    ),
    Preset(
        "xai",
        "https://api.x.ai/v1",
        ("XAI_API_KEY",),
        ("XAI_API_BASE",),
        client="XAI",
        reasoning_billed_apart=True,
        searches=True,
    ),
    Preset("together", "https://api.together.xyz/v1", ("TOGETHER_API_KEY", "TOGETHERAI_API_KEY")),
    *(
        Preset(name, url, (f"{name.upper()}_API_KEY",), (f"{name.upper()}_BASE_URL",))
        for name, url in (
            ("cerebras", "https://api.cerebras.ai/v1"),
            ("dashscope", "https://dashscope-intl.aliyuncs.com/compatible-mode/v1"),
            ("deepinfra", "https://api.deepinfra.com/v1/openai"),
        )
    ),
    Preset(
        "snowflake",
        "",
        ("SNOWFLAKE_PAT", "SNOWFLAKE_TOKEN", "SNOWFLAKE_JWT"),
        tuple(f"SNOWFLAKE_ACCOUNT{end}" for end in ("_URL", "", "_ID", "_IDENTIFIER")),
        renames=_NEW_LIMIT,
        embedding_batch=0,
    ),
    Preset(
        "azure",
        "",
        ("AZURE_OPENAI_API_KEY", "AZURE_API_KEY"),
        ("AZURE_OPENAI_ENDPOINT", "AZURE_API_BASE", "AZURE_ENDPOINT"),
        key_header="api-key",
        token_header="Authorization",
        renames=_NEW_LIMIT,
        schema_with_tools=True,
        embedding_batch=2048,
    ),
    Preset(
        "bedrock",
        "",
        ("AWS_BEARER_TOKEN_BEDROCK",),
        ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "AWS_BEDROCK_RUNTIME_ENDPOINT"),
        client="Bedrock",
        api="converse",
        embedding_batch=0,
    ),
    Preset("vllm", "http://localhost:8000/v1", ("VLLM_API_KEY",), ("VLLM_BASE_URL",), hosted=False),
    Preset(
        "lmstudio",
        "http://localhost:1234/v1",
        ("LM_STUDIO_API_KEY",),
        ("LM_STUDIO_BASE_URL", "LM_STUDIO_API_BASE"),
        hosted=False,
    ),
    Preset(
        "ollama",
        "http://127.0.0.1:11434",
        ("OLLAMA_API_KEY",),
        ("OLLAMA_HOST",),
        hosted=False,
        client="Ollama",
        api="ollama",
    ),
    Preset(
        "ollama_cloud",
        "https://ollama.com",
        ("OLLAMA_API_KEY",),
        client="Ollama",
        api="ollama",
        searches=True,
    ),
)
PRESETS = {preset.name: preset for preset in _PRESETS}

# `openai/` at an address that we do not know. It may be a gateway to OpenAI, so it may search.
COMPATIBLE = Preset("compatible", "", ("OPENAI_API_KEY",), hosted=False, searches=True)

# The spellings of CrewAI and LiteLLM.
_ALIASES = {
    "aws": "bedrock",
    "azure_openai": "azure",
    "claude": "anthropic",
    "google": "gemini",
    "hosted_vllm": "vllm",
    "lm_studio": "lmstudio",
    "ollama_chat": "ollama",
    "together_ai": "together",
}

_GPT_5_6_ON = r"gpt-(5\.([6-9]|\d\d)|[6-9])"
_CLAUDE_TO_4_5 = r"claude-(3|[a-z]+-4(-[015])?(-\d{8}|-latest)?$)"
_CLAUDE_4_7_ON = r"claude-(opus-4-[7-9]|[a-z]+-[5-9])"

# Providers, the start of a model's name, and what differs. Every row that matches applies.
_MODELS: tuple[tuple[str, str, dict[str, Any]], ...] = (
    ("openai azure", r"o\d|gpt-[5-9]|computer-use", {"refuses": ("stop",)}),
    ("openai azure compatible", _GPT_5_6_ON, {"tools_need_responses": True}),
    ("azure", _GPT_5_6_ON, {"api": "responses"}),
    ("openai", r"gpt-4o|gpt-4\.1|gpt-5(-mini)?$", {"successor": "gpt-6-luna"}),
    ("deepseek", r"deepseek-(chat|reasoner|v4-flash)", {"successor": "deepseek-flash"}),
    ("anthropic", _CLAUDE_TO_4_5, {"adaptive_thinking": False, "prefill": True}),
    ("anthropic", r"claude-3", {"max_tokens": 4096}),
    ("anthropic", _CLAUDE_4_7_ON, {"refuses": ("temperature", "top_p")}),
    ("openrouter", r"anthropic/", {"body": {"cache_control": {"type": "ephemeral"}}}),
)

_BARE_NAMES = {"claude-": "anthropic", "gemini-": "gemini"}
_BEDROCK = r"arn:aws|([a-z-]{2,6}\.)?(anthropic|amazon|meta|cohere|mistral|ai21|deepseek)\.[a-z]"

# People paste a URL with as much of the path as their last client wanted.
_OPENAI_PATH = r"/(chat/completions|responses|embeddings)$"
_PATHS = {"messages": r"/v1(/messages)?$", "ollama": r"/(v1|api(/chat)?)$"}


def split_model(model: object, url: object) -> tuple[Preset, str]:
    """The provider and the bare name, as CrewAI reads them."""
    model = checked_name(model)
    prefix, slash, name = model.partition("/")
    preset = PRESETS.get(_ALIASES.get(prefix.lower(), prefix.lower())) if slash else None
    # Converse is never below /v1. That is a gateway, which knows the model by its whole name.
    if preset and not (preset.name == "bedrock" and re.search(r"/v1(/|\?|$)", str(url))):
        return preset, checked_name(name)
    if url or from_environment(PRESETS["openai"].url_variables):
        if slash:  # Compatible servers name their models "organisation/model".
            return PRESETS["openai"], model
    elif re.match(_BEDROCK, model):
        return PRESETS["bedrock"], model
    elif slash:
        raise ConfigError(
            f"The model {model!r} names an unknown provider, {prefix!r}. "
            f"{suggestion(prefix, PRESETS)} For any other OpenAI-compatible server, pass base_url=."
        )
    provider = next((to for start, to in _BARE_NAMES.items() if model.startswith(start)), "openai")
    return PRESETS[provider], model


def checked_name(model: object) -> str:
    if not isinstance(model, str) or not model.strip():
        raise ConfigError(f'model= must name a model, such as "ollama/qwen3". Got {model!r}.')
    return model.strip()


def locate(
    preset: Preset, model: str, base_url: str | None, api_version: str | None = None
) -> tuple[Preset, str]:
    """The preset, made exact for this address and model, and the URL that paths are added to."""
    if not isinstance(base_url, str | None):
        raise ConfigError(f"base_url= must be a str, not {type(base_url).__name__}.")
    url = _as_url(preset, base_url or from_environment(preset.url_variables) or preset.url)
    if url:
        preset = _preset_at(preset, url)
    preset = for_model(preset, model)
    if api_version and preset.name != "azure":
        raise ConfigError('api_version= is for Azure alone: write model="azure/DEPLOYMENT".')
    address, _, query = url.partition("?")
    address = re.sub(_PATHS.get(preset.api, _OPENAI_PATH), "", address.rstrip("/"))
    if preset.name == "azure" and url:
        from crewai_py.llm.addresses import on_azure

        address, query, deployment = on_azure(model, address, query, api_version)
        if "/openai/deployments/" in address:  # Until a model says that tools need Responses.
            preset = changed(preset, api="completions")
        if deployment != model:  # Responses finds a deployment by the body, not by the path.
            preset = changed(preset, body={"model": deployment})
    return preset, f"{address}?{query}" if query else address


def for_model(preset: Preset, model: str) -> Preset:
    for providers, pattern, changes in _MODELS:
        if preset.name in providers.split() and re.match(pattern, model):
            preset = changed(preset, **changes)
    if not preset.hosted:  # A name says nothing of the window that a server was started with.
        return preset
    from crewai_py.llm.windows import window_of

    return changed(preset, context_window=window_of(preset.name, model))


def _as_url(preset: Preset, given: str) -> str:
    url = given.strip()
    if url and (preset.name == "snowflake" or (preset.api == "ollama" and "://" not in url)):
        from crewai_py.llm.addresses import on_ollama, on_snowflake

        return on_ollama(url) if preset.api == "ollama" else on_snowflake(url)
    return url


def _host(url: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.hostname
    except ValueError:
        pass
    # The URL is not quoted, since it may hold a password or be a key in the wrong place.
    raise ConfigError(
        "The model's base URL is not valid. Write it like http://localhost:8000/v1, "
        "starting with http:// or https://."
    )


def _preset_at(preset: Preset, url: str) -> Preset:
    """An address that we know brings its own quirks and key; a gateway may need no key.

    A provider's key goes to its own host, and to the server that its own variable names.
    """
    host = _host(url)
    if not preset.url or (preset.hosted and host == _host(preset.url)):
        return preset
    named = (_as_url(preset, from_environment([name])) for name in preset.url_variables)
    configured = any(_server(each) == _server(url) for each in [preset.url, *named])
    if preset.name not in ("openai", "ollama"):
        # What people run themselves, such as vLLM, has no host of its own.
        return changed(preset, hosted=False, may_use_key=configured or not preset.hosted)
    same_format = (each for each in PRESETS.values() if each.hosted and each.url)
    for known in same_format:
        if _host(known.url) == host and _PATHS.get(known.api) == _PATHS.get(preset.api):
            # Whoever points OPENAI_BASE_URL at Groq has put Groq's key in OPENAI_API_KEY.
            extra = preset.key_variables if configured else ()
            return changed(known, key_variables=(*known.key_variables, *extra))
    return changed(COMPATIBLE if preset.name == "openai" else preset, may_use_key=configured)


def _server(url: str) -> list[str]:
    """Its scheme, host and port."""
    return re.split(r"[/?#]", url.lower())[:3]
