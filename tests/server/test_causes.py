"""What went wrong in a run: its tenant is told what happened, and a reviewer also why."""

import pytest

from crewai_py import Agent, Crew, Task, ToolError
from crewai_py.testing import MockLLM
from tests.server.incidents import Prices, beside, calling, guarded, inner_beside, markets
from tests.server.support import FLAT, REVIEWERS, Client, Held, refunds, until
from tests.support.model_server import error, model_server

ALSO = ["postgres"]
CAUSE = "row 17 has no price"
ORDER = {"inputs": {"order": "A7"}}


def all_that_is_told(client, id):
    paths = ("sessions", f"sessions/{id}", f"sessions/{id}/approvals", f"sessions/{id}/report")
    return str([client.frames(id), *(client.get(path).body for path in paths)])


@pytest.mark.slow
@pytest.mark.parametrize("ask_caller", [False, True])
def test_a_reviewer_gets_the_cause_and_the_report_by_the_id_that_the_tenant_and_the_log_have(
    ask_caller, serve, caplog
):
    reviewers = REVIEWERS | {"ann-as-reviewer": "ann"}
    ann = serve(crews={"prices": Prices}, ask_caller=ask_caller, reviewers=reviewers)
    session = ann.until(id := ann.kickoff({}, "prices"), "failed")
    run_id = session["error"].split()[-1].rstrip(".")
    assert CAUSE not in all_that_is_told(ann, id)
    (logged,) = (each.getMessage() for each in caplog.records if CAUSE in each.getMessage())
    assert logged.startswith(f"The run {run_id} (session {id!r} of 'ann')")
    cause = ann.rex.get(f"reviews/{run_id}").json["cause"]
    assert cause.startswith(f"ValueError: {CAUSE}\n")
    assert "incidents.py" in cause
    assert CAUSE in ann.rex.get(f"reviews/{run_id}/report").body.decode()
    for who in (ann, ann.bob, Client(ann.url, "ann-as-reviewer")):
        for part in ("", "/report", "/stream"):
            assert who.get(f"reviews/{run_id}{part}").status == 403


def test_the_developer_gets_them_with_no_token(serve):
    options = {"tokens": None, "reviewers": None, "insecure_dev": True}
    client = Client(serve(crews={"prices": Prices}, **options).url, None)
    assert CAUSE in client.until(id := client.kickoff({}, "prices"))["cause"]
    assert CAUSE in client.get(f"sessions/{id}/report").body.decode()


def test_a_run_that_never_began_is_found_by_its_id_too(serve):
    made = [refunds([])] * 2  # The app makes one as it starts.
    ann = serve(crews={"once": lambda: made.pop()})
    made.clear()
    run_id = ann.until(ann.kickoff(ORDER, "once"), "failed")["run_id"]
    assert "pop from empty list" in ann.rex.get(f"reviews/{run_id}").json["cause"]
    assert b"pop from empty list" in ann.rex.get(f"reviews/{run_id}/report").body


def test_a_tools_crash_is_explained_to_a_reviewer_alone(serve, caplog):
    ann = serve(crews={"crash": calling(KeyError(CAUSE))})
    run_id = ann.until(id := ann.kickoff({}, "crash"), "completed")["run_id"]
    assert ann.rex.get(f"reviews/{run_id}").json["warnings"] == [
        {"text": "The tool 'look' raised KeyError.", "cause": f"KeyError: {CAUSE!r}"}
    ]
    assert CAUSE not in all_that_is_told(ann, id)
    assert run_id in caplog.text


@pytest.mark.slow
def test_reviewers_see_the_runs_that_met_trouble_and_no_others(serve, monkeypatch):
    crews = {"told": calling(ToolError("No.")), "crash": calling(KeyError(CAUSE))}
    crews |= {"guarded": guarded(), "lost": Prices(fail_fast=False), "prices": Prices}
    ann = serve(crews=crews)
    runs = {name: ann.until(ann.kickoff({}, name))["run_id"] for name in crews}
    for private in (runs["told"], ann.until(ann.kickoff())["run_id"]):
        for part in ("", "/report", "/stream"):
            assert ann.rex.get(f"reviews/{private}{part}").status == 404
    monkeypatch.setattr("crewai_py.server.routes._MAX_SEARCHED", 2)

    def listed(which, before=""):
        page = ann.rex.get(f"reviews?show={which}&before={before}").json
        more = listed(which, page["next"]) if page["next"] else []
        return [each["crew"] for each in page["reviews"]] + more

    assert listed("all") == ["prices", "lost", "guarded", "crash"]
    assert (listed("failed")[0], listed("waiting")) == ("prices", [])


def test_a_reviewer_is_not_shown_a_callers_key(serve, monkeypatch):
    agent = {"role": "A", "model": "gpt-x", "api_key": "swordfish99"}
    with model_server([error(401, "Wrong key swordfish99")]) as model:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{model.url}/v1")
        ann = serve()
        session = ann.until(ann.kickoff({"agents": [agent], "tasks": [{"description": "Go."}]}))
    for part in ("", "/report"):
        shown = ann.rex.get(f"reviews/{session['run_id']}{part}").body.decode()
        assert ("Wrong key" in shown, "swordfish99" in shown) == (True, False)


@pytest.mark.slow
def test_a_failed_or_cancelled_session_says_what_was_done(serve):
    held = Held()
    llm = MockLLM(["First.", held._answer])
    ann = serve(
        crews={"markets": markets, "two": Crew([Agent("A", llm=llm)], [Task("A."), Task("B.")])}
    )
    partial = ann.until(id := ann.kickoff({}, "markets"), "failed")["partial"]
    assert [(each["name"], each["status"], each["raw"]) for each in partial["tasks"]] == [
        ("France", "completed", "Honey sells."),
        ("Spain", "failed", ""),
        ("Italy", "stopped", ""),
    ]
    assert partial["usage"]["total_tokens"] == 7
    assert "db.internal" not in all_that_is_told(ann, id)
    id = ann.kickoff({}, "two")
    until(lambda: len(llm.requests) == 2)
    assert ann.post(f"sessions/{id}/cancel").json["partial"]["tasks"][0]["raw"] == "First."


@pytest.mark.slow
@pytest.mark.parametrize("retries", [0, 1])
def test_a_guardrails_feedback_and_the_answer_it_stopped_are_not_for_the_tenant(retries, serve):
    crew = guarded()
    crew.tasks[0].guardrail_max_retries = retries
    ann = serve(crews={"guarded": crew}, ask_caller=True)
    session = ann.until(id := ann.kickoff({}, "guarded"))
    (told,) = ann.get(f"sessions/{id}/approvals").json["rejections"]
    assert (told["guardrail"], told["task"]) == ("has_no_pin", "Reply")
    assert "It is 4921" not in all_that_is_told(ann, id)
    (seen,) = ann.rex.get(f"reviews/{session['run_id']}").json["rejections"]
    assert seen["feedback"] == "It quotes a PIN: It is 4921."


@pytest.mark.slow
@pytest.mark.parametrize("is_inner", [False, True])
def test_a_request_beside_a_long_task_is_told_at_once_and_can_be_decided(is_inner, serve, journal):
    slow, paid = Held(), []
    ann = serve(
        crews={"both": inner_beside(slow, paid, journal) if is_inner else beside(slow, paid)}
    )
    id = ann.kickoff({} if is_inner else ORDER, "both")
    session = until(lambda: (found := ann.get(f"sessions/{id}").json)["pending"] and found)
    assert session["status"] == "running"
    assert ann.rex.post(ann.rex.place_of(session), {"approve": True}).status == 200
    slow.go.set()
    ann.until(id, "completed")
    asked, made = (
        each["payload"] for each in ann.frames(id) if each["type"].startswith("decision")
    )
    assert (asked["pending"], made["by"], paid) == (session["pending"], "rex", [("A7", 250)])
    assert "arguments" not in asked["pending"][0]


def test_a_session_gives_back_what_was_asked(serve):
    ann = serve(crews={"refund": refunds([])})
    assert ann.until(ann.kickoff(ORDER, "refund"))["inputs"] == ORDER["inputs"]
    (task,) = ann.until(ann.kickoff())["definition"]["tasks"]
    assert task["description"] == FLAT["task_description"]
