"""A text such as "no" is true, so no option that takes True or False takes a text."""

import inspect
import re

import pytest

from crewai_py import (
    LLM,
    Agent,
    AgenticLoop,
    ConfigError,
    Conversation,
    Crew,
    Flow,
    HistoryPolicy,
    Stage,
    Task,
    Tool,
    ToolResult,
    tool,
)
from crewai_py.a2a import A2AApp, RemoteAgent
from crewai_py.evals import Case, evaluate
from crewai_py.flow import start
from crewai_py.knowledge import Knowledge
from crewai_py.llm import Anthropic, Bedrock, Ollama
from crewai_py.memory import Memory
from crewai_py.schema import validate
from crewai_py.testing import MockLLM, replay


def agent():
    return Agent("Clerk", llm=MockLLM())  # It has no reply, so a call would fail the test.


def crew():
    return Crew([agent()], [Task("Add.")])


def add(a: int) -> int:
    return a


class Steps(Flow):
    @start()
    def begin(self):
        raise AssertionError


FIRST_ARGUMENTS = {
    Agent: ["Clerk"],
    Task: ["Add."],
    Crew: [],
    Stage: ["one", [Task("Add.")]],
    AgenticLoop: [],
    HistoryPolicy: [],
    ToolResult: ["5"],
    LLM: ["ollama/a"],
    Anthropic: ["a"],
    Bedrock: ["a"],
    Ollama: ["a"],
    MockLLM: [],
    Memory: [],
    RemoteAgent: ["http://127.0.0.1:1"],
    validate: [1, {}],
    replay: [crew(), "no such file"],
}
TOOL_FLAGS = ["result_as_answer", "idempotent", "parallel", "cache", "requires_approval", "enabled"]


@pytest.mark.parametrize("make", FIRST_ARGUMENTS, ids=lambda make: make.__name__)
def test_every_flag_in_a_signature_refuses_a_text(make):
    parameters = inspect.signature(make.__init__ if inspect.isclass(make) else make).parameters
    flags = [name for name, each in parameters.items() if re.match("bool", str(each.annotation))]
    assert flags
    for name in flags:
        with pytest.raises(ConfigError, match=f"{name}=.*True"):
            make(*FIRST_ARGUMENTS[make], **{name: "no"})


@pytest.mark.parametrize(
    ("call", "names"),
    [
        (lambda **flag: tool(add, **flag), TOOL_FLAGS),
        (lambda **flag: agent().as_tool(**flag), TOOL_FLAGS),
        (lambda **flag: type("Add", (Tool,), {"run": add, **flag})().spec, TOOL_FLAGS),
        (Steps, ["fail_fast", "verbose"]),
        (lambda **flag: Steps().kickoff_stream(**flag), ["hold"]),
        (lambda **flag: crew().kickoff_stream(**flag), ["hold"]),
        (lambda **flag: agent().kickoff_stream("Hi", **flag), ["hold"]),
        (lambda **flag: Conversation(agent()).send_stream("Hi", **flag), ["hold"]),
        (lambda **flag: crew().kickoff_for_each([{}], **flag), ["fail_fast", "keep", "progress"]),
        (lambda **flag: evaluate(agent(), [Case("Hi", "Ho")], **flag), ["progress"]),
        (lambda **flag: Knowledge(texts=["Bees hum."]).ingest(**flag), ["lazy"]),
        (lambda **flag: A2AApp(agent()).serving(**flag), ["allow_anonymous"]),
    ],
)
def test_so_does_every_flag_among_the_options_of_a_call(call, names):
    for name in names:
        with pytest.raises(ConfigError, match=f"{name}=.* takes True.*, not 'no'"):
            call(**{name: "no"})


def test_a_flag_that_is_set_later_is_refused_too():
    team = crew()
    team.tasks[0].human_input = "no"
    with pytest.raises(ConfigError, match=r"Task\(human_input=\) takes True or False, not 'no'"):
        team.kickoff()
    with pytest.raises(ConfigError, match="allow_anonymous="):
        A2AApp(agent()).allow_anonymous = "no"


def test_a_number_counts_as_it_reads_and_none_is_the_default():
    assert Agent("Clerk", verbose=2).verbose
    assert not Task("Add.", human_input=0).human_input
    assert Crew(fail_fast=None).fail_fast is True
