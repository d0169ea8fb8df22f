"""Bedrock: credentials, regions, the Converse format and its binary stream."""

import contextlib
import json
import os
import pickle
import random
import subprocess
from pathlib import Path

import pytest

from crewai_py import Agent, ConfigError
from crewai_py.compat.models import LLM as CrewAILLM
from crewai_py.llm import LLM, Bedrock, Document, Fallback, Image, Message, ToolCall, ToolSpec
from crewai_py.llm.eventstream import EventStreamParser
from crewai_py.net.wire import NetError
from tests.llm.bedrock_server import (
    CLAUDE,
    MODELS,
    STREAM,
    bedrock,
    event,
    events_of,
    exception,
    frame,
    refusal,
    reply,
    use,
)
from tests.llm.helpers import COUNT, PNG, STOCK, Heard, ask, failure_of, history
from tests.support.server import Response

KEYS = ("AKIDEXAMPLE", "secret/of+the/test", "session-token-of-the-test")
SIGNED = {"reasoningContent": {"reasoningText": {"text": "Look it up.", "signature": "c2ln"}}}
REDACTED = {"reasoningContent": {"redactedContent": "aGlkZGVu"}}
HI = reply({"text": "Hi"})


@pytest.fixture
def aws_keys(monkeypatch):
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
    for name, value in zip(names, KEYS, strict=True):
        monkeypatch.setenv(name, value)


def stock(product: str) -> int:
    """Units of a product in stock."""
    return 7


@pytest.mark.parametrize("stream", [False, True])
def test_an_agent_calls_a_tool_and_sends_signed_reasoning_back(stream):
    first = [SIGNED, REDACTED, {"text": "Wait."}, use("stock", product="lämps")]
    cached = {"cacheReadInputTokens": 100, "cacheWriteInputTokens": 1000}
    with bedrock(reply(*first), reply({"text": "Seven."}, **cached)) as server:
        llm = server.llm(stream=stream, thinking=2000, price=(4, 0, 0))
        result = Agent("Clerk", llm=llm, tools=[stock]).kickoff("How many lämps?")
    usage, sent = result.token_usage, server.requests[1]
    assert (result.raw, usage.prompt_tokens, usage.cached_prompt_tokens) == ("Seven.", 1120, 100)
    assert usage.cost == pytest.approx((20 * 4 + 1000 * 5) / 1e6)
    assert sent.path == f"/model/{CLAUDE.replace(':', '%3A')}/converse" + "-stream" * stream
    assert sent.json["messages"][1]["content"] == first
    assert sent.json["messages"][2]["content"] == [
        {"toolResult": {"toolUseId": "tooluse_stock", "content": [{"text": "7"}]}},
        {"cachePoint": {"type": "default"}},
    ]
    assert sent.json["additionalModelRequestFields"]["thinking"]["budget_tokens"] == 2000


def test_a_model_with_no_settings_is_sent_the_messages_alone():
    with bedrock() as server:
        assert server.llm("us.amazon.nova-micro-v1:0").call("Hello") == "Hi"
    assert server.requests[0].json == {
        "messages": [{"role": "user", "content": [{"text": "Hello"}]}]
    }


def test_a_pdf_goes_as_a_document_to_a_model_that_reads_them(tmp_path):
    (path := tmp_path / "May_invoice.pdf").write_bytes(b"%PDF-1.4 lamps")
    with bedrock() as server:
        Agent("Clerk", llm=Fallback(server.llm())).kickoff("Read it.", input_files=[path])
        assert not server.llm("us.amazon.nova-micro-v1:0").takes_documents
    document = server.requests[0].json["messages"][0]["content"][0]["document"]
    assert (document["format"], document["source"]) == ("pdf", {"bytes": "JVBERi0xLjQgbGFtcHM="})


def test_reasoning_goes_back_only_if_signed_and_only_to_its_maker():
    unsigned = {"reasoningContent": {"reasoningText": {"text": "Hm."}}}
    with bedrock(reply(SIGNED, use("stock")), reply(unsigned, use("stock")), HI) as server:
        nova, heard = server.llm("us.amazon.nova-pro-v1:0"), Heard()
        second = ask(nova, history(ask(server.llm(), tools=[STOCK])), tools=[STOCK], listener=heard)
        ask(nova, history(second), tools=[STOCK])
    assert second.reasoning == heard.shown("reasoning") == "Hm."
    assert not any(b"reasoningContent" in each.body for each in server.requests)


def random_history(chance):
    def files():
        names = chance.choices(["a.pdf", "Ünï  code_.pdf", "…"], k=chance.randrange(3))
        images = [Image.load(PNG)] * chance.randrange(2)
        return {"images": images, "documents": [Document(b"%PDF-", name=each) for each in names]}

    messages = []
    for turn in range(chance.randrange(7)):
        role, words = chance.choice(["system", "user", "assistant"]), chance.choice(["", " ", "Hi"])
        ids = chance.sample(["call_", "functions.stock:", "x" * 70], chance.randrange(3))
        name, arguments = chance.choice(["stock", "no such.tool"]), chance.choice([{}, "{broken"])
        calls = [ToolCall(name, arguments, f"{each}{turn}") for each in ids if role == "assistant"]
        messages.append(
            Message(role, words, tool_calls=calls, **(files() if role == "user" else {}))
        )
        for call in calls:
            failed = chance.random() < 0.3
            messages.append(Message("tool", words, files()["images"], answers=call, failed=failed))
    return messages


def send_random_requests(server, model, count):
    chance = random.Random(model)
    bare = ToolSpec("bare", "", {"type": "object", "properties": {}})
    llm = server.llm(model, region_name="eu-west-1", temperature=0.5, reasoning_effort="low")
    for _ in range(count):
        fields = {
            "tools": chance.choice([[], [STOCK, bare]]),
            "tool_choice": chance.choice(["auto", "auto", "none"]),
            "output_schema": chance.choice([None, COUNT]),
            "stop": chance.choice([(), ("END", " ")]),
        }
        assert ask(llm, random_history(chance), **fields).text == "Hi"


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_any_history_is_one_that_the_model_takes(model):
    with bedrock() as server:
        send_random_requests(server, model, 40)


@pytest.mark.interop
def test_botocore_makes_the_same_signature_and_accepts_every_body(aws_keys):
    if not (python := os.environ.get("CREWAI_PY_SDK_PYTHON")):
        pytest.skip("needs CREWAI_PY_SDK_PYTHON: a Python with .ci/interop-sdks.txt installed")
    requests = []
    for model, below in zip(MODELS, ["", "/a%20b/c?z=1&a=x%2Fy&m"] * 4, strict=False):
        with bedrock() as server:
            origin, server.url = server.url, server.url + below
            send_random_requests(server, model, 25)
        for each in server.requests:
            sent = {
                "url": origin + each.target,
                "headers": each.headers,
                "body": each.body.decode(),
            }
            requests.append(sent | {"model": model, "region": "eu-west-1"})
    done = subprocess.run(
        [python, "-I", Path(__file__).with_name("botocore_checks.py")],
        input=json.dumps({"keys": KEYS, "requests": requests}).encode(),
        stdout=subprocess.PIPE,
        check=True,
        timeout=120,
    )
    ours = [{"authorization": each["headers"]["authorization"], "faults": []} for each in requests]
    assert json.loads(done.stdout) == ours


# Addresses and credentials


@pytest.mark.parametrize(
    ("model", "options", "region", "window"),
    [
        (f"bedrock/{CLAUDE}", {}, "us-west-2", 200_000),
        ("aws/global.anthropic.claude-opus-4-6-v1", {}, "us-west-2", 1_000_000),
        (
            "bedrock/converse/amazon.nova-pro-v1:0",
            {"region_name": "ca-west-1"},
            "ca-west-1",
            300_000,
        ),
        ("eu.amazon.nova-micro-v1:0", {}, "us-west-2", 128_000),
        (f"bedrock/{MODELS[-1]}", {}, "eu-west-1", None),
        (f"arn:aws:bedrock:us-east-2:1:inference-profile/{CLAUDE}", {}, "us-east-2", 200_000),
    ],
)
def test_a_name_gives_the_region_and_the_window(model, options, region, window, monkeypatch):
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-west-2")
    llm = LLM(model, **options)
    assert type(llm) is Bedrock
    assert llm.base_url == f"https://bedrock-runtime.{region}.amazonaws.com"
    assert llm.context_window == window


def test_what_is_missing_is_named(monkeypatch):
    with pytest.raises(ConfigError, match="AWS_REGION"):
        Bedrock(CLAUDE).check()
    llm = Bedrock(CLAUDE, region_name="us-east-1")
    with pytest.raises(ConfigError, match=r"AWS_BEARER_TOKEN_BEDROCK.*AWS_ACCESS_KEY_ID"):
        llm.check()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "id")
    with pytest.raises(ConfigError, match="go together"):
        llm.check()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    llm.check()


def test_the_api_keys_variable_goes_only_to_aws_or_its_own_address(aws_keys, monkeypatch):
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "key-of-the-environment")
    with bedrock() as server:
        server.llm().call("Hi")
        server.llm(api_key="given-key").call("Hi")
        monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", server.url)
        Bedrock(CLAUDE).call("Hi")
        Bedrock(CLAUDE, aws_access_key_id="GIVEN", aws_secret_access_key="secret").call("Hi")
    assert [each.headers["authorization"].split("/")[0] for each in server.requests] == [
        "AWS4-HMAC-SHA256 Credential=AKIDEXAMPLE",
        "Bearer given-key",
        "Bearer key-of-the-environment",
        "AWS4-HMAC-SHA256 Credential=GIVEN",
    ]
    assert "x-amz-security-token" not in server.requests[3].headers


def test_keys_are_read_for_each_request_and_shown_nowhere(aws_keys, monkeypatch):
    echo = refusal(f"The canonical string should have been x-amz-security-token:{KEYS[2]}", 403)
    with bedrock(echo, HI) as server:
        llm = server.llm()
        failure, pickled = failure_of(llm), pickle.dumps(llm)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "ROTATED")
        pickle.loads(pickled).call("Hi")
    assert failure.reason == "auth"
    assert not any(each in f"{failure} {llm!r} {vars(llm)} {pickled}" for each in KEYS)
    assert "Credential=ROTATED/" in server.requests[1].headers["authorization"]


def test_a_gateway_in_openais_format_gets_the_whole_name():
    llm = LLM(f"bedrock/{CLAUDE}", base_url="http://gateway:4000/v1")
    assert (llm.provider, llm.model) == ("compatible", f"bedrock/{CLAUDE}")


def test_crewais_keywords_reach_their_fields():
    settings = {"aws_access_key_id": "ID", "aws_secret_access_key": "secret", "top_k": 3}
    guardrail = {"guardrailIdentifier": "g", "guardrailVersion": "1"}
    with bedrock() as server:
        settings |= {"base_url": server.url, "guardrail_config": guardrail}
        CrewAILLM(f"bedrock/{CLAUDE}", aws_region_name="eu-west-3", **settings).call("Hi")
    sent = server.requests[0]
    assert "/eu-west-3/bedrock/" in sent.headers["authorization"]
    assert sent.json["guardrailConfig"] == guardrail
    assert sent.json["additionalModelRequestFields"] == {"top_k": 3}


# Failures


def stream_of(*frames):
    return Response(chunks=list(frames), headers=STREAM)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (refusal("The provided model identifier is invalid."), "not_found"),
        (
            refusal("Invocation of model ID m with on-demand throughput isn't supported."),
            "not_found",
        ),
        (refusal("Input is too long for requested model."), "overflow"),
        (refusal("This model doesn't support tool use."), "no_tools"),
        (refusal("Too many tokens, please wait before trying again.", 429), "rate_limit"),
        (refusal("Too many tokens per day, please wait before trying again.", 429), "quota"),
        (refusal("The security token included in the request is expired", 403), "auth"),
        (refusal("The system encountered an unexpected error.", 424), "server"),
        (reply(stop="malformed_tool_use"), "bad_call"),
        (stream_of(exception("throttlingException", "Too many tokens.")), "rate_limit"),
        (stream_of(exception("validationException", "Unknown field.")), "bad_request"),
        (stream_of(exception("modelStreamErrorException", "It broke.")), "server"),
        (stream_of(*list(events_of(HI))[:-2]), "server"),
        (stream_of(b"".join(events_of(HI))[:-3]), "server"),
        (stream_of(event("contentBlockDelta", delta=[])), "server"),
    ],
)
def test_a_failure_has_its_reason(step, reason):
    with bedrock(step) as server:
        assert failure_of(server.llm(), tools=[STOCK]).reason == reason


@pytest.mark.parametrize(
    ("stop", "finish"), [("max_tokens", "length"), ("guardrail_intervened", "refusal")]
)
def test_a_reply_that_was_stopped_says_so(stop, finish):
    with bedrock(reply({"text": "So"}, stop=stop)) as server:
        assert ask(server.llm()).finish_reason == finish


@pytest.mark.parametrize(
    ("complaint", "gone"),
    [
        (refusal("This model doesn't support tool use in streaming mode."), "converse-stream"),
        (refusal("This model doesn't support system messages."), '"system"'),
        (refusal("Your request did not allow prompt caching.", 403), "cachePoint"),
        (refusal("This model doesn't support the stopSequences field."), "stopSequences"),
        (refusal("`temperature` and `top_p` cannot both be specified."), "temperature"),
    ],
)
def test_what_a_model_refuses_is_left_out_from_then_on(complaint, gone):
    messages = [Message("system", "Be brief."), Message("user", "Hi")]
    with bedrock(complaint, HI) as server:
        llm, heard = server.llm(temperature=0.1, top_p=0.9, stop="END"), Heard()
        ask(llm, messages, tools=[STOCK], listener=heard)
        ask(llm, messages, tools=[STOCK], listener=Heard())
    sent = [each.path + each.body.decode() for each in server.requests]
    assert [gone in each for each in sent] == [True, False, False]
    assert "Be brief." in sent[-1]
    assert heard.shown() == "Hi"


# The event stream


def parsed(data, chance):
    parser, events, start = EventStreamParser(), [], 0
    while start < len(data):
        end = start + chance.choice([1, 3, 50, 1000])
        events += parser.feed(data[start:end])
        start = end
    return events + parser.finish()


def random_frames(chance):
    sizes = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
    for number in range(chance.randrange(1, 6)):
        kinds = chance.sample(list(sizes), 3)
        others = b"".join(b"\x01h%c%b" % (kind, chance.randbytes(sizes[kind])) for kind in kinds)
        others += b"\x01b\x06\x00\x02\xff\xfe"
        fields = {"text": "".join(chance.choices('a"\n\0é🙂', k=chance.randrange(40)))}
        payload = json.dumps(fields, ensure_ascii=False).encode()
        yield frame({":event-type": f"e{number}"}, payload, others), {f"e{number}": fields}


def test_frames_cut_anywhere_give_their_events_and_damage_is_always_noticed():
    chance = random.Random(1)
    for _ in range(300):
        frames, expected = zip(*random_frames(chance), strict=True)
        data = bytearray(b"".join(frames))
        assert tuple(json.loads(each.data) for each in parsed(data, chance)) == expected
        with pytest.raises(NetError, match="no end"):
            parsed(data[: -chance.randrange(1, 16)], chance)
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        with pytest.raises(NetError, match="checksum"):
            parsed(data, chance)


def test_any_headers_under_a_right_checksum_are_read_or_refused():
    chance, read = random.Random(2), 0
    for _ in range(1000):
        headers = bytes(chance.choices([*range(11), 255], k=chance.randrange(12)))
        with contextlib.suppress(NetError):
            read += len(parsed(frame({}, chance.randbytes(5), headers), chance))
    assert 0 < read < 1000
