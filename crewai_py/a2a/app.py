"""An agent, a crew or a flow as an A2A server: its card, its methods and its inputs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import shutil
import tempfile
import weakref
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from crewai_py._util.checks import expect, expect_count, expect_text, strict_keywords
from crewai_py._util.json import Json, digest
from crewai_py.a2a import wire
from crewai_py.a2a.tasks import OVER_A2A, Tasks, callers_kinds, context_of, ids_of
from crewai_py.engine.tools import listed
from crewai_py.errors import ConfigError
from crewai_py.journal.base import Journal
from crewai_py.journal.decisions import Decision, Pending, decided_as
from crewai_py.journal.records import Entry, RunInfo
from crewai_py.journal.sqlite import SQLiteJournal
from crewai_py.net.jsonrpc import (
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    Call,
    Failure,
    Result,
    RPCError,
    decode,
    encode,
    parse_json,
)
from crewai_py.run.approvals import from_words
from crewai_py.run.hints import Reviewer
from crewai_py.run.start import Inputs, OnEvent
from crewai_py.schema import validate
from crewai_py.serving.asgi import App, EventStream, HttpReply, HttpRequest
from crewai_py.serving.http import MAX_BODY_BYTES, HttpError
from crewai_py.serving.targets import FlowTarget, Target, WrongInputs, app_settings, target_of

_CURRENT_METHODS = {old: new for new, old in wire.LEGACY_METHODS.items()}
_STREAMING = ("SendStreamingMessage", "SubscribeToTask")
_MODES = ["text/plain", "application/json"]
_ANY_STATE = (None, "", "TASK_STATE_UNSPECIFIED")
_NO_INPUTS = (
    "This flow has no input for your message. Its author must name the fields that callers may "
    "set in its caller_inputs, or set that to () if there are none."
)

_ID = {"type": "string", "minLength": 1, "maxLength": 2000}
_SHORT = {"type": "string", "maxLength": 128}
_PART = {"type": "object", "properties": {"text": {"type": "string"}}}
_MESSAGE = {
    "type": "object",
    "properties": {
        "messageId": _ID,
        "taskId": {"type": "string"},
        "contextId": _SHORT,
        "parts": {"type": "array", "items": _PART, "minItems": 1},
    },
    "required": ["messageId", "parts"],
}
_SEND = {"properties": {"message": _MESSAGE, "configuration": {"type": "object"}}}
_OF_TASK = {"properties": {"id": _ID}, "required": ["id"]}
_PAGE = {"pageSize": {"type": "integer", "minimum": 0, "maximum": 100}}
_PARAMS: dict[str, Json] = {
    "SendMessage": _SEND | {"required": ["message"]},
    "SendStreamingMessage": _SEND | {"required": ["message"]},
    "GetTask": _OF_TASK,
    "CancelTask": _OF_TASK,
    "SubscribeToTask": _OF_TASK,
    "ListTasks": {"properties": _PAGE | {"pageToken": {"type": "string"}}},
}


@strict_keywords
class A2AApp(App):
    """Serves `target` to A2A clients of 1.0 and 0.3. It is an ASGI app, and can `serve()` itself.

    `inputs` are not the caller's to choose. `deps`, `journal`, `reviewer`, `decision_timeout` and
    `on_event` go to every kickoff. The caller answers a flow's questions; with `ask_caller`, also
    approvals, reviews and questions that ask for a yes or no.
    """

    def __init__(
        self,
        target: Any,
        *,
        name: str | None = None,
        description: str | None = None,
        version: str = "1.0.0",
        inputs: Mapping[str, Any] | None = None,
        deps: Any = None,
        journal: Journal | None = None,
        reviewer: Reviewer | None = None,
        decision_timeout: float | None = None,
        on_event: OnEvent | Sequence[OnEvent] | None = None,
        ask_caller: bool = False,
        max_calls: int = 100,
        tokens: Mapping[str, str] | None = None,
        allowed_hosts: Iterable[str] = (),
        allowed_origins: Iterable[str] = (),
        max_body_bytes: int = MAX_BODY_BYTES,
    ) -> None:
        super().__init__(
            tokens=tokens,
            allowed_hosts=allowed_hosts,
            allowed_origins=allowed_origins,
            max_body_bytes=max_body_bytes,
        )
        expect_text(name, "A2AApp(name=)")
        expect_text(description, "A2AApp(description=)")
        expect_text(version, "A2AApp(version=)", required=True)
        expect_count(max_calls, "A2AApp(max_calls=)", least=1)
        settings = app_settings(
            inputs,
            tokens is not None,
            ask_caller,
            deps=deps,
            journal=journal,
            reviewer=reviewer,
            decision_timeout=decision_timeout,
            on_event=on_event,
        )
        served = target_of(target, dataclasses.replace(settings, sends_text=True))
        expect(served is not None, "A2AApp()", "an agent, a crew or a flow", target)
        assert served
        served.name, served.description = name or served.name, description or served.description
        expect_text(served.name, "For a crew with no name, A2AApp(name=)", required=True)
        is_durable = served.journal is not None
        kept_in = served.options["journal"] = served.journal or self._own_journal(
            served, ask_caller
        )
        self._target, self._version = served, version
        self._tasks = Tasks(served, kept_in, ask_caller, max_calls, is_durable=is_durable)
        self._methods = _A2AMethods(served, self._tasks)

    def _own_journal(self, target: Target, ask_caller: bool) -> Journal:
        """In a private folder that goes when the app does. Nobody else can decide in it."""
        has_someone = ask_caller or target.options.get("reviewer") or isinstance(target, FlowTarget)
        if not has_someone:
            for need in target.needs_for_a_person():
                raise _nobody_to_ask(need)
        if not target.options.get("reviewer"):
            target.options["reviewer"] = functools.partial(
                _default_reviewer, callers_kinds(ask_caller)
            )
        folder = tempfile.mkdtemp(prefix="crewai_py-")
        journal = SQLiteJournal(Path(folder, "tasks.db"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        weakref.finalize(self, journal.close)
        return journal

    async def _handle(self, request: HttpRequest) -> HttpReply | EventStream:
        if request.path in (wire.CARD_PATH, wire.OLD_CARD_PATH) and request.method != "POST":
            return HttpReply.json(self._card(f"{request.base_url}/"))
        owner = request.owner()
        if request.path != "/":
            raise HttpError(404, f"There is nothing here. The card is at {wire.CARD_PATH}.")
        if request.method != "POST":
            raise HttpError(405, "Send JSON-RPC requests by POST.", {"allow": "POST"})
        if request.media_type != "application/json":  # A page's form cannot send this type.
            raise HttpError(415, "The Content-Type must be application/json.")
        id = None
        try:
            call = decode(await request.body())
            if not isinstance(call, Call) or (id := call.id) is None:
                raise RPCError("Send a request with an id.", code=INVALID_REQUEST)
            version = request.headers.get("a2a-version") or request.query.get("A2A-Version")
            return await self._respond(owner, call, _is_legacy(call.method, version))
        except RPCError as error:
            return HttpReply(encode(Failure(id, error)))

    async def _respond(
        self, owner: str | None, call: Call, legacy: bool
    ) -> HttpReply | EventStream:
        method, params = _from_legacy(call) if legacy else (call.method, call.params)
        params = wire.without_nulls(params)
        if problems := validate(params, _PARAMS[method]):
            raise RPCError("; ".join(problems[:5])[:1000], code=INVALID_PARAMS)

        async def encoded(events: AsyncIterator[Json]) -> AsyncIterator[bytes]:
            async for event in events:
                yield encode(Result(call.id, wire.to_legacy(event) if legacy else event))

        if method in _STREAMING:
            return EventStream(encoded(await self._methods.stream(owner, method, params)))
        result = await self._methods.result(owner, method, params)
        bare = result["task"] if method.endswith("Task") else result
        return HttpReply(encode(Result(call.id, wire.to_legacy(result) if legacy else bare)))

    async def _shutdown(self) -> None:
        await self._tasks.close()

    def _card(self, url: str) -> Json:
        """In both versions' forms at once."""
        target = self._target
        about = {"name": target.name, "description": target.description}
        example = json.dumps(dict.fromkeys(target.takes.schema.get("properties", ()), "..."))
        card: Json = about | {
            "version": self._version,
            "supportedInterfaces": [
                {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": version}
                for version in (wire.CURRENT, wire.LEGACY)
            ],
            "url": url,
            "protocolVersion": "0.3.0",
            "preferredTransport": "JSONRPC",
            "capabilities": {"streaming": True, "pushNotifications": False},
            "defaultInputModes": _MODES,
            "defaultOutputModes": _MODES,
            "skills": [about | {"id": target.name, "tags": [target.name], "examples": [example]}],
        }
        if self._owner_of:
            bearer = {"type": "http", "scheme": "bearer"}
            current = {"httpAuthSecurityScheme": {"scheme": "Bearer"}}
            card["securitySchemes"] = {"bearer": bearer | current}
            card["securityRequirements"] = [{"schemes": {"bearer": {"list": []}}}]
            card["security"] = [{"bearer": []}]
        return card


def _default_reviewer(for_caller: Sequence[str], pending: Pending) -> bool | None:
    """As in a run with no journal: what nobody could ever decide must not be waited for."""
    if (kind := decided_as(vars(pending))) in for_caller:
        return None
    if kind == "in_doubt":
        return False
    raise _nobody_to_ask(f"The run needs a decision ({kind})")


def _nobody_to_ask(need: str) -> ConfigError:
    return ConfigError(
        f"{need}, but there is nobody to ask. Give the A2AApp a reviewer= or a journal=, or let "
        "callers decide with ask_caller=True."
    )


def _is_legacy(method: str, version: str | None) -> bool:
    """With no version named, it is 0.3."""
    legacy = "/" in method
    _expect_known(_CURRENT_METHODS.get(method, method))
    wanted = wire.LEGACY if legacy else wire.CURRENT
    if (version or wire.LEGACY).split(".")[:2] != wanted.split("."):
        message = f"This agent speaks 1.0 and 0.3, and that method needs 'A2A-Version: {wanted}'."
        raise RPCError(message, code=wire.BAD_VERSION)
    return legacy


def _expect_known(method: str) -> None:
    if "pushnotification" in method.lower():
        raise RPCError("This agent sends no push notifications.", code=wire.NO_PUSH)
    if "extended" in method.lower():
        raise RPCError("This agent has no extended card.", code=wire.NO_EXTENDED_CARD)
    if method not in _PARAMS:
        raise RPCError("There is no such method.", code=METHOD_NOT_FOUND)


def _from_legacy(call: Call) -> tuple[str, Json]:
    method, params = _CURRENT_METHODS.get(call.method, call.method), dict(call.params)
    try:
        if "message" in params:
            params["message"] = wire.from_legacy(params["message"] | {"kind": "message"})["message"]
            blocking = (params.get("configuration") or {}).get("blocking")
            params["configuration"] = {"returnImmediately": blocking is False}
    except wire.MALFORMED:
        raise RPCError("The message is not one of A2A 0.3.", code=INVALID_PARAMS) from None
    return method, params


class _A2AMethods:
    """What the server does for each method, in the terms of 1.0."""

    def __init__(self, target: Target, tasks: Tasks) -> None:
        self._target, self._tasks = target, tasks

    async def result(self, owner: str | None, method: str, params: Json) -> Json:
        """A task, as `{"task": ...}`, or a page of them."""
        tasks = self._tasks
        if method == "ListTasks":
            return await self._page(owner, params)
        if method == "CancelTask":
            run = await tasks.cancel(await tasks.find(owner, params["id"]))
        elif method == "GetTask":
            run = await tasks.resume_if_due(await tasks.find(owner, params["id"]))
        else:
            run = await self._accept(owner, params["message"])
            if not params.get("configuration", {}).get("returnImmediately"):
                async for latest in tasks.follow(run):
                    run = latest
        return {"task": await tasks.described(run)}

    async def stream(self, owner: str | None, method: str, params: Json) -> AsyncIterator[Json]:
        """Whatever can be refused is refused before the stream begins."""
        if method == "SendStreamingMessage":
            return self._updates(await self._accept(owner, params["message"]))
        run = await self._tasks.find(owner, params["id"])
        self._expect_open(run)
        return self._updates(await self._tasks.resume_if_due(run))

    async def _updates(self, run: RunInfo) -> AsyncIterator[Json]:
        tasks = self._tasks
        shown = tasks.status_of(run)
        # Clients wait for an update that says so, even of a task that was over before they looked.
        first = shown if shown["state"] == wire.WORKING else {"state": wire.WORKING}
        yield {"task": await tasks.described(run, with_result=False) | {"status": first}}
        changes = tasks.follow(run)
        async for run in changes:
            status = tasks.status_of(run)
            if status["state"] == wire.WORKING and _said(status) != _said(shown):
                shown = status
                yield {"statusUpdate": ids_of(run) | {"status": status}}
        if run.status == "completed":
            artifact = {"artifact": await tasks.artifact_of(run), "lastChunk": True}
            yield {"artifactUpdate": ids_of(run) | artifact}
        yield {"statusUpdate": ids_of(run) | {"status": tasks.status_of(run)}}

    async def _accept(self, owner: str | None, message: Json) -> RunInfo:
        if any("text" not in part and "data" not in part for part in message["parts"]):
            raise RPCError("This agent takes text and data, not files.", code=wire.BAD_CONTENT_TYPE)
        if not message.get("taskId"):
            run = await self._tasks.begin(
                owner, message, _inputs_in(message["parts"], self._target)
            )
            return await self._tasks.resume_if_due(run)
        run = await self._tasks.find(owner, message["taskId"])
        if message.get("contextId") not in (None, "", context_of(run)):
            raise RPCError("The task is of another context.", code=INVALID_PARAMS)
        sent = f"{message['messageId']} ({digest(message['parts'], length=8)})"
        by = f"{owner or 'the caller'}{OVER_A2A}in message {sent}"
        # A reply that is delivered twice must not answer the next request as well.
        entries = await self._tasks.journal.entries_async(run.run_id)
        if not any(e.type == "decision" and e.data["decision"]["by"] == by for e in entries):
            await self._decide(run, message["parts"], by, entries)
        return await self._tasks.resume_if_due(await self._tasks.find(owner, run.run_id))

    async def _decide(self, run: RunInfo, parts: list[Json], by: str, entries: list[Entry]) -> None:
        self._expect_open(run)
        if run.status == "running":
            raise RPCError("The task is not waiting for input.", code=wire.UNSUPPORTED)
        pending = self._tasks.question_in(run)
        if not (pending and self._tasks.is_known(pending, entries)):
            return
        try:
            await self._tasks.decide(run, pending, _decision_in(parts, pending, by))
        except ConfigError as error:
            raise RPCError(str(error), code=INVALID_PARAMS) from None

    def _expect_open(self, run: RunInfo) -> None:
        if self._tasks.state_of(run) in wire.ENDED:
            raise RPCError("The task has ended.", code=wire.UNSUPPORTED)

    async def _page(self, owner: str | None, params: Json) -> Json:
        if owner is None and not params.get("contextId"):  # It would list other callers' tasks.
            message = "This agent has no tokens to tell callers apart. Give your contextId."
            raise RPCError(message, code=INVALID_PARAMS)
        tasks, size = self._tasks, int(params.get("pageSize") or 50)
        page: list[RunInfo] = []
        total, reached = 0, not params.get("pageToken")
        async for run in tasks.all_of(owner):
            in_context = params.get("contextId") in (None, "", context_of(run))
            if in_context and params.get("status") in (*_ANY_STATE, tasks.state_of(run)):
                total += 1
                if reached and len(page) <= size:
                    page.append(run)
            reached = reached or run.run_id == params["pageToken"]
        if not reached:
            raise RPCError("The pageToken is not one of ours.", code=INVALID_PARAMS)
        whole = bool(params.get("includeArtifacts"))
        return {
            "tasks": [await tasks.described(run, with_result=whole) for run in page[:size]],
            "nextPageToken": page[size - 1].run_id if page[size:] else "",
            "pageSize": size,
            "totalSize": total,
        }


def _decision_in(parts: list[Json], pending: Pending, by: str) -> Decision:
    text, data = wire.text_of(parts), wire.data_in(parts)
    if pending.kind != "question" or pending._is_yes_or_no():
        text = {"true": "yes", "false": "no"}.get(text.strip().lower(), text)  # From a program.
    if data and pending.kind == "question":
        return Decision(by=by, result=data[0])
    return from_words(pending, text, by)


def _said(status: Json) -> Any:
    return status.get("message", {}).get("parts")


# From the parts of a message to the inputs of a run


def _inputs_in(parts: list[Json], target: Target) -> Inputs:
    """From objects, as data or as JSON text. All else is the one text input that is left."""
    schema = target.takes.schema
    names = list(schema.get("properties", ()))
    given: Json = {}
    texts = []
    for part in parts:
        value = wire.data_in([part])[0] if "data" in part else _json_in(part["text"])
        # With no message to go in, an object's wrong names are a mistake to report.
        is_object = isinstance(part.get("data"), dict)
        if _fits(value, schema) or (is_object and "message" not in names):
            given |= value
        else:
            texts.append(wire.text_of([part]))
    left = [name for name in schema.get("required") or names if name not in given]
    if (text := "\n".join(texts)).strip():
        if name := _for_text(left, schema):
            given[name] = text
        elif names and not given:
            wanted = json.dumps(dict.fromkeys(names, "..."))
            raise RPCError(f"Send a data part such as {wanted}.", code=INVALID_PARAMS)
        elif target.may_lack_inputs:  # To run without the text would answer another question.
            raise RPCError(_NO_INPUTS, code=INVALID_PARAMS)
    try:
        return target.inputs_from(given)
    except WrongInputs as wrong:
        problems = listed(wrong.problems)
        raise RPCError(f"The inputs are wrong:\n{problems}", code=INVALID_PARAMS) from None


def _json_in(text: str) -> Any:
    with contextlib.suppress(RPCError):
        return parse_json(text)
    return None


def _fits(value: Any, schema: Json) -> bool:
    names = schema.get("properties", {}).keys()
    return isinstance(value, dict) and bool(value) and value.keys() <= names


def _for_text(left: list[str], schema: Json) -> str | None:
    if "message" in left:
        return "message"
    texts = [name for name in left if _takes_text(schema["properties"][name])]
    return texts[0] if len(texts) == 1 else None


def _takes_text(schema: Json) -> bool:
    kinds = schema.get("type", () if schema else "string")
    return "string" in kinds or any(map(_takes_text, schema.get("anyOf", ())))
