"""A bare client, so that the tests say exactly what is on the wire."""

import asyncio
import contextlib
import itertools
import json

from crewai_py.mcp import MCPApp
from crewai_py.net import SSEParser, request

PREFIX = "io.modelcontextprotocol/"
MODERN = "2026-07-28"
FORMS = {"elicitation": {}}


def meta(capabilities=None):
    return {f"{PREFIX}protocolVersion": MODERN, f"{PREFIX}clientCapabilities": capabilities or {}}


def rpc(method, id=None, **params):
    return {"jsonrpc": "2.0", "method": method, "params": params} | ({"id": id} if id else {})


def text(result):
    return "\n".join(block["text"] for block in result["content"] if block["type"] == "text")


def run_id(result):
    return result["_meta"]["crewai-py/runId"]


def accept(**content):
    return {"action": "accept", "content": content}


class Client:
    """`user` answers each form. Without one, the client declares that it shows none."""

    def __init__(self, url, era="modern", *, token=None, user=None):
        self.url, self.era, self.user = url, era, user
        self.capabilities = FORMS if user else {}
        self.headers = {
            "content-type": "application/json",
            "accept": "application/json, text/event-stream",
        } | ({"authorization": f"Bearer {token}"} if token else {})
        self.ids, self.notices, self.forms = itertools.count(1), [], []
        if era == "legacy":
            self.send("initialize", protocolVersion="2025-11-25", capabilities=self.capabilities)
            self.headers["mcp-session-id"] = self.response.headers["mcp-session-id"]
            self.headers["mcp-protocol-version"] = "2025-11-25"

    def send(self, method, headers=None, **params):
        routing = {}
        if self.era == "modern":
            params["_meta"] = meta(self.capabilities) | params.get("_meta", {})
            routing = {"mcp-protocol-version": MODERN, "mcp-method": method}
            routing |= {"mcp-name": params["name"]} if "name" in params else {}
        return self.post(rpc(method, next(self.ids), **params), routing | (headers or {}))

    def post(self, message, headers=None):
        return asyncio.run(self._post(message, headers or {}))

    def tools(self):
        return {tool["name"]: tool for tool in self.send("tools/list")["result"]["tools"]}

    def call(self, name, /, **arguments):
        params = {"name": name, "arguments": arguments, "_meta": {"progressToken": "p"}}
        result = self.send("tools/call", **params)["result"]
        while result.get("resultType") == "input_required":
            answers = {key: self._fill(each) for key, each in result["inputRequests"].items()}
            again = {"inputResponses": answers, "requestState": result["requestState"]}
            result = self.send("tools/call", **params, **again)["result"]
        return result

    def _fill(self, asked):
        assert asked["method"] == "elicitation/create"
        self.forms.append(asked["params"])
        return self.user(asked["params"])

    async def _post(self, message, headers):
        body = message if isinstance(message, bytes) else json.dumps(message).encode()
        options = {"headers": self.headers | headers, "body": body, "timeout": 10}
        async with request("POST", self.url, **options) as response:
            self.response, parser, answer = response, SSEParser(), None
            if response.media_type != "text/event-stream":
                return json.loads(await response.read() or "null")
            async for chunk in response:
                for each in (json.loads(event.data) for event in parser.feed(chunk)):
                    if "method" not in each:
                        answer = each
                    elif "id" in each:
                        reply = {"jsonrpc": "2.0", "id": each["id"], "result": self._fill(each)}
                        await self._post(reply, {})
                    else:
                        self.notices.append(each["params"])
            return answer


@contextlib.contextmanager
def client_of(things, era="modern", *, user=None, **options):
    with MCPApp(things, **options).serving() as url:
        yield Client(f"{url}/mcp", era, user=user)
