"""Any value as JSON data, for where CrewAI settles for text: events, frames and saved states."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from crewai_py.compile import Declaration
from crewai_py.schema import InvalidValue, to_json

_MAX_DEPTH = 100


def state_data(state: Any, as_text: Callable[[Any], str] = str) -> dict[str, Any]:
    is_whole = isinstance(state, dict) or _is_model(state)
    return dict(plain_data(state if is_whole else vars(state), as_text))


def plain_data(value: Any, as_text: Callable[[Any], str] = str, depth: int = 0) -> Any:
    """`value` as JSON data, with `as_text` of each part that has no such form."""
    if depth > _MAX_DEPTH or isinstance(value, Declaration):  # An agent's fields may hold a key.
        return as_text(f"({type(value).__name__})")
    if isinstance(value, dict):
        items = list(value.items())  # A step beside this one may be adding to it.
        return {str(plain_data(k)): plain_data(v, as_text, depth + 1) for k, v in items}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain_data(each, as_text, depth + 1) for each in list(value)]
    try:
        return value.model_dump(mode="json") if _is_model(value) else to_json(value)
    except (InvalidValue, ValueError):
        if _is_model(value):
            return plain_data(value.model_dump(), as_text, depth + 1)
        return as_text(value)


def _is_model(value: Any) -> bool:
    return hasattr(type(value), "model_construct")
