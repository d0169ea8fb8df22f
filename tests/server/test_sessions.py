"""What rests on the journal, and so holds across workers and restarts."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from crewai_py import Flow, RunBusy
from crewai_py.flow import start
from crewai_py.journal import SQLiteJournal
from crewai_py.testing import MockLLM, ToolCall
from tests.server.support import FLAT, PATIENCE, Booking, Held, echo, frames_in, refunds, until
from tests.support.model_server import model_server
from tests.support.server import STALL

ALSO = ["uvicorn", "postgres", "redis"]
pytestmark = pytest.mark.slow
ORDER = {"inputs": {"order": "A7"}}


def types(frames):
    return [frame["type"] for frame in frames]


def test_a_key_starts_one_run_and_then_replays_it(serve):
    llm = Held()
    one, two = serve(llm=llm), serve(llm=llm)
    id = one.kickoff(idempotency_key="k")
    answer = two.post("crews/kickoff", FLAT | {"session_id": "other"}, idempotency_key="k")
    assert (answer.status, answer.json["session_id"]) == (409, id)
    llm.go.set()
    two.until(id)
    answer = two.post("crews/kickoff", FLAT, idempotency_key="k")
    assert answer.status == 200
    assert answer.json.items() >= {"session_id": id, "idempotent_replay": True}.items()
    assert answer.json["status"] == "completed"
    assert (
        two.post("crews/kickoff", FLAT | {"agent_goal": "New"}, idempotency_key="k").status == 422
    )
    assert len(llm.requests) == 1


def test_a_key_expires_after_a_day(serve, monkeypatch):
    client, now = serve(), time.time
    client.until(first := client.kickoff(idempotency_key="k"))
    monkeypatch.setattr(time, "time", lambda: now() + 24 * 3600 + 1)
    assert client.kickoff(idempotency_key="k") != first


def test_racers_for_one_session_id_start_one_run_and_the_id_is_free_once_it_ends(serve):
    llm, body = Held(), FLAT | {"session_id": "é s?"}
    workers = [serve(llm=llm), serve(llm=llm)]

    def race(n):
        return workers[n % 2].post("crews/kickoff", body, idempotency_key=f"k{n}").status

    with ThreadPoolExecutor(10) as pool:
        statuses = list(pool.map(race, range(10)))
    assert sorted(statuses) == [202] + [409] * 9
    llm.go.set()
    first = workers[0].until("%C3%A9%20s%3F")
    assert race(statuses.index(409)) == 202
    assert workers[0].until("%C3%A9%20s%3F")["run_id"] != first["run_id"]
    assert race(statuses.index(202)) == 200
    assert len(workers[1].get("sessions").json["sessions"]) == 1


def test_a_stream_tells_of_its_own_run_resumes_anywhere_and_ends(serve):
    llm = MockLLM([ToolCall("json", {"data": "[1]"}), "One."], native_tools=True)
    one, two = serve(llm=llm), serve()
    two.bob.kickoff()
    id = one.kickoff(FLAT | {"task_tools": ["JSONTool"]})
    frames = two.frames(id)
    call = ["llm.call.started", "llm.call.completed"]
    assert types(frames) == [
        *("crew.kickoff.started", "task.started", "agent.execution.started"),
        *(*call, "tool.usage.started", "tool.usage.finished", *call),
        *("agent.execution.completed", "task.completed", "crew.kickoff.completed"),
    ]
    assert {frame["session_id"] for frame in frames} == {id}
    assert frames[-1]["payload"]["result"] == "One."
    assert one.frames(id, last_event_id=frames[4]["id"]) == frames[5:]
    assert one.get(f"stream/{id}", last_event_id=frames[-1]["id"]).status == 204


def test_a_cancel_on_another_worker_stops_the_run_and_its_stream(serve, journal):
    llm = Held()
    one, two = serve(llm=llm), serve()
    id = one.kickoff()
    with one.open("GET", f"stream/{id}") as response:
        live = frames_in(response)
        assert "llm.call.started" in (frame["type"] for frame in live)
        assert one.call("DELETE", f"sessions/{id}").status == 409
        for _ in range(2):
            assert two.post(f"sessions/{id}/cancel").json["status"] == "cancelled"
        assert types(live) == ["crew.kickoff.failed"]
    until(llm.cancelled.is_set)
    assert [run.status for run in journal.runs()] == ["cancelled"]
    two.until(done := two.kickoff())
    assert two.post(f"sessions/{done}/cancel").status == 409


def test_a_decision_on_another_worker_resumes_the_run_once(serve):
    paid = []
    one, two = (serve(crews={"refund": refunds(paid)}, ask_caller=True) for _ in range(2))
    id = one.kickoff(ORDER, "refund")
    (pending,) = two.until(id, "paused")["pending"]
    assert (pending["tool"], pending["arguments"]) == ("refund", {"order": "A7", "amount": 250})
    path = f"sessions/{id}/approvals/{pending['id']}"
    edit = {"approve": True, "arguments": {"order": "A7", "amount": 99}}
    for wrong in ({}, {"approve": "yes"}, edit | {"arguments": {}}, edit | {"by": "boss"}):
        assert two.post(path, wrong).status == 400
    assert two.post(path + "0", edit).status == 404
    assert two.post(path, edit).json["status"] in ("running", "completed")
    assert one.post(path, {"approve": False}).status == 409
    assert one.until(id)["result"].endswith("Paid 99.")
    assert one.post(path, edit).status == 200
    assert paid == [("A7", 99)]
    seen = [each for each in types(one.frames(id)) if each.startswith(("crew", "llm.call.c"))]
    assert [each.split(".")[-1] for each in seen] == [
        *("started", "completed", "paused", "resumed", "completed", "completed")
    ]


def test_a_denial_an_answer_an_expiry_and_the_journals_own_verbs_all_count(serve, journal):
    paid = []
    crews = {"refund": refunds(paid), "soon": refunds(paid, decision_timeout=0.2), "book": Booking}
    client = serve(crews=crews)
    denied, direct, dropped = (client.kickoff(ORDER, "refund") for _ in range(3))
    expired, asked = client.kickoff(ORDER, "soon"), client.kickoff({}, "book")
    client.decide(denied, approve=False, feedback="Too much.")
    client.decide(asked, approve=True, result=4)
    session = client.until(direct)
    journal.decide(session["run_id"], session["pending"][0]["id"], approve=True)
    journal.cancel(client.until(dropped)["run_id"])
    assert "Too much." in client.until(denied, "completed")["result"]
    assert client.until(asked, "completed")["output"]["value"] == {"name": "", "seats": 4}
    assert "in time" in client.until(expired, "completed")["result"]
    client.until(direct, "completed")
    client.until(dropped, "cancelled")
    assert paid == [("A7", 250)]


class Outer(Flow):
    def __init__(self, step):
        super().__init__()
        self.step = step

    @start()
    def only(self):
        return self.step()


def test_a_request_of_an_inner_run_with_its_own_id_is_decided_through_the_session(serve, journal):
    paid, passes = [], []

    def step():
        passes.append(1)
        return refunds(paid, journal=journal).kickoff({"order": "A7"}, run_id="inner").raw

    one, two = (serve(crews={"outer": Outer(step)}) for _ in range(2))
    id = one.kickoff({}, "outer")
    assert two.decide(id, approve=True).status == 200
    assert one.until(id, "completed")["result"].endswith("Paid 250.")
    assert (paid, len(passes)) == ([("A7", 250)], 2)


def test_a_run_that_cannot_go_on_fails_and_is_not_run_again(serve, tmp_path):
    def busy():
        passes.append("busy")
        raise RunBusy("Another run is.")

    def elsewhere():
        passes.append("elsewhere")
        with SQLiteJournal(tmp_path / "other.db") as other:
            refunds([], journal=other).kickoff({"order": "A7"}, run_id="inner")

    passes, client = [], serve(crews={"busy": Outer(busy), "elsewhere": Outer(elsewhere)})
    assert "Another run is." in client.until(client.kickoff({}, "busy"))["error"]
    assert "journal of its own" in client.until(client.kickoff({}, "elsewhere"))["error"]
    assert passes == ["busy", "elsewhere"]


def test_a_session_whose_run_was_deleted_is_gone_and_does_not_start_over(serve, journal):
    crew = refunds([])
    client = serve(crews={"refund": crew})
    id = client.kickoff(ORDER, "refund")
    journal.delete(client.until(id, "paused")["run_id"])
    assert client.get(f"sessions/{id}").status == 404
    assert (journal.runs(), len(crew.agents[0].llm.requests)) == ([], 1)


def test_a_cancelled_runs_place_is_free_at_once(serve, monkeypatch):
    monkeypatch.setattr("crewai_py.server.worker._CANCEL_SECONDS", PATIENCE)
    client = serve(llm=Held(), max_running_per_owner=1)
    for _ in range(10):
        client.post(f"sessions/{client.kickoff()}/cancel")


def test_a_restart_keeps_runs_but_fails_one_that_needs_a_callers_key(serving, monkeypatch):
    held = Held()
    tasks = [{"description": "First."}, {"description": "Second."}]
    llm = MockLLM(["Kept.", held._answer])
    keyed = {"agents": [{"role": "A", "model": "gpt-x", "api_key": "sk-callers"}], "tasks": tasks}
    with model_server([STALL]) as model:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{model.url}/v1")
        with serving(llm=llm, crews={"refund": refunds([])}) as client:
            plain = client.kickoff({"agents": [{"role": "A"}], "tasks": tasks}, idempotency_key="k")
            needy, paused = client.kickoff(keyed), client.kickoff(ORDER, "refund")
            client.until(paused)
            until(lambda: len(llm.requests) == 2 and model.requests)
    with serving(llm=(llm := echo()), crews={"refund": refunds([])}) as client:
        assert client.until(plain, "completed")["output"]["tasks"][0]["raw"] == "Kept."
        assert len(llm.requests) == 1
        assert types(client.frames(plain)).count("task.completed") == 2
        assert "api_key" in client.until(needy, "failed")["error"]
        assert client.bob.get(f"sessions/{plain}").status == 404
        assert client.post("crews/kickoff", FLAT, idempotency_key="k").status == 422
        client.decide(paused, approve=True)
        client.until(paused, "completed")


def test_a_shutdown_lets_a_short_run_finish(serving, journal):
    with serving(llm=MockLLM(lambda _: "Quick."), shutdown_timeout=60) as client:
        client.kickoff()
    assert [run.status for run in journal.runs()] == ["completed"]


def test_a_run_waits_for_a_worker_that_has_its_crew(serving, serve):
    with serving(crews={"refund": refunds([])}) as client:
        client.until(id := client.kickoff(ORDER, "refund"))
    assert serve().decide(id, approve=True).json["status"] == "running"
    assert serve(crews={"refund": refunds([])}).until(id)["status"] == "completed"


def test_sessions_are_listed_in_pages_and_can_be_erased(serve, journal):
    client = serve(crews={"refund": refunds([])})
    ids = [client.kickoff(idempotency_key=f"k{n}") for n in range(4)]
    ids.append(client.kickoff(ORDER, "refund"))
    for id in ids:
        client.until(id)
    found, next = [], ""
    while next is not None:
        page = client.get(f"sessions?limit=2&before={next}").json
        found, next = [*found, [each["session_id"] for each in page["sessions"]]], page["next"]
    assert found == [ids[:2:-1], ids[2:0:-1], ids[:1]]
    cursor = client.get("sessions?limit=1").json["next"]
    assert client.bob.get(f"sessions?before={cursor}").status == 400
    (paused,) = client.get("sessions?status=paused").json["sessions"]
    assert (paused["session_id"], paused["title"]) == (ids[-1], "A7")
    assert client.call("DELETE", f"sessions/{ids[0]}").status == 204
    assert client.get(f"sessions/{ids[0]}").status == 404
    assert len(journal.runs()) == 4
    client.kickoff(idempotency_key="k0")


def test_old_sessions_expire_on_request_with_their_runs_unless_they_are_open(
    serving, journal, monkeypatch
):
    now = time.time
    with serving(crews={"refund": refunds([])}) as client:
        old, paused = client.kickoff(), client.kickoff(ORDER, "refund")
        client.until(old), client.until(paused)
        monkeypatch.setattr(time, "time", lambda: now() + 31 * 24 * 3600)
        client.until(new := client.kickoff())
    with serving(shutdown_timeout=60) as client:
        client.until(old)
    assert len(journal.runs()) == 3
    with serving(keep_seconds=30 * 24 * 3600) as client:
        until(lambda: client.get(f"sessions/{old}").status == 404)
        assert [each["session_id"] for each in client.get("sessions").json["sessions"]] == [
            new,
            paused,
        ]
    assert [run.status for run in journal.runs()] == ["completed", "paused"]
