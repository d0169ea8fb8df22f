"""One run of a tool, from its valid arguments to the text that the model is told."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from crewai_py.engine.cast import Worker
from crewai_py.errors import ConfigError, LimitExceeded, StopRun, ToolError
from crewai_py.facts import Fact
from crewai_py.prompts import render
from crewai_py.run.context import call_back, call_function, name_of
from crewai_py.run.outputs import Output, ToolTrace
from crewai_py.run.parallel import outlasting_siblings
from crewai_py.run.step import Step
from crewai_py.schema import InvalidValue, to_json
from crewai_py.tools.base import Tool
from crewai_py.tools.context import ToolContext, ToolResult


@dataclass(frozen=True, slots=True)
class Outcome:
    text: str
    failed: bool = False
    final: bool = False
    """`text` is the task's answer."""
    in_doubt: bool = False
    """The tool was abandoned, and may have done its work."""


async def run_tool(step: Step, worker: Worker, tool: Tool, arguments: Any, loaded: Any) -> Outcome:
    """Take the tool's `step` through its gate. `loaded` is `arguments` as Python values."""

    async def work(step: Step) -> Outcome:
        context: ToolContext[Any] = ToolContext(_step=step)
        outcome = await _invoke(step, worker, tool, loaded, context)
        outcome = await after_hooks(step, worker, tool, arguments, outcome)
        if not outcome.failed:
            step.trail += [_stamped(fact, step) for fact in context.added_facts]
        step.content["error" if outcome.failed else "output"] = outcome.text
        return outcome

    step.content["arguments"] = arguments
    timeout = LimitExceeded(f"The tool {tool.name!r} timed out.", limit="timeout")
    if tool.timeout:
        step.expire_in(tool.timeout, timeout)
    try:
        return await step.gate(work)
    except BaseException as error:
        if step.stopped and step.duration is not None and not tool.idempotent:
            step.warn(f"The tool {tool.name!r} was abandoned, so its outcome is unknown.")
        if error is not timeout:
            raise
    told = worker.prompts.tool_timeout if tool.idempotent else worker.prompts.tool_in_doubt
    text = render(told, name=tool.spec.name, seconds=tool.timeout)
    return Outcome(text, failed=True, in_doubt=not tool.idempotent)


async def _invoke(
    step: Step, worker: Worker, tool: Tool, loaded: Any, context: ToolContext[Any]
) -> Outcome:
    call = tool._signature.bind(loaded, context)
    try:
        value = await outlasting_siblings(step, call_function(step, call))
    except StopRun:
        raise
    except Exception as error:
        if error is step.stop_reason():
            raise
        step.failure = type(error).__name__
        step.scope.logger.debug("The tool %r raised.", tool.name, exc_info=error)
        return Outcome(await _explain(step, worker, tool, error), failed=True)
    result = value if isinstance(value, ToolResult) else ToolResult(value, _facts_in(value))
    context.added_facts += result.facts
    return Outcome(_as_text(result.output), final=result.final or tool.result_as_answer)


async def _explain(step: Step, worker: Worker, tool: Tool, error: Exception) -> str:
    if isinstance(error, ToolError):
        return str(error)
    if isinstance(tool.on_error, str):
        return tool.on_error
    if tool.on_error:
        told = await call_back(step, f"tool {tool.name!r} failed, and its", tool.on_error, error)
        if told is not None:
            return _as_text(told)
    described = f"{type(error).__name__}: {error}".removesuffix(": ")
    return render(worker.prompts.tool_failed, name=tool.spec.name, error=described)


async def after_hooks(
    step: Step, worker: Worker, tool: Tool, arguments: Any, outcome: Outcome
) -> Outcome:
    for hook in filter(None, (hooks.after_tool for hooks in worker.hooks)):
        trace = ToolTrace(tool.name, arguments, outcome.text, outcome.failed, agent=worker.role)
        verdict = await call_back(step, "hook", hook, trace)
        if verdict is False:
            return Outcome(render(worker.prompts.tool_withheld, name=tool.spec.name), failed=True)
        if isinstance(verdict, str):
            outcome = dataclasses.replace(outcome, text=verdict)
        elif verdict is not None and verdict is not True:
            kind = type(verdict).__name__
            raise ConfigError(f"The hook {name_of(hook)} returned a {kind}, not text or None.")
    return outcome


def _facts_in(value: Any) -> list[Fact]:
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, Fact)]


def _stamped(fact: Fact, step: Step) -> Fact:
    scope = step.scope
    return dataclasses.replace(
        fact, agent=scope.agent, task=scope.task, tool=step.name, step=step.key
    )


def _as_text(value: Any) -> str:
    if isinstance(value, str | Fact | Output):
        return str(value)
    if isinstance(value, list | tuple) and _facts_in(value):
        return "\n".join(map(_as_text, value))
    try:
        data = to_json(value)
    except InvalidValue:
        return str(value)
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
