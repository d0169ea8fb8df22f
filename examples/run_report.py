"""A crew fails, and its report shows why.

python3 -m examples.run_report run.html    # then open run.html in a browser
"""

import sys

from crewai_py import Agent, Crew, CrewError, Task, TaskOutput, tool
from crewai_py.observe import RunReport
from crewai_py.testing import MockLLM, ToolCall


@tool
def stock(product: str) -> int:
    """Units of a product in stock."""
    return {"lamp": 12}[product]


def has_a_figure(output: TaskOutput) -> tuple[bool, str | None]:
    return (True, None) if any(map(str.isdigit, output.raw)) else (False, "Give a figure.")


# The model asks for "lamps", which the tool does not know, and then bluffs.
llm = MockLLM([ToolCall("stock", {"product": "lamps"}), "Plenty.", "More than enough."])
clerk = Agent("Clerk", "Answer stock questions", llm=llm, tools=[stock])
count = Task("How many lamps are left?", guardrail=has_a_figure, guardrail_max_retries=1)

try:
    report = RunReport(Crew([clerk], [count], name="Stock").kickoff())
except CrewError as error:
    print("The run failed:", error)
    report = RunReport(error)

if sys.argv[1:]:
    print("Open", report.save(sys.argv[1]).as_uri())
else:
    print("Name a file, and the report is saved there.")
