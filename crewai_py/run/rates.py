"""Limits on how fast models are called, shared between runs."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from crewai_py._checks import expect_count, expect_positive
from crewai_py._keywords import strict_keywords


@strict_keywords
class RateLimit:
    """At most so many model requests and tokens in any `seconds`, across all runs that share it.

    A request waits until there is room. Its tokens are estimated from the prompt until the reply
    says how many it took.
    """

    def __init__(
        self, requests: int | None = None, *, tokens: int | None = None, seconds: float = 60
    ) -> None:
        for name, value in (("requests", requests), ("tokens", tokens)):
            if value is not None:
                expect_count(value, f"RateLimit({name}=)", least=1)
        expect_positive(seconds or 0, "RateLimit(seconds=)")
        self.requests, self.tokens, self.seconds = requests, tokens, seconds
        self._window: deque[Ticket] = deque()
        self._tokens_in_window = 0
        self._lock = threading.Lock()

    def __deepcopy__(self, memo: object) -> RateLimit:
        return self  # A copied crew still talks to the same account.

    def _wait_needed(self, now: float, tokens: int) -> float:
        while self._window and self._window[0].time <= now - self.seconds:
            expired = self._window.popleft()
            self._tokens_in_window -= expired.tokens
            expired.counted = False
        too_many = self.requests and len(self._window) >= self.requests
        too_large = self.tokens and self._tokens_in_window + tokens > self.tokens
        # A request larger than the whole allowance goes alone, rather than never.
        if self._window and (too_many or too_large):
            return self._window[0].time + self.seconds - now
        return 0

    def _take(self, now: float, tokens: int) -> Ticket:
        self._window.append(Ticket(self, now, tokens))
        self._tokens_in_window += tokens
        return self._window[-1]


@dataclass(eq=False, repr=False)
class Ticket:
    """One request's place in a `RateLimit`'s window."""

    limit: RateLimit
    time: float
    tokens: int
    counted: bool = True

    def correct(self, tokens: int) -> None:
        with self.limit._lock:
            if self.counted:
                self.limit._tokens_in_window += tokens - self.tokens
                self.tokens = tokens


async def wait_for_room(limits: Sequence[RateLimit], tokens: int) -> list[Ticket]:
    """Take a place in all of `limits` at one moment, so that none goes stale during a wait."""
    ordered = sorted(set(limits), key=id)  # One order of locking, so no deadlock.
    while True:
        with contextlib.ExitStack() as held:
            for limit in ordered:
                held.enter_context(limit._lock)
            now = time.monotonic()
            wait = max(limit._wait_needed(now, tokens) for limit in ordered)
            if wait <= 0:
                return [limit._take(now, tokens) for limit in ordered]
        await asyncio.sleep(wait)


def as_rate_limit(value: int | RateLimit | None, where: str) -> RateLimit | None:
    if value is None or isinstance(value, RateLimit):
        return value
    expect_count(value, where, least=1)
    return RateLimit(value)
