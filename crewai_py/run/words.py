"""A request for a decision as plain text, and a typed line as a decision."""

from __future__ import annotations

import json

from crewai_py.journal.decisions import Decision, Pending


def in_words(pending: Pending) -> str:
    call = f"{pending.tool}({json.dumps(pending.arguments, ensure_ascii=False)})"
    text = {
        "approval": f"{pending.agent} wants to run {call}\nAllow it? [y, or say why not]",
        "review": f"{pending.agent} answers:\n{pending.text}\nAccept it? [y, or what to change]",
    }.get(pending.kind, pending.text)
    return f"{pending.problem}\n{text}".lstrip()


def from_words(pending: Pending, line: str, by: str) -> Decision:
    """Anything but a plain yes is a denial, and its words are the feedback."""
    typed = line.strip()
    if line and pending.kind == "question" and not pending._is_yes_or_no():
        return Decision(by=by, result=typed)
    if typed.lower().rstrip(".!") in ("y", "yes"):
        return Decision(by=by)
    return Decision(False, by=by, feedback="" if typed.lower() in ("n", "no") else typed)
