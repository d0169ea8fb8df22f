"""Runs projects that were written for CrewAI. Call `install()` before they import it."""

from crewai_py.compat.importer import install

__all__ = ["install"]
