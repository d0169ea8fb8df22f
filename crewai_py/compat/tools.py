"""The core's tools for whatever a project lists in `tools=`."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import itertools
import json
import re
import unicodedata
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from crewai_py._util.checks import expect
from crewai_py._util.json import Json
from crewai_py.compat.tool_failure import (
    ToolExecutionFailedError,
    ToolFailure,
    ToolFailureReason,
    ToolFailures,
)
from crewai_py.errors import (
    ConfigError,
    RunPaused,
    StopRun,
    ToolError,
    described,
    log_error,
    message_of,
)
from crewai_py.llm import ToolSpec
from crewai_py.outputs import ToolTrace
from crewai_py.run.calling import running_step
from crewai_py.run.step import LOGGER, Step
from crewai_py.tools import Tool, ToolResult, tool
from crewai_py.tools.base import FunctionTool, loose_name, portable_name

raw_results: weakref.WeakKeyDictionary[Step, Any] = weakref.WeakKeyDictionary()
"""What a project's tool has returned in a step, before it was made text. Hooks are given it."""


def core_tools(given: Any, *, cache: bool = False) -> list[Tool]:
    """As in CrewAI, the second tool of a name is `name_2`."""
    tools: dict[str, Tool] = {}
    for each in map(adapted, {id(each): each for each in listed(given)}.values()):
        numbered = (f"{portable_name(each.name)[:60]}_{number}" for number in itertools.count(2))
        name = next(n for n in itertools.chain([each.name], numbered) if loose_name(n) not in tools)
        if cache or name != each.name:
            tools[loose_name(name)] = tool(each, name=name, cache=cache or each.cache)
        else:
            tools[loose_name(name)] = each
    return list(tools.values())


def listed(given: Any) -> list[Any]:
    """A pydantic model is iterable, and yet one tool."""
    if given is None:
        return []
    many = isinstance(given, Iterable) and not isinstance(given, str) and not hasattr(given, "name")
    return list(given) if many else [given]


def adapted(given: Any) -> Tool:
    if isinstance(given, type):
        raise ConfigError(f"tools= got a class. Pass an instance: {given.__name__}().")
    if isinstance(given, Tool):
        return given
    is_ours = hasattr(given, "to_structured_tool")  # LangChain's have an `as_tool` too.
    if hasattr(given, "invoke") and hasattr(given, "name") and not is_ours:
        return _from_langchain(given)
    if hasattr(given, "as_tool"):
        made: Tool = given.as_tool()
        return made
    expect(callable(given), "tools=", "tools or functions", given)
    return FunctionTool(given)


class Adapter(Tool):
    """`call` gets the model's arguments as JSON, so that `source` alone turns them into types."""

    format: Callable[[Any], str] | None = None
    """Makes the text of a result, in place of its JSON."""
    cache_rule: Callable[[Any, Any], Any] | None = None
    failures: ToolFailures | None = None
    """Those of the kickoff that it was made for."""

    def __init__(
        self, source: Any, call: Callable[..., Any], schema: Mapping[str, Any], final: bool
    ) -> None:
        super().__init__(
            name=snake_case(source.name),
            description=source.description,
            args_schema=_loosened(schema),
            result_as_answer=bool(final),
            on_error=_end_task_by_policy,
        )
        self.source, self._call, self._schema = source, call, schema
        self._results: dict[str, Any] = {}
        """For `cache_rule`, by their arguments."""

    @property
    def spec(self) -> ToolSpec:
        return dataclasses.replace(super().spec, parameters=self._schema)

    def run(self, /, **arguments: Any) -> Any:
        with self._noting_errors(arguments):
            result = self._call(**arguments)
        if inspect.isawaitable(result):
            return self._await(arguments, result)
        return self._shown(arguments, result)

    async def _await(self, arguments: Json, pending: Any) -> Any:
        with self._noting_errors(arguments):
            result = await pending
        return self._shown(arguments, result)

    def _shown(self, arguments: Json, result: Any) -> Any:
        if step := running_step():
            raw_results[step] = result
        if isinstance(result, ToolFailure):
            self._note(arguments, result)
            raise ToolError(result.as_agent_message())
        if self.cache_rule:
            self._results[json.dumps(arguments, sort_keys=True)] = result
        return self.format(result) if self.format and not isinstance(result, ToolResult) else result

    @contextlib.contextmanager
    def _noting_errors(self, arguments: Json) -> Iterator[None]:
        try:
            yield
        except (RunPaused, StopRun):
            raise
        except Exception as error:
            code, reason = type(error).__name__, ToolFailureReason.EXCEPTION
            self._note(arguments, ToolFailure(message=message_of(error), reason=reason, code=code))
            raise

    def _note(self, arguments: Json, failure: ToolFailure) -> None:
        if self.failures and (step := running_step()):
            run = step.context
            trace = ToolTrace(self.name, arguments, "", True, agent=run.agent, step=step.key)
            self.failures.note(trace, run.task, failure)

    def _may_cache(self, arguments: Any, output: str) -> bool:
        if self.cache_rule is None:
            return True
        key = json.dumps(arguments, sort_keys=True)
        if key not in self._results:  # The journal has restored the call, and has only its text.
            self._results[key] = output
            with contextlib.suppress(ValueError):
                self._results[key] = json.loads(output)
        try:
            return bool(self.cache_rule(arguments, self._results[key]))
        except Exception as error:
            log_error(LOGGER, f"The cache_function of {self.name!r} raised.", error)
            return False

    def _describe_error(self, error: Exception) -> str:
        """CrewAI has no `ToolError`: its tools raise any exception to tell the model something."""
        return described(error)


def _end_task_by_policy(error: Exception) -> None:
    if isinstance(error, ToolExecutionFailedError):
        raise error


def _loosened(schema: Any) -> Any:
    """Formats, patterns and unknown names are left to pydantic, which takes more."""
    if isinstance(schema, list):
        return [_loosened(each) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    return {
        key: value if key in ("const", "enum") else _loosened(value)
        for key, value in schema.items()
        if not (key in ("format", "pattern") and isinstance(value, str))
        and (key, value) != ("additionalProperties", False)
    }


def _from_langchain(given: Any) -> Tool:
    is_final = bool(getattr(given, "return_direct", False))
    declared = getattr(given, "args_schema", None)
    if declared is None and set(getattr(given, "args", ())) <= {"tool_input"}:  # It takes a text.
        return Adapter(given, lambda query: given.invoke(query), text_arguments("query"), is_final)
    model = getattr(given, "tool_call_schema", declared)  # Without what is injected.
    schema = model if isinstance(model, dict) else json_schema(model)

    def call(**arguments: Any) -> Any:
        only_async = getattr(given, "coroutine", None) and not getattr(given, "func", None)
        return given.ainvoke(arguments) if only_async else given.invoke(arguments)

    schema = schema or {"type": "object", "properties": given.args}
    return Adapter(given, call, schema, is_final)


def json_schema(model: Any) -> Json | None:
    """That of a pydantic model, of either major version."""
    method = getattr(model, "model_json_schema", None) or getattr(model, "schema", None)
    return method() if callable(method) else None


def text_arguments(*names: str) -> Json:
    properties = {name: {"type": "string"} for name in names}
    return {"type": "object", "properties": properties, "required": list(names)}


def snake_case(name: str) -> str:
    """A tool's name as CrewAI shows it to models and hooks."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", plain).lower()
    return portable_name("_".join(re.findall("[a-z0-9]+", re.sub("['\"]", "", spaced))) or name)
