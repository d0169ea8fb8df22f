"""What an evaluation runs: an agent, a crew or a flow, each behind the same few methods."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from crewai_py._util.checks import expect
from crewai_py._util.frozen import changed, fields_of
from crewai_py._util.json import Json, digest
from crewai_py.agent import Agent, Answerer, prompt_run
from crewai_py.engine.crew import CrewRun, with_model
from crewai_py.engine.files import origin_of
from crewai_py.engine.policies import AgenticLoop
from crewai_py.engine.spec import AgentKey, AgentSpec, CrewSpec, TaskSpec
from crewai_py.engine.subagents import AgentTool
from crewai_py.errors import ConfigError
from crewai_py.evals.cases import Case
from crewai_py.flow.base import Flow, for_one_run, instance_of
from crewai_py.journal.base import Journal
from crewai_py.llm.base import BaseLLM
from crewai_py.llm.fallback import Fallback
from crewai_py.llm.messages import Image
from crewai_py.outputs import RunOutput
from crewai_py.run.start import RunConfig, run_config
from crewai_py.run.step import Step


class Target(ABC):
    journal: Journal | None
    """Its own."""
    verbose: bool
    writes_files = False

    @abstractmethod
    def fingerprint(self, config: RunConfig) -> str:
        """It differs after an edit, so that the runs of the old prompt never pass for the new."""

    @abstractmethod
    def check_ready(self, step: Step, config: RunConfig) -> None: ...

    @abstractmethod
    async def run(self, case: Case, options: Any, place: Json) -> RunOutput:
        """`options` are a kickoff's, and `place` has the `batch` and `part_of` of its config."""

    def check_case(self, case: Case) -> None:
        if not isinstance(case.inputs, Mapping):
            raise ConfigError(
                f"The case {case.label!r} needs a dict of inputs. Only an agent takes a text."
            )


def as_target(given: Any) -> Target | None:
    if isinstance(given, Flow) or (isinstance(given, type) and issubclass(given, Flow)):
        return _FlowTarget(given)
    if isinstance(given, Agent):
        return _AgentTarget(given)
    return CrewTarget(given) if isinstance(given, Answerer) else None


class CrewTarget(Target):
    def __init__(self, crew: Any) -> None:
        self._declared, self._compile = crew, functools.partial(crew._spec_to_answer, {})
        self._spec: CrewSpec = self._compile()
        self.journal, self.verbose = getattr(crew, "journal", None), self._spec.settings.verbose
        self.writes_files = any(task.output_template for task in self._spec.tasks)

    def check_case(self, case: Case) -> None:
        super().check_case(case)
        if case.name and "id" not in case.inputs and self._spec.templates.mentions("id"):
            raise ConfigError(
                f"The crew needs the input 'id', which the case {case.label!r} lacks. To keep a "
                'file\'s id column as an input, use read_cases(path, name="").'
            )

    def fingerprint(self, config: RunConfig) -> str:
        return digest([_crew_settings(with_model(x, config)) for x in _reached(self._spec)])

    def check_ready(self, step: Step, config: RunConfig) -> None:
        with_model(self._spec, config).check_ready(step)

    async def run(self, case: Case, options: Any, place: Json) -> RunOutput:
        given: Any = {**options, "input_files": case.input_files}
        config = run_config(case.inputs, given, self._declared, ("input_files",))
        return await CrewRun(self._compile, changed(config, **place)).run()


def _reached(crew: CrewSpec) -> list[CrewSpec]:
    """With the crews that score its answers, and the agents that are its tools."""
    crews, asked = [crew], set()
    for each in crews:
        crews += each.reviewing_crews
        tools = [tool for agent in each.agents.values() for tool in agent.tools]
        for tool in tools + [tool for task in each.tasks for tool in task.tools or ()]:
            if isinstance(tool, AgentTool) and tool._agent not in asked:
                asked.add(tool._agent)
                crews.append(tool._agent._spec_to_answer({"output_type": tool._output_type}))
    return crews


def _crew_settings(crew: CrewSpec) -> list[Any]:
    """Of options and prompts only those that were set, since a release may change the others."""
    places = {key: place for place, key in enumerate(crew.agents)}
    agents = [_agent_settings(agent, places) for agent in crew.agents.values()]
    tasks = [_task_settings(task, places) for task in crew.tasks]
    process = [crew.groups, places.get(crew.manager), places.get(crew.planner), crew.max_reviews]
    return [agents, tasks, process, fields_of(crew.prompts)]


def _agent_settings(agent: AgentSpec, places: Mapping[AgentKey, int]) -> list[Any]:
    model = [_model_settings(agent.llm), agent.tool_mode, agent.max_iter]
    ways = [agent.reasoning, agent.allow_delegation, [places.get(key) for key in agent.handoffs]]
    knowledge = [each.name for each in agent.knowledge]
    loop = _loop_settings(agent.loop)
    return [agent.given(agent.tools), fields_of(agent.prompts), model, ways, knowledge, loop]


def _task_settings(task: TaskSpec, places: Mapping[AgentKey, int]) -> list[Any]:
    tools = None if task.tools is None else [fields_of(tool.spec) for tool in task.tools]
    images = [x.url or x.data if isinstance(x, Image) else x for x in task.image_sources]
    files = [*map(origin_of, [*task.file_sources, *(("", each) for each in images)])]
    sentences = [
        [guardrail.rule, judge and _model_settings(judge)]
        for guardrail, judge in task.guardrails
        if isinstance(guardrail.rule, str)
    ]
    checks = [sentences, _loop_settings(task.loop)]
    return [task.given(), task.name, places.get(task.agent), task.links, tools, files, checks]


def _model_settings(llm: BaseLLM) -> list[Any]:
    if isinstance(llm, Fallback):
        return [*map(_model_settings, llm.models)]
    options = getattr(llm, "_options", None)
    return [llm.model, options and fields_of(options)]


def _loop_settings(loop: AgenticLoop | None) -> list[Any] | None:
    """Its evaluator is among the agents or the crews."""
    return [loop.pass_score, loop.max_refinements, loop.plan, loop.rewrite_only] if loop else None


class _AgentTarget(CrewTarget):
    def check_case(self, case: Case) -> None:
        inputs = case.inputs
        if isinstance(inputs, Mapping) and "message" not in inputs and len(inputs) != 1:
            raise ConfigError(
                f"The case {case.label!r} has the inputs {list(inputs)}, and an agent answers one "
                "text. Name that one 'message'."
            )

    async def run(self, case: Case, options: Any, place: Json) -> RunOutput:
        prompt, inputs = case.inputs, {}
        if isinstance(prompt, Mapping):
            inputs = dict(prompt)
            prompt = inputs.pop("message" if "message" in inputs else next(iter(inputs)))
        given: Any = {**options, "inputs": inputs, "input_files": case.input_files}
        return await prompt_run(self._declared, prompt, given, **place).run()


class _FlowTarget(Target):
    def __init__(self, given: Flow[Any] | type[Flow[Any]]) -> None:
        self._given, flow = given, instance_of(given)
        self.journal, self.verbose = flow._settings.journal, flow._settings.verbose
        self._name = type(flow).__name__
        with flow._holder.one_run() as self._first_state:
            pass

    def fingerprint(self, config: RunConfig) -> str:
        """What a flow's steps will kick off cannot be known before they run."""
        return digest([self._name, getattr(config.llm, "model", config.llm)])

    def check_ready(self, step: Step, config: RunConfig) -> None:
        """Each run of a flow checks for itself."""

    def check_case(self, case: Case) -> None:
        super().check_case(case)
        expect(not case.input_files, "A flow's case", "no input_files", case.input_files)

    async def run(self, case: Case, options: Any, place: Json) -> RunOutput:
        flow = for_one_run(self._given, self._first_state)
        return await flow._run(changed(run_config(case.inputs, options, flow._settings), **place))
