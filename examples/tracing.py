"""A crew's run as an OpenTelemetry trace.

Set OTEL_EXPORTER_OTLP_ENDPOINT to send it to your collector. Without that, a stand-in on this
machine prints what it gets. Set MODEL to use a real model.
"""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from crewai_py import Agent, Crew, Task, tool
from crewai_py.observe import OTLPExporter
from crewai_py.testing import MockLLM, ToolCall


class PrintingCollector(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        for span in request["resourceSpans"][0]["scopeSpans"][0]["spans"]:
            print(f"{span['spanId']} in {span.get('parentSpanId', '-'):16} {span['name']}")
        self.send_response_only(200)
        self.end_headers()


@tool
def stock(product: str) -> int:
    """Units of a product in stock."""
    return 12


if os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT"):
    exporter = OTLPExporter(service_name="shop")
else:
    collector = HTTPServer(("127.0.0.1", 0), PrintingCollector)
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    exporter = OTLPExporter(f"http://127.0.0.1:{collector.server_port}", protocol="http/json")

llm = os.environ.get("MODEL") or MockLLM([ToolCall("stock", {"product": "lamps"}), "12 lamps."])
clerk = Agent("Clerk", "Answer stock questions", llm=llm, tools=[stock])
crew = Crew([clerk], [Task("How many lamps are left?")], name="shop", on_event=exporter)
answer = crew.kickoff()
delivered = exporter.flush()
print(answer, "The trace was delivered." if delivered else "The trace was not delivered.")
