"""Ollama, on your machine or in its cloud, through its own API.

Left alone, Ollama gives a model 4,096 tokens and silently cuts what does not fit. So each request
names a window, forbids cutting, and is repeated with a larger window if it overflows. A change of
window reloads the model: sizes double, never shrink, and are shared within the process.
"""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Unpack

from crewai_py._util.frozen import changed, frozen
from crewai_py._util.json import Json
from crewai_py._util.lazy import lists_keywords
from crewai_py.errors import ConfigError
from crewai_py.llm.formats import (
    SCHEMA_WORDS,
    CallFailure,
    EncodedOnce,
    ModelCall,
    ReplyReader,
    SearchHit,
    WireFormat,
    answered,
    arguments_as_object,
    count,
    encode,
    finish_reason,
    function_tool,
    given,
    text,
    tool_call,
)
from crewai_py.llm.messages import Message, Reply, ToolCall, ToolSpec
from crewai_py.llm.presets import PRESETS, Preset, locate
from crewai_py.llm.provider import LLM, ModelEndpoint
from crewai_py.outputs import Usage
from crewai_py.run.blocking import run_blocking

if TYPE_CHECKING:
    from crewai_py.llm.keywords import ModelOptions
    from crewai_py.llm.streaming import StopFilter

_SMALLEST_WINDOW = 8192
_LARGEST_GUESS = 131_072  # How far to grow when the server does not tell the model's limit.
LOOKUP_SECONDS = 5.0
SMALL_MODEL = 3_000_000_000  # Parameters.
_TOKENS_FOR_AN_IMAGE = 1500
_TOKENS_FOR_A_REPLY = 2048

_windows: dict[tuple[str, str], int] = {}


@lists_keywords
class Ollama(LLM):
    """`thinking` turns a model's thinking on or off. `context_window` caps the memory it takes."""

    _home = "ollama"

    def __init__(
        self, model: str = "", *, thinking: bool | None = None, **options: Unpack[ModelOptions]
    ) -> None:
        super().__init__(model, **options)
        if not isinstance(thinking, bool | None):
            raise ConfigError(
                "thinking= must be True or False. For a level, use reasoning_effort=."
            )
        self._options = changed(self._options, thinking=thinking)
        self._card: Card | None = None

    @staticmethod
    def installed(base_url: str | None = None) -> list[str]:
        """The names of a server's chat models, those that can call tools first.

        Raises `ModelError` with the reason "unreachable" if Ollama is not running.
        """
        preset, url = locate(PRESETS["ollama"], "", base_url)
        return run_blocking(
            _installed(ModelEndpoint(preset, url, timeout=LOOKUP_SECONDS, max_retries=0))
        )

    async def suggest_tool_mode(self) -> str:
        card = await self._read_card()
        return "json" if card.needs_json_mode else await super().suggest_tool_mode()

    def _format(self, preset: Preset) -> WireFormat:
        return FORMAT

    async def _answer(self, call: ModelCall, stops: StopFilter | None) -> Reply:
        card = await self._read_card()
        if call.tools and not card.can("tools"):
            raise CallFailure("It does not support tools", "no_tools")
        if not card.can("vision") and any(each.images for each in call.request.messages):
            problem = 'It cannot take an image. Use a model that has the capability "vision"'
            raise CallFailure(problem, "bad_request")  # The server may drop it without a word.
        fixed = _window_in(call.options.extra_body)
        limit = fixed or self.context_window or _LARGEST_GUESS
        wanted, spent = fixed or _tokens_needed(call), Usage()
        while True:
            window = self._window_for(wanted, limit)
            sized = call.with_preset(body={"options": {"num_ctx": window}})
            try:
                reply = await super()._answer(sized, stops)
            except CallFailure as failure:
                if failure.reason != "overflow" or window >= limit:
                    raise
            else:
                spent += reply.usage
                if _was_truncated(reply, window):
                    if window >= limit:
                        raise CallFailure(f"The prompt is over {window:,} tokens", "overflow")
                elif window >= limit or not _ran_out_of_room(reply, window):
                    return changed(reply, usage=spent)
            wanted = window + 1

    def _window_for(self, tokens: int, limit: int) -> int:
        key = (self.base_url, self.model)
        window = _SMALLEST_WINDOW
        while window < max(tokens, _windows.get(key, 0)):
            window *= 2
        window = min(window, limit)
        _windows[key] = max(window, _windows.get(key, 0))
        return window

    async def _read_card(self) -> Card:
        if self._card is None:
            card = await read_card(self._endpoint, self.model)
            if card is None:
                return Card()
            sizes = [size for size in (self.context_window, card.context_window) if size]
            self.context_window, self._card = min(sizes, default=None), card
        return self._card

    async def _search(self, query: str, limit: int) -> list[SearchHit] | None:
        if not self._preset.searches and not self._endpoint.key:
            return None
        body = {"query": query, "max_results": min(limit, 10)}
        try:
            return await self._endpoint.json("/api/web_search", body, _hits)
        except CallFailure as failure:
            if failure.reason == "not_found":  # A key, but a local server.
                return None
            raise


def _was_truncated(reply: Reply, window: int) -> bool:
    """A server too old to know `truncate` cuts the prompt to the window, and answers anyway."""
    return window - 8 <= reply.usage.prompt_tokens <= window


def _ran_out_of_room(reply: Reply, window: int) -> bool:
    return reply.finish_reason == "length" and reply.usage.total_tokens >= window - 8


async def read_card(endpoint: ModelEndpoint, model: str) -> Card | None:
    """What the server says of a model: a blank card if it will not say, None if it may later."""
    try:
        async with asyncio.timeout(LOOKUP_SECONDS):
            return await endpoint.json("/api/show", {"model": model}, Card.read, retry=False)
    except TimeoutError:
        return Card()
    except CallFailure as failure:
        not_yet = failure.reason == "unreachable" or model in failure.message
        return None if not_yet else Card()


async def _installed(endpoint: ModelEndpoint) -> list[str]:
    with endpoint.explaining("Ollama"):
        names = await endpoint.json("/api/tags", None, _model_names)
    cards = {name: await read_card(endpoint, name) or Card() for name in names}
    chatty = (name for name in names if cards[name].can("completion"))
    return sorted(chatty, key=lambda name: "tools" not in cards[name].capabilities)


@frozen
class Card:
    """What `/api/show` says of a model. A blank card rules nothing out."""

    capabilities: tuple[str, ...] = ()
    context_window: int | None = None
    parameters: int = 0

    @classmethod
    def read(cls, document: Json) -> Card:
        info = document.get("model_info") or {}
        names = [f"{info.get('general.architecture')}.context_length"]
        names += [name for name in info if name.endswith(".context_length")]
        size = next((count(info, name) for name in names if count(info, name)), None)
        capabilities = tuple(document.get("capabilities") or ())
        return cls(capabilities, size, count(info, "general.parameter_count"))

    @property
    def needs_json_mode(self) -> bool:
        """One that thinks first makes good calls even when it is small."""
        return 0 < self.parameters < SMALL_MODEL and "thinking" not in self.capabilities

    def can(self, capability: str) -> bool:
        return not self.capabilities or capability in self.capabilities


# The request


def _build(call: ModelCall) -> Json:
    options = call.options
    system, turns = call.split_messages()
    think: object = options.thinking
    if options.reasoning_effort is not None:
        think = False if options.reasoning_effort == "none" else options.reasoning_effort
    return given(
        model=call.model,
        messages=_encoded_messages([system, *turns] if system else turns),
        tools=_encoded_tools(call.tools),
        format=call.schema,
        think=think,
        options=given(
            temperature=options.temperature,
            top_p=options.top_p,
            num_predict=options.max_tokens,
            seed=options.seed,
            stop=list(call.request.stop),
            # The default penalty falls on JSON's punctuation, and on values copied from the prompt.
            repeat_penalty=1 if call.schema else None,
        ),
        stream=call.stream,
        truncate=False,
        shift=False,
    )


def _message(message: Message) -> list[Json]:
    fields = {"role": message.role, "content": message.content}
    if message.role == "system":
        return [fields]
    if any(image.url for image in message.images):
        raise CallFailure("Ollama cannot fetch an image's URL. Give a file or bytes", "bad_request")
    if message.documents:
        raise CallFailure("Ollama cannot take a document. Send its text", "bad_request")
    answers = answered(message) if message.role == "tool" else ToolCall("")
    extras = given(
        images=[image.base64 for image in message.images],
        thinking=(message.provider_data or {}).get("thinking"),
        tool_calls=[
            given(id=call.id, function={"name": call.name, "arguments": arguments_as_object(call)})
            for call in message.tool_calls
        ],
        tool_name=answers.name,
        tool_call_id=answers.id,
    )
    return [fields | extras]


def _tool(tool: ToolSpec) -> list[Json]:
    return [{"type": "function", "function": function_tool(tool)}]


_encoded_messages, _encoded_tools = EncodedOnce(_message), EncodedOnce(_tool)


def _tokens_needed(call: ModelCall) -> int:
    """A guess at the prompt and its reply. Too low a guess costs one refused request."""
    messages = call.request.messages
    words = [(each.content, each.tool_calls) for each in messages]
    images = sum(len(each.images) for each in messages)
    reply = min(call.options.max_tokens or _TOKENS_FOR_A_REPLY, _TOKENS_FOR_A_REPLY)
    return len(encode([words, call.tools])) // 3 + images * _TOKENS_FOR_AN_IMAGE + reply


def _window_in(extra_body: Mapping[str, Any]) -> int:
    """The `num_ctx` that the user has fixed, or 0."""
    return count(extra_body.get("options"), "num_ctx")


# The reply


class _ChatReader(ReplyReader):
    """A whole reply is read as a stream of one line."""

    def __init__(self, preset: Preset, max_tokens: int | None = None) -> None:
        super().__init__(preset, max_tokens)
        self._messages: list[Json] = []
        self._last: Json = {}

    def whole(self, document: Json) -> None:
        if document.get("done") is False or document["message"] is None:
            raise CallFailure("The reply ended before the model was done")
        self.event(document)

    def event(self, event: Json) -> None:
        message = event.get("message") or {}
        self.emit(message.get("thinking"), "reasoning")
        self.emit(message.get("content"))
        self._messages.append(message)
        self._last = event
        self.finished = self.closed = bool(event.get("done"))

    def reply(self) -> Reply:
        calls = tuple(
            tool_call(c["function"]["name"], c["function"].get("arguments"), c.get("id"))
            for message in self._messages
            for c in message.get("tool_calls") or ()
        )
        # A call that was sent again under the same id is kept once.
        calls = tuple({repr(call) if call.id else i: call for i, call in enumerate(calls)}.values())
        thinking = "".join(text(message.get("thinking")) for message in self._messages)
        return Reply(
            text="".join(text(message.get("content")) for message in self._messages),
            tool_calls=calls,
            finish_reason=finish_reason(self._last.get("done_reason"), calls=any(calls)),
            usage=self.usage(),
            reasoning=thinking,
            provider_data=given(thinking=thinking),
        )

    def usage(self) -> Usage:
        return Usage(count(self._last, "prompt_eval_count"), count(self._last, "eval_count"))


def _model_names(document: Json) -> list[str]:
    return [text(model.get("name") or model["model"]) for model in document["models"] or ()]


def _hits(document: Json) -> list[SearchHit]:
    return [
        SearchHit(text(page.get("title")), text(page["url"]), text(page.get("content")))
        for page in document["results"] or ()
    ]


FORMAT = WireFormat(
    "/api/chat",
    _build,
    _ChatReader,
    optional={
        **{f"options.{name}": name for name in ("temperature", "top_p", "seed", "stop")},
        "think": "think|thinking",
        "format": f"format|{SCHEMA_WORDS}",
    },
)
