"""`help` of a class shows its keywords with their descriptions, and those of its methods."""

import inspect
import pydoc
import re

import pytest

from crewai_py import LLM, Agent, Conversation, Crew, Flow, Hooks, Limits, Task, Tool
from crewai_py.llm import Anthropic, Bedrock, Ollama, OpenAI
from tests.project.public_api import SNAPSHOT

MODELS = [LLM, OpenAI, Anthropic, Bedrock, Ollama]


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [Agent, Task, Crew, Flow, Tool, Conversation, Hooks, Limits, *MODELS]
)
def test_help_names_every_keyword_of_a_class_and_its_methods(kind):
    entry = re.search(rf"(?m)^[\w.]+\.{kind.__name__}\(.*(\n .*)*", SNAPSHOT.read_text("utf-8"))
    keywords = set(re.findall(r"(\w+)=", entry[0]))
    assert keywords
    assert keywords - set(re.findall(r"\w+", pydoc.render_doc(kind))) == set()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "line"),
    [
        (Crew, "max_workers: Tasks at once"),
        (Crew, "run_id: By default a random one"),
        (Crew, "concurrency: Rows at once"),
        (Tool, "timeout: Seconds"),
        (LLM, "extra_body: The provider's own parameters"),
    ],
)
def test_help_describes_a_keyword(kind, line):
    assert line in pydoc.render_doc(kind)


def test_the_signature_of_llm_has_its_keywords():
    assert "temperature" in inspect.signature(LLM).parameters


def test_a_model_is_not_shown_the_help_of_a_tools_base_class():
    class Add(Tool):
        def run(self, a: int) -> int:
            return a

    assert Add().spec.description == ""
