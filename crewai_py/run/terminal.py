"""Asks the person at the terminal, for a run with no reviewer and no journal."""

from __future__ import annotations

import json
import re
import sys
import threading

from crewai_py.errors import ConfigError
from crewai_py.journal.decisions import Decision, Pending

_terminal = threading.Lock()


def has_terminal() -> bool:
    return bool(sys.stdin and not sys.stdin.closed and sys.stdin.isatty())


def ask_on_terminal(pending: Pending) -> Decision:
    """Anything but a plain yes is a denial, and its words are the feedback."""
    call = f"{pending.tool}({json.dumps(pending.arguments, ensure_ascii=False)})"
    prompt = {
        "approval": f"{pending.agent} wants to run {call}\nAllow it? [y, or say why not] ",
        "review": f"{pending.agent} answers:\n{pending.text}\nAccept it? [y, or what to change] ",
    }.get(pending.kind, f"{pending.text} ")
    prompt = f"{pending.problem}\n{prompt}".lstrip()
    with _terminal:
        while True:
            # The text is a model's: it must not be able to redraw what is being approved.
            shown = re.sub(
                r"[^\n\t -~\u00a0-\u200a\u2030-\u205f\u2070-\U0010ffff]", _escaped, prompt
            )
            encoding = sys.stderr.encoding or "utf-8"
            print(shown.encode(encoding, "replace").decode(encoding), end="", file=sys.stderr)
            sys.stderr.flush()
            decision = _typed(pending, sys.stdin.readline())
            try:
                pending.check(decision)
            except ConfigError as error:
                print(error, file=sys.stderr)
            else:
                return decision


def _typed(pending: Pending, line: str) -> Decision:
    typed = line.strip()
    if line and pending.kind == "question" and not pending._is_yes_or_no():
        return Decision(by="terminal", result=typed)
    if typed.lower() in ("y", "yes"):
        return Decision(by="terminal")
    return Decision(False, by="terminal", feedback="" if typed.lower() in ("n", "no") else typed)


def _escaped(found: re.Match[str]) -> str:
    return found[0].encode("unicode_escape").decode()
