"""An exception's message reaches the developer, masked, and no model, caller or browser."""

import logging
import sys
from dataclasses import dataclass

import pytest

from crewai_py import (
    Agent,
    Crew,
    CrewError,
    GuardrailError,
    ModelError,
    Task,
    ToolError,
    tool,
)
from crewai_py.flow import Flow, start
from crewai_py.journal import SQLiteJournal
from crewai_py.mcp import MCPApp, MCPServerHTTP, MCPServerStdio
from crewai_py.testing import MockLLM, ToolCall

PRIVATE = "db7.internal refused swordfish"  # No pattern could know this for a secret.


def crash(*_):
    raise ConnectionError(PRIVATE)


def orders() -> str:
    """List the orders."""
    crash()


def calling(function):
    llm = MockLLM([ToolCall("orders", {}), "It is down."])
    return Agent("Clerk", llm=llm, tools=[function])


def done():
    return Agent("Clerk", llm=MockLLM(lambda request: "Done."))


def test_a_tools_crash_is_named_to_the_model_and_explained_in_the_log(caplog):
    agent = calling(orders)
    result = agent.kickoff("List them.")
    assert agent.llm.requests[-1].text.endswith("The tool orders failed: ConnectionError")
    assert result.warnings == ["The tool 'orders' raised ConnectionError. The log has the cause."]
    [record] = caplog.records
    assert (record.levelno, record.run_id) == (logging.WARNING, result.run_id)
    assert PRIVATE in caplog.text
    assert "in orders" in caplog.text


def test_a_crash_that_on_error_explains_is_still_reported(caplog):
    result = calling(tool(orders, on_error=str)).kickoff("List them.")
    assert result.tool_traces[0].output == PRIVATE
    assert result.warnings
    assert "Traceback" in caplog.text


def test_a_tool_error_is_told_exactly_and_is_no_crash(caplog):
    def orders() -> str:
        raise ToolError("Say token=next for more.")

    result = calling(orders).kickoff("List them.")
    assert result.tool_traces[0].output == "Say token=next for more."
    assert not result.warnings
    assert not caplog.records


def test_a_replayed_run_keeps_the_warning(tmp_path):
    with SQLiteJournal(tmp_path / "runs.db") as journal:
        first = calling(orders).kickoff("List them.", journal=journal, run_id="a")
        again = calling(orders).kickoff("List them.", journal=journal, run_id="a")
    assert len(first.warnings) == 1
    assert again.warnings == first.warnings


def test_a_coworkers_failure_is_only_named_to_the_agent_that_asked(caplog):
    ask = ToolCall("delegate_to_coworker", {"coworker": "Expert", "request": "Help."})
    lead = Agent("Lead", llm=MockLLM([ask, "No luck."]), allow_delegation=True)
    expert = Agent("Expert", llm=MockLLM([ModelError(PRIVATE, reason="auth")]))
    result = Crew([lead, expert], [Task("Work.", agent=lead)]).kickoff()
    assert result.tool_traces[0].output.endswith("failed: ModelError (auth)")
    assert PRIVATE not in f"{lead.llm.requests[-1].text} {result.warnings}"
    assert PRIVATE in caplog.text


def test_a_validator_may_refuse_but_its_crash_is_private():
    @dataclass
    class Order:
        number: int

        def __post_init__(self):
            if self.number < 0:
                raise ValueError("must be positive")
            crash()

    def orders(order: Order) -> str:
        return ""

    calls = [ToolCall("orders", {"order": {"number": number}}) for number in (-1, 1)]
    result = Agent("Clerk", llm=MockLLM([*calls, "No."]), tools=[orders]).kickoff("Go.")
    refused, crashed = (trace.output for trace in result.tool_traces)
    assert "must be positive" in refused
    assert "ConnectionError" in crashed
    assert PRIVATE not in crashed


class Crashing(Flow):
    @start()
    def first(self):
        crash()

    @start()
    def second(self):
        return "Done."


RUNS = {
    "callback": lambda: Crew([done()], [Task("A.", callback=crash)]),
    "guardrail": lambda: Crew([done()], [Task("A.", guardrail=crash)]),
    "model": lambda: Crew([Agent("A", llm=MockLLM([ModelError(PRIVATE)]))], [Task("A.")]),
    "watcher": lambda: Crew([done()], [Task("A.")], step_callback=crash),
    "lost task": lambda: Crew([done()], [Task("A.", guardrail=crash), Task("B.")], fail_fast=False),
    "flow": Crashing,
    "lost step": lambda: Crashing(fail_fast=False),
}


@pytest.mark.parametrize("make", RUNS.values(), ids=RUNS)
def test_a_stream_gets_the_class_and_the_log_the_cause(make, caplog):
    with make().kickoff_stream() as stream:
        frames = [event.to_sse() for event in stream]
    assert "Error" in frames[-1]
    assert PRIVATE not in "".join(frames)
    assert PRIVATE in caplog.text


def test_the_developer_gets_the_crash_with_the_error():
    with pytest.raises(GuardrailError, match=PRIVATE) as caught:
        RUNS["guardrail"]().kickoff()
    assert isinstance(caught.value.__cause__, ConnectionError)


def test_an_mcp_caller_gets_the_class():
    crew = Crew([done()], [Task("A.", guardrail=crash)], name="checked")
    with MCPApp([orders, crew]).serving() as url:
        for name, kind in [("orders", "ConnectionError"), ("checked", "GuardrailError")]:
            with pytest.raises(ToolError, match=kind) as caught:
                MCPServerHTTP(url=url).call_tool(name)
            assert PRIVATE not in str(caught.value)


def test_an_mcp_servers_log_reaches_the_developer_and_no_caller(caplog):
    dying = MCPServerStdio(command=sys.executable, args=["-c", f"exit({PRIVATE!r})"], name="db")
    agent = Agent("Clerk", llm=MockLLM(), mcps=[dying])
    with MCPApp([agent]).serving() as url, pytest.raises(ToolError, match="'db'") as caught:
        MCPServerHTTP(url=url).call_tool("clerk", {"message": "Go."})
    assert PRIVATE not in str(caught.value)
    assert PRIVATE in caplog.text


@pytest.mark.parametrize(
    "written",
    [
        "postgresql://app:{}@db/shop",
        "redis://:p@{}/x@cache:6379",
        "host=db password={} user=app",
        "Server=db;Pwd={};",
        "{{'client_secret': 'two {}'}}",
        "Authorization: Bearer {}",
        "Authorization: Basic {}",
        "https://maps.example/v1?key={}&q=1",
        "Incorrect key sk-proj-{}",
        "-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----",
        "the environment's {}",
    ],
)
def test_credentials_are_masked_in_errors_logs_and_journals(written, tmp_path, caplog, monkeypatch):
    secret = "".join(reversed("drowssapgnolyrev"))
    if "environment" in written:
        monkeypatch.setenv("SHOP_DB_PASSWORD", secret)

    def orders(*_) -> str:
        raise ConnectionError(f"No way in: {written.format(secret)}")

    crew = Crew([calling(tool(lambda: orders(), name="orders"))], [Task("A.", callback=orders)])
    with SQLiteJournal(tmp_path / "runs.db") as journal, pytest.raises(CrewError) as caught:
        crew.kickoff(journal=journal)
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("runs.db*") if path.is_file())
    for text in (str(caught.value), caplog.text, stored.decode("latin-1")):
        assert "No way in" in text
        assert secret not in text
    assert not any(record.exc_info for record in caplog.records)


def test_ordinary_messages_are_not_garbled():
    message = "Pass api_key= or token=. See http://host:8080/a@b and max_tokens=1000 in a_1.py."

    def fail(output):
        raise ValueError(message)

    with pytest.raises(CrewError) as caught:
        Crew([done()], [Task("A.", callback=fail)]).kickoff()
    assert message in str(caught.value)
