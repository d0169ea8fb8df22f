"""Where a run calls a project's hooks: at its start and end, its steps, its tools and models."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Self

from crewai_py._util.text import render
from crewai_py.compat.interception import (
    ExecutionEndContext,
    ExecutionStartContext,
    HookAborted,
    InputContext,
    LLMCallHookContext,
    OutputContext,
    Point,
    StepContext,
    ToolCallHookContext,
    dispatch,
    hooks_at,
)
from crewai_py.compat.outputs import TaskOutput
from crewai_py.compat.templates import template_of
from crewai_py.compat.tool_failure import ToolFailures
from crewai_py.compat.tools import Adapter, raw_results, snake_case
from crewai_py.engine.policies import Guardrail, Hooks
from crewai_py.engine.prompts import Prompts
from crewai_py.errors import ToolError
from crewai_py.llm import Message, Reply, Request, ToolCall
from crewai_py.llm.dicts import as_dict, from_dicts
from crewai_py.outputs import ToolTrace
from crewai_py.run.calling import RunContext
from crewai_py.tools import Tool

POST_STEP_CHECK = "the hooks after a step"
CONTEXT_DIVIDER = "\n\n----------\n\n"


class Execution:
    """The four points of one kickoff. `owner` is `crew=`, `flow=` or `agent=`.

        with Execution(inputs, flow=flow) as execution:   # EXECUTION_START
            inputs = execution.resolve(execution.inputs)  # INPUT
            return execution.finish(work(inputs))         # OUTPUT, EXECUTION_END

    An exception that leaves the block before the end goes to the hooks at EXECUTION_END.
    """

    def __init__(self, inputs: Mapping[str, Any] | None, **owner: Any) -> None:
        self.inputs: Any = inputs
        """As the hooks have left them, also after an abort."""
        self._owner, self._has_ended = owner, False

    def __enter__(self) -> Self:
        self.start()
        return self

    def start(self) -> Any:
        self._pass_inputs(Point.EXECUTION_START, ExecutionStartContext)
        return self.inputs

    def resolve(self, inputs: Mapping[str, Any] | None) -> Any:
        self.inputs = inputs
        self._pass_inputs(Point.INPUT, InputContext)
        return self.inputs

    def finish(self, output: Any) -> Any:
        output = self._dispatch(Point.OUTPUT, OutputContext(output, output=output, **self._owner))
        self._has_ended = True
        context = ExecutionEndContext(output, output=output, **self._owner)
        return self._dispatch(Point.EXECUTION_END, context)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Exception) and not self._has_ended:
            context = ExecutionEndContext(status="failed", error=error, **self._owner)
            with contextlib.suppress(HookAborted):  # The first error is the one to raise.
                self._dispatch(Point.EXECUTION_END, context)

    def _pass_inputs(self, point: Point, kind: type[ExecutionStartContext | InputContext]) -> None:
        if hooks_at(point, self._owner.get("crew")):
            inputs = dict(self.inputs or {})  # The caller's own are not to be edited.
            context = kind(inputs, inputs=inputs, **self._owner)
            try:
                self._dispatch(point, context)
            finally:
                self.inputs = context.payload

    def _dispatch(self, point: Point, context: Any) -> Any:
        return dispatch(point, context, crew=self._owner.get("crew")).payload


def before_flow_step(flow: Any, name: str, arguments: dict[str, Any]) -> Any:
    """The arguments to call the method with. Those by position are named "_0", "_1" and so on."""
    context = StepContext(arguments, flow=flow, kind="flow_method", step_name=name)
    return dispatch(Point.PRE_STEP, context).payload


def after_flow_step(flow: Any, name: str, result: Any) -> Any:
    """What the step gives in place of `result`."""
    context = StepContext(result, flow=flow, kind="flow_method", step_name=name, output=result)
    return dispatch(Point.POST_STEP, context).payload


def after_task(originals: Originals) -> list[Guardrail]:
    """A task's last guardrail, so that all who are given the answer get the hooks' edit of it."""

    def check(output: Any, run: RunContext[Any]) -> tuple[bool, Any]:
        context = _task_context(originals, run, TaskOutput.of(output))
        context.output = context.payload
        return True, dispatch(Point.POST_STEP, context, crew=originals.crew).payload

    is_hooked = hooks_at(Point.POST_STEP, originals.crew)
    return [Guardrail(check, name=POST_STEP_CHECK)] if is_hooked else []


def _task_context(originals: Originals, run: RunContext[Any], payload: Any) -> StepContext:
    task, agent = originals.tasks[run.task], originals.agent(run.agent, run.task)
    name = task.name or task.description
    return StepContext(payload, agent, run.agent, task, kind="task", step_name=name)


def core_hooks(originals: Originals) -> list[Hooks]:
    """Only where there is a hook, since one after the model holds back a stream."""
    caller = _Caller(originals)
    needed_for = {
        "before_tool": [Point.PRE_TOOL_CALL],
        "after_tool": [Point.POST_TOOL_CALL],
        "before_model": [Point.PRE_STEP, Point.PRE_MODEL_CALL, Point.POST_MODEL_CALL],
        "after_model": [Point.POST_MODEL_CALL],
    }
    given = {
        name: getattr(caller, name)
        for name, points in needed_for.items()
        if any(hooks_at(point, originals.crew) for point in points)
    }
    hooks = [Hooks(**given)] if given else []
    failures = originals.failures
    return [Hooks(before_model=failures.enforce), *hooks] if failures.may_raise() else hooks


class _Caller:
    """Calls the project's hooks from the core's, with the contexts that they expect."""

    def __init__(self, originals: Originals) -> None:
        self._originals = originals
        self._edits: dict[tuple[str, str], tuple[list[Message], list[Message]]] = {}
        """For a task and an agent: the last request's messages, and what hooks made of them."""
        self._contexts: dict[str, tuple[list[str], str] | None] = {}
        """For each task that has begun: the parts of its context and the text that replaces them,
        if a hook has changed it."""

    def before_tool(self, call: ToolCall, run: RunContext[Any]) -> Any:
        context = self._tool_context(call.name, call.arguments, run)
        try:
            return self._dispatch(Point.PRE_TOOL_CALL, context).tool_input
        except HookAborted:
            told = f"Tool execution blocked by hook. Tool: {context.tool_name}"
        context.tool_result = context.raw_tool_result = told
        told = self._dispatch(Point.POST_TOOL_CALL, context).tool_result
        self._originals.failures.blocked.add(told)
        raise ToolError(told)

    def after_tool(self, trace: ToolTrace, run: RunContext[Any]) -> str | None:
        context = self._tool_context(trace.tool, trace.arguments, run)
        context.tool_result = trace.output
        context.raw_tool_result = raw_results.get(run._step, trace.output)
        result: str | None = self._dispatch(Point.POST_TOOL_CALL, context).tool_result
        return None if result == trace.output else result

    def before_model(self, request: Request, run: RunContext[Any]) -> Request:
        asked = self._with_context(request, run)
        messages = list(asked)
        sent, edited = self._edits.get((run.task, run.agent), ([], []))
        if messages[: len(sent)] == sent:  # As in CrewAI, an edit lasts for the conversation.
            messages[: len(sent)] = edited
        shown = [(as_dict(message), message) for message in messages]
        context = self._model_context(run, asked, [each for each, _ in shown])
        self._dispatch(Point.PRE_MODEL_CALL, context)
        given = context.messages if isinstance(context.messages, list) else [d for d, _ in shown]
        known = {id(each): message for each, message in shown}  # These keep their calls and images.
        messages = [
            dataclasses.replace(old, content=new.content) if (old := known.get(id(each))) else new
            for each, new in zip(given, from_dicts(given), strict=True)
        ]
        self._edits[run.task, run.agent] = (asked, messages)
        return dataclasses.replace(request, messages=messages)

    def after_model(self, reply: Reply, run: RunContext[Any]) -> str | None:
        if reply.tool_calls:
            return None
        asked, sent = self._edits[run.task, run.agent]
        context = self._model_context(run, asked, [*map(as_dict, sent)])
        context.response = reply.text
        self._dispatch(Point.POST_MODEL_CALL, context)
        return None if context.response == reply.text else context.response

    def _with_context(self, request: Request, run: RunContext[Any]) -> list[Message]:
        """Its messages, with the context that the hooks before the task have left.

        Those are called at the task's first request, since that is where its context shows.
        """
        messages = list(request.messages)
        if run.task not in self._originals.tasks or request.purpose not in ("task", "plan"):
            return messages
        asked = [index for index, each in enumerate(messages) if each.role == "user"]
        task = self._originals.tasks[run.task].description.strip()
        # In the JSON tool mode, worked examples come first.
        at = next((index for index in asked if task in messages[index].content), asked[0])
        text = messages[at].content
        if run.task not in self._contexts:
            self._contexts[run.task] = self._before_task(text, run)
        if change := self._contexts[run.task]:
            parts, new = change
            for part in parts[1:]:
                text = text.replace(part, "", 1)
            text = text.replace(parts[0], new, 1) if parts else f"{new}\n\n{text}"
            messages[at] = dataclasses.replace(messages[at], content=text)
        return messages

    def _before_task(self, prompt: str, run: RunContext[Any]) -> tuple[list[str], str] | None:
        template = Prompts().context_item
        parts = {render(template, name=x.name, output=x.raw): x.raw for x in run.outputs}
        parts = {part: answer for part, answer in parts.items() if part in prompt}
        old = CONTEXT_DIVIDER.join(parts.values())
        new = self._dispatch(Point.PRE_STEP, _task_context(self._originals, run, old)).payload
        return None if new == old else (list(parts), str(new))

    def _dispatch(self, point: Point, context: Any) -> Any:
        return dispatch(point, context, crew=self._originals.crew)

    def _tool_context(self, name: str, given: Any, run: RunContext[Any]) -> ToolCallHookContext:
        tool, who = self._originals.tools.get(name), self._who(run)
        return ToolCallHookContext(snake_case(name), given, tool, agent_role=run.agent, **who)

    def _model_context(
        self, run: RunContext[Any], asked: Sequence[Message], messages: list[dict[str, Any]]
    ) -> LLMCallHookContext:
        executor = SimpleNamespace(messages=messages, **self._who(run))
        executor.llm = getattr(executor.agent, "llm", None)
        executor.iterations = sum(message.role == "assistant" for message in asked)
        return LLMCallHookContext(executor, agent_role=run.agent)

    def _who(self, run: RunContext[Any]) -> dict[str, Any]:
        originals = self._originals
        agent = originals.agent(run.agent, run.task)
        return {"agent": agent, "task": originals.tasks.get(run.task), "crew": originals.crew}


@dataclass
class Originals:
    """The project's own objects in one kickoff, by their names in the core's events and hooks."""

    crew: Any = None
    agents: list[Any] = field(default_factory=list)
    tasks: dict[str, Any] = field(default_factory=dict)
    """By the name that each has in the run."""
    tools: dict[str, Any] = field(default_factory=dict)
    outputs: dict[str, TaskOutput] = field(default_factory=dict)
    """By the task's name, as each is accepted."""

    def __post_init__(self) -> None:
        self.failures = ToolFailures(self)

    def add_tools(self, tools: Sequence[Tool]) -> None:
        for tool in tools:
            self.tools[tool.name] = getattr(tool, "source", tool)
            if isinstance(tool, Adapter):
                tool.failures = self.failures

    def agent(self, role: str, task: str) -> Any:
        """`role` has the inputs filled in. None for a manager that the core has made."""
        candidates = [getattr(self.tasks.get(task), "agent", None), *self.agents]
        return next(
            (each for each in candidates if each and _fills_to(template_of(each.role), role)), None
        )


def _fills_to(template: str, text: str) -> bool:
    parts = re.split(r"\{[\w-]+\}", template.strip())
    return bool(re.fullmatch(".*".join(map(re.escape, parts)), text, re.DOTALL))
