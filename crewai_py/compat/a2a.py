"""An agent's `a2a=`: each remote agent becomes a tool that asks a `crewai_py.a2a.RemoteAgent`."""

from __future__ import annotations

import base64
import functools
import json
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlencode, urlsplit

from crewai_py import net
from crewai_py._util.checks import as_list, expect
from crewai_py.a2a import A2AError, RemoteAgent
from crewai_py.compat.keywords import no_effect, warn_if_idle, warn_once
from crewai_py.compat.tools import adapted, core_tools, snake_case
from crewai_py.errors import ConfigError
from crewai_py.run.blocking import run_blocking
from crewai_py.tools import Tool

# The client finds these out from the card, or they only bound what the agent's max_iter bounds.
_HARMLESS = ("updates", "max_turns", "transport", "transport_protocol", "accepted_output_modes")
_RENEW_EARLY = 60  # Seconds.


class _Settings:
    def __init__(self, **settings: Any) -> None:
        vars(self).update(settings)


class A2AServerConfig(_Settings):
    """It describes the agent's card. To serve the agent, use `crewai_py.a2a.A2AApp`."""

    name = description = url = provider = documentation_url = icon_url = None
    version, protocol_version = "1.0.0", "0.3.0"
    skills: Sequence[Any] = ()
    default_input_modes = default_output_modes = ("text/plain", "application/json")
    capabilities: Any = None


class _CardPart(_Settings):
    """A card, or an object in one. Its fields are in snake case, and in camel case when dumped."""

    def model_dump(self, *, exclude_none: bool = False, **_: Any) -> dict[str, Any]:
        def dumped(value: Any) -> Any:
            if isinstance(value, list):
                return [dumped(each) for each in value]
            is_model = hasattr(value, "model_dump")
            return value.model_dump(mode="json", exclude_none=exclude_none) if is_model else value

        fields = {n: v for n, v in vars(self).items() if v is not None or not exclude_none}
        return {re.sub("_(.)", lambda x: x[1].upper(), n): dumped(v) for n, v in fields.items()}

    def model_dump_json(self, *, indent: int | None = None, **options: Any) -> str:
        return json.dumps(self.model_dump(**options), indent=indent)


def card_maker(agent: Any) -> Callable[[str], Any] | None:
    """The `to_agent_card` of an agent that has an `A2AServerConfig`."""
    configs = (x for x in as_list(agent.a2a, "Agent(a2a=)") if isinstance(x, A2AServerConfig))
    config = next(configs, None)
    return functools.partial(_card, agent, config) if config else None


def _card(agent: Any, config: A2AServerConfig, url: str) -> _CardPart:
    """Each tool is a skill. An agent with none has one, which is its role."""
    abilities = [(each.name, each.description) for each in map(adapted, agent.tools)]
    skills = [
        _CardPart(id=snake_case(name), name=name, description=text, tags=[snake_case(name)])
        for name, text in abilities or [(agent.role, agent.goal)]
    ]
    return _CardPart(
        name=config.name or agent.role,
        description=config.description or f"{agent.goal} {agent.backstory}".strip(),
        url=_with_path(config.url) if config.url else url,
        version=config.version,
        protocol_version=config.protocol_version,
        preferred_transport="JSONRPC",
        capabilities=config.capabilities or _CardPart(streaming=True, push_notifications=False),
        default_input_modes=list(config.default_input_modes),
        default_output_modes=list(config.default_output_modes),
        skills=list(config.skills) or skills,
        provider=config.provider,
        documentation_url=config.documentation_url,
        icon_url=config.icon_url,
    )


def _with_path(url: Any) -> str:
    """As pydantic writes a URL."""
    parts = urlsplit(str(url))
    return parts._replace(path=parts.path or "/").geturl()


class StreamingConfig(_Settings):
    pass


class PollingConfig(_Settings):
    pass


class PushNotificationConfig(_Settings):
    pass


@dataclass(kw_only=True)
class BearerTokenAuth:
    token: str = field(repr=False)

    def keywords(self) -> dict[str, Any]:
        return {"token": self.token}


@dataclass(kw_only=True)
class HTTPBasicAuth:
    username: str
    password: str = field(repr=False)

    def keywords(self) -> dict[str, Any]:
        login = base64.b64encode(f"{self.username}:{self.password}".encode()).decode()
        return {"headers": {"authorization": f"Basic {login}"}}


@dataclass(kw_only=True)
class APIKeyAuth:
    api_key: str = field(repr=False)
    location: str = "header"
    name: str = "X-API-Key"

    def keywords(self) -> dict[str, Any]:
        if self.location == "query":
            raise ConfigError('A key in a URL ends up in logs. Use location="header" or "cookie".')
        if self.location == "cookie":
            return {"headers": {"cookie": f"{self.name}={self.api_key}"}}
        return {"headers": {self.name: self.api_key}}


@dataclass(kw_only=True)
class OAuth2ClientCredentials:
    token_url: str
    client_id: str
    client_secret: str = field(repr=False)
    scopes: Sequence[str] = ()
    _token: tuple[str, float] = field(default=("", 0), init=False, repr=False)

    def keywords(self) -> dict[str, Any]:
        return {"token": self._current}

    def _current(self) -> str:
        if time.time() > self._token[1]:
            self._token = run_blocking(self._fetch())
        return self._token[0]

    async def _fetch(self) -> tuple[str, float]:
        form = {"grant_type": "client_credentials", "scope": " ".join(self.scopes)}
        form |= {"client_id": self.client_id, "client_secret": self.client_secret}
        body = urlencode({name: value for name, value in form.items() if value}).encode()
        headers = {"content-type": "application/x-www-form-urlencoded"}
        try:
            async with net.request("POST", self.token_url, headers=headers, body=body) as response:
                granted = json.loads(await response.read())
            seconds = float(granted.get("expires_in", 3600)) - _RENEW_EARLY
            return str(granted["access_token"]), time.time() + seconds
        except (net.NetError, ValueError, LookupError, AttributeError):
            raise A2AError(
                "The token_url gave no token. Check the client's id and secret."
            ) from None


class A2AClientConfig:
    def __init__(
        self,
        *,
        endpoint: str,
        auth: Any = None,
        timeout: float = 120,
        fail_fast: bool = True,
        response_model: Any = None,
        trust_remote_completion_status: bool = False,
        **others: Any,
    ) -> None:
        self.endpoint, self.auth = _with_path(endpoint), auth
        self.timeout, self.fail_fast = timeout, fail_fast
        self.response_model = response_model
        self.trust_remote_completion_status = trust_remote_completion_status
        vars(self).update(others)
        for name in others.keys() - set(_HARMLESS):
            warn_if_idle("A2AClientConfig", name, others[name])

    def as_tool(self) -> Tool:
        keywords = self.auth.keywords() if self.auth else {}
        remote = RemoteAgent.discover(str(self.endpoint), timeout=self.timeout, **keywords)
        is_final = self.trust_remote_completion_status
        return remote.as_tool(output_type=self.response_model, result_as_answer=is_final)


def remote_tools(given: Any) -> list[Tool]:
    """The cards are fetched now, since they say what each agent is for."""
    tools = []
    for config in as_list(given, "Agent(a2a=)"):
        if isinstance(config, A2AServerConfig):
            no_effect("A2AServerConfig", "To serve the agent, use crewai_py.a2a.A2AApp.")
            continue
        expect(isinstance(config, A2AClientConfig), "Agent(a2a=)", "A2AClientConfig", type(config))
        try:
            tools.append(config.as_tool())
        except A2AError as error:
            if config.fail_fast:
                raise
            warn_once(f"A remote agent is left out. {error}")
    return core_tools(tools)  # Two cards may have one name.
