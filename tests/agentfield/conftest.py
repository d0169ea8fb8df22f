import pytest

from crewai_py.integrations.agentfield import AgentFieldClient, AgentFieldNode
from tests.agentfield.control_plane import control_plane


@pytest.fixture
def plane():
    with control_plane() as plane:
        yield plane


@pytest.fixture
def node(plane):
    return AgentFieldNode("shop", plane.url, timeout=60)


@pytest.fixture
def client(plane):
    return AgentFieldClient(plane.url, timeout=60)
