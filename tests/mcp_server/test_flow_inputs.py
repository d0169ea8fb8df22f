"""A served flow's caller sets its inputs and no working field, whatever the state or protocol."""

from dataclasses import dataclass, field
from typing import TypedDict

import pytest

from crewai_py import ConfigError, Flow
from crewai_py.a2a import A2AApp
from crewai_py.flow import start
from crewai_py.journal import SQLiteJournal
from crewai_py.mcp import MCPApp
from crewai_py.server import create_app
from tests.a2a.helpers import rpc, saying
from tests.mcp_server.helpers import client_of, text
from tests.server.support import TOKENS, Client

INVALID_PARAMS = -32602


@dataclass
class Loan:
    sum: int
    vetted: bool = False
    notes: list[str] = field(default_factory=list)


class LoanKeys(TypedDict):
    sum: int
    vetted: bool


def lending(state, names=None):
    class Lend(Flow):
        initial_state, caller_inputs = state, names

        @start()
        def lend(self):
            values = self.state if isinstance(self.state, dict) else vars(self.state)
            return f"{'Lent' if values.get('vetted') else 'Held'} {values.get('sum')}."

    return Lend


def assert_takes_only_the_sum(flow):
    with client_of([flow]) as client:
        schema = client.tools()["lend"]["inputSchema"]
        assert (list(schema["properties"]), schema["additionalProperties"]) == (["sum"], False)
        assert text(client.call("lend", sum=500)) == "Held 500."
        for name in ("vetted", "isVetted", "id", "other"):
            assert "was not run" in text(client.call("lend", sum=500, **{name: True}))


@pytest.mark.parametrize(
    ("state", "names"),
    [
        (Loan, None),
        (Loan(0), ["sum"]),
        (LoanKeys, ["sum"]),
        (dict, "sum"),
        ({"sum": 0, "vetted": False}, ["sum"]),
        ({"vetted": False}, ["sum"]),
    ],
)
def test_a_working_field_is_neither_shown_nor_taken(state, names):
    assert_takes_only_the_sum(lending(state, names))


@pytest.mark.interop
def test_nor_is_one_of_a_pydantic_or_a_compat_state():
    pydantic = pytest.importorskip("pydantic")
    from crewai_py.compat.flow.state import FlowState

    class Model(pydantic.BaseModel, extra="allow", populate_by_name=True):
        sum: int
        vetted: bool = pydantic.Field(False, alias="isVetted")

    class Ported(FlowState):
        sum: int = 0
        vetted: bool = False

    assert_takes_only_the_sum(lending(Model))
    assert_takes_only_the_sum(lending(Ported, ["sum"]))
    with client_of([lending(Model, ["vetted"])]) as client:
        assert text(client.call("lend", sum=1, isVetted=True)) == "Lent 1."


@pytest.mark.parametrize("state", [Loan(7), LoanKeys, dict, {"sum": 7}])
def test_a_state_that_needs_nothing_takes_nothing(state):
    with client_of([lending(state)]) as client:
        assert client.tools()["lend"]["inputSchema"]["properties"] == {}
        assert client.call("lend", sum=500)["isError"]


def test_a_name_that_cannot_be_an_input_stops_the_start():
    with pytest.raises(ConfigError, match=r"caller_inputs names 'note'.*'notes'"):
        MCPApp([lending(Loan, ["note"])])
    with pytest.raises(ConfigError, match="private"):
        MCPApp([lending(dict, ["_vetted"])])


def test_over_http_and_a2a_too(tmp_path):
    inputs = {"sum": 500, "vetted": True}
    with SQLiteJournal(tmp_path / "runs.db") as journal:
        with create_app(journal, TOKENS, {"lend": lending(Loan)}).serving() as url:
            answer = Client(url).post("crews/lend/kickoff", {"inputs": inputs})
            assert (answer.status, "vetted" in answer.json["error"]) == (400, True)
        with A2AApp(lending(Loan), journal=journal).serving() as url:
            assert rpc(url, "SendMessage", saying({"data": inputs})) == INVALID_PARAMS
        assert journal.runs() == []


def test_a_text_that_a_flow_may_have_wanted_is_refused_and_not_dropped():
    with A2AApp(lending({"topic": ""})).serving() as url:
        assert rpc(url, "SendMessage", saying("Bees.")) == INVALID_PARAMS
    with A2AApp(lending({"topic": ""}, ())).serving() as url:
        assert "Held" in str(rpc(url, "SendMessage", saying("Go."))["task"]["artifacts"])
