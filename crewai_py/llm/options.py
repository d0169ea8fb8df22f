"""The settings that go into a request's body, and the checks on what users pass."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from crewai_py.errors import ConfigError


@dataclass(frozen=True, slots=True)
class Options:
    """None leaves the choice to the server."""

    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    reasoning_effort: str | None = None
    thinking: bool | int | None = None
    stream: bool = False
    extra_body: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, least=0)
        check_number("top_p", self.top_p, least=0)
        check_number("max_tokens", self.max_tokens, least=1, whole=True)
        check_number("seed", self.seed, least=-(2**63), whole=True)
        if not isinstance(self.reasoning_effort, str | None):
            raise ConfigError('reasoning_effort= must be a word such as "low" or "high".')
        try:
            json.dumps({**self.extra_body}, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"extra_body= must be a dict of JSON values: {error}.") from None


def check_number(name: str, value: object, *, least: float, whole: bool = False) -> None:
    if value is None:
        return
    fits = isinstance(value, int | float) and least <= value < math.inf
    if not fits or isinstance(value, bool) or (whole and not isinstance(value, int)):
        kind = "a whole number" if whole else "a number"
        raise ConfigError(f"{name}= must be {kind}, {least} or more. Got {value!r}.")


def stop_texts(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    texts = [stop] if isinstance(stop, str) else stop or []
    if not isinstance(texts, Sequence) or not all(isinstance(each, str) for each in texts):
        raise ConfigError(f"stop= must be a text or a list of texts. Got {stop!r}.")
    return tuple(filter(None, texts))
