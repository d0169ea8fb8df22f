"""Amazon Bedrock: its regions and its two kinds of credential."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Unpack
from urllib.parse import urlsplit

from crewai_py._util.checks import expect_count, expect_flag, expect_text
from crewai_py._util.frozen import changed
from crewai_py._util.lazy import lists_keywords
from crewai_py.errors import ConfigError
from crewai_py.llm.bedrock_models import traits_of
from crewai_py.llm.converse import wire_format
from crewai_py.llm.formats import CallFailure, ModelCall, WireFormat
from crewai_py.llm.messages import Reply
from crewai_py.llm.presets import Preset
from crewai_py.llm.provider import LLM
from crewai_py.net.credentials import Headers, Key, KeySource, from_environment
from crewai_py.net.sigv4 import TOKEN_HEADER, AWSKeys, SigV4

if TYPE_CHECKING:
    from crewai_py.llm.keywords import ModelOptions
    from crewai_py.llm.streaming import StopFilter

_REGION_VARIABLES = ("AWS_REGION_NAME", "AWS_REGION", "AWS_DEFAULT_REGION")
_REGION = r"[a-z]{2,4}(?:-[a-z]+)+-\d+"
_AWS_HOST = rf"(?:.+\.)?bedrock[a-z-]*\.({_REGION})\.(?:(?:vpce\.)?amazonaws\.com|api\.aws)"
# What a model may turn out not to take, and the words of its complaint.
_REFUSALS = {
    "stream": r"streaming",
    "cachePoint": r"prompt caching|cache_?(point|control)",
}


@lists_keywords
class Bedrock(LLM):
    """Named by a model's id, an inference profile's, or an ARN."""

    _home = "bedrock"

    def __init__(
        self,
        model: str = "",
        *,
        region_name: str | None = None,
        aws_access_key_id: str | None = None,
        aws_secret_access_key: str | None = None,
        aws_session_token: str | None = None,
        thinking: bool | int | None = None,
        cache: bool = True,
        **options: Unpack[ModelOptions],
    ) -> None:
        base_url, api_key = options.pop("base_url", None), options.pop("api_key", None)
        preset, name = self._route or self._own_route(model, None)
        self._route = preset, name.removeprefix("converse/")  # LiteLLM's name for this format.
        expect_text(base_url, "base_url=")
        configured = from_environment(preset.url_variables)
        url = base_url or configured
        aws_host = re.fullmatch(_AWS_HOST, _host(url))
        region = _region(region_name, aws_host and aws_host[1], name)
        if region and not url:
            url = f"https://bedrock-runtime.{region}.amazonaws.com"
        options["base_url"] = url
        super().__init__(model, **options)
        if not isinstance(thinking, bool | None):
            expect_count(thinking, "thinking=, if not True or False,", least=1024)
        self._options = changed(self._options, thinking=thinking)
        expect_flag(cache, "cache=")
        if not cache:
            self._preset = changed(self._preset, refuses=("cachePoint",))
        self.context_window = self.context_window or traits_of(self.model).context_window

        is_aws = bool(aws_host) or not (base_url or configured)
        keys = _given_keys(aws_access_key_id, aws_secret_access_key, aws_session_token)
        may_read_key = not keys and (is_aws or url.rstrip("/") == configured.rstrip("/"))
        has_header = "authorization" in map(str.lower, options.get("headers") or ())
        self._endpoint.key = _BedrockCredential(
            api_key,
            preset.key_variables if may_read_key else (),
            SigV4("bedrock", region or "us-east-1", keys),  # A gateway may not care which.
            is_aws and not has_header,
        )

    def _format(self, preset: Preset) -> WireFormat:
        return wire_format(self.model, stream=preset.api == "converse-stream")

    async def _answer(self, call: ModelCall, stops: StopFilter | None) -> Reply:
        if call.stream and "stream" not in call.preset.refuses:
            call = call.with_preset(api="converse-stream")
        return await super()._answer(call, stops)

    def _sendable(self, call: ModelCall) -> ModelCall:
        """Converse has no tool choice "none", so such a call lists no tools."""
        request = changed(call.request, tools=call.tools)
        return super()._sendable(ModelCall(call.model, request, call.options, call.preset))

    def _tag(self, preset: Preset) -> str:
        """One maker's signed reasoning means nothing to another's models."""
        return f"bedrock {traits_of(self.model).maker or self.model}"

    def _adapt(self, call: ModelCall, failure: CallFailure) -> ModelCall | None:
        refused = call.preset.refuses
        for what, words in _REFUSALS.items():
            is_named = failure.status in (400, 403) and re.search(words, failure.message, re.I)
            if is_named and what not in refused:
                api = "converse" if what == "stream" else call.preset.api
                return call.with_preset(api=api, refuses=(*refused, what))
        return super()._adapt(call, failure)


class _BedrockCredential(Key):
    """An API key if there is one, and else a signature.

    A signature gives no secret away and works at no other host, so any address may have one.
    """

    __slots__ = ("_is_required", "_signer")

    def __init__(
        self, source: KeySource | None, variables: tuple[str, ...], signer: SigV4, is_required: bool
    ) -> None:
        super().__init__(source, variables)
        self._signer, self._is_required = signer, is_required

    def __reduce__(self) -> tuple[object, ...]:
        return _BedrockCredential, (self._given, self.variables, self._signer, self._is_required)

    def __bool__(self) -> bool:
        return super().__bool__() or bool(self._signer.keys()) or not self._is_required

    def check(self) -> None:
        super().check()
        if not self:
            raise ConfigError(
                "bedrock needs an API key in AWS_BEARER_TOKEN_BEDROCK or api_key=, or credentials "
                "in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Profiles and instance roles are "
                "not read: `aws configure export-credentials --format env` prints theirs."
            )

    async def sign(self, method: str, url: str, headers: Headers, body: bytes) -> Headers:
        bearer = await super().sign(method, url, headers, body)
        return bearer or await self._signer.sign(method, url, headers, body)

    def token_in(self, signature: Headers) -> str:
        return signature.get(TOKEN_HEADER) or super().token_in(signature)


def _host(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:  # Which `locate` reports.
        return ""


def _region(given: str | None, of_host: str | None, model: str) -> str:
    """An address or an ARN works in its own region alone, so they come before the environment."""
    expect_text(given, "region_name=")
    of_arn = model.split(":")[3] if re.match(r"(converse/)?arn(:[^:]*){5}", model) else ""
    region = given or of_host or of_arn or from_environment(_REGION_VARIABLES)
    if region and not re.fullmatch(_REGION, region):  # It becomes part of a host's name.
        raise ConfigError(
            'The AWS region is not valid. Write it like "us-east-1", in region_name= or AWS_REGION.'
        )
    return region


def _given_keys(*given: str | None) -> AWSKeys | None:
    for name, value in zip(AWSKeys._fields, given, strict=True):
        expect_text(value, f"aws_{name}=")
    return AWSKeys(*(each or "" for each in given)) if any(given) else None
