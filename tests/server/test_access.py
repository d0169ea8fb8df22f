import asyncio
import hashlib
import queue
import time

import pytest

from crewai_py import ConfigError
from crewai_py.flow import Flow, start
from crewai_py.journal import SQLiteJournal
from crewai_py.server import create_app
from tests.server.support import FLAT, Client, Held, jwt, refunds, until

ROUTES = [
    ("GET", "sessions/s", None),
    ("GET", "stream/s", None),
    ("GET", "sessions/s/approvals", None),
    ("DELETE", "sessions/s", None),
    ("POST", "sessions/s/cancel", None),
    ("POST", "sessions/s/approvals/{}", {"approve": True}),
]


def test_every_route_needs_a_token(serve):
    url = serve().url
    others = [
        ("GET", path, None) for path in ("health", "me", "crews", "sessions", "reviews", "nothing")
    ]
    for token in (None, "token-of-an", "token-of-ann2"):
        for method, path, body in [*ROUTES, *others, ("POST", "crews/kickoff", FLAT)]:
            answer = Client(url, token).call(method, path, body)
            assert (answer.status, list(answer.json)) == (401, ["error"])
    health = Client(url).get("health", host="api.example.com").json
    assert (health["status"], sorted(health)) == ("ok", ["status", "time", "version"])


@pytest.mark.parametrize("tokens", [["one", "two"], "one, two"])
def test_each_listed_token_is_a_tenant_named_by_its_hash(tokens, serve, journal):
    url = serve(tokens=tokens).url
    id = Client(url, "one").kickoff()
    Client(url, "one").until(id)
    assert Client(url, "two").get(f"sessions/{id}").status == 404
    assert journal.runs()[0].owner == hashlib.sha256(b"one").hexdigest()


def test_a_jwt_needs_its_signature_its_subject_and_its_time(serve):
    url, now = serve(jwt_secret="a-jwt-secret").url, time.time()
    good = {"sub": "ann", "exp": now + 600}
    accepted = [good, good | {"exp": now - 2}, good | {"nbf": now + 25}]
    wrong = [{"exp": now - 31}, {"nbf": now + 300}, {"exp": None}, {"exp": "soon"}, {"exp": True}]
    wrong += [{"exp": float("inf")}, {"sub": ""}, {"sub": 7}, {"sub": "a\0"}, {"pad": "x" * 8192}]
    refused = [jwt(good | each) for each in wrong] + [jwt([]), jwt(good, "other"), "a.b.c", ".."]
    refused += [jwt(good, header={"alg": alg}) for alg in ("none", "HS512", "RS256")]
    refused += [jwt(good, header={"alg": "none"}).rpartition(".")[0] + "."]
    id = Client(url).kickoff()
    for tokens, status in [(map(jwt, accepted), 200), (refused, 401)]:
        assert {Client(url, each).get(f"sessions/{id}").status for each in tokens} == {status}
    assert Client(url, jwt(good | {"sub": "eve"})).get(f"sessions/{id}").status == 404


@pytest.mark.parametrize(
    ("settings", "accepted", "refused"),
    [
        ({}, [{}], [{"aud": "reset"}, {"aud": []}, {"aud": [None]}, {"aud": ""}, {"iss": "shop"}]),
        (
            {"jwt_audience": "crews"},
            [{"aud": "crews"}, {"aud": ["mail", "crews"]}],
            [{}, {"aud": "crews-2"}, {"aud": ["mail"]}, {"aud": {"crews": 1}}],
        ),
        ({"jwt_issuer": "shop"}, [{"iss": "shop"}], [{}, {"iss": "blog"}, {"iss": ["shop"]}]),
    ],
)
def test_a_jwt_for_another_service_does_not_sign_in(settings, accepted, refused, serve):
    url = serve(jwt_secret="a-jwt-secret", **settings).url

    def answer(claims):
        return Client(url, jwt({"sub": "ann", "exp": time.time() + 600} | claims)).get("me")

    for each in map(answer, accepted):
        assert each.json == {"name": "ann", "role": "tenant"}
    for each in map(answer, refused):
        assert (each.status, "another service" in each.json["error"]) == (401, True)


def test_to_another_tenant_a_session_is_like_one_that_never_was(serve):
    ann = serve(crews={"refund": refunds([])})

    def seen_by_bob(pending):
        answers = [
            ann.bob.call(method, path.format(pending), body) for method, path, body in ROUTES
        ]
        return [(each.status, each.json) for each in answers], ann.bob.get("sessions").json

    before = seen_by_bob("x")
    ann.kickoff({"session_id": "s", "inputs": {"order": "A7"}}, "refund", idempotency_key="k")
    session = ann.until("s", "paused")
    assert seen_by_bob(session["pending"][0]["id"]) == before
    missing = {"session_id": "s", "status": "not_found", "error": "There is no such session."}
    assert before[0] == [(404, missing)] * len(ROUTES)
    ann.bob.kickoff(FLAT | {"session_id": "s"}, idempotency_key="k")
    assert ann.bob.until("s")["status"] == "completed"
    assert ann.until("s") == session


def test_development_mode_is_for_loopback_alone(serve, journal):
    client = Client(serve(tokens=None, reviewers=None, insecure_dev=True).url, token=None)
    assert client.until(client.kickoff())["status"] == "completed"
    assert client.get("sessions", host="app.example.com").status == 403
    assert client.post("crews/kickoff", FLAT, origin="https://app.example.com").status == 403
    with pytest.raises(ConfigError, match="loopback alone"):
        create_app(journal, insecure_dev=True).serving("0.0.0.0", allow_anonymous=True)


def test_a_tenants_rate_is_limited_but_not_its_health_checks_or_anothers(serve):
    ann = serve(requests_per_minute=3)
    id = ann.kickoff()
    assert [ann.get("sessions/none").status for _ in range(3)] == [404, 404, 429]
    answer = ann.post("crews/kickoff", FLAT)
    assert answer.status == 429
    assert 0 < int(answer.headers["retry-after"]) <= 60
    assert ann.get("health").status == ann.get(f"sessions/{id}").status == 200
    assert [Client(ann.url, "guess").get("crews").status for _ in range(4)] == [401] * 3 + [429]
    ann.bob.kickoff()


def test_a_busy_answer_leaves_no_session_and_frees_the_key(serve):
    llm = Held()
    ann = serve(llm=llm, max_running=3, max_running_per_owner=2)
    ids = [ann.kickoff(idempotency_key="first"), ann.kickoff()]
    third = FLAT | {"session_id": "third"}
    assert ann.post("crews/kickoff", third, idempotency_key="k").status == 429
    assert ann.post("crews/kickoff", FLAT, idempotency_key="first").status == 409
    assert ann.get("sessions/third").status == 404
    ann.bob.kickoff()
    assert ann.bob.post("crews/kickoff", FLAT).status == 429
    llm.go.set()
    for id in ids:
        ann.until(id)
    assert ann.kickoff(third, idempotency_key="k") == "third"


def test_a_tenant_has_only_so_many_streams_open(serve, monkeypatch):
    monkeypatch.setattr("crewai_py.server.streams._MAX_PER_CALLER", 1)
    ann = serve(llm=Held(), requests_per_minute=None)
    path = f"stream/{ann.kickoff()}"
    with ann.open("GET", path) as response:
        response.readline()
        assert ann.call("HEAD", path).status == 429
        assert ann.bob.call("HEAD", f"stream/{ann.bob.kickoff()}").status == 200
    until(lambda: ann.call("HEAD", path).status == 200)


def test_with_no_lifespan_development_mode_still_refuses_a_caller_from_elsewhere(tmp_path):
    """As under a server that is bound to the network, of which the app cannot know."""

    async def status_for(address):
        sent = []

        async def send(event):
            sent.append(event)

        scope = {
            "type": "http",
            "method": "GET",
            "path": "/api/v1/sessions",
            "client": (address, 1),
        }
        await app(scope | {"headers": [(b"host", b"localhost")]}, asyncio.Event().wait, send)
        return sent[0]["status"]

    with SQLiteJournal(tmp_path / "runs.db") as journal:
        app = create_app(journal, insecure_dev=True)
        statuses = [asyncio.run(status_for(each)) for each in ("127.0.0.1", "192.0.2.1", "::1")]
    assert statuses == [200, 403, 200]


def test_the_callers_of_one_flow_instance_share_its_objects_but_not_its_lists(serve):
    class Desk(Flow):
        caller_inputs = ("note",)

        def __init__(self, outbox):
            super().__init__()
            self.outbox, self.seen = outbox, {"notes": ["Welcome."]}

        @start()
        def file(self):
            self.seen["notes"].append(self.state["note"])
            self.outbox.put(self.state["note"])
            return " ".join(self.seen["notes"])

    outbox = queue.SimpleQueue()
    ann = serve(crews={"desk": Desk(outbox)})
    for who, note in [(ann, "Ann's."), (ann.bob, "Bob's.")]:
        id = who.kickoff({"inputs": {"note": note}}, "desk")
        assert who.until(id, "completed")["result"] == f"Welcome. {note}"
        assert outbox.get_nowait() == note
