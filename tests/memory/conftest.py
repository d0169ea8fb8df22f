import pytest

from crewai_py.memory import FileStore, InMemoryStore, SQLiteStore
from tests.memory.servers import SERVERS, new_place, open_store

ON_SERVERS = [pytest.param(server, marks=pytest.mark.interop) for server in SERVERS]


@pytest.fixture(params=[InMemoryStore, FileStore, SQLiteStore, *ON_SERVERS])
def store(request, tmp_path):
    if request.param in SERVERS:
        return open_store(new_place(request.param))
    return InMemoryStore() if request.param is InMemoryStore else request.param(tmp_path / "m")


@pytest.fixture(params=[FileStore, SQLiteStore])
def kind(request):
    """A class of store that has a file."""
    return request.param
