"""The classes of `crewai_files`, and the core's files and images for an `input_files=`."""

from __future__ import annotations

import asyncio
import functools
import mimetypes
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crewai_py._util.checks import expect
from crewai_py._util.text import render
from crewai_py.compat.errors import refusals
from crewai_py.compat.flow.context import flow_input_files
from crewai_py.compat.keywords import warn_once
from crewai_py.engine.prompts import DEFAULT_PROMPTS
from crewai_py.errors import ConfigError
from crewai_py.llm.messages import Document


class _Source:
    filename: str | None

    def read(self) -> bytes:
        raise NotImplementedError

    async def aread(self) -> bytes:
        return await asyncio.to_thread(self.read)

    def read_chunks(self, chunk_size: int = 65536) -> Iterator[bytes]:
        data = self.read()
        return (data[at : at + chunk_size] for at in range(0, len(data), chunk_size))

    @property
    def content_type(self) -> str:
        """By its first bytes, then by its name; or else text, if it has no NUL."""
        read = Document.load(self.read())
        if read.is_image or read.is_pdf:
            return read.media_type
        return self._named_type() or (read.media_type if b"\0" in read.data else "text/plain")

    def _named_type(self) -> str | None:
        return mimetypes.guess_type(self.filename or "")[0]


@dataclass
class FilePath(_Source):
    path: Path

    def __post_init__(self) -> None:
        self.filename = Path(self.path).name
        if not Path(self.path).is_file():
            cause = "Path is not a file" if Path(self.path).exists() else "File not found"
            with refusals():
                raise ConfigError(f"{cause}: {self.path}. Check the path.")

    def read(self) -> bytes:
        return Document.load(Path(self.path)).data


@dataclass
class FileUrl(_Source):
    url: str
    filename: str | None = None

    def __post_init__(self) -> None:
        self.filename = self.filename or self.url.partition("?")[0].rpartition("/")[2]

    def read(self) -> bytes:
        return Document.load(self.url).data  # It says that nothing is fetched.

    @property
    def content_type(self) -> str:
        return self._named_type() or "application/octet-stream"


@dataclass
class FileBytes(_Source):
    data: bytes
    filename: str | None = None

    def read(self) -> bytes:
        return self.data


@dataclass
class FileStream(_Source):
    stream: Any
    filename: str | None = None

    def __post_init__(self) -> None:
        if isinstance(name := getattr(self.stream, "name", None), str):
            self.filename = self.filename or Path(name).name

    def read(self) -> bytes:
        return self._data

    def close(self) -> None:
        self.stream.close()

    @functools.cached_property
    def _data(self) -> bytes:
        return bytes(self.stream.read())


class File:
    """Its bytes say what kind it is. A file that is too large is refused in every `mode`."""

    def __init__(self, source: Any, mode: str = "auto") -> None:
        if isinstance(source, str) and source.startswith(("http://", "https://")):
            source = FileUrl(source)
        elif isinstance(source, str | os.PathLike):
            source = FilePath(Path(source))
        elif isinstance(source, bytes):
            source = FileBytes(source)
        elif hasattr(source, "read") and not isinstance(source, _Source):
            source = FileStream(source)
        if isinstance(source, FileStream):
            source.read()  # Its owner may close it before the kickoff.
        ok = isinstance(source, _Source)
        expect(ok, f"{type(self).__name__}(source=)", "a path, a URL, bytes or a stream", source)
        self.source: FilePath | FileUrl | FileBytes | FileStream = source
        self.mode = mode

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.filename!r})"

    def keys(self) -> list[str]:
        """So that `**file` is an `input_files=` with this one file."""
        return [Path(self.filename).stem if self.filename else "file"]

    def __getitem__(self, name: str) -> File:
        return dict.fromkeys(self.keys(), self)[name]

    @property
    def filename(self) -> str | None:
        return self.source.filename

    @property
    def content_type(self) -> str:
        return self.source.content_type

    def read(self) -> bytes:
        return self.source.read()

    async def aread(self) -> bytes:
        return await self.source.aread()

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read().decode(encoding)

    def _for_core(self, name: str) -> Any:
        source = self.source
        if isinstance(source, FileBytes | FileStream):
            suffix = Path(source.filename or "").suffix
            return Document.load(source.read(), name.removesuffix(suffix) + suffix)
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


def with_their_files(messages: Any, *, as_text: bool = False) -> Any:
    """The `files` of each message, as parts of its content. A model by itself needs `as_text`."""
    if not isinstance(messages, list | tuple):
        return messages
    return [
        _with_parts(each, as_text) if isinstance(each, Mapping) and each.get("files") else each
        for each in messages
    ]


def _with_parts(message: Mapping[str, Any], as_text: bool) -> dict[str, Any]:
    from crewai_py.engine.files import text_of

    given, content = message["files"], message.get("content") or ""
    # A message may come from a browser, so no text in it is read as a path.
    named = given.items() if isinstance(given, Mapping) else ()
    files, urls = core_files({name: each for name, each in named if isinstance(each, File)})
    if not named or len(files) + len(urls) < len(named):
        warn_once("A message's file is left out. Give its files as a dict of crewai_files.File.")
    parts = [*content] if isinstance(content, list) else [{"type": "text", "text": content}]
    for file in (Document.load(source, name) for name, source in files.items()):
        if file.is_image:
            urls.append(file.as_url)
        elif as_text and not file.is_pdf:
            text = render(DEFAULT_PROMPTS.file, name=file.name, text=text_of(file))
            parts.append({"type": "text", "text": f"\n\n{text}"})
        else:
            parts.append(
                {"type": "file", "file": {"filename": file.name, "file_data": file.as_url}}
            )
    parts += [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {**{key: each for key, each in message.items() if key != "files"}, "content": parts}


def with_flows_files(given: Any) -> Any:
    """What runs in a flow's step has the files of the flow's kickoff too."""
    inherited = flow_input_files.get()
    return (
        {**inherited, **(given or {})} if inherited and isinstance(given, Mapping | None) else given
    )


def stored_files(given: Any) -> dict[str, list[str]]:
    """By name, each file's URL, which holds its bytes unless it is an image's, and its own name."""
    stored = {}
    for key, each in given.items():
        files, urls = core_files({key: each})
        file = None if urls else Document.load(files[key], key)
        stored[key] = [file.as_url, file.name] if file else [urls[0], ""]
    return stored


def files_from(stored: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    return {
        key: File(FileBytes(Document.from_url(url, name).data, name)) if name else ImageFile(url)
        for key, (url, name) in stored.items()
    }


def files_among(inputs: Any) -> dict[str, File]:
    given = inputs.items() if isinstance(inputs, Mapping) else ()
    return {name: value for name, value in given if isinstance(value, File)}
