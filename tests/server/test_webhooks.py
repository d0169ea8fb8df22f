import hmac
import time

import pytest

from crewai_py import RunNotFound
from crewai_py.net import AddressGuard
from tests.server.support import FLAT, Held, refunds, until
from tests.support import server
from tests.support.server import Response

ALSO = ["uvicorn", "postgres", "redis"]
pytestmark = pytest.mark.slow
HOOKS = {"webhook_secret": {"ann": "anns-secret"}, "webhook_guard": AddressGuard(["127.0.0.1"])}


def test_a_webhook_is_signed_and_sent_again_after_a_restart_until_it_is_taken(serving, serve):
    with server.serve([Response(302, headers={"location": "/elsewhere"}), Response()]) as receiver:
        with serving(**HOOKS | {"shutdown_timeout": 60}) as client:
            id = client.kickoff(FLAT | {"webhook_url": f"{receiver.url}/hook"})
            until(lambda: receiver.requests)
        client, _ = serve(**HOOKS), serve(**HOOKS)
        until(lambda: len(receiver.requests) == 2)
    session = client.until(id, "completed")
    for request in receiver.requests:
        signature = hmac.new(b"anns-secret", request.body, "sha256").hexdigest()
        assert (request.path, request.headers["x-gocrew-signature"]) == (
            "/hook",
            f"sha256={signature}",
        )
        assert request.headers["x-gocrew-event"] == request.json["event"] == "kickoff.completed"
        assert int(request.headers["x-gocrew-timestamp"]) == request.json["timestamp"]
        assert request.json["owner"] == "ann"
        assert abs(request.json["timestamp"] - time.time()) < 300
        assert (request.json["session_id"], request.json["result"]) == (id, session["result"])
    assert len({request.json["delivery_id"] for request in receiver.requests}) == 1


def test_a_pause_and_a_cancel_are_told_too(serve):
    client = serve(**HOOKS, crews={"refund": refunds([])})
    with server.serve(Response(204)) as receiver:
        id = client.kickoff({"inputs": {"order": "A7"}, "webhook_url": receiver.url}, "refund")
        until(lambda: receiver.requests)
        client.post(f"sessions/{id}/cancel")
        until(lambda: len(receiver.requests) == 2)
    told = [(request.json["event"], request.json["status"]) for request in receiver.requests]
    assert told == [("kickoff.paused", "paused"), ("kickoff.failed", "cancelled")]


def test_a_webhook_needs_a_secret_and_an_address_that_passes_the_guard(serve):
    guard = AddressGuard(resolver=lambda name: ["127.0.0.1"])
    client = serve(**HOOKS | {"webhook_guard": guard})
    with server.serve([]) as receiver:
        named = f"http://hook.test:{receiver.port}"
        for who, url, cause in [
            (client, receiver.url, "loopback"),
            (client, named, "loopback"),
            (client, "not a url", "Refused"),
            (client.bob, named, "webhook_secret"),
        ]:
            answer = who.post("crews/kickoff", FLAT | {"webhook_url": url})
            assert (answer.status, cause in answer.json["error"]) == (400, True)
    assert receiver.connections == 0


def test_the_guard_is_asked_again_at_delivery(serving, serve, caplog):
    with server.serve([]) as receiver:
        with serving(**HOOKS | {"webhook_secret": {"ann": "x"}}, llm=Held()) as client:
            id = client.kickoff(FLAT | {"webhook_url": receiver.url})
        assert serve(webhook_secret=lambda owner: f"{owner}-x").until(id)["status"] == "completed"
        until(lambda: "loopback address" in caplog.text)
    assert receiver.connections == 0


def test_erasing_a_session_erases_what_its_webhook_quotes(serve, journal):
    client = serve(**HOOKS)
    with server.serve(Response()) as receiver:
        id = client.kickoff(FLAT | {"webhook_url": receiver.url})
        record = f"webhook-{until(lambda: receiver.requests)[0].json['delivery_id']}"
    assert "Count the lamps" in journal.export(record)
    until(lambda: client.call("DELETE", f"sessions/{id}").status == 204)
    with pytest.raises(RunNotFound):
        journal.export(record)
