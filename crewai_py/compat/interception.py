"""What a project imports from `crewai.hooks`: the points, their contexts, and the registry."""

from __future__ import annotations

import contextlib
import contextvars
import enum
import functools
import inspect
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from crewai_py._util.checks import as_list
from crewai_py.compat.events import HookDispatchedEvent, crewai_event_bus
from crewai_py.compat.tools import snake_case
from crewai_py.errors import CrewError, GuardrailError
from crewai_py.run.blocking import run_blocking
from crewai_py.run.calling import name_of

C = TypeVar("C")
Function = Callable[..., Any]

_MARK = "__crewai_hooks__"


class InterceptionPoint(enum.StrEnum):
    EXECUTION_START = "execution_start"
    INPUT = "input"
    OUTPUT = "output"
    EXECUTION_END = "execution_end"
    PRE_MODEL_CALL = "pre_model_call"
    POST_MODEL_CALL = "post_model_call"
    PRE_TOOL_CALL = "pre_tool_call"
    POST_TOOL_CALL = "post_tool_call"
    PRE_STEP = "pre_step"
    POST_STEP = "post_step"


Point = InterceptionPoint
EXECUTION_BOUNDARY_POINTS = frozenset(
    {Point.EXECUTION_START, Point.INPUT, Point.OUTPUT, Point.EXECUTION_END}
)


class HookAborted(CrewError):
    """Raise it in a hook. It blocks a tool call; anywhere else the kickoff raises it in turn."""

    def __init__(self, reason: str, source: Any = None) -> None:
        super().__init__(reason)
        self.reason, self.source = reason, source


class LLMCallBlockedError(GuardrailError, ValueError):
    """A hook before a model call returned False."""


# What a hook is given


@dataclass
class InterceptionContext:
    payload: Any = None
    """A hook may edit it, or return another."""
    agent: Any = None
    agent_role: str | None = None
    task: Any = None
    crew: Any = None
    flow: Any = None


@dataclass
class ExecutionStartContext(InterceptionContext):
    inputs: dict[str, Any] = field(default_factory=dict)


@dataclass
class InputContext(InterceptionContext):
    inputs: dict[str, Any] = field(default_factory=dict)


@dataclass
class OutputContext(InterceptionContext):
    output: Any = None


@dataclass
class ExecutionEndContext(InterceptionContext):
    output: Any = None
    status: str = "completed"
    error: BaseException | None = None


@dataclass
class StepContext(InterceptionContext):
    kind: str | None = None
    """Is "task" or "flow_method"."""
    step_name: str | None = None
    output: Any = None


class _CallContext:
    def request_human_input(
        self, prompt: str, default_message: str = "Press Enter to go on, or type an answer:"
    ) -> str:
        print(f"{prompt}\n{default_message}")
        return input().strip()


@dataclass
class ToolCallHookContext(_CallContext):
    tool_name: str
    tool_input: dict[str, Any]
    tool: Any = None
    agent: Any = None
    task: Any = None
    crew: Any = None
    tool_result: str | None = None
    raw_tool_result: Any = None
    agent_role: str | None = None


@dataclass
class LLMCallHookContext(_CallContext):
    executor: Any = None
    """None in a direct call. Otherwise it has the fields below, which are taken from it."""
    response: str | None = None
    messages: list[dict[str, Any]] = field(default_factory=list)
    llm: Any = None
    agent: Any = None
    task: Any = None
    crew: Any = None
    iterations: int = 0
    agent_role: str | None = None

    def __post_init__(self) -> None:
        for name in ("messages", "llm", "agent", "task", "crew", "iterations"):
            setattr(self, name, getattr(self.executor, name, getattr(self, name)))


# Registering


class Hook(NamedTuple):
    """One that acts on a single crew."""

    point: Point
    function: Function


_hooks: dict[Point, list[Function]] = {point: [] for point in Point}
_scope: contextvars.ContextVar[dict[Point, list[Function]] | None] = contextvars.ContextVar(
    "crewai_py.scoped_hooks", default=None
)


def on(point: Point, *, agents: Any = None, tools: Any = None) -> Callable[[Function], Function]:
    """A function is hooked for every crew, and a method of a `@CrewBase` class for that one."""
    roles = [role.strip() for role in as_list(agents, "agents=", str)]
    names = [snake_case(name) for name in as_list(tools, "tools=", str)]

    def decorate(function: Function) -> Function:
        hook = _filtered(function, roles, names) if roles or names else function
        if list(inspect.signature(function).parameters)[:1] == ["self"]:
            setattr(function, _MARK, [*getattr(function, _MARK, ()), Hook(point, hook)])
        else:
            register_hook(point, hook)
        return function

    return decorate


def _filtered(function: Function, roles: Sequence[str], tools: Sequence[str]) -> Function:
    """A filter does not hold back a context that has no agent, or no tool."""

    @functools.wraps(function)
    def hook(*args: Any) -> Any:
        context = args[-1]
        declared = getattr(getattr(context, "agent", None), "role", None)
        known = {role.strip() for role in (declared, getattr(context, "agent_role", None)) if role}
        if roles and known and known.isdisjoint(roles):
            return None
        if tools and getattr(context, "tool_name", tools[0]) not in tools:
            return None
        return function(*args)

    return hook


def hooks_of(project: object) -> list[Hook]:
    """Those that are methods of a `@CrewBase` class."""
    members = {n: m for each in reversed(type(project).__mro__) for n, m in vars(each).items()}
    return [
        Hook(hook.point, hook.function.__get__(project))
        for member in filter(inspect.isfunction, members.values())
        for hook in getattr(member, _MARK, ())
    ]


def register_hook(point: Point, hook: Function) -> None:
    _hooks[point].append(hook)


def unregister_hook(point: Point, hook: Function) -> bool:
    for each in _hooks[point]:
        if hook in (each, getattr(each, "__wrapped__", None)):
            _hooks[point].remove(each)
            return True
    return False


def get_hooks(point: Point) -> list[Function]:
    return list(_hooks[point])


def clear_hooks(point: Point) -> int:
    count = len(_hooks[point])
    _hooks[point].clear()
    return count


def clear_all_hooks() -> None:
    for point in Point:
        clear_hooks(point)


@contextlib.contextmanager
def scoped_hooks(
    hooks: dict[Point, list[Function]] | None = None,
) -> Iterator[dict[Point, list[Function]]]:
    """These, and those given to `register_scoped`, act on what runs within it."""
    scope = {} if hooks is None else hooks
    token = _scope.set(scope)
    try:
        yield scope
    finally:
        _scope.reset(token)


def register_scoped(point: Point, hook: Function) -> None:
    if (scope := _scope.get()) is None:
        raise RuntimeError("Call register_scoped() within `with scoped_hooks():`.")
    scope.setdefault(point, []).append(hook)


# The older names, which each stand for one point

_OLDER = {
    "before_llm_call": Point.PRE_MODEL_CALL,
    "after_llm_call": Point.POST_MODEL_CALL,
    "before_tool_call": Point.PRE_TOOL_CALL,
    "after_tool_call": Point.POST_TOOL_CALL,
}


def _decorate(older: str, func: Function | None = None, **filters: Any) -> Function:
    if func is None:
        return functools.partial(_decorate, older, **filters)
    with contextlib.suppress(AttributeError):  # A bound method takes no attribute.
        setattr(func, f"is_{older}_hook", True)
    return on(_OLDER[older], **filters)(func)


def __getattr__(name: str) -> Function:
    """`before_tool_call`, `register_before_tool_call_hook` and the like."""
    if name in _OLDER:
        return functools.partial(_decorate, name)
    for older, point in _OLDER.items():
        functions: dict[str, Function] = {
            f"register_{older}_hook": register_hook,
            f"unregister_{older}_hook": unregister_hook,
            f"get_{older}_hooks": get_hooks,
            f"clear_{older}_hooks": clear_hooks,
        }
        if name in functions:
            return functools.partial(functions[name], point)
    raise AttributeError(name)


def clear_all_llm_call_hooks() -> tuple[int, int]:
    return clear_hooks(Point.PRE_MODEL_CALL), clear_hooks(Point.POST_MODEL_CALL)


def clear_all_tool_call_hooks() -> tuple[int, int]:
    return clear_hooks(Point.PRE_TOOL_CALL), clear_hooks(Point.POST_TOOL_CALL)


def clear_all_global_hooks() -> dict[str, tuple[int, int]]:
    """Those around model and tool calls. It counts the ones before and the ones after."""
    llm, tool = clear_all_llm_call_hooks(), clear_all_tool_call_hooks()
    return {"llm_hooks": llm, "tool_hooks": tool, "total": (llm[0] + tool[0], llm[1] + tool[1])}


# Calling


def hooks_at(point: Point, crew: Any = None) -> list[Function]:
    """In the order in which they are called."""
    own = [hook.function for hook in getattr(crew, "_project_hooks", ()) if hook.point == point]
    return [*_hooks[point], *(_scope.get() or {}).get(point, ()), *own]


def dispatch(point: Point, context: C, *, crew: Any = None, **_: Any) -> C:
    """Pass `context` through the hooks at `point`, which include those of `crew`."""
    if not (hooks := hooks_at(point, crew)):
        return context
    report: dict[str, Any] = {"interception_point": point.value, "outcome": "proceeded"}
    start = time.perf_counter()
    try:
        for hook in hooks:
            if _take_result(context, _result_of(hook, context)):
                report["outcome"] = "modified"
    except (HookAborted, LLMCallBlockedError) as abort:
        source = getattr(abort, "source", None) or hook
        vars(abort)["source"] = source
        name = source if isinstance(source, str) else name_of(source)
        report |= {"outcome": "aborted", "abort_reason": str(abort), "abort_source": name}
        raise
    finally:
        report |= {"hook_count": len(hooks), "duration_ms": (time.perf_counter() - start) * 1000}
        crewai_event_bus.emit(crew, HookDispatchedEvent(**report))
    return context


def _result_of(hook: Function, context: Any) -> Any:
    """A crash is not passed over, as CrewAI does: the hook may have been a guard, or redacting."""
    result = hook(context)
    return run_blocking(result) if inspect.iscoroutine(result) else result


def _take_result(context: Any, result: Any) -> bool:
    """Whether it has replaced something."""
    match context, result:
        case ToolCallHookContext(tool_result=None), False:
            raise HookAborted("A hook before the tool call returned False.")
        case LLMCallHookContext(response=None), False:
            raise LLMCallBlockedError("LLM call blocked by before_llm_call hook")
        case ToolCallHookContext(tool_result=str()), str():
            context.tool_result = result
        case LLMCallHookContext(response=str()), str():
            context.response = result
        case _ if result is not None and hasattr(context, "payload"):
            context.payload = result
        case _:
            return False
    return True
