"""A manager picks the agent for a task, and checks the result. Set MODEL to use a real model."""

import os

from crewai_py import Agent, Crew, Process, Task
from crewai_py.testing import MockLLM, ToolCall


def stock(product: str) -> str:
    """Get the number of units of a product in stock."""
    return "412 units in stock" if "lamp" in product.lower() else "None in stock"


llm = os.environ.get("MODEL") or MockLLM(
    {
        "assign": ["Stock keeper"],
        "Stock keeper": [ToolCall("stock", {"product": "lamps"}), "Plenty.", "412 lamps."],
        "review": [{"approved": False, "feedback": "Give the number."}, {"approved": True}],
    }
)
crew = Crew(
    agents=[
        Agent("Poet", "Write poems"),
        Agent("Stock keeper", "Tell how many units are in stock", tools=[stock]),
    ],
    tasks=[Task("How many lamps are in stock?")],
    process=Process.hierarchical,
    llm=llm,
    manager_llm=llm,
    verbose=True,
)
print(crew.kickoff())
