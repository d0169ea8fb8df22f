"""Reads results off the tree of steps."""

from __future__ import annotations

from typing import TypeVar

from crewai_py.facts import Fact, distinct
from crewai_py.run.outputs import Output, ToolTrace
from crewai_py.run.step import Step
from crewai_py.run.trail import Spend
from crewai_py.run.usage import Usage

O = TypeVar("O", bound=Output)  # noqa: E741


def with_findings(output: O, step: Step) -> O:
    """Set an output's usage, facts, warnings and traces from `step`."""
    by_agent: dict[str, Usage] = {}
    output.token_usage, output.usage_by_agent = Usage(), by_agent
    output.facts, output.warnings, output.tool_traces = [], [], []
    for item in step.findings():
        if isinstance(item, Spend):
            output.token_usage += item.usage
            before = by_agent.get(item.agent)
            by_agent[item.agent] = before + item.usage if before else item.usage
        elif isinstance(item, ToolTrace):
            output.tool_traces.append(item)
        elif isinstance(item, Fact):
            output.facts.append(item)
        elif isinstance(item, str):
            output.warnings.append(item)
    output.facts = distinct(output.facts)
    output.duration = step.elapsed()
    return output
