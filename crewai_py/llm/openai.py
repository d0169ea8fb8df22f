"""OpenAI and the servers like it, and Chat Completions as a dozen of them speak it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Unpack

from crewai_py._util.checks import expect_choice
from crewai_py._util.frozen import changed
from crewai_py._util.json import Json
from crewai_py._util.lazy import lists_keywords, regex
from crewai_py.llm.formats import (
    SCHEMA_WORDS,
    CallFailure,
    EncodedOnce,
    ModelCall,
    ReplyReader,
    SearchHit,
    WireFormat,
    answered,
    arguments_as_text,
    count,
    finish_reason,
    function_tool,
    given,
    search_request,
    text,
    tool_call,
)
from crewai_py.llm.messages import Document, Message, Reply, ToolSpec
from crewai_py.llm.presets import Preset
from crewai_py.llm.provider import KNOWN_SERVERS, LLM
from crewai_py.outputs import Usage

if TYPE_CHECKING:
    from crewai_py.llm.keywords import ModelOptions
    from crewai_py.llm.reasoning import Reasoning
    from crewai_py.llm.streaming import CallFragments

_MAX_STOPS = 4  # Any more are applied on our side.
_COMMON_FIELDS = {"role", "content", "tool_calls"}
_PLAIN_USAGE = {"prompt_tokens", "completion_tokens", "total_tokens"}
_FINGERPRINT = regex(r"(fp_ollama)|b\d+-\w+")
_MAY_GIVE_A_SIZE = regex(r"\d[bBmM]")


@lists_keywords
class OpenAI(LLM):
    """Speaks Responses to OpenAI itself and Chat Completions to others, unless `api` says which."""

    _home = "openai"
    _needs_json_mode: tuple[str | None, bool] = None, False  # With the server that was known.

    def __init__(
        self,
        model: str = "",
        *,
        api: Literal["completions", "responses"] | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        super().__init__(model, **options)
        if api is not None:
            expect_choice(api, ("completions", "responses"), "api=")
        self._api_is_fixed = api is not None
        self._preset = changed(self._preset, api=api or self._preset.api)

    @property
    def api(self) -> str:
        """The format in use: "completions" or "responses"."""
        return self._preset.api

    async def suggest_tool_mode(self) -> str:
        server = "" if self._preset.hosted else KNOWN_SERVERS.get(self._endpoint.url, "")
        if server != self._needs_json_mode[0]:
            self._needs_json_mode = server, await self._is_small(server)
        return "json" if self._needs_json_mode[1] else "native" if self.native_tools else "react"

    async def _is_small(self, server: str) -> bool:
        if self._preset.hosted or not (server or _MAY_GIVE_A_SIZE.search(self.model)):
            return False
        from crewai_py.llm.self_hosted import needs_json_mode

        return await needs_json_mode(self._endpoint, self.model, server)

    def _format(self, preset: Preset) -> WireFormat:
        if preset.api == "completions":
            return FORMAT
        from crewai_py.llm import responses

        return responses.FORMAT

    def _adapt(self, call: ModelCall, failure: CallFailure) -> ModelCall | None:
        if call.preset.api == "completions" and _points_to_responses(call, failure):
            if not self._api_is_fixed:
                return call.with_preset(api="responses")
            failure.message += ' (Pass api="responses".)'
            failure.reason = "bad_request"
            return None
        renames = call.preset.renames
        if (
            failure.reason == "bad_request"
            and "max_completion_tokens" in failure.message
            and "max_tokens" not in renames
        ):  # Unlike other parameters, a limit on spending is never just dropped.
            return call.with_preset(renames={**renames, "max_tokens": "max_completion_tokens"})
        return super()._adapt(call, failure)

    async def _search(self, query: str, limit: int) -> list[SearchHit] | None:
        if not self._preset.searches:
            return None
        from crewai_py.llm import responses
        from crewai_py.llm.web_search import search_by

        call = ModelCall(self.model, search_request(query, limit), self._options, self._preset)
        call = call.with_preset(api="responses", body=responses.SEARCH)
        return await search_by(self, call, responses.hits)


class XAI(OpenAI):
    """xAI's Grok models. `api_key` is a key, or an `XAIOAuth` sign-in."""

    _home = "xai"


def _points_to_responses(call: ModelCall, failure: CallFailure) -> bool:
    if failure.reason not in ("bad_request", "no_tools", "not_found"):
        return False
    said = failure.message.lower()
    refused_tools = bool(call.tools) and "tools" in said and "support" in said
    named = "v1/responses" in said or "responses api" in said
    return named or (refused_tools and call.preset.tools_need_responses)


# The request


def _build(call: ModelCall) -> Json:
    options = call.options
    system, turns = call.split_messages()
    body = given(
        model=call.model,
        messages=_encoded_messages([system, *turns] if system else turns),
        # Left out when the choice is "none", which local servers ignore.
        tools=_encoded_tools(call.tools),
        response_format=call.schema and _response_format(call.schema, call),
        temperature=options.temperature,
        top_p=options.top_p,
        max_tokens=options.max_tokens,
        seed=options.seed,
        stop=list(call.request.stop[:_MAX_STOPS]),
        reasoning_effort=options.reasoning_effort,
        stream=call.stream or None,
        stream_options={"include_usage": True} if call.stream else None,
    )
    renames = call.preset.renames
    return {renames.get(name, name): value for name, value in body.items()} if renames else body


def _response_format(schema: Mapping[str, Any], call: ModelCall) -> Json | None:
    from crewai_py.llm import schemas

    if schema.get("type") != "object":
        return None
    if call.preset.schema_mode == "json_object":
        return {"type": "json_object"}
    return {"type": "json_schema", "json_schema": schemas.named(schema, call.quirks)}


def _message(message: Message) -> list[Json]:
    if message.role == "assistant":
        return [_assistant(message)]
    if message.role == "tool":
        return [{"role": "tool", "tool_call_id": answered(message).id, "content": message.content}]
    if message.role == "system":
        return [{"role": "system", "content": message.content}]
    content = _parts(message) if message.images or message.documents else message.content
    return [{"role": "user", "content": content}]


def _tool(tool: ToolSpec) -> list[Json]:
    return [{"type": "function", "function": function_tool(tool)}]


_encoded_messages, _encoded_tools = EncodedOnce(_message), EncodedOnce(_tool)


def _parts(message: Message) -> list[Json]:
    kind = (message.provider_data or {}).get("document_part", "file")
    parts: list[Json] = [{"type": "text", "text": message.content}] if message.content else []
    parts += [{"type": "image_url", "image_url": {"url": each.as_url}} for each in message.images]
    return parts + [{"type": kind, kind: _document(each, kind)} for each in message.documents]


def _document(document: Document, kind: str) -> Json | str:
    if kind == "file":
        return {"filename": document.name, "file_data": document.as_url}
    return {"url": document.as_url} if kind == "image_url" else document.as_url


def _assistant(message: Message) -> Json:
    data = message.provider_data or {}
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": arguments_as_text(call)},
        }
        for call in message.tool_calls
    ]
    for call, extra in zip(calls, data.get("calls", ()), strict=False):
        call.update(extra)
    content: Any = message.content or (None if calls else "")
    if thinking := data.get("thinking"):  # Mistral
        parts = [{"type": "thinking", "thinking": [{"type": "text", "text": thinking}]}]
        content = [*parts, {"type": "text", "text": content}] if content else parts
    fields = data.get("fields", {})
    asked = {"tool_calls": calls} if calls else {}
    return {"role": "assistant", "content": content, **asked, **fields}


# The reply


class _CompletionsReader(ReplyReader):
    """A whole reply is read as a stream of one chunk."""

    def __init__(self, preset: Preset, max_tokens: int | None = None) -> None:
        super().__init__(preset, max_tokens)
        self._text: list[str] = []
        self._reasoning: Reasoning | None = None
        self._calls: list[Json] = []
        """In the shape that a whole reply gives them."""
        self._fragments: CallFragments | None = None
        self._finish: object = None
        self._usage: object = None
        self._fingerprint: object = None
        self._has_choice = self._has_deltas = False

    def whole(self, document: Json) -> None:
        self.event(document)
        if self._has_choice and not self._finish and "message" not in document["choices"][0]:
            raise ValueError

    def event(self, event: Json) -> None:
        self._usage = event.get("usage") or (event.get("x_groq") or {}).get("usage") or self._usage
        if "system_fingerprint" in event:
            self._fingerprint = event["system_fingerprint"]
        for choice in (event.get("choices") or ())[:1]:
            if choice.get("error"):
                raise CallFailure.from_document(choice["error"])
            if not choice.get("index"):
                self._has_choice = True
                self._take_ending(choice.get("finish_reason"))
                self._usage = event.get("usage") or choice.get("usage") or self._usage
                # A stream's last chunk may repeat, as a message, all that its deltas have said.
                self._has_deltas |= bool(choice.get("delta"))
                self._take(choice.get("delta" if self._has_deltas else "message") or {})

    def end_of_stream(self) -> None:
        self.closed = self.finished = True

    def _take_ending(self, word: object) -> None:
        """Some servers write "null" until the end, and gateways add a "stop" to any ending."""
        if word and word not in ("null", "None"):
            self.finished = True
            if word != "stop" or not self._finish:
                self._finish = word

    def _take(self, message: Json) -> None:
        if message.keys() - _COMMON_FIELDS:
            self._take_extras(message)
        if isinstance(content := message.get("content"), list):
            self._take_parts(content)
        elif content is not None:
            self._take_text(content)
        if calls := message.get("tool_calls"):
            self._take_calls(calls)

    def _take_text(self, piece: object) -> None:
        self._text.append(text(piece))
        self.emit(piece)

    def _thoughts(self) -> Reasoning:
        if self._reasoning is None:
            from crewai_py.llm.reasoning import Reasoning

            self._reasoning = Reasoning()
        return self._reasoning

    def _take_extras(self, message: Json) -> None:
        self.emit(self._thoughts().take_fields(message), "reasoning")
        older = message.get("function_call") or {}  # Snowflake sends one with blank fields.
        if any(older.values()) and not message.get("tool_calls"):
            self._take_calls([{"function": older}])

    def _take_parts(self, parts: list[Json]) -> None:
        for part in parts:
            if part["type"] == "text":
                self._take_text(part["text"])
            elif part["type"] == "thinking":
                self.emit(self._thoughts().take_part(part), "reasoning")

    def _take_calls(self, calls: list[Json]) -> None:
        if self.deltas is None:
            self._calls += calls
            return
        from crewai_py.llm.streaming import CallFragments

        self._fragments = self._fragments or CallFragments()
        for fragment in calls:
            self._fragments.take(fragment)

    def reply(self) -> Reply:
        if not self._has_choice:
            raise CallFailure("The reply has no choices")
        made = self._fragments.calls() if self._fragments else self._calls
        calls = tuple(
            tool_call(function.get("name"), function.get("arguments"), call.get("id"))
            for call in made
            for function in [call.get("function") or {}]
        )
        finish = finish_reason(self._finish, calls=bool(calls))
        thoughts = self._reasoning
        to_echo = thoughts.to_echo() if thoughts else {}
        if any(call.get("extra_content") for call in made):  # Gemini signs its calls.
            to_echo["calls"] = [given(extra_content=call.get("extra_content")) for call in made]
        known = self._fingerprint and _FINGERPRINT.fullmatch(str(self._fingerprint))
        return Reply(
            text="".join(self._text),
            tool_calls=calls,
            finish_reason="refusal" if thoughts and thoughts.is_refusal else finish,
            usage=self.usage(),
            reasoning=thoughts.words if thoughts else "",
            provider_data=to_echo or None,
            server=("ollama" if known[1] else "llama.cpp") if isinstance(known, re.Match) else "",
        )

    def usage(self) -> Usage:
        return _usage(self._usage, self.preset)


def _usage(usage: object, preset: Preset) -> Usage:
    prompt = count(usage, "prompt_tokens") or count(usage, "input_tokens")
    completion = count(usage, "completion_tokens") or count(usage, "output_tokens")
    reasoning = count(usage, "completion_tokens_details", "reasoning_tokens")
    if preset.reasoning_billed_apart:
        total = count(usage, "total_tokens")
        apart = max(0, total - prompt - completion) if total else reasoning
        completion, reasoning = completion + apart, reasoning or apart
    if not isinstance(usage, dict) or usage.keys() <= _PLAIN_USAGE:
        return Usage(prompt, completion, 0, reasoning)
    from crewai_py.llm.costs import reported_cost

    details = usage.get("prompt_tokens_details")
    cached = count(details, "cached_tokens") or count(usage, "prompt_cache_hit_tokens")
    cached = cached or count(usage, "num_cached_tokens")  # Mistral
    written = count(details, "cache_write_tokens") or count(usage, "cache_creation_input_tokens")
    cost = reported_cost(usage, preset)
    return Usage(prompt, completion, cached, reasoning, cost=cost, cache_write_tokens=written)


FORMAT = WireFormat(
    "/chat/completions",
    _build,
    _CompletionsReader,
    optional={
        **{name: name for name in ("temperature", "top_p", "seed", "cache_control")},
        "stop": "stop|stop_sequences",
        "reasoning_effort": "reasoning.?effort|thinking",
        "stream_options": "stream_options|include_usage",
        "response_format": f"response.format|{SCHEMA_WORDS}",
    },
)
