"""The scripted peer behind each transport."""

import contextlib
import itertools
import json
import os
import queue
import sys
import threading
from pathlib import Path

import pytest

from crewai_py import Agent
from crewai_py.mcp import MCPServerStdio
from crewai_py.testing import MockLLM
from tests.mcp_client import peer
from tests.support.server import Response, eventually, serve

both_eras = pytest.mark.parametrize("era", ["modern", "legacy"])
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals")
STREAM = {"content-type": "text/event-stream"}


class Children:
    """Declares stdio servers, and knows what their processes have received."""

    def __init__(self, folder):
        self.log = folder / "peer.log"
        self.log.touch()

    def arguments(self, **script):
        return ["-I", "-S", peer.__file__, json.dumps({"log": str(self.log), **script})]

    def server(self, script=None, **options):
        return MCPServerStdio(sys.executable, self.arguments(**script or {}), **options)

    def entries(self):
        return [json.loads(line) for line in self.log.read_text(encoding="utf-8").split("\n")[:-1]]

    def methods(self):
        return [entry["method"] for entry in self.entries() if "method" in entry]

    def started(self):
        return [entry["pid"] for entry in self.entries() if "pid" in entry]

    def alive(self):
        return [pid for pid in self.started() if is_alive(pid)]

    def await_call(self, count=1):
        assert eventually(lambda: self.methods().count("tools/call") >= count, 20)


def is_alive(pid):
    if os.name == "nt":
        import subprocess

        listed = subprocess.run(["tasklist", "/FI", f"PID eq {pid}"], capture_output=True)
        return f" {pid} ".encode() in listed.stdout
    try:
        os.kill(pid, 0)
        # Where nothing adopts orphans, as in a container, one that was killed stays a zombie.
        return sys.platform != "linux" or ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def agent_of(servers, *replies, **options):
    return Agent("Clerk", llm=MockLLM(list(replies), native_tools=True), mcps=servers, **options)


def event(message):
    return f"event: message\r\ndata: {json.dumps(message)}\r\n\r\n"


class Web:
    """Streamable HTTP. `on_call` may answer a tool call in the peer's place."""

    def __init__(self, on_call=None, **script):
        self.peer, self.on_call = peer.Peer(**script), on_call
        self.sessions, self._numbers = set(), itertools.count(1)

    def __call__(self, request):
        session = request.headers.get("mcp-session-id")
        if request.method != "POST":
            self.sessions.discard(session if request.method == "DELETE" else None)
            return Response(200 if request.method == "DELETE" else 405)
        method, headers = request.json.get("method"), {}
        if self.peer.era == "legacy" and method == "initialize":
            headers["mcp-session-id"] = f"s{next(self._numbers)}"
            self.sessions.add(headers["mcp-session-id"])
        elif self.peer.era == "legacy" and session not in self.sessions:
            error = {"code": -32000, "message": "No valid session"}
            return Response(404 if session else 400, {"jsonrpc": "2.0", "id": None, "error": error})
        if not (method and "id" in request.json):
            return Response(202)
        if method == "tools/call" and self.on_call and (response := self.on_call(request)):
            return response
        said = []
        reply = self.peer.answer(request.json, said.append)
        if said:
            return Response(chunks=[": hello\n\n", *map(event, [*said, reply])], headers=STREAM)
        return Response(json=reply, headers=headers)


class OldWeb:
    """HTTP+SSE."""

    def __init__(self, endpoint="/inbox?id=1"):
        self.peer, self.endpoint = peer.Peer("legacy"), endpoint
        self.outbox = queue.SimpleQueue()

    def __call__(self, request):
        if request.method == "GET":
            self.outbox = queue.SimpleQueue()
            first = [f"event: endpoint\ndata: {self.endpoint}\n\n"]
            events = map(event, iter(self.outbox.get, None))
            return Response(chunks=itertools.chain(first, events), headers=STREAM)
        if request.path != "/inbox":
            return Response(405)
        if "id" in request.json and "method" in request.json:
            say = self.outbox.put
            answer = lambda: say(self.peer.answer(request.json, say))  # noqa: E731
            threading.Thread(target=answer, daemon=True).start()
        return Response(202, body="Accepted")


@contextlib.contextmanager
def old_web(**options):
    web = OldWeb(**options)
    with serve(web) as server:
        try:
            yield web, server
        finally:
            web.outbox.put(None)


def posted(server):
    return [request.json.get("method") for request in server.requests if request.method == "POST"]
