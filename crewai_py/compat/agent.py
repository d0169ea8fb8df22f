"""CrewAI's `Agent`."""

from __future__ import annotations

import asyncio
import copy
import uuid
from collections.abc import Mapping
from typing import Any, Self

from crewai_py._util.checks import as_list, expect_choice, expect_count
from crewai_py.agent import Agent as CoreAgent
from crewai_py.compat.bus import bus_listeners
from crewai_py.compat.checkpoints import Fork, Restorable, recording
from crewai_py.compat.defaults import show_rate
from crewai_py.compat.dumps import Dumpable
from crewai_py.compat.errors import familiar_errors, refusals
from crewai_py.compat.files import core_files, with_flows_files, with_their_files
from crewai_py.compat.hooks import Execution, core_hooks
from crewai_py.compat.identity import Identified, key_of
from crewai_py.compat.keywords import (
    NATIVE_ONLY,
    Extensible,
    added_fields,
    for_core,
    merged,
    warn_if_idle,
)
from crewai_py.compat.kickoff import run_alone
from crewai_py.compat.mcp_servers import expect_references
from crewai_py.compat.models import agents_model, declared_model
from crewai_py.compat.outputs import CrewOutput, LiteAgentOutput
from crewai_py.compat.overrides import AgentCall, call_under_way, overridable
from crewai_py.compat.templates import show_inputs
from crewai_py.compat.tools import core_tools, listed
from crewai_py.compat.translation import Translation
from crewai_py.engine.policies import Guardrail
from crewai_py.llm.base import Prompt
from crewai_py.run.blocking import run_blocking
from crewai_py.run.calling import running_step

# Keywords that have no effect, and that projects read all the same.
_IDLE_DEFAULTS = {
    **dict.fromkeys(("apps", "function_calling_llm", "max_tokens", "from_repository")),
    **dict.fromkeys(("allow_code_execution", "multimodal"), False),
    "respect_context_window": True,
    "code_execution_mode": "safe",
    "callbacks": (),
}


class PlanningConfig(Dumpable):
    """The agent drafts one plan before a task, and refines it up to `max_attempts` times.

    The other settings are about running a plan step by step. Any but its default gives a warning.
    """

    max_attempts: int | None = None
    reasoning_effort: str = "medium"
    observe_steps: bool | None = None
    max_steps: int = 20
    max_replans: int = 3
    max_step_iterations: int = 15
    step_timeout: int | None = None
    llm: Any = None
    system_prompt: str | None = None
    plan_prompt: str | None = None
    refine_prompt: str | None = None

    def __init__(self, **settings: Any) -> None:
        vars(self).update(settings)
        if isinstance(self.llm, Mapping):
            self.llm = declared_model(self.llm)
        with refusals():
            efforts = ("low", "medium", "high")
            expect_choice(self.reasoning_effort, efforts, "PlanningConfig(reasoning_effort=)")
            for name in ("max_steps", "max_replans", "max_step_iterations"):
                least = 0 if name == "max_replans" else 1
                expect_count(getattr(self, name), f"PlanningConfig({name}=)", least=least)
        for name in settings.keys() - {"max_attempts"}:
            if settings[name] != getattr(PlanningConfig, name, None):
                warn_if_idle("PlanningConfig", name, settings[name])


class Agent(CoreAgent, Extensible, Identified, Dumpable, Restorable):
    """It takes the keywords of `crewai_py.Agent`, and these."""

    llm: Any = None
    tools: Any = None
    memory: Any = None
    knowledge: Any = None
    knowledge_sources: Any = None
    knowledge_config: Any = None
    knowledge_storage: Any = None
    embedder: Any = None
    mcps: Any = None
    cache: bool = False
    max_retry_limit: int = 2
    """How often a failed model call is made again, after the provider's own retries."""
    tool_failure_policy: Any = None
    last_tool_failures: Any = ()
    checkpoint: Any = None
    inject_date: bool = False
    date_format: str = "%Y-%m-%d"
    guardrail: Any = None
    """For its own `kickoff`."""
    guardrail_max_retries: int = 3
    system_template: str | None = None
    prompt_template: str | None = None
    response_template: str | None = None
    use_system_prompt: bool = True
    planning_config: PlanningConfig | None = None
    skills: Any = None
    a2a: Any = None
    security_config: Any
    crew: Any = None
    """The latest that it has worked in."""
    last_messages: Any = ()
    """Those of its own latest `kickoff`."""
    # Projects give an agent attributes with these names, which mean nothing to CrewAI.
    instructions: Any = None
    history: Any = None
    handoffs: Any = ()

    def __init__(self, *args: Any, **keywords: Any) -> None:
        passed = for_core(self, CoreAgent, merged(self, keywords, planning="reasoning"))
        passed.setdefault("on_max_iter", "accept")  # Projects count on a best answer at max_iter.
        own = dict(vars(self))
        for name in NATIVE_ONLY.keys() & own.keys() - {*added_fields(self)}:
            warn_if_idle("Agent", name, own[name])
        with refusals():
            super().__init__(*args, config=passed)
            vars(self).update(own, llm=agents_model(own.get("llm")), tools=listed(own.get("tools")))
            expect_count(self.max_retry_limit, "Agent(max_retry_limit=)")
            core_tools(self.tools)  # A mistake shows where it is made.
            expect_references(self.mcps)
        show_rate(self, passed.get("max_rpm"))
        if "function_calling_llm" in own:
            self.function_calling_llm = declared_model(own["function_calling_llm"])
        if isinstance(self.planning_config, Mapping):
            self.planning_config = PlanningConfig(**self.planning_config)
        if self.memory is True:
            from crewai_py.compat.crew_memory import AgentsMemory

            self.memory = AgentsMemory(self.role, llm=own.get("llm"), embedder=self.embedder)
        self.id = uuid.uuid4()
        self.model_post_init(None)

    def __getattr__(self, name: str) -> Any:
        if name == "to_agent_card" and self.a2a:
            from crewai_py.compat.a2a import card_maker

            if maker := card_maker(self):
                return maker
        if name not in _IDLE_DEFAULTS:
            return object.__getattribute__(self, name)
        return _IDLE_DEFAULTS[name]

    @property
    def key(self) -> str:
        return key_of(self.role, self.goal, self.backstory)

    @property
    def planning_enabled(self) -> bool:
        return bool(self.planning_config or self.reasoning)

    @property
    def planning(self) -> bool:
        return self.reasoning

    @planning.setter
    def planning(self, is_on: bool) -> None:
        self.reasoning = is_on

    def set_knowledge(self, crew_embedder: Any = None) -> None:
        """Make its `knowledge` now, as a kickoff would."""
        from crewai_py.compat.knowledge import attach_knowledge

        attach_knowledge(self, crew_embedder, [self.llm])

    def interpolate_inputs(self, inputs: Mapping[str, Any]) -> None:
        with familiar_errors():
            show_inputs(self, inputs, is_strict=True)

    def copy(self) -> Self:
        made = self._new_copy()
        made.tools = listed(self.tools)
        return made

    def message(self, content: str, **options: Any) -> str:
        return self.kickoff(content, **options).raw

    @overridable
    async def aexecute_task(self, task: Any, context: str | None = None, tools: Any = None) -> str:
        """Its answer, without the task's guardrails, review, output file and callback."""
        if call := call_under_way(self, task, tools, AgentCall):
            return str(await asyncio.wrap_future(call.resume(context)))
        return await self._answer_alone(task, context, tools)

    async def _answer_alone(self, task: Any, context: str | None, tools: Any) -> str:
        bare = copy.copy(task)
        bare.guardrail = bare.callback = bare.output_file = None
        bare.guardrails, bare.human_input = [], False
        return (await run_alone(bare, self, context, tools, called=[self])).raw

    @overridable
    def execute_task(self, task: Any, context: str | None = None, tools: Any = None) -> str:
        call = call_under_way(self, task, tools, AgentCall)
        if call and call.may_block:
            return str(call.resume(context).result())
        return run_blocking(self._answer_alone(task, context, tools))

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
        translation = Translation(None, options.get("inputs") or None)
        asked = with_their_files(messages)
        config = options.pop("from_checkpoint", None) or self.checkpoint
        with (
            familiar_errors(),
            recording(config, "crew", options.get("inputs"), options, self) as given,
        ):
            agent, options = self._core_agent(given.options | {"inputs": given.inputs}, translation)
            result = LiteAgentOutput.of(await agent.kickoff_async(asked, **options))
        result.tool_failures = translation.originals.failures.records(result.tool_traces)
        self.last_tool_failures, self.last_messages = list(result.tool_failures), result.messages
        return result

    akickoff = kickoff_async
    fork = Fork()

    def kickoff_stream(self, messages: Prompt, **options: Any) -> Any:
        inputs = options["inputs"] = Execution(options.get("inputs"), agent=self).start()
        agent, options = self._core_agent(options, Translation(None, inputs or None))
        return agent.kickoff_stream(with_their_files(messages), **options)

    def _core_agent(
        self, options: dict[str, Any], translation: Translation
    ) -> tuple[CoreAgent, dict[str, Any]]:
        agent = translation.agent(self)
        agent.hooks = [*as_list(agent.hooks, ""), *core_hooks(translation.originals)]
        rules = [
            Guardrail(translation.guardrail(rule), max_retries=self.guardrail_max_retries)
            for rule in as_list(self.guardrail, "Agent(guardrail=)")
        ]
        files, urls = core_files(with_flows_files(options.get("input_files")))
        return agent, options | {
            "input_files": files,
            "images": [*options.get("images", ()), *urls],
            "inputs": translation.templates.completed(options.get("inputs")),
            "guardrails": [*rules, *options.get("guardrails", ())],
            "on_event": [
                *as_list(options.get("on_event"), "on_event="),
                translation.progress,
                *bus_listeners(translation),
            ],
        }


class LiteAgent(Agent):
    """An agent that is only kicked off, and may have a `response_format` for every kickoff."""

    def __init__(
        self, response_format: Any = None, max_iterations: int = 15, **others: Any
    ) -> None:
        self.response_format, self.max_iterations = response_format, max_iterations
        super().__init__(**{"max_iter": max_iterations} | others)

    async def kickoff_async(
        self, messages: Prompt, response_format: Any = None, **options: Any
    ) -> CrewOutput:
        wanted = response_format or self.response_format
        return await super().kickoff_async(messages, wanted, **options)
