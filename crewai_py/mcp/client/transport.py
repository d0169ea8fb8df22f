"""Matches requests with their replies, however the messages travel."""

from __future__ import annotations

import abc
import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from crewai_py.mcp.client.errors import Fault
from crewai_py.net.jsonrpc import METHOD_NOT_FOUND, Call, Failure, Id, Message, Result, RPCError

MAX_MESSAGE_BYTES = 32 * 2**20
TOO_LARGE = f"sent a message over the limit of {MAX_MESSAGE_BYTES >> 20} MiB."

_MAX_UNSENT = 100  # A server that asks and never listens gets no more answers.
_LAST_WORDS_SECONDS = 1.0

Listener = Callable[[dict[str, Any]], None]
"""Hears the parameters of a request's progress notifications."""


class Transport(abc.ABC):
    def __init__(self) -> None:
        self.version = ""
        """Of the protocol, once it is agreed."""
        self.fault: Fault | None = None
        """Why it can carry no more."""
        self._waiting: dict[Id | None, tuple[asyncio.Future[Any], Listener | None]] = {}
        self._unsent: set[asyncio.Task[None]] = set()

    async def open(self) -> None:  # noqa: B027
        """Called once, before anything is sent."""

    @abc.abstractmethod
    async def send(self, message: Message, headers: Mapping[str, str]) -> None:
        """Raises `Fault`. What comes back, now or later, goes to `receive`."""

    @abc.abstractmethod
    async def _release(self, hurry: bool) -> None: ...

    def fallback(self, fault: Fault) -> Transport | None:
        """What to try the legacy handshake on, after the handshake here ended in `fault`."""
        return None

    def cancels_by_leaving(self) -> bool:
        """Whether the server can tell, unprompted, that nobody waits for a reply any more."""
        return False

    def symptoms(self) -> tuple[str, str]:
        """What might explain a silence: our words, and the server's."""
        return "", ""

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    async def ask(
        self, call: Call, headers: Mapping[str, str], listener: Listener | None = None
    ) -> Any:
        if self.fault:
            raise Fault(self.fault.what, self.fault.quote, stale=True)
        reply = asyncio.get_running_loop().create_future()
        self._waiting[call.id] = reply, listener
        sending = asyncio.create_task(self._carry(call, headers, reply))
        try:
            return await reply
        except asyncio.CancelledError:
            self._cancel(call.id)
            raise
        finally:
            del self._waiting[call.id]
            sending.cancel()

    def receive(self, message: Message) -> None:
        match message:
            case Call("notifications/progress", {"progressToken": int(token)}, None):
                if token in self._waiting and (listener := self._waiting[token][1]):
                    listener(message.params)
            case Call(_, _, None):
                pass
            case Call("ping", _, id):
                self._send_soon(Result(id, {}))
            case Call(_, _, id):
                refusal = RPCError("This client does not offer that.", code=METHOD_NOT_FOUND)
                self._send_soon(Failure(id, refusal))
            case Result(id, value):
                self._settle(id, value)
            case Failure(id, error):
                # With no id, it can only be told whose it is if one request is waiting.
                lone = id is None and len(self._waiting) == 1
                self._settle(next(iter(self._waiting)) if lone else id, refused(error))

    def fail(self, what: str, quote: str = "") -> None:
        """No reply will come any more."""
        self.fault = self.fault or Fault(what, quote)
        for id in self._waiting:
            self._settle(id, Fault(what, quote, unanswered=True))

    async def close(self, hurry: bool = False) -> None:
        """With `hurry`, a server that has let us down is not given long to finish."""
        hurry = hurry or self.fault is not None
        for id in self._waiting:
            self._cancel(id)
        self.fail("was closed before it answered.")
        if self._unsent:
            await asyncio.wait(self._unsent, timeout=_LAST_WORDS_SECONDS / (4 if hurry else 1))
        for task in self._unsent:
            task.cancel()
        await self._release(hurry)

    async def _carry(
        self, call: Call, headers: Mapping[str, str], reply: asyncio.Future[Any]
    ) -> None:
        try:
            await self.send(call, headers)
        except Exception as error:
            if not reply.done():
                reply.set_exception(error)

    def _settle(self, id: Id | None, outcome: Any) -> None:
        if id in self._waiting and not (reply := self._waiting[id][0]).done():
            (reply.set_exception if isinstance(outcome, Fault) else reply.set_result)(outcome)

    def _cancel(self, id: Id | None) -> None:
        if self.version and not self.cancels_by_leaving():  # A handshake is never cancelled.
            self._send_soon(Call("notifications/cancelled", {"requestId": id}))

    def _send_soon(self, message: Message) -> None:
        if not self.fault and len(self._unsent) < _MAX_UNSENT:
            task = asyncio.create_task(at_best(self.send(message, {}), 10))
            self._unsent.add(task)
            task.add_done_callback(self._unsent.discard)


def refused(error: RPCError, status: int | None = None) -> Fault:
    what = f"refused the request, with the code {error.code}:"
    return Fault(what, str(error), status=status, code=error.code, data=error.data)


async def at_best(courtesy: Coroutine[Any, Any, None], seconds: float) -> None:
    """For a message that nothing depends on."""
    with contextlib.suppress(Exception):
        await asyncio.wait_for(courtesy, seconds)
