import json
import os
import subprocess
import sys

import pytest

from tests.mcp_server.helpers import FORMS, accept, meta, rpc, text
from tests.support.shared import ROOT

SERVER = """
import asyncio, os, subprocess, sys
from crewai_py import Agent, tool
from crewai_py.journal import SQLiteJournal
from crewai_py.mcp import MCPApp

def noisy(word: str) -> str:
    print("printed")
    os.write(1, b"written")
    subprocess.run([sys.executable, "-S", "-c", "print('child', open(0).read())"])
    return word + sys.stdin.read()

async def wait():
    try:
        await asyncio.Event().wait()
    finally:
        print("cancelled")

@tool(requires_approval=True)
def risky() -> str:
    return "done"

print("early")
with SQLiteJournal("runs.db") as journal:
    things = [noisy, wait, risky, Agent("Idle")]
    MCPApp(things, journal=journal, ask_caller=True, max_body_bytes=1000).serve_stdio()
print("returned", file=sys.stderr)
"""


class Child(subprocess.Popen):
    def tell(self, *messages):
        for each in messages:
            self.stdin.write(
                (each if isinstance(each, bytes) else json.dumps(each).encode()) + b"\n"
            )
        self.stdin.flush()

    def ask(self, *messages):
        self.tell(*messages)
        return json.loads(self.stdout.readline())


@pytest.fixture
def child(tmp_path):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": ""}
    with Child([sys.executable, "-c", SERVER], cwd=tmp_path, env=environment, **pipes) as started:
        yield started
        started.kill()


def call(id, name, **arguments):
    return rpc("tools/call", id, name=name, arguments=arguments, _meta=meta())


@pytest.mark.slow
def test_nothing_but_messages_reaches_stdout_and_junk_does_not_end_the_server(child):
    assert child.ask(b"", b"junk")["error"]["code"] == -32700
    assert "max_body_bytes=1000" in child.ask(b"x" * 200_000)["error"]["message"]
    assert child.ask(rpc("tools/list", 1))["error"]["code"] == -32602
    assert text(child.ask(call(2, "wait"), call(3, "noisy", word="é\n"))["result"]) == "é\n"
    assert "has no model" in text(child.ask(call(4, "idle", message="Hi"))["result"])
    child.tell(rpc("notifications/cancelled", requestId=2), call(5, "noisy", word="last"))
    output, log = child.communicate(timeout=10)
    assert [json.loads(line)["id"] for line in output.splitlines()] == [5]
    for word in (b"early", b"printed", b"written", b"child", b"cancelled", b"returned"):
        assert word in log
    assert child.returncode == 0


@pytest.mark.slow
def test_a_legacy_client_is_asked_in_the_midst_of_its_call(child):
    child.ask(rpc("initialize", 1, protocolVersion="2025-06-18", capabilities=FORMS))
    form = child.ask(rpc("notifications/initialized"), rpc("tools/call", 2, name="risky"))
    answer = child.ask({"jsonrpc": "2.0", "id": form["id"], "result": accept(approve=True)})
    assert (form["method"], text(answer["result"])) == ("elicitation/create", "done")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
@pytest.mark.parametrize("ending", ["end of input", "SIGTERM", "no reader"])
def test_the_server_ends_cleanly_in_the_midst_of_a_call(child, ending):
    child.ask(call(1, "wait"), call(2, "noisy", word=""))
    if ending == "no reader":
        child.stdout.close()
        child.tell(call(3, "noisy", word=""))
    child.terminate() if ending == "SIGTERM" else child.stdin.close()
    assert child.wait(10) == 0
    log = child.stderr.read()
    assert (b"cancelled" in log, log.split()[-1], b"Traceback" in log) == (True, b"returned", False)
