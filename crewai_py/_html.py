"""Web pages as readable text, in linear time: `html.parser` is quadratic on some broken pages."""

from __future__ import annotations

import codecs
import contextlib
import html
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from crewai_py._text import encoding_of

# Every branch matches whatever follows its start, so nothing is scanned twice.
_MARKUP = re.compile(
    r"<!(?=--).*?(?:--!?>|\Z)|<[!?][^>]*>?"
    r"""|<(/?[a-zA-Z][^\s/>]*)((?:[^>=]+|=\s*(?:"[^"]*"?|'[^']*'?)?)*+)>?""",
    re.DOTALL,
)
_CODE_ENDS = {name: re.compile(rf"</{name}\b|\Z", re.IGNORECASE) for name in ("script", "style")}
_HIDDEN = ("template", "svg", "select", "iframe")
_BLOCK = re.compile(
    r"/?(?:address|article|aside|blockquote|br|caption|d[dlt]|details|div|fieldset|figcaption"
    r"|figure|footer|form|h[1-6r]|header|li|main|nav|[ou]l|p|pre|section|summary|table|title|tr)"
)
_PREFIXES = {"li": "- ", **{f"h{level}": "#" * level + " " for level in range(1, 7)}}
_INLINE = {"sup": "^", "button": " ", "/button": " ", "img": " "}  # 10<sup>2</sup> is not 102.
_STRUCK = dict.fromkeys(("del", "/del", "s", "/s", "strike", "/strike"), "~~")
_IN_ROW = re.compile("/?(?:p|div|br)")
_IN_WHOLE_ROW = re.compile("/?(?:p|div|br|li|[ou]l|d[dlt])")
_DECLARED = re.compile(rb"""<(?:meta[^<>]*charset|\?xml[^<>]*encoding)\s*=["'\s]*([\w-]+)""", re.I)
# Browsers read these names as a larger set, and pages rely on that.
_WIDER = {"ascii": "cp1252", "iso8859-1": "cp1252", "gb2312": "gb18030", "shift_jis": "cp932"}
_CHARSET = re.compile("utf-(8|16|32)|ascii|iso|cp|euc|gb|big5|shift|koi|mac|tis")  # Not "hex".


def decode_page(body: bytes, charset: str | None = None) -> str:
    """By its byte order mark, the header's `charset`, its own declaration, or else as UTF-8."""
    declared = _DECLARED.search(body[:4096])
    # A page whose declaration could be read as ASCII is not in UTF-16, whatever it says.
    own = declared[1].decode() if declared and b"utf-16" not in declared[1].lower() else None
    return body.decode(encoding_of(body, _codec(charset) or _codec(own) or "utf-8"), "replace")


def _codec(label: str | None) -> str | None:
    with contextlib.suppress(LookupError, ValueError):
        if _CHARSET.match(name := codecs.lookup(label or "").name):
            return _WIDER.get(name, name)
    return None


def tags(page: str) -> Iterator[tuple[str, str, str]]:
    """Each tag's name ("a", "/a", or "" for a comment), its attributes, and the text after it."""
    name, attributes, at = "", "", 0
    while True:
        found = _MARKUP.search(page, at)
        yield name, attributes, _unescape(page[at : found.start() if found else None])
        if not found:
            return
        name, attributes, at = (found[1] or "").lower(), found[2] or "", found.end()
        if name in _CODE_ENDS and not attributes.endswith("/"):
            at = next(_CODE_ENDS[name].finditer(page, at)).start()


def attribute(attributes: str, name: str) -> str:
    found = re.search(rf"""\s{name}\s*=\s*(?:"([^"]*)|'([^']*)|(\S*))""", attributes, re.I)
    return _unescape("".join(found.groups(""))) if found else ""


def _unescape(text: str) -> str:
    # `int` refuses a number of thousands of digits.
    return html.unescape(re.sub(r"&#\d{20,};?", "\ufffd", text)) if "&" in text else text


@dataclass(slots=True)
class Line:
    """A block of the page, or a row of a table."""

    prefix: str = ""
    verbatim: bool = False
    table: int = 0
    """The same for the rows of one table."""
    parts: list[tuple[str | None, list[str]]] = field(default_factory=lambda: [(None, [])])
    """The pieces of text before any cell, and then each cell's attributes and pieces."""

    def __str__(self) -> str:
        text = "".join(piece for _, pieces in self.parts for piece in pieces)
        text = "\n".join(text.splitlines()).strip("\n") if self.verbatim else " ".join(text.split())
        return text and self.prefix + text


def html_to_text(page: str) -> str:
    """A line for each block, with `#` before headings, `-` before items and `|` between cells."""
    return "\n".join(filter(None, map(str, html_lines(page))))


def html_lines(page: str, *, exact: bool = False) -> Iterator[Line]:
    """With `exact`, a list in a cell stays in its row, and struck text is marked as in Markdown."""
    inline, in_row = (_INLINE | _STRUCK, _IN_WHOLE_ROW) if exact else (_INLINE, _IN_ROW)
    line = Line()
    hidden = cells = table = 0
    verbatim = False
    for name, attributes, text in tags(page):
        if name.lstrip("/") in _HIDDEN and not attributes.endswith("/"):
            hidden = max(hidden + (-1 if name[0] == "/" else 1), 0)
        if hidden:
            continue
        verbatim = name == "pre" or (verbatim and name != "/pre")
        gap = inline.get(name, "")
        if name.lstrip("/") in ("tr", "table"):
            cells, table = 0, table + name.endswith("table")
        if name in ("td", "th"):
            gap, cells = " | " if cells else "", cells + 1
            line.parts.append((attributes, []))
        elif cells and in_row.fullmatch(name) and not verbatim:
            gap = " "  # The row stays on one line.
        elif _BLOCK.fullmatch(name):
            yield line
            waiting = line.prefix if name[0] != "/" and not str(line).strip() else ""  # <li><p>
            line = Line(_PREFIXES.get(name, waiting), verbatim, table)
        line.parts[-1][1].append(gap + text)
    yield line
