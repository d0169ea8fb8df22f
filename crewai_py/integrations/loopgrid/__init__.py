"""Records what runs did as evidence in LoopGrid. See docs/loopgrid.md."""

from crewai_py.integrations.loopgrid.bridge import LoopGridCrewAI
from crewai_py.integrations.loopgrid.core import LoopGridError

__all__ = ["LoopGridCrewAI", "LoopGridError"]
