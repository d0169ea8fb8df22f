"""An agent searches, each hit becomes a fact, and an answer with an invented figure is sent back.

The model is scripted and the provider is our own, so this needs no key and no network. For the
web, use `WebSearchTool()`, which asks Wikipedia, or `WebSearchTool("brave")`.
"""

from crewai_py import Agent, Crew, Task, grounded
from crewai_py.search import SearchHit, SearchProvider
from crewai_py.testing import MockLLM, ToolCall
from crewai_py.tools import AddressGuard, WebSearchTool

PAGES = [
    SearchHit("Returns", "https://wiki.internal/returns", "A lamp may be returned for 45 days."),
    SearchHit("Shipping", "https://wiki.internal/shipping", "Orders ship within 2 days."),
]


class Handbook(SearchProvider):
    def search(self, query: str, limit: int = 5) -> list[SearchHit]:
        words = query.lower().split()
        return [page for page in PAGES if any(w in page.snippet.lower() for w in words)][:limit]


# Hits at private addresses are left out unless their host is allowed. The resolver stands in for
# the company's DNS.
guard = AddressGuard(allow=["wiki.internal"], resolver=lambda name: ["10.0.0.5"])

llm = MockLLM(
    [
        ToolCall("web_search", {"query": "lamp return"}),
        "You have 30 days.",  # No source says so, and `grounded` rejects it.
        "You have 45 days: https://wiki.internal/returns",
    ]
)
search = WebSearchTool(Handbook(), guard=guard)
support = Agent(role="Support", goal="Answer from the handbook", llm=llm, tools=[search])
question = Task(
    description="How long do I have to return a lamp?",
    expected_output="One sentence, with its source.",
    agent=support,
    guardrail=grounded(),
)
result = Crew(agents=[support], tasks=[question]).kickoff()

print(result.raw)
for fact in result.facts:
    print("Fact:", fact)
