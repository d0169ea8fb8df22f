"""A flow with a typed state, a loop, joins, crews in its steps, and @persist."""

from crewai import Agent, Crew, Task
from crewai.flow.flow import Flow, and_, listen, or_, router, start
from crewai.flow.persistence import SQLiteFlowPersistence, persist
from pydantic import BaseModel


class Story(BaseModel):
    topic: str = ""
    rounds: int = 0
    text: str = ""
    checks: int = 0
    steps: list[str] = []


def ask(description, **inputs):
    agent = Agent(role="Writer", goal="Write", backstory="Brief.", llm="openai/gpt-4o-mini")
    task = Task(description=description, expected_output="It.", agent=agent)
    return Crew(agents=[agent], tasks=[task]).kickoff(inputs=inputs).raw


class Editor(Flow[Story]):
    @start("again")
    def write(self):
        self.state.rounds += 1
        self.state.text = ask(
            "<write> <<{topic} {n}>>", topic=self.state.topic, n=self.state.rounds
        )
        return self.state.text

    @listen(write)
    def log(self, text):
        self.state.steps.append(f"log {text}")

    @router(write)
    def judge(self):
        self.state.steps.append("judge")
        return "good" if self.state.rounds > 1 else "again"

    @listen("good")
    def spell(self):
        self.state.checks += 1

    @listen("good")
    async def count(self, label):
        self.state.checks += 1
        self.label = label

    @listen(and_(spell, count))
    def ready(self):
        return "ready"

    @listen(or_(ready, "never"))
    def publish(self, word):
        return f"{word}: {ask('<title>')}"


@persist(SQLiteFlowPersistence("states.db"))
class Counter(Flow):
    @start()
    def add(self):
        self.state["count"] = self.state.get("count", 0) + 1
        return self.state["count"]

    @listen("a label that nothing sends")
    def never(self):
        return "wrong"


def main():
    flow, counter = Editor(), Counter()
    result = flow.kickoff(inputs={"topic": "bees", "rounds": "0", "unknown": 1})
    counts = [counter.kickoff(), counter.kickoff(), Counter().kickoff({"id": counter.state["id"]})]
    return {
        "result": [result, flow.label, len(flow.state.id), isinstance(flow.state, Story)],
        "state": flow.state.model_dump(exclude={"id"}),
        "counts": counts,
    }
