import contextlib

import pytest

from crewai_py.journal import SQLiteJournal
from tests.journal_store.helpers import Child


@pytest.fixture
def sqlite(tmp_path):
    with SQLiteJournal(tmp_path / "runs.db") as journal:
        yield journal


@pytest.fixture(params=["sqlite"])
def journal(request):
    """Every kind of journal. To add one, name its fixture here; it must survive pickling."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def spawn():
    """`spawn(function, *args)` calls a module's function in a new process."""
    with contextlib.ExitStack() as children:
        yield lambda *call: children.enter_context(contextlib.closing(Child(*call)))
