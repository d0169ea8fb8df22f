"""Gocrewwai's routes, as its clients expect them."""

import logging
from datetime import datetime

import pytest

from crewai_py import Limits, ModelError
from crewai_py.server import create_app
from crewai_py.testing import MockLLM, ToolCall
from tests.server.support import FLAT, TOKENS, Client
from tests.support.model_server import error, model_server

AGENTS = [{"role": "Scout"}, {"role": "Writer"}]
TASKS = [
    {"description": "Find it.", "agent_role": "Scout"},
    {"description": "Write it.", "agent_role": "Writer"},
]
ARRAYS = {"agents": AGENTS, "tasks": TASKS}
KEY = "sk-callers-0123456789abcdef"


def with_agent(**fields):
    return {"agents": [{"role": "Scout", **fields}], "tasks": TASKS[:1]}


def test_a_flat_kickoff_runs_and_gives_its_whole_result(serve, journal):
    llm = MockLLM(["lamp " * 1000 + "end"])
    client = serve(llm=llm)
    body = FLAT | {"agent_goal": "Be {exact}", "task_expected_output": "{{n}} or {n}}"}
    answer = client.post("crews/kickoff", body)
    id = answer.json["session_id"]
    assert (answer.status, answer.json["message"]) == (202, "Crew execution started")
    session = client.until(id, "completed")
    assert session["result"] == session["output"]["tasks"][0]["raw"] == "lamp " * 1000 + "end"
    assert session["output"]["usage"]["completion_tokens"] == 1001
    assert datetime.fromisoformat(session["started_at"]).tzinfo
    said = "\n".join(message.content for message in llm.requests[0].messages)
    assert "Be {exact}" in said
    assert "{{n}} or {n}}" in said
    (run,) = journal.runs()
    assert (run.run_id, run.owner, run.status) == (session["run_id"], "ann", "completed")


def test_zero_values_nulls_and_unknown_fields_are_read_as_go_writes_them(serve):
    blank = {"session_id": "", "crew_process": "", "max_iterations": 0, "task_tools": None}
    client = serve()
    for body in (FLAT | {"agents": [], "tasks": None}, ARRAYS | {"agent_role": "", "other": 1}):
        assert client.until(client.kickoff(blank | body))["status"] == "completed"


def test_a_tasks_tools_are_its_own_and_a_system_prompt_is_used(serve):
    llm = MockLLM([ToolCall("json", {"data": '{"a": 7}', "path": "a"}), "Seven.", "Written."], True)
    client = serve(llm=llm)
    agents = [{"role": "Scout", "system_prompt": "Speak {softly}."}]
    tasks = [{"description": "Look.", "tools": ["JSONTool", "RegexTool"]}, {"description": "Tell."}]
    assert client.until(client.kickoff({"agents": agents, "tasks": tasks}))["result"] == "Written."
    assert [len(request.tools) for request in llm.requests] == [2, 2, 0]
    assert llm.requests[1].messages[-1].content == "7"
    assert llm.requests[0].messages[0].content.startswith("Speak {softly}.")


@pytest.mark.slow
def test_each_process_has_its_effect_in_both_shapes(serve):
    llm = MockLLM(lambda request: {"approved": True} if request.purpose == "review" else "Done.")
    client = serve(llm=llm)
    calls = {
        "sequential": (1, 2),
        "graph": (1, 2),
        "state-machine": (1, 2),
        "state_machine": (1, 2),
    }
    calls |= {"consensual": (1, 6), "reflective": (2, 4), "hierarchical": (2, 4)}
    for process, counts in calls.items():
        for shape, count in zip((FLAT, ARRAYS), counts, strict=True):
            llm.requests.clear()
            session = client.until(client.kickoff(shape | {"crew_process": process}))
            assert (process, session["result"], len(llm.requests)) == (process, "Done.", count)


LONGEST = {
    "session_id": 128,
    "agent_role": 256,
    "agent_goal": 2000,
    "agent_backstory": 4000,
    "agent_system_prompt": 4000,
    "task_description": 20000,
    "task_expected_output": 20000,
}
INVALID = [
    *((FLAT | {name: "é" * (length + 1)}, name) for name, length in LONGEST.items()),
    ({}, "agent_role"),
    (FLAT | {"task_description": " "}, "task_description"),
    (FLAT | {"agent_role": 7}, "agent_role"),
    *((FLAT | {"session_id": id}, "fit in a path") for id in ("a/b", "..", "a\n", "\ud800")),
    (FLAT | {"agent_model": "m" * 129}, "agent_model"),
    (with_agent(model="ollama/qwen3", api_key=KEY), "cannot choose"),
    (with_agent(model="nobody/m", api_key=KEY), "unknown provider"),
    (FLAT | {"max_iterations": 1001}, "max_iterations"),
    (FLAT | {"max_iterations": -1}, "max_iterations"),
    (FLAT | {"max_iterations": True}, "max_iterations"),
    (FLAT | {"crew_process": "staged"}, "crew_process"),
    (FLAT | {"task_tools": ["ShellTool"]}, "ShellTool"),
    (FLAT | {"task_tools": ["JSONTool"] * 33}, "task_tools"),
    (FLAT | ARRAYS, "cannot be combined"),
    ({"agents": AGENTS}, "go together"),
    ({"tasks": TASKS}, "go together"),
    ({"agents": [None], "tasks": TASKS}, "agents[0]"),
    ({"agents": AGENTS[:1] * 2, "tasks": TASKS[:1]}, "Two agents"),
    ({"agents": [{"role": f"R{n}"} for n in range(11)], "tasks": TASKS}, "agents"),
    ({"agents": AGENTS, "tasks": TASKS * 17}, "tasks"),
    ({"agents": AGENTS, "tasks": [{"description": "Whose?"}]}, "needs an agent_role"),
    ({"agents": AGENTS[1:], "tasks": TASKS}, "'Scout'"),
    (with_agent(model="gpt-x", api_key=KEY * 20), "agents[0].api_key: expected text"),
    (with_agent(model="gpt-x", api_key=[KEY]), "agents[0].api_key: expected text"),
    (FLAT | {"task_tools": ["api_key"]}, "task_tools[0]"),
    (with_agent(model="gpt-x", api_key=KEY + "é"), "API key"),
]


def test_what_is_invalid_gets_400_with_the_cause_and_starts_nothing(serve, journal):
    client = serve()
    for body, cause in INVALID:
        answer = client.post("crews/kickoff", body)
        assert (answer.status, cause in answer.json["error"]) == (400, True), answer.body
        assert KEY[:12].encode() not in answer.body
    assert journal.runs() == client.get("sessions").json["sessions"] == []
    client.kickoff({name: "é" * length for name, length in LONGEST.items()})


def test_a_request_defines_no_crew_unless_the_app_allows_it(journal):
    llm = MockLLM()
    with create_app(journal, TOKENS, llm=llm).serving() as url:
        for body in (FLAT, ARRAYS, with_agent(model="gpt-x", api_key=KEY)):
            answer = Client(url).post("crews/kickoff", body)
            assert (answer.status, "defined_crews=True" in answer.json["error"]) == (403, True)
    assert (llm.requests, journal.runs()) == ([], [])


def test_the_servers_keys_are_spent_only_on_the_models_that_it_lists(serve, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    cheap = MockLLM(["Cheap."])
    cheap.model = "cheap"
    client = serve(allowed_models=[cheap, "gpt-y"])
    assert client.until(client.kickoff(FLAT | {"agent_model": "cheap"}))["result"] == "Cheap."
    for model in ("gpt-x", "openai/gpt-y2", "anthropic/claude-x", "ollama/qwen3"):
        answer = client.post("crews/kickoff", FLAT | {"agent_model": model})
        assert (answer.status, answer.json["error"]) == (503, "api_provider_unconfigured")
    assert client.until(client.kickoff(FLAT | {"agent_model": "mock"}))["status"] == "completed"
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.delenv("OPENAI_API_KEY")
    assert serve(llm=None).post("crews/kickoff", FLAT).status == 503


@pytest.mark.slow
def test_a_callers_key_reaches_the_model_and_nothing_else(serve, monkeypatch, caplog, tmp_path):
    caplog.set_level(logging.DEBUG)
    with model_server(["Found.", error(401, f"Wrong key {KEY}"), "Ours."]) as model:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{model.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "sk-the-servers-own")
        client, body = serve(allowed_models=["gpt-y"]), with_agent(model="gpt-x", api_key=KEY)
        ids = []
        for each in (body, body, with_agent(model="gpt-y")):
            ids.append(client.kickoff(each, idempotency_key=str(len(ids))))
            client.until(ids[-1])
    sent = [(r.json["model"], r.headers["authorization"][7:]) for r in model.requests]
    assert sent == [("gpt-x", KEY), ("gpt-x", KEY), ("gpt-y", "sk-the-servers-own")]
    assert "Wrong key [hidden]" in client.until(ids[1])["error"]
    stored = b"".join(
        path.read_bytes() for path in tmp_path.glob("runs.db*") if path.stat().st_size
    )
    assert b"Find it." in stored
    assert KEY.encode() not in stored
    assert KEY not in caplog.text + str([client.frames(id) for id in ids])


def test_a_failure_tells_the_owner_only_what_is_about_its_run(serve, caplog):
    client = serve(llm=MockLLM([ModelError("10.1.2.3 is down", reason="unreachable")]))
    session = client.until(client.kickoff(), "failed")
    assert "ModelError (unreachable)" in session["error"]
    assert "10.1.2.3" not in str([session, client.frames(session["session_id"])])
    assert "10.1.2.3" in caplog.text
    client = serve(limits=Limits(model_calls=1))
    assert "model_calls" in client.until(client.kickoff(ARRAYS), "failed")["error"]
