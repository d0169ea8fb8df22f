"""What a task says for a call that a small model proposes. It does no I/O.

Such a model calls whatever it is given, and fills the arguments with something. Both show in the
words: the task does not mention the tool, or does not give the values. Either can mislead
alone, so `json_plan.py` weighs them together, and in doubt has the model asked again.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from crewai_py.llm.messages import ToolSpec
from crewai_py.memory.ranking import terms

_NUMBER = re.compile(r"\d+(?:\.\d+)?(?:e[-+]?\d+)?")
_GROUP_MARK = re.compile(r"(?<=\d)[, ](?=\d{3}\b)")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")
_LOOKUP = re.compile(
    r"(?:the|an?|\w+ of|how|wh(?:at|en|ere|ich|o)|gets?|finds?|looks? up|search(?:es)?|lists?"
    r"|reads?|counts?|calculates?|computes?|compares?|estimates?|fetch(?:es)?|retrieves?|locates?) "
    r"(?!(?:tool|function|helper|utility|action|command|method|way|api|service)\b)",
    re.IGNORECASE,
)
_EFFECT = re.compile(
    r"\b(?:cancel|delete|remove|send|pay|sell|buy|create|update|write|refund|charge|transfer|post"
    r"|save|change|execute|reserve|submit|approve)s?\b",
    re.IGNORECASE,
)
_SAME_START = 5  # Letters, by which "supplier" matches "supplies".
_LONGEST_CODE = 3
_SMALL_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"
_NUMBER_WORDS = {word: number for number, word in enumerate(_SMALL_NUMBERS.split())}


class Evidence:
    """The words and numbers of all that the model was told."""

    def __init__(self, text: str) -> None:
        self._words = _words(text)
        self._text = text.lower()
        foreign = sum(not word.isascii() for word in self._words)
        self.is_foreign = 4 * foreign > len(self._words)
        """Then the model translates, and words show nothing."""
        # "1,200" may be one number or two, and "5 million" or "5%" is given by its digits.
        written = _NUMBER.findall(f"{self._text} {_GROUP_MARK.sub('', self._text)}")
        spelt = (n for word, n in _NUMBER_WORDS.items() if re.search(rf"\b{word}\b", self._text))
        self._digits = {_digits(float(each)) for each in (*written, *spelt)}

    def mentions(self, tool: ToolSpec, beside: Sequence[ToolSpec] = ()) -> int:
        """How many words of its name and description, of those that the tools `beside` lack."""
        return len(self._words & (_words_of([tool]) - _words_of(beside)))

    def names(self, tool: ToolSpec, beside: Sequence[ToolSpec] = ()) -> bool:
        """Whether it has most words of its name, of those that the tools `beside` lack."""
        own = _words(tool.name) - _words_of(beside)
        return 2 * len(own & self._words) > len(own)

    def quotes(self, text: str) -> bool:
        return f'"{text}"' in self._text or f"'{text}'" in self._text

    def gives_all(self, values: Sequence[str | float]) -> bool:
        return all(map(self._gives, values))

    def _gives(self, value: str | float) -> bool:
        if not isinstance(value, str):
            return _digits(value) in self._digits
        if 0 < len(value) <= _LONGEST_CODE:  # It often starts as its word does: "EUR", "euros".
            return bool(re.search(rf"(?<!\w){re.escape(value[:2].lower())}", self._text))
        is_quoted = bool(value) and value.lower() in self._text
        return is_quoted or not self._words.isdisjoint(_words(value))


def reads_like_a_lookup(tool: ToolSpec) -> bool:
    """Only such a tool is ever suggested: "Was the order cancelled?" names `cancel_order` too."""
    said = f"{_CAMEL_CASE.sub(' ', tool.name).replace('_', ' ')} {tool.description}"
    return bool(_LOOKUP.match(tool.description)) and not _EFFECT.search(said)


def required_values(tool: ToolSpec, arguments: Mapping[str, Any]) -> list[str | float]:
    """Those that have to come from somewhere, which one of fixed choices does not."""
    return [
        value
        for name, schema in tool.parameters.get("properties", {}).items()
        if name in tool.parameters.get("required", ()) and "enum" not in schema
        for value in values_in(arguments.get(name))
    ]


def values_in(value: Any) -> Iterator[str | float]:
    """Its texts and numbers, at any depth."""
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from values_in(each)
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        yield value


def _words(text: str) -> set[str]:
    return {term[:_SAME_START] for term in terms(_CAMEL_CASE.sub(" ", text))}


def _words_of(tools: Sequence[ToolSpec]) -> set[str]:
    return _words(" ".join(f"{tool.name} {tool.description}" for tool in tools))


def _digits(number: float) -> str:
    return str(number).partition("e")[0].replace(".", "").strip("-0")
