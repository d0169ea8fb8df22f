"""The bodies of requests and replies. They check what comes in, and they are the OpenAPI's."""

from __future__ import annotations

import json
import re
from typing import Any

from crewai_py._util.json import Json
from crewai_py.net.jsonrpc import RPCError, parse_json
from crewai_py.schema import validate
from crewai_py.server.ledger import Refused
from crewai_py.server.sessions import STATUSES

TOOLS = ("JSONTool", "RegexTool")
PROCESSES = ("sequential", "hierarchical", "consensual", "graph", "reflective", "state_machine")

_ABOUT_A_KEY = re.compile(r"^(\S*api_key): .*", re.DOTALL)
_HIDDEN = r"\1: expected text of up to 512 characters"


def _text(length: int | None = None, about: str = "", **more: Any) -> Json:
    bounds = {"maxLength": length} if length else {}
    return {"type": "string", **bounds, **({"description": about} if about else {}), **more}


def _list(items: Json, length: int | None = None) -> Json:
    return {"type": "array", "items": items, **({"maxItems": length} if length else {})}


def _object(required: str = "", /, **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": required.split()}


def _closed(schema: Json) -> Json:
    return schema | {"additionalProperties": False}


_ANY: Json = {}
_TIME = _text(format="date-time")
_ITERATIONS = {"type": "integer", "minimum": 0, "maximum": 1000, "description": "0 means 25."}
_TOOLS = _list({"enum": list(TOOLS)}, 32)
_EVERY_KICKOFF = {
    "session_id": _text(128, "With no slash. By default a random one."),
    "webhook_url": _text(2048, "Told when the session pauses or ends."),
}
_AGENT = _object(
    "role",
    role=_text(256, pattern=r"\S"),
    goal=_text(2000),
    backstory=_text(4000),
    model=_text(128),
    api_key=_text(512, "For `model`. It is never stored or logged.", writeOnly=True),
    system_prompt=_text(4000),
    max_iterations=_ITERATIONS,
)
_TASK = _object(
    "description",
    description=_text(20000, pattern=r"\S"),
    expected_output=_text(20000),
    agent_role=_text(256, "It may be left out if there is one agent."),
    tools=_TOOLS,
)
FLAT = {
    "agent_role": _text(256),
    "agent_goal": _text(2000),
    "agent_backstory": _text(4000),
    "agent_model": _text(128),
    "agent_system_prompt": _text(4000),
    "task_description": _text(20000),
    "task_expected_output": _text(20000),
    "task_tools": _TOOLS,
}
_PENDING = _object(
    "id kind",
    id=_text(),
    kind={"enum": ["approval", "in_doubt", "review", "question"]},
    tool=_text(),
    arguments={"type": "object"},
    text=_text(about="The answer to review, or the question."),
    schema={"type": "object", "description": "What edited `arguments` or a `result` must match."},
    problem=_text(about="Why the last decision could not be used."),
    task=_text(),
    agent=_text(),
    expires_at=_TIME,
    can_decide={
        "type": "boolean",
        "description": "If false, it is a reviewer's, and its `arguments` and `text` are withheld.",
    },
)
_VERDICT = {
    "approve": {"type": "boolean"},
    "feedback": _text(20000, "With a denial: what the model is told."),
    "arguments": {"type": "object", "description": "Run the tool with these instead."},
    "result": {"description": "A question's answer, an edited answer, or a call's result."},
}
_HISTORY = {
    "decisions": _list(
        _object(
            "id kind decision time",
            **_PENDING["properties"],
            decision=_object("approve", **_VERDICT, by=_text()),
            time=_TIME,
        )
    ),
    "rejections": _list(
        _object(
            "guardrail task time",
            guardrail=_text(),
            task=_text(),
            feedback=_text(about="Not for a tenant."),
            time=_TIME,
        )
    ),
    "warnings": _list(_object("text cause", text=_text(), cause=_text()))
    | {"description": "What the run went on from, such as a tool's crash. Not for a tenant."},
}
_SUMMARY = _object(
    "session_id status started_at",
    session_id=_text(),
    status={"enum": list(STATUSES)},
    run_id=_text(about="Of its run, in the journal and in the server's log."),
    crew=_text(about="Empty for a crew that the request defined."),
    title=_text(),
    started_at=_TIME,
    finished_at=_TIME,
    stalled=_text(about="Why a running session is held up. Not in a list of sessions."),
)
_PARTIAL = _object(
    tasks=_list(_object(name=_text(), agent=_text(), status=_text(), raw=_text())),
    usage={"type": "object", "additionalProperties": {"type": ["number", "null"]}},
)
_OUTPUT = _object(
    value={"description": "The typed result, as JSON."},
    **_PARTIAL["properties"],
    facts=_list(_ANY),
    warnings=_list(_text()),
)
_DETAILS = {
    "inputs": {"type": "object"},
    "definition": {"type": "object", "description": "Of a crew that the request defined."},
    "pending": _list(_PENDING),
    "result": _text(),
    "output": _OUTPUT,
    "error": _text(),
    "cause": _text(about="The whole error that failed or stalled it. Not for a tenant."),
    "partial": _PARTIAL | {"description": "What a failed or cancelled run had done."},
}
_REVIEW = _object(
    "id owner session_id status pending",
    id=_text(about="For the routes under /reviews."),
    owner=_text(about="The tenant who asks."),
    **_SUMMARY["properties"],
    pending=_list(_PENDING),
)
_NEXT = {"type": ["string", "null"]}

SCHEMAS: dict[str, Json] = {
    "Kickoff": _object(
        **_EVERY_KICKOFF,
        max_iterations=_ITERATIONS,
        crew_process={"enum": ["", *PROCESSES, "state-machine"]},
        **FLAT,
        agents=_list(_AGENT, 10),
        tasks=_list(_TASK, 32),
    )
    | {"description": "Either `agent_role` and `task_description`, or `agents` and `tasks`."},
    "NamedKickoff": _closed(_object(**_EVERY_KICKOFF, inputs={"type": "object"})),
    "Decision": _closed(_object("approve", **_VERDICT)),
    "Accepted": _object("message session_id", message=_text(), session_id=_text()),
    "Replay": _object(
        "message session_id status idempotent_replay",
        message=_text(),
        session_id=_text(),
        status={"enum": list(STATUSES)},
        idempotent_replay={"const": True},
    ),
    "Session": _SUMMARY | {"properties": _SUMMARY["properties"] | _DETAILS},
    "Sessions": _object("sessions next", sessions=_list(_SUMMARY), next=_NEXT),
    "Decisions": _object("decisions rejections", **_HISTORY),
    "Review": _REVIEW | {"properties": _REVIEW["properties"] | _DETAILS | _HISTORY},
    "Reviews": _object("reviews next", reviews=_list(_REVIEW), next=_NEXT),
    "Caller": _object(
        "name role", name={"type": ["string", "null"]}, role={"enum": ["tenant", "reviewer"]}
    ),
    "Crews": _object(
        "crews",
        crews=_list(
            _object(
                "name kind description inputs",
                name=_text(),
                kind={"enum": ["crew", "flow", "agent"]},
                description=_text(),
                inputs={"type": "object", "description": "A JSON Schema."},
            )
        ),
    ),
    "Health": _object("status version time", status={"const": "ok"}, version=_text(), time=_TIME),
    "Frame": _object(
        "type timestamp session_id",
        type=_text(),
        timestamp=_TIME,
        session_id=_text(),
        source=_text(),
        payload={"type": "object"},
        error=_text(),
    ),
    "Webhook": _object(
        "event session_id status timestamp delivery_id",
        event={"enum": ["kickoff.completed", "kickoff.failed", "kickoff.paused"]},
        session_id=_text(),
        status={"enum": list(STATUSES)},
        owner={"type": ["string", "null"]},
        result=_text(),
        error=_text(),
        timestamp={"type": "integer", "description": "Seconds since 1970, as in the header."},
        delivery_id=_text(about="The same in every attempt."),
    ),
    "Error": _object("error", error=_text(), message=_text(), session_id=_text(), status=_text()),
}


def parsed(body: bytes, name: str) -> Json:
    """The fields that the schema `name` knows, checked. No problem quotes an `api_key`."""
    try:
        given = parse_json(body or b"{}")
        json.dumps(given, allow_nan=False)  # 1e999 is JSON, but cannot be stored.
    except (RPCError, ValueError):
        raise Refused("The body is not valid JSON in UTF-8, or is nested too deep.") from None
    if not isinstance(given, dict):
        raise Refused("The body must be a JSON object.")
    known: Json = _known(given, SCHEMAS[name])
    if problems := validate(known, SCHEMAS[name]):
        raise Refused("; ".join(_ABOUT_A_KEY.sub(_HIDDEN, each) for each in problems[:10]))
    return known


def _known(value: Any, schema: Json) -> Any:
    """As Go reads JSON: null is the same as absent, and an open object ignores other fields."""
    if isinstance(value, list) and "items" in schema:
        return [_known(each, schema["items"]) for each in value[: schema["maxItems"] + 1]]
    if not (isinstance(value, dict) and "properties" in schema):
        return value
    fields, closed = schema["properties"], "additionalProperties" in schema
    kept = (name for name in value if value[name] is not None and (closed or name in fields))
    return {name: _known(value[name], fields.get(name, _ANY)) for name in kept}
