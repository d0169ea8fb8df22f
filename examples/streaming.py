"""An answer is printed as it comes. Set MODEL to use a real model."""

import os

from crewai_py import Agent, Crew, Task
from crewai_py.testing import MockLLM, ToolCall


def stock(product: str) -> str:
    """Get the number of units of a product in stock."""
    return "412 units in stock" if "lamp" in product.lower() else "None in stock"


llm = os.environ.get("MODEL") or MockLLM(
    [ToolCall("stock", {"product": "lamps"}), "We have 412 lamps in stock."]
)
crew = Crew([Agent("Clerk", llm=llm, tools=[stock])], [Task("How many lamps are in stock?")])

with crew.kickoff_stream() as stream:
    for event in stream:  # For a browser, send event.to_sse().
        if event.type == "token":
            print(event.text, end="", flush=True)
        elif event.type == "discard":
            print(" [withdrawn]")
        elif event.type == "tool_started":
            print(f"[{event.agent} uses {event.tool}]")
print(f"\n[{stream.result.token_usage.total_tokens} tokens]")
