"""The official Python SDK's clients, against our server."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.mcp_server.helpers import text
from tests.support.peers import bare_environment, free_port, listening, sdk_python
from tests.support.shared import ROOT

pytestmark = pytest.mark.interop

PEERS = Path(__file__).with_name("peers")


@contextlib.contextmanager
def shop(how, journal):
    """What the client is given: a command, or a URL."""
    python = sdk_python("new") if how in ("uvicorn", "fastapi") else sys.executable
    command, port = [python, PEERS / "shop.py", journal, how], free_port()
    if how == "stdio":
        yield command
        return
    with listening([*command, port], port, PYTHONPATH=str(ROOT)):
        yield [f"http://127.0.0.1:{port}{'/shop' * (how == 'fastapi')}/mcp"]


@pytest.mark.parametrize("how", ["stdio", "own", "uvicorn", "fastapi"])
@pytest.mark.parametrize(
    ("mode", "version"), [("auto", "2026-07-28"), ("legacy", "2025-11-25"), ("old", "2025-11-25")]
)
def test_the_sdk_lists_calls_hears_progress_fills_forms_and_cancels(mode, version, how, tmp_path):
    client = [sdk_python("old" if mode == "old" else "new"), PEERS / "sdk_client.py", mode]
    environment = bare_environment(PYTHONPATH=str(ROOT))
    with shop(how, tmp_path / "runs.db") as target:
        done = subprocess.run([*client, *target], env=environment, capture_output=True, timeout=90)
    assert done.returncode == 0, done.stderr.decode()
    assert b"Traceback" not in done.stderr
    seen = json.loads(done.stdout)
    assert seen["version"] == version
    assert " ".join(seen["tools"]) == "stock photo refund wait history review order resume_run"
    assert seen["stock"]["structuredContent"] == {"result": 3}
    assert (seen["missing"]["isError"], text(seen["missing"])) == (True, "No such product.")
    assert seen["photo"]["content"][1]["mimeType"] == "image/png"
    assert seen["review"]["structuredContent"] == {"stars": 4, "tags": ["bright"]}
    assert seen["review progress"] == [1, 1]
    assert seen["forms"] == ['Allow this call?\nrefund({"amount": 5})', "How many?"]
    assert (text(seen["refund"]), text(seen["order"])) == ("Refunded.", "24")
    assert seen["history"]["structuredContent"] == {"result": ["refunded 5", "cancelled"]}
