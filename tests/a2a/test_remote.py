import contextlib
import json
from dataclasses import dataclass

import pytest

from crewai_py import (
    Agent,
    ConfigError,
    Crew,
    GuardrailError,
    Hooks,
    ModelError,
    Task,
    grounded,
)
from crewai_py.a2a import A2AApp, A2AError, RemoteAgent
from crewai_py.journal import Decision
from crewai_py.testing import MockLLM, ToolCall, record, replay
from tests.a2a.helpers import Order, poets
from tests.support.journals import pending_of
from tests.support.server import CLOSE, STALL, Response, serve

REFUSAL = {"code": -32602, "message": "Name a city."}
WORKING = {"task": {"id": "t", "status": {"state": "TASK_STATE_WORKING"}}}


def done(*parts, state="COMPLETED"):
    artifacts = [{"artifactId": "a", "parts": list(parts)}]
    return {"id": "t", "status": {"state": f"TASK_STATE_{state}"}, "artifacts": artifacts}


def status(state, *parts):
    body = {"state": f"TASK_STATE_{state}", "message": {"parts": list(parts)}}
    return {"statusUpdate": {"taskId": "t", "status": body}}


def frame(result):
    return f"data: {json.dumps({'jsonrpc': '2.0', 'id': 1, 'result': result})}\n\n"


def stream(*pieces):
    chunks = [frame(each) if isinstance(each, dict) else each for each in pieces]
    return Response(chunks=chunks, headers={"content-type": "text/event-stream"})


@contextlib.contextmanager
def peer(*replies, streams=True, url="/rpc", **options):
    """A scripted server, and an agent for it. A dict is a result. The last reply repeats."""
    left = list(replies)

    def handle(request):
        if request.method == "GET":
            interface = {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
            card = {"supportedInterfaces": [interface], "capabilities": {"streaming": streams}}
            return Response(json=card | {"name": "Far {secret}"})
        reply = left.pop(0) if left[1:] else left[0]
        is_result = isinstance(reply, dict)
        return Response(json={"jsonrpc": "2.0", "id": 1, "result": reply}) if is_result else reply

    with serve(handle) as server:
        server.calls = lambda: [each.json for each in server.requests if each.method == "POST"]
        yield server, RemoteAgent(server.url, **options)


def test_a_remote_agent_takes_a_task_with_its_context_and_is_a_coworker():
    ask = ToolCall("delegate_to_coworker", {"coworker": "poets", "request": "moths"})
    lead = Agent("Lead", llm=MockLLM([ask, "Moths."], native_tools=True), allow_delegation=True)
    with A2AApp(poets(), tokens={"t": "ann"}).serving() as url:
        far = RemoteAgent.discover(url, token="t")
        result = Crew([lead, far], [Task("Pick.", name="pick"), Task("Rhyme.")]).kickoff()
        far.ping()
    assert lead.llm.requests[1].messages[-1].content == "Ode: Write on moths"
    assert result.raw == "Ode: Write on Results of earlier work:\n## pick\nMoths.\n\nRhyme."
    assert result.token_usage.successful_requests == 2
    with pytest.raises(A2AError):
        far.ping()


def test_its_question_waits_for_a_person_and_nothing_is_sent_twice(journal):
    @dataclass
    class Price:
        of: str
        total: int

    with A2AApp(Order).serving() as url:
        crew = Crew([RemoteAgent(url)], [Task("lamps", output_type=Price)], journal=journal)
        [asked] = pending_of(crew.kickoff, run_id="r")
        assert (asked.kind, asked.text) == ("question", "How many?")
        journal.decide("r", asked, result="5")
        assert crew.kickoff(run_id="r").value.total == 60
        with pytest.raises(ModelError, match="asks: How many"):
            RemoteAgent(url).kickoff("lamps")
    assert journal.run("r").tool_calls == 2


def test_leaving_the_run_cancels_the_remote_task():
    crew = poets()
    with A2AApp(crew).serving() as url:
        with RemoteAgent(url).kickoff_stream("forever") as events:
            assert next(e.text for e in events if e.type == "reasoning") == "Working on write.\n"
            assert crew.hung.wait(10)
        assert crew.freed.wait(10)


def test_chunks_stream_as_tokens_and_status_as_reasoning():
    def chunk(text, append):
        artifact = {"artifactId": "a", "parts": [{"text": text}]}
        return {"artifactUpdate": {"taskId": "t", "artifact": artifact, "append": append}}

    thinking = status("WORKING", {"text": "Thinking."})
    events = stream(
        WORKING, thinking, chunk("Bees", False), chunk(" hum.", True), status("COMPLETED")
    )
    with peer(events) as (_, far):
        heard = [(e.type, e.text) for e in far.kickoff_stream("Go.") if e.text]
    assert heard == [("reasoning", "Thinking.\n"), ("token", "Bees"), ("token", " hum.")]


@pytest.mark.slow
@pytest.mark.parametrize("first", [WORKING, stream(WORKING, CLOSE)], ids=["polled", "cut"])
def test_a_task_is_polled_where_there_is_no_stream_or_it_breaks(first):
    replies = [first, Response(503), done({"data": {"n": 1.0}})]
    with peer(*replies, streams=first is not WORKING) as (server, far):
        assert far.kickoff("Go.").raw == '{"n": 1}'
    assert [call["method"] for call in server.calls()][1:] == ["GetTask"] * 2


def test_a_rejected_answer_is_sent_back_with_the_whole_exchange_and_is_no_evidence():
    reply = {"message": {"parts": [{"text": "It is 42."}]}}
    with peer(reply) as (server, far), pytest.raises(GuardrailError):
        far.kickoff("How many?", guardrails=[grounded(max_retries=1)])
    text = server.calls()[1]["params"]["message"]["parts"][0]["text"]
    assert text.startswith("How many?\n\nYou answered: It is 42.\n\nYour answer was rejected")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reply", "message", "in_doubt"),
    [
        (CLOSE, "closed the connection", True),
        (STALL, "no answer in 0.3 seconds", True),
        (stream(*[WORKING] * 2000, STALL), "no answer in 0.3 seconds", True),
        (Response(body="<html>"), "not valid A2A", True),
        ({"task": {"id": "t", "status": 7}}, "not valid A2A", True),
        ({"task": {"id": "t", "status": {"state": "done"}}}, "not valid A2A", True),
        (stream(), "not valid A2A", True),
        (Response(raw=b"HTTP/1.1 200 OK\r\nContent-Length: 999999999\r\n\r\n"), "limit", True),
        (Response(401), "Check token=", False),
        (Response(400, json={"jsonrpc": "2.0", "error": REFUSAL}), "400. Name a city", False),
        (Response(307, headers={"location": "//elsewhere.invalid/"}), "no other host", False),
        ({"task": done(state="REJECTED")}, "ended as 'rejected'", False),
        ({"task": done()}, "gave no answer", False),
        (stream(status("WORKING", {"text": "Wait."}), status("COMPLETED")), "but gave no", False),
    ],
    ids=range(14),
)
def test_a_broken_peer_gives_a_clear_error_and_is_sent_the_message_once(reply, message, in_doubt):
    broken = peer(reply, done(state="CANCELED"), timeout=0.3)
    with broken as (server, far), pytest.raises(ModelError, match=message) as failure:
        far.kickoff("Go.")
    assert ("outcome is unknown" in str(failure.value)) == in_doubt
    assert sum("Send" in call["method"] for call in server.calls()) == 1


def test_a_message_in_doubt_waits_for_a_person_and_is_sent_again_under_its_id(journal):
    with peer(CLOSE, {"task": done({"text": "Sent."})}) as (server, far):
        [asked] = pending_of(far.kickoff, "Go.", run_id="r", journal=journal)
        journal.decide("r", asked)
        assert (asked.kind, far.kickoff("Go.", run_id="r", journal=journal).raw) == (
            "in_doubt",
            "Sent.",
        )
    assert len({call["params"]["message"]["messageId"] for call in server.calls()}) == 1


def test_a_failed_run_is_resumed_and_a_recording_connects_to_nothing(journal, tmp_path):
    with peer(Response(403), {"task": done({"text": "Done."})}) as (_, far):
        crew = Crew([far], [Task("Go.")], journal=journal)
        with pytest.raises(ModelError):
            crew.kickoff(run_id="r")
        assert crew.kickoff(run_id="r").raw == "Done."
        record(crew, tmp_path / "r.jsonl")
    assert replay(crew, tmp_path / "r.jsonl").raw == "Done."


def test_a_card_chooses_neither_the_host_nor_our_inputs_and_no_error_quotes_the_token():
    error = {"jsonrpc": "2.0", "id": 1, "error": {"code": -32000, "message": "Bad hush-hush"}}
    with peer(Response(json=error), url="https://elsewhere.invalid/v1/rpc") as (server, _):
        far = RemoteAgent.discover(server.url, token="hush-hush")
        with pytest.raises(ModelError, match=r"Bad \[hidden\]"):
            far.kickoff("Go.")
    assert (far.role, server.requests[-1].path) == ("Far secret", "/v1/rpc")


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (Response(404), "has no card"),
        (Response(json=[1]), "not valid"),
        (Response(500), "HTTP 500"),
    ],
)
def test_a_server_that_is_no_agent_is_named_as_such_and_leaves_no_doubt(reply, message):
    with serve(reply) as server:
        with pytest.raises(A2AError, match=message):
            RemoteAgent(server.url).card()
        with pytest.raises(ModelError, match=f"gave no answer. The agent at .*{message}"):
            RemoteAgent(server.url).kickoff("Go.")


def test_only_a_last_word_that_was_not_progress_is_an_answer():
    def ending(text):
        return done() | {"history": [{"role": "ROLE_AGENT", "parts": [{"text": text}]}]}

    working = stream(status("WORKING", {"text": "Wait."}))
    with peer(working, ending("Blue."), working, ending("Wait.")) as (_, far):
        assert far.kickoff("Go.").raw == "Blue."
        with pytest.raises(ModelError, match="but gave no answer"):
            far.kickoff("Go.")


def test_a_question_that_was_just_answered_is_not_asked_again():
    asking = {"task": done(state="INPUT_REQUIRED")}
    with peer(asking, asking, done({"text": "Red."}), streams=False) as (server, far):
        assert far.kickoff("Go.", reviewer=lambda _: Decision(result="red")).raw == "Red."
    assert [call["method"] for call in server.calls()] == ["SendMessage"] * 2 + ["GetTask"]


def test_a_token_that_a_task_quotes_reaches_no_error_event_or_answer():
    token = "hush-hush-hush-hush"
    quote = {"text": f"Got {token}."}
    fine = stream(status("WORKING", quote), status("COMPLETED", quote))
    with peer(fine, stream(status("FAILED", quote)), token=lambda: token) as (_, far):
        heard = [event.text for event in far.kickoff_stream("Go.") if event.text]
        with pytest.raises(ModelError, match=r"'failed'. Got \[hidden\]"):
            far.kickoff("Go.")
    assert heard == ["Got [hidden].\n", "Got [hidden]."]


def test_a_wrong_setting_is_named():
    with peer(token=lambda: 1 / 0) as (server, far):
        with pytest.raises(A2AError, match="The token= function raised ZeroDivisionError"):
            far.card()
        for name, value in (("headers", {"x-key": None}), ("idempotent", "no")):
            with pytest.raises(ConfigError, match=name):
                RemoteAgent(server.url, **{name: value})


def test_a_redirect_is_followed_within_the_origin():
    moved = Response(307, headers={"location": "/rpc/"})
    with peer(moved, {"task": done({"text": "Here."})}) as (server, far):
        assert (far.kickoff("Go.").raw, server.requests[-1].path) == ("Here.", "/rpc/")


def test_the_card_at_the_root_stands_only_for_the_path_that_it_names():
    def handle(request):
        at_root = request.path == "/.well-known/agent-card.json"
        return Response(json={"url": "/sales/rpc"}) if at_root else Response(404)

    with serve(handle) as server:
        RemoteAgent(f"{server.url}/sales/").ping()
        for path in ("/sale", "/billing"):
            with pytest.raises(A2AError, match="has no card"):
                RemoteAgent(server.url + path).ping()


def test_a_before_tool_hook_can_edit_or_block_a_message():
    def redact(call):
        text = call.arguments["message"]
        return "secret" not in text and {"message": text.replace("4242", "****")}

    with peer({"task": done({"text": "Done."})}) as (server, far):
        crew = Crew([far], [Task("Card {card}.")], hooks=Hooks(before_tool=redact))
        crew.kickoff({"card": "4242"})
        with pytest.raises(GuardrailError, match="A hook kept"):
            crew.kickoff({"card": "secret"})
    [call] = server.calls()
    assert call["params"]["message"]["parts"] == [{"text": "Card ****."}]


def test_an_answer_that_does_not_fit_is_asked_for_again():
    asked, answers = [], ["5", "a few"]

    def person(request):
        asked.append(request.text)
        return Decision(result=answers.pop())

    with A2AApp(Order).serving() as url:
        assert '"total": 60' in RemoteAgent(url).kickoff("lamps", reviewer=person).raw
    assert "expected integer" in asked[1]


def test_what_a_remote_agent_cannot_do_is_said_before_it_is_called():
    with peer() as (server, far):
        with pytest.raises(ConfigError, match="cannot use"):
            Crew([far], [Task("Go.", agent=far, tools=[frame])]).kickoff()
        others = [Agent(role, llm=MockLLM()) for role in "AB"]
        with pytest.raises(ConfigError, match=r"Crew\(llm=\)"):
            Crew(others, [Task("Go.")], process="hierarchical", manager_agent=far).kickoff()
    assert server.requests == []
