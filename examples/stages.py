"""Stages run in order: one is optional, and one task runs only if a condition holds."""

from crewai_py import Agent, Crew, ModelError, Stage, Task
from crewai_py.testing import MockLLM

llm = MockLLM(
    {
        "urgency": ["Routine."],
        "topic": ["Billing."],
        "history": [ModelError("The archive is down.")],
        "reply": ["We will send a new invoice today."],
    }
)
urgency = Task("Is this urgent or routine? {ticket}", name="urgency")
topic = Task("Name the topic: {ticket}", name="topic")
history = Task("Find earlier tickets on this topic.", name="history")
reply = Task("Reply to: {ticket}", name="reply")
page = Task(
    "Page the engineer.",
    name="page",
    context=[urgency],
    condition=lambda seen: "urgent" in seen.raw.lower(),
)
stages = [
    Stage("triage", [urgency, topic]),
    Stage("research", [history], optional=True),
    Stage("act", [page, reply]),
]
result = Crew([Agent("Support", llm=llm)], stages=stages).kickoff({"ticket": "I lost my invoice."})
print({output.name: output.status for output in result.tasks_output})
print(result.raw)
