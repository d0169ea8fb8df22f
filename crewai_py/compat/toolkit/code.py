"""Running a model's code."""

from __future__ import annotations

from crewai_py.compat.base_tool import BaseTool
from crewai_py.tools import DockerTool


class CodeInterpreterTool(BaseTool):
    """Always in Docker, so `unsafe_mode` is not among its keywords."""

    name: str = "Code Interpreter"
    description: str = (
        "Run Python code in a sandbox with no network, where no package can be installed. "
        "Print what you want to see."
    )
    default_image_tag: str = "python:3.11-slim"

    def _run(self, code: str, libraries_used: list[str] | None = None) -> str:
        return str(DockerTool(self.default_image_tag)(code))
