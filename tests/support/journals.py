"""Fixtures and helpers for tests of recorded runs."""

import pytest

from crewai_py import RunPaused
from crewai_py.journal import SQLiteJournal


@pytest.fixture
def journal(tmp_path):
    with SQLiteJournal(tmp_path / "runs.db") as opened:
        yield opened


def pending_of(kickoff, *arguments, **options):
    """What a kickoff pauses for."""
    with pytest.raises(RunPaused) as paused:
        kickoff(*arguments, **options)
    return paused.value.pending
