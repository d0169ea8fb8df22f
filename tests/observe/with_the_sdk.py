"""Run by test_interop.py with the interpreter that has the official packages."""

import asyncio
import base64
import json
import logging
import sys

from google.protobuf.json_format import MessageToDict, ParseDict
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from crewai_py import Agent, Crew, Limits, Task, Usage, tool
from crewai_py.llm import Reply, ToolCall
from crewai_py.observe import OTelBridge, OTLPExporter, continue_trace, trace_headers
from crewai_py.testing import MockLLM
from tests.support.server import Response, serve

CALLER = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "shop=1"}
provider, memory = TracerProvider(), InMemorySpanExporter()
provider.add_span_processor(SimpleSpanProcessor(memory))
tracer = provider.get_tracer("app")
sent = []


@tool
def query() -> str:
    """Open a span, as an instrumented library would."""
    sent.append(trace_headers())
    with tracer.start_as_current_span("SELECT"):
        raise KeyError("é \ud83d \0")


def crew(listener):
    calls = [ToolCall("query"), ToolCall("unknown")]
    replies = [Reply("", calls, usage=Usage(2**40, 0)), Reply("Done.", usage=Usage(3, 4))]
    agent = Agent("Clerk", llm=MockLLM(replies, native_tools=True), tools=[query])
    limits = Limits(prices={"mock": (1.5, 2.5)})
    return Crew([agent], [Task("Do it.")], name="shop", limits=limits, on_event=listener)


def from_json(body):
    def with_base64_ids(fields):
        for key in fields.keys() & {"traceId", "spanId", "parentSpanId"}:
            fields[key] = base64.b64encode(bytes.fromhex(fields[key])).decode()
        return fields

    return ParseDict(json.loads(body, object_hook=with_base64_ids), ExportTraceServiceRequest())


def encodings():
    """The 415 has the same spans sent in both."""
    partial = ExportTraceServiceResponse(
        partial_success={"rejected_spans": 2, "error_message": "x"}
    )
    with serve([Response(415), Response(body=partial.SerializeToString())]) as server:
        exporter = OTLPExporter(server.url, capture_content=True)
        with continue_trace(CALLER):
            crew(exporter).kickoff()
        exporter.flush(60)
    as_json, as_protobuf = (request.body for request in server.requests)
    parsed = from_json(as_json), ExportTraceServiceRequest.FromString(as_protobuf)
    return {"requests": [MessageToDict(each) for each in parsed], "lost": exporter.lost}


def finished():
    spans = memory.get_finished_spans()
    memory.clear()
    names = {span.context.span_id: span.name for span in spans}
    return {
        span.name: {
            "parent": span.parent and names.get(span.parent.span_id, f"{span.parent.span_id:x}"),
            "traceparent": f"00-{span.context.trace_id:032x}-{span.context.span_id:016x}-01",
            "kind": span.kind.name,
            "status": span.status.status_code.name,
            "attributes": dict(span.attributes),
            "events": [event.name for event in span.events],
        }
        for span in spans
    }


def bridge():
    async def handle():
        with tracer.start_as_current_span("request") as request:
            await crew(OTelBridge(tracer)).kickoff_async()
            assert trace.get_current_span() is request

    assert crew(OTelBridge()).kickoff().raw == "Done."  # No global provider is set up.
    assert (list(finished()), sent.pop()) == (["SELECT"], {})
    with tracer.start_as_current_span("request"):
        crew(OTelBridge(tracer)).kickoff()
    found = {"blocking": finished()}
    asyncio.run(handle())
    found["async"] = finished()
    with continue_trace(CALLER):
        crew(OTelBridge(tracer)).kickoff()
    found |= {"called": finished(), "sent": sent[-1]}
    asyncio.run(handle_with_broken_tracer())
    return found | {"broken": finished()}


class Broken:
    """It fails to start one kind of span, and to complete another."""

    def start_span(self, name, **options):
        assert not name.startswith("chat")
        span = tracer.start_span(name, **options)
        if name.startswith("invoke_agent"):
            span.add_event = None
        return span


async def handle_with_broken_tracer():
    assert (await crew(OTelBridge(Broken())).kickoff_async()).raw == "Done."
    assert trace.get_current_span() is trace.INVALID_SPAN


logging.basicConfig(format="%(name)s: %(message)s")
print(json.dumps({"encodings": encodings, "bridge": bridge}[sys.argv[1]]()))
