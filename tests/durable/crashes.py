"""Kills a worker at every point that matters, resumes its run, and prints what happened as JSON.

The program itself only forks, so each worker is a real process, with none of another's state.
"""

import itertools
import json
import os
import signal
import sys
import traceback
from dataclasses import dataclass, field
from pathlib import Path

from crewai_py import Agent, Crew, Fact, Flow, RunPaused, Task, tool
from crewai_py.flow import and_, listen, or_, router, start
from crewai_py.journal import SQLiteJournal
from crewai_py.testing import MockLLM, ToolCall


class World:
    """What outlives a worker: the journal, and a log of all that was paid for or done."""

    def __init__(self, folder):
        folder.mkdir()
        self.database, self._log = folder / "runs.db", folder / "log"
        self._log.touch()
        self.fatal_point = None

    def note(self, *what):
        with self._log.open("a") as log:
            log.write(json.dumps(what) + "\n")

    def noted(self, kind):
        lines = map(json.loads, self._log.read_text().splitlines())
        return [rest for first, *rest in lines if first == kind]

    def passes(self, point):
        """Points of one kind are numbered across workers, so a pause does not start them anew."""
        self.note(point)
        if (point, len(self.noted(point))) == self.fatal_point:
            self.note("killed")
            os.kill(os.getpid(), signal.SIGKILL)


class FatalJournal(SQLiteJournal):
    def __init__(self, world):
        super().__init__(world.database)
        self._world = world

    def _submit(self, job):
        if job.mode != "write":
            return super()._submit(job)
        self._world.passes("before a write")
        job.future.add_done_callback(lambda _: self._world.passes("after a write"))
        return super()._submit(job)


def shop(world):
    def effect(name, **options):
        def run(order: str) -> Fact:
            world.passes(f"before {name}")
            world.note("effect", name, order)
            world.passes(f"after {name}")
            return Fact(f"Did {name} for {order}.") if options.get("idempotent") else "Done."

        return tool(run, name=name, description=f"Do the {name}.", **options)

    scripts = {
        ("pay", "Lead"): [
            ToolCall("delegate_to_coworker", {"coworker": "Cashier", "request": "Go"})
        ],
        ("pay", "Cashier"): [[ToolCall(name, {"order": "A"}) for name in ("look_up", "refund")]],
        ("tell", "Mailer"): [ToolCall("email", {"order": order}) for order in "AB"],
    }

    def reply(request):
        turn = sum(message.role == "assistant" for message in request.messages)
        world.note("paid", request.task, request.agent, turn + 1)
        script = scripts.get((request.task, request.agent), [])
        return script[turn] if turn < len(script) else f"{turn}: {request.messages[-1].content}"

    llm = MockLLM(reply, native_tools=True)
    lead = Agent("Lead", llm=llm, allow_delegation=True)
    tools = [effect("look_up", idempotent=True), effect("refund", requires_approval=True)]
    cashier = Agent("Cashier", llm=llm, tools=tools)
    mailer = Agent("Mailer", llm=llm, tools=[effect("email")])
    second_try = {"guardrail": lambda output: output.raw.startswith("1")}
    tasks = [
        Task("Pay.", name="pay", agent=lead, async_execution=True),
        Task("Tell.", name="tell", agent=mailer, async_execution=True),
        Task("Sum up.", name="sum", agent=mailer, **second_try),
    ]
    return Crew([lead, cashier, mailer], tasks)


@dataclass
class Books:
    notes: list[str] = field(default_factory=list)


class Day(Flow[Books]):
    world = None

    @start()
    def serve(self):
        self.world.passes("before a step")
        self.state.notes.append(shop(self.world).kickoff().raw)

    @start()
    async def count(self):
        self.state.notes.append(f"{await self.ask_async('How many?', int)} in the till")

    @listen(or_(and_(serve, count), "again"))
    def tidy(self):
        self.world.note("step", "tidy", len(self.state.notes))
        self.state.notes.append("tidied")

    @router(tidy)
    def tidy_enough(self):
        return "again" if self.state.notes.count("tidied") < 2 else "close"

    @listen("close")
    def close(self):
        return self.state.notes


def work(world, kind):
    with FatalJournal(world) as journal:
        Day.world = world
        runner = shop(world) if kind == "crew" else Day()
        try:
            result = runner.kickoff(run_id="r", journal=journal)
        except RunPaused:
            return
        output = result if kind == "crew" else runner.output
        journal.verify("r")
        facts = [fact.claim for fact in output.facts]
        world.note("result", output.raw, facts, output.warnings, output.token_usage.total_tokens)


def decide(world, _):
    """A careful person, who looks whether a call in doubt did its work."""
    with SQLiteJournal(world.database) as journal:
        for pending in [each for run in journal.runs() for each in run.pending]:
            done = [pending.tool, (pending.arguments or {}).get("order")] in world.noted("effect")
            world.note("asked", pending.kind, pending.tool)
            result = 7 if pending.kind == "question" else "Done." if done else None
            journal.decide("r", pending, result=result)


def note_what_is_recorded(world, _):
    """So that the test can tell what was done again although the journal had it."""
    with SQLiteJournal(world.database) as journal:
        entries = [entry for run in journal.runs() for entry in journal.entries(run.run_id)]
    finished = [each.data for each in entries if each.type == "finished"]
    turns = [(each, int(each["step"].rpartition("#")[2])) for each in finished]
    calls = [[e["task"], e["agent"], turn] for e, turn in turns if e["kind"] == "llm_call"]
    steps = [["tidy", 1 + turn] for e, turn in turns if e.get("name") == "tidy"]
    world.note("recorded", calls + steps)


def in_a_process(job, world, kind):
    if (child := os.fork()) == 0:
        try:
            job(world, kind)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL), (job.__name__, world.database)
    return code == 0


def live_through(world, kind, fatal_point):
    world.fatal_point = fatal_point
    for _ in range(6):
        if not in_a_process(work, world, kind):
            in_a_process(note_what_is_recorded, world, kind)
        elif world.noted("result"):
            break
        else:
            in_a_process(decide, world, kind)
    names = ("result", "killed", "paid", "step", "effect", "asked", "recorded")
    print(json.dumps({"point": fatal_point} | {name: world.noted(name) for name in names}))
    sys.stdout.flush()
    return world.noted("killed")


def main(kind):
    worlds = (World(Path(str(number))) for number in itertools.count())
    live_through(next(worlds), kind, None)
    places = ["a write", "a step", "look_up", "refund", "email"]
    for point in [f"{side} {place}" for side in ("before", "after") for place in places]:
        for number in itertools.count(1):
            if not live_through(next(worlds), kind, (point, number)):
                break


if __name__ == "__main__":
    main(sys.argv[1])
