"""Tasks run side by side. When one fails, only the task that needs it is skipped."""

from crewai_py import Agent, Crew, ModelError, Task
from crewai_py.testing import MockLLM

llm = MockLLM(
    {
        "prices": [ModelError("The server is down.")],
        "news": ["Markets were calm."],
        "brief": ["A calm day, with no prices to show."],
    }
)
prices = Task("Get the prices.", name="prices", async_execution=True)
news = Task("Get the news.", name="news", async_execution=True)
chart = Task("Chart the prices.", name="chart", context=[prices], async_execution=True)
brief = Task("Write the daily brief.", name="brief")

crew = Crew([Agent("Analyst", llm=llm)], [prices, news, chart, brief], fail_fast=False)
for output in crew.kickoff().tasks_output:
    print(f"{output.name}: {output.status} {output.error or output.raw}")
