"""What a caller who cancels a run must know: its tools may have acted already."""

from __future__ import annotations

from collections.abc import Iterable

from crewai_py.journal.records import Entry


def cancel_notice(entries: Iterable[Entry]) -> str:
    started: dict[str, str] = {}
    ended: list[str] = []
    for each in entries:
        if each.type == "intent":
            started[each.step] = each.data["name"]
        elif each.type == "withdrawn":
            started.pop(each.step, None)
        elif each.type == "finished" and each.step in started:
            ended.append(started.pop(each.step))
    told = ["The run was cancelled."]
    for name in dict.fromkeys(started.values()):
        told.append(f"The tool {name} had started, and may have done its work.")
    if ended:
        told.append(f"These tools had run, which is not undone: {', '.join(dict.fromkeys(ended))}.")
    return " ".join(told)
