"""Crews and flows whose runs an operator has to make sense of."""

import asyncio
import datetime
from dataclasses import dataclass, field
from typing import Annotated, Literal

from crewai_py import Agent, Crew, Flow, ModelError, Task
from crewai_py.flow import listen, start
from crewai_py.testing import MockLLM, ToolCall
from tests.server.support import Held, refunds
from tests.support.crews import crew_of


class Prices(Flow):
    """Imports a price list."""

    @start()
    def read(self):
        return ["lamp", "desk"]

    @listen(read)
    def check(self, rows):
        raise ValueError("row 17 has no price")


def calling(problem):
    def look() -> str:
        """Look."""
        raise problem

    return crew_of([ToolCall("look", {}), "Done."], [look])


def markets():
    """Of three tasks side by side, one has ended and one is at work when the third fails."""
    slow, done = Held(), []

    async def fail(request):
        while not (done and slow.requests):
            await asyncio.sleep(0.01)
        raise ModelError("db.internal is overloaded.")

    def note(event):
        if event.type == "task_completed":
            done.append(event.name)

    models = {"France": MockLLM(lambda _: "Honey sells."), "Spain": MockLLM(fail), "Italy": slow}
    tasks = [
        Task(f"Study {name}.", name=name, agent=Agent("Analyst", llm=llm), async_execution=True)
        for name, llm in models.items()
    ]
    return Crew(tasks=tasks, on_event=note)


def guarded():
    def has_no_pin(output):
        return (False, f"It quotes a PIN: {output.raw}") if "4921" in output.raw else True

    llm = MockLLM(lambda request: "Ask your bank." if "PIN:" in request.text else "It is 4921.")
    return Crew([Agent("Clerk", llm=llm)], [Task("Answer.", name="Reply", guardrail=has_no_pin)])


def beside(slow, paid):
    """A refund that needs an approval, beside a task on the model `slow`."""
    crew = refunds(paid)
    crew.tasks[0].agent, crew.tasks[0].async_execution = crew.agents[0], True
    auditor = Agent("Auditor", llm=slow)
    crew.tasks.append(Task("Audit.", name="Audit", agent=auditor, async_execution=True))
    return crew


def inner_beside(slow, paid, journal):
    """The same in a flow, where the crew that asks has an id of its own."""

    class Both(Flow):
        @start()
        async def refund(self):
            await refunds(paid, journal=journal).kickoff_async({"order": "A7"}, run_id="inner")

        @start()
        async def audit(self):
            await Agent("Auditor", llm=slow).kickoff_async("Audit.")

    return Both


class Essay(Flow):
    """Writes an essay."""

    caller_inputs = ("topic", "words")

    @start()
    def write(self):
        return [self.state["topic"], self.state.get("words")]


@dataclass
class Address:
    city: str
    floor: int = 0


@dataclass
class Order:
    size: Literal["small", "large"]
    gift: bool
    number: Annotated[int, "As printed on the receipt."]
    to: Address
    day: datetime.date | None = None
    insured: bool = True
    extras: list[Literal["card", "ribbon"]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Shipping(Flow[Order]):
    """Ships an order."""

    caller_inputs = ("day", "insured", "extras", "notes")

    @start()
    def ship(self):
        return self.ask("By which carrier?", Literal["post", "courier"])
