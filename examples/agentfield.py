"""One AgentField node's crew finds and calls another's skill. Set MODEL to use a real model.

Set AGENTFIELD_SERVER to use a control plane on this machine. Without it, a stand-in does.
"""

import contextlib
import http.client
import http.server
import json
import os
import threading

from crewai_py import Agent, Crew, Task
from crewai_py.integrations.agentfield import AgentFieldClient, AgentFieldNode
from crewai_py.llm import ToolCall
from crewai_py.testing import MockLLM


def main(server):
    depot = AgentFieldNode("depot", server)

    @depot.skill(tags=["stock"])
    def stock(product: str) -> int:
        """Units of a product in stock."""
        return {"lamps": 12}.get(product, 0)

    script = [ToolCall("depot__stock", {"product": "lamps"}), "We have 12 lamps."]
    shop = AgentFieldNode("shop", server)
    llm = os.environ.get("MODEL") or MockLLM(script)
    clerk = Agent("Clerk", llm=llm, mcps=[shop.tools(tags=["stock"])])
    shop.reasoner(Crew(tasks=[Task("{question}", agent=clerk)], name="answer", verbose=True))

    with depot.serving(), shop.serving():
        client = AgentFieldClient(server)
        print([each.target for each in client.discover()])
        print(client.call("shop.answer", question="How many lamps are left?"))


class StandIn(http.server.BaseHTTPRequestHandler):
    """As little of a control plane as this example needs."""

    def do_GET(self):
        if "/discovery/" not in self.path:
            return self.reply(self.server.executions[int(self.path.rpartition("/")[2])])
        nodes = [
            each for each in self.server.nodes.values() if each["skills"] or "tags" not in self.path
        ]
        return self.reply({"capabilities": [each | {"agent_id": each["id"]} for each in nodes]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path.endswith("/register"):
            self.server.nodes[body["id"]] = body
        elif "/execute/" in self.path:
            self.server.executions.append(self.execute(self.path.rpartition("/")[2], body["input"]))
        self.reply({"execution_id": str(len(self.server.executions) - 1)})

    def execute(self, target, inputs):
        node_id, name = target.split(".")
        node = self.server.nodes[node_id]
        path = f"/{'skills' if node['skills'] else 'reasoners'}/{name}"
        address = node["base_url"].removeprefix("http://")
        with contextlib.closing(http.client.HTTPConnection(address)) as to_node:
            to_node.request("POST", path, json.dumps(inputs), {"content-type": "application/json"})
            reply = to_node.getresponse()
            if reply.status != 200:
                return {"status": "failed", "error": reply.read().decode()}
            return {"status": "succeeded", "result": json.load(reply)}

    def reply(self, value):
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


if server := os.environ.get("AGENTFIELD_SERVER"):
    main(server)
else:
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as plane:
        plane.nodes, plane.executions = {}, []
        threading.Thread(target=plane.serve_forever, daemon=True).start()
        main(f"http://127.0.0.1:{plane.server_port}")
        plane.shutdown()
