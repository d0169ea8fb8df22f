"""What connections and event loops need to know to share the process's limit on open files."""

from __future__ import annotations

import contextvars
import os
import sys

nesting = contextvars.ContextVar("crewai_py.nesting", default=0)
"""How many requests or streams are around this code. Each level has connections of its own."""


def file_limit() -> int:
    """The soft RLIMIT_NOFILE. Windows has no such limit on sockets."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return limit if limit > 0 else sys.maxsize
