"""Who a caller is, and how much it may use."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import hmac
import json
import math
import re
import time
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from crewai_py._checks import as_list, expect
from crewai_py.errors import ConfigError
from crewai_py.net.asgi import HttpError
from crewai_py.net.asgi_access import Tokens

_JWT = re.compile(r"([\w-]+)\.([\w-]+)\.([\w-]+)", re.ASCII)
_MAX_JWT_BYTES, _MAX_OWNER = 8192, 256
_SKEW_SECONDS = 30
_MAX_CALLERS = 100_000


class Credentials:
    def __init__(
        self, tokens: Mapping[str, str] | Iterable[str] | None, jwt_secret: str | bytes | None
    ) -> None:
        secret = jwt_secret.encode() if isinstance(jwt_secret, str) else jwt_secret
        ok = secret is None or (isinstance(secret, bytes) and bool(secret.strip()))
        expect(ok, "jwt_secret=", "a secret that is not empty", type(jwt_secret))
        owners = tokens if isinstance(tokens, Mapping) else _a_tenant_each(tokens)
        self._tokens, self._secret = Tokens(owners) if owners else None, secret

    def __bool__(self) -> bool:
        return bool(self._tokens or self._secret)

    def owner_of(self, token: str) -> str | None:
        owner = self._tokens.owner_of(token) if self._tokens else None
        return owner or (_subject_of(token, self._secret) if self._secret else None)


def _a_tenant_each(tokens: Iterable[str] | None) -> dict[str, str]:
    if isinstance(tokens, str):  # As in Gocrewwai's API_AUTH_TOKENS.
        tokens = filter(None, map(str.strip, tokens.split(",")))
    listed = as_list(tokens, "tokens=")
    if not all(isinstance(token, str) for token in listed):
        raise ConfigError("tokens= takes a list of tokens, or a dict from each token to its owner.")
    return {token: hashlib.sha256(token.encode()).hexdigest() for token in listed}


def _subject_of(token: str, secret: bytes) -> str | None:
    """The `sub` of a valid HS256 JWT. Nothing in it is read before its signature is checked."""
    if len(token) > _MAX_JWT_BYTES or not (parts := _JWT.fullmatch(token)):
        return None
    signature = hmac.digest(secret, f"{parts[1]}.{parts[2]}".encode(), "sha256")
    if not hmac.compare_digest(base64.urlsafe_b64encode(signature).rstrip(b"="), parts[3].encode()):
        return None
    header, claims, now = _object_in(parts[1]), _object_in(parts[2]), time.time()
    start, end, owner = claims.get("nbf", 0), claims.get("exp"), claims.get("sub")
    if header.get("alg") != "HS256" or "crit" in header or not (_is_time(start) and _is_time(end)):
        return None
    usable = isinstance(owner, str) and 0 < len(owner) <= _MAX_OWNER and owner.isprintable()
    return owner if usable and start <= now + _SKEW_SECONDS and now - _SKEW_SECONDS < end else None


def _object_in(part: str) -> Any:
    try:
        found = json.loads(base64.urlsafe_b64decode(part + "=="))
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def _is_time(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


class InUse(Counter[str | None]):
    """How many of something each owner has just now."""

    @contextlib.contextmanager
    def counting(self, owner: str | None) -> Iterator[None]:
        self[owner] += 1
        try:
            yield
        finally:
            self[owner] -= 1
            if not self[owner]:
                del self[owner]


class Allowance:
    """So many requests for each caller, in the minute that begins with its first."""

    def __init__(self, per_minute: int | None) -> None:
        self._limit = per_minute
        self._minutes: OrderedDict[str, tuple[float, int]] = OrderedDict()  # The oldest first.

    def spend(self, caller: str) -> None:
        if self._limit is None:
            return
        now, minutes = time.monotonic(), self._minutes
        while minutes and (next(iter(minutes.values()))[0] <= now or len(minutes) > _MAX_CALLERS):
            minutes.popitem(last=False)
        end, count = minutes.get(caller, (now + 60, 0))
        if count >= self._limit:
            message = f"Too many requests: the limit is {self._limit} a minute."
            raise HttpError(429, message, {"retry-after": str(math.ceil(end - now))})
        minutes[caller] = end, count + 1
