"""Sends the events of a run on CrewAI's bus."""

from __future__ import annotations

import datetime
import re
from collections.abc import Iterator, Mapping
from typing import Any

from crewai_py.compat import events
from crewai_py.compat.messages import as_dict
from crewai_py.compat.outputs import UsageMetrics
from crewai_py.compat.roster import Roster
from crewai_py.run.events import Event

_Sent = Iterator[tuple[Any, events.BaseEvent]]


class Relay:
    """A listener for one kickoff. A crew or a flow that is nested in it has its own."""

    wants_content = True

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._kickoff: str | None = None

    def __call__(self, event: Event) -> None:
        if self._kickoff is None:
            self._kickoff = event.step
        if re.search(r"/(kickoff|flow)[:#]", event.step.removeprefix(self._kickoff)):
            return
        kind, _, ending = event.type.rpartition("_")
        translate = {"task": self._task, "tool": self._tool, "llm_call": self._model}.get(kind)
        for source, sent in translate(event, ending, event.content or {}) if translate else ():
            sent.task_name, sent.agent_role = event.task, event.agent
            events.crewai_event_bus.emit(source, sent)

    def _task(self, event: Event, ending: str, content: Mapping[str, Any]) -> _Sent:
        task, agent = self._roster.tasks.get(event.task), self._agent(event)
        if task is None:  # An agent's own kickoff.
            return
        both = {"task": task, "agent": agent}
        if ending == "started":
            yield task, events.TaskStartedEvent(task=task)
            given = {"tools": task.tools or getattr(agent, "tools", [])}
            prompt = content["description"]
            yield agent, events.AgentExecutionStartedEvent(**both, **given, task_prompt=prompt)
        elif ending == "completed" and (output := self._roster.outputs.get(event.task)):
            yield agent, events.AgentExecutionCompletedEvent(**both, output=output.raw)
            yield task, events.TaskCompletedEvent(task=task, output=output)
        elif ending == "failed":
            yield agent, events.AgentExecutionErrorEvent(**both, error=content["error"])
            yield task, events.TaskFailedEvent(task=task, error=content["error"])

    def _tool(self, event: Event, ending: str, content: Mapping[str, Any]) -> _Sent:
        agent = self._agent(event)
        call = {"tool_name": event.name, "tool_args": content.get("arguments"), "agent": agent}
        if ending in ("started", "cached"):
            yield agent, events.ToolUsageStartedEvent(**call)
        if ending in ("completed", "cached"):
            end = datetime.datetime.fromtimestamp(event.time)
            start = end - datetime.timedelta(seconds=event.duration or 0)
            call |= {"started_at": start, "finished_at": end, "from_cache": ending == "cached"}
            yield agent, events.ToolUsageFinishedEvent(**call, output=content.get("output"))
        elif ending in ("failed", "refused"):
            yield agent, events.ToolUsageErrorEvent(**call, error=content.get("error"))

    def _model(self, event: Event, ending: str, content: Mapping[str, Any]) -> _Sent:
        model = getattr(self._agent(event), "llm", None)
        call = {"model": event.name, "messages": list(map(as_dict, content.get("messages", ())))}
        if ending == "started":
            yield model, events.LLMCallStartedEvent(**call)
        elif ending == "completed":
            usage = event.usage and UsageMetrics.of(event.usage).model_dump()
            response = content.get("text") or content.get("tool_calls")
            yield model, events.LLMCallCompletedEvent(**call, response=response, usage=usage)
        elif ending == "failed":
            yield model, events.LLMCallFailedEvent(**call, error=content["error"])

    def _agent(self, event: Event) -> Any:
        return self._roster.agent(event.agent, event.task)
