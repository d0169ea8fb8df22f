"""A cursor over a document, which reads its scalars and skips what lies between them."""

from __future__ import annotations

import re
from typing import Any

from crewai_py.project.yaml.values import Refusal, block_value, fold, plain_value, unescape

QUOTE_IT = "Put the whole value in quotes, or on indented lines below a '>'."

_BLANK = re.compile(r"(?:[ \n]+|#.*)*")
_SPACE = re.compile(r"[ \n]*")
_INDICATORS = r"""-?:,\[\]{}#&*!|>'"%@`"""
# Each pair is for outside and inside brackets: how an unquoted value starts, and one word of it.
_PLAIN_START = (
    re.compile(rf"[^{_INDICATORS} \t\n]|[-?:][^ \t\n]"),
    re.compile(rf"[^{_INDICATORS} \t\n]|-[^ \t\n]"),
)
_PLAIN_WORD = (
    re.compile(r"(?!#)(?:[^ \t\n:]+|:(?=[^ \t\n]))+"),
    re.compile(r"(?!#)(?:[^ \t\n:,?\[\]{}]+|:(?=[^ \t\n,\[\]{}]))+"),
)
_QUOTED = re.compile(r"""'[^']*(?:''[^']*)*'(?!')|"[^"\\]*(?:\\.[^"\\]*)*["]""", re.DOTALL)
_HASHTAG = re.compile(r" (#\w+)")
_BLOCK_HEADER = re.compile(r"([|>](?:[-+]?([1-9])?|([1-9])[-+]))(?: +#.*| *)(?:\n|\Z)")
_LINE = re.compile(r"( *)(.*)(\n?)")


class Scanner:
    """`text` has no line break but "\\n"."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0

    @property
    def char(self) -> str:
        """The next one, or "" at the end."""
        return self.text[self.at : self.at + 1]

    @property
    def column(self) -> int:
        """It costs the line's length, so it is never asked for between brackets."""
        return self.at - self.text.rfind("\n", 0, self.at) - 1

    @property
    def starts_line(self) -> bool:
        return not self.text[self.at - self.column : self.at].strip(" ")

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found

    def skip(self) -> None:
        """Moves past spaces, line breaks and comments."""
        self.take(_BLANK)
        if self.char == "\t":
            raise Refusal("YAML allows no tab here. Replace it with spaces.", self.at)

    def scalar(self, indent: int, *, in_brackets: bool = False) -> Any:
        """A quoted or plain value. A plain one goes on over lines indented beyond `indent`."""
        start = self.at
        if self.char in ("'", '"'):
            return self._quoted()
        if not _PLAIN_START[in_brackets].match(self.text, start):
            raise Refusal(self._bad_start(), start)
        end = start
        while self.take(_PLAIN_WORD[in_brackets]):
            end = self.at
            self.take(_SPACE)
            last_break = self.text.rfind("\n", end, self.at)
            if last_break >= 0 and self.at - last_break - 1 <= indent:
                break
        self.at = end
        if (tag := _HASHTAG.match(self.text, end)) and _is_cut_short(self.text[start:end], tag[1]):
            raise Refusal(
                f"YAML would drop the text from {tag[1][:20]!r} on, as a comment. Put the text "
                "below a '>', or in quotes. For a comment, write a space after the '#'.",
                end,
            )
        return plain_value(fold(self.text[start:end]), start)

    def block_scalar(self, parent: int) -> str:
        """The value at a `>` or `|`, in a collection whose column is `parent`."""
        header = self.take(_BLOCK_HEADER)
        if not header:
            fix = "Move it to the next line and indent it, or put the whole value in quotes."
            raise Refusal(f"No text may follow {self.char!r} on its line. {fix}", self.at)
        indent = max(parent + 1, 1)
        if stated := header[2] or header[3]:
            indent += int(stated) - 1
        elif leading := _SPACE.match(self.text, self.at):
            indent = max(indent, *map(len, leading[0].split("\n")))
        lines = []
        for line in _LINE.finditer(self.text, self.at):
            if line[2] and len(line[1]) < indent:
                break
            lines.append((line[1] + line[2])[indent:] + line[3])
            self.at = line.end()
        return block_value(header[1], "".join(lines))

    def _quoted(self) -> str:
        start = self.at
        found = self.take(_QUOTED)
        if not found:
            raise Refusal(f"The quote {self.char} is never closed. Add the closing one.", start)
        if self.char not in " \t\n:,]}#":
            raise Refusal(
                f"The quoted text ends before {self.text[self.at : self.at + 15]!r}. Close it, "
                "write a quote inside it as '' or \\\", or use indented lines below a '>'.",
                start,
            )
        inside = found[0][1:-1]
        if found[0][0] == '"':
            return unescape(inside, start + 1)
        return fold(inside).replace("''", "'")

    def _bad_start(self) -> str:
        if self.text.startswith("```", self.at):
            return "``` is a Markdown fence. Remove it, or indent it below a '|' if it is text."
        features = {"!": "Tags", "?": "Keys marked with '?'", "%": "Directives"}
        if self.char in features:
            return f"{features[self.char]} are not supported. If this is text, put it in quotes."
        return f"Unquoted text cannot start with {self.char!r} here. {QUOTE_IT}"


def _is_cut_short(text: str, tag: str) -> bool:
    """As in "Write about #bees" and "Ticket #12", but not "true #false"."""
    return " " in text or (text.isalpha() and tag[1:].isdigit())
