import asyncio

import pytest

from crewai_py import Agent, LimitExceeded, Limits
from crewai_py.errors import ConfigError, ModelError
from crewai_py.llm import LLM, BaseLLM, Fallback, SearchHit, search_web, search_web_async
from crewai_py.net import AddressGuard
from crewai_py.testing import MockLLM, ToolCall
from crewai_py.tools import WebSearchTool
from tests.llm.test_recordings import recordings, response
from tests.support.model_server import error, model_server
from tests.support.server import Response, serve

GUARD = AddressGuard(resolver=lambda host: ["10.0.0.1" if "intranet" in host else "93.184.216.34"])


def pages(*urls):
    return Response(json={"results": [{"title": "T", "url": u, "content": "C"} for u in urls]})


@pytest.mark.parametrize(
    ("prefix", "file", "mark", "tool"),
    [
        ("openai", "responses", "url_citation", "web_search"),
        ("xai", "responses", "url_citation", "web_search"),
        ("anthropic", "messages", "web_search_result", "web_search_20250305"),
    ],
)
def test_recorded_searches_give_their_pages(prefix, file, mark, tool):
    rows = [row for row in recordings(file) if f'"{mark}"' in row["body"]]
    assert len(rows) >= 3
    with serve([response(row) for row in rows]) as server:
        for row in rows:
            hits = search_web(LLM(f"{prefix}/m", base_url=server.url), "news", 3, guard=GUARD)
            assert 1 <= len({hit.url for hit in hits}) == len(hits) <= 3
            assert all(hit.url in row["body"] for hit in hits)
            assert hits[0].title
    assert [each["type"] for each in server.requests[0].json["tools"]] == [tool]
    assert b"news" in server.requests[0].body


def test_a_search_counts_towards_a_runs_usage_and_limits():
    row = next(row for row in recordings("responses") if '"url_citation"' in row["body"])

    def research(**options):
        search = WebSearchTool(LLM("openai/m", base_url=server.url), guard=GUARD)
        llm = MockLLM([ToolCall("web_search", {"query": "news"}), "Done."])
        return Agent("Reader", llm=llm, tools=[search]).kickoff("News?", **options)

    with serve(response(row)) as server:
        usage = research().token_usage
        assert (usage.successful_requests, usage.prompt_tokens > 1000) == (3, True)
        with pytest.raises(LimitExceeded):
            research(limits=Limits(model_calls=1))
    assert len(server.requests) == 1


def test_cited_pages_come_before_those_that_were_only_seen():
    cited = {"type": "url_citation", "url": "https://b.example", "title": "B", "start_index": 18}
    words = {"type": "output_text", "text": "News:\n- It rained ([b])", "annotations": [cited]}
    sources = [{"url": "https://a.example"}, {"url": "https://b.example"}, {"name": "weather"}]
    output = [
        {"type": "web_search_call", "action": {"sources": sources}},
        {"type": "message", "content": [words]},
    ]
    with model_server([Response(json={"output": output}), "Hi"]) as server:
        llm = LLM("openai/m", base_url=server.url)
        hits = search_web(llm, "news", guard=GUARD)
        llm.call("Hi")
    assert hits == [SearchHit("B", cited["url"], "It rained"), SearchHit("", "https://a.example")]
    assert "web_search_call.action.sources" in server.bodies[0]["include"]
    assert server.bodies[1].keys() == {"model", "messages"}


def test_hits_that_the_guard_refuses_make_room_for_others():
    urls = ["https://intranet.example", "file:///a", *(f"https://{n}.example" for n in "abc")]
    with serve([pages(*urls)]) as server:
        llm = LLM("ollama_cloud/m", base_url=server.url, api_key="cloud-key")
        hits = asyncio.run(search_web_async(llm, "news", 2, guard=GUARD))
    assert hits == [SearchHit("T", url, "C") for url in urls[2:4]]
    request = server.requests[0]
    assert (request.path, request.json) == ("/api/web_search", {"query": "news", "max_results": 2})
    assert request.headers["authorization"] == "Bearer cloud-key"


def test_no_results_a_failed_search_and_no_search_are_told_apart():
    def result(content):
        return Response(json={"content": [{"type": "web_search_tool_result", "content": content}]})

    with model_server([result([]), result({"error_code": "unavailable"}), "Hm", "Hm"]) as server:
        assert search_web(server.llm("messages"), "news") == []
        with pytest.raises(ModelError, match="unavailable"):
            search_web(server.llm("messages"), "news")
        for api in ("messages", "responses"):
            with pytest.raises(ModelError, match="without a search"):
                search_web(server.llm(api), "news")


def test_a_model_with_no_search_says_so():
    class Mine(BaseLLM):
        async def complete(self, request):
            raise AssertionError

    with model_server() as server:
        local = [LLM(name, base_url=server.url) for name in ("groq/g", "ollama/q")]
        for llm in (*local, server.llm("ollama"), Mine()):
            with pytest.raises(ConfigError, match="has no web search"):
                search_web(llm, "news")
        with pytest.raises(ConfigError, match="query="):
            search_web(server.llm(), " ")


def test_a_chain_searches_with_the_first_model_that_can():
    with serve([error(401), pages("https://a.example")]) as server:
        names = ("groq/g", "openai/o", "ollama_cloud/c")
        llm = Fallback(*(LLM(name, base_url=server.url) for name in names))
        assert [hit.url for hit in search_web(llm, "news", guard=GUARD)] == ["https://a.example"]
