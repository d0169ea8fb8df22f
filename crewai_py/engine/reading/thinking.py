"""Takes a model's `<think>` text out of its reply."""

from __future__ import annotations

import re

_TOKEN = re.compile(r"<(/?)think(?:ing)?>|\\.|[\n\"`]", re.IGNORECASE)
_CLOSING = re.compile(r"</think(?:ing)?>", re.IGNORECASE)


def without_thinking(text: str) -> str | None:
    """None if a block is never closed: then nothing in the reply can be trusted to be meant.

    A tag within quotes or backticks on its line is being talked about, and stays.
    """
    if "<" not in text:
        return text
    kept: list[str] = []
    start = at = 0
    quote = ""
    while token := _TOKEN.search(text, at):
        at = token.end()
        if token[0] in ("\n", quote):
            quote = ""
        elif token[0] in ('"', "`"):
            quote = quote or token[0]
        elif token[0].startswith("<") and not quote:
            if token[1]:  # The server's template had opened the block.
                kept.clear()
            elif closing := _CLOSING.search(text, at):
                kept.append(text[start : token.start()])
                at = closing.end()
            else:
                return None
            start = at
    return "".join([*kept, text[start:]])
