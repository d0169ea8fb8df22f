"""`install()`, and every import that CrewAI projects were seen to use."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from crewai_py.compat import install
from tests.support.shared import ROOT

IMPORTS = {
    "crewai": "Agent Task Crew Process LLM BaseLLM TaskOutput CrewOutput Flow __version__",
    "crewai.project": "CrewBase agent task crew before_kickoff after_kickoff llm tool callback "
    "output_json output_pydantic",
    "crewai.tools": "BaseTool tool",
    "crewai.tools.base_tool": "BaseTool",
    "crewai.agents.agent_builder.base_agent": "BaseAgent",
    "crewai.flow": "Flow start listen router or_ and_ FlowState persist",
    "crewai.flow.flow": "Flow start listen router or_ and_ FlowState",
    "crewai.flow.persistence": "persist SQLiteFlowPersistence",
    "crewai.memory": "LongTermMemory ShortTermMemory EntityMemory",
    "crewai.memory.storage.rag_storage": "RAGStorage",
    "crewai.memory.storage.ltm_sqlite_storage": "LTMSQLiteStorage",
    "crewai.knowledge.source.text_file_knowledge_source": "TextFileKnowledgeSource",
    "crewai.knowledge.source.string_knowledge_source": "StringKnowledgeSource",
    "crewai.tasks.conditional_task": "ConditionalTask",
    "crewai.tasks.task_output": "TaskOutput",
    "crewai.crews.crew_output": "CrewOutput",
    "crewai.events": "BaseEventListener crewai_event_bus TaskCompletedEvent",
    "crewai.utilities.events.base_event_listener": "BaseEventListener",
    "crewai.events.types.tool_usage_events": "ToolUsageStartedEvent",
    "crewai.hooks": "before_tool_call after_tool_call before_llm_call register_after_llm_call_hook",
    "crewai_tools": "SerperDevTool ScrapeWebsiteTool FileReadTool FileWriterTool BaseTool tool "
    "CodeInterpreterTool DirectoryReadTool WebsiteSearchTool PDFSearchTool MCPServerAdapter",
    "crewai_tools.tools.serper_dev_tool.serper_dev_tool": "SerperDevTool",
}
INSTALL = "import crewai_py.compat; crewai_py.compat.install()\n"


def program(code, *flags):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, *flags, "-c", code]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("module", IMPORTS)
def test_the_imports_of_real_projects(module):
    names = {}
    exec(f"from {module} import {', '.join(IMPORTS[module].split())}", names)
    assert names.keys() >= set(IMPORTS[module].split())
    exec(f"from {module} import *", {})  # So every name in its table exists.


def test_a_name_is_one_object_by_every_path():
    import crewai
    import crewai_tools

    assert crewai.agents.agent_builder.base_agent.BaseAgent is crewai.Agent is crewai.agent.Agent
    assert crewai_tools.BaseTool is crewai.tools.base_tool.BaseTool
    assert "Agent" in dir(crewai)


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("from crewai_tools import TavilySearchTool", "Use SerperDevTool"),
        ("from crewai_tools import SeleniumScrapingTool", "Use ScrapeWebsiteTool"),
        ("from crewai_tools import DallETool", "function with @tool"),
        ("from crewai import Pipeline", "steps of a Flow"),
        ("from crewai.a2a import AgentCardSigningConfig", "RemoteAgent"),
        ("from crewai_tools import FileWriteTool", "Did you mean 'FileWriterTool'"),
        ("from crewai.memory import EncodingFlow", "memory=True"),
        ("import crewai.telemetry.telemetry", "Nothing is sent"),
        ("from crewai.events import Nonsense", "migration.md"),
    ],
)
def test_a_name_that_we_lack_says_what_to_use(statement, advice):
    with pytest.raises(ImportError, match=advice):
        exec(statement, {})


def test_a_project_can_probe_for_a_name():
    assert not hasattr(importlib.import_module("crewai_tools"), "DallETool")


def test_a_second_call_changes_nothing():
    before = list(sys.meta_path)
    install()
    assert sys.meta_path == before


@pytest.mark.slow
def test_an_installed_crewai_is_passed_over_but_an_imported_one_is_refused():
    Path("crewai.py").write_text("Agent = 'theirs'")
    assert program(f"{INSTALL}import crewai; print(crewai.Agent.__name__)").stdout == "Agent\n"
    assert (
        "install() above the program's other imports" in program(f"import crewai;{INSTALL}").stderr
    )


@pytest.mark.slow
def test_a_project_runs_with_no_package_at_all_and_gets_its_dotenv():
    Path("../.env").write_text("GREETING='hello you'\nPATH=lost\n")
    code = """
import os, sys
from dotenv import load_dotenv
from crewai import Agent, Crew, Task
assert "crewai_py.compat.fields" not in sys.modules, "pydantic is for tools alone"
from crewai.tools import BaseTool
from crewai_py.testing import MockLLM, ToolCall

class Add(BaseTool):
    name: str = "Add"
    description: str = "Add to a number."
    step: int = 1
    def _run(self, number: int):
        return number + self.step

llm = MockLLM([ToolCall("add", {"number": "4"}), "Done."])
agent = Agent(role="Clerk", goal="Add", backstory="", llm=llm, tools=[Add(step=2)])
result = Crew(agents=[agent], tasks=[Task(description="Add.", agent=agent)]).kickoff()
print(result.tool_traces[0].output, load_dotenv(), os.environ["GREETING"])
assert os.environ["PATH"] != "lost"
"""
    done = program(INSTALL + code, "-S")
    assert (done.stdout, done.stderr) == ("6 True hello you\n", "")
