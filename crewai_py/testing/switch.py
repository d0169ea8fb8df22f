"""Keeps a test suite from calling real models by mistake."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from crewai_py.llm.base import FORBID_VARIABLE


class _Switch(contextlib.AbstractContextManager[None]):
    """Takes effect at once. At the end of a `with` block, it puts the setting back."""

    def __init__(self, value: str) -> None:
        self._before = os.environ.get(FORBID_VARIABLE, "")
        os.environ[FORBID_VARIABLE] = value  # A variable, so that child processes inherit it.

    def __exit__(self, *error: Any) -> None:
        os.environ[FORBID_VARIABLE] = self._before


def forbid_real_models() -> contextlib.AbstractContextManager[None]:
    """Make every request to a provider fail the test. Call it in `conftest.py`, or use `with`."""
    return _Switch("1")


def allow_real_models() -> contextlib.AbstractContextManager[None]:
    """Lift `forbid_real_models`, usually for one `with` block."""
    return _Switch("")
