"""A crew labels each row of a CSV file, on one budget. Set MODEL to use a real model."""

import os
from pathlib import Path
from typing import Literal, TypedDict

from crewai_py import Agent, Crew, Limits, Task, read_rows
from crewai_py.testing import MockLLM


class Label(TypedDict):
    topic: Literal["product", "delivery"]


llm = os.environ.get("MODEL") or MockLLM(
    lambda request: Label(topic="delivery" if "late" in request.text.lower() else "product")
)
label = Task("What is this review mainly about? {review}", output_type=Label)
crew = Crew([Agent("Analyst", llm=llm)], [label])

rows = read_rows(Path(__file__).parent / "data" / "reviews.csv")
batch = crew.kickoff_for_each(rows, limits=Limits(model_calls=6), progress=True)
left = list(batch.remaining)

for row in batch:
    print(row.inputs["review"], "->", row.value["topic"] if row.output else row.status)
print(f"{len(left)} rows are left for another batch. {batch.stopped}")
