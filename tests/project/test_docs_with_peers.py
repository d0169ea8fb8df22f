"""The blocks marked `<!-- needs: ... -->`: each such page runs whole, beside what it needs."""

import os
import re
import shutil
import sys
import threading

import pytest

from crewai_py.mcp import MCPServerHTTP
from tests.agentfield.control_plane import control_plane
from tests.loopgrid.core import KEY, Core
from tests.mcp_client.oauth_peer import protected
from tests.observe.collector import OK, spans_in
from tests.project import pages
from tests.project.programs import python
from tests.support import databases
from tests.support.json_replies import ending, plan, step
from tests.support.model_server import model_server
from tests.support.peers import _installed, free_port, listening, sdk_python
from tests.support.server import CA_FILE, CERTS, Response, serve
from tests.support.shared import ROOT

pytestmark = pytest.mark.slow

DOCS = ROOT / "docs"


@pytest.fixture
def page(request, tmp_path):
    """Copies the test's page with no block exempt. `swaps` point its addresses at our servers."""

    def copy(swaps=(), then="", first=""):
        name = request.node.name.removeprefix("test_").replace("_", "-")
        text = re.sub("<!-- .* -->", "", (DOCS / f"{name}.md").read_text(encoding="utf-8"))
        for old, new in dict(swaps).items():
            assert old in text
            text = text.replace(old, new)
        text = f"```python\n{first}\n```\n{text}\n```python\n{then}\n```\n"
        (tmp_path / "page.md").write_text(text, encoding="utf-8")
        return tmp_path / "page.md"

    return copy


def run(page, **settings):
    done = python(pages.__file__, page, cwd=page.parent, **settings)
    assert done.returncode == 0, done.stderr


def with_drivers():
    return os.pathsep.join([str(ROOT), databases.drivers_folder()])


def test_no_page_is_left_out():
    needy = [x for x in DOCS.glob("*.md") if "\n<!-- needs:" in x.read_text(encoding="utf-8")]
    assert [x.name for x in needy if f"test_{x.stem.replace('-', '_')}" not in globals()] == []


def test_agentfield(page):
    with control_plane() as plane:
        threading.Thread(target=plane.decide, args=["approved"], daemon=True).start()
        run(page(), AGENTFIELD_SERVER=plane.url)
    assert len(plane.executions) == 4


def test_loopgrid(page):
    with serve(core := Core()) as server:
        run(page({"http://127.0.0.1:8000": server.url, "YOUR-KEY": KEY}))
    assert core.types("dec_1")[-3:] == ["tool_executed", "model_completed", "outcome_observed"]


def test_mcp(page, tmp_path):
    def approving(request):
        if request.path != "/authorize":
            return peer.answer_oauth(request)
        callback = peer.approve(peer.authority.url + request.target)
        return Response(302, headers={"location": callback})

    first = """
import http.client, urllib.request, webbrowser
from crewai_py.testing import MockLLM, ToolCall

webbrowser.open = urllib.request.urlopen
llm = MockLLM([ToolCall("whoami", {}), "Done."] * 2)
"""
    then = """
asking = http.client.HTTPConnection((page := ask("ann", "Who?")).split("/")[2])
asking.request("GET", "/" + page.split("/", 3)[3])
on_callback("ann", asking.getresponse().headers["location"])
assert ask("ann", "Who?") == "Done."
"""
    home = dict.fromkeys(["HOME", "USERPROFILE"], str(tmp_path))
    with protected() as peer:
        peer.authority._handler = approving
        swaps = {
            'URL = "https://mcp.tracker.example/mcp"': f"URL = {peer.url!r}",
            "https://auth.tracker.example": peer.authority.url,
            '"anthropic/claude-sonnet-5"': "llm",
        }
        run(page(swaps, then, first), TRACKER_SECRET="a-secret", **home)
    grants = [form["grant_type"] for form in peer.forms()]
    assert grants == ["authorization_code", "client_credentials", "authorization_code"]


def test_models(page):
    found = {"type": "web_search_tool_result", "content": [{"url": "https://a.example"}]}
    replies = [
        {"content": [{"type": "text", "text": "Lima"}], "stop_reason": "end_turn"},
        {"embeddings": [[1.0], [2.0]], "prompt_eval_count": 4},
        {"content": [found], "stop_reason": "end_turn"},
    ]
    with serve([Response(json=reply) for reply in replies]) as server:
        claude = f'LLM("anthropic/m", base_url={server.url!r})'
        swaps = {
            'llm="anthropic/claude-sonnet-5"': f"llm={claude}",
            'nomic-embed-text")': f'nomic-embed-text", base_url={server.url!r})',
            '"anthropic/claude-sonnet-5", "tall': f'{claude}, "tall',
            "limit=3)": "limit=3, guard=AddressGuard(resolver=lambda host: ['93.184.216.34']))",
        }
        first = "from crewai_py import LLM\nfrom crewai_py.tools import AddressGuard"
        run(page(swaps, "assert hit.url == 'https://a.example'", first))
    assert len(server.requests) == 3


def test_providers(page):
    grant = {"device_code": "d", "user_code": "AB-12", "verification_uri": "https://x.example"}
    replies = [grant | {"interval": 1}, {"access_token": "new"}]
    with serve([Response(json=reply) for reply in replies]) as server:
        url = repr(server.url)
        swap = f'CLIENT-ID", token_file="t.json", device_url={url}, token_url={url})'
        run(page({'CLIENT-ID")': swap}, then="assert oauth() == 'new'"))
    assert len(server.requests) == 2


def test_small_models(page):
    script = [plan(step("stock", product="lamps")), ending("12")]
    with model_server(script, parameters=1_700_000_000) as server:
        run(page(), OLLAMA_HOST=server.url)
    assert "anyOf" in server.bodies[0]["format"]


@pytest.mark.interop
def test_tracing(page):
    with serve(OK) as collector:
        run(page({"http://localhost:4318": collector.url}), program=_installed("otel/bin/python"))
    assert "execute_tool stock" in [span.name for span in spans_in(collector.requests)]


@pytest.mark.interop
def test_memory(page):
    swaps = {
        'postgresql://app@db/app")))': f'{databases.postgres().database().url}"))).remember("A")',
        'rediss://app:password@cache:6380/0"))': f'{databases.redis().database()}")).remember("A")',
        'http://chroma:8000"))': f'{databases.chroma().url}")).remember("A")',
    }
    run(page(swaps), PYTHONPATH=with_drivers())


@pytest.mark.interop
def test_journal(page):
    swaps = {
        "postgresql://app@db/app": databases.postgres().database().url,
        "rediss://app:password@cache:6380/0": databases.redis().database(),
    }
    run(page(swaps), PYTHONPATH=with_drivers())


@pytest.mark.interop
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to handle")
def test_serving(page, tmp_path, monkeypatch):
    shutil.copy(CERTS / "server.pem", tmp_path / "fullchain.pem")
    shutil.copy(CERTS / "test-only.key", tmp_path / "key.pem")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", CA_FILE)
    port = free_port()
    swaps = {'host="0.0.0.0", port=8443': f"port={port}", "api.example.com": "127.0.0.1"}
    command = [sdk_python("new"), pages.__file__, page(swaps)]
    with listening(command, port, PYTHONPATH=str(ROOT), ANN_TOKEN="a-token") as process:
        server = MCPServerHTTP(f"https://127.0.0.1:{port}/mcp", token="a-token")
        assert server.call_tool("whoami").text == "ann"
        process.terminate()  # `serve` returns, and the page goes on.
        assert process.wait(60) == 0
