import itertools
import random

import pytest

from crewai_py.net import LineSplitter, NetError, SSEParser
from crewai_py.net.wire import ReplyParser

LETTERS = "ab :é東😀\u2028\x85\x0b\ufeff"


def cut(data, rng):
    """In random pieces, some of them empty."""
    points = sorted(rng.choices(range(len(data) + 1), k=rng.choice([0, 3, 2 * len(data)])))
    return [data[start:end] for start, end in itertools.pairwise([0, *points, len(data)])]


def parse(parser, pieces):
    return [item for piece in pieces for item in parser.feed(piece)] + parser.finish()


def text(rng):
    return "".join(rng.choices(LETTERS, k=rng.randrange(6)))


@pytest.mark.parametrize(
    ("stream", "events"),
    [
        (b"\xef\xbb\xbfdata:a\n\n\xef\xbb\xbfdata:b\n\n", [("message", "a", "")]),
        (b": ping\n\nretry: 5\nData: x\n\n", []),
        (b"data\n\ndata\ndata:  b\n\n", [("message", "", ""), ("message", "\n b", "")]),
        (b"event: lost\n\ndata: a\r\r", [("message", "a", "")]),
        (
            b"id: 1\n\nid: \0\nevent: e\ndata: a\r\n\nid\ndata: b",
            [("e", "a", "1"), ("message", "b", "")],
        ),
        (b"data: \xff\n", [("message", "\ufffd", "")]),
    ],
)
def test_events_follow_the_standard_wherever_the_stream_is_cut(stream, events):
    for point in range(len(stream)):
        assert parse(SSEParser(), [stream[:point], stream[point:]]) == events


def test_an_event_is_given_as_soon_as_it_ends():
    assert SSEParser().feed(b"data: a\r\r") == [("message", "a", "")]


def test_any_events_survive_any_cuts():
    rng = random.Random(1)
    for _ in range(500):
        events = [("e" + text(rng), f"{text(rng)}\n{text(rng)}", text(rng)) for _ in range(3)]
        lines = []
        for name, data, id_ in events:
            lines += [f"event: {name}", f":{text(rng)}", f"id: {id_}"]
            lines += [*(f"data: {line}" for line in data.split("\n")), ""]
        stream = rng.choice(["", "\ufeff"]) + rng.choice(["\n", "\r", "\r\n"]).join(lines)
        assert parse(SSEParser(), cut(stream.encode(), rng)) == events


def test_any_lines_survive_any_cuts():
    rng = random.Random(2)
    for _ in range(500):
        lines = [*(text(rng) for _ in range(4)), "last"]
        stream = "\ufeff" + rng.choice(["\n", "\r\n"]).join(lines) + rng.choice(["", "\n"])
        assert parse(LineSplitter(), cut(stream.encode(), rng)) == lines


def read_reply(pieces):
    parser = ReplyParser("GET", "http://example.test:80")
    try:
        body = b"".join(parser.feed(piece) for piece in pieces)
    except NetError as error:
        return error.reason
    return parser.status, parser.headers, body, parser.reusable


def test_a_reply_reads_the_same_however_it_is_cut_and_damage_is_never_a_crash():
    rng = random.Random(3)
    head = b"HTTP/1.1 200 OK\r\nA: 1\r\na:2\r\nTransfer-Encoding: chunked\r\n\r\n"
    headers = {"a": "1, 2", "transfer-encoding": "chunked"}
    for _ in range(500):
        chunks = [rng.randbytes(rng.randrange(1, 40)) for _ in range(rng.randrange(4))]
        wire = head + b"".join(b"%X\r\n%b\r\n" % (len(each), each) for each in [*chunks, b""])
        assert read_reply(cut(wire, rng)) == (200, headers, b"".join(chunks), True)
        point = rng.randrange(len(wire))
        damaged = wire[:point] + rng.randbytes(rng.randrange(3)) + wire[point + 1 :]
        assert read_reply(cut(damaged, rng)) == read_reply([damaged])
