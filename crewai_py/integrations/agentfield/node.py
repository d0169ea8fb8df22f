"""Functions, agents, crews and flows as an AgentField node, with its catalog and registration."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import os
import re
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any, NamedTuple, TypedDict, TypeVar, Unpack, overload

from crewai_py._util.checks import (
    as_list,
    expect,
    expect_callable,
    expect_count,
    expect_positive,
    expect_text,
    strict_keywords,
    suggestion,
)
from crewai_py._util.json import Json, digest
from crewai_py.errors import ConfigError, CrewError, ToolError
from crewai_py.integrations.agentfield.approvals import Approvals, PlaneReviewer
from crewai_py.integrations.agentfield.context import ExecutionContext, context_of, current
from crewai_py.integrations.agentfield.executions import (
    Execution,
    Executions,
    FunctionTarget,
    Recovery,
)
from crewai_py.integrations.agentfield.plane import (
    NAME,
    AgentFieldError,
    ControlPlane,
    log,
    now,
    text_in,
)
from crewai_py.journal.base import Journal
from crewai_py.journal.decisions import Decision, Pending
from crewai_py.net.credentials import KeySource, from_environment
from crewai_py.net.jsonrpc import RPCError, parse_json
from crewai_py.net.url import parse_url
from crewai_py.run.calling import RunContext
from crewai_py.run.hints import ModelLike, Reviewer
from crewai_py.run.start import Inputs, OnEvent, RunOptions, run_config
from crewai_py.serving.access import is_loopback
from crewai_py.serving.asgi import App, HttpReply, HttpRequest
from crewai_py.serving.http import MAX_BODY_BYTES, AsgiMessage, HttpError, Receive, Send
from crewai_py.serving.targets import AppSettings, Target, app_settings, target_of
from crewai_py.tools.base import tool

T = TypeVar("T")

_CALL = re.compile(r"/(reasoner|skill)s/([^/]+)")
_CANCEL = re.compile(r"/_internal/executions/([^/]+)/cancel")
_UNAPPROVED = "pending_approval"
_LONGEST_PAUSE = 10.0
_NEEDS_URL = (
    "The node does not guess where the control plane can reach it. Give it callback_url=, such as "
    '"http://shop.internal:8000", or set AGENT_CALLBACK_URL.'
)


class EntryOptions(TypedDict, total=False):
    """The keywords of `skill` and `reasoner`."""

    name: str
    """By default the function's, the crew's or the flow's name, or the agent's role."""
    description: str
    tags: Sequence[str]
    inputs: Mapping[str, Any]
    """Of a crew or a flow: those that are not the caller's to choose."""
    reviewer: Reviewer


@strict_keywords
class AgentFieldNode(Approvals, App):
    """An ASGI app that is registered with the control plane while it is served. Also a client.

    `callback_url` is where the control plane reaches it. `deps`, `journal`, `decision_timeout`
    and `on_event` go to every run.
    """

    def __init__(
        self,
        node_id: str,
        agentfield_server: str | None = None,
        *,
        api_key: KeySource | None = None,
        callback_url: str | None = None,
        version: str = "1.0.0",
        timeout: float = 600,
        llm: ModelLike | None = None,
        deps: Any = None,
        journal: Journal | None = None,
        decision_timeout: float | None = None,
        on_event: OnEvent | Sequence[OnEvent] | None = None,
        heartbeat_interval: float = 2,
        shutdown_timeout: float = 30,
        max_calls: int = 100,
        tokens: Mapping[str, str] | None = None,
        allowed_hosts: Iterable[str] = (),
        max_body_bytes: int = MAX_BODY_BYTES,
    ) -> None:
        ok = isinstance(node_id, str) and bool(NAME.fullmatch(node_id))
        expect(ok, "AgentFieldNode()", "an id of ASCII letters, digits, _ and -", node_id)
        expect_text(callback_url, "callback_url=")
        expect_text(version, "version=", required=True)
        expect_positive(heartbeat_interval or 0, "heartbeat_interval=")
        expect_positive(shutdown_timeout or 0, "shutdown_timeout=")
        expect_count(max_calls, "max_calls=", least=1)
        Approvals.__init__(self, agentfield_server, api_key=api_key, timeout=timeout, llm=llm)
        url = callback_url or from_environment(["AGENT_CALLBACK_URL"])
        hosts = as_list(allowed_hosts, "allowed_hosts=", str)
        hosts += [parse_url(url).authority] if url else []
        App.__init__(self, tokens=tokens, allowed_hosts=hosts, max_body_bytes=max_body_bytes)
        self.node_id, self._version, self._url = node_id, version, url.strip().rstrip("/")
        self._heartbeat_interval, self._shutdown_timeout = heartbeat_interval, shutdown_timeout
        self._catalog = _NodeCatalog(
            tokens is not None,
            {
                "deps": deps,
                "journal": journal,
                "decision_timeout": decision_timeout,
                "on_event": on_event,
            },
        )
        self._executions = Executions(
            self._plane, max_calls, journal is not None, heartbeat_interval
        )
        self._recovery = journal and Recovery(
            node_id, journal, self._plane, self._catalog.reasoners, self._executions
        )
        self._recovering: asyncio.Task[None] | None = None
        self._registration: _Registration | None = None
        self._hosts_itself = False
        self._loop: asyncio.AbstractEventLoop

    def __repr__(self) -> str:
        return f"AgentFieldNode({self.node_id!r}, {self._plane.origin!r})"

    @property
    def ctx(self) -> ExecutionContext | None:
        """The ids of the call that the running code serves, if it serves one."""
        return current.get()

    @overload
    def skill(self, target: T, /, **options: Unpack[EntryOptions]) -> T: ...
    @overload
    def skill(self, /, **options: Unpack[EntryOptions]) -> Callable[[T], T]: ...
    def skill(self, target: Any = None, /, **options: Unpack[EntryOptions]) -> Any:
        """Serve a function, tool, agent, crew or flow that answers at once. Also a decorator."""
        return self._catalog.add("skill", options, target)

    @overload
    def reasoner(self, target: T, /, **options: Unpack[EntryOptions]) -> T: ...
    @overload
    def reasoner(self, /, **options: Unpack[EntryOptions]) -> Callable[[T], T]: ...
    def reasoner(self, target: Any = None, /, **options: Unpack[EntryOptions]) -> Any:
        """As `skill`, for what takes its time: the result is reported when it is there."""
        return self._catalog.add("reasoner", options, target)

    @strict_keywords
    def reviewer(
        self, publish: Callable[[Pending], Any] | None = None
    ) -> Callable[[Pending, RunContext[Any]], Awaitable[Decision]]:
        """A `reviewer=` that has the control plane wait for each decision, under the request's id.

        The control plane is not told what is asked. `publish`, plain or async, gets each `Pending`
        to show to a person, and may return the URL where it does.
        """
        expect_callable(publish, "reviewer(publish=)")
        return PlaneReviewer(self, publish)

    # Being registered

    @contextlib.asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """For a mounted node, which hears of no start: `FastAPI(lifespan=node.lifespan)`."""
        await self._join(self._url)
        try:
            yield
        finally:
            await self._shutdown()

    def serving(
        self, host: str = "127.0.0.1", port: int = 0, **options: Any
    ) -> contextlib.AbstractContextManager[str]:
        """Serve in the background, registered: `with node.serving() as url:`. See `serve`."""
        hosting = super().serving(host, port, **options)
        if not (self._url or is_loopback(host)):
            raise ConfigError(_NEEDS_URL)
        return self._registered(hosting)

    @contextlib.contextmanager
    def _registered(self, hosting: contextlib.AbstractContextManager[str]) -> Iterator[str]:
        """Inside the hosting: the port is known, and stays open for calls that are draining."""
        if self._hosts_itself or self._registration:
            raise ConfigError(f"The node {self.node_id!r} is already being served.")
        self._hosts_itself = True
        try:
            with hosting as url:
                asyncio.run_coroutine_threadsafe(self._join(self._url or url), self._loop).result()
                try:
                    yield url
                finally:
                    asyncio.run_coroutine_threadsafe(self._shutdown(), self._loop).result()
        finally:
            self._hosts_itself = False

    async def __call__(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            self._loop = asyncio.get_running_loop()
            try:
                if not self._hosts_itself:
                    await self._join(self._url)
            except CrewError as error:
                await receive()
                await send({"type": "lifespan.startup.failed", "message": str(error)})
                return
        await super().__call__(scope, receive, send)

    async def _join(self, url: str) -> None:
        if not url:
            raise ConfigError(_NEEDS_URL)
        about = {"id": self.node_id, "version": self._version, "base_url": url}
        # The control plane fails the open executions of an instance that another has replaced.
        lasting = self._recovery and digest([self.node_id, self._version], length=32)
        about["instance_id"] = lasting or os.urandom(16).hex()
        registration = _Registration(
            self._plane, about, self._catalog.listing, self._heartbeat_interval
        )
        self._executions.pool.is_closed = False
        await registration.join()
        self._registration = registration
        if self._recovery:
            self._recovering = asyncio.create_task(self._recovery.keep_looking())

    async def _shutdown(self) -> None:
        registration, self._registration = self._registration, None
        if self._recovering:
            self._recovering.cancel()
        if registration:
            self._executions.pool.is_closed = True
            seconds = self._shutdown_timeout
            await asyncio.gather(registration.leave(seconds), self._executions.drain(seconds))

    # Answering

    async def _handle(self, request: HttpRequest) -> HttpReply:
        if request.path in ("/health", "/status"):
            well = "healthy" if request.path == "/health" else "running"
            status = "stopping" if self._executions.pool.is_closed else well
            return HttpReply.json(
                {"status": status, "node_id": self.node_id, "version": self._version}
            )
        owner = request.owner()
        call, cancel = _CALL.fullmatch(request.path), _CANCEL.fullmatch(request.path)
        if (call or cancel) and request.method != "POST":
            raise HttpError(405, "Send this by POST.", {"allow": "POST"})
        if cancel:
            found = self._executions.pool.cancel(
                owner, cancel[1], "The control plane cancelled it."
            )
            return HttpReply.json({"cancelled": found is not None, "execution_id": cancel[1]})
        if not (call and (served := self._catalog.find(call[1], call[2]))):
            raise HttpError(404, "This node has no such skill or reasoner.")
        return await self._serve(request, call[1], served, owner)

    async def _serve(
        self, request: HttpRequest, kind: str, served: Target, owner: str | None
    ) -> HttpReply:
        inputs = await _inputs_of(request, served)
        context = context_of(f"{self.node_id}.{served.name}", request.headers)
        report = kind == "reasoner" and bool(request.headers.get("x-execution-id"))
        execution = self._executions.start(
            Execution(served, inputs, context, owner, is_reported=report)
        )
        if report:
            return HttpReply.json(
                {"status": "processing", "execution_id": context.execution_id}, 202
            )
        try:
            ending: Json = await asyncio.shield(execution.task)
        except asyncio.CancelledError:
            execution.token.cancel("The caller left.")
            raise
        if ending["status"] != "succeeded":
            raise HttpError(500, ending["error"])
        return HttpReply.json(ending["result"])

    def _refusal(self, error: HttpError) -> HttpReply:
        return HttpReply.json({"detail": error.message}, error.status, error.headers)


async def _inputs_of(request: HttpRequest, served: Target) -> Inputs:
    if request.media_type != "application/json":  # A page's form cannot send this type.
        raise HttpError(415, "The Content-Type must be application/json.")
    try:
        given = parse_json(await request.body() or b"{}")
    except RPCError:
        raise HttpError(400, "The body must be JSON, nested at most 200 deep.") from None
    if not isinstance(given, dict | None):
        raise HttpError(422, "The input must be a JSON object.")
    try:
        return served.inputs_from(given or {})
    except ToolError as error:
        raise HttpError(422, str(error)) from None


class _CatalogEntry(NamedTuple):
    kind: str
    served: Target
    listing: Json


class _NodeCatalog:
    """What a node serves, and how the control plane is told of it."""

    def __init__(self, has_owners: bool, for_every_run: RunOptions) -> None:
        run_config(None, for_every_run)  # Its checks.
        self._has_owners, self._for_every_run = has_owners, for_every_run
        self._entries: dict[str, _CatalogEntry] = {}

    def add(self, kind: str, options: EntryOptions, target: Any) -> Any:
        """Gives `target` back; or without one, a decorator."""
        for keyword in options.keys() - EntryOptions.__optional_keys__:
            hint = suggestion(keyword, EntryOptions.__annotations__)
            raise ConfigError(f"{kind}() has no keyword {keyword!r}. {hint}")
        if target is None:
            return functools.partial(self.add, kind, options)
        expect_text(options.get("description"), f"{kind}(description=)")
        run: RunOptions = {**self._for_every_run, "reviewer": options.get("reviewer")}
        settings = app_settings(options.get("inputs"), self._has_owners, False, **run)
        served = target_of(target, settings) or _function_target(kind, target, options, settings)
        served.name = self._checked_name(kind, options.get("name", served.name))
        if not served.options.get("reviewer"):
            for need in served.needs_for_a_person():
                raise ConfigError(
                    f"{need}, but a node has nobody to ask. "
                    f"Pass reviewer=node.reviewer() to {kind}()."
                )
        tags = as_list(options.get("tags"), f"{kind}(tags=)", str)
        listing = {
            "id": served.name,
            "description": options.get("description") or served.description,
            "input_schema": {"type": "object", "properties": {}} | served.takes.schema,
            "output_schema": served.gives.schema if served.gives else {},
            "tags": tags,
            "proposed_tags": tags,
        }
        # A new dict, since the node's own thread may be reading the old one.
        self._entries = self._entries | {served.name: _CatalogEntry(kind, served, listing)}
        return target

    def find(self, kind: str, name: str) -> Target | None:
        entry = self._entries.get(name)
        return entry.served if entry and entry.kind == kind else None

    def reasoners(self) -> list[Target]:
        return [entry.served for entry in self._entries.values() if entry.kind == "reasoner"]

    def listing(self) -> Json:
        return {
            f"{kind}s": [entry.listing for entry in self._entries.values() if entry.kind == kind]
            for kind in ("reasoner", "skill")
        }

    def _checked_name(self, kind: str, name: str) -> str:
        if not (isinstance(name, str) and NAME.fullmatch(name)):
            raise ConfigError(
                f"{name!r} cannot name a {kind}. Give it a name= of up to 128 ASCII letters, "
                "digits, _ and -."
            )
        if name in self._entries:
            raise ConfigError(f"The node already serves a {name!r}. Give this one another name=.")
        return name


def _function_target(
    kind: str, target: Any, options: EntryOptions, settings: AppSettings
) -> Target:
    target = target.as_tool() if hasattr(type(target), "as_tool") else target
    wanted = "a function, a tool, an agent, a crew or a flow (and a name as name=)"
    expect(callable(target) and not isinstance(target, type), f"{kind}()", wanted, target)
    if settings.inputs:
        raise ConfigError(f"{kind}(inputs=) is for crews and flows. Use functools.partial.")
    named = tool(target, name=options["name"]) if "name" in options else tool(target)
    return FunctionTarget(named, settings)


class _Registration:
    """Keeps a node known to the control plane, from `join` to `leave`, on one loop.

    `offered` gives the skills and reasoners.
    """

    def __init__(
        self,
        plane: ControlPlane,
        about: Json,
        offered: Callable[[], Json],
        heartbeat_interval: float,
    ) -> None:
        self._plane, self._offered, self._interval = plane, offered, heartbeat_interval
        self._about = about
        self._id: str = about["id"]
        self._registered: Json | None = None
        """What the control plane has been told that we offer, if it still knows."""
        self._unapproved = False
        self._last_error = ""
        self._heartbeats: asyncio.Task[None] | None = None

    async def join(self) -> None:
        """Raises if the control plane says no. If it is only down, we keep trying."""
        try:
            await self._check_in()
        except AgentFieldError as error:
            if not error._is_transient:
                raise AgentFieldError(f"The node {self._id!r} cannot register. {error}") from error
            self._report(error)
        self._heartbeats = asyncio.create_task(
            self._keep_checking_in(), context=contextvars.Context()
        )

    async def leave(self, seconds: float) -> None:
        """`seconds` is how long the calls under way may still take."""
        if self._heartbeats:
            self._heartbeats.cancel()
            await asyncio.wait([self._heartbeats])
        if self._registered is not None:
            body = {"reason": "signal", "timeout_seconds": int(seconds)}
            with contextlib.suppress(CrewError):  # It will miss our heartbeats instead.
                await self._plane.send("nodes", self._id, "shutdown", body=body, tries=1)

    async def _keep_checking_in(self) -> None:
        pause = self._interval
        while True:
            await asyncio.sleep(pause)
            try:
                await self._check_in()
            except CrewError as error:
                self._report(error)
                pause = max(self._interval, min(pause * 2, _LONGEST_PAUSE))
            else:
                if self._last_error:
                    log.warning("The node %r is in touch with the control plane again.", self._id)
                pause, self._last_error = self._interval, ""

    async def _check_in(self) -> None:
        try:
            if self._registered == self._offered():
                await self._send_heartbeat()
                return
        except AgentFieldError as error:
            if error.status != 404:
                raise
            self._registered = None  # It has restarted, and forgotten us.
        await self._register()
        await self._send_heartbeat()

    async def _register(self) -> None:
        offered, time = self._offered(), now()
        body = {
            **self._about,
            **offered,
            "team_id": "default",
            "lifecycle_status": "starting",
            "health_status": "healthy",
            "communication_config": {
                "protocols": ["http"],
                "heartbeat_interval": f"{self._interval:g}s",
            },
            "last_heartbeat": time,
            "registered_at": time,
        }
        reply = await self._plane.send("nodes", "register", body=body, tries=1)
        self._registered, self._unapproved = offered, reply.get("status") == _UNAPPROVED
        if self._unapproved:
            log.warning("The node %r waits for an administrator to approve its tags.", self._id)

    async def _send_heartbeat(self) -> None:
        if self._unapproved:
            node = await self._plane.send("nodes", self._id, tries=1)
            self._unapproved = text_in(node, "lifecycle_status") in ("", _UNAPPROVED)
        if not self._unapproved:
            body = {name: self._about[name] for name in ("version", "instance_id")}
            body |= {"status": "ready", "timestamp": now()}
            await self._plane.send("nodes", self._id, "heartbeat", body=body, tries=1)

    def _report(self, error: CrewError) -> None:
        if self._last_error != str(error):
            log.warning("The node %r is out of touch, and keeps trying. %s", self._id, error)
        self._last_error = str(error)
