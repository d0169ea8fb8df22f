"""Anthropic's Claude models, and its Messages format."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from crewai_py._util.checks import expect_count, expect_flag
from crewai_py._util.frozen import changed
from crewai_py._util.json import Json
from crewai_py._util.lazy import lists_keywords
from crewai_py.errors import ModelFailure
from crewai_py.llm import schemas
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
    finish_reason,
    given,
    is_unedited,
    search_request,
    text,
    tool_call,
)
from crewai_py.llm.messages import Document, Image, Message, Reply, ToolCall, ToolSpec
from crewai_py.llm.presets import Preset
from crewai_py.llm.provider import LLM
from crewai_py.outputs import Usage

if TYPE_CHECKING:
    from crewai_py.llm.keywords import ModelOptions
    from crewai_py.llm.streaming import StopFilter

_SEARCH = {"tools": [{"type": "web_search_20250305", "name": "web_search", "max_uses": 3}]}

_MAX_PAUSES = 8
_THINKING = ("thinking", "redacted_thinking")


@lists_keywords
class Anthropic(LLM):
    """`thinking` is True, False or a budget of tokens. `cache=False` turns prompt caching off."""

    _home = "anthropic"

    def __init__(
        self,
        model: str = "",
        *,
        thinking: bool | int | None = None,
        cache: bool = True,
        **options: Unpack[ModelOptions],
    ) -> None:
        super().__init__(model, **options)
        if not isinstance(thinking, bool | None):
            expect_count(thinking, "thinking=, if not True or False,", least=1024)
        self._options = changed(self._options, thinking=thinking)
        expect_flag(cache, "cache=")
        if cache:
            self._preset = changed(self._preset, body={"cache_control": {"type": "ephemeral"}})

    def _format(self, preset: Preset) -> WireFormat:
        return FORMAT

    async def _answer(self, call: ModelCall, stops: StopFilter | None) -> Reply:
        """A turn that runs the server's own tools may pause, and goes on when it is sent back."""
        reply = await super()._answer(call, stops)
        pauses = 0
        while _is_paused(reply.provider_data):
            if (pauses := pauses + 1) > _MAX_PAUSES:
                raise CallFailure(f"The turn was still not over after {_MAX_PAUSES} pauses")
            so_far = Message("assistant", reply.text, provider_data=reply.provider_data)
            resumed = call.with_messages([*call.request.messages, so_far])
            reply = _joined(reply, await super()._answer(resumed, stops))
        return reply

    async def _search(self, query: str, limit: int) -> list[SearchHit]:
        from crewai_py.llm.web_search import search_by

        call = ModelCall(self.model, search_request(query, limit), self._options, self._preset)
        return await search_by(self, call.with_preset(body=_SEARCH), _hits)


# The request


def _build(call: ModelCall) -> Json:
    options, tools = call.options, call.request.tools
    schema = call.schema and schemas.closed(call.schema, all_required=False)
    if schema and schemas.is_recursive(schema):
        schema = None
    thinking = thinking_settings(call)
    system, turns = call.split_messages()
    return given(
        model=call.model,
        max_tokens=options.max_tokens or call.preset.max_tokens + thinking.get("budget_tokens", 0),
        system=system and system.content,
        messages=_turns(turns, call.preset),
        # Kept when the choice is "none": earlier thinking is bound to them.
        tools=_encoded_tools(tools),
        tool_choice={"type": "none"} if tools and not call.tools else None,
        output_config=given(
            format={"type": "json_schema", "schema": schema} if schema else None,
            effort=options.reasoning_effort,
        ),
        thinking=thinking,
        temperature=options.temperature,
        top_p=options.top_p,
        stop_sequences=[stop for stop in call.request.stop if stop.strip()],
        stream=call.stream or None,
    )


def _tool(tool: ToolSpec) -> list[Json]:
    return [{"name": tool.name, "description": tool.description, "input_schema": tool.parameters}]


_encoded_tools = EncodedOnce(_tool)


def thinking_settings(call: ModelCall) -> Json:
    wanted = call.options.thinking
    if wanted is None:
        return {}
    if not wanted:
        if not call.quirks.thinking_off:
            problem = 'It always thinks. Use reasoning_effort="low" in place of thinking=False'
            raise CallFailure(problem, "bad_request")
        return {"type": call.quirks.thinking_off}
    if call.preset.adaptive_thinking:
        return {"type": "adaptive"}
    if _began_without_thinking(call.request.messages):
        return {}
    half = max(1024, (call.options.max_tokens or 8192) // 2)
    return {"type": "enabled", "budget_tokens": half if wanted is True else wanted}


def _began_without_thinking(messages: Sequence[Message]) -> bool:
    """Thinking with a budget cannot be turned on amid tool calls, such as another model's."""
    opening = None
    for message in reversed(messages):
        if message.role == "assistant":
            if not message.tool_calls:
                break
            if any(
                b["type"] in _THINKING for b in (message.provider_data or {}).get("content", ())
            ):
                return False
            opening = message
    return opening is not None


def _turns(messages: Sequence[Message], preset: Preset) -> list[Json]:
    """Roles alternate, no turn is empty, and tool results open theirs."""
    turns: list[Json] = []
    for message in messages:
        role = "assistant" if message.role == "assistant" else "user"
        if blocks := _blocks(message):
            if not turns or turns[-1]["role"] != role:
                turns.append({"role": role, "content": []})
            turns[-1]["content"] += blocks
    for turn in turns:
        turn["content"].sort(key=lambda block: block["type"] != "tool_result")
    ends_on_assistant = turns and turns[-1]["role"] == "assistant"
    if ends_on_assistant and not (preset.prefill or _is_paused(messages[-1].provider_data)):
        turns.append({"role": "user", "content": _text("Continue.")})
    elif ends_on_assistant and (last := turns[-1]["content"][-1])["type"] == "text":
        turns[-1]["content"][-1] = last | {"text": last["text"].rstrip()}  # Or it is refused.
    return turns


def _blocks(message: Message) -> list[Json]:
    if message.role == "assistant":
        return _assistant(message)
    content = _text(message.content) + [_image(image) for image in message.images]
    if message.role == "user":
        return [_document(each) for each in message.documents] + content
    result = given(
        type="tool_result",
        tool_use_id=answered(message).id,
        content=content if message.images else message.content,
        is_error=message.failed or None,
    )
    return [result]


def _assistant(message: Message) -> list[Json]:
    blocks = (message.provider_data or {}).get("content", ())
    if blocks and is_unedited(message, _said(blocks), _calls(blocks)):
        kept = [block for block in blocks if block["type"] != "text" or block["text"]]
        return [] if all(block["type"] in _THINKING for block in kept) else kept
    rebuilt = _text(message.content) + [
        {
            "type": "tool_use",
            "id": call.id,
            "name": call.name,
            "input": arguments_as_object(call),
        }
        for call in message.tool_calls
    ]
    if not rebuilt:
        return []
    return [block for block in blocks if block["type"] in _THINKING] + rebuilt


def _text(words: str) -> list[Json]:
    return [{"type": "text", "text": words}] if words.strip() else []


def _image(image: Image) -> Json:
    if image.url:
        return {"type": "image", "source": {"type": "url", "url": image.url}}
    source = {"type": "base64", "media_type": image.media_type, "data": image.base64}
    return {"type": "image", "source": source}


def _document(document: Document) -> Json:
    source = {"type": "base64", "media_type": document.media_type, "data": document.base64}
    return {"type": "document", "source": source, "title": document.name}


def _said(blocks: Sequence[Json], kind: str = "text") -> str:
    return "".join(text(block[kind]) for block in blocks if block["type"] == kind)


def _calls(blocks: Sequence[Json]) -> tuple[ToolCall, ...]:
    return tuple(
        tool_call(block["name"], block.get("input"), block.get("id"))
        for block in blocks
        if block["type"] == "tool_use"
    )


# The reply


class _MessagesReader(ReplyReader):
    """A stream's events are put together into the message that would have come whole."""

    def __init__(self, preset: Preset, max_tokens: int | None = None) -> None:
        super().__init__(preset, max_tokens)
        self._message: Json = {}
        self._blocks: dict[int, Json] = {}
        self._pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)

    def whole(self, document: Json) -> None:
        self._message = document
        self._blocks = dict(enumerate(document["content"]))

    def event(self, event: Json) -> None:
        match event.get("type"):
            case "message_start":
                self._message = event["message"]
            case "content_block_start":
                self._blocks[event["index"]] = event["content_block"]
            case "content_block_delta":
                self._take(event["index"], event["delta"])
            case "message_delta":
                usage = (self._message.get("usage") or {}) | given(**event.get("usage") or {})
                self._message |= {**event["delta"], "usage": usage}
            case "message_stop":
                self.finished, self.closed = bool(self._message.get("stop_reason")), True

    def _take(self, index: int, delta: Json) -> None:
        block = self._blocks[index]
        for field in delta.keys() & {"text", "thinking", "signature", "partial_json", "content"}:
            self._pieces[index, field].append(text(delta[field]))
        if "citation" in delta:
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
        self.emit(delta.get("thinking"), "reasoning")
        self.emit(delta.get("text"))

    def _content(self) -> list[Json]:
        for (index, field), pieces in self._pieces.items():
            block, whole = self._blocks[index], "".join(pieces)
            if field != "partial_json":
                block[field] = text(block.get(field)) + whole
            elif whole:
                block["input"] = tool_call("", whole, "").arguments
        # A call that was sent again under the same id is kept once.
        blocks = self._blocks.items()
        once = {repr(b) if b["type"] == "tool_use" and b.get("id") else i: b for i, b in blocks}
        return list(once.values())

    def reply(self) -> Reply:
        stop = self._message.get("stop_reason")
        if stop == "schema_enforcement_failed":
            raise CallFailure("The server discarded a reply that broke its schema", "bad_call")
        blocks = self._content()
        calls = _calls(blocks)
        data = given(content=blocks, paused=stop == "pause_turn" or None)
        plain = all(b["type"] in ("text", "tool_use") and not b.get("citations") for b in blocks)
        return Reply(
            text=_said(blocks),
            tool_calls=calls,
            finish_reason="other" if _is_paused(data) else finish_reason(stop, calls=bool(calls)),
            usage=self.usage(),
            reasoning=_said(blocks, "thinking"),
            provider_data=None if plain and not _is_paused(data) else data,
        )

    def usage(self) -> Usage:
        used = functools.partial(count, self._message, "usage")
        cached, written = used("cache_read_input_tokens"), used("cache_creation_input_tokens")
        prompt = used("input_tokens") + cached + written
        thought = used("output_tokens_details", "thinking_tokens")
        return Usage(prompt, used("output_tokens"), cached, thought, cache_write_tokens=written)


def _is_paused(data: Mapping[str, Any] | None) -> bool:
    return bool(data and data.get("paused"))


def _joined(paused: Reply, rest: Reply) -> Reply:
    """The two parts of a turn that paused, as one reply."""
    before = dict(paused.provider_data or {})
    after = _assistant(Message("assistant", rest.text, (), rest.tool_calls))
    after = (rest.provider_data or {}).get("content", after)
    content = [*before.get("content", ()), *after]
    return changed(
        rest,
        text=paused.text + rest.text,
        reasoning=paused.reasoning + rest.reasoning,
        usage=paused.usage + rest.usage,
        provider_data=before | {"content": content, "paused": _is_paused(rest.provider_data)},
    )


def _hits(reply: Reply) -> list[SearchHit]:
    """The pages that the answer quotes, then the others that the search found."""
    blocks = (reply.provider_data or {}).get("content", ())
    results = [block["content"] for block in blocks if block["type"] == "web_search_tool_result"]
    pages = [note for block in blocks for note in block.get("citations") or () if "url" in note]
    pages += [page for result in results if isinstance(result, list) for page in result]
    if not pages and not any(isinstance(result, list) for result in results):
        if not results:
            raise CallFailure("The model answered without a search of the web")
        code = results[-1].get("error_code")
        reason: ModelFailure = "rate_limit" if code == "too_many_requests" else "server"
        raise CallFailure(f"The search failed: {code}", reason)
    return [
        SearchHit(text(page.get("title")), text(page["url"]), text(page.get("cited_text")))
        for page in pages
    ]


FORMAT = WireFormat(
    "/v1/messages",
    _build,
    _MessagesReader,
    optional={
        **{name: name for name in ("temperature", "top_p", "cache_control", "thinking")},
        "stop_sequences": "stop_sequences|stop",
        "output_config.effort": "(output_config.)?effort|output_config(?!.format)",
        "output_config.format": f"output.format|output_config(?!.effort)|{SCHEMA_WORDS}",
    },
)
