"""An agent that runs on someone else's A2A server, and the client that calls it."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import os
import re
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from typing import Any, Self

from crewai_py._util.checks import expect_flag, expect_positive, strict_keywords
from crewai_py._util.json import Json
from crewai_py._util.text import excerpt
from crewai_py._util.trace_context import trace_headers
from crewai_py.a2a import wire
from crewai_py.agent import Agent
from crewai_py.engine.remote import RemoteReply, RemoteRequest
from crewai_py.errors import ConfigError, CrewError, OutcomeUnknown, ToolError
from crewai_py.llm.messages import Delta
from crewai_py.net import NetError, request
from crewai_py.net.client import Response
from crewai_py.net.credentials import Credential, Headers, Key, KeySource, scrub
from crewai_py.net.jsonrpc import (
    INVALID_PARAMS,
    Call,
    Failure,
    Result,
    RPCError,
    decode,
    encode,
    messages_in,
    parse_json,
)
from crewai_py.net.url import ParsedURL, join_url, parse_url
from crewai_py.run.blocking import run_blocking

_MAX_CARD_BYTES = 2**20
_MAX_REPLY_BYTES = 64 * 2**20
_MAX_REDIRECTS = 3
_CARD_SECONDS = 30
_CANCEL_SECONDS = 2.0
_FIRST_POLL, _LONGEST_POLL = 0.05, 2.0
_MAX_FAILED_POLLS = 10  # At least five seconds, for a server to restart in.
_SHORTEST_HIDDEN = 16
_ADVICE = dict.fromkeys((401, 403), " Check token= or headers=.") | dict.fromkeys(
    (301, 302, 307, 308, 404, 405), " Give the URL that its card names: we go to no other host."
)


class A2AError(ToolError):
    """A remote agent could not be reached, refused a request, or broke the protocol."""


class Unanswered(A2AError):
    """The request may have been acted on."""


class Unfit(A2AError):
    """The agent has refused what a request holds."""


@strict_keywords
class RemoteAgent(Agent):
    """Takes a task, or is a coworker, like any agent. Nothing connects until it has work.

    `role` and `goal` are what your own agents know of it. They are not sent.
    """

    def __init__(
        self,
        url: str,
        role: str = "Remote agent",
        goal: str = "",
        *,
        token: KeySource | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = 600,
        idempotent: bool = False,
        verbose: bool = False,
    ) -> None:
        super().__init__(role, goal, memory=False, verbose=verbose)
        texts = isinstance(headers, Mapping) and all(isinstance(v, str) for v in headers.values())
        if not (headers is None or texts):  # Not quoted: it may hold a key.
            raise ConfigError("RemoteAgent(headers=) takes a dict of texts. Is a variable unset?")
        expect_flag(idempotent, "RemoteAgent(idempotent=)")
        expect_positive(timeout, "RemoteAgent(timeout=)")
        lower = {str(name).lower(): value for name, value in (headers or {}).items()}
        self._client = _A2AClient(url, Key(token, ()), lower)
        self.timeout = timeout
        """Seconds for one message, until its task ends or asks for something."""
        self.idempotent = idempotent
        """Whether a message whose outcome is unknown may be sent again with nobody asked."""

    def __repr__(self) -> str:
        return f"RemoteAgent(role={self.role!r})"

    @classmethod
    def discover(cls, url: str, **options: Any) -> Self:
        """With its role and goal from its card."""
        agent = cls(url, **options)
        card = agent.card()
        agent.role = options.get("role") or _as_text(card.get("name"), 100) or agent.role
        agent.goal = options.get("goal") or _as_text(card.get("description"), 1000)
        return agent

    def card(self) -> dict[str, Any]:
        """The agent's card, fetched now. Raises `A2AError`."""
        return run_blocking(self.card_async())

    async def card_async(self) -> dict[str, Any]:
        return await self._client.card(min(self.timeout or _CARD_SECONDS, _CARD_SECONDS))

    def ping(self) -> None:
        """A health check: raises `A2AError`, with the cause, unless it serves a usable card."""
        run_blocking(self.ping_async())

    async def ping_async(self) -> None:
        self._client.interface_in(await self.card_async())

    @property
    def _remote(self) -> Self:
        return self

    async def _send(self, request: RemoteRequest) -> RemoteReply:
        interface = self._client.interface_in(await self.card_async())
        images = [
            {"url": each.url} if each.url else {"raw": each.base64, "mediaType": each.media_type}
            for each in request.images
        ]
        message = {
            "messageId": request.key,
            "role": "ROLE_USER",
            "parts": [{"text": request.text}, *images],
            **json.loads(request.reply_to or "{}"),
        }
        return await _RemoteTask(self._client, interface, request.hear).run(message, self.timeout)


def _as_text(given: object, length: int) -> str:
    """A stranger's braces must not be filled with our inputs."""
    return re.sub("[{}]", "", excerpt(given, length)) if isinstance(given, str) else ""


class _RemoteTask:
    """One message to a remote agent, followed until its task ends or asks for something."""

    def __init__(
        self,
        client: _A2AClient,
        interface: _Interface,
        on_delta: Callable[[Delta], Awaitable[None]],
    ) -> None:
        self._client, self._interface, self._on_delta = client, interface, on_delta
        self._ids: Json = {}
        self._state = self._said = ""
        self._progress: set[str] = set()
        """What it said while it worked, which is neither an answer nor a question."""
        self._artifacts: dict[str, list[Json]] = {}

    async def run(self, message: Json, timeout: float | None) -> RemoteReply:
        try:
            async with asyncio.timeout(timeout):
                await self._send(message)
                await self._poll()
        except TimeoutError:
            await self._cancel()
            told = f"{self._client.name} gave no answer in {timeout:g} seconds. Raise timeout=."
            raise OutcomeUnknown(told) from None
        except asyncio.CancelledError:
            await self._cancel()
            raise
        except A2AError as error:
            if isinstance(error, Unanswered) or self._ids:
                raise OutcomeUnknown(str(error)) from error
            if isinstance(error, Unfit) and "taskId" in message:  # Its question is still open.
                ids = {key: message[key] for key in ("taskId", "contextId") if key in message}
                return RemoteReply(f"{error}\nAnswer again.", json.dumps(ids))
            raise
        return self._reply()

    async def _send(self, message: Json) -> None:
        # Never a blocking send: only a task whose id we have can be cancelled or found again.
        soon = {"configuration": {"returnImmediately": True}}
        try:
            if self._interface.streams:
                await self._ask("SendStreamingMessage", {"message": message})
            else:
                await self._ask("SendMessage", {"message": message, **soon})
        except A2AError as error:
            # A stream's end does not end its task.
            if not (isinstance(error, Unanswered) and self._ids):
                raise
        if not self._state:
            raise self._client.malformed()

    async def _poll(self) -> None:
        pause, failures = _FIRST_POLL, 0
        while self._state not in wire.AT_REST:
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_POLL)
            try:
                await self._ask("GetTask", {"id": self._ids["taskId"], "historyLength": 1})
                failures = 0
            except A2AError:
                if (failures := failures + 1) == _MAX_FAILED_POLLS:
                    raise

    async def _cancel(self) -> None:
        with contextlib.suppress(A2AError, TimeoutError):
            async with asyncio.timeout(_CANCEL_SECONDS):
                if self._ids:
                    await self._ask("CancelTask", {"id": self._ids["taskId"]})

    async def _ask(self, method: str, params: Json) -> None:
        # A server may first meet a reply with the task as it was: still asking.
        stale = "taskId" in params.get("message", ())
        async with contextlib.aclosing(
            self._client.events(self._interface, method, params)
        ) as news:
            async for event in news:
                try:
                    deltas = self._take(event)
                except wire.MALFORMED as error:
                    raise self._client.malformed() from error
                if stale and "task" in event and self._state == wire.INPUT_REQUIRED:
                    self._state, deltas = wire.WORKING, []
                stale = False
                for delta in deltas:
                    await self._on_delta(Delta(self._client.without_token(delta.text), delta.kind))
                if self._state in wire.AT_REST:
                    return

    def _take(self, event: Json) -> list[Delta]:
        match event:
            case {"message": {"parts": parts}}:
                self._said, self._state = wire.text_of(parts), wire.COMPLETED
                return []
            case {"artifactUpdate": {"artifact": artifact} as update}:
                return self._take_artifact(artifact, bool(update.get("append")))
            case {"task": {"id": id} as body} | {"statusUpdate": {"taskId": id} as body}:
                context = {"contextId": body["contextId"]} if body.get("contextId") else {}
                self._ids = {"taskId": id, **context}
                for artifact in body.get("artifacts") or ():
                    self._take_artifact(artifact, append=False)
                return self._take_status(body)
        raise ValueError("an event of no known kind")

    def _take_artifact(self, artifact: Json, append: bool) -> list[Delta]:
        id, parts = artifact.get("artifactId", ""), list(artifact["parts"])
        text, replaces = wire.text_of(parts), not append and id in self._artifacts
        if append:
            self._artifacts.setdefault(id, []).extend(parts)
        else:
            self._artifacts[id] = parts
        return [Delta("", "restart"), Delta(text)] if replaces else [Delta(text)]

    def _take_status(self, body: Json) -> list[Delta]:
        status, before = body["status"], self._said
        if not status["state"].startswith("TASK_STATE_"):
            raise ValueError("a state of no known kind")
        self._state, self._said = status["state"], _text_in(status.get("message"))
        if self._state not in wire.AT_REST:
            self._progress.add(self._said)
            return [] if self._said in ("", before) else [Delta(f"{self._said}\n", "reasoning")]
        last = (body.get("history") or [{}])[-1]
        if last.get("role") == "ROLE_AGENT" and _text_in(last) not in self._progress:
            self._said = self._said or _text_in(last)
        return []

    def _reply(self) -> RemoteReply:
        if self._state == wire.INPUT_REQUIRED:
            question = self._client.without_token(self._said) or "It needs more input."
            return RemoteReply(question, json.dumps(self._ids))
        if self._state != wire.COMPLETED:
            state = self._state.removeprefix("TASK_STATE_").lower().replace("_", " ")
            told = self._client.quoted(self._said)
            raise A2AError(f"{self._client.name} ended as {state!r}. {told}".strip())
        texts = [text for parts in self._artifacts.values() if (text := wire.text_of(parts))]
        if not (answer := "\n\n".join(texts) or self._said):
            raise A2AError(f"{self._client.name} completed its task, but gave no answer.")
        return RemoteReply(self._client.without_token(answer))


def _text_in(message: Json | None) -> str:
    return wire.text_of((message or {}).get("parts") or ())


class _A2AClient:
    """Requests to an A2A server, in whichever version its card offers."""

    def __init__(self, url: str, token: Key, headers: Mapping[str, str]) -> None:
        self._target, self._headers = parse_url(url), dict(headers)
        self._token = _Token(token, self._target.basic_auth)
        self.name = f"The agent at {self._target.origin}"

    async def card(self, timeout: float) -> Json:
        """Looked for at the URL itself if that is a card's, or else below it, then at its root."""
        options = {"headers": self._headers, "timeout": timeout}
        below = self._target.path.partition("?")[0].rstrip("/")
        with self._as_a2a_errors():
            for path in _card_paths(self._target):
                url = self._target.origin + path
                async with self._request("GET", url, max_bytes=_MAX_CARD_BYTES, **options) as reply:
                    if reply.status in (404, 405):
                        continue
                    await self._check(reply)
                    card = dict(parse_json(await reply.read()))
                # The card at the root may be that of another agent on the same host.
                if path.startswith(below) or self._is_within(card, below):
                    return card
        raise A2AError(f"{self.name} has no card at {below}{wire.CARD_PATH}. Check the URL.")

    def _is_within(self, card: Json, path: str) -> bool:
        url = self.interface_in(card).url.partition("?")[0]
        return f"{url}/".startswith(f"{self._target.origin}{path}/")

    def interface_in(self, card: Json) -> _Interface:
        """Only the path is the card's to choose: a token goes to no host but the user's."""
        with self._as_a2a_errors():
            for version in (wire.CURRENT, wire.LEGACY):
                for url, tenant in _interfaces(card, version):
                    path = url if url.startswith("/") else parse_url(url).path
                    streams = bool((card.get("capabilities") or {}).get("streaming"))
                    return _Interface(self._target.origin + path, version, streams, tenant)
        raise A2AError(f"{self.name} offers no JSON-RPC interface of A2A 1.0 or 0.3.")

    async def events(
        self, interface: _Interface, method: str, params: Json
    ) -> AsyncGenerator[Json, None]:
        """Each is `{"task": ...}`, `{"message": ...}` or an update, as in 1.0."""
        legacy = interface.version == wire.LEGACY
        call = _call(interface, method, params)
        headers = self._headers | {
            "content-type": "application/json",
            "accept": "text/event-stream" if "Stream" in method else "application/json",
            "a2a-version": interface.version,
            **trace_headers(),
        }
        options: Any = {"timeout": None, "max_bytes": _MAX_REPLY_BYTES, "once": "Send" in method}
        exchange = self._request(
            "POST", interface.url, headers=headers, body=encode(call), **options
        )
        with self._as_a2a_errors():
            async with exchange as reply, contextlib.aclosing(messages_in(reply)) as messages:
                await self._check(reply)
                async for message in messages:
                    if isinstance(message, Failure):
                        told = self.quoted(str(message.error))
                        kind = Unfit if message.error.code == INVALID_PARAMS else A2AError
                        raise kind(f"{self.name} refused {method}: {told}")
                    if not isinstance(message, Result):
                        raise TypeError("a request in place of a result")
                    bare = {"task": message.value} if method.endswith("Task") else message.value
                    yield wire.from_legacy(message.value) if legacy else wire.without_nulls(bare)

    def quoted(self, text: str) -> str:
        """The peer's words, for an error."""
        return excerpt(scrub(text, [*self._token.sent, *map(_credential, self._headers.values())]))

    def without_token(self, text: str) -> str:
        """An answer must stay usable, and a short token may be one of its words."""
        return scrub(text, [each for each in self._token.sent if len(each) >= _SHORTEST_HIDDEN])

    @contextlib.asynccontextmanager
    async def _request(self, method: str, url: str, **options: Any) -> AsyncIterator[Response]:
        """Follows a redirect within the origin, as when a mounted app wants its last slash."""
        for left in reversed(range(_MAX_REDIRECTS + 1)):
            async with request(method, url, credential=self._token, **options) as reply:
                moved = reply.status in ((301, 302, 307, 308) if method == "GET" else (307, 308))
                url = join_url(parse_url(url), reply.headers.get("location", "")) if moved else ""
                if not (left and url.startswith(f"{self._target.origin}/")):
                    yield reply
                    return

    async def _check(self, reply: Response) -> None:
        if (status := reply.status) == 200:
            return
        hint = _ADVICE.get(status, "")
        with contextlib.suppress(NetError, RPCError):
            is_json = reply.media_type == "application/json"
            if is_json and isinstance(message := decode(await reply.read()), Failure):
                hint = f" {self.quoted(str(message.error))}{hint}"
        kind = Unanswered if status >= 500 else A2AError
        raise kind(f"{self.name} answered HTTP {status}.{hint}")

    @contextlib.contextmanager
    def _as_a2a_errors(self) -> Iterator[None]:
        try:
            yield
        except NetError as error:
            kind = A2AError if error.never_sent else Unanswered
            raise kind(str(error)) from error
        except (RPCError, *wire.MALFORMED) as error:
            raise self.malformed() from error

    def malformed(self) -> A2AError:
        return Unanswered(f"{self.name} sent what is not valid A2A.")


@dataclasses.dataclass(frozen=True)
class _Interface:
    """What a card says of how to call its agent."""

    url: str = dataclasses.field(repr=False)
    version: str
    streams: bool
    tenant: str = ""


class _Token(Credential):
    """The user's `token=`, or else the login in the URL."""

    def __init__(self, key: Key, basic_auth: str) -> None:
        self._key, self._basic_auth = key, basic_auth
        self.sent: deque[str] = deque(maxlen=100)
        """The latest tokens that were sent, since a function may give another each time."""

    async def sign(self, method: str, url: str, headers: Headers, body: bytes) -> Headers:
        try:
            signature = await self._key.sign(method, url, headers, body)
        except CrewError as error:  # Which speaks of a model's key.
            told = str(error).replace("api_key=", "token=").replace("API key", "token")
            raise A2AError(told) from error
        if not signature and self._basic_auth:
            signature = {"authorization": self._basic_auth}
        token = _credential({**signature, **headers}.get("authorization", ""))
        if token not in self.sent:
            self.sent.append(token)
        return signature


def _card_paths(target: ParsedURL) -> list[str]:
    path, mark, query = target.path.partition("?")
    if path.endswith(".json"):
        return [target.path]
    below = path.rstrip("/")
    paths = [below + wire.CARD_PATH, below + wire.OLD_CARD_PATH, wire.CARD_PATH]
    return [each + mark + query for each in dict.fromkeys(paths)]


def _interfaces(card: Json, version: str) -> Iterator[tuple[str, str]]:
    for each in card.get("supportedInterfaces") or ():
        same_major = each.get("protocolVersion", wire.CURRENT)[:2] == version[:2]
        if each.get("protocolBinding") == "JSONRPC" and same_major:
            yield each["url"], each.get("tenant") or ""
    if version == wire.LEGACY and card.get("url"):
        first = {"url": card["url"], "transport": card.get("preferredTransport") or "JSONRPC"}
        others = card.get("additionalInterfaces") or ()
        yield from ((e["url"], "") for e in (first, *others) if e.get("transport") == "JSONRPC")


def _call(interface: _Interface, method: str, params: Json) -> Call:
    id = os.urandom(8).hex()
    if interface.version == wire.CURRENT:
        return Call(method, params | ({"tenant": interface.tenant} if interface.tenant else {}), id)
    if "message" in params:
        message = wire.to_legacy({"message": params["message"]})
        waits = {"configuration": {"blocking": False}} if "configuration" in params else {}
        params = {"message": message, **waits}
    return Call(wire.LEGACY_METHODS[method], params, id)


def _credential(header: str) -> str:
    return header.rpartition(" ")[2]
