"""What a flow itself asks of a model: which label some words mean, and lessons from feedback."""

from __future__ import annotations

import contextlib
import inspect
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from crewai_py.compat.base_llm import BaseLLM
from crewai_py.compat.models import declared_model, default_model
from crewai_py.errors import CrewError
from crewai_py.flow.containers import is_model
from crewai_py.llm.base import BaseLLM as CoreLLM

_CHOOSE = "Which one of these labels does the user's text mean? Reply with the label alone.\n{}"
_APPLY = (
    "Revise the user's text so that it follows these lessons from earlier reviews. Keep its form, "
    "change nothing else, and reply with the revised text alone.\n{}"
)
_EXTRACT = (
    "A person has reviewed a piece of work. List the rules in their feedback that would also hold "
    "for other work, one on each line. If there are none, as in a plain approval, reply NONE."
)


class HumanFeedbackCollapseError(CrewError, ValueError):
    """A person's words could not be matched to one of the outcomes."""


def ask_model(llm: Any, messages: Sequence[Mapping[str, Any]], shape: type | None = None) -> Any:
    """`llm` is a model, its name, its settings, or None for the default one.

    A model that takes a `response_model` or a `response_format` may give an instance of `shape`.
    """
    model = declared_model(llm) or default_model(retries=2)
    if model is None:
        raise HumanFeedbackCollapseError(
            "There is no model to read the words with. Pass llm=, or set MODEL."
        )
    if not shape or isinstance(model, CoreLLM):
        return model.call(messages=list(messages))
    taken = inspect.signature(model.call).parameters
    usual = "response_model" if isinstance(model, BaseLLM) else "response_format"
    keyword = next((name for name in ("response_model", "response_format") if name in taken), usual)
    return model.call(messages=list(messages), **{keyword: shape})


def choose_label(text: str, labels: Sequence[str], llm: Any) -> str:
    reply = _instructed(llm, _CHOOSE.format(_listed(labels)), text)
    if label := label_in(reply, labels, "outcome"):
        return label
    raise HumanFeedbackCollapseError(
        f"Could not match the model's reply {str(reply)[:200]!r} to one of {list(labels)}."
    )


def label_in(reply: Any, labels: Sequence[str], field: str) -> str | None:
    """The one label that a reply names. To guess among several could approve what was refused."""
    if isinstance(reply, str):
        with contextlib.suppress(ValueError, RecursionError):
            reply = json.loads(reply)
    value = reply.get(field, "") if isinstance(reply, dict) else getattr(reply, field, reply)
    text = str(getattr(value, "value", value)).strip()
    if text in labels:
        return text
    # The longest first, so that "not approved" is found as itself if it is a label.
    choices = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
    found = re.findall(rf"(?<!\w)(?<!not )(?:{choices})(?!\w)", text, re.IGNORECASE)
    named = [each for each in labels if each.lower() in map(str.lower, found)]
    return named[0] if len(named) == 1 else None


def with_lessons(output: Any, memory: Any, source: str, llm: Any) -> Any:
    """A text or a pydantic model, revised by what earlier feedback has taught."""
    if not (isinstance(output, str) or _survives_json(output)):
        return output
    text = output if isinstance(output, str) else output.model_dump_json(by_alias=True)
    if not (lessons := [each.record.content for each in memory.recall(text, source=source)]):
        return output
    instruction = _APPLY.format(_listed(lessons))
    if isinstance(output, str):
        return str(_instructed(llm, instruction, text))
    revised = _instructed(llm, instruction, text, type(output))
    return revised if isinstance(revised, type(output)) else output.model_validate_json(revised)


def keep_lessons(output: Any, feedback: str, memory: Any, source: str, llm: Any) -> None:
    reply = str(_instructed(llm, _EXTRACT, f"The work:\n{output}\n\nThe feedback:\n{feedback}"))
    lines = (line.strip(" -*\t") for line in reply.splitlines())
    if lessons := [line for line in lines if line and line.rstrip(".") != "NONE"]:
        memory.remember_many(lessons, source=source)


def _survives_json(output: Any) -> bool:
    """A revision would lose a model's secret, excluded and private values."""
    if not is_model(type(output)):
        return False
    try:
        return bool(output == output.model_validate_json(output.model_dump_json(by_alias=True)))
    except ValueError:
        return False


def _instructed(llm: Any, instruction: str, text: str, shape: type | None = None) -> Any:
    messages = [{"role": "system", "content": instruction}, {"role": "user", "content": text}]
    return ask_model(llm, messages, shape)


def _listed(items: Sequence[str]) -> str:
    return "\n".join(f"- {each}" for each in items)
