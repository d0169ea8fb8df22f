"""A model that the user's own code calls in a step or a tool goes through the run's gate too."""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable

from crewai_py._text import shortened
from crewai_py.errors import OutputError
from crewai_py.llm.messages import Reply, Request, unless_refused
from crewai_py.llm.metering import count_reply
from crewai_py.run.context import call_function
from crewai_py.run.node import label
from crewai_py.run.places import Arrival
from crewai_py.run.record import digest
from crewai_py.run.step import Keep, Step
from crewai_py.run.threads import running_step

_PROMPT_KEPT = 4000  # Characters of a message: a loop may send one growing text over and over.


async def call_directly(
    model: str, complete: Callable[[Request], Awaitable[Reply]], request: Request
) -> str:
    parent = running_step()
    if parent is None or parent.kind == "llm_call":  # One model that wraps another is one call.
        return _text_of(await complete(request), model)

    async def work(step: Step) -> str:
        step.content["messages"] = request.messages
        reply = await call_function(step, complete, request)
        count_reply(step, model, request, reply)
        step.content["text"] = reply.text
        return _text_of(reply, model)

    # By what it asks, since calls from several threads come in no fixed order.
    asked = label("llm_call", digest([(each.role, each.content) for each in request.messages]))
    step = parent.guest("llm_call", Arrival(model, asked, model, parent.scope.owner))
    for budget, _ in step.scope.budgets:
        budget.require_price(model)
    if step.scope.record:
        step.prompt = _what_is_new(request)
    keep = Keep[str](
        lambda text: {"answer": text, "prompt": step.prompt},
        lambda kept: kept["answer"],
        effect=True,
    )
    return await step.gate(work, keep)


def _text_of(reply: Reply, model: str) -> str:
    if unless_refused(reply, model).finish_reason == "length":
        raise OutputError(
            f"The reply of {model} was cut off by the token limit. Raise the model's max_tokens, "
            "or ask for less. What it wrote is in this error's `raw`.",
            raw=reply.text,
        )
    return reply.text


def _what_is_new(request: Request) -> list[str]:
    """The messages since the model last spoke."""
    new = itertools.takewhile(lambda each: each.role != "assistant", reversed(request.messages))
    return [shortened(message.content, _PROMPT_KEPT) for message in new][::-1]
