"""Work that is put off until first use, so that a program pays only for what it needs."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

C = TypeVar("C", bound=type)


def lazy_names(
    package: str, homes: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A `__getattr__` and a `__dir__` for `package`. `homes` maps a module to its names."""
    home_of = {name: home for home, names in homes.items() for name in names.split()}

    def get(name: str) -> Any:
        if name not in home_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(home_of[name], package), name)
        setattr(sys.modules[package], name, value)
        return value

    return get, lambda: sorted({*vars(sys.modules[package]), *home_of})


def lists_keywords(cls: C) -> C:
    """Add its keywords and their descriptions to a class's docstring, once somebody reads that."""
    cls.__doc__ = _Help(cls.__doc__ or "")
    return cls


class _Help(str):
    def __get__(self, instance: object, owner: type) -> str:
        from crewai_py._util.help import class_help

        return class_help(owner, self)


def regex(source: str, flags: int = 0) -> re.Pattern[str]:
    """As `re.compile`, which takes about as long as importing a module."""
    return cast("re.Pattern[str]", _Uncompiled(source, flags))


class _Uncompiled:
    def __init__(self, source: str, flags: int) -> None:
        self.pattern, self._flags = source, flags

    def __getattr__(self, name: str) -> Any:
        found = vars(self)[name] = getattr(re.compile(self.pattern, self._flags), name)
        return found
