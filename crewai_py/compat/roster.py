"""From the names in the core's events and hooks back to the project's own objects."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from crewai_py.compat.outputs import TaskOutput


@dataclass
class Roster:
    """Those of one kickoff."""

    crew: Any = None
    agents: list[Any] = field(default_factory=list)
    tasks: dict[str, Any] = field(default_factory=dict)
    """By the name that each has in the run."""
    tools: dict[str, Any] = field(default_factory=dict)
    outputs: dict[str, TaskOutput] = field(default_factory=dict)
    """By the task's name, as each is accepted."""

    def agent(self, role: str, task: str) -> Any:
        """`role` has the inputs filled in. None for a manager that the run has made."""
        candidates = [getattr(self.tasks.get(task), "agent", None), *self.agents]
        return next((each for each in candidates if each and _fills_to(each.role, role)), None)


def _fills_to(template: str, text: str) -> bool:
    parts = re.split(r"\{[\w-]+\}", template.strip())
    return bool(re.fullmatch(".*".join(map(re.escape, parts)), text, re.DOTALL))
