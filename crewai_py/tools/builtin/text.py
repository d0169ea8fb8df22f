"""Counting and matching text."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any, Literal

from crewai_py.errors import ToolError
from crewai_py.tools.builtin.base import AsyncTool, BuiltinTool
from crewai_py.tools.builtin.child import run_child

_MAX_CHARS = 2**20
_MATCHER = str(Path(__file__).with_name("matcher.py"))


class WordCountTool(BuiltinTool):
    name = "word_count"

    def run(self, text: str) -> str:
        """Count the words and characters in a text."""
        return f"words={len(text.split())} characters={len(text)}"


class RegexTool(AsyncTool):
    """Each call runs in a process of its own, because nothing can interrupt `re`."""

    name = "regex"
    timeout = 5

    async def run_async(
        self,
        pattern: str,
        text: str,
        action: Literal["find_all", "match", "test", "replace", "split"] = "find_all",
        replacement: str = "",
    ) -> Any:
        r"""Search, replace or split text with a regular expression.

        Args:
            pattern: A Python regular expression.
            replacement: For replace, the new text. \1 stands for the first group.
        """
        if len(pattern) + len(text) + len(replacement) > _MAX_CHARS:
            raise ToolError(f"The input is over {_MAX_CHARS:,} characters. Give a part of it.")
        if not sys.executable or getattr(sys, "frozen", False):
            raise ToolError("This tool needs a Python interpreter, which a frozen app lacks.")
        pattern = pattern.replace("\b", r"\b")  # In a model's JSON, "\b" arrives as a backspace.
        job = json.dumps([action, pattern, text, replacement, self._time_limit, 2 * _MAX_CHARS])
        python = [sys.executable, "-I", "-S", "-W", "ignore", _MATCHER]
        status, output = await run_child(python, self._time_limit, sys.maxsize, job)
        if status is None:
            raise ToolError(
                f"The pattern took over {self._time_limit:g} seconds. Simplify it: "
                "a repeat within a repeat, such as (a+)+, is the usual cause."
            )
        if status:
            raise ToolError(output or f"Matching ended with status {status}. Give less text.")
        return json.loads(output)
