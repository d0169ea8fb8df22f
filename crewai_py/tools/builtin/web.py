"""The tools that read a web page as text, and search the web."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, Unpack

from crewai_py._util.checks import as_list, expect, expect_count, expect_instance
from crewai_py._util.html import decode_page, html_to_text
from crewai_py._util.text import excerpt
from crewai_py._util.threads import in_thread
from crewai_py.errors import ConfigError, ToolError, is_public
from crewai_py.llm.base import BaseLLM
from crewai_py.llm.web_search import permitted_hits
from crewai_py.net import AddressGuard, NetError, Response, request
from crewai_py.net.guard import parse_untrusted
from crewai_py.net.url import ascii_host, identify
from crewai_py.outputs import Fact
from crewai_py.search import SearchError, SearchHit, SearchProvider
from crewai_py.search.providers import as_provider
from crewai_py.tools.base import ToolContext, ToolOptions
from crewai_py.tools.builtin.base import AsyncTool

_TEXT_TYPE = re.compile(r"|text/.*|application/(.*[-+])?(json|ndjson|xml|yaml|toml|javascript)")
_NO_SCHEME = re.compile(r"[\w-]+(\.[\w-]+)+(:\d+)?([/?]|$)")


class HTTPFetchTool(AsyncTool):
    """`allow` holds hosts, with `*` as a wildcard. One written out in full may be private."""

    name = "http_fetch"
    _headers: Mapping[str, str] = {}

    def __init__(
        self,
        allow: Iterable[str] = (),
        *,
        guard: AddressGuard | None = None,
        max_chars: int = 20_000,
        **options: Unpack[ToolOptions],
    ) -> None:
        super().__init__(**options)
        expect_instance(guard, AddressGuard, "HTTPFetchTool(guard=)")
        expect_count(max_chars, "HTTPFetchTool(max_chars=)", least=1)
        hosts = [_host_pattern(each) for each in as_list(allow, "HTTPFetchTool(allow=)", str)]
        if not hosts:
            raise ConfigError(
                'HTTPFetchTool needs the hosts that it may fetch: allow=["*.python.org"], '
                'or allow=["*"] for every public host.'
            )
        self.max_chars = max_chars
        self._guard = _Allowlist(hosts, guard or AddressGuard(h for h in hosts if "*" not in h))

    async def run_async(
        self, url: str, start: int = 0, *, context: ToolContext[Any] | None = None
    ) -> str:
        """Read a web page as text.

        Args:
            url: The page's address.
            start: Characters to skip. Only to go on with a page that was cut.
        """
        response, body = await self._get(f"https://{url}" if _NO_SCHEME.match(url) else url)
        text = await in_thread(lambda: _readable(response, body))
        if not 0 <= start < len(text):
            raise ToolError(f"The page has {len(text):,} characters. Give a start within them.")
        end = start + self.max_chars
        if context:
            host = parse_untrusted(response.url).host
            context.add_fact(Fact(excerpt(text[start:end]) or host, host, response.url, body))
        more = f"\n[Cut at character {end:,} of {len(text):,}. For more, use start={end}.]"
        return text[start:end] + (more if end < len(text) else "")

    async def _get(self, url: str) -> tuple[Response, bytes]:
        exchange = request(
            "GET",
            url,
            headers=self._headers,
            guard=self._guard,
            max_redirects=5,
            timeout=self._time_limit,
        )
        try:
            async with exchange as response:
                if not 200 <= response.status < 300:
                    raise ToolError(f"The server answered HTTP {response.status}. Try another URL.")
                if not _TEXT_TYPE.fullmatch(kind := response.media_type):
                    raise ToolError(f"That is {kind[:80]}, not text. Try a web page instead.")
                return response, await response.read()
        except NetError as error:
            raise ToolError(str(error)) from error


class _Allowlist(AddressGuard):
    """As a guard, it is asked about every redirect too."""

    def __init__(self, hosts: list[str], guard: AddressGuard) -> None:
        self._hosts, self._guard = hosts, guard

    async def check(self, url: str) -> list[str]:
        host = str(parse_untrusted(url).identity)
        if not any(fnmatchcase(host, pattern) for pattern in self._hosts):
            raise ToolError(f"Refused {host}. The allowed hosts are: {', '.join(self._hosts)}.")
        return await self._guard.check(url)


def _host_pattern(entry: str) -> str:
    host = entry.strip().strip("[]")
    try:
        ascii_host(host.replace("*", "a"))
    except ValueError:
        wanted = "hosts such as 'example.com' or '*.example.com', with no scheme, port or path"
        expect(False, "HTTPFetchTool(allow=)", wanted, entry)
    return str(identify(host.encode("idna").decode().lower()))


def _readable(response: Response, body: bytes) -> str:
    text = decode_page(body, response.charset)
    if "\0" in text[:1024]:
        raise ToolError("That is binary data, not text. Try a web page instead.")
    if "html" in (response.media_type or text[:100].lower()):
        text = html_to_text(text)
    return text if text.strip() else "[The page has no text. It may need JavaScript.]"


class WebSearchTool(AsyncTool):
    """`provider` is a `SearchProvider`, the name of one, or a model that can search."""

    name = "web_search"
    timeout = 120  # A model's search takes far longer than an API's, which has its own limit.

    def __init__(
        self,
        provider: SearchProvider | BaseLLM | str = "wikipedia",
        *,
        limit: int = 5,
        guard: AddressGuard | None = None,
        **options: Unpack[ToolOptions],
    ) -> None:
        super().__init__(**options)
        expect_count(limit, "WebSearchTool(limit=)", least=1)
        expect_instance(guard, AddressGuard, "WebSearchTool(guard=)")
        self.provider, self.limit = as_provider(provider), limit
        self._guard = guard or AddressGuard()

    async def run_async(self, query: str, *, context: ToolContext[Any] | None = None) -> str:
        """Search the web for a few keywords."""
        if not query.strip():
            raise ToolError("The query is empty. Give a few words to search for.")
        try:
            hits, refused = await self._search(query.strip())
        except SearchError as error:
            # Else only the model would know. The run itself reports an error that is not public.
            if context and is_public(error):
                context.warn(str(error))
            raise
        entries = []
        for number, hit in enumerate(hits, 1):
            title, snippet = excerpt(hit.title), excerpt(hit.snippet, 1000)
            entries.append(f"{number}. {title}\n{hit.url}\n{snippet}".strip())
            if context:
                claim = ": ".join(part for part in (title, snippet) if part) or hit.url
                payload = [hit.title, hit.url, hit.snippet]
                context.add_fact(Fact(claim, self.provider.name, hit.url, payload))
        if refused:
            entries.append(f"[{refused} left out: not at a public address.]")
        return "\n\n".join(entries) or "No results. Try other words."

    async def _search(self, query: str) -> tuple[list[SearchHit], int]:
        """The hits, and how many more there would be without the guard."""
        try:
            async with asyncio.timeout(self._time_limit):
                found = list(await self.provider.search_async(query, self.limit))
                hits = await permitted_hits(found, self.limit, self._guard)
        except TimeoutError:
            raise SearchError(f"{self.provider.name} took too long. Try again.") from None
        if found and not hits:
            raise SearchError(
                f"{self.provider.name} found pages, but none at a public address. "
                "If they are your own, or names do not resolve here, set WebSearchTool(guard=).",
                reason="blocked",
            )
        return hits, min(len({hit.url for hit in found}), self.limit) - len(hits)
