"""One crew is served over A2A, and works for another. Set MODEL to use a real model."""

import os
import secrets

from crewai_py import Agent, Crew, Task
from crewai_py.a2a import A2AApp, RemoteAgent
from crewai_py.testing import MockLLM

llm = os.environ.get("MODEL") or MockLLM(["Light up your life.", "Illuminez votre vie."])
token = secrets.token_urlsafe()

translate = Task("Translate the slogan into French.\n\n{text}", "The French slogan alone.")
bureau = Crew([Agent("Translator", llm=llm)], [translate], name="bureau")

with A2AApp(bureau, description="Translates slogans.", tokens={token: "shop"}).serving() as url:
    remote = RemoteAgent.discover(url, token=token)
    tasks = [
        Task("Write a short slogan for lamps.", agent=Agent("Writer", llm=llm)),
        Task("Translate it.", agent=remote),
    ]
    print(Crew(tasks=tasks, verbose=True).kickoff())
