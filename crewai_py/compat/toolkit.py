"""The common tools of `crewai_tools`, with their names and arguments, on the built-in ones.

A tool may reach the working folder and public hosts, and what the program has named. As in CrewAI,
the file tools return a failure as text.
"""

from __future__ import annotations

import dataclasses
import datetime
import glob
import inspect
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar
from urllib.parse import urlsplit

from crewai_py import net
from crewai_py import tools as core
from crewai_py._util.files import is_secret_path
from crewai_py._util.text import excerpt
from crewai_py._util.threads import fork_safe_lock
from crewai_py.compat.base_tool import BaseTool, EnvVar
from crewai_py.compat.fields import takes_any_keyword
from crewai_py.compat.keywords import no_effect
from crewai_py.errors import ToolError
from crewai_py.run.blocking import run_blocking

if TYPE_CHECKING:
    from crewai_py.knowledge import Knowledge


_URL = re.compile(r"https?://\S+")
_BRAVE_FILTERS = ("country", "search_lang", "freshness", "safesearch")
_SOURCE_KEYWORDS = ("source", "path", "file_path", "directory_path", "url", "website")
_adding = fork_safe_lock()


class _StockTool(BaseTool):
    """A `_run` that takes any keyword, as a subclass's often does, has the stock arguments."""

    def _signature_source(self) -> Callable[..., Any]:
        return self._stock_signature() if takes_any_keyword(self._run) else self._run

    def _stock_signature(self) -> Callable[..., Any]:
        ours = (each for each in type(self).__mro__ if each.__module__ == __name__)
        run: Callable[..., Any] = vars(next(ours))["_run"].__get__(self)
        return run


def _taking(*texts: str, **optional: type) -> Callable[..., Any]:
    """A function with these parameters, of which only the signature is used."""

    def function() -> None: ...

    kind = inspect.Parameter.KEYWORD_ONLY
    parameters = [
        *(inspect.Parameter(name, kind, annotation=str) for name in texts),
        *(
            inspect.Parameter(n, kind, default=None, annotation=t | None)
            for n, t in optional.items()
        ),
    ]
    vars(function)["__signature__"] = inspect.Signature(parameters)
    return function


def _needs_key(variable: str) -> Any:
    return dataclasses.field(default_factory=lambda: [EnvVar(name=variable)])


class FileReadTool(_StockTool):
    name: str = "Read a file's content"
    description: str = "Read a text file, or some of its lines."
    file_path: Any = None
    """The file to read when the model names none. It may lie outside `base_dir`."""
    base_dir: Any = None
    encoding: str = "utf-8"

    def __init__(self, file_path: Any = None, base_dir: Any = None, **keywords: Any) -> None:
        paths = {"file_path": file_path, "base_dir": base_dir}
        super().__init__(**keywords, **{name: str(path) for name, path in paths.items() if path})
        if file_path and "description" not in keywords:
            self.description += f" By default it reads {file_path}."

    def _run(
        self,
        file_path: str | None = None,
        start_line: int | None = 1,
        line_count: int | None = None,
    ) -> str:
        if not (path := file_path or self.file_path):
            return "Error: No file path provided. Give file_path."
        root, name, allow = _root_for(str(path), self.base_dir, self.file_path)
        reader = core.FileReadTool(root, encoding=self.encoding, max_chars=10**7, allow=allow)
        try:
            text = reader.run(name, start_line or 1, line_count or None)
        except ToolError as error:
            return f"Error: {error}"
        lines = text.split("\n")  # Programs call this tool too, and want the file's text alone.
        if line_count and lines[line_count:]:
            return "\n".join(lines[:line_count]) + "\n"
        return "" if text == "[The file is empty.]" else text


class FileWriterTool(_StockTool):
    name: str = "File Writer Tool"
    description: str = "Write a text file. An existing one is replaced only with overwrite."
    base_dir: Any = None
    encoding: str = "utf-8"

    def _run(
        self, filename: str, content: str, directory: str | None = None, overwrite: bool = False
    ) -> str:
        path = str(Path(directory or ".", filename))
        root, name, allow = _root_for(path, self.base_dir)
        replace = str(overwrite).lower() in ("true", "t", "yes", "y", "on", "1")  # It may be text.
        writer = core.FileWriteTool(root, overwrite=replace, allow=allow)
        writer._encoding = self.encoding
        try:
            writer.run(name, content)
        except ToolError as error:
            return f"Error: {error}"
        return f"Content successfully written to {filename}"


class DirectoryReadTool(_StockTool):
    name: str = "List files in directory"
    description: str = "List the files in a directory and all below it."
    directory: Any = None

    def __init__(self, directory: Any = None, **keywords: Any) -> None:
        super().__init__(**keywords, **({"directory": str(directory)} if directory else {}))
        if directory and "description" not in keywords:
            self.description += f" By default it lists {directory}."

    def _run(self, directory: str | None = None) -> str:
        root, name, allow = _root_for(directory or self.directory or ".", None, self.directory)
        try:
            found = core.FileListTool(root, allow=allow).run(name, "*").splitlines()
        except ToolError as error:
            return f"Error: {error}"
        files = [
            each if each[0] == "[" else _short(root / each) for each in found if each[-1] != "/"
        ]
        return "File paths: \n- " + "\n- ".join(files)


def _short(path: Path) -> str:
    here = Path.cwd().resolve()
    return (path.relative_to(here) if path.is_relative_to(here) else path).as_posix()


class SerperDevTool(_StockTool):
    """It returns the service's whole reply, of which `crewai_py.search.Serper` keeps the hits."""

    name: str = "Search the internet with Serper"
    description: str = "Search the internet."
    base_url: str = "https://google.serper.dev"
    n_results: int = 10
    search_type: str = "search"
    country: str | None = ""
    location: str | None = ""
    locale: str | None = ""
    save_file: bool = False
    env_vars: list[Any] = _needs_key("SERPER_API_KEY")

    def _stock_signature(self) -> Callable[..., Any]:
        return _taking("search_query")

    def _run(self, search_query: str = "", **options: Any) -> dict[str, Any]:
        if not (query := search_query or options.get("query")):
            raise ValueError("search_query is required.")
        kind = options.get("search_type", self.search_type).lower()
        reply = self._make_api_request(query, kind)
        asked = {"q": query, "type": kind, **reply.get("searchParameters", {})}
        lists = {n: v[: self.n_results] for n, v in reply.items() if isinstance(v, list)}
        found = {"credits": 1, **reply, **lists, "searchParameters": asked}
        if options.get("save_file", self.save_file):
            _save_results(json.dumps(found, indent=2))
        return found

    def _make_api_request(self, search_query: str, search_type: str) -> dict[str, Any]:
        """Projects' subclasses and tests replace it."""
        if not search_type.isalpha():
            raise ValueError(f"Invalid search type: {search_type!r}. Give 'search' or 'news'.")
        where = {"gl": self.country, "location": self.location, "hl": self.locale}
        query = {"q": search_query, "num": self.n_results} | {k: v for k, v in where.items() if v}
        return run_blocking(_ask_serper(f"{self.base_url.rstrip('/')}/{search_type}", query))


def _save_results(text: str) -> None:
    name = f"search_results_{datetime.datetime.now():%Y-%m-%d_%H-%M-%S}.txt"
    with Path(name).open("a", encoding="utf-8") as file:  # Two searches may share a second.
        print(text, file=file)


class SerperScrapeWebsiteTool(_StockTool):
    name: str = "serper_scrape_website"
    description: str = "Read a web page as text."
    base_url: str = "https://scrape.serper.dev"
    env_vars: list[Any] = _needs_key("SERPER_API_KEY")

    def _run(self, url: str, include_markdown: bool = True) -> str:
        query = {"url": url, "includeMarkdown": include_markdown}
        reply = run_blocking(_ask_serper(self.base_url, query))
        return str(reply.get("text", reply))


async def _ask_serper(url: str, query: dict[str, Any]) -> dict[str, Any]:
    if not (key := os.environ.get("SERPER_API_KEY", "").strip()):
        raise ToolError("Serper needs a key. Set SERPER_API_KEY.")
    headers = {"x-api-key": key, "content-type": "application/json"}
    body = json.dumps(query).encode()
    try:
        async with net.request("POST", url, headers=headers, body=body, timeout=30) as response:
            text = (await response.read()).decode(errors="replace").replace(key, "[key]")
        if response.status != 200:
            raise ToolError(f"Serper failed with HTTP {response.status}: {excerpt(text)}")
        return dict(json.loads(text))
    except (net.NetError, ValueError, TypeError) as error:
        raise ToolError(f"Serper failed. {error}") from error


class BraveSearchTool(_StockTool):
    name: str = "Brave Search"
    description: str = "Search the internet."
    base_url: str = ""
    search_url: str = ""
    n_results: int = 10
    save_file: bool = False
    env_vars: list[Any] = _needs_key("BRAVE_API_KEY")

    def run(self, *args: Any, **keywords: Any) -> Any:
        spelt = {"q": "query", "search_query": "query"}
        return super().run(*args, **{spelt.get(name, name): v for name, v in keywords.items()})

    def _stock_signature(self) -> Callable[..., Any]:
        return _taking("query", count=int, **dict.fromkeys(_BRAVE_FILTERS, str))

    def _run(self, query: str = "", **options: Any) -> str:
        from crewai_py.search import Brave

        class Filtered(Brave):
            def _query(self, query: str, limit: int, key: str) -> Any:
                plain = super()._query(query, limit, key)
                filters = {name: options[name] for name in _BRAVE_FILTERS if options.get(name)}
                return dataclasses.replace(plain, fields={**plain.fields, **filters})

        url = self.search_url.removesuffix("/res/v1/web/search") or self.base_url
        hits = Filtered(os.environ.get("BRAVE_API_KEY"), base_url=url).search(
            query or options.get("q") or options.get("search_query", ""),
            options.get("count") or self.n_results,
        )
        text = json.dumps(
            [{"url": h.url, "title": h.title, "description": h.snippet} for h in hits]
        )
        if options.get("save_file", self.save_file):
            _save_results(text)
        return text


class ScrapeWebsiteTool(_StockTool):
    name: str = "Read website content"
    description: str = "Read a web page as text."
    website_url: str | None = None
    """If it is given, a model can read that page alone."""
    headers: Any = None
    cookies: Any = None
    """The constructor takes a cookie's `name`, and as its `value` the name of a variable."""

    def __init__(
        self, website_url: str | None = None, cookies: Any = None, **keywords: Any
    ) -> None:
        if website_url:
            keywords["website_url"] = website_url
            keywords.setdefault("description", f"Read the page {website_url} as text.")
        if website_url and cookies:
            keywords["cookies"] = {cookies["name"]: os.environ.get(cookies["value"], "")}
        super().__init__(**keywords)

    def _stock_signature(self) -> Callable[..., Any]:
        return _taking() if self.website_url else _taking("website_url")

    def _run(self, website_url: str = "", **_: Any) -> str:
        if not (url := self.website_url or website_url):
            raise ToolError("Give the website_url to read.")
        headers = dict(self.headers or {})
        if self.cookies:
            headers["cookie"] = "; ".join(f"{name}={v}" for name, v in self.cookies.items())
        return _fetch(url, named=bool(self.website_url), headers=headers)


class CodeInterpreterTool(_StockTool):
    """Always in Docker, so `unsafe_mode` is not among its keywords."""

    name: str = "Code Interpreter"
    description: str = (
        "Run Python code in a sandbox with no network, where no package can be installed. "
        "Print what you want to see."
    )
    default_image_tag: str = "python:3.11-slim"

    def _run(self, code: str, libraries_used: list[str] | None = None) -> str:
        return str(core.DockerTool(self.default_image_tag)(code))


class RagTool(_StockTool):
    """Searches what `add` was given: by words, or with an embedder in `config` by meaning too."""

    name: str = "Knowledge base"
    description: str = "Search a knowledge base for the passages that answer a question."
    limit: int = 5
    config: Any = None
    adapter: Any = None
    """A store of the project's own, with `add` and `query`, in place of the index."""
    collection_name: str = "rag_tool_collection"
    similarity_threshold: float = 0.6
    """For an `adapter`."""
    summarize: bool = False
    places: Any = ()
    """The paths and URLs that were added."""
    texts: Any = ()
    index: Any = None

    def __init__(self, /, **keywords: Any) -> None:
        super().__init__(**keywords)
        for name in ("similarity_threshold", "summarize"):
            if keywords.get(name) and not self.adapter:
                no_effect(f"{type(self).__name__}({name}=)", "The best passages are returned.")

    def add(self, *contents: Any, **keywords: Any) -> None:
        if self.adapter:
            self.adapter.add(*contents, **keywords)
            return
        named = [keywords[name] for name in _SOURCE_KEYWORDS if keywords.get(name)]
        kind = keywords.get("data_type")
        is_text = getattr(kind, "value", kind) == "text"
        with _adding:
            for each in (*contents, *named):
                if place := not is_text and _as_place(each, is_file=bool(kind)):
                    self.places = (*self.places, place)
                else:
                    self.texts = (*self.texts, each)
            self.index = None

    def _stock_signature(self) -> Callable[..., Any]:
        return _taking("query")

    def _run(self, query: str, **options: Any) -> str:
        limit = options.get("limit") or self.limit
        if self.adapter:
            least = options.get("similarity_threshold") or self.similarity_threshold
            found = self.adapter.query(query, similarity_threshold=least, limit=limit)
            return f"Relevant Content:\n{found}"
        with _adding:
            if self.index is None and (self.places or self.texts):
                self.index = self._indexed(self.places, self.texts)
            index = self.index
        return self._found(index, query, limit)

    def _indexed(self, places: Any, texts: Any) -> Knowledge:
        from crewai_py.compat.embedders import core_embedder
        from crewai_py.compat.knowledge import indexed

        config = self.config or {}
        embedder = core_embedder(config.get("embedding_model") or config.get("embedder"))
        return indexed(places, texts, embedder)

    def _found(self, index: Knowledge | None, query: str, limit: int) -> str:
        passages = index.search(query, limit=limit) if index else []
        return "Relevant Content:\n" + ("\n\n".join(map(str, passages)) or "Nothing was found.")


def _as_place(given: Any, is_file: bool) -> str | Path | None:
    """None for what is neither a URL nor a path, and so is the text itself."""
    if isinstance(given, str) and _URL.fullmatch(given):
        return given
    if is_file or not isinstance(given, str) or re.fullmatch(r"\S+\.[a-zA-Z]{2,5}", given):
        return Path(given)
    return Path(given) if os.path.exists(given) else None  # noqa: PTH110 - Any text is safe here.


class _SearchTool(RagTool):
    """Its document is given to the constructor, or else named by the model in each call."""

    source_keyword: ClassVar[str]
    query_keyword: ClassVar[str] = "search_query"
    source: Any = None

    def __init__(self, source: Any = None, /, **keywords: Any) -> None:
        source = keywords.pop(self.source_keyword, source)
        super().__init__(**keywords, source=source)
        if source:
            _SearchTool.add(self, source, data_type="file")
        if source and "description" not in keywords:
            self.description = f"Search {source} for the passages that answer a question."

    def add(self, *contents: Any, **keywords: Any) -> None:
        named = [keywords.pop(self.source_keyword)] if self.source_keyword in keywords else []
        super().add(*contents, *named, **keywords)

    def _stock_signature(self) -> Callable[..., Any]:
        return _taking(self.query_keyword, *([] if self.source else [self.source_keyword]))

    def _run(self, query: str = "", source: str = "", **options: Any) -> str:
        query = options.get(self.query_keyword, query)
        source = options.get(self.source_keyword, source)
        if not source or self.source or self.adapter:
            return super()._run(query, **options)
        if self.source_keyword == "website" or _URL.fullmatch(source):
            index = self._indexed(self.places, [*self.texts, _fetch(source, named=False)])
        else:
            index = self._indexed([*self.places, _inside_folder(source)], self.texts)
        return self._found(index, query, options.get("limit") or self.limit)


class WebsiteSearchTool(_SearchTool):
    name: str = "Search in a specific website"
    description: str = "Search a web page for the passages that answer a question."
    source_keyword: ClassVar[str] = "website"


class DirectorySearchTool(_SearchTool):
    name: str = "Search a directory's content"
    description: str = "Search a directory's files for the passages that answer a question."
    source_keyword: ClassVar[str] = "directory"


class _FileSearchTool(_SearchTool):
    description: str = "Search a file for the passages that answer a question."


class PDFSearchTool(_FileSearchTool):
    name: str = "Search a PDF's content"
    source_keyword: ClassVar[str] = "pdf"
    query_keyword: ClassVar[str] = "query"

    def model_post_init(self, context: Any, /) -> None:
        from crewai_py.compat.knowledge_sources import expect_pdf_package

        expect_pdf_package()


class CSVSearchTool(_FileSearchTool):
    name: str = "Search a CSV's content"
    source_keyword: ClassVar[str] = "csv"


class TXTSearchTool(_FileSearchTool):
    name: str = "Search a txt's content"
    source_keyword: ClassVar[str] = "txt"


class DOCXSearchTool(_FileSearchTool):
    name: str = "Search a DOCX's content"
    source_keyword: ClassVar[str] = "docx"


class JSONSearchTool(_FileSearchTool):
    name: str = "Search a JSON's content"
    source_keyword: ClassVar[str] = "json_path"


class MDXSearchTool(_FileSearchTool):
    name: str = "Search a MDX's content"
    source_keyword: ClassVar[str] = "mdx"


def _root_for(
    path: str, base_dir: str | None, named: str | None = None
) -> tuple[Path, str, list[str]]:
    """The root for a built-in file tool, the path to give it, and its `allow`."""
    root = Path(base_dir or ".").resolve()
    if path == named or _is_unbounded():
        real = (root / path).resolve()
        return real.parent, real.name or ".", ["*" if _is_unbounded() else glob.escape(real.name)]
    return root, path, []


def _inside_folder(path: str) -> Path:
    root, name, allow = _root_for(path, None)
    real = Path(os.path.normpath(root / name))
    # Judged as written first, since resolving a path on a share would connect to it.
    if not real.is_relative_to(root) or not real.resolve().is_relative_to(root):
        raise ToolError("That is outside the working folder. Give a relative path.")
    if any(is_secret_path(each.relative_to(root), allow) for each in (real, real.resolve())):
        raise ToolError(f"{path[:200]!r} may hold credentials, so it is off limits.")
    if not real.exists():
        raise ToolError(f"There is no {path[:200]!r}. Check the path.")
    return real


def _fetch(url: str, *, named: bool, headers: Mapping[str, str] | None = None) -> str:
    """A page as text. Only a host that the program has `named` may be private."""
    host = urlsplit(url).hostname if named or _is_unbounded() else None
    fetch = core.HTTPFetchTool(["*", host] if host else ["*"], max_chars=10**7)
    fetch._headers = headers or {}
    return str(fetch(url))


def _is_unbounded() -> bool:
    return os.environ.get("CREWAI_TOOLS_ALLOW_UNSAFE_PATHS", "").lower() in ("true", "1", "yes")
