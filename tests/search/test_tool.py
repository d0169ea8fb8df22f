"""No name here is really resolved, and no hit is ever fetched."""

import asyncio

import pytest

from crewai_py import ConfigError, ToolContext
from crewai_py.llm import OpenAI
from crewai_py.search import Brave, SearchError, SearchHit, SearchProvider, Serper, Wikipedia
from crewai_py.testing import MockLLM
from crewai_py.tools import AddressGuard, WebSearchTool
from tests.builtin_tools.helpers import crew_calling, refusal, traces
from tests.support.server import Response, serve

GUARD = AddressGuard(resolver=lambda name: ["10.0.0.5" if "inner" in name else "93.184.216.34"])
A, B = SearchHit("Tea", "https://a.test/", "A  drink.\n"), SearchHit("", "https://b.test/")
INNER = SearchHit("Payroll", "https://inner.test/")


class Fixed(SearchProvider):
    def __init__(self, *hits):
        self.hits = list(hits)

    def search(self, query, limit):
        return self.hits


def searching(*hits, **options):
    return WebSearchTool(Fixed(*hits), guard=GUARD, **options)


def test_hits_are_numbered_and_each_becomes_a_fact():
    result = crew_calling(searching(A, A, B), {"query": "tea"}).kickoff()
    assert traces(result)[0].output == "1. Tea\nhttps://a.test/\nA drink.\n\n2. \nhttps://b.test/"
    assert [(fact.claim, fact.source_org, fact.source_url) for fact in result.facts] == [
        ("Tea: A drink.", "Fixed", A.url),
        (B.url, "Fixed", B.url),
    ]
    assert len({fact.payload_hash for fact in result.facts}) == 2


def test_limits_hold_whatever_a_provider_returns():
    told = searching(SearchHit("T", A.url, "x" * 5000), B, limit=1)("tea")
    assert told == f"1. T\n{A.url}\n{'x' * 1000}…"


def test_hits_that_the_guard_refuses_are_left_out_with_a_mark():
    context = ToolContext()
    told = searching(INNER, SearchHit("File", "file:///notes"), A)("tea", context=context)
    assert told.endswith("A drink.\n\n[2 left out: not at a public address.]")
    assert [fact.source_url for fact in context.added_facts] == [A.url]


def test_finding_nothing_differs_from_being_allowed_nothing():
    assert searching()("tea") == "No results. Try other words."
    with pytest.raises(SearchError, match="guard=") as caught:
        searching(INNER)("tea")
    assert caught.value.reason == "blocked"
    assert "query is empty" in refusal(searching(A), " ")


def test_a_failure_reaches_the_model_and_the_user():
    with serve(Response(400, json={"message": "Not enough credits"})) as server:
        tool = WebSearchTool(Serper("SECRET", base_url=server.url), guard=GUARD)
        result = crew_calling(tool, {"query": "tea"}).kickoff()
    [trace], [warning] = traces(result), result.warnings
    assert trace.failed
    assert "quota is used up" in trace.output
    assert "quota is used up" in warning


def test_runs_that_share_the_tool_keep_their_own_facts():
    class Echo(SearchProvider):
        name = "Our wiki"

        async def search_async(self, query, limit):
            await asyncio.sleep(0.001 * len(query))
            return [SearchHit(query, A.url)]

    async def main():
        return await asyncio.gather(
            *(crew_calling(tool, {"query": q}).kickoff_async() for q in queries)
        )

    tool, queries = WebSearchTool(Echo(), guard=GUARD), ["slowest", "slow", "a"]
    facts = [str(fact) for result in asyncio.run(main()) for fact in result.facts]
    assert facts == [f"{query} (Our wiki, {A.url})" for query in queries]
    assert Echo().search("a") == [SearchHit("a", A.url)]


def test_a_provider_that_hangs_is_given_up():
    class Hung(SearchProvider):
        async def search(self, query, limit):
            await asyncio.Event().wait()

    assert "Hung took too long" in refusal(WebSearchTool(Hung(), timeout=0.05), "tea")


def test_a_provider_may_be_named(monkeypatch):
    monkeypatch.setenv("BRAVE_API_KEY", "SECRET")
    assert isinstance(WebSearchTool().provider, Wikipedia)
    assert isinstance(WebSearchTool("Brave").provider, Brave)
    assert WebSearchTool("openai/gpt-4o").provider.name == "gpt-4o"
    for given, cause in [
        ("brav", "mean 'brave'"),
        ("serper", "SERPER_API_KEY"),
        (Brave, r"Brave\(\)"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            WebSearchTool(given)


def test_a_model_searches_through_its_own_provider():
    cited = [{"type": "url_citation", "url": hit.url, "title": hit.title} for hit in (A, INNER)]
    text = {"type": "output_text", "text": "Tea.", "annotations": cited}
    reply = {"status": "completed", "output": [{"type": "message", "content": [text]}]}
    with serve([Response(json=reply), Response(401, json={"error": {"message": "No"}})]) as server:
        llm = OpenAI("gpt-4o", base_url=server.url, api_key="SECRET", api="responses")
        tool = WebSearchTool(llm, guard=GUARD)
        told = tool("tea")
        assert told.startswith("1. Tea\nhttps://a.test/")
        assert "1 left out" in told
        with pytest.raises(SearchError) as caught:
            tool("tea")
    assert caught.value.reason == "auth"


@pytest.mark.parametrize(
    ("given", "cause"), [(MockLLM(), "no web search"), (SearchProvider(), "define")]
)
def test_what_cannot_search_says_so(given, cause):
    with pytest.raises(ConfigError, match=cause):
        WebSearchTool(given)("tea")
