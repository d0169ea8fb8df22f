"""Reads results off the tree of steps."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeVar

from crewai_py.facts import Fact, distinct
from crewai_py.run.outputs import Output, ToolTrace
from crewai_py.run.step import Spend, Step
from crewai_py.run.usage import Usage

O = TypeVar("O", bound=Output)  # noqa: E741


def findings(step: Step) -> Iterator[Any]:
    """All that `step` and those below it have found, in the order of declaration."""
    for item in list(step.trail):  # A copy: an abandoned tool may still be adding to it.
        if isinstance(item, Step):
            yield from findings(item)
        else:
            yield item


def with_findings(output: O, step: Step) -> O:
    """Set an output's usage, facts, warnings and traces from `step`."""
    by_agent: dict[str, Usage] = {}
    output.token_usage, output.usage_by_agent = Usage(), by_agent
    output.facts, output.warnings, output.tool_traces = [], [], []
    for item in findings(step):
        if isinstance(item, Spend):
            output.token_usage += item.usage
            before = by_agent.get(item.agent)
            by_agent[item.agent] = before + item.usage if before else item.usage
        elif isinstance(item, ToolTrace):
            output.tool_traces.append(item)
        elif isinstance(item, Fact):
            output.facts.append(item)
        else:
            output.warnings.append(item)
    output.facts = distinct(output.facts)
    output.duration = step.elapsed()
    return output
