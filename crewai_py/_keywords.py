"""Turns a misspelt or missing keyword into an error that names the fix."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

from crewai_py.errors import ConfigError

F = TypeVar("F", bound=Callable[..., Any])


def suggestion(name: str, choices: Collection[str]) -> str:
    """A sentence that offers the nearest of `choices`, or else all of them."""
    import difflib

    if nearest := difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"The choices are: {', '.join(choices) or 'none'}."


def strict_keywords(target: F) -> F:
    """Make a function, or a class's constructor, raise `ConfigError` for a call that cannot bind.

    The signature is only looked at after a `TypeError`, so a correct call pays nothing.
    """
    function: Any = target
    if isinstance(target, type):
        function.__init__ = strict_keywords(function.__init__)
        return target

    @functools.wraps(function)
    def checked(*args: Any, **keywords: Any) -> Any:
        try:
            return function(*args, **keywords)
        except TypeError:
            if mistake := _mistake(function, args, keywords):
                raise ConfigError(mistake) from None
            raise

    # Wrapping would hide from `inspect` that the function is async.
    if inspect.iscoroutinefunction(function):

        @functools.wraps(function)
        async def checked_async(*args: Any, **keywords: Any) -> Any:
            return await checked(*args, **keywords)

        return cast(F, checked_async)
    return cast(F, checked)


def _mistake(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> str:
    name = type(args[0]).__name__ if function.__name__ == "__init__" else function.__name__
    signature = inspect.signature(function)
    known = [each for each in signature.parameters if each != "self"]
    try:
        signature.bind(*args, **keywords)
    except TypeError as error:
        unknown = [keyword for keyword in keywords if keyword not in known]
        if unknown:
            return f"{name}() has no keyword {unknown[0]!r}. {suggestion(unknown[0], known)}"
        return f"{name}() cannot be called like this: {error}. Its keywords: {', '.join(known)}."
    return ""
