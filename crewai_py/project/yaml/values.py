"""What a piece of text stands for: unquoted words by YAML 1.1, and the folding of lines."""

from __future__ import annotations

import datetime
import re
from collections.abc import Callable
from typing import Any

_WORDS = {
    spelling: value
    for value, words in [(True, "true yes on"), (False, "false no off"), (None, "null ~")]
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
}
_EXPONENT = r"(?:[eE][-+][0-9]+)?"
_FORMS: dict[str, Callable[[str], Any]] = {
    r"[-+]?(?:0|[1-9][0-9_]*|0b[01_]+|0x[0-9a-fA-F_]+)": lambda word: int(word, 0),
    r"[-+]?0[0-7_]+": lambda word: int(word, 8),
    rf"[-+]?[0-9][0-9_]*\.[0-9_]*{_EXPONENT}|\.[0-9][0-9_]*{_EXPONENT}": float,
    r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)": lambda word: float(word.replace(".", "")),
    r"[0-9]{4}-[0-9]{2}-[0-9]{2}": datetime.date.fromisoformat,
}
_SIXTIES = r"(?::[0-5]?[0-9])+"
_UNSUPPORTED = {
    rf"[-+]?(?:[1-9][0-9_]*{_SIXTIES}|[0-9][0-9_]*{_SIXTIES}\.[0-9_]*)": "a number in base 60",
    r"[0-9]{4}(?:-[0-9]{1,2}){2}(?:[Tt]| +)[0-9]{1,2}(?::[0-9]{2}){2}(?:\.[0-9]*)?"
    r"(?: *(?:Z|[-+][0-9]{1,2}(?::[0-9]{2})?))?": "a timestamp",
    r"=|<<": "a special key",
}
_TYPED = re.compile("|".join([*_FORMS, *_UNSUPPORTED]))
_ESCAPES = dict(
    zip('0abt\tnvfre "/\\N_LP', '\0\a\b\t\t\n\v\f\r\x1b "/\\\x85\xa0\u2028\u2029', strict=True)
)
_HEX = "[0-9a-fA-F]"
_GAP = re.compile(r"[ \t\n]+")
_GAP_OR_ESCAPE = re.compile(
    rf"[ \t\n]+|\\(?:\n[ \t\n]*|x{_HEX}{{2}}|(?:u|U000{_HEX}|U0010){_HEX}{{4}}|.)"
)
_FOLDED_BREAK = re.compile(r"^([^ \t\n].*)\n(\n*)(?=[^ \t\n])", re.MULTILINE)


class Refusal(Exception):
    """Why a document is not read, and the index of the character at fault."""

    def __init__(self, cause: str, at: int) -> None:
        super().__init__(cause)
        self.at = at


def plain_value(word: str, at: int) -> Any:
    """The boolean, null, number, date or text that an unquoted `word` is."""
    if not _TYPED.fullmatch(word):
        return _WORDS.get(word, word)
    for form, convert in _FORMS.items():
        if re.fullmatch(form, word):
            try:
                return convert(word.replace("_", ""))
            except ValueError:
                break
    kinds = (kind for form, kind in _UNSUPPORTED.items() if re.fullmatch(form, word))
    kind = next(kinds, "a number or a date, but it is not a valid one")
    raise Refusal(f"YAML takes {word[:40]} for {kind}. Put it in quotes.", at)


def fold(text: str) -> str:
    """Joins the lines of a plain or quoted value: one break is a space, a blank line a break."""
    return _GAP.sub(lambda gap: _folded(gap[0]), text) if "\n" in text else text


def unescape(text: str, at: int) -> str:
    """The value of `text`, which stood between double quotes from the index `at`."""

    def replacement(found: re.Match[str]) -> str:
        piece = found[0]
        if piece[0] != "\\":
            return _folded(piece)
        if piece[1] == "\n":
            return "\n" * (piece.count("\n") - 1)
        if len(piece) > 2:
            return chr(int(piece[2:], 16))
        if piece[1] not in _ESCAPES:
            fix = "Double the backslash, or use single quotes."
            raise Refusal(f"{piece} is not a valid escape. {fix}", at + found.start())
        return _ESCAPES[piece[1]]

    return _GAP_OR_ESCAPE.sub(replacement, text)


def block_value(header: str, lines: str) -> str:
    """The value of the unindented `lines` under a header such as `>` or `|-`."""
    body = lines.rstrip("\n")
    breaks = lines[len(body) :]
    if ">" in header:  # Lines that are indented further keep their breaks.
        body = _FOLDED_BREAK.sub(lambda line: line[1] + (line[2] or " "), body)
    if "+" in header:
        return body + breaks
    return body + breaks[:1] if body and "-" not in header else body


def _folded(gap: str) -> str:
    breaks = gap.count("\n")
    return gap if not breaks else "\n" * (breaks - 1) or " "
