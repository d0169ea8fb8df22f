"""Constructors' keywords as CrewAI's pydantic models take them, and warnings for idle ones.

A keyword is the core's, this layer's, or a field that the project's subclass adds. Any other is
idle: it is accepted, and the user is told once that it has no effect.
"""

from __future__ import annotations

import copy
import dataclasses
import difflib
import inspect
import sys
import warnings
from collections.abc import Mapping
from typing import Any

from crewai_py._util.checks import expect
from crewai_py.compile import Declaration
from crewai_py.project.base import ConfigEntry

_DOCKER = "To run code, give the agent crewai_py.tools.DockerTool()."
_MEMORY = "memory=True keeps one store for the crew."
_ADVICE = {
    "allow_code_execution": _DOCKER,
    "code_execution_mode": _DOCKER,
    "function_calling_llm": "The agent's own model calls its tools.",
    "long_term_memory": _MEMORY,
    "short_term_memory": _MEMORY,
    "entity_memory": _MEMORY,
    "external_memory": _MEMORY,
    "memory_config": _MEMORY,
    "tracing": "Nothing is sent anywhere. To keep each run, pass journal=.",
    "checkpoint": "To resume runs, pass journal=.",
    "stream": "Call kickoff_stream().",
    "multimodal": "Pass the images as input_files=.",
    "max_tokens": "Pass it to LLM().",
    "temperature": "Pass it to LLM().",
    "inputs": "Pass them to kickoff().",
}
# These are always on. Any other keyword asks for nothing when it is false or empty.
_ALWAYS_ON = {"respect_context_window", "full_output"}
NATIVE_ONLY: dict[str, Any] = {"instructions": None, "history": None, "handoffs": ()}
"""An agent's keywords that only the native API acts on, with their defaults."""
_NO_LIMIT_AT_ZERO = ("max_rpm", "max_execution_time")
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


_told: set[str] = set()


class Extensible(Declaration):
    """A base for `Agent`, `Flow` and the like, whose subclasses expect a pydantic model."""

    def model_post_init(self, context: Any, /) -> None:
        """Called when the constructor has finished."""


def merged(owner: object, keywords: Mapping[str, Any], **spellings: str) -> ConfigEntry:
    """`config` fills what is absent or None. `spellings` gives the core's name for others."""
    config = keywords.get("config")
    where = f"{type(owner).__name__}(config=)"
    expect(isinstance(config, Mapping | None), where, "a dict of its keywords", config)
    given = ConfigEntry({str(name): value for name, value in (config or {}).items()})
    given |= {k: v for k, v in keywords.items() if v is not None or k not in given}
    given.pop("config", None)
    for name in given.keys() & spellings:
        given.setdefault(spellings[name], given.pop(name))
    given.origin = getattr(config, "origin", "")
    return given


def for_core(owner: object, core: type, given: ConfigEntry) -> ConfigEntry:
    """The keywords that `core` takes. The others become attributes, with a warning if idle.

    Those that a subclass of `core` annotates are that subclass's to act on.
    """
    layer = next(each for each in type(owner).__mro__ if core in each.__bases__)
    defaults = {each.name: each.default for each in dataclasses.fields(core) if each.init}
    own = {*inspect.get_annotations(layer), *(added_fields(owner) - defaults.keys())}
    take_defaults(owner)
    stated = {name: vars(owner).pop(name) for name in vars(owner).keys() & defaults.keys() - own}
    passed = ConfigEntry()
    passed.origin = given.origin
    for name, value in (stated | given).items():
        if value is None or (name in _NO_LIMIT_AT_ZERO and value == 0):
            continue
        if name in defaults and name not in own:
            passed[name] = _typed(name, value, defaults[name])
            continue
        if name not in own:
            warn_if_idle(core.__name__, name, value, [*defaults, *own])
        if name in own or not hasattr(type(owner), name):
            setattr(owner, name, _typed(name, value, getattr(type(owner), name, None)))
    return passed


def core_keywords(given: object, core: type, **changes: Any) -> dict[str, Any]:
    """The keywords with which `core` makes the like of `given`."""
    names = (each.name for each in dataclasses.fields(core) if each.init)
    return {name: getattr(given, name) for name in names} | changes


def _typed(name: str, value: Any, default: Any) -> Any:
    """CrewAI reads "False" and "5", as from a quoted YAML value or the environment."""
    if isinstance(value, str) and isinstance(default, bool):
        return _TRUTHS.get(value.strip().lower(), value not in ("", "0"))
    if isinstance(value, str) and value.strip().isdecimal() and "max_" in name:
        return int(value)
    return value


def added_fields(owner: object) -> list[str]:
    """The attributes that the project's own classes annotate."""
    theirs = [each for each in type(owner).__mro__ if not each.__module__.startswith("crewai_py.")]
    hints = [hint for each in theirs for hint in inspect.get_annotations(each).items()]
    return [name for name, hint in hints if "ClassVar" not in str(hint)]


def take_defaults(owner: object) -> None:
    """Give the instance a value of its own for each of the added fields."""
    for name in added_fields(owner):
        if name not in vars(owner):
            value = default_of(owner, name)
            if value is not dataclasses.MISSING:
                vars(owner)[name] = value


def default_of(owner: object, name: str) -> Any:
    """From a plain value, or a field of pydantic's or a dataclass's. It may be `MISSING`."""
    default: Any = inspect.getattr_static(owner, name, dataclasses.MISSING)
    if hasattr(default, "default_factory") and hasattr(default, "default"):
        if callable(default.default_factory):
            return default.default_factory()
        default = default.default
    return copy.deepcopy(default) if isinstance(default, list | dict | set) else default


def warn_if_idle(owner: str, name: str, value: Any, known: list[str] | None = None) -> None:
    """Warn of a keyword that does nothing, unless it asks for what happens anyway."""
    is_off = value is None or (isinstance(value, bool | str | list | dict) and not value)
    if is_off == (name in _ALWAYS_ON):
        nearest = difflib.get_close_matches(name, known or (), n=1, cutoff=0.8)
        meant = f"Did you mean {nearest[0]!r}?" if nearest else ""
        no_effect(f"{owner}({name}=)", _ADVICE.get(name, meant))


def no_effect(what: str, advice: str = "") -> None:
    warn_once(f"{what} has no effect here. {advice}".strip())


def warn_once(text: str) -> None:
    """The warning points at the nearest line of the user's own code."""
    if text in _told:
        return
    _told.add(text)
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("crewai_py.", "importlib", "pydantic.")
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"crewai_py: {text}", stacklevel=level)
