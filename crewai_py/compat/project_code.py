"""What a JSON project's files name outside themselves: Python objects, tools and input files.

A `{"python": ...}` reference and an input file must lie within the project's folder. The `check_`
functions run none of the project's code.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import pkgutil
import re
import sys
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath
from types import ModuleType
from typing import Any

from crewai_py.errors import ConfigError


class JSONProjectError(ConfigError, ValueError):
    pass


class JSONProjectValidationError(JSONProjectError):
    def __init__(self, errors: list[str] | str) -> None:
        self.errors = [errors] if isinstance(errors, str) else errors
        super().__init__("\n".join(self.errors))


def is_reference(value: Any) -> bool:
    return isinstance(value, Mapping) and "python" in value


def references_in(value: Any) -> Iterator[Mapping[str, Any]]:
    if is_reference(value):
        yield value
    elif isinstance(value, Mapping | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from references_in(each)


def check_reference(reference: Mapping[str, Any]) -> str:
    """Its dotted name."""
    parts = str(reference["python"]).strip().split(".")
    if len(reference) > 1 or len(parts) < 2 or not all(map(str.isidentifier, parts)):
        raise JSONProjectError(f'Write {reference} as {{"python": "module.attribute"}}.')
    return ".".join(parts)


def check_tool(given: Any, root: Path) -> None:
    if not isinstance(given, str | Mapping):
        raise JSONProjectError(f'A tool is a name such as "FileReadTool", not {given!r}.')
    if isinstance(given, str) and given.startswith("platform:"):
        raise JSONProjectError(
            f"{given!r} is a platform:<application> tool, which runs on CrewAI's hosted platform. "
            "Write it as a custom tool."
        )
    if isinstance(given, str) and given.startswith("custom:"):
        _custom_file(given, root)


def input_file(given: Any, root: Path) -> Any:
    """The full path of a task's input file, or its URL."""
    if isinstance(given, Mapping):
        given = given.get("source") or given.get("path")
    if not isinstance(given, str):
        raise JSONProjectError(f"input_files takes paths, not {given!r}.")
    if re.match(r"https?://", given):
        return given
    url = urllib.parse.urlsplit(given)
    is_url = url.scheme == "file"
    text = urllib.request.url2pathname(url.path) if is_url else given
    path = (root / text).resolve()
    is_foreign = PureWindowsPath(text).drive and not Path(text).is_absolute()
    is_remote = is_url and url.netloc not in ("", "localhost")
    if is_foreign or is_remote or not path.is_relative_to(root):
        raise JSONProjectError(f"{given!r} is outside the project root {root}. Move the file in.")
    return str(path)


def _custom_file(given: str, root: Path) -> Path:
    name = given.removeprefix("custom:")
    if not name.isidentifier():
        raise JSONProjectError(
            f"Invalid custom tool name {given!r}. For tools/x.py, write custom:x."
        )
    path = root / "tools" / f"{name}.py"
    if not (path.is_file() and path.resolve().is_relative_to(root)):
        raise JSONProjectError(f"The tool {given!r} was not found. Put its class in {path}.")
    return path


class ProjectCode(contextlib.ExitStack):
    """Within `with`, the project's folder comes first among those that modules are found in."""

    def __init__(self, root: Path) -> None:
        super().__init__()
        self.root = root
        self._custom: dict[Path, ModuleType] = {}
        sys.path.insert(0, str(root))
        self.callback(sys.path.remove, str(root))
        importlib.invalidate_caches()

    def resolved(self, value: Any) -> Any:
        """With each reference in it replaced by what it names."""
        if is_reference(value):
            return self._named(check_reference(value))
        if isinstance(value, Mapping):
            return {key: self.resolved(each) for key, each in value.items()}
        return list(map(self.resolved, value)) if isinstance(value, list) else value

    def tool(self, given: Any) -> Any:
        """From a name in `crewai_tools`, "custom:file", "module:Class", or a dumped tool."""
        keywords = {}
        if isinstance(given, Mapping):
            keywords = dict(given)
            given = ":".join(str(keywords.pop("tool_type", "")).rsplit(".", 1))
        if not isinstance(given, str):  # What a reference named.
            return given() if isinstance(given, type) else given
        if given.startswith("custom:"):
            return self._custom_class(_custom_file(given, self.root))()
        kind = pkgutil.resolve_name(given) if ":" in given else _built_in_class(given)
        if not _is_tool_class(kind):
            raise JSONProjectError(f"{given!r} is no tool: expected a BaseTool class.")
        return kind(**keywords)

    def _named(self, dotted: str) -> Any:
        name, _, attribute = dotted.rpartition(".")
        base = self.root.joinpath(*name.split("."))
        files = (base.with_suffix(".py"), base / "__init__.py")
        if not any(file.is_file() and self._holds(file) for file in files):
            raise JSONProjectError(
                f"{dotted!r} must name a module in the project root, and there is no {files[0]}."
            )
        self._set_aside_namesakes(name)
        module = importlib.import_module(name)
        if not self._has(module):
            raise JSONProjectError(f"Python finds {name} outside the project root. Rename yours.")
        return getattr(module, attribute)

    def _set_aside_namesakes(self, name: str) -> None:
        """Another project, or an installed package, may have been imported under this name."""
        top = name.partition(".")[0]

        def family() -> dict[str, ModuleType]:
            return {n: m for n, m in list(sys.modules.items()) if n.partition(".")[0] == top}

        def swap(modules: dict[str, ModuleType]) -> None:
            for each in family():
                del sys.modules[each]
            sys.modules.update(modules)

        if not all(map(self._has, (others := family()).values())):
            swap({})
            self.callback(swap, others)

    def _has(self, module: ModuleType) -> bool:
        file = getattr(module, "__file__", None)
        return any(map(self._holds, [file] if file else getattr(module, "__path__", ())))

    def _holds(self, path: str | Path) -> bool:
        return Path(path).resolve().is_relative_to(self.root)

    def _custom_class(self, path: Path) -> Any:
        if path not in self._custom:
            spec: Any = importlib.util.spec_from_file_location(f"custom_tools.{path.stem}", path)
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            self._custom[path] = module
        module = self._custom[path]
        classes = [each for _, each in sorted(vars(module).items()) if _is_tool_class(each)]
        # Neither a class that is only imported, nor the base of another.
        own = [each for each in classes if each.__module__ == module.__name__] or classes
        for kind in own:
            if not any(kind in other.__mro__[1:] for other in own):
                return kind
        raise JSONProjectError(f"No BaseTool subclass is in {path}. Define one there.")


def _built_in_class(name: str) -> Any:
    """As "FileReadTool", "FileRead" or "file_read"."""
    tools = importlib.import_module("crewai_tools")
    joined = "".join(map(str.capitalize, name.removesuffix("_tool").split("_")))
    for spelling in (f"{name}Tool", f"{joined}Tool"):
        if hasattr(tools, spelling):
            return getattr(tools, spelling)
    try:
        return getattr(tools, name)
    except AttributeError as error:
        fix = 'For tools/x.py, write "custom:x".'
        raise JSONProjectError(f"Unknown tool {name!r}. {error} {fix}") from None


def _is_tool_class(given: Any) -> bool:
    base = importlib.import_module("crewai.tools").BaseTool
    return isinstance(given, type) and issubclass(given, base) and given is not base
