"""Which of the steps that a small model lists are run, and when."""

import json
import random

import pytest

from crewai_py import Agent, ToolError, tool
from crewai_py.journal import SQLiteJournal
from crewai_py.llm import Reply
from crewai_py.testing import MockLLM
from tests.support.json_replies import JSON, call, choices, ending, plan, step

YES, NO = json.dumps({"appropriate": True}), json.dumps({"appropriate": False})


def stock(product: str, branch: str = "main") -> int:
    """Units of a product in stock."""
    return 412


def price(product: str) -> int:
    """The price of a product."""
    return 37


def supplier(product: str) -> str:
    """The company that supplies a product."""
    return "Brennholt"


def phone(company: str) -> str:
    """A company's phone number."""
    return "555 0101"


def sell(product: str, units: int) -> str:
    """Sell a product."""
    return "Sold."


def cancel_order(order: str) -> str:
    """Cancel an order for good."""
    return "Cancelled."


def convert_currency(amount: float, code: str) -> float:
    """Convert money at today's rate."""
    return 1.5


TOOLS = [stock, price, supplier, phone, sell, cancel_order, convert_currency]


def run(task, *script, tools=TOOLS):
    """The calls that ran, and the model, which must have been asked for its whole script."""
    llm = MockLLM(list(script))
    result = Agent("Clerk", llm=llm, tools=tools, **JSON).kickoff(task)
    assert len(llm.requests) == len(script)
    return [(each.tool, *each.arguments.values()) for each in result.tool_traces], llm


def test_one_turn_makes_several_calls():
    steps = [step("stock", product="lamp"), step("stock", product="desk")]
    steps.append(step("price", product="chair"))
    ran, _ = run("Stock of lamps and desks? Price of a chair?", plan(*steps), ending("Many."))
    assert ran == [("stock", "lamp"), ("stock", "desk"), ("price", "chair")]


@pytest.mark.parametrize("stand_in", ["?", "Acme Ltd", "lamp"])
def test_a_step_that_may_need_a_result_is_written_again_once_that_is_known(stand_in):
    first = plan(step("supplier", product="lamp"), step("phone", "ring them", company=stand_in))
    task = "How do I reach the supplier of lamps?"
    ran, llm = run(task, first, call("phone", company="Brennholt"), ending("555 0101"))
    assert ran == [("supplier", "lamp"), ("phone", "Brennholt")]
    assert "Next step: ring them." in llm.requests[1].text
    assert '"stock"' not in json.dumps(llm.requests[1].output_schema)


def test_an_effect_waits_for_what_another_tool_finds():
    first = plan(step("stock", product="lamp"), step("sell", product="desk", units=2))
    ran, _ = run("If no lamp is in stock, sell 2 desks.", first, ending("We have 412.", "give_up"))
    assert ran == [("stock", "lamp")]


def test_a_call_is_made_again_after_an_effect():
    count, sale = step("stock", product="lamp"), step("sell", product="lamp", units=5)
    later = [call("sell", product="lamp", units=5), call("stock", product="lamp")]
    task = "Count the lamps in stock, sell 5, and count again."
    ran, _ = run(task, plan(count, sale, count), *later, ending("407"))
    assert [name for name, *_ in ran] == ["stock", "sell", "stock"]


def test_an_effect_is_not_made_again_unasked():
    sale = {"product": "lamp", "units": 5}
    first = plan(step("sell", **sale), step("cancel_order", order="B-7"))
    later = [call("cancel_order", order="B-7"), call("sell", **sale)]
    ran, _ = run("Sell 5 lamps and cancel order B-7.", first, *later, ending("Done."))
    assert ran == [("sell", "lamp", 5), ("cancel_order", "B-7")]


def test_steps_that_are_one_call_run_as_one():
    steps = [
        step("stock", "find the stock", product="lamp"),
        step("stock", "filter by branch", product="lamp", branch="Leeds"),
        step("stock", "find the stock", product="desk", branch="?"),
        step("stock", "compare the two", product="Leeds"),
    ]
    ran, _ = run("Stock of lamps in Leeds, against desks?", plan(*steps), ending("Equal."))
    assert ran == [("stock", "lamp", "Leeds"), ("stock", "desk")]


def test_a_list_that_was_cut_off_gives_its_whole_steps():
    text = plan(step("stock", product="lamp"), step("stock", product="desk"))
    cut = Reply(text[: text.index("desk") + 2], finish_reason="length")
    assert run("Stock of lamps and desks?", cut, ending("412"))[0] == [("stock", "lamp")]


@pytest.mark.parametrize(
    "proposal",
    [
        step("convert_currency", "find the tallest tree", amount=1e15, code="XXX"),
        step("convert_currency", "convert money", amount="?", code="?"),
    ],
)
def test_a_call_with_nothing_for_it_does_not_run(proposal):
    ran, llm = run("Which tree is tallest?", plan(proposal), ending("A redwood."))
    assert (ran, choices(llm.requests[1])) == ([], ["answer"])
    assert llm.requests[1].text.endswith("or say that you cannot.")


@pytest.mark.parametrize("verdict", [YES, NO])
def test_the_model_is_asked_about_a_doubtful_call_and_its_history_keeps_nothing_of_that(verdict):
    proposal = plan(step("convert_currency", "convert the money", amount=100, code="GBP"))
    ran, llm = run("What is my pocket worth abroad?", proposal, verdict, ending("Little."))
    assert ran == [("convert_currency", 100, "GBP")] * (verdict == YES)
    first, check, last = llm.requests
    assert check.messages[:-2] == first.messages
    assert len(last.messages) == len(first.messages)
    assert "make sense" in check.text
    assert "make sense" not in last.text


@pytest.mark.parametrize(
    ("task", "proposal"),
    [
        ("What is a lamp these days?", step("price", "find its price", product="lamp")),
        ("Get rid of five lamps.", step("sell", "sell them", product="lamps", units=5)),
        ("Get rid of a lamp.", step("sell", "sell it", product="lamp", units=1)),
        ("1,200.50 in US dollars?", step("convert_currency", "convert", amount=1200.5, code="USD")),
        ("请问台灯还有多少库存", step("stock", product="lamp")),
        ('Is a product named "?" in stock?', step("stock", product="?")),
    ],
)
def test_a_call_that_the_task_supports_costs_no_question(task, proposal):
    assert len(run(task, plan(proposal), ending("Yes."))[0]) == 1


def test_a_later_effect_that_the_task_does_not_ask_for_is_questioned():
    def order_status(order: str) -> str:
        """Look up an order."""
        return "On its way."

    first = plan(step("order_status", order="B-7"), step("cancel_order", order="B-7"))
    script = [first, call("cancel_order", order="B-7"), NO, ending("On its way.")]
    ran, _ = run("Where is order B-7?", *script, tools=[order_status, cancel_order])
    assert ran == [("order_status", "B-7")]


def test_a_lookup_that_the_task_names_is_suggested_and_an_effect_never_is():
    first = plan(step("price", product="lamp"))
    task = "What is the price of a lamp, and is one in stock? Did we cancel the order?"
    ran, llm = run(task, first, call("stock", product="lamp"), ending("37, and 412."))
    assert ran == [("price", "lamp"), ("stock", "lamp")]
    assert choices(llm.requests[0]) == ["steps"]
    assert llm.requests[1].text.endswith("call stock for the rest of the task.")
    assert choices(llm.requests[2]) == ["next_call", "answer"]


def test_it_can_still_decline_a_lookup_that_the_task_names():
    assert run("What does the word stock mean?", plan(), ending("Goods."))[0] == []


def test_after_nothing_but_errors_it_is_not_offered_an_answer_to_make_up():
    @tool
    def gate(flight: str) -> str:
        """The gate of a flight."""
        raise ToolError("No such flight.")

    again = call("gate", "corrected_call", flight="LH1")
    script = [plan(step("gate", flight="LH1")), again, again, ending("Not found.", "give_up")]
    ran, llm = run("Which gate has LH1?", *script, tools=[gate])
    assert (len(ran), choices(llm.requests[-1])) == (2, ["give_up"])


def test_a_run_that_stopped_before_the_question_is_answered_resumes_there(tmp_path):
    def kickoff(*script):
        llm = MockLLM(list(script))
        agent = Agent("Clerk", llm=llm, tools=TOOLS, **JSON)
        return agent.kickoff("What is my pocket worth abroad?", journal=journal, run_id="r"), llm

    journal = SQLiteJournal(tmp_path / "runs.db")
    proposal = plan(step("convert_currency", "convert the money", amount=100, code="GBP"))
    with pytest.raises(AssertionError):
        kickoff(proposal)
    result, llm = kickoff(YES, ending("1.5"))
    assert [each.tool for each in result.tool_traces] == ["convert_currency"]
    assert len(llm.requests) == 2


@pytest.mark.parametrize("seed", range(30))
def test_no_list_of_steps_repeats_an_effect_in_one_turn_or_runs_an_unknown(seed):
    rng = random.Random(seed)
    pool = [step("sell", product=x, units=n) for x in ("lamp", "?", "") for n in (5, "?", None)]
    pool += [step("stock", product="lamp"), step("nothing"), {"step": "answer"}, {"name": 3}, []]
    text = json.dumps({"steps": rng.choices(pool, k=rng.randint(0, 8))})
    reply = Reply(text[: rng.choice([None, rng.randint(1, len(text))])], finish_reason="length")
    replies = iter([reply])
    llm = MockLLM(lambda request: next(replies, ending("Done.")))
    result = Agent("Clerk", llm=llm, tools=TOOLS, **JSON).kickoff("Sell 5 lamps from stock.")
    sales = [each.arguments for each in result.tool_traces if each.tool == "sell"]
    assert result.raw == "Done."
    assert not any("?" in each.values() or sales.count(each) > 1 for each in sales)


def test_an_effect_never_runs_in_place_of_a_doubtful_step_before_it():
    steps = [step("convert_currency", amount=3, code="GBP"), step("cancel_order", order="B-7")]
    assert run("Cash it up, then cancel order B-7.", plan(*steps), NO, ending("No."))[0] == []


def test_each_of_several_effects_runs_whatever_its_words():
    steps = [step("sell", "sell it", product="lamp", units=2)]
    steps.append(step("sell", "sell the total", product="desk", units=3))
    assert len(run("Sell 2 lamps and 3 desks.", plan(*steps), ending("Sold."))[0]) == 2


@pytest.mark.parametrize("verdict", ["No, it does not.", "", '{"appropriate": "maybe"}'])
def test_only_a_yes_lets_a_doubtful_call_run(verdict):
    proposal = plan(step("convert_currency", "convert the money", amount=100, code="GBP"))
    assert run("What is my pocket worth abroad?", proposal, verdict, ending("Little."))[0] == []


@pytest.mark.parametrize("told", ["A helper that ends an order.", "The one that cancels orders."])
def test_an_effect_is_not_taken_for_a_lookup_by_its_first_word(told):
    tools = [price, tool(cancel_order, description=told)]
    first = plan(step("price", product="lamp"))
    _, llm = run("The price of my cancelled order, a lamp?", first, ending("37"), tools=tools)
    assert choices(llm.requests[1]) == ["next_call", "answer"]
