"""What a declared step does: it calls code, a tool, a crew or an agent, or computes a value."""

from __future__ import annotations

import ast
import asyncio
import functools
import inspect
import os
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, assert_never

from crewai_py._util.json import Json
from crewai_py.compat import json_project
from crewai_py.compat.base_tool import BaseTool
from crewai_py.compat.errors import ConfigValueError
from crewai_py.compat.flow import definition as declared
from crewai_py.compat.flow.definition import DefinitionError, at
from crewai_py.compat.flow.expressions import Expression
from crewai_py.compat.flow.messages import message_to_llm_dict
from crewai_py.compat.keywords import warn_once
from crewai_py.compat.tool_failure import ToolExecutionFailedError, ToolFailure, ToolFailureRecord
from crewai_py.errors import CrewError
from crewai_py.run.calling import is_async

_ALLOW_SCRIPTS = "CREWAI_ALLOW_FLOW_SCRIPT_EXECUTION"

_Action = Callable[[Json], Any]
"""It gets the step's `input`; or within an `each`, the `item` and the `outputs` for that item."""


class FlowScriptExecutionDisabledError(CrewError, RuntimeError):
    pass


def imported(ref: str) -> Any:
    module, _, name = ref.partition(":")
    if not (module and name) or "<" in ref:
        raise DefinitionError(f"invalid ref {ref!r}; expected 'module:qualname'.")
    try:
        return pkgutil.resolve_name(ref)
    except (ImportError, AttributeError, ValueError) as error:
        raise DefinitionError(f"unresolvable ref {ref!r}: {error}.") from error


def instance_of(ref: str) -> Any:
    """What `ref` names, or if that is a class, a new instance."""
    if not isinstance(target := imported(ref), type):
        return target
    try:
        return target()
    except (TypeError, ValueError) as error:
        raise DefinitionError(f"cannot instantiate {ref!r} without arguments: {error}") from error


class Actions:
    """Those of one flow. Their code is imported, and so checked, before any step runs."""

    def __init__(self, flow: Any, folder: Path | None) -> None:
        """`folder` is that of the declaration's file."""
        self._flow, self._folder = flow, folder
        self.tools: list[BaseTool] = []

    def method(self, action: declared.FlowActionDefinition) -> Callable[..., Any]:
        """A new function, which takes the result of the step's trigger if it needs that."""
        if isinstance(action, declared.FlowCodeActionDefinition) and action.with_ is None:
            return functools.partial(self._function(action.ref))
        return functools.partial(_call_async if is_async(run := self._of(action)) else _call, run)

    def _of(self, action: declared.FlowActionDefinition) -> _Action:
        match action:
            case declared.FlowCodeActionDefinition():
                function = self._function(action.ref)
                return lambda local: function(**self._rendered(action.with_ or {}, local))
            case declared.FlowExpressionActionDefinition():
                return functools.partial(self._value, action.expr)
            case declared.FlowToolActionDefinition():
                return functools.partial(self._run_tool, self._tool(action.ref), action.with_ or {})
            case declared.FlowScriptActionDefinition():
                return functools.partial(self._run_script, _compiled(action.code))
            case declared.FlowAgentActionDefinition():
                return functools.partial(self._run_agent, action.with_)
            case declared.FlowCrewActionDefinition():
                return functools.partial(self._run_crew, action)
            case declared.FlowEachActionDefinition():
                steps = []
                for index, step in enumerate(action.do):
                    with at("do", index, "action"):
                        steps.append((step, self._of(step.action)))
                return functools.partial(self._run_each, action.in_, steps)
        assert_never(action)

    def _value(self, expression: str, local: Json) -> Any:
        return Expression.from_flow(expression, self._flow, local_context=local).evaluate()

    def _rendered(self, template: Any, local: Json) -> Any:
        return Expression.from_flow(template, self._flow, local_context=local).render_template()

    def _function(self, ref: str) -> Any:
        """A plain function is a method: it gets the flow first."""
        if not callable(target := imported(ref)):
            raise DefinitionError(f"the ref {ref!r} is not callable.")
        return target.__get__(self._flow) if inspect.isfunction(target) else target

    def _tool(self, ref: str) -> BaseTool:
        if "/" in ref and ":" not in ref:
            raise DefinitionError(f"{ref!r} runs on CrewAI's hosted platform. Write it as a tool.")
        if not isinstance(tool := instance_of(ref), BaseTool):
            raise DefinitionError(f"the ref {ref!r} is no tool: expected a subclass of BaseTool.")
        self.tools.append(tool)
        return tool

    def _run_tool(self, tool: BaseTool, template: Json, local: Json) -> Any:
        result = tool.run(**(arguments := self._rendered(template, local)))
        if isinstance(result, ToolFailure) and tool.tool_failure_policy != "ignore":
            record = ToolFailureRecord(tool_name=tool.name, failure=result, tool_args=arguments)
            if tool.tool_failure_policy != "warn":
                raise ToolExecutionFailedError(record)
            warn_once(record.summary())
        return result

    def _run_script(self, script: Callable[..., Any], local: Json) -> Any:
        outputs = self._flow._flow_results | local.get("outputs", {})
        return script(self._flow.state, outputs, local.get("input"), local.get("item"))

    async def _run_agent(self, keys: declared.AgentDefinition, local: Json) -> Any:
        prompt = self._rendered(keys.input, local)
        if isinstance(prompt, list) and all(isinstance(each, dict) for each in prompt):
            prompt = [
                {k: v for k, v in message_to_llm_dict(each).items() if v or k == "content"}
                for each in prompt
            ]
        elif not isinstance(prompt, str):
            raise ConfigValueError(
                "An agent input must render to a string or a list of messages, and "
                f"{keys.input!r} gave a {type(prompt).__name__}. Put some text around it."
            )
        agent, shape = await self._loaded(json_project.load_agent_from_definition, keys, "agent")
        return await agent.kickoff_async(prompt, response_format=shape)

    async def _run_crew(self, action: declared.FlowCrewActionDefinition, local: Json) -> Any:
        if action.with_:
            load = json_project.load_crew_from_definition
            crew, inputs = await self._loaded(load, action.with_, "crew")
        else:
            path = self._crew_file(str(action.from_declaration))
            crew, inputs = await asyncio.to_thread(json_project.load_crew, path)
        return await crew.kickoff_async(
            inputs=self._rendered(inputs | (action.inputs or {}), local)
        )

    async def _loaded(self, load: Callable[..., Any], keys: declared.Definition, kind: str) -> Any:
        return await asyncio.to_thread(load, keys.to_dict(), source=f"{kind} action")

    def _crew_file(self, given: str) -> Path:
        path = ((self._folder or Path()) / Path(given).expanduser()).resolve()
        if self._folder and not path.is_relative_to(self._folder):
            raise ConfigValueError(
                f"The crew {given!r} must be within the flow definition directory, {self._folder}."
            )
        if not path.is_dir():
            return path
        return json_project.find_crew_json_file(path) or path / "crew.jsonc"

    async def _run_each(
        self, source: str, steps: list[tuple[declared.FlowEachStepDefinition, _Action]], _: Json
    ) -> list[Any]:
        """For each item, the result of the last of its steps that ran."""
        if not isinstance(items := self._value(source, {}), list):
            raise ConfigValueError(f"each.in must evaluate to an array, and {source!r} does not.")
        results = []
        for item in items:
            result, local = None, {"item": item, "outputs": {}}
            for step, run in steps:
                if step.if_ is None or self._holds(step.if_, local):
                    result = run(local) if is_async(run) else await asyncio.to_thread(run, local)
                    result = await result if inspect.isawaitable(result) else result
                    local["outputs"][step.name] = result
            results.append(result)
        return results

    def _holds(self, condition: str, local: Json) -> bool:
        if not isinstance(value := self._value(condition, local), bool):
            raise ConfigValueError(
                f"An if expression must evaluate to a boolean, and {condition!r} does not."
            )
        return value


def _call(action: _Action, given: Any = None) -> Any:
    return action({"input": given})


async def _call_async(action: _Action, given: Any = None) -> Any:
    return await action({"input": given})


def _compiled(code: str) -> Any:
    """A function with `code` as its body."""
    if os.environ.get(_ALLOW_SCRIPTS, "").strip().lower() not in ("1", "true", "yes"):
        raise FlowScriptExecutionDisabledError(
            "A script is disabled by default, since it runs with all of this program's rights. "
            f"If you trust the declaration, set {_ALLOW_SCRIPTS}=1."
        )
    module: Any = ast.parse("def script(state, outputs, input, item): pass")
    try:
        module.body[0].body[:0] = ast.parse(code, "<script>").body
        exec(compile(module, "<script>", "exec"), names := {"__name__": "<script>"})
    except SyntaxError as error:
        raise DefinitionError(f"{error}.", "code") from None
    return names["script"]
