import pytest

from crewai_py.memory import FileStore, InMemoryStore, SQLiteStore


@pytest.fixture(params=[InMemoryStore, FileStore, SQLiteStore])
def store(request, tmp_path):
    return InMemoryStore() if request.param is InMemoryStore else request.param(tmp_path / "m")


@pytest.fixture(params=[FileStore, SQLiteStore])
def kind(request):
    """A class of store that has a file."""
    return request.param
