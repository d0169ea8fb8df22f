"""A server's tools in a run."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from crewai_py import Agent, ConfigError, Crew, RunPaused, Task
from crewai_py.journal import SQLiteJournal
from crewai_py.mcp import MCPError, MCPServerHTTP
from crewai_py.testing import MockLLM, ToolCall, record, replay
from tests.mcp_client.scripted import Web, agent_of, posted
from tests.mcp_client.test_direct import PNG
from tests.support.server import CLOSE, serve

ADD = ToolCall("add", {"a": 2, "b": "3"})
TREE = {
    "name": "plant",
    "inputSchema": {
        "type": "object",
        "properties": {"tree": {"$ref": "#/$defs/Node"}},
        "$defs": {
            "Node": {
                "type": "object",
                "properties": {
                    "size": {"type": "integer"},
                    "kids": {"type": "array", "items": {"$ref": "#/$defs/Node"}},
                },
            }
        },
    },
}


def outputs(result):
    return [trace.output for trace in result.tool_traces]


def offered(agent):
    return {spec.name: spec for spec in agent.llm.requests[0].tools}


@pytest.mark.parametrize("blocking", [True, False])
def test_a_run_connects_calls_and_closes(children, blocking):
    agent = agent_of([children.server()], ADD, "5")
    result = agent.kickoff("Add.") if blocking else asyncio.run(agent.kickoff_async("Add."))
    assert outputs(result) == ["5"]
    assert offered(agent)["add"].description == "Add two numbers."
    assert (len(children.started()), children.alive()) == (1, [])


@pytest.mark.slow
def test_fault_35_names_refs_timeouts_and_closing_from_another_thread(children):
    left = children.server({"tools": [TREE]}, name="left", tool_filter=["add", "plant"]).open()
    right = children.server(name="right", tool_filter=["add"])
    planting = ToolCall("plant", {"tree": {"kids": [{"size": "2"}]}})
    agent = agent_of([left, right], ToolCall("right_add", {"a": 1, "b": 1}), planting, "Done.")
    assert outputs(agent.kickoff("Go.")) == ["2", '{"tree": {"kids": [{"size": 2}]}}']
    assert list(offered(agent)) == ["left_add", "plant", "right_add"]
    assert offered(agent)["plant"].parameters == TREE["inputSchema"]

    assert len(children.alive()) == 1
    with ThreadPoolExecutor(1) as pool:
        pool.submit(asyncio.run, left.close_async()).result()
    assert children.alive() == []

    hung = children.server({"start": "hang"}, connect_timeout=0.2)
    with pytest.raises(MCPError, match=r"did not connect within 0\.2 seconds.*connect_timeout="):
        agent_of([hung]).kickoff("Go.")
    assert children.alive() == []


def test_runs_on_many_loops_share_an_open_server(children):
    with children.server() as server, ThreadPoolExecutor(4) as pool:
        agents = [agent_of([server], ToolCall("pid", {}), "Done.") for _ in range(4)]
        results = pool.map(lambda agent: asyncio.run(agent.kickoff_async("Go.")), agents)
        assert {outputs(result)[0] for result in results} == set(map(str, children.started()))
        assert len(children.alive()) == 1


def test_wrong_arguments_never_reach_the_server_and_its_failures_reach_the_model():
    failing = ToolCall("reply", {"content": ["Out of stock."], "isError": True})
    with serve(Web()) as http:
        agent = agent_of([MCPServerHTTP(http.url)], ToolCall("add", {"a": 1}), failing, "No.")
        wrong, failed = agent.kickoff("Go.").tool_traces
    assert wrong.failed and "b" in wrong.output
    assert (failed.failed, failed.output) == (True, "Out of stock.")
    assert posted(http).count("tools/call") == 1


def test_an_argument_may_have_any_name():
    odd = {"self": 1, "context": 2, "arguments": 3, "from-date": 4}
    with serve(Web(tools=[{"name": "odd.one"}])) as http:
        result = agent_of([MCPServerHTTP(http.url)], ToolCall("odd_one", odd), "Ok").kickoff("Go.")
    assert json.loads(outputs(result)[0]) == odd


def test_images_reach_the_model_and_progress_the_listeners():
    picture = ToolCall("reply", {"content": [{"type": "image", "data": PNG}]})
    events = []
    with serve(Web()) as http:
        agent = agent_of([MCPServerHTTP(http.url)], ToolCall("count", {"to": 2}), picture, "Ok")
        agent.kickoff("Go.", on_event=events.append)
    shown = [image for message in agent.llm.requests[-1].messages for image in message.images]
    assert [image.base64 for image in shown] == [PNG]
    progress = [(each.tool, dict(each.attrs)) for each in events if each.type == "tool_progress"]
    assert progress == [("count", {"progress": done, "total": 2}) for done in (1, 2)]


def test_a_faulty_definition_costs_only_its_own_tool():
    remote = {"type": "object", "properties": {"a": {"$ref": "https://schemas.test/a.json"}}}
    marked = {"properties": {"a": {"type": "number", "x-mcp-header": "A"}}}
    tools = [
        {},
        {"name": "add"},
        {"name": "b", "inputSchema": 1},
        {"name": "c", "inputSchema": marked},
    ]
    with serve(Web(tools=[*tools, {"name": "far", "inputSchema": remote}])) as http:
        agent = agent_of([MCPServerHTTP(http.url)], ToolCall("far", {"a": 1}), "Ok")
        result = agent.kickoff("Go.")
    assert outputs(result) == ['{"a": 1}']
    assert offered(agent)["far"].parameters == remote
    causes = ["no name", "same name", "not an object", "x-mcp-header", "checks the arguments"]
    assert all(cause in said for cause, said in zip(causes, result.warnings, strict=True))


def test_a_filter_may_be_a_function_and_holds_for_direct_calls():
    with serve(Web()) as http:
        server = MCPServerHTTP(http.url, tool_filter=lambda tool: "annotations" in tool)
        assert [tool.name for tool in server.list_tools()] == ["add"]
        with pytest.raises(MCPError, match="leaves out 'pid'"):
            server.call_tool("pid")
        nothing = agent_of([MCPServerHTTP(http.url, tool_filter=[])], "Ok").kickoff("Go.")
    assert nothing.warnings == ["The MCP server 'mcp' gave no tools."]


@pytest.mark.parametrize("keyword", ["tool_filter", "requires_approval"])
def test_a_misspelt_name_stops_the_run_before_any_model_call(keyword):
    with serve(Web()) as http, pytest.raises(ConfigError, match=f"{keyword}=.*Did you mean 'add'"):
        agent_of([MCPServerHTTP(http.url, **{keyword: ["ad"]})]).kickoff("Go.")


@pytest.mark.parametrize(
    ("rule", "asked"),
    [(True, ["add", "pid"]), (["pid"], ["pid"]), ({"add": lambda a: a > 1, "pid": False}, ["add"])],
)
def test_approval_is_per_tool(rule, asked):
    requests = []
    with serve(Web()) as http:
        server = MCPServerHTTP(http.url, requires_approval=rule)
        agent = agent_of([server], ADD, ToolCall("pid", {}), "Ok")
        agent.kickoff("Go.", reviewer=lambda request: requests.append(request.tool) or False)
    assert requests == asked
    assert posted(http).count("tools/call") == 2 - len(asked)


def test_a_paused_run_lets_go_of_its_server_and_connects_again(children, tmp_path):
    journal = SQLiteJournal(tmp_path / "runs.db")
    agent = agent_of([children.server(requires_approval=["add"])], ADD, "5")
    crew = Crew([agent], [Task("Add.")], journal=journal)
    with pytest.raises(RunPaused) as paused:
        crew.kickoff(run_id="r")
    assert children.alive() == []
    journal.decide("r", paused.value.pending[0].id, approve=True)
    assert outputs(crew.kickoff(run_id="r").tasks_output[0]) == ["5"]
    assert children.methods().count("tools/call") == 1


@pytest.mark.parametrize(("trust", "calls"), [(False, 1), (True, 2)])
def test_only_a_trusted_hint_lets_a_call_in_doubt_be_repeated(trust, calls):
    answers = iter([CLOSE, None])
    with serve(Web(lambda request: next(answers))) as http:
        server = MCPServerHTTP(http.url, trust_hints=trust)
        result = agent_of([server], ADD, ADD, "Ok").kickoff("Go.")
    assert posted(http).count("tools/call") == calls
    assert (outputs(result)[-1] == "5") == trust
    assert any("outcome is unknown" in warning for warning in result.warnings) != trust


def test_a_replay_connects_to_nothing(children, tmp_path):
    def crew(*replies):
        return Crew([agent_of([children.server()], *replies)], [Task("Add.")])

    record(crew(ADD, "5"), tmp_path / "run.jsonl")
    assert replay(crew(), tmp_path / "run.jsonl").raw == "5"
    assert len(children.started()) == 1


def test_listed_tools_work_as_plain_tools():
    with serve(Web()) as http:
        tools = MCPServerHTTP(http.url, tool_filter=["add"]).list_tools()
        result = Agent("Clerk", llm=MockLLM([ADD, "5"]), tools=tools).kickoff("Add.")
    assert outputs(result) == ["5"]


def test_a_tasks_own_tools_replace_a_servers_and_namesakes_are_pointed_out(children, tmp_path):
    agent = agent_of([children.server(name="s", tool_filter=["add"]) for _ in range(2)], "Done.")
    with SQLiteJournal(tmp_path / "runs.db") as journal:
        result = Crew([agent], [Task("Only think.", tools=[])], journal=journal).kickoff()
    assert list(offered(agent)) == []
    assert "Give each its own name=" in result.warnings[0]
