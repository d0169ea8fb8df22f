"""A tool records a fact, and `grounded` sends back a figure that no source has."""

from crewai_py import Agent, Crew, Fact, Task, ToolContext, grounded
from crewai_py.testing import MockLLM, ToolCall


def price(product: str, context: ToolContext) -> int:
    """Look up a price in dollars."""
    row = {"product": product, "price": 1250}
    context.add_fact(Fact(f"A {product} costs $1250", "Price list", payload=row))
    context.warn("The price list is a week old.")
    return 1250


llm = MockLLM([ToolCall("price", {"product": "desk"}), "About $1,300.", "It costs $1,250.00."])
quote = Task("What does a desk cost?", guardrail=grounded())
result = Crew([Agent("Clerk", llm=llm, tools=[price])], [quote], verbose=True).kickoff()

print(result.raw, result.warnings)
for fact in result.facts:
    print(f"{fact}, from the tool {fact.tool}, hash {fact.payload_hash[:12]}")
