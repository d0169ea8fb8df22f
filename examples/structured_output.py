"""An answer comes as a dataclass, after a repair if need be. Set MODEL to use a real model."""

import os
from dataclasses import dataclass
from datetime import date

from crewai_py import Agent, Crew, Task
from crewai_py.testing import MockLLM


@dataclass
class Order:
    product: str
    count: int
    due: date


llm = os.environ.get("MODEL") or MockLLM(
    [
        {"product": "lamp", "count": 12, "due": "in May"},  # Sent back, with the reason.
        {"product": "lamp", "count": 12, "due": "2030-05-01"},
    ]
)
read = Task("Extract the order from this email: {email}", output_type=Order)
crew = Crew([Agent("Clerk", llm=llm)], [read], verbose=True)
print(crew.kickoff({"email": "Please send 12 lamps by 1 May 2030."}).value)
