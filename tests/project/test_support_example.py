import os
import subprocess
import sys

import pytest

from crewai_py.llm import ToolCall
from tests.project.programs import python
from tests.support.model_server import model_server
from tests.support.server import CLOSE
from tests.support.shared import ROOT

EXAMPLE = "-m", "examples.support_desk"


@pytest.mark.slow
def test_killed_after_the_refund_it_goes_on_with_billing_and_pays_once(tmp_path):
    def kill(request):
        child.kill()
        child.wait()
        return CLOSE

    calls = [ToolCall("transfer_to_billing"), ToolCall("refund", {"order": "A7"})]
    with model_server([*calls, kill, "It is refunded.", "250 euros."]) as server:
        env = {"MODEL": "openai/fake", "OPENAI_BASE_URL": f"{server.url}/v1"}
        asked = python(*EXAMPLE, "say", "Refund A7.", cwd=tmp_path, **env)
        assert "Waiting for a person: refund" in asked.stdout, asked.stderr
        python(*EXAMPLE, "approve", cwd=tmp_path, **env)
        command, whole = [sys.executable, *EXAMPLE, "resume"], {"PYTHONPATH": str(ROOT), **env}
        child = subprocess.Popen(
            command, cwd=tmp_path, env=os.environ | whole, stdout=subprocess.PIPE, text=True
        )
        assert "The bank pays 250" in child.communicate(timeout=60)[0]
        done = python(*EXAMPLE, "say", "How much?", cwd=tmp_path, **env)
    assert done.stdout.splitlines() == ["  Billing: It is refunded.", "  Billing: 250 euros."]
    assert server.bodies[3]["messages"] == server.bodies[2]["messages"]
    system, *history = server.bodies[4]["messages"]
    assert system["content"].startswith("You are Billing.")
    assert "Refunded 250 euros for order A7." in [each["content"] for each in history]
