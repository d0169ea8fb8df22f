"""What a model does for a `Memory`: it files a text, or splits it into facts.

A prompt holds the text alone and nothing from the store, so a flow's step that is resumed asks
again what it asked before, and gets the recorded answer.
"""

from __future__ import annotations

import dataclasses
import json
import logging
from typing import Any, TypeVar

from crewai_py.compat.base_llm import before_direct_call
from crewai_py.compat.interception import LLMCallBlockedError
from crewai_py.compat.models import core_model, declared_model, default_llm, default_model
from crewai_py.engine.structured import read_structured
from crewai_py.errors import ConfigError, CrewError, ModelError, OutputError, log_error
from crewai_py.llm.base import as_messages, call_directly
from crewai_py.llm.messages import Request
from crewai_py.run.blocking import run_blocking
from crewai_py.run.step import LOGGER
from crewai_py.schema import InvalidValue, Shape

T = TypeVar("T")

_NO_ANSWER = (ModelError, OutputError, ConfigError, InvalidValue, LLMCallBlockedError)
_FILE = (
    "File the user's text in a long-term memory. Give it a scope, which is a short path in lower "
    "case such as /project/billing; up to three one-word categories; and an importance from 0, "
    "for small talk, to 1, for what must never be forgotten."
)
_SPLIT = (
    "List what is worth remembering in the user's text: facts, decisions and preferences. Write "
    "each as one sentence that can be understood alone, and keep names, numbers and dates exact."
)


@dataclasses.dataclass
class Filing:
    scope: str
    categories: list[str]
    importance: float


@dataclasses.dataclass
class _Facts:
    memories: list[str]


def filing_of(text: str, llm: Any) -> Filing | None:
    return _ask(llm, _FILE, text, Filing)


def facts_in(text: str, llm: Any) -> list[str]:
    """With no usable answer, the whole text is one fact, so that nothing is lost."""
    found = _ask(llm, _SPLIT, text, _Facts)
    return [fact for fact in found.memories if fact.strip()] if found else [text]


def _ask(llm: Any, instruction: str, text: str, kind: type[T]) -> T | None:
    """None if there is no model, or it fails."""
    shape = Shape(kind)
    system = f"{instruction}\n\nAnswer as JSON that matches:\n{json.dumps(shape.schema)}"
    turns = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    try:
        if not (model := core_model(llm, 0) or default_model(0)):
            return None
        before_direct_call(turns, declared_model(llm) or default_llm())
        request = Request(as_messages(turns), output_schema=shape.schema)
        reply = run_blocking(call_directly(model, model.complete, request))
        answer: T = shape.load(read_structured(reply, shape))
    except Exception as error:
        if isinstance(error, CrewError) and not isinstance(error, _NO_ANSWER):
            raise  # A run's limit, for one.
        log_error(
            LOGGER,
            "The memory's model gave no usable answer. The text is kept.",
            error,
            logging.WARNING,
        )
        return None
    return answer
