"""One kickoff of a project's crew: the core's crew that runs, and its result in CrewAI's shape."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from crewai_py._util.checks import as_list
from crewai_py.agent import Agent as CoreAgent
from crewai_py.compat import events
from crewai_py.compat.bus import bus_listeners
from crewai_py.compat.console import review_on_stdin
from crewai_py.compat.defaults import rate_of
from crewai_py.compat.delegation import delegation_tools
from crewai_py.compat.edits import EDITS, edits_since, note_edits, restore_edits, texts_of
from crewai_py.compat.errors import familiar_errors
from crewai_py.compat.hooks import Execution, core_hooks
from crewai_py.compat.interception import Hook, Point, hooks_at
from crewai_py.compat.keywords import Extensible, core_keywords, no_effect
from crewai_py.compat.models import core_model
from crewai_py.compat.outputs import CrewOutput, TextOutput, UsageMetrics, as_step
from crewai_py.compat.storage import training_of
from crewai_py.compat.templates import show_inputs
from crewai_py.compat.translation import (
    TRIGGER,
    TRIGGER_INPUT,
    Translation,
    given_as,
    members_of,
    sources_of,
    unused_name,
    with_limit,
)
from crewai_py.crew import Crew as CoreCrew
from crewai_py.crew import Process
from crewai_py.errors import ConfigError, CrewError
from crewai_py.journal import Journal
from crewai_py.outputs import CrewOutput as CoreCrewOutput
from crewai_py.outputs import TaskOutput as CoreTaskOutput
from crewai_py.run.blocking import run_blocking
from crewai_py.task import Task as CoreTask

_NATIVE_FILL = "/hook:_fill_inputs#1"
"""A step of every run but one that has CrewAI's delegation tools, which has the next."""
_CREWAI_FILL = "/hook:_fill_inputs_as_crewai#1"


class CrewSettings(CoreCrew, Extensible):
    """What a kickoff reads of a crew, besides the core's keywords."""

    process: Any = Process.sequential
    llm: Any = None
    manager_llm: Any = None
    manager_agent: Any = None
    planning_llm: Any = None
    chat_llm: Any = None
    memory: Any = None
    knowledge: Any = None
    knowledge_sources: Any = None
    knowledge_config: Any = None
    embedder: Any = None
    trained_agents_file: Any = None
    skills: Any = None
    prompt_file: Any = None
    stream: bool = False
    checkpoint: Any = None
    tool_failure_policy: Any = None
    output_log_file: Any = None
    security_config: Any
    _is_native: bool = False
    _agent_class: type[CoreAgent] = CoreAgent
    _called: Sequence[Any] = ()
    """Agents and tasks whose own `execute_` method has started this run, and so is not called."""
    _project_hooks: Sequence[Hook] = ()
    _old_edits: Mapping[str, tuple[Any, Any]] = MappingProxyType({})
    """By place, a text before and after the `before_kickoff` callbacks of earlier kickoffs."""


class Kickoff:
    def __init__(
        self,
        given: Any,
        done: Mapping[CoreTask, str] | None = None,
        inputs: Any = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """`done` has the answers of the crew's first tasks, which are then left out.

        With no `options`, the crew is for `train`, `test` or `chat`, which run it many times.
        """
        is_one_run, options = options is not None, options or {}
        stored = _stored_run(given, options)
        known = inputs if isinstance(inputs, Mapping) and inputs else stored.inputs
        self._given, self._began_natively = given, stored.began_natively
        self._done, self._is_one_run, self._is_resumed = done, is_one_run, stored.exists
        self._texts = texts_of(given)
        restore_edits(edits := stored.filled.get(EDITS, {}), given)
        note_edits(edits, self._texts, given)
        self._has_started = True
        """False while the event of its start is due, which only `running` asks for."""
        may_get_inputs = known or given.before_kickoff_callbacks or not is_one_run
        self._translation = translation = Translation(given, known if may_get_inputs else None)
        translation.trigger = (
            stored.filled.get(TRIGGER) if stored.filled else known.get(TRIGGER_INPUT)
        )
        translation.has_reviewer = bool(given.reviewer or options.get("reviewer"))
        translation.name_files(options.get("input_files"))
        self._earlier = [task.output for task in done or () if task.output]
        self._replaced: list[Any] = []
        """What the `after_kickoff` callbacks have made of the result."""
        self.inputs: Mapping[str, Any] = known
        """As the `before_kickoff` callbacks have left them."""
        self.execution = Execution(None, crew=given)
        with familiar_errors():
            self.crew = self._plain_crew()

    @property
    def outputs(self) -> list[CoreTaskOutput | None]:
        """For each of `tasks`, which are the project's as the run found them."""
        accepted = self._translation.originals.outputs
        return [*self._earlier, *(accepted.get(task.name or "") for task in self.crew.tasks)]

    @contextlib.contextmanager
    def running(self, inputs: Mapping[str, Any] | None) -> Iterator[None]:
        self._show(self.inputs)  # A resume skips the callbacks.
        # A hook may be redacting the inputs, so until it has run no listener may see them.
        is_hooked = any(hooks_at(x, self._given) for x in (Point.EXECUTION_START, Point.INPUT))
        self._has_started = False
        if not is_hooked or self._is_resumed:
            self._announce_start(None if is_hooked else inputs)
        try:
            self.execution.inputs = inputs
            with self.execution, familiar_errors():
                yield
        except Exception as error:
            self._announce_start(None)
            self._announce(events.CrewKickoffFailedEvent, error=str(error))
            raise
        finally:
            self._given.usage_metrics = UsageMetrics.of(self.crew.usage_metrics)
            self._given.token_usage = self._given.usage_metrics

    def result(self, output: CoreCrewOutput) -> Any:
        if list(self._given.tasks) != self.tasks:
            no_effect("A change of a running crew's tasks", "Use a ConditionalTask, or a Flow.")
        result = (
            self._replaced[-1] if self._replaced else self.execution.finish(self._shown(output))
        )
        total = output.token_usage.total_tokens
        self._announce(events.CrewKickoffCompletedEvent, output=result, total_tokens=total)
        # CrewAI has refused verbose=2 since the release in which results stopped being text.
        is_old = self._given.verbose == 2 and isinstance(result, CrewOutput)
        return TextOutput.of(result) if is_old else result

    def _plain_crew(self) -> CoreCrew:
        given, translation, done = self._given, self._translation, self._done
        if given.stages:
            raise ConfigError("stages= is for crewai_py.Crew. Import Crew from there.")
        self.tasks = list(given.tasks)
        tasks = translation.tasks(self.tasks[len(done or ()) :], done)
        has_person = given.reviewer or given.journal
        before = given.before_kickoff_callbacks if done is None else ()
        delegates = self._delegates_as_crewai()
        listeners = [translation.progress, *bus_listeners(translation)]
        changes = {
            "name": given.name or "",
            "verbose": False,
            "max_rpm": rate_of(given),
            "llm": core_model(given.llm),
            "planning_llm": core_model(given.planning_llm),
            "hooks": [*given.hooks, *core_hooks(translation.originals)],
            "reviewer": given.reviewer if has_person else review_on_stdin,
            "training": training_of(given),
            "step_callback": given_as(given.step_callback, as_step),
            "task_callback": given_as(given.task_callback, translation.publish),
            "before_kickoff_callbacks": [
                *before,
                self._fill_inputs_as_crewai if delegates else self._fill_inputs,
            ],
            "after_kickoff_callbacks": [self._after] if given.after_kickoff_callbacks else [],
            "on_event": [*as_list(given.on_event, "Crew(on_event=)"), *listeners],
        }
        if tasks:
            changes["guardrails"] = with_limit(
                given.guardrails, given.tasks[-1].guardrail_max_retries
            )
        changes |= {"tasks": tasks, "agents": self._agents(tasks), **self._management()}
        if delegates:
            changes |= self._delegation(tasks, changes["agents"], changes["manager_agent"])
        return CoreCrew(**core_keywords(given, CoreCrew, **changes, **sources_of(given, given)))

    def _delegates_as_crewai(self) -> bool:
        given = self._given
        if given._is_native or self._began_natively:  # A stored run goes on as it began.
            return False
        is_managed = given.process == Process.hierarchical
        return is_managed or any(each.allow_delegation for each in members_of(given))

    def _delegation(
        self, tasks: Sequence[CoreTask], listed: list[CoreAgent], manager: CoreAgent | None
    ) -> dict[str, Any]:
        """Hand out CrewAI's tools. A manager does every task, with those of the task's agent."""
        agents = list(dict.fromkeys([*listed, *(task.agent for task in tasks if task.agent)]))
        if self._given.process != Process.hierarchical:
            for agent in (each for each in agents if each.allow_delegation):
                agent.tools = [*agent.tools, *delegation_tools()]
            for task in tasks:
                if task.tools and task.agent and task.agent.allow_delegation:
                    task.tools = [*task.tools, *delegation_tools()]
            return {"max_delegation_depth": 1}
        others = [each.role for each in agents if each is not manager]
        manager = manager or self._translation.manager(self._given.manager_llm, others)
        manager.allow_delegation = True
        manager.role = unused_name(manager.role.strip(), others)
        for task in tasks:
            worker = task.agent if task.agent is not manager else None
            # The manager's calls would not pass the hooks of the agent whose tools they are.
            own = () if worker and worker.hooks else task.tools or (worker or manager).tools
            task.agent, task.tools = (
                manager,
                [*own, *delegation_tools([worker.role] if worker else ())],
            )
        plain = {"process": Process.sequential, "manager_agent": None, "manager_llm": None}
        return {"agents": agents, "max_delegation_depth": 1, **plain}

    def _management(self) -> dict[str, Any]:
        given = self._given
        if given.process == Process.hierarchical:
            agent = given.manager_agent and self._translation.agent(given.manager_agent)
            return {"manager_agent": agent, "manager_llm": core_model(given.manager_llm)}
        if given.manager_agent or given.manager_llm:
            no_effect("A manager without process=Process.hierarchical")
        return {"manager_agent": None, "manager_llm": None}

    def _agents(self, tasks: Sequence[CoreTask]) -> list[CoreAgent]:
        """Work is delegated by role, and projects often make an agent once for each use."""
        listed = [self._translation.agent(each) for each in self._given.agents]
        working = list(dict.fromkeys(task.agent for task in tasks if task.agent))
        managed = self._given.process == Process.hierarchical
        if not managed and not any(each.allow_delegation for each in listed + working):
            return listed
        roles = {each.role.strip() for each in working}
        listed = [each for each in listed if each in working or each.role.strip() not in roles]
        taken: list[str] = []
        for agent in dict.fromkeys(listed + working):
            agent.role = unused_name(agent.role.strip(), taken)
            taken.append(agent.role)
        return listed

    def _fill_inputs(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        self.inputs = inputs = self.execution.resolve(inputs)
        self._announce_start(inputs)
        translation, trigger = self._translation, inputs.get(TRIGGER_INPUT)
        may_differ = self._given.before_kickoff_callbacks or trigger is not translation.trigger
        if may_differ and self._is_one_run:  # The core reads its crew again after this callback.
            translation.start_again(inputs)
            vars(self.crew).update(vars(self._plain_crew()))
        edits = edits_since(self._texts, self._given)
        note_edits(edits, self._texts, self._given)
        self._show(inputs)
        return translation.templates.completed(inputs) | ({EDITS: edits} if edits else {})

    def _fill_inputs_as_crewai(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Its name marks the run in a journal."""
        return self._fill_inputs(inputs)

    def _show(self, inputs: Mapping[str, Any]) -> None:
        originals = self._translation.originals
        for each in (*originals.agents, *originals.tasks.values()):
            if isinstance(each, Extensible):
                show_inputs(each, inputs)

    def _after(self, output: CoreCrewOutput) -> str:
        result = self.execution.finish(self._shown(output))
        for callback in self._given.after_kickoff_callbacks:
            returned = callback(result)
            if inspect.iscoroutine(returned):
                returned = run_blocking(returned)
            if returned is not None:
                result = returned
        self._replaced.append(result)
        return result.raw if isinstance(result, CrewOutput) else output.raw

    def _shown(self, output: CoreCrewOutput) -> CrewOutput:
        tasks = [self._translation.publish(each) for each in output.tasks_output]
        last = next((each for each in reversed(tasks) if each.status == "completed"), None)
        result = CrewOutput.of(output, as_json=bool(last and last.pydantic is None))
        result.tasks_output = [*self._earlier, *tasks]
        result.tool_failures = [record for each in tasks for record in each.tool_failures]
        return result

    def _announce_start(self, inputs: Mapping[str, Any] | None) -> None:
        if not self._has_started:
            self._has_started = True
            self._announce(events.CrewKickoffStartedEvent, inputs=inputs)

    def _announce(self, kind: type[events.BaseEvent], **fields: Any) -> None:
        crew = self._given
        events.crewai_event_bus.emit(crew, kind(crew=crew, crew_name=crew.name, **fields))


async def run_alone(
    task: Any, agent: Any, context: str | None, tools: Any, called: Sequence[Any] = ()
) -> CoreTaskOutput:
    """Run `task`, which is changed, outside any crew. `called` is as in `CrewSettings`."""
    task.agent, task.tools = agent or task.agent, tools or task.tools
    if context:
        earlier = CoreTask("Context")
        earlier.output = CoreTaskOutput(raw=context)
        task.context = [earlier]
    with familiar_errors():
        crew = CrewSettings(tasks=[task], output_mode=0o666)
        crew._called = [task, *called]
        await Kickoff(crew, options={}).crew.kickoff_async()
    return task.output  # type: ignore[no-any-return]


class _StoredRun(NamedTuple):
    inputs: Mapping[str, Any]
    filled: Mapping[str, Any]
    """What its tasks were filled in with, if it came that far."""
    began_natively: bool
    exists: bool


def _stored_run(crew: Any, options: Mapping[str, Any]) -> _StoredRun:
    """The one that a kickoff resumes or forks, if any."""
    journal = options.get("journal") or crew.journal
    run_id, entries = options.get("source") or options.get("run_id"), []
    if isinstance(journal, Journal) and isinstance(run_id, str):
        with contextlib.suppress(CrewError):  # It is new, or the kickoff will say what is wrong.
            entries = journal.entries(run_id)
    inputs = entries[0].data.get("inputs") if entries else None
    began_natively = any(entry.step == _NATIVE_FILL for entry in entries)
    fills = (x.data for x in entries if x.step in (_NATIVE_FILL, _CREWAI_FILL))
    filled = next((each.get("value") for each in fills if each["type"] == "finished"), None)
    if options.get("source") and options.get("inputs"):  # That fork calls the callbacks again.
        filled = None
    return _StoredRun(inputs or {}, filled or {}, began_natively, bool(entries))
