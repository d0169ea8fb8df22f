"""Checks on what users pass in. Each error names the keyword and the fix."""

from __future__ import annotations

import functools
import inspect
import math
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

from crewai_py.errors import ConfigError


def expect(ok: bool, where: str, wanted: str, value: object) -> None:
    if not ok:
        raise _refusal(where, wanted, value)


def expect_text(value: object, where: str, *, required: bool = False) -> None:
    if required and not (isinstance(value, str) and value.strip()):
        raise _refusal(where, "some text", value)
    if value is not None and not isinstance(value, str):
        raise _refusal(where, "text", value)


def expect_count(value: object, where: str, *, least: int = 0) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise _refusal(where, f"a whole number, {least} or more", value)


def expect_positive(value: object, where: str) -> None:
    """None, which means no limit, passes."""
    if value is not None:
        ok = isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf
        expect(ok, where, "a number above 0, or None", value)


def expect_flag(value: object, where: str, *, optional: bool = False) -> None:
    """Text is the danger, since "no" and "false" are true. A number means what it seems to."""
    if not (isinstance(value, int) or (optional and value is None)):
        raise _refusal(where, "True or False", value)


def expect_choice(value: object, choices: Sequence[str], where: str) -> None:
    if value not in choices:
        raise _refusal(where, " or ".join(map(repr, choices)), value)


def expect_callable(value: object, where: str) -> None:
    if value is not None and not callable(value):
        raise _refusal(where, "a function", value)


def expect_callback(value: Any, where: str) -> None:
    """One that cannot be called would otherwise fail only after the work has been paid for."""
    expect_callable(value, where)
    function = value.__func__ if inspect.ismethod(value) else value
    if inspect.isfunction(function) and not function.__code__.co_flags & inspect.CO_VARARGS:
        most = function.__code__.co_argcount - inspect.ismethod(value)
        ok = most >= 1 and most - len(function.__defaults__ or ()) <= 2
        expect(ok, where, "a function of one argument and, if it likes, a RunContext", value)


def expect_instance(value: object, kind: type, where: str) -> None:
    if value is not None and not isinstance(value, kind):
        raise _refusal(where, f"{_with_article(kind)}(...)", value)


def as_list(value: Any, where: str, kind: type = object) -> list[Any]:
    """A list of `kind` from a list, any other iterable, a lone item or None."""
    if value is None:
        return []
    items = list(value) if type(value) in (list, tuple) or _is_many(value) else [value]
    for item in items:
        if not isinstance(item, kind):
            raise _refusal(where, f"a list of {kind.__name__} objects", item)
    return items


def _is_many(value: object) -> bool:
    is_one = isinstance(value, str | bytes | Mapping) or callable(value)
    return isinstance(value, Iterable) and not is_one


def _refusal(where: str, wanted: str, value: object) -> ConfigError:
    return ConfigError(f"{where} takes {wanted}, not {_describe(value)}.")


def _describe(value: object) -> str:
    if isinstance(value, str | int | float | type) or value is None:
        return reprlib.repr(value)
    return _with_article(type(value))  # Its repr could hold a key.


def _with_article(kind: type) -> str:
    return f"{'an' if kind.__name__[0] in 'AEIOaeio' else 'a'} {kind.__name__}"


F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)


_OPPOSITES = (("input", "output"), ("min_", "max_"), ("before", "after"), ("include", "exclude"))


def suggestion(name: str, choices: Collection[str]) -> str:
    """A sentence that offers the nearest of `choices` that is no opposite, or else all of them."""
    import difflib

    opposites = [pair[::way] for pair in _OPPOSITES for way in (1, -1)]
    wrong = [other for word, other in opposites if word in name and other not in name]
    alike = [each for each in choices if not any(word in each for word in wrong)]
    if nearest := difflib.get_close_matches(name, alike, n=1):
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
        except ConfigError as error:
            from crewai_py._util.tracebacks import shorten_traceback

            shorten_traceback(error)
            raise

    # Wrapping would hide from `inspect` that the function is async.
    if inspect.iscoroutinefunction(function):

        @functools.wraps(function)
        async def checked_async(*args: Any, **keywords: Any) -> Any:
            return await checked(*args, **keywords)

        return cast(F, checked_async)
    return cast(F, checked)


def takes_config(target: C) -> C:
    """Let `config=`, a mapping of keywords, fill those that a call leaves out or sets to None.

    If the mapping has an `origin`, as the entries of a YAML file do, errors name it.
    """
    declared: Any = target
    build = declared.__init__
    names = list(inspect.signature(build).parameters)[1:]

    @functools.wraps(build)
    def configured(self: Any, /, *args: Any, config: Any = None, **keywords: Any) -> None:
        ok = config is None or isinstance(config, Mapping)
        expect(ok, f"{target.__name__}(config=)", "a dict of its keywords", config)
        for key, value in (config or {}).items():
            left_empty = value is None and key in names
            if not left_empty and keywords.get(key) is None and key not in names[: len(args)]:
                keywords[str(key)] = value
        try:
            build(self, *args, **keywords)
        except ConfigError as error:
            if origin := getattr(config, "origin", None):
                raise ConfigError(f"{error} Its config= is {origin}.") from None
            raise

    declared.__init__ = configured
    return target


def _mistake(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> str:
    name = type(args[0]).__name__ if function.__name__ == "__init__" else function.__name__
    signature = inspect.signature(function)
    known = [each for each in signature.parameters if each != "self"]
    try:
        signature.bind(*args, **keywords)
    except TypeError as error:
        unknown = [keyword for keyword in keywords if keyword not in known]
        takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        if unknown and not takes_any:
            return f"{name}() has no keyword {unknown[0]!r}. {suggestion(unknown[0], known)}"
        return f"{name}() cannot be called like this: {error}. Its keywords: {', '.join(known)}."
    return ""
