"""A crew's result as JSON Lines, a line for each task, with the field names of crewai-go."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from crewai_py._util.checks import as_list, expect, expect_callable, expect_flag, strict_keywords
from crewai_py._util.files import write_private
from crewai_py._util.json import Json
from crewai_py.errors import ConfigError
from crewai_py.outputs import CrewOutput, Fact, Span, TaskOutput, ToolTrace
from crewai_py.run.listeners import RedactingFilter

_Mask = Callable[[str], str]

_FORMAT = 1
_URL_PARTS = re.compile(r"([^/?#]*//[^/?#]*)?([^?#]*)(.*)", re.DOTALL)


@strict_keywords
def save_trace(
    results: CrewOutput | Iterable[CrewOutput],
    path: str | os.PathLike[str],
    *,
    capture_content: bool = False,
    redact: bool | Iterable[str] = True,
    filter: Callable[[dict[str, Any]], object] | None = None,
) -> Path:
    """Write a line for each completed task, in declared order. For a failed run, pass `partial`.

    What looks like a key is masked, unless `redact` is False; it may also list secrets of yours.
    `filter` gets each line as a dict, and says whether to keep it.
    """
    where = "save_trace(capture_content=)"
    expect_flag(capture_content, where)
    expect_callable(filter, "save_trace(filter=)")
    given = [results] if isinstance(results, CrewOutput | None) else results  # None is refused.
    writer = _TraceLines(capture_content, _mask_for(redact))
    lines = [
        json.dumps(line, default=str) + "\n"
        for result in as_list(given, "save_trace(results=)", CrewOutput)
        for line in writer.of(result)
        if filter is None or filter(line)
    ]
    return save_text("".join(lines), path, "save_trace(path=)")


def save_text(text: str, path: str | os.PathLike[str], where: str) -> Path:
    """A trace or a report may hold prompts, so only its owner can read the file."""
    expect(isinstance(path, str | os.PathLike), where, "a file's path", path)
    target = Path(path).expanduser().absolute()
    try:
        write_private(target, text.encode())
    except OSError as error:
        raise ConfigError(f"Cannot save to {target}: {error.strerror}.") from error
    return target


def _mask_for(redact: bool | Iterable[str]) -> _Mask:
    if redact is False:
        return str
    secrets = [] if redact is True else as_list(redact, "save_trace(redact=)", str)
    return RedactingFilter(secrets)._redact


class _TraceLines:
    def __init__(self, with_content: bool, mask: _Mask) -> None:
        self._with_content, self._mask = with_content, mask

    def of(self, result: CrewOutput) -> Iterator[Json]:
        history = getattr(result, "_history", None) or Span("kickoff")  # A stored result has none.
        waves = enumerate(_waves(history), 1)
        places = {span.name: (number, span) for number, wave in waves for span in wave}
        done = {task.name: task for task in result.tasks_output if task.status == "completed"}
        for task in done.values():
            wave, span = places.get(task.name, (0, None))
            line = {"format": _FORMAT, "kickoff_id": result.run_id}
            if wave:
                line["wave"] = str(wave)
            prompt = {"description": task.description}
            if span and self._with_content:
                earlier = (name for name in done if places[name][0] < wave)
                seen = (done[name] for name in span.content.get("context", earlier) if name in done)
                prompt["context"] = "\n\n".join(f"{each.name}:\n{each.raw}" for each in seen)
            yield line | self._task(task, prompt)

    def _task(self, task: TaskOutput, prompt: Json) -> Json:
        return {
            "task": task.name,
            "agent": task.agent,
            **self._content(prompt=prompt, output=task.raw),
            "facts": list(map(self._fact, task.facts)),
            "tools": list(map(self._tool, task.tool_traces)),
            "duration_ms": round(task.duration * 1000),
            "prompt_tokens": task.token_usage.prompt_tokens,
            "completion_tokens": task.token_usage.completion_tokens,
        }

    def _fact(self, fact: Fact) -> Json:
        # Each part but the path, whose long words are no keys.
        origin, path, rest = _URL_PARTS.findall(fact.source_url)[0]
        return self._content(claim=fact.claim) | {
            "source_org": fact.source_org,
            "source_url": self._mask(origin) + path + self._mask(rest),
            "collected_at": fact.collected_at.isoformat(),
            "payload_hash": fact.payload_hash,
        }

    def _tool(self, trace: ToolTrace) -> Json:
        return {
            "tool": trace.tool,
            **self._content(args=trace.arguments, output=trace.output),
            "failed": trace.failed,
            "duration": round(trace.duration * 1e9),  # Go counts in nanoseconds.
        }

    def _content(self, **fields: Any) -> Json:
        return self._cleaned(fields) if self._with_content else {}

    def _cleaned(self, value: Any, name: str = "") -> Any:
        """By its `name` too, so that a "password" is masked however it looks."""
        if isinstance(value, dict):
            return {self._mask(str(key)): self._cleaned(v, str(key)) for key, v in value.items()}
        if isinstance(value, list | tuple):
            return [self._cleaned(each, name) for each in value]
        if type(value) in (str, int) and (masked := self._by_name(name)):
            return masked
        if isinstance(value, float) and not math.isfinite(value):  # JSON has no NaN.
            return str(value)
        return self._mask(value) if isinstance(value, str) else value

    def _by_name(self, name: str) -> str:
        """The mask, if a value of this name is a secret."""
        value = self._mask(f"{name}=?").rpartition("=")[2]
        return "" if value == "?" else value


def _waves(parent: Span) -> Iterator[list[Span]]:
    """A task that runs alone has no wave's span around it."""
    for child in parent.children:
        if child.kind == "stage":
            yield from _waves(child)
            continue
        members = child.children if child.kind == "wave" else [child]
        if tasks := [span for span in members if span.kind == "task"]:
            yield tasks
