"""What an agent has been told and has said, and how much of a context window that takes.

The history holds each message twice: whole, and as the model is shown it. The two differ only after
`compaction.py` has made room, or for a result over `max_tool_output`. A message that is shown in
part names its whole text by a digest, so a reference stays true in any later run or process.

Sizes are estimated once for each message. `TokenCount` corrects them by what the server reports.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import field
from typing import NamedTuple

from crewai_py._util.frozen import changed, frozen
from crewai_py._util.json import Json, as_json, digest
from crewai_py._util.text import render
from crewai_py.engine.prompts import Prompts
from crewai_py.llm.base import estimate_tokens
from crewai_py.llm.messages import Document, Image, Message, ToolCall

READER = "read_from_history"
"""The name of the tool that reads back what has left the prompt."""

_TOKENS_A_MESSAGE, _TOKENS_AN_ATTACHMENT = 4, 1000
_MOST_OVERHEAD = 1000
_LEAST_SCALE, _MOST_SCALE = 0.75, 4.0  # Some servers leave what they have cached out of a count.


class HistoryItem(NamedTuple):
    """A message as the model is shown it."""

    message: Message
    tokens: int
    reference: str = ""
    """If it is shown in part or not at all, the id of the whole."""
    length: int = 0
    """Then also the whole's length, in characters."""
    is_summary: bool = False
    origin: str = ""
    """If its files have been put into a form that the model reads, the id that it had before."""


class TokenCount(NamedTuple):
    """Our estimate of a model's latest prompt, and its server's count of it."""

    model: str = ""
    estimated: int = 1
    reported: int = 1
    had_attachments: bool = False

    def as_estimate(self, tokens: int, model: str) -> int:
        """What we would estimate for a prompt that the server counts as `tokens`."""
        if model != self.model:
            return tokens
        # A small excess is the chat template or a tool mode's manual, and does not grow. Nor
        # does what a PDF or an image takes, which we cannot estimate.
        excess = max(self.reported - self.estimated, 0)
        overhead = excess if self.had_attachments else min(excess, _MOST_OVERHEAD)
        scale = min(max((self.reported - overhead) / self.estimated, _LEAST_SCALE), _MOST_SCALE)
        return int((tokens - max(self.reported - scale * self.estimated, 0)) / scale)


@frozen(eq=False)
class Past:
    """The messages before the one that a run answers, and what else a conversation carries on."""

    items: Sequence[HistoryItem] = ()
    read_whole: Callable[[], Sequence[Message]] = tuple
    """It may block, since a stored conversation reads its oldest turns only if they are needed."""
    token_count: TokenCount = TokenCount()
    agents: Mapping[str, str] = field(default_factory=dict)
    """By task, the declared role of the agent that it was handed to."""
    states: Mapping[str, Json] = field(default_factory=dict)
    """By task, its tools' state."""
    dropped_calls: Mapping[str, int] = field(default_factory=dict)
    """By tool, the count of the calls that a summary has replaced."""
    is_conversation: bool = False


NO_PAST = Past()


@frozen(eq=False)
class TaskPrompt:
    """The parts of the message that sets a task; see `Prompts.task`."""

    description: str
    expected_output: str = ""
    instructions: str = ""
    message: str = ""
    plan: str = ""
    answer_format: str = ""
    context: Sequence[tuple[str, str]] = ()
    """Names and outputs of earlier work."""
    facts: str = ""
    memories: str = ""
    passages: str = ""
    images: Sequence[Image] = ()
    documents: Sequence[Document] = ()
    past: Past = NO_PAST
    system: str = ""
    """What the agent's `instructions` function has added to its system message."""

    @property
    def request(self) -> str:
        """What is asked for, without all that it is to be answered from."""
        return "\n".join(
            each for each in (self.description, self.message, self.instructions) if each
        )


class Compacted(NamedTuple):
    """The past, and then a task's calls and results, as the model was last shown them."""

    past: Sequence[HistoryItem]
    own: Sequence[HistoryItem]
    dropped_calls: Mapping[str, int]


class Work(NamedTuple):
    """What an agent's work on a task adds to a result's messages, and to a conversation."""

    messages: Sequence[Message]
    """Its tool calls and their results. Drafts that were sent back are not among them."""
    token_count: TokenCount = TokenCount()
    compacted: Compacted | None = None
    """In a conversation, if room was made."""


class MessageHistory:
    """A conversation's earlier turns, the task, and the work on it, as structured messages.

    Any of them may hold tool calls, their results and images. An agent that takes it over brings
    its own system message and wording. Adding a message costs nothing for those before it.
    """

    def __init__(
        self, prompt: TaskPrompt, system: Message | None, prompts: Prompts, max_result: int
    ) -> None:
        self.items: list[HistoryItem] = []
        self.tokens = 0
        """The estimate for all of it, with the system message."""
        self.added: list[Message] = []
        """The whole of every message since the past."""
        self.token_count = prompt.past.token_count
        self.has_references = self.has_summary = self.has_calls = self.has_documents = False
        self.was_compacted = False
        self.dropped_calls = dict(prompt.past.dropped_calls)
        self._shows_tool_images = True
        self._prompts, self._max_result = prompts, max_result
        self._call_ids: set[str] = set()
        if prompt.past.items:
            self._extend(prompt.past.items)
        if prompt.documents:  # Just before the task's own message, with which they are sent.
            self.add(Message("user", documents=prompt.documents))
        self.task_at = len(self.items)
        self.items.append(HistoryItem(Message("user"), 0))
        self._system: Sequence[HistoryItem] = ()
        self.begin(prompt, system, prompts, max_result)

    def begin(
        self, prompt: TaskPrompt, system: Message | None, prompts: Prompts, max_result: int
    ) -> None:
        """Word the task for the agent that now works on it."""
        self.prompt, self._prompts, self._max_result = prompt, prompts, max_result
        if prompt.system:
            text = f"{system.content if system else ''}\n\n{prompt.system}"
            system = Message("system", text.strip())
        self.tokens -= self._system[0].tokens if self._system else 0
        self._system = [as_item(system)] if system and system.content else ()
        self.tokens += self._system[0].tokens if self._system else 0
        self.replace(self.task_at, as_item(self.task_message()))

    # Adding

    def add(self, *messages: Message) -> None:
        said = [
            each
            for each in messages
            if each.content or each.tool_calls or each.answers or each.documents
        ]
        self.added += said
        self._extend(map(as_item, said))

    def _extend(self, items: Iterable[HistoryItem]) -> None:
        for item in items:
            message, tokens, reference, _, is_summary, _ = item
            if message.answers and len(message.content) > self._max_result and not reference:
                item = shortened_item(item, self._max_result, self._prompts)
                tokens, reference = item.tokens, item.reference
            for call in message.tool_calls:
                self.has_calls = True
                self._call_ids.add(call.id)
            self.has_references |= bool(reference)
            self.has_documents |= bool(message.documents)
            self.has_summary |= is_summary
            self.items.append(item)
            self.tokens += tokens

    def with_new_id(self, call: ToolCall) -> ToolCall:
        return with_new_id(call, self._call_ids)

    @contextlib.contextmanager
    def digression(self) -> Iterator[None]:
        """The messages that are added inside it leave the prompt at its end."""
        start = len(self.added)
        try:
            yield
        finally:
            aside = {id(message) for message in self.added[start:]}
            self.remove({at for at, each in enumerate(self.items) if id(each.message) in aside})

    # Making room

    def replace(self, at: int, item: HistoryItem) -> None:
        self.tokens += item.tokens - self.items[at].tokens
        self.has_references |= bool(item.reference)
        self.items[at] = item

    def remove(self, positions: set[int]) -> None:
        self.tokens -= sum(self.items[at].tokens for at in positions)
        self.task_at -= sum(at < self.task_at for at in positions)
        self.items = [item for at, item in enumerate(self.items) if at not in positions]

    def insert_summary(self, at: int, text: str, *, is_readable: bool) -> None:
        reference = READER if is_readable else ""  # So that every later turn has that tool.
        item = as_item(Message("user", text))._replace(is_summary=True, reference=reference)
        self.has_references |= is_readable
        self.items.insert(at, item)
        self.task_at += at <= self.task_at
        self.tokens, self.has_summary = self.tokens + item.tokens, True

    def note_usage(self, model: str, estimated: int, reported: int) -> None:
        if reported * 4 >= estimated > 0:  # Far too low a count is no count of the prompt.
            attached = [
                each for each in self.items if each.message.images or each.message.documents
            ]
            self.token_count = TokenCount(model, estimated, reported, bool(attached))

    # Reading

    def messages(self) -> list[Message]:
        messages = [item.message for item in (*self._system, *self.items)]
        return joined(self._with_attachments_apart(messages) if self.has_calls else messages)

    def _with_attachments_apart(self, messages: list[Message]) -> list[Message]:
        """A tool's files follow all the results of its turn: few formats allow one inside."""
        if not [each for each in messages if each.answers and (each.images or each.documents)]:
            return messages
        shown: list[Message] = []
        captions: list[Message] = []
        for message in messages:
            if not message.answers:
                shown += [*captions, message]
                captions = []
            elif message.images or message.documents:
                shown.append(changed(message, images=(), documents=()))
                images = message.images if self._shows_tool_images else ()
                caption = render(self._prompts.tool_images, name=message.answers.name)
                if images or message.documents:
                    captions.append(Message("user", caption, images, documents=message.documents))
            else:
                shown.append(message)
        return shown + captions

    def hide_tool_images(self) -> bool:
        """True if any were shown."""
        had_any = any(item.message.answers and item.message.images for item in self.items)
        were_shown, self._shows_tool_images = self._shows_tool_images, False
        return had_any and were_shown

    def task_position(self) -> int:
        """Of the message that sets the task, in `messages`."""
        before = [item.message for item in (*self._system, *self.items[: self.task_at + 1])]
        return len(joined(self._with_attachments_apart(before))) - 1

    def task_message(self, **parts: str) -> Message:
        """`parts` replace those of the prompt, and `context` its list of earlier answers."""
        prompt, prompts = self.prompt, self._prompts
        given = {
            "plan": prompt.plan,
            "facts": prompt.facts,
            "memories": prompt.memories,
            "passages": prompt.passages,
            "context": listed_context(prompt.context, prompts) if prompt.context else "",
        }
        text = render(
            prompts.task,
            description=prompt.description,
            expected_output=prompt.expected_output,
            instructions=prompt.instructions,
            message=prompt.message,
            answer_format=prompt.answer_format,
            **given | parts,
        )
        return Message("user", text, prompt.images)

    def work(self) -> Work:
        calls = [_without_provider_data(m) for m in self.added if m.tool_calls or m.answers]
        if not (self.was_compacted and self.prompt.past.is_conversation):
            return Work(calls, self.token_count)
        past = self.items[: self.task_at - bool(self.prompt.documents)]
        own = self.items[self.task_at + 1 :]
        own = [x for x in own if x.is_summary or x.message.tool_calls or x.message.answers]
        own = [x._replace(message=_without_provider_data(x.message)) for x in own]
        past = [each for each in past if each.message.role != "system"]
        return Work(calls, self.token_count, Compacted(past, own, self.dropped_calls))


class Transcript:
    """Gives a result's messages when they are asked for."""

    def __init__(self, read_past: Callable[[], Sequence[Message]], new: Sequence[Message]) -> None:
        self._read_past, self._new = read_past, new

    def __call__(self) -> list[Message]:
        return [*self._read_past(), *self._new]

    def __reduce__(self) -> tuple[object, ...]:
        return Transcript, (tuple, self())

    def __deepcopy__(self, memo: object) -> Transcript:
        return self


def listed_context(context: Sequence[tuple[str, str]], prompts: Prompts) -> str:
    return "\n\n".join([render(prompts.context_item, name=n, output=o) for n, o in context])


def as_item(message: Message) -> HistoryItem:
    tokens = _TOKENS_A_MESSAGE + estimate_tokens(message.content)
    for call in message.tool_calls:
        tokens += _TOKENS_A_MESSAGE + estimate_tokens(f"{call.name}{call.arguments}")
    return HistoryItem(
        message, tokens + _TOKENS_AN_ATTACHMENT * len((*message.images, *message.documents))
    )


def reference_to(message: Message) -> str:
    urls = [each.as_url for each in message.images] + [each.as_url for each in message.documents]
    return digest([message.content, *urls], length=10)


def shortened_item(item: HistoryItem, characters: int, prompts: Prompts) -> HistoryItem:
    """With its start and its end, and a reference to the whole; for 0, the reference alone."""
    message = item.message
    id, length = (
        item.reference or item.origin or reference_to(message),
        item.length or len(message.content),
    )
    if characters and not item.reference:
        shown = changed(message, content=cut(message.content, characters, prompts, id))
    else:
        text = render(prompts.moved, count=length, tool=READER, id=id)
        shown = changed(message, content=text, images=(), documents=())
    return as_item(shown)._replace(reference=id, length=length)


def cut(text: str, length: int, prompts: Prompts, reference: str = "", offset: int = 0) -> str:
    """The start and the end of a long text, with a mark between them.

    `reference` is the id of a whole that has the text at `offset`.
    """
    if len(text) <= length:
        return text
    head, tail = length - length // 5, length // 5
    mark = render(prompts.cut, count=len(text) - length)
    if reference:
        mark += " " + render(prompts.cut_reference, tool=READER, id=reference, start=offset + head)
    return f"{text[:head]}\n{mark}\n{text[len(text) - tail :]}"


def with_new_id(call: ToolCall, taken: set[str]) -> ToolCall:
    """With an id that is not in `taken`, to which it is added."""
    while not call.id or call.id in taken:
        call = changed(call, id=f"{call.id or 'call'}_{len(taken) + 1}")
    taken.add(call.id)
    return call


def joined(messages: Sequence[Message]) -> list[Message]:
    """With neighbouring user messages made one: many chat templates insist on taking turns."""
    result: list[Message] = []
    for message in messages:
        if result and message.role == result[-1].role == "user":
            before = result.pop()
            message = Message(
                "user",
                f"{before.content}\n\n{message.content}" if before.content else message.content,
                (*before.images, *message.images),
                documents=(*before.documents, *message.documents),
            )
        result.append(message)
    return result


def retold(messages: Sequence[Message], prompts: Prompts, *, once: bool = False) -> list[Message]:
    """With the calls told in prose. With `once`, a call's repeats in a row are left out."""
    told: list[Message] = []
    for message in messages:
        if call := message.answers:
            values = {"name": call.name, "arguments": as_json(call.arguments)}
            line = render(prompts.recap, result=message.content, **values)
            if not (once and told and line.startswith(told[-1].content)):  # A repeat adds a note.
                told.append(Message("user", line))
        elif not message.tool_calls:
            told.append(message)
    return joined(told)


def _without_provider_data(message: Message) -> Message:
    """A provider wants its reasoning back only within the turn that it belongs to."""
    return changed(message, provider_data=None) if message.provider_data else message
