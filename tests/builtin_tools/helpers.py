import os
import sys
from pathlib import Path

import pytest

from crewai_py import Agent, Crew, Task, ToolError
from crewai_py.testing import MockLLM, ToolCall

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs links, pipes or signals")
PYTHON = Path(sys.executable).name.removesuffix(".exe")


def refusal(tool, *args, **keywords):
    with pytest.raises(ToolError) as caught:
        tool(*args, **keywords)
    return str(caught.value)


def crew_calling(tool, *calls, **options):
    llm = MockLLM([*(ToolCall(tool.name, each) for each in calls), "Done."], native_tools=True)
    agent = Agent(role="Clerk", goal="Help", llm=llm, tools=[tool])
    task = Task(description="Use the tool.", expected_output="A word.", agent=agent)
    return Crew(agents=[agent], tasks=[task], **options)


def traces(result):
    return result.tasks_output[0].tool_traces


def is_running(pid):
    try:
        os.kill(pid, 0)
        # In a container, nothing may ever reap an orphan.
        return sys.platform != "linux" or ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False
