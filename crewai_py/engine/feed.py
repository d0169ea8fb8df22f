"""Sends an agent's words to the run's stream.

Invariant: once a task's answer is accepted, its "token" events since its last "discard" spell
exactly that answer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from crewai_py.engine.cast import Worker
from crewai_py.engine.reading.live_text import Live, LiveText, Piece
from crewai_py.llm.messages import Delta
from crewai_py.run.node import Sink
from crewai_py.run.step import Step


class Feed:
    def __init__(self, step: Step, sink: Sink, *, live: bool, aside: bool) -> None:
        """An aside, such as a coworker's reply, is not the task's answer, so it is reasoning."""
        self.live = live
        self._step, self._sink, self._aside = step, sink, aside
        self._shown: list[str] = []
        self._new_reader: Callable[[], Live] = LiveText
        self._text: Live = LiveText()

    def begin_reply(self, new_reader: Callable[[], Live] = LiveText) -> None:
        self.discard()
        self._new_reader, self._text = new_reader, new_reader()

    async def hear(self, delta: Delta) -> None:
        await self._sink.room()
        if delta.kind == "restart":
            self.begin_reply(self._new_reader)
        elif delta.kind == "reasoning":
            self._send([("reasoning", delta.text)])
        else:
            self._send(self._text.feed(delta.text))

    def end_reply(self) -> None:
        self._send(self._text.finish())

    def settle(self, answer: str) -> None:
        """Make what has been shown equal to `answer`."""
        if self._aside:
            return
        if not answer.startswith("".join(self._shown)):
            self.discard()
        if rest := answer[sum(map(len, self._shown)) :]:
            self._send([("token", rest)])

    def discard(self) -> None:
        if self._shown:
            self._shown.clear()
            self._sink.put(self._step.event("discard"))

    def _send(self, pieces: Iterable[Piece]) -> None:
        for kind, text in pieces:
            if kind == "discard":
                self.discard()
            elif kind == "reasoning" or self._aside:
                self._sink.put(self._step.event("reasoning", text=text))
            else:
                self._shown.append(text)
                self._sink.put(self._step.event("token", text=text))


def feed_for(step: Step, worker: Worker, *, aside: bool) -> Feed | None:
    sink = step.scope.sink
    if sink is None:
        return None
    # A hook that may redact a reply must see it first.
    hooked = any(hooks.after_model for hooks in worker.hooks)
    # A nested crew's answer is not the answer of a task that the reader knows.
    nested = any(each.kind in ("tool", "check", "publish") for each in step.lineage())
    hold = step.scope.checked if sink.hold is None else sink.hold
    return Feed(step, sink, live=not (hold or hooked), aside=aside or nested)
