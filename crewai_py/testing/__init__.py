"""For testing crews with no model."""

from crewai_py.llm.messages import Reply, ToolCall
from crewai_py.testing.mock import MockLLM
from crewai_py.testing.recordings import record, replay
from crewai_py.testing.switch import allow_real_models, forbid_real_models

__all__ = [
    "MockLLM",
    "Reply",
    "ToolCall",
    "allow_real_models",
    "forbid_real_models",
    "record",
    "replay",
]
