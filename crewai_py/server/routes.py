"""The API. Each route says what it takes and gives, and the OpenAPI document is made of that."""

from __future__ import annotations

import re
import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from crewai_py._util.json import Json
from crewai_py._util.text import excerpt
from crewai_py._util.threads import in_thread
from crewai_py.errors import RunNotFound
from crewai_py.journal.decisions import Decision
from crewai_py.journal.records import entry
from crewai_py.journal.store import Head, Store
from crewai_py.net.client import USER_AGENT
from crewai_py.observe import RunReport
from crewai_py.server import approvals, reviews, sessions, views
from crewai_py.server.access import Principal, Role
from crewai_py.server.catalog import Keys, definition_of
from crewai_py.server.frames import timestamp
from crewai_py.server.ledger import Ledger, Refused
from crewai_py.server.schemas import SCHEMAS
from crewai_py.server.sessions import STATUSES
from crewai_py.server.worker import Worker
from crewai_py.serving.asgi import EventStream, HttpReply, HttpRequest

PREFIX = "/api/v1"
_VERSION = USER_AGENT.partition("/")[2]
_MAX_KEY, _MAX_PAGE = 255, 200
_MAX_SEARCHED = 500  # Sessions in one request for all reviews, most of which may need no reviewer.

_TITLE = 100
_NOT_FOR_A_PATH = re.compile(r"[/\x00-\x1f\ud800-\udfff]|^\.\.?$")
_TRACE = ("traceparent", "tracestate")

T = TypeVar("T")


@dataclass(frozen=True)
class ApiCall:
    request: HttpRequest
    caller: Principal
    body: Json
    worker: Worker

    @property
    def owner(self) -> str | None:
        return self.caller.name

    @property
    def tenants_kinds(self) -> approvals.Kinds:
        return self.worker.service.tenants_kinds

    @property
    def ledger(self) -> Ledger:
        return self.worker.service.ledger

    @property
    def sees_all(self) -> bool:
        """Causes and reports: a reviewer does, and so does the developer under `insecure_dev`."""
        return self.caller.role == "reviewer" or self.caller.name is None

    def find(self, store: Store, id: str) -> Head:
        """The session that the caller knows by this id, if it may see that."""
        if self.caller.role == "reviewer":
            return reviews.find(store, self.caller.name or "", id)
        return sessions.find(store, self.owner, id)

    async def read(self, id: str, view: Callable[..., T], *args: Any) -> T:
        """`view(store, head, *args)` of that session."""
        return await self.ledger.read(lambda store: view(store, self.find(store, id), *args))

    async def session(self, id: str) -> HttpReply:
        return HttpReply.json(await self.read(id, views.session, self.tenants_kinds, self.sees_all))

    async def decide(self, id: str, kinds: approvals.Kinds, pending_id: str) -> None:
        decision = Decision(**self.body, by=self.caller.name or "")
        decided = await self.ledger.write(
            lambda store: approvals.decide(store, self.find(store, id), kinds, pending_id, decision)
        )
        await self.worker.resume(*decided)

    def page_size(self) -> int:
        return _number(self.request.query.get("limit") or "50", "limit", least=1, most=_MAX_PAGE)


Handler = Callable[..., Awaitable[HttpReply | EventStream]]
H = TypeVar("H", bound=Handler)


@dataclass(frozen=True)
class ApiRoute:
    method: str
    path: str
    handler: Handler
    gives: Mapping[int, str]
    """By status, the name of a schema; or for a refusal, what it means."""
    takes: str = ""
    options: tuple[str, ...] = ()
    """Its headers and query parameters."""
    roles: tuple[Role, ...] = ("tenant",)
    pattern: re.Pattern[str] = field(init=False)

    def __post_init__(self) -> None:
        pattern = re.compile(re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", PREFIX + self.path))
        object.__setattr__(self, "pattern", pattern)


ROUTES: list[ApiRoute] = []


def _route(method: str, path: str, gives: Mapping[int, str], **more: Any) -> Callable[[H], H]:
    def register(handler: H) -> H:
        ROUTES.append(ApiRoute(method, path, handler, gives, **more))
        return handler

    return register


_NO_SESSION = {404: "There is no such session, or it is another owner's."}
_NO_REVIEW = {404: "There is no such session, or it has never needed a reviewer."}
_KICKOFF = {
    200: "Replay",
    202: "Accepted",
    409: "The key's or the id's session is still running.",
    422: "The key was used for another request.",
}
_KICKOFF_OPTIONS = ("Idempotency-Key", "traceparent")
_DECIDED = {404: "There is no such request.", 409: "It was decided, or has expired."}
_ANYONE, _REVIEWERS = ("tenant", "reviewer"), ("reviewer",)


@_route("GET", "/me", {200: "Caller"}, roles=_ANYONE)
async def me(call: ApiCall) -> HttpReply:
    """Whose token this is, and whether it is a tenant's or a reviewer's."""
    return HttpReply.json({"name": call.caller.name, "role": call.caller.role})


@_route("GET", "/health", {200: "Health"}, roles=_ANYONE)
async def health(call: ApiCall) -> HttpReply:
    """Whether this worker is up."""
    return HttpReply.json({"status": "ok", "version": _VERSION, "time": timestamp()})


@_route("GET", "/crews", {200: "Crews"})
async def list_crews(call: ApiCall) -> HttpReply:
    """The registered crews and flows, with their inputs."""
    return HttpReply.json({"crews": call.worker.service.catalog.listing()})


@_route("POST", "/crews/kickoff", _KICKOFF, takes="Kickoff", options=_KICKOFF_OPTIONS)
async def kickoff(call: ApiCall) -> HttpReply:
    """Start a crew that the request defines, if the server allows such crews."""
    call.worker.service.catalog.expect_defined_crews()
    definition, keys = definition_of(call.body)
    call.worker.service.catalog.defined(definition, keys)
    return await _start(call, "", definition["tasks"][0]["description"], definition, keys)


@_route(
    "POST",
    "/crews/{name}/kickoff",
    _KICKOFF | {404: "There is no such crew."},
    takes="NamedKickoff",
    options=_KICKOFF_OPTIONS,
)
async def kickoff_named(call: ApiCall, name: str) -> HttpReply:
    """Start a registered crew or flow."""
    inputs = dict(call.worker.service.catalog.inputs_for(name, call.body.get("inputs", {})))
    title = ", ".join(str(value) for value in inputs.values() if type(value) in (str, int))
    return await _start(call, name, title, {"inputs": inputs}, {})


async def _start(call: ApiCall, crew: str, title: str, request: Json, keys: Keys) -> HttpReply:
    headers = call.request.headers
    if len(key := headers.get("idempotency-key", "")) > _MAX_KEY:
        raise Refused(f"The Idempotency-Key is over {_MAX_KEY} characters.")
    if url := call.body.get("webhook_url", ""):
        await call.worker.service.webhooks.check(url, call.owner)
    session_id = call.body.get("session_id") or f"sess_{secrets.token_hex(12)}"
    if _NOT_FOR_A_PATH.search(session_id):
        raise Refused("session_id must fit in a path: no slash or control character, not . or ..")
    about = {
        "session_id": session_id,
        "run_id": secrets.token_hex(12),
        "owner": call.owner,
        "crew": crew,
        "title": excerpt(title, _TITLE),
        "needs_key": bool(keys),
        "webhook_url": url,
        "trace": {name: headers[name][:512] for name in _TRACE if name in headers},
    }
    if replay := await call.worker.start(about, request, key, keys):
        return HttpReply.json(replay)
    return HttpReply.json({"message": "Crew execution started", "session_id": session_id}, 202)


@_route("GET", "/sessions", {200: "Sessions"}, options=("status", "limit", "before"))
async def list_sessions(call: ApiCall) -> HttpReply:
    """Your sessions, newest first."""
    query = call.request.query
    if (status := query.get("status", "")) not in ("", *sessions.STATUSES):
        raise Refused(f"status must be one of {', '.join(sessions.STATUSES)}.")
    before, limit = query.get("before", ""), call.page_size()
    return HttpReply.json(await call.ledger.read(views.page, call.owner, status, before, limit))


@_route("GET", "/sessions/{id}", {200: "Session", **_NO_SESSION})
async def get_session(call: ApiCall, id: str) -> HttpReply:
    """A session's status, with its open requests or its whole result."""
    return await call.session(id)


@_route("DELETE", "/sessions/{id}", {204: "", **_NO_SESSION, 409: "It has not ended."})
async def delete_session(call: ApiCall, id: str) -> HttpReply:
    """Erase a session that has ended, and its run."""
    await call.ledger.run("erase", sessions.delete, call.owner, id)
    return HttpReply(status=204)


@_route("POST", "/sessions/{id}/cancel", {200: "Session", **_NO_SESSION, 409: "It has ended."})
async def cancel_session(call: ApiCall, id: str) -> HttpReply:
    """End a session for good, whichever worker has it."""
    await call.worker.cancelled(*await call.ledger.write(sessions.cancel, call.owner, id))
    return await call.session(id)


@_route(
    "POST",
    "/sessions/{id}/approvals/{pending_id}",
    {200: "Session", **_DECIDED},
    takes="Decision",
)
async def decide(call: ApiCall, id: str, pending_id: str) -> HttpReply:
    """Answer a `pending` request that has `can_decide`. The run then goes on by itself."""
    await call.decide(id, call.tenants_kinds, pending_id)
    return await call.session(id)


@_route("GET", "/sessions/{id}/approvals", {200: "Decisions", **_NO_SESSION})
async def list_decisions(call: ApiCall, id: str) -> HttpReply:
    """Who decided what, and which guardrails sent an answer back."""
    return HttpReply.json(await call.read(id, approvals.history, call.tenants_kinds, call.sees_all))


@_route("GET", "/sessions/{id}/report", {200: "Report", **_NO_SESSION})
async def get_report(call: ApiCall, id: str) -> HttpReply:
    """The run's whole report, under `insecure_dev` alone. A tenant gets 403."""
    if not call.sees_all:
        raise Refused("A report holds prompts and errors, so it is for reviewers.", status=403)
    run_id = (await call.read(id, entry, 1))["run_id"]
    try:
        report = await in_thread(lambda: RunReport(call.ledger.journal, run_id))
    except RunNotFound:
        raise Refused("There is no report, since the run has not begun.", status=404) from None
    return HttpReply(report.html.encode(), media_type="text/html; charset=utf-8")


@_route("GET", "/stream/{id}", {200: "Frame", 204: "", **_NO_SESSION}, options=("Last-Event-ID",))
async def stream(call: ApiCall, id: str) -> HttpReply | EventStream:
    """A session's events from its start, until it ends. 204 if the last has been seen."""
    head, about = await call.read(id, lambda store, head: (head, entry(store, head, 1)))
    seen = _number(call.request.headers.get("last-event-id") or "0", "Last-Event-ID", least=0)
    if seen >= head.length and sessions.has_ended(head):
        return HttpReply(status=204)  # Only this stops a browser from connecting again.
    place = head.run_id, min(max(seen, sessions.FIRST_FRAME - 1), head.length)
    return EventStream(call.worker.streams.open(call.caller, about["session_id"], place))


@_route("GET", "/reviews", {200: "Reviews"}, options=("show", "limit", "before"), roles=_REVIEWERS)
async def list_reviews(call: ApiCall) -> HttpReply:
    """The sessions that need a reviewer, newest first. Your own are left out."""
    query, limit = call.request.query, call.page_size()
    if (which := query.get("show") or "waiting") not in reviews.LISTS:
        raise Refused(f"show must be one of {', '.join(reviews.LISTS)}.")
    before = _number(query["before"], "before", least=1) if query.get("before") else None
    found: list[Json] = []
    searched = 0
    while page := await call.ledger.read(reviews.listed, call.caller.name, which, before):
        for position, review in page:
            searched += 1
            if (review and len(found) == limit) or (which == "all" and searched > _MAX_SEARCHED):
                return HttpReply.json({"reviews": found, "next": str(position + 1)})
            if review:
                found.append(review)
        before = page[-1][0]
    return HttpReply.json({"reviews": found, "next": None})


@_route("GET", "/reviews/{id}", {200: "Review", **_NO_REVIEW}, roles=_REVIEWERS)
async def get_review(call: ApiCall, id: str) -> HttpReply:
    """A session in full, with its decisions and the cause of a failure. Its `run_id` serves too."""
    return HttpReply.json(await call.read(id, reviews.review))


@_route(
    "POST",
    "/reviews/{id}/approvals/{pending_id}",
    {200: "Review", **_DECIDED},
    takes="Decision",
    roles=_REVIEWERS,
)
async def decide_review(call: ApiCall, id: str, pending_id: str) -> HttpReply:
    """Decide on an approval, a review or a call in doubt. The run then goes on by itself."""
    await call.decide(id, approvals.REVIEWERS_KINDS, pending_id)
    return await get_review(call, id)


@_route("GET", "/reviews/{id}/report", {200: "Report", **_NO_REVIEW}, roles=_REVIEWERS)
async def get_review_report(call: ApiCall, id: str) -> HttpReply:
    """The run's whole report, with its prompts, replies, tool calls and errors."""
    return await get_report(call, id)


@_route(
    "GET",
    "/reviews/{id}/stream",
    {200: "Frame", 204: "", **_NO_REVIEW},
    options=("Last-Event-ID",),
    roles=_REVIEWERS,
)
async def stream_review(call: ApiCall, id: str) -> HttpReply | EventStream:
    """The session's events, as its tenant gets them."""
    return await stream(call, id)


def _number(text: str, name: str, *, least: int, most: int = 2**53) -> int:
    if not (re.fullmatch("[0-9]{1,16}", text) and least <= int(text) <= most):
        raise Refused(f"{name} must be a whole number from {least} to {most}.")
    return int(text)


# The OpenAPI document, made from the routes and the schemas that the app itself uses

_OPTIONS: dict[str, tuple[str, Json, str]] = {
    "Idempotency-Key": (
        "header",
        {"type": "string", "maxLength": _MAX_KEY},
        "For 24 hours, a repeat of the request starts nothing.",
    ),
    "traceparent": ("header", {"type": "string"}, "The trace that the run's spans continue."),
    "Last-Event-ID": ("header", {"type": "string"}, "The id of the last frame that was received."),
    "status": ("query", {"enum": ["", *STATUSES]}, "Only sessions with this status."),
    "show": ("query", {"enum": ["", *reviews.LISTS]}, "By default those that are waiting."),
    "limit": ("query", {"type": "integer", "minimum": 1, "maximum": _MAX_PAGE}, "By default 50."),
    "before": ("query", {"type": "string"}, "The `next` of the page before."),
}
_EVERY_ROUTE = {
    400: "The request is not valid.",
    401: "The token is missing or not accepted.",
    403: "This token may not do that, or the request's Host or Origin is not allowed.",
    429: "Too many requests or running crews. See `Retry-After`.",
    503: "The journal is away, the server is stopping, or `api_provider_unconfigured`.",
}
_WITH_A_BODY = {408: "The body came too slowly.", 413: "The body is too large."}


def openapi_document(base_url: str) -> Json:
    paths: Json = {}
    for route in ROUTES:
        paths.setdefault(PREFIX + route.path, {})[route.method.lower()] = _operation(route)
    webhook = {
        "summary": "A session has paused or ended.",
        "description": "`X-Gocrew-Signature` is `sha256=` and the hex HMAC-SHA256 of the body.",
        "requestBody": _content("Webhook"),
        "responses": {"2XX": {"description": "Taken. After anything else, it is sent again."}},
    }
    schemes = {
        role: {"type": "http", "scheme": "bearer", "description": f"A {role}'s token or HS256 JWT."}
        for role in ("tenant", "reviewer")
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "crewai_py", "version": _VERSION, "summary": "Crews as a service."},
        "servers": [{"url": base_url}],
        "paths": paths,
        "webhooks": {"session": {"post": webhook}},
        "components": {"schemas": SCHEMAS, "securitySchemes": schemes},
    }


def _operation(route: ApiRoute) -> Json:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in route.pattern.groupindex
    ]
    for name in route.options:
        where, schema, about = _OPTIONS[name]
        parameters.append({"name": name, "in": where, "schema": schema, "description": about})
    gives = {**_EVERY_ROUTE, **(_WITH_A_BODY if route.takes else {}), **route.gives}
    return {
        "operationId": route.handler.__name__,
        "summary": route.handler.__doc__ or "",
        "security": [{role: []} for role in route.roles],
        "parameters": parameters,
        **({"requestBody": {"required": True, **_content(route.takes)}} if route.takes else {}),
        "responses": {str(status): _response(gives[status]) for status in sorted(gives)},
    }


def _response(what: str) -> Json:
    if what == "Frame":
        events = {"text/event-stream": {"schema": {"type": "string"}}}
        return {
            "description": "Each event has an `id`, and a `Frame` as `data`.",
            "content": events,
        }
    if what == "Report":
        return {
            "description": "One page.",
            "content": {"text/html": {"schema": {"type": "string"}}},
        }
    if not what:
        return {"description": "No content."}
    return {"description": what, **_content(what if what in SCHEMAS else "Error")}


def _content(name: str) -> Json:
    return {"content": {"application/json": {"schema": {"$ref": f"#/components/schemas/{name}"}}}}
