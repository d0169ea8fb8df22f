import asyncio
import contextvars
import gc
import os
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from crewai_py.net import NetError, pool, request
from tests.net.helpers import all_closed, failure, fetch, get
from tests.support.server import (
    CA_FILE,
    CLOSE,
    STALL,
    Response,
    eventually,
    serve,
    trusting_context,
)

both = pytest.mark.parametrize("tls", [False, True])


@pytest.fixture
def trusted(monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", CA_FILE)


def in_turn(url, times):
    async def main():
        return [(await fetch(url, timeout=10)).body for _ in range(times)]

    return asyncio.run(main())


def run_script(script, *arguments):
    command = [sys.executable, "-X", "dev", "-c", script, *arguments]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=30)


@both
def test_one_connection_serves_a_loop_and_ends_with_it(tls, trusted):
    with serve([Response(body="a"), Response(chunks=["b"]), Response(204)], tls=tls) as server:
        assert in_turn(server.url, 3) == [b"a", b"b", b""]
        assert server.connections == 1
        assert eventually(lambda: server.open_connections == 0)


@pytest.mark.parametrize(
    "first",
    [
        b"HTTP/1.1 200 OK\r\nConnection: Close\r\nContent-Length: 1\r\n\r\na",
        b"HTTP/1.0 200 OK\r\nContent-Length: 1\r\n\r\na",
        b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\naHTTP/1.1 200 Unasked\r\n\r\n",
    ],
)
def test_a_connection_in_doubt_is_not_used_again(first):
    with serve([Response(raw=[first, STALL]), Response(body="b")]) as server:
        assert in_turn(server.url, 2) == [b"a", b"b"]


@both
@pytest.mark.parametrize(
    "replies",
    [[Response(body="a", close=True)], [Response(body="a"), CLOSE]],
    ids=["while idle", "as it is used"],
)
def test_a_kept_connection_that_the_server_closed_is_replaced(replies, tls, trusted):
    with serve([*replies, Response(body="b")], tls=tls) as server:
        assert in_turn(server.url, 2) == [b"a", b"b"]
    assert server.connections == 2


@pytest.mark.parametrize("replies", [[CLOSE, CLOSE], [Response(raw=b"H")]])
def test_a_request_is_sent_again_only_once_and_only_if_nothing_came(replies):
    with serve([Response(), *replies]) as server, pytest.raises(NetError, match="closed"):
        in_turn(server.url, 2)
    assert len(server.requests) == 1 + len(replies)


def test_what_a_server_says_to_an_idle_connection_answers_nothing():
    idle = threading.Event()
    pieces = [b"HTTP/1.1 204\r\n\r\n", lambda _: idle.wait(5), b"HTTP/1.1 408\r\n\r\n", STALL]

    async def main(server):
        await fetch(server.url)
        idle.set()
        assert await all_closed(server)
        assert (await fetch(server.url)).status == 200

    with serve([Response(raw=pieces), Response()]) as server:
        asyncio.run(main(server))


@both
def test_a_reply_left_unread_closes_its_socket(tls, trusted):
    async def main(server):
        async with request("GET", server.url) as response:
            assert response.status == 200
        assert await all_closed(server)

    with serve(Response(chunks=[b"a", STALL]), tls=tls) as server:
        asyncio.run(main(server))


@pytest.mark.slow
@both
def test_cancelling_at_any_point_leaves_no_socket_open(tls, trusted):
    async def main(server):
        for turns in range(40):
            task = asyncio.create_task(fetch(server.url))
            for _ in range(turns):
                await asyncio.sleep(0.0001 if turns % 2 else 0)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        assert server.requests
        assert await all_closed(server)

    with serve(Response(chunks=[b"a", STALL]), tls=tls) as server:
        asyncio.run(main(server))
    gc.collect()  # A socket that was dropped and not closed warns now.


@pytest.mark.parametrize("count", [110, pytest.param(1000, marks=pytest.mark.slow)])
def test_requests_at_once_are_not_capped_but_idle_connections_are(count, names, monkeypatch):
    monkeypatch.setattr(pool, "MAX_IDLE_ON_ONE_ROUTE", 100)
    everyone, lookups = threading.Barrier(count), []
    names["many.example.test"] = lambda: lookups.append(1) or ["127.0.0.1"]

    def handler(request):
        everyone.wait(60)
        return Response(body=request.path)

    async def main(server):
        url = f"http://many.example.test:{server.port}"
        replies = await asyncio.gather(*(fetch(f"{url}/{n}") for n in range(count)))
        assert [reply.body for reply in replies] == [b"/%d" % n for n in range(count)]
        assert await asyncio.to_thread(eventually, lambda: server.open_connections == 100)

    with serve(handler) as server:
        asyncio.run(main(server))
    assert len(lookups) == 1


def test_a_crawl_of_many_hosts_keeps_few_connections(names):
    async def main(server):
        for number in range(120):
            names[f"host{number}.example.test"] = lambda: ["127.0.0.1"]
            await fetch(f"http://host{number}.example.test:{server.port}")
        assert await asyncio.to_thread(eventually, lambda: server.open_connections == 100)

    with serve(Response()) as server:
        asyncio.run(main(server))


@pytest.mark.slow
def test_a_connection_that_was_read_slowly_keeps_nothing_of_its_caller():
    held = contextvars.ContextVar("held")

    async def read_slowly(url):
        held.set(threading.Event())
        async with request("GET", url) as response:
            await asyncio.sleep(0.05)  # The buffer fills, so the socket is paused and resumed.
            await response.read()
        return weakref.ref(held.get())

    async def main(url):
        watched = await asyncio.create_task(read_slowly(url))
        await asyncio.sleep(0)
        gc.collect()
        assert watched() is None

    with serve(Response(body=b"x" * 2**20)) as server:
        asyncio.run(main(server.url))


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), [(0.3, 0.6), (60, 0.1), (None, 0.1)])
def test_each_request_on_a_connection_has_its_own_timeout(first, second):
    async def main(url):
        await fetch(url, timeout=first)
        started = time.monotonic()
        with pytest.raises(NetError, match="in time"):
            await asyncio.wait_for(fetch(url, timeout=second), 20)
        assert time.monotonic() - started > second - 0.05

    with serve([Response(), STALL]) as server:
        asyncio.run(main(server.url))
    assert server.connections == 1


def test_an_idle_connection_is_closed_in_time(monkeypatch):
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.02)

    async def main(server):
        await fetch(server.url)
        assert await all_closed(server)

    with serve(Response()) as server:
        asyncio.run(main(server))


@pytest.mark.slow
def test_a_pool_lasts_as_long_as_its_loop_and_no_longer():
    async def main(url):
        await fetch(url)
        gc.collect()
        await fetch(url)
        return weakref.ref(asyncio.get_running_loop())

    with serve(Response()) as server:
        loop = asyncio.run(main(server.url))
    gc.collect()
    assert (server.connections, loop()) == (1, None)


def test_each_threads_loop_has_its_own_connections():
    with serve(lambda sent: Response(body=sent.path)) as server, ThreadPoolExecutor(4) as threads:
        bodies = list(threads.map(lambda n: in_turn(f"{server.url}/{n}", 10), range(4)))
    assert bodies == [[b"/%d" % n] * 10 for n in range(4)]
    assert server.connections == 4


FORK = """
import asyncio, os, sys
from crewai_py.net import request

async def ask():
    async with request("GET", sys.argv[1], timeout=10) as response:
        await response.read()

with asyncio.Runner() as runner:
    runner.run(ask())
    if not os.fork():
        asyncio.run(ask())
        os._exit(0)
    os.wait()
    runner.run(ask())
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_forked_child_leaves_its_parents_connection_alone():
    with serve(Response()) as server:
        done = run_script(FORK, server.url)
    assert (done.returncode, len(server.requests), server.connections) == (0, 3, 2)
    assert "ResourceWarning" not in done.stderr


HUNG_RESOLVER = """
import asyncio, socket, sys, threading
from crewai_py.net import NetError, request

socket.getaddrinfo = lambda *args, **keywords: threading.Event().wait()

async def ask(url, **limits):
    try:
        async with request("GET", url, **limits) as response:
            print(response.status, threading.active_count())
    except NetError as error:
        print(error.reason)

asyncio.run(ask(sys.argv[1]))
asyncio.run(ask("http://hung.example.test", connect_timeout=0.02))
asyncio.run(ask("http://hung.example.test", timeout=0.02))
print({"urllib.request", "http.client"} & set(sys.modules))
"""


@pytest.mark.slow
def test_an_address_needs_no_thread_and_a_hung_resolver_holds_nothing_up():
    with serve(Response()) as server:
        done = run_script(HUNG_RESOLVER, server.url)
    assert done.stdout.splitlines() == ["200 1", "connect", "timeout", "set()"]
    assert "Warning" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("silent", [False, True])
def test_the_next_address_is_tried_when_one_refuses_or_is_silent(silent, names, monkeypatch):
    names["localhost"] = ["::1", "127.0.0.1"]
    loop_class = asyncio.selector_events.BaseSelectorEventLoop
    connect = loop_class.sock_connect

    async def without_ipv6(loop, sock, address):
        if address[0] == "::1":
            await asyncio.sleep(60 * silent)
            raise ConnectionRefusedError
        await connect(loop, sock, address)

    monkeypatch.setattr(loop_class, "sock_connect", without_ipv6)
    with serve(Response()) as server, asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as run:
        assert run.run(fetch(f"http://localhost:{server.port}", connect_timeout=0.6)).status == 200


def test_an_unknown_authority_is_refused_with_the_fix_and_the_fix_works(monkeypatch):
    with serve(Response(), tls=True) as server:
        assert "SSL_CERT_FILE" in str(failure("tls", server.url))
        assert not server.requests
        assert get(server.url, ssl_context=trusting_context()).status == 200
        monkeypatch.setenv("SSL_CERT_FILE", CA_FILE)
        assert get(server.url).status == 200


def test_a_connection_is_not_shared_with_a_request_that_trusts_less():
    async def main(url):
        await fetch(url, ssl_context=trusting_context())
        await fetch(url)

    with serve(Response(), tls=True) as server, pytest.raises(NetError, match="not trusted"):
        asyncio.run(main(server.url))


def test_an_expired_certificate_or_one_for_another_name_is_refused(trusted, names):
    names["other.test"] = ["127.0.0.1"]
    with serve([], tls="expired") as server:
        assert "expired" in str(failure("tls", server.url))
    with serve([], tls=True) as server:
        assert "mismatch" in str(failure("tls", f"https://other.test:{server.port}"))


def test_https_to_a_plain_server_suggests_http(trusted):
    with serve([]) as server:
        assert "write http://" in str(failure("tls", server.url.replace("http", "https")))
