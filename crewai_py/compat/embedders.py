"""CrewAI's `embedder=`, its default one, and the file in which each one's vectors are kept."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from crewai_py._util.checks import expect
from crewai_py.compat.errors import ConfigValueError
from crewai_py.compat.keywords import no_effect, warn_once
from crewai_py.compat.models import core_model, default_model
from crewai_py.compat.storage import storage_path
from crewai_py.errors import ModelError
from crewai_py.llm import LLM, Embedder
from crewai_py.memory import SQLiteStore
from crewai_py.net.credentials import from_environment

T = TypeVar("T")

_TRIAL_SECONDS = 20
# By CrewAI's name for a provider: ours, and its default model.
_EMBEDDERS = {
    "openai": ("openai", "text-embedding-3-small"),
    "azure": ("azure", "text-embedding-3-small"),
    "ollama": ("ollama", "nomic-embed-text"),
    "google": ("gemini", "gemini-embedding-001"),
    "google-generativeai": ("gemini", "gemini-embedding-001"),
    "mistral": ("mistral", "mistral-embed"),
}


class _CallableEmbedder(Embedder):
    """Projects call what `build_embedder` returns."""

    def __call__(self, input: Iterable[str]) -> list[list[float]]:
        return self.embed(input).vectors


class EmbeddingFunction(Generic[T]):
    """The base of a project's own embedder, whose `__call__` gets texts and returns vectors."""


def build_embedder(spec: Any) -> Any:
    if isinstance(spec, Mapping) and spec["provider"] not in (*_EMBEDDERS, "custom"):
        raise ConfigValueError(
            f"Unknown provider: {spec['provider']}. Pass one of {', '.join(_EMBEDDERS)}, or custom."
        )
    return core_embedder(spec)


def core_embedder(given: Any) -> Any:
    """None, which searches by words, if none is given or there is no client for it."""
    if not isinstance(given, Mapping):
        return given
    provider, config = given.get("provider", "openai"), given.get("config") or {}
    expect(isinstance(config, Mapping), 'The "config" of embedder=', "a dict", config)
    if function := config.get("embedding_callable") or config.get("embedder"):
        return function() if isinstance(function, type) else function
    if provider not in _EMBEDDERS:
        no_effect(
            f"The embedder {provider!r}",
            f"Search is by words. Pass one of {', '.join(_EMBEDDERS)}, or a function of texts.",
        )
        return None

    def setting(*names: str) -> Any:
        return next((config[name] for name in names if config.get(name)), None)

    prefix, default = _EMBEDDERS[provider]
    model = setting("deployment_id", "model_name", "model") or default
    url = setting("api_base", "base_url", "url") or ""
    is_openai = prefix == "openai"
    return _CallableEmbedder(
        f"{prefix}/{model.removeprefix('models/')}",
        base_url=url.removesuffix("/api/embeddings").removesuffix("/api/embed") or None,
        api_key=setting("api_key") or (os.environ.get("OPENAI_API_KEY") if is_openai else None),
        api_version=setting("api_version") if prefix == "azure" else None,
        dimensions=setting("dimensions"),
    )


def default_embedder(name: str, llms: Iterable[Any]) -> Embedder | None:
    """OpenAI's model `name`, if its key is set and the prompts of one of `llms` go there too.

    CrewAI asks for the key alone. A project on a local model would then send its documents away.
    """
    if not (key := from_environment(["OPENAI_API_KEY"])):
        return None
    url = from_environment(("OPENAI_BASE_URL", "OPENAI_API_BASE")) or None
    home = LLM("openai/any", base_url=url).base_url
    return _if_served(name, url, key) if home in map(_address, llms) else None


def _address(llm: Any) -> str | None:
    model = core_model(llm) or default_model(0)
    client = getattr(model, "_model", model)
    return client.base_url if isinstance(client, LLM) else None


@functools.cache
def _if_served(name: str, url: str | None, key: str) -> Embedder | None:
    """Many gateways speak OpenAI's format but have no embeddings, and a key may be barred."""
    make = functools.partial(Embedder, f"openai/{name}", base_url=url, api_key=key)
    try:
        make(timeout=_TRIAL_SECONDS, max_retries=0).embed("trial")
    except ModelError as error:
        warn_once(f"Search is by words, since {name} does not answer. Pass embedder=. {error}")
        return None
    return make()


def store_for(subject: str, embedder: Any, folder: Path | None = None) -> SQLiteStore:
    """One file for each embedder, since vectors of two cannot be compared."""
    model = getattr(embedder, "model", None)
    name = re.sub(r"\W+", "-", model) if isinstance(model, str) else "custom"
    path = (folder or storage_path()) / f"{subject}-{name if embedder else 'words'}.db"
    return _store(path.absolute())


@functools.cache
def _store(path: Path) -> SQLiteStore:
    return SQLiteStore(path)
