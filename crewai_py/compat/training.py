"""CrewAI's training files. Their names end in `.pkl`; ours are JSON, and stand beside them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from crewai_py.compat.notices import warn_once

DEFAULT_FILE = "trained_agents_data.pkl"
_EMPTY_PICKLE = 8  # Bytes. Older CrewAI left an empty one in every project.


def json_file(filename: str | os.PathLike[str]) -> Path:
    path = Path(filename)
    return (
        path if path.suffix == ".json" else path.with_name(f"{path.name.removesuffix('.pkl')}.json")
    )


def training_of(crew: Any) -> str | os.PathLike[str] | None:
    """The file whose advice this crew's agents follow, if there is one."""
    named = crew.trained_agents_file or os.environ.get("CREWAI_TRAINED_AGENTS_FILE") or DEFAULT_FILE
    if crew.training or json_file(named).is_file():
        return crew.training or json_file(named)
    if Path(named).is_file() and Path(named).stat().st_size > _EMPTY_PICKLE:
        warn_once(f"{named} is a pickle, which is not safe to load. Call crew.train() again.")
    return None
