"""CrewAI's `Task`."""

from __future__ import annotations

import asyncio
import contextvars
import copy
import datetime
import re
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, Self

from crewai_py._util.checks import as_list
from crewai_py._util.text import render
from crewai_py.agent import Agent as CoreAgent
from crewai_py.compat.agent import Agent
from crewai_py.compat.defaults import NOT_SPECIFIED
from crewai_py.compat.dumps import Dumpable
from crewai_py.compat.errors import familiar_errors, refusals
from crewai_py.compat.identity import Identified, key_of
from crewai_py.compat.keywords import (
    Extensible,
    for_core,
    merged,
)
from crewai_py.compat.kickoff import run_alone
from crewai_py.compat.models import core_model, create_llm
from crewai_py.compat.outputs import TaskOutput
from crewai_py.compat.overrides import TaskCall, call_under_way, is_overriding, overridable
from crewai_py.compat.templates import show_inputs
from crewai_py.compat.tools import core_tools, listed
from crewai_py.compat.translation import MARKDOWN, NO_DESCRIPTION
from crewai_py.engine.policies import Guardrail
from crewai_py.engine.prompts import DEFAULT_PROMPTS
from crewai_py.errors import ConfigError, GuardrailError
from crewai_py.run.blocking import run_blocking
from crewai_py.task import Task as CoreTask

_SPELLINGS = {"max_retries": "guardrail_max_retries", "response_model": "output_pydantic"}
_LEFT_BY_A_RUN = ("output", "start_time", "end_time", "used_tools", "tools_errors", "retry_count")


class Task(CoreTask, Extensible, Identified, Dumpable):
    """It takes the keywords of `crewai_py.Task`, and these."""

    tools: Any = None
    markdown: bool = False
    tool_failure_policy: Any = None
    create_directory: bool = True
    input_files: Any = None
    allow_crewai_trigger_context: bool | None = None
    """Whether it is shown the input `crewai_trigger_payload`. By default the first task is."""
    security_config: Any

    # What its runs leave on it
    start_time: datetime.datetime | None = None
    end_time: datetime.datetime | None = None
    used_tools: int = 0
    tools_errors: int = 0
    delegations: int = 0
    retry_count: int = 0

    def __init__(self, *args: Any, **keywords: Any) -> None:
        given = merged(self, keywords, **_SPELLINGS)
        if "response_model" in {**keywords, **(keywords.get("config") or {})} and given.get(
            "output_json"
        ):
            given.pop("output_pydantic", None)  # Both check the answer, and this one is its type.
        context = given.pop("context", NOT_SPECIFIED)
        if context is not NOT_SPECIFIED:
            given["context"] = context
        if isinstance(given.get("agent"), Mapping):
            given["agent"] = Agent.model_validate(given["agent"])
        is_blank = isinstance(text := given.get("description"), str) and not text.strip()
        if is_blank and given.get("expected_output"):
            given["description"] = NO_DESCRIPTION
        passed = for_core(self, CoreTask, given)
        tools, files = listed(self.tools), self.input_files
        with refusals():
            super().__init__(*args, config=passed)
            core_tools(tools)  # A mistake shows where it is made.
            if isinstance(self.output_file, str):
                self.output_file = _within_folder(self.output_file.strip())
        self.description = text if is_blank else self.description  # type: ignore[assignment]
        self.context = context if self.context is None else self.context
        self.input_files, self.id = files or {}, uuid.uuid4()
        self._agents_tools = [] if tools else listed(self.agent and self.agent.tools)
        """While `tools` is only these, the task has none of its own."""
        self.tools = tools or [*self._agents_tools]
        self.processed_by_agents: set[str] = set()
        self.guardrails = as_list(given.get("guardrails"), "Task(guardrails=)")
        self.model_post_init(None)

    def __getattr__(self, name: str) -> Any:
        if name in _SPELLINGS:
            return getattr(self, _SPELLINGS[name])
        return None if name == "converter_cls" else object.__getattribute__(self, name)

    @property
    def key(self) -> str:
        return key_of(self.description, self.expected_output)

    @property
    def execution_duration(self) -> float | None:
        if not (self.start_time and self.end_time):
            return None
        return (self.end_time - self.start_time).total_seconds()

    def prompt(self) -> str:
        expected = f"{self.expected_output}\n{MARKDOWN}" if self.markdown else self.expected_output
        return render(DEFAULT_PROMPTS.task, description=self.description, expected_output=expected)

    def interpolate_inputs_and_add_conversation_history(self, inputs: Mapping[str, Any]) -> None:
        with familiar_errors():
            show_inputs(self, inputs, is_strict=True)

    def increment_tools_errors(self) -> None:
        self.tools_errors += 1

    def increment_delegations(self, agent_name: str | None) -> None:
        self.processed_by_agents |= {agent_name} if agent_name else set()
        self.delegations += 1

    def copy(
        self, agents: Sequence[Any] = (), task_mapping: Mapping[str, Any] | None = None
    ) -> Self:
        """Its agent is the one of `agents` with that role, and its context is found by `key`."""
        made = self._new_copy()
        twins = (each for each in agents if self.agent and each.role == self.agent.role)
        made.agent, made.tools = next(twins, self.agent), listed(self.tools)
        made.processed_by_agents = set(self.processed_by_agents)
        if isinstance(self.context, list) and task_mapping:
            made.context = [task_mapping.get(getattr(x, "key", ""), x) for x in self.context]
        return made

    @overridable
    def execute_sync(self, agent: Any = None, context: str | None = None, tools: Any = None) -> Any:
        """Run it alone, and return its `TaskOutput`."""
        call = call_under_way(agent or self.agent, self, tools, TaskCall)
        if call and call.may_block:
            return call.resume(context).result()
        return run_blocking(self._run_alone(agent, context, tools))

    @overridable
    def execute_async(
        self, agent: Any = None, context: str | None = None, tools: Any = None
    ) -> Future[Any]:
        pool, inherited = ThreadPoolExecutor(1), contextvars.copy_context()
        future = pool.submit(inherited.run, self.execute_sync, agent, context, tools)
        pool.shutdown(wait=False)
        return future

    @overridable
    async def aexecute_sync(
        self, agent: Any = None, context: str | None = None, tools: Any = None
    ) -> Any:
        if call := call_under_way(agent or self.agent, self, tools, TaskCall):
            return await asyncio.wrap_future(call.resume(context))
        return await self._run_alone(agent, context, tools)

    async def _run_alone(self, agent: Any, context: str | None, tools: Any) -> Any:
        alone = copy.copy(self)
        vars(alone)["_original"] = self  # The one that an agent's own `execute_task` is given.
        if hasattr(agent, "execute_task") and not issubclass(type(agent), CoreAgent):
            agent = _Borrowed(agent)
        if is_overriding(self):  # The crew publishes what the override returns.
            alone.callback = alone.output_file = None
        try:
            return await run_alone(alone, agent, context, tools)
        finally:
            vars(self).update({name: getattr(alone, name) for name in _LEFT_BY_A_RUN})

    def execute(self, agent: Any = None, context: str | None = None, tools: Any = None) -> str:
        """The older form, which returns text."""
        return str(self.execute_sync(agent, context, tools).raw)


class ConditionalTask(Task):
    """It runs if `condition`, given the output of the task before it, is true."""

    def should_execute(self, context: Any) -> bool:
        if self.condition is None:
            raise ValueError("This ConditionalTask has no condition=.")
        return bool(self.condition(context))

    def get_skipped_task_output(self) -> TaskOutput:
        role = self.agent.role if self.agent else ""
        return TaskOutput(description=self.description, agent=role, status="skipped")


class LLMGuardrail(Guardrail):
    def __init__(self, description: str, llm: Any = None) -> None:
        super().__init__(description, llm=core_model(llm))
        self.description = description

    def __call__(self, task_output: Any) -> tuple[bool, Any]:
        """Judge an output outside any run. With the verdict comes its text, or the feedback."""
        rule = Guardrail(self.description, llm=self.llm or core_model(create_llm()), max_retries=0)
        author = _Borrowed(SimpleNamespace(execute_task=lambda **_: task_output.raw))
        try:
            Task(task_output.description or NO_DESCRIPTION, guardrail=rule).execute_sync(author)
        except GuardrailError as rejection:
            return False, rejection.feedback
        return True, task_output.raw


class _Borrowed(Agent):
    """Stands for any object with an `execute_task`, such as a test's mock of an agent."""

    def __init__(self, worker: Any) -> None:
        role = getattr(worker, "role", None)
        super().__init__(role=role if isinstance(role, str) else "Agent")
        vars(self)["execute_task"] = worker.execute_task


def _within_folder(path: str) -> str:
    if ".." in re.split(r"[/\\]", path):
        raise ConfigError(
            f"Path traversal: output_file={path!r} has '..'. Name a path in the working folder."
        )
    if path.startswith(("~", "$")):
        raise ConfigError(f"Shell expansion is not done in output_file={path!r}. Write it out.")
    if re.search(r"[|<>]", path):
        raise ConfigError(f"Shell special characters: output_file={path!r} has |, < or >.")
    for name in re.findall(r"\{([^{}]*)\}", path):
        if not name.isidentifier():
            raise ConfigError(f"Invalid template variable in output_file=. Rename {name!r}.")
    return path if "{" in path else path.removeprefix("/")
