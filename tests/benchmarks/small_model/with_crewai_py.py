from crewai_py import LLM, Agent, Crew, Task, tool


def solve(job, functions, persona, model, **options):
    agent = Agent(**persona, llm=LLM(**model), tools=list(map(tool, functions)), **options)
    task = Task(job.description, expected_output=job.expected_output, output_type=job.output_type)
    result = Crew([agent], [task]).kickoff()
    return vars(result.value) if job.output_type else result.raw
