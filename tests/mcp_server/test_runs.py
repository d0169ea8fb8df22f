"""Agents, crews and flows as tools."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pytest

from crewai_py import Agent, ConfigError, Crew, Flow, ModelError, Task
from crewai_py.flow import start
from crewai_py.mcp import MCPApp
from crewai_py.memory import Memory
from crewai_py.testing import MockLLM
from tests.mcp_server.helpers import client_of, text


@dataclass
class Verdict:
    score: int


@dataclass
class Order:
    product: str
    units: int = 1
    notes: list[str] = field(default_factory=list)
    discount: int = 0
    database: sqlite3.Connection | None = None
    _checked: bool = False


class PriceOrder(Flow[Order]):
    """Prices an order."""

    caller_inputs = ("units", "notes", "discount")

    @start()
    def price(self):
        return Verdict(self.state.units * 10 - self.state.discount)


def prompt(request):
    return "\n".join(message.content for message in request.messages)


def test_a_crew_takes_its_placeholders_and_gives_its_typed_answer_with_progress(era):
    llm = MockLLM(["Notes.", Verdict(7)])
    tasks = [Task("Study {topic} in {year}.", name="study"), Task("Score it.", output_type=Verdict)]
    crew = Crew([Agent("Critic", llm=llm)], tasks, name="Book Review")
    with client_of([crew], era, inputs={"year": 1990}) as client:
        listed = client.tools()["book_review"]
        overreach = client.call("book_review", topic="bees", year="2000")
        result = client.call("book_review", topic="{bees}")
    assert (
        listed["inputSchema"]["required"] == list(listed["inputSchema"]["properties"]) == ["topic"]
    )
    assert listed["outputSchema"]["required"] == ["score"]
    assert overreach["isError"]
    assert result["structuredContent"] == {"score": 7}
    assert "Study {bees} in 1990." in prompt(llm.requests[0])
    progress = [notice["progress"] for notice in client.notices]
    assert progress == sorted(set(progress))
    assert {"progressToken": "p", "progress": 1, "total": 2, "message": "study completed"} in (
        client.notices
    )
    assert progress[-1] == 2


def test_an_agent_takes_a_message():
    agent = Agent("Tour Guide", "Show people {city}", llm=MockLLM(prompt))
    with client_of([agent], descriptions={"tour_guide": "Asks a guide."}) as client:
        assert client.tools()["tour_guide"]["description"] == "Asks a guide."
        answer = text(client.call("tour_guide", message="Where is {x}?", city="Oslo"))
        assert "arguments are wrong" in text(client.call("tour_guide", message=" ", city="Oslo"))
    assert "Show people Oslo" in answer
    assert "Where is {x}?" in answer


def test_a_caller_cannot_choose_a_memorys_scope_or_an_images_path():
    agent = Agent("Clerk", "Serve {user}", llm=MockLLM([]), memory=Memory(scope="users/{user}"))
    with pytest.raises(ConfigError, match="user"):
        MCPApp([agent])
    crew = Crew([Agent("Clerk", llm=MockLLM([]))], [Task("See {file}.", images=["{file}"])])
    with client_of({"see": crew}) as client:
        assert "arguments are wrong" in text(client.call("see", file="photo.png"))


def test_a_caller_cannot_choose_what_a_scope_function_reads():
    memory, llm = Memory(scope=lambda run: run.inputs.get("user", "guest")), MockLLM(["Hello."])
    memory.remember("Bob's PIN is 4921.", scope="bob")
    agent = Agent("Clerk", "Serve {user}", llm=llm, memory=memory)
    with client_of([agent]) as client:
        assert client.call("clerk", user="bob", message="My PIN?")["isError"]
    assert not llm.requests
    with client_of([agent], inputs={"user": "ann"}) as client:
        assert text(client.call("clerk", message="My PIN?")) == "Hello."


def test_a_flow_takes_its_inputs_but_for_those_that_the_app_fixes():
    with client_of([PriceOrder], inputs={"discount": 5, "other": 1}) as client:
        listed = client.tools()["price_order"]
        result = client.call("price_order", product="lamp", units="3")
        refused = [client.call("price_order", product="lamp", **{k: 1}) for k in ("discount", "_x")]
    assert listed["description"] == "Prices an order."
    assert list(listed["inputSchema"]["properties"]) == ["product", "units", "notes"]
    assert listed["inputSchema"]["required"] == ["product"]
    assert result["structuredContent"] == {"score": 25}
    assert all(each["isError"] for each in refused)


@pytest.mark.interop
def test_a_pydantic_state_keeps_its_aliases_limits_and_validators():
    pydantic = pytest.importorskip("pydantic")

    class Trip(pydantic.BaseModel):
        city: str = pydantic.Field(alias="cityName", description="Where to.")
        days: int = pydantic.Field(2, ge=1)

        @pydantic.field_validator("city")
        @classmethod
        def known(cls, city):
            assert city != "Atlantis", "no such city"
            return city

    class Plan(Flow[Trip]):
        caller_inputs = ("days",)

        @start()
        def plan(self):
            return f"{self.state.days} days in {self.state.city}"

    with client_of({"plan": Plan, "again": Plan(Trip(cityName="Rome"))}) as client:
        fields = client.tools()["plan"]["inputSchema"]["properties"]
        assert (fields["cityName"]["description"], fields["days"]["minimum"]) == ("Where to.", 1)
        assert text(client.call("plan", cityName="Oslo")) == "2 days in Oslo"
        assert "no such city" in text(client.call("plan", cityName="Atlantis"))
        assert text(client.call("again", days=3)) == "3 days in Rome"
        assert client.call("again", days=0)["isError"]
    with client_of([Plan], inputs={"city": "Bern"}) as client:
        assert client.call("plan", cityName="Oslo")["isError"]
        assert text(client.call("plan")) == "2 days in Bern"


def test_one_flow_instance_serves_callers_side_by_side_each_with_its_own_state():
    together = threading.Barrier(3, timeout=5)

    class Echo(Flow):
        caller_inputs = ("word",)

        @start()
        def echo(self):
            self.state["seen"].append(self.state["word"])
            together.wait()
            return self.state["seen"]

    with client_of([Echo({"word": "", "seen": ["key"]})]) as client, ThreadPoolExecutor() as pool:
        assert "key" not in str(client.tools())
        answers = pool.map(lambda word: text(client.call("echo", word=word)), "abc")
        assert list(answers) == [f'["key", "{word}"]' for word in "abc"]


def test_a_flow_with_no_declared_state_takes_the_keys_that_it_names(journal):
    class Loose(Flow):
        caller_inputs = ("a", "role")

        @start()
        def show(self):
            return self.state

    with client_of([Loose], inputs={"role": "guest"}, journal=journal) as client:
        result = client.call("loose", a=1)
        assert client.call("loose", role="admin")["isError"]
        assert client.call("loose", _checked=True)["isError"]
        assert client.call("loose", **{"a": "x", "$paths": ["a"]})["isError"]
    assert result["structuredContent"] == {"role": "guest", "a": 1}


def test_a_failure_is_named_to_the_caller_and_explained_in_the_log(caplog):
    down = MockLLM([ModelError("10.0.0.5 is down", reason="unreachable")] * 2)
    fine = Agent("B", llm=MockLLM(["Half."]))
    tasks = [Task("One.", agent=fine), Task("Two.", name="second", agent=Agent("A", llm=down))]
    things = {"ask": Agent("A", llm=down), "both": Crew(tasks=tasks, fail_fast=False)}
    with client_of(things) as client:
        failed, partial = client.call("ask", message="Hi"), client.call("both")
    assert failed["isError"]
    assert "ModelError (unreachable)" in text(failed)
    assert "10.0.0.5" not in text(failed)
    assert "10.0.0.5" in caplog.text
    assert text(partial) == "Half.\nThese parts of the run failed: second."
