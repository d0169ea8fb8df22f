"""A bad deploy or a full disk holds a session up. It goes on once the cause is gone."""

import asyncio
import signal
import sys
import threading
import time

import pytest

from crewai_py import Agent, ConfigError, JournalError, ModelError
from crewai_py.server import sessions
from crewai_py.server.ledger import Ledger
from crewai_py.testing import MockLLM
from tests.server.support import refunds, until

ALSO = ["postgres", "redis"]
pytestmark = pytest.mark.slow
ORDER = {"inputs": {"order": "A7"}}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("crewai_py.server.worker._SWEEP_SECONDS", 0.02)
    monkeypatch.setattr("crewai_py.server.sessions._ORPHAN_SECONDS", 0)
    monkeypatch.setattr("crewai_py.serving.runs.FIRST_DELAY", 600)


def stalled(client, id):
    return until(lambda: client.get(f"sessions/{id}").json.get("stalled"))


def changed(paid, **task):
    crew = refunds(paid)
    vars(crew.tasks[0]).update(task)
    return crew


def with_a_wrong_key(paid):
    crew = refunds(paid)
    crew.agents[0].llm = MockLLM(
        lambda _: ModelError("10.1.2.3 said no", reason="auth"), native_tools=True
    )
    return crew


def with_a_broken_factory(paid):
    return iter([refunds(paid)]).__next__


BAD_DEPLOYS = {
    "RunDiverged": lambda paid: {"refund": changed(paid, description="Repay {order}.")},
    "ConfigError": lambda paid: {"refund": changed(paid, description="Refund {other}.")},
    "ModelError (auth)": lambda paid: {"refund": with_a_wrong_key(paid)},
    "held up by": lambda paid: {"refund": with_a_broken_factory(paid)},
    "the crew named 'refund'": lambda paid: {},
}


@pytest.mark.parametrize("cause", BAD_DEPLOYS)
def test_a_session_outlasts_a_bad_deploy_and_can_be_cancelled(cause, serving, journal):
    paid = []
    with serving(crews={"refund": refunds(paid)}) as client:
        ids = [client.kickoff({"inputs": {"order": order}}, "refund") for order in "ABC"]
        runs = [client.until(id, "paused")["run_id"] for id in ids]
    with serving(crews=BAD_DEPLOYS[cause](paid)) as client:
        for id in ids:
            client.decide(id, approve=id == ids[0])
            assert cause in (told := stalled(client, id))
            assert "10.1.2.3" not in str(client.get(f"sessions/{id}").body) + told
        if cause == "ModelError (auth)":
            assert "10.1.2.3 said no" in client.rex.get(f"reviews/{runs[0]}").json["cause"]
        assert client.post(f"sessions/{ids[1]}/cancel").json["status"] == "cancelled"
        journal.cancel(runs[2])
        client.until(ids[2], "cancelled")
    with serving(crews={"refund": refunds(paid)}) as client:
        session, frames = client.until(ids[0]), client.frames(ids[0])
    assert (session["status"], "stalled" in session, paid) == ("completed", False, [("A", 250)])
    assert [each["type"] for each in frames].count("crew.kickoff.stalled") == 1


def test_a_session_that_ends_while_it_is_being_read_is_not_said_to_have_stalled(serve, monkeypatch):
    go, reason = threading.Event(), sessions.stall_reason

    def once_it_has_ended(store, head):
        if not go.is_set():
            go.set()
            time.sleep(0.5)
        return reason(store, head)

    llm = MockLLM(lambda _: asyncio.to_thread(lambda: go.wait(20) and "Done."))
    client = serve(crews={"clerk": Agent("Clerk", llm=llm)})
    id = client.kickoff({"inputs": {"message": "Go."}}, "clerk")
    until(lambda: llm.requests)
    monkeypatch.setattr(sessions, "stall_reason", once_it_has_ended)
    assert "stalled" not in client.get(f"sessions/{id}").json
    assert client.until(id)["status"] == "completed"


def test_one_worker_tries_again_after_ever_longer_delays(serve, monkeypatch):
    monkeypatch.setattr("crewai_py.serving.runs.FIRST_DELAY", 0.1)
    times = []

    def make():
        times.append(time.time())
        if 2 < len(times) < 6:  # It is made at the start, and for the first run.
            raise ConfigError("The secret store is away.")
        return refunds([])

    client = serve(crews={"refund": make})
    client.decide(id := client.kickoff(ORDER, "refund"), approve=True)
    assert client.until(id)["status"] == "completed"
    assert all(times[3 + n] - times[2 + n] >= 0.1 * 2**n for n in range(3))


def test_a_new_run_on_a_misconfigured_server_fails_at_once(serve):
    client = serve(crews={"refund": with_a_wrong_key([])})
    assert client.until(client.kickoff(ORDER, "refund"))["status"] == "failed"


def test_a_run_that_keeps_losing_its_worker_rests_and_goes_on(serving, monkeypatch):
    async def lose(*_):
        raise JournalError("As if the worker had died.")

    with monkeypatch.context() as patch:
        patch.setattr("crewai_py.server.worker._SessionRun.run", lose)
        patch.setattr("crewai_py.server.ledger._PROBE_BYTES", 2)
        with serving() as client:
            id = client.kickoff()
            until(lambda: "lost its worker 10 times" in stalled(client, id))
    now = time.time
    with serving() as client:
        client.until(client.kickoff())
        assert "10 times" in stalled(client, id)
        monkeypatch.setattr(time, "time", lambda: now() + 601)
        assert client.until(id)["status"] == "completed"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
def test_on_a_full_disk_no_model_is_paid_until_there_is_room(setup, serve, monkeypatch):
    import resource

    monkeypatch.setattr("crewai_py.serving.runs.FIRST_DELAY", 0)
    is_full, probes, probe = [True], [], Ledger.probe

    async def counted(ledger):
        probes.append(1)
        if is_full and setup != "ours":
            raise JournalError("No room.")
        await probe(ledger)

    def reply(request):
        if is_full and setup != "ours":  # We cannot fill a server's disk.
            raise JournalError("No room.")
        return "word " * 600_000

    monkeypatch.setattr(Ledger, "probe", counted)
    client = serve(crews={"clerk": Agent("Clerk", llm=(llm := MockLLM(reply)))})
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
    try:
        id = client.kickoff({"inputs": {"message": "Go."}}, "clerk")
        assert "journal" in stalled(client, id).lower()
        until(lambda: len(probes) > 3)
        assert len(llm.requests) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    is_full.clear()
    assert (client.until(id)["status"], len(llm.requests)) == ("completed", 2)
