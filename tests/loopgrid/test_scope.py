"""Which decision a call belongs to."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from crewai_py import Agent, Crew, Flow, ModelError, Task
from crewai_py.flow import listen, start
from crewai_py.testing import MockLLM, ToolCall
from tests.loopgrid.shop import (
    CALL,
    EXECUTED,
    MODEL,
    ONE_RUN,
    bridge_to,
    decide,
    observe,
    refund_tool,
    shop,
)
from tests.support.crews import crew_of


def test_runs_outside_a_block_are_not_recorded(core, bridge):
    def on_another_thread():
        with ThreadPoolExecutor() as pool:
            pool.submit(shop().kickoff).result()

    bridge.install()
    shop().kickoff()
    id = observe(bridge, on_another_thread)
    shop().kickoff()
    bridge.assert_healthy()
    assert (core.types(id), len(core.requests), bridge.current_decision_id) == ([], 1, None)


WAYS = {
    "async": lambda: asyncio.run(shop().kickoff_async()),
    "stream": lambda: list(shop().kickoff_stream()),
    "batch": lambda: shop().kickoff_for_each([{}]),
    "agent": lambda: shop().agents[0].kickoff("Refund it."),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_kind_of_kickoff_is_heard(core, bridge, way):
    assert core.types(observe(bridge, WAYS[way])) == ONE_RUN


@pytest.mark.parametrize("concurrency", ["threads", "coroutines"])
def test_concurrent_runs_with_parallel_tasks_keep_to_their_own_decisions(core, concurrency):
    bridge = bridge_to(core.url, capture_content=True)
    ids, together = [decide(bridge) for _ in range(3)], threading.Barrier(6, timeout=60)

    def reply(request):
        if request.messages[-1].role == "tool":
            return "Done."
        return ToolCall("refund", {"order": next(id for id in ids if id in request.text)})

    def work(order):
        together.wait()
        return bridge.current_decision_id

    agent = Agent("Clerk", llm=MockLLM(reply, native_tools=True), tools=[refund_tool(work)])
    crew = Crew([agent], [Task("Refund {id}.", async_execution=True) for _ in range(2)])

    def blocking(id):
        with bridge.decision_context(id):
            crew.kickoff({"id": id})

    async def awaiting(id):
        with bridge.decision_context(id):
            await crew.kickoff_async({"id": id})

    async def all_at_once():
        threads = concurrency == "threads"
        await asyncio.gather(
            *(asyncio.to_thread(blocking, i) if threads else awaiting(i) for i in ids)
        )

    asyncio.run(all_at_once())
    bridge.assert_healthy()
    for id in ids:
        assert sorted(core.types(id)) == sorted(ONE_RUN * 2)
        assert [each["tool_args"]["order"] for each in core.payloads(id, "tool_requested")] == [
            id
        ] * 2
        assert [each["output"] for each in core.payloads(id, EXECUTED)] == [id, id]
        assert {each["occurrence"] for each in core.payloads(id, EXECUTED)} == {1, 2}


def test_the_innermost_block_counts_even_inside_a_flows_step(core, bridge):
    inner = decide(bridge)

    class Refunds(Flow):
        @start()
        def pay(self):
            with bridge.decision_context(inner):
                shop().kickoff()
                MockLLM(["Asked directly."]).call("Anything else?")

        @listen(pay)
        def thank(self):
            crew_of(["Thanks."]).kickoff()

    outer = observe(bridge, Refunds().kickoff)
    assert (core.types(inner), core.types(outer)) == ([*ONE_RUN, MODEL], [MODEL])


def test_two_bridges_each_hear_the_run(core, bridge):
    ids = []
    ids.append(observe(bridge, lambda: ids.append(observe(bridge_to(core.url), shop().kickoff))))
    assert [core.types(id) for id in ids] == [ONE_RUN, ONE_RUN]


def test_a_failed_run_raises_its_own_error_and_keeps_its_evidence(core, bridge):
    id = decide(bridge)
    with pytest.raises(ModelError, match="Out of order"), bridge.decision_context(id):
        crew_of([CALL, ModelError("Out of order.")], [refund_tool()]).kickoff()
    bridge.assert_healthy()
    assert (core.types(id), bridge.current_decision_id) == (ONE_RUN[:3], None)
