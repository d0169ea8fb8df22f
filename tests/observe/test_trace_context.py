"""A trace crosses from one program to another."""

import random
import sys

import pytest

from crewai_py import Crew, Task, tool
from crewai_py.a2a import A2AApp, RemoteAgent
from crewai_py.integrations.agentfield import AgentFieldClient, AgentFieldNode
from crewai_py.journal import SQLiteJournal
from crewai_py.llm import ToolCall
from crewai_py.mcp import MCPApp, MCPServerHTTP, MCPServerStdio
from crewai_py.observe import continue_trace, trace_headers
from crewai_py.server import create_app
from tests.agentfield.control_plane import control_plane
from tests.observe.collector import SEARCHING, collecting, named, outline, searching_crew
from tests.server.support import TOKENS, Client
from tests.support.crews import crew_of
from tests.support.shared import ROOT

TRACE, SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
PARENT = f"00-{TRACE}-{SPAN}-01"


def headers_in_a_tool(incoming, listener):
    seen = []

    @tool
    def look() -> str:
        """Look."""
        seen.append(trace_headers())
        return "Seen."

    with continue_trace(incoming):
        crew_of([ToolCall("look"), "Done."], [look], on_event=listener).kickoff()
    return seen[0]


def test_a_run_joins_its_callers_trace_and_a_tool_can_pass_it_on():
    with collecting() as got:
        sent = headers_in_a_tool({"Traceparent": PARENT, "TraceState": "a=1"}, got.exporter)
        spans = got.take()
    assert {span.trace for span in spans} == {TRACE}
    assert named(spans, "invoke_workflow").parent == SPAN
    own = named(spans, "execute_tool").id
    assert sent == {"traceparent": f"00-{TRACE}-{own}-01", "tracestate": "a=1"}


def test_with_no_tracer_nothing_is_passed_on():
    assert headers_in_a_tool({"traceparent": PARENT}, None) == {}


@pytest.mark.parametrize(
    ("parent", "joins"),
    [
        (f"01-{TRACE}-{SPAN}-01-later", True),
        (f"{PARENT}-more", False),
        (f"ff-{TRACE}-{SPAN}-01", False),
        (f"00-{'0' * 32}-{SPAN}-01", False),
        (f"00-{TRACE}-{'0' * 16}-01", False),
        (PARENT.upper(), False),
        (7, False),
    ],
)
def test_what_is_not_valid_is_ignored(parent, joins):
    with collecting() as got:
        sent = headers_in_a_tool({"traceparent": parent, "tracestate": "a\r\nb: c"}, got.exporter)
    assert (TRACE in sent["traceparent"], list(sent)) == (joins, ["traceparent"])


def test_a_damaged_header_never_makes_an_invalid_one():
    chance = random.Random(7)
    with collecting() as got:
        for _ in range(30):
            at = chance.randrange(len(PARENT))
            damaged = (
                PARENT[:at] + chance.choice(["", "g", "-", "٣", "\n", "00"]) + PARENT[at + 1 :]
            )
            sent = headers_in_a_tool({"traceparent": damaged}, got.exporter)["traceparent"]
            assert [len(bytes.fromhex(part)) for part in sent.split("-")] == [1, 16, 8, 1]


def assert_crossed_mcp(spans):
    call = named(spans, "execute_tool hive")
    assert call.attributes["mcp.method.name"] == "tools/call"
    assert outline(spans, call.id) == [SEARCHING]
    assert len({span.trace for span in spans}) == 1


def test_it_crosses_mcp_over_http_call_by_call():
    with collecting() as got:
        app = MCPApp([searching_crew()], on_event=got.exporter)
        with app.serving() as url, MCPServerHTTP(url=url) as server:
            caller = crew_of([ToolCall("hive"), "Done."], agent={"mcps": [server]})
            caller.kickoff(on_event=got.exporter)
            assert_crossed_mcp(got.take())
            with pytest.raises(Exception, match="failed"):  # Its script has run out.
                server.call_tool("hive", {})
            assert named(got.take(), "invoke_workflow").parent is None


@pytest.mark.slow
def test_it_crosses_mcp_to_another_process():
    serving = """
import sys
from crewai_py.mcp import MCPApp
from crewai_py.observe import OTLPExporter
from tests.observe.collector import searching_crew
MCPApp([searching_crew()], on_event=OTLPExporter(sys.argv[1])).serve_stdio()
"""
    with collecting() as got:
        arguments = ["-c", serving, got.server.url]
        server = MCPServerStdio(command=sys.executable, args=arguments, cwd=ROOT)
        caller = crew_of([ToolCall("hive"), "Done."], agent={"mcps": [server]})
        caller.kickoff(on_event=got.exporter)
        assert_crossed_mcp(got.take())


def test_it_crosses_a2a():
    with collecting() as got:
        with A2AApp(searching_crew(), on_event=got.exporter).serving() as url:
            Crew([RemoteAgent(url, "Far")], [Task("Ask.")], on_event=got.exporter).kickoff()
        spans = got.take()
    [call] = [span for span in spans if span.attributes.get("gen_ai.provider.name") == "a2a"]
    assert (call.name, call.raw["kind"]) == ("invoke_agent Far", 3)
    assert outline(spans, call.id) == [SEARCHING]
    assert len({span.trace for span in spans}) == 1


@pytest.mark.parametrize("kind", ["skill", "reasoner"])
def test_it_crosses_agentfield(kind):
    with collecting() as got, control_plane() as plane:
        node = AgentFieldNode("far", plane.url, on_event=got.exporter)
        getattr(node, kind)(searching_crew())
        tools = AgentFieldClient(plane.url).tools()
        with node.serving():
            caller = crew_of([ToolCall("far__hive"), "Done."], agent={"mcps": [tools]})
            caller.kickoff(on_event=got.exporter)
        spans = got.take()
    assert outline(spans, named(spans, "execute_tool far__hive").id) == [SEARCHING]
    assert len({span.trace for span in spans}) == 1


def test_it_crosses_the_http_server(tmp_path):
    with collecting() as got, SQLiteJournal(tmp_path / "runs.db") as journal:
        app = create_app(journal, TOKENS, {"hive": searching_crew()}, on_event=got.exporter)
        with app.serving() as url:
            client = Client(url)
            client.until(client.kickoff({}, "hive", traceparent=PARENT))
        spans = got.take()
    assert outline(spans, SPAN) == [SEARCHING]
    assert {span.trace for span in spans} == {TRACE}
