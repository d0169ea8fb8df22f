"""A collector on loopback that reads OTLP's JSON."""

import contextlib
import gzip
import json
from dataclasses import dataclass

from crewai_py import Usage
from crewai_py.llm import Reply, ToolCall
from crewai_py.observe import OTLPExporter
from tests.support.crews import crew_of, spied_tools
from tests.support.server import Response, serve

OK = Response(json={})


@dataclass
class Span:
    raw: dict

    def __post_init__(self):
        self.name, self.id, self.trace = (self.raw[key] for key in ("name", "spanId", "traceId"))
        self.parent = self.raw.get("parentSpanId")
        self.attributes = plain(self.raw["attributes"])
        self.failed = self.raw["status"].get("code") == 2
        self.events = [event["name"] for event in self.raw.get("events", ())]


def plain(pairs):
    def value(tagged):
        [(tag, held)] = tagged.items()
        if tag == "arrayValue":
            return [value(each) for each in held["values"]]
        return int(held) if tag == "intValue" else held

    return {pair["key"]: value(pair["value"]) for pair in pairs}


def spans_in(requests):
    def read(request):
        zipped = request.headers.get("content-encoding") == "gzip"
        return json.loads(gzip.decompress(request.body) if zipped else request.body)

    return [
        Span(span)
        for request in requests
        for resource in read(request)["resourceSpans"]
        for scope in resource["scopeSpans"]
        for span in scope["spans"]
    ]


def outline(spans, parent=None):
    """Each span's name, or its name and its children, in the order of their steps' keys."""
    children = [span for span in spans if span.parent == parent]
    children.sort(key=lambda span: (span.attributes.get("crewai_py.step", ""), span.name))
    return [
        (span.name, below) if (below := outline(spans, span.id)) else span.name for span in children
    ]


class Collected:
    def __init__(self, server, exporter):
        self.server, self.exporter = server, exporter

    def take(self):
        """The spans since the last call."""
        assert self.exporter.flush(60)
        spans, self.server.requests[:] = spans_in(self.server.requests), []
        assert len({span.id for span in spans}) == len(spans)
        return spans


@contextlib.contextmanager
def collecting(**options):
    with serve(OK) as server:
        collected = Collected(server, OTLPExporter(server.url, **options))
        yield collected
        collected.exporter.flush(60)


def searching_crew(**options):
    """Two model calls, of 100 + 7 and 120 + 9 tokens, around one tool call."""
    call = ToolCall("search", {"query": "secret bees"}, "call_7")
    replies = [
        Reply("", [call], "tool_calls", Usage(100, 7)),
        Reply("secret answer", usage=Usage(120, 9, cached_prompt_tokens=64)),
    ]
    return crew_of(replies, spied_tools()[0], name="hive", **options)


SEARCHING = (
    "invoke_workflow hive",
    [("invoke_agent Clerk", ["execute_tool search", "chat mock", "chat mock"])],
)


def named(spans, start):
    [span] = [each for each in spans if each.name.startswith(start)]
    return span


def input_tokens(spans):
    return sum(span.attributes.get("gen_ai.usage.input_tokens", 0) for span in spans)
