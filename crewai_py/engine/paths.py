"""Fills inputs into the paths and URLs of output files, input files and images.

An input may name a file, but never lead to another place. No task may replace another's answer
unasked.
"""

from __future__ import annotations

import os
import re
import sys
import unicodedata
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import unquote

from crewai_py._util.files import write_private
from crewai_py._util.lazy import regex
from crewai_py._util.text import fill, placeholders
from crewai_py.errors import ConfigError, CrewError
from crewai_py.llm.messages import Document, FileSource, ImageSource, Sources

OR_REPLACE = 'or keep only the last answer with Crew(on_shared_file="replace")'
# To a browser's parser, a backslash ends the host as a slash does.
_WEB_URL = regex(r"(?is)https?://(?P<host>[^/\\?#]*)(?P<path>[^?#]*)")


def output_file(
    template: str | os.PathLike[str] | None,
    inputs: Mapping[str, Any],
    folder: str | os.PathLike[str] | None,
    task: str,
) -> Path | None:
    if not template:
        return None
    where = f"The output file of {task!r}"
    return _writable(filled_path(template, inputs, where), Path(folder) if folder else None, where)


def shared_file(files: Mapping[str, Path | None], may_replace: bool) -> ConfigError | None:
    """The error for two of these tasks that write one file."""
    writers: dict[str, str] = {}
    for task, path in files.items():
        if (name := file_identity(path)) and (first := writers.setdefault(name, task)) != task:
            return ConfigError(
                f"The tasks {first!r} and {task!r} would both write {path}. Give each its own "
                + ("output_file." if may_replace else f"output_file, {OR_REPLACE}.")
            )
    return None


def write_answer(path: Path, text: str, mode: int) -> None:
    try:
        write_private(path, text.encode(errors="replace"), mode=mode)
    except OSError as error:
        raise CrewError(
            f"Cannot write the output file {str(path)!r}: {error.strerror}. "
            "The answer is in this error's `partial`."
        ) from error


def file_identity(path: Path | None) -> str:
    """The same for two names of one file. Empty for no file, and for a device or a pipe."""
    if path is None or (path.exists() and not path.is_file()):
        return ""
    ignores_case = sys.platform in ("darwin", "win32")
    return unicodedata.normalize("NFC", str(path)).casefold() if ignores_case else str(path)


def filled_path(template: str | os.PathLike[str], inputs: Mapping[str, Any], where: str) -> Path:
    """An input's text may name a file, but never lead out of the template's folder.

    An input that is a `Path` is the program's own choice, and may.
    """
    text = os.path.expanduser(template)  # noqa: PTH111 (before filling: `~` in an input is text)
    filled = fill(text, inputs, where)
    trusted = {name: "x" if isinstance(v, os.PathLike) else v for name, v in inputs.items()}
    # Windows's rules know both kinds of separator.
    before, after = PureWindowsPath(text), PureWindowsPath(fill(text, trusted, where))
    if after.anchor != before.anchor or after.parts.count("..") > before.parts.count(".."):
        raise ConfigError(
            f"{where} would leave its folder, as {filled[:200]!r}. "
            "Give a plain name as the input, or a pathlib.Path if that place is meant."
        )
    return Path(filled)


def _writable(path: Path, root: Path | None, where: str) -> Path:
    """Where an answer will go, checked now so that no model call is wasted."""
    try:
        path = ((root or Path()) / path).resolve()
        folder = next(each for each in path.parents if each.exists())
        obstacle = "it is a folder" if path.is_dir() else ""
    except (OSError, ValueError, StopIteration) as error:
        raise ConfigError(f"{where} is not a usable path: {error}.") from None
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        obstacle = f"{str(folder)!r} is not a folder that can be written to"
    if root and not path.is_relative_to(root.resolve()):
        obstacle = "it lies outside the crew's output_dir"
    if obstacle:
        raise ConfigError(f"{where} cannot be {str(path)!r}: {obstacle}. Choose another path.")
    return path


def filled_sources(sources: Sources, inputs: Mapping[str, Any], where: str) -> Sources:
    """A path may use `{inputs}`. One that is only `{name}` may stand for an input of bytes."""

    def filled(source: FileSource) -> FileSource:
        if not isinstance(source, str):
            return source
        given = inputs.get(source[1:-1]) if source == f"{{{source[1:-1]}}}" else None
        return given if isinstance(given, bytes | Document) else filled_path(source, inputs, where)

    return [(name, filled(source)) for name, source in sources]


def filled_image(source: ImageSource, inputs: Mapping[str, Any], where: str) -> ImageSource:
    if not isinstance(source, str):
        return source
    filled, names = fill(source, inputs, where), placeholders(source)
    if not names or source.startswith("data:"):
        return filled
    if template := _WEB_URL.match(source):
        if not _stays_at(template, filled):
            raise ConfigError(
                f"{where} would leave its host or folder, as {filled[:200]!r}. Give a plain name "
                'as the input, or write images=["{url}"] to let the input be any URL.'
            )
        return filled
    if source == f"{{{names[0]}}}" and (_WEB_URL.match(filled) or filled.startswith("data:")):
        return filled
    return filled_path(source, inputs, where)


def _stays_at(template: re.Match[str], filled: str) -> bool:
    url = _WEB_URL.match(filled)
    assert url, "the scheme holds no input"
    # What is put straight after a host's name, as in "https://cdn.example{path}", is no part of it.
    host = re.sub(r"(?<=\w)(\{[\w-]+\})+$", "", template["host"])
    pattern = r"[\w.:-]+".join(map(re.escape, re.split(r"\{[\w-]+\}", host)))
    climbs = _steps_up(url["path"]) > _steps_up(template["path"])
    return bool(re.fullmatch(pattern, url["host"])) and not climbs


def _steps_up(path: str) -> int:
    """Servers decode a path, and parsers drop its tabs and line breaks."""
    return re.split(r"[/\\]", re.sub(r"\s", "", unquote(path))).count("..")
