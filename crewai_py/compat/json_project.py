"""CrewAI's JSON projects: a `crew.jsonc` with the tasks, and a file for each agent in `agents/`.

Loading has two parts. The first reads and checks the files, reports all of their faults together,
and runs none of the project's code. The second imports what they name and calls the constructors,
which judge the keys. Classes go by CrewAI's names here, as they do in the files.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from crewai_py._util import jsonc
from crewai_py._util.checks import suggestion
from crewai_py._util.json import Json
from crewai_py._util.yaml import read_text
from crewai_py.compat.models import declared_model
from crewai_py.compat.project_code import (
    JSONProjectError,
    JSONProjectValidationError,
    ProjectCode,
    check_reference,
    check_tool,
    input_file,
    is_reference,
    references_in,
)
from crewai_py.errors import ConfigError

Location = str | os.PathLike[str]

_TYPES = {  # By the last part of a name, in lower case and with no underscore.
    "agent": {"agent": "crewai:Agent"},
    "task": {
        "task": "crewai:Task",
        "conditional": "crewai.tasks.conditional_task:ConditionalTask",
        "conditionaltask": "crewai.tasks.conditional_task:ConditionalTask",
    },
}
_REQUIRED = {
    "agent": ("role", "goal", "backstory"),
    "task": ("description", "expected_output"),
    "crew": ("agents", "tasks"),
}
_SHAPES: dict[str, tuple[type, str]] = {
    **dict.fromkeys(("agents", "tasks", "tools", "context", "mcps"), (list, "a list")),
    **dict.fromkeys(("settings", "inputs", "input_files"), (dict, "an object")),
}
_OF_A_RUN = ("id", "crew", "output", "usage_metrics", "token_usage", "start_time", "end_time")
_DATA = ("inputs", "tasks")  # The user's values, and parts that are checked by themselves.


@dataclasses.dataclass(frozen=True)
class _Part:
    """The keys of one agent, task or crew."""

    kind: str
    origin: str
    keys: Json


@dataclasses.dataclass(frozen=True)
class JSONCrewProject:
    root: Path
    crew: _Part
    agents: dict[str, _Part]
    """With the manager."""
    tasks: list[_Part]

    @property
    def definition(self) -> Json:
        return self.crew.keys

    @property
    def agent_names(self) -> list[str]:
        return list(self.definition["agents"])


def load_crew(source: Location, agents_dir: Location | None = None) -> tuple[Any, Json]:
    """The crew, and its default inputs."""
    return _built_crew(_read_project(Path(source), agents_dir))


def load_crew_and_kickoff(crew_path: Location, input_overrides: Json | None = None) -> Any:
    crew, inputs = load_crew(crew_path)
    return crew.kickoff(inputs=inputs | (input_overrides or {}))


def load_agent(source: Location) -> Any:
    path = Path(source)
    folder = path.absolute().parent
    root = folder.parent if folder.name == "agents" else folder
    return load_agent_from_definition(load_jsonc_file(path), source=path, project_root=root)[0]


def validate_crew_project(source: Location, agents_dir: Location | None = None) -> JSONCrewProject:
    try:
        return _read_project(Path(source), agents_dir)
    except FileNotFoundError as error:
        raise JSONProjectValidationError(str(error)) from None


def load_crew_from_definition(
    definition: Json, *, source: Location = "<inline crew>", project_root: Location | None = None
) -> tuple[Any, Json]:
    """Its "agents" are a dict by name, or a list in which each has a "name"."""
    keys = dict(_as_object(definition, source))
    agents = keys.get("agents") or {}
    if isinstance(agents, list):
        agents = dict(_by_name(_as_object(each, source)) for each in agents)
    keys["agents"] = [name for name in agents if name != keys.get("manager_agent")]

    def find(name: str) -> _Part | None:
        return _agent(agents[name], f"{source}: agents.{name}") if name in agents else None

    root = Path(project_root or "").resolve()
    return _built_crew(_project(_Part("crew", str(source), keys), find, root))


def load_agent_from_definition(
    definition: Json, *, source: Location = "<inline agent>", project_root: Location | None = None
) -> tuple[Any, Any]:
    """The agent, and the class that its "response_format" names."""
    part, root = _agent(definition, str(source)), Path(project_root or "").resolve()
    _refuse(list(_faults(part, root)))
    part.keys.pop("input", None)
    with ProjectCode(root) as code:
        with _blamed_on(part):
            response_format = code.resolved(part.keys.pop("response_format", None))
        return _built(part, code), response_format


# Reading


def find_json_project_file(directory: Location, stem: str) -> Path | None:
    paths = (Path(directory, f"{stem}{suffix}") for suffix in (".jsonc", ".json"))
    return next((path for path in paths if path.exists()), None)


def find_crew_json_file(project_root: Location = ".") -> Path | None:
    return find_json_project_file(project_root, "crew")


def load_jsonc_file(source: Location) -> Any:
    if not Path(source).exists():
        raise FileNotFoundError(f"There is no file {Path(source).absolute()}.")
    try:
        text = read_text(Path(source), "Pass long texts as inputs.")
    except ConfigError as error:
        raise JSONProjectValidationError(str(error)) from None
    return parse_jsonc(text, source)


def parse_jsonc(text: str, source: Location = "<string>") -> Any:
    try:
        return jsonc.parse_jsonc(text)
    except json.JSONDecodeError as error:
        cause = f"invalid JSON at line {error.lineno}, column {error.colno}: {error.msg}"
        found = text[error.pos : error.pos + 1]
        cause += f", at {found!r}" if found else ", but the text ends"
    except ValueError as error:
        cause = str(error)
    raise JSONProjectValidationError(f"{source}: {cause}.")


def strip_jsonc_comments(text: str) -> str:
    return jsonc.as_json(text)


def _read_project(path: Path, agents_dir: Location | None) -> JSONCrewProject:
    folder = Path(agents_dir or path.parent / "agents")

    def find(name: str) -> _Part:
        file = find_json_project_file(folder, name) or folder / f"{name}.jsonc"
        return _agent(load_jsonc_file(file), str(file))

    crew = _Part("crew", str(path), _as_object(load_jsonc_file(path), path))
    return _project(crew, find, path.parent.resolve())


def _as_object(value: Any, origin: Location) -> Json:
    if not isinstance(value, dict):
        found = type(value).__name__
        raise JSONProjectValidationError(f"{origin}: expected a JSON object, not a {found}.")
    return value


def _by_name(agent: Json) -> tuple[str, Any]:
    if "name" not in agent and len(agent) == 1:
        return next(iter(agent.items()))
    return agent.get("name", ""), {key: value for key, value in agent.items() if key != "name"}


def _agent(given: Any, origin: str) -> _Part:
    keys = dict(_as_object(given, origin))
    if isinstance(keys.get("settings"), dict):
        keys |= keys.pop("settings")
    return _Part("agent", origin, keys)


# Checking


def _project(crew: _Part, find: Callable[[str], _Part | None], root: Path) -> JSONCrewProject:
    names, faults = _listed(crew, "agents"), list(_faults(crew, root))
    if (manager := crew.keys.get("manager_agent")) and not is_reference(manager):
        names.append(manager)
    agents: dict[str, _Part] = {}
    for name in names:
        if isinstance(name, str) and (agent := find(name)):
            agents[name] = agent
            faults += _faults(agent, root)
        else:
            faults.append(f"{crew.origin}: {name!r} is not the name of an agent's definition.")
    tasks: list[_Part] = []
    for number, keys in enumerate(_listed(crew, "tasks")):
        origin = f"{crew.origin}: tasks[{number}]"
        task = _Part("task", origin, _as_object(keys, origin))
        earlier = [str(each.keys["name"]) for each in tasks if each.keys.get("name")]
        faults += [*_faults(task, root), *_broken_links(task, list(agents), earlier)]
        tasks.append(task)
    _refuse(faults)
    return JSONCrewProject(root, crew, agents, tasks)


def _faults(part: _Part, root: Path) -> Iterator[str]:
    keys = {name: value for name, value in part.keys.items() if value is not None}
    for name in _REQUIRED[part.kind]:
        if keys.get(name, []) == []:
            yield f"{part.origin}: missing required field {name!r}."
    for name, value in list(keys.items()):
        if name in _OF_A_RUN:
            yield f"{part.origin}: {name!r} is a runtime-only field. Remove it."
        elif name in _SHAPES and not isinstance(value, _SHAPES[name][0]):
            yield f"{part.origin}: {name!r} must be {_SHAPES[name][1]}, not {keys.pop(name)!r}."
    code = [value for name, value in keys.items() if name not in _DATA]
    checks: list[tuple[Callable[..., object], Any]] = [
        (check_reference, references_in(code)),
        (lambda tool: check_tool(tool, root), keys.get("tools", ())),
        (lambda file: input_file(file, root), keys.get("input_files", {}).values()),
    ]
    for check, values in checks:
        for value in values:
            try:
                check(value)
            except ValueError as error:
                yield f"{part.origin}: {error}"


def _broken_links(task: _Part, agents: list[str], earlier: list[str]) -> Iterator[str]:
    if (name := task.keys.get("agent")) is not None and name not in agents:
        hint = suggestion(str(name), agents)
        yield f"{task.origin}: the agent {name!r} is not among the crew's. {hint}"
    for name in _listed(task, "context"):
        if name not in earlier:
            yield f"{task.origin}: its context names {name!r}, but no task above it has that name."


def _listed(part: _Part, key: str) -> list[Any]:
    """Empty if it is no list, which `_faults` reports."""
    return list(part.keys[key]) if isinstance(part.keys.get(key), list) else []


def _refuse(faults: list[str]) -> None:
    if faults:
        raise JSONProjectValidationError(faults)


# Building


def _built_crew(project: JSONCrewProject) -> tuple[Any, Json]:
    with ProjectCode(project.root) as code:
        agents = {name: _built(part, code) for name, part in project.agents.items()}
        tasks, by_name = [], dict[str, Any]()
        for part in project.tasks:
            links: Json = {"agent": agents.get(part.keys.get("agent", ""))}
            if context := part.keys.get("context"):
                links["context"] = [by_name[name] for name in context]
            if files := part.keys.get("input_files"):
                links["input_files"] = {n: input_file(each, code.root) for n, each in files.items()}
            tasks.append(_built(part, code, **links))
            by_name[str(part.keys.get("name"))] = tasks[-1]
        links = {"agents": [agents[name] for name in project.agent_names], "tasks": tasks}
        if isinstance(manager := project.definition.get("manager_agent"), str):
            links["manager_agent"] = agents.get(manager)
        return _built(project.crew, code, **links), dict(project.definition.get("inputs") or {})


def _built(part: _Part, code: ProjectCode, **links: Any) -> Any:
    """`links` take the place of the keys that name other parts."""
    skipped = (*links, "inputs", "$schema")
    with _blamed_on(part):
        keys = {n: code.resolved(value) for n, value in part.keys.items() if n not in skipped}
        kind = _class_of(part.kind, keys.pop("type", None))
        for name, value in keys.items():
            if name.endswith("llm") and isinstance(value, Mapping):
                keys[name] = declared_model({"model": value.get("deployment_name"), **value})
        if tools := keys.get("tools"):
            keys["tools"] = [code.tool(each) for each in tools if each != ""]
        if servers := keys.get("mcps"):
            keys["mcps"] = list(map(_mcp_server, servers))
        return kind(**keys, **links)


def _class_of(kind: str, given: Any) -> Any:
    base = pkgutil.resolve_name(f"crewai:{kind.title()}")
    if given is None or (isinstance(given, type) and issubclass(given, base)):
        return given or base
    known = _TYPES.get(kind, {})
    if name := known.get(str(given).rpartition(".")[2].replace("_", "").lower()):
        return pkgutil.resolve_name(name)
    raise JSONProjectError(
        f'"type" must be {base.__name__}, or {{"python": "module.Class"}} for a subclass of it, '
        f"not {given!r}."
    )


def _mcp_server(given: Any) -> Any:
    if not isinstance(given, Mapping):
        return given
    mcp, settings = pkgutil.resolve_name("crewai.mcp"), dict(given)
    if isinstance(rule := settings.get("tool_filter"), Mapping):
        names = rule.get("allowed_tool_names"), rule.get("blocked_tool_names")
        if rule.get("type") != "static" or not all(isinstance(n, list | None) for n in names):
            raise JSONProjectError('A tool_filter has "type": "static" and lists of tool names.')
        settings["tool_filter"] = mcp.create_static_tool_filter(*names)
    return (mcp.MCPServerStdio if "command" in settings else mcp.MCPServerHTTP)(**settings)


@contextlib.contextmanager
def _blamed_on(part: _Part) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, ConfigError) else f"{type(error).__name__}: {error}"
        raise JSONProjectError(f"{part.origin}: {cause}") from error
