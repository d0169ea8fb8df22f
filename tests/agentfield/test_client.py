import asyncio
import contextlib
import pickle

import pytest

from crewai_py import Agent, ConfigError, Crew, LimitExceeded, OutcomeUnknown, RunPaused, Task
from crewai_py.integrations.agentfield import AgentFieldClient, AgentFieldError
from crewai_py.journal import SQLiteJournal
from crewai_py.llm import ToolCall
from crewai_py.testing import MockLLM, record, replay
from tests.agentfield.control_plane import until
from tests.support.server import CLOSE, STALL, Response, refusing_url, serve

ACCEPTED = Response(202, {"execution_id": "e1"})
NOW = {"retry-after": "0"}


def ended(**fields):
    return Response(json={"status": "succeeded"} | fields)


@pytest.fixture
def sold(node):
    """What the node that is being served has sold."""
    items = []

    @node.skill(tags=["sales"])
    def sell(item: str) -> int:
        """Sells an item, and gives the receipt's number."""
        items.append(item)
        return len(items)

    node.reasoner(lambda: "Open.", name="hours")
    with node.serving():
        yield items


def test_a_busy_control_plane_is_asked_again_and_an_outage_while_polling_is_waited_out():
    script = [Response(429, headers=NOW), Response(503, headers=NOW), ACCEPTED, Response(502)]
    script += [ended(status="paused"), ended(result={"a": 1})]
    with serve(script) as server:
        assert AgentFieldClient(server.url).call("a.b", target="x", self=1) == {"a": 1}
    assert server.requests[2].json == {"input": {"target": "x", "self": 1}}


@pytest.mark.parametrize(
    ("script", "message", "in_doubt"),
    [
        ([Response(404, {"error": "no such node"})], "not called.*404: no such node", False),
        ([Response(404, body="<html>")], "not called.*Check agentfield_server=", False),
        ([Response(302, headers={"location": "/"})], "answered 302", False),
        ([Response(429, headers={"retry-after": "3600"})], "not called.*429", False),
        ([Response(503, headers=NOW)] * 3, "not called.*503", False),
        ([ACCEPTED, ended(status="failed", error="Out of stock")], "'failed'. Out of stock", False),
        ([Response(500)], "may or may not", True),
        ([CLOSE], "may or may not", True),
        ([Response(body="<html>")], "not a JSON object", True),
        ([Response(body="[" * 100_000)], "not a JSON object", True),
        ([Response(json={"execution_id": 5})], "no execution_id", True),
        ([ACCEPTED, Response(json={"status": []}), Response()], "no status", True),
        ([ACCEPTED, Response(404), Response(404)], "gave no result.*404", True),
        ([ACCEPTED, ended(status="timeout")], "'timeout'", True),
    ],
)
def test_a_failure_says_whether_the_callee_may_have_run(script, message, in_doubt):
    with serve(script) as server, pytest.raises(AgentFieldError, match=message) as caught:
        AgentFieldClient(server.url).call("a.b")
    assert isinstance(caught.value, OutcomeUnknown) is in_doubt
    assert len(server.requests) == len(script)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.slow
def test_waits_are_bounded():
    with refusing_url() as url, pytest.raises(AgentFieldError, match=r"not called.*No answer"):
        AgentFieldClient(url).call("a.b")
    with serve(STALL) as server, pytest.raises(AgentFieldError, match="took too long"):
        AgentFieldClient(server.url, timeout=0.2).discover()
    with serve(lambda r: ACCEPTED if r.method == "POST" else ended(status="waiting")) as server:
        with pytest.raises(OutcomeUnknown, match="still 'waiting' after timeout=2 seconds"):
            AgentFieldClient(server.url, timeout=2).call("a.b")
        assert server.requests[-1].path == "/api/v1/executions/e1/cancel"


def test_a_caller_that_stops_waiting_cancels_the_execution():
    async def give_up(server):
        call = asyncio.create_task(AgentFieldClient(server.url).call_async("a.b"))
        await asyncio.to_thread(until, lambda: len(server.requests) > 1)
        call.cancel()
        await asyncio.wait([call])
        return call.cancelled()

    with serve(lambda r: ACCEPTED if r.method == "POST" else ended(status="running")) as server:
        assert asyncio.run(give_up(server))
        until(lambda: any(each.path.endswith("/e1/cancel") for each in server.requests))


def test_a_key_that_the_server_repeats_is_hidden(monkeypatch):
    monkeypatch.setenv("AGENTFIELD_API_KEY", key := "af-0123456789abcdef")
    with serve([ACCEPTED, ended(status="failed", error=f"Called with {key}")]) as server:
        client = AgentFieldClient(server.url)
        with pytest.raises(AgentFieldError, match=r"Called with \[hidden\]"):
            client.call("a.b")
    assert server.requests[0].headers["x-api-key"] == key
    assert key not in f"{client!r} {client.tools()!r}"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda client: client.call("shop"), "one dot"),
        (lambda client: client.call("../a"), "one dot"),
        (lambda client: client.call(item="lamp"), "missing .* 'target'"),
        (lambda client: client.call("a.b", x=float("nan")), "must be JSON"),
        (lambda client: client.discover(tag="x"), "Did you mean 'tags'"),
        (lambda client: client.tools(tags=[]), "is empty"),
        (lambda client: client.ai("Hi", max_turn=2), "max_turn"),
        (lambda client: client.ai("Hi", tools="all"), '"discover"'),
    ],
)
def test_a_mistake_is_named_before_any_request(mistake, message, plane, client):
    with pytest.raises(ConfigError, match=message):
        mistake(client)
    assert plane.server.requests == []


def test_discovery_reads_every_page_and_passes_filters_on(plane, client):
    plane.page_size = 2
    for name in "abcde":
        skills = [{"id": "go", "tags": [name]}]
        plane.nodes[name] = {"id": name, "reasoners": [], "skills": skills}
    assert [each.target for each in client.discover()] == [f"{name}.go" for name in "abcde"]
    [found] = client.discover(tags=["b", "c"], agent_ids="c")
    assert (found.target, found.kind, found.tags) == ("c.go", "skill", ["c"])


def test_discovery_passes_over_what_cannot_be_called_and_refuses_nonsense():
    skills = [3, {"id": "x.y"}, {"id": "ok", "tags": 1, "input_schema": "?", "description": 2}]
    page = {"capabilities": [None, {"agent_id": "a", "skills": skills, "reasoners": 4}]}
    with serve([Response(json=page), Response(json={"capabilities": None}), Response()]) as server:
        client = AgentFieldClient(server.url)
        assert [each.target for each in client.discover()] == ["a.ok"]
        assert client.discover() == []
        with pytest.raises(AgentFieldError, match="no list of capabilities"):
            client.discover()


@pytest.mark.slow
def test_discovery_that_never_ends_is_cut_off():
    page = Response(json={"capabilities": [{}], "pagination": {"has_more": True}})
    with serve(page) as server, pytest.raises(AgentFieldError, match="over 100 pages"):
        AgentFieldClient(server.url).discover()


def test_a_model_calls_what_was_discovered_and_leaves_a_trace(sold, client):
    calls = [ToolCall("shop__sell", {}), ToolCall("shop__sell", {"item": "lamp"})]
    llm = MockLLM([*calls, "Sold."], native_tools=True)
    answer = client.ai("Sell a lamp.", llm=llm, tools="discover")
    assert [spec.name for spec in llm.requests[0].tools] == ["shop__sell", "shop__hours"]
    assert [(trace.failed, trace.arguments) for trace in answer.tool_traces] == [
        (True, {}),
        (False, {"item": "lamp"}),
    ]
    assert (answer.raw, answer.tool_traces[1].output, sold) == ("Sold.", "1", ["lamp"])


@pytest.mark.parametrize(
    ("limit", "name"), [({"max_tool_calls": 2}, "tool_calls"), ({"max_turns": 2}, "max_iter")]
)
def test_turns_and_calls_are_limited(limit, name, sold, client):
    llm = MockLLM(lambda request: ToolCall("shop__sell", {"item": "lamp"}))
    with pytest.raises(LimitExceeded) as caught:
        client.ai("Sell.", llm=llm, tools=client.tools(tags="sales"), **limit)
    assert (caught.value.limit, len(sold)) == (name, 2)
    assert f"set with {next(iter(limit))}=" in caught.value.__notes__[-1]


def test_a_reasoner_is_not_offered_to_its_own_model(node, client):
    llm = MockLLM(["Nothing to call."], native_tools=True)
    node.reasoner(lambda: node.ai("Go.", llm=llm, tools="discover").warnings, name="think")
    with node.serving():
        assert "found no skill" in client.call("shop.think")[0]
    assert not llm.requests[0].tools


def seller(client, llm, **options):
    agent = Agent("Seller", llm=llm, mcps=[client.tools(**options)])
    return Crew(tasks=[Task("Sell a lamp.", agent=agent)])


def test_a_discovered_call_waits_for_approval_in_the_journal(sold, client, tmp_path):
    llm = MockLLM([ToolCall("shop__sell", {"item": "lamp"}), "Sold."])
    crew = seller(client, llm, requires_approval=["shop.sell"])
    with contextlib.closing(SQLiteJournal(tmp_path / "runs.db")) as journal:
        with pytest.raises(RunPaused) as caught:
            crew.kickoff(run_id="r", journal=journal)
        assert sold == []
        journal.decide("r", caught.value.pending[0].id, approve=True)
        assert [crew.kickoff(run_id="r", journal=journal).raw for _ in range(2)] == ["Sold."] * 2
    assert sold == ["lamp"]
    with pytest.raises(ConfigError, match=r"Did you mean 'shop\.sell'"):
        seller(client, llm, requires_approval=["shop.sel"]).kickoff()


def test_a_recorded_run_replays_with_no_control_plane(sold, plane, client, tmp_path):
    crew = seller(client, MockLLM([ToolCall("shop__sell", {"item": "lamp"}), "Sold."]))
    record(crew, tmp_path / "run.jsonl")
    assert replay(crew, tmp_path / "run.jsonl").tool_traces[0].output == "1"
    assert (len(plane.seen("/capabilities")), sold) == (1, ["lamp"])


def test_a_call_that_got_no_answer_is_not_repeated(sold, plane, client):
    plane.faults["shop.sell"] = CLOSE
    llm = MockLLM([ToolCall("shop__sell", {"item": "lamp"})] * 2 + ["I cannot tell."])
    output = seller(client, llm).kickoff()
    assert len(plane.seen("shop.sell")) == 1
    assert "outcome is unknown" in output.warnings[0]
