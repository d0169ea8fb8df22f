"""Sends an agent's words to the run's stream, while its reply is still arriving.

Telling answer text from reasoning and markup is a best guess until the reply is whole. Then the
tool mode has the last word, and the stream is corrected.

Invariant: once a task's answer is accepted, its "token" events since its last "discard" spell
exactly that answer.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from typing import Literal, Protocol

from crewai_py._util.lazy import regex
from crewai_py.engine.markup import (
    CALL_OPENERS,
    END_OF_THINKING,
    FRAMING,
    LONE_CLOSERS,
    UNMARKED_CALL,
    any_of,
    folded,
)
from crewai_py.llm.messages import Delta
from crewai_py.run.events import EventQueue
from crewai_py.run.step import Step

Piece = tuple[Literal["token", "reasoning", "discard"], str]

_DECORATION = " \t>#`*_-"
_KEYWORDS = ("thought:", "action:", "final answer:")
_TAGS = [*CALL_OPENERS, *END_OF_THINKING, *LONE_CLOSERS, *FRAMING]
_TAG = any_of(_TAGS)
_TAG_BEGINNINGS = {tag[:length] for tag in map(folded, _TAGS) for length in range(1, len(tag))}
_MAY_BEGIN_A_TAG = regex(r"(?=[^\w\s]|(?:(?<=\n)|(?<=\n ))\w)")
_FRAMING, _LONE_CLOSERS = set(map(folded, FRAMING)), set(map(folded, LONE_CLOSERS))
# What may yet turn out to be an `UNMARKED_CALL`.
_UNDECIDED = regex(r'\[[\w.-]*(?:\(\w*)?|\[?\s*\{\s*(?:"\w{0,4}|"name"[^,]*(?:,\s*"?\w{0,5})?)?')
_LONGEST_UNDECIDED = 100
_LINE_KEYWORD = r"^[ \t>#`*_-]{0,12}(?:thought|action|final answer)[*_]{0,3}:"
_MARKERS = {
    "prose": regex(f"{_TAG}|(?i:{_LINE_KEYWORD})", re.MULTILINE),
    "answer": regex(_TAG),
    "thought": regex(r"[*_]{0,3}(?:action|final answer)[*_]{0,3}:", re.IGNORECASE),
    "call": regex(r"(?!)"),
    **END_OF_THINKING,  # While it thinks, the state is the marker that opened the block.
}
_LONGEST_MARKER = max(map(len, _TAGS))


class Live(Protocol):
    def feed(self, text: str) -> list[Piece]: ...

    def finish(self) -> list[Piece]: ...


class LiveText:
    """Feed it the reply in pieces cut anywhere. It holds back only what may become a marker."""

    def __init__(self, react: bool = False) -> None:
        self._react = react
        self._state = self._before_think = "prose"
        self._held = "\n"  # A marker can start only after a line break, so one comes first.
        self._started = False
        self._bold = ""

    def feed(self, text: str) -> list[Piece]:
        pieces: list[Piece] = []
        text = self._held + text
        while found := _MARKERS[self._state].search(text, 1 if self._state == "prose" else 0):
            if _is_unfinished_tag(text, found.start()):  # One marker may begin a longer one.
                break
            pieces += self._emit(text[: found.start()].rstrip())
            pieces += self._enter(found[0])
            text = ("\n" if self._state == "prose" else "") + text[found.end() :]
        safe = self._safe_length(text)
        self._held = text[safe:]
        return pieces + self._emit(text[:safe])

    def finish(self) -> list[Piece]:
        """The rest of the reasoning. The rest of an answer comes from the tool mode."""
        return [] if self._state in ("prose", "answer") else self._emit(self._held)

    def _enter(self, written: str) -> list[Piece]:
        if self._state in END_OF_THINKING:
            self._state = self._before_think
            return []
        if (tag := folded(written)) in END_OF_THINKING:
            self._before_think, self._state = self._state, tag
            return []
        if tag in _FRAMING:
            return []
        self._started = False
        marker = written.lower().strip(_DECORATION)
        if tag in _LONE_CLOSERS:  # The server's template had opened the block.
            self._state = "prose"
            return [("discard", "")]
        if marker.startswith("final"):
            opened = re.search(r"([*_]*)final answer:", written, re.IGNORECASE)
            self._state, self._bold = "answer", opened[1] if opened else ""
            return [("discard", "")]
        self._state = "thought" if marker.startswith("thought") else "call"
        return [("discard", ""), ("reasoning", written)]

    def _emit(self, text: str) -> list[Piece]:
        if self._state not in ("prose", "answer"):
            return [("reasoning", text)] if text else []
        if not self._started:
            while self._bold and text.startswith(self._bold[0]):
                text, self._bold = text[1:], self._bold[1:]
            text = text.lstrip()
            if text.startswith(("{", "[")) and UNMARKED_CALL.match(text):
                self._state = "call"
                return [("reasoning", text)]
            self._started = bool(text)
            if text and not self._react:
                self._state = "answer"  # Unasked for, keywords count only at the very start.
        return [("token", text)] if text else []

    def _safe_length(self, text: str) -> int:
        if self._state not in ("prose", "answer"):
            return max(len(text) - _LONGEST_MARKER, 0)
        window = max(len(text) - _LONGEST_MARKER, 0)
        opening = "" if self._started or len(text) > _LONGEST_UNDECIDED else text.lstrip()
        if _UNDECIDED.fullmatch(opening) and not UNMARKED_CALL.match(opening):
            return 0
        starts = (found.start() for found in _MAY_BEGIN_A_TAG.finditer(text, window))
        safe = next((at for at in starts if _is_unfinished_tag(text, at)), len(text))
        line = text.rfind("\n", window)
        if self._state == "prose" and line >= 0:
            start = text[line + 1 :].lower().strip(_DECORATION)
            if any(keyword.startswith(start) for keyword in _KEYWORDS):
                safe = min(safe, line)
        # An answer ends with no white space, so that waits for the next word.
        return max(len(text[:safe].rstrip()), safe - _LONGEST_MARKER)


def _is_unfinished_tag(text: str, start: int) -> bool:
    return len(text) - start < _LONGEST_MARKER and folded(text[start:]) in _TAG_BEGINNINGS


_LONGEST_OPENING = 400
# Up to the closing quote, or to an escape that has not all come. A surrogate waits for its pair.
_WHOLE_CHARACTERS = regex(
    r'(?:[^"\\]|\\["\\/bfnrt]|\\ud[89ab][0-9a-f]{2}\\u[0-9a-f]{4}|\\u(?!d[89ab])[0-9a-f]{4})*+',
    re.IGNORECASE,
)
_LONGEST_ESCAPE = 12


class LiveJson:
    """Feed it the reply in pieces cut anywhere. Only the key `ending` holds an answer."""

    def __init__(self, ending: str | None) -> None:
        self._opening = f'{{"{ending}":"'
        self._state = "opening" if ending else "closed"
        self._held = ""

    def feed(self, text: str) -> list[Piece]:
        if self._state == "closed":
            return []
        self._held += text
        if self._state == "opening":
            self._open()
        return self._decode() if self._state == "text" else []

    def finish(self) -> list[Piece]:
        return []

    def _open(self) -> None:
        *before, rest = self._held.split('"', self._opening.count('"'))
        if "".join('"'.join([*before, ""]).split()) == self._opening:
            self._state, self._held = "text", rest
        elif len(self._held) > _LONGEST_OPENING:
            self._state = "closed"

    def _decode(self) -> list[Piece]:
        found = _WHOLE_CHARACTERS.match(self._held)
        whole = found[0] if found else ""
        self._held = self._held[len(whole) :]
        try:
            text = json.loads(f'"{whole}"', strict=False)
        except ValueError:  # The tool mode has the last word on a misspelt escape.
            text, self._state = "", "closed"
        if self._held.startswith('"') or len(self._held) > _LONGEST_ESCAPE:
            self._state = "closed"
        return [("token", text)] if text else []


class TokenStream:
    def __init__(self, step: Step, queue: EventQueue, *, live: bool, aside: bool) -> None:
        """An aside, such as a coworker's reply, is not the task's answer, so it is reasoning."""
        self.live = live
        self._step, self._queue, self.is_aside = step, queue, aside
        self._shown: list[str] = []
        self._new_reader: Callable[[], Live] = LiveText
        self._text: Live = LiveText()

    def begin_reply(self, new_reader: Callable[[], Live] = LiveText) -> None:
        self.discard()
        self._new_reader, self._text = new_reader, new_reader()

    async def hear(self, delta: Delta) -> None:
        await self._queue.room()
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
        if self.is_aside:
            return
        if not answer.startswith("".join(self._shown)):
            self.discard()
        if rest := answer[sum(map(len, self._shown)) :]:
            self._send([("token", rest)])

    def discard(self) -> None:
        if self._shown:
            self._shown.clear()
            self._queue.put(self._step.event("discard"))

    def _send(self, pieces: Iterable[Piece]) -> None:
        for kind, text in pieces:
            if kind == "discard":
                self.discard()
            elif kind == "reasoning" or self.is_aside:
                self._queue.put(self._step.event("reasoning", text=text))
            else:
                self._shown.append(text)
                self._queue.put(self._step.event("token", text=text))
