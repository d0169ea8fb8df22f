"""Reading, writing and listing files. As in CrewAI, a failure is returned as text."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from crewai_py import tools as core
from crewai_py.compat.base_tool import BaseTool
from crewai_py.compat.toolkit.reach import root_for
from crewai_py.errors import ToolError


class FileReadTool(BaseTool):
    name: str = "Read a file's content"
    description: str = "Read a text file, or some of its lines."
    file_path: Any = None
    """The file to read when the model names none. It may lie outside `base_dir`."""
    base_dir: Any = None
    encoding: str = "utf-8"

    def __init__(self, file_path: Any = None, **keywords: Any) -> None:
        super().__init__(**keywords, **({"file_path": str(file_path)} if file_path else {}))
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
        root, name, allow = root_for(str(path), self.base_dir, self.file_path)
        reader = core.FileReadTool(root, encoding=self.encoding, max_chars=10**7, allow=allow)
        try:
            text = reader.run(name, start_line or 1, line_count or None)
        except ToolError as error:
            return f"Error: {error}"
        lines = text.split("\n")  # Programs call this tool too, and want the file's text alone.
        if line_count and lines[line_count:]:
            return "\n".join(lines[:line_count]) + "\n"
        return "" if text == "[The file is empty.]" else text


class FileWriterTool(BaseTool):
    name: str = "File Writer Tool"
    description: str = "Write a text file. An existing one is replaced only with overwrite."
    base_dir: Any = None

    def _run(
        self, filename: str, content: str, directory: str | None = None, overwrite: bool = False
    ) -> str:
        path = str(Path(directory or ".", filename))
        root, name, allow = root_for(path, self.base_dir)
        replace = str(overwrite).lower() in ("true", "yes", "1")  # It was once given as text.
        try:
            core.FileWriteTool(root, overwrite=replace, allow=allow).run(name, content)
        except ToolError as error:
            return f"Error: {error}"
        return f"Content successfully written to {filename}"


class DirectoryReadTool(BaseTool):
    name: str = "List files in directory"
    description: str = "List the files in a directory and all below it."
    directory: Any = None

    def __init__(self, directory: Any = None, **keywords: Any) -> None:
        super().__init__(**keywords, **({"directory": str(directory)} if directory else {}))
        if directory and "description" not in keywords:
            self.description += f" By default it lists {directory}."

    def _run(self, directory: str | None = None) -> str:
        root, name, allow = root_for(directory or self.directory or ".", None, self.directory)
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
