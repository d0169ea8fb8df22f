"""Errors, retries and secrets, which all formats share."""

import email.utils
import logging
import pickle
import time
import traceback

import pytest

from crewai_py.errors import ConfigError, ModelError
from crewai_py.llm import LLM, OpenAI
from tests.llm.helpers import STOCK, Heard, ask, failure_of
from tests.support.model_server import APIS, KEY, client, error, model_server, sse
from tests.support.server import CLOSE, STALL, Response, refusing_url

SSE = {"content-type": "text/event-stream", "retry-after-ms": "0"}


def said(status, body):
    return Response(status, json=body)


@pytest.mark.parametrize(
    ("response", "reason", "words"),
    [
        (error(401, "Incorrect API key"), "auth", "OPENAI_API_KEY"),
        (said(400, [{"error": {"message": "API key not valid."}}]), "auth", "not valid"),
        (said(400, {"code": "x", "error": "Incorrect API key provided"}), "auth", "Incorrect"),
        (Response(403, body="error code: 1010"), "auth", "error code: 1010"),
        (error(402, "Pay up"), "quota", "Add credit"),
        (error(429, "Spent", type="insufficient_quota"), "quota", "waiting will not help"),
        (error(429, "Spent", code="credit_balance_exhausted"), "quota", "Spent"),
        (error(429, "Spent", code="project_spend_limit_exceeded"), "quota", "Spent"),
        (error(429, "Spent", details={"error_code": "org_spend_limit_reached"}), "quota", "Spent"),
        (error(400, "Spent", type="billing_error"), "quota", "Spent"),
        (error(400, "Your credit balance is too low"), "quota", "too low"),
        (said(403, {"error": "Your team has used all available credits"}), "quota", "team"),
        (
            error(429, "x", code="insufficient_quota", headers={"x-should-retry": "true"}),
            "quota",
            "",
        ),
        (error(404, "No such model"), "not_found", "model's name"),
        (said(400, {"message": "Invalid model: m", "type": "invalid_model"}), "not_found", ": m"),
        (error(400, "x", code="context_length_exceeded"), "overflow", "Shorten"),
        (error(400, "exceeds the context window"), "overflow", ""),
        (error(400, "exceeds the available context size"), "overflow", ""),
        (error(400, "This model's maximum prompt length is 9"), "overflow", ""),
        (error(400, "Please reduce the length of the messages"), "overflow", ""),
        (error(400, "exceeds the maximum number of tokens allowed (9)"), "overflow", ""),
        (Response(413, body="<h1>Too large</h1>"), "overflow", "Too large"),
        (error(400, '"auto" tool choice requires --enable-auto-tool-choice'), "no_tools", "react"),
        (error(404, "No endpoints found that support tool use."), "no_tools", ""),
        (error(400, "`tool calling` is not supported with this model"), "no_tools", ""),
        (error(400, "Blocked", code="content_filter"), "refusal", "Blocked"),
        (said(422, {"message": {"detail": [{"msg": "Bad rôle"}]}}), "bad_request", "Bad rôle"),
        (said(422, {"detail": [{"msg": "Field required"}]}), "bad_request", "Field required"),
        (error(400, "x", metadata={"raw": "upstream words"}), "bad_request", "upstream words"),
        (Response(301, headers={"location": "/elsewhere"}), "bad_request", "HTTP 301"),
        (error(500, "Final", headers={"x-should-retry": "false"}), "server", "Final"),
    ],
)
def test_fault_21_what_cannot_pass_fails_at_once_with_its_reason(response, reason, words):
    with model_server([response]) as server:
        failure = failure_of(server.llm(), tools=[STOCK])
    assert (failure.reason, failure.status) == (reason, response.status)
    assert words in str(failure)
    assert type(pickle.loads(pickle.dumps(failure))) is ModelError


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (error(408), "timeout"),
        (error(409), "server"),
        (error(429, "Reduce the length or the rate"), "rate_limit"),
        (Response(502, body=b"\xff" + b"<html>" * 10_000), "server"),
        (Response(500, body="[" * 100_000), "server"),
        (error(400, headers={"x-should-retry": "true"}), "bad_request"),
        (CLOSE, "unreachable"),
        (Response(raw=b"SSH-2.0\r\n\r\n"), "server"),
        (
            Response(chunks=sse({"type": "error", "error": {"type": "overloaded"}}), headers=SSE),
            "server",
        ),
        (Response(chunks=["event: error\ndata: Broke\n\n"], headers=SSE), "server"),
        (Response(chunks=["data: [DONE]\n\n"], headers=SSE), "server"),
        (said(200, {"choices": [{"message": {}, "finish_reason": "error"}]}), "server"),
    ],
)
def test_what_may_pass_is_tried_three_times(response, reason, waits):
    with model_server([response] * 3) as server:
        failure = failure_of(server.llm())
    assert (failure.reason, len(server.requests), len(waits)) == (reason, 3, 2)
    assert len(str(failure)) < 2500


def test_fault_21_waits_double_up_to_eight_seconds(waits):
    with model_server(lambda request: error(503, headers={})) as server:
        failure_of(server.llm(max_retries=6))
    for wait, most in zip(waits, [0.5, 1, 2, 4, 8, 8], strict=True):
        assert 0.75 * most <= wait <= most


@pytest.mark.parametrize(
    ("headers", "least", "most"),
    [
        ({"retry-after": "7"}, 7, 7),
        ({"retry-after": "7", "retry-after-ms": "1500"}, 1.5, 1.5),
        ({"retry-after": 60}, 50, 60),
        ({"retry-after": -60}, 0, 0),
        ({"retry-after": "soon"}, 0.3, 0.5),
        ({"retry-after": "-1", "retry-after-ms": "nan"}, 0.3, 0.5),
    ],
)
def test_fault_21_retry_after_is_honoured(headers, least, most, waits):
    if isinstance(ahead := headers["retry-after"], int):
        headers = {"retry-after": email.utils.formatdate(time.time() + ahead, usegmt=True)}
    with model_server([error(429, headers=headers), "Hi"]) as server:
        assert server.llm().call("Hi") == "Hi"
    assert least <= waits[0] <= most


def test_a_wait_of_an_hour_is_reported_instead_of_sat_out():
    with model_server([error(429, headers={"retry-after": "3600"})]) as server:
        assert "3600 s" in str(failure_of(server.llm()))


def test_a_missing_model_and_a_stopped_server_each_name_their_fix(waits):
    with model_server([said(404, {"error": "model 'qwen3' not found"})]) as server:
        assert "`ollama pull qwen3`" in str(failure_of(server.llm("ollama", "qwen3")))
    with refusing_url() as url:
        failures = {api: failure_of(client(api, url)) for api in ("ollama", "completions")}
    assert {each.reason for each in failures.values()} == {"unreachable"}
    assert ["`ollama serve`" in str(each) for each in failures.values()] == [True, False]


def test_a_bad_certificate_is_not_retried(waits):
    with model_server(tls=True) as server:
        failure = failure_of(server.llm())
    assert (failure.reason, waits) == ("unreachable", [])
    assert "certificate" in str(failure)


@pytest.mark.slow
def test_a_stream_is_over_at_its_final_frame_even_if_the_server_stays_silent():
    frames = sse({"choices": [{"delta": {"content": "Hi"}}]})
    with model_server(
        [Response(chunks=[*frames, "data: [DONE]\n\n", STALL], headers=SSE)]
    ) as server:
        assert ask(server.llm(), listener=Heard()).text == "Hi"


def test_streams_reuse_their_connection():
    with model_server(["a", "b"]) as server:
        llm = server.llm(stream=True)
        assert [llm.call("Hi"), llm.call("Hi")] == ["a", "b"]
    assert server.http.connections == 1


@pytest.mark.parametrize("status", [200, 401, 500])
@pytest.mark.parametrize("api", APIS)
def test_no_secret_shows_anywhere_even_when_the_server_echoes_it(api, status, caplog, waits):
    def echo(request):
        return Response(status, body=f"Who is {request.headers} at {request.target}?")

    caplog.set_level(logging.DEBUG)
    secrets = {"headers": {"X-Token": "Bearer header-secret"}, "api_key": KEY}
    with model_server(echo) as server:
        llm = client(api, server.url, **secrets)
        failure = failure_of(llm)
    chain, link = [], failure
    while link:
        chain.append(f"{link!r} {vars(link)}")
        link = link.__cause__ or link.__context__
    shown = f"{llm!r} {vars(llm)} {chain} {traceback.format_exception(failure)} {caplog.text}"
    assert "[hidden]" in str(failure)
    assert KEY not in shown
    assert "header-secret" not in shown


def test_secrets_in_a_url_are_sent_but_not_shown():
    with model_server([lambda request: error(401, f"Bad {request.target}")]) as server:
        url = server.url.replace("//", "//me:pass%40word@") + "/v1?key=query-secret"
        llm = OpenAI("m", base_url=url)
        shown = f"{failure_of(llm)} {llm!r} {vars(llm)}"
    request = server.requests[0]
    assert request.target == "/v1/chat/completions?key=query-secret"
    assert request.headers["authorization"] == "Basic bWU6cGFzc0B3b3Jk"
    assert not any(secret in shown for secret in ("query-secret", "pass"))


def test_a_placeholder_key_does_not_garble_an_error():
    with model_server([error(404, "Try ollama list")]) as server:
        assert "Try ollama list" in str(failure_of(server.llm(api_key="ollama")))


def test_a_mangled_key_is_refused_without_being_shown():
    with pytest.raises(ConfigError, match="Copy it again") as caught:
        LLM("gpt-4o", api_key="sk-abc\u200bdef").check()
    assert "sk-abc" not in str(caught.value)


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_a_token_function_is_asked_before_every_request(kind):
    tokens = iter(["first-token", "second-token", "third-token"])

    async def later():
        return next(tokens)

    with model_server(["a", error(503), "b"]) as server:
        llm = server.llm(api_key=later if kind == "async" else lambda: next(tokens))
        assert [llm.call("Hi"), llm.call("Hi")] == ["a", "b"]
    sent = [request.headers["authorization"] for request in server.requests]
    assert sent == ["Bearer first-token", "Bearer second-token", "Bearer third-token"]


def test_a_refused_token_is_replaced_once():
    tokens = (f"token-{number}" for number in range(9))
    with model_server([error(401), "a", error(401), error(401), error(401)]) as server:
        llm = server.llm(api_key=lambda: next(tokens))
        assert llm.call("Hi") == "a"
        assert failure_of(llm).reason == "auth"
        assert failure_of(server.llm(api_key=lambda: "always-the-same")).reason == "auth"


def test_a_broken_token_function_is_named():
    with model_server() as server:
        failure = failure_of(server.llm(api_key=lambda: 1 / 0))
        assert (failure.reason, type(failure.__cause__)) == ("auth", ZeroDivisionError)
        with pytest.raises(ConfigError, match="must return the token"):
            server.llm(api_key=lambda: None).call("Hi")


def test_a_redirect_is_named_without_its_secrets_and_not_followed():
    moved = Response(308, headers={"location": "//ann:pw@api.invalid/v2/chat?token=abc"})
    with model_server([moved]) as server, pytest.raises(ModelError) as caught:
        ask(server.llm())
    assert "redirects to //api.invalid/v2/chat. If that" in str(caught.value)


@pytest.mark.parametrize(
    ("keyword", "fix"),
    [("api_base", "base_url"), ("response_format", "output_type"), ("ssl_context", "cafile")],
)
def test_another_librarys_setting_is_refused_with_ours(keyword, fix):
    with pytest.raises(ConfigError, match=fix):
        LLM("openai/a", **{keyword: False})
