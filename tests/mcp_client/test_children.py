"""A child that dies, hangs, prints junk or floods; and that none is ever left behind."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from crewai_py.errors import OutcomeUnknown
from crewai_py.mcp import MCPError, MCPServerStdio
from crewai_py.testing import ToolCall
from tests.mcp_client.scripted import agent_of, both_eras, posix
from tests.support.server import eventually
from tests.support.shared import ROOT

slow = pytest.mark.slow
MISHAPS = [
    ("die", 20, "exited with status 3. Its stderr ends: Traceback: no luck"),
    pytest.param("hang", 1, "within 1 seconds. If it is only slow, raise its", marks=slow),
    pytest.param("junk", 1, "within 1 seconds.*it printed: Usage: serve", marks=slow),
    pytest.param("close", 20, "closed its stdout", marks=slow),
    pytest.param("flood of junk", 20, "over 10,000 lines that are not MCP.*: y", marks=slow),
    pytest.param("endless line", 20, "over the limit of 32 MiB", marks=slow),
    pytest.param("flood of logs", 1, "within 1 seconds.*stderr ends: warning", marks=slow),
    pytest.param("flood of notices", 1, "within 1 seconds", marks=slow),
    pytest.param("flood of pings", 1, "within 1 seconds", marks=slow),
]


@pytest.mark.parametrize(("how", "timeout", "complaint"), MISHAPS)
def test_a_mishap_in_a_call(children, how, timeout, complaint):
    with children.server(timeout=timeout) as server:
        began = time.monotonic()
        with pytest.raises(OutcomeUnknown, match=complaint) as raised:
            server.call_tool("misbehave", {"how": how})
        assert time.monotonic() - began < timeout + 1
    assert len(str(raised.value)) < 1000
    assert children.alive() == []


@pytest.mark.parametrize(("how", "timeout", "complaint"), MISHAPS)
def test_a_mishap_at_the_start(children, how, timeout, complaint):
    began = time.monotonic()
    with pytest.raises(MCPError, match=complaint):
        children.server({"start": how}, connect_timeout=timeout).open()
    assert time.monotonic() - began < timeout + 2
    assert children.alive() == []


def test_stray_prints_do_no_harm(children):
    server = children.server({"start": "chatter"})
    assert server.call_tool("misbehave", {"how": "chatter"}).text == "survived"


def test_a_large_message_goes_both_ways(children):
    content = "é" * 300_000
    assert children.server().call_tool("reply", {"content": [content]}).text == content


def test_a_run_outlives_its_server_and_does_not_repeat_the_call(children):
    dying = ToolCall("misbehave", {"how": "die"})
    agent = agent_of(
        [children.server(name="peer")], dying, dying, ToolCall("add", {"a": 1, "b": 1}), "2"
    )
    result = agent.kickoff("Go.")
    assert [trace.failed for trace in result.tool_traces] == [True, True, False]
    assert "outcome is unknown. The MCP server 'peer' exited with status 3" in result.warnings[0]
    assert (len(children.started()), children.methods().count("tools/call")) == (2, 2)


@slow
@both_eras
def test_after_a_timeout_a_health_check_decides_whether_to_restart(children, era):
    with children.server({"era": era}, timeout=0.5) as server:
        first = server.call_tool("pid").text
        with pytest.raises(OutcomeUnknown):
            server.call_tool("wait")
        assert server.call_tool("pid").text == first
        with pytest.raises(OutcomeUnknown):
            server.call_tool("misbehave", {"how": "hang"})
        assert server.call_tool("pid").text != first
        assert len(children.alive()) == 1


@slow
@posix
def test_a_health_check_finds_a_frozen_server_and_the_next_use_replaces_it(children):
    with children.server(timeout=0.5) as server:
        os.kill(children.started()[0], signal.SIGSTOP)
        with pytest.raises(MCPError, match="did not answer a health check"):
            server.ping()
        server.ping()
        assert children.alive() == children.started()[1:]


@slow
def test_a_hung_server_is_replaced_though_other_calls_wait_on_it(children):
    with children.server(timeout=1) as server, ThreadPoolExecutor(2) as pool:
        first = pool.submit(server.call_tool, "misbehave", {"how": "hang"})
        children.await_call()
        time.sleep(0.5)
        second = pool.submit(server.call_tool, "wait")
        assert isinstance(first.exception(), OutcomeUnknown)
        assert server.call_tool("pid").text == str(children.started()[1])
        assert isinstance(second.exception(), OutcomeUnknown)


def test_cancelling_a_call_tells_the_server_and_keeps_the_connection(children):
    async def main():
        async with children.server() as server:
            call = asyncio.create_task(server.call_tool_async("wait"))
            await asyncio.to_thread(children.await_call)
            call.cancel()
            await asyncio.wait([call])
            await server.ping_async()

    asyncio.run(main())
    sent = {entry.get("method"): entry for entry in children.entries()}
    assert sent["notifications/cancelled"]["params"] == {"requestId": sent["tools/call"]["id"]}
    assert len(children.started()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("start", [None, "hang"], ids=["in a call", "while connecting"])
def test_a_cancelled_run_leaves_no_child(children, start):
    async def main():
        agent = agent_of([children.server({"start": start})], ToolCall("wait", {}))
        run = asyncio.create_task(agent.kickoff_async("Go."))
        ready = children.started if start else lambda: "tools/call" in children.methods()
        assert await asyncio.to_thread(eventually, ready, 20)
        run.cancel()
        await asyncio.wait([run])

    asyncio.run(main())
    assert children.alive() == []


def test_the_last_close_ends_the_calls_under_way(children):
    server = children.server().open().open()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(server.call_tool, "wait")
        children.await_call()
        server.close()
        assert children.alive() and not waiting.done()
        server.close()
        with pytest.raises(OutcomeUnknown, match="was closed before it answered"):
            waiting.result()
    server.close()
    assert children.alive() == []


@posix
def test_a_relative_command_is_found_in_cwd_and_a_bare_one_on_the_given_path(children, tmp_path):
    (tmp_path / "snake").symlink_to(sys.executable)
    MCPServerStdio("./snake", children.arguments(), cwd=tmp_path).ping()
    MCPServerStdio("snake", children.arguments(), env={"PATH": tmp_path}).ping()
    assert len(children.started()) == 2


@slow
@pytest.mark.parametrize("dies", [False, True])
def test_a_stubborn_server_is_killed_with_its_own_children(children, dies):
    with children.server({"stubborn": True}) as server:
        assert len(children.alive()) == 2
        if dies:
            with pytest.raises(OutcomeUnknown, match="exited with status 3"):
                server.call_tool("misbehave", {"how": "die"})
    assert eventually(lambda: not children.alive(), 1)


PROGRAM = """
import asyncio, os, sys
from crewai_py.mcp import MCPServerStdio
from crewai_py.testing import ToolCall
from tests.mcp_client.scripted import agent_of
server = MCPServerStdio(sys.executable, sys.argv[1:])
agent = agent_of([server], ToolCall("wait", {}))
"""


def program(children, code, **script):
    command = [sys.executable, "-X", "dev", "-c", PROGRAM + code, *children.arguments(**script)]
    return subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True)


@slow
@posix
@pytest.mark.parametrize(
    "code",
    [
        "agent.kickoff('Go.')",
        "asyncio.run(agent.kickoff_async('Go.'))",
        "server.call_tool('wait')",
        "with server: agent.kickoff('Go.')",
    ],
)
def test_ctrl_c_leaves_no_child(children, code):
    with program(children, code, stubborn=True) as process:
        children.await_call()
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=20)[1].endswith("KeyboardInterrupt\n")
    assert eventually(lambda: not children.alive(), 1)


@slow
def test_a_server_that_is_never_closed_ends_with_the_interpreter(children):
    with program(children, "server.open()", stubborn=True) as process:
        assert (process.communicate(timeout=20)[1], process.returncode) == ("", 0)
    assert len(children.started()) == 2


@slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_starts_its_own_child_and_spares_its_parents(children):
    code = """
ours = server.open().call_tool("pid").text
if not os.fork():
    sys.exit(server.call_tool("pid").text == ours)
assert os.wait()[1] == 0
assert server.call_tool("pid").text == ours
"""
    with program(children, code) as process:
        errors = process.communicate(timeout=30)[1]
    assert process.returncode == 0, errors
    assert len(children.started()) == 2
