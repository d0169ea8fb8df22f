"""Our errors, as also the built-in ones that a CrewAI project catches."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Iterator
from typing import Any

from crewai_py.errors import ConfigError, CrewError, LimitExceeded


class ConfigValueError(ConfigError, ValueError):
    pass


class NothingToReset(ConfigError, RuntimeError):
    pass


class ExecutionTimeout(LimitExceeded, TimeoutError):
    pass


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    """In a constructor. A project that has imported pydantic may catch its `ValidationError`."""
    try:
        with familiar_errors():
            yield
    except ConfigValueError as error:
        base = getattr(sys.modules.get("pydantic_core"), "ValidationError", None)
        if base is None or isinstance(error, base) or not (kind := _also(base)):
            raise
        line = {"type": "value_error", "loc": (), "input": None, "ctx": {"error": str(error)}}
        refusal = kind.from_exception_data("declaration", [line])
        refusal.args = error.args
        raise refusal.with_traceback(error.__traceback__) from None


@functools.cache
def _also(base: type) -> Any:
    """None for an older pydantic, whose class is final."""
    own = {name: getattr(BaseException, name) for name in ("__str__", "__repr__")}
    own["__reduce__"] = lambda error: (ConfigValueError, error.args)
    with contextlib.suppress(TypeError):
        return type("ConfigValueError", (base, ConfigValueError), own)
    return None


@contextlib.contextmanager
def familiar_errors() -> Iterator[None]:
    try:
        yield
    except CrewError as error:
        is_late = getattr(error, "limit", "") == "max_execution_time"
        if not is_late and type(error) is not ConfigError:
            raise
        # Doubled braces are no escape here, as they are none in CrewAI.
        text = re.sub(r"write \{\{([\w-]+)\}\}", r"write { \1 }", error.args[0])
        familiar = (ExecutionTimeout if is_late else ConfigValueError)(text, *error.args[1:])
        vars(familiar).update(vars(error))
        raise familiar.with_traceback(error.__traceback__) from error.__cause__
