import contextlib

import pytest

from crewai_py.journal import SQLiteJournal
from tests.journal_store.helpers import Child
from tests.journal_store.servers import KINDS, Place


@pytest.fixture
def sqlite(tmp_path):
    with SQLiteJournal(tmp_path / "runs.db") as journal:
        yield journal


@pytest.fixture(params=["sqlite", *(pytest.param(k, marks=pytest.mark.interop) for k in KINDS)])
def journal(request):
    """Every kind of journal. Each must survive pickling."""
    if request.param == "sqlite":
        yield request.getfixturevalue("sqlite")
    else:
        with Place(request.param) as place:
            yield place.journal()


@pytest.fixture(params=KINDS)
def place(request):
    with Place(request.param) as place:
        yield place


@pytest.fixture
def spawn():
    """`spawn(function, *args)` calls a module's function in a new process."""
    with contextlib.ExitStack() as children:
        yield lambda *call: children.enter_context(contextlib.closing(Child(*call)))
