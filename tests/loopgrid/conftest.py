import pytest

from tests.loopgrid.core import Core
from tests.loopgrid.shop import bridge_to
from tests.support.server import serve


@pytest.fixture
def core():
    core = Core()
    with serve(core) as server:
        core.url, core.requests = server.url, server.requests
        yield core


@pytest.fixture
def bridge(core):
    bridge = bridge_to(core.url)
    yield bridge
    bridge.shutdown()
