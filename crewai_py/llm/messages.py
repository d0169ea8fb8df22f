"""What goes to a model and what comes back, in no provider's format."""

from __future__ import annotations

import base64
import binascii
import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import field
from typing import Any, Literal, TypeAlias

from crewai_py._util.checks import as_list, expect
from crewai_py._util.frozen import changed, frozen
from crewai_py.errors import ConfigError, ModelError
from crewai_py.outputs import Usage

MAX_IMAGE_BYTES = 20 * 1024 * 1024
MAX_FILE_BYTES, MAX_FILES = 32 * 1024 * 1024, 100

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
}
_FILE_SIGNATURES = {**_SIGNATURES, "application/pdf": rb"(\xef\xbb\xbf)?\s{0,1024}%PDF-"}

ImageSource: TypeAlias = "Image | bytes | str | os.PathLike[str]"
FileSource: TypeAlias = "Document | bytes | str | os.PathLike[str]"
InputFiles: TypeAlias = "Mapping[str, FileSource] | Sequence[FileSource] | FileSource"
Sources: TypeAlias = "Sequence[tuple[str, FileSource]]"
"""Each with the name that it was given, if any."""


@frozen
class Image:
    """An image's bytes, or a URL that the model's server fetches. Make one with `Image.load`."""

    data: bytes = field(default=b"", repr=False)
    media_type: str = ""
    url: str = ""

    @classmethod
    def load(cls, source: ImageSource) -> Image:
        """From a file's path, bytes, an http(s) URL or a data URL."""
        if isinstance(source, Image):
            return source
        if isinstance(source, bytes):
            return cls._recognise(source, "The image")
        if isinstance(source, str) and source.lower().startswith(("http://", "https://")):
            return cls(url=source)
        if isinstance(source, str) and source.startswith("data:"):
            return cls._recognise(_decode_data_url(source), "The data URL")
        return cls._recognise(_read(source, "image", MAX_IMAGE_BYTES), f"The image {str(source)!r}")

    @classmethod
    def _recognise(cls, data: bytes, what: str) -> Image:
        if len(data) > MAX_IMAGE_BYTES:
            raise ConfigError(f"{what} is over {MAX_IMAGE_BYTES >> 20} MiB. Scale it down.")
        # By content: file names lie, and providers refuse a wrong media type.
        for media_type, signature in _SIGNATURES.items():
            if re.match(signature, data, re.DOTALL):
                return cls(data, media_type)
        raise ConfigError(f"{what} is not a PNG, JPEG, GIF or WebP. Convert it to one of those.")

    @property
    def base64(self) -> str:
        return base64.b64encode(self.data).decode()

    @property
    def as_url(self) -> str:
        """The URL, or a data URL of the bytes."""
        return self.url or f"data:{self.media_type};base64,{self.base64}"


def _decode_data_url(url: str) -> bytes:
    try:
        return base64.b64decode(url.partition(";base64,")[2])
    except (binascii.Error, ValueError) as error:
        raise ConfigError(f"The data URL is not valid base64: {error}.") from None


def _read(path: str | os.PathLike[str], what: str, most: int) -> bytes:
    try:
        with open(os.fspath(path), "rb") as file:  # noqa: PTH123 (pathlib is slow to import)
            return file.read(most + 1)
    except (OSError, TypeError, ValueError) as error:
        raise ConfigError(
            f"Cannot read the {what} {str(path)[:200]!r}: {getattr(error, 'strerror', error)}. "
            f"Give a file's path{', a URL' if what == 'image' else ''} or bytes."
        ) from error


@frozen
class Document:
    """A file's bytes, with the name that a model is told. Make one with `Document.load`."""

    data: bytes = field(repr=False)
    media_type: str = "application/pdf"
    name: str = "document.pdf"

    @classmethod
    def load(cls, source: FileSource, name: str = "") -> Document:
        """From a file's path or bytes. A `name` gets the path's suffix, which says the format."""
        if isinstance(source, Document):
            return changed(source, name=name) if name else source
        if isinstance(source, str) and re.match(r"(?i)https?://|data:", source):
            raise ConfigError(
                "A file is a path or bytes, and the library fetches no URL for it. Download it "
                "first; or for an image, give its URL in images=."
            )
        if not isinstance(source, bytes):
            stem, suffix = os.path.splitext(os.path.basename(source))  # noqa: PTH119, PTH122
            name = (name or stem).removesuffix(suffix) + suffix
            source = _read(source, "file", MAX_FILE_BYTES)
        name = name or "file"
        if len(source) > MAX_FILE_BYTES:
            raise ConfigError(f"The file {name!r} is over {MAX_FILE_BYTES >> 20} MiB. Split it.")
        kinds = (kind for kind, start in _FILE_SIGNATURES.items() if re.match(start, source, re.S))
        return cls(source, next(kinds, "application/octet-stream"), name)

    @classmethod
    def from_url(cls, data_url: str, name: str) -> Document:
        return cls.load(_decode_data_url(data_url), name)

    @property
    def is_image(self) -> bool:
        return self.media_type.startswith("image/")

    @property
    def is_pdf(self) -> bool:
        return self.media_type == "application/pdf"

    @property
    def base64(self) -> str:
        return base64.b64encode(self.data).decode()

    @property
    def as_url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


def named_sources(given: InputFiles | None, where: str) -> Sources:
    if given is None:
        return ()
    named = (
        given.items() if isinstance(given, Mapping) else [("", x) for x in as_list(given, where)]
    )
    for name, source in named:
        ok = isinstance(name, str) and isinstance(source, str | os.PathLike | bytes | Document)
        expect(ok, where, "paths or bytes, in a list or in a dict by name", source)
    if len(named) > MAX_FILES:
        raise ConfigError(f"{where} has over {MAX_FILES} files. Give them as knowledge= instead.")
    return list(named)


Role = Literal["system", "user", "assistant", "tool"]
FinishReason = Literal["stop", "tool_calls", "length", "refusal", "other"]

Purpose = Literal[
    "task", "delegation", "plan", "judge", "evaluate", "assign", "review", "compaction"
]


@frozen
class ToolCall:
    """A model's request to run a tool."""

    name: str
    arguments: Any = field(default_factory=dict)
    """Normally a dict. What is not valid JSON stays text, for the engine to repair or refuse."""
    id: str = ""
    """May be empty or repeated in a reply. The engine makes ids unique before it sends them."""


@frozen
class ToolSpec:
    """A tool as a model sees it. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: Mapping[str, Any]


@frozen
class Message:
    role: Role
    content: str = ""
    images: Sequence[Image] = ()
    tool_calls: Sequence[ToolCall] = ()
    """On an assistant message: the calls that it made."""
    answers: ToolCall | None = None
    """On a tool message: the call whose result this is."""
    failed: bool = False
    """On a tool message: `content` describes a failure."""
    provider_data: Mapping[str, Any] | None = None
    """On an assistant message: the reply's `provider_data`, unchanged."""
    delegated: bool = False
    """On a tool message: `content` is a model's text, as when another agent was asked."""
    documents: Sequence[Document] = ()
    """Files. A request has only PDFs, on user messages, and only if the model `takes_documents`."""


@frozen
class Delta:
    """A piece of a reply on its way. "restart" withdraws all before it: the call is retried."""

    text: str
    kind: Literal["text", "reasoning", "restart"] = "text"


@frozen
class Request:
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    tool_choice: Literal["auto", "none"] = "auto"
    """With "none" the model must answer; `tools` is still given, for formats that need it."""
    output_schema: Mapping[str, Any] | None = None
    """Hold the answer to this JSON Schema if the server can. The prompt states it as well."""
    stop: Sequence[str] = ()
    """Stop before any of these texts if the server can."""
    listener: Callable[[Delta], Awaitable[None]] | None = None
    """When set, stream: await it with each piece of the reply."""
    task: str = ""
    """The name of the task that asks. Like `agent` and `purpose`, it is never sent."""
    agent: str = ""
    purpose: Purpose = "task"

    @property
    def text(self) -> str:
        """All of the messages' text, for a test to look into."""
        return "\n\n".join(message.content for message in self.messages)


@frozen
class Reply:
    text: str = ""
    tool_calls: Sequence[ToolCall] = ()
    finish_reason: FinishReason = "stop"
    usage: Usage = field(default_factory=Usage)
    reasoning: str = ""
    """Thinking that the server gave apart from the text, or its words of refusal."""
    provider_data: Mapping[str, Any] | None = None
    """JSON that the same provider wants back on the next turn, such as signed thinking."""
    model: str = ""
    """Set by a model that hands the call to another: the `model` of the one that answered."""
    price: Sequence[float] | None = None
    """Set like `model`: the `price` of the one that answered."""
    server: str = ""
    """Is "ollama" or "llama.cpp", if that is what answered at an OpenAI-compatible address."""


def refusal(reply: Reply, model: str) -> ModelError:
    said = (reply.text or reply.reasoning)[:300] or "It gave no reason."
    return ModelError(f"{model} refused to answer: {said}", reason="refusal")
