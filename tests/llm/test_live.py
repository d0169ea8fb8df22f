"""A real model on a local Ollama, which serves all four formats."""

import json
import math
import os

import pytest

from crewai_py.errors import ModelError
from crewai_py.llm import Embedder, Message, Ollama, ollama
from tests.llm.helpers import COUNT, STOCK, Heard, ask, history
from tests.support.model_server import APIS, client

pytestmark = pytest.mark.live

URL = "http://127.0.0.1:11434"
MODEL = os.environ.get("CREWAI_PY_LIVE_MODEL", "smol")


@pytest.fixture(autouse=True, scope="module")
def running_ollama():
    try:
        installed = Ollama.installed(URL)
    except ModelError:
        pytest.skip(f"needs Ollama at {URL}")
    if not {MODEL, f"{MODEL}:latest"} & set(installed):
        pytest.skip(f"needs the model {MODEL} in Ollama, or another in CREWAI_PY_LIVE_MODEL")


@pytest.mark.parametrize("api", APIS)
def test_every_format_makes_a_call_and_uses_its_result(api):
    llm = client(api, URL, MODEL, temperature=0, max_tokens=200)
    question = "How many lamps are in stock?"
    asked = ask(llm, question, tools=[STOCK], listener=Heard())
    [call] = asked.tool_calls
    assert (call.name, asked.finish_reason) == ("stock", "tool_calls")
    assert "lamp" in call.arguments["product"].lower()
    assert asked.usage.prompt_tokens > 0 < asked.usage.completion_tokens
    # Without this nudge, a very small model calls the tool again.
    nudge = Message("user", "Thanks. Tell me that number in one short sentence.")
    assert "412" in ask(llm, [*history(asked, question, "412 lamps"), nudge]).text


@pytest.mark.parametrize("api", ["completions", "responses", "ollama"])
def test_a_streamed_answer_keeps_to_its_schema(api):
    llm, heard = client(api, URL, MODEL, temperature=0, max_tokens=200), Heard()
    reply = ask(llm, "A spider has 8 legs. Count them.", output_schema=COUNT, listener=heard)
    assert isinstance(json.loads(reply.text)["count"], int)
    assert (heard.shown(), len(heard) > 1) == (reply.text, True)


def test_a_prompt_that_does_not_fit_is_refused_and_not_cut():
    with pytest.raises(ModelError) as caught:
        Ollama(MODEL, base_url=URL, context_window=8192).call("1 2 3 4 " * 3000)
    assert caught.value.reason == "overflow"


def test_the_window_grows_when_the_guess_was_too_small(monkeypatch):
    monkeypatch.setattr(ollama, "_SMALLEST_WINDOW", 256)  # Reading 8,192 tokens takes minutes.
    monkeypatch.setattr(ollama, "_windows", {})
    reply = ask(Ollama(MODEL, base_url=URL, max_tokens=1), "1 2 3 4 " * 40)
    assert reply.usage.prompt_tokens > 256


def test_a_missing_model_names_the_fix():
    with pytest.raises(ModelError, match="ollama pull no-such-model"):
        Ollama("no-such-model", base_url=URL).call("Hi")


def test_both_embedding_formats_give_the_same_vectors():
    texts = ["A lamp", "A chair"]
    try:
        own = Embedder(f"ollama/{MODEL}", base_url=URL).embed(texts).vectors
    except ModelError as error:
        if "does not support" not in str(error):
            raise
        pytest.skip(f"{MODEL} has no embeddings")
    other = Embedder(f"openai/{MODEL}", base_url=f"{URL}/v1").embed(texts).vectors
    assert max(map(math.dist, own, other)) < 0.01 < math.dist(*own)
