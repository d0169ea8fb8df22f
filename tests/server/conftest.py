import contextlib

import pytest

from crewai_py.server import create_app
from tests.server.support import (
    REVIEWERS,
    TOKENS,
    Client,
    echo,
    journal_at,
    new_place,
    under_uvicorn,
)


def pytest_generate_tests(metafunc):
    """A test that takes `serve` also runs under uvicorn, or else on the other journals."""
    if "setup" in metafunc.fixturenames:
        others = getattr(metafunc.module, "ALSO", ["uvicorn"])
        marked = [pytest.param(each, marks=pytest.mark.interop) for each in others]
        metafunc.parametrize("setup", ["ours", *marked])


@pytest.fixture
def journal(setup, tmp_path):
    with journal_at(new_place(setup, tmp_path)) as journal:
        yield journal


@pytest.fixture
def serving(setup, journal):
    """Each block is one worker's life."""

    @contextlib.contextmanager
    def worker(**options):
        usual = {"tokens": TOKENS, "llm": echo(), "shutdown_timeout": 0, "journal": journal}
        usual |= {"reviewers": REVIEWERS, "defined_crews": True}
        app = create_app(**usual | options)
        with under_uvicorn(app) if setup == "uvicorn" else app.serving() as url:
            yield Client(url)

    return worker


@pytest.fixture
def serve(serving, caplog):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(serving(**options))
    records = [*caplog.get_records("call"), *caplog.records]
    assert [r.getMessage() for r in records if r.exc_info and r.name == "crewai_py.server"] == []
