"""Schemas and results as servers that were not written in Python or TypeScript send them."""

import base64
import json
import random

import pytest

from crewai_py.mcp import MCPServerHTTP
from crewai_py.schema import validate
from crewai_py.testing import ToolCall
from tests.mcp_client.scripted import Web, agent_of
from tests.support.server import serve

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"pixels" * 50).decode()
IMAGE = {"type": "image", "data": PNG, "mimeType": "image/png"}


def text(said):
    return {"type": "text", "text": said}


def offered(schemas):
    tools = [{"name": f"t{n}", "inputSchema": each} for n, each in enumerate(schemas)]
    with serve(Web(results={"tools/list": {"tools": tools}})) as web:
        listed = MCPServerHTTP(web.url).list_tools()
    assert [tool.flaw for tool in listed] == [""] * len(schemas)
    return [tool.spec.parameters for tool in listed]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"properties": [], "required": []}, {"properties": {}, "required": []}),
        ({"type": "array", "items": [], "$defs": []}, {"type": "array", "items": {}, "$defs": {}}),
        ({"properties": {"any": [], "b": None}}, {"properties": {"any": {}, "b": {}}}),
        ({"required": {"0": "a", "2": "b"}}, {"required": ["a", "b"]}),
        ({"required": {}, "enum": {}, "anyOf": []}, {"required": []}),
        ({"required": None, "items": None, "description": None, "type": ""}, {}),
        ({"default": None, "const": None}, {"default": None, "const": None}),
        ({"required": ["a", "a"]}, {"required": ["a"]}),
        (
            {"properties": {"a": {**TEXT, "required": True}, "b": {"required": False}}},
            {"properties": {"a": TEXT, "b": {}}, "required": ["a"]},
        ),
        ({"anyOf": [{"type": "STRING"}, "int", {"type": "mixed"}]}, {"anyOf": [TEXT, WHOLE, {}]}),
        ({"maxItems": "3", "title": "3"}, {"maxItems": 3, "title": "3"}),
        (
            {**TEXT, "nullable": True, "enum": ["a"]},
            {"type": ["string", "null"], "enum": ["a", None]},
        ),
    ],
)
def test_a_slip_in_a_schema_is_mended_at_any_depth(written, meant):
    [schema] = offered([{"properties": {"required": {"additionalProperties": written}}}])
    assert schema["properties"] == {"required": {"additionalProperties": meant}}


@pytest.mark.slow
def test_a_valid_schema_is_left_as_it_is():
    draw = random.Random(1)

    def schema(depth):
        if not depth:
            return draw.choice([TEXT, {}, True, {"enum": [None, [], {}]}, {"default": []}])
        names = draw.sample(["type", "required", "properties", "items", "default", "0"], 2)
        return draw.choice(
            [
                {"type": "object", "properties": {name: schema(depth - 1) for name in names}},
                {"type": ["array", "null"], "items": schema(depth - 1), "minItems": 0},
                {"oneOf": [schema(depth - 1), schema(0)], "required": names, "x-own": []},
            ]
        )

    schemas = [{"type": "object", "properties": {"a": schema(3)}} for _ in range(100)]
    assert offered(schemas) == schemas


def test_a_php_server_is_used_and_its_results_are_checked():
    schema = {"type": "object", "properties": [], "required": None}
    note = {"properties": {"note": {**TEXT, "nullable": True}}}
    tool = {"name": "version", "inputSchema": schema, "outputSchema": note}
    answer = {"content": [text("4.2")], "structuredContent": {"note": None}}
    results = {"tools/call": answer, "ping": [], "prompts/list": {"prompts": None}}
    with serve(Web(era="legacy", tools=[tool], results=results)) as web:
        server = MCPServerHTTP(web.url, tool_filter=["version"])
        agent = agent_of([server], ToolCall("version", {}), "4.2")
        result = agent.kickoff("Which version?")
        server.ping()
        assert server.list_prompts() == []
    assert (result.tool_traces[0].output, result.warnings) == ('4.2\n{"note": null}', [])
    assert validate({}, agent.llm.requests[0].tools[0].parameters) == []


@pytest.fixture(scope="module")
def server():
    with serve(Web()) as web, MCPServerHTTP(web.url) as server:
        yield server


@pytest.mark.parametrize(
    ("content", "value", "shown"),
    [
        ([text("Found 2.")], {"shops": ["A", "B"]}, 'Found 2.\n{"shops": ["A", "B"]}'),
        (
            [text("Leeds")],
            {"shop": "Leeds", "open": False},
            'Leeds\n{"shop": "Leeds", "open": false}',
        ),
        ([text('{"b":1,\n"a":2}')], {"a": 2, "b": 1}, '{"b":1,\n"a":2}'),
        ([text("12")], {"result": 12}, "12"),
        ([text("a"), text("b")], {"result": ["a", "b"]}, "a\nb"),
        ([text("None found.")], {"result": []}, 'None found.\n{"result": []}'),
        ([text("Done.")], [], "Done."),
        ([IMAGE], {"content": [IMAGE]}, "[Image: image/png]"),
        ([IMAGE], {"png": PNG, "dpi": 72}, '[Image: image/png]\n{"png": "[As above]", "dpi": 72}'),
    ],
)
def test_the_model_sees_the_structured_result_once(server, content, value, shown):
    result = server.call_tool("reply", {"content": content, "structuredContent": value})
    assert (result.text, result.value) == (shown, value)


@pytest.mark.parametrize("kind", ["text/csv; charset=utf-8", "application/geo+json"])
def test_text_that_is_sent_as_a_blob_is_shown(server, kind):
    blob = base64.b64encode("Größe,7".encode()).decode()
    resource = {"uri": "a://a", "mimeType": kind, "text": "", "blob": blob}
    content = [{"type": "resource", "resource": resource}]
    assert server.call_tool("reply", {"content": content}).text == "Größe,7"


def test_an_agent_can_follow_a_link():
    link = {"content": [{"type": "resource_link", "uri": "shop://hours", "title": "Hours"}]}
    contents = [{"uri": "shop://hours", "text": "9 to 5"}]
    with serve(Web(results={"resources/read": {"contents": contents}})) as web:
        server = MCPServerHTTP(web.url)
        calls = ToolCall("reply", link), ToolCall("read_resource", {"uri": "shop://hours"})
        agent = agent_of([server], *calls, "9 to 5", tools=[server.read_resource])
        linked, read = agent.kickoff("When?").tool_traces
    assert (linked.output, json.loads(read.output)) == ("[Resource: shop://hours, Hours]", contents)
