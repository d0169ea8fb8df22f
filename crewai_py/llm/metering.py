"""Counts a reply against the run's limits."""

from __future__ import annotations

from crewai_py.llm.messages import Reply, Request
from crewai_py.run.step import Step
from crewai_py.run.usage import Usage

CHARACTERS_PER_TOKEN = 4


def count_reply(step: Step, model: str, request: Request, reply: Reply) -> None:
    """A limit must hold even on a model that reports no usage, so there it is estimated."""
    usage, model = reply.usage, reply.model or model
    budgets = [each for each, _ in step.scope.budgets if each.counts_tokens]
    if budgets and not usage.total_tokens:
        texts = (f"{request.text}{request.tools or ''}", f"{reply.text}{reply.tool_calls or ''}")
        sent, got = (len(text) // CHARACTERS_PER_TOKEN + 1 for text in texts)
        usage = Usage(sent, got)
        if model not in budgets[-1].estimated:
            budgets[-1].estimated.add(model)
            step.warn(f"The model {model} reports no usage, so its tokens are estimated.")
    if model != step.name:
        step.attrs["answered_by"] = model
    step.spend(usage, model)
