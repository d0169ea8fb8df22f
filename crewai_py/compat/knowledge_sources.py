"""CrewAI's knowledge sources.

The core reads and cuts the files and texts of these classes itself, along their structure and with
citations. A subclass that reads or cuts in its own way is indexed by its `chunks`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from crewai_py._util.checks import as_list, expect, expect_choice
from crewai_py._util.text import encoding_of
from crewai_py._util.threads import in_thread
from crewai_py.compat.fields import Fields
from crewai_py.errors import ConfigError
from crewai_py.knowledge import read_document
from crewai_py.knowledge.pdf import pdf_package

KNOWLEDGE_DIRECTORY = "knowledge"
CHUNK_SIZE = 4000


class BaseKnowledgeSource(Fields):
    """A source of your own writes `add()`, which puts its texts into `chunks`."""

    chunk_size: int = CHUNK_SIZE
    chunk_overlap: int = 200
    chunks: list[str] = dataclasses.field(default_factory=list)
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    collection_name: str | None = None
    storage: Any = None

    def add(self) -> None:
        pass

    async def aadd(self) -> None:
        await in_thread(self.add)

    def _chunk_text(self, text: str) -> list[str]:
        size = self.chunk_size
        # The default overlap is too much for a small chunk.
        overlap = self.chunk_overlap if self.chunk_overlap < size else 0
        return [text[start : start + size] for start in range(0, len(text), size - overlap)]

    def _save_documents(self) -> None:
        if self.storage is not None:
            self.storage.save(self.chunks)

    async def _asave_documents(self) -> None:
        await in_thread(self._save_documents)

    def _documents(self) -> tuple[list[str | Path], list[str]]:
        """The locations and the texts to index."""
        if not self.chunks:
            self.add()
        return [], self.chunks

    def _is_as_built(self) -> bool:
        methods = (
            getattr(type(self), name, None) for name in ("add", "_chunk_text", "load_content")
        )
        return all(method.__module__ == __name__ for method in methods if method)


class StringKnowledgeSource(BaseKnowledgeSource):
    content: str

    def add(self) -> None:
        self.chunks = self._chunk_text(self.content)
        self._save_documents()

    def _documents(self) -> tuple[list[str | Path], list[str]]:
        return ([], [self.content]) if self._is_as_built() else super()._documents()


class BaseFileKnowledgeSource(BaseKnowledgeSource):
    """A text is a path in the folder `knowledge`, or a URL. A `Path` is taken as it is."""

    file_paths: Any = None
    file_path: Any = None

    def model_post_init(self, context: Any, /) -> None:
        if not self._locations():
            raise ValueError(f"{type(self).__name__}() needs file_paths=[...].")
        self.validate_content()

    def validate_content(self) -> None:
        for path in self.safe_file_paths:
            if not path.exists():
                raise FileNotFoundError(f"There is no {path} in {Path.cwd()}. Put the file there.")

    @property
    def safe_file_paths(self) -> list[Path]:
        return [each for each in self._locations() if isinstance(each, Path)]

    @functools.cached_property
    def content(self) -> dict[Path, str]:
        return self.load_content()

    def load_content(self) -> dict[Path, str]:
        return {path: read_document(path) for path in self.safe_file_paths}

    def convert_to_path(self, path: Path | str) -> Path:
        return path if isinstance(path, Path) else Path(KNOWLEDGE_DIRECTORY, path)

    def add(self) -> None:
        self.chunks = [chunk for text in self.content.values() for chunk in self._chunk_text(text)]
        self._save_documents()

    def _locations(self) -> list[str | Path]:
        given = as_list(self.file_paths or self.file_path, "file_paths=")
        return [each if "://" in str(each) else self.convert_to_path(each) for each in given]

    def _documents(self) -> tuple[list[str | Path], list[str]]:
        return (self._locations(), []) if self._is_as_built() else super()._documents()


class TextFileKnowledgeSource(BaseFileKnowledgeSource):
    def load_content(self) -> dict[Path, str]:
        return {path: _read_text(path) for path in self.safe_file_paths}


class CSVKnowledgeSource(BaseFileKnowledgeSource):
    pass


class JSONKnowledgeSource(BaseFileKnowledgeSource):
    pass


class ExcelKnowledgeSource(BaseFileKnowledgeSource):
    pass


class CrewDoclingSource(BaseFileKnowledgeSource):
    pass


class PDFKnowledgeSource(BaseFileKnowledgeSource):
    def model_post_init(self, context: Any, /) -> None:
        super().model_post_init(context)
        if self._is_as_built():
            expect_pdf_package()


_SOURCE_TYPES: dict[str, type[BaseKnowledgeSource]] = {
    "string": StringKnowledgeSource,
    "text_file": TextFileKnowledgeSource,
    "csv": CSVKnowledgeSource,
    "json": JSONKnowledgeSource,
    "excel": ExcelKnowledgeSource,
    "docling": CrewDoclingSource,
    "pdf": PDFKnowledgeSource,
}


def as_source(given: Any) -> BaseKnowledgeSource:
    """In a project's files, a source is a dict that has its `source_type`."""
    if isinstance(given, Mapping):
        keywords = dict(given)
        kind = keywords.pop("source_type", None)
        expect_choice(kind, tuple(_SOURCE_TYPES), "A knowledge source's source_type")
        return _SOURCE_TYPES[kind](**keywords)
    ok = isinstance(given, BaseKnowledgeSource)
    expect(ok, "knowledge_sources=", "sources such as StringKnowledgeSource(content=)", given)
    source: BaseKnowledgeSource = given
    return source


def expect_pdf_package() -> None:
    if not pdf_package():
        raise ConfigError(
            "crewai_py has no PDF reader of its own. Install pypdf or pdfplumber, or pass the "
            "text: StringKnowledgeSource(content=...), TextFileKnowledgeSource or TXTSearchTool."
        )


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    return data.decode(encoding_of(data))
