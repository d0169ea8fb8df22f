"""Turns declarations into the specs that the engine runs.

It finds every mistake that needs neither inputs nor a model. A spec is kept until something that it
was made from changes. One that depends on the outside, as on the environment's default model or a
training file, is made anew for each run.

`Agent` and `Crew` call this module, so it cannot name their classes. It reads their keywords.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

from crewai_py._util.checks import expect_flag, suggestion
from crewai_py._util.frozen import changed
from crewai_py._util.json import Json
from crewai_py.engine.policies import DEFAULT_HISTORY, Opaque, as_guardrails
from crewai_py.engine.prompts import DEFAULT_PROMPTS
from crewai_py.engine.spec import (
    DELEGATE,
    AgentKey,
    AgentSpec,
    CrewSpec,
    Group,
    JudgedGuardrail,
    TaskSpec,
    Templates,
)
from crewai_py.errors import ConfigError
from crewai_py.llm.adapters import as_llm
from crewai_py.llm.base import BaseLLM
from crewai_py.llm.messages import Reply, Request, named_sources
from crewai_py.run.start import RunSettings, as_listeners
from crewai_py.schema import Shape
from crewai_py.tools.base import as_tools, loose_name

S = TypeVar("S")

DEFAULT_WORKERS = 8


class Declaration(Opaque):
    """A dataclass that checks its own keywords: when it is made, and after any change."""

    _kind = ""
    """For one that can be kicked off, "agent" or "crew"."""
    _checked: _Snapshot | None = None
    _compiled: _Sources | None = None
    _around: Any = None

    def __post_init__(self) -> None:
        self._revalidate()

    def _validate(self) -> None:
        """Raise `ConfigError` for a bad keyword, and put the others in their usual form."""

    def _check_flags(self) -> None:
        for name, default in _flags(cast(type, type(self))).items():
            if (value := getattr(self, name)) is None:  # As if left out, which `config=` promises.
                setattr(self, name, default)
            elif type(value) is not bool:
                expect_flag(value, f"{type(self).__name__}({name}=)")

    def _revalidate(self) -> _Snapshot:
        """Attributes may have been set, or their lists edited. If not, the snapshot is the last."""
        checked = self._checked
        if checked is None or not checked.is_true_of(self):
            self._check_flags()
            self._validate()
            checked = self._checked = _Snapshot(self)
        return checked


def compile_crew(crew: Any) -> CrewSpec:
    return _kept_spec(crew) or _new_spec(crew, _Compiler.crew)


def compile_agent(agent: Any, output_type: Any, guardrails: Any, limits: Any) -> CrewSpec:
    """A crew of one agent, whose one task is to answer the input `message`."""
    spec = _kept_spec(agent) or _new_spec(agent, _Compiler.lone_agent)
    shape = None if output_type is None else Shape(output_type)
    rules = [
        (each, as_llm(each.llm, "Guardrail(llm=)"))
        for each in as_guardrails(guardrails, "Task(guardrails=)")
    ]
    settings = changed(spec.settings, limits=limits)
    task = changed(spec.tasks[0], shape=shape, guardrails=rules)
    return changed(spec, tasks=[task], settings=settings)


def _kept_spec(keeper: Declaration) -> CrewSpec | None:
    sources = keeper._compiled
    return sources.spec if sources and sources.are_unchanged(keeper) else None


def _new_spec(keeper: Declaration, make: Callable[[_Compiler, Any], CrewSpec]) -> CrewSpec:
    sources = _Sources(keeper)
    crew = sources.keywords_of(keeper) if keeper._kind == "crew" else {}
    sources.spec = make(_Compiler(crew, sources), keeper)
    keeper._compiled = None if sources.includes_the_outside else sources
    return sources.spec


class _NeverCopied:
    """A pickle or a deep copy of a declaration has None in its place, and works it out anew."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class _Snapshot(_NeverCopied):
    """The keywords of a declaration, as they were when it was checked."""

    def __init__(self, declaration: Any) -> None:
        names, self._read = _keywords(declaration.__class__)
        self._values = self._read(declaration)
        self.keywords = dict(zip(names, self._values, strict=True))
        """With a tuple in place of each list, since users edit theirs."""
        self._lists = []
        for name, value in self.keywords.items():
            if type(value) is list:
                self.keywords[name] = items = tuple(value)
                self._lists.append((value, items))

    def is_true_of(self, declaration: Any) -> bool:
        """The very objects count: 25.0 equals 25 and is no count, and an equal model is another."""
        if not all(map(operator.is_, self._read(declaration), self._values)):
            return False
        for now, before in self._lists:
            if len(now) != len(before) or (before and not all(map(operator.is_, now, before))):
                return False
        return True


class _Sources(_NeverCopied):
    """All that a spec was made from. The crew or agent that keeps it is known only weakly."""

    spec: CrewSpec

    def __init__(self, keeper: Declaration) -> None:
        self.includes_the_outside = False
        self._keeper, self._own = weakref.ref(keeper), keeper._revalidate()
        self._declarations: list[tuple[Declaration, _Snapshot]] = []
        self._attributes: list[tuple[object, str, object]] = []

    def keywords_of(self, declaration: Any) -> Json:
        snapshot = declaration._revalidate()
        if declaration is not self._keeper():
            self._declarations.append((declaration, snapshot))
        return {**snapshot.keywords, "around": declaration._around}

    def watch(self, owner: object, *names: str) -> None:
        """For the attributes of an object that is no declaration."""
        self._attributes += [(owner, name, getattr(owner, name, None)) for name in names]

    def are_unchanged(self, keeper: Declaration) -> bool:
        if keeper is not self._keeper() or keeper._revalidate() is not self._own:
            return False
        for declaration, snapshot in self._declarations:
            if declaration._revalidate() is not snapshot:
                return False
        return all(getattr(owner, name, None) is was for owner, name, was in self._attributes)


class _Compiler:
    def __init__(self, crew: Json, sources: _Sources) -> None:
        """`crew` has the crew's keywords, and is empty for an agent on its own."""
        self._crew, self._sources = crew, sources
        self._agents: dict[AgentKey, AgentSpec] = {}
        self._keys: dict[object, AgentKey] = {}
        """By declaration."""
        self._advice: Mapping[str, Sequence[str]] = {}
        if path := crew.get("training"):
            from crewai_py.engine.advice import read_advice

            self._advice, sources.includes_the_outside = read_advice(path), True

    def crew(self, declared: Any) -> CrewSpec:
        crew = self._crew
        if stages := [self._sources.keywords_of(stage) for stage in crew["stages"]]:
            declared._validate_process()  # A stage's own list may have been edited.
        listed = [task for stage in stages for task in stage["tasks"]] or crew["tasks"]
        for task in listed:
            task._revalidate()
        schedule = _Schedule(listed, stages)

        named = [*crew["agents"], *(task.agent for task in listed if task.agent)]
        coworkers = [each for each in dict.fromkeys(named) if each is not crew["manager_agent"]]
        for each in coworkers:
            self._add_agent(each)
        manager = self._add_manager()
        assigned = [self._agent_of(*each, coworkers, manager) for each in enumerate(listed)]
        planner = self._add_planner(manager or assigned[0]) if crew["planning"] else None
        reviewing_crews = self._add_evaluators([*listed, *self._keys])

        guardrails = self._guardrails(crew["guardrails"])
        tasks = self._tasks(schedule, assigned, guardrails)
        for task in tasks:
            for key in [task.agent] if task.agent else coworkers:
                self._check_tools(task, self._agents[key])

        default_workers = 0 if stages else DEFAULT_WORKERS
        settled = {
            "declared": weakref.proxy(declared),
            "settings": self._settings(len(tasks)),
            "coworkers": coworkers,
            "manager": manager,
            "planner": planner,
            "reviewing_crews": reviewing_crews,
            "prompts": crew["prompts"] or DEFAULT_PROMPTS,
            "guardrails": guardrails,
            "max_workers": default_workers if crew["max_workers"] is None else crew["max_workers"],
        }
        return self._finished(tasks, schedule.groups, crew | settled)

    def lone_agent(self, agent: Any) -> CrewSpec:
        task = TaskSpec(name="Task 1", description="{message}", agent="agent")
        self._crew["llm"] = agent.llm  # For those that it hands off to.
        self._check_tools(task, self._add_agent(agent, "agent"))
        keywords = {
            "coworkers": ["agent"],
            "settings": RunSettings(name=agent.role.strip()),
            "reviewing_crews": self._add_evaluators([*self._keys]),
        }
        return self._finished([task], [Group([[0]])], keywords)

    def _settings(self, task_count: int) -> RunSettings:
        crew = self._crew
        return RunSettings(
            name=crew["name"],
            limits=crew["limits"],
            rate_limit=crew["max_rpm"],
            verbose=crew["verbose"],
            logger=crew["logger"],
            on_event=as_listeners(crew["on_event"], "Crew"),
            on_progress=crew["on_progress"],
            task_count=task_count,
        )

    def _finished(self, tasks: list[TaskSpec], groups: list[Group], keywords: Json) -> CrewSpec:
        templates = Templates(tasks, self._agents.values())
        for key, agent in self._agents.items():
            texts = agent.role, agent.goal, agent.backstory, agent.system_prompt
            if "{" not in f"{texts}{agent.instructions_text}":
                self._agents[key] = agent.filled({})  # Once, for every run.
        parts = {"tasks": tasks, "groups": groups, "agents": self._agents, "templates": templates}
        has_handoffs = any(agent.handoffs for agent in self._agents.values())
        return _spec(CrewSpec, keywords | parts | {"has_handoffs": has_handoffs})

    # Agents

    def _add_agent(self, agent: Any, key: AgentKey = None) -> AgentSpec:
        """With all that it can hand off to, who may hand back."""
        if agent not in self._keys:
            key = self._keys[agent] = key or agent
            own = self._sources.keywords_of(agent)
            targets, own["handoffs"] = own["handoffs"], []
            self._add_spec(key, own, agent._remote)
            for target in targets:
                spec = self._add_agent(target)
                self._check_tools(TaskSpec(name="", description=spec.role, agent=spec.key), spec)
                own["handoffs"].append(spec.key)
        return self._agents[self._keys[agent]]

    def _add_spec(self, key: AgentKey, own: Json, remote: object = None) -> AgentKey:
        """`own` has an agent's keywords, or only a few for one that the crew makes itself."""
        crew, role = self._crew, own["role"]
        memory = crew.get("memory") if own.get("memory") is None else own["memory"]
        knowledge = [*own.get("knowledge", ()), *crew.get("knowledge", ())]
        advice = (x for name, texts in self._advice.items() for x in texts if _is_role(name, role))
        history = own.get("history") or DEFAULT_HISTORY
        if paths := own.pop("skills", ()):
            from crewai_py.tools.skills import Skills

            skills, self._sources.includes_the_outside = Skills(paths), True
            own |= {"skills": skills.catalog, "extra_tools": skills.tools}
        own |= {
            "key": key,
            "instructions": own.get("instructions") or "",
            "history": history,
            "summary_llm": self._watched_model(history.llm, "HistoryPolicy(llm=)"),
            "declared_role": role,
            "goal": own.get("goal") or "",
            "backstory": own.get("backstory") or "",
            "llm": self._model(crew.get("llm") if own["llm"] is None else own["llm"], role, remote),
            "prompts": own.get("prompts") or crew.get("prompts") or DEFAULT_PROMPTS,
            "hooks": [*crew.get("hooks", ()), *own.get("hooks", ())],
            "step_callback": own.get("step_callback") or crew.get("step_callback"),
            "memory": memory or None,
            "knowledge": list(dict.fromkeys(knowledge)),
            "remote": remote,
            "advice": "\n".join(f"- {each}" for each in advice),
        }
        self._agents[key] = _spec(AgentSpec, own)
        return key

    def _add_manager(self) -> AgentKey | None:
        crew = self._crew
        if crew["manager_agent"]:
            return self._add_agent(crew["manager_agent"]).key
        if crew["manager_llm"] is None:
            return None
        system = (crew["prompts"] or DEFAULT_PROMPTS).manager
        own = {"role": "Manager", "llm": crew["manager_llm"], "system_prompt": system}
        return self._add_spec("manager", own)

    def _add_planner(self, lead: AgentKey) -> AgentKey:
        like = self._agents[lead]
        llm = self._crew["planning_llm"] or like.llm
        own = {"role": "Planner", "llm": llm, "prompts": like.prompts}
        return self._add_spec("planner", own)

    def _add_evaluators(self, tasks_and_agents: Sequence[Any]) -> list[CrewSpec]:
        """Returns the evaluators that are crews, and so run by themselves."""
        crews = []
        for evaluator in dict.fromkeys(x.loop.evaluator for x in tasks_and_agents if x and x.loop):
            kind = evaluator._kind if isinstance(evaluator, Declaration) else ""
            if kind == "agent":
                self._add_agent(evaluator)
            elif kind == "crew":
                crews.append(compile_crew(evaluator))
                self._sources.includes_the_outside = True
                if not crews[-1].templates.mentions("answer"):
                    raise ConfigError(
                        "The crew given as AgenticLoop(evaluator=) would never see the answer. "
                        "Put {answer} in the description of one of its tasks."
                    )
        return crews

    def _agent_of(
        self, index: int, task: Any, coworkers: Sequence[AgentKey], manager: AgentKey | None
    ) -> AgentKey | None:
        if task.agent:
            return self._add_agent(task.agent).key
        if not coworkers:
            fix = "Give it agent=, or give the crew agents=."
            raise ConfigError(f"{task!r} has no agent assigned. {fix}")
        listed: Sequence[AgentKey] = self._crew["agents"] or coworkers
        return None if manager else listed[min(index, len(listed) - 1)]

    def _model(self, given: Any, role: str, remote: object) -> BaseLLM:
        if model := self._watched_model(given, "Agent(llm=)"):
            return model
        from crewai_py.llm.default import default_llm

        self._sources.includes_the_outside = True
        return default_llm() or _NoModel(role.strip(), is_remote=bool(remote))

    def _watched_model(self, given: Any, where: str) -> BaseLLM | None:
        if isinstance(given, str):  # A name gets its address and its key from the environment.
            self._sources.includes_the_outside = True
        elif given is not None:
            self._sources.watch(given, "model", "native_tools", "context_window", "price")
        return as_llm(given, where)

    # Tasks

    def _tasks(
        self,
        schedule: _Schedule,
        agents: Sequence[AgentKey | None],
        final_guardrails: list[JudgedGuardrail],
    ) -> list[TaskSpec]:
        last = len(schedule.tasks) - 1
        firm = schedule.required() if self._crew["fail_fast"] else set()
        last_sure = max((i for i in firm if not schedule.tasks[i].condition), default=0)
        # The last task is among those held back, so that answers are published in declared order.
        has_stand_ins = bool(final_guardrails) and last_sure < last
        tasks = []
        for index, task in enumerate(schedule.tasks):
            own = self._sources.keywords_of(task)
            # A dict may be edited in place, which no snapshot sees.
            self._sources.includes_the_outside |= isinstance(task.input_files, Mapping)
            guardrails = self._guardrails([own["guardrail"], *own["guardrails"]])
            own |= {
                "declared": task,
                "name": schedule.names[index],
                "expected_output": own["expected_output"] or "",
                "agent": agents[index],
                "links": schedule.links[index],
                "shape": task._shape(),
                "guardrails": guardrails + final_guardrails if index == last else guardrails,
                "image_sources": own.pop("images"),
                "file_sources": named_sources(own.pop("input_files"), "Task(input_files=)"),
                "output_template": own.pop("output_file"),
                "is_firm": index in firm,
                "may_stand_in": has_stand_ins and index >= last_sure,
            }
            tasks.append(_spec(TaskSpec, own))
        return tasks

    def _guardrails(self, rules: Sequence[Any]) -> list[JudgedGuardrail]:
        guardrails = as_guardrails([rule for rule in rules if rule is not None], "guardrails=")
        for each in guardrails:
            self._sources.watch(each, "llm")
        return [(each, self._watched_model(each.llm, "Guardrail(llm=)")) for each in guardrails]

    def _check_tools(self, task: TaskSpec, agent: AgentSpec) -> None:
        tools, where = task.tools_of(agent), repr(task.declared or task.description)
        if tools and agent.remote and task.agent == agent.key:
            raise ConfigError(f"{where} has tools, which its remote agent cannot use. Drop them.")
        tools = [*tools, *agent.extra_tools]
        for tool in tools:
            self._sources.watch(tool, "name")
        as_tools(tools, where)  # One may have been renamed since it was declared.
        names = [tool.spec.name for tool in tools]  # Making a spec checks the signature.
        if agent.allow_delegation and DELEGATE in names:
            raise ConfigError(
                f"With allow_delegation, the tool name {DELEGATE!r} is taken. Rename it."
            )
        has_tools = tools or agent.allow_delegation or agent.handoffs
        if agent.tool_mode == "native" and has_tools and not agent.llm.native_tools:
            raise ConfigError(
                f"The agent {agent.role.strip()!r} has tool_mode='native', but the model "
                f"{agent.llm.model} has no native tool calling. Use tool_mode='auto' or 'react'."
            )


class _Schedule:
    """Orders a crew's tasks into waves. Every process runs on the one schedule that this makes."""

    def __init__(self, tasks: Sequence[Any], stages: Sequence[Json]) -> None:
        if not tasks:
            raise ConfigError("The crew has nothing to do. Give it tasks=[Task(...)].")
        self.tasks = tasks
        self.names: list[str] = [task.name or f"Task {n}" for n, task in enumerate(tasks, 1)]
        self._index = self._indexed()
        self.links = [self._links_of(index) for index in range(len(tasks))]
        """For each task, the tasks that its `context` names; None if it names none."""
        self._refuse_cycles()
        self.groups = [
            Group(
                self._waves([self._index[t] for t in each["tasks"]]), each["name"], each["optional"]
            )
            for each in stages
        ] or [Group(self._waves(members)) for members in self._async_runs()]

    def required(self) -> set[int]:
        """The tasks that are in no optional stage."""
        waves = (wave for group in self.groups if not group.is_optional for wave in group.waves)
        return {index for wave in waves for index in wave}

    def _indexed(self) -> dict[object, int]:
        index: dict[object, int] = {}
        for position, (task, name) in enumerate(zip(self.tasks, self.names, strict=True)):
            if task in index:
                raise ConfigError(
                    f"{task!r} is in the crew twice. To repeat it, make a second Task."
                )
            if name in index:
                raise ConfigError(
                    f"Two tasks are named {name!r}. Results are kept by name, so give one of them "
                    "another name=."
                )
            index[task] = index[name] = position
        return index

    def _links_of(self, index: int) -> list[int] | None:
        context = self.tasks[index].context
        for link in context or ():
            if link not in self._index:
                fix = suggestion(link, self.names) if isinstance(link, str) else "Add it to tasks=."
                raise ConfigError(
                    f"The context of {self.names[index]!r} names {link!r}, which is not a task "
                    f"of this crew. {fix}"
                )
        return None if context is None else list(dict.fromkeys(self._index[t] for t in context))

    def _refuse_cycles(self) -> None:
        if all(link < index for index, links in enumerate(self.links) for link in links or ()):
            return
        import graphlib

        try:
            graphlib.TopologicalSorter(
                {i: each or () for i, each in enumerate(self.links)}
            ).prepare()
        except graphlib.CycleError as error:
            cycle = " -> ".join(self.names[index] for index in error.args[1])
            raise ConfigError(
                f"These tasks wait for each other: {cycle}. Take one link out of their context=."
            ) from None

    def _async_runs(self) -> list[list[int]]:
        runs: list[list[int]] = []
        for index, task in enumerate(self.tasks):
            if index and task.async_execution and self.tasks[index - 1].async_execution:
                runs[-1].append(index)
            else:
                runs.append([index])
        return runs

    def _waves(self, members: list[int]) -> list[list[int]]:
        """Each task joins the first wave after all that it names."""
        first, last = members[0], members[-1]
        needs = {index: [n for n in self.links[index] or () if n >= first] for index in members}
        for index, links in needs.items():
            if late := [self.names[link] for link in links if link > last]:
                raise ConfigError(
                    f"The context of {self.names[index]!r} names {late[0]!r}, which runs later. "
                    "Move that task ahead of it."
                )
        if not any(needs.values()):
            return [members]
        import graphlib

        order = graphlib.TopologicalSorter(needs)
        order.prepare()
        waves = []
        while ready := sorted(order.get_ready()):
            waves.append(ready)
            order.done(*ready)
        return waves


class _NoModel(BaseLLM):
    """Stands in until `check`, since a replay needs no model."""

    native_tools = True

    def __init__(self, role: str, *, is_remote: bool) -> None:
        self._role, self._is_remote = role, is_remote

    async def complete(self, request: Request) -> Reply:
        raise self._error()

    def check(self) -> None:
        raise self._error()

    def _error(self) -> ConfigError:
        if self._is_remote:
            return ConfigError(
                f"The remote agent {self._role!r} only does tasks. To manage, plan or judge in "
                "its place, the crew needs a model: Crew(llm=) or Guardrail(llm=)."
            )
        return ConfigError(
            f'The agent {self._role!r} has no model. Give it one, as in llm="ollama/qwen3", or '
            "set MODEL or a key such as OPENAI_API_KEY. In tests, use crewai_py.testing.MockLLM."
        )


def _spec(kind: Callable[..., S], keywords: Json) -> S:
    """From those of `keywords` that it has."""
    return kind(**{name: keywords[name] for name in keywords.keys() & kind.__annotations__.keys()})


def _is_role(name: str, role: str) -> bool:
    return loose_name(name) == loose_name(role)


def _fields(kind: Any) -> list[dataclasses.Field[Any]]:
    """The library's own keywords: a field that a user's subclass adds must not reach a spec."""
    bases = (each for each in reversed(kind.__mro__) if issubclass(each, Declaration))
    ours = next(each for each in bases if dataclasses.is_dataclass(each))
    return [each for each in dataclasses.fields(ours) if each.init]


@functools.cache
def _keywords(kind: Any) -> tuple[list[str], Callable[[Any], tuple[Any, ...]]]:
    """Their names, and a function that reads them all at once."""
    names = [each.name for each in _fields(kind)]
    return names, operator.attrgetter(*names)


@functools.cache
def _flags(kind: Any) -> dict[str, object]:
    return {each.name: each.default for each in _fields(kind) if each.type == "bool"}
