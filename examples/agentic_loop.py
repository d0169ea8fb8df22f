"""The crew plans, the agent reasons, and an editor scores the answer until it is good enough."""

from crewai_py import Agent, AgenticLoop, Crew, Task
from crewai_py.testing import MockLLM

llm = MockLLM(
    {
        "plan": ["1. Write one slogan.", {"plan": "Name a benefit, briefly.", "ready": True}],
        "Writer": ["It is a lamp.", "Read all night."],
        "evaluate": [{"score": 40, "feedback": "Say what it is for."}, {"score": 90}],
    }
)
writer = Agent("Writer", "Write slogans", reasoning=True)
editor = Agent("Editor", "Accept only vivid writing")
slogan = Task("Write a slogan for a lamp.", loop=AgenticLoop(evaluator=editor, pass_score=80))

print(Crew([writer], [slogan], llm=llm, planning=True, verbose=True).kickoff())
