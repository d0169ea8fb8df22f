"""From bytes to text, and from long text to short."""

from __future__ import annotations

import codecs

_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first.
    "utf-8-sig": (codecs.BOM_UTF8,),
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def encoding_of(start: bytes, otherwise: str = "utf-8") -> str:
    """What a byte order mark at `start` says. That codec also drops the mark."""
    return next((name for name, marks in _MARKS.items() if start.startswith(marks)), otherwise)


def excerpt(text: str, length: int = 300) -> str:
    """One line, which ends in an ellipsis if there was more."""
    line = " ".join(text.split())
    return line if len(line) <= length else f"{line[:length]}…"


def shortened(text: str, length: int) -> str:
    """The start and the end of a long text, with a mark between them."""
    if (left_out := len(text) - length) <= 0:
        return text
    head = length * 3 // 4
    return f"{text[:head]}\n[… {left_out:,} characters left out …]\n{text[head + left_out :]}"
