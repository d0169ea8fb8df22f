"""Answers `import crewai` with modules that are made from the table in `names`."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from crewai_py.compat import dotenv
from crewai_py.compat.names import ROOTS, homes_in, lacking
from crewai_py.errors import ConfigError


def install() -> None:
    """Make `crewai` and `crewai_tools` resolve to this library, and load the project's `.env`.

    An installed CrewAI is passed over. A second call does nothing.
    """
    if _FINDER in sys.meta_path:
        return
    if loaded := [name for name in ROOTS if sys.modules.get(name)]:
        raise ConfigError(
            f"{loaded[0]} has already been imported, and its classes cannot be mixed with ours. "
            "Call crewai_py.compat.install() above the program's other imports."
        )
    dotenv.load_dotenv()
    # Projects import it without depending on it, because it came with CrewAI.
    if "dotenv" not in sys.modules and not importlib.util.find_spec("dotenv"):
        sys.modules["dotenv"] = dotenv
    sys.meta_path.insert(0, _FINDER)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in ROOTS:
            return None
        if homes_in(name) is None:
            # `from crewai import Missing` ends here too, since every module is a package. Had
            # the error a `name`, Python would put its own words in place of ours.
            raise ModuleNotFoundError(lacking(name))
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name, "CrewAI's names, provided by crewai_py.compat.")

    def exec_module(self, module: ModuleType) -> None:
        names = homes_in(module.__name__) or ()
        vars(module)["__all__"] = [name for name in names if not name.startswith("_")]


class _Module(ModuleType):
    """Each name loads on first use."""

    def __getattr__(self, name: str) -> Any:
        homes, full = homes_in(self.__name__) or {}, f"{self.__name__}.{name}"
        if home := homes.get(name) or (name.endswith("Event") and homes.get("BaseEvent")):
            module, _, original = home.partition(":")
            value = getattr(importlib.import_module(module, __package__), original or name)
        elif homes_in(full) is not None:
            value = importlib.import_module(full)
        else:
            raise AttributeError(lacking(full))
        setattr(self, name, value)
        return value

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *self.__all__})


_FINDER = _Finder()
