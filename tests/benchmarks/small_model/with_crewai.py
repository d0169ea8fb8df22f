import dataclasses

import pydantic
from crewai import LLM, Agent, Crew, Task
from crewai.tools import tool


def solve(job, functions, persona, model, **options):
    agent = Agent(**persona, llm=LLM(**model), tools=list(map(tool, functions)), **options)
    task = Task(
        description=job.description,
        expected_output=job.expected_output,
        output_pydantic=job.output_type and _as_model(job.output_type),
        agent=agent,
    )
    result = Crew(agents=[agent], tasks=[task], tracing=False).kickoff()
    return result.pydantic.model_dump() if job.output_type else result.raw


def _as_model(kind):
    fields = {each.name: (each.type, ...) for each in dataclasses.fields(kind)}
    return pydantic.create_model(kind.__name__, **fields)
