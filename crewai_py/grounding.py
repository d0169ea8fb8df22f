"""A guardrail that needs no model: an answer's numbers, URLs and quotations must have a source."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

from crewai_py._keywords import strict_keywords
from crewai_py.guardrails import Guardrail
from crewai_py.run.context import RunContext
from crewai_py.run.outputs import TaskOutput

_MAX_NAMED = 15
_URL = re.compile(
    r"(?<![a-z0-9])(?:https?://|www\.)"
    r"(?:(?![,;]https?:)[^\s<>\"'`()\[\]{}|\\“”‘’«»„—…。，、；：！？（）「」]|\([^\s()]*\))+",
    re.IGNORECASE,
)
_QUOTATION = re.compile(
    r'(?<![\w"])"([^"\n]+)"|“([^“”\n]+)”|„([^„“\n]+)“|«([^«»\n]+)»|「([^「」\n]+)」'
)
_CODE = re.compile(r"```.*?```|`[^`\n]+`", re.DOTALL)
_SCALES = {"thousand": 3, "k": 3, "million": 6, "m": 6, "billion": 9, "bn": 9, "b": 9}
_CURRENCIES = ("USD", "EUR", "GBP", "CHF", "Rs")
_NUMBER = re.compile(
    r"(?P<digits>(?<![^\s($])\.\d+(?![.,]?\d)"
    r"|\d+(?:[.,]\d+|['’\u00a0\u202f\u2009]\d{3}(?!\d))*(?:[eE][+-]\d\d?\b)?)"
    r"(?:(?P<scale>\s?(?:[Tt]housand|[Mm]illion|[Bb]illion|bn)|[kKMB])\b)?"
)
_NUMBERING = re.compile(
    r"(?:^[ \t>#*_-]*(?:Step )?(?P<first>\d{1,3})(?:\.\d{1,2})*[.):]|(?<!\S)\(?(?P<inline>\d\d?)\))"
    r"(?=[*_]*[ \t]+\S)",
    re.MULTILINE,
)
_CITATION = re.compile(r"(?<=\S) ?\[\^?\d\d?\]")


@strict_keywords
def grounded(*, allow: Iterable[object] = (), max_retries: int | None = None) -> Guardrail:
    """Rejects an answer with a number, URL or quotation that no fact, tool result or input has.

    `allow` holds further values and texts that count as a source.
    """
    allowed = [allow] if isinstance(allow, str) else list(allow)

    def check(output: TaskOutput, context: RunContext[Any]) -> tuple[bool, str | None]:
        sources = _Sources(
            [*allowed, *context.evidence, output.description, output.expected_output]
        )
        claims = (claim for text in _texts(output.raw, keys=False) for claim in sources.lack(text))
        unfounded = list(dict.fromkeys(claims))
        if not unfounded:
            return True, None
        more = f", and {len(unfounded) - _MAX_NAMED} more" if unfounded[_MAX_NAMED:] else ""
        return False, (
            f"No fact, tool result or input has: {'; '.join(unfounded[:_MAX_NAMED])}{more}. "
            "Use only what they say, exactly as they say it, or leave it out."
        )

    return Guardrail(check, name="grounded", max_retries=max_retries)


class _Sources:
    def __init__(self, sources: Iterable[object]) -> None:
        texts = [text for source in sources for text in _texts(source, keys=True)]
        self._urls = {_plain_url(url) for text in texts for url in _urls_in(text)}
        self._numbers = {number for text in texts for number in _numbers_in(text)}
        self._words = "\n".join(f" {_plain_words(text)} " for text in texts)

    def lack(self, text: str) -> Iterator[str]:
        """The claims in `text` that no source has."""
        for url in _URL.findall(text):
            if _plain_url(url) not in self._urls:
                yield url.rstrip(".,;:!?*_")[:200]
        for found in _QUOTATION.finditer(_CODE.sub("", text)):
            quotation = found[found.lastindex or 0]
            if _is_quotation(quotation) and not self._has_quotation(quotation):
                yield f'"{quotation[:200]}"'
        prose = _without_numbering(_URL.sub(" ", text))
        for found in _NUMBER.finditer(prose):
            in_a_name = re.match(
                r"[A-Za-z]\d\d?(?![\d.,]*\d)", prose[found.start() - 1 : found.end()]
            ) and not prose.endswith(_CURRENCIES, 0, found.start())
            readings = _readings(found["digits"])
            readings += _scaled(readings, found["scale"])
            if not in_a_name and not any(self._numbers.issuperset(each) for each in readings):
                yield found[0][:50]

    def _has_quotation(self, quotation: str) -> bool:
        pieces = map(_plain_words, re.split(r"\.\.\.|…", quotation))
        # Scripts with no spaces have no word boundaries to respect.
        return all((f" {p} " if p.isascii() else p) in self._words for p in pieces if p)


def _texts(value: Any, keys: bool, depth: int = 0) -> Iterator[str]:
    """The texts in `value`. JSON is opened, so that its quotes and commas are not read as prose."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "[", '"') and depth < 50:
        try:
            parsed = json.loads(value, parse_float=str, parse_int=str)
            value = value if isinstance(parsed, str) else parsed
        except (ValueError, RecursionError):
            pass
    if isinstance(value, dict) and depth < 100:
        value = [*value, *value.values()] if keys else list(value.values())
    if isinstance(value, list | tuple) and depth < 100:
        for item in value:
            yield from _texts(item, keys, depth + 1)
    elif value is not None:
        yield str(value)


def _urls_in(text: str) -> Iterator[str]:
    """In HTML a URL is escaped, and in a CSV row it runs into the next cell."""
    for url in _URL.findall(text):
        yield from (url, url.replace("&amp;", "&"), url.partition(",")[0], url.partition(";")[0])


def _numbers_in(text: str) -> Iterator[Decimal | str]:
    for found in _NUMBER.finditer(text):
        digits = found["digits"]
        readings = _readings(digits)
        around = text[max(found.start() - 1, 0) : found.end() + 2]
        if around.startswith(",") or re.search(r"\d,[^\s\d]$", around):  # The cells of a CSV row.
            readings += [each for cell in digits.split(",") for each in _readings(cell)]
        for reading in _scaled(readings, found["scale"]) or readings:
            yield from reading


def _readings(digits: str) -> list[tuple[Decimal | str, ...]]:
    """What `digits` can mean. "3,5" is one number or two; "1.2.3" is none, and stays text."""
    digits = re.sub(r"[^\d.,eE+-]", "", digits)
    if re.fullmatch(r"\d{1,3}(,\d{2,3})*,\d{3}(\.\d+)?|(\d*\.)?\d+([eE].*)?", digits):
        return [(Decimal(digits.replace(",", "")),)]
    readings: list[tuple[Decimal | str, ...]] = []
    if re.fullmatch(r"\d{1,3}(\.\d{3})+(,\d+)?|\d+,\d+", digits):
        readings.append((Decimal(digits.replace(".", "").replace(",", ".")),))
    if "," in digits and not (readings and "." in digits):
        readings.append(tuple(_readings(part)[0][0] for part in digits.split(",")))
    return readings or [(digits,)]


def _scaled(
    readings: list[tuple[Decimal | str, ...]], scale: str | None
) -> list[tuple[Decimal | str, ...]]:
    number = readings[0][0]
    if scale and isinstance(number, Decimal):
        return [(number * 10 ** _SCALES[scale.strip().lower()],)]
    return []


def _without_numbering(text: str) -> str:
    """Numbering counts up from 1, which tells it from a sentence that starts with a figure."""
    next_numbers = {0, 1}

    def drop(found: re.Match[str]) -> str:
        number = int(found["first"] or found["inline"])
        if number not in next_numbers:
            return found[0]
        next_numbers.add(number + 1)
        return ""

    return _NUMBERING.sub(drop, _CITATION.sub(" ", text))


def _is_quotation(text: str) -> bool:
    """One word in quotes is usually a name or irony."""
    return len(text.split()) > 1 or (len(text) > 5 and unicodedata.east_asian_width(text[0]) == "W")


def _plain_url(url: str) -> str:
    rest = re.sub(r"^(https?://)?(www\.)?", "", url.rstrip(".,;:!?*_"), flags=re.IGNORECASE)
    host, _, path = rest.partition("#")[0].partition("/")
    return f"{host.lower()}/{unquote(path)}".rstrip("/")


def _plain_words(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).casefold()))
