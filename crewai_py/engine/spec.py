"""What the engine runs: immutable specs of a crew, its agents and its tasks.

`compile.py` makes them from the declarations, with every default chosen. A run never changes one.
It makes copies: with its inputs filled in, and then with what it finds out as it starts.

The fields that are not described here are as on `Agent`, `Task` and `Crew`.
"""

from __future__ import annotations

import functools
import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from crewai_py._util.frozen import changed, frozen
from crewai_py._util.json import Json, digest
from crewai_py._util.text import fields, fill, is_missing, placeholders, render
from crewai_py.engine.history import NO_PAST, Past
from crewai_py.engine.policies import DEFAULT_HISTORY, AgenticLoop, Guardrail, HistoryPolicy, Hooks
from crewai_py.engine.prompts import DEFAULT_PROMPTS, Prompts
from crewai_py.errors import ConfigError, LimitExceeded
from crewai_py.llm.base import BaseLLM
from crewai_py.llm.messages import Document, Image, ImageSource, Message, Sources
from crewai_py.outputs import TaskOutput
from crewai_py.run.start import Inputs, RunSettings
from crewai_py.run.step import Step
from crewai_py.schema import Shape
from crewai_py.tools.base import Tool, loose_name

if TYPE_CHECKING:
    from pathlib import Path

    from crewai_py.knowledge.base import Knowledge
    from crewai_py.memory.base import Memory
    from crewai_py.run.events import StepKind
    from crewai_py.run.limits import RateLimit
    from crewai_py.tools.source import ToolSource

AgentKey: TypeAlias = Hashable
"""An agent's declaration; or a name, for one on its own or one that the crew makes itself."""
JudgedGuardrail: TypeAlias = tuple[Guardrail, BaseLLM | None]
"""With its own judge, if it names one."""

DELEGATE = "delegate_to_coworker"


@frozen(kw_only=True, eq=False)
class AgentSpec:
    key: AgentKey = ""
    declared_role: str = ""
    """With no inputs filled in."""
    role: str
    goal: str = ""
    backstory: str = ""
    system_prompt: str | None = None
    instructions: str | Callable[..., Any] = ""
    skills: str = ""
    """A line for each."""
    llm: BaseLLM
    prompts: Prompts = DEFAULT_PROMPTS
    tools: Sequence[Tool] = ()
    """Its own, and once a run has connected, those of its `mcps`."""
    mcps: Sequence[ToolSource] = ()
    tool_mode: str = "auto"
    memory: Memory | None = None
    knowledge: Sequence[Knowledge] = ()
    max_iter: int = 25
    on_max_iter: str = "fail"
    max_execution_time: float | None = None
    max_rpm: RateLimit | None = None
    max_tool_output: int = 100_000
    history: HistoryPolicy = DEFAULT_HISTORY
    summary_llm: BaseLLM | None = None
    allow_delegation: bool = False
    handoffs: Sequence[AgentKey] = ()
    max_handoffs: int = 5
    reasoning: bool = False
    max_reasoning_attempts: int = 3
    loop: AgenticLoop | None = None
    hooks: Sequence[Hooks] = ()
    step_callback: Callable[..., Any] | None = None
    verbose: bool = False
    logger: logging.Logger | None = None
    remote: Any = None
    """For an agent that works elsewhere, an `engine.remote.Remote`."""
    around: Callable[..., Any] | None = None
    """Is awaited in place of `AgentLoop.answer`, with the loop, its step and that work."""
    advice: str = ""
    """What people said of its work in training."""

    system: Message | None = None
    """None until its texts are filled in."""
    extra_tools: Sequence[Tool] = ()
    """Those of its skills, memory and knowledge. It has them even where a task has its own."""
    memory_scope: str = ""
    former_roles: Sequence[str] = ()
    """Those that it had in earlier attempts at this run, oldest first."""

    @property
    def roles(self) -> list[str]:
        """The first names its steps, so that their keys outlast a rewording."""
        return [*self.former_roles, self.role]

    @property
    def instructions_text(self) -> str:
        return self.instructions if isinstance(self.instructions, str) else ""

    def filled(self, inputs: Inputs) -> AgentSpec:
        where = f"The agent {self.role.strip()!r}"
        persona = {
            name: fill(getattr(self, name), inputs, where).strip()
            for name in ("role", "goal", "backstory")
        }
        if self.system_prompt is None:
            system = render(self.prompts.system, **persona)
        else:
            system = fill(self.system_prompt, {**inputs, **persona}, where)
        if self.instructions_text:
            system += "\n\n" + fill(self.instructions_text, {**inputs, **persona}, where).strip()
        if self.skills:
            system += "\n\n" + render(self.prompts.skills, skills=self.skills)
        if self.advice:
            system += "\n\n" + render(self.prompts.advice, advice=self.advice)
        return changed(self, system=Message("system", system), **persona)

    def given(self, tools: Sequence[Tool]) -> Json:
        """What the user wrote for this agent, for a replayed test to compare."""
        texts = {"role": self.role, "goal": self.goal, "backstory": self.backstory}
        texts["system_prompt"] = self.system_prompt or ""
        more = {
            "advice": self.advice,
            "instructions": self.instructions_text,
            "skills": self.skills,
        }
        texts |= {name: text for name, text in more.items() if text}
        specs = [tool.spec for tool in tools]
        return {
            "agent": texts,
            "tools": [
                {"name": each.name, "description": each.description, "parameters": each.parameters}
                for each in specs
            ],
        }

    def step(self, parent: Step, kind: StepKind, name: str, **options: Any) -> Step:
        """A step in which this agent works. `options` are those of `Step.child`."""
        step = parent.child(kind, name, agent=self.role, **options)
        if self.verbose or self.logger:
            from crewai_py.run.listeners import add_reporting

            add_reporting(step, self.verbose, self.logger)
        return step

    def delegation(self, parent: Step) -> Step:
        return self.step(parent, "delegation", self.role, keyed_by=self.roles[0], state={})

    def timed(self, step: Step) -> Step:
        """One of this agent's steps, with its clock started. Call it just before the gate."""
        if seconds := self.max_execution_time:
            told = f"The agent {self.role!r} reached its max_execution_time of {seconds} seconds."
            step.expire_in(seconds, LimitExceeded(told, limit="max_execution_time"))
        return step

    def named_at(self, step: Step) -> str:
        """How a warning or an error begins."""
        task = step.context.task
        return f"The agent {self.role!r} on {task!r}" if task else f"The agent {self.role!r}"


@frozen(kw_only=True, eq=False)
class TaskSpec:
    declared: Any = None
    """The `Task`, which is given its `output`."""
    around: Callable[..., Any] | None = None
    """Is awaited in place of `answer_task`, with its arguments and that function."""
    name: str
    description: str
    expected_output: str = ""
    agent: AgentKey | None
    """None if a manager chooses."""
    handed_from: AgentKey | None = None
    """Its declared agent, whose `tools` they are, if a conversation is now with another."""
    links: Sequence[int] | None = None
    """The tasks that its `context` names, by index."""
    tools: Sequence[Tool] | None = None
    image_sources: Sequence[ImageSource] = ()
    file_sources: Sources = ()
    condition: Callable[..., Any] | None = None
    shape: Shape | None = None
    max_repairs: int = 2
    guardrails: Sequence[JudgedGuardrail] = ()
    guardrail_max_retries: int = 3
    loop: AgenticLoop | None = None
    human_input: bool = False
    keep_feedback: Callable[[str, str], None] | None = None
    """In training. It gets an agent's declared role and what a person said, and may block."""
    output_template: str | os.PathLike[str] | None = None
    callback: Callable[..., Any] | None = None
    is_firm: bool = True
    """Once started, it either completes or ends the run."""
    may_stand_in: bool = False
    """All later tasks may be skipped or fail, so the crew's guardrails may yet check its answer."""

    images: Sequence[Image] = ()
    output_file: Path | None = None

    def filled(self, inputs: Inputs, crew: CrewSpec) -> TaskSpec:
        where = f"The task {self.name!r}"
        filled: Json = {
            "description": fill(self.description, inputs, where).strip(),
            "expected_output": fill(self.expected_output, inputs, where).strip(),
            "images": crew.images,
        }
        if self.image_sources or self.output_template:
            from crewai_py.engine.paths import filled_image, output_file

            where = f"An image of {self.name!r}"
            own = [Image.load(filled_image(each, inputs, where)) for each in self.image_sources]
            filled["images"] = [*own, *crew.images]
            filled["output_file"] = output_file(
                self.output_template, inputs, crew.output_dir, self.name
            )
        if self.file_sources:
            from crewai_py.engine.paths import filled_sources

            where = f"An input file of {self.name!r}"
            filled["file_sources"] = filled_sources(self.file_sources, inputs, where)
        return changed(self, **filled)

    def given(self) -> Json:
        """What may not change while a run is unfinished."""
        return {
            "description": self.description,
            "expected_output": self.expected_output,
            "output_schema": self.shape and self.shape.schema,
        }

    def tools_of(self, agent: AgentSpec) -> Sequence[Tool]:
        is_own = self.handed_from in (None, agent.key)
        return self.tools if is_own and self.tools is not None else agent.tools

    def new_output(self, agent: str, **fields: Any) -> TaskOutput:
        return TaskOutput(
            name=self.name,
            description=self.description,
            expected_output=self.expected_output,
            agent=agent,
            **fields,
        )


class Group(NamedTuple):
    """Tasks, by index, that may overlap: a stage, a run of async tasks, or one plain task."""

    waves: list[list[int]]
    stage: str = ""
    is_optional: bool = False


@frozen(kw_only=True, eq=False)
class CrewSpec:
    declared: Any = None
    """A weak proxy of the `Crew`, which is given its `usage_metrics`."""
    settings: RunSettings
    tasks: Sequence[TaskSpec]
    groups: Sequence[Group]
    agents: Mapping[AgentKey, AgentSpec]
    """All who may be called on, managers and evaluators included."""
    coworkers: Sequence[AgentKey]
    manager: AgentKey | None = None
    planner: AgentKey | None = None
    reviewing_crews: Sequence[CrewSpec] = ()
    """Those that are given as `AgenticLoop(evaluator=)`."""
    prompts: Prompts = DEFAULT_PROMPTS
    guardrails: Sequence[JudgedGuardrail] = ()
    """They are also the last of the last task's."""
    max_workers: int = 0
    fail_fast: bool = True
    max_reviews: int = 0
    on_max_reviews: str = "fail"
    max_delegation_depth: int = 2
    cache: bool = False
    output_dir: str | os.PathLike[str] | None = None
    on_shared_file: str = "fail"
    output_mode: int = 0o600
    before_kickoff_callbacks: Sequence[Callable[..., Any]] = ()
    after_kickoff_callbacks: Sequence[Callable[..., Any]] = ()
    task_callback: Callable[..., Any] | None = None
    templates: Templates
    has_handoffs: bool = False

    past: Past = NO_PAST
    asked: Message | None = None
    """The message that the run answers, if it answers one."""
    message: str = ""
    """This turn's message, unless a task has it as `{message}`."""
    images: Sequence[Image] = ()
    documents: Sequence[Document] = ()
    """These and the images are for every task."""
    plan: str = ""

    def filled(self, inputs: Inputs) -> CrewSpec:
        """With one run's inputs in its texts. Raises for the mistakes that only then show."""
        agents = {
            key: agent if agent.system else agent.filled(inputs)
            for key, agent in self.agents.items()
        }
        if len(self.coworkers) > 1:
            self._refuse_twins([agents[key] for key in self.coworkers])
        tasks = [task.filled(inputs, self) for task in self.tasks]
        for crew in self.reviewing_crews:
            crew.filled({**inputs, **review_inputs(TaskOutput())})
        return changed(self, agents=agents, tasks=tasks)

    def _refuse_twins(self, coworkers: Sequence[AgentSpec]) -> None:
        if self.manager or any(each.allow_delegation for each in coworkers):
            counts = Counter(loose_name(each.role) for each in coworkers)
            if twins := [each.role for each in coworkers if counts[loose_name(each.role)] > 1]:
                raise ConfigError(
                    f"Two agents have the role {twins[0]!r}. Work is handed out by role, so "
                    "change one."
                )

    def with_agents(self, agents: Iterable[AgentSpec]) -> CrewSpec:
        """With these in place of the agents that they were copied from."""
        return changed(self, agents={**self.agents, **{each.key: each for each in agents}})

    def agent_in_charge(self, task: TaskSpec) -> AgentSpec:
        return self.agents[task.agent or self.manager]

    def coworker_specs(self) -> list[AgentSpec]:
        return [self.agents[key] for key in self.coworkers]

    def tool_sets(self, agent: AgentSpec) -> list[list[Tool]]:
        """Each set of tools that `agent` may be offered together."""
        of_tasks = [t.tools for t in self.tasks if t.tools and t.agent in (agent.key, None)]
        return [[*tools, *agent.extra_tools] for tools in (agent.tools, *of_tasks)]

    def _all_tools(self) -> list[Tool]:
        of_tasks = [tool for task in self.tasks for tool in task.tools or ()]
        return of_tasks + [tool for agent in self.agents.values() for tool in agent.tools]

    def memories(self) -> list[Memory]:
        return list(dict.fromkeys(each.memory for each in self.agents.values() if each.memory))

    @property
    def first_model(self) -> BaseLLM:
        """For work that the user gave no model: one of theirs, and never a vendor of our choice."""
        return self.agents[self.manager or self.tasks[0].agent].llm

    # Before a run

    def check_ready(self, step: Step) -> None:
        """What a run needs besides its declaration: keys, prices, and someone to ask."""
        # An agent that answers in another way needs a model here only to judge its answers.
        models = [each.llm for each in self.agents.values() if not (each.remote or each.around)]
        models += [agent.summary_llm for agent in self.agents.values() if agent.summary_llm]
        models += [judge for task in self.tasks for _, judge in task.guardrails if judge]
        for model in models:
            model.check()
            if step.context.budgets or model.price is not None:
                from crewai_py.llm.spending import check_prices

                check_prices(model, step)
        for need in self.needs_for_a_person():
            from crewai_py.run.approvals import require_person

            require_person(step, need)

    def needs_for_a_person(self) -> list[str]:
        needs = [f"{t.declared!r} has human_input=True" for t in self.tasks if t.human_input]
        tools = self._all_tools()
        return needs + [
            f"The tool {t.name!r} requires approval" for t in tools if t.requires_approval
        ]

    def missing_value(self, inputs: Inputs) -> ConfigError | None:
        """The error for an input that would be filled in as the word "None" or "nan"."""
        for name, value in inputs.items():
            if type(value) not in (str, int) and is_missing(value) and self.templates.fills(name):
                return ConfigError(
                    f"The input {name!r} is {value}, as when a row has too few cells. Give it a "
                    'value, or "" to leave its place empty.'
                )
        return None

    # What tells it from other crews. Journals hold these, so they must not change.

    @property
    def digests(self) -> Sequence[str]:
        return self.templates.digests

    def identity(self) -> list[str]:
        return [*self.templates.texts, *(agent.llm.model for agent in self.agents.values())]

    @property
    def is_lone_agent(self) -> bool:
        """Whether it is an agent's own kickoff, which is named after the agent's role."""
        roles = [self.agents[key].declared_role.strip() for key in self.coworkers]
        return self.templates.descriptions == ["{message}"] and roles == [self.settings.name]

    def has_tool(self, name: str) -> bool:
        """Whether any agent may have it. A server's tools are not known until it is connected."""
        agents = self.agents.values()
        is_open = any(agent.mcps or agent.remote or agent.knowledge for agent in agents)
        return is_open or any(tool.name == name for tool in self._all_tools())


Compile: TypeAlias = Callable[[], CrewSpec]
"""Gives the spec of a crew as it now stands."""


class Templates:
    """A crew's texts as they were declared, and so which inputs it takes."""

    def __init__(self, tasks: Sequence[TaskSpec], agents: Collection[AgentSpec]) -> None:
        self.descriptions = [task.description for task in tasks]
        self.texts: list[str] = []
        for task in tasks:
            self.texts += (
                task.description,
                task.expected_output,
                os.fspath(task.output_template or ""),
            )
        for agent in agents:
            self.texts += agent.role, agent.goal, agent.backstory
        self._of_tasks = [f"{task.description} {task.expected_output}" for task in tasks]
        self._systems = [f"{each.system_prompt or ''} {each.instructions_text}" for each in agents]
        sources: list[object] = [source for task in tasks for source in task.image_sources]
        sources += [source for task in tasks for _, source in task.file_sources]
        self._paths = [each for each in sources if isinstance(each, str)]

    @functools.cached_property
    def digests(self) -> list[str]:
        """Of the tasks, by which the runs of a crew with no name are found."""
        return [digest(description, length=8) for description in self.descriptions]

    def mentions(self, name: str) -> bool:
        """Whether any task uses the input `name`."""
        return any(name in placeholders(text) for text in self._of_tasks)

    def fills(self, name: str) -> bool:
        """Whether the input `name` goes into any text or path."""
        return any(name in fields(text) for text in (*self.texts, *self._systems, *self._paths))

    def open_names(self, known: Collection[str]) -> list[str]:
        """The inputs besides the `known` ones, less those of an image's or a file's path."""
        names = [name for text in self.texts for name in placeholders(text)]
        in_system = (name for text in self._systems for name in placeholders(text))
        names += [name for name in in_system if name not in ("role", "goal", "backstory")]
        closed = {*known, *(name for path in self._paths for name in placeholders(path))}
        return [name for name in dict.fromkeys(names) if name not in closed]


def review_inputs(output: TaskOutput) -> dict[str, str]:
    return {
        "task": output.description,
        "expected_output": output.expected_output,
        "answer": output.raw,
    }
