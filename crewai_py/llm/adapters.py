"""Makes a model of whatever a user gave as `llm=`."""

from __future__ import annotations

from typing import Any

from crewai_py._util.checks import expect
from crewai_py.errors import ConfigError, ModelError
from crewai_py.llm.base import BaseLLM
from crewai_py.llm.messages import Reply, Request
from crewai_py.run.calling import call_function, enclosing_step
from crewai_py.run.step import Step, StepContext


def as_llm(given: Any, where: str) -> BaseLLM | None:
    if given is None or (isinstance(given, BaseLLM) and _overrides(given, "complete")):
        return given
    if isinstance(given, str):
        from crewai_py.llm.provider import LLM

        return LLM(model=given)
    if isinstance(given, BaseLLM) and not _overrides(given, "call"):
        raise ConfigError(f"{where}: {type(given).__name__} must define `async def complete`.")
    usable = callable(getattr(given, "call", None)) and not isinstance(given, type)
    wanted = '"provider/name", an LLM(...), or an object with call(messages)'
    expect(usable, where, wanted, given)
    return TextModel(given)


def checked_llm(given: Any, where: str) -> Any:
    """What a declaration keeps: a name becomes its model, and an object stays the user's own."""
    model = as_llm(given, where)
    return model if isinstance(given, str) else given


def _overrides(llm: BaseLLM, method: str) -> bool:
    return getattr(type(llm), method) is not getattr(BaseLLM, method) or method in vars(llm)


class TextModel(BaseLLM):
    """Any object with a plain or async `call(messages) -> str`."""

    def __init__(self, target: Any) -> None:
        self.target = target
        name = getattr(target, "model", None)
        self.model = name if isinstance(name, str) else type(target).__name__
        self.context_window = getattr(target, "context_window", None)
        price = getattr(target, "price", None)
        self.price = price if isinstance(price, tuple | list) else None

    async def complete(self, request: Request) -> Reply:
        if any(message.images or message.documents for message in request.messages):
            raise ModelError(
                f"{self.model} takes text only. For images, subclass BaseLLM and write `complete`.",
                reason="bad_request",
            )
        messages = [{"role": each.role, "content": each.content} for each in request.messages]
        step = enclosing_step.get() or Step(StepContext(run_id=""), "llm_call", "", "")
        text = await call_function(step, self.target.call, messages)
        if not isinstance(text, str | None):
            raise ModelError(f"{self.model}.call() must return text, not a {type(text).__name__}.")
        return Reply(text or "")
