"""An agent asks a coworker, and the coworker's facts come back with the answer."""

from crewai_py import Agent, Crew, Fact, Task
from crewai_py.testing import MockLLM, ToolCall


def warranty(product: str) -> Fact:
    """Look up a product's warranty."""
    return Fact(f"A {product} is covered for 5 years", source_org="Terms of sale")


ask = ToolCall("delegate_to_coworker", {"coworker": "Lawyer", "request": "A lamp's warranty?"})
llm = MockLLM(
    {
        "Writer": [ask, "Light for 5 years, guaranteed."],
        "Lawyer": [ToolCall("warranty", {"product": "lamp"}), "5 years."],
    }
)
writer = Agent("Writer", "Write adverts", allow_delegation=True)
lawyer = Agent("Lawyer", "Know our terms", tools=[warranty])

result = Crew([writer, lawyer], [Task("Advertise our lamp.", agent=writer)], llm=llm).kickoff()
print(result.raw)
for fact in result.facts:
    print(f"{fact}, found by {fact.agent}")
