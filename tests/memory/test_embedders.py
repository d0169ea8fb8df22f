import functools

import pytest

from crewai_py import ConfigError, ModelError
from crewai_py.llm import Embedder
from crewai_py.memory import InMemoryStore, Memory, MemoryEntry
from tests.memory.helpers import contents, topics
from tests.support.server import Response, serve

NOTES = ["Rex is a hound.", "The sedan is blue.", "Order ZX9 was for oolong."]


def filled(store, embedder):
    memory = Memory(store, embedder=embedder)
    memory.save(map(MemoryEntry, NOTES))
    return memory


async def async_topics(texts):
    return topics(texts)


def test_words_and_meaning_both_count(store):
    memory = filled(store, topics)
    assert contents(memory.recall("my puppy")) == ["Rex is a hound."]
    assert contents(memory.recall("zx9")) == ["Order ZX9 was for oolong."]
    assert set(contents(memory.recall("blue puppy"))) == set(NOTES[:2])
    memory.remember("Fido is a hound.")
    assert contents(memory.recall("Rex the puppy")) == ["Rex is a hound.", "Fido is a hound."]


@pytest.mark.parametrize("embedder", [async_topics, functools.partial(async_topics)])
def test_an_async_function_embeds(embedder):
    assert contents(filled(None, embedder).recall("automobile")) == ["The sedan is blue."]


def test_a_providers_embedder_is_known_by_its_name_and_size(monkeypatch):
    def answer(request):
        size = request.json.get("dimensions")
        return Response(json={"embeddings": [row[:size] for row in topics(request.json["input"])]})

    with serve(answer) as server:
        monkeypatch.setenv("OLLAMA_HOST", server.url)
        store = filled(None, "ollama/one").store
        same = Memory(store, embedder=Embedder("ollama/one", base_url=server.url))
        assert contents(same.recall("automobile")) == ["The sedan is blue."]
        for other in ("ollama/two", Embedder("ollama/one", dimensions=2), topics):
            with pytest.raises(ConfigError, match="are from one"):
                Memory(store, embedder=other).recall("automobile")


@pytest.mark.parametrize("change", [lambda row: row[::-1], lambda row: [*row, 0]])
def test_a_changed_function_is_detected_and_can_embed_again(store, change):
    before = filled(store, lambda texts: topics(texts))
    memory = Memory(store, embedder=lambda texts: [change(row) for row in topics(texts)])
    for call in (memory.recall, memory.remember):
        with pytest.raises(ConfigError, match=r"memory\.reembed\(scope='owner:'\)"):
            call("puppy")
    assert [memory.reembed(), memory.reembed()] == [3, 0]
    assert contents(memory.recall("puppy")) == ["Rex is a hound."]
    assert contents(memory.entries()) == NOTES[::-1]
    with pytest.raises(ConfigError, match="has changed"):
        before.recall("puppy")


def test_entries_with_no_vector_are_found_by_their_words_until_they_get_one(store):
    filled(store, None)
    memory = Memory(store, embedder=topics)
    memory.remember("Green tea.")
    assert contents(memory.recall("Rex the puppy")) == ["Rex is a hound."]
    assert memory.recall("puppy") == []
    assert memory.reembed() == 3
    assert contents(memory.recall("puppy")) == ["Rex is a hound."]


def test_an_interrupted_reembedding_goes_on_and_revives_nothing():
    store, calls = InMemoryStore(), []
    Memory(store, embedder=topics).save(MemoryEntry(f"dog {n}", id=str(n)) for n in range(300))

    def flaky(texts):
        if len(texts) > 1:
            calls.append(len(texts))
            store.delete("owner:", ids=["0"])
            assert len(calls) != 2
        return [[0, 0, 1]] * len(texts)

    with pytest.raises(ModelError):
        Memory(store, embedder=flaky).reembed()
    assert Memory(store, embedder=flaky).reembed() == 44
    assert [list(entry.vector) for entry in store.entries("owner:")] == [[0, 0, 1]] * 299


def test_only_the_start_of_new_text_is_embedded():
    seen = []
    memory = Memory(embedder=lambda texts: seen.extend(texts) or topics(texts), embed_chars=7)
    assert memory.recall("dog") == []
    for _ in range(2):
        memory.save([MemoryEntry("dog and more", id="1"), MemoryEntry("car", id="2")])
    memory.recall("puppy")
    assert seen == ["dog and", "car", "puppy"]


@pytest.mark.parametrize(
    "embedder",
    [
        lambda text: [len(text.split())],
        lambda texts: [0.1, 0.2],
        lambda texts: None,
        lambda texts: [[1.0]],
        lambda texts: [[], []],
        lambda texts: [[float("nan")], [1]],
        lambda texts: [[1], [1, 2]],
    ],
)
def test_a_bad_embedder_is_explained_and_nothing_is_saved(embedder):
    memory = Memory(embedder=embedder)
    with pytest.raises((ConfigError, ModelError), match=r"list of texts|different sizes"):
        memory.save(map(MemoryEntry, ["one", "two"]))
    assert memory.entries() == []
