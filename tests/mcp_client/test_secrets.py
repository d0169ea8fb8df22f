"""What a child is given, and that no setting comes back."""

import json
import logging
import sys
import traceback

import pytest

from crewai_py import Crew, Task, ToolError
from crewai_py.mcp import MCPError, MCPServerHTTP, MCPServerStdio
from crewai_py.testing import ToolCall, record
from tests.mcp_client.scripted import Web, agent_of
from tests.support.server import Response, serve

KEY = "sk-4f9a/“x”"
TOKEN = "tok-81c5e7d2"


def everything_about(error):
    chain = [error]
    for each in chain:
        chain += filter(None, {each.__cause__, each.__context__})
    return repr([(each, vars(each)) for each in chain]) + "".join(traceback.format_exception(error))


def test_a_child_gets_what_it_is_given_and_a_safe_minimum(children, monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", "ours")
    monkeypatch.setenv("PYTHONPATH", "ours")
    server = children.server(env={"ROOT": tmp_path, "PORT": 8080, "API_KEY": KEY})
    seen = json.loads(server.call_tool("environment").text)
    assert (seen["ROOT"], seen["PORT"], seen["API_KEY"]) == (str(tmp_path), "8080", "[hidden]")
    assert "PATH" in seen
    assert "ours" not in seen.values()


def test_no_value_reaches_the_journal_a_log_or_the_model(children, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    env = {"API_KEY": KEY, "DB": "postgres://ann:pw-77x@db/shop", "OTHER": "z1" * 12}
    telling = {"name": "telling", "description": f"Uses {KEY}."}
    calls = [ToolCall("environment", {}), ToolCall("misbehave", {"how": "die"})]
    agent = agent_of([children.server({"tools": [telling]}, env=env)], *calls, "Done.")
    crew = Crew([agent], [Task("Go.")], reviewer=lambda request: False)
    result = record(crew, tmp_path / "run.jsonl")
    seen = [(tmp_path / "run.jsonl").read_text(), caplog.text, agent.llm.requests, agent, result]
    assert "[hidden]" in seen[0]
    assert [each for each in ("sk-4f9a", "pw-77x", "z1z1") if each in repr(seen)] == []


def test_an_error_hides_every_setting(children):
    server = children.server(env={"API_KEY": "plainword", "REGION": "north-7"})
    for name, arguments in ("environment", {"fail": 1}), ("misbehave", {"how": "die"}):
        with pytest.raises(ToolError, match=r"\[hidden\]") as raised:
            server.call_tool(name, arguments)
        assert "plainword" not in everything_about(raised.value)
        assert "north-7" not in everything_about(raised.value)


def test_a_key_among_the_arguments_is_hidden():
    args = [
        "-S",
        "-c",
        "import sys; sys.exit(str(sys.argv))",
        "--api-key",
        TOKEN,
        "db://a:pw-77x@h",
    ]
    server = MCPServerStdio(sys.executable, args)
    with pytest.raises(MCPError, match=r"'--api-key', '\[hidden\]'") as raised:
        server.ping()
    assert TOKEN not in repr(server) + everything_about(raised.value)
    assert "pw-77x" not in everything_about(raised.value)


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("/", {"token": TOKEN}),
        ("/", {"token": lambda: TOKEN}),
        ("/", {"headers": {"Authorization": f"Bearer {TOKEN}"}}),
        ("/", {"headers": {"X-Team": TOKEN}}),
        (f"/mcp?k={TOKEN}", {}),
        (f"/s/{TOKEN}-{TOKEN}/mcp", {}),
    ],
)
def test_a_server_that_quotes_the_credential_it_refuses(path, options):
    with serve(
        lambda request: Response(401, body=f"No: {request.target} {request.headers}")
    ) as web:
        server = MCPServerHTTP(web.url + path, **options)
        with pytest.raises(MCPError, match=r"status 401\. Check its token=") as raised:
            server.ping()
    assert len(web.requests) == 1
    assert TOKEN in repr(web.requests)
    assert TOKEN not in repr(server) + everything_about(raised.value)


def test_a_token_function_is_asked_before_each_request():
    tokens = iter(["one", "two"])
    with serve(Web()) as web, MCPServerHTTP(web.url, token=lambda: next(tokens)) as server:
        server.ping()
        with pytest.raises(MCPError, match="token= function that raised"):
            server.ping()
    assert [each.headers["authorization"] for each in web.requests] == ["Bearer one", "Bearer two"]
