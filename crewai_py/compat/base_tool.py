"""CrewAI's `BaseTool`, `@tool` and `CrewStructuredTool`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import json
import re
import typing
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from crewai_py._util.threads import fork_safe_lock, in_thread
from crewai_py.compat.fields import Fields, arguments_model, function_behind, takes_any_keyword
from crewai_py.compat.tool_failure import ToolFailure, ToolFailurePolicy, ToolFailureReason
from crewai_py.compat.tools import Adapter, adapted, json_schema, snake_case
from crewai_py.errors import ConfigError
from crewai_py.run.blocking import run_blocking
from crewai_py.run.calling import running_step
from crewai_py.run.step import Step
from crewai_py.schema import InvalidValue, to_json
from crewai_py.tools import Tool as CoreTool
from crewai_py.tools.base import Signature

_FORMATTED = re.compile(r"\ATool Name:.*\nTool Arguments:.*\nTool Description:\s*", re.DOTALL)
_calls: weakref.WeakKeyDictionary[Step, Counter[int]] = weakref.WeakKeyDictionary()
_counting = fork_safe_lock()


class EnvVar(Fields):
    name: str
    description: str = ""
    required: bool = True
    default: str | None = None


class ToolUsageLimitExceededError(Exception):
    pass


def _always(arguments: Any = None, result: Any = None) -> bool:
    return True


class BaseTool(Fields):
    """Subclass it, annotate `name` and `description`, and write `_run`."""

    name: str
    description: str
    args_schema: Any = None
    """By default the arguments follow the signature of `_run`, as a model if there is pydantic."""
    result_schema: Any = None
    """A pydantic model that a result is shown as. By default the one that `_run` returns."""
    env_vars: list[Any] = dataclasses.field(default_factory=list)
    result_as_answer: bool = False
    max_usage_count: int | None = None
    current_usage_count: int = 0
    cache_function: Any = dataclasses.field(default_factory=lambda: _always)
    """Where results are cached, it gets the arguments and a result, and says whether this is."""
    tool_failure_policy: Any = None
    description_updated: bool = False

    def __init__(self, /, **keywords: Any) -> None:
        super().__init__(**keywords)
        if self.max_usage_count is not None and self.max_usage_count <= 0:
            raise ValueError("max_usage_count must be a positive integer, or None for no limit.")
        policy = self.tool_failure_policy and ToolFailurePolicy(self.tool_failure_policy)
        vars(self).update(  # A subclass may be frozen.
            args_schema=self.args_schema or arguments_model(self.name, self._signature_source()),
            result_schema=self.result_schema or _result_model(self._implementation()),
            tool_failure_policy=policy,
        )

    @property
    def formatted_description(self) -> str:
        arguments = json.dumps(_schema_of(self), indent=2)
        text = _FORMATTED.sub("", self.description)
        name = snake_case(self.name)
        return f"Tool Name: {name}\nTool Arguments: {arguments}\nTool Description: {text}"

    def run(self, *args: Any, **keywords: Any) -> Any:
        """Keywords are validated and coerced, and nested models become dicts."""
        result = _start(self, self._implementation(), args, keywords)
        return run_blocking(result) if inspect.iscoroutine(result) else result

    async def arun(self, *args: Any, **keywords: Any) -> Any:
        result = _start(self, self._arun, args, keywords)
        return await result if inspect.isawaitable(result) else result

    def _run(self, *args: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    async def _arun(self, *args: Any, **keywords: Any) -> Any:
        if not inspect.iscoroutinefunction(function := self._implementation()):
            raise NotImplementedError(f"The tool {self.name!r} is not async. Call its run().")
        return await function(*args, **keywords)

    def format_output_for_agent(self, raw_result: Any) -> str:
        if isinstance(raw_result, ToolFailure):
            return raw_result.as_agent_message()
        if not hasattr(model := self.result_schema, "model_validate"):
            return str(raw_result)
        try:
            data = raw_result if isinstance(raw_result, model) else _dumped(raw_result)
            return str(model.model_validate(data).model_dump_json())
        except ValueError as error:
            told = (
                f"Failed to validate or serialize a result of {self.name!r} as {model.__name__} "
                f"({type(error).__name__}), so the model is shown its str()."
            )
            warnings.warn(told, RuntimeWarning, stacklevel=2)
            return str(raw_result)

    def as_tool(self) -> CoreTool:
        """The same tool, for the classes of `crewai_py` itself."""
        if type(self)._run is BaseTool._run:
            raise ConfigError(f"The tool class {type(self).__name__} needs a `_run` method.")
        call, function = self.run, self._implementation()
        # Its coroutine belongs on the run's loop, unless `run` does more than call it.
        if inspect.iscoroutinefunction(function) and type(self).run is BaseTool.run:
            call = functools.partial(_call_async, self, function)
        made = Adapter(self, call, _schema_of(self), self.result_as_answer)
        formats = type(self).format_output_for_agent is not BaseTool.format_output_for_agent
        made.format = self.format_output_for_agent if formats or self.result_schema else None
        made.cache_rule = None if self.cache_function is _always else self.cache_function
        return made

    def to_structured_tool(self) -> CrewStructuredTool:
        shared = {name: getattr(self, name) for name in BaseTool.model_fields}
        return CrewStructuredTool(**shared, func=self._implementation(), original=self)

    def reset_usage_count(self) -> None:
        self.current_usage_count = 0

    @staticmethod
    def from_langchain(tool: Any) -> Tool:
        if not hasattr(tool, "invoke"):
            if not callable(function := getattr(tool, "func", None)):
                raise ValueError("from_langchain() needs a tool with a callable 'func' attribute.")
            schema = getattr(tool, "args_schema", None)
            return Tool(
                name=tool.name, description=tool.description, func=function, args_schema=schema
            )
        made = adapted(tool)
        schema = made.spec.parameters
        return Tool(name=made.name, description=made.description, func=made, args_schema=schema)

    def _generate_description(self) -> None:
        """Subclasses call it after a change. Here the description is read at each kickoff."""

    def _implementation(self) -> Callable[..., Any]:
        return self._run

    def _signature_source(self) -> Callable[..., Any]:
        """The function whose parameters are the arguments, if there is no `args_schema`."""
        function = self._implementation()
        has_both = type(self)._arun is not BaseTool._arun
        return self._arun if has_both and takes_any_keyword(function) else function


class Tool(BaseTool):
    """What `@tool` makes."""

    func: Any

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.func(*args, **keywords)

    def _run(self, *args: Any, **keywords: Any) -> Any:
        return self.func(*args, **keywords)

    def _implementation(self) -> Callable[..., Any]:
        function: Callable[..., Any] = self.func
        return function


def tool(target: Any = None, /, **options: Any) -> Any:
    """`@tool`, `@tool("Name")` or `@tool(result_as_answer=True)`."""

    def make(function: Callable[..., Any]) -> Tool:
        name = target if isinstance(target, str) else function.__name__
        described = {"name": name, "description": inspect.getdoc(function), **options}
        if not described["description"]:
            raise ValueError(f"The tool {name!r} must have a docstring, for the model to read.")
        return Tool(func=function, **described)

    return make(target) if callable(target) else make


class CrewStructuredTool(Tool):
    """A tool with LangChain's `invoke`."""

    description: str = ""
    original: Any = None
    """The tool that it was made from, which counts its calls too."""

    @classmethod
    def from_function(
        cls,
        func: Callable[..., Any],
        name: str | None = None,
        description: str | None = None,
        return_direct: bool = False,
        infer_schema: bool = True,
        **keywords: Any,
    ) -> CrewStructuredTool:
        name = name or func.__name__
        if not (text := inspect.cleandoc(description or func.__doc__ or "")):
            raise ValueError(f"The function {name} must have a docstring, or pass description=.")
        if not (infer_schema or keywords.get("args_schema")):
            raise ValueError("With infer_schema=False, pass args_schema=.")
        keywords.setdefault("result_as_answer", return_direct)
        return cls(name=name, description=text, func=func, **keywords)

    @property
    def args(self) -> dict[str, Any]:
        return dict((json_schema(self.args_schema) or _schema_of(self)).get("properties", {}))

    def invoke(self, input: Any, config: Any = None, **keywords: Any) -> Any:
        result = self._invoke(input, keywords)
        return run_blocking(result) if inspect.iscoroutine(result) else result

    async def ainvoke(self, input: Any, config: Any = None, **keywords: Any) -> Any:
        if inspect.iscoroutinefunction(self.func):
            return await self._invoke(input, keywords)
        return await in_thread(lambda: self.invoke(input, **keywords))

    def has_reached_max_usage_count(self) -> bool:
        return _is_spent(self)

    def format_output_for_agent(self, raw_result: Any) -> str:
        if self.original:
            return str(self.original.format_output_for_agent(raw_result))
        return super().format_output_for_agent(raw_result)

    def as_tool(self) -> CoreTool:
        made = super().as_tool()
        if isinstance(made, Adapter) and not (self.original or self.result_schema):
            made.format = None
        return made

    def _invoke(self, given: Any, keywords: dict[str, Any]) -> Any:
        arguments = _validated(self, json.loads(given) if isinstance(given, str) else given)
        if spent := _count_call(self):
            raise ToolUsageLimitExceededError(spent.message)
        return self.func(**arguments, **keywords)


# These are no methods, since a project's subclass may use any private name.


def _start(
    tool: BaseTool, function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    if not args:
        keywords = _validated(tool, keywords)
    return _count_call(tool) or function(*args, **keywords)


async def _call_async(tool: BaseTool, function: Callable[..., Any], /, **keywords: Any) -> Any:
    result = _start(tool, function, (), keywords)
    return await result if inspect.iscoroutine(result) else result


def _is_spent(tool: BaseTool) -> bool:
    return tool.max_usage_count is not None and tool.current_usage_count >= tool.max_usage_count


def _count_call(tool: BaseTool) -> ToolFailure | None:
    calls = _calls_in_task() if _is_limited_by_task(tool) else None
    with _counting:
        if calls is not None:
            tool.current_usage_count = calls[id(tool)]
        if _is_spent(tool):
            told = f"Tool '{tool.name}' has reached its usage limit of {tool.max_usage_count}."
            return ToolFailure(message=told, reason=ToolFailureReason.USAGE_LIMIT)
        tool.current_usage_count += 1
        if calls is not None:
            calls[id(tool)] += 1
        if isinstance(tool, CrewStructuredTool) and tool.original:
            tool.original.current_usage_count += 1
    return None


def _is_limited_by_task(tool: BaseTool) -> bool:
    """As in CrewAI, each task starts the count again, but for that of a structured tool."""
    return tool.max_usage_count is not None and not isinstance(tool, CrewStructuredTool)


def _calls_in_task() -> Counter[int] | None:
    """By a tool's id, in the task or the delegation that is under way."""
    step = running_step()
    work = (x for x in (step.lineage() if step else ()) if x.kind in ("task", "delegation"))
    return _calls.setdefault(task, Counter()) if (task := next(work, None)) else None


def _schema_of(tool: BaseTool) -> dict[str, Any]:
    """A function's own schema says more than its model's does: it has the docstring's notes."""
    declared = None if function_behind(tool.args_schema) else json_schema(tool.args_schema)
    return dict(declared or _signature_of(tool).shape.schema)


def _signature_of(tool: BaseTool) -> Signature:
    try:
        if function := function_behind(tool.args_schema):
            return Signature(function)
        return Signature(tool._signature_source(), tool.args_schema)
    except ConfigError as error:
        raise ConfigError(f"The tool {tool.name!r} cannot be used: {error}") from None


def _validated(tool: BaseTool, keywords: dict[str, Any]) -> dict[str, Any]:
    model = tool.args_schema
    try:
        if hasattr(model, "model_validate"):
            values = dict(_dumped(model.model_validate(keywords)))
        elif hasattr(model, "parse_obj"):  # pydantic.v1
            values = dict(model.parse_obj(keywords).dict())
        else:
            values = _read(_signature_of(tool), keywords)
    except ValueError as error:
        raise ValueError(f"Tool '{tool.name}' arguments validation failed: {error}") from error
    if values or (hasattr(model, "model_fields") and model.model_fields):
        return values
    function = tool._implementation()  # With no arguments declared, it gets what it can take.
    if takes_any_keyword(function):
        return keywords
    return {k: v for k, v in keywords.items() if k in inspect.signature(function).parameters}


def _read(signature: Signature, keywords: dict[str, Any]) -> dict[str, Any]:
    if (schema := signature.shape.schema).get("additionalProperties") is False:
        keywords = {k: v for k, v in keywords.items() if k in schema["properties"]}
    try:
        data = to_json(keywords)
    except InvalidValue:  # A program's own call may hand over live objects.
        return keywords
    return dict(_dumped(signature.read(data).values))


def _result_model(function: Callable[..., Any]) -> Any:
    hint = getattr(function, "__annotations__", {}).get("return")
    with contextlib.suppress(NameError, TypeError):  # It may be known to a type checker alone.
        hint = typing.get_type_hints(function).get("return")
    return hint if hasattr(hint, "model_validate") else None


def _dumped(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if isinstance(value, dict):
        return {key: _dumped(each) for key, each in value.items()}
    return [_dumped(each) for each in value] if isinstance(value, list) else value
