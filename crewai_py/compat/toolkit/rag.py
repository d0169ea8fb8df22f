"""The tools that search within documents, on `crewai_py.knowledge`."""

from __future__ import annotations

import os
import re
import threading
from pathlib import Path
from typing import Any, ClassVar

from crewai_py.compat.base_tool import BaseTool
from crewai_py.compat.knowledge import indexed, pdf_reader
from crewai_py.compat.memory import core_embedder
from crewai_py.compat.toolkit.reach import fetch, inside_folder
from crewai_py.compat.tools import text_arguments
from crewai_py.knowledge import Knowledge

_URL = re.compile(r"https?://\S+")
_adding = threading.Lock()


class RagTool(BaseTool):
    """Searches what `add` was given: by words, or with an embedder in `config` by meaning too."""

    name: str = "Knowledge base"
    description: str = "Search a knowledge base for the passages that answer a question."
    limit: int = 5
    config: Any = None
    added: Any = ()
    """The paths, URLs and texts."""
    index: Any = None

    def add(self, *contents: Any, **keywords: Any) -> None:
        named = [keywords[name] for name in ("source", "path", "url") if keywords.get(name)]
        kind = keywords.get("data_type")
        is_text = getattr(kind, "value", kind) == "text"
        new = [_as_source(each, is_text, bool(kind)) for each in (*contents, *named)]
        with _adding:
            self.added, self.index = (*self.added, *new), None

    def _run(self, query: str, **_: Any) -> str:
        if not self.added:
            return self._found(None, query)
        with _adding:
            self.index = index = self.index or self._indexed(self.added)
        return self._found(index, query)

    def _indexed(self, sources: Any) -> Knowledge:
        config = self.config or {}
        embedder = core_embedder(config.get("embedding_model") or config.get("embedder"))
        places = [each for each in sources if isinstance(each, Path) or _URL.fullmatch(each)]
        return indexed(places, [each for each in sources if each not in places], embedder)

    def _found(self, index: Knowledge | None, query: str) -> str:
        passages = index.search(query, limit=self.limit) if index else []
        return "Relevant Content:\n" + ("\n\n".join(map(str, passages)) or "Nothing was found.")


def _as_source(given: Any, is_text: bool, has_type: bool) -> str | Path:
    if not isinstance(given, str):
        return Path(given)
    if is_text or _URL.fullmatch(given):
        return given
    is_file = has_type or os.path.exists(given) or re.fullmatch(r"\S+\.[a-zA-Z]{2,5}", given)  # noqa: PTH110
    return Path(given) if is_file else given


class _SearchTool(RagTool):
    """Its document is given to the constructor, or else named by the model in each call."""

    source_keyword: ClassVar[str]
    query_keyword: ClassVar[str] = "search_query"

    def __init__(self, source: Any = None, /, **keywords: Any) -> None:
        source = keywords.pop(self.source_keyword, source)
        super().__init__(**keywords)
        if source:
            self.add(source, data_type="file")
        asked = [] if source else [self.source_keyword]
        self.args_schema = self.args_schema or text_arguments(self.query_keyword, *asked)
        if source and "description" not in keywords:
            self.description = f"Search {source} for the passages that answer a question."

    def _run(self, query: str = "", source: str = "", **arguments: Any) -> str:
        query = arguments.get(self.query_keyword, query)
        if not (source := arguments.get(self.source_keyword, source)) or self.added:
            return super()._run(query)
        is_page = self.source_keyword == "website" or _URL.fullmatch(source)
        content = fetch(source, named=False) if is_page else inside_folder(source)
        return self._found(self._indexed([content]), query)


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
        pdf_reader()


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
