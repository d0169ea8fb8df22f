"""What a project has only with pydantic."""

import contextlib
import sqlite3
from datetime import datetime
from pathlib import Path
from typing import Any

import pytest
from crewai import LLM, CrewOutput, TaskOutput
from crewai.flow import Flow, FlowState, persist, start
from crewai.tools import BaseTool, tool

from crewai_py.journal import SQLiteJournal
from crewai_py.testing import ToolCall
from tests.compat.helpers import agent, crew, run, script, task, told
from tests.compat.sampled import Signing
from tests.support.model_server import model_server

pytestmark = pytest.mark.interop


@pytest.fixture
def pydantic():
    return pytest.importorskip("pydantic")


@pytest.fixture
def Lamp(pydantic):
    class Part(pydantic.BaseModel):
        name: str

    class Lamp(pydantic.BaseModel):
        price: int = 1
        parts: list[Part] = pydantic.Field(default_factory=list)

    return Lamp


def test_a_tool_is_a_model_with_validators_and_private_attributes(pydantic, Lamp):
    class Order(BaseTool):
        name: str = "Order"
        description: str = "Order a lamp."
        args_schema: type[pydantic.BaseModel] = Lamp
        shop: str = pydantic.Field(default="main", alias="store")
        client: Any = pydantic.Field(default_factory=object)
        _count: int = pydantic.PrivateAttr(default=0)

        @pydantic.field_validator("shop")
        @classmethod
        def upper(cls, shop):
            return shop.upper()

        def _run(self, price, parts):
            self._count += 1
            return [self.shop, self._count, price, parts[0]["name"]]

    order, call = Order(store="web"), ToolCall("order", {"parts": [{"name": "bulb"}]})
    assert told(run(script(call, "Done."), tools=[order])) == ['["WEB", 1, 1, "bulb"]']
    assert order.run(price="2", parts=[{"name": "cord"}]) == ["WEB", 2, 2, "cord"]
    assert isinstance(order, pydantic.BaseModel)


def test_a_function_may_have_field_defaults_and_models(pydantic, Lamp):
    @tool
    def quote(lamp: Lamp, unit: str = pydantic.Field("EUR", description="A currency.")):
        """Quote a lamp."""
        return f"{lamp['price']} {unit}"

    llm = script(ToolCall("quote", {"lamp": {"price": 3}}), "Done.")
    assert told(run(llm, tools=[quote])) == ["3 EUR"]
    assert llm.requests[0].tools[0].parameters["properties"]["unit"]["description"] == "A currency."


def test_arguments_are_judged_as_pydantic_judges_them(pydantic):
    @tool
    def book(when: datetime, name: str = pydantic.Field(pattern=r"^\w+$")):
        """Book a table."""
        return f"{name} {when.hour}"

    calls = [ToolCall("book", {"when": "2030-01-01T19:00:00", "name": n}) for n in ("Zoë", "a b")]
    llm = script(*calls, "Done.")
    booked, refused = told(run(llm, tools=[book]))
    assert booked == "Zoë 19" and "validation failed" in refused
    assert llm.requests[0].tools[0].parameters["properties"]["when"]["format"] == "date-time"


def test_a_result_can_be_a_models_field(pydantic):
    class State(pydantic.BaseModel):
        result: CrewOutput | None = None

    assert State(result=run(script("Hi."))).model_dump(mode="json")["result"]["raw"] == "Hi."


def test_output_pydantic(Lamp):
    def dearer(output):
        output.pydantic = Lamp(price=output.pydantic.price + 1)
        return True, output

    one = task(agent(script('{"price": 4}')), output_pydantic=Lamp, guardrail=dearer)
    result = crew(one).kickoff()
    assert result.pydantic == one.output.pydantic == Lamp(price=5)
    assert (result["price"], str(result), result.json_dict) == (5, "price=5 parts=[]", None)
    assert result.to_dict() == {"price": 5, "parts": []}


def test_a_direct_call_can_be_held_to_a_model(Lamp):
    with model_server(['{"price": 2}'] * 2) as server:
        llm = LLM(model="x", base_url=server.url, response_format=Lamp)
        assert llm.call("Price?") == Lamp(price=2)
        assert llm.call("Price?", response_model=Lamp) == Lamp(price=2)
    assert "price" in str(server.bodies[0]["response_format"])


def test_a_flows_model_gains_an_id_is_validated_and_persists(Lamp):
    @persist()
    class Shop(Flow[Lamp]):
        @start()
        def names(self):
            return [part.name for part in self.state.parts]

    first = Shop()
    assert first.kickoff({"price": "3", "parts": [{"name": "bulb"}]}) == ["bulb"]
    assert isinstance(first.state, Lamp) and first.state.price == 3
    assert Shop().kickoff({"id": first.state.id}) == ["bulb"]
    assert Shop(initial_state=Lamp(price=9)).state.price == 9
    with pytest.raises(ValueError, match="price"):
        Shop().kickoff({"price": "dear"})


def test_a_state_may_have_none_for_a_default_and_derive_fields(pydantic, Lamp):
    class Order(pydantic.BaseModel, extra="allow"):
        lamp: Lamp = None
        name: str = ""
        slug: str = ""

        @pydantic.model_validator(mode="after")
        def derive(self):
            self.slug = self.name.lower()
            return self

    @persist()
    class Ordering(Flow[Order]):
        @start()
        def begin(self):
            return self.state.lamp, self.state.slug

    assert Ordering().kickoff() == (None, "")
    flow = Ordering()
    assert flow.kickoff({"id": "7", "name": "ADA", "more": 1}) == (None, "ada")
    assert flow.state.more == 1
    assert Ordering().kickoff({"id": "7"}) == (None, "ada")


def test_json_dict_has_the_names_of_fields(pydantic):
    class Stock(pydantic.BaseModel):
        units_left: int = pydantic.Field(alias="unitsLeft")

    result = crew(task(agent(script('{"unitsLeft": 7}')), output_json=Stock)).kickoff()
    assert result.json_dict == result.tasks_output[0].json_dict == {"units_left": 7}


def test_a_strict_state_is_loaded_again_by_persist(pydantic):
    class Due(pydantic.BaseModel, strict=True):
        at: datetime = datetime(2030, 1, 1)

    @persist()
    class Postpone(Flow[Due]):
        @start()
        def later(self):
            self.state.at = self.state.at.replace(day=self.state.at.day + 1)
            return self.state.at.day

    assert [Postpone().kickoff({"id": "one"}) for _ in range(2)] == [2, 3]


def test_a_journal_finds_the_classes_that_it_stored_under_their_earlier_modules(pydantic):
    sample = (Path(__file__).with_name("samples") / "journal-1.sql").read_text()
    assert "crewai_py.compat.flow.state:FlowState" in sample
    with contextlib.closing(sqlite3.connect("journal.db")) as db:
        db.executescript(sample)
    with contextlib.closing(SQLiteJournal("journal.db")) as journal:
        journal.decide("flow", *journal.run("flow").pending, result="Bo")
        signer, state, draft = Signing(journal=journal).kickoff(run_id="flow")
    assert signer == "Bo" and type(state) is FlowState and state.id in sample
    assert type(draft) is TaskOutput and draft.raw == "A draft."


def test_a_tool_has_a_model_of_its_arguments_which_another_may_borrow(pydantic):
    @tool
    def double(number: "int") -> int:
        """Double a number."""
        return 2 * number

    class Logged(BaseTool):
        def _run(self, **keywords):
            return double.run(**keywords)

    assert double.args_schema.model_fields["number"].annotation is int
    logged = Logged(name="log", description="Log.", args_schema=double.args_schema)
    llm = script(ToolCall("log", {"number": "2"}), "Done.")
    assert told(run(llm, tools=[logged])) == ["4"]
    assert llm.requests[0].tools[0].parameters["required"] == ["number"]


def test_a_typed_result_is_shown_as_its_model_or_as_the_tool_words_it(Lamp):
    @tool(result_schema=Lamp)
    async def typed():
        """A lamp."""
        return {"price": "3", "secret": 1}

    class Worded(BaseTool):
        def _run(self) -> Lamp:
            return Lamp()

        def format_output_for_agent(self, raw_result):
            return f"It costs {raw_result.price}."

    tools = [typed, Worded(name="worded", description="A lamp.")]
    result = run(script(ToolCall("typed"), ToolCall("worded"), "Done."), tools=tools)
    assert told(result) == ['{"price":3,"parts":[]}', "It costs 1."]
    assert tools[1].result_schema is Lamp and tools[1].run() == Lamp()


def test_a_states_field_with_an_alias_is_an_input_and_is_saved(pydantic):
    class Account(pydantic.BaseModel):
        total_due: int = pydantic.Field(0, alias="totalDue")

    @persist()
    class Bill(Flow[Account]):
        @start()
        def add(self):
            self.state.total_due += 1
            return self.state.total_due

    given = [{"totalDue": 10}, {}, {"totalDue": "20"}, {"total_due": 30}]
    assert [Bill().kickoff({"id": "ann", **each}) for each in given] == [11, 12, 21, 31]
