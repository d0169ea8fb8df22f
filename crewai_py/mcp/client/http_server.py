"""An MCP server at a URL, as users declare it and log in to it."""

from __future__ import annotations

import asyncio
import copy
import inspect
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, Self, TypeAlias, TypeVar
from urllib.parse import urlsplit

from crewai_py._util.checks import expect, expect_callable, expect_text, strict_keywords
from crewai_py._util.threads import in_thread
from crewai_py.errors import ConfigError
from crewai_py.mcp.client.http import (
    HTTPEndpoint,
    ServerCredential,
    StreamableHTTP,
    TokenCredential,
    is_header_text,
    secret_value,
)
from crewai_py.mcp.client.oauth.accounts import LOGIN_SECONDS, Account, query_of
from crewai_py.mcp.client.oauth.authority import Challenge
from crewai_py.mcp.client.oauth.grants import ChallengeProbe, ClientCredentials, OAuth
from crewai_py.mcp.client.oauth.loopback import RedirectListener, open_in_browser
from crewai_py.mcp.client.servers import MCPServer, texts_by_name
from crewai_py.mcp.client.session import Session, error_for
from crewai_py.mcp.client.tools import ApprovalRules, ToolFilter, ToolPolicy
from crewai_py.mcp.client.transport import Fault, LoginRequired, MCPError, Secrets, Transport
from crewai_py.net.url import parse_url
from crewai_py.net.wire import encode_head
from crewai_py.run.blocking import origin
from crewai_py.run.calling import enclosing_step, starting_context
from crewai_py.run.twins import blocking_twin

T = TypeVar("T")
Token: TypeAlias = str | Callable[[], str | Awaitable[str]] | OAuth | ClientCredentials | None


@strict_keywords
class MCPServerHTTP(MCPServer):
    """A server at a URL, which speaks streamable HTTP or the older HTTP+SSE.

    Args:
        token: A bearer token, a plain function that gives one before each request, an `OAuth`
            or a `ClientCredentials`.

    The other options are those of `MCPServerStdio`. `name` is by default from the host.
    """

    def __init__(
        self,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        token: Token = None,
        name: str | None = None,
        tool_filter: ToolFilter = None,
        requires_approval: ApprovalRules = False,
        trust_hints: bool = False,
        timeout: float | None = 120.0,
        connect_timeout: float | None = 60.0,
    ) -> None:
        where = type(self).__name__
        host = parse_url(url).identity
        self._url, self._token = url, _checked_token(token, f"{where}(token=)")
        given = texts_by_name(headers, f"{where}(headers=)")
        self._headers = {name.lower(): value.strip() for name, value in given.items()}
        encode_head("POST", "/", self._headers)  # Refuses now what could never be sent.
        if self._token and "authorization" in self._headers:
            raise ConfigError(f"{where}() got both token= and an Authorization header. Drop one.")
        policy = ToolPolicy(where, tool_filter, requires_approval, trust_hints)
        name = _host_name(host) if name is None else name
        super().__init__(name, policy, timeout, connect_timeout)
        self._owner: str | None = None

    def for_owner(self, owner: str) -> Self:
        """The same server, for one owner's logins and direct calls. A run finds its own owner."""
        expect_text(owner, "for_owner()", required=True)
        return self._copy_for(owner)

    async def needs_login_async(self) -> bool:
        """Whether there is no login, or the server has refused it or wants more. It asks nobody."""
        return await in_thread(self._account("needs_login").needs_login)

    async def login_async(self, show: Callable[[str], object] = open_in_browser) -> None:
        """Call `show(url)` for the person at this machine, and wait until they have logged in."""
        expect_callable(show, "login(show=)")
        listener = RedirectListener()
        async with listener.listening(self._oauth("login")._settings.redirect_uri):
            url = await self._start_login(listener.uri)
            listener.state = query_of(url)["state"]
            if inspect.isawaitable(shown := await in_thread(lambda: show(url))):
                await shown
            if not (await asyncio.wait([listener.callback], timeout=LOGIN_SECONDS))[0]:
                late = f"Nobody logged in to {self.name!r} in {LOGIN_SECONDS // 60} minutes."
                raise LoginRequired(f"{late} Call login() again.", server=self.name)
        await self.finish_login_async(listener.callback.result())

    async def start_login_async(self) -> str:
        """The URL to send the owner's browser to. It comes back to the `redirect_uri`."""
        if not (redirect_uri := self._oauth("start_login")._settings.redirect_uri):
            raise ConfigError(
                "start_login() needs OAuth(redirect_uri=), the URL at which your app calls "
                "finish_login(). A script calls login()."
            )
        return await self._start_login(redirect_uri)

    async def finish_login_async(self, callback_url: str) -> None:
        """Take the URL at which the browser came back, or its query, and store the tokens."""
        account = self._account("finish_login")
        await self._in_thread(lambda: account.finish_login(str(callback_url)))

    async def logout_async(self) -> None:
        """Delete the owner's tokens, and revoke them if the authorization server offers that."""
        await self._in_thread(self._account("logout").logout)

    needs_login = blocking_twin(needs_login_async)
    login = blocking_twin(login_async)
    start_login = blocking_twin(start_login_async)
    finish_login = blocking_twin(finish_login_async)
    logout = blocking_twin(logout_async)

    async def _start_login(self, redirect_uri: str) -> str:
        account, challenge = self._account("start_login"), await self._challenge()
        return await self._in_thread(lambda: account.start_login(challenge, redirect_uri))

    async def _challenge(self) -> Challenge:
        """Empty if the server lists its tools to anybody."""
        probe = ChallengeProbe(secrets := Secrets(self._settings()))
        transport = self._signed_by(probe)
        session = Session(
            self.name, lambda _: transport, secrets, self._timeout, self._connect_timeout
        )
        try:
            await session.listing("tools/list", "tools")
        except MCPError:
            if probe.challenge is None:
                raise
        finally:
            await session.close()
        return probe.challenge or Challenge()

    async def _in_thread(self, work: Callable[[], T]) -> T:
        try:
            return await in_thread(work)
        except Fault as fault:
            error = error_for(fault, self.name, Secrets(self._settings()))
        raise error

    def _oauth(self, method: str) -> OAuth:
        if not isinstance(self._token, OAuth):
            raise ConfigError(f"{method}() is for a server that is declared with token=OAuth().")
        return self._token

    def _account(self, method: str) -> Account:
        return self._oauth(method)._account(self._url, self._for_caller()._owner)

    def _for_caller(self) -> Self:
        if not isinstance(self._token, OAuth):
            return self
        if step := enclosing_step.get():
            return self._for_run_of(step.context.owner)
        # A thread of a tool's own may be a worker, which does other owners' jobs too.
        step = starting_context(origin().thread).get(enclosing_step)
        if step and not step.has_ended and step.context.owner is not None and self._owner is None:
            raise ConfigError(
                f"The MCP server {self.name!r} cannot tell whose login to use, in a thread that "
                f"{step.name!r} started. Use a ThreadPoolExecutor, or give the thread "
                "server.for_owner(context.owner)."
            )
        return self

    def _for_run_of(self, owner: str | None) -> Self:
        if not isinstance(self._token, OAuth) or owner is None or owner == self._owner:
            return self
        if self._owner is not None:
            raise ConfigError(
                f"The MCP server {self.name!r} comes from for_owner(), and this run is another "
                "owner's. Give agents the server itself, which finds each run's owner."
            )
        return self._copy_for(owner)

    def _copy_for(self, owner: str) -> Self:
        """It shares no connection, since a server ties a session to the login that began it."""
        server = copy.copy(self)
        MCPServer.__init__(server, self.name, self._policy, self._timeout, self._connect_timeout)
        server._owner = owner
        return server

    def _transport(self, secrets: Secrets) -> Transport:
        if isinstance(self._token, OAuth | ClientCredentials):
            return self._signed_by(self._token._credential(self._url, self._owner, secrets))
        return self._signed_by(TokenCredential(self._token, self._url, secrets))

    def _signed_by(self, credential: ServerCredential) -> Transport:
        endpoint = HTTPEndpoint(self._url, self._headers, credential, self._connect_timeout)
        return StreamableHTTP(endpoint)

    def _settings(self) -> Iterator[tuple[str, str]]:
        yield from self._headers.items()
        if isinstance(self._token, str):
            yield "token", self._token
        parts = urlsplit(self._url.strip())
        yield "password", parts.password or parts.username or ""
        yield "authorization", parse_url(self._url).basic_auth
        yield from (("", segment) for segment in parts.path.split("/") if len(segment) >= 16)
        for name, _, value in (pair.partition("=") for pair in parts.query.split("&")):
            yield name, value


def _checked_token(token: Any, where: str) -> Token:
    token = secret_value(token)
    if isinstance(token, str):
        if not (token.strip() and is_header_text(token.strip())):
            raise ConfigError(f"{where} is empty, or not one line of ASCII. Copy it again.")
        return re.sub(r"(?i)^bearer +", "", token.strip())
    if token is None or isinstance(token, OAuth | ClientCredentials):
        return token
    is_function = callable(token) and not isinstance(token, type)
    expect(is_function, where, "text, a function that returns it, or OAuth()", type(token))
    return token  # type: ignore[no-any-return]


def _host_name(host: object) -> str:
    labels = host.split(".") if isinstance(host, str) else []
    return next((each for each in labels if each not in ("mcp", "api", "www")), "mcp")
