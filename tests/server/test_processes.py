"""Server processes that share a journal, and that are stopped and killed."""

import contextlib
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.support import FLAT, PATIENCE, Client, frames_in, journal_at, new_place, until
from tests.server.test_access import ROUTES
from tests.support import databases
from tests.support.peers import free_port, listening
from tests.support.shared import ROOT

SHARED = [pytest.param(each, marks=pytest.mark.interop) for each in ("postgres", "redis")]


@contextlib.contextmanager
def worker(host, where, folder):
    port = free_port()
    command = [sys.executable, "-m", "tests.server.worker", host, where, port, folder]
    peers = os.environ.get("CREWAI_PY_PEERS", "")
    with listening(command, port, PYTHONPATH=str(ROOT), CREWAI_PY_PEERS=peers) as process:
        yield Client(f"http://127.0.0.1:{port}"), process


@pytest.mark.parametrize("kind", SHARED)
def test_fifty_racers_on_two_processes_start_one_run_that_no_other_tenant_sees(kind, tmp_path):
    where, line = new_place(kind, tmp_path), threading.Barrier(50)
    with (
        worker("ours", where, tmp_path) as (one, _),
        worker("uvicorn", where, tmp_path) as (two, _),
        ThreadPoolExecutor(50) as pool,
    ):

        def race(n):
            line.wait()
            body = {"session_id": f"s{n}"} if n % 3 else {}
            return (one, two)[n % 2].post("crews/pay/kickoff", body, idempotency_key="k")

        answers = list(pool.map(race, range(50)))
        assert sorted(answer.status for answer in answers) == [202] + [409] * 49
        (id,) = {answer.json["session_id"] for answer in answers}
        (tmp_path / "go").touch()
        assert two.until(id)["status"] == "completed"
        assert len((tmp_path / "paid").read_text().split()) == 1
        with journal_at(where) as shared:
            assert len(shared.runs()) == 1

        one.kickoff({"session_id": "s", "inputs": {"order": "A7"}}, "refund")
        session = one.until("s", "paused")
        for bob in (one.bob, two.bob):
            for method, path, body in ROUTES:
                assert (
                    bob.call(method, path.format(session["pending"][0]["id"]), body).status == 404
                )
            assert bob.get("sessions").json["sessions"] == []
        two.bob.until(two.bob.kickoff(FLAT | {"session_id": "s"}, idempotency_key="k"))
        assert two.until("s") == session


@pytest.mark.parametrize("kind", [pytest.param("sqlite", marks=pytest.mark.slow), *SHARED])
def test_a_sibling_finishes_a_killed_workers_run_and_repeats_no_tool(kind, tmp_path):
    where = new_place(kind, tmp_path)
    with (
        worker("ours", where, tmp_path) as (one, doomed),
        worker("ours", where, tmp_path) as (two, _),
    ):
        id = one.kickoff({}, "pay")
        until((tmp_path / "waiting").exists)
        with two.open("GET", f"stream/{id}") as response:
            doomed.kill()
            doomed.wait()
            (tmp_path / "go").touch()
            *earlier, last = frames_in(response)
    assert "crew.kickoff.resumed" in [frame["type"] for frame in earlier]
    assert last["payload"]["result"] == f"Finished on {two.address[1]}."
    assert (tmp_path / "paid").read_text().split() == [str(one.address[1])]


@pytest.mark.parametrize("kind", SHARED)
def test_a_run_and_its_stream_outlast_a_crash_of_the_database(kind, tmp_path):
    with worker("ours", new_place(kind, tmp_path), tmp_path) as (client, _):
        id, database = client.kickoff({}, "pay"), getattr(databases, kind)()
        until((tmp_path / "waiting").exists)
        with client.open("GET", f"stream/{id}") as response:
            database.stop()
            (tmp_path / "go").touch()
            time.sleep(3)  # Until the worker's leases have ended.
            database.start()
            *_, last = frames_in(response)
    assert last["type"] == "crew.kickoff.completed"
    assert len((tmp_path / "paid").read_text().split()) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="It has no SIGSTOP.")
@pytest.mark.interop
def test_a_worker_that_wakes_past_its_lease_adds_nothing(tmp_path):
    where = new_place("postgres", tmp_path)
    with (
        worker("ours", where, tmp_path) as (one, sleeper),
        worker("ours", where, tmp_path) as (two, _),
    ):
        id = one.kickoff({}, "pay")
        until((tmp_path / "waiting").exists)
        sleeper.send_signal(signal.SIGSTOP)
        try:
            (tmp_path / "go").touch()
            frames = two.frames(id)
        finally:
            sleeper.send_signal(signal.SIGCONT)
        assert one.until(one.kickoff(FLAT))["status"] == "completed"
        assert one.frames(id) == frames
        assert one.until(id)["result"] == f"Finished on {two.address[1]}."


@pytest.mark.skipif(sys.platform == "win32", reason="It has no SIGTERM that can be caught.")
@pytest.mark.parametrize(
    "host",
    [
        pytest.param("ours", marks=pytest.mark.slow),
        pytest.param("uvicorn", marks=pytest.mark.interop),
    ],
)
def test_sigterm_ends_open_streams_whole_and_hands_the_run_on(host, tmp_path):
    with worker(host, tmp_path / "runs.db", tmp_path) as (client, process):
        id = client.kickoff({}, "pay")
        until((tmp_path / "waiting").exists)
        with client.open("GET", f"stream/{id}") as response:
            first = next(frames_in(response))
            process.terminate()
            response.read()  # It raises if the stream was cut.
        assert process.wait(PATIENCE) in (0, -signal.SIGTERM)
    (tmp_path / "go").touch()
    with worker(host, tmp_path / "runs.db", tmp_path) as (client, _):
        assert client.frames(id, last_event_id=first["id"])[-1]["type"] == "crew.kickoff.completed"
    assert len((tmp_path / "paid").read_text().split()) == 1
