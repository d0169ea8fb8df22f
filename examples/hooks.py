"""Hooks block a tool call and mask a result, and callbacks watch each step."""

import re

from crewai_py import Agent, Crew, Hooks, RunContext, Task, ToolError, ToolTrace
from crewai_py.testing import MockLLM, ToolCall


def refund(amount: int) -> str:
    """Refund the customer."""
    return f"Refunded ${amount} to card 4242424242424242."


def within_allowance(call: ToolCall, context: RunContext[dict[str, int]]) -> None:
    if call.arguments["amount"] > context.deps["allowance"]:
        raise ToolError(f"You may refund at most ${context.deps['allowance']}.")


def mask_cards(trace: ToolTrace) -> str:
    return re.sub(r"\d{12}(?=\d{4})", "*" * 12, trace.output)


llm = MockLLM([ToolCall("refund", {"amount": 900}), ToolCall("refund", {"amount": 50}), "Done."])
Crew(
    [Agent("Support", llm=llm, tools=[refund])],
    [Task("Refund the broken lamp.")],
    hooks=Hooks(before_tool=within_allowance, after_tool=mask_cards),
    step_callback=lambda step: isinstance(step, ToolTrace) and print("Tool:", step.output),
    task_callback=lambda output: print("Answer:", output.raw),
).kickoff(deps={"allowance": 50})
