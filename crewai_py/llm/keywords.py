"""The keywords of a model's constructor, and the error for one that it does not have."""

from __future__ import annotations

import inspect
import ssl
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from crewai_py._util.checks import suggestion
from crewai_py.errors import ConfigError
from crewai_py.net.credentials import KeySource


class ModelOptions(TypedDict, total=False):
    """Those of `LLM`, which each provider's class passes on."""

    base_url: str | None
    """By default the provider's, or the one in its environment variable."""
    api_key: KeySource | None
    """A text, or a function that gives one. By default the provider's environment variable."""
    api_version: str | None
    temperature: float | None
    top_p: float | None
    max_tokens: int | None
    """For one reply."""
    seed: int | None
    stop: str | Sequence[str] | None
    reasoning_effort: str | None
    stream: bool
    """Ask for a streamed reply even when nobody listens."""
    extra_body: Mapping[str, Any] | None
    """The provider's own parameters, for the body of each request."""
    context_window: int | None
    """In tokens."""
    price: Sequence[float] | None
    """Per million tokens: `(input, output)`, and then perhaps cached input and cache writes."""
    native_tools: bool
    """If false, agents describe their tools in text."""
    timeout: float | None
    """In seconds."""
    max_retries: int
    headers: Mapping[str, str] | None
    ssl_context: ssl.SSLContext | None


class ProviderOptions(TypedDict, total=False):
    """Those that only some providers take. `LLM` takes them with such a provider's model."""

    api: Literal["completions", "responses"] | None
    """For OpenAI and compatible servers."""
    thinking: bool | int | None
    """For Anthropic, Bedrock and Ollama. The first two also take a budget of tokens."""
    cache: bool
    """For Anthropic and Bedrock: whether prompts are cached."""
    region_name: str | None
    """For Bedrock, as are the rest."""
    aws_access_key_id: str | None
    aws_secret_access_key: str | None
    aws_session_token: str | None


# Other libraries' keywords, whose nearest spelling here means something else.
_ELSEWHERE = {
    "api_base": "Did you mean 'base_url'?",
    "response_format": "For a typed answer, give the task an output_type=.",
}


def unknown_keyword(kind: type[Any], base: type[Any], keyword: str) -> ConfigError:
    """Each class from `kind` up to `base` takes its own keywords, and passes the others on."""
    classes: list[Any] = [each for each in kind.__mro__ if issubclass(each, base)]
    known = [name for each in classes for name in inspect.getfullargspec(each.__init__).kwonlyargs]
    hint = _ELSEWHERE.get(keyword) or suggestion(keyword, ["model", *known])
    return ConfigError(
        f"{kind.__name__}() has no keyword {keyword!r}. {hint} "
        "A provider's own parameters go in extra_body={...}."
    )
