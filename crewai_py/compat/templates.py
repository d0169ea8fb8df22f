"""CrewAI's `{inputs}` in the texts of agents and tasks, and its templates for prompts."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from crewai_py._util.text import is_missing, placeholders
from crewai_py.compat.keywords import no_effect
from crewai_py.engine.policies import Hooks
from crewai_py.engine.prompts import DEFAULT_PROMPTS, Prompts
from crewai_py.errors import ConfigError
from crewai_py.llm import Request

_BRACE = "_brace"
"""An input of ours, which stands for a `{` that the core must not act on."""
OWN_INPUTS = {_BRACE: "{"}

_PLACE = re.compile(r"\{([A-Za-z_][A-Za-z0-9_-]*)\}")
_NO_PLACE = re.compile(r"\{(?=\{[\w-]+\}\}|(?![A-Za-z0-9_-]+\})[\w-]+\})")
_PERSONA = ("role", "goal", "backstory")
_SYSTEM, _RESPONSE = "{{ .System }}", "{{ .Response }}"
_TASK = re.compile(r"\{\{ \.Prompt \}\}|\{input\}")


class Filled(str):
    """A text with a kickoff's inputs in it, which still knows what the next kickoff fills.

    That lies in the text and not in its owner, so that kickoffs at one time need no lock.
    """

    template: str

    @classmethod
    def of(cls, text: str, inputs: Mapping[str, Any]) -> Self:
        """A name that has no value stays."""
        template = template_of(text)
        values = {name: str(inputs[name]) for name in _PLACE.findall(template) if name in inputs}
        filled = cls(_PLACE.sub(lambda found: values.get(found[1], found[0]), template))
        filled.template = template
        return filled

    def __add__(self, more: str) -> Filled:
        return self._joined(self, more)

    def __radd__(self, more: str) -> Filled:
        return self._joined(more, self)

    @staticmethod
    def _joined(*texts: str) -> Filled:
        whole = Filled("".join(texts))
        whole.template = "".join(map(template_of, texts))
        return whole


def template_of(text: str) -> str:
    return text.template if isinstance(text, Filled) else text


def names_in(*texts: str) -> set[str]:
    return {name for text in texts for name in _PLACE.findall(template_of(text))}


def show_inputs(owner: Any, inputs: Mapping[str, Any], *, is_strict: bool = False) -> None:
    """Write them into the attributes of an agent or a task, where projects read them."""
    for attribute in (*_PERSONA, "description", "expected_output", "output_file"):
        text = getattr(owner, attribute, None)
        if inputs and isinstance(text, str) and (names := names_in(text)):
            if is_strict and (missing := sorted(names - inputs.keys())):
                raise ConfigError(
                    f"Missing required template variable {missing[0]!r} in the {attribute} of "
                    f"{owner!r}. Add it to the inputs."
                )
            setattr(owner, attribute, Filled.of(text, inputs))


class Templates:
    """The texts of one kickoff, rewritten so that the core fills `{names}` as CrewAI does.

    CrewAI has no escape, so `{{name}}` gives the value in braces. Its names are ASCII. With no
    inputs at all, it fills nothing anew. None is filled in as the word "None".
    """

    def __init__(self, inputs: Mapping[str, Any] | None) -> None:
        """`inputs` are those that are known before the run, or None if it will have none."""
        self.inputs = inputs
        self.names: set[str] = set()
        self.defaults: dict[str, str] = {}
        """For the names that need no input."""

    def add(self, text: str) -> str:
        if isinstance(text, Filled) and self.inputs is None:
            return self.verbatim(str(text))
        text = _NO_PLACE.sub(f"{{{_BRACE}}}", template_of(text))
        self.names.update(placeholders(text))
        return text

    def verbatim(self, text: str) -> str:
        return self.add(text.replace("{", f"{{{_BRACE}}}"))

    def completed(self, inputs: Mapping[str, Any] | None) -> dict[str, Any]:
        defaults = {name: value for name, value in self.defaults.items() if name in self.names}
        unfilled = {name: f"{{{name}}}" for name in sorted(self.names - defaults.keys())}
        given = {**defaults, **(inputs or unfilled)}
        words = {n: str(v) for n, v in given.items() if n in self.names and is_missing(v)}
        return {**given, **words, **(OWN_INPUTS if _BRACE in self.names else {})}


def prompt_keywords(agent: Any, crew: Any, templates: Templates) -> dict[str, Any]:
    """The core's `system_prompt` and `prompts`, for an agent's templates and a `prompt_file`."""
    prompts: Prompts = agent.prompts or getattr(crew, "prompts", None) or DEFAULT_PROMPTS
    persona = prompt_file(crew).get("slices", {}).get("role_playing")
    changes = {}
    if (system := getattr(agent, "system_template", None) or persona) and not agent.system_prompt:
        parts = system.split(_SYSTEM)
        changes["system_prompt"] = (persona or prompts.system).join(
            _with_persona_only(part, templates) for part in parts
        )
    task, response = (getattr(agent, f"{x}_template", None) or "" for x in ("prompt", "response"))
    if task or response:
        for name in _PERSONA:
            task = task.replace(
                f"{{{name}}}", Filled.of(getattr(agent, name), templates.inputs or {})
            )
        before, after = [*_TASK.split(task, maxsplit=1), ""][:2]
        around = [_PLACE.sub(r"{\g<0>}", x) for x in (before, after, response.split(_RESPONSE)[0])]
        # In paragraphs of their own, since one whose names are empty is left out.
        paragraphs = (each.strip() for each in (around[0], prompts.task, *around[1:]))
        whole = "\n\n".join(filter(None, paragraphs))
        return changes | {"prompts": dataclasses.replace(prompts, task=whole)}
    return changes


def _with_persona_only(text: str, templates: Templates) -> str:
    """A kickoff's inputs do not reach a template, so its other braces are text."""
    pieces = re.split(r"(\{(?:role|goal|backstory)\})", text)
    return "".join(
        piece if at % 2 else templates.verbatim(piece) for at, piece in enumerate(pieces)
    )


def prompt_file(crew: Any, warns: bool = True) -> dict[str, Any]:
    if not (path := getattr(crew, "prompt_file", None)):
        return {}
    try:
        data = dict(json.loads(Path(path).read_bytes()))
        slices = dict(data.get("slices", {}))
    except OSError as error:
        raise ConfigError(
            f"The prompt_file {path} cannot be read ({error.strerror}). Mend the path, or leave "
            "prompt_file= out."
        ) from None
    except (ValueError, TypeError) as error:
        raise ConfigError(f"The prompt_file {path} is not a JSON object: {error}") from None
    idle = slices.keys() - {"role_playing"} or data.keys() - {
        "slices",
        "hierarchical_manager_agent",
    }
    if idle and warns:
        no_effect(
            "In a prompt_file, all but role_playing and hierarchical_manager_agent",
            "To reword the rest, pass prompts=.",
        )
    return data


def _without_system_message(request: Request) -> Request:
    system, *rest = request.messages
    if system.role != "system" or not rest:
        return request
    first = dataclasses.replace(rest[0], content=f"{system.content}\n\n{rest[0].content}")
    return dataclasses.replace(request, messages=[first, *rest[1:]])


NO_SYSTEM_MESSAGE = Hooks(before_model=_without_system_message)
