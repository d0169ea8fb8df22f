"""The journal: every run as a record."""

from typing import TYPE_CHECKING

from crewai_py._lazy import lazy_names

if TYPE_CHECKING:
    from crewai_py.journal.base import Journal
    from crewai_py.journal.decisions import Decision, Pending
    from crewai_py.journal.records import Entry, RunInfo
    from crewai_py.journal.sqlite import SQLiteJournal

__all__ = ["Decision", "Entry", "Journal", "Pending", "RunInfo", "SQLiteJournal"]

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        ".base": "Journal",
        ".decisions": "Decision Pending",
        ".records": "Entry RunInfo",
        ".sqlite": "SQLiteJournal",
    },
)
