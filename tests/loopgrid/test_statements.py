"""Decisions, policies, reviews and outcomes: what the application states."""

import pickle
from types import SimpleNamespace

import pytest

from crewai_py import ConfigError
from crewai_py.integrations.loopgrid import LoopGridCrewAI, LoopGridError
from crewai_py.journal import Decision
from tests.loopgrid.core import KEY
from tests.loopgrid.shop import (
    ALLOWED,
    MODEL,
    ONE_RUN,
    REVIEWED,
    bridge_to,
    decide,
    observe,
    refund_tool,
    shop,
)
from tests.project.programs import python
from tests.support.server import STALL, serve


@pytest.mark.parametrize(
    ("approved", "rest"),
    [(True, ["human_approved", *ONE_RUN[1:]]), (False, ["human_rejected", MODEL])],
)
def test_a_review_made_during_the_run_takes_its_place_in_the_order(core, bridge, approved, rest):
    def reviewer(pending):
        bridge.record_human_review(bridge.current_decision_id, reviewer="ann", approved=approved)
        return Decision(approved, by="ann")

    crew = shop(refund_tool(requires_approval=True), reviewer=reviewer)
    id = observe(bridge, crew.kickoff, REVIEWED)
    bridge.record_outcome(id, {"paid": approved})
    assert core.types(id) == ["policy_evaluated", MODEL, *rest, "outcome_observed"]


def test_an_approval_is_not_inferred_from_the_run_and_the_refusal_says_so(core, bridge):
    crew = shop(refund_tool(requires_approval=True), reviewer=lambda pending: True)
    with pytest.raises(LoopGridError, match=r"lost: 2.*approval_required.*record_human_review"):
        observe(bridge, crew.kickoff, REVIEWED)
    assert core.refusals == ["approval_required"] * 2


def test_an_outcome_never_overtakes_queued_evidence():
    with serve(STALL) as server:
        bridge = bridge_to(server.url, timeout=0.02)
        with bridge.decision_context("d"):
            shop().kickoff()
        with pytest.raises(LoopGridError, match=r"waiting.*: 4\. outcome_observed .* not sent"):
            bridge.record_outcome("d", {"paid": True})
        bridge.shutdown()
    assert not any(b"outcome_observed" in request.body for request in server.requests)


def test_saying_it_again_stores_nothing_and_saying_otherwise_is_not_swallowed(core, bridge):
    for _ in range(2):
        id = decide(bridge, REVIEWED, idempotency_key="order-A7")
        bridge.record_human_review(id, reviewer="ann", approved=False)
        bridge.record_outcome(id, {"paid": False})
    assert core.types(id) == ["policy_evaluated", "human_rejected", "outcome_observed"]
    bridge.record_outcome(id, {"paid": False, "appealed": True})
    assert len(core.payloads(id, "outcome_observed")) == 2
    with pytest.raises(LoopGridError, match="another policy"):
        bridge.record_policy(id, ALLOWED)
    with pytest.raises(LoopGridError) as raised:
        bridge.record_human_review(id, reviewer="bob", approved=False)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.status, error.code) == (409, "review_already_recorded")
    bridge.assert_healthy()  # The caller was told.


def test_equal_decisions_without_a_key_are_distinct(core, bridge):
    ids = {decide(bridge, ALLOWED), decide(bridge, ALLOWED)}
    assert [core.types(id) for id in ids] == [["policy_evaluated"]] * 2


def test_an_id_stays_one_part_of_the_path(core, bridge):
    with pytest.raises(LoopGridError, match="404"):
        bridge.record_outcome("../x?y", {"paid": True})
    assert core.requests[0].target == "/api/v1/decisions/..%2Fx%3Fy/events"


def test_a_client_lends_its_address_workspace_and_credentials(core):
    client = SimpleNamespace(base_url=core.url, api_key=KEY, workspace_id="eu", bearer_token="t")
    decide(LoopGridCrewAI(client=client))
    [request] = core.requests
    assert (request.json["workspace_id"], request.headers["authorization"]) == ("eu", "Bearer t")


MISTAKES = {
    "'id' in agent=": lambda bridge: decide(bridge, agent={"name": "billing"}),
    "'name' in model=": lambda bridge: decide(bridge, model={}),
    "a field in context=": lambda bridge: decide(bridge, context={}),
    "authority= takes a dict": lambda bridge: decide(bridge, authority="all"),
    "'redacted' or": lambda bridge: decide(bridge, privacy_mode="private"),
    "1 to 160": lambda bridge: decide(bridge, idempotency_key="k" * 161),
    "Did you mean 'metadata'": lambda bridge: decide(bridge, meta_data={}),
    "'auto_allowed' or": lambda bridge: decide(bridge, {"policy_id": "p", "decision": "yes"}),
    "'policy_id' or 'version'": lambda bridge: decide(bridge, {"decision": "blocked"}),
    "finite numbers": lambda bridge: decide(bridge, ALLOWED | {"score": float("nan")}),
    "2,000,000 bytes": lambda bridge: bridge.record_outcome("d", {"log": "x" * 2_000_000}),
    "True or False": lambda bridge: bridge.record_human_review("d", reviewer="a", approved="no"),
    "start_decision returned": lambda bridge: bridge.decision_context({"id": 1}).__enter__(),
    "decision_id= takes": lambda bridge: bridge.record_outcome("", {"paid": True}),
    "http://": lambda bridge: bridge_to("127.0.0.1"),
    "loopgrid.LoopGrid": lambda bridge: LoopGridCrewAI(client=object()),
}


def test_a_mistake_is_named_before_anything_is_sent(core, bridge):
    for cause, mistake in MISTAKES.items():
        with pytest.raises(ConfigError, match=cause):
            mistake(bridge)
    assert core.requests == []


def test_shutdown_is_final(bridge):
    bridge.shutdown()
    for use in (bridge.install, lambda: decide(bridge), bridge.decision_context("d").__enter__):
        with pytest.raises(RuntimeError, match="shut down"):
            use()


@pytest.mark.slow
def test_the_example_keeps_to_cores_order(core, tmp_path):
    settings = {"LOOPGRID_URL": core.url, "LOOPGRID_API_KEY": KEY}
    done = python("-m", "examples.loopgrid_evidence", cwd=tmp_path, **settings)
    assert (done.returncode, done.stderr) == (0, "")
    assert [core.types(id)[1:] for id in core.decisions] == [
        [*ONE_RUN, "outcome_observed"],
        [MODEL, "human_approved", *ONE_RUN[1:], "outcome_observed"],
        [MODEL, "human_rejected", MODEL],
    ]
