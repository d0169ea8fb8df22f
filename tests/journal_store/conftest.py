import contextlib
import gc

import pytest

from crewai_py.journal import SQLiteJournal
from tests.journal_store.helpers import Child
from tests.journal_store.servers import KINDS, Place, on_servers


@pytest.fixture
def sqlite(tmp_path):
    with SQLiteJournal(tmp_path / "runs.db") as journal:
        yield journal


def pytest_generate_tests(metafunc):
    """Slow tests make do with one Postgres driver, unless they name their own kinds."""
    test = metafunc.definition
    names_its_own = any("journal" in mark.args[0] for mark in test.iter_markers("parametrize"))
    if "journal" in metafunc.fixturenames and not names_its_own:
        is_slow = test.get_closest_marker("slow")
        kinds = on_servers("psycopg", "redis") if is_slow else on_servers(*KINDS)
        metafunc.parametrize("journal", ["sqlite", *kinds], indirect=True)


@pytest.fixture
def journal(request):
    """Every kind of journal. Each must survive pickling."""
    if request.param == "sqlite":
        yield request.getfixturevalue("sqlite")
    else:
        with Place(request.param) as place:
            yield place.journal()


# pg8000 leaves its socket to the collector when a connection breaks as it is being opened.
LEAKS = {"pg8000": pytest.mark.filterwarnings("ignore:unclosed <socket:ResourceWarning")}


@pytest.fixture(params=[pytest.param(kind, marks=LEAKS.get(kind, ())) for kind in KINDS])
def place(request):
    with Place(request.param) as place:
        yield place
    if request.param in LEAKS:
        gc.collect()  # Now, and not in a test that has no such excuse.


@pytest.fixture
def spawn():
    """`spawn(function, *args)` calls a module's function in a new process."""
    with contextlib.ExitStack() as children:
        yield lambda *call: children.enter_context(contextlib.closing(Child(*call)))
