import asyncio
import gzip
import itertools
import random
import threading
import time
import tracemalloc
import zlib

import pytest

from crewai_py.net import NetError, request
from tests.net.helpers import all_closed, failure, fetch, get
from tests.support.server import CLOSE, STALL, Response, serve, trusting_context

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
GZIP = {"Content-Encoding": "gzip"}


def slowly(pieces, pause=0.0002):
    for piece in pieces:
        yield piece
        time.sleep(pause)


def each_byte(data):
    return slowly(bytes([byte]) for byte in data)


@pytest.mark.parametrize("cut", [bytes, each_byte])
@pytest.mark.parametrize(
    "raw",
    [
        OK + b"Content-Length: 5\r\n\r\nhello",
        OK + b"Content-Length: 5\r\nContent-Length: 5\r\n\r\nhello",
        CHUNKED + b"2;name=value\r\nhe\r\n03 \r\nllo\r\n0\r\nTrailer: x\r\n\r\n",
        b"HTTP/1.0 200\n\nhello",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nLink: x\r\n\r\n" + OK + b"\r\nhello",
        OK + b"Content-Encoding: GZIP\r\n\r\n" + gzip.compress(b"he") + gzip.compress(b"llo"),
        OK + b"Content-Encoding: deflate\r\n\r\n" + zlib.compress(b"hello"),
    ],
    ids=["length", "length twice", "chunked", "until close", "interim", "gzip", "deflate"],
)
def test_every_framing_gives_the_body(raw, cut):
    with serve(Response(raw=cut(raw))) as server:
        response = get(server.url)
    assert (response.status, response.body) == (200, b"hello")


@pytest.mark.parametrize(("method", "status"), [("HEAD", 200), ("GET", 204), ("GET", 304)])
def test_a_reply_that_has_no_body_is_not_waited_for(method, status):
    with serve(Response(status, headers={"Content-Length": 10**9, **GZIP})) as server:
        assert get(server.url, method, timeout=5).body == b""


@pytest.mark.parametrize(
    ("content_type", "expected"),
    [
        (b'Content-Type: Text/HTML ; a=b;\r\n Charset="Shift_JIS"\r\n', ("text/html", "shift_jis")),
        (b"Content-Type:application/json\r\n", ("application/json", None)),
        (b"", ("", None)),
    ],
)
def test_the_content_type_is_taken_apart(content_type, expected):
    with serve(Response(raw=OK + content_type + b"\r\n")) as server:
        response = get(server.url)
    assert (response.media_type, response.charset) == expected


@pytest.mark.parametrize(
    ("reason", "raw"),
    [
        ("closed", OK + b"Content-Le"),
        ("closed", OK + b"Content-Length: 5\r\n\r\nhell"),
        ("closed", CHUNKED + b"5\r\nhello\r\n"),
        ("protocol", [b"SSH-2.0-OpenSSH\r\n", STALL]),
        ("protocol", b"HTTP/1.1 101 Switching\r\n\r\n"),
        ("protocol", OK + b"no colon\r\n\r\n"),
        ("protocol", OK + b"Content-Length: -1\r\n\r\n"),
        ("protocol", OK + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab"),
        ("protocol", OK + b"Transfer-Encoding: gzip\r\n\r\n"),
        ("protocol", CHUNKED + b"0x5\r\nhello\r\n"),
        ("protocol", CHUNKED + b"2\r\nhello\r\n0\r\n\r\n"),
        ("protocol", OK + b"Content-Encoding: br\r\n\r\nhello"),
        ("protocol", OK + b"Content-Encoding: gzip\r\n\r\nhello"),
        ("protocol", OK + b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(b"hello")[:-4]),
        ("protocol", OK + b"A: b\r\n" * 201 + b"\r\n"),
        ("protocol", [OK + b"A: " + b"b" * 70_000, STALL]),
        ("protocol", [CHUNKED + b"1;" + b"b" * 70_000, STALL]),
        ("protocol", [b"HTTP/1.1 100 Continue\r\n\r\n" * 3000, STALL]),
    ],
    ids=itertools.count(),
)
def test_a_broken_reply_is_an_error(reason, raw):
    with serve(Response(raw=raw)) as server:
        failure(reason, server.url, timeout=5)


def test_chunks_come_as_they_are_sent_even_when_compressed():
    seen, packer = threading.Event(), zlib.compressobj(wbits=31)

    def pieces():
        yield packer.compress(b"one") + packer.flush(zlib.Z_SYNC_FLUSH)
        assert seen.wait(5)
        yield packer.compress(b"two") + packer.flush()

    async def main(url):
        async with request("GET", url) as response:
            first = await anext(response.chunks())
            seen.set()
            return first, await response.read(), await response.read()

    with serve(Response(chunks=pieces(), headers=GZIP)) as server:
        assert asyncio.run(main(server.url)) == (b"one", b"two", b"two")


@pytest.mark.slow
@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("head", [b"\r\n", b"Content-Length: 3000000\r\n\r\n"])
def test_a_slow_reader_gets_all_of_a_large_body_from_a_server_that_then_closes(tls, head):
    body = random.Random(1).randbytes(3_000_000)

    async def main(url):
        received = b""
        async with request("GET", url, ssl_context=trusting_context(), timeout=20) as response:
            async for chunk in response.chunks():
                received += chunk
                await asyncio.sleep(0.003)
        return received

    with serve(Response(raw=OK + head + body), tls=tls) as server:
        assert asyncio.run(main(server.url)) == body


@pytest.mark.parametrize(
    "reply",
    [
        lambda body: Response(body=body),
        lambda body: Response(chunks=[body[:500], body[500:]]),
        lambda body: Response(body=gzip.compress(body), headers=GZIP),
    ],
)
def test_the_size_limit_is_exact(reply):
    with serve([reply(b"x" * 1000), reply(b"x" * 1001)]) as server:
        assert len(get(server.url, max_bytes=1000).body) == 1000
        assert "1,000 bytes" in str(failure("too_large", server.url, max_bytes=1000))


def test_an_announced_oversize_is_refused_without_waiting_for_it():
    with serve(Response(raw=[OK + b"Content-Length: 99999999999\r\n\r\n", STALL])) as server:
        failure("too_large", server.url, timeout=5)


def test_a_gzip_bomb_is_not_inflated():
    with serve(Response(body=gzip.compress(bytes(20_000_000), 6), headers=GZIP)) as server:
        tracemalloc.start()
        try:
            failure("too_large", server.url, max_bytes=1000)
            assert tracemalloc.get_traced_memory()[1] < 2_000_000
        finally:
            tracemalloc.stop()


def test_a_failed_read_fails_again_and_never_looks_complete():
    async def main(url):
        async with request("GET", url) as response:
            for _ in range(3):
                with pytest.raises(NetError, match="in the middle"):
                    await response.read()

    with serve(Response(chunks=[b"a", CLOSE])) as server:
        asyncio.run(main(server.url))


@pytest.mark.slow
@pytest.mark.parametrize("tls", [False, True])
def test_an_answer_that_comes_while_we_are_still_sending_is_read(tls):
    done = threading.Event()
    early = b"HTTP/1.1 413 Too Large\r\nContent-Length: 3\r\n\r\nbig"

    async def main(server):
        options = {"body": bytes(20_000_000), "ssl_context": trusting_context(), "timeout": 20}
        response = await fetch(server.url, "POST", **options)
        done.set()
        assert (response.status, response.body) == (413, b"big")
        assert await all_closed(server)  # The rest of the body would pass for the next request.

    reply = Response(raw=[early, lambda sock: done.wait(20), STALL])
    with serve(reply, tls=tls, read_body=False) as server:
        asyncio.run(main(server))


@pytest.mark.parametrize("tls", [False, True])
def test_an_early_answer_survives_the_reset_that_follows_it(tls):
    with serve(Response(413, body="big", close=True), tls=tls, read_body=False) as server:
        response = get(server.url, "POST", body=bytes(8_000_000), ssl_context=trusting_context())
    assert (response.status, response.body) == (413, b"big")


@pytest.mark.slow
@pytest.mark.parametrize(
    "reply",
    [
        STALL,
        Response(chunks=[b"a", STALL]),
        Response(chunks=slowly(itertools.repeat(b"a"))),
        Response(raw=slowly(itertools.chain([OK + b"A: "], itertools.repeat(b"a")))),
    ],
    ids=["silence", "stalled body", "trickling body", "trickling head"],
)
def test_the_timeout_bounds_the_whole_exchange_and_closes_the_socket(reply):
    async def main(server):
        with pytest.raises(NetError) as caught:
            await fetch(server.url, timeout=0.1)
        assert caught.value.reason == "timeout"
        assert await all_closed(server)

    with serve(reply) as server:
        asyncio.run(main(server))


@pytest.mark.slow
def test_the_timeout_never_interrupts_the_callers_own_code():
    async def main(server):
        async with request("GET", server.url, timeout=0.3) as response:
            assert await anext(response.chunks()) == b"a"
            assert await all_closed(server)  # The time runs out during this wait.
            with pytest.raises(NetError, match="in time"):
                await response.read()

    with serve(Response(chunks=[b"a", STALL])) as server:
        asyncio.run(main(server))
