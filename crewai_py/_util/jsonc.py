"""Reads JSON that has comments and trailing commas. The cost is linear in the text."""

from __future__ import annotations

import json
import re
from typing import Any

MAX_DEPTH = 64

# A string that is not closed ends with its line, and `json` reports it.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"{_STRING}|(?P<drop>//[^\r\n]*|/\*[\s\S]*?(?:\*/|(?P<open>\Z)))")
_TRAILING_COMMA = re.compile(rf"{_STRING}|(?P<drop>,(?=\s*[\]}}]))")
_BRACKET = re.compile(rf"{_STRING}|[][{{}}]")


def as_json(text: str) -> str:
    """Spaces take the place of what is dropped, so lines and columns stay."""
    return _TRAILING_COMMA.sub(_blanked, _COMMENT.sub(_blanked, text))


def parse_jsonc(text: str) -> Any:
    """Raises `ValueError`, which is a `json.JSONDecodeError` if a place is at fault."""
    text, depth = as_json(text), 0
    for token in _BRACKET.finditer(text):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if depth > MAX_DEPTH:
            cause = f"Brackets are nested beyond the maximum depth of {MAX_DEPTH}"
            raise json.JSONDecodeError(cause, text, token.start())
    return json.loads(text)


def _blanked(token: re.Match[str]) -> str:
    if token.groupdict().get("open") is not None:
        raise json.JSONDecodeError("This comment has no closing */", token.string, token.start())
    return re.sub(r"[^\n]", " ", token[0]) if token["drop"] else token[0]
