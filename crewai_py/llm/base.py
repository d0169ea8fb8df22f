"""What a model is."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from crewai_py._checks import expect
from crewai_py.errors import ConfigError, StopRun
from crewai_py.llm.messages import Message, Reply, Request
from crewai_py.run.blocking import run_blocking

Prompt: TypeAlias = str | Sequence[Message | Mapping[str, Any]]


FORBID_VARIABLE = "CREWAI_PY_FORBID_REAL_MODELS"


class UnexpectedCall(StopRun, AssertionError):
    """It ends the whole run, so that no optional stage or delegation can hide it from a test."""


def refuse_if_forbidden() -> None:
    if os.environ.get(FORBID_VARIABLE, "0") not in ("", "0"):
        raise UnexpectedCall(
            "A real model was about to be called, and testing.forbid_real_models() is on. Use "
            "MockLLM or replay(), or put the call in `with testing.allow_real_models():`."
        )


class BaseLLM:
    """A model. Subclass it and write `complete`. One instance serves many runs at once."""

    model: str = "custom"
    """Its name in events, errors and `Limits(prices=)`."""
    native_tools: bool = False
    """Whether `complete` reads `request.tools`. If not, agents describe their tools in text."""
    context_window: int | None = None
    """Its size in tokens, if known, so that a history is cut before a server has to refuse it."""

    async def complete(self, request: Request) -> Reply:
        """Answer one request, or raise `ModelError`."""
        raise NotImplementedError(f"{type(self).__name__} must define `async def complete`.")

    def check(self) -> None:
        """Raise `ConfigError` if no call can work, as with a missing key. It does no I/O.

        A kickoff calls it on all of its models before it calls any of them.
        """

    async def suggest_tool_mode(self) -> str:
        """What `tool_mode="auto"` means for this model: "native", "react" or "json"."""
        return "native" if self.native_tools else "react"

    def call(self, messages: Prompt) -> str:
        """Send a text, or dicts of `role` and `content`, and wait for the reply's text."""
        from crewai_py.llm.direct import call_directly

        request = Request(as_messages(messages))
        return run_blocking(call_directly(self.model, self.complete, request))


def as_messages(prompt: Prompt) -> list[Message]:
    if isinstance(prompt, str):
        return [Message("user", prompt)]
    expect(isinstance(prompt, Iterable), "A model", "text or a list of messages", prompt)
    return [each if isinstance(each, Message) else _from_dict(each) for each in prompt]


def _from_dict(given: Any) -> Message:
    if (
        not isinstance(given, Mapping)
        or given.get("role") not in ("system", "user", "assistant")
        or not isinstance(given.get("content"), str)
    ):
        raise ConfigError(
            'A message is {"role": "system", "user" or "assistant", "content": text}, '
            f"or a Message for images and tool calls. Got {str(given)[:200]}."
        )
    return Message(given["role"], given["content"])
