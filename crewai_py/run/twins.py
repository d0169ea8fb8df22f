"""Makes a blocking method of an async one, for classes that have many of both."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from crewai_py._util.checks import strict_keywords
from crewai_py.run.blocking import run_blocking

P = ParamSpec("P")
T = TypeVar("T")


def blocking_twin(method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """The form of `name_async` that blocks, with the same signature."""
    # Unwrapped, so that a wrong keyword is reported under this form's name.
    plain: Callable[P, Coroutine[Any, Any, T]] = inspect.unwrap(method)

    @functools.wraps(plain)
    def twin(*args: P.args, **keywords: P.kwargs) -> T:
        return run_blocking(plain(*args, **keywords))

    twin.__name__ = method.__name__.removesuffix("_async")
    twin.__qualname__ = method.__qualname__.removesuffix("_async")
    return strict_keywords(twin)
