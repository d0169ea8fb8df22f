"""The ASGI app: who may call, which route answers, and when its worker starts and stops."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Iterable, Mapping
from importlib import resources
from typing import Any

from crewai_py._util.checks import (
    expect,
    expect_count,
    expect_flag,
    expect_positive,
    strict_keywords,
)
from crewai_py.errors import ConfigError, JournalError
from crewai_py.journal.base import Journal
from crewai_py.net import AddressGuard
from crewai_py.observe.report.page import style_source
from crewai_py.run.hints import ModelLike
from crewai_py.run.limits import Limits
from crewai_py.run.start import OnEvent, as_listeners
from crewai_py.server.access import Authenticator, Jwts, Principal, RequestLimit
from crewai_py.server.approvals import tenants_kinds
from crewai_py.server.catalog import CrewCatalog, Models
from crewai_py.server.ledger import Ledger, Refused
from crewai_py.server.routes import PREFIX, ROUTES, ApiCall, ApiRoute, health, openapi_document
from crewai_py.server.schemas import parsed
from crewai_py.server.webhooks import Secrets, Webhooks
from crewai_py.server.worker import Service, Worker
from crewai_py.serving import log
from crewai_py.serving.access import is_loopback
from crewai_py.serving.asgi import App, EventStream, HttpReply, HttpRequest
from crewai_py.serving.http import HttpError
from crewai_py.serving.targets import app_settings

_READS_PER_REQUEST = 100
_SCRIPTS = ("page", "api", "dom", "fields", "run", "requests", "steps")
_FILES = {"/": ("index.html", "text/html"), "/page.css": ("page.css", "text/css")}
_FILES |= {f"/{name}.js": (f"{name}.js", "text/javascript") for name in _SCRIPTS}
_PAGE_HEADERS = {
    # A report that the page opens inherits this policy, and so needs its style named here.
    "content-security-policy": "default-src 'none'; script-src 'self'; "
    f"style-src 'self' {style_source()}; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "referrer-policy": "no-referrer",
}


@strict_keywords
def create_app(
    journal: Journal,
    tokens: Mapping[str, str] | Iterable[str] | None = None,
    crews: Mapping[str, Any] | None = None,
    llm: ModelLike | None = None,
    *,
    reviewers: Mapping[str, str] | None = None,
    ask_caller: bool = False,
    jwt_secret: str | bytes | None = None,
    jwt_audience: str | None = None,
    jwt_issuer: str | None = None,
    jwt_reviewer_scope: str | None = None,
    insecure_dev: bool = False,
    defined_crews: bool = False,
    allowed_models: Iterable[ModelLike] = (),
    limits: Limits | None = None,
    on_event: OnEvent | Iterable[OnEvent] | None = None,
    webhook_secret: Secrets | None = None,
    webhook_guard: AddressGuard | None = None,
    requests_per_minute: int | None = 100,
    max_running: int = 100,
    max_running_per_owner: int = 10,
    keep_seconds: float | None = None,
    shutdown_timeout: float = 5,
    allowed_hosts: Iterable[str] | None = None,
    allowed_origins: Iterable[str] = (),
    max_body_bytes: int = 2**20,
) -> App:
    """An ASGI app that runs crews for the holders of `tokens`. Any number may share `journal`.

    `tokens` is a list, with a tenant for each, or a dict from each token to its owner. `crews`
    has crews, agents, flows, or functions that make one, by name. `llm` is for agents that have
    no model. Approvals are for `reviewers`, a dict from each token to a name; with `ask_caller`,
    for the tenant too. With `defined_crews`, a request may define a crew, which runs within
    `limits` on `llm`, on one of `allowed_models`, or on a key of its own.
    """
    expect(
        isinstance(journal, Journal), "journal=", 'one such as SQLiteJournal("runs.db")', journal
    )
    jwts = Jwts(jwt_secret, jwt_audience, jwt_issuer, jwt_reviewer_scope)
    authenticator = Authenticator(tokens, reviewers, jwts)
    expect_flag(insecure_dev, "insecure_dev=")
    if authenticator.has_tenants == insecure_dev:
        raise ConfigError(
            "create_app() needs tokens= or jwt_secret=, or anyone could run crews on it. To try it "
            "on loopback with neither, pass insecure_dev=True in their place."
        )
    if requests_per_minute is not None:
        expect_count(requests_per_minute, "requests_per_minute=", least=1)
    expect_count(max_running, "max_running=", least=1)
    expect_count(max_running_per_owner, "max_running_per_owner=", least=1)
    expect_positive(keep_seconds, "keep_seconds=")
    expect_positive(shutdown_timeout or None, "shutdown_timeout=")
    expect_flag(defined_crews, "defined_crews=")
    models = Models(llm, allowed_models)
    if models.allowed and not defined_crews:
        raise ConfigError("allowed_models= is for the crews of defined_crews=True. Pass that too.")
    settings = app_settings(None, authenticator.has_tenants, ask_caller, journal=journal)
    service = Service(
        Ledger(journal),
        CrewCatalog(crews, defined_crews, models, limits, settings),
        tenants_kinds(ask_caller),
        Webhooks(webhook_secret, webhook_guard, authenticator.has_several_tenants),
        as_listeners(on_event, "create_app"),
        max_running,
        max_running_per_owner,
        keep_seconds,
        shutdown_timeout or 0,
    )
    if allowed_hosts is None:  # A page that points its name at this server still has no token.
        allowed_hosts = () if insecure_dev else ("*",)
    sites = {"allowed_hosts": allowed_hosts, "allowed_origins": allowed_origins}
    return _CrewApp(
        service, authenticator, requests_per_minute, max_body_bytes=max_body_bytes, **sites
    )


class _CrewApp(App):
    def __init__(
        self, service: Service, authenticator: Authenticator, per_minute: int | None, **options: Any
    ) -> None:
        super().__init__(**options)
        self._service = service
        self._caller_of = authenticator.caller_of if authenticator.has_tenants else None
        self._requests = RequestLimit(per_minute)
        self._reads = RequestLimit(per_minute and per_minute * _READS_PER_REQUEST)
        self._workers: dict[asyncio.AbstractEventLoop, Worker] = {}

    def _check_exposure(self, host: str) -> None:
        if not (self._caller_of or is_loopback(host)):
            raise ConfigError(f"insecure_dev=True serves on loopback alone, not on host={host!r}.")

    def _worker(self) -> Worker:
        """Made at startup; or in a mounted app, which hears of none, by the first request."""
        loop = asyncio.get_running_loop()
        if loop not in self._workers:
            self._workers = {k: v for k, v in self._workers.items() if not k.is_closed()}
            self._workers[loop] = Worker(self._service)
        return self._workers[loop]

    def _startup(self) -> Callable[[], None]:
        return self._worker().close

    async def _shutdown(self) -> None:
        await self._worker().stop()
        del self._workers[asyncio.get_running_loop()]

    async def _handle(self, request: HttpRequest) -> HttpReply | EventStream:
        if not (self._caller_of or is_loopback(request.client)):
            raise HttpError(403, "This server is in development mode, for loopback alone.")
        if request.method in ("GET", "HEAD") and (public := _public(request)):
            return public
        try:
            return await self._call(request)
        except Refused as refusal:
            return _refused(refusal)
        except JournalError as error:
            log.warning("The journal failed on a %s request: %s", request.method, error)
            return _refused(Refused("The server cannot reach its journal. Try again.", status=503))

    async def _call(self, request: HttpRequest) -> HttpReply | EventStream:
        try:
            caller = request.bearer(self._caller_of) if self._caller_of else Principal(None)
        except HttpError:
            if request.path != f"{PREFIX}/health":
                self._requests.spend(f"address {request.client}")
            raise
        route, arguments = _route_for(request)
        reads, account = route.method == "GET", f"{caller.role} {caller.name}"
        if route.handler is not health:
            (self._reads if reads else self._requests).spend(account)
        if caller.role not in route.roles:
            raise Refused(f"This route needs a {route.roles[0]}'s token.", status=403)
        body = parsed(await request.body(), route.takes) if route.takes else {}
        try:
            return await route.handler(ApiCall(request, caller, body, self._worker()), **arguments)
        except Refused:
            if reads:  # Following a run of your own is cheap. Guessing is not.
                self._requests.spend(account)
            raise


def _route_for(request: HttpRequest) -> tuple[ApiRoute, dict[str, str]]:
    matches = [(route, at) for route in ROUTES if (at := route.pattern.fullmatch(request.path))]
    for route, at in matches:
        if route.method == request.method.replace("HEAD", "GET"):
            return route, at.groupdict()
    if allowed := ", ".join(route.method for route, _ in matches):
        raise HttpError(405, f"This route takes {allowed}.", {"allow": allowed})
    raise HttpError(404, f"There is no such route. {PREFIX}/openapi.json lists them.")


def _refused(refusal: Refused) -> HttpReply:
    body = {"error": str(refusal), **refusal.fields}
    if refusal.status == 404 and "session_id" in body:
        body["status"] = "not_found"
    again = {"retry-after": "1"} if refusal.status in (429, 503) else {}
    return HttpReply.json(body, refusal.status, again)


def _public(request: HttpRequest) -> HttpReply | None:
    """What is the same on every server, and so needs no token."""
    if request.path in ("/openapi.json", f"{PREFIX}/openapi.json"):
        return HttpReply.json(openapi_document(request.base_url))
    return _file(*_FILES[request.path]) if request.path in _FILES else None


@functools.cache
def _file(name: str, media_type: str) -> HttpReply:
    body = (resources.files("crewai_py.server") / "page" / name).read_bytes()
    return HttpReply(body, 200, f"{media_type}; charset=utf-8", _PAGE_HEADERS)
