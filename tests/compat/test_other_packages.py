"""LangChain's real classes and a real PDF reader, in the environment that has CrewAI too."""

import os
import subprocess

import pytest

from tests.compat.helpers import crewai_python
from tests.support.shared import ROOT

pytestmark = pytest.mark.interop

START = """
import crewai_py.compat
crewai_py.compat.install()
from crewai import Agent
"""
LANGCHAIN = """
from langchain_core.language_models import FakeListChatModel, FakeListLLM, GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import Tool, tool

@tool
def double(number: int) -> int:
    "Double a number."
    return number * 2

@tool(return_direct=True)
async def sign(name: str) -> str:
    "Sign the letter."
    return f"Yours, {name}"

seen = []

class Native(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *args, **options):
        seen[:] = [message.type for message in messages]
        return super()._generate(messages, *args, **options)

calls = [("double", {"number": "4"}), ("loud_voice", {"query": "hi"}), ("sign", {"name": "Ann"})]
used = {"input_tokens": 2, "output_tokens": 1, "total_tokens": 3}
replies = (
    AIMessage("", tool_calls=[{"name": name, "args": args, "id": name}], usage_metadata=used)
    for name, args in calls
)
tools = [double, sign, Tool(name="Loud Voice", description="Shout.", func=str.upper)]
result = Agent(role="A", llm=Native(messages=replies), tools=tools).kickoff("Go.")
print([trace.output for trace in result.tool_traces], result.raw, result.token_usage.total_tokens)
print(*seen)
in_text = ['Action: double\\nAction Input: {"number": 1}', "Final Answer: Two."]
for kind in (FakeListChatModel, FakeListLLM):
    result = Agent(role="A", llm=kind(responses=in_text), tools=tools).kickoff("Go.")
    print(result.tool_traces[0].output, result.raw)
"""
PDF = """
import pymupdf
from crewai_tools import PDFSearchTool

with pymupdf.open() as document:
    for text in ("Lamps are bright.", "Bikes go in the yard."):
        document.new_page().insert_text((50, 50), text)
    document.save("rules.pdf")
print(PDFSearchTool(pdf="rules.pdf").run(query="bikes"))
"""


def printed(code):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "LANGSMITH_TRACING": "false"}
    return subprocess.check_output(
        [crewai_python(), "-c", START + code], env=environment, text=True
    )


def test_langchains_tools_and_models():
    assert printed(LANGCHAIN).splitlines() == [
        "['8', 'HI', 'Yours, Ann'] Yours, Ann 9",
        "system human ai tool ai tool",
        "2 Two.",
        "2 Two.",
    ]


def test_a_pdf_is_read_by_the_projects_own_package():
    assert printed(PDF).splitlines()[1:] == ["[rules.pdf, page 2]", "Bikes go in the yard."]
