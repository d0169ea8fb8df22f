import os

import pytest
from crewai import Agent, Crew, Task

from crewai_py.testing import MockLLM


def script(*replies):
    return MockLLM(list(replies), native_tools=True)


def agent(llm, role="Clerk", **keywords):
    return Agent(role=role, goal="Help.", backstory="Kind.", llm=llm, **keywords)


def task(who=None, description="Do it.", **keywords):
    return Task(description=description, expected_output="It.", agent=who, **keywords)


def crew(*tasks, **keywords):
    agents = list(dict.fromkeys(each.agent for each in tasks if each.agent))
    return Crew(**{"agents": agents, "tasks": list(tasks), **keywords})


def run(llm, **keywords):
    """One task, by an agent with these keywords."""
    return crew(task(agent(llm, **keywords))).kickoff()


def told(result):
    return [trace.output for trace in result.tool_traces]


def crewai_python():
    if not (python := os.environ.get("CREWAI_PY_CREWAI_PYTHON")):
        pytest.skip("needs CREWAI_PY_CREWAI_PYTHON: a Python with .ci/interop-crewai.txt installed")
    return python
