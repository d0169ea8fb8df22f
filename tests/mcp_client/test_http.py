"""The HTTP transports, against scripted servers."""

import asyncio
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from crewai_py.errors import OutcomeUnknown
from crewai_py.mcp import MCPError, MCPServerHTTP
from crewai_py.mcp.protocol import decode_header, encode_header
from tests.mcp_client.peer import notice, text
from tests.mcp_client.scripted import STREAM, Web, both_eras, event, old_web, posted
from tests.support.server import CLOSE, STALL, Response, eventually, refusing_url, serve

TWO = ("add", {"a": 1, "b": 1})
slow = pytest.mark.slow


def test_a_modern_request_repeats_its_routing_in_headers():
    region = {"type": "string", "x-mcp-header": "Region"}
    flag = {"type": ["boolean", "null"], "x-mcp-header": "Dry"}
    schema = {"properties": {"where": {"properties": {"region": region}}, "dry": flag}}
    with serve(Web(tools=[{"name": "run", "inputSchema": schema}])) as web:
        MCPServerHTTP(web.url).call_tool("run", {"where": {"region": "é\r\nX: 1"}, "dry": None})
    sent = {name: value for name, value in web.requests[-1].headers.items() if "mcp-" in name}
    assert sent == {
        "mcp-protocol-version": "2026-07-28",
        "mcp-method": "tools/call",
        "mcp-name": "run",
        "mcp-param-region": "=?base64?w6kNClg6IDE=?=",
    }


def test_any_text_survives_a_header():
    rng = random.Random(35)
    for _ in range(500):
        value = "".join(
            rng.choices(["a", " ", "\n", "\t", "é", "=?base64?", "?="], k=rng.randrange(5))
        )
        sent = encode_header(value)
        assert sent.isascii() and sent.isprintable() and sent == sent.strip()
        assert decode_header(sent) == value


def test_a_legacy_session_is_kept_renewed_and_ended():
    web = Web(era="legacy")
    with serve(web) as http, MCPServerHTTP(http.url) as server:
        server.call_tool(*TWO)
        assert http.requests[-1].headers["mcp-protocol-version"] == "2025-06-18"
        web.sessions.clear()
        with ThreadPoolExecutor(4) as pool:
            assert [each.text for each in pool.map(lambda _: server.call_tool(*TWO), "abcd")] == [
                "2"
            ] * 4
        assert web.sessions == {"s2"}
    assert web.sessions == set()


def test_a_server_that_is_replaced_by_one_of_the_other_era_is_greeted_again():
    web = Web(era="legacy")
    with serve(web) as http, MCPServerHTTP(http.url) as server:
        web.peer.era = "modern"
        assert server.call_tool(*TWO).text == "2"


@pytest.mark.parametrize("ending", [[], [CLOSE]], ids=["clean", "cut"])
def test_a_legacy_stream_that_ends_early_is_resumed_and_the_call_not_repeated(ending):
    calls = []

    def start(request):
        calls.append(request.json["id"])
        return Response(chunks=["id: e1\nretry: 10\ndata:\n\n", *ending], headers=STREAM)

    def handle(request):
        if request.headers.get("last-event-id") != "e1":
            return web(request)
        answer = {"jsonrpc": "2.0", "id": calls[0], "result": text("late")}
        return Response(chunks=[event(answer)], headers=STREAM)

    web = Web(start, era="legacy")
    with serve(handle) as http:
        assert MCPServerHTTP(http.url).call_tool(*TWO).text == "late"
    assert len(calls) == 1


@both_eras
def test_cancelling_a_call_tells_the_server(era):
    async def cancel(server):
        call = asyncio.create_task(server.call_tool_async(*TWO))
        assert await asyncio.to_thread(eventually, lambda: "tools/call" in posted(http))
        call.cancel()
        await asyncio.wait([call])

    with serve(Web(lambda request: STALL, era=era)) as http, MCPServerHTTP(http.url) as server:
        asyncio.run(cancel(server))
        if era == "legacy":
            assert eventually(lambda: posted(http)[-1] == "notifications/cancelled")
        else:
            assert eventually(lambda: http.open_connections == 1)  # The idle one of the handshake.
            assert posted(http)[-1] == "tools/call"


def stream(*chunks):
    return lambda: Response(chunks=chunks, headers=STREAM)


def endless(chunk, headers=STREAM):
    return lambda: Response(chunks=itertools.repeat(chunk), headers=headers)


@pytest.mark.slow
@both_eras
@pytest.mark.parametrize(
    ("response", "timeout", "complaint"),
    [
        (lambda: CLOSE, 9, "broke off"),
        (stream(": hi\n\n", CLOSE), 9, "broke off"),
        (stream(": hi\n\n"), 9, "ended its reply without an answer"),
        (lambda: Response(202), 9, "ended its reply without an answer"),
        (lambda: Response(body="<h1>Sign in</h1>"), 9, "not MCP: <h1>Sign in"),
        (stream("data: oops\n\n"), 9, "not MCP: oops"),
        (lambda: Response(raw=b"\x00garbage\r\n\r\n"), 9, "broke off"),
        (lambda: Response(504, body="Gateway timeout"), 9, "status 504. Gateway timeout"),
        pytest.param(lambda: STALL, 1, "did not answer tools/call within 1 seconds", marks=slow),
        pytest.param(endless(event(notice("x")) * 99), 1, "did not answer", marks=slow),
        pytest.param(endless(event(notice("ping") | {"id": 1})), 1, "did not answer", marks=slow),
        pytest.param(endless(b"x" * 2**16), 9, "over the limit of 32 MiB", marks=slow),
        pytest.param(endless(b"x" * 2**16, {}), 9, "over the limit of 32 MiB", marks=slow),
    ],
)
def test_a_call_with_no_answer_is_in_doubt_and_sent_once(era, response, timeout, complaint):
    with serve(Web(lambda request: response(), era=era)) as http:
        began = time.monotonic()
        with pytest.raises(OutcomeUnknown, match=complaint):
            MCPServerHTTP(http.url, timeout=timeout).call_tool(*TWO)
        assert time.monotonic() - began < timeout + 3
    assert posted(http).count("tools/call") == 1


@pytest.mark.parametrize("status", [403, 429, 503])
def test_a_call_that_was_turned_away_has_only_failed(status):
    with (
        serve(Web(lambda request: Response(status))) as http,
        pytest.raises(MCPError, match=f"status {status}"),
    ):
        MCPServerHTTP(http.url).call_tool(*TWO)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("response", "complaint"),
    [
        (Response(404), "status 404. Check its url="),
        (Response(body="<html>A home page</html>"), "not MCP: <html>A home page"),
        (Response(307, headers={"location": "/"}), "redirects in a circle"),
        (STALL, "did not connect within 0.3 seconds"),
    ],
)
def test_what_is_no_mcp_server(response, complaint):
    with serve(response) as http, pytest.raises(MCPError, match=complaint):
        MCPServerHTTP(http.url, connect_timeout=0.3 if response is STALL else 9).open()


def test_nothing_listens():
    with refusing_url() as url, pytest.raises(MCPError, match=f"cannot be reached.*{url}"):
        MCPServerHTTP(url).call_tool(*TWO)


def test_a_redirect_is_followed_only_within_the_origin():
    def handle(request):
        moves = {"/mcp": "/mcp/", "/away": other.url}
        location = moves.get(request.path)
        return Response(307, headers={"location": location}) if location else web(request)

    web = Web()
    with serve(Web()) as other, serve(handle) as http:
        assert MCPServerHTTP(f"{http.url}/mcp", token="abc").call_tool(*TWO).text == "2"
        assert http.requests[-1].headers["authorization"] == "Bearer abc"
        with pytest.raises(MCPError, match=f"sends us on to {other.url}"):
            MCPServerHTTP(f"{http.url}/away").ping()
    assert other.connections == 0


def test_the_old_transport_is_detected_and_reconnects():
    heard = []
    with old_web() as (web, http), MCPServerHTTP(f"{http.url}/sse", token="abc") as server:
        server.call_tool("count", {"to": 2}, on_progress=lambda *said: heard.append(said[0]))
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(server.call_tool, "wait", {"seconds": 2})
            assert eventually(lambda: posted(http).count("tools/call") == 2)
            web.outbox.put(None)
            assert isinstance(waiting.exception(), OutcomeUnknown)
        assert server.call_tool(*TWO).text == "2"
    assert heard == [1, 2]
    assert {each.headers["authorization"] for each in http.requests} == {"Bearer abc"}


def test_the_old_transport_posts_to_no_other_origin():
    with (
        serve(Web()) as other,
        old_web(endpoint=f"{other.url}/inbox") as (_, http),
        pytest.raises(MCPError, match=f"sends us on to {other.url}"),
    ):
        MCPServerHTTP(http.url, token="abc").ping()
    assert other.connections == 0
