"""The two ways to get a server's tokens, as users declare them and as they sign requests."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from crewai_py._util.checks import as_list, expect, expect_text, strict_keywords
from crewai_py._util.threads import in_shared_thread, in_thread
from crewai_py.errors import ConfigError
from crewai_py.mcp.client.http import ServerCredential, secret_value
from crewai_py.mcp.client.oauth.accounts import Account, LoginSettings, changed_issuer
from crewai_py.mcp.client.oauth.authority import (
    AuthFault,
    Authority,
    Challenge,
    Client,
    Discovery,
    Tokens,
    same_issuer,
)
from crewai_py.mcp.client.transport import Fault, Secrets
from crewai_py.net.credentials import Headers
from crewai_py.net.guard import AddressGuard
from crewai_py.net.url import parse_url
from crewai_py.run.calling import is_async

_JWT_ASSERTION = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"


@strict_keywords
class OAuth:
    """For `MCPServerHTTP(token=)`: a person logs in, and each owner has tokens of their own.

    Args:
        client_id: With any `client_secret`, if you have registered by hand.
        client_metadata_url: Where you publish a client ID metadata document.
        client_name: What the person is told, if we register ourselves.
        redirect_uri: Your web app's callback. By default a free port on this machine.
        scopes: By default, those that the server asks for.
        issuer: The one authorization server to use. It may be at a private address.
        guard: Checks the URLs that the server names, in place of the default `AddressGuard`.
        token_dir: Keeps a file for each server and owner.
    """

    def __init__(
        self,
        client_id: str | None = None,
        client_secret: str | None = None,
        *,
        client_metadata_url: str | None = None,
        client_name: str = "crewai_py",
        redirect_uri: str | None = None,
        scopes: str | Sequence[str] | None = None,
        issuer: str | None = None,
        guard: AddressGuard | None = None,
        token_dir: str | os.PathLike[str] = "~/.crewai_py/mcp-tokens",
    ) -> None:
        expect_text(client_name, "OAuth(client_name=)", required=True)
        expect(isinstance(token_dir, str | os.PathLike), "OAuth(token_dir=)", "a path", token_dir)
        self._settings = LoginSettings(
            client_id=_word(client_id, "OAuth(client_id=)") or None,
            client_secret=_word(client_secret, "OAuth(client_secret=)"),
            client_metadata_url=_url(client_metadata_url, "OAuth(client_metadata_url=)"),
            client_name=client_name,
            redirect_uri=_url(redirect_uri, "OAuth(redirect_uri=)"),
            scopes=_scopes(scopes, "OAuth(scopes=)"),
            issuer=_url(issuer, "OAuth(issuer=)"),
            guard=_guard(guard, "OAuth(guard=)"),
            folder=Path(token_dir).expanduser().absolute(),
        )
        if self._settings.client_secret and not self._settings.client_id:
            raise ConfigError("OAuth() got a client_secret= and no client_id=. Pass both.")

    def _account(self, url: str, owner: str | None) -> Account:
        return Account(self._settings, url, owner)

    def _credential(self, url: str, owner: str | None, secrets: Secrets) -> ServerCredential:
        return _LoginCredential(self._account(url, owner), secrets)


class _Issued(NamedTuple):
    tokens: Tokens
    found: Discovery
    scopes: Sequence[str]


@strict_keywords
class ClientCredentials:
    """For `MCPServerHTTP(token=)`: the program's own token, with no person. It is kept in memory.

    Args:
        assertion: In place of `client_secret`, a plain function that gets the issuer and returns
            a JWT signed with the client's key (`private_key_jwt`).

    The other options are those of `OAuth`.
    """

    def __init__(
        self,
        client_id: str,
        client_secret: str | None = None,
        *,
        assertion: Callable[[str], str] | None = None,
        scopes: str | Sequence[str] | None = None,
        issuer: str | None = None,
        guard: AddressGuard | None = None,
    ) -> None:
        expect_text(client_id, "ClientCredentials(client_id=)", required=True)
        is_plain = assertion is None or (callable(assertion) and not is_async(assertion))
        expect(is_plain, "ClientCredentials(assertion=)", "a plain function", type(assertion))
        self._id = client_id.strip()
        self._secret = _word(client_secret, "ClientCredentials(client_secret=)")
        if bool(self._secret) == bool(assertion):
            raise ConfigError(
                "ClientCredentials() needs one of client_secret= and assertion=. "
                "If the secret comes from a variable, is that set?"
            )
        self._assertion = assertion
        self._scopes = _scopes(scopes, "ClientCredentials(scopes=)")
        self._issuer = _url(issuer, "ClientCredentials(issuer=)")
        self._guard = _guard(guard, "ClientCredentials(guard=)")
        self._first_issuer = ""
        self._issued: dict[str, _Issued] = {}
        """By the MCP server's URL."""

    def __getstate__(self) -> dict[str, Any]:
        """Tokens stay out of a pickle."""
        return vars(self) | {"_issued": {}}

    def _credential(self, url: str, owner: str | None, secrets: Secrets) -> ServerCredential:
        return _ProgramCredential(self, url, secrets)

    def _renew(self, url: str, old: str, challenge: Challenge | None) -> str:
        """A token other than `old`, which is too old or was refused with `challenge`. It blocks."""
        issued = self._issued.get(url)
        if issued and issued.tokens.access != old:  # Another run was quicker.
            return issued.tokens.access
        authority = Authority(url, self._issuer, self._guard)
        if issued and not challenge:
            found, scopes = issued.found, issued.scopes
        else:
            found = authority.discover(challenge := challenge or Challenge())
            scopes = (challenge.scopes or found.scopes) if self._scopes is None else self._scopes
            more = challenge.scopes if challenge.lacks_scope else ()
            scopes = list(dict.fromkeys([*(issued.scopes if issued else ()), *scopes, *more]))
        # The MCP server must not be able to send the secret somewhere new.
        self._first_issuer = self._first_issuer or found.endpoints.issuer
        if not same_issuer(self._first_issuer, found.endpoints.issuer):
            raise changed_issuer(found.endpoints.issuer)
        form = {"grant_type": "client_credentials", **self._proof(found.endpoints.issuer)}
        if scopes:
            form["scope"] = " ".join(scopes)
        client = Client(self._id, self._secret, found.secret_method() if self._secret else "none")
        tokens = authority.tokens(found.endpoints, client, form)
        self._issued[url] = _Issued(tokens, found, scopes)
        return tokens.access

    def _proof(self, issuer: str) -> dict[str, str]:
        if not self._assertion:
            return {}
        try:
            jwt: object = self._assertion(issuer)
        except Exception as error:
            what = f"has an assertion= function that raised {type(error).__name__}."
            raise AuthFault(what) from None
        if not isinstance(jwt, str):
            raise AuthFault("has an assertion= function that did not return text.")
        return {"client_assertion_type": _JWT_ASSERTION, "client_assertion": jwt}


# Signing. With no token a request goes out unsigned: the refusal tells how to get one.


class _LoginCredential(ServerCredential):
    def __init__(self, account: Account, secrets: Secrets) -> None:
        super().__init__(secrets)
        self._account = account

    async def sign(self, method: str, url: str, headers: Headers, body: bytes) -> Headers:
        token, is_due = await in_thread(self._account.stored_token)
        return self.bearer(await self._renew(token) if is_due else token)

    async def answer_challenge(self, signature: Headers, reply_headers: Headers) -> bool:
        if signature and not Challenge.read(reply_headers).lacks_scope:
            await self._renew(_token_in(signature))
        return True  # Even so, the owner may have logged in since.

    async def explain(self, fault: Fault, signature: Headers, reply_headers: Headers) -> Fault:
        token, challenge = _token_in(signature), Challenge.read(reply_headers)
        return await in_thread(lambda: self._account.note_refusal(token, challenge))

    async def _renew(self, old: str) -> str:
        return await in_shared_thread((self._account.path, old), lambda: self._account.renew(old))


class _ProgramCredential(ServerCredential):
    def __init__(self, grant: ClientCredentials, url: str, secrets: Secrets) -> None:
        super().__init__(secrets)
        self._grant, self._url = grant, url

    async def sign(self, method: str, url: str, headers: Headers, body: bytes) -> Headers:
        if not (issued := self._grant._issued.get(self._url)):
            return {}
        token = issued.tokens.access
        return self.bearer(token if issued.tokens.fresh else await self._renew(token, None))

    async def answer_challenge(self, signature: Headers, reply_headers: Headers) -> bool:
        await self._renew(_token_in(signature), Challenge.read(reply_headers))
        return True

    async def _renew(self, old: str, challenge: Challenge | None) -> str:
        grant, url = self._grant, self._url
        return await in_shared_thread((grant, url, old), lambda: grant._renew(url, old, challenge))


class ChallengeProbe(ServerCredential):
    """Signs nothing, to hear how the server asks for a token."""

    challenge: Challenge | None = None

    async def sign(self, method: str, url: str, headers: Headers, body: bytes) -> Headers:
        return {}

    async def answer_challenge(self, signature: Headers, reply_headers: Headers) -> bool:
        self.challenge = Challenge.read(reply_headers)
        return False


def _token_in(signature: Headers) -> str:
    return signature.get("authorization", "").removeprefix("Bearer ")


# Checking what the user gave


def _word(value: Any, where: str) -> str:
    value = secret_value(value)
    expect(isinstance(value, str | None), where, "text", type(value))
    return str(value or "").strip()


def _url(value: object, where: str) -> str | None:
    if not (url := _word(value, where)):
        return None
    try:
        parse_url(url)
    except ConfigError as error:
        raise ConfigError(f"{where} is not valid. {error}") from None
    return url


def _scopes(given: object, where: str) -> list[str] | None:
    return None if given is None else " ".join(as_list(given, where, str)).split()


def _guard(guard: AddressGuard | None, where: str) -> AddressGuard | None:
    expect(isinstance(guard, AddressGuard | None), where, "an AddressGuard", guard)
    return guard
