"""The classes of `crewai_files`, and the core's files and images for an `input_files=`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crewai_py._util.checks import expect
from crewai_py.compat.flow.context import flow_input_files
from crewai_py.llm.messages import Document


@dataclass
class FilePath:
    path: Path


@dataclass
class FileUrl:
    url: str


@dataclass
class FileBytes:
    data: bytes
    filename: str | None = None


@dataclass
class FileStream:
    stream: Any
    filename: str | None = None


class File:
    """Its bytes say what kind it is. A file that is too large is refused in every `mode`."""

    def __init__(self, source: Any, mode: str = "auto") -> None:
        if isinstance(source, str) and source.startswith(("http://", "https://")):
            source = FileUrl(source)
        elif isinstance(source, str | os.PathLike):
            source = FilePath(Path(source))
        elif isinstance(source, bytes):
            source = FileBytes(source)
        elif hasattr(source, "read"):
            source = FileStream(source, os.path.basename(getattr(source, "name", "")))  # noqa: PTH119
        if isinstance(source, FileStream):  # It can be read only once.
            source = FileBytes(source.stream.read(), source.filename)
        ok = isinstance(source, FilePath | FileUrl | FileBytes)
        expect(ok, f"{type(self).__name__}(source=)", "a path, a URL, bytes or a stream", source)
        self.source, self.mode = source, mode

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.filename!r})"

    @property
    def filename(self) -> str | None:
        source = self.source
        if isinstance(source, FileUrl):
            return source.url.partition("?")[0].rpartition("/")[2]
        return Path(source.path).name if isinstance(source, FilePath) else source.filename

    def read(self) -> bytes:
        return Document.load(self._for_core("")).data

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read().decode(encoding)

    def _for_core(self, name: str) -> Any:
        source = self.source
        if isinstance(source, FileBytes):
            suffix = Path(source.filename or "").suffix
            return Document.load(source.data, name.removesuffix(suffix) + suffix)
        return source.url if isinstance(source, FileUrl) else Path(source.path)


class ImageFile(File):
    pass


class PDFFile(File):
    pass


class TextFile(File):
    pass


class AudioFile(File):
    pass


class VideoFile(File):
    pass


def core_files(given: Any) -> tuple[Any, list[str]]:
    """The core's `input_files`, and the URLs of images, which go to the provider as they are."""
    if not isinstance(given, Mapping):
        return given, []
    files, urls = {}, []
    for name, each in given.items():
        if isinstance(each, ImageFile) and isinstance(each.source, FileUrl):
            urls.append(each.source.url)
        else:
            files[name] = each._for_core(name) if isinstance(each, File) else each
    return files, urls


def with_flows_files(given: Any) -> Any:
    """What runs in a flow's step has the files of the flow's kickoff too."""
    inherited = flow_input_files.get()
    return (
        {**inherited, **(given or {})} if inherited and isinstance(given, Mapping | None) else given
    )


def files_among(inputs: Any) -> dict[str, File]:
    given = inputs.items() if isinstance(inputs, Mapping) else ()
    return {name: value for name, value in given if isinstance(value, File)}
