"""A chain of models, each standing in when those before it fail."""

from __future__ import annotations

import logging
from dataclasses import replace

from crewai_py._util.checks import strict_keywords
from crewai_py.errors import ConfigError, ModelError
from crewai_py.llm.adapters import as_llm
from crewai_py.llm.base import BaseLLM
from crewai_py.llm.messages import Delta, Reply, Request
from crewai_py.llm.retries import has_spare_model
from crewai_py.run.hints import ModelLike
from crewai_py.run.prices import check_price

log = logging.getLogger("crewai_py.llm")


@strict_keywords
class Fallback(BaseLLM):
    """Asks its models in order, starting from the first on every call.

    The first model decides how tools are called. Others that cannot call them that way are passed
    over; if nothing else answers, the reason "no_tools" makes an agent try all again in text.
    """

    def __init__(self, *models: ModelLike | None) -> None:
        made = (as_llm(each, "Fallback()") for each in models)
        self.models = tuple(each for each in made if each is not None)
        if not self.models:
            raise ConfigError('Fallback() needs models, as in Fallback("openai/a", "ollama/b").')
        self.takes_documents = all(each.takes_documents for each in self.models)
        self._follow_the_first()

    def __repr__(self) -> str:
        return f"Fallback({', '.join(repr(each.model) for each in self.models)})"

    def check(self) -> None:
        for each in self.models:  # An outage is the worst time to learn that a spare has no key.
            each.check()
            if each.price is not None:
                check_price(each.price, f"The price of {each.model}")

    async def suggest_tool_mode(self) -> str:
        return await self.models[0].suggest_tool_mode()

    async def complete(self, request: Request) -> Reply:
        errors: list[ModelError] = []
        for member in self.models:
            before = has_spare_model.set(has_spare_model.get() or member is not self.models[-1])
            try:
                reply = await _ask(member, request)
            except ModelError as error:
                # The caller can mend these, and the preferred model should get the next try.
                mendable = error.reason in ("overflow", "bad_call")
                if mendable or (error.reason == "no_tools" and not errors):
                    raise
                log.warning("%s failed in a fallback chain: %s", member.model, error)
                errors.append(error)
            else:
                return replace(
                    reply, model=reply.model or member.model, price=reply.price or member.price
                )
            finally:
                has_spare_model.reset(before)
                self._follow_the_first()
        lines = (f"- {m.model}: {error}" for m, error in zip(self.models, errors, strict=True))
        chief = next((error for error in errors if error.reason == "no_tools"), errors[0])
        raise ModelError(
            "\n".join(["Every model of the chain failed:", *lines]),
            reason=chief.reason,
            status=chief.status,
        )

    def _follow_the_first(self) -> None:
        """It may have learned more about itself from its server."""
        first = self.models[0]
        self.model, self.native_tools = first.model, first.native_tools
        self.context_window = first.context_window


async def _ask(member: BaseLLM, request: Request) -> Reply:
    if request.tools and not member.native_tools:
        raise ModelError(f"{member.model} has no native tool calling.", reason="no_tools")
    if (listener := request.listener) is None:
        return await member.complete(request)
    spoke = False

    async def pass_on(delta: Delta) -> None:
        nonlocal spoke
        spoke = delta.kind != "restart"
        await listener(delta)

    try:
        return await member.complete(replace(request, listener=pass_on))
    except ModelError:
        if spoke:
            await listener(Delta("", "restart"))
        raise
