"""A model that the user's own code calls in a step or a tool goes through the run's gate too."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from crewai_py.llm.messages import Reply, Request, unless_refused
from crewai_py.llm.metering import count_reply
from crewai_py.run.context import call_function, running_step
from crewai_py.run.record import digest
from crewai_py.run.step import Keep, Step

_KEEP_TEXT = Keep[str](lambda text: {"answer": text}, lambda kept: kept["answer"], effect=True)


async def call_directly(
    model: str, complete: Callable[[Request], Awaitable[Reply]], request: Request
) -> str:
    parent = running_step()
    if parent is None or parent.kind == "llm_call":  # One model that wraps another is one call.
        return unless_refused(await complete(request), model).text

    async def work(step: Step) -> str:
        step.content["messages"] = request.messages
        reply = await call_function(step, complete, request)
        count_reply(step, model, request, reply)
        step.content["text"] = reply.text
        return unless_refused(reply, model).text

    # By what it asks, since calls from several threads come in no fixed order.
    step = parent.guest("llm_call", digest([(m.role, m.content) for m in request.messages]), model)
    step.name = model
    for budget, _ in step.scope.budgets:
        budget.require_price(model)
    return await step.gate(work, _KEEP_TEXT)
