"""Gets a crew ready to run. Every mistake that can be found without a model is found here."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from crewai_py._checks import as_list
from crewai_py._template import fill, placeholders
from crewai_py.agent import Agent
from crewai_py.engine.cast import Job, Team, Worker
from crewai_py.engine.checks import review_inputs
from crewai_py.engine.delegation import DELEGATE
from crewai_py.engine.publish import filled_path, output_path
from crewai_py.errors import ConfigError
from crewai_py.guardrails import Guardrail, as_guardrails
from crewai_py.journal.base import Journal
from crewai_py.llm.adapters import as_llm
from crewai_py.llm.base import BaseLLM
from crewai_py.llm.images import Image, ImageSource
from crewai_py.process.declaration import CrewDeclaration
from crewai_py.process.schedule import Schedule
from crewai_py.prompts import DEFAULT_PROMPTS, render
from crewai_py.run.asking import require_person
from crewai_py.run.launch import Launch
from crewai_py.run.outputs import TaskOutput
from crewai_py.run.step import Step
from crewai_py.task import Task
from crewai_py.tools.base import loose_name

Inputs = Mapping[str, Any]


class Casting:
    """Who does what, on which model. It does not depend on inputs, so a batch makes it once."""

    def __init__(self, crew: CrewDeclaration) -> None:
        crew._validate()
        self.crew = crew
        self.schedule = Schedule(crew.tasks, crew.stages)
        tasks = self.schedule.tasks
        for task in tasks:
            task._validate()
        self.manager = self._manager()
        named = [*crew.agents, *(task.agent for task in tasks if task.agent)]
        self._coworkers = [each for each in dict.fromkeys(named) if each is not crew.manager_agent]
        self._assigned = [self._agent_of(index, task) for index, task in enumerate(tasks)]
        self.planner = self._planner()
        loops = [task.loop for task in tasks] + [agent.loop for agent in self._coworkers]
        self._evaluators = list(dict.fromkeys(loop.evaluator for loop in loops if loop))
        everyone = [*self._coworkers, self.manager, self.planner, *self._evaluators]
        self._models = {each: self._model_of(each) for each in everyone if isinstance(each, Agent)}
        self.final_guardrails = self._with_judges(crew.guardrails)
        self._guardrails = [self._with_judges([task.guardrail, *task.guardrails]) for task in tasks]
        self._guardrails[-1] += self.final_guardrails
        for task, agent in zip(tasks, self._assigned, strict=True):
            for candidate in [agent] if agent else self._coworkers:
                self._check_tools(task, candidate)

    def check_ready(self, step: Step, launch: Launch) -> None:
        """What a run needs besides its declaration: keys, prices, and someone to ask."""
        if step.is_only_read() or getattr(launch.journal, "read_only", False):
            return  # A replay calls nothing.
        for model in self._all_models():
            model.check()
            for budget, _ in step.scope.budgets:
                for member in getattr(model, "models", [model]):
                    budget.require_price(member.model)
        if not isinstance(launch.journal, Journal):
            for need in self._needs_for_a_person():
                require_person(step, need)

    def _needs_for_a_person(self) -> Iterator[str]:
        tasks = self.schedule.tasks
        yield from (f"{task!r} has human_input=True" for task in tasks if task.human_input)
        for tools in [task.tools or () for task in tasks] + [agent.tools for agent in self._models]:
            yield from (
                f"The tool {t.name!r} requires approval" for t in tools if t.requires_approval
            )

    def _all_models(self) -> Iterator[BaseLLM]:
        yield from self._models.values()
        yield from (judge for rules in self._guardrails for _, judge in rules if judge)

    def mentions(self, name: str) -> bool:
        """Whether any task uses the input `name`."""
        texts = (f"{task.description} {task.expected_output}" for task in self.schedule.tasks)
        return any(name in placeholders(text) for text in texts)

    def fill(self, inputs: Inputs, images: Sequence[ImageSource] = ()) -> tuple[Team, list[Job]]:
        """The team and the jobs of one run. Every job gets `images` besides its own."""
        crew = self.crew
        workers = {agent: self._worker(agent, inputs) for agent in self._models}
        coworkers = [workers[agent] for agent in self._coworkers]
        if self.manager or any(agent.allow_delegation for agent in self._coworkers):
            _refuse_twins(coworkers)
        team = Team(coworkers, workers, crew.max_delegation_depth, crew.cache, crew.task_callback)
        shared = [Image.load(image) for image in images]
        jobs = [self._job(i, workers, inputs, shared) for i in range(len(self.schedule.tasks))]
        for wave in (wave for group in self.schedule.groups for wave in group.waves if wave[1:]):
            _refuse_shared_file([jobs[index] for index in wave])
        for evaluator in self._evaluators:
            if isinstance(evaluator, CrewDeclaration):
                _check_reviewing_crew(evaluator, inputs)
        return team, jobs

    def _manager(self) -> Agent | None:
        crew = self.crew
        if crew.manager_agent or crew.manager_llm is None:
            return crew.manager_agent
        system = (crew.prompts or DEFAULT_PROMPTS).manager
        return Agent("Manager", llm=crew.manager_llm, system_prompt=system)

    def _planner(self) -> Agent | None:
        if not self.crew.planning:
            return None
        fallback = self.manager or self._assigned[0] or self._coworkers[0]
        return Agent(
            "Planner", llm=self.crew.planning_llm or fallback.llm, prompts=fallback.prompts
        )

    def _agent_of(self, index: int, task: Task) -> Agent | None:
        if task.agent:
            return task.agent
        if not self._coworkers:
            raise ConfigError(f"{task!r} has no agent. Give it agent=, or give the crew agents=.")
        listed = self.crew.agents or self._coworkers
        return None if self.manager else listed[min(index, len(listed) - 1)]

    def _model_of(self, agent: Agent) -> BaseLLM:
        agent._validate()
        model = as_llm(self.crew.llm if agent.llm is None else agent.llm, "Agent(llm=)")
        if model is None:
            from crewai_py.llm.defaults import default_llm

            model = default_llm()
        return model or _NoModel(agent.role.strip())

    def _with_judges(self, rules: Sequence[Any]) -> list[tuple[Guardrail, BaseLLM | None]]:
        guardrails = as_guardrails([rule for rule in rules if rule is not None], "guardrails=")
        return [(each, as_llm(each.llm, "Guardrail(llm=)")) for each in guardrails]

    def _check_tools(self, task: Task, agent: Agent) -> None:
        tools = agent.tools if task.tools is None else task.tools
        names = [tool.spec.name for tool in tools]  # Making a spec checks the signature.
        if agent.allow_delegation and DELEGATE in names:
            raise ConfigError(
                f"With allow_delegation, the tool name {DELEGATE!r} is taken. Rename it."
            )
        model = self._models[agent]
        if (
            agent.tool_mode == "native"
            and (tools or agent.allow_delegation)
            and not model.native_tools
        ):
            raise ConfigError(
                f"The agent {agent.role.strip()!r} has tool_mode='native', but the model "
                f"{model.model} has no native tool calling. Use tool_mode='auto' or 'react'."
            )

    def _worker(self, agent: Agent, inputs: Inputs) -> Worker:
        where = f"The agent {agent.role.strip()!r}"
        prompts = agent.prompts or self.crew.prompts or DEFAULT_PROMPTS
        persona = {
            name: fill(getattr(agent, name) or "", inputs, where).strip()
            for name in ("role", "goal", "backstory")
        }
        if agent.system_prompt is None:
            system = render(prompts.system, **persona)
        else:
            system = fill(agent.system_prompt, {**inputs, **persona}, where)
        return Worker(
            agent,
            persona["role"],
            persona | {"system_prompt": agent.system_prompt or ""},
            system,
            self._models[agent],
            prompts,
            hooks=as_list(self.crew.hooks, "") + as_list(agent.hooks, ""),
            step_callback=agent.step_callback or self.crew.step_callback,
        )

    def _job(
        self, index: int, workers: Mapping[Agent, Worker], inputs: Inputs, images: list[Image]
    ) -> Job:
        task, name = self.schedule.tasks[index], self.schedule.names[index]
        agent = self._assigned[index]
        where = f"The task {name!r}"
        own_images = [fill(x, inputs, where) if isinstance(x, str) else x for x in task.images]
        return Job(
            task,
            name,
            description=fill(task.description, inputs, where).strip(),
            expected_output=fill(task.expected_output or "", inputs, where).strip(),
            worker=workers[agent] if agent else None,
            tools=task.tools,
            loop=task.loop,
            human_input=task.human_input,
            shape=task._shape(),
            guardrails=self._guardrails[index],
            images=[*map(Image.load, own_images), *images],
            output_file=self._output_file(task.output_file, inputs, f"The output file of {name!r}"),
        )

    def _output_file(
        self, template: str | os.PathLike[str] | None, inputs: Inputs, where: str
    ) -> Path | None:
        if not template:
            return None
        root = Path(self.crew.output_dir) if self.crew.output_dir else None
        return output_path(filled_path(template, inputs, where), root, where)


class _NoModel(BaseLLM):
    """Stands in until `check`, since a replay needs no model."""

    native_tools = True

    def __init__(self, role: str) -> None:
        self._role = role

    def check(self) -> None:
        raise ConfigError(
            f'The agent {self._role!r} has no model. Give it one, as in llm="ollama/qwen3", or '
            "set MODEL or a key such as OPENAI_API_KEY. In tests, use crewai_py.testing.MockLLM."
        )


def _refuse_twins(coworkers: Sequence[Worker]) -> None:
    counts = Counter(loose_name(each.role) for each in coworkers)
    if twins := [each.role for each in coworkers if counts[loose_name(each.role)] > 1]:
        raise ConfigError(
            f"Two agents have the role {twins[0]!r}. Work is handed out by role, so change one."
        )


def _refuse_shared_file(wave: Sequence[Job]) -> None:
    counts = Counter(job.output_file for job in wave if job.output_file)
    if rivals := [job for job in wave if job.output_file and counts[job.output_file] > 1]:
        raise ConfigError(
            f"{rivals[0].name!r} would write {rivals[0].output_file} while another task does. "
            "Give each its own output_file."
        )


def _check_reviewing_crew(crew: CrewDeclaration, inputs: Inputs) -> None:
    casting = Casting(crew)
    if not casting.mentions("answer"):
        raise ConfigError(
            "The crew given as AgenticLoop(evaluator=) would never see the answer. "
            "Put {answer} in the description of one of its tasks."
        )
    casting.fill({**inputs, **review_inputs(TaskOutput())})
