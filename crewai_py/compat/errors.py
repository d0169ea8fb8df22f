"""Our errors, as also the built-in ones that a CrewAI project catches."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from crewai_py.errors import ConfigError, CrewError, LimitExceeded


class ConfigValueError(ConfigError, ValueError):
    pass


class ExecutionTimeout(LimitExceeded, TimeoutError):
    pass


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
