"""Things to serve, and a bare client."""

import asyncio
import json
import threading
import urllib.error
import urllib.request
import uuid

from crewai_py import Agent, Crew, Flow, Task
from crewai_py.flow import listen, start
from crewai_py.testing import MockLLM

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Order(Flow):
    """Prices an order."""

    @start()
    def count(self):
        self.state["units"] = self.ask("How many?", int)

    @listen(count)
    def price(self):
        return {"of": self.state["message"], "total": 12 * self.state["units"]}


def poets(**options):
    """Its model hangs on the topic "forever", and `crew.hung` and `crew.freed` say when."""
    hung, freed = threading.Event(), threading.Event()

    async def reply(request):
        if "forever" in request.text:
            hung.set()
            try:
                await asyncio.Event().wait()
            finally:
                freed.set()
        if "secret" in request.text:
            raise RuntimeError("/srv/secret/path")
        return f"Ode: {request.messages[-1].content}"

    task = Task("Write on {topic}", name="write")
    crew = Crew([Agent("Poet", llm=MockLLM(reply))], [task], name="Poets", **options)
    crew.hung, crew.freed = hung, freed
    return crew


def post(url, body, **headers):
    headers = {"content-type": "application/json", "a2a-version": "1.0"} | headers
    try:
        with _DIRECT.open(urllib.request.Request(url, body, headers), timeout=20) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def rpc(url, method, params, token=None, version="1.0"):
    """The result; the error's code; or for a stream, the list of results."""
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()
    login = {"authorization": f"Bearer {token}"} if token else {}
    _, text = post(url, body, **login, **{"a2a-version": version})
    if text.startswith("data:"):
        return [json.loads(line[5:])["result"] for line in text.split("\n") if line[:5] == "data:"]
    reply = json.loads(text)
    return reply["result"] if "result" in reply else reply["error"]["code"]


def saying(*parts, **fields):
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    return {
        "message": {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": parts} | fields
    }
