"""How a reply ends, what it cost, and calls that a stream sends more than once."""

import json
from random import Random

import pytest

from crewai_py import LLM, Agent, LimitExceeded, Limits, ModelError
from crewai_py.journal import SQLiteJournal
from crewai_py.llm import ToolCall
from tests.llm.helpers import ask
from tests.support.model_server import APIS, model_server, sse
from tests.support.server import Response

SSE = {"content-type": "text/event-stream"}
PERPLEXITY = {"input_tokens_cost": 0.1, "output_tokens_cost": 0.1, "total_cost": 0.25}


def ending(api, reason, **more):
    message = {"role": "assistant", "content": "The tenant must"}
    documents = {
        "completions": {"choices": [{"message": message, "finish_reason": reason}]},
        "responses": {
            "status": "incomplete",
            "incomplete_details": {"reason": reason},
            "output": [],
        },
        "messages": {"content": [{"type": "text", "text": "The"}], "stop_reason": reason},
        "ollama": {"message": message, "done": True, "done_reason": reason},
    }
    return Response(json=documents[api] | more)


def read(response, api="completions"):
    with model_server([response]) as server:
        return ask(server.llm(api, max_retries=0))


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("reason", ["error", "OTHER", "reasoning_deadline_exceeded"])
def test_a_reply_that_ends_in_no_known_way_is_a_failure(api, reason):
    with pytest.raises(ModelError, match=f"did not end normally.*{reason}"):
        read(ending(api, reason), api)


def test_an_incomplete_response_is_never_whole_whatever_its_reason():
    for reason in (None, "stop"):
        with pytest.raises(ModelError, match="did not end normally"):
            read(ending("responses", reason), "responses")


@pytest.mark.parametrize(("used", "reason"), [(19, "stop"), (20, "length")])
def test_a_completed_response_that_used_its_last_token_was_cut_off(used, reason):
    output = [{"type": "message", "content": [{"type": "output_text", "text": "The tenant must"}]}]
    document = {"status": "completed", "output": output, "usage": {"output_tokens": used}}
    with model_server([Response(json=document)]) as server:
        assert ask(server.llm("responses", max_tokens=20)).finish_reason == reason


def test_a_stream_of_messages_that_gives_no_reason_is_a_failure():
    events = sse(
        {"type": "message_start", "message": {"stop_reason": None}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "A"}},
        {"type": "message_stop"},
    )
    with pytest.raises(ModelError, match="ended before"):
        read(Response(chunks=events, headers=SSE), "messages")


@pytest.mark.parametrize(
    ("word", "reason"),
    [
        *((each, "stop") for each in ("eos_token", "STOP", "endTurn", "eosFound", "tool-calls")),
        *((each, "stop") for each in ("FINISH_REASON_STOP", "stop_word", "end_of_turn")),
        *((each, "length") for each in ("MAX_TOKENS", "maxPredictedTokensReached")),
        *((each, "refusal") for each in ("content_filter: RECITATION", "content-filter")),
    ],
)
def test_other_spellings_of_an_ending(word, reason):
    assert read(ending("completions", word)).finish_reason == reason
    assert read(Response(json={"choices": [{"finish_reason": word}]})).finish_reason == reason


def test_a_later_chunk_does_not_make_a_stream_whole():
    def stream(*words):
        choices = [{"delta": {"content": "A"}, "finish_reason": each} for each in words]
        return Response(chunks=sse(*({"choices": [each]} for each in choices)), headers=SSE)

    assert read(stream("null", "stop")).finish_reason == "stop"
    assert read(stream("length", "stop")).finish_reason == "length"
    assert read(stream("stop", "length", "null")).finish_reason == "length"
    with pytest.raises(ModelError, match="ended before"):
        read(stream("null", "null"))


@pytest.mark.slow
@pytest.mark.parametrize("api", APIS)
def test_a_reply_of_no_use_is_paid_for(api):
    broken = ending(api, "error", usage={"input_tokens": 100}, prompt_eval_count=100)
    with model_server([broken, "Done."]) as server:
        used = Agent("Clerk", llm=server.llm(api, price=(1e6, 0))).kickoff("Go.").token_usage
    assert (used.prompt_tokens, used.cost, used.successful_requests) == (110, 110, 1)


def test_replies_of_no_use_count_against_a_limit_across_a_resume(tmp_path):
    broken = ending("completions", "MALFORMED_FUNCTION_CALL", usage={"prompt_tokens": 100})
    with model_server([broken]) as server, SQLiteJournal(tmp_path / "runs.db") as journal:
        agent = Agent("Clerk", llm=server.llm(price=(1e6, 0)))
        for _ in range(2):
            with pytest.raises(LimitExceeded, match="having used 100"):
                agent.kickoff("Go.", limits=Limits(cost=50), journal=journal, run_id="r")


def test_a_call_that_gemini_could_not_parse_is_a_bad_call():
    with pytest.raises(ModelError) as caught:
        read(ending("completions", "function_call_filter: MALFORMED_FUNCTION_CALL"))
    assert caught.value.reason == "bad_call"


@pytest.mark.parametrize(
    ("model", "usage", "cost"),
    [
        ("openrouter/a/b", {"cost": 0.25, "cost_details": {"upstream_inference_cost": 0.25}}, 0.25),
        ("openrouter/a/b", {"cost": 0}, 0),
        (
            "openrouter/a/b",
            {"cost": 0.25, "is_byok": True, "cost_details": {"upstream_inference_cost": 5}},
            5.25,
        ),
        ("openrouter/a/b", {"cost": 0, "is_byok": True}, None),
        ("openrouter/a/b", {"cost": -1}, None),
        ("openrouter/a/b", {"cost": "1"}, None),
        ("xai/grok", {"cost_in_usd_ticks": 25 * 10**8}, 0.25),
        ("openai/sonar", {"cost": PERPLEXITY}, 0.25),
        ("deepinfra/a/b", {"estimated_cost": 0.25}, None),
        ("openai/relay", {"cost": 25}, None),
    ],
)
def test_a_reported_cost_is_read_where_its_unit_is_certain(model, usage, cost):
    with model_server(
        [ending("completions", "stop", usage={"prompt_tokens": 9} | usage)]
    ) as server:
        assert ask(LLM(model, base_url=server.url, api_key="test")).usage.cost == cost


@pytest.mark.parametrize(("api", "name"), [("completions", "prompt"), ("responses", "input")])
def test_cache_writes_are_counted(api, name):
    details = {"cached_tokens": 20, "cache_write_tokens": 70}
    usage = {f"{name}_tokens": 100, f"{name}_tokens_details": details}
    got = read(ending(api, "max_output_tokens", usage=usage), api).usage
    assert (got.prompt_tokens, got.cached_prompt_tokens, got.cache_write_tokens) == (100, 20, 70)


def piece(arguments, name=None, call_id=None, index=0):
    return {"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}


def streamed(pieces, **last):
    choices = [{"delta": {"tool_calls": [each]}} for each in pieces]
    events = [{"choices": [each]} for each in [*choices, {"finish_reason": "tool_calls", **last}]]
    return Response(chunks=[*sse(*events), "data: [DONE]\n\n"], headers=SSE)


@pytest.mark.slow
def test_however_a_stream_repeats_itself_each_call_is_made_once():
    values = ({"a": {"a": {}}}, {"text": '{"text": "{}"} '}, {"n": [1, 1, 1]}, {})
    for seed in range(60):
        random, pieces, calls = Random(seed), [], []
        for index, value in enumerate(random.choices(values, k=2)):
            whole, name = json.dumps(value), f"c{index}"
            ends = [*sorted(random.sample(range(1, len(whole)), min(3, len(whole) - 1))), None]
            parts = [whole[start:end] for start, end in zip([0, *ends], ends, strict=False)]
            so_far = [whole[:end] for end in ends]
            again = json.dumps(value, separators=(",", ":"))
            texts = random.choice([parts, so_far, [*parts, whole], [*parts, again], parts * 2])
            head = random.choice([(None, None), ("f", name)])
            if texts is not so_far and texts is not parts and random.random() < 0.5:
                head = (None, name)
            pieces += [piece(random.choice(["", "{}"]), "f", name, index)]
            pieces += [piece(each, *head, index) for each in texts]
            if random.random() < 0.3:
                pieces += [piece(whole, "f", name, random.choice([index, index + 5]))]
            calls.append(ToolCall("f", value, name))
        assert list(read(streamed(pieces)).tool_calls) == calls, (seed, pieces)


@pytest.mark.parametrize("head", [(), ("f", "a")])
def test_arguments_that_grow_as_whole_objects_are_one_call(head):
    values = [{"product": "la"}, {"product": "lamp"}, {"product": "lamp", "shelf": 3}]
    pieces = [piece("", "f", "a"), *(piece(each, *head) for each in values)]
    assert list(read(streamed(pieces)).tool_calls) == [ToolCall("f", values[-1], "a")]


def test_calls_that_differ_are_never_taken_for_a_repeat():
    one, two = '{"n": 1}', '{"n": 2}'
    for pieces in (
        [piece(one, "f", "a"), piece(one, "f", "b")],
        [piece(one, "f", index=0), piece(one, "f", index=1)],
        [piece(one, "f", "a"), piece(two, "f", "a")],
        [piece(one, "f", "a"), piece(two, "f", "a", index=1)],
    ):
        assert len(read(streamed(pieces)).tool_calls) == 2, pieces
    [call] = read(streamed([piece(one, "f", "a"), piece(two)])).tool_calls
    assert call.arguments == one + two


def test_the_other_formats_drop_a_call_that_is_sent_again():
    item = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
    block = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    line = {"message": {"tool_calls": [{"id": "a", "function": {"name": "f", "arguments": {}}}]}}
    streams = {
        "responses": sse(
            *[{"type": "response.output_item.done", "item": item}] * 2,
            {"type": "response.completed", "response": {"output": [item]}},
        ),
        "messages": sse(
            *({"type": "content_block_start", "index": n, "content_block": block} for n in (0, 1)),
            {"type": "message_delta", "delta": {"stop_reason": "tool_use"}},
            {"type": "message_stop"},
        ),
        "ollama": sse(line, line | {"done": True}),
    }
    for api, frames in streams.items():
        reply = read(Response(chunks=frames, headers=SSE), api)
        assert list(reply.tool_calls) == [ToolCall("f", {}, "a")], api
