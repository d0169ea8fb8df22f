"""Calls a project's own `execute_task` and `execute_sync`: a subclass's, or a test's patch.

The run calls such a method in place of its own work. When the method calls the inherited one, that
work goes on in the same step, so hooks, limits and the journal see it as they always do.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import copy
import functools
import inspect
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from crewai_py._util.frozen import changed
from crewai_py._util.threads import in_thread
from crewai_py.compat.hooks import CONTEXT_DIVIDER
from crewai_py.compat.outputs import TaskOutput
from crewai_py.compat.tools import listed
from crewai_py.engine.history import TaskPrompt
from crewai_py.engine.loop import AgentLoop
from crewai_py.engine.parsers import Answer
from crewai_py.engine.task import TaskRun
from crewai_py.errors import ConfigError
from crewai_py.llm import Message
from crewai_py.outputs import TaskOutput as CoreTaskOutput
from crewai_py.run.step import PLAIN, Step

F = TypeVar("F", bound=Callable[..., Any])
Work = Callable[[TaskPrompt], Coroutine[Any, Any, Any]]

_inherited: set[Callable[..., Any]] = set()
_current: contextvars.ContextVar[_Call | None] = contextvars.ContextVar(
    "crewai_py.override", default=None
)


def overridable(method: F) -> F:
    _inherited.add(method)
    return method


def override_of(owner: Any, *names: str) -> Any:
    """The first of these methods that is the project's own, if any is."""
    methods = filter(None, (getattr(owner, name, None) for name in names))
    return next((x for x in methods if getattr(x, "__func__", None) not in _inherited), None)


class _Call:
    """One call of an override. `given` are its agent, its task and its tools."""

    def __init__(self, given: tuple[Any, Any, list[Any]], prompt: TaskPrompt, work: Work) -> None:
        self.given, self._thread = given, threading.current_thread()
        self.context = CONTEXT_DIVIDER.join(answer for _, answer in prompt.context)
        self.works: list[concurrent.futures.Future[Any]] = []
        self._prompt, self._work, self._loop = prompt, work, asyncio.get_running_loop()
        self._texts = self._texts_now()
        self._around = contextvars.copy_context()

    async def run(self, method: Any, **arguments: Any) -> Any:
        arguments |= {"context": self.context, "tools": list(self.given[2])}
        token = _current.set(self)
        try:
            result = await in_thread(functools.partial(method, **arguments))
            if isinstance(result, concurrent.futures.Future):
                result = asyncio.wrap_future(result)
            return await result if inspect.isawaitable(result) else result
        finally:
            _current.reset(token)
            for work in self.works:
                work.cancel()

    @property
    def may_block(self) -> bool:
        """False on the thread of the run's loop, where waiting for that loop would never end."""
        return threading.current_thread() is not self._thread

    def resume(self, context: str | None) -> concurrent.futures.Future[Any]:
        """Start the run's own work, with what the override has made of the context and the task."""
        edits: dict[str, Any] = {n: v for n, v in self._texts_now().items() if v != self._texts[n]}
        if (context or "") != self.context:
            edits["context"] = [("earlier work", context)] if context else []
        work = self._work(changed(self._prompt, **edits))
        self.works.append(self._around.run(asyncio.run_coroutine_threadsafe, work, self._loop))
        return self.works[-1]

    def _texts_now(self) -> dict[str, str]:
        return {name: getattr(self.given[1], name) for name in ("description", "expected_output")}


def call_under_way(agent: Any, task: Any, tools: Any, kind: type) -> Any:
    """The override that has now called the inherited method, unless it asks for other work."""
    if not isinstance(call := _current.get(), kind):
        return None
    assert isinstance(call, _Call)
    own_agent, own_task, own_tools = call.given
    has_same_tools = not tools or [*map(id, tools)] == [*map(id, own_tools)]
    return call if agent is own_agent and task is own_task and has_same_tools else None


def is_overriding(task: Any) -> bool:
    """Whether this code runs within a crew's call of that task's own `execute_sync`."""
    return isinstance(call := _current.get(), TaskCall) and call.given[1] is task


class TaskCall(_Call):
    """Of `execute_sync`, whose inherited work has the task's checks in it."""


class AgentCall(_Call):
    """Of `execute_task`, whose answer is checked afterwards."""


def around_task(task: Any, translation: Any) -> Callable[..., Any] | None:
    """The core's `around` for a task."""
    first = "execute_async" if task.async_execution else "execute_sync"
    if not (method := override_of(task, first, "execute_sync", "aexecute_sync")):
        return None

    async def around(run: TaskRun, prompt: TaskPrompt, answer: Any) -> CoreTaskOutput:
        async def work(prompt: TaskPrompt) -> Any:
            return translation.shown(await answer(run, prompt))

        agent = translation.originals.agent(run.agent.role, run.task.name) or task.agent
        call = TaskCall((agent, task, _tools_of(agent, task)), prompt, work)
        returned = await call.run(method, agent=agent)
        if not isinstance(returned, CoreTaskOutput):
            raise ConfigError(f"{task!r} must return a TaskOutput, not {type(returned).__name__}.")
        output = run.task.new_output(run.agent.role, raw=returned.raw, value=returned.value)
        if isinstance(returned, TaskOutput) and run.task.shape and returned.value is not None:
            output.raw = returned.json  # A journal restores the value from that.
        return output

    return around


def around_agent(agent: Any, translation: Any) -> Callable[..., Any] | None:
    """The core's `around` for an agent. Its own `kickoff` has no task, and so no such call."""
    method = override_of(agent, "execute_task", "aexecute_task")
    if not (method and translation.originals.crew):
        return None

    async def around(loop: AgentLoop, step: Step, answer: Callable[[], Any]) -> Answer:
        history, spec = loop.history, loop.agent

        async def work(prompt: TaskPrompt) -> str:
            history.begin(prompt, spec.system, spec.prompts, spec.max_tool_output)
            return str((await answer()).text)

        text = ""
        if not step.will_restore_next("hook", "execute_task"):
            task = _task_at(step, history.prompt, agent, translation)
            tools, task = _tools_of(agent, task), vars(task).get("_original", task)
            call = AgentCall((agent, task, tools), history.prompt, work)
            feedback = [each.content for each in history.added[-1:] if each.role == "user"]
            call.context = CONTEXT_DIVIDER.join(filter(None, [call.context, *feedback]))
            text = _as_text(await call.run(method, task=task))
            if call.works:
                return Answer(text)

        async def record(_: Step) -> str:
            return text

        # No model's turn holds this answer, and a resume must not ask for it again.
        text = await step.child("hook", "execute_task").run(record, PLAIN)
        history.add(Message("assistant", text))
        return Answer(text)

    return around


def as_usual(loop: AgentLoop, step: Step, answer: Callable[[], Any]) -> Any:
    """An `around` that changes nothing, but that the agent's model is not checked beforehand."""
    return answer()


def _task_at(step: Step, prompt: TaskPrompt, agent: Any, translation: Any) -> Any:
    """The project's task; or for a coworker's request, one like it that asks for that."""
    task = translation.originals.tasks[step.context.task]
    if step.kind == "task":
        return task
    request = copy.copy(task)
    vars(request).update(dict.fromkeys(("output_pydantic", "output_json", "output_type", "tools")))
    request.description, request.expected_output = prompt.request, prompt.expected_output
    request.agent = agent
    vars(request).pop("_original", None)
    return request


def _tools_of(agent: Any, task: Any) -> list[Any]:
    return listed(task.tools or getattr(agent, "tools", None))


def _as_text(answer: Any) -> str:
    return str(answer.model_dump_json() if hasattr(answer, "model_dump_json") else answer)
