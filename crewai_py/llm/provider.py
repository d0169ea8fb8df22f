"""A model that is reached over HTTP: `LLM` makes a call, and its `ModelEndpoint` sends it.

A call is tried again in two ways. The same request is repeated after a failure that may pass, or
with a renewed key. A different one is made when the server objects to something that the call can
do without, and the model remembers what the server then accepts.

What only a stream or a failure needs is imported when it is first needed.
"""

from __future__ import annotations

import base64
import contextlib
import copy
import functools
import importlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, Unpack, cast
from urllib.parse import parse_qsl, unquote, urlsplit

from crewai_py._util.checks import as_list, expect_count, expect_flag, expect_positive
from crewai_py._util.frozen import changed
from crewai_py._util.lazy import lists_keywords, regex
from crewai_py.errors import ConfigError, ModelError
from crewai_py.llm.base import BaseLLM, count_unusable, refuse_if_forbidden
from crewai_py.llm.formats import (
    MALFORMED,
    CallFailure,
    ModelCall,
    Options,
    ReplyReader,
    SearchHit,
    WireFormat,
    encode,
    parse,
    unreadable,
    well_formed,
)
from crewai_py.llm.messages import Reply, Request
from crewai_py.llm.presets import COMPATIBLE, PRESETS, Preset, checked_name, locate, split_model
from crewai_py.net.client import Exchange, PreparedRequest, Response
from crewai_py.net.credentials import Key, KeySource
from crewai_py.net.wire import NetError
from crewai_py.run.calling import running_step

if TYPE_CHECKING:
    import ssl

    from crewai_py.llm.keywords import ProviderOptions
    from crewai_py.llm.retries import ModelRetries
    from crewai_py.llm.streaming import StopFilter

T = TypeVar("T")

_MAX_REPLY_BYTES = 256 * 2**20  # A stream spends some 300 bytes on each token.
_SECRET_NAME = regex(r"auth|key|token|secret|cookie|sig|code", re.IGNORECASE)

KNOWN_SERVERS: dict[str, str] = {}  # By address, for every model of the process.


@lists_keywords
class LLM(BaseLLM):
    """A model named "provider/name". Like `pathlib.Path`, it makes an instance of a subclass.

    Making one does no I/O, and a missing key is no error until `check()` or a call.
    """

    _home: ClassVar[str]
    """The preset of a subclass that is used directly."""
    _route: tuple[Preset, str] | None = None

    def __new__(cls, model: str = "", *_: object, **options: Any) -> Self:
        if cls is not LLM:
            if not hasattr(cls, "_home"):
                raise ConfigError(
                    f"{cls.__name__} cannot extend LLM, which only chooses a provider. "
                    "Extend OpenAI, Anthropic or Ollama, or BaseLLM for a model of your own."
                )
            return super().__new__(cls)
        route = split_model(model, options.get("base_url"))
        self = object.__new__(getattr(importlib.import_module("crewai_py.llm"), route[0].client))
        self._route = route
        return cast(Self, self)

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: KeySource | None = None,
        api_version: str | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        max_tokens: int | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        reasoning_effort: str | None = None,
        stream: bool = False,
        extra_body: Mapping[str, Any] | None = None,
        context_window: int | None = None,
        price: Sequence[float] | None = None,
        native_tools: bool = True,
        timeout: float | None = 600.0,
        max_retries: int = 2,
        headers: Mapping[str, str] | None = None,
        ssl_context: ssl.SSLContext | None = None,
        **unknown: Unpack[ProviderOptions],
    ) -> None:
        if unknown:  # A subclass has taken those that are its own.
            from crewai_py.llm.keywords import unknown_keyword

            raise unknown_keyword(type(self), LLM, next(iter(unknown)))
        expect_flag(stream, "stream=")
        expect_flag(native_tools, "native_tools=")
        if context_window is not None:
            expect_count(context_window, "context_window=", least=1)
        if price is not None:
            from crewai_py.run.prices import check_price

            check_price(price, "price=")
            self.price = tuple(price)
        preset, self.model = self._route or self._own_route(model, base_url)
        self._preset, url = locate(preset, self.model, base_url, api_version)
        self.native_tools, self.reports_cost = native_tools, self._preset.reports_cost
        self.context_window = context_window or self._preset.context_window
        self._options = Options(
            temperature=temperature,
            top_p=top_p,
            max_tokens=max_tokens,
            seed=seed,
            stop=_stop_texts(stop),
            reasoning_effort=reasoning_effort,
            stream=stream,
            extra_body=extra_body or {},
        )
        self._endpoint = ModelEndpoint(
            self._preset, url, api_key, headers, timeout, max_retries, ssl_context
        )

    functools.update_wrapper(__new__, __init__, assigned=())  # For `help` to show those keywords.

    @property
    def provider(self) -> str:
        """The prefix that names its provider, or "compatible" for a server that has no preset."""
        return self._preset.name

    @property
    def base_url(self) -> str:
        return self._endpoint.url

    @functools.cached_property
    def takes_documents(self) -> bool:  # type: ignore[override]
        """Whether it is known to read PDFs. Set it for a model that the library does not know."""
        return bool(
            ModelCall(self.model, Request(()), self._options, self._preset).quirks.documents
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r}, base_url={self.base_url!r})"

    def check(self) -> None:
        if not self._endpoint.key.fixed_signature:  # Or it has passed, and cannot change.
            self._endpoint.check()

    async def complete(self, request: Request) -> Reply:
        if (step := running_step()) and step.kind == "llm_call":
            step.attrs["provider"] = self.provider
        if request.stop != () or self._options.stop:
            texts = dict.fromkeys([*_stop_texts(request.stop), *self._options.stop])
            request = changed(request, stop=tuple(texts))
        stops = None
        if request.stop or request.listener is not None:
            from crewai_py.llm.streaming import StopFilter

            stops = StopFilter(request.listener, request.stop)
        call = ModelCall(self.model, request, self._options, self._preset)
        try:
            if not self.native_tools and call.tools:
                raise CallFailure("It has no native tool calling", "no_tools")
            reply = await self._answer(call, stops)
        except CallFailure as failure:
            if failure.reason == "no_tools" and request.tools:
                self.native_tools = False
            raise self._endpoint.explained(failure, self.model) from None
        if reply.server:
            KNOWN_SERVERS[self.base_url] = reply.server
        return await stops.finish(reply) if stops else reply

    async def _answer(self, call: ModelCall, stops: StopFilter | None) -> Reply:
        """Ask until a reply has been read, or nothing is left to try."""
        first, exchange = call.preset, None
        while True:
            wire = self._format(call.preset)
            if exchange is None:  # Or this is a retry of the same request.
                exchange = self._endpoint.exchange(wire.path, wire.encode(self._sendable(call)))
            if stops:
                await stops.restart()
            reader = wire.reader(call.preset, call.options.max_tokens)
            try:
                async with exchange as response:
                    reply = await _read_reply(response, reader, stops)
                break
            except (CallFailure, NetError) as error:
                count_unusable(self, reader.usage())
                failure = await exchange.recover(error, self._endpoint)
            if failure:
                if not (adapted := self._adapt(call, failure)):
                    raise failure
                call, exchange = adapted, None
        if call.preset is not first:
            from crewai_py.llm.fitting import remembered

            self._preset = remembered(self._preset, first, call.preset, self.model)
        if reply.tool_calls and not call.is_plain:
            from crewai_py.llm import fitting

            reply = fitting.restored(reply, call)
        if reply.provider_data is None:
            return reply
        data = {"provider": self._tag(call.preset), **reply.provider_data}
        return changed(reply, provider_data=data if reply.provider_data else None)

    def _format(self, preset: Preset) -> WireFormat:
        raise NotImplementedError

    def _sendable(self, call: ModelCall) -> ModelCall:
        if call.is_plain:
            return call
        from crewai_py.llm import fitting

        return fitting.fitted(call, self._tag(call.preset))

    def _tag(self, preset: Preset) -> str:
        """Who may be shown a reply's `provider_data` again."""
        who = self.base_url if preset.name == COMPATIBLE.name else preset.name
        return f"{who} {preset.api}"

    def _adapt(self, call: ModelCall, failure: CallFailure) -> ModelCall | None:
        """A call that asks for less, if the failure shows what to give up."""
        from crewai_py.llm import fitting

        return fitting.adapted(call, failure, self._format(call.preset), self._sendable)

    async def _search_web(self, query: str, limit: int) -> list[SearchHit] | None:
        """For `search_web`: the provider's hits, unchecked, or None if it has no search."""
        with self._endpoint.explaining(self.model):
            return await self._search(query, limit)

    async def _search(self, query: str, limit: int) -> list[SearchHit] | None:
        return None

    def _own_route(self, model: str, base_url: str | None) -> tuple[Preset, str]:
        # At another address the prefix may be part of the name, as in "openai/gpt-oss-120b".
        name = checked_name(model)
        return PRESETS[self._home], name if base_url else name.removeprefix(f"{self._home}/")


async def _read_reply(response: Response, reader: ReplyReader, stops: StopFilter | None) -> Reply:
    """By its content type, whatever was asked for."""
    if not 200 <= response.status < 300:
        raise await _refusal(response)
    kind = response.media_type
    if "event-stream" in kind or "ndjson" in kind or "jsonl" in kind or "eventstream" in kind:
        from crewai_py.llm.streaming import read_stream

        reply = await read_stream(response, reader, stops)
    else:
        body = await response.read()
        try:
            reader.whole(parse(body))
            reply = reader.reply()
        except MALFORMED:
            raise unreadable(body) from None
    if reply.text.isascii() and reply.reasoning.isascii():
        return reply
    return changed(reply, text=well_formed(reply.text), reasoning=well_formed(reply.reasoning))


async def _refusal(response: Response) -> CallFailure:
    from crewai_py.llm import failures

    status = response.status
    if 300 <= status < 400:
        return CallFailure(*failures.read_redirect(response.headers.get("location", ""), status))
    return CallFailure(*failures.read_refusal(await response.read(), status))


class ModelEndpoint:
    """A server's address, key and limits, which threads and copies of a model share.

    Its slots keep secrets out of `vars()`.
    """

    __slots__ = (
        "_headers",
        "_prepared",
        "_preset",
        "_query",
        "_ssl",
        "_timeout",
        "key",
        "max_retries",
        "url",
    )

    def __init__(
        self,
        preset: Preset,
        url: str,
        api_key: KeySource | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
        max_retries: int = 2,
        ssl_context: ssl.SSLContext | None = None,
    ) -> None:
        expect_positive(timeout, "timeout=")
        expect_count(max_retries, "max_retries=")
        if ssl_context is not None and not hasattr(ssl_context, "wrap_bio"):
            raise ConfigError(
                "ssl_context= takes an ssl.SSLContext, as from "
                'ssl.create_default_context(cafile="ca.pem").'
            )
        self._timeout = timeout or 600.0
        self.max_retries = max_retries
        header = (callable(api_key) and preset.token_header) or preset.key_header
        self.key = Key(api_key, preset.key_variables if preset.may_use_key else (), header.lower())
        self._preset = preset
        self._ssl = ssl_context
        parts = urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        self.url = parts._replace(netloc=host, query="", fragment="").geturl()
        self._query = parts.query
        self._headers = _checked_headers(headers or {})
        self._prepared: dict[tuple[str, str], PreparedRequest] = {}  # By method and path.
        if login:
            basic = base64.b64encode(unquote(login).encode()).decode()
            self._headers.setdefault("authorization", f"Basic {basic}")

    def __deepcopy__(self, memo: object) -> ModelEndpoint:
        return self

    def above(self, path: str) -> ModelEndpoint:
        """The same server and key, without that end of the address."""
        other = copy.copy(self)
        other.url, other._prepared = self.url.removesuffix(path), {}
        return other

    def check(self) -> None:
        name = self._preset.name
        if not self.url and name == "bedrock":
            raise ConfigError("bedrock needs a region. Set AWS_REGION, or pass region_name=.")
        if not self.url:
            raise ConfigError(
                f"{name} needs your endpoint. Set {self._preset.url_variables[0]}, "
                "or pass base_url=."
            )
        self.key.check()
        if self._preset.hosted and not self.key and not self._has_key_header():
            raise ConfigError(
                f"{name} needs an API key. Set {self.key.variables[0]}, or pass api_key=."
            )

    def _has_key_header(self) -> bool:
        return "authorization" in self._headers or self._preset.key_header.lower() in self._headers

    def exchange(self, path: str, body: bytes) -> _ModelExchange:
        """A POST of `body`, or a GET if that is empty."""
        refuse_if_forbidden()
        if not self.key.fixed_signature:  # Which a key has only once it has passed the check.
            self.check()
        method = "POST" if body else "GET"
        if (request := self._prepared.get((method, path))) is None:
            url = self.url + path + (f"?{self._query}" if self._query else "")
            if self._preset.name == "azure" and path == "/responses":
                from crewai_py.llm.addresses import azure_responses_url

                url = azure_responses_url(url)
            request = self._prepared[method, path] = PreparedRequest(
                method=method,
                url=url,
                headers={
                    "content-type": "application/json",
                    **self._preset.headers,
                    **self._headers,
                },
                credential=self.key,
                timeout=self._timeout,
                connect_timeout=min(self._timeout, 10.0),
                max_bytes=_MAX_REPLY_BYTES,
                ssl_context=self._ssl,
            )
        return _ModelExchange(request, body)

    async def json(
        self, path: str, body: object, read: Callable[[Any], T], *, retry: bool = True
    ) -> T:
        """Exchange whole JSON documents. A `body` of None makes it a GET."""
        exchange = self.exchange(path, b"" if body is None else encode(body))
        while True:
            try:
                async with exchange as response:
                    if not 200 <= response.status < 300:
                        raise await _refusal(response)
                    data = await response.read()
                try:
                    return read(parse(data))
                except MALFORMED:
                    raise unreadable(data) from None
            except (CallFailure, NetError) as error:
                failure = await exchange.recover(error, self, retry=retry)
            if failure:
                raise failure

    def secrets(self, signature: Mapping[str, str]) -> list[str]:
        """Those that a request carried, and that a server may quote."""
        pairs = [*self._headers.items(), *parse_qsl(self._query)]
        secrets = [value.rpartition(" ")[2] for name, value in pairs if _SECRET_NAME.search(name)]
        return [self.key.token_in(signature), *secrets]

    @contextlib.contextmanager
    def explaining(self, model: str) -> Iterator[None]:
        try:
            yield
        except CallFailure as failure:
            raise self.explained(failure, model) from None

    def explained(self, failure: CallFailure, model: str) -> ModelError:
        """The error that users see: the server's words, then the fix."""
        from crewai_py.llm.failures import Complaint, explanation

        failure.__context__ = None  # A decoding error holds the whole reply, keys and all.
        said = Complaint(failure.message, failure.reason, failure.status, failure.code, "")
        message = explanation(said, self._preset, model, self.url)
        return ModelError(message, reason=failure.reason, status=failure.status)


class _ModelExchange(Exchange):
    """A request to a model's server, with the count of its retries."""

    _retries: ModelRetries | None = None

    async def recover(
        self, error: CallFailure | NetError, endpoint: ModelEndpoint, *, retry: bool = True
    ) -> CallFailure | None:
        """Wait until it is time to send again, or else return the failure, fit to be shown."""
        from crewai_py.llm.retries import ModelRetries

        if self._retries is None:
            self._retries = ModelRetries(endpoint.url, endpoint.max_retries if retry else 0)
        return await self._retries.recover(self, error, endpoint.secrets(self.signature))


def _stop_texts(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    return tuple(each for each in as_list(stop, "stop=", str) if each)


def _checked_headers(headers: object) -> dict[str, str]:
    if not isinstance(headers, Mapping) or not all(
        isinstance(text, str) and re.fullmatch(r"[ -~]*", text)
        for pair in headers.items()
        for text in pair
    ):
        raise ConfigError("headers= must be a dict of ASCII names and values, each on one line.")
    return {name.lower(): value for name, value in headers.items()}
