import pytest

from crewai_py.journal import SQLiteJournal


@pytest.fixture(params=["modern", "legacy"])
def era(request):
    return request.param


@pytest.fixture
def journal(tmp_path):
    with SQLiteJournal(tmp_path / "runs.db") as opened:
        yield opened
