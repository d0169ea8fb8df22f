"""Using a server without an agent."""

import asyncio
import base64
import json
import sys
import threading

import pytest

from crewai_py import ConfigError, ToolError
from crewai_py.mcp import MCPError, MCPServerHTTP, MCPServerStdio
from tests.mcp_client.peer import TOOLS
from tests.mcp_client.scripted import Web, both_eras
from tests.support.server import eventually, serve

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n-pixels").decode()


@pytest.fixture(scope="module")
def server():
    with serve(Web()) as web, MCPServerHTTP(web.url) as server:
        yield server


@both_eras
def test_the_era_is_detected_and_every_page_is_read(children, era):
    with children.server({"era": era, "page": 3}) as server:
        assert [tool.name for tool in server.list_tools()] == [tool["name"] for tool in TOOLS]
        assert server.call_tool("add", {"a": 2, "b": 3}).text == "5"
        server.ping()
    handshake = ["initialize", "notifications/initialized"] if era == "legacy" else []
    check = "ping" if era == "legacy" else "server/discover"
    listing = ["tools/list"] * 3
    assert children.methods() == ["server/discover", *handshake, *listing, "tools/call", check]


@pytest.mark.parametrize("probe", [-32602, "exit", pytest.param("ignore", marks=pytest.mark.slow)])
def test_a_legacy_server_may_take_the_probe_in_any_way(children, probe):
    server = children.server({"era": "legacy", "probe": probe}, connect_timeout=6)
    assert server.call_tool("add", {"a": 1, "b": 1}).text == "2"


@pytest.mark.slow
def test_a_modern_server_that_is_slow_to_start_is_probed_again(children):
    children.server({"start": "slow"}, connect_timeout=3).ping()
    assert children.methods()[:3] == ["server/discover", "initialize", "server/discover"]


def test_an_unknown_version_is_named():
    web = Web(era="legacy", results={"initialize": {"protocolVersion": "1999-01-01"}})
    with serve(web) as http, pytest.raises(MCPError, match=r"none of the protocol.*'1999-01-01'"):
        MCPServerHTTP(http.url).ping()


def test_each_kind_of_content_becomes_text_or_an_image(server):
    content = [
        {"type": "text", "text": "Größe ☃"},
        {"type": "image", "data": PNG, "mimeType": "image/jpeg"},
        {"type": "image", "data": "PHN2Zy8+", "mimeType": "image/svg+xml"},
        {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
        {"type": "resource_link", "uri": "file:///a.txt", "name": "a"},
        {"type": "resource", "resource": {"uri": "b://b", "text": "inside"}},
        {"type": "resource", "resource": {"uri": "c://c", "blob": "*", "mimeType": "x/y"}},
        {"type": "hologram"},
    ]
    result = server.call_tool("reply", {"content": content})
    assert str(result).splitlines() == [
        "Größe ☃",
        "[Image: image/png]",
        "[Left out: image, image/svg+xml]",
        "[Left out: audio, audio/wav]",
        "[Resource: file:///a.txt, a]",
        "inside",
        "[Left out: resource c://c, x/y]",
        "[Left out: content of the type 'hologram']",
    ]
    assert [image.base64 for image in result.images] == [PNG]
    assert result.content == content


@pytest.mark.parametrize("value", [{"n": "é"}, [1, 2], 0])
def test_a_structured_result_is_the_value_and_stands_in_for_missing_text(server, value):
    result = server.call_tool("reply", {"content": [], "structuredContent": value})
    assert (result.value, result.text) == (value, json.dumps(value, ensure_ascii=False))


def test_a_result_that_breaks_its_own_schema_is_an_error_that_keeps_the_text():
    tool = {"name": "n", "outputSchema": {"properties": {"n": {"type": "integer"}}}}
    answer = {"content": [{"type": "text", "text": "many"}], "structuredContent": {"n": "many"}}
    web = Web(tools=[tool], results={"tools/call": answer})
    with serve(web) as http, pytest.raises(MCPError, match=r"has run, but.*It returned: many"):
        MCPServerHTTP(http.url).call_tool("n")


def test_failures_say_what_the_server_said(server):
    with pytest.raises(ToolError, match=r"^No such order\.$"):
        server.call_tool("reply", {"content": ["No such order."], "isError": True})
    with pytest.raises(MCPError, match=r"refused the request.*Bad input") as raised:
        server.call_tool("reply", {"error": [-32602, "Bad input"]})
    assert raised.value.code == -32602
    with pytest.raises(MCPError, match=r"no tool 'ad'\. Did you mean 'add'"):
        server.call_tool("ad")


def test_progress_arrives_in_order_on_the_calling_thread(server):
    heard = []
    server.call_tool(
        "count", {"to": 2}, on_progress=lambda *said: heard.append((*said, threading.get_ident()))
    )
    assert heard == [(1, 2, "at 1", threading.get_ident()), (2, 2, "at 2", threading.get_ident())]


@pytest.mark.slow
def test_a_flood_of_progress_is_thinned(server):
    heard = []

    async def hear(done, total, message):
        heard.append(done)

    result = asyncio.run(server.call_tool_async("count", {"to": 1500}, on_progress=hear))
    assert result.text == "counted"
    assert heard[:100] == list(range(1, 101))
    assert len(heard) < 750


def test_resources_and_prompts():
    results = {
        "resources/list": {"resources": [{"name": "a", "uri": "x://a"}]},
        "resources/templates/list": {
            "resourceTemplates": [{"name": "b", "uriTemplate": "x://{b}"}]
        },
        "resources/read": {"contents": [{"uri": "x://a", "text": "A"}]},
        "prompts/list": {"prompts": [{"name": "greet"}]},
        "prompts/get": {"messages": [{"role": "user", "content": {"type": "text", "text": "Hi"}}]},
    }
    with serve(Web(results=results)) as http, MCPServerHTTP(http.url) as server:
        assert [each["name"] for each in server.list_resources()] == ["a", "b"]
        assert server.read_resource("x://a") == [{"uri": "x://a", "text": "A"}]
        assert server.list_prompts() == [{"name": "greet"}]
        assert server.get_prompt("greet", {"times": 2}) == [{"role": "user", "content": "Hi"}]
    assert http.requests[-1].json["params"]["arguments"] == {"times": "2"}


def test_a_feature_that_the_server_lacks_lists_nothing(server):
    assert server.list_resources() == server.list_prompts() == []


@pytest.mark.parametrize(
    ("page", "complaint"),
    [
        ({"tools": [], "nextCursor": "a"}, "in a circle"),
        ({"tools": 3}, "without a list"),
        (7, "not MCP"),
    ],
)
def test_a_listing_that_makes_no_sense(page, complaint):
    with serve(Web(results={"tools/list": page})) as http, pytest.raises(MCPError, match=complaint):
        MCPServerHTTP(http.url).list_tools()


def test_a_modern_question_is_dismissed_and_the_state_goes_back(server):
    result = server.call_tool("ask", {"method": "elicitation/create"})
    assert json.loads(result.text) == ["s1", {"q": {"action": "cancel"}}]
    with pytest.raises(MCPError, match="does not offer: 'sampling/createMessage'"):
        server.call_tool("ask", {"method": "sampling/createMessage"})


@pytest.mark.slow
def test_the_rounds_of_questions_are_capped(server):
    with pytest.raises(ToolError, match="after 10 rounds"):
        server.call_tool("ask", {"method": "elicitation/create", "again": True})


def test_a_legacy_servers_own_requests_are_answered(children):
    def answers():
        return [each for each in children.entries() if each.get("id") == "theirs"]

    with children.server({"era": "legacy"}) as server:
        server.call_tool("ask", {"method": "ping"})
        server.call_tool("ask", {"method": "sampling/createMessage"})
        assert eventually(lambda: len(answers()) == 2)
    assert answers()[0]["result"] == {}
    assert answers()[1]["error"]["code"] == -32601


@pytest.mark.parametrize(
    ("declare", "complaint"),
    [
        (lambda: MCPServerStdio("npx", "-y x"), r"\(args=\) takes a list"),
        (lambda: MCPServerStdio(["npx", "x"]), r"\(command=\) takes text"),
        (lambda: MCPServerStdio("x", env={"KEY": None}), "None for 'KEY'. Is that variable set"),
        (lambda: MCPServerStdio("x", timeuot=1), "Did you mean 'timeout'"),
        (lambda: MCPServerStdio("x", timeout=0), "a number above 0"),
        (lambda: MCPServerStdio("x", requires_approval=print), "a dict from a name to a rule"),
        (lambda: MCPServerStdio("x", tool_filter=[1]), r"\(tool_filter=\)"),
        (lambda: MCPServerHTTP("example.test/mcp"), "starts with http"),
        (lambda: MCPServerHTTP("http://a.test", token=""), "is empty"),
        (lambda: MCPServerHTTP("http://a.test", token="a\nb"), "one line"),
        (lambda: MCPServerHTTP("http://a.test", headers={"X-Key": "a\nb"}), "one line"),
        (lambda: MCPServerHTTP("http://a.test", headers={"Authorization": "a"}, token="b"), "both"),
    ],
)
def test_a_mistake_is_refused_when_it_is_declared(declare, complaint):
    with pytest.raises(ConfigError, match=complaint):
        declare()


@pytest.mark.parametrize(
    ("server", "complaint"),
    [
        (MCPServerStdio("no-such-program-here"), "no program 'no-such-program-here'. Install it"),
        (MCPServerStdio("npx -y thing"), "the program alone, and the rest in args="),
        (MCPServerStdio(sys.executable, cwd="no/such/folder"), "is not a folder"),
    ],
)
def test_a_server_that_cannot_start_says_why(server, complaint):
    with pytest.raises(MCPError, match=complaint):
        server.open()


@pytest.mark.parametrize(
    ("server", "name"),
    [
        (MCPServerStdio("npx", ["-y", "@scope/server-filesystem@1.2", "."]), "filesystem"),
        (MCPServerStdio("uvx", ["mcp-server-time"]), "time"),
        (MCPServerStdio("C:\\Program Files\\python.exe", ["-u", "tools\\stock.py"]), "stock"),
        (MCPServerStdio("python3.12", ["--key", "hunter2", "x.py"]), "python3"),
        (MCPServerStdio("/opt/github-mcp-server", ["stdio"]), "github"),
        (MCPServerHTTP("https://mcp.tracker.test/sse?key=1"), "tracker"),
        (MCPServerHTTP("http://127.0.0.1:8000/mcp"), "mcp"),
    ],
)
def test_the_default_name(server, name):
    assert server.name == name
