"""Real replies of real providers, each confirmed by the official SDK."""

import functools
import itertools
import json
import random

import pytest

from crewai_py.errors import ModelError
from crewai_py.llm import LLM, anthropic, openai, responses
from crewai_py.llm.formats import CallFailure
from crewai_py.llm.presets import COMPATIBLE
from crewai_py.llm.streaming import StreamDecoder
from tests.llm.helpers import Heard, ask, history
from tests.support.model_server import client
from tests.support.server import Response, serve
from tests.support.shared import shared

FILES = {"completions": "chat_completions", "responses": "responses", "messages": "messages"}
FORMATS = {
    "completions": openai.FORMAT,
    "responses": responses.FORMAT,
    "messages": anthropic.FORMAT,
}


@functools.cache
def recordings(name):
    lines = shared(f"data/recordings/{name}.jsonl").read_bytes().splitlines()
    return [json.loads(line) for line in lines]


def whole(body):
    return [body]


def cut_at_random(body):
    cuts = sorted(random.Random(len(body)).sample(range(len(body)), min(12, len(body))))
    return [body[start:end] for start, end in itertools.pairwise([0, *cuts, len(body)])]


def byte_by_byte(body):
    return [body[at : at + 1] for at in range(len(body))]


def response(row, split=whole):
    return Response(row["status"], chunks=split(row["body"].encode()), headers=row["headers"])


def summary(reply):
    return {
        "text": reply.text,
        "tool_calls": [
            {"id": call.id, "name": call.name, "arguments": call.arguments}
            for call in reply.tool_calls
        ],
        "input_tokens": reply.usage.prompt_tokens,
        "output_tokens": reply.usage.completion_tokens,
        "finish": reply.finish_reason,
    }


@pytest.mark.slow
@pytest.mark.parametrize("split", [whole, cut_at_random, byte_by_byte])
@pytest.mark.parametrize("api", FILES)
def test_every_recording_gives_its_expected_result(api, split):
    rows = recordings(FILES[api])
    assert len(rows) > 200
    with serve([response(row, split) for row in rows]) as server:
        for row in rows:
            llm, heard, expected = client(api, server.url, max_retries=0), Heard(), row["expect"]
            if "error_status" in expected:
                with pytest.raises(ModelError) as caught:
                    ask(llm, listener=heard)
                assert caught.value.status == expected["error_status"], row["name"]
                assert expected["error_message"] in str(caught.value), row["name"]
            else:
                reply = ask(llm, listener=heard)
                assert summary(reply) == expected, row["name"]
                assert (heard.shown(), heard.restarts) == (reply.text, 0), row["name"]
                assert json.loads(json.dumps(reply.provider_data)) == reply.provider_data


@pytest.mark.parametrize("every", [7, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("api", FILES)
def test_the_parser_reads_a_stream_that_comes_byte_by_byte(api, every):
    """A socket may join small writes again, so this feeds the parser itself."""
    streams = [
        row for row in recordings(FILES[api]) if "event-stream" in row["headers"]["content-type"]
    ]
    for row in streams[::every]:
        decoder = StreamDecoder(FORMATS[api].reader(COMPATIBLE), "text/event-stream")
        try:
            for byte in byte_by_byte(row["body"].encode()):
                decoder.feed(byte)
            result = summary(decoder.finish())
        except CallFailure as failure:
            result = {"error_status": failure.status, "error_message": failure.message}
        assert result == row["expect"], row["name"]


@pytest.mark.parametrize(("api", "field"), [("responses", "output"), ("messages", "content")])
def test_fault_23_recorded_reasoning_goes_back_exactly_as_it_came(api, field):
    rows = [
        row
        for row in recordings(FILES[api])
        if "text" in row["expect"] and "json" in row["headers"]["content-type"]
        if any(word in row["body"] for word in ('"signature"', '"encrypted_content"'))
    ]
    assert len(rows) > 5
    with serve([response(row) for row in rows for _ in range(2)]) as server:
        llm = client(api, server.url)
        for row in rows:
            ask(llm, history(ask(llm)))
            came, sent = json.loads(row["body"])[field], server.requests[-1].json
            if api == "responses":
                assert sent["input"][1 : 1 + len(came)] == came
            else:
                assert sent["messages"][1]["content"] == came


def test_fault_23_recorded_reasoning_fields_of_chat_completions_go_back():
    fields = ("reasoning", "reasoning_content", "reasoning_details", "extra_content")
    seen = set()
    rows = [row for row in recordings("chat_completions") if row["body"].startswith('{"choices"')]
    rows = [row for row in rows if any(f'"{field}"' in row["body"] for field in fields)]
    with serve([response(row) for row in rows for _ in range(2)]) as server:
        llm = client("completions", server.url)
        for row in rows:
            ask(llm, history(ask(llm)))
            came = json.loads(row["body"])["choices"][0]["message"]
            sent = server.requests[-1].json["messages"][1]
            for field in filter(came.get, fields):
                assert sent[field] == came[field], row["name"]
                seen.add(field)
    assert seen == set(fields)


def test_geminis_uncounted_thinking_is_added_to_its_usage():
    row = next(row for row in recordings("chat_completions") if row["provider"] == "gemini")
    with serve(response(row)) as server:
        usage = ask(LLM("gemini/gemini-2.5-pro", base_url=server.url)).usage
    assert usage.total_tokens == json.loads(row["body"])["usage"]["total_tokens"]
    assert usage.completion_tokens - usage.reasoning_tokens == row["expect"]["output_tokens"]


def test_groqs_discarded_calls_are_told_apart():
    rows = [row for row in recordings("chat_completions") if "tool_use_failed" in row["body"]]
    with serve([response(row) for row in rows]) as server:
        for _ in rows:
            with pytest.raises(ModelError) as caught:
                ask(LLM("groq/openai/gpt-oss-120b", base_url=server.url))
            assert caught.value.reason == "bad_call"
    assert len(server.requests) == 3
