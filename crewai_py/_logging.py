"""Logging an error that is not raised to the developer."""

from __future__ import annotations

import logging
import traceback

from crewai_py._secrets import masked
from crewai_py.errors import described, public_message


def log_error(
    logger: logging.Logger,
    message: str,
    error: BaseException,
    level: int = logging.ERROR,
    **extra: object,
) -> None:
    """A crash is logged with its traceback: as masked text alone, if that holds a credential."""
    exc_info = None
    if public_message(error, trusted=True):  # One of our own, whose message says it all.
        message += f" {described(error)}"
    elif (safe := masked(trace := "".join(traceback.format_exception(error)))) != trace:
        message += f"\n{safe.rstrip()}"
    else:
        exc_info = error
    logger.log(level, "%s", message, exc_info=exc_info, extra=extra, stacklevel=2)
