"""Turns the events of a run into CrewAI's, and sends them on its bus.

Those of model calls are not among them: see `model_calls.py`.
"""

from __future__ import annotations

import contextlib
import datetime
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from crewai_py._util.frozen import changed
from crewai_py.compat import events
from crewai_py.compat.defaults import context_of
from crewai_py.compat.hooks import POST_STEP_CHECK, Originals
from crewai_py.compat.outputs import TaskOutput
from crewai_py.compat.progress import OwnEvents
from crewai_py.compat.tool_failure import ToolFailureReason
from crewai_py.outputs import ToolTrace
from crewai_py.run.events import Event

_Sent = Iterator[events.BaseEvent]
_NOT_GUARDRAILS = ("a person", "evaluation", POST_STEP_CHECK)
_RETURNED = (ToolFailureReason.TOOL_REPORTED, ToolFailureReason.USAGE_LIMIT)


def bus_listeners(translation: Any) -> list[_BusListener]:
    return [_BusListener(translation.originals)] if events.crewai_event_bus.is_heard() else []


@contextlib.contextmanager
def announced(crew: Any, verb: Literal["Train", "Test"], **fields: Any) -> Iterator[None]:
    """The events around a crew's `train` or `test`."""

    def send(ending: str, **more: Any) -> None:
        kind = getattr(events, f"Crew{verb}{ending}Event")
        event = kind(crew=crew, crew_name=crew.name, **fields, **more)
        events.crewai_event_bus.emit(crew, event)

    send("Started")
    try:
        yield
    except Exception as error:
        send("Failed", error=str(error))
        raise
    send("Completed")


class _BusListener(OwnEvents):
    def __init__(self, originals: Originals) -> None:
        self._originals = originals
        self._asked: dict[str, str] = {}
        """Each task's description, with the inputs filled in."""
        self._rejections: Counter[tuple[str, str]] = Counter()

    def __call__(self, event: Event) -> None:
        if not self._is_own(event):
            return
        kind, _, ending = event.type.rpartition("_")
        translate = {
            "task": self._task if event.task in self._originals.tasks else self._own_kickoff,
            "delegation": self._delegation,
            "tool": self._tool,
            "check": self._guardrail,
            "guardrail": self._guardrail,
            "plan": self._reasoning,
            "recall": self._memory if event.name == "memory" else self._knowledge,
            "save": self._save,
            "connect": self._connection,
        }.get(kind)
        content = event.content or {}
        if kind == "delegation" and ending == "started":
            self._send_as_tool(event, ending, content)
        if translate:
            self._send(event, translate(event, ending, content))
        if kind == "delegation" and ending in ("completed", "failed"):
            self._send_as_tool(event, ending, content)

    def _send_as_tool(self, event: Event, ending: str, content: Mapping[str, Any]) -> None:
        """To CrewAI, a delegation is the asker's use of a tool."""
        if "tool" in content:
            use = changed(event, name=content["tool"], agent=content["asker"])
            self._send(use, self._tool(use, ending, content))

    def _send(self, event: Event, made: _Sent) -> None:
        task, agent = self._originals.tasks.get(event.task), self._agent(event)
        for sent in made:
            sent.attribute_to(task, agent)
            sent.agent_role = event.agent  # With the inputs filled in.
            source = task if sent.type.startswith(("task_", "llm_guardrail_")) else None
            events.crewai_event_bus.emit(source or agent, sent)

    def _task(self, event: Event, ending: str, content: Mapping[str, Any]) -> _Sent:
        task, agent = self._originals.tasks[event.task], self._agent(event)
        both = {"task": task, "agent": agent}
        if ending == "started":
            prompt = self._asked[event.task] = content["description"]
            yield events.TaskStartedEvent(
                task=task, context=self._context(task), name_in_run=event.task
            )
            tools = task.tools or getattr(agent, "tools", [])
            yield events.AgentExecutionStartedEvent(**both, tools=tools, task_prompt=prompt)
        elif ending == "completed" and (output := self._originals.outputs.get(event.task)):
            yield events.AgentExecutionCompletedEvent(**both, output=output.raw)
            yield events.TaskCompletedEvent(task=task, output=output)
        elif ending == "failed":
            yield events.AgentExecutionErrorEvent(**both, error=content["error"])
            yield events.TaskFailedEvent(task=task, error=content["error"])

    def _delegation(self, event: Event, ending: str, content: Mapping[str, Any]) -> _Sent:
        """Its agent is the coworker."""
        agent = self._agent(event)
        both = {"task": self._originals.tasks.get(event.task), "agent": agent}
        if ending == "started":
            tools, prompt = getattr(agent, "tools", []), content.get("request", "")
            yield events.AgentExecutionStartedEvent(**both, tools=tools, task_prompt=prompt)
        elif ending == "completed":
            yield events.AgentExecutionCompletedEvent(**both, output=content.get("output", ""))
        elif ending == "failed":
            yield events.AgentExecutionErrorEvent(**both, error=content["error"])

    def _context(self, task: Any) -> str:
        """The answers of the tasks that it names, or else of all before it."""
        tasks = list(self._originals.tasks.values())
        earlier = context_of(task)
        earlier = tasks[: tasks.index(task)] if earlier is None else earlier
        outputs = [getattr(each, "output", None) for each in earlier]
        return "\n\n".join(each.raw for each in outputs if isinstance(each, TaskOutput))

    def _own_kickoff(self, event: Event, ending: str, content: Mapping[str, Any]) -> _Sent:
        if (agent := self._agent(event)) is None:
            return
        names = ("id", "role", "goal", "backstory", "tools", "verbose")
        info = {name: getattr(agent, name, None) for name in names}
        if ending == "started":
            asked = self._asked[event.task] = content["description"]
            yield events.LiteAgentExecutionStartedEvent(
                agent_info=info, tools=agent.tools, messages=asked
            )
        elif ending == "completed":
            yield events.LiteAgentExecutionCompletedEvent(
                agent_info=info, output=content.get("answer", "")
            )
        elif ending == "failed":
            yield events.LiteAgentExecutionErrorEvent(agent_info=info, error=content["error"])

    def _tool(self, event: Event, ending: str, content: Mapping[str, Any]) -> _Sent:
        arguments, tool = content.get("arguments"), self._originals.tools.get(event.name)
        call = {"tool_name": event.name, "tool_args": arguments, "agent": self._agent(event)}
        call["tool_class"] = tool and type(tool).__name__
        end = datetime.datetime.fromtimestamp(event.time)
        start = end - datetime.timedelta(seconds=event.duration or 0)
        ended = call | {"started_at": start, "finished_at": end, "from_cache": ending == "cached"}
        if ending in ("started", "cached"):
            yield events.ToolUsageStartedEvent(**call)
        if ending in ("completed", "cached"):
            yield events.ToolUsageFinishedEvent(**ended, output=content.get("output"))
        if ending not in ("failed", "refused"):
            return
        told, failures = content.get("error", ""), self._originals.failures
        step = event.step if ending == "failed" else ""
        trace = ToolTrace(event.name, arguments, told, True, agent=event.agent, step=step)
        failure = next((each.failure for each in failures.records([trace], event.task)), None)
        if failures.failure(trace).reason in _RETURNED:
            yield events.ToolUsageFinishedEvent(**ended, output=told, failure=failure)
        else:
            yield events.ToolUsageErrorEvent(**call, error=told)
        if failure:
            policy = failures.policy(trace, event.task)
            yield events.ToolFailureDetectedEvent(**call, failure=failure, policy=policy)

    def _guardrail(self, event: Event, ending: str, content: Mapping[str, Any]) -> _Sent:
        # A manager's review is named after the manager.
        if event.name in (*_NOT_GUARDRAILS, event.agent):
            return
        count = self._rejections[event.task, event.name]
        rule = {"guardrail": event.name, "guardrail_name": event.name, "retry_count": count}
        if ending == "started":
            yield events.LLMGuardrailStartedEvent(**rule)
        elif ending == "completed" and event.attrs.get("passed"):
            yield events.LLMGuardrailCompletedEvent(**rule, success=True, result=None, error=None)
        elif ending in ("blocked", "failed"):
            self._rejections[event.task, event.name] += 1
            error = content.get("feedback") or content.get("error")
            yield events.LLMGuardrailCompletedEvent(**rule, success=False, result=None, error=error)

    def _reasoning(self, event: Event, ending: str, content: Mapping[str, Any]) -> _Sent:
        if not event.task:  # The plan of a whole crew.
            return
        if ending == "started":
            yield events.AgentReasoningStartedEvent(attempt=1)
        elif ending == "completed":
            plan = content.get("output", "")
            yield events.AgentReasoningCompletedEvent(attempt=1, plan=plan, ready=True)
        elif ending == "failed":
            yield events.AgentReasoningFailedEvent(attempt=1, error=content["error"])

    def _memory(self, event: Event, ending: str, content: Mapping[str, Any]) -> _Sent:
        query = {"query": self._asked.get(event.task, ""), "limit": None, "score_threshold": None}
        if ending == "started":
            yield events.MemoryRetrievalStartedEvent()
            yield events.MemoryQueryStartedEvent(**query)
        elif ending == "completed":
            found, took = content.get("output", []), _milliseconds(event)
            yield events.MemoryQueryCompletedEvent(**query, results=found, query_time_ms=took)
            text = "\n".join(found)
            yield events.MemoryRetrievalCompletedEvent(memory_content=text, retrieval_time_ms=took)
        elif ending == "failed":
            yield events.MemoryQueryFailedEvent(**query, error=content["error"])
            yield events.MemoryRetrievalFailedEvent(error=content["error"])

    def _save(self, event: Event, ending: str, content: Mapping[str, Any]) -> _Sent:
        output = self._originals.outputs.get(event.task)
        saved = {"value": output.raw if output else "", "metadata": {"task": event.task}}
        if ending == "started":
            yield events.MemorySaveStartedEvent(**saved)
        elif ending == "completed":
            yield events.MemorySaveCompletedEvent(**saved, save_time_ms=_milliseconds(event))
        elif ending == "failed":
            yield events.MemorySaveFailedEvent(**saved, error=content["error"])

    def _knowledge(self, event: Event, ending: str, content: Mapping[str, Any]) -> _Sent:
        query = self._asked.get(event.task, "")
        if event.name != "knowledge":
            return
        if ending == "started":  # The task's own words are the query.
            yield events.KnowledgeRetrievalStartedEvent()
            yield events.KnowledgeQueryStartedEvent(task_prompt=query)
            yield events.KnowledgeQueryCompletedEvent(query=query)
        elif ending == "completed":
            text = content.get("passages", "")
            yield events.KnowledgeRetrievalCompletedEvent(query=query, retrieved_knowledge=text)
        elif ending == "failed":
            yield events.KnowledgeSearchQueryFailedEvent(query=query, error=content["error"])

    def _connection(self, event: Event, ending: str, content: Mapping[str, Any]) -> _Sent:
        name, took = event.name, _milliseconds(event)
        if ending == "started":
            yield events.MCPConnectionStartedEvent(server_name=name)
        elif ending == "completed":
            yield events.MCPConnectionCompletedEvent(server_name=name, connection_duration_ms=took)
        elif ending == "failed":
            yield events.MCPConnectionFailedEvent(server_name=name, error=content["error"])

    def _agent(self, event: Event) -> Any:
        return self._originals.agent(event.agent, event.task)


def _milliseconds(event: Event) -> float:
    return (event.duration or 0) * 1000
