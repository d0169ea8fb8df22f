"""Counts a reply against the run's limits."""

from __future__ import annotations

from crewai_py._frozen import changed
from crewai_py._text import shortened
from crewai_py.llm.messages import Reply, Request
from crewai_py.run.step import Step
from crewai_py.run.trail import Spend
from crewai_py.run.usage import Usage

CHARACTERS_PER_TOKEN = 4


def count_reply(step: Step, model: str, request: Request, reply: Reply) -> None:
    """A limit must hold even on a model that reports no usage, so there it is estimated."""
    usage, model = reply.usage, reply.model or model
    budgets = [budget for budget, _ in step.scope.budgets]
    if not usage.total_tokens and any(budget.counts_tokens for budget in budgets):
        texts = (f"{request.text}{request.tools or ''}", f"{reply.text}{reply.tool_calls or ''}")
        sent, got = (len(text) // CHARACTERS_PER_TOKEN + 1 for text in texts)
        usage = Usage(sent, got)
        _warn_once(step, f"The model {model} reports no usage, so its tokens are estimated.")
    if model != step.name:
        step.attrs["answered_by"] = model
    costs = [cost for budget in budgets if (cost := budget.spend(usage, model)) is not None]
    priced = dict.fromkeys(name for budget in budgets for name in budget.limits.prices)
    if priced and not costs:
        _warn_once(
            step,
            f"The cost is unknown: Limits(prices=) has no price for the model {model!r}, "
            f"only for {shortened(', '.join(map(repr, priced)), 200)}.",
        )
    elif costs and not usage.total_tokens:
        _warn_once(step, f"The cost is unknown: the model {model} reports no usage.")
    # The innermost budget that knows the price decides.
    cost = costs[-1] if costs and usage.total_tokens else None
    step.usage = changed(usage, successful_requests=1, cost=cost)
    step.trail.append(Spend(step.scope.agent, step.usage))


def _warn_once(step: Step, text: str) -> None:
    innermost, _ = step.scope.budgets[-1]
    if text not in innermost.warned:
        innermost.warned.add(text)
        step.warn(text)
