"""A scripted model."""

from __future__ import annotations

import asyncio
import dataclasses
import inspect
import json
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from crewai_py._util.checks import expect, expect_flag, strict_keywords
from crewai_py._util.threads import fork_safe_lock
from crewai_py.errors import ModelError
from crewai_py.llm.base import BaseLLM, UnexpectedCall
from crewai_py.llm.messages import Delta, Reply, Request, ToolCall
from crewai_py.outputs import Usage
from crewai_py.schema import to_json

Script = Sequence[Any] | Mapping[Any, Any] | Callable[[Request], Any]


@strict_keywords
class MockLLM(BaseLLM):
    """Gives `replies`, and fails on a call that they do not cover.

    `replies` is a list; or a dict of lists, so that parallel tasks do not race; or a plain or
    async function of the `Request`. A key is a task's name, an agent's role, a pair of both, or
    a request's `purpose`.

    A reply is text, a `ToolCall` or a list of them, a whole `Reply`, an exception to raise, a
    function of the request, or any other value, which is sent as JSON. Unless a `Reply` says
    otherwise, usage is counted as one token a word.

    Asked to summarise its own agent's history, it uses no reply but those under "compaction".
    """

    def __init__(
        self,
        replies: Script = (),
        native_tools: bool = False,
        *,
        model: str = "mock",
        context_window: int | None = None,
        price: Sequence[float] | None = None,
    ) -> None:
        ok = isinstance(replies, Sequence | Mapping) or callable(replies)
        expect(ok, "MockLLM()", "a list, a dict of lists or a function", replies)
        expect_flag(native_tools, "MockLLM(native_tools=)")
        self.model, self.native_tools, self.context_window = model, native_tools, context_window
        self.price = price
        self.requests: list[Request] = []
        """Every request so far, in order."""
        self._function = replies if callable(replies) else None
        self._scripts: dict[Any, deque[Any]] = {}
        if isinstance(replies, Mapping):
            self._scripts = {key: deque(_as_list(script)) for key, script in replies.items()}
        elif not self._function:
            self._scripts[None] = deque(_as_list(replies))
        self._lock = fork_safe_lock()

    async def complete(self, request: Request) -> Reply:
        await asyncio.sleep(0)  # As a real model does, let other work and cancellation in.
        scripted = self._next(request)
        if callable(scripted) and not isinstance(scripted, type):
            scripted = scripted(request)
            if inspect.isawaitable(scripted):
                scripted = await scripted
        reply = self._as_reply(scripted, request)
        if request.listener:
            if reply.reasoning:
                await request.listener(Delta(reply.reasoning, "reasoning"))
            for word in re.findall(r"\s*\S+|\s+", reply.text):
                await request.listener(Delta(word))
        return reply

    def assert_finished(self) -> None:
        """Fail unless every scripted reply has been used."""
        left = {key: list(script) for key, script in self._scripts.items() if script}
        if left:
            raise AssertionError(f"MockLLM has replies left: {left.get(None, left)!r}")

    def _next(self, request: Request) -> Any:
        task, agent = request.task, request.agent
        # A judge or a coworker asks within a task, but must not use up the task's own replies.
        if request.purpose == "task":
            keys = [(task, agent), task, agent]
        else:
            keys = [request.purpose, (task, agent), agent, task]
        with self._lock:
            self.requests.append(request)
            if request.purpose == "compaction" and agent and not self._scripts.get("compaction"):
                return "(A summary.)"
            if self._function:
                return self._function
            for key in (*keys, None):
                if self._scripts.get(key):
                    return self._scripts[key].popleft()
            raise UnexpectedCall(
                f"MockLLM has no reply for call {len(self.requests)} (task {task!r}, agent "
                f"{agent!r}, purpose {request.purpose!r}). It ends with: {request.text[-300:]!r}"
            )

    def _as_reply(self, scripted: Any, request: Request) -> Reply:
        if isinstance(scripted, BaseException) or (
            isinstance(scripted, type) and issubclass(scripted, BaseException)
        ):
            raise scripted
        if request.tools and not self.native_tools:
            raise ModelError("This MockLLM has native_tools=False.", reason="no_tools")
        reply = scripted if isinstance(scripted, Reply) else self._reply_of(scripted)
        if reply.usage != Usage():
            return reply
        words = len(reply.text.split()) + len(reply.tool_calls)
        return dataclasses.replace(reply, usage=Usage(len(request.text.split()), words))

    def _reply_of(self, scripted: Any) -> Reply:
        calls = _as_list(scripted)
        if not calls or not all(isinstance(call, ToolCall) for call in calls):
            return Reply(scripted if isinstance(scripted, str) else _json(scripted))
        if self.native_tools:
            return Reply(tool_calls=calls, finish_reason="tool_calls")
        if len(calls) == 1:
            return Reply(f"Action: {calls[0].name}\nAction Input: {_json(calls[0].arguments)}")
        listed = [{"name": call.name, "arguments": call.arguments} for call in calls]
        return Reply(f"<tool_call>{_json(listed)}</tool_call>")


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _json(value: Any) -> str:
    return json.dumps(to_json(value), ensure_ascii=False)
