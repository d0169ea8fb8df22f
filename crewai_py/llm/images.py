"""Images for a model to look at."""

from __future__ import annotations

import base64
import binascii
import os
import re
from dataclasses import field
from pathlib import Path
from typing import TypeAlias

from crewai_py._frozen import frozen
from crewai_py.errors import ConfigError

MAX_IMAGE_BYTES = 20 * 1024 * 1024

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
}

ImageSource: TypeAlias = "Image | bytes | str | os.PathLike[str]"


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
        return cls._recognise(_read(source), f"The image {str(source)!r}")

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
        raise ConfigError(f"The image's data URL is not valid base64: {error}.") from None


def _read(path: str | os.PathLike[str]) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(MAX_IMAGE_BYTES + 1)
    except (OSError, TypeError, ValueError) as error:
        raise ConfigError(
            f"Cannot read the image {str(path)[:200]!r}: {getattr(error, 'strerror', error)}. "
            "Give a file's path, a URL or bytes."
        ) from error
