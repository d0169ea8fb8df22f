"""Where a project keeps what CrewAI keeps unasked: memory, flow states and the last kickoff."""

from __future__ import annotations

import os
import sys
import zlib
from pathlib import Path


def storage_path() -> Path:
    """`CREWAI_STORAGE_DIR` is a folder, or the name of one among the user's data."""
    here = Path.cwd()
    # Two projects in folders of one name must not share their memory.
    name = os.environ.get("CREWAI_STORAGE_DIR") or f"{here.name}-{zlib.crc32(bytes(here)):08x}"
    return _user_data() / "crewai_py" / name


def db_storage_path() -> str:
    storage_path().mkdir(0o700, parents=True, exist_ok=True)
    return str(storage_path())


def _user_data() -> Path:
    variable, folder = {
        "win32": ("LOCALAPPDATA", "~/AppData/Local"),
        "darwin": ("XDG_DATA_HOME", "~/Library/Application Support"),
    }.get(sys.platform, ("XDG_DATA_HOME", "~/.local/share"))
    return Path(os.path.expanduser(os.environ.get(variable) or folder))  # noqa: PTH111 - No error.
