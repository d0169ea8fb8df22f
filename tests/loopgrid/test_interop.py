"""Our requests, beside those of the official `loopgrid-crewai` and `loopgrid` packages."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.loopgrid.core import KEY, Core
from tests.support.peers import bare_environment, sdk_python
from tests.support.server import serve
from tests.support.shared import ROOT

pytestmark = pytest.mark.interop

SCENARIO = Path(__file__).with_name("scenario.py")
SENDERS_NAMES = ("integration", "integration_version", "crewai_target")


def recorded(python, side, capture):
    with serve(Core()) as server:
        command = [python, SCENARIO, side, server.url, KEY, capture]
        subprocess.run(command, env=bare_environment(PYTHONPATH=str(ROOT)), check=True, timeout=120)
    return server.requests


def masked(request):
    """Without keys, ids and the names by which the sender calls itself."""
    body = request.json
    body.pop("idempotency_key", None)
    fields = body.get("payload") or body["metadata"]
    for name in SENDERS_NAMES:
        fields.pop(name, None)
    fields |= dict.fromkeys(fields.keys() & {"framework", "source", "call_id"}, "masked")
    shown = ("x-", "content-type", "authorization")
    headers = {name: value for name, value in request.headers.items() if name.startswith(shown)}
    return request.method, request.target, headers, body


@pytest.mark.parametrize("capture", ["0", "1"], ids=["hashes", "content"])
def test_an_approval_and_a_rejection_make_the_same_requests_on_both_bridges(capture):
    theirs = recorded(sdk_python("loopgrid"), "official", capture)
    ours = recorded(sys.executable, "ours", capture)
    assert [masked(each) for each in ours] == [masked(each) for each in theirs]
    assert len({each.json["idempotency_key"] for each in ours}) == len(ours) == 14


WITH_A_CLIENT = """
import sys
from loopgrid import LoopGrid
from crewai_py.integrations.loopgrid import LoopGridCrewAI

client = LoopGrid(sys.argv[1], api_key=sys.argv[2], workspace_id="eu", bearer_token="Bearer t")
id = client.record_decision(decision_type="refund")["decision_id"]
client.outcome_observed(id, {"paid": True}, actor_id="bank")
LoopGridCrewAI(client=client).record_outcome(id, {"paid": True}, observer="bank")
"""


def test_the_official_client_can_be_given_to_our_bridge(core):
    command = [sdk_python("loopgrid"), "-c", WITH_A_CLIENT, core.url, KEY]
    subprocess.run(command, env=bare_environment(PYTHONPATH=str(ROOT)), check=True, timeout=120)
    _, theirs, ours = core.requests
    assert masked(ours) == masked(theirs)
