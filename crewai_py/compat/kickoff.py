"""One kickoff of a project's crew: the core's crew that runs, and its result in CrewAI's shape.

The core's declarations are made anew for each kickoff. The project's objects keep what it gave
them, and it may change them between kickoffs. Agents and tasks of `crewai_py` itself may be among
them, so this layer's attributes are read with a default.
"""

from __future__ import annotations

import contextlib
import copy
import datetime
import functools
import inspect
import itertools
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from crewai_py._util.checks import as_list
from crewai_py._util.threads import fork_safe_lock
from crewai_py.agent import Agent as CoreAgent
from crewai_py.compat import events
from crewai_py.compat.bus import bus_listeners
from crewai_py.compat.delegation import MANAGER, delegation_tools, has_step
from crewai_py.compat.files import core_files
from crewai_py.compat.hooks import Execution, Hook, Originals, after_task, core_hooks
from crewai_py.compat.keywords import (
    NATIVE_ONLY,
    Extensible,
    added_fields,
    core_keywords,
    no_effect,
)
from crewai_py.compat.llm import ConfigValueError
from crewai_py.compat.models import core_model, default_model
from crewai_py.compat.outputs import CrewOutput, TaskOutput, TextOutput, UsageMetrics, as_step
from crewai_py.compat.progress import KickoffListener
from crewai_py.compat.storage import training_of
from crewai_py.compat.templates import (
    NO_SYSTEM_MESSAGE,
    Templates,
    prompt_file,
    prompt_keywords,
    show_inputs,
    template_of,
)
from crewai_py.compat.tools import core_mcps, core_tools
from crewai_py.crew import Crew as CoreCrew
from crewai_py.crew import Process
from crewai_py.engine.policies import Guardrail, as_guardrails
from crewai_py.errors import ConfigError, CrewError, LimitExceeded
from crewai_py.journal import Decision, Pending
from crewai_py.outputs import CrewOutput as CoreCrewOutput
from crewai_py.outputs import TaskOutput as CoreTaskOutput
from crewai_py.run.approvals import ask_on_terminal, has_terminal
from crewai_py.run.blocking import run_blocking
from crewai_py.task import Task as CoreTask
from crewai_py.tools import Tool as CoreTool

TRIGGER_INPUT = "crewai_trigger_payload"


_DIVIDER = "\n\n----------\n\n"
MARKDOWN = "Write the answer in Markdown."
_NATIVE_FILL = "/hook:_fill_inputs#1"
"""A step of every run but one that delegates with CrewAI's tools."""


_asking = fork_safe_lock()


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
    _project_hooks: Sequence[Hook] = ()


class Kickoff:
    def __init__(
        self,
        given: Any,
        done: Mapping[CoreTask, str] | None = None,
        inputs: Any = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """`done` has the answers of the crew's first tasks, which are then left out."""
        self._given, self._translation = given, Translation(given)
        self._options = options or {}
        self._translation.has_trigger = isinstance(inputs, Mapping) and bool(
            inputs.get(TRIGGER_INPUT)
        )
        self._translation.name_files(self._options.get("input_files"))
        self._earlier = [task.output for task in done or () if task.output]
        self._replaced: list[Any] = []
        """What the `after_kickoff` callbacks have made of the result."""
        self.inputs: Mapping[str, Any] = {}
        """As the `before_kickoff` callbacks have left them."""
        self.execution = Execution(None, crew=given)
        with familiar_errors():
            self.crew = self._plain_crew(done)

    @property
    def outputs(self) -> list[CoreTaskOutput | None]:
        """For each of the crew's tasks."""
        accepted = self._translation.originals.outputs
        return [*self._earlier, *(accepted.get(task.name or "") for task in self.crew.tasks)]

    @contextlib.contextmanager
    def running(self, inputs: Mapping[str, Any] | None) -> Iterator[None]:
        self._show(inputs if isinstance(inputs, Mapping) else {})  # A resume skips the callbacks.
        self._announce(events.CrewKickoffStartedEvent, inputs=inputs)
        try:
            self.execution.inputs = inputs
            with self.execution, familiar_errors():
                yield
        except Exception as error:
            self._announce(events.CrewKickoffFailedEvent, error=str(error))
            raise
        finally:
            self._given.usage_metrics = UsageMetrics.of(self.crew.usage_metrics)
            self._given.token_usage = self._given.usage_metrics

    def result(self, output: CoreCrewOutput) -> Any:
        result = (
            self._replaced[-1] if self._replaced else self.execution.finish(self._shown(output))
        )
        total = output.token_usage.total_tokens
        self._announce(events.CrewKickoffCompletedEvent, output=result, total_tokens=total)
        # CrewAI has refused verbose=2 since the release in which results stopped being text.
        is_old = self._given.verbose == 2 and isinstance(result, CrewOutput)
        return TextOutput.of(result) if is_old else result

    def _plain_crew(self, done: Mapping[CoreTask, str] | None) -> CoreCrew:
        given, translation = self._given, self._translation
        if given.stages:
            raise ConfigError("stages= is for crewai_py.Crew. Import Crew from there.")
        tasks = translation.tasks(given.tasks[len(done or ()) :], done)
        has_person = given.reviewer or given.journal
        before = given.before_kickoff_callbacks if done is None else ()
        delegates = self._delegates_as_crewai()
        listeners = [translation.progress, *bus_listeners(translation)]
        changes = {
            "verbose": False,
            "llm": core_model(given.llm),
            "planning_llm": core_model(given.planning_llm),
            "hooks": [*given.hooks, *core_hooks(translation.originals)],
            "reviewer": given.reviewer if has_person else review_on_stdin,
            "training": training_of(given),
            "step_callback": _given_as(given.step_callback, as_step),
            "task_callback": _given_as(given.task_callback, translation.publish),
            "before_kickoff_callbacks": [
                *before,
                self._fill_inputs_to_delegate if delegates else self._fill_inputs,
            ],
            "after_kickoff_callbacks": [self._after] if given.after_kickoff_callbacks else [],
            "on_event": [*as_list(given.on_event, "Crew(on_event=)"), *listeners],
        }
        changes |= {"tasks": tasks, "agents": self._agents(tasks), **self._management()}
        if delegates:
            changes |= self._delegation(tasks, changes["agents"], changes["manager_agent"])
        return CoreCrew(**core_keywords(given, CoreCrew, **changes, **_sources_of(given, given)))

    def _delegates_as_crewai(self) -> bool:
        """A stored run goes on in the way in which it began."""
        given, options = self._given, self._options
        agents = members_of(given)
        is_managed = given.process == Process.hierarchical
        if given._is_native or not (is_managed or any(each.allow_delegation for each in agents)):
            return False
        journal = options.get("journal") or given.journal
        return not has_step(journal, options.get("source") or options.get("run_id"), _NATIVE_FILL)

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
        manager = manager or self._translation.manager(self._given.manager_llm)
        manager.allow_delegation = True
        others = [each.role for each in agents if each is not manager]
        manager.role = _unused_name(manager.role.strip(), others)
        for task in tasks:
            worker = task.agent if task.agent is not manager else None
            own = task.tools or (worker or manager).tools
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
            agent.role = _unused_name(agent.role.strip(), taken)
            taken.append(agent.role)
        return listed

    def _fill_inputs(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        self.inputs = inputs = self.execution.resolve(inputs)
        self._show(inputs)
        return self._translation.templates.completed(inputs)

    def _fill_inputs_to_delegate(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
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

    def _announce(self, kind: type[events.BaseEvent], **fields: Any) -> None:
        crew = self._given
        events.crewai_event_bus.emit(crew, kind(crew=crew, crew_name=crew.name or "crew", **fields))


class Translation:
    """Makes the core's agents and tasks from the project's, for one kickoff."""

    def __init__(self, crew: Any = None) -> None:
        self.originals, self.templates = Originals(crew), Templates()
        self.progress = KickoffListener(self.originals)
        self.has_trigger = False
        self._agents: dict[CoreAgent, CoreAgent] = {}
        self._tasks: dict[CoreTask, CoreTask] = {}

    def agent(self, given: CoreAgent) -> CoreAgent:
        if given not in self._agents:
            self._agents[given] = self._new_agent(given)
            self.originals.agents.append(given)
            if self.originals.crew and isinstance(given, Extensible):
                vars(given)["crew"] = self.originals.crew
        return self._agents[given]

    def manager(self, llm: Any) -> CoreAgent:
        given = prompt_file(self.originals.crew).get("hierarchical_manager_agent", {})
        texts = {name: self.templates.verbatim(given.get(name, x)) for name, x in MANAGER.items()}
        return CoreAgent(
            texts["role"],
            texts["goal"],
            texts["backstory"],
            llm=self.model(llm),
            on_max_iter="accept",
        )

    def name_files(self, files: Any) -> None:
        """A task refers to a file as it does to an input."""
        self.templates.defaults |= {name: name for name in files} if isinstance(files, dict) else {}

    def tasks(
        self, given: Sequence[CoreTask], done: Mapping[CoreTask, str] | None = None
    ) -> list[CoreTask]:
        """`done` has the answers of tasks that come before these, and are not to run again."""
        made: list[CoreTask] = []
        for task in given:
            made.append(self._new_task(task, made[-1] if made else None, given, done or {}))
            self._tasks[task] = made[-1]
        return made

    def shown(self, output: CoreTaskOutput) -> TaskOutput:
        """As the project sees it."""
        task = self.originals.tasks.get(output.name)
        shown = TaskOutput.of(output, as_json=getattr(task, "output_json", None) is not None)
        shown.messages = self.progress.messages_of(output.name, output.raw)
        shown.tool_failures = self.originals.failures.records(output.tool_traces, output.name)
        return shown

    def publish(self, output: CoreTaskOutput) -> TaskOutput:
        """Leave it on the project's task, as one object for its callbacks and the result."""
        if output.name not in self.originals.outputs:
            self.originals.outputs[output.name] = self.shown(output)
        shown = self.originals.tasks[output.name].output = self.originals.outputs[output.name]
        if agent := self.originals.agent(output.agent, output.name):
            agent.last_tool_failures = list(shown.tool_failures)
        return shown

    def guardrail(self, rule: Any) -> Any:
        if not callable(rule) or isinstance(rule, Guardrail):
            return rule

        @functools.wraps(rule, updated=())
        def check(output: CoreTaskOutput, *context: Any) -> Any:
            match verdict := rule(self.shown(output), *context):
                case (True, bool() | int() | float() | list() | tuple()):
                    return True  # In CrewAI such a value does not replace the answer.
            return verdict

        return check

    def model(self, given: Any, retries: int = 2) -> Any:
        crew, known = self.originals.crew, self.originals
        model = core_model(given or (crew and crew.llm), retries, known)
        return model or default_model(retries, known)

    def _new_agent(self, given: CoreAgent) -> CoreAgent:
        texts = {n: self.templates.add(getattr(given, n)) for n in ("role", "goal", "backstory")}
        if getattr(given, "inject_date", False):
            today = datetime.datetime.now().strftime(vars(given).get("date_format", "%Y-%m-%d"))
            texts["backstory"] += f"\nCurrent Date: {today}"
        crew = self.originals.crew
        changes = {
            "llm": self.model(given.llm, getattr(given, "max_retry_limit", 0)),
            "tools": [*self._tools(given.tools, given), *_remote_tools(given)],
            "verbose": False,
            "mcps": core_mcps(given.mcps, given),
            "step_callback": _given_as(given.step_callback, as_step),
            **_sources_of(given, crew),
            **prompt_keywords(given, crew, self.templates),
            **NATIVE_ONLY,
            **self._skills(given),
        }
        if not getattr(given, "use_system_prompt", True):
            changes["hooks"] = [*as_list(given.hooks, "Agent(hooks=)"), NO_SYSTEM_MESSAGE]
        if planning := getattr(given, "planning_config", None):
            changes["reasoning"] = True
            changes["max_reasoning_attempts"] = (
                planning.max_attempts or given.max_reasoning_attempts
            )
        return CoreAgent(**core_keywords(given, CoreAgent, **texts, **changes))

    def _skills(self, agent: CoreAgent) -> dict[str, Any]:
        own = () if "skills" in added_fields(agent) else agent.skills
        if not (shared := getattr(self.originals.crew, "skills", None)) and not own:
            return {"skills": ()}
        from crewai_py.compat.skills import core_skills

        folders, told = core_skills(own, shared)
        return {"skills": folders, "instructions": self.templates.verbatim(told) or None}

    def _tools(self, given: Any, agent: CoreAgent | None) -> list[CoreTool]:
        tools = core_tools(given, cache=getattr(agent, "cache", False))
        self.originals.add_tools(tools)
        return tools

    def _new_task(
        self,
        given: CoreTask,
        previous: CoreTask | None,
        crew: Collection[CoreTask],
        done: Mapping[CoreTask, str],
    ) -> CoreTask:
        name = _unused_name(
            given.name or f"Task {len(self._tasks) + len(done) + 1}", self.originals.tasks
        )
        self.originals.tasks[name] = given
        links, earlier = self._context(given, crew, done)
        description = self.templates.add(given.description)
        if self._gets_trigger(given, crew):
            description += self.templates.add(f"\n\nTrigger Payload: {{{TRIGGER_INPUT}}}")
        if earlier:
            description += "\n\nContext:\n" + self.templates.verbatim(_DIVIDER.join(earlier))
        expected = self.templates.add(given.expected_output)
        if vars(given).get("markdown"):
            expected += f"\n{MARKDOWN}"
        rules = as_list(given.guardrails or given.guardrail, "Task(guardrails=)")
        path = given.output_file
        if path and not getattr(given, "create_directory", True):
            _expect_folder(template_of(os.fspath(path)))
        is_inherited = given.tools == getattr(given, "_agents_tools", None)
        own_tools = None if is_inherited else given.tools
        files, urls = core_files(given.input_files)
        self.name_files(given.input_files)
        changes = {
            "name": name,
            "description": description,
            "expected_output": expected,
            "agent": given.agent and self.agent(given.agent),
            "context": links,
            "tools": self._tools(own_tools, given.agent) or None,
            "guardrail": None,
            "guardrails": [*map(self.guardrail, rules), *after_task(self.originals)],
            "condition": self._condition(given, previous, done),
            "callback": self._callback(given.callback),
            "output_file": self.templates.add(path) if isinstance(path, str) else path,
            "input_files": files,
            "images": [*given.images, *urls],
        }
        if given.human_input and not getattr(self.originals.crew, "reviewer", None):
            changes |= _with_endless_reviews(changes["guardrails"], given.guardrail_max_retries)
        return CoreTask(**core_keywords(given, CoreTask, **changes))

    def _gets_trigger(self, task: CoreTask, crew: Collection[CoreTask]) -> bool:
        allowed = getattr(task, "allow_crewai_trigger_context", None)
        is_first = task is next(iter(crew)) and self.originals.crew.process == Process.sequential
        return self.has_trigger and (is_first if allowed is None else allowed)

    def _context(
        self, task: CoreTask, crew: Collection[CoreTask], done: Mapping[CoreTask, str]
    ) -> tuple[list[CoreTask | str] | None, list[str]]:
        """Its links within the run, and the answers of tasks that ran before or in another crew."""
        if task.context is None:
            return None, list(done.values())
        links: list[CoreTask | str] = []
        earlier = []
        for link in task.context:
            if isinstance(link, str):
                links.append(link)
            elif link in self._tasks:
                links.append(self._tasks[link])
            elif link in crew:
                raise ConfigError(
                    f"The context of {task!r} names {link!r}, which runs later. Move it ahead."
                )
            elif answer := done.get(link) or (link.output and link.output.raw):
                earlier.append(answer)
        return links, earlier

    def _condition(
        self, task: CoreTask, previous: CoreTask | None, done: Mapping[CoreTask, str]
    ) -> Any:
        """It gets the output of the task before, whatever its context, and even a skipped one's."""

        def last(seen: CoreTaskOutput | None) -> CoreTaskOutput | None:
            if previous is None:
                return list(done)[-1].output if done else None
            output = previous.output or seen
            return output and self.shown(output)

        return _given_as(task.condition, last)

    def _callback(self, callback: Callable[..., Any] | None) -> Callable[..., Any]:
        if callback == getattr(self.originals.crew, "task_callback", None):
            callback = None  # The crew calls it.

        def publish(output: CoreTaskOutput, *context: Any) -> Any:
            self.originals.outputs.pop(
                output.name, None
            )  # `test`, `train` and `chat` run it again.
            shown = self.publish(output)
            self.progress.task_ends(output)
            result = callback and callback(shown, *context)
            output.raw = shown.raw  # Later tasks see an edit.
            return result

        return functools.wraps(callback)(publish) if callback else publish


def _with_endless_reviews(guardrails: Any, retries: int) -> dict[str, Any]:
    """The task's limit holds for its guardrails, and not for a person."""
    rules = [copy.copy(each) for each in as_guardrails(guardrails, "Task(guardrails=)")]
    for rule in rules:
        rule.max_retries = retries if rule.max_retries is None else rule.max_retries
    return {"guardrails": rules, "guardrail_max_retries": sys.maxsize}


def _expect_folder(path: str) -> None:
    if "{" not in str(folder := Path(path).parent) and not folder.is_dir():
        raise ConfigError(f"The folder {folder} does not exist, and create_directory is False.")


def _remote_tools(agent: CoreAgent) -> list[CoreTool]:
    if not (given := getattr(agent, "a2a", None)):
        return []
    from crewai_py.compat.a2a import remote_tools

    return remote_tools(given)


def _given_as(function: Any, convert: Callable[[Any], Any]) -> Any:
    """`function`, with its first argument converted. The core sees its name and signature."""
    if function is None:
        return None

    @functools.wraps(function, updated=())
    def call(value: Any, *context: Any) -> Any:
        return function(convert(value), *context)

    return call


def _sources_of(given: Any, crew: Any) -> dict[str, Any]:
    """The `memory` and `knowledge` of an agent or a crew. Neither package loads unless used."""
    embedder = getattr(given, "embedder", None) or getattr(crew, "embedder", None)
    agents = members_of(crew) if given is crew else [given]
    llms = [each.llm or (crew and crew.llm) for each in agents]
    memory, knowledge = None, []
    if given.memory:
        from crewai_py.compat.crew_memory import core_memory

        memory = core_memory(given, embedder, llms)
    if given.knowledge or getattr(given, "knowledge_sources", None):
        from crewai_py.compat.knowledge import core_knowledge

        knowledge = core_knowledge(given, embedder, llms, agents)
    return {"memory": memory, "knowledge": knowledge}


def members_of(crew: Any) -> list[Any]:
    return [*crew.agents, *(task.agent for task in crew.tasks if task.agent)]


def _unused_name(name: str, taken: Collection[str]) -> str:
    numbered = (f"{name} ({number})" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


def review_on_stdin(pending: Pending) -> Decision:
    """`human_input=True` as in CrewAI: on standard input, where Enter accepts."""
    if pending.kind != "review":  # Only a tool of crewai_py's own asks. Enter must not allow it.
        return ask_on_terminal(pending) if has_terminal() else Decision(False, by="nobody")
    # A model's text must not be able to redraw the terminal.
    answer = "".join(c if c.isprintable() or c in "\n\t" else "?" for c in pending.text)
    with _asking:
        try:
            said = input(
                f"{pending.agent} answers:\n{answer}\nPress Enter, or say what to change: "
            )
        except EOFError:
            raise ConfigError(
                "An answer needs a person's review, and standard input has ended. "
                "Run it on a terminal, or pass the crew a reviewer= or a journal=."
            ) from None
    return Decision(not said.strip(), by="terminal", feedback=said.strip())


@contextlib.contextmanager
def familiar_errors() -> Iterator[None]:
    """Our errors, as also the built-in ones that a CrewAI project catches."""
    try:
        yield
    except CrewError as error:
        is_late = getattr(error, "limit", "") == "max_execution_time"
        if not is_late and type(error) is not ConfigError:
            raise
        # Doubled braces are no escape here, as they are none in CrewAI.
        text = re.sub(r"write \{\{([\w-]+)\}\}", r"write { \1 }", error.args[0])
        familiar = (ExecutionTimeout if is_late else ConfigValueError)(text, *error.args[1:])
        vars(familiar).update(vars(error))
        raise familiar.with_traceback(error.__traceback__) from error.__cause__


class ExecutionTimeout(LimitExceeded, TimeoutError):
    pass
