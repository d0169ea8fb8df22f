"""Tells the user of what has no effect here, once for each thing."""

from __future__ import annotations

import sys
import warnings

_told: set[str] = set()


def warn_once(text: str) -> None:
    """The warning points at the nearest line of the user's own code."""
    if text in _told:
        return
    _told.add(text)
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("crewai_py.", "importlib", "pydantic.")
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"crewai_py: {text}", stacklevel=level)


def no_effect(what: str, advice: str = "") -> None:
    warn_once(f"{what} has no effect here. {advice}".strip())
