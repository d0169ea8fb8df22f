"""What the official conformance suite runs as the client. Its argument is the server's URL."""

import json
import os
import sys

from crewai_py.mcp import MCPServerHTTP

EXAMPLES = {"string": "a", "number": 2, "integer": 2, "boolean": True}

scenario = os.environ["MCP_CONFORMANCE_SCENARIO"]
context = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT") or "{}")


def calls(schemas):
    if "toolCalls" in context:
        return [(call["name"], call["arguments"]) for call in context["toolCalls"]]
    if scenario == "json-schema-2020-12-preservation":
        focal, echo = schemas
        return [(echo, {"schema": schemas[focal]})]
    if scenario == "json-schema-ref-no-deref":
        return []
    return [(name, example(schema)) for name, schema in schemas.items()]


def example(schema):
    return {key: EXAMPLES[schema["properties"][key]["type"]] for key in schema.get("required", ())}


with MCPServerHTTP(sys.argv[1]) as server:
    for name, arguments in calls({tool.name: tool.spec.parameters for tool in server.list_tools()}):
        print(server.call_tool(name, arguments))
    if scenario == "http-standard-headers":
        server.read_resource(server.list_resources()[0]["uri"])
        server.get_prompt(server.list_prompts()[0]["name"])
