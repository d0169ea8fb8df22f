"""`@CrewBase`, the decorators that say what each of its members is, and its YAML files as dicts.

In `agents.yaml` and `tasks.yaml`, each name is replaced by the member that it names. Which keys
exist is for the constructors to judge, so that a subclass may accept others.
"""

from __future__ import annotations

import functools
import inspect
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

from crewai_py._util.checks import expect, suggestion
from crewai_py._util.yaml import load_yaml, no_such_file
from crewai_py.agent import Agent
from crewai_py.crew import Crew
from crewai_py.errors import ConfigError
from crewai_py.run.blocking import run_blocking
from crewai_py.task import Task

C = TypeVar("C", bound=type)

F = TypeVar("F", bound=Callable[..., Any])
_KIND = "__crew_member__"

# For each file: the keys that hold names, and the decorator that marks what they name.
_REFERENCES = {
    "agents": {
        "llm": "llm",
        "function_calling_llm": "llm",
        "tools": "tool",
        "step_callback": "callback",
        "cache_handler": "cache_handler",
    },
    "tasks": {
        "agent": "agent",
        "tools": "tool",
        "callback": "callback",
        "callbacks": "callback",
        "output_type": "output_pydantic",
        "output_pydantic": "output_pydantic",
        "output_json": "output_pydantic",
        "context": "task",
    },
}
_LISTS = {"tools", "callbacks", "context"}


def CrewBase(cls: C) -> C:
    """After `__init__`, turn the paths `agents_config` and `tasks_config` into dicts.

    They are class attributes, relative to the class's file, and by default `config/agents.yaml`
    and `config/tasks.yaml`. Subclasses are treated the same.
    """
    expect(isinstance(cls, type), "@CrewBase", "a class", cls)
    declared: Any = cls

    def extend(subclass: type, /, **keywords: Any) -> None:
        extend_as_before(subclass, **keywords)
        _load_after_init(subclass)

    extend_as_before = _original(declared, "__init_subclass__")
    declared.__init_subclass__ = classmethod(extend)
    declared.is_crew_class = True
    _load_after_init(declared)
    return cls


def _load_after_init(cls: Any) -> None:
    """The class is changed in place, so `super()` and its metaclass still work."""
    initialise = _original(cls, "__init__")

    @functools.wraps(cls.__init__)
    def __init__(self: Any, /, *args: Any, **keywords: Any) -> None:
        initialise(self, *args, **keywords)
        if type(self).__init__ is __init__:  # Else a subclass's has yet to finish.
            # Both are set before either is resolved, since that calls the user's methods.
            self.agents_config = _ConfigFile(self, "agents")
            self.tasks_config = _ConfigFile(self, "tasks")
            self.agents_config.resolve_all()
            self.tasks_config.resolve_all()

    cls.__init__ = __init__
    try:
        cls.base_directory = Path(inspect.getfile(cls)).absolute().parent
    except (TypeError, OSError):  # A notebook or a prompt has no file.
        cls.base_directory = Path.cwd()


def _original(cls: Any, name: str) -> Any:
    """A function that does what the method `name` does now, be it the class's own or inherited."""
    if own := vars(cls).get(name):
        return getattr(own, "__func__", own)
    return lambda first, /, *args, **keywords: getattr(super(cls, first), name)(*args, **keywords)


def agent(method: F) -> F:
    """Marks a method that returns an `Agent`. A task's YAML names it in `agent`."""
    return _factory(method, "agent", Agent)


def task(method: F) -> F:
    """Marks a method that returns a `Task`, whose name is by default the method's."""
    return _factory(method, "task", Task)


def llm(method: F) -> F:
    """Marks a method that returns a model. An agent's YAML names it in `llm`."""
    return _factory(method, "llm")


def tool(method: F) -> F:
    """Marks a method that returns a tool. The YAML names it in `tools`."""
    return _factory(method, "tool")


def callback(method: F) -> F:
    """Marks a method that returns a function. YAML names it in `step_callback` or `callback`."""
    return _factory(method, "callback")


def cache_handler(method: F) -> F:
    """Marks a method that the YAML names in `cache_handler`, a key that only CrewAI acts on."""
    return _factory(method, "cache_handler")


def output_pydantic(cls: F) -> F:
    """Marks a nested class. A task's YAML names it in `output_pydantic` or `output_type`."""
    return _mark(cls, "output_pydantic")


def output_json(cls: F) -> F:
    """The same as `output_pydantic`, as the two keywords of `Task` are."""
    return output_pydantic(cls)


def before_kickoff(method: F) -> F:
    """Marks a method that gets each kickoff's inputs, and edits them or returns others."""
    return _mark(method, "before_kickoff")


def after_kickoff(method: F) -> F:
    """Marks a method that gets each kickoff's output, and may edit its `raw`."""
    return _mark(method, "after_kickoff")


def crew(method: F) -> F:
    """Marks a method that returns a `Crew`. It can read `self.agents` and `self.tasks`."""
    return crew_method(method, inherits=True)


def crew_method(method: F, *, inherits: bool) -> F:
    """Unless it `inherits`, a subclass's crew ignores the members of its bases, as in CrewAI."""
    declare = _factory(method, "crew", Crew)

    @functools.wraps(method)
    def assemble(self: Any, /, *args: Any, **keywords: Any) -> Crew:
        if not getattr(self, "is_crew_class", False):
            raise ConfigError(f"Write @CrewBase above the class {type(self).__name__}.")
        tasks = [make() for make in _own(self, "task")]
        by_role: dict[str, Agent] = {}
        for each in [each.agent for each in tasks] + [make() for make in _own(self, "agent")]:
            if each is not None:
                by_role.setdefault(each.role, each)
        self.tasks, self.agents = tasks, list(by_role.values())
        made: Crew = declare(self, *args, **keywords)
        made.name = made.name or type(self).__name__
        if inherits and list(made.tasks) == tasks:
            _refuse_lost_siblings(self)
        find = _with_inherited if inherits else _own
        before, after = find(self, "before_kickoff"), find(self, "after_kickoff")
        made.before_kickoff_callbacks = _joined(made.before_kickoff_callbacks, before)
        made.after_kickoff_callbacks = _joined(made.after_kickoff_callbacks, after)
        return made

    return _factory(cast(F, assemble), "crew")


def _members(project: object, kind: str, names: Iterable[str] | None = None) -> dict[str, Any]:
    """The members that `@kind` marks: inherited ones too, or else those among `names`."""
    cls = type(project)
    return {
        name: getattr(project, name)
        for name in (dir(cls) if names is None else names)
        if getattr(getattr(cls, name, None), _KIND, None) == kind
    }


def _own(project: object, kind: str) -> list[Any]:
    """In order of definition, with none that is inherited."""
    return list(_members(project, kind, vars(type(project))).values())


def _with_inherited(project: object, kind: str) -> list[Any]:
    """In order of definition, those of the base classes first."""
    names = (name for cls in reversed(type(project).__mro__) for name in vars(cls))
    return list(_members(project, kind, names).values())


def _joined(given: Sequence[Any], marked: list[Any]) -> list[Any]:
    return [*given, *(each for each in marked if each not in given)]


def _refuse_lost_siblings(project: object) -> None:
    """A subclass that replaces one task does not mean to drop the others."""
    cls, *bases = type(project).__mro__
    own = _members(project, "task", vars(cls))
    for name in own:
        siblings = _members(project, "task", next((vars(x) for x in bases if name in vars(x)), ()))
        for lost in (each for each in siblings if each not in own):
            raise ConfigError(
                f"{cls.__name__} replaces the task {name!r}, but self.tasks leaves out the "
                f"inherited {lost!r}. List the tasks in its @crew method, as in "
                f"tasks=[self.{lost}(), ...], or drop that one with `{lost} = None`."
            )


def _mark(member: F, kind: str) -> F:
    expect(callable(member), f"@{kind}", "a method or a class", member)
    setattr(member, _KIND, kind)
    return member


def _factory(method: F, kind: str, returns: type = object) -> F:
    """A method that runs once for each instance and arguments, so all who name it share a value."""
    expect(callable(method), f"@{kind} of crewai_py.project", "a method", method)

    @functools.wraps(method)
    def once(self: Any, /, *args: Any, **keywords: Any) -> Any:
        # Arguments need not be hashable. Their repr tells when one was changed in place.
        call = (args, sorted(keywords.items()))
        earlier = vars(self).setdefault("__crew_made__", {}).setdefault((method, repr(call)), [])
        for same, made in earlier:
            if same == call:
                return made
        made = method(self, *args, **keywords)
        if inspect.iscoroutine(made):
            made = run_blocking(made)
        if not isinstance(made, returns):
            raise ConfigError(
                f"{method.__qualname__} is marked @{kind}, so it must return "
                f"{returns.__name__}(...), not {type(made).__name__}."
            )
        if kind == "task" and isinstance(made, Task):
            made.name = made.name or method.__name__
        earlier.append((call, made))
        return made

    return _mark(cast(F, once), kind)


class ConfigEntry(dict[str, Any]):
    """The keywords of one agent or task. `Agent` and `Task` name its `origin` in their errors."""

    origin = ""


class _NoEntry(ConfigError, KeyError):
    """Code that treats a config as a dict can still catch it."""

    __str__ = ConfigError.__str__


class _ConfigFile(dict[str, ConfigEntry]):
    """An entry is resolved when it is first looked up, so it may name one further down."""

    def __init__(self, project: Any, subject: str) -> None:
        self._project, self._references = project, _REFERENCES[subject]
        self._source = f"{type(project).__name__}.{subject}_config"
        self._absence = ""
        self._members: dict[str, dict[str, Any]] = {}
        self._resolving: list[str] = []
        for name, keys in self._entries(subject).items():
            if not isinstance(keys, Mapping):
                raise ConfigError(
                    f"{self._source}: {name!r} has no keys below it. Write the name of each of the "
                    f"{subject} on a line of its own, with its 'key: value' lines indented below."
                )
            self[name] = entry = ConfigEntry(keys)
            entry.origin = f"{name!r} in {self._source}"
        self._unresolved = set(self)

    def __getitem__(self, name: str) -> ConfigEntry:
        entry = super().__getitem__(name)
        if name in self._unresolved:
            self._unresolved.remove(name)
            self._resolving.append(name)
            self._resolve(entry)
            self._resolving.pop()
        return entry

    def __missing__(self, name: str) -> ConfigEntry:
        near = suggestion(str(name), [str(each) for each in self])
        raise _NoEntry(self._absence or f"{self._source} has no entry {name!r}. {near}")

    def resolve_all(self) -> None:
        for name in list(self):
            self[name]

    def _entries(self, subject: str) -> Mapping[str, Any]:
        stated = getattr(type(self._project), f"{subject}_config", None)
        if stated is None and hasattr(type(self._project), f"{subject}_config"):
            self._absence = f"{self._source} is None. Set it to the path of a YAML file."
            return {}
        if isinstance(stated, Mapping):
            return stated
        expect(isinstance(stated, str | os.PathLike | None), self._source, "a path", stated)
        path: Path = self._project.base_directory / (stated or f"config/{subject}.yaml")
        if not path.exists():  # A class that never looks an entry up needs no file.
            self._absence = f"{no_such_file(path)} {self._source} is relative to the class's file."
            if stated:
                logging.getLogger("crewai_py").warning(self._absence)
            return {}
        self._source, content = str(path), load_yaml(path)
        if not isinstance(content, dict | None):
            raise ConfigError(
                f"{path} must map names to {subject}: a line 'name:' for each, with its keys "
                f"indented below. It holds a {type(content).__name__}."
            )
        return content or {}

    def _resolve(self, entry: ConfigEntry) -> None:
        if "context" in self._references and entry.get("context", ()) is None:
            entry["context"] = []  # CrewAI's meaning. To `Task`, None is every earlier output.
        if "guardrail" in entry:
            entry["guardrail"] = self._rule(entry["guardrail"])
        if isinstance(entry.get("guardrails"), list):
            entry["guardrails"] = [self._rule(each) for each in entry["guardrails"]]
        for key, kind in self._references.items():
            if not (value := entry.get(key)):
                continue
            if key in _LISTS:
                names = value if isinstance(value, list) else [value]
                entry[key] = [self._named(name, kind, key, entry) for name in names]
            else:
                entry[key] = self._named(value, kind, key, entry)

    def _rule(self, rule: Any) -> Any:
        """A method's name means that method. As a rule in words, it would let anything pass."""
        name = rule.strip() if isinstance(rule, str) else ""
        is_method = callable(getattr(type(self._project), name, None))
        return getattr(self._project, name) if is_method else rule

    def _named(self, name: Any, kind: str, key: str, entry: ConfigEntry) -> Any:
        if not isinstance(name, str):
            return name
        if kind not in self._members:
            self._members[kind] = _members(self._project, kind)
        known, name = self._members[kind], name.strip()
        if kind == "task" and name in self._resolving:
            circle = " -> ".join([*self._resolving[self._resolving.index(name) :], name])
            raise ConfigError(f"{self._source}: context goes in a circle, {circle}. Remove a link.")
        if name in known:
            return known[name] if kind == "output_pydantic" else known[name]()
        if kind == "llm":
            return name
        cls = type(self._project)
        fix = f"Write @{kind} above it." if hasattr(cls, name) else suggestion(name, list(known))
        raise ConfigError(
            f"{entry.origin} has {name!r} in {key!r}, but {cls.__name__} has no "
            f"@{kind} of that name. {fix}"
        )
