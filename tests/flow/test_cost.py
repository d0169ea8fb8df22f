"""What a flow stores, and what resuming it costs, grow no faster than its work."""

import asyncio
import heapq
import random
from collections import deque
from dataclasses import dataclass

import pytest

from crewai_py import Agent, Crew, Flow, Limits, RunPaused, Task
from crewai_py.flow import start
from crewai_py.testing import MockLLM
from tests.flow.test_stored_values import in_turn
from tests.support.counting import lines_run


@dataclass
class Page:
    url: str


def assigning(new):
    return lambda state: state.update(todo=new(state["todo"]))


def editing(edit):
    return lambda state: edit(state["todo"]) and None


LIST_EDITS = {
    "first": editing(lambda todo: todo.pop(0)),
    "middle": editing(lambda todo: todo.pop(len(todo) // 2)),
    "both ends": editing(lambda todo: (todo.pop(0), todo.pop())),
    "in front": editing(lambda todo: todo.insert(0, "new")),
    "queue": editing(lambda todo: todo.append(todo.pop(0))),
    "queue from the front": editing(lambda todo: todo.insert(0, todo.pop())),
    "by priority": editing(lambda todo: (todo.pop(0), todo.insert(len(todo) // 2, "new"))),
    "slice": assigning(lambda todo: todo[1:]),
}
LISTS = {
    "texts": list,
    "repeats": lambda urls: random.Random(1).choices(urls[:3], k=len(urls)),
    "dicts": lambda urls: [{"url": url} for url in urls],
    "records": lambda urls: list(map(Page, urls)),
}
QUEUES = {f"{a}, {b}": (LISTS[a], LIST_EDITS[b]) for a in LISTS for b in LIST_EDITS} | {
    "heap": (list, editing(heapq.heappop)),
    "popleft": (deque, editing(deque.popleft)),
    "rotate": (deque, editing(deque.rotate)),
    "new deque": (deque, assigning(lambda todo: deque(list(todo)[1:]))),
    "tuple": (tuple, assigning(lambda todo: todo[1:])),
    "set": (set, editing(lambda todo: todo.discard(min(todo)))),
    "frozenset": (frozenset, assigning(lambda todo: todo - {min(todo)})),
    "dict": (dict.fromkeys, editing(lambda todo: todo.pop(next(iter(todo))))),
    "inner list": (lambda urls: [urls], editing(lambda todo: todo.insert(0, todo.pop()[1:]))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", QUEUES)
def test_a_step_stores_only_what_it_did_to_a_queue(name, journal):
    make, edit = QUEUES[name]
    urls = [f"https://example.com/{n:03}" for n in range(400)]
    edit(wanted := {"todo": make(urls.copy())})
    for _ in ("run", "replay"):
        (flow := in_turn(edit)(journal=journal)).kickoff({"todo": make(urls)}, run_id="r")
        assert flow.state == wanted
        assert type(flow.state["todo"]) is type(wanted["todo"])
    [entry] = [e for e in journal.entries("r") if e.type == "finished" and "s0" in e.step]
    assert len(str(entry.data["value"])) < 2000


@pytest.mark.slow
@pytest.mark.parametrize("make", [list, lambda items: deque(items, maxlen=60)])
def test_scattered_edits_to_a_long_sequence_come_back(make, journal):
    def scatter(seed):
        def edit(state):
            chance, todo = random.Random(seed), state["todo"]
            for _ in range(chance.randint(1, 5)):
                taken = todo[at := chance.randrange(len(todo))]
                del todo[at]
                todo.insert(chance.randint(0, len(todo)), chance.choice([taken, -seed, 0]))
            state["seen"].append(list(todo))

        return edit

    edits = list(map(scatter, range(40)))
    first, wanted = ({"todo": make([*range(40), *[0] * 20]), "seen": []} for _ in range(2))
    for edit in edits:
        edit(wanted)
    for _ in ("run", "replay"):
        (flow := in_turn(*edits)(journal=journal)).kickoff(first, run_id="r")
        assert flow.state == wanted


class Item(Flow):
    @start()
    async def handle(self): ...


LLM = MockLLM(lambda request: "Done.")
NESTED_RUNS = {
    "flows": lambda n: Item().kickoff_async({"n": n}),
    "agents of many roles": lambda n: Agent(f"Role {n}", llm=LLM).kickoff_async("Go"),
    "crews with limits": lambda n: Crew(
        [Agent("Clerk", llm=LLM)], [Task("Do {n}")], limits=Limits(tokens=10**6)
    ).kickoff_async({"n": n}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NESTED_RUNS)
def test_each_nested_run_costs_a_resume_the_same_however_many_there_are(name, journal):
    class Outer(Flow):
        @start()
        async def work(self):
            for half in range(2):
                for n in range(self.state["count"]):
                    await NESTED_RUNS[name](f"{half}-{n}")
                await self.ask_async(f"Go on after half {half}?", bool)

    def attempt(count):
        run = Outer(journal=journal).kickoff_async({"count": count}, run_id=f"r{count}")
        with pytest.raises(RunPaused) as paused:
            asyncio.run(run)
        return paused.value.pending

    def cost(count):
        journal.decide(f"r{count}", *attempt(count))
        return lines_run("run", attempt, count) / count

    few, many = cost(10), cost(80)
    assert many < 1.05 * few
