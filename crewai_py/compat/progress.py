"""What a kickoff leaves as it goes: a task's times and counts, `verbose`, and `output_log_file`."""

from __future__ import annotations

import contextlib
import datetime
import json
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from crewai_py._util.files import write_private
from crewai_py._util.json import as_json
from crewai_py._util.text import shortened
from crewai_py._util.threads import fork_safe_lock
from crewai_py.compat.hooks import Originals
from crewai_py.errors import CrewError
from crewai_py.llm.dicts import as_dict
from crewai_py.outputs import TaskOutput
from crewai_py.run.events import Event

_NESTED = re.compile(r"/(kickoff|flow)[:#]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LONGEST_RESULT = 2000
_writing = fork_safe_lock()


class OwnEvents:
    """Listens to one kickoff. A crew or a flow that runs inside it has a listener of its own."""

    wants_content = True
    _kickoff: str | None = None

    def _is_own(self, event: Event) -> bool:
        if self._kickoff is None:
            self._kickoff = event.step
        return not _NESTED.search(event.step.removeprefix(self._kickoff))


class KickoffListener(OwnEvents):
    def __init__(self, originals: Originals) -> None:
        self._originals = originals
        self._messages: dict[str, list[Any]] = {}

    def messages_of(self, task: str, answer: str) -> list[dict[str, Any]]:
        """The last prompt of the task's own agent, and the answer."""
        asked = self._messages.get(task, ())
        return [*map(as_dict, asked), {"role": "assistant", "content": answer}]

    def __call__(self, event: Event) -> None:
        if not self._is_own(event):
            return
        content = event.content or {}
        if event.type == "llm_call_completed" and event.attrs.get("purpose") == "task":
            self._messages[event.task] = list(content.get("messages", ()))
        if (task := self._originals.tasks.get(event.task)) and hasattr(task, "used_tools"):
            _count(task, event)
            if event.type == "task_started":
                self._log(task, event.agent, "started")
        crew, agent = self._originals.crew, self._originals.agent(event.agent, event.task)
        if getattr(crew, "verbose", False) or getattr(agent, "verbose", False):
            _show(event, content)

    def task_ends(self, output: TaskOutput) -> None:
        """Before its callbacks, which read the time."""
        if hasattr(task := self._originals.tasks[output.name], "used_tools"):
            task.end_time = datetime.datetime.now()
            self._log(task, output.agent, "completed", output=output.raw)

    def _log(self, task: Any, agent: str, status: str, **more: str) -> None:
        if path := getattr(self._originals.crew, "output_log_file", None):
            entry = {"task_name": task.name, "task": task.description, "agent": agent}
            _append(path, entry | {"status": status, **more})


def _count(task: Any, event: Event) -> None:
    match event.type:
        case "task_started":
            task.start_time, task.end_time = datetime.datetime.now(), None
            task.processed_by_agents.add(event.agent)
        case "task_failed":
            task.end_time = datetime.datetime.now()
        case "tool_completed" | "tool_cached":
            task.used_tools += 1
        case "tool_failed" | "tool_refused":
            task.increment_tools_errors()
        case "delegation_started":
            task.increment_delegations(event.agent)
        case "guardrail_blocked":
            task.retry_count += 1


def _show(event: Event, content: Mapping[str, Any]) -> None:
    match event.type:
        case "task_started" | "delegation_started":
            parts = {"Task": content.get("description") or content.get("request")}
        case "task_completed" | "delegation_completed":
            parts = {"Final Answer": content.get("answer") or content.get("output")}
        case "tool_completed" | "tool_cached" | "tool_failed" | "tool_refused":
            result = str(content.get("output") or content.get("error") or "")
            parts = {"Tool": event.name, "Input": as_json(content.get("arguments"))}
            parts["Output"] = shortened(result, _LONGEST_RESULT)
        case "task_failed":
            parts = {"Failed": content.get("error")}
        case "guardrail_blocked":
            parts = {f"Rejected by {event.name}": content.get("feedback")}
        case "warning":
            parts = {"Warning": event.text}
        case _:
            return
    lines = [f"# Agent: {event.agent}"] if event.agent else []
    lines += [f"## {label}: {value}" for label, value in parts.items()]
    text = _CONTROL.sub(" ", "\n".join(lines))  # A model's text must not redraw the terminal.
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    with _writing, contextlib.suppress(OSError, ValueError):  # A closed pipe must not end the run.
        print(text.encode(encoding, "replace").decode(encoding), end="\n\n", flush=True)


def _append(given: Any, entry: dict[str, Any]) -> None:
    name = "logs.txt" if given is True else str(given)
    path = Path(name if name.endswith((".json", ".txt")) else f"{name}.txt")
    now = datetime.datetime.now().strftime("%Y-%m-%d %H:%M:%S")
    try:
        with _writing:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".json":
                earlier = json.loads(path.read_bytes() or b"[]") if path.exists() else []
                if not isinstance(earlier, list):
                    raise ValueError("it is not a JSON list. Name another file.")
                text = json.dumps([*earlier, {"timestamp": now, **entry}], indent=4)
                write_private(path, text.encode(), mode=0o666)
            else:
                fields = ", ".join(f'{name}="{value}"' for name, value in entry.items())
                with path.open("a", encoding="utf-8", errors="replace") as file:
                    file.write(f"{now}: {fields}\n")
    except (OSError, ValueError) as error:
        raise CrewError(f"Cannot add to the output_log_file {path}: {error}") from error
