"""`MCPApp`, and its two transports: streamable HTTP and stdio.

Nothing is stored for a legacy HTTP session. Its id is random, so that one client cannot cancel
another's request, and ends in a mark if the client has said that it shows forms.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, BinaryIO

from crewai_py._util.checks import expect_count, expect_text, strict_keywords
from crewai_py._util.threads import in_thread
from crewai_py.journal.base import Journal
from crewai_py.mcp import protocol
from crewai_py.mcp.server.calls import MCPCaller, shows_forms
from crewai_py.mcp.server.methods import MCPMethods, meta_of, says_modern, targets_of, unsupported
from crewai_py.net.jsonrpc import (
    INTERNAL_ERROR,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    Call,
    Failure,
    Message,
    RPCError,
    decode,
    encode,
)
from crewai_py.run.hints import Reviewer
from crewai_py.run.start import OnEvent
from crewai_py.serving.asgi import App, EventStream, HttpReply, HttpRequest, beside
from crewai_py.serving.host import in_background, until_interrupted, wait_for
from crewai_py.serving.http import MAX_BODY_BYTES, HttpError
from crewai_py.serving.targets import app_settings

_PATHS = ("/", "/mcp", "/mcp/")
_SHOWS_FORMS = "-forms"
_GRACE_SECONDS = 2  # For calls to finish after the input ends, and again for them to clean up.
_MAX_UNSENT = 1024  # Then no more is read until the client has caught up.


@strict_keywords
class MCPApp(App):
    """An MCP server whose tools are your tools, functions, agents, crews and flows.

    `targets` is a list of them, or a dict by the names to serve them under. It is an ASGI app, and
    can serve itself: over HTTP with `serve()`, or with `serve_stdio()`.

    `inputs` are given to every agent, crew and flow, and are then not the caller's to choose.
    `deps`, `journal`, `reviewer`, `decision_timeout` and `on_event` go to every kickoff. With
    `ask_caller`, the user of the calling client may decide what a paused run waits for.
    """

    def __init__(
        self,
        targets: Any,
        *,
        name: str = "crewai_py",
        version: str = "1.0.0",
        instructions: str | None = None,
        descriptions: Mapping[str, str] | None = None,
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
        expect_text(name, "MCPApp(name=)", required=True)
        expect_text(version, "MCPApp(version=)", required=True)
        expect_text(instructions, "MCPApp(instructions=)")
        expect_count(max_calls, "MCPApp(max_calls=)", least=1)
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
        self._methods = MCPMethods(
            targets_of(targets, descriptions or {}, settings),
            identity={"name": name, "version": version},
            instructions=instructions,
            ask_caller=ask_caller,
            max_calls=max_calls,
        )

    def serve_stdio(self) -> None:
        """Serve the client that started this process, until it closes our input.

        Meanwhile, all that the process prints goes to stderr. There are no tokens, and no owner.
        """
        _serve_stdio(self._methods, self._limits.max_body_bytes)

    async def _handle(self, request: HttpRequest) -> HttpReply | EventStream:
        return await _handle_http(self._methods, request)

    def _refusal(self, error: HttpError) -> HttpReply:
        code = INVALID_REQUEST if error.status < 500 else INTERNAL_ERROR
        body = encode(Failure(None, RPCError(error.message, code=code)))
        return HttpReply(body, error.status, headers=error.headers)


# Streamable HTTP: one POST for each message, answered with JSON or with a stream


async def _handle_http(methods: MCPMethods, request: HttpRequest) -> HttpReply | EventStream:
    if request.path not in _PATHS:
        raise HttpError(404, f"The MCP server is at {request.base_url}/mcp.")
    owner = request.owner()
    if request.method != "POST":
        raise HttpError(405, "This MCP server takes POST requests alone.", {"allow": "POST"})
    if request.media_type != "application/json":
        raise HttpError(415, "Send the header 'Content-Type: application/json'.")
    session = request.headers.get(protocol.SESSION_HEADER, "")
    caller = MCPCaller(owner, session, session.endswith(_SHOWS_FORMS))
    try:
        message = decode(await request.body())
    except RPCError as error:
        return HttpReply(encode(Failure(None, error)), 400)
    if isinstance(message, Call) and message.id is not None:
        return await _answer_http(methods, message, caller, request.headers)
    methods.open_requests.receive(caller, message)
    return HttpReply(status=202)


async def _answer_http(
    methods: MCPMethods, call: Call, caller: MCPCaller, headers: Mapping[str, str]
) -> HttpReply | EventStream:
    version = headers.get(protocol.VERSION_HEADER)
    modern = says_modern(call) or version in protocol.MODERN_VERSIONS
    try:
        if modern:
            _check_headers(methods, call, headers)
        elif version not in (None, *protocol.LEGACY_VERSIONS) and call.method != "initialize":
            raise unsupported(str(version))
        methods.check(call, modern=modern)
    except RPCError as error:
        # To a legacy client, a 404 means that its session has ended.
        no_such_method = 404 if modern else 200
        status = no_such_method if error.code == METHOD_NOT_FOUND else 400
        return HttpReply(encode(Failure(call.id, error)), status)
    if call.method == "tools/call" and "text/event-stream" in headers.get("accept", ""):
        return EventStream(_events(methods, call, caller, modern))
    async with beside(methods.start(call, caller, modern=modern)) as task:
        await asyncio.wait([task])
    if task.cancelled():
        return HttpReply(status=202)
    return HttpReply(encode(task.result()), headers=_new_session(call))


async def _events(
    methods: MCPMethods, call: Call, caller: MCPCaller, modern: bool
) -> AsyncIterator[bytes]:
    outbox: asyncio.Queue[Message | None] = asyncio.Queue()
    caller = dataclasses.replace(caller, outbox=outbox)
    async with beside(methods.start(call, caller, modern=modern)) as task:
        task.add_done_callback(lambda _: outbox.put_nowait(None))
        while message := await outbox.get():
            yield encode(message)
    if not task.cancelled():
        yield encode(task.result())


def _new_session(call: Call) -> dict[str, str]:
    if call.method != "initialize":
        return {}
    mark = _SHOWS_FORMS if shows_forms(call.params.get("capabilities")) else ""
    return {protocol.SESSION_HEADER: os.urandom(16).hex() + mark}


def _check_headers(methods: MCPMethods, call: Call, headers: Mapping[str, str]) -> None:
    """A gateway may have allowed the request by its headers, so the body must say the same."""
    version = meta_of(call).get(protocol.META_VERSION)
    if not isinstance(version, str):
        return  # That is the fault to report.
    target = methods.targets.get(str(call.params.get("name")))
    is_call = call.method == "tools/call"
    marks = protocol.header_marks(target.takes.schema) if target and is_call else {}
    wanted = {protocol.VERSION_HEADER: protocol.encode_header(version)}
    if version in protocol.MODERN_VERSIONS:
        wanted |= dict.fromkeys(marks, "")  # For an argument that is left out, no header.
        wanted |= protocol.routing_headers(call.method, call.params, marks)
    for name, value in wanted.items():
        if _decoded(headers.get(name, "")) != protocol.decode_header(value):
            message = f"The {name} header is missing, or does not match the request's body."
            raise RPCError(message, code=protocol.HEADER_MISMATCH)


def _decoded(value: str) -> str | None:
    try:
        return protocol.decode_header(value.strip(" \t"))
    except ValueError:
        return None


# Stdio: one JSON message on each line, for the client that started this process


def _serve_stdio(methods: MCPMethods, max_bytes: int) -> None:
    """Returns when the input ends, or on Ctrl-C or SIGTERM."""
    started: Future[_StdioServer] = Future()

    async def main(output: int) -> None:
        started.set_result(server := _StdioServer(methods, output))
        await server.run()

    with _private_pipes() as (source, output):
        ended = in_background(main(output))
        server = started.result()
        try:
            with until_interrupted():
                for line in _lines(source, max_bytes):
                    asyncio.run_coroutine_threadsafe(server.take(line), server.loop).result()
                asyncio.run_coroutine_threadsafe(server.finish(), server.loop).result()
        finally:
            server.loop.call_soon_threadsafe(server.stopping.set)
            wait_for(ended)


@contextlib.contextmanager
def _private_pipes() -> Iterator[tuple[BinaryIO, int]]:
    """Take stdin and stdout away from the rest of the process, down to their descriptors.

    Whatever a tool, a C library or a child prints then goes to stderr, and none can read a message.
    """
    source, output = os.dup(0), os.dup(1)
    with open(os.devnull, "rb") as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    try:
        sys.stdout.flush()  # What was printed earlier is usually still in the buffer.
        with open(source, "rb", closefd=False) as file, contextlib.redirect_stdout(sys.stderr):
            yield file, output
    finally:
        sys.stdout.flush()
        for copy, original in ((source, 0), (output, 1)):
            os.dup2(copy, original)
            os.close(copy)


def _lines(source: BinaryIO, max_bytes: int) -> Iterator[bytes | RPCError]:
    while line := source.readline(max_bytes + 1):
        if len(line) > max_bytes and not line.endswith(b"\n"):
            while line and not line.endswith(b"\n"):
                line = source.readline(2**16)
            message = f"The message is over this server's max_body_bytes={max_bytes}."
            yield RPCError(message, code=INVALID_REQUEST)
        elif line.strip():
            yield line


class _StdioServer:
    """Answers the lines that the main thread reads, on a loop in another thread."""

    def __init__(self, methods: MCPMethods, output: int) -> None:
        self.loop, self.stopping = asyncio.get_running_loop(), asyncio.Event()
        self._methods, self._output = methods, output
        self._outbox: asyncio.Queue[Message | None] = asyncio.Queue()
        self._caller = MCPCaller(session="stdio", outbox=self._outbox, is_local=True)
        self._shook_hands = False
        self._tasks: set[asyncio.Task[Message]] = set()

    async def run(self) -> None:
        async with beside(self._write()):
            await self.stopping.wait()
            for task in self._tasks:
                task.cancel()
            await self.finish()

    async def finish(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GRACE_SECONDS):
                while self._tasks:
                    await asyncio.wait(self._tasks)
                await self._outbox.join()

    async def take(self, line: bytes | RPCError) -> None:
        if self._outbox.qsize() >= _MAX_UNSENT:
            await self._outbox.join()
        id = None
        try:
            if isinstance(line, RPCError):
                raise line
            message = decode(line)
            if isinstance(message, Call) and (id := message.id) is not None:
                self._start(message)
            else:
                self._methods.open_requests.receive(self._caller, message)
        except RPCError as error:
            self._outbox.put_nowait(Failure(id, error))

    def _start(self, call: Call) -> None:
        modern = says_modern(call) or not (
            self._shook_hands or call.method in ("initialize", "ping")
        )
        self._methods.check(call, modern=modern)
        if call.method == "initialize":
            has_forms, self._shook_hands = shows_forms(call.params.get("capabilities")), True
            self._caller = dataclasses.replace(self._caller, shows_forms=has_forms)
        task = self._methods.start(call, self._caller, modern=modern)
        self._tasks.add(task)
        task.add_done_callback(self._reply)

    def _reply(self, task: asyncio.Task[Message]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            self._outbox.put_nowait(task.result())

    async def _write(self) -> None:
        while message := await self._outbox.get():
            with contextlib.suppress(OSError):  # The client has gone, and its input will end.
                await in_thread(functools.partial(_write_all, self._output, encode(message)))
            self._outbox.task_done()


def _write_all(descriptor: int, message: bytes) -> None:
    """With no file object, whose lock a write that is stuck would hold against our exit."""
    left = memoryview(message + b"\n")
    while left:
        left = left[os.write(descriptor, left) :]
