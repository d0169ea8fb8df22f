"""Programs whose runs the first release left paused, in `samples/paused-1.db`.

The sample is never written again, so with their default arguments these programs must stay what it
was recorded with. Each waits for a person.
"""

from crewai_py import Agent, Conversation, Crew, Flow, Process, Task, ToolContext, tool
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


def cashier(effects, role="Cashier"):
    @tool
    def charge(context: ToolContext) -> str:
        """Charge the card."""
        effects.append(context.owner)
        return f"Charged {context.owner}."

    def reply(request):
        last = request.messages[-1]
        return last.content if last.role == "tool" else ToolCall("charge", {})

    return Agent(role, llm=MockLLM(reply, native_tools=True), tools=[charge])


def asking_after(work):
    class Order(Flow):
        @start()
        def settle(self):
            answer = work()
            return self.ask("Ship it?", bool) and answer

    return Order()


def in_a_step(effects, role="Cashier", message="Charge A7."):
    return asking_after(lambda: cashier(effects, role).kickoff(message).raw)


def for_owners(effects, owners=("ann", "bob")):
    crew = reviewed(cashier(effects))
    return asking_after(lambda: {who: crew.kickoff(owner=who).raw for who in owners})


def delegated(effects, role="Cashier"):
    ask = ToolCall("delegate_to_coworker", {"coworker": role, "request": "Charge A7."})
    lead = Agent("Lead", llm=MockLLM([ask, "Settled."]), allow_delegation=True)
    team = [lead, Agent("Porter", llm=MockLLM()), cashier(effects, role)]
    return Crew(team, [Task("Settle A7.", human_input=True)])


def turn_then_kickoff(effects, journal):
    chat = Conversation(cashier(effects), id="bob", journal=journal)
    return asking_after(lambda: [chat.send("B2").raw, cashier(effects).kickoff("C3").raw])


def in_conversation(effects, journal, message="Charge A7."):
    chat = Conversation(cashier(effects), id="ann", journal=journal)
    return asking_after(lambda: [chat.send(message).raw for _ in range(2)])
