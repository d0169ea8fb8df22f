"""The host, seen from a raw socket."""

import asyncio
import contextlib
import json
import logging
import socket
import ssl
import threading
import time
import warnings

import pytest

from crewai_py import ConfigError, CrewError
from crewai_py.net.wire import ReplyParser
from crewai_py.serving.host import hosting
from crewai_py.serving.http import HostLimits
from tests.net.helpers import get
from tests.support.server import CERTS, eventually, trusting_context

GET = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"
POST = b"POST / HTTP/1.1\r\nHost: localhost\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"
START = {"type": "http.response.start", "status": 200}


def part(body, more=False):
    return {"type": "http.response.body", "body": body, "more_body": more}


async def echo(scope, receive, send):
    assert scope["type"] == "http"  # Which also tells the host that there is no lifespan.
    body, event = b"", {"more_body": True}
    while event.get("more_body"):
        event = await receive()
        body += event.get("body", b"")
    await send(START | {"headers": [(b"content-length", b"%d" % len(body))]})
    await send(part(body))


def http_only(handle):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            await handle(scope, receive, send)

    return app


def tls():
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(CERTS / "server.pem", CERTS / "test-only.key")
    return context


def connect(url):
    sock = socket.socket()
    sock.settimeout(5)
    sock.connect(("127.0.0.1", int(url.rpartition(":")[2])))
    return sock


@contextlib.contextmanager
def talking_to(app, **limits):
    with hosting(app, limits=HostLimits(**limits)) as url, connect(url) as sock:
        yield sock


def reply(sock, method="GET"):
    parser, body = ReplyParser(method, ""), b""
    while not parser.done:
        if data := sock.recv(1):
            body += parser.feed(data)
        else:
            parser.finish(clean=True)
    return parser.status, parser.headers, body


def rest(sock):
    data = b""
    with contextlib.suppress(ConnectionError):
        while piece := sock.recv(65536):
            data += piece
    return data


def test_one_connection_carries_plain_chunked_and_pipelined_requests():
    with talking_to(echo) as sock:
        sock.sendall(POST + b"Content-Length: 2\r\n\r\nab")
        assert reply(sock)[2] == b"ab"
        sock.sendall(CHUNKED + b"1;x=y\r\nc\r\n2\r\nde\r\n0\r\nT: 1\r\n\r\n\r\n" + GET)
        assert [reply(sock)[::2], reply(sock)[::2]] == [(200, b"cde"), (200, b"")]
        sock.sendall(POST + b"Connection: close\r\n\r\n" + GET)
        assert rest(sock).count(b"HTTP/1.1") == 1


def test_the_app_is_told_what_was_asked():
    seen = {}

    async def app(scope, receive, send):
        seen.update(scope)
        await echo(scope, receive, send)

    with talking_to(app) as sock:
        sock.sendall(b"PUT http://a:1/caf%C3%A9?q=%20 HTTP/1.1\r\nHost: a:1\r\nX: 1\r\nx:2\r\n\r\n")
        assert "date" in reply(sock)[1]
        assert seen["client"] == sock.getsockname()
    assert (seen["method"], seen["path"], seen["query_string"]) == ("PUT", "/café", b"q=%20")
    assert seen["headers"] == [(b"host", b"a:1"), (b"x", b"1"), (b"x", b"2")]


@pytest.mark.parametrize(
    ("request_", "ending"),
    [
        (POST + b"Connection: close\r\n\r\n", b"\r\n\r\n1\r\na\r\n1\r\nb\r\n0\r\n\r\n"),
        (b"GET / HTTP/1.0\r\n\r\n", b"GMT\r\n\r\nab"),
        (b"HEAD / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n", b"GMT\r\n\r\n"),
    ],
)
def test_a_stream_is_framed_as_the_caller_can_read_it(request_, ending):
    @http_only
    async def app(scope, receive, send):
        for event in (START, part(b"a", True), part(b"", True), part(b"b")):
            await send(event)

    with talking_to(app) as sock:
        sock.sendall(request_)
        assert rest(sock).endswith(ending)


def test_continue_is_sent_only_for_a_body_that_is_wanted():
    head = POST + b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n"
    with talking_to(echo, max_body_bytes=5) as sock:
        sock.sendall(head % 1)
        assert sock.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
        sock.sendall(b"a")
        assert reply(sock)[2] == b"a"
        sock.sendall(head % 6)
        assert rest(sock).startswith(b"HTTP/1.1 413")


def test_a_body_that_the_app_left_unread_is_never_taken_for_a_request():
    @http_only
    async def app(scope, receive, send):
        await send(START)
        await send(part(b""))

    with talking_to(app) as sock:
        sock.sendall(POST + b"Content-Length: %d\r\n\r\n" % len(GET))
        assert reply(sock)[1]["connection"] == "close"
        sock.sendall(GET)
        assert rest(sock) == b""


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (b"hello\r\n", 400),
        (b"\x16\x03\x01", 400),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
        (b"GET /" + b"a" * 70_000, 431),
        (POST + b"A: b\r\n" * 201 + b"\r\n", 431),
        (POST + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n" + GET, 400),
        (POST + b"Content-Length: 9999999\r\n\r\n" + b"a" * 3_000_000, 413),
        (CHUNKED + b"3e8\r\n%b\r\n" % (b"a" * 1000) * 200, 413),
        (CHUNKED + b"10000\r\n%b\r\nzz\r\n" % (b"a" * 65536), 400),
        (POST + b"Expect: more\r\n\r\n", 417),
        (POST, 408),
        (POST + b"Content-Length: 5\r\n\r\nab", 408),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_a_bad_request_gets_one_4xx_and_then_a_closed_connection(request_, status, caplog):
    patience = 0.05 if status == 408 else 5
    with talking_to(echo, max_body_bytes=100_000, client_timeout=patience) as sock:
        sock.sendall(request_)
        got, _, body = reply(sock)
        assert (got, rest(sock)) == (status, b"")
        assert json.loads(body)["error"].endswith(".")
    assert not caplog.records


@pytest.mark.slow
def test_a_trickle_runs_out_of_time_though_it_never_pauses_for_long():
    with talking_to(echo, client_timeout=0.1) as sock:
        sock.sendall(POST + b"Content-Length: 1000\r\n\r\n")
        for _ in range(10):
            sock.sendall(b"a")
            time.sleep(0.02)
        sock.settimeout(0.05)
        assert reply(sock)[0] == 408


@pytest.mark.parametrize("secure", [False, True])
def test_a_silent_caller_is_dropped(secure):
    limits = HostLimits(client_timeout=0.05)
    context = tls() if secure else None
    with hosting(echo, ssl_context=context, limits=limits) as url, connect(url) as sock:
        assert rest(sock) == b""


def test_a_caller_who_does_not_read_holds_the_app_back_and_is_dropped():
    sent, ended = [], threading.Event()

    @http_only
    async def flood(scope, receive, send):
        await send(START)
        try:
            while True:
                sent.append(await send(part(b"a" * 2**20, True)))
        except OSError:
            ended.set()

    with talking_to(flood, client_timeout=0.1) as sock:
        sock.sendall(GET)
        assert ended.wait(5)
    assert len(sent) < 50


def test_an_app_that_does_not_read_holds_the_caller_back():
    @http_only
    async def deaf(scope, receive, send):
        await asyncio.Event().wait()

    with talking_to(deaf, max_body_bytes=2**40, shutdown_timeout=0.01) as sock:
        sock.sendall(POST + b"Content-Length: 99999999999\r\n\r\n")
        sock.settimeout(0.1)
        with pytest.raises(TimeoutError):
            for _ in range(100):
                sock.sendall(b"a" * 2**20)


def test_at_the_limit_idle_connections_give_way_and_busy_ones_do_not():
    waiting = POST + b"Expect: 100-continue\r\nContent-Length: 1\r\n\r\n"
    with hosting(echo, limits=HostLimits(max_connections=1)) as url:
        idle, busy = connect(url), connect(url)
        with idle, busy:
            busy.sendall(waiting)
            assert b"100" in busy.recv(99)
            with connect(url) as refused:
                assert rest(idle) == rest(refused) == b""
            busy.sendall(b"a")
            assert reply(busy)[2] == b"a"


@pytest.mark.parametrize(
    ("events", "answer"),
    [
        ([], b"HTTP/1.1 500"),
        ([part(b"a")], b"HTTP/1.1 500"),
        ([START | {"headers": [(b"a", b"1\r\nb: 2")]}], b"HTTP/1.1 500"),
        ([START | {"headers": [(b"content-length", b"1")]}, part(b"ab")], b"HTTP/1.1 500"),
        ([START, part(b"a", True)], b"HTTP/1.1 200"),
    ],
)
def test_a_faulty_app_is_logged_and_its_reply_never_looks_whole(events, answer, caplog):
    @http_only
    async def app(scope, receive, send):
        for event in events:
            await send(event)

    with talking_to(app) as sock:
        sock.sendall(GET)
        data = rest(sock)
    assert data.startswith(answer)
    assert not data.endswith(b"0\r\n\r\n")
    assert [record.levelno for record in caplog.records] == [logging.ERROR]


def test_tls_carries_large_bodies_and_outlives_a_caller_who_lacks_it(caplog):
    body = bytes(range(256)) * 8000
    with hosting(echo, ssl_context=tls()) as url:
        with connect(url) as plain:
            plain.sendall(GET)
            assert b"HTTP" not in rest(plain)
        assert get(url, "POST", body=body, ssl_context=trusting_context()).body == body
    assert url.startswith("https://")
    assert not caplog.records


@pytest.mark.slow
def test_shutdown_lets_a_request_finish_then_ends_streams_then_the_lifespan():
    story = []

    async def app(scope, receive, send):
        if scope["type"] == "lifespan":
            scope["state"]["word"] = b"done"
            for _ in range(2):
                story.append(stage := (await receive())["type"])
                await send({"type": f"{stage}.complete"})
            return
        await receive()
        await send(START)
        story.append("started")
        if scope["method"] == "GET":
            await asyncio.sleep(0.1)
            await send(part(scope["state"]["word"]))
        else:
            story.append((await receive())["type"])

    with contextlib.ExitStack() as stack:
        with hosting(app, limits=HostLimits(shutdown_timeout=0.3)) as url:
            idle, stream, slow = (stack.enter_context(connect(url)) for _ in range(3))
            stream.sendall(POST + b"\r\n")
            slow.sendall(GET)
            assert eventually(lambda: len(story) == 3)
        assert (reply(slow)[2], rest(idle)) == (b"done", b"")
    assert story[3:] == ["http.disconnect", "lifespan.shutdown"]


def test_a_failed_start_and_a_taken_port_are_errors_that_say_so():
    async def app(scope, receive, send):
        await send({"type": "lifespan.startup.failed", "message": "No database."})

    with pytest.raises(CrewError, match="No database"), hosting(app):
        pass
    with hosting(echo) as url, pytest.raises(ConfigError, match="another host= or port="):
        hosting(echo, port=int(url.rpartition(":")[2])).__enter__()


def test_a_handshake_that_never_comes_does_not_hold_up_a_shutdown(caplog):
    with contextlib.ExitStack() as stack:
        with hosting(echo, ssl_context=tls(), limits=HostLimits(shutdown_timeout=600)) as url:
            silent = stack.enter_context(connect(url))
            assert get(url, ssl_context=trusting_context()).status == 200
        assert (rest(silent), caplog.records) == (b"", [])


def test_a_caller_who_arrives_at_the_shutdown_leaves_no_open_socket_and_no_error(caplog):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(40):
            with socket.socket() as late, hosting(echo) as url:
                time.sleep(0.001)
                late.setblocking(False)
                late.connect_ex(("127.0.0.1", int(url.rpartition(":")[2])))
    assert ([str(each.message) for each in caught], caplog.records) == ([], [])
