"""Memory: what agents keep across tasks and runs."""

from typing import TYPE_CHECKING

from crewai_py._lazy import lazy_names

if TYPE_CHECKING:
    from crewai_py.memory.base import Memory
    from crewai_py.memory.entry import MemoryEntry
    from crewai_py.memory.in_memory import InMemoryStore
    from crewai_py.memory.store import MemoryStore, StoreError

__all__ = ["InMemoryStore", "Memory", "MemoryEntry", "MemoryStore", "StoreError"]

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        ".base": "Memory",
        ".entry": "MemoryEntry",
        ".in_memory": "InMemoryStore",
        ".store": "MemoryStore StoreError",
    },
)
