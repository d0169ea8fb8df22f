"""A crew or an agent as JSON data, from which `from_checkpoint` builds it again.

A recipe has constructors' keywords, and the names under which classes and functions are imported.
It never has a key: a model keeps only the settings listed here, and a tool only numbers and flags.
"""

from __future__ import annotations

import contextlib
import enum
import inspect
import os
import pkgutil
import sys
import urllib.parse
from typing import Any

from crewai_py._util.json import Json
from crewai_py.agent import Agent
from crewai_py.compat.base_llm import BaseLLM
from crewai_py.compat.base_tool import BaseTool
from crewai_py.compat.defaults import NOT_SPECIFIED
from crewai_py.compat.errors import ConfigValueError
from crewai_py.compat.fields import function_behind
from crewai_py.compat.keywords import default_of
from crewai_py.compat.llm import LLM
from crewai_py.compat.templates import template_of
from crewai_py.crew import Crew
from crewai_py.task import Task

_ADVICE = "Build it in your code, and pass from_checkpoint= to its kickoff."
_MAX_DEPTH = 50
_MODEL_TEXTS = (
    "model",
    "base_url",
    "api_version",
    "reasoning_effort",
    "api",
    "region_name",
    "stop",
)
_TOOL_TEXTS = ("name", "description", "args_schema", "result_schema", "cache_function")
_OTHER_DEFAULTS = ("on_max_iter", "on_shared_file", "output_mode")
"""The constructors here do not take these from their classes."""
_OF_A_RUN = {
    *("id", "checkpoint", "crew", "output", "start_time", "end_time", "security_config"),
    *("usage_metrics", "token_usage", "last_messages", "last_tool_failures", "retry_count"),
    *("used_tools", "tools_errors", "delegations", "processed_by_agents", "current_usage_count"),
}


class _CannotDescribe(Exception):
    pass


def recipe_of(owner: Any) -> Json:
    """If a part has none, it says which. That is an error only for `built_from`."""
    try:
        if (maker := getattr(owner, "_made_by", None)) and _takes_nothing(maker[0]):
            return {"project": _name_of(maker[0], "its class"), "method": maker[1]}
        if getattr(owner, "_project_hooks", ()):
            raise _CannotDescribe("its class has hooks, and takes arguments")
        return dict(_Writer().written(owner, "it", 0))
    except _CannotDescribe as error:
        return {"lacks": str(error)}


def built_from(recipe: Json | None) -> Any:
    if recipe is None or "lacks" in recipe:
        cause = recipe["lacks"] if recipe else "it holds no crew and no agent"
        raise ConfigValueError(f"The checkpoint alone is not enough, since {cause}. {_ADVICE}")
    if "project" in recipe:
        return getattr(_imported(recipe["project"])(), recipe["method"])()
    return _built(recipe, {})


class _Writer:
    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}
        """By the ids of the objects so far, since an agent is in the crew and in its tasks."""

    def written(self, value: Any, place: str, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise _CannotDescribe(f"{place} is over {_MAX_DEPTH} levels deep")
        if isinstance(value, enum.Enum):
            return value.value
        if isinstance(value, str | os.PathLike):
            return template_of(os.fspath(value))
        if isinstance(value, int | float | None):
            return value
        if isinstance(value, list | tuple):
            return [self.written(each, place, depth + 1) for each in value]
        if isinstance(value, dict) and place.endswith(("input_files", "output_json")):
            return {"dict": {k: self.written(v, place, depth + 1) for k, v in value.items()}}
        if id(value) in self._numbers:
            return {"same": self._numbers[id(value)]}
        if not isinstance(value, Crew | Agent | Task | BaseLLM | BaseTool) or _function_in(value):
            return {"import": _name_of(value, place)}
        place = f"the {type(value).__name__}"
        keywords = {
            name: self.written(each, f"{place}'s {name}", depth + 1)
            for name, each in _keywords_of(value, place).items()
        }
        number = self._numbers[id(value)] = len(self._numbers)
        return {"class": _name_of(type(value), place), "keywords": keywords, "number": number}


def _keywords_of(value: Any, place: str) -> Json:
    kind = type(value)
    if _own_constructor(kind):
        if not _takes_nothing(kind):
            raise _CannotDescribe(f"{place} has a constructor of its own")
        return {}
    given = {
        name: each
        for name, each in vars(value).items()
        if not (name.startswith("_") or name in _OF_A_RUN or _is_default(value, name, each))
    }
    if isinstance(value, BaseLLM):
        return _model_keywords(value, given, place)
    if isinstance(value, BaseTool):
        if function_behind(given.get("args_schema")):  # It is made again from the signature.
            del given["args_schema"]
        _refuse_texts(given, _TOOL_TEXTS, place)
    elif "mcps" in given:
        raise _CannotDescribe(f"{place}'s mcps may hold a key")
    return given


def _is_default(owner: Any, name: str, value: Any) -> bool:
    if name == "tools" and value == getattr(owner, "_agents_tools", None):
        return True
    if name == "context":
        return value is NOT_SPECIFIED
    if value is None or (isinstance(value, list | tuple | dict) and not value):
        return True
    field: Any = getattr(type(owner), "model_fields", {}).get(name)
    if hasattr(field, "get_default"):
        default = field.get_default(call_default_factory=True)
    else:
        default = default_of(type(owner), name)
    is_plain = isinstance(value, str | int | float | list | dict)  # Others' `==` may do anything.
    return name not in _OTHER_DEFAULTS and (default is value or (is_plain and default == value))


def _model_keywords(llm: BaseLLM, given: Json, place: str) -> Json:
    """Its key is read from the environment again, unless that could send it to another server."""
    has_key = given.pop("api_key", None)
    if (url := given.get("base_url")) and (has_key or _may_hold_a_key(url)):
        raise _CannotDescribe(f"{place} has a key for a server of its own")
    given = {n: v for n, v in given.items() if n not in ("provider", "is_litellm")}
    _refuse_texts(given, (*_MODEL_TEXTS, "response_format"), place)
    return given | {"model": llm._full_name() if isinstance(llm, LLM) else llm.model}


def _may_hold_a_key(url: str) -> bool:
    parts = urllib.parse.urlsplit(url)
    return bool(parts.query or "@" in parts.netloc)


def _refuse_texts(given: Json, allowed: tuple[str, ...], place: str) -> None:
    for name, value in given.items():
        if name not in allowed and not isinstance(value, int | float | enum.Enum):
            raise _CannotDescribe(f"{place}'s {name} may hold a key")


def _function_in(tool: Any) -> Any:
    """That of a tool which `@tool` has made."""
    return getattr(tool, "func", None) if isinstance(tool, BaseTool) else None


def _own_constructor(kind: Any) -> Any:
    """The class's, if the project has written it."""
    function = inspect.unwrap(kind.__init__)
    is_ours = getattr(function, "__module__", "crewai_py.").startswith(("crewai_py.", "pydantic."))
    return None if is_ours else function


def _takes_nothing(kind: type) -> bool:
    return not (own := _own_constructor(kind)) or len(inspect.signature(own).parameters) == 1


def _name_of(value: Any, place: str) -> str:
    named = _function_in(value) or value
    module, name = getattr(named, "__module__", ""), getattr(named, "__qualname__", "")
    with contextlib.suppress(AttributeError, ValueError):
        if module in sys.modules and pkgutil.resolve_name(f"{module}:{name}") is value:
            return f"{module}:{name}"
    raise _CannotDescribe(f"{place} is {name or type(value).__name__}, which cannot be imported")


def _imported(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ConfigValueError(f"The checkpoint needs {name}: {error}. {_ADVICE}") from error


def _built(data: Any, made: dict[int, Any]) -> Any:
    match data:
        case list():
            return [_built(each, made) for each in data]
        case {"dict": items}:
            return {key: _built(each, made) for key, each in items.items()}
        case {"import": name}:
            return _imported(name)
        case {"same": number}:
            return made[number]
        case {"class": name, "keywords": keywords, "number": number}:
            made[number] = _imported(name)(**{k: _built(v, made) for k, v in keywords.items()})
            return made[number]
    return data
