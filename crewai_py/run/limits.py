"""Limits on what a run may spend, and on how fast the runs that share an account call it.

Requests under a rate limit are served oldest first. One that is under several limits takes its
place in all at one moment, so that no place goes stale. It queues for them slowest first, and is in
no faster limit's queue while a slower one has no room, so an agent's low limit does not hold up a
shared account.

A queue is served by a worker thread, not by the loop of its first request: that loop may be held
up by a blocking kickoff which is further back in the same queue.
"""

from __future__ import annotations

import asyncio
import bisect
import itertools
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from crewai_py._util.checks import expect, expect_count, expect_positive, strict_keywords
from crewai_py._util.frozen import frozen
from crewai_py._util.lazy import lists_keywords
from crewai_py._util.threads import fork_safe_lock, on_fork, on_worker
from crewai_py.errors import ConfigError, LimitExceeded
from crewai_py.outputs import Usage
from crewai_py.run.prices import Price, check_price, cost_at

_BILLED = ("prompt_tokens", "completion_tokens", "cached_prompt_tokens", "cache_write_tokens")


@lists_keywords
@strict_keywords
@frozen(kw_only=True)
class Limits:
    """Bounds on a whole run: its tasks, delegations, checks and nested crews."""

    model_calls: int | None = None
    """Exact, also among parallel tasks. A provider's own retries count as one call."""
    tool_calls: int | None = None
    """Exact. Only calls that reach a tool count: not refused, blocked or cached ones."""
    tokens: int | None = None
    """Checked before each model call, so the calls under way when it is reached go over it."""
    cost: float | None = None
    """In the currency of the prices; checked like `tokens`."""
    seconds: float | None = None
    """Interrupts any model call or tool that is running."""
    prices: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """By model name, each like a model's `price`, which it overrules."""

    def __post_init__(self) -> None:
        for name in ("model_calls", "tool_calls", "tokens"):
            if getattr(self, name) is not None:
                expect_count(getattr(self, name), f"Limits({name}=)")
        expect_positive(self.cost, "Limits(cost=)")
        expect_positive(self.seconds, "Limits(seconds=)")
        wanted = '{"model": (input, output)}, per million tokens'
        expect(isinstance(self.prices, Mapping), "Limits(prices=)", wanted, self.prices)
        for name, price in self.prices.items():
            check_price(price, f"Limits(prices=) for {name!r}")


class Budget:
    """What has been spent against one `Limits`. Threads may share it."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._spent: dict[str, float] = {"model_calls": 0, "tool_calls": 0, "tokens": 0, "cost": 0}
        self._lock = threading.Lock()
        self.counts_tokens = limits.tokens is not None or limits.cost is not None
        self.warned: set[str] = set()
        """The warnings about usage and prices that have been given, so that each comes once."""
        self._unpriced_model: str | None = None
        self._model_prices: dict[str, Price] = {}
        """The models' own, as they become known."""
        self._carried: dict[str, Usage] = {}
        """By model, what was used before a resume at no known cost."""
        self._carried_cost = 0.0

    def admit(self, counter: str) -> None:
        """Count one of "model_calls" or "tool_calls", or raise if there is no room for it."""
        with self._lock:
            if refusal := self.refusal(counter):
                raise refusal
            self._spent[counter] += 1

    def refusal(self, counter: str = "model_calls") -> LimitExceeded | None:
        for name in (counter, "tokens", "cost") if counter == "model_calls" else (counter,):
            limit = getattr(self.limits, name)
            if limit is not None and self._spent[name] >= limit:
                return LimitExceeded(
                    f"Reached Limits({name}={limit}), having used {self._spent[name]:.10g}. "
                    "Raise the limit to go further.",
                    limit=name,
                )
        if counter == "model_calls" and self.limits.cost is not None and self._unpriced_model:
            return LimitExceeded(_needs_price(self._unpriced_model), limit="cost")
        return None

    def overruns(self) -> list[str]:
        return [
            f"The last replies took the run over Limits({name}={limit}), to {spent:.10g}."
            for name, spent in self._spent.items()
            if (limit := getattr(self.limits, name)) is not None and spent > limit
        ]

    def cost_of(self, usage: Usage, model: str) -> float | None:
        """By `Limits(prices=)`, if that has the model."""
        return cost_at(price, usage, model) if (price := self._listed_price(model)) else None

    def spend(self, usage: Usage, model: str, cost: float | None) -> None:
        with self._lock:
            self._spent["tokens"] += usage.total_tokens
            if cost is None:
                self._unpriced_model = model
            else:
                self._spent["cost"] = round(self._spent["cost"] + cost, 12)

    def carry_over(self, spent: Mapping[str, Any], model: str = "") -> None:
        """Count what a run had spent before it was resumed.

        Tokens that had no price then count at `model`'s price now, or else at the highest one.
        """
        usage = Usage(**{name: spent.get(name, 0) for name in _BILLED})
        amounts = {**spent, "tokens": usage.total_tokens}
        with self._lock:
            for name in self._spent:
                self._spent[name] = round(self._spent[name] + (amounts.get(name) or 0), 12)
            if spent.get("cost") is None and usage.total_tokens:
                self._carried[model] = self._carried.get(model, Usage()) + usage
                self._price_what_is_carried()

    def expect_model(self, model: str, price: Price | None, *, reports_cost: bool) -> None:
        """Hear of a model before it is called. Raise if `Limits(cost=)` could not hold on it."""
        if price and model not in self._model_prices:
            with self._lock:
                self._model_prices[model] = price
                self._price_what_is_carried()
        is_known = price or reports_cost or self._listed_price(model)
        if self.limits.cost is not None and not is_known:
            raise ConfigError(_needs_price(model))

    def _price_what_is_carried(self) -> None:
        """Again, since a model's own price is known only once its crew starts."""
        own = {name: self._listed_price(name) or each for name, each in self._model_prices.items()}
        known, total = {**own, **self.limits.prices}, 0.0
        for model, usage in self._carried.items():
            price = self._listed_price(model) or own.get(model)
            prices = {model: price} if price else known
            total += max((cost_at(each, usage, name) for name, each in prices.items()), default=0)
        self._spent["cost"] = round(self._spent["cost"] + total - self._carried_cost, 12)
        self._carried_cost = total

    def _listed_price(self, model: str) -> Price | None:
        prices = self.limits.prices
        with_prefix = (price for name, price in prices.items() if name.partition("/")[2] == model)
        return prices.get(model) or next(with_prefix, None)


def _needs_price(model: str) -> str:
    return (
        f"Limits(cost=) cannot hold without a price for the model {model!r}. Give the model "
        f"price=(input, output), per million tokens, or add prices={{{model!r}: (input, output)}}."
    )


# Rates


_lock = fork_safe_lock()
"""For every window and queue."""
_queues: dict[RateLimit, _Queue] = {}
"""Those that are being served."""
on_fork(after_in_child=_queues.clear)
_arrivals = itertools.count()
_arrival = attrgetter("arrival")


@strict_keywords
class RateLimit:
    """At most so many model requests and tokens in any `seconds`, across all runs that share it.

    Requests wait for room in the order that they came. A request's tokens are estimated from the
    prompt until the reply says how many it took.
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

    def __deepcopy__(self, memo: object) -> RateLimit:
        return self  # A copied crew still talks to the same account.

    def _seconds_used(self, tokens: int) -> float:
        """How much of a window one request uses up."""
        by_requests = 1 / self.requests if self.requests else 0
        by_tokens = tokens / self.tokens if self.tokens else 0
        return self.seconds * max(by_requests, by_tokens)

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
        with _lock:
            if self.counted:
                self.limit._tokens_in_window += tokens - self.tokens
                self.tokens = tokens
                if queue := _queues.get(self.limit):
                    queue.changed.notify()


async def wait_for_room(limits: Sequence[RateLimit], tokens: int) -> list[Ticket]:
    with _lock:
        request = _Waiter(limits, tokens)
        request.advance()
    if request.tickets.done():
        return request.tickets.result()
    try:
        tickets = await asyncio.wrap_future(request.tickets)
    except asyncio.CancelledError:
        with _lock:
            request.queue_for([])
        raise
    for ticket in tickets:
        ticket.time = time.monotonic()  # A busy loop sends it later than it was let through.
    return tickets


class _Waiter:
    """Its methods need the lock."""

    def __init__(self, limits: Sequence[RateLimit], tokens: int) -> None:
        self.arrival = next(_arrivals)
        self.tickets: Future[list[Ticket]] = Future()
        self._limits = sorted(set(limits), key=lambda limit: -limit._seconds_used(tokens))
        self._tokens = tokens
        self._queued_for: list[RateLimit] = []

    def advance(self) -> float:
        """Take a place in every limit, or else queue. Returns how soon to try again."""
        now = time.monotonic()
        for count, limit in enumerate(self._limits, 1):
            first = _queues[limit].first if limit in _queues else None
            is_behind = first and first.arrival < self.arrival
            wait = limit.seconds if is_behind else limit._wait_needed(now, self._tokens)
            if wait > 0:
                self.queue_for(self._limits[:count])
                return wait
        self.queue_for([])
        if self.tickets.set_running_or_notify_cancel():
            self.tickets.set_result([limit._take(now, self._tokens) for limit in self._limits])
        return 0

    def queue_for(self, limits: list[RateLimit]) -> None:
        """Be in the queues of `limits`, which are the first few of its own, and in no other."""
        for limit in self._queued_for[len(limits) :]:
            _queues[limit].remove(self)
        for limit in limits[len(self._queued_for) :]:
            if limit not in _queues:
                _queues[limit] = _Queue(limit)
            _queues[limit].add(self)
        self._queued_for = limits


class _Queue:
    """The requests that wait for one limit, oldest first."""

    def __init__(self, limit: RateLimit) -> None:
        self.changed = threading.Condition(_lock)
        self._requests: list[_Waiter] = []
        on_worker(lambda: self._serve(limit))

    @property
    def first(self) -> _Waiter | None:
        return self._requests[0] if self._requests else None

    def add(self, request: _Waiter) -> None:
        bisect.insort(self._requests, request, key=_arrival)
        if request is self.first:
            self.changed.notify()

    def remove(self, request: _Waiter) -> None:
        if request is self.first:
            self.changed.notify()
        del self._requests[bisect.bisect_left(self._requests, request.arrival, key=_arrival)]

    def _serve(self, limit: RateLimit) -> None:
        with _lock:
            while request := self.first:
                wait = request.advance()
                if request is self.first:
                    self.changed.wait(min(wait, threading.TIMEOUT_MAX))
            del _queues[limit]
