"""For testing crews with no model."""

from crewai_py.llm.messages import Reply, ToolCall
from crewai_py.testing.mock import MockLLM

__all__ = ["MockLLM", "Reply", "ToolCall"]
