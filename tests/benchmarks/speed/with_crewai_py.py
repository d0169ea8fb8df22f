"""The job in this library, in the ways that people write it."""

from crewai_py import LLM, Agent, Crew, Task, tool


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def model_at(url):
    return LLM(model="openai/x", base_url=url, api_key="unused")


def crew_on(llm, **options):
    clerk = Agent(role="Clerk", goal="Do sums", backstory="Careful.", llm=llm, tools=[add])
    task = Task(description="Add {a} and {b}.", expected_output="The sum.", agent=clerk)
    return Crew(agents=[clerk], tasks=[task], **options)


def job(url, **options):
    crew = crew_on(model_at(url), **options)

    async def run(a, b):
        return (await crew.kickoff_async({"a": a, "b": b})).raw

    return run


def fresh(url):
    llm = model_at(url)

    async def run(a, b):
        return (await crew_on(llm).kickoff_async({"a": a, "b": b})).raw

    return run


def blocking(url):
    crew = crew_on(model_at(url))
    return lambda a, b: crew.kickoff({"a": a, "b": b}).raw


def journalled(url):
    from crewai_py.journal import SQLiteJournal

    return job(url, journal=SQLiteJournal("runs.db"))


def chain(url):
    """One run of many tasks, each with the one before as its context."""
    clerk = Agent(role="Clerk", llm=model_at(url))

    async def run(length):
        tasks = []
        for number in range(length):
            tasks.append(Task(f"Add {number} and 1.", agent=clerk, context=tasks[-1:]))
        outputs = (await Crew([clerk], tasks).kickoff_async()).tasks_output
        assert [each.raw for each in outputs] == [f"The sum is {n + 1}." for n in range(length)]

    return run


def stream(url):
    """One answer of many tokens, each read as an event."""
    crew = Crew([Agent(role="Clerk", llm=model_at(url))], [Task("Say {count} words.")])

    async def run(count):
        events = crew.kickoff_stream({"count": count})
        heard = [event.text async for event in events if event.type == "token"]
        assert len(heard) >= count and "".join(heard).split() == ["word"] * count

    return run
