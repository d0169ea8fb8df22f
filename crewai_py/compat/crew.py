"""CrewAI's `Crew`, and what its `@CrewBase` has besides the core's."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import functools
import inspect
import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, cast

from crewai_py import project
from crewai_py._util.checks import as_list, expect, suggestion
from crewai_py._util.text import placeholders
from crewai_py.compat import checkpoints
from crewai_py.compat.agent import Agent
from crewai_py.compat.bus import announced
from crewai_py.compat.console import review_on_stdin
from crewai_py.compat.defaults import UNNAMED, context_of, show_rate
from crewai_py.compat.delegation import NATIVE_KEYWORDS
from crewai_py.compat.dumps import Dumpable
from crewai_py.compat.edits import without_old_edits
from crewai_py.compat.errors import NothingToReset, familiar_errors, refusals
from crewai_py.compat.files import core_files, files_among, with_flows_files
from crewai_py.compat.hooks import Execution
from crewai_py.compat.identity import Identified, key_of
from crewai_py.compat.interception import hooks_of
from crewai_py.compat.keywords import for_core, merged, warn_once
from crewai_py.compat.kickoff import CrewSettings, Kickoff
from crewai_py.compat.mcp_servers import MCPServerAdapter
from crewai_py.compat.models import chosen_model, core_model, declared_model
from crewai_py.compat.outputs import UsageMetrics
from crewai_py.compat.overrides import overridable, override_of
from crewai_py.compat.storage import (
    TRAINING_FILE,
    forget_kickoff,
    load_kickoff,
    save_kickoff,
    training_path,
)
from crewai_py.compat.streaming import CrewStreamingOutput, token_queue
from crewai_py.compat.task import Task
from crewai_py.compat.templates import OWN_INPUTS, names_in, template_of
from crewai_py.compat.translation import members_of
from crewai_py.crew import Crew as CoreCrew
from crewai_py.engine.crew import CrewRun
from crewai_py.errors import ConfigError
from crewai_py.outputs import Usage
from crewai_py.project.base import crew_method
from crewai_py.task import Task as CoreTask

Inputs = Mapping[str, Any]

_IDLE_DEFAULTS = {"share_crew": False, "tracing": None, "config": None}
_KNOWLEDGE = {
    "knowledge": "Crew Knowledge and Agent Knowledge",
    "agent_knowledge": "Agent Knowledge",
}
_OLD_MEMORIES = ("long", "short", "entity", "entities", "external")


class Crew(CrewSettings, Identified, Dumpable, checkpoints.Restorable):
    """It takes the keywords of `crewai_py.Crew`, and those of `CrewSettings`."""

    _agent_class = Agent

    def __init__(self, *args: Any, **keywords: Any) -> None:
        with refusals():
            if isinstance(keywords.get("config"), str):
                keywords["config"] = json.loads(keywords["config"])
            given = merged(self, keywords)
            given |= _members_in(given)
        passed = for_core(self, CoreCrew, given)
        self._is_native = not NATIVE_KEYWORDS.isdisjoint(passed)
        passed.setdefault("on_shared_file", "replace")  # A later task often revises a file.
        passed.setdefault("output_mode", 0o666)
        own = dict(vars(self))
        with refusals():
            super().__init__(*args, **passed)
            vars(self).update(own)
            if self.process == "hierarchical" and not (self.manager_llm or self.manager_agent):
                raise ConfigError("A hierarchical crew needs manager_llm= or manager_agent=.")
            if not (self.tasks or self.stages) and (keywords.get("config") or not self.agents):
                raise ConfigError("A crew needs agents= and tasks=, or a config= that has both.")
            _expect_context_first(self.tasks)
        self.name = self.name or UNNAMED
        show_rate(self, passed.get("max_rpm"))
        self.function_calling_llm = declared_model(own.get("function_calling_llm"))
        self.id = uuid.uuid4()
        self.usage_metrics = self.token_usage = UsageMetrics()
        if self.knowledge_sources:
            from crewai_py.compat.knowledge import attach_knowledge

            attach_knowledge(
                self, None, [chosen_model(each.llm, self.llm) for each in members_of(self)]
            )
        self.model_post_init(None)

    def __getattr__(self, name: str) -> Any:
        if name not in _IDLE_DEFAULTS:
            return object.__getattribute__(self, name)
        return _IDLE_DEFAULTS[name]

    @property
    def key(self) -> str:
        return key_of(*(getattr(each, "key", "") for each in (*self.agents, *self.tasks)))

    def fetch_inputs(self) -> set[str]:
        """The names that its agents' and tasks' texts need."""
        texts = [text for each in self.agents for text in (each.role, each.goal, each.backstory)]
        texts += [text for each in self.tasks for text in (each.description, each.expected_output)]
        return names_in(*texts)

    def copy(self) -> Self:
        """With agents and tasks of its own."""
        made = self._new_copy()
        workers = [task.agent for task in self.tasks]
        members = filter(None, [*self.agents, self.manager_agent, *workers, *self.tasks])
        twins: dict[Any, Any] = {
            each: each.copy() if isinstance(each, Agent | Task) else copy.copy(each)
            for each in members
        }
        made.agents, made.tasks = [twins[a] for a in self.agents], [twins[t] for t in self.tasks]
        made.manager_agent = twins.get(self.manager_agent)
        for task in made.tasks:
            task.agent = twins.get(task.agent)
            if isinstance(task.context, list):
                task.context = [twins.get(link, link) for link in task.context]
        return made

    @overridable
    def kickoff(self, inputs: Inputs | None = None, input_files: Any = None, **options: Any) -> Any:
        options |= {"input_files": input_files} if input_files else {}
        if self.stream:
            return self._stream(inputs, options)
        with self._started(inputs, options) as (run, options):
            return run.result(run.crew.kickoff(run.execution.inputs, **options))

    async def kickoff_async(
        self, inputs: Inputs | None = None, input_files: Any = None, **options: Any
    ) -> Any:
        """As in CrewAI, a project's own `kickoff` is called, on another thread."""
        if kickoff := override_of(self, "kickoff"):
            files = [input_files] if input_files or _takes_files(kickoff) else []
            return await asyncio.to_thread(kickoff, inputs, *files, **options)
        return await self.akickoff(inputs, input_files, **options)

    async def akickoff(
        self, inputs: Inputs | None = None, input_files: Any = None, **options: Any
    ) -> Any:
        options |= {"input_files": input_files} if input_files else {}
        if self.stream:
            return self._stream(inputs, options)
        with self._started(inputs, options) as (run, options):
            return run.result(await run.crew.kickoff_async(run.execution.inputs, **options))

    def _stream(self, inputs: Inputs | None, given: dict[str, Any]) -> Any:
        async def kickoff() -> Any:
            with self._started(inputs, given) as (run, options):
                config = run.crew._config(run.execution.inputs, cast(Any, options))
                return run.result(await CrewRun(run.crew._compile, config).run(token_queue()))

        return CrewStreamingOutput.of(self, kickoff)

    @contextlib.contextmanager
    def _started(
        self, inputs: Inputs | None, options: dict[str, Any]
    ) -> Iterator[tuple[Kickoff, dict[str, Any]]]:
        """A kickoff, and the core's options for it."""
        config = options.pop("from_checkpoint", None) or self.checkpoint
        inputs, options = _with_files(inputs, {"journal": self.journal, **options})
        with (
            without_old_edits(self),
            checkpoints.recording(config, "crew", inputs, options, self) as given,
            self._running(given.inputs, given.options) as run,
        ):
            yield run, given.options

    def kickoff_for_each(self, inputs: Any, input_files: Any = None, **options: Any) -> Any:
        """A list of results, from one run after another. The first error ends it."""
        runs = self._runs(inputs, **options | ({"input_files": input_files} if input_files else {}))
        results = [crew.kickoff(inputs=row, **own) for crew, row, own in runs]
        self._add_usage(crew for crew, _, _ in runs)
        return results

    async def kickoff_for_each_async(
        self, inputs: Any, input_files: Any = None, **options: Any
    ) -> Any:
        """The same, with all the runs at once."""
        return await self._all_at_once("kickoff_async", inputs, input_files=input_files, **options)

    async def akickoff_for_each(self, inputs: Any, input_files: Any = None, **options: Any) -> Any:
        return await self._all_at_once("akickoff", inputs, input_files=input_files, **options)

    async def _all_at_once(self, method: str, inputs: Any, **options: Any) -> Any:
        runs = self._runs(inputs, **options)
        kickoffs = (getattr(crew, method)(inputs=row, **own) for crew, row, own in runs)
        results = await asyncio.gather(*kickoffs)
        if self.stream:
            return CrewStreamingOutput.of_each(results)
        self._add_usage(crew for crew, _, _ in runs)
        return results

    def kickoff_stream(self, inputs: Inputs | None = None, **options: Any) -> Any:
        inputs, options = _with_files(inputs, options)
        inputs = Execution(inputs, crew=self).start()
        return Kickoff(self, None, inputs, options).crew.kickoff_stream(inputs, **options)

    fork = checkpoints.Fork()

    async def fork_async(self, source: str, /, *, at: Any, **options: Any) -> Any:
        run = Kickoff(self, None, options.get("inputs"), options | {"source": source})
        at = run.crew.tasks[self.tasks.index(at)] if at in self.tasks else at
        with run.running(options.get("inputs")):
            return run.result(await run.crew.fork_async(source, at=at, **options))

    def replay(self, task_id: Any, inputs: Inputs | None = None, **options: Any) -> Any:
        """Run the last kickoff again from a task, given as itself, its name or its `id`."""
        with familiar_errors():
            stored, done = load_kickoff(self, task_id)
        with self._running(inputs or stored, options, done) as run:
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
        if name := _KNOWLEDGE.get(command_type):
            owners = [*members_of(self), *([self] if command_type == "knowledge" else [])]
            if not any(x.knowledge or getattr(x, "knowledge_sources", None) for x in owners):
                raise NothingToReset(f"{name} memory system is not initialized. Give it sources.")
        if command_type != "kickoff_outputs":
            what: Any = "memory" if command_type in _OLD_MEMORIES else command_type
            with familiar_errors():
                Kickoff(self).crew.reset_memories(what, **options)
        if command_type in ("kickoff_outputs", "all"):
            forget_kickoff(self)

    def query_knowledge(
        self, query: list[str], results_limit: int = 3, score_threshold: float = 0.35
    ) -> Any:
        return (
            self.knowledge.query(query, results_limit, score_threshold) if self.knowledge else None
        )

    async def aquery_knowledge(self, *args: Any, **keywords: Any) -> Any:
        return await asyncio.to_thread(self.query_knowledge, *args, **keywords)

    def calculate_usage_metrics(self) -> Usage:
        return self.usage_metrics

    @contextlib.contextmanager
    def _running(
        self, inputs: Inputs | None, options: Inputs, done: Mapping[CoreTask, str] | None = None
    ) -> Iterator[Kickoff]:
        run = Kickoff(self, done, inputs, options)
        try:
            with run.running(inputs):
                yield run
        finally:
            if any(run.outputs):
                save_kickoff(self, run.inputs, zip(run.tasks, run.outputs, strict=True))

    def _runs(
        self, inputs: Iterable[Inputs], key: Any = None, **options: Any
    ) -> list[tuple[Self, Inputs, dict[str, Any]]]:
        """Each row with a crew and options of its own. Its key, or its place, names its run."""
        rows = self._rows(inputs)
        with familiar_errors():
            keys = _keys_of(rows, key) if key is not None else []
        if run_id := options.get("run_id"):
            ends = [f"-{x}" for x in keys] or [f"-{at}" if at else "" for at in range(len(rows))]
            owns = [options | {"run_id": f"{run_id}{end}"} for end in ends]
        else:
            owns = [options] * len(rows)
        return [(self._unfilled_copy(), row, own) for row, own in zip(rows, owns, strict=True)]

    def _unfilled_copy(self) -> Self:
        made = self.copy()
        for each in (*members_of(made), *made.tasks):
            vars(each).update(
                {k: template_of(v) for k, v in vars(each).items() if isinstance(v, str)}
            )
        return made

    def _rows(self, inputs: Iterable[Inputs]) -> list[Inputs]:
        many = isinstance(inputs, Iterable) and not isinstance(inputs, str | Mapping)
        expect(many, "kickoff_for_each(inputs=)", "a list of dicts", inputs)
        rows = list(inputs)
        for path in (
            template_of(os.fspath(task.output_file)) for task in self.tasks if task.output_file
        ):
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


def _expect_context_first(tasks: Sequence[CoreTask]) -> None:
    later = set(tasks)
    for task in tasks:
        later.discard(task)
        for link in later.intersection(context_of(task) or ()):
            raise ConfigError(
                f"{task!r} has a context dependency on a future task, {link!r}. Move that ahead."
            )


def _members_in(given: Mapping[str, Any]) -> dict[str, Any]:
    """Agents and tasks may be described by dicts, in which a task names its agent's role."""
    described = {name: as_list(given.get(name), f"Crew({name}=)") for name in ("agents", "tasks")}
    agents = [Agent.model_validate(x) if isinstance(x, dict) else x for x in described["agents"]]
    by_role = {getattr(each, "role", ""): each for each in agents}

    def task_of(data: dict[str, Any]) -> Task:
        role = who["role"] if isinstance(who := data.get("agent"), dict) else who
        if isinstance(who, str) and role not in by_role:
            raise ConfigError(f"No agent has the role {role!r}. {suggestion(who, by_role)}")
        return Task.model_validate(data | {"agent": by_role.get(role, who)})

    tasks = [task_of(each) if isinstance(each, dict) else each for each in described["tasks"]]
    return {name: made for name, made in (("agents", agents), ("tasks", tasks)) if made}


def _takes_files(kickoff: Callable[..., Any]) -> bool:
    try:
        inspect.signature(kickoff).bind(None, None)
    except TypeError:  # It was written before a kickoff had files.
        return False
    return True


def _with_files(inputs: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A file may also be among the inputs."""
    given = with_flows_files(options.get("input_files"))
    if among := files_among(inputs):
        inputs, given = {**inputs, **{name: name for name in among}}, {**(given or {}), **among}
    files, urls = core_files(given)
    if urls:
        raise ConfigError("Give an image's URL in a task's input_files=, or download it first.")
    return inputs, options | {"input_files": files} if files else options


def _keys_of(rows: Sequence[Inputs], key: Any) -> list[str]:
    from crewai_py.engine import batch_rows as rules

    rules.expect_key(key)
    first: dict[str, int] = {}
    for index, row in enumerate(rows):
        if (earlier := first.setdefault(rules.key_of(row, key), index)) != index:
            raise rules.same_key(earlier, index)
    return list(first)


def CrewBase(cls: Any) -> Any:
    if isinstance(cls, type) and not hasattr(cls, "get_mcp_tools"):
        cls.get_mcp_tools = _get_mcp_tools  # type: ignore[attr-defined]
    made = project.CrewBase(cls)
    made._crew_name = made.__name__
    made.original_agents_config_path = getattr(made, "agents_config", "config/agents.yaml")
    made.original_tasks_config_path = getattr(made, "tasks_config", "config/tasks.yaml")
    if not hasattr(made, "load_yaml"):
        made.load_yaml = staticmethod(project.load_yaml)
    return made


def crew(method: Callable[..., Any]) -> Any:
    assemble = crew_method(method, inherits=False)

    @functools.wraps(assemble)
    def with_hooks(self: Any, /, *args: Any, **keywords: Any) -> Any:
        made = assemble(self, *args, **keywords)
        made._project_hooks = hooks_of(self)
        made._made_by = None if args or keywords else (type(self), method.__name__)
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
