"""The tools that the official conformance scenarios call by name, made with the public API."""

import base64
import time
from dataclasses import dataclass
from typing import Annotated, Literal

from crewai_py import Flow, ToolContext, ToolError, tool
from crewai_py.flow import listen, start
from crewai_py.mcp import MCPApp, MCPResult
from crewai_py.tools import ToolResult

PNG = b"\x89PNG\r\n\x1a\n"
IMAGE = {"type": "image", "data": base64.b64encode(PNG).decode(), "mimeType": "image/png"}
AUDIO = {"type": "audio", "data": "UklGRg==", "mimeType": "audio/wav"}
RESOURCE = {
    "type": "resource",
    "resource": {"uri": "test://a", "mimeType": "text/plain", "text": "A"},
}
SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"address": {"$anchor": "addressDef", "type": "object"}},
    "properties": {"address": {"$ref": "#/$defs/address"}},
    "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
    "if": {"required": ["phone"]},
    "then": {"required": ["address"]},
    "else": {"required": ["email"]},
    "additionalProperties": False,
}


def plain() -> str:
    return "Some text."


def picture() -> ToolResult:
    return ToolResult("", images=[PNG])


def blocks(*content):
    def give() -> MCPResult:
        return MCPResult("", content=content)

    return give


def failing():
    raise ToolError("It failed, as it should.")


def progressing(context: ToolContext):
    for done in (0, 50, 100):
        context.progress(done, 100)
        time.sleep(0.05)
    return "Done."


def routed(region: Annotated[str, {"x-mcp-header": "Region"}]):
    return region


@dataclass
class Confirmation:
    ok: bool


@dataclass
class Person:
    name: str


@dataclass
class Taste:
    color: str


@dataclass
class Account:
    username: str
    email: str


@dataclass
class Profile:
    name: str = "John Doe"
    age: int = 30
    score: float = 95.5
    status: Literal["active", "inactive", "pending"] = "active"
    verified: bool = True


def asking(kind):
    class Asking(Flow):
        caller_inputs = ("message",)

        @start()
        def once(self):
            return f"state-ok: {self.ask(self.state.get('message', 'Well?'), kind)}"

    return Asking


class Interview(Flow):
    @start()
    def who(self):
        return self.ask("Who are you?", Person).name

    @listen(who)
    def what(self, name):
        return f"{name} likes {self.ask('Which color?', Taste).color}."


def app_on(journal):
    things = {
        "test_simple_text": plain,
        "test_image_content": picture,
        "test_audio_content": blocks(AUDIO),
        "test_embedded_resource": blocks(RESOURCE),
        "test_multiple_content_types": blocks({"type": "text", "text": "A"}, IMAGE, RESOURCE),
        "test_error_handling": failing,
        "test_tool_with_progress": progressing,
        "test_logging_tool": plain,
        "test_elicitation": asking(Account),
        "test_elicitation_sep1034_defaults": asking(Profile),
        "test_streaming_elicitation": asking(Confirmation),
        "test_routed": routed,
        "json_schema_2020_12_tool": tool(lambda **given: "", name="schema", args_schema=SCHEMA),
        "test_input_required_result_elicitation": asking(Confirmation),
        "test_input_required_result_request_state": asking(Confirmation),
        "test_input_required_result_tampered_state": asking(Confirmation),
        "test_input_required_result_multi_round": Interview,
    }
    descriptions = dict.fromkeys(things, "For a conformance scenario.")
    return MCPApp(things, descriptions=descriptions, journal=journal, ask_caller=True)
