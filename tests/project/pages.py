"""Reads the README and the manual. As a program, it runs one page's Python blocks."""

import contextlib
import io
import re
import sys
import types
from pathlib import Path
from typing import NamedTuple

_BLOCK = re.compile(
    r"^(?P<excuse><!-- (?:needs|not run): .+ -->\s*\n)?```python\n(?P<code>(?s:.*?))^```$"
    r"(?:\s*^```text\n(?P<printed>(?s:.*?))^```$)?",
    re.MULTILINE,
)
_FENCE = re.compile(r"^ *```.*?^ *```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    line: int
    code: str
    printed: str | None
    runs: bool


def blocks(text):
    return [
        Block(text.count("\n", 0, x.start("code")), x["code"], x["printed"], not x["excuse"])
        for x in _BLOCK.finditer(text)
    ]


def links(text):
    return re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", _FENCE.sub("", text)))


def anchors(text):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)", _FENCE.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def run(page):
    # A real module, as in a user's script: dataclasses and type hints look their module up.
    module = sys.modules["page"] = types.ModuleType("page")
    for block in blocks(page.read_text(encoding="utf-8")):
        code = compile("\n" * block.line + block.code, str(page), "exec")
        if not block.runs:
            continue
        with contextlib.redirect_stdout(io.StringIO()) as out:
            exec(code, vars(module))
        if block.printed not in (None, out.getvalue()):
            sys.exit(f"{page}:{block.line} printed\n{out.getvalue()}and not\n{block.printed}")


if __name__ == "__main__":
    run(Path(sys.argv[1]))
