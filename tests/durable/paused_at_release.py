"""Programs whose runs the first release left paused, in `samples/paused-1.db`.

Each had gone on from something that is an error today, and waits for a person. The sample is never
written again, so these programs must stay what it was recorded with.
"""

from crewai_py import Agent, Crew, Flow, Process, Task, tool
from crewai_py.flow import and_, listen, start
from crewai_py.llm import Reply
from crewai_py.testing import MockLLM, ToolCall


def reviewed(agent, **keywords):
    return Crew([agent], [Task("Settle A7.", human_input=True)], **keywords)


def cut_off(effects):
    return reviewed(
        Agent("Clerk", llm=MockLLM([Reply("The total is 1,2", finish_reason="length")]))
    )


def max_iter(effects):
    @tool
    def charge() -> str:
        """Charge the card."""
        effects.append("charge")
        return "Charged."

    llm = MockLLM([ToolCall("charge", {}), "Best effort."])
    return reviewed(Agent("Clerk", llm=llm, tools=[charge], max_iter=1))


def rejected(effects):
    manager = MockLLM({"review": [{"approved": False}] * 3})
    clerk = Agent("Clerk", llm=MockLLM(["One.", "Two.", "Three."]))
    return reviewed(clerk, process=Process.hierarchical, manager_llm=manager)


def conflict(effects):
    class Bill(Flow):
        initial_state = {"balance": 100}  # noqa: RUF012

        @start()
        def rent(self):
            self.state["balance"] -= 30

        @start()
        def food(self):
            self.state["balance"] -= 20

        @listen(and_(rent, food))
        def confirm(self):
            return self.ask(f"Is {self.state['balance']} right?", bool) and self.state["balance"]

    return Bill()


PROGRAMS = {each.__name__: each for each in (cut_off, max_iter, rejected, conflict)}
