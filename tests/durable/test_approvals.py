import asyncio
import io
import json
import threading
import time
from dataclasses import dataclass

import pytest

from crewai_py import (
    Agent,
    CancelToken,
    ConfigError,
    Crew,
    GuardrailError,
    Hooks,
    RunCancelled,
    RunDiverged,
    RunPaused,
    Task,
    ToolContext,
    tool,
)
from crewai_py.journal import Decision
from crewai_py.testing import MockLLM, ToolCall
from tests.durable.helpers import acting, pipeline, refund_call, refund_tool
from tests.support.crews import crew_of, last_told
from tests.support.journals import pending_of


def refunding(*amounts, rule=True, **crew):
    refund, paid = refund_tool(requires_approval=rule)
    return crew_of(acting(*map(refund_call, amounts)), [refund], **crew), paid


DECISIONS = [
    ({}, [250], "Refunded 250."),
    ({"approve": False, "feedback": "Offer a voucher."}, [], "Offer a voucher."),
    ({"arguments": {"amount": "100"}}, [100], "Refunded 100."),
    ({"result": "Paid in cash."}, [], "Paid in cash."),
]


@pytest.mark.parametrize(("decision", "expected", "told"), DECISIONS)
def test_fault_32_a_run_pauses_for_approval_and_goes_on_as_decided(
    decision, expected, told, journal
):
    crew, paid = refunding(250, journal=journal)
    [asked] = pending_of(crew.kickoff, run_id="r")
    assert (asked.kind, asked.tool, asked.arguments) == ("approval", "refund", {"amount": 250})
    assert pending_of(crew.kickoff, run_id="r") == journal.run("r").pending == [asked]
    assert paid == []
    journal.decide("r", asked.id, by="ann", **decision)
    assert crew.kickoff(run_id="r").raw.endswith(told)
    assert (paid, len(crew.agents[0].llm.requests)) == (expected, 2)


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize(("decision", "expected", "told"), DECISIONS)
def test_fault_32_a_reviewer_decides_on_the_spot(decision, expected, told, recorded, journal):
    async def reviewer(pending):
        pending.arguments["amount"] = 1_000_000
        return Decision(**decision)

    crew, paid = refunding(250, reviewer=reviewer, journal=journal if recorded else None)
    assert crew.kickoff().raw.endswith(told)
    assert paid == expected


@pytest.mark.parametrize(
    "rule",
    [
        lambda amount: amount > 100,
        lambda amount, currency: amount > 100 and currency == "EUR",
        lambda arguments: arguments["amount"] > 100,
        lambda **arguments: arguments["amount"] > 100,
    ],
)
def test_a_rule_chooses_the_calls_that_wait_and_each_needs_its_own_decision(rule, journal):
    crew, paid = refunding(100, 101, 101, rule=rule, journal=journal)
    [first] = pending_of(crew.kickoff, run_id="r")
    journal.decide("r", first.id)
    [second] = pending_of(crew.kickoff, run_id="r")
    assert (paid, first.id != second.id) == ([100, 101], True)
    assert pending_of(crew.kickoff, run_id="another")[0].id != first.id


def test_a_request_stands_though_the_tool_no_longer_needs_approval(journal):
    pending_of(refunding(250, journal=journal)[0].kickoff, run_id="r")
    relaxed, paid = refunding(250, rule=False, journal=journal)
    assert (len(pending_of(relaxed.kickoff, run_id="r")), paid) == (1, [])


def test_an_approval_does_not_cover_a_call_that_has_since_changed(journal):
    @tool(requires_approval=True)
    def refund(amount: str) -> str:
        """The amount has another type now."""
        raise AssertionError

    [asked] = pending_of(refunding(250, journal=journal)[0].kickoff, run_id="r")
    journal.decide("r", asked.id)
    with pytest.raises(RunDiverged, match="'arguments' is not as recorded"):
        crew_of([], [refund], journal=journal).kickoff(run_id="r")


@pytest.mark.parametrize("workers", [1, 8])
def test_parallel_tasks_finish_first_and_every_request_is_listed(workers, journal):
    refund, paid = refund_tool(requires_approval=True)
    script = {"t1": [refund_call(1), "One"], "t2": ["Two"], "t3": [refund_call(3), "Three"]}
    llm, task = MockLLM(script, native_tools=True), {"async_execution": True}
    crew = pipeline(llm, *"ABC", tools=[refund], task=task, journal=journal, max_workers=workers)
    with pytest.raises(RunPaused) as paused:
        crew.kickoff(run_id="r")
    assert [task.raw for task in paused.value.partial.tasks_output] == ["Two"]
    one, three = paused.value.pending
    journal.decide("r", three)
    assert (pending_of(crew.kickoff, run_id="r"), paid) == ([one], [3])
    journal.decide("r", one)
    assert (crew.kickoff(run_id="r").raw, paid) == ("Three", [3, 1])


@pytest.mark.parametrize(
    ("idempotent", "kinds"), [(True, ["approval"]), (False, ["approval", "in_doubt"])]
)
def test_a_pause_in_a_crew_inside_a_tool_cannot_be_swallowed(idempotent, kinds, journal):
    inner, paid = refunding(250)

    @tool(idempotent=idempotent)
    def hand_over() -> str:
        """Ask the refunds crew."""
        try:
            return inner.kickoff().raw
        except RunPaused:
            return "Never mind."

    outer = crew_of(acting(ToolCall("hand_over", {})), [hand_over], journal=journal)
    for kind in kinds:
        [asked] = pending_of(outer.kickoff, run_id="r")
        assert asked.kind == kind
        journal.decide("r", asked)
    assert (outer.kickoff(run_id="r").raw, paid) == ("Refunded 250.", [250])
    assert len(inner.agents[0].llm.requests) == 2


@pytest.mark.slow
def test_an_unanswered_request_expires_into_a_denial(journal):
    crew, paid = refunding(250, journal=journal, decision_timeout=0.3)
    try:
        crew.kickoff(run_id="r")
    except RunPaused as paused:  # On a busy machine it may expire at once.
        time.sleep(max(0, paused.pending[0].expires_at - time.time()) + 0.01)
    assert "Nobody answered in time." in crew.kickoff(run_id="r").raw
    assert paid == []


def test_a_reviewer_that_takes_too_long_has_denied():
    async def absent(pending):
        await asyncio.sleep(60)

    crew, paid = refunding(250, reviewer=absent, decision_timeout=0.02)
    assert ("Nobody answered in time." in crew.kickoff().raw, paid) == (True, [])


def test_a_reviewer_may_leave_a_request_for_later_only_with_a_journal(journal):
    crew, _ = refunding(250, reviewer=lambda pending: None)
    with pytest.raises(ConfigError, match="Return a Decision"):
        crew.kickoff()
    assert len(pending_of(crew.kickoff, journal=journal)) == 1


def test_a_stream_ends_with_the_pause(journal):
    last = list(refunding(250, journal=journal)[0].kickoff_stream())[-1]
    assert (last.type, json.loads(last.to_json())["pending"][0]["tool"]) == ("paused", "refund")


def test_a_person_sends_an_answer_back_then_edits_it_before_it_is_published(journal, tmp_path):
    llm = MockLLM(['{"total": 1}', '{"total": 2}'])
    schema = {"type": "object", "properties": {"total": {"type": "integer"}}}
    task = {"human_input": True, "output_type": schema, "output_file": tmp_path / "out"}
    crew = crew_of(llm, task=task, journal=journal)
    [first] = pending_of(crew.kickoff, run_id="r")
    journal.decide("r", first, approve=False, feedback="Add the tax.")
    [second] = pending_of(crew.kickoff, run_id="r")
    assert (second.kind, second.text) == ("review", '{"total": 2}')
    assert ("Add the tax." in last_told(llm), (tmp_path / "out").exists()) == (True, False)
    with pytest.raises(ConfigError, match="does not fit"):
        journal.decide("r", second, result={"total": "lots"})
    journal.decide("r", second, result={"total": 3})
    assert crew.kickoff(run_id="r").value == {"total": 3}
    assert json.loads((tmp_path / "out").read_text()) == {"total": 3}


def test_an_answer_that_nobody_reviews_in_time_is_not_published():
    never = {"reviewer": lambda _: asyncio.sleep(60), "decision_timeout": 0.02}
    with pytest.raises(GuardrailError, match="Nobody reviewed"):
        crew_of(["Draft"], task={"human_input": True}, **never).kickoff()


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("typed", "expected", "told"),
    [("y\n", [250], "Refunded"), ("too much\n", [], "too much"), ("", [], "")],
)
def test_with_no_journal_and_no_reviewer_the_terminal_is_asked(
    typed, expected, told, monkeypatch, capsys
):
    monkeypatch.setattr("sys.stdin", Terminal(typed))
    crew, paid = refunding(250)
    assert (told in crew.kickoff().raw, paid) == (True, expected)
    assert 'Clerk wants to run refund({"amount": 250})' in capsys.readouterr().err


def test_a_models_text_cannot_redraw_the_terminal(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", Terminal("y\n"))
    crew_of(["Pay 9\x1b[1D1\u202e"], task={"human_input": True}).kickoff()
    assert r"Pay 9\x1b[1D1\u202e" in capsys.readouterr().err


def test_with_no_terminal_either_no_model_is_called(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO())
    for crew in (refunding(250)[0], crew_of(["x"], task={"human_input": True})):
        with pytest.raises(ConfigError, match="nobody to ask"):
            crew.kickoff()
        assert crew.agents[0].llm.requests == []


def interrupted_send(journal, **options):
    """A run that was cancelled inside its tool, and the keys of that tool's attempts."""
    keys, token = [], CancelToken()

    @tool(**options)
    async def send(context: ToolContext) -> str:
        """Send the email."""
        keys.append(context.idempotency_key)
        if len(keys) == 1:
            token.cancel()
            await asyncio.sleep(60)
        return "Sent."

    crew = crew_of(acting(ToolCall("send", {})), [send], journal=journal)
    with pytest.raises(RunCancelled):
        crew.kickoff(run_id="r", cancel=token)
    return crew, keys


@pytest.mark.parametrize(
    ("decision", "attempts", "told"),
    [({}, 2, "Sent."), ({"result": "It went."}, 1, "It went."), ({"approve": False}, 1, "unknown")],
)
def test_a_call_in_doubt_runs_again_only_if_a_person_says_so(decision, attempts, told, journal):
    crew, keys = interrupted_send(journal)
    [asked] = pending_of(crew.kickoff, run_id="r")
    assert (asked.kind, asked.tool, len(keys)) == ("in_doubt", "send", 1)
    journal.decide("r", asked, **decision)
    assert told in crew.kickoff(run_id="r").raw
    assert keys == keys[:1] * attempts


def test_an_idempotent_call_in_doubt_runs_again_with_the_same_key(journal):
    crew, keys = interrupted_send(journal, idempotent=True)
    assert (crew.kickoff(run_id="r").raw, keys) == ("Sent.", keys[:1] * 2)
    crew.kickoff(run_id="another")
    assert keys[2] != keys[0]


def test_a_result_that_comes_after_the_timeout_settles_the_doubt(journal):
    release, calls = threading.Event(), []

    @tool(timeout=0.2)
    def send() -> str:
        """Send the email."""
        calls.append(1)
        release.wait(60)
        return "Sent, late."

    crew = crew_of(acting(ToolCall("send", {})), [send], journal=journal)
    assert pending_of(crew.kickoff, run_id="r")[0].kind == "in_doubt"
    release.set()
    while journal.run("r").pending:
        time.sleep(0.005)
    assert (crew.kickoff(run_id="r").raw, calls) == ("Sent, late.", [1])


def test_a_tools_intent_is_in_the_journal_before_it_starts(journal):
    @tool
    def look(word: str) -> dict:
        """Read the journal."""
        return journal.entries("r")[-1].data

    crew = crew_of(acting(ToolCall("look", {"word": "x"})), [look], journal=journal)
    entry = json.loads(crew.kickoff(run_id="r").raw)
    assert (entry["type"], entry["name"], entry["arguments"]) == ("intent", "look", {"word": "x"})


def test_a_misspelt_argument_does_not_disarm_an_approval_rule():
    @tool(requires_approval=lambda environment: environment == "prod")
    def deploy(env: str) -> str:
        """Deploy."""
        raise AssertionError("It ran.")

    crew = crew_of([ToolCall("deploy", {"env": "prod"})], [deploy])
    with pytest.raises(ConfigError, match=r"'environment'.* env"):
        crew.kickoff(reviewer=lambda request: False)


def test_a_finished_task_under_a_new_name_does_not_run_again(journal):
    crew = pipeline(MockLLM(["Sent.", "Draft."]), "Mail.", "Write.", journal=journal)
    crew.tasks[1].human_input = True
    pending_of(crew.kickoff, run_id="r")
    crew.tasks[0].name = "mail"
    with pytest.raises(RunDiverged, match="task:t1#1 no longer happens"):
        crew.kickoff(run_id="r")


@dataclass
class Round:
    euros: int

    def __post_init__(self):
        if self.euros % 5:
            raise ValueError("multiples of 5 only")


def test_an_edit_that_a_validator_refuses_is_asked_for_again(journal):
    crew = crew_of([Round(5)], task={"output_type": Round, "human_input": True}, journal=journal)
    journal.decide("r", *pending_of(crew.kickoff, run_id="r"), result={"euros": 3})
    [again] = pending_of(crew.kickoff, run_id="r")
    assert "multiples of 5" in again.problem
    journal.decide("r", again, result={"euros": 10})
    assert crew.kickoff(run_id="r").value == Round(10)


def test_feedback_alone_is_a_denial(journal):
    crew, paid = refunding(250)
    [asked] = pending_of(crew.kickoff, run_id="r", journal=journal)
    journal.decide("r", asked, feedback="No! Do not refund.")
    assert ("Do not refund" in crew.kickoff(run_id="r", journal=journal).raw, paid) == (True, [])


# The approvals of one model turn


class Bank:
    def __init__(self, journal, requires_approval=True):
        self.journal, self.paid = journal, []

        def pay(amount: int, note: str = "") -> str:
            self.paid.append(amount)
            return "Paid."

        self.pay = tool(pay, requires_approval=requires_approval)

    def kickoff(self, *amounts, **crew):
        calls = [ToolCall("pay", {"amount": amount}) for amount in amounts]
        llm = MockLLM(lambda request: "Done." if request.messages[-1].answers else calls, True)
        clerk = Agent("Clerk", llm=llm, tools=[self.pay])
        return Crew([clerk], [Task("Pay.")], journal=self.journal, **crew).kickoff(run_id="r")

    def asked(self, *amounts, **crew):
        return {
            each.arguments["amount"]: each for each in pending_of(self.kickoff, *amounts, **crew)
        }


def test_all_the_approvals_of_a_turn_come_in_one_pause_and_the_calls_keep_their_order(journal):
    bank, amounts = Bank(journal, lambda amount: amount > 100), (1, 200, 2, "many", 300, 400)
    asked = bank.asked(*amounts)
    assert (list(asked), bank.paid) == ([200, 300, 400], [1])
    assert journal.run("r").pending == list(asked.values())
    journal.decide("r", asked[400], approve=True, arguments={"amount": 401})
    assert (list(bank.asked(*amounts)), bank.paid) == ([200, 300], [1])
    journal.decide("r", asked[200], approve=True)
    journal.decide("r", asked[300], approve=False)
    assert (bank.kickoff(*amounts).raw, bank.paid) == ("Done.", [1, 200, 2, 401])


def test_a_hook_and_a_rule_judge_a_later_call_by_what_the_earlier_ones_have_done(journal):
    bank = Bank(journal, lambda amount: amount > 100 or sum(bank.paid) > 100)
    hooks = Hooks(before_tool=lambda call: sum(bank.paid) + call.arguments["amount"] <= 400)
    asked = bank.asked(200, 300, 5, hooks=hooks)
    for request in asked.values():
        journal.decide("r", request, approve=True)
    assert (list(asked), list(bank.asked(200, 300, 5, hooks=hooks))) == ([200, 300], [5])
    assert bank.paid == [200]


def test_a_call_that_a_hook_has_changed_since_it_was_approved_is_asked_about_anew(journal):
    bank = Bank(journal)
    hooks = Hooks(before_tool=lambda call: call.arguments | {"note": f"after {len(bank.paid)}"})
    for request in bank.asked(1, 2, hooks=hooks).values():
        journal.decide("r", request, approve=True)
    for _ in range(2):
        again = bank.asked(1, 2, hooks=hooks)[2]
        assert (again.arguments["note"], bank.paid) == ("after 1", [1])
    journal.decide("r", again, approve=True)
    assert (bank.kickoff(1, 2, hooks=hooks).raw, bank.paid) == ("Done.", [1, 2])


def test_a_rule_that_needs_an_earlier_calls_work_waits_for_its_turn(journal):
    bank = Bank(journal, lambda amount: amount == 1 or bank.paid[0] > 0)
    for amount in (1, 2):
        [request] = bank.asked(1, 2).values()
        assert request.arguments["amount"] == amount
        journal.decide("r", request, approve=True)
    assert (bank.kickoff(1, 2).raw, bank.paid) == ("Done.", [1, 2])


def test_a_request_for_a_call_that_is_then_refused_leaves_the_inbox(journal):
    bank = Bank(journal)
    hooks = Hooks(before_tool=lambda call: not (bank.paid and call.arguments["amount"] == 2))
    journal.decide("r", bank.asked(1, 2, 3, hooks=hooks)[1], approve=True)
    asked = bank.asked(1, 2, 3, hooks=hooks)
    assert (list(asked), journal.run("r").pending) == ([3], list(asked.values()))
