"""Who asks for an effect is not who approves it."""

import threading
import time

import pytest

from crewai_py import Agent, Crew, OutcomeUnknown, Task, tool
from crewai_py.flow import Flow, start
from crewai_py.testing import MockLLM, ToolCall
from tests.server.support import REVIEWERS, Booking, Client, Held, jwt, refunds, until
from tests.support.crews import crew_of

ALSO = ["postgres", "redis"]
ORDER = {"inputs": {"order": "A7"}}
YES = {"approve": True}


def own_place(session):
    return f"sessions/{session['session_id']}/approvals/{session['pending'][0]['id']}"


def test_a_tenant_cannot_approve_and_a_reviewer_does_so_by_name(serve, journal):
    paid = []
    ann = serve(crews={"refund": refunds(paid)})
    session = ann.until(id := ann.kickoff(ORDER, "refund"), "paused")
    place, more = ann.rex.place_of(session), {"arguments": {"order": "A7", "amount": 9000}}
    for path in (own_place(session), place):
        for body in (YES, YES | more, YES | {"result": "Paid."}, {"approve": False}):
            assert ann.post(path, body).status == 403
    assert ann.get("reviews").status == ann.get(place.partition("/approvals")[0]).status == 403
    review = ann.rex.post(place, YES | {"arguments": {"order": "A7", "amount": 99}}).json
    (made,) = review["decisions"]
    assert (review["owner"], review["inputs"]) == ("ann", {"order": "A7"})
    assert (made["arguments"]["amount"], made["decision"]["by"]) == (250, "rex")
    late = ann.sue.post(place, {"approve": False})
    assert (late.status, "approved by 'rex'" in late.json["error"]) == (409, True)
    assert ann.until(id, "completed")["result"].endswith("Paid 99.")
    decided = [each.data for each in journal.entries(session["run_id"]) if each.type == "decision"]
    assert ([each["decision"]["by"] for each in decided], paid) == (["rex"], [("A7", 99)])
    (told,) = ann.get(f"sessions/{id}/approvals").json["decisions"]
    assert (told["decision"], "arguments" in told) == ({"approve": True, "by": "rex"}, False)


def test_a_reviewers_token_reaches_nothing_else(serve):
    ann = serve(crews={"refund": refunds([]), "book": Booking})
    session = ann.until(id := ann.kickoff({}, "book"), "paused")
    for path in ("crews", "sessions", f"sessions/{id}", f"stream/{id}"):
        assert ann.rex.get(path).status == 403
    assert ann.rex.post("crews/refund/kickoff", ORDER).status == 403
    assert ann.rex.get("reviews").json == {"reviews": [], "next": None}
    assert ann.rex.get(f"reviews/{session['run_id']}").status == 404
    assert ann.post(own_place(session), YES | {"result": 4}).status == 200


@pytest.mark.slow
@pytest.mark.parametrize("fail_fast", [True, False])
def test_a_tenant_never_sees_a_draft_that_was_not_approved(fail_fast, serve):
    llm = MockLLM(lambda request: "We admit everything." if "Reply" in request.text else "Filed.")
    tasks = [Task("Reply.", human_input=True, guardrail_max_retries=0), Task("File.", context=[])]
    ann = serve(crews={"mail": Crew([Agent("Writer", llm=llm)], tasks, fail_fast=fail_fast)})
    paused = ann.until(id := ann.kickoff({}, "mail"), "paused")
    assert (paused["pending"][0]["kind"], paused["pending"][0]["can_decide"]) == ("review", False)
    (review,) = ann.rex.get("reviews").json["reviews"]
    assert review["pending"][0]["text"] == "We admit everything."
    ann.decide(id, approve=False, feedback="Never admit it.")
    seen = [paused, ann.frames(id), ann.until(id), ann.get(f"sessions/{id}/approvals").json]
    assert "admit" not in str(seen)


def test_a_flows_yes_or_no_is_a_reviewers(serve):
    class Refund(Flow):
        @start()
        def pay(self):
            return "Paid." if self.ask("Refund this known fraud?", bool) else "Refused."

    ann = serve(crews={"refund": Refund})
    session = ann.until(id := ann.kickoff({}, "refund"), "paused")
    for body in (YES, YES | {"result": True}):
        assert ann.post(own_place(session), body).status == 403
    (review,) = ann.rex.get("reviews").json["reviews"]
    assert review["pending"][0]["text"] == "Refund this known fraud?"
    denial = {"approve": False, "feedback": "A fraud indeed."}
    assert ann.rex.post(ann.rex.place_of(session), denial).status == 200
    assert ann.until(id, "completed")["result"] == "Refused."
    assert "fraud" not in str([session, ann.frames(id), ann.get(f"sessions/{id}/approvals").json])


def test_a_call_in_doubt_is_a_reviewers(serve):
    def wire() -> str:
        """Send the money."""
        raise OutcomeUnknown("No answer.")

    ann = serve(crews={"wire": crew_of([ToolCall("wire", {}), "Sent."], [wire])})
    session = ann.until(id := ann.kickoff({}, "wire"), "paused")
    assert session["pending"][0]["kind"] == "in_doubt"
    assert ann.post(own_place(session), YES).status == 403
    assert ann.rex.post(ann.rex.place_of(session), YES | {"result": "It went."}).status == 200
    assert ann.until(id, "completed")["result"] == "Sent."


def test_nobody_reviews_a_run_of_their_own_by_token_or_by_jwt(serve):
    reviewers = REVIEWERS | {"ann-as-reviewer": "ann"}
    jwts = {"jwt_secret": "a-jwt-secret", "jwt_reviewer_scope": "review"}
    ann = serve(crews={"refund": refunds([])}, reviewers=reviewers, **jwts)

    def signed(name, scope):
        return Client(ann.url, jwt({"sub": name, "exp": time.time() + 600, "scope": scope}))

    place = ann.rex.place_of(ann.until(ann.kickoff(ORDER, "refund"), "paused"))
    for herself in (Client(ann.url, "ann-as-reviewer"), signed("ann", "review")):
        assert herself.get("reviews").json["reviews"] == []
        assert "another reviewer" in herself.post(place, YES).json["error"]
    for scope in ("reviews", "preview", None, 7):
        assert signed("kim", scope).post(place, YES).status == 403
    assert signed("kim", ["review"]).post("crews/refund/kickoff", ORDER).status == 403
    (made,) = signed("kim", "read review").post(place, YES).json["decisions"]
    assert made["decision"]["by"] == "kim"


def test_a_jwts_scope_means_nothing_unless_the_app_names_it(serve):
    token = jwt({"sub": "kim", "exp": time.time() + 600, "scope": ["review", None]})
    assert Client(serve(jwt_secret="a-jwt-secret").url, token).get("me").json["role"] == "tenant"


@pytest.mark.parametrize("ask_caller", [False, True])
def test_development_mode_decides_only_if_asked_to(ask_caller, serve):
    options = {"tokens": None, "reviewers": None, "insecure_dev": True, "ask_caller": ask_caller}
    client = Client(serve(crews={"refund": refunds([])}, **options).url, None)
    session = client.until(client.kickoff(ORDER, "refund"), "paused")
    assert ("arguments" in session["pending"][0]) == ask_caller
    assert client.post(own_place(session), YES).status == (200 if ask_caller else 403)


def test_what_waits_is_found_across_tenants_and_pages_even_while_other_tasks_run(
    serve, monkeypatch
):
    monkeypatch.setattr("crewai_py.server.reviews.AT_ONCE", 2)
    both = refunds([])
    both.tasks[0].agent, both.tasks[0].async_execution = both.agents[0], True
    both.tasks.append(Task("Wait.", agent=Agent("Slow", llm=Held()), async_execution=True))
    ann = serve(crews={"refund": refunds([]), "book": Booking, "both": both})
    for who, crew in [(ann, "refund"), (ann, "book"), (ann, "book"), (ann.bob, "refund")]:
        who.until(who.kickoff(ORDER if crew == "refund" else {}, crew), "paused")
    id = ann.kickoff(ORDER, "both")
    until(lambda: ann.get(f"sessions/{id}").json["pending"])
    found, next = [], ""
    while next is not None:
        page = ann.rex.get(f"reviews?limit=2&before={next}").json
        found.append([(each["owner"], each["status"]) for each in page["reviews"]])
        next = page["next"]
    assert found == [[("ann", "running"), ("bob", "paused")], [("ann", "paused")]]


def test_a_cancel_names_the_tools_that_may_have_acted_and_closes_the_review(serve):
    started, go = threading.Event(), threading.Event()

    @tool
    def reserve() -> str:
        """Reserve the goods."""
        return "Reserved."

    @tool
    def charge() -> str:
        """Charge the card."""
        started.set()
        return str(go.wait(90))

    shop = crew_of([ToolCall("reserve", {}), ToolCall("charge", {})], [reserve, charge])
    ann = serve(crews={"shop": shop, "refund": refunds([])})
    id = ann.kickoff({}, "shop")
    until(started.is_set)
    threading.Timer(0.2, go.set).start()
    told = ann.post(f"sessions/{id}/cancel").json["error"]
    assert "not undone: reserve" in told
    assert "charge" in told
    place = ann.rex.place_of(ann.until(id := ann.kickoff(ORDER, "refund"), "paused"))
    assert ann.post(f"sessions/{id}/cancel").json["error"] == "The run was cancelled."
    assert "is cancelled" in ann.rex.post(place, YES).json["error"]
