"""Makes the core's agents and tasks from a project's, anew for each kickoff.

The project's objects keep what it gave them, and it may change them between kickoffs. Agents and
tasks of `crewai_py` itself may be among them, so this layer's attributes are read with a default.
"""

from __future__ import annotations

import copy
import datetime
import functools
import itertools
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from crewai_py._util.checks import as_list
from crewai_py.agent import Agent as CoreAgent
from crewai_py.compat.defaults import context_of, rate_of
from crewai_py.compat.delegation import MANAGER
from crewai_py.compat.edits import with_later_edits
from crewai_py.compat.files import core_files
from crewai_py.compat.hooks import CONTEXT_DIVIDER, Originals, after_task
from crewai_py.compat.keywords import (
    NATIVE_ONLY,
    Extensible,
    added_fields,
    core_keywords,
    no_effect,
)
from crewai_py.compat.mcp_servers import core_mcps
from crewai_py.compat.models import chosen_model, core_model, default_model
from crewai_py.compat.outputs import TaskOutput, as_step
from crewai_py.compat.overrides import around_agent, around_task, as_usual
from crewai_py.compat.progress import KickoffListener
from crewai_py.compat.templates import (
    NO_SYSTEM_MESSAGE,
    Templates,
    prompt_file,
    prompt_keywords,
    template_of,
)
from crewai_py.compat.tools import core_tools
from crewai_py.crew import Process
from crewai_py.engine.policies import Guardrail, as_guardrails
from crewai_py.errors import ConfigError
from crewai_py.outputs import TaskOutput as CoreTaskOutput
from crewai_py.task import Task as CoreTask
from crewai_py.tools import Tool as CoreTool

TRIGGER_INPUT = "crewai_trigger_payload"
TRIGGER = "_trigger"
"""An input of ours with the payload's text, by which a resume knows that a task has it."""
MARKDOWN = "Write the answer in Markdown."
NO_DESCRIPTION = "Give the expected output."


class Translation:
    """Makes the core's agents and tasks from the project's, for one kickoff."""

    def __init__(self, crew: Any, inputs: Mapping[str, Any] | None) -> None:
        """`inputs` are as for `Templates`."""
        self.originals, self.templates = Originals(crew), Templates(inputs)
        self.progress = KickoffListener(self.originals)
        self.trigger: Any = None
        """The payload of what has set off the kickoff."""
        self.has_reviewer = False
        self._called = getattr(crew, "_called", ())
        self._agents: dict[CoreAgent, CoreAgent] = {}
        self._tasks: dict[CoreTask, CoreTask] = {}
        self._remote: dict[CoreAgent, list[CoreTool]] = {}

    def start_again(self, inputs: Mapping[str, Any]) -> None:
        """Forget what was made, since a callback may have edited the project's objects."""
        self.trigger = inputs.get(TRIGGER_INPUT)
        originals = self.originals
        self._remote.clear()
        for made in (self._agents, self._tasks, originals.agents, originals.tasks, originals.tools):
            made.clear()
        self.templates.names.clear()
        if inputs:
            self.templates.inputs = inputs

    def agent(self, given: CoreAgent) -> CoreAgent:
        if given not in self._agents:
            self._agents[given] = self._new_agent(given)
            if given not in self._called:
                self._agents[given]._around = around_agent(given, self)
            self.originals.agents.append(given)
            if self.originals.crew and not self._called and isinstance(given, Extensible):
                vars(given)["crew"] = self.originals.crew
        return self._agents[given]

    def manager(self, llm: Any, taken_roles: Collection[str]) -> CoreAgent:
        """For a `manager_llm`. Hooks and events are given an `Agent` like it."""
        crew = self.originals.crew
        given = prompt_file(crew).get("hierarchical_manager_agent", {})
        texts = {name: given.get(name, text) for name, text in MANAGER.items()}
        texts["role"] = unused_name(texts["role"].strip(), taken_roles)
        self.originals.agents.append(crew._agent_class(**texts, llm=llm, allow_delegation=True))
        role, goal, backstory = map(self.templates.verbatim, texts.values())
        return CoreAgent(role, goal, backstory, llm=self.model(llm), on_max_iter="accept")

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
            if task not in self._called:
                made[-1]._around = around_task(task, self)
            if made[-1]._around and (agent := made[-1].agent):  # It may never need its model.
                agent._around = agent._around or as_usual
            made[-1]._around = with_later_edits(task, made[-1]._around)
        return made

    def shown(self, output: CoreTaskOutput) -> TaskOutput:
        """As the project sees it."""
        task = self.originals.tasks.get(output.name)
        shown = TaskOutput.of(output, as_json=getattr(task, "output_json", None) is not None)
        shown.name = (task.name or output.description) if task else output.name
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
        model = core_model(chosen_model(given, crew and crew.llm), retries, known)
        return model or default_model(retries, known)

    def _new_agent(self, given: CoreAgent) -> CoreAgent:
        texts = {n: self.templates.add(getattr(given, n)) for n in ("role", "goal", "backstory")}
        texts["backstory"] += _date_line(given)
        crew = self.originals.crew
        changes = {
            "llm": self.model(given.llm, getattr(given, "max_retry_limit", 0)),
            "tools": [*self._tools(given.tools, given), *self._remote_tools(given)],
            "verbose": False,
            "max_rpm": rate_of(given),
            "mcps": core_mcps(given.mcps, given),
            "step_callback": given_as(given.step_callback, as_step),
            **sources_of(given, crew),
            **prompt_keywords(given, crew, self.templates),
            **NATIVE_ONLY,
            **self._skills(given),
        }
        if not getattr(given, "use_system_prompt", True):
            changes["hooks"] = [*as_list(given.hooks, "Agent(hooks=)"), NO_SYSTEM_MESSAGE]
        if planning := getattr(given, "planning_config", None):
            attempts = planning.max_attempts or given.max_reasoning_attempts
            changes |= {"reasoning": True, "max_reasoning_attempts": attempts}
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

    def _remote_tools(self, agent: CoreAgent | None) -> list[CoreTool]:
        if not (agent and (given := getattr(agent, "a2a", None))):
            return []
        from crewai_py.compat.a2a import remote_tools

        if agent not in self._remote:
            self._remote[agent] = remote_tools(given)
        return self._remote[agent]

    def _new_task(
        self,
        given: CoreTask,
        previous: CoreTask | None,
        crew: Collection[CoreTask],
        done: Mapping[CoreTask, str],
    ) -> CoreTask:
        name = unused_name(
            given.name or f"Task {len(self._tasks) + len(done) + 1}", self.originals.tasks
        )
        self.originals.tasks[name] = given
        links, earlier = self._context(given, crew, done)
        description = self.templates.add(
            given.description if given.description.strip() else NO_DESCRIPTION
        )
        if self.trigger and self._takes_trigger(given):
            self.templates.defaults[TRIGGER] = str(self.trigger)
            description += self.templates.add(f"\n\nTrigger Payload: {{{TRIGGER}}}")
        if earlier:
            description += "\n\nContext:\n" + self.templates.verbatim(CONTEXT_DIVIDER.join(earlier))
        expected = self.templates.add(given.expected_output)
        if vars(given).get("markdown"):
            expected += f"\n{MARKDOWN}"
        rules = as_list(given.guardrails or given.guardrail, "Task(guardrails=)")
        path = given.output_file
        if path and not getattr(given, "create_directory", True):
            _expect_folder(template_of(os.fspath(path)))
        is_inherited = given.tools == getattr(given, "_agents_tools", None)
        tools = self._tools(None if is_inherited else given.tools, given.agent)
        files, urls = core_files(given.input_files)
        self.name_files(given.input_files)
        changes = {
            "name": name,
            "description": description,
            "expected_output": expected,
            "agent": given.agent and self.agent(given.agent),
            "context": links,
            "tools": [*tools, *self._remote_tools(given.agent)] if tools else None,
            "guardrail": None,
            "guardrails": [*map(self.guardrail, rules), *after_task(self.originals)],
            "condition": self._condition(given, previous, done),
            "callback": self._callback(given.callback),
            "output_file": self.templates.add(path) if isinstance(path, str) else path,
            "input_files": files,
            "images": [*given.images, *urls],
        }
        if given.human_input and not self.has_reviewer:
            # The task's limit holds for guardrails, and not for a person.
            changes["guardrails"] = with_limit(changes["guardrails"], given.guardrail_max_retries)
            changes["guardrail_max_retries"] = sys.maxsize
        return CoreTask(**core_keywords(given, CoreTask, **changes))

    def _takes_trigger(self, task: CoreTask) -> bool:
        allowed, crew = getattr(task, "allow_crewai_trigger_context", None), self.originals.crew
        is_first = task is crew.tasks[0] and crew.process == Process.sequential
        return is_first if allowed is None else bool(allowed)

    def _context(
        self, task: CoreTask, crew: Collection[CoreTask], done: Mapping[CoreTask, str]
    ) -> tuple[list[CoreTask | str] | None, list[str]]:
        """Its links within the run, and the answers of tasks that ran before or in another crew."""
        if (context := context_of(task)) is None:
            return None, list(done.values())
        links: list[CoreTask | str] = []
        earlier = []
        for link in context:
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

        return given_as(task.condition, last)

    def _callback(self, callback: Callable[..., Any] | None) -> Callable[..., Any]:
        if callback == getattr(self.originals.crew, "task_callback", None):
            callback = None  # The crew calls it.

        def publish(output: CoreTaskOutput, *context: Any) -> Any:
            # `test`, `train` and `chat` run it again.
            self.originals.outputs.pop(output.name, None)
            shown = self.publish(output)
            self.progress.task_ends(output)
            result = callback and callback(shown, *context)
            output.raw = shown.raw  # Later tasks see an edit.
            return result

        return functools.wraps(callback)(publish) if callback else publish


def _date_line(agent: CoreAgent) -> str:
    if not getattr(agent, "inject_date", False):
        return ""
    pattern = vars(agent).get("date_format", "%Y-%m-%d")
    if (today := datetime.datetime.now().strftime(pattern)) == pattern:
        no_effect(f"inject_date with date_format={pattern!r}", 'Write it like "%Y-%m-%d".')
        return ""
    return f"\nCurrent Date: {today}"


def with_limit(guardrails: Any, retries: int) -> list[Guardrail]:
    rules = [copy.copy(each) for each in as_guardrails(guardrails, "guardrails=")]
    for rule in rules:
        rule.max_retries = retries if rule.max_retries is None else rule.max_retries
    return rules


def _expect_folder(path: str) -> None:
    if "{" not in str(folder := Path(path).parent) and not folder.is_dir():
        raise ConfigError(f"The folder {folder} does not exist, and create_directory is False.")


def given_as(function: Any, convert: Callable[[Any], Any]) -> Any:
    """`function`, with its first argument converted. The core sees its name and signature."""
    if function is None:
        return None

    @functools.wraps(function, updated=())
    def call(value: Any, *context: Any) -> Any:
        return function(convert(value), *context)

    return call


def sources_of(given: Any, crew: Any) -> dict[str, Any]:
    """The `memory` and `knowledge` of an agent or a crew. Neither package loads unless used."""
    embedder = getattr(given, "embedder", None) or getattr(crew, "embedder", None)
    agents = members_of(crew) if given is crew else [given]
    llms = [chosen_model(each.llm, crew and crew.llm) for each in agents]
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


def unused_name(name: str, taken: Collection[str]) -> str:
    numbered = (f"{name} ({number})" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)
