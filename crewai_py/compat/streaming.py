"""CrewAI's two kinds of stream: a crew's chunks of text, and frames of all that happens in a flow.

Both are made of the events that a run sends on the bus, to which the core's tokens are added. They
pass through a `RunStream`, so the run starts at the first read, waits for a slow reader, and is
cancelled when the stream is closed.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import copy
import datetime
import enum
import functools
import itertools
import json
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, Self, TypeVar

from crewai_py._util.threads import fork_safe_lock
from crewai_py.compat import events
from crewai_py.compat.plain_data import plain_data
from crewai_py.compile import Declaration
from crewai_py.outputs import RunOutput
from crewai_py.run.blocking import blocking_call, waiting_caller
from crewai_py.run.events import Event, EventQueue
from crewai_py.run.stream import RunStream

T = TypeVar("T")
Work = Callable[[], Awaitable[Any]]
Convert = Callable[[Any], Any]
"""From an event of the bus to what the reader gets, or to None."""
StreamChannel = Literal["llm", "flow", "tools", "messages", "lifecycle", "custom"]

_CHANNELS: dict[tuple[str, ...], StreamChannel] = {
    ("llm_call", "llm_stream", "llm_thinking"): "llm",
    ("conversation_message",): "messages",
    ("flow_", "method_execution", "human_feedback", "conversation_"): "flow",
    ("tool_",): "tools",
}
"""By how an event's type starts."""
_ITEM: Any = "item"
"""The type of an event that only carries one of this module's items to the reader."""
_NAMESPACE = ("flow_name", "method_name", "session_id", "call_id", "tool_name", "agent_role")

_tokens = contextvars.ContextVar["_Tokens | None"]("crewai_py.tokens", default=None)


# What a reader gets


class _Data:
    def model_dump(self, **_: Any) -> dict[str, Any]:
        return dict(plain_data(vars(self)))

    def model_dump_json(self, **_: Any) -> str:
        return json.dumps(self.model_dump())


class StreamChunkType(enum.Enum):
    TEXT = "text"
    TOOL_CALL = "tool_call"


@dataclass
class ToolCallChunk(_Data):
    tool_id: str | None = None
    tool_name: str | None = None
    arguments: str = ""
    index: int = 0


@dataclass
class StreamChunk(_Data):
    content: str
    chunk_type: StreamChunkType = StreamChunkType.TEXT
    task_index: int = 0
    task_name: str = ""
    task_id: str = ""
    agent_role: str = ""
    agent_id: str = ""
    tool_call: ToolCallChunk | None = None

    def __str__(self) -> str:
        return self.content


@dataclass(kw_only=True)
class StreamFrame(_Data):
    id: str
    type: str
    channel: StreamChannel
    timestamp: datetime.datetime
    seq: int | None = None
    namespace: list[str] = field(default_factory=list)
    parent_id: str | None = None
    """Of a step's frame, that of its flow's start."""
    previous_id: str | None = None
    data: dict[str, Any] = field(default_factory=dict)

    @property
    def content(self) -> str:
        chunk = self.data.get("chunk")
        return chunk if isinstance(chunk, str) else ""

    @property
    def event(self) -> dict[str, Any]:
        return self.data


class _Chunks:
    """Converts the events of one crew's kickoff."""

    def __init__(self, crew: Any) -> None:
        self._crew = crew
        self._tasks: dict[str | None, dict[str, Any]] = {}
        self._calls = itertools.count()

    def __call__(self, event: Any) -> StreamChunk | None:
        if event.type == "task_started" and event.task in self._crew.tasks:
            index = self._crew.tasks.index(event.task)
            # A token names an unnamed task as the core does.
            self._tasks[event.task_name] = self._tasks[f"Task {index + 1}"] = {
                "task_index": index,
                "task_name": event.task.name or event.task.description,
                "task_id": str(getattr(event.task, "id", "")),
            }
        if event.type not in ("llm_stream_chunk", "tool_usage_started"):
            return None
        role = event.agent_role or ""
        agent = next((each for each in self._crew.agents if each.role.strip() == role), None)
        about: dict[str, Any] = {"agent_role": role, "agent_id": str(getattr(agent, "id", ""))}
        about |= self._tasks.get(event.task_name, {})
        if event.type == "llm_stream_chunk":
            return StreamChunk(event.chunk, **about)
        arguments, index = json.dumps(plain_data(event.tool_args)), next(self._calls)
        call = ToolCallChunk(f"call_{index}", event.tool_name, arguments, index)
        return StreamChunk("", StreamChunkType.TOOL_CALL, tool_call=call, **about)


class _Frames:
    """Converts the events of one flow's kickoff."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._previous: str | None = None
        self._flows: dict[str | None, str] = {}

    def __call__(self, event: Any) -> StreamFrame:
        data = {
            name: plain_data(value)
            for name, value in vars(event).items()
            if name not in ("type", "timestamp") and not isinstance(value, Declaration)
        }
        is_failure = "error" in event.type or "failed" in event.type
        channels = (name for starts, name in _CHANNELS.items() if event.type.startswith(starts))
        channel: StreamChannel = next(channels, "lifecycle" if is_failure else "custom")
        names = [str(data[name]) for name in (*_NAMESPACE, "task_name") if data.get(name)]
        frame = StreamFrame(
            id=str(uuid.uuid4()),
            type=event.type,
            channel=channel,
            timestamp=event.timestamp,
            seq=next(self._numbers),
            namespace=[channel, *names],
            previous_id=self._previous,
            data=data,
        )
        if event.type == "flow_started":
            self._flows[data.get("flow_name")] = frame.id
        elif event.type.startswith("method_execution"):
            frame.parent_id = self._flows.get(data.get("flow_name"))
        self._previous = frame.id
        return frame


# From a run to its reader


class _Tokens:
    """The queue of the core's runs in a stream. It sends their tokens on the bus."""

    hold: bool | None = None

    def __init__(self, reader: EventQueue) -> None:
        self.room = reader.room

    def put(self, event: Event) -> None:
        if event.type not in ("token", "reasoning"):
            return
        kind = events.LLMStreamChunkEvent if event.type == "token" else events.LLMThinkingChunkEvent
        sent = kind(chunk=event.text, task_name=event.task, agent_role=event.agent)

        def send() -> None:
            events.crewai_event_bus.emit(None, sent)

        if caller := waiting_caller():  # The run's other events go by that thread too, in order.
            caller.submit(send)
        else:
            send()


def token_queue() -> Any:
    """For a run of the core's, if it is in a stream."""
    return _tokens.get()


def streaming_model(llm: Any) -> Any:
    """In a stream, a copy of a project's model whose direct calls send their tokens."""
    if (
        not _tokens.get()
        or getattr(llm, "stream", None) is True
        or not isinstance(llm, Declaration)
    ):
        return llm
    made: Any = copy.copy(llm)
    made.stream = True
    return made


async def _produce(work: Work, convert: Convert, reader: EventQueue) -> RunOutput:
    """Its `value` is the result and the error, which is for the reader to raise, not to log."""
    in_order = fork_safe_lock()

    def hear(event: events.BaseEvent) -> None:
        with in_order:
            if (item := convert(event)) is not None:
                reader.put(Event(type=_ITEM, run_id="", time=time.time(), attrs={"item": item}))

    # This task has a context of its own. The reader's thread lacks it, so it may run no listener.
    blocking_call.set(None)
    events.sinks.set((*events.sinks.get(), hear))
    _tokens.set(_Tokens(reader))
    try:
        return RunOutput(value=(await work(), None))
    except Exception as error:
        return RunOutput(value=(None, error))


class _Stream(Generic[T]):
    """What has been read so far, and how the run has ended. It takes `for` and `async for`."""

    def __init__(self, sync_iterator: Any = None, async_iterator: Any = None) -> None:
        self._source = sync_iterator or async_iterator
        self._items: list[T] = []
        self._outcome: tuple[Any, Exception | None] | None = None
        self.is_completed = self.is_cancelled = self.is_exhausted = False

    @classmethod
    def _of(cls, work: Work, convert: Convert) -> Self:
        return cls(RunStream(functools.partial(_produce, work, convert), None))

    @property
    def result(self) -> Any:
        if not self.is_completed:
            raise RuntimeError("Streaming has not completed yet. Read the stream to its end first.")
        if self._outcome is None:
            raise RuntimeError("No result available: the stream was closed before the run ended.")
        result, error = self._outcome
        if error:
            raise error
        return result

    def close(self) -> None:
        """Cancel the run, unless it has ended."""
        if self._cancel() and hasattr(self._source, "close"):
            self._source.close()

    async def aclose(self) -> None:
        if self._cancel() and hasattr(self._source, "aclose"):
            await self._source.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    def __iter__(self) -> Iterator[T]:
        if self.is_completed:
            yield from self._items
            return
        with self._reading():
            for read in self._source:
                yield from self._taken(read)

    async def __aiter__(self) -> AsyncIterator[T]:
        if self.is_completed:
            for item in self._items:
                yield item
            return
        with self._reading():
            async for read in self._source:
                for item in self._taken(read):
                    yield item

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._outcome, self.is_completed = (None, error), True
            raise
        self.is_completed, self.is_exhausted = True, not self.is_cancelled

    def _taken(self, read: Any) -> list[T]:
        if isinstance(read, Event) and read.type != _ITEM:
            if read.output is not None:
                self._outcome = read.output.value
                if error := read.output.value[1]:
                    raise error
            return []
        self._items.append(read.attrs["item"] if isinstance(read, Event) else read)
        return self._items[-1:]

    def _cancel(self) -> bool:
        if self.is_completed:
            return False
        self.is_completed = self.is_cancelled = True
        return True


class _ChunkStream(_Stream[StreamChunk]):
    @property
    def chunks(self) -> list[StreamChunk]:
        return list(self._items)

    def get_full_text(self) -> str:
        return "".join(c.content for c in self._items if c.chunk_type is StreamChunkType.TEXT)


class FlowStreamingOutput(_ChunkStream):
    """For projects that name it. A flow's stream is a `StreamSession`."""


class CrewStreamingOutput(_ChunkStream):
    _is_batch = False

    @classmethod
    def of(cls, crew: Any, kickoff: Work) -> Self:
        """`kickoff` has to give the core's run the `token_queue()`."""
        return cls._of(kickoff, _Chunks(crew))

    @classmethod
    def of_each(cls, streams: Collection[CrewStreamingOutput]) -> Self:
        """The chunks of several kickoffs that run at once."""

        async def forward(stream: CrewStreamingOutput, reader: EventQueue) -> Any:
            async with stream:
                async for item in stream:
                    reader.put(Event(type=_ITEM, run_id="", time=0, attrs={"item": item}))
                    await reader.room()
            return stream.result

        async def produce(reader: EventQueue) -> RunOutput:
            try:
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(forward(each, reader)) for each in streams]
            except ExceptionGroup as failures:
                return RunOutput(value=(None, failures.exceptions[0]))
            return RunOutput(value=([task.result() for task in tasks], None))

        made = cls(RunStream(produce, None))
        made._is_batch = True
        return made

    @property
    def results(self) -> list[Any]:
        return list(self.result) if self._is_batch else [self.result]


class _Session(_Stream[StreamFrame]):
    @classmethod
    def of(cls, work: Work) -> Self:
        return cls._of(work, _Frames())

    @property
    def frames(self) -> list[StreamFrame]:
        return list(self._items)

    def subscribe(self, channels: Collection[str] | None = None) -> Any:
        """The frames of those channels, in order. Once the stream has ended, they come again."""
        raise NotImplementedError

    def interleave(self, channels: Collection[str]) -> Any:
        return self.subscribe(channels)

    events = property(lambda self: self.subscribe())
    llm = property(lambda self: self.subscribe(["llm"]))
    flow = property(lambda self: self.subscribe(["flow"]))
    tools = property(lambda self: self.subscribe(["tools"]))
    messages = property(lambda self: self.subscribe(["messages"]))


class StreamSession(_Session):
    def subscribe(self, channels: Collection[str] | None = None) -> Iterator[StreamFrame]:
        return (each for each in self if channels is None or each.channel in channels)


class AsyncStreamSession(_Session):
    def subscribe(self, channels: Collection[str] | None = None) -> AsyncIterator[StreamFrame]:
        return (each async for each in self if channels is None or each.channel in channels)
