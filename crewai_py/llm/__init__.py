"""Models: what an agent thinks with."""

from typing import TYPE_CHECKING

from crewai_py._lazy import lazy_names

if TYPE_CHECKING:
    from crewai_py.llm.anthropic import Anthropic
    from crewai_py.llm.base import BaseLLM
    from crewai_py.llm.defaults import default_llm
    from crewai_py.llm.hits import SearchHit
    from crewai_py.llm.images import Image
    from crewai_py.llm.messages import Delta, Message, Reply, Request, ToolCall, ToolSpec
    from crewai_py.llm.ollama import Ollama
    from crewai_py.llm.openai import XAI, OpenAI
    from crewai_py.llm.provider import LLM

__all__ = [
    "LLM",
    "XAI",
    "Anthropic",
    "BaseLLM",
    "Delta",
    "Image",
    "Message",
    "Ollama",
    "OpenAI",
    "Reply",
    "Request",
    "SearchHit",
    "ToolCall",
    "ToolSpec",
    "default_llm",
]

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        ".anthropic": "Anthropic",
        ".base": "BaseLLM",
        ".defaults": "default_llm",
        ".hits": "SearchHit",
        ".images": "Image",
        ".messages": "Delta Message Reply Request ToolCall ToolSpec",
        ".ollama": "Ollama",
        ".openai": "OpenAI XAI",
        ".provider": "LLM",
    },
)
