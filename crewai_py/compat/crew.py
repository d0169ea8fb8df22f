"""CrewAI's `Crew`, `Agent` and `Task`, and what its `@CrewBase` has besides the core's."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import functools
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from crewai_py import project
from crewai_py._util.checks import as_list, expect, expect_count
from crewai_py._util.text import placeholders
from crewai_py.agent import Agent as CoreAgent
from crewai_py.compat.bus import announced, bus_listeners
from crewai_py.compat.hooks import Execution, Hook, core_hooks, hooks_of
from crewai_py.compat.keywords import (
    NATIVE_ONLY,
    Extensible,
    added_fields,
    for_core,
    merged,
    no_effect,
    warn_if_idle,
    warn_once,
)
from crewai_py.compat.kickoff import (
    OWN_INPUTS,
    Kickoff,
    Translation,
    familiar_errors,
    review_on_stdin,
)
from crewai_py.compat.models import core_model, declared_model
from crewai_py.compat.outputs import CrewOutput, UsageMetrics
from crewai_py.compat.storage import (
    TRAINING_FILE,
    forget_kickoff,
    load_kickoff,
    save_kickoff,
    training_path,
)
from crewai_py.compat.tools import MCPServerAdapter, core_tools, listed
from crewai_py.crew import Crew as CoreCrew
from crewai_py.crew import Process
from crewai_py.engine.policies import Guardrail
from crewai_py.errors import ConfigError
from crewai_py.llm.base import Prompt
from crewai_py.outputs import TaskOutput as CoreTaskOutput
from crewai_py.outputs import Usage
from crewai_py.project.base import crew_method
from crewai_py.run.blocking import run_blocking
from crewai_py.run.calling import running_step
from crewai_py.task import Task as CoreTask

Inputs = Mapping[str, Any]

_OLD_MEMORIES = ("long", "short", "entity", "entities", "external")


_SPELLINGS = {"max_retries": "guardrail_max_retries", "response_model": "output_pydantic"}


class Crew(CoreCrew, Extensible):
    """It takes the keywords of `crewai_py.Crew`, and these."""

    process: Any = Process.sequential
    llm: Any = None
    manager_llm: Any = None
    manager_agent: Any = None
    planning_llm: Any = None
    chat_llm: Any = None
    memory: Any = None
    knowledge_sources: Any = None
    embedder: Any = None
    trained_agents_file: Any = None
    tool_failure_policy: Any = None
    _project_hooks: Sequence[Hook] = ()

    def __init__(self, *args: Any, **keywords: Any) -> None:
        passed = for_core(self, CoreCrew, merged(self, keywords))
        passed.setdefault("on_shared_file", "replace")  # A later task often revises a file.
        own = dict(vars(self))
        with familiar_errors():
            super().__init__(*args, **passed)
            vars(self).update(own)
            if self.process == "hierarchical" and not (self.manager_llm or self.manager_agent):
                raise ConfigError("A hierarchical crew needs manager_llm= or manager_agent=.")
        self.id = uuid.uuid4()
        self.usage_metrics = self.token_usage = UsageMetrics()
        self.model_post_init(None)

    def copy(self) -> Self:
        """With agents and tasks of its own."""
        made = copy.copy(self)
        members = [*self.agents, *self.tasks, *(task.agent for task in self.tasks if task.agent)]
        twins: dict[Any, Any] = {each: copy.copy(each) for each in members}
        made.agents, made.tasks = [twins[a] for a in self.agents], [twins[t] for t in self.tasks]
        for task in made.tasks:
            task.agent = twins.get(task.agent)
            task.context = task.context and [twins.get(link, link) for link in task.context]
        return made

    def kickoff(self, inputs: Inputs | None = None, **options: Any) -> Any:
        with self._running(inputs) as run:
            return run.result(run.crew.kickoff(run.execution.inputs, **options))

    async def kickoff_async(self, inputs: Inputs | None = None, **options: Any) -> Any:
        with self._running(inputs) as run:
            return run.result(await run.crew.kickoff_async(run.execution.inputs, **options))

    def kickoff_for_each(self, inputs: Iterable[Inputs], **options: Any) -> Any:
        """A list of results, from one run after another. The first error ends it."""
        runs = self._runs(inputs, **options)
        results = [crew.kickoff(row, **own) for crew, row, own in runs]
        self._add_usage(crew for crew, _, _ in runs)
        return results

    async def kickoff_for_each_async(self, inputs: Any, **options: Any) -> Any:
        """The same, with all the runs at once."""
        runs = self._runs(inputs, **options)
        results = await asyncio.gather(*(crew.kickoff_async(row, **own) for crew, row, own in runs))
        self._add_usage(crew for crew, _, _ in runs)
        return results

    akickoff, akickoff_for_each = kickoff_async, kickoff_for_each_async

    def kickoff_stream(self, inputs: Inputs | None = None, **options: Any) -> Any:
        return Kickoff(self).crew.kickoff_stream(inputs, **options)

    async def fork_async(self, source: str, /, *, at: Any, **options: Any) -> Any:
        run = Kickoff(self)
        at = run.crew.tasks[self.tasks.index(at)] if at in self.tasks else at
        with run.running(options.get("inputs")):
            return run.result(await run.crew.fork_async(source, at=at, **options))

    def replay(self, task_id: Any, inputs: Inputs | None = None, **options: Any) -> Any:
        """Run the last kickoff again from a task, given as itself, its name or its `id`."""
        with familiar_errors():
            stored, done = load_kickoff(self, task_id)
        with self._running(inputs or stored, done) as run:
            return run.result(run.crew.kickoff(run.execution.inputs, **options))

    def train(
        self,
        n_iterations: int,
        filename: str | os.PathLike[str] = TRAINING_FILE,
        inputs: Inputs | None = None,
        **options: Any,
    ) -> Any:
        """The advice goes to a JSON file of that name. A kickoff reads the default one."""
        options.setdefault("reviewer", self.reviewer or review_on_stdin)
        with announced(self, "Train", n_iterations=n_iterations, filename=filename, inputs=inputs):
            return Kickoff(self).crew.train(
                n_iterations, training_path(filename), inputs, **options
            )

    def test(
        self,
        n_iterations: int = 3,
        eval_llm: Any = None,
        inputs: Inputs | None = None,
        *,
        openai_model_name: str | None = None,
        **options: Any,
    ) -> Any:
        """Print the table of scores, and return it too."""
        judge = core_model(eval_llm or openai_model_name)
        with announced(self, "Test", n_iterations=n_iterations, eval_llm=eval_llm, inputs=inputs):
            scores = Kickoff(self).crew.test(n_iterations, judge, inputs, **options)
        print(scores)
        return scores

    def chat(self, llm: Any = None, **options: Any) -> Any:
        options["inputs"] = {**OWN_INPUTS, **(options.get("inputs") or {})}
        return Kickoff(self).crew.chat(core_model(llm or self.chat_llm), **options)

    def reset_memories(self, command_type: str = "all", **options: Any) -> None:
        if command_type != "kickoff_outputs":
            what = "memory" if command_type in _OLD_MEMORIES else command_type
            with familiar_errors():
                Kickoff(self).crew.reset_memories(what, **options)
        if command_type in ("kickoff_outputs", "all"):
            forget_kickoff(self)

    def calculate_usage_metrics(self) -> Usage:
        return self.usage_metrics

    @contextlib.contextmanager
    def _running(
        self, inputs: Inputs | None, done: Mapping[CoreTask, str] | None = None
    ) -> Iterator[Kickoff]:
        run = Kickoff(self, done)
        try:
            with run.running(inputs):
                yield run
        finally:
            if any(run.outputs):
                save_kickoff(self, run.inputs, run.outputs)

    def _runs(
        self, inputs: Iterable[Inputs], key: Any = None, **options: Any
    ) -> list[tuple[Self, Inputs, dict[str, Any]]]:
        """Each row with a crew and options of its own. Its key names its run in a journal."""
        rows = self._rows(inputs)
        with familiar_errors():
            keys = _keys_of(rows, key) if key is not None else []
        if keys and (run_id := options.get("run_id")):
            owns = [options | {"run_id": f"{run_id}-{each}"} for each in keys]
        else:
            owns = [options] * len(rows)
        return [(self.copy(), row, own) for row, own in zip(rows, owns, strict=True)]

    def _rows(self, inputs: Iterable[Inputs]) -> list[Inputs]:
        many = isinstance(inputs, Iterable) and not isinstance(inputs, str | Mapping)
        expect(many, "kickoff_for_each(inputs=)", "a list of dicts", inputs)
        rows = list(inputs)
        for path in (os.fspath(task.output_file) for task in self.tasks if task.output_file):
            names, dicts = placeholders(path), [row for row in rows if isinstance(row, Mapping)]
            if len({tuple(str(row.get(name)) for name in names) for row in dicts}) < len(dicts):
                warn_once(
                    f"Rows replace one another's answers in {path!r}, as in CrewAI. Put an input "
                    "that differs for each row in its name."
                )
        return rows

    def _add_usage(self, crews: Iterable[Crew]) -> None:
        total = sum((crew.usage_metrics for crew in crews), Usage())
        self.usage_metrics = self.token_usage = UsageMetrics.of(total)


def _keys_of(rows: Sequence[Inputs], key: Any) -> list[str]:
    from crewai_py.engine.batch_rows import expect_key, key_of, same_key

    expect_key(key)
    first: dict[str, int] = {}
    for index, row in enumerate(rows):
        if (earlier := first.setdefault(key_of(row, key), index)) != index:
            raise same_key(earlier, index)
    return list(first)


class Agent(CoreAgent, Extensible):
    """It takes the keywords of `crewai_py.Agent`, and these."""

    llm: Any = None
    tools: Any = None
    memory: Any = None
    knowledge_sources: Any = None
    embedder: Any = None
    mcps: Any = None
    cache: bool = False
    max_retry_limit: int = 2
    """How often a failed model call is made again, after the provider's own retries."""
    tool_failure_policy: Any = None
    last_tool_failures: Any = ()
    inject_date: bool = False
    date_format: str = "%Y-%m-%d"
    guardrail: Any = None
    """For its own `kickoff`."""
    guardrail_max_retries: int = 3
    # Projects give an agent attributes with these names, which mean nothing to CrewAI.
    instructions: Any = None
    history: Any = None
    handoffs: Any = ()
    skills: Any = ()

    def __init__(self, *args: Any, **keywords: Any) -> None:
        passed = for_core(self, CoreAgent, merged(self, keywords, planning="reasoning"))
        passed.setdefault("on_max_iter", "accept")  # Projects count on a best answer at max_iter.
        own = dict(vars(self))
        for name in NATIVE_ONLY.keys() & own.keys() - {*added_fields(self)}:
            warn_if_idle("Agent", name, own[name])
        with familiar_errors():
            super().__init__(*args, config=passed)
            vars(self).update(
                own, llm=declared_model(own.get("llm")), tools=listed(own.get("tools"))
            )
            expect_count(self.max_retry_limit, "Agent(max_retry_limit=)")
            core_tools(self.tools)  # A mistake shows where it is made.
        self.id = uuid.uuid4()
        if type(self).execute_task is not Agent.execute_task:
            no_effect(f"In a crew, {type(self).__name__}.execute_task", "Use hooks or a tool.")
        self.model_post_init(None)

    def copy(self) -> Self:
        made = copy.copy(self)
        made.tools, made.id = listed(self.tools), uuid.uuid4()
        return made

    def execute_task(self, task: Any, context: str | None = None, tools: Any = None) -> str:
        return str(task.execute_sync(self, context, tools).raw)

    def kickoff(self, messages: Prompt, response_format: Any = None, **options: Any) -> CrewOutput:
        return run_blocking(self.kickoff_async(messages, response_format, **options))

    async def kickoff_async(
        self, messages: Prompt, response_format: Any = None, **options: Any
    ) -> CrewOutput:
        options["response_format"] = response_format
        if running_step():  # The flow or the crew around it has the start and the end.
            return await self._answer(messages, options)
        with Execution(options.get("inputs"), agent=self) as execution:
            options["inputs"] = execution.resolve(execution.inputs)
            result: CrewOutput = execution.finish(await self._answer(messages, options))
            return result

    async def _answer(self, messages: Prompt, options: dict[str, Any]) -> CrewOutput:
        translation = Translation()
        with familiar_errors():
            agent, options = self._core_agent(options, translation)
            result = CrewOutput.of(await agent.kickoff_async(messages, **options))
        result.tool_failures = translation.originals.failures.records(result.tool_traces)
        self.last_tool_failures = list(result.tool_failures)
        return result

    akickoff = kickoff_async

    def kickoff_stream(self, messages: Prompt, **options: Any) -> Any:
        agent, options = self._core_agent(options, Translation())
        return agent.kickoff_stream(messages, **options)

    def _core_agent(
        self, options: dict[str, Any], translation: Translation
    ) -> tuple[CoreAgent, dict[str, Any]]:
        agent = translation.agent(self)
        agent.hooks = [*as_list(agent.hooks, ""), *core_hooks(translation.originals)]
        rules = [
            Guardrail(translation.guardrail(rule), max_retries=self.guardrail_max_retries)
            for rule in as_list(self.guardrail, "Agent(guardrail=)")
        ]
        return agent, options | {
            "inputs": translation.templates.completed(options.get("inputs")),
            "guardrails": [*rules, *options.get("guardrails", ())],
            "on_event": [
                *as_list(options.get("on_event"), "on_event="),
                *bus_listeners(translation),
            ],
        }


class Task(CoreTask, Extensible):
    """It takes the keywords of `crewai_py.Task`, and `markdown`."""

    tools: Any = None
    markdown: bool = False
    tool_failure_policy: Any = None

    def __init__(self, *args: Any, **keywords: Any) -> None:
        given = merged(self, keywords, **_SPELLINGS)
        if given.get("context", ()) is None:
            given["context"] = []
        passed = for_core(self, CoreTask, given)
        tools = listed(self.tools)
        with familiar_errors():
            super().__init__(*args, config=passed)
            core_tools(tools)  # A mistake shows where it is made.
            if isinstance(self.output_file, str):
                self.output_file = _within_folder(self.output_file.strip())
        self.tools, self.id = tools, uuid.uuid4()
        self.guardrails = as_list(given.get("guardrails"), "Task(guardrails=)")
        if type(self).execute_sync is not Task.execute_sync:
            no_effect(f"In a crew, {type(self).__name__}.execute_sync", "Use hooks or a callback.")
        self.model_post_init(None)

    def execute_sync(self, agent: Any = None, context: str | None = None, tools: Any = None) -> Any:
        """Run it alone, and return its `TaskOutput`."""
        alone = copy.copy(self)
        alone.agent, alone.tools = agent or self.agent, tools or self.tools
        if context:
            earlier = CoreTask("Context")
            earlier.output = CoreTaskOutput(raw=context)
            alone.context = [earlier]
        with familiar_errors():
            Kickoff(Crew(tasks=[alone])).crew.kickoff()
        self.output = alone.output
        return self.output

    def execute(self, agent: Any = None, context: str | None = None, tools: Any = None) -> str:
        """The older form, which returns text."""
        return str(self.execute_sync(agent, context, tools).raw)


class ConditionalTask(Task):
    """It runs if `condition`, given the output of the task before it, is true."""


def LLMGuardrail(description: str, llm: Any = None) -> Guardrail:
    return Guardrail(description, llm=core_model(llm))


def _within_folder(path: str) -> str:
    if ".." in re.split(r"[/\\]", path):
        raise ConfigError(f"output_file={path!r} has '..'. Name a path in the working folder.")
    return path if "{" in path else path.removeprefix("/")


def CrewBase(cls: Any) -> Any:
    if isinstance(cls, type) and not hasattr(cls, "get_mcp_tools"):
        cls.get_mcp_tools = _get_mcp_tools  # type: ignore[attr-defined]
    return project.CrewBase(cls)


def crew(method: Callable[..., Any]) -> Any:
    assemble = crew_method(method, inherits=False)

    @functools.wraps(assemble)
    def with_hooks(self: Any, /, *args: Any, **keywords: Any) -> Any:
        made = assemble(self, *args, **keywords)
        made._project_hooks = hooks_of(self)
        adapter = vars(self).get("_mcp_adapter")
        if adapter and adapter.stop not in made.after_kickoff_callbacks:
            made.after_kickoff_callbacks = [*made.after_kickoff_callbacks, adapter.stop]
        return made

    return with_hooks


def _get_mcp_tools(self: Any, *tool_names: str) -> list[Any]:
    if not (servers := getattr(self, "mcp_server_params", None)):
        return []
    if "_mcp_adapter" not in vars(self):
        seconds = getattr(self, "mcp_connect_timeout", 30)
        self._mcp_adapter = MCPServerAdapter(servers, connect_timeout=seconds)
    return list(self._mcp_adapter.tools.filter_by_names(tool_names))
