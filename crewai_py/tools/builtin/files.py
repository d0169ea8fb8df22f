"""Reading, writing and listing the files below one folder."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO, Unpack

from crewai_py._util.checks import as_list, expect, expect_count, expect_flag
from crewai_py._util.files import holds_private_key, is_secret_path, matches, write_private
from crewai_py._util.text import encoding_of, excerpt
from crewai_py.errors import ToolError
from crewai_py.outputs import Fact
from crewai_py.tools.base import ToolContext, ToolOptions
from crewai_py.tools.builtin.base import BuiltinTool
from crewai_py.tools.builtin.walk import Walk, name_matches

MAX_WRITTEN, _MAX_LISTED = 10 * 2**20, 1000
START_BYTES = 8192
"""How much of a file is looked at, to tell whether it is binary or holds a key."""


class FileTool(BuiltinTool):
    """`allow` names the hidden files and key files that it may use all the same."""

    _is_cacheable = False

    def __init__(
        self, root: str | Path = ".", *, allow: Iterable[str] = (), **options: Unpack[ToolOptions]
    ) -> None:
        super().__init__(**options)
        self.allow = as_list(allow, f"{type(self).__name__}(allow=)", str)
        expect(isinstance(root, str | os.PathLike), f"{type(self).__name__}(root=)", "a path", root)
        self.root = Path(root).expanduser().resolve()

    @contextlib.contextmanager
    def _inside(self, path: str) -> Iterator[Path]:
        """Where `path` really leads. The system's errors are put in terms of `path` alone."""
        try:
            real = self.root / path
            if real.drive.lower() == self.root.drive.lower():  # Resolving a share would connect.
                real = real.resolve()
            # At a loop of links, `resolve` may give up and leave the later links as they are.
            if not real.is_relative_to(self.root) or real != real.resolve():
                name = Path(path).name.replace("..", "") or "."  # Small models invent a folder.
                raise ToolError(f"That is outside the folder. Give a relative path, like {name!r}.")
            if self._is_secret(self.root / path) or self._is_secret(real):  # A link has two names.
                raise self._withheld(path)
            if real.exists() and not (real.is_file() or real.is_dir()):
                raise ToolError(f"{path!r} is a pipe, socket or device. Name an ordinary file.")
            yield real
        except (OSError, ValueError, RuntimeError) as error:
            cause = getattr(error, "strerror", "It is malformed, or its links form a loop")
            raise ToolError(f"Cannot use {path[:200]!r}: {cause}. Check the path.") from error

    def _is_secret(self, path: Path) -> bool:
        path = Path(os.path.normpath(path))
        inside = path.is_relative_to(self.root)
        return inside and is_secret_path(path.relative_to(self.root), self.allow)

    def _withheld(self, path: str) -> ToolError:
        return ToolError(
            f"{path[:200]!r} may hold credentials, so it is off limits. Go on without it."
            + self._advice("allow=")
        )

    def _advice(self, setting: str) -> str:
        return f" Only the program can open it, with {type(self).__name__}({setting})."


class TextFileTool(FileTool):
    """`encoding` is that of files with no byte order mark."""

    def __init__(
        self,
        root: str | Path = ".",
        *,
        encoding: str = "utf-8",
        allow: Iterable[str] = (),
        **options: Unpack[ToolOptions],
    ) -> None:
        super().__init__(root, allow=allow, **options)
        try:
            "".encode(encoding)
        except (LookupError, TypeError):
            expect(False, f"{type(self).__name__}(encoding=)", "a name such as 'cp1252'", encoding)
        self.encoding = encoding

    def _encoding_of(self, path: str, real: Path, start: bytes) -> str:
        """Of the file that begins with `start`, unless that is a key or is not text."""
        encoding = encoding_of(start, self.encoding)
        beginning = start.decode(encoding, "ignore")
        if holds_private_key(beginning) and not matches(real.name, self.allow):
            raise self._withheld(path)
        if "\0" in beginning:
            raise ToolError(f"{path!r} has NUL bytes, like a binary file. Save it as UTF-8.")
        return encoding

    def _undecodable(self, path: str, encoding: str) -> ToolError:
        return ToolError(
            f"{path!r} is not {encoding} text. If it was saved on Windows, save it as UTF-8."
            + self._advice('encoding="cp1252"')
        )


class FileReadTool(TextFileTool):
    """`max_chars` is the size of a page."""

    name = "file_read"

    def __init__(
        self,
        root: str | Path = ".",
        *,
        encoding: str = "utf-8",
        max_chars: int = 50_000,
        allow: Iterable[str] = (),
        **options: Unpack[ToolOptions],
    ) -> None:
        super().__init__(root, encoding=encoding, allow=allow, **options)
        expect_count(max_chars, "FileReadTool(max_chars=)", least=1)
        self.max_chars = max_chars

    def run(
        self,
        path: str,
        start_line: int = 1,
        line_count: int | None = None,
        *,
        context: ToolContext[Any] | None = None,
    ) -> str:
        """Read a text file.

        Args:
            path: The file's name, or its path from the current folder.
            start_line: The first line to read.
            line_count: How many lines to read. Leave it out for all.
        """
        with self._inside(path) as real, real.open("rb") as file:
            encoding = self._encoding_of(path, real, file.read(START_BYTES))
            file.seek(0)
            try:
                with io.TextIOWrapper(file, encoding) as stream:
                    text, mark = self._page(stream, max(start_line, 1), line_count)
            except UnicodeError:
                raise self._undecodable(path, encoding) from None
        if context and text.strip():
            name = real.relative_to(self.root).as_posix()
            context.add_fact(Fact(excerpt(text), name, real.as_uri(), text))
        return text + mark

    def _page(self, stream: TextIO, first: int, count: int | None) -> tuple[str, str]:
        """Whole lines from `first` on, and a mark if there are more."""
        kept: list[str] = []
        room, number = self.max_chars, 0
        for number, line in enumerate(_lines(stream, self.max_chars), 1):
            if number < first:
                continue
            if kept and (len(line) > room or len(kept) == count):
                what = "[The file" if kept[-1].endswith("\n") else "\n[This line"
                return "".join(kept), f"{what} goes on. For more, use start_line={number}.]"
            kept.append(line)
            room -= len(line)
        if number and not kept:
            raise ToolError(f"The file ends at line {number}. Give an earlier start_line.")
        return "".join(kept), "" if kept else "[The file is empty.]"


def _lines(stream: TextIO, longest: int) -> Iterator[str]:
    """A longer line counts as several, so that all of it can be read in bounded memory."""
    rest = ""
    while line := rest + stream.readline(longest + 1 - len(rest)):
        cut = len(line) if line.endswith("\n") else longest
        yield line[:cut]
        rest = line[cut:]


class FileWriteTool(FileTool):
    """An existing file is replaced only with `overwrite=True`, which the model cannot set."""

    name = "file_write"
    parallel = False
    _encoding = "utf-8"

    def __init__(
        self,
        root: str | Path = ".",
        *,
        overwrite: bool = False,
        allow: Iterable[str] = (),
        **options: Unpack[ToolOptions],
    ) -> None:
        super().__init__(root, allow=allow, **options)
        expect_flag(overwrite, "FileWriteTool(overwrite=)")
        self.overwrite = overwrite

    def run(self, path: str, content: str) -> str:
        """Write a text file.

        Args:
            path: The file's name, or its path from the current folder.
            content: The text to write.
        """
        if len(data := content.encode(self._encoding, errors="backslashreplace")) > MAX_WRITTEN:
            raise ToolError(f"The content is over {MAX_WRITTEN:,} bytes. Write several files.")
        with self._inside(path) as real:
            if real.is_dir() or real == self.root:
                raise ToolError(f"{path!r} is a folder. Add the file's name.")
            if self.overwrite and real.exists():
                replace_content(real, data)
            elif self.overwrite:
                write_private(real, data)
            elif not _create(real, data):
                raise ToolError(f"{path!r} exists and may not be overwritten. Choose another name.")
        return f"Wrote {len(content):,} characters to {path}."


def replace_content(path: Path, data: bytes) -> None:
    """In one step. Those who could use the file still can, as far as the system lets us say so."""
    with _draft_for(path, data) as draft:
        if sys.platform != "win32":
            old = path.stat()
            for owner in (-1, old.st_gid), (old.st_uid, -1):  # Only root may do the second.
                with contextlib.suppress(OSError):
                    os.chown(draft, *owner)
        shutil.copystat(path, draft)  # The mode, and on Linux ACLs and extended attributes.
        os.utime(draft)
        draft.replace(path)


def _create(path: Path, data: bytes) -> bool:
    """Whether `path` now holds `data`. Unlike a rename, a link never replaces a file."""
    with _draft_for(path, data) as draft:
        try:
            try:
                path.hardlink_to(draft)
            except OSError:  # Perhaps the file system has no links. Then claim the name first.
                path.touch(0o600, exist_ok=False)
                draft.replace(path)
        except FileExistsError:
            return path.stat().st_size == len(data) and path.read_bytes() == data
    return True


@contextlib.contextmanager
def _draft_for(path: Path, data: bytes) -> Iterator[Path]:
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
    write_private(draft, data)
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


class FileListTool(FileTool):
    name = "file_list"

    def run(self, path: str = ".", pattern: str = "") -> str:
        """List the files in a folder.

        Args:
            path: A subfolder. Leave it out for the current folder.
            pattern: Such as *.csv, to find files by name in its subfolders too.
        """
        walk = Walk(self.root, self.allow)
        with self._inside(path) as real:
            names = map(walk.name, walk.descendants(real) if pattern else walk.children(real))
            wanted = (name for name in names if not pattern or name_matches(name, pattern))
            found = list(itertools.islice(wanted, _MAX_LISTED + 1))
        if len(found) > _MAX_LISTED:
            found[-1] = f"[Cut at {_MAX_LISTED:,} entries. Give a subfolder or a pattern.]"
        return "\n".join([*(found or ["[No files.]"]), *walk.notes()])
