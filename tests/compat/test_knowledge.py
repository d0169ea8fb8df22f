"""CrewAI's knowledge: what reaches the prompt, what is embedded and where, and its classes."""

from pathlib import Path

import pytest
from crewai import LLM, Knowledge
from crewai.knowledge.knowledge_config import KnowledgeConfig
from crewai.knowledge.source.base_file_knowledge_source import BaseFileKnowledgeSource
from crewai.knowledge.source.string_knowledge_source import StringKnowledgeSource
from crewai.knowledge.storage.base_knowledge_storage import BaseKnowledgeStorage
from crewai.knowledge.storage.knowledge_storage import KnowledgeStorage

from crewai_py.compat import embedders
from tests.compat.helpers import agent, crew, script, task
from tests.support.server import Response, serve

REFUNDS = "Refunds are issued within thirty days."


def sources(*texts, **settings):
    return [StringKnowledgeSource(content=text, **settings) for text in texts]


def many():
    return sources(REFUNDS, *(f"Note {number}. " + "Lorem ipsum. " * 60 for number in range(20)))


def prompt_of(question="Can customers get money back?", on_agent=None, **on_crew):
    llm = script("Yes.")
    crew(task(agent(llm, **on_agent or {}), question), **on_crew).kickoff()
    return llm.requests[0].text


@pytest.fixture
def openai(monkeypatch):
    def answer(request):
        if not request.path.endswith("/embeddings"):
            choice = {"message": {"content": "Yes."}, "finish_reason": "stop"}
            return Response(json={"choices": [choice]})
        if not server.has_embeddings:
            return Response(status=404)
        about = ["Refunds" in text or "money" in text for text in request.json["input"]]
        return Response(json={"data": [{"embedding": [int(a), int(not a)]} for a in about]})

    embedders._if_served.cache_clear()  # An earlier test's server may have had this port.
    with serve(answer) as server:
        server.has_embeddings = True
        monkeypatch.setenv("OPENAI_API_KEY", "key")
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        yield server


def run_on(llm, **on_crew):
    team = crew(task(agent(llm), "Can customers get money back?"), **on_crew)
    return team, team.kickoff()


def test_a_small_source_is_given_though_it_shares_no_word():
    assert REFUNDS in prompt_of(knowledge_sources=sources(REFUNDS))
    described = [{"source_type": "string", "content": REFUNDS}]
    assert REFUNDS in prompt_of(on_agent={"knowledge_sources": described})


def test_a_project_on_openai_is_embedded_there_and_once(openai):
    for _ in range(2):
        run_on(LLM("gpt-4o-mini"), knowledge_sources=many())
    *embeddings, _, _, last = openai.requests
    assert REFUNDS in str(last.json["messages"])
    assert embeddings[0].json["model"] == "text-embedding-3-small"
    assert str([each.json.get("input") for each in openai.requests]).count("Note 7.") == 1


def test_a_project_on_another_model_sends_nothing_to_openai(openai):
    team, result = run_on(script("Yes."), knowledge_sources=many(), memory=True)
    assert "embedder=" in result.warnings[0]
    assert team.query_knowledge(["refunds"])[0]["content"] == REFUNDS
    assert openai.requests == []


def test_a_gateway_with_no_embeddings_leaves_the_search_by_words(openai):
    openai.has_embeddings = False
    with pytest.warns(UserWarning, match="Search is by words"):
        run_on("gpt-4o-mini", knowledge_sources=sources(REFUNDS), memory=True)
    assert REFUNDS in str(openai.requests[-1].json["messages"])


def test_memories_saved_by_words_are_still_found_with_a_key(openai):
    run_on(script("Only with a receipt."), memory=True)
    run_on("gpt-4o-mini", memory=True)
    assert "receipt" in str([each.json.get("messages") for each in openai.requests])
    assert openai.requests[-1].json["model"] == "text-embedding-3-large"


@pytest.mark.parametrize("limit", [2, 9])
def test_results_limit_counts_for_the_agents_and_the_crews_knowledge(limit):
    config = {"knowledge_config": KnowledgeConfig(results_limit=limit)}
    own = prompt_of("Which notes?", config | {"knowledge_sources": many()})
    shared = prompt_of("Which notes?", config, knowledge_sources=many())
    assert own.count("Note ") == shared.count("Note ") == limit


def test_chunk_size_bounds_a_passage():
    [source] = sources("One word more. " * 40, chunk_size=150, chunk_overlap=50)
    found = Knowledge("words", [source]).query(["word"], results_limit=50)
    assert len(found) >= 4 and max(len(each["content"]) for each in found) <= 150
    source.add()
    assert [len(chunk) for chunk in source.chunks] == [150] * 5 + [100]


def test_the_knowledge_of_an_agent_can_be_asked_and_follows_its_sources():
    llm = script("Yes.", "Yes.")
    who = agent(llm, knowledge_sources=sources("Tea is at four.", REFUNDS))
    team = crew(task(who))
    team.kickoff()
    assert who.knowledge.storage.collection_name == "Clerk" and len(who.knowledge.sources) == 2
    assert [each["content"] for each in who.knowledge.query(["refund"], 1)] == [REFUNDS]
    assert team.query_knowledge(["refund"]) is None
    who.knowledge_sources = sources("Figs are ripe.")
    team.kickoff()
    assert "Figs" in llm.requests[1].text and "Tea" not in llm.requests[1].text


def test_a_knowledge_and_sources_are_both_given():
    storage = KnowledgeStorage(collection_name="desk")
    storage.save(["Tea is at four."])
    given = Knowledge("desk", sources(REFUNDS), storage=storage)
    prompt = prompt_of(knowledge=given, knowledge_sources=sources("Figs are ripe."))
    assert "Tea" in prompt and "Figs" in prompt and REFUNDS in prompt


def test_a_file_source_of_your_own_reads_in_its_own_way():
    class Backwards(BaseFileKnowledgeSource):
        def load_content(self):
            return {path: path.read_text()[::-1] for path in self.safe_file_paths}

    Path("knowledge").mkdir()
    Path("knowledge/policy.bin").write_text(REFUNDS[::-1])
    assert REFUNDS in prompt_of(knowledge_sources=[Backwards(file_paths="policy.bin")])


def test_a_storage_of_your_own_is_filled_and_asked():
    saved = []

    class Shelf(BaseKnowledgeStorage):
        def save(self, documents):
            saved.extend(documents)

        def search(self, query, limit=5, metadata_filter=None, score_threshold=0.6):
            return [{"content": text.upper()} for text in saved]

    given = Knowledge("shelf", sources(REFUNDS), storage=Shelf())
    assert all(REFUNDS.upper() in prompt_of(knowledge=given) for _ in range(2))
    assert saved == [REFUNDS]


def test_settings_may_be_typed_for_an_embedder_that_has_no_client_here():
    from crewai.rag.embeddings.providers.text2vec.types import (
        Text2VecProviderConfig,
        Text2VecProviderSpec,
    )

    spec = Text2VecProviderSpec(provider="text2vec", config=Text2VecProviderConfig(model_name="m"))
    llm = script("Done.")
    with pytest.warns(UserWarning, match="The embedder 'text2vec' has no effect"):
        crew(task(agent(llm)), knowledge_sources=sources(REFUNDS), embedder=spec).kickoff()
    assert REFUNDS in llm.requests[0].messages[-1].content
    with pytest.raises(ImportError, match="Pass embedder= a dict"):
        from crewai.rag.embeddings.providers.text2vec import Text2VecProvider  # noqa: F401
