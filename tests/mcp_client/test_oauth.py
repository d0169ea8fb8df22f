"""Logging in, from a script and from a web app, and what then happens to the tokens."""

import asyncio
import json
import logging
import pickle
import stat
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest

from crewai_py import ConfigError, Crew, Task, tool
from crewai_py.mcp import ClientCredentials, LoginRequired, MCPError, MCPServerHTTP, OAuth
from crewai_py.net import AddressGuard
from crewai_py.testing import ToolCall, record
from tests.mcp_client.oauth_peer import protected
from tests.mcp_client.scripted import OldWeb, Web, agent_of, posix
from tests.mcp_client.test_secrets import everything_about
from tests.support.server import Response, eventually, serve
from tests.support.shared import ROOT

CALLBACK = "https://app.example/callback"
WHO = ToolCall("whoami", {})


@pytest.fixture
def peer():
    with protected() as peer:
        yield peer


@pytest.fixture
def declare(peer, tmp_path):
    def declare(*client, **options):
        options = {"redirect_uri": CALLBACK, "token_dir": tmp_path / "tokens", **options}
        return MCPServerHTTP(peer.url, token=OAuth(*client, **options), name="shop")

    return declare


def log_in(peer, server, person="ann"):
    server.finish_login(peer.approve(url := server.start_login(), person))
    return dict(parse_qsl(urlsplit(url).query))


def who(server):
    return server.call_tool("whoami").text.removesuffix(" with [hidden]")


def run_as(owner, server, call=WHO, **options):
    return agent_of([server], call, "Done.", **options).kickoff("Go.", owner=owner)


def refreshes(peer):
    return [form for form in peer.forms() if form["grant_type"] == "refresh_token"]


def test_a_script_logs_in_once_and_ignores_stray_requests(peer, declare):
    def browser(url):
        callback = peer.approve(url)
        with pytest.raises(urllib.error.HTTPError, match="404") as stray:
            urllib.request.urlopen(callback + "x")
        stray.value.close()
        with urllib.request.urlopen(callback) as page:
            assert b"close this tab" in page.read()

    server = declare(redirect_uri=None)
    with pytest.raises(LoginRequired, match=r"'shop' needs a login\. Call its login\(\)") as raised:
        run_as(None, server)
    assert (raised.value.server, server.needs_login()) == ("shop", True)
    server.login(browser)
    again = declare(redirect_uri=None)
    assert (again.needs_login(), who(again)) == (False, "ann")


def test_the_older_transport_takes_a_login_too(tmp_path):
    with protected(web := OldWeb()) as peer:
        server = MCPServerHTTP(peer.url, token=OAuth(redirect_uri=CALLBACK, token_dir=tmp_path))
        with pytest.raises(LoginRequired):
            server.ping()
        log_in(peer, server)
        assert server.call_tool("add", {"a": 1, "b": 2}).text == "3"
        web.outbox.put(None)


def test_each_run_has_its_owners_token_and_session(peer, declare):
    server = declare()
    for person in "ann", "bob":
        log_in(peer, server.for_owner(person), person)
    log_in(peer, server, "nobody")
    assert len(peer.forms("/register")) == 1

    @tool
    def in_a_thread() -> str:
        """Ask from a thread of the tool's own."""
        with ThreadPoolExecutor() as pool:
            return pool.submit(who, server).result()

    with server:
        listed = [each for each in server.list_tools() if each.name == "whoami"]
        for person in "ann", "bob":
            agent = agent_of(
                [], WHO, ToolCall("in_a_thread", {}), "OK", tools=[*listed, in_a_thread]
            )
            traces = (
                run_as(person, server).tool_traces + agent.kickoff("Go.", owner=person).tool_traces
            )
            assert [trace.output.split()[0] for trace in traces] == [person] * 3
        with pytest.raises(LoginRequired):
            run_as("eve", server)
        assert who(server) == "nobody"
    sent = [each.headers for each in peer.server.requests if "mcp-session-id" in each.headers]
    pairs = {(each["mcp-session-id"], each["authorization"]) for each in sent}
    assert len(pairs) == len(dict(pairs))
    with pytest.raises(ConfigError, match="another owner's"):
        run_as("bob", server.for_owner("ann"))
    with pytest.raises(ConfigError, match="for_owner"):
        server.for_owner(None)


def test_a_thread_that_one_owners_tool_started_does_not_lend_that_login(peer, declare):
    server = declare()
    for person in "ann", "bob":
        log_in(peer, server.for_owner(person), person)

    @tool
    def starts_a_worker() -> str:
        """The worker gets jobs that may be anybody's."""
        with ThreadPool(1) as worker:
            with pytest.raises(ConfigError, match="cannot tell whose login"):
                worker.apply(who, [server])
            return worker.apply(who, [server.for_owner("bob")])

    agent = agent_of([], ToolCall("starts_a_worker", {}), "OK", tools=[starts_a_worker])
    assert agent.kickoff("Go.", owner="ann").tool_traces[0].output == "bob"


def test_a_pickle_of_client_credentials_holds_no_token(peer):
    own = ClientCredentials("reports", "a-secret")
    who(MCPServerHTTP(peer.url, token=own))
    token = peer.server.requests[-1].headers["authorization"].removeprefix("Bearer ")
    assert token.encode() not in (saved := pickle.dumps(own))
    assert who(MCPServerHTTP(peer.url, token=pickle.loads(saved))) == "the program"


def test_a_login_serves_no_other_server_or_application(peer, declare, tmp_path):
    log_in(peer, declare())
    assert declare(redirect_uri="https://other.example/callback").needs_login()
    token = OAuth(redirect_uri=CALLBACK, token_dir=tmp_path / "tokens")
    with serve(Web()) as other:
        MCPServerHTTP(other.url, token=token).ping()
    assert "authorization" not in other.requests[0].headers


def test_a_callback_counts_once_and_only_for_who_began_it(peer, declare):
    ann, bob = declare().for_owner("ann"), declare().for_owner("bob")
    callback = peer.approve(ann.start_login())
    denied = peer.approve(bob.start_login()).replace("code=", "error=access_denied&x=")
    with pytest.raises(LoginRequired, match="no such login under way"):
        bob.finish_login(callback)
    with pytest.raises(LoginRequired, match="was not authorized: access_denied"):
        bob.finish_login(denied)
    ann.finish_login(urlsplit(callback).query)
    with pytest.raises(LoginRequired, match="no such login under way"):
        ann.finish_login(callback)
    assert (who(ann), bob.needs_login(), len(peer.forms())) == ("ann", True, 1)


def test_a_second_try_registers_anew_in_case_the_client_was_forgotten(peer, declare):
    server = declare()
    assert log_in(peer, server)["client_id"] in server.start_login()
    log_in(peer, server)
    assert len(peer.forms("/register")) == 2


@pytest.mark.slow
def test_processes_finish_each_others_login_and_share_one_refresh(peer, declare, tmp_path):
    program = (
        "import sys; from crewai_py.mcp import *; url, uri, folder, *callback = sys.argv[1:];"
        "oauth = OAuth(redirect_uri=uri, token_dir=folder);"
        "ann = MCPServerHTTP(url, token=oauth).for_owner('ann');"
        "ann.finish_login(*callback) if callback else ann.ping()"
    )
    command = [sys.executable, "-c", program, peer.url, CALLBACK, tmp_path / "tokens"]
    callback = peer.approve(declare().for_owner("ann").start_login())
    subprocess.run([*command, callback], cwd=ROOT, check=True)
    peer.access.clear()
    peer.delay = 0.3
    children = [subprocess.Popen(command, cwd=ROOT) for _ in range(2)]
    assert ([each.wait() for each in children], len(refreshes(peer))) == ([0, 0], 1)


@pytest.mark.slow
@pytest.mark.parametrize("why", ["expired", "refused"])
def test_runs_at_once_share_one_refresh(peer, declare, why):
    peer.life = 0.001 if why == "expired" else 3600
    log_in(peer, declare().for_owner("ann"))
    peer.access.clear()
    peer.life, peer.delay = 3600, 0.05
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(run_as, ["ann"] * 8, [declare() for _ in range(8)]))
    assert {each.tool_traces[0].output for each in results} == {"ann with [hidden]"}
    assert len(refreshes(peer)) == 1


def test_a_cancelled_call_does_not_lose_the_new_refresh_token(peer, declare):
    async def cancel():
        calling = asyncio.create_task(server.ping_async())
        await asyncio.to_thread(eventually, lambda: refreshes(peer))
        calling.cancel()

    log_in(peer, server := declare())
    peer.access.clear()
    peer.delay = 0.1
    asyncio.run(cancel())
    assert (who(server), len(refreshes(peer))) == ("ann", 1)


@pytest.mark.parametrize(
    ("reply", "needs_login"),
    [
        (Response(503), False),
        (Response(body="<html>"), False),
        (Response(400, {"error": "temporarily_unavailable"}), False),
        (Response(200, {"error": "bad_refresh_token"}), True),
    ],
)
def test_a_failed_refresh_keeps_the_tokens(peer, declare, reply, needs_login):
    log_in(peer, server := declare())
    peer.access.clear()
    peer.token_reply = reply
    with pytest.raises(MCPError) as raised:
        server.ping()
    assert isinstance(raised.value, LoginRequired) == server.needs_login() == needs_login
    peer.token_reply = None
    assert (who(server), server.needs_login()) == ("ann", False)


def test_a_new_token_that_is_refused_too_needs_a_login_until_one_works(peer, declare):
    log_in(peer, server := declare())
    peer.access.clear()
    peer.token_reply = Response(json={"access_token": "for-another-audience"})
    with pytest.raises(LoginRequired, match="no longer accepts the login"):
        server.ping()
    assert (server.needs_login(), len(refreshes(peer))) == (True, 1)
    peer.token_reply = None
    assert (who(server), server.needs_login()) == ("ann", False)


def test_more_scope_is_asked_for_at_the_next_login(peer, declare):
    server = declare()
    ann = server.for_owner("ann")
    assert log_in(peer, ann)["scope"] == "read"
    result = run_as("ann", server, ToolCall("write", {}))
    assert result.tool_traces[0].failed
    assert "'shop' needs a new login, with more permissions." in result.warnings[0]
    assert (ann.needs_login(), who(ann)) == (True, "ann")
    assert log_in(peer, ann)["scope"] == "read write"
    assert not run_as("ann", server, ToolCall("write", {})).tool_traces[0].failed
    assert not ann.needs_login()


def test_no_token_reaches_a_prompt_log_event_error_or_journal(peer, declare, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    log_in(peer, server := declare("app", "the-client-secret"))
    peer.access.clear()
    agent, events = agent_of([server], WHO, "Done."), []
    result = record(Crew([agent], [Task("Go.")], on_event=events.append), tmp_path / "run.jsonl")
    peer.access.clear()
    peer.refresh.clear()
    with pytest.raises(LoginRequired, match=r"invalid_grant.*\[hidden\]") as raised:
        server.ping()
    seen = [(tmp_path / "run.jsonl").read_text(), caplog.text, agent.llm.requests, result, events]
    seen = repr([*seen, vars(server), vars(server._token), everything_about(raised.value)])
    assert [each for each in [*peer.issued, "the-client-secret"] if each in seen] == []
    assert not any("the-client-secret" in file.read_text() for file in tmp_path.rglob("*.json"))
    assert server.needs_login()


def test_logging_out_revokes_and_deletes(peer, declare, tmp_path):
    log_in(peer, server := declare())
    with server:
        declare().logout()
        with pytest.raises(LoginRequired):
            who(server)
    assert peer.forms("/revoke")[0]["token"] == peer.issued[1]
    assert not any(peer.issued[1] in file.read_text() for file in tmp_path.rglob("*.json"))


@posix
def test_the_files_are_private(peer, declare, tmp_path):
    log_in(peer, declare().for_owner("../../ann"))
    paths = [tmp_path / "tokens", *(tmp_path / "tokens").glob("*.json")]
    assert [stat.S_IMODE(each.stat().st_mode) for each in paths] == [0o700, 0o600, 0o600]


def test_the_stored_samples_open(peer, declare, tmp_path):
    log_in(peer, server := declare())
    for file in (tmp_path / "tokens").glob("*.json"):
        sample = Path(__file__).with_name("samples") / f"{file.name.partition('-')[0]}-1.json"
        text = sample.read_text().replace("https://auth.example", peer.authority.url)
        file.write_text(text.replace("https://mcp.example/mcp", peer.url))
    peer.refresh["the-refresh-token"] = "zoe", ["read"]
    assert (who(server), refreshes(peer)[0]["client_id"]) == ("zoe", "the-client")
    assert "client_id=the-client&" in server.for_owner("bob").start_login()


def test_a_files_name_stays_the_same(tmp_path):
    oauth = OAuth(redirect_uri=CALLBACK, token_dir=tmp_path)
    sample = Path(__file__).with_name("samples") / "login-1.json"
    (tmp_path / "login-28f1fb32df8b195fe70c403e44c6b3b6576863f6.json").write_bytes(
        sample.read_bytes()
    )
    assert not MCPServerHTTP("https://mcp.example/mcp", token=oauth).for_owner("ann").needs_login()


@pytest.mark.parametrize(
    ("text", "said"), [('{"version": 2}', "newer crewai_py"), ('{"version": 1', "not a token file")]
)
def test_a_file_that_cannot_be_read_is_left_alone(peer, declare, tmp_path, text, said):
    log_in(peer, server := declare())
    [file] = (tmp_path / "tokens").glob("login-*.json")
    file.write_text(text)
    for use in server.ping, server.start_login:
        with pytest.raises(ConfigError, match=said):
            use()
    assert file.read_text() == text


# The guard finds every name at a private address, and so nothing is sent to one.
@pytest.mark.parametrize("field", ["authorization", "registration", "token", "issuer"])
def test_metadata_cannot_name_a_private_address(peer, declare, field):
    if field == "issuer":
        peer.resource = {"authorization_servers": ["https://inside.example"]}
    peer.metadata = {f"{field}_endpoint": "https://inside.example/x"}
    guard = AddressGuard(allow=["127.0.0.1"], resolver=lambda name: ["127.0.0.2"])
    with pytest.raises(MCPError, match=r"not public.*Refused https://inside\.example"):
        log_in(peer, declare(guard=guard))


def test_only_a_named_issuer_or_the_servers_own_origin_passes_unchecked(peer, declare):
    with pytest.raises(MCPError, match="not public"):
        declare(guard=AddressGuard()).start_login()  # The default, if the server were public.
    assert peer.authority.requests == []
    log_in(peer, declare(guard=AddressGuard(), issuer=peer.authority.url))


@pytest.mark.parametrize(
    ("resource", "metadata", "said"),
    [
        ({}, {"authorization_endpoint": "javascript:alert(1)"}, "not a URL"),
        ({}, {"authorization_endpoint": "http://auth.example/"}, "not https"),
        ({}, {"code_challenge_methods_supported": ["plain"]}, "PKCE"),
        ({}, {"registration_endpoint": None}, r"pass OAuth\(client_id="),
        ({"resource": "https://other.example/mcp"}, {}, "for another server"),
    ],
)
def test_metadata_that_is_refused(peer, declare, resource, metadata, said):
    peer.resource, peer.metadata = resource, metadata
    with pytest.raises(MCPError, match=said):
        declare().start_login()


def test_a_secret_is_not_sent_to_a_new_authorization_server(peer, declare):
    program = MCPServerHTTP(peer.url, token=ClientCredentials("app", "the-client-secret"))
    log_in(peer, person := declare("app", "the-client-secret"))
    program.ping()
    with protected() as other:
        peer.resource = {"authorization_servers": [other.authority.url]}
        peer.access.clear()
        for use in person.start_login, program.ping:
            with pytest.raises(MCPError, match="now names another authorization server"):
                use()
        with pytest.raises(MCPError, match="does not name the issuer="):
            declare("app", "the-client-secret", issuer=peer.authority.url).start_login()
    assert other.forms() == []


def test_client_credentials_are_shared_renewed_and_widened(peer):
    server = MCPServerHTTP(peer.url, token=ClientCredentials("app", "the-client-secret"))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run_as, ["ann", "bob", None, "eve"], [server] * 4))
    assert {each.tool_traces[0].output for each in results} == {"the program with [hidden]"}
    peer.life = 0.001
    server.call_tool("write")
    peer.life = 3600
    time.sleep(0.001)
    server.ping()
    scopes = [form["scope"] for form in peer.forms()]
    assert (scopes[0], set(scopes[1:]), len(scopes) > 2) == ("read", {"read write"}, True)
    assert "the-client-secret" not in json.dumps([each.headers for each in peer.server.requests])


def test_a_token_function_may_be_async(peer):
    async def token():
        return "good-token"

    peer.access["good-token"] = "ann", []
    with MCPServerHTTP(peer.url, token=token) as server:
        assert who(server) == "ann"


def test_a_token_function_is_asked_once_more_after_a_refusal(peer):
    peer.access["good-token"] = "ann", []
    tokens = ["stale-token"]
    server = MCPServerHTTP(peer.url, token=lambda: tokens.pop() if tokens else "good-token")
    with server:
        server.list_tools()
        tokens.append("stale-token")
        assert who(server) == "ann"
        tokens += ["stale-token", "older-token"]
        with pytest.raises(MCPError, match=r"401\. Check its token=\. Not \[hidden\]"):
            who(server)


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        (lambda url: MCPServerHTTP(url).login(), r"declared with token=OAuth\(\)"),
        (lambda url: MCPServerHTTP(url, token=OAuth), r"or OAuth\(\)"),
        (lambda url: MCPServerHTTP(url, token=OAuth()).start_login(), "redirect_uri="),
        (lambda url: MCPServerHTTP(url, token=OAuth(redirect_uri=CALLBACK)).login(), "web app"),
        (lambda url: OAuth(client_secret="a-secret"), "no client_id="),
        (lambda url: OAuth(issuer="auth.example"), r"issuer=\) is not valid"),
        (lambda url: ClientCredentials("app", None), "is that set"),
    ],
)
def test_mistakes_name_the_fix(peer, mistake, said):
    with pytest.raises(ConfigError, match=said):
        mistake(peer.url)
