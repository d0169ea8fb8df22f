"""A crew: agents and tasks, and the ways to run them."""

from __future__ import annotations

import enum
import logging
import os
from collections.abc import AsyncIterable, Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Unpack

from crewai_py._util.checks import (
    as_list,
    expect,
    expect_callable,
    expect_callback,
    expect_choice,
    expect_count,
    expect_instance,
    expect_text,
    strict_keywords,
)
from crewai_py._util.lazy import lists_keywords
from crewai_py.agent import (
    Agent,
    KnowledgeSetting,
    MemoryLike,
    MessageOptions,
    as_knowledge,
    checked_limits,
    checked_memory,
    checked_rate,
)
from crewai_py.compile import Declaration, compile_crew
from crewai_py.engine.crew import CrewRun, KickoffOptions
from crewai_py.engine.policies import GuardrailLike, Hooks, as_guardrails
from crewai_py.engine.prompts import Prompts
from crewai_py.engine.spec import CrewSpec
from crewai_py.errors import ConfigError
from crewai_py.llm.adapters import checked_llm
from crewai_py.outputs import CrewOutput, TaskOutput, ToolTrace, Usage
from crewai_py.run.blocking import run_blocking
from crewai_py.run.start import Inputs, OnEvent, RunConfig, as_listeners, run_config
from crewai_py.task import Stage, Task

if TYPE_CHECKING:
    from crewai_py.conversation import Conversation
    from crewai_py.engine.batch import BatchOptions, BatchOutput
    from crewai_py.journal.base import Journal
    from crewai_py.run.events import Progress
    from crewai_py.run.hints import Callback, Converted, ModelLike, Reviewer
    from crewai_py.run.limits import Limits, RateLimit
    from crewai_py.run.stream import RunStream
    from crewai_py.trials import OutputChecks, Scorecard


class Process(enum.StrEnum):
    sequential = "sequential"
    """Tasks in order; consecutive ones with `async_execution` side by side."""
    hierarchical = "hierarchical"
    """The same order, with a manager who hands out tasks and checks the results."""
    staged = "staged"
    """`stages` in order; the tasks of each side by side."""
    dag = "sequential"


@lists_keywords
@strict_keywords
@dataclass(eq=False, repr=False)
class Crew(Declaration):
    """A declaration, with no state: it serves any number of runs at once."""

    agents: Sequence[Agent] = ()
    """Those that tasks name are part of the crew even when they are not listed."""
    tasks: Sequence[Task] = ()
    _: KW_ONLY
    name: str = ""
    llm: Converted[ModelLike | None] = None  # type: ignore[assignment]
    """For agents that name no model."""
    memory: MemoryLike = None
    """A `Memory`, or True for one that lasts as long as this object."""
    knowledge: KnowledgeSetting = ()
    """Documents that every agent answers from: `Knowledge` objects, paths or URLs."""
    training: str | os.PathLike[str] | None = None
    """A file that `train` wrote. Its advice is read at each kickoff, and given to the agents."""

    process: Process | Literal["sequential", "hierarchical", "staged", "dag"] | None = None
    """By default sequential, or staged if there are `stages`."""
    stages: Sequence[Stage] = ()
    max_workers: int | None = None
    """Tasks at once; 0 for no limit. By default 8, or all the tasks of a stage."""
    fail_fast: bool = True
    """If false, a failed task skips only the tasks that name it in their `context`."""
    manager_llm: Converted[ModelLike | None] = None  # type: ignore[assignment]
    manager_agent: Agent | None = None
    max_reviews: int = 2
    """How often a manager may send a result back. With 0 it checks nothing."""
    on_max_reviews: Literal["fail", "accept"] = "fail"
    """With "accept", a result that the manager still rejects stands, with a warning."""
    max_delegation_depth: int = 2
    planning: bool = False
    """Have one plan written first, and shown to every task."""
    planning_llm: Converted[ModelLike | None] = None  # type: ignore[assignment]
    """By default the manager's model, or else the first task's."""

    guardrails: Sequence[GuardrailLike] = ()
    """For the crew's final answer. The last task retries when one rejects it."""
    limits: Limits | None = None
    """For each run."""
    max_rpm: int | RateLimit | None = None
    """Model requests a minute, across all runs of this crew."""
    cache: bool = False
    """Treat every tool as if it had `cache=True`."""
    output_dir: str | os.PathLike[str] | None = None
    """Output files are relative to it, and may not leave it."""
    output_mode: int = 0o600
    """The permissions of a new output file, less the umask."""
    on_shared_file: Literal["fail", "replace"] = "fail"
    """With "replace", a later task or row of a batch may write over an earlier one's file."""
    prompts: Prompts | None = None
    """For agents that have none."""
    hooks: Hooks | Sequence[Hooks] = ()

    journal: Journal | None = None
    """Where runs are recorded, so that they can be resumed, paused and forked."""
    reviewer: Reviewer | None = None
    """Gets each `Pending`, and returns a `Decision`, True or False; or None to pause the run."""
    decision_timeout: float | None = None
    """Seconds after which an unanswered request counts as denied."""

    before_kickoff_callbacks: Sequence[Callback[dict[str, Any]]] = ()
    """Each gets the inputs, and edits them or returns others."""
    after_kickoff_callbacks: Sequence[Callback[CrewOutput]] = ()
    """Each gets the `CrewOutput`, and may edit its `raw`."""
    step_callback: Callback[ToolTrace | TaskOutput] | None = None
    """For agents that have none."""
    task_callback: Callback[TaskOutput] | None = None
    """Gets each `TaskOutput`, after the task's own callback."""
    on_event: OnEvent | Sequence[OnEvent] | None = None
    on_progress: Callable[[Progress], Any] | None = None
    verbose: bool = False
    logger: logging.Logger | None = None
    usage_metrics: Usage = field(default_factory=Usage, init=False)
    """That of the latest run, for scripts. Concurrent runs should read their own results."""

    _kind = "crew"

    def __repr__(self) -> str:
        return f"Crew(agents={self.agents!r}, tasks={self.tasks or self.stages!r})"

    def kickoff(
        self, inputs: Inputs | None = None, **options: Unpack[KickoffOptions]
    ) -> CrewOutput:
        """Run the tasks and wait, even in a running event loop. `help(Crew)` lists the options."""
        return run_blocking(self.kickoff_async(inputs, **options))

    async def kickoff_async(
        self, inputs: Inputs | None = None, **options: Unpack[KickoffOptions]
    ) -> CrewOutput:
        return await CrewRun(self._compile, self._config(inputs, options)).run()

    def kickoff_stream(
        self,
        inputs: Inputs | None = None,
        *,
        hold: bool | None = None,
        **options: Unpack[KickoffOptions],
    ) -> RunStream[CrewOutput]:
        """The run's events and tokens.

        The answer of a task that has checks comes only once it has passed them. `hold=True` holds
        every answer until it is whole, and `hold=False` shows drafts as they are written.
        """
        from crewai_py.run.stream import RunStream

        return RunStream(CrewRun(self._compile, self._config(inputs, options)).run, hold)

    def kickoff_for_each(
        self, inputs: Iterable[Inputs], **options: Unpack[BatchOptions]
    ) -> BatchOutput:
        """One run for each item of `inputs`, which is read only as fast as rows are started."""
        return run_blocking(self.kickoff_for_each_async(inputs, **options))

    async def kickoff_for_each_async(
        self, inputs: Iterable[Inputs] | AsyncIterable[Inputs], **options: Unpack[BatchOptions]
    ) -> BatchOutput:
        from crewai_py.engine.batch_rows import run_for_each

        return await run_for_each(self._compile, inputs, options)

    def fork(
        self,
        source: str,
        /,
        *,
        at: Task | str,
        inputs: Inputs | None = None,
        **options: Unpack[KickoffOptions],
    ) -> CrewOutput:
        """Start a new run at the task `at`, with the run `source`'s outputs of the waves before.

        `inputs` go on top of the old run's. This crew may differ from the one that made that run.
        The keyword `run_id` names the new run.
        """
        return run_blocking(self.fork_async(source, at=at, inputs=inputs, **options))

    async def fork_async(
        self,
        source: str,
        /,
        *,
        at: Task | str,
        inputs: Inputs | None = None,
        **options: Unpack[KickoffOptions],
    ) -> CrewOutput:
        from crewai_py.engine.forks import fork_crew

        return await fork_crew(self._compile, self._config(inputs, options), source, at)

    def replay(
        self, task_id: Task | str, inputs: Inputs | None = None, **options: Unpack[KickoffOptions]
    ) -> CrewOutput:
        """As in CrewAI: fork this crew's latest run at a task, given as itself or by its name."""
        from crewai_py.engine.forks import latest_run

        source = run_blocking(
            latest_run(compile_crew(self), self._config(inputs, options), task_id)
        )
        return self.fork(source, at=task_id, inputs=inputs, **options)

    def train(
        self,
        n_iterations: int,
        filename: str | os.PathLike[str],
        inputs: Inputs | None = None,
        **options: Unpack[KickoffOptions],
    ) -> dict[str, list[str]]:
        """Run with a person reviewing each answer, and add their feedback to the JSON `filename`.

        That file becomes this crew's `training`. Returns its advice, by role.
        """
        from crewai_py.trials import train

        return run_blocking(train(self, n_iterations, filename, self._config(inputs, options)))

    def test(
        self,
        n_iterations: int = 3,
        eval_llm: ModelLike | None = None,
        inputs: Inputs | None = None,
        *,
        checks: OutputChecks = (),
        pass_score: float = 8,
        **options: Unpack[KickoffOptions],
    ) -> Scorecard:
        """Run several times. `eval_llm` scores each task, and `checks` each run, from 0 to 10.

        With neither, the crew's own model is the judge.
        """
        from crewai_py.trials import score_crew

        config = self._config(inputs, options)
        return run_blocking(score_crew(self, config, n_iterations, eval_llm, checks, pass_score))

    def chat(
        self,
        llm: ModelLike | None = None,
        /,
        *,
        id: str | None = None,
        **options: Unpack[MessageOptions],
    ) -> Conversation:
        """A conversation with a host on `llm`, who asks for this crew's inputs and then runs it."""
        from crewai_py.conversation import chat_with

        return chat_with(self._compile, options.pop("llm", llm), id, options)

    def reset_memories(
        self,
        command_type: Literal["memory", "knowledge", "agent_knowledge", "all"] = "all",
        *,
        inputs: Inputs | None = None,
        owner: str | None = None,
    ) -> None:
        """Empty the "memory", the "knowledge" indexes, the "agent_knowledge" alone, or "all".

        Of each memory, only the scope goes that a run with these `inputs` and `owner` would use.
        """
        choices = ("memory", "knowledge", "agent_knowledge", "all")
        expect_choice(command_type, choices, "reset_memories()")
        crew = compile_crew(self)
        if command_type in ("memory", "all"):
            scopes = {each: each.scope_for(inputs, owner=owner) for each in crew.memories()}
            for memory, scope in scopes.items():  # Only once every scope is known.
                memory.reset(scope=scope)
        owners: list[Any] = [each for each in crew.agents if isinstance(each, Agent)]
        if command_type in ("knowledge", "all"):
            owners.append(self)
        if command_type != "memory":
            for knowledge in dict.fromkeys(each for owner in owners for each in owner.knowledge):
                knowledge.clear()

    def _config(self, inputs: Inputs | None, options: KickoffOptions) -> RunConfig:
        return run_config(inputs, options, self, ("input_files",))

    def _compile(self) -> CrewSpec:
        return compile_crew(self)

    def _spec_to_answer(self, options: MessageOptions) -> CrewSpec:
        output_type = options.get("output_type", options.get("response_format"))
        if output_type is not None or options.get("guardrails") or options.get("limits"):
            raise ConfigError(
                "For a crew, set output_type on its task, and guardrails and limits on it."
            )
        return compile_crew(self)

    def _validate(self) -> None:
        self.agents = as_list(self.agents, "Crew(agents=)", Agent)
        self.tasks = as_list(self.tasks, "Crew(tasks=)", Task)
        self.stages = as_list(self.stages, "Crew(stages=)", Stage)
        self.hooks = as_list(self.hooks, "Crew(hooks=)", Hooks)
        self.guardrails = as_guardrails(self.guardrails, "Crew(guardrails=)")
        self.max_rpm = checked_rate(self.max_rpm, "Crew(max_rpm=)")
        self.memory = checked_memory(self.memory, "Crew(memory=)")
        self.knowledge = as_knowledge(self.knowledge, "Crew(knowledge=)")
        as_listeners(self.on_event, "Crew")
        expect_text(self.name, "Crew(name=)")
        expect_count(self.max_workers or 0, "Crew(max_workers=)")
        expect_count(self.max_reviews, "Crew(max_reviews=)")
        expect_choice(self.on_max_reviews, ("fail", "accept"), "Crew(on_max_reviews=)")
        expect_count(self.max_delegation_depth, "Crew(max_delegation_depth=)")
        expect_instance(self.manager_agent, Agent, "Crew(manager_agent=)")
        expect_count(self.output_mode, "Crew(output_mode=)")
        expect_choice(self.on_shared_file, ("fail", "replace"), "Crew(on_shared_file=)")
        checked_limits(self.limits, "Crew(limits=)")
        expect_instance(self.prompts, Prompts, "Crew(prompts=)")
        expect_instance(self.logger, logging.Logger, "Crew(logger=)")
        for name in ("output_dir", "training"):
            ok = (path := getattr(self, name)) is None or isinstance(path, str | os.PathLike)
            expect(ok, f"Crew({name}=)", "a path", path)
        expect_callback(self.task_callback, "Crew(task_callback=)")
        for name in ("step_callback", "on_progress"):
            expect_callable(getattr(self, name), f"Crew({name}=)")
        for name in ("before_kickoff_callbacks", "after_kickoff_callbacks"):
            setattr(self, name, as_list(getattr(self, name), f"Crew({name}=)"))
            for callback in getattr(self, name):
                expect(callable(callback), f"Crew({name}=)", "a list of functions", callback)
        for name in ("llm", "manager_llm", "planning_llm"):
            setattr(self, name, checked_llm(getattr(self, name), f"Crew({name}=)"))
        self._validate_process()

    def _validate_process(self) -> None:
        name = self.process or ("staged" if self.stages else "sequential")
        expect_choice(name, list(Process.__members__), "Crew(process=)")
        self.process = Process[name]
        if (self.process is Process.staged) != bool(self.stages):
            raise ConfigError("process=Process.staged and stages=[Stage(...)] go together.")
        staged = {task for stage in self.stages for task in stage.tasks}
        if stray := [task for task in self.tasks if self.stages and task not in staged]:
            raise ConfigError(f"{stray[0]!r} is in none of the crew's stages. Add it to one.")
        managed = self.manager_llm is not None or self.manager_agent is not None
        if (self.process is Process.hierarchical) != managed:
            raise ConfigError(
                "process=Process.hierarchical and a manager (manager_llm= or manager_agent=) "
                "go together. Give both, or neither."
            )
