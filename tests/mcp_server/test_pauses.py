"""An approval is never bypassed, and a paused run is never lost."""

import time
from dataclasses import dataclass

import pytest

from crewai_py import Agent, Crew, Flow, RunPaused, Task, tool
from crewai_py.flow import start
from crewai_py.journal import SQLiteJournal
from crewai_py.mcp import MCPApp
from crewai_py.testing import MockLLM, ToolCall
from tests.mcp_server.helpers import Client, accept, client_of, run_id, text


@dataclass
class Address:
    street: str
    number: int


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    @tool(requires_approval=lambda amount: amount > 100)
    def refund(amount: int, note: str = "") -> int:
        paid.append(amount)
        return amount

    return refund


def approving(form):
    return accept(approve=True)


def test_the_servers_reviewer_decides_on_the_spot(refund, paid):
    with client_of([refund], reviewer=lambda request: request.arguments["amount"] < 500) as client:
        results = [client.call("refund", amount=amount) for amount in (5, 200, 900)]
    assert ([each["isError"] for each in results], paid) == ([False, False, True], [5, 200])


def test_by_default_a_caller_cannot_approve_and_resumes_after_a_restart(era, refund, paid, journal):
    with client_of([refund], era, user=approving, journal=journal) as client:
        paused = client.call("refund", amount=250)
        run = run_id(paused)
        [request] = journal.run(run).pending
        forged = {"requestState": f"{run}:{request.id}"}
        forged |= {"inputResponses": {request.id: accept(approve=True)}}
        client.send("tools/call", name="resume_run", arguments={"run_id": run}, **forged)
        assert text(client.call("resume_run", run_id=run)) == text(paused)
    assert paused["isError"]
    assert f'call resume_run with run_id "{run}"' in text(paused)
    assert (client.forms, paid) == ([], [])
    journal.decide(run, request, arguments={"amount": 200})
    with client_of([refund], era, journal=journal) as client:
        results = [client.call("resume_run", run_id=run) for _ in range(2)]
    assert [each["structuredContent"] for each in results] == [{"result": 200}] * 2
    assert paid == [200]


def test_only_its_owner_finds_a_run_and_only_if_it_began_here(refund, journal):
    llm = MockLLM([ToolCall("refund", {"amount": 300})])
    with pytest.raises(RunPaused):
        Agent("A", llm=llm, tools=[refund]).kickoff("Go.", journal=journal, run_id="x", owner="ann")
    with MCPApp([refund], journal=journal, tokens={"a": "ann", "b": "bob"}).serving() as url:
        ann, bob = Client(url, token="a"), Client(url, token="b")
        run = run_id(ann.call("refund", amount=250))
        assert journal.run(run).owner == "ann"
        tries = [(bob, run), (ann, "x"), (ann, "mcp-refund-0"), (ann, 5)]
        told = {text(client.call("resume_run", run_id=wanted)) for client, wanted in tries}
    with client_of([refund], journal=journal) as nobody:
        told.add(text(nobody.call("resume_run", run_id=run)))
    assert told == {"You have no run with that run_id."}


@pytest.mark.parametrize(
    ("answer", "says", "status"),
    [
        (accept(approve=True), "250", "completed"),
        (accept(approve=False, feedback="Too much."), "did not run. Too much.", "completed"),
        ({"action": "decline"}, "did not run.", "completed"),
        ({"action": "cancel"}, "was not answered", "paused"),
        (accept(), "cannot be used", "paused"),
        (accept(approve="true"), "cannot be used", "paused"),
    ],
)
def test_with_ask_caller_only_a_ticked_form_runs_the_tool(
    era, answer, says, status, refund, paid, journal
):
    options = {"user": lambda form: answer, "journal": journal, "ask_caller": True}
    with client_of([refund], era, **options) as client:
        result = client.call("refund", amount=250, note="é\u202e")
    assert says in text(result)
    assert (paid, journal.run(run_id(result)).status) == ([250] * (says == "250"), status)
    [form] = client.forms
    assert form["message"] == 'Allow this call?\nrefund({"amount": 250, "note": "é\\u202e"})'


def test_a_client_with_no_forms_leaves_the_run_for_one_that_has_them(era, refund, paid, journal):
    with client_of([refund], era, journal=journal, ask_caller=True) as plain:
        run = run_id(plain.call("refund", amount=250))
        assert paid == []
        assert text(Client(plain.url, era, user=approving).call("resume_run", run_id=run)) == "250"


def test_a_modern_state_is_good_for_its_own_call_alone_and_runs_it_once(refund, paid, journal):
    things = {"refund": refund, "other": refund}
    with client_of(things, user=approving, journal=journal, ask_caller=True) as client:
        call = {"name": "refund", "arguments": {"amount": 250}}
        asked = client.send("tools/call", **call)["result"]
        state = {"requestState": asked["requestState"]}
        again = (
            call | state | {"inputResponses": dict.fromkeys(asked["inputRequests"], approving(0))}
        )
        for change in (
            {"requestState": asked["requestState"].replace(":", "0:")},
            {"requestState": 5},
            {"name": "other"},
            {"arguments": {"amount": 9000}},
        ):
            assert client.send("tools/call", **again | change)["error"]["code"] == -32602
        unanswered = client.send("tools/call", **call, **state, inputResponses={"x": 1})["result"]
        assert (unanswered["inputRequests"], paid) == (asked["inputRequests"], [])
        assert [text(client.send("tools/call", **again)["result"]) for _ in "12"] == ["250"] * 2
    assert paid == [250]


def test_a_crew_pauses_twice_and_repeats_no_model_call(era, refund, paid, journal):
    llm = MockLLM([ToolCall("refund", {"amount": 300}), "Refunded."])
    task = Task("Settle {order}.", human_input=True)
    crew = Crew([Agent("Support", llm=llm, tools=[refund])], [task], journal=journal)
    with client_of({"settle": crew}, era, user=approving, ask_caller=True) as client:
        assert text(client.call("settle", order="A7")) == "Refunded."
    assert client.forms[1]["message"] == "Accept this answer?\nRefunded."
    assert (paid, len(llm.requests)) == ([300], 2)


def test_an_agent_is_resumed_with_its_message(refund, journal):
    llm = MockLLM([ToolCall("refund", {"amount": 300}), "Done."])
    with client_of([Agent("Support", llm=llm, tools=[refund])], journal=journal) as client:
        run = run_id(client.call("support", message="Refund me."))
        journal.decide(run, journal.run(run).pending[0])
        assert text(client.call("resume_run", run_id=run)) == "Done."


@pytest.mark.parametrize(
    ("kind", "filled", "answer"),
    [
        (int, {"answer": 5}, "5"),
        (bool, {"answer": False}, "False"),
        (Address, {"street": "Elm", "number": 2}, "Address(street='Elm', number=2)"),
        (list[int], {"answer": "[1, 2]"}, "[1, 2]"),
        (int, {"answer": "many"}, "The form's answer cannot be used."),
    ],
)
def test_a_flows_question_becomes_a_form_of_plain_fields(era, kind, filled, answer, journal):
    class Asking(Flow):
        @start()
        def ask_it(self):
            return repr(self.ask("Well?", kind))

    options = {"user": lambda form: accept(**filled), "journal": journal, "ask_caller": True}
    with client_of([Asking], era, **options) as client:
        assert text(client.call("asking")).startswith(answer)
    [form] = client.forms
    fields = form["requestedSchema"]["properties"]
    assert (form["message"], list(fields)) == ("Well?", list(filled))
    assert {each["type"] for each in fields.values()} <= {"string", "integer", "boolean"}


def test_asking_after_a_run_that_still_waits_does_not_run_its_step_again(journal):
    started = []

    class Asking(Flow):
        @start()
        def ask_it(self):
            started.append("step")
            return self.ask("Well?")

    with client_of([Asking], journal=journal) as client:
        client.call("resume_run", run_id=run_id(client.call("asking")))
    assert started == ["step"]


def test_a_crew_that_a_function_wraps_reports_pauses_and_resumes_through_it(refund, paid, journal):
    llm = MockLLM([ToolCall("refund", {"amount": 300}), "Refunded."])
    crew = Crew([Agent("Support", llm=llm, tools=[refund])], [Task("Settle {order}.")])

    @tool(idempotent=True)
    def settle(order: int) -> str:
        return crew.kickoff({"order": order}).raw

    with client_of([settle], user=approving, journal=journal, ask_caller=True) as client:
        assert text(client.call("settle", order=7)) == "Refunded."
    assert (paid, len(client.forms)) == ([300], 1)
    assert "Using refund" in [notice["message"] for notice in client.notices]


def test_a_form_decides_in_a_nested_run_with_its_own_journal(era, refund, paid, journal, tmp_path):
    llm = MockLLM([ToolCall("refund", {"amount": 300}), "Refunded."])
    crew = Crew([Agent("Support", llm=llm, tools=[refund])], [Task("Settle.")])

    class Desk(Flow):
        @start()
        def settle(self):
            return crew.kickoff(run_id="inner", journal=other).raw

    options = {"user": approving, "journal": journal, "ask_caller": True}
    with SQLiteJournal(tmp_path / "other.db") as other, client_of([Desk], era, **options) as client:
        assert text(client.call("desk")) == "Refunded."
    assert (paid, len(client.forms)) == ([300], 1)


@pytest.mark.slow
def test_a_legacy_form_that_nobody_fills_expires_as_a_denial(refund, paid, journal):
    def dawdling(form):
        time.sleep(0.3)
        return accept(approve=True)

    options = {"journal": journal, "ask_caller": True, "decision_timeout": 0.1}
    with client_of([refund], "legacy", user=dawdling, **options) as client:
        run = run_id(client.call("refund", amount=250))
        assert "Nobody answered in time" in text(client.call("resume_run", run_id=run))
    assert paid == []


def test_a_run_that_a_bad_deploy_holds_up_says_how_to_go_on(journal):
    def deploy(wording):
        task = Task(wording, name="write", human_input=True)
        crew = Crew([Agent("Writer", llm=MockLLM(["Dear all."]))], [task])
        return client_of({"mail": crew}, journal=journal)

    with deploy("Write.") as client:
        run = run_id(client.call("mail"))
    journal.decide(run, journal.run(run).pending[0], approve=True)
    with deploy("Write well.") as client:
        told = text(client.call("resume_run", run_id=run))
    assert "held up by RunDiverged" in told
    assert f'Do not start it again. Later, call resume_run with run_id "{run}"' in told
    with deploy("Write.") as client:
        assert text(client.call("resume_run", run_id=run)) == "Dear all."
