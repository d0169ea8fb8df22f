"""Every later release must go on with the sessions, keys and webhooks of format 1."""

import contextlib
import sqlite3
import time
from pathlib import Path

import pytest

from crewai_py.net import AddressGuard
from tests.server.support import FLAT, refunds, until

ALSO = []
WRITTEN_AT = 1798222293


@pytest.mark.slow
def test_the_sample_is_served_resumed_and_delivered(serve, journal, monkeypatch):
    with contextlib.closing(sqlite3.connect(journal.path)) as db:
        db.executescript(Path(__file__).with_name("sample_v1.sql").read_text())
    now, ago, looked_up = time.time, time.time() - WRITTEN_AT - 60, []
    monkeypatch.setattr(time, "time", lambda: now() - ago)
    guard = AddressGuard(resolver=lambda name: looked_up.append(name) or [])
    client = serve(crews={"refund": refunds([])}, webhook_secret={"ann": "x"}, webhook_guard=guard)
    assert client.until("done")["result"] == "Let go."
    assert client.frames("done")[-1]["type"] == "crew.kickoff.completed"
    replay = client.post("crews/kickoff", FLAT, idempotency_key="k")
    assert (replay.status, replay.json["session_id"]) == (200, "done")
    assert client.get("sessions/paused").json["inputs"] == {"order": "A7"}
    review = client.decide("paused", approve=True).json
    assert b"Refund" in client.rex.get(f"reviews/{review['id']}/report").body
    assert client.until("paused")["result"].endswith("Paid 250.")
    assert client.until("running")["status"] == "completed"
    assert until(lambda: looked_up)[0] == "hook.test"
