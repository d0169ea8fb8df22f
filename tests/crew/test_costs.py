"""A cost is right or unknown, wherever it is shown, and a limit on it always holds."""

import json
import sqlite3

import pytest

from crewai_py import Agent, ConfigError, Crew, LimitExceeded, Limits, ModelError, Task, Usage
from crewai_py.journal import SQLiteJournal
from crewai_py.observe import RunReport
from crewai_py.testing import MockLLM, Reply, ToolCall
from tests.support.crews import crew_of, spied_tools

ONE, FREE = (1e6, 0), (0, 0)
PRICES_AND_COSTS = [
    ({}, None),
    ({"a": ONE}, None),
    ({"b": ONE}, None),
    ({"a": ONE, "b": ONE}, 5.0),
    ({"a": FREE, "b": ONE}, 3.0),
    ({"a": FREE, "b": FREE}, 0.0),
]


def model(name, tokens):
    return MockLLM(lambda _: Reply("ok", usage=Usage(tokens, 0)), model=name)


def two_models(second=None, **limits):
    a, b = Agent("A", llm=model("a", 2)), Agent("B", llm=second or model("b", 3))
    return Crew([a, b], [Task("x", agent=a), Task("y", agent=b)], limits=Limits(**limits))


@pytest.fixture
def journal(tmp_path):
    with SQLiteJournal(tmp_path / "runs.db") as opened:
        yield opened


@pytest.mark.parametrize(("prices", "cost"), PRICES_AND_COSTS)
def test_a_total_is_known_only_if_every_part_is(journal, prices, cost):
    crew = two_models(prices=prices)
    result = crew.kickoff(journal=journal, run_id="r")
    again = crew.kickoff(journal=journal, run_id="r")
    for each in (result, again, journal.run("r"), *journal.runs()):
        assert each.token_usage.cost == cost
    assert (result.usage_by_agent["A"].cost is None) == ("a" not in prices)
    assert bool(result.warnings) == (len(prices) == 1)
    batch = crew.kickoff_for_each([{}, {}])
    assert batch.token_usage.cost == (None if cost is None else 2 * cost)


@pytest.mark.parametrize(("prices", "cost"), PRICES_AND_COSTS)
def test_a_run_stored_without_a_count_of_priced_calls_reads_the_same(tmp_path, prices, cost):
    with SQLiteJournal(tmp_path / "runs.db") as journal:
        two_models(prices=prices).kickoff(journal=journal, run_id="r")
    database = sqlite3.connect(tmp_path / "runs.db")
    with database:
        spent = json.loads(database.execute("SELECT spent FROM runs").fetchone()[0])
        spent.pop("priced_calls", None)
        database.execute("UPDATE runs SET spent = ?", [json.dumps(spent)])
    database.close()
    with SQLiteJournal(tmp_path / "runs.db") as journal:
        assert journal.run("r").token_usage.cost == cost


@pytest.mark.parametrize(
    ("prices", "shown"),
    [
        ({"a": ONE}, "unknown"),
        ({"a": FREE, "b": FREE}, "0.0000"),
        ({"a": FREE, "b": (1, 0)}, "&lt; 0.0001"),
    ],
)
def test_a_report_shows_no_partial_sum(journal, prices, shown):
    result = two_models(prices=prices).kickoff(journal=journal, run_id="r")
    for page in (RunReport(result), RunReport(journal, "r")):
        assert f"cost <b>{shown}</b>" in page.html


def test_a_run_without_a_model_call_costs_nothing():
    assert Usage().cost == 0
    assert (Usage() + Usage(1, cost=2.0)).cost == 2
    assert (Usage(1) + Usage(1, cost=2.0)).cost is None


def test_a_misspelt_price_is_named_once_beside_the_model():
    tools, _ = spied_tools()
    llm = MockLLM([ToolCall("add", {"a": 1, "b": 2}), "3"], model="sonnet")
    [warning] = crew_of(llm, tools, limits=Limits(prices={"sonet": ONE})).kickoff().warnings
    assert "no price for the model 'sonnet', only for 'sonet'" in warning


def test_a_model_that_reports_no_usage_has_no_known_cost():
    class Silent:
        def call(self, messages):
            return "ok"

    result = Agent("A", llm=Silent()).kickoff("Hi.", limits=Limits(prices={"Silent": ONE}))
    assert result.token_usage.cost is None
    assert "reports no usage" in result.warnings[0]


def test_a_plain_model_can_have_the_price_that_a_cost_limit_asks_for():
    class Plain:
        def call(self, messages):
            return "ok"

    llm = Plain()
    crew = Crew([Agent("A", llm=llm)], [Task("One."), Task("Two.")], limits=Limits(cost=1))
    with pytest.raises(ConfigError, match="Give the model price="):
        crew.kickoff()
    llm.price = ONE
    with pytest.raises(LimitExceeded, match="cost"):
        crew.kickoff()


def test_a_cost_limit_stops_the_run_once_a_model_without_a_price_has_answered():
    tools, _ = spied_tools()
    routed = Reply(tool_calls=[ToolCall("add", {"a": 1, "b": 2})], model="large")
    llm = MockLLM(lambda _: routed, model="router", native_tools=True)
    with pytest.raises(LimitExceeded, match="without a price for the model 'large'") as caught:
        crew_of(llm, tools, limits=Limits(cost=1e9, prices={"router": ONE})).kickoff()
    assert (len(llm.requests), caught.value.limit) == (1, "cost")


def test_a_cost_limit_that_is_added_on_a_resume_counts_what_was_spent_before(journal):
    with pytest.raises(ModelError):
        two_models(MockLLM([ModelError("Down.")], model="b")).kickoff(journal=journal, run_id="r")
    with pytest.raises(LimitExceeded, match="having used 2"):
        two_models(cost=2, prices={"a": ONE, "b": (9e6, 0)}).kickoff(journal=journal, run_id="r")
