"""Rate limits, and the order in which waiting requests get their turn."""

import asyncio
import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from crewai_py import Agent, Crew, LimitExceeded, Limits, RateLimit, Task, Usage
from crewai_py.testing import MockLLM, Reply
from tests.support.crews import crew_of


@pytest.mark.slow
@pytest.mark.parametrize("level", ["agent", "crew"])
@pytest.mark.parametrize("rate", [{"requests": 2}, {"tokens": 205}])
def test_a_rate_limit_holds_across_the_runs_that_share_it(level, rate):
    times = []

    def model(_):
        times.append(time.monotonic())
        return Reply("ok", usage=Usage(90, 10))

    shared = {"max_rpm": RateLimit(**rate, seconds=0.1)}
    crews = [
        crew_of(MockLLM(model), **{"agent": shared} if level == "agent" else shared) for _ in "ab"
    ]
    for crew in crews * 3:
        crew.kickoff()
    assert all(later - earlier > 0.05 for earlier, later in zip(times, times[2:], strict=False))


def test_max_rpm_counts_a_minute_and_a_deadline_ends_the_wait():
    llm = MockLLM(lambda _: "ok")
    crew = crew_of(llm, max_rpm=2)
    crew.kickoff(), crew.kickoff()
    crew.limits = Limits(seconds=0.05)
    with pytest.raises(LimitExceeded, match="seconds"):
        crew.kickoff()
    assert len(llm.requests) == 2


class Desk:
    """Makes crews whose model notes the name of each request that reaches it."""

    def __init__(self):
        self.served = []

    def crew(self, name, limit, *, agent_limit=None, tokens=0, reply=None):
        async def model(request):
            self.served.append(name)
            return await reply() if reply else Reply("ok", usage=Usage(max(tokens, 100), 0))

        agent = Agent("Clerk", llm=MockLLM(model), max_rpm=agent_limit)
        return Crew([agent], [Task("Go. " + "abc " * tokens)], max_rpm=limit)

    async def start(self, *args, **keywords):
        """The run has been served, or is in a queue, before the next one starts."""
        crew, asked = self.crew(*args, **keywords), asyncio.Event()
        crew.on_event = lambda event: event.type == "llm_call_started" and asked.set()
        run = asyncio.create_task(crew.kickoff_async())
        await asked.wait()
        return run


def finish(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 20))


@pytest.mark.slow
def test_requests_are_served_in_the_order_that_they_came():
    desk, limit = Desk(), RateLimit(3, seconds=0.02)

    async def main():
        await asyncio.gather(*[await desk.start(n, limit) for n in range(30)])

    finish(main())
    assert desk.served == list(range(30))


def test_small_requests_wait_behind_a_large_one_until_it_gives_up():
    desk, limit = Desk(), RateLimit(tokens=2000)

    async def main():
        await desk.crew("first", limit, tokens=600).kickoff_async()
        large = await desk.start("large", limit, tokens=1500)
        small = await desk.start("small", limit)
        await asyncio.sleep(0.05)
        assert desk.served == ["first"]
        large.cancel()
        await small

    finish(main())
    assert desk.served == ["first", "small"]


def test_a_reply_that_took_fewer_tokens_than_estimated_makes_room_at_once():
    desk, limit = Desk(), RateLimit(tokens=2000)

    async def main():
        go = asyncio.Event()

        async def reply():
            await go.wait()
            return Reply("ok", usage=Usage(10, 0))

        first = await desk.start("first", limit, tokens=1500, reply=reply)
        second = await desk.start("second", limit, tokens=1500)
        go.set()
        await asyncio.gather(first, second)

    finish(main())
    assert desk.served == ["first", "second"]


@pytest.mark.slow
@pytest.mark.parametrize("low_on", ["agent", "crew"])
@pytest.mark.parametrize("low", [{"requests": 1}, {"tokens": 400}])
def test_a_low_limit_does_not_hold_up_the_others_on_a_shared_account(low, low_on):
    desk, low, account = Desk(), RateLimit(**low), RateLimit(2, seconds=0.02)
    on_crew, on_agent = (account, low) if low_on == "agent" else (low, account)

    async def main():
        slow = [await desk.start("slow", on_crew, agent_limit=on_agent, tokens=300) for _ in "abc"]
        await asyncio.gather(*(desk.crew("other", account).kickoff_async() for _ in range(10)))
        assert [run.done() for run in slow] == [True, False, False]

    finish(main())
    assert desk.served == ["slow"] + ["other"] * 10


@pytest.mark.slow
def test_a_blocking_kickoff_gets_past_a_request_on_the_loop_that_it_blocks():
    desk, limit = Desk(), RateLimit(1, seconds=0.1)

    async def main():
        await desk.crew("first", limit).kickoff_async()
        queued = await desk.start("queued", limit)
        blocking = desk.crew("blocking", limit)
        blocking.limits = Limits(seconds=10)
        blocking.kickoff()
        await queued

    finish(main())
    assert sorted(desk.served) == ["blocking", "first", "queued"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_limits_threads_and_deadlines_serves_all_who_stay(seed):
    chance, desk = random.Random(seed), Desk()
    limits = [
        RateLimit(3, seconds=0.01),
        RateLimit(tokens=900, seconds=0.01),
        RateLimit(5, tokens=2000, seconds=0.02),
    ]
    crews, leavers = [], set(chance.sample(range(60), 15))
    for n in range(60):
        outer, inner = chance.choices(limits, k=2)
        crews.append(desk.crew(n, outer, agent_limit=inner, tokens=chance.choice([0, 300, 1200])))
        crews[n].limits = Limits(seconds=chance.uniform(0.001, 0.05) if n in leavers else 20)

    def run(crew):
        with contextlib.suppress(LimitExceeded):
            crew.kickoff()

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(run, crews))
    assert sorted(n for n in desk.served if n not in leavers) == sorted(set(range(60)) - leavers)
