"""A crew's result as JSON Lines, a line for each task, with the field names of crewai-go."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from crewai_py._checks import as_list, expect
from crewai_py._files import write_private
from crewai_py._keywords import strict_keywords
from crewai_py.facts import Fact
from crewai_py.run.outputs import CrewOutput, TaskOutput, ToolTrace

Json = dict[str, Any]

_FORMAT = 1
_CONTENT = ("prompt", "output", "claim", "args")


@strict_keywords
def save_trace(
    results: CrewOutput | Iterable[CrewOutput],
    path: str | os.PathLike[str],
    *,
    capture_content: bool = False,
) -> None:
    """Write a line for each completed task, in declared order. For a failed run, pass `partial`."""
    expect(isinstance(path, str | os.PathLike), "save_trace(path=)", "a file's path", path)
    where = "save_trace(capture_content=)"
    expect(isinstance(capture_content, bool), where, "True or False", capture_content)
    given = [results] if isinstance(results, CrewOutput | None) else results  # None is refused.
    lines = [
        json.dumps(_task(result.run_id, task, capture_content), default=str) + "\n"
        for result in as_list(given, "save_trace(results=)", CrewOutput)
        for task in result.tasks_output
        if task.status == "completed"
    ]
    write_private(Path(path), "".join(lines).encode())


def _task(run_id: str, task: TaskOutput, with_content: bool) -> Json:
    def shown(fields: Json) -> Json:
        return {key: value for key, value in fields.items() if with_content or key not in _CONTENT}

    line = {
        "format": _FORMAT,
        "kickoff_id": run_id,
        "task": task.name,
        "agent": task.agent,
        "prompt": {"description": task.description},
        "output": task.raw,
        "facts": [shown(_fact(fact)) for fact in task.facts],
        "tools": [shown(_tool(trace)) for trace in task.tool_traces],
        "duration_ms": round(task.duration * 1000),
        "prompt_tokens": task.token_usage.prompt_tokens,
        "completion_tokens": task.token_usage.completion_tokens,
    }
    return shown(line)


def _fact(fact: Fact) -> Json:
    return {
        "claim": fact.claim,
        "source_org": fact.source_org,
        "source_url": fact.source_url,
        "collected_at": fact.collected_at.isoformat(),
        "payload_hash": fact.payload_hash,
    }


def _tool(trace: ToolTrace) -> Json:
    return {
        "tool": trace.tool,
        "args": trace.arguments,
        "output": trace.output,
        "failed": trace.failed,
        "duration": round(trace.duration * 1e9),  # Go counts in nanoseconds.
    }
