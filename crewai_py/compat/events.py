"""CrewAI's event bus, and the events that are sent on it."""

from __future__ import annotations

import concurrent.futures
import contextlib
import contextvars
import datetime
import enum
import functools
import inspect
import json
import re
import uuid
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

from crewai_py.compat.keywords import take_defaults, warn_once
from crewai_py.errors import log_error
from crewai_py.run.blocking import run_blocking
from crewai_py.run.step import LOGGER
from crewai_py.schema import InvalidValue, to_json

F = TypeVar("F", bound=Callable[..., Any])

sinks = contextvars.ContextVar[tuple[Callable[[Any], None], ...]]("crewai_py.sinks", default=())
"""The streams that this code runs in. Each gets every event."""


class BaseEvent:
    """Its keywords become its attributes. `from_task` and `from_agent` give the ids and names."""

    type = ""
    task_id: str | None = None
    task_name: str | None = None
    agent_id: str | None = None
    agent_role: str | None = None
    from_task: Any = None
    from_agent: Any = None
    source_type: str | None = None
    source_fingerprint: str | None = None
    fingerprint_metadata: Any = None
    parent_event_id: str | None = None

    def __init_subclass__(cls) -> None:
        words = re.findall("LLM|MCP|[A-Z][a-z]*", cls.__name__.removesuffix("Event"))
        cls.type = vars(cls).get("type") or "_".join(words).lower()

    def __init__(self, **fields: Any) -> None:
        self.timestamp = datetime.datetime.now(datetime.UTC)
        self.event_id = str(uuid.uuid4())
        take_defaults(self)
        task, agent = (fields.get(f"from_{x}") or fields.get(x) for x in ("task", "agent"))
        self.attribute_to(task, agent)
        vars(self).update(fields)

    def attribute_to(self, task: Any, agent: Any) -> None:
        if task:
            self.task_id = _id_of(task)
            self.task_name = getattr(task, "name", None) or getattr(task, "description", None)
        if agent:
            self.agent_id, self.agent_role = _id_of(agent), getattr(agent, "role", None)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(vars(self))})"

    def model_dump(self, *, exclude: Collection[str] | None = None, **_: Any) -> dict[str, Any]:
        fields = {"type": self.type, **vars(self)}
        return {name: value for name, value in fields.items() if name not in (exclude or ())}

    def to_json(self, exclude: Collection[str] | None = None) -> dict[str, Any]:
        """As JSON data. An agent, a task or a crew is only named, since it holds a model's key."""
        return {name: _as_data(each) for name, each in self.model_dump(exclude=exclude).items()}

    def model_dump_json(self, *, exclude: Collection[str] | None = None, **_: Any) -> str:
        return json.dumps(self.to_json(exclude))


def _id_of(owner: Any) -> str | None:
    return str(owner.id) if hasattr(owner, "id") else None


def _as_data(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_data(each) for each in value]
    if any(hasattr(value, method) for method in ("kickoff", "execute_sync", "call", "run")):
        return getattr(value, "name", None) or getattr(value, "role", type(value).__name__)
    try:
        return to_json(value)
    except InvalidValue:
        return str(value)


# Crews, tasks and agents


class CrewKickoffStartedEvent(BaseEvent):
    """`crew`, `crew_name`, `inputs`"""


class CrewKickoffCompletedEvent(BaseEvent):
    """`crew`, `crew_name`, `output`, `total_tokens`"""


class CrewKickoffFailedEvent(BaseEvent):
    """`crew`, `crew_name`, `error`"""


class CrewTrainStartedEvent(BaseEvent):
    """`crew`, `crew_name`, `n_iterations`, `filename`, `inputs`"""


class CrewTrainCompletedEvent(BaseEvent):
    """The same"""


class CrewTrainFailedEvent(BaseEvent):
    """Those, and `error`"""


class CrewTestStartedEvent(BaseEvent):
    """`crew`, `crew_name`, `n_iterations`, `eval_llm`, `inputs`"""


class CrewTestCompletedEvent(BaseEvent):
    """The same"""


class CrewTestFailedEvent(BaseEvent):
    """Those, and `error`"""


class TaskStartedEvent(BaseEvent):
    """`task`, `context`, and in `name_in_run` what the core's events call it"""


class TaskCompletedEvent(BaseEvent):
    """`task`, `output`"""


class TaskFailedEvent(BaseEvent):
    """`task`, `error`"""


class AgentExecutionStartedEvent(BaseEvent):
    """`agent`, `task`, `tools`, `task_prompt`"""


class AgentExecutionCompletedEvent(BaseEvent):
    """`agent`, `task`, `output`"""


class AgentExecutionErrorEvent(BaseEvent):
    """`agent`, `task`, `error`"""


class LiteAgentExecutionStartedEvent(BaseEvent):
    """Of an agent's own kickoff: `agent_info`, `tools`, `messages`"""


class LiteAgentExecutionCompletedEvent(BaseEvent):
    """`agent_info`, `output`"""


class LiteAgentExecutionErrorEvent(BaseEvent):
    """`agent_info`, `error`"""


class AgentReasoningStartedEvent(BaseEvent):
    """`attempt`"""


class AgentReasoningCompletedEvent(BaseEvent):
    """`attempt`, `plan`, `ready`"""


class AgentReasoningFailedEvent(BaseEvent):
    """`attempt`, `error`"""


class LLMGuardrailStartedEvent(BaseEvent):
    """`guardrail`, `guardrail_name`, `retry_count`"""


class LLMGuardrailCompletedEvent(BaseEvent):
    """Those, `success`, `result` and `error`"""


class HookDispatchedEvent(BaseEvent):
    """`interception_point`, `outcome`, `hook_count`, `duration_ms`"""

    abort_reason: str | None = None
    abort_source: str | None = None


# Tools


class ToolUsageEvent(BaseEvent):
    """`tool_name`, `tool_args`"""

    agent: Any = None
    agent_key: str | None = None
    tool_class: str | None = None
    run_attempts = 0
    delegations: int | None = None


class ToolUsageStartedEvent(ToolUsageEvent):
    pass


class ToolUsageFinishedEvent(ToolUsageEvent):
    """`output`, `started_at`, `finished_at`"""

    from_cache = False
    failure: Any = None


class ToolUsageErrorEvent(ToolUsageEvent):
    """`error`"""


class ToolFailureDetectedEvent(ToolUsageEvent):
    """`failure`, `policy`"""


class MCPConnectionStartedEvent(BaseEvent):
    """`server_name`"""


class MCPConnectionCompletedEvent(BaseEvent):
    """`server_name`, `connection_duration_ms`"""


class MCPConnectionFailedEvent(BaseEvent):
    """`server_name`, `error`"""


# Models


class LLMCallType(enum.Enum):
    TOOL_CALL = "tool_call"
    LLM_CALL = "llm_call"


class LLMEventBase(BaseEvent):
    model: str | None = None
    call_id = ""
    call_type: LLMCallType | None = None
    response_id: str | None = None


class LLMCallStartedEvent(LLMEventBase):
    """`temperature`, `max_tokens` and the model's other settings"""

    messages: Any = None
    tools: Any = None
    callbacks: Any = None
    available_functions: Any = None


class LLMCallCompletedEvent(LLMEventBase):
    """`response`"""

    messages: Any = None
    usage: Any = None
    finish_reason: str | None = None


class LLMCallFailedEvent(LLMEventBase):
    """`error`"""


class LLMStreamChunkEvent(LLMEventBase):
    """`chunk`"""

    tool_call: Any = None


class LLMThinkingChunkEvent(LLMEventBase):
    """`chunk`"""


# Memory and knowledge


class MemoryRetrievalStartedEvent(BaseEvent):
    pass


class MemoryRetrievalCompletedEvent(BaseEvent):
    """`memory_content`, `retrieval_time_ms`"""


class MemoryRetrievalFailedEvent(BaseEvent):
    """`error`"""


class MemoryQueryStartedEvent(BaseEvent):
    """`query`, `limit`, `score_threshold`"""


class MemoryQueryCompletedEvent(BaseEvent):
    """Those, `results` and `query_time_ms`"""


class MemoryQueryFailedEvent(BaseEvent):
    """`query`, `limit`, `score_threshold`, `error`"""


class MemorySaveStartedEvent(BaseEvent):
    """`value`, `metadata`"""


class MemorySaveCompletedEvent(BaseEvent):
    """Those, and `save_time_ms`"""


class MemorySaveFailedEvent(BaseEvent):
    """`value`, `metadata`, `error`"""


class KnowledgeRetrievalStartedEvent(BaseEvent):
    type = "knowledge_search_query_started"


class KnowledgeRetrievalCompletedEvent(BaseEvent):
    """`query`, `retrieved_knowledge`"""

    type = "knowledge_search_query_completed"


class KnowledgeSearchQueryFailedEvent(BaseEvent):
    """`query`, `error`"""


class KnowledgeQueryStartedEvent(BaseEvent):
    """`task_prompt`"""


class KnowledgeQueryCompletedEvent(BaseEvent):
    """`query`"""


# Flows


class FlowStartedEvent(BaseEvent):
    """`flow_name`, `inputs`"""


class FlowFinishedEvent(BaseEvent):
    """`flow_name`, `result`, `state`"""


class FlowFailedEvent(BaseEvent):
    """`flow_name`, `error`"""


class MethodExecutionStartedEvent(BaseEvent):
    """`flow_name`, `method_name`, `state`"""


class MethodExecutionFinishedEvent(BaseEvent):
    """Those, and `result`"""


class MethodExecutionFailedEvent(BaseEvent):
    """`flow_name`, `method_name`, `error`"""


class FlowCreatedEvent(BaseEvent):
    """`flow_name`"""


class FlowPlotEvent(BaseEvent):
    """`flow_name`"""


class FlowPausedEvent(BaseEvent):
    """`flow_name`, `flow_id`, `method_name`, `state`, `message`, `emit`"""


class MethodExecutionPausedEvent(BaseEvent):
    """The same"""


class FlowInputRequestedEvent(BaseEvent):
    """`method_name`, `message`, `metadata`"""


class FlowInputReceivedEvent(BaseEvent):
    """Those, `response` and `response_metadata`"""


class HumanFeedbackRequestedEvent(BaseEvent):
    """`method_name`, `output`, `message`, `emit`"""


class HumanFeedbackReceivedEvent(BaseEvent):
    """`method_name`, `feedback`, `outcome`"""


class ConversationTurnStartedEvent(BaseEvent):
    """`session_id`"""


class ConversationTurnCompletedEvent(BaseEvent):
    """`session_id`"""


class ConversationTurnFailedEvent(BaseEvent):
    """`session_id`, `error`"""


class ConversationMessageAddedEvent(BaseEvent):
    """`session_id`, `role`, `content`, `message_index`"""


class ConversationRouteSelectedEvent(BaseEvent):
    """`session_id`, `route`, `user_message`, `message_index`, `previous_intent`"""


class CheckpointCompletedEvent(BaseEvent):
    """`location`, `checkpoint_id`, `branch`"""


@functools.cache
def __getattr__(name: str) -> type[BaseEvent]:
    """CrewAI has over a hundred more. A listener that names one still hears the others."""
    if not name.endswith("Event"):
        raise AttributeError(name)
    warn_once(f"{name} is never sent here. Pass on_event= to hear all that happens in a run.")
    return type(name, (BaseEvent,), {})


# The bus


@dataclass(frozen=True)
class Depends:
    """For `on(depends_on=)`: a handler that must have run first."""

    handler: Callable[..., Any]


class CircularDependencyError(Exception):
    pass


write_checkpoint = contextvars.ContextVar[Callable[[Any], str]]("crewai_py.write_checkpoint")


class RuntimeState:
    """What a handler gets that has a third parameter."""

    def checkpoint(self, location: str) -> str:
        """Write one for the run that is under way, and return its path."""
        if (write := write_checkpoint.get(None)) is None:
            raise ValueError("This run has no checkpoints. Give its crew or flow checkpoint=True.")
        return write(location)

    async def acheckpoint(self, location: str) -> str:
        return self.checkpoint(location)


class _Subscription(NamedTuple):
    event_type: type
    handler: Callable[..., Any]
    after: Collection[Callable[..., Any]] = ()


class CrewAIEventsBus:
    """There is one, which its constructor returns."""

    handlers: tuple[_Subscription, ...] = ()
    """Replaced and never edited, so that any thread can read it."""
    _instance: Any = None

    def __new__(cls) -> Self:
        cls._instance = cls._instance or super().__new__(cls)
        bus: Self = cls._instance
        return bus

    def on(self, event_type: type, depends_on: Any = None) -> Callable[[F], F]:
        needs = [depends_on] if isinstance(depends_on, Depends) else depends_on or ()

        def register(handler: F) -> F:
            self.handlers += (_Subscription(event_type, handler, [each.handler for each in needs]),)
            return handler

        return register

    def register_handler(self, event_type: type, handler: Callable[..., Any]) -> None:
        self.on(event_type)(handler)

    def off(self, event_type: type, handler: Callable[..., Any]) -> None:
        self.handlers = tuple(each for each in self.handlers if each[:2] != (event_type, handler))

    def is_heard(self) -> bool:
        return bool(self.handlers or sinks.get())

    def emit(self, source: Any, event: BaseEvent) -> concurrent.futures.Future[None] | None:
        """Call the handlers in order, and return a finished future if there were any.

        One that raises is logged, and the run goes on.
        """
        for sink in sinks.get():
            sink(event)
        if not (handlers := self._handlers_of(type(event))):
            return None
        for handler in handlers:
            with _logging_errors(event):
                if inspect.iscoroutine(result := _call(handler, source, event)):
                    run_blocking(result)
        done = concurrent.futures.Future[None]()
        done.set_result(None)
        return done

    async def aemit(self, source: Any, event: BaseEvent) -> None:
        """As in CrewAI, to the async handlers alone."""
        for handler in filter(inspect.iscoroutinefunction, self._handlers_of(type(event))):
            with _logging_errors(event):
                await _call(handler, source, event)

    def flush(self, timeout: float | None = None) -> bool:
        """Every handler has finished by the time that `emit` or a kickoff returns."""
        return True

    def shutdown(self, wait: bool = True) -> None:
        self.handlers = ()

    def validate_dependencies(self) -> None:
        for event_type in {each.event_type for each in self.handlers}:
            self._handlers_of(event_type)

    @contextlib.contextmanager
    def scoped_handlers(self) -> Iterator[None]:
        """Within it, only the handlers that are registered there."""
        before, self.handlers = self.handlers, ()
        try:
            yield
        finally:
            self.handlers = before

    def _handlers_of(self, event_type: type) -> list[Callable[..., Any]]:
        """Each once, in the order of registration, but after those that it depends on."""
        waiting = [each for each in self.handlers if each.event_type is event_type]
        ordered: list[Callable[..., Any]] = []
        while waiting:
            ready = next((x for x in waiting if all(need in ordered for need in x.after)), None)
            if ready is None:
                raise CircularDependencyError(
                    f"Handlers of {event_type.__name__} depend on one another, or on one that "
                    "does not handle that event. Check their depends_on=."
                )
            ordered.append(ready.handler)
            waiting = [each for each in waiting if each.handler != ready.handler]
        return ordered


@contextlib.contextmanager
def _logging_errors(event: BaseEvent) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log_error(LOGGER, f"A handler of {event.type} raised.", error)


def _call(handler: Callable[..., Any], source: Any, event: BaseEvent) -> Any:
    state = []
    try:
        inspect.signature(handler).bind(source, event)
    except TypeError:
        state = [RuntimeState()]
    except ValueError:  # A built-in function may have no signature.
        pass
    return handler(source, event, *state)


crewai_event_bus = CrewAIEventsBus()


class BaseEventListener:
    verbose = False

    def __init__(self) -> None:
        self.setup_listeners(crewai_event_bus)
        crewai_event_bus.validate_dependencies()

    def setup_listeners(self, crewai_event_bus: CrewAIEventsBus) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define `setup_listeners`.")
