"""The official conformance scenarios for what the server declares: tools, over HTTP."""

import json
import subprocess

import pytest

from tests.mcp_server.peers.fixtures import app_on
from tests.support.peers import bare_environment, node_command

pytestmark = pytest.mark.interop

BOTH = """
    tools-list tools-call-simple-text tools-call-image tools-call-audio tools-call-error
    tools-call-embedded-resource tools-call-mixed-content tools-call-with-progress
    json-schema-2020-12 server-sse-multiple-streams dns-rebinding-protection
"""
SCENARIOS = {
    "2025-11-25": f"""{BOTH}
        server-initialize server-session-lifecycle ping tools-call-elicitation
        elicitation-sep1034-defaults
    """,
    "2026-07-28": f"""{BOTH}
        server-stateless caching http-header-validation http-custom-header-server-validation
        input-required-result-request-state input-required-result-multi-round
        input-required-result-missing-input-response input-required-result-result-type
        input-required-result-unsupported-methods input-required-result-tampered-state
        input-required-result-validate-input
    """,
}
# Checks within those scenarios that need prompts, resources, or a tool that asks for sampling.
NOT_FOR_US = {
    "sep-2549-prompts-list-caching-hints",
    "sep-2549-resources-list-caching-hints",
    "sep-2549-resources-templates-list-caching-hints",
    "sep-2575-server-rejects-undeclared-capability",
    "sep-2575-missing-capability-http-400",
}


@pytest.mark.parametrize("version", SCENARIOS)
def test_the_scenarios_pass(version, journal, tmp_path):
    command = [*node_command("conformance"), "server", "--suite", "all", "--spec-version", version]
    with app_on(journal).serving() as url:
        command += ["--url", f"{url}/mcp", "--output-dir", tmp_path]
        subprocess.run(command, env=bare_environment(), capture_output=True, timeout=300)
    faults = []
    for scenario in SCENARIOS[version].split():
        [report] = tmp_path.glob(f"server-{scenario}-2*/checks.json")
        checks = [each for each in json.loads(report.read_bytes()) if each["id"] not in NOT_FOR_US]
        assert "SUCCESS" in [each["status"] for each in checks], scenario
        faults += [each for each in checks if each["status"] in ("FAILURE", "WARNING")]
    assert [(each["id"], each.get("errorMessage")) for each in faults] == []
