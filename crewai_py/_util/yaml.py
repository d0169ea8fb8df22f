"""Reads the YAML that people write by hand.

The one invariant: a document gives what PyYAML's `safe_load` gives, or is refused with its line
and the fix. So where PyYAML departs from the YAML specification, we follow PyYAML. The cost is
linear in the text.
"""

from __future__ import annotations

import contextlib
import datetime
import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from crewai_py._util.checks import expect, suggestion
from crewai_py._util.text import encoding_of, excerpt
from crewai_py.errors import ConfigError

_MAX_BYTES = 1_000_000

_MAX_DEPTH = 50
_MAX_WARNINGS = 10
_MAX_EXPANSION = 10_000_000
"""Characters that all aliases may stand for. A short file can otherwise name gigabytes."""
_MAX_KEY = 1024  # PyYAML looks no further for a key's colon.

_OnRepeat = Callable[[Any, int, int], None]
"""Gets a key that a mapping has again, with the index of its earlier place and of this one."""

_QUOTE_IT = "Put the whole value in quotes, or on indented lines below a '>'."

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

# PyYAML refuses most of these. The rest it takes for line breaks, or leaves out of its columns.
_UNREADABLE = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]")
_OPENING = re.compile(r"(?: *(?:#.*)?\n)*---(?= *(?:\n|\Z)| +#)")
_MARKER = re.compile(r"^(?:---|\.\.\.)(?![^ \t\n])", re.MULTILINE)
_CLOSING = re.compile(r"\.\.\.(?:[ \n]|#.*(?:\n|\Z))*")
_CONTENT = re.compile(r"^ *[^ \n#]", re.MULTILINE)
_DASH = re.compile(r"-(?![^ \t\n])")
_COLON = re.compile(r" *:(?![^ \t\n])")
_BRACKETED_COLON = re.compile(r" *:")
_NAME = re.compile(r"[&*]([0-9A-Za-z_-]+)(?![^ \n,\]}])")
_FALSE_SPACE = re.compile(r"(?:[\w-]+:)?([^\S \t\n])")
_MERGE_KEY = re.compile(r"<<(?= *:[ \n])")
_MERGE = object()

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


def load_yaml(path: str | os.PathLike[str]) -> Any:
    """What PyYAML's `safe_load` gives for the file, or a `ConfigError` with line, cause and fix."""
    expect(isinstance(path, str | os.PathLike), "load_yaml()", "a path", path)
    return read_yaml(read_text(Path(path), "Pass long texts as inputs."), os.fspath(path))


def read_yaml(text: str, source: str) -> Any:
    """The same for a text. `source` names it in messages."""
    if len(text) > _MAX_BYTES:
        raise ConfigError(f"{source} is over {_MAX_BYTES:,} characters. Pass long texts as inputs.")
    text = re.sub(r"\r\n?", "\n", text)
    repeats: list[tuple[Any, ...]] = []
    try:
        content = parse_yaml(text, lambda *repeat: repeats.append(repeat))
    except YamlError as error:
        raise ConfigError(f"{source}, line {_line(text, error.at)}: {error}") from None
    for key, earlier, at in repeats[:_MAX_WARNINGS]:
        logging.getLogger("crewai_py").warning(
            f"{source}, line {_line(text, at)}: The key {key!r} replaces the one on line "
            f"{_line(text, earlier)}. Rename or remove one of them, or check their indentation."
        )
    return content


def _line(text: str, at: int) -> int:
    return text.count("\n", 0, at) + 1


def no_such_file(path: Path) -> str:
    """A message, which offers the nearest YAML file in the same folder or the one above."""
    import difflib

    folders = (path.parent.parent, path.parent)
    names = {each.name: each for folder in folders for each in folder.glob("*.y*ml")}
    nearest = difflib.get_close_matches(path.name, names, n=1, cutoff=0.75)
    return f"There is no file {path}." + (f" Did you mean {names[nearest[0]]}?" if nearest else "")


def read_text(path: Path, if_too_large: str) -> str:
    """With "\\n" for every line break. `if_too_large` is the advice for such a file."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except FileNotFoundError:
        raise ConfigError(no_such_file(path)) from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} cannot be read: {error}") from error
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"{path} is over {_MAX_BYTES:,} bytes. {if_too_large}")
    try:
        return re.sub(r"\r\n?", "\n", data.decode(encoding_of(data)))
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        cause = f"The text is not valid {error.encoding.upper()}. Save the file as UTF-8."
        raise ConfigError(f"{path}, line {line}: {cause}") from None


def parse_yaml(text: str, on_repeat: _OnRepeat = lambda *_: None) -> Any:
    """Raises `YamlError`. `text` has no line break but "\\n"."""
    if odd := _UNREADABLE.search(text):
        cause = f"There is an invisible character, U+{ord(odd[0]):04X}."
        raise YamlError(f"{cause} Remove it, and save the file as UTF-8.", odd.start())
    start = opening.end() if (opening := _OPENING.match(text)) else 0
    if marker := _MARKER.search(text, start):
        has_begun = opening or _CONTENT.search(text, 0, marker.start())
        if not (has_begun and _CLOSING.fullmatch(text, marker.start())):
            cause = f"A file holds one document, and {marker[0]!r} starts or ends another."
            raise YamlError(f"{cause} Remove it, or indent it if it is text.", marker.start())
        text = text[: marker.start()]
    return _Parser(text, on_repeat).document(start)


class YamlError(Exception):
    """Why a document is not read, and the index of the character at fault."""

    def __init__(self, cause: str, at: int) -> None:
        super().__init__(cause)
        self.at = at


class _Scanner:
    """A cursor over a document, which reads its scalars and skips what lies between them."""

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
            raise YamlError("YAML allows no tab here. Replace it with spaces.", self.at)

    def scalar(self, indent: int, *, in_brackets: bool = False) -> Any:
        """A quoted or plain value. A plain one goes on over lines indented beyond `indent`."""
        start = self.at
        if self.char in ("'", '"'):
            return self._quoted()
        if not _PLAIN_START[in_brackets].match(self.text, start):
            raise YamlError(self._bad_start(), start)
        end = start
        while self.take(_PLAIN_WORD[in_brackets]):
            end = self.at
            self.take(_SPACE)
            last_break = self.text.rfind("\n", end, self.at)
            if last_break >= 0 and self.at - last_break - 1 <= indent:
                break
        self.at = end
        if (tag := _HASHTAG.match(self.text, end)) and _is_cut_short(self.text[start:end], tag[1]):
            raise YamlError(
                f"YAML would drop the text from {tag[1][:20]!r} on, as a comment. Put the text "
                "below a '>', or in quotes. For a comment, write a space after the '#'.",
                end,
            )
        return _plain_value(_fold(self.text[start:end]), start)

    def block_scalar(self, parent: int) -> str:
        """The value at a `>` or `|`, in a collection whose column is `parent`."""
        header = self.take(_BLOCK_HEADER)
        if not header:
            fix = "Move it to the next line and indent it, or put the whole value in quotes."
            raise YamlError(f"No text may follow {self.char!r} on its line. {fix}", self.at)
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
        return _block_value(header[1], "".join(lines))

    def _quoted(self) -> str:
        start = self.at
        found = self.take(_QUOTED)
        if not found:
            raise YamlError(f"The quote {self.char} is never closed. Add the closing one.", start)
        if self.char not in " \t\n:,]}#":
            raise YamlError(
                f"The quoted text ends before {self.text[self.at : self.at + 15]!r}. Close it, "
                "write a quote inside it as '' or \\\", or use indented lines below a '>'.",
                start,
            )
        inside = found[0][1:-1]
        if found[0][0] == '"':
            return _unescape(inside, start + 1)
        return _fold(inside).replace("''", "'")

    def _bad_start(self) -> str:
        if self.text.startswith("```", self.at):
            return "``` is a Markdown fence. Remove it, or indent it below a '|' if it is text."
        features = {"!": "Tags", "?": "Keys marked with '?'", "%": "Directives"}
        if self.char in features:
            return f"{features[self.char]} are not supported. If this is text, put it in quotes."
        return f"Unquoted text cannot start with {self.char!r} here. {_QUOTE_IT}"


class _Anchor(NamedTuple):
    value: Any
    size: int
    height: int


class _Parser(_Scanner):
    """Reads collections by recursive descent."""

    def __init__(self, text: str, on_repeat: _OnRepeat) -> None:
        super().__init__(text)
        self._on_repeat = on_repeat
        self._anchors: dict[str, _Anchor | None] = {}  # None while its value is being read.
        self._parts: dict[int, list[Any]] = {}  # By id: a mapping, and all merged into it.
        self._depth = self._deepest = self._expansion = 0

    def document(self, start: int) -> Any:
        self.at = start
        value = self._block(-1)
        self._continues(-1)
        return value

    # Structure by indentation. `parent` is the column of the enclosing collection.

    def _block(self, parent: int, *, after_key: bool = False, inline: bool = False) -> Any:
        """Any value. With `inline`, no collection may start on the current line."""
        self.skip()
        if not self.char:
            return None
        start, column, dash = self.at, self.column, _DASH.match(self.text, self.at)
        if self.starts_line:
            inline = False
            if column < parent or (column == parent and not (dash and after_key)):
                return None
        if dash and not inline:
            return self._sequence(column)
        if self.char == "&":
            return self._anchored(lambda: self._block(parent, after_key=after_key, inline=True))
        if self.char in "|>":
            return self.block_scalar(parent)
        if self.char in "[{*":
            return self._bracketed()
        value = None if self.take(_MERGE_KEY) else self.scalar(parent)
        if not _COLON.match(self.text, self.at):
            return value
        if inline or "\n" in self.text[start : self.at]:
            self._refuse_false_space(start)
            raise self._stray_colon(start)
        self.at = start  # It was the first key.
        return self._mapping(self._block_pairs(column))

    def _sequence(self, column: int) -> list[Any]:
        items = []
        with self._nested():
            while self.take(_DASH):
                items.append(self._block(column))
                if not self._continues(column):
                    break
        return items

    def _block_pairs(self, column: int) -> Iterator[tuple[int, Any, Any]]:
        while True:
            start = self.at
            if _DASH.match(self.text, start):
                raise YamlError("A list item stands among keys. Indent it below its key.", start)
            key = self._key(column, _COLON)
            yield start, key, self._block(column, after_key=True, inline=True)
            if not self._continues(column):
                return

    def _continues(self, column: int) -> bool:
        """After a value: whether the collection at `column` has another line."""
        self.skip()
        if not self.char:
            return False
        if not self.starts_line:
            rest = excerpt(self.text[self.at :].partition("\n")[0], 30)
            raise YamlError(f"{rest!r} follows a value that has ended. {_QUOTE_IT}", self.at)
        if self.column > column:
            fix = "Line it up with the keys, items or text that it belongs to."
            raise YamlError(f"The line's indentation fits nothing above it. {fix}", self.at)
        return self.column == column

    def _stray_colon(self, start: int) -> YamlError:
        cause = f"A colon in unquoted text is taken for the end of a key. {_QUOTE_IT}"
        if "\n" in self.text[start : self.at]:
            cause += " If this is a key, check its indentation and the colon of the key above."
        return YamlError(cause, self.at)

    # Structure by brackets, inside which indentation means nothing.

    def _bracketed(self) -> Any:
        if self.char == "[":
            with self._nested():
                return [self._bracketed() for _ in self._items("]")]
        if self.char == "{":
            return self._mapping(self._bracketed_pairs())
        if self.char == "&":
            return self._anchored(self._bracketed)
        return self._alias() if self.char == "*" else self.scalar(-1, in_brackets=True)

    def _bracketed_pairs(self) -> Iterator[tuple[int, Any, Any]]:
        for start in self._items("}"):
            key = self._key(-1, _BRACKETED_COLON)
            self.skip()
            yield start, key, None if self.char in ",}" else self._bracketed()

    def _items(self, closer: str) -> Iterator[int]:
        """Stops at the start of each item, for the caller to read it."""
        start = self.at
        while self.char != closer:
            self.at += 1  # The opening bracket, or a comma.
            self.skip()
            if self.char not in ("", closer):
                yield self.at
                self.skip()
            if self.char not in (",", closer):
                found = repr(self.char) if self.char else "the end of the file"
                cause = f"{self.text[start]!r} needs a ',' or a {closer!r} before {found}."
                raise YamlError(f"{cause} If this is text, put it in quotes.", start)
        self.at += 1

    # What both share.

    def _key(self, column: int, colon: re.Pattern[str]) -> Any:
        start, in_brackets = self.at, colon is _BRACKETED_COLON
        self._refuse_false_space(start)
        if self.char not in "[{":
            key = _MERGE if self.take(_MERGE_KEY) else self.scalar(column, in_brackets=in_brackets)
            if "\n" not in self.text[start : self.at] and self.take(colon):
                if self.at - start > _MAX_KEY:
                    raise YamlError(f"A key is over {_MAX_KEY} characters long. {_QUOTE_IT}", start)
                if isinstance(key, int) and abs(key) >= 10**18:  # They can all share one hash.
                    raise YamlError("A key is a number of over 18 digits. Put it in quotes.", start)
                return key
        if in_brackets:
            cause = "A value that starts with '{', as {topic} does, is taken for a mapping."
            raise YamlError(f"{cause} {_QUOTE_IT}", start)
        self.skip()  # A tab before the colon has a better message.
        fix = "Write a colon and a space after a key, or indent the line if it is part of a text."
        raise YamlError(f"Expected 'key: value'. {fix}", start)

    def _refuse_false_space(self, key_start: int) -> None:
        """Text copied from a web page has no-break spaces, which YAML takes for letters."""
        if found := _FALSE_SPACE.match(self.text, key_start):
            cause = f"U+{ord(found[1]):04X} looks like a space, but is not one."
            raise YamlError(f"{cause} Type the spaces around the key again.", key_start)

    def _mapping(self, pairs: Iterator[tuple[int, Any, Any]]) -> dict[Any, Any]:
        own: dict[Any, Any] = {}
        starts: dict[Any, int] = {}
        with self._nested():
            for start, key, value in pairs:
                if key is _MERGE and key in own:
                    raise YamlError("'<<' is given twice. Write one, as in '<<: [*a, *b]'.", start)
                if key in own:
                    self._on_repeat(key, starts[key], start)
                own[key], starts[key] = value, start
        return self._merged(own, starts[_MERGE]) if _MERGE in own else own

    def _merged(self, own: dict[Any, Any], at: int) -> dict[Any, Any]:
        named = own.pop(_MERGE)
        sources = named if isinstance(named, list) else [named]
        if not all(isinstance(source, dict) for source in sources):
            raise YamlError("'<<' takes mappings, as in '<<: *defaults'.", at)
        parts = [part for each in sources for part in self._parts.get(id(each), [each])]
        if len(set(map(id, parts))) < len(parts):  # PyYAML then lets the wrong value win.
            raise YamlError("'<<' merges one mapping twice, maybe through another. Drop one.", at)
        whole = {key: value for each in [*sources[::-1], own] for key, value in each.items()}
        self._parts[id(whole)] = [whole, *parts]
        return whole

    def _anchored(self, read: Callable[[], Any]) -> Any:
        start, name = self.at, self._name()
        if name in self._anchors:
            raise YamlError(f"There are two anchors &{name}. Rename one.", start)
        self.skip()
        if self.char in ("&", "*"):
            raise YamlError(f"&{name} is followed by another anchor or an alias. Keep one.", start)
        self._anchors[name] = None
        expansion, deepest, self._deepest = self._expansion, self._deepest, self._depth
        value = read()
        size = self.at - start + self._expansion - expansion
        self._anchors[name] = _Anchor(value, size, self._deepest - self._depth)
        self._deepest = max(deepest, self._deepest)
        return value

    def _alias(self) -> Any:
        start, name = self.at, self._name()
        anchor = self._anchors.get(name)
        if anchor is None:
            known = [each for each, value in self._anchors.items() if value]
            fix = suggestion(name, known) if known else "If this is text, put it in quotes."
            raise YamlError(f"No anchor &{name} is complete before *{name}. {fix}", start)
        self._expansion += anchor.size
        if self._expansion > _MAX_EXPANSION:
            cause = f"Aliases stand for over {_MAX_EXPANSION:,} characters. Use fewer."
            raise YamlError(cause, start)
        with self._nested(anchor.height):
            return anchor.value

    def _name(self) -> str:
        if found := self.take(_NAME):
            return found[1]
        raise YamlError(f"Unquoted text cannot start with {self.char!r}. {_QUOTE_IT}", self.at)

    @contextlib.contextmanager
    def _nested(self, levels: int = 1) -> Iterator[None]:
        self._depth += levels
        self._deepest = max(self._deepest, self._depth)
        if self._depth > _MAX_DEPTH:
            raise YamlError(f"Values are nested over {_MAX_DEPTH} deep. Flatten them.", self.at)
        yield
        self._depth -= levels


def _is_cut_short(text: str, tag: str) -> bool:
    """As in "Write about #bees" and "Ticket #12", but not "true #false"."""
    return " " in text or (text.isalpha() and tag[1:].isdigit())


def _plain_value(word: str, at: int) -> Any:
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
    raise YamlError(f"YAML takes {word[:40]} for {kind}. Put it in quotes.", at)


def _fold(text: str) -> str:
    """Joins the lines of a plain or quoted value: one break is a space, a blank line a break."""
    return _GAP.sub(lambda gap: _folded(gap[0]), text) if "\n" in text else text


def _unescape(text: str, at: int) -> str:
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
            raise YamlError(f"{piece} is not a valid escape. {fix}", at + found.start())
        return _ESCAPES[piece[1]]

    return _GAP_OR_ESCAPE.sub(replacement, text)


def _block_value(header: str, lines: str) -> str:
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
    if not breaks:
        return gap
    return " " if breaks == 1 else "\n" * (breaks - 1)
