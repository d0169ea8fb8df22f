import pytest

from tests.mcp_client.scripted import Children
from tests.support.server import eventually


@pytest.fixture
def children(tmp_path):
    """Whatever a test does, no process may be left."""
    children = Children(tmp_path)
    yield children
    assert eventually(lambda: not children.alive(), 1)
