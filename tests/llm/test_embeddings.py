import asyncio

import pytest

from crewai_py.errors import ConfigError, ModelError
from crewai_py.llm import Embedder
from tests.llm.test_recordings import byte_by_byte, cut_at_random, recordings, response, whole
from tests.support.server import Response, serve


def lengths(request):
    """Each text's length as its vector, in reverse order."""
    rows = [
        {"index": at, "embedding": [len(text)]} for at, text in enumerate(request.json["input"])
    ]
    return Response(json={"data": rows[::-1], "usage": {"prompt_tokens": len(rows)}})


@pytest.mark.parametrize(
    "split", [whole, cut_at_random, pytest.param(byte_by_byte, marks=pytest.mark.slow)]
)
def test_every_recording_gives_its_expected_result(split):
    rows = recordings("embeddings")
    with serve([response(row, split) for row in rows]) as server:
        for row in rows:
            embedder, expected = Embedder(row["model"], base_url=server.url), row["expect"]
            if "error_status" in expected:
                with pytest.raises(ModelError) as caught:
                    embedder.embed(row["request"]["input"])
                assert caught.value.status == expected["error_status"]
                assert expected["error_message"] in str(caught.value)
                continue
            result = embedder.embed(row["request"]["input"])
            assert expected == {
                "vectors": len(result.vectors),
                "dimensions": len(result.vectors[0]),
                "first_values": [round(value, 6) for value in result.vectors[0][:4]],
                "input_tokens": result.usage.prompt_tokens,
            }
    assert len(server.requests) == 5


@pytest.mark.parametrize(
    ("model", "sizes", "batches"),
    [
        ("gemini/e", range(1, 251), [100, 100, 50]),
        ("azure/e", [1] * 2049, [2048, 1]),
        ("azure/e", [200_000, 90_000, 20_000, 400_000], [2, 1, 1]),
        ("gemini/e", [], []),
    ],
)
def test_texts_are_batched_by_the_providers_limits_and_keep_their_order(model, sizes, batches):
    with serve(lengths) as server:
        embedder = Embedder(model, base_url=server.url, api_key="key")
        result = embedder.embed("x" * size for size in sizes)
    assert [len(request.json["input"]) for request in server.requests] == batches
    assert (result.vectors, result.usage.prompt_tokens) == ([[n] for n in sizes], len(sizes))


def test_ollama_is_told_not_to_cut():
    with serve([Response(json={"embeddings": [[1, 0]], "prompt_eval_count": 2})]) as server:
        embedder = Embedder("ollama/e", base_url=f"{server.url}/v1", dimensions=2)
        result = asyncio.run(embedder.embed_async("One text"))
    request = server.requests[0]
    assert (request.path, result.vectors, result.usage.prompt_tokens) == ("/api/embed", [[1, 0]], 2)
    assert request.json == {"model": "e", "input": ["One text"], "dimensions": 2, "truncate": False}


@pytest.mark.parametrize(
    "rows", [[[1]], [[1], [1, 2]], [[1], []], [[1], ["x"]], [[1], [float("nan")]], [[1], "!"], None]
)
def test_a_reply_with_wrong_vectors_is_an_error(rows):
    with serve(Response(json={"embeddings": rows})) as server, pytest.raises(ModelError):
        Embedder("ollama/e", base_url=server.url, max_retries=0).embed(["a", "b"])


def test_mistakes_show_before_any_call():
    with pytest.raises(ConfigError, match="anthropic has no embeddings"):
        Embedder("anthropic/c")
    with pytest.raises(ConfigError, match="OPENAI_API_KEY"):
        Embedder("text-embedding-3-small", dimensions=8).check()
    with pytest.raises(ConfigError, match="Did you mean 'dimensions'"):
        Embedder("ollama/e", dimension=8)
    with serve([]) as server, pytest.raises(ConfigError, match="index 1"):
        Embedder("ollama/e", base_url=server.url).embed(["a", " "])
