"""What is recorded of a run, and what is not."""

import hashlib
import threading

import pytest

from crewai_py import Hooks, OutcomeUnknown
from crewai_py.journal import Decision
from crewai_py.testing import ToolCall, record, replay
from tests.loopgrid.shop import (
    ALLOWED,
    CALL,
    EXECUTED,
    MODEL,
    ONE_RUN,
    REQUESTED,
    bridge_to,
    observe,
    refund_tool,
    shop,
)
from tests.support.crews import crew_of


def hashed(data):
    return {"algorithm": "sha256", "sha256": hashlib.sha256(data).hexdigest(), "bytes": len(data)}


def test_a_run_is_recorded_in_order_as_hashes_and_no_outcome_is_inferred(core, bridge):
    id = observe(bridge, shop().kickoff, ALLOWED)
    assert core.types(id) == ["policy_evaluated", *ONE_RUN]
    assert core.payloads(id, EXECUTED) == [
        {
            "framework": "crewai_py",
            "source": "crewai_py.tool_completed",
            "agent_id": None,
            "agent_role": "Clerk",
            "task_id": "Task 1",
            "tool_name": "refund",
            "occurrence": 1,
            "tool_args_commitment": hashed(b'{"order":"A7"}'),
            "status": "completed",
            "failure_reported": False,
            "output_commitment": hashed(b'"Refunded A7."'),
        }
    ]
    sent = b"".join(request.body for request in core.requests)
    assert [text for text in (b"A7", b"Done.", b"Do the job") if text in sent] == []


def test_commitments_are_those_of_the_published_vectors(core, bridge):
    def store(b: list, a: str) -> str:
        """Store it."""
        return "ok"

    crew = crew_of([ToolCall("store", {"b": [1.0, None], "a": "é"}), "hello"], [store])
    id = observe(bridge, crew.kickoff)
    assert core.payloads(id, MODEL)[1]["response_commitment"] == {
        "algorithm": "sha256",
        "sha256": "5aa762ae383fbb727af3c7a36d4940a5b8c40a989452d2304fc958ff3f354e7a",
        "bytes": 7,
    }
    assert core.payloads(id, REQUESTED)[0]["tool_args_commitment"] == {
        "algorithm": "sha256",
        "sha256": "20e1f78f4d3cf1a16dd3d23c1ed964b85eb87cd7a44b35b91a7d4738ca0b768f",
        "bytes": 25,
    }


def test_content_is_sent_on_request(core):
    id = observe(bridge_to(core.url, capture_content=True), shop().kickoff)
    assert [each["response"] for each in core.payloads(id, MODEL)] == [
        {"text": "", "tool_calls": [{"name": "refund", "arguments": {"order": "A7"}}]},
        "Done.",
    ]
    assert core.payloads(id, REQUESTED)[0]["tool_args"] == {"order": "A7"}
    assert core.payloads(id, EXECUTED)[0]["output"] == "Refunded A7."


def test_content_too_large_for_core_is_left_out_and_its_hash_still_goes(core):
    text = "é" * 1_000_000
    id = observe(bridge_to(core.url, capture_content=True), crew_of([text]).kickoff)
    [payload] = core.payloads(id, MODEL)
    assert (payload["content_omitted"], "response" in payload) == (True, False)
    assert payload["response_commitment"] == hashed(f'"{text}"'.encode())


def test_text_that_is_not_valid_unicode_is_still_evidence(core):
    crew = shop(refund_tool(lambda order: "cut \ud83d"))
    id = observe(bridge_to(core.url, capture_content=True), crew.kickoff)
    assert core.types(id) == ONE_RUN


def test_a_tool_that_raised_is_recorded_as_failed(core, bridge):
    id = observe(bridge, shop(refund_tool(lambda order: 1 / 0)).kickoff)
    [payload] = core.payloads(id, EXECUTED)
    assert (payload["status"], payload["failure_reported"]) == ("failed", True)


@pytest.mark.parametrize("cause", ["timeout", "no answer"])
def test_a_tool_in_doubt_is_recorded_as_requested_and_no_more(core, bridge, cause):
    over = threading.Event()

    def unanswered(order):
        raise OutcomeUnknown("The bank hung up.")

    hanging = refund_tool(lambda order: over.wait(), timeout=0.01)
    id = observe(bridge, shop(hanging if cause == "timeout" else refund_tool(unanswered)).kickoff)
    over.set()
    assert core.types(id) == [MODEL, REQUESTED, MODEL]


NEVER_RAN = {
    "blocked": lambda: shop(hooks=Hooks(before_tool=lambda call: False)),
    "denied": lambda: shop(refund_tool(requires_approval=True), reviewer=lambda pending: False),
    "answered by a person": lambda: shop(
        refund_tool(requires_approval=True), reviewer=lambda pending: Decision(result="Paid.")
    ),
    "unknown": lambda: shop(call=ToolCall("steal", {})),
    "invalid": lambda: shop(call=ToolCall("refund", {})),
}


@pytest.mark.parametrize("why", NEVER_RAN)
def test_a_call_that_never_reached_its_tool_is_no_evidence(core, bridge, why):
    assert core.types(observe(bridge, NEVER_RAN[why]().kickoff)) == [MODEL, MODEL]


def test_a_cached_call_is_no_evidence_and_an_equal_fresh_call_is(core, bridge):
    for cache, occurrences in [(True, [1]), (False, [1, 2])]:
        id = observe(bridge, crew_of([CALL, CALL, "Done."], [refund_tool(cache=cache)]).kickoff)
        assert [each["occurrence"] for each in core.payloads(id, EXECUTED)] == occurrences


def test_a_reply_that_a_hook_gave_in_the_models_place_is_no_evidence(core, bridge):
    crew = shop(hooks=Hooks(before_model=lambda request: "From a cache."))
    assert core.types(observe(bridge, crew.kickoff)) == []


def test_the_arguments_are_those_that_the_tool_got(core, bridge):
    edit = Decision(arguments={"order": "B2"})
    crew = shop(refund_tool(requires_approval=True), reviewer=lambda pending: edit)
    [payload] = core.payloads(observe(bridge, crew.kickoff), EXECUTED)
    assert payload["tool_args_commitment"] == hashed(b'{"order":"B2"}')


def test_a_tests_replay_is_no_evidence(core, bridge, tmp_path):
    record(shop(), tmp_path / "run.jsonl")
    assert core.types(observe(bridge, lambda: replay(shop(), tmp_path / "run.jsonl"))) == []
