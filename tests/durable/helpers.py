"""A clerk who can refund, on a model that answers from what it has been told."""

from crewai_py import Agent, Crew, Task, tool
from crewai_py.testing import MockLLM, ToolCall


def acting(*calls, native=True):
    """Makes each of `calls` in turn, then answers with the last thing that it was told."""

    def reply(request):
        turn = sum(message.role == "assistant" for message in request.messages)
        return calls[turn] if turn < len(calls) else request.messages[-1].content

    return MockLLM(reply, native_tools=native)


def refund_call(amount):
    return ToolCall("refund", {"amount": amount})


def refund_tool(**options):
    """The tool, and the list of what it has paid."""
    paid = []

    @tool(**options)
    def refund(amount: int, currency: str = "EUR") -> str:
        """Refund a customer."""
        paid.append(amount)
        return f"Refunded {amount}."

    return refund, paid


def pipeline(llm, *descriptions, tools=(), task=None, **crew):
    """One task for each description, named "t1", "t2" and so on."""
    agent = Agent("Clerk", llm=llm, tools=tools)
    tasks = [
        Task(text, name=f"t{number}", agent=agent, **task or {})
        for number, text in enumerate(descriptions, 1)
    ]
    return Crew([agent], tasks, **crew)
