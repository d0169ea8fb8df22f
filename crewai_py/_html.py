"""Web pages as readable text, in linear time: `html.parser` is quadratic on some broken pages."""

from __future__ import annotations

import codecs
import contextlib
import html
import re
from collections.abc import Iterator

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


def html_to_text(page: str) -> str:
    """A line for each block, with `#` before headings, `-` before items and `|` between cells."""
    lines: list[tuple[str, bool, list[str]]] = [("", False, [])]  # prefix, verbatim, pieces
    hidden = cells = 0
    verbatim = in_cell = False
    for name, attributes, text in tags(page):
        if name.lstrip("/") in _HIDDEN and not attributes.endswith("/"):
            hidden = max(hidden + (-1 if name[0] == "/" else 1), 0)
        if hidden:
            continue
        verbatim = name == "pre" or (verbatim and name != "/pre")
        gap = _INLINE.get(name, "")
        if name.lstrip("/") in ("tr", "table"):
            cells, in_cell = 0, False
        if name in ("td", "th"):
            gap, cells, in_cell = " | " if cells else "", cells + 1, True
        elif in_cell and name.lstrip("/") in ("p", "div", "br") and not verbatim:
            gap = " "  # The row stays on one line.
        elif _BLOCK.fullmatch(name):
            prefix, _, pieces = lines[-1]
            waiting = prefix if name[0] != "/" and not "".join(pieces).strip() else ""  # <li><p>
            lines.append((_PREFIXES.get(name, waiting), verbatim, []))
        lines[-1][2].append(gap + text)
    return "\n".join(filter(None, (_line(*line) for line in lines)))


def _line(prefix: str, verbatim: bool, pieces: list[str]) -> str:
    text = "".join(pieces)
    text = "\n".join(text.splitlines()).strip("\n") if verbatim else " ".join(text.split())
    return text and prefix + text
