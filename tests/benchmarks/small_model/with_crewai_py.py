from crewai_py import LLM, Agent, Crew, Task, tool
from tests.benchmarks.small_model.tools import Refusal


def told(error):
    return str(error) if isinstance(error, Refusal) else None


def solve(job, functions, persona, model, **options):
    tools = [tool(function, on_error=told) for function in functions]
    agent = Agent(**persona, llm=LLM(**model), tools=tools, **options)
    task = Task(job.description, expected_output=job.expected_output, output_type=job.output_type)
    result = Crew([agent], [task]).kickoff()
    return vars(result.value) if job.output_type else result.raw
