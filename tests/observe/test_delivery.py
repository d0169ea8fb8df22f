"""Whatever the collector does, the run goes on, memory is bounded and a loss is told."""

import os
import threading
import time

import pytest

from crewai_py.observe import OTLPExporter
from tests.observe.collector import OK, SEARCHING, outline, searching_crew, spans_in
from tests.project.programs import python
from tests.support.crews import crew_of
from tests.support.server import CLOSE, STALL, Response, refusing_url, serve
from tests.support.shared import ROOT


def run_with(server, **options):
    exporter = OTLPExporter(server.url, **options)
    assert searching_crew(on_event=exporter).kickoff().raw == "secret answer"
    return exporter


@pytest.fixture(autouse=True)
def one_batch_at_the_flush(monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")


@pytest.mark.parametrize(
    "first",
    [
        Response(503),
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (Response(429), Response(502), Response(504), CLOSE, STALL)
        ),
    ],
)
def test_a_passing_failure_is_retried_with_the_same_spans(first):
    with serve([first, OK]) as server:
        assert run_with(server, timeout=3).flush(60)
    assert server.requests[0].body == server.requests[1].body


@pytest.mark.slow
def test_retry_after_is_obeyed():
    with serve([Response(429, headers={"Retry-After": "1"}), OK]) as server:
        exporter, began = run_with(server), time.monotonic()
        assert exporter.flush(60)
    assert time.monotonic() - began >= 1


@pytest.mark.parametrize(
    ("reply", "lost", "told"),
    [
        (Response(400, body="secret"), 5, "status 400"),
        (Response(500), 5, "status 500"),
        (Response(307, headers={"location": "/elsewhere"}), 5, "status 307"),
        (Response(429, headers={"Retry-After": "3600"}), 5, "status 429"),
        (Response(raw=b"secret junk\r\n\r\n"), 5, "127.0.0.1"),
        (Response(json={"partialSuccess": {"rejectedSpans": "2"}}), 2, "rejected"),
        (Response(body=b"\x0a\x06\x08\x03\x12\x02no"), 3, "rejected"),
        (Response(body=b"\x0a\x7b\x08\x03\x12\x77" + b"n" * 119), 3, "rejected"),
    ],
)
def test_a_refusal_is_not_retried_but_counted_and_logged(reply, lost, told, caplog):
    with serve([reply, OK]) as server:
        exporter = run_with(server, headers={"x-key": "secret"})
        assert not exporter.flush(60)
        assert (exporter.lost, len(server.requests)) == (lost, 1)
        searching_crew(on_event=exporter).kickoff()
        assert exporter.flush(60)
    [message] = caplog.messages
    assert f"spans were not delivered ({lost} so far)" in message
    assert told in message
    assert "secret" not in message + repr(exporter)


@pytest.mark.parametrize("body", [b"", b"OK", b"[]", b'{"partialSuccess":null}', b"\x0a\x00", b"{"])
def test_any_other_reply_of_success_is_a_success(body):
    with serve(Response(body=body)) as server:
        assert run_with(server).flush(60)


def test_a_back_end_that_refuses_json_gets_protobuf_from_then_on():
    with serve([Response(415), OK, OK]) as server:
        exporter = run_with(server)
        assert exporter.flush(60)
        searching_crew(on_event=exporter).kickoff()
        assert exporter.flush(60)
    kinds = [request.headers["content-type"] for request in server.requests]
    assert kinds == ["application/json", "application/x-protobuf", "application/x-protobuf"]


def test_with_a_stalled_collector_runs_finish_and_the_overflow_is_counted(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "8")
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "3")
    released = threading.Event()
    with serve(lambda request: released.wait(60) and OK) as server:
        exporter = run_with(server, timeout=60)
        for _ in range(3):
            searching_crew(on_event=exporter).kickoff()
        assert not exporter.flush(0)
        released.set()
        assert exporter.flush(60)
    assert exporter.lost == 20 - 8
    assert [len(spans_in([request])) for request in server.requests] == [3, 3, 2]
    assert [message.partition("(")[2] for message in caplog.messages] == [
        "1 so far). The queue was full.",
        "12 so far). The queue was full.",
    ]


@pytest.mark.slow
def test_the_queue_and_each_request_are_bounded_in_bytes():
    released = threading.Event()
    with serve(lambda request: released.wait(120) and OK) as server:
        exporter = OTLPExporter(server.url, capture_content=True, timeout=120)
        for _ in range(400):
            crew_of(["x" * 40_000], on_event=exporter).kickoff()
        released.set()
        exporter.flush(120)
    sizes = [len(request.body) for request in server.requests]
    assert len(spans_in(server.requests)) == 1200 - exporter.lost < 1200
    assert 30 * 2**20 < sum(sizes) < 34 * 2**20
    assert max(sizes) < 1.1 * 2**20


PROGRAM = """
import multiprocessing, os, sys
from crewai_py.observe import OTLPExporter
from tests.observe.collector import searching_crew

exporter = OTLPExporter(sys.argv[1])
def run():
    print(searching_crew(on_event=exporter).kickoff().raw, flush=True)
run()
"""


def program(url, more=""):
    environment = {"OTEL_BSP_SCHEDULE_DELAY": "600000"}
    done = python("-W", "ignore", "-c", PROGRAM + more, url, cwd=ROOT, **environment)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("secret answer")
    return done


@pytest.mark.slow
def test_the_end_of_the_process_sends_what_is_left():
    with serve(OK) as server:
        assert program(server.url.replace("127.0.0.1", "localhost")).stderr == ""
    assert outline(spans_in(server.requests)) == [SEARCHING]


@pytest.mark.slow
def test_the_end_of_the_process_gives_up_on_a_dead_collector_and_says_so():
    with serve(STALL) as server, refusing_url() as down:
        for url, cause in [(server.url, "Time ran out"), (down, down)]:
            [told] = program(url).stderr.splitlines()
            assert told.startswith("Some spans were not delivered (5 so far).")
            assert cause in told


@pytest.mark.slow
@pytest.mark.parametrize(
    "forking",
    [
        "run() if os.fork() == 0 else os.wait()",
        "child = multiprocessing.get_context('fork').Process(target=run)\n"
        "child.start(); child.join()",
    ],
)
def test_a_forked_child_sends_its_own_spans_and_not_its_parents(forking):
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    with serve(OK) as server:
        assert program(server.url, forking).stderr == ""
    spans = spans_in(server.requests)
    assert outline(spans) == [SEARCHING] * 2
    assert len({span.id for span in spans}) == 10
