from dataclasses import dataclass
from decimal import Decimal

import pytest

from crewai_py import Agent, ConfigError, Crew, Limits, ModelError, Task, ToolError, tool
from crewai_py.evals import Case, Judge, called, contains, equals, evaluate, not_called
from crewai_py.testing import MockLLM, ToolCall
from tests.evals.helpers import CASES, atlas, geographer, grade, statuses


def passes(answer, expected, check=None):
    agent = Agent("Clerk", llm=MockLLM([answer]))
    return bool(evaluate(agent, [Case("What is it?", expected)], checks=check))


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (" paris. ", "Paris"),
        ('**"Paris."**', "Paris"),
        ("“Sa\u0303o  Paulo”", "São Paulo"),
        ("1,200.50", 1200.5),
        ("−3", -3),
        ("0", 0),
        ("3.50", Decimal("3.5")),
        ("1,200", "1200"),
        ('```json\n{"a": 1}\n```', {"a": 1}),
        ("```json\r\n[1, 2]\r\n```\r\n", [1, 2]),
        ("False.", False),
        ('{"b": [1.0, "X"], "a": null}', {"a": None, "b": [1, "x"]}),
    ],
)
def test_the_same_answer_in_another_spelling_passes(answer, expected):
    assert passes(answer, expected)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("Not Paris", "Paris"),
        ("C", "C++"),
        ("7", "007"),
        ("007", 7),
        ("v1.1", "v1.10"),
        ("-5", 5),
        (".5", "5"),
        ("1,5", 15),
        ("1", True),
        ("2²", "22"),
        ("[2, 1]", [1, 2]),
        ('{"a": 1, "b": 2}', {"a": 1}),
        ("9007199254740993", 9007199254740992),
    ],
)
def test_another_answer_fails(answer, expected):
    assert not passes(answer, expected)


@dataclass
class Person:
    name: str
    age: float


@pytest.mark.parametrize(
    "expected", [Person("Ann", 41), {"age": "41", "name": "ann"}, '{"name": "Ann", "age": 41}']
)
def test_a_typed_answer_is_compared_field_by_field(expected):
    llm = MockLLM([{"name": "Ann", "age": 41.0}, {"name": "Ann", "age": 14}])
    crew = Crew([Agent("Clerk", llm=llm)], [Task("Who?", output_type=Person)])
    report = evaluate(crew, [Case({}, expected)], repeat=2, concurrency=1)
    assert statuses(report) == ["passed", "failed"]


@pytest.mark.parametrize(
    ("answer", "expected", "is_in"),
    [
        ("It is PARIS, of course.", "Paris", True),
        ("A comparison.", "Paris", False),
        ("首都是北京。", "北京", True),
        ("Ann and Bob", ["Bob", "Ann"], True),
        ("Ann", ["Bob", "Ann"], False),
        ("There are 12.", 12, True),
        *((each, 5, False) for each in ("It is **-5**", "x=-5", "It is .5", "A5", "-$5")),
        *((each, 5, True) for each in ("5kg", "From 3-5", "$5.00", "[4,5]")),
        ("It is 1,200 euros", "1200", True),
        ("I use C++", "C", False),
        ("I can't", "can", False),
        ("I don’t", "don't", True),
        ("__Paris__'s", "Paris", True),
        *(("Anything.", empty, False) for empty in ("", ".", [])),
        *(
            (f"There are {other} left", 12, False)
            for other in ("112", "12.5", "-12", "1,12", "120")
        ),
    ],
)
def test_contains_finds_whole_words_and_numbers(answer, expected, is_in):
    assert passes(answer, expected, contains) is is_in


def test_functions_give_truths_or_numbers_with_or_without_a_reason():
    async def close(output, case):
        return 0.9 if output.raw == case.expected else 0.5, "By its letters."

    checks = [equals, close, lambda output: int(output.raw) > 0, lambda output: True]
    [result] = evaluate(geographer(atlas()), CASES[:1], checks=checks).results
    assert result.scores == {"equals": 1, "close": 0.9, "check": 0, "check 4": 1}
    assert result.feedback["close"] == "By its letters."
    assert result.feedback["check"].startswith("ValueError")
    assert evaluate(geographer(atlas()), CASES, checks={"near": close})
    assert not evaluate(geographer(atlas()), CASES, checks=close, pass_score=0.95)


@pytest.mark.parametrize("value", [None, 7, float("nan"), "yes"])
def test_a_check_that_gives_no_score_stops_the_evaluation(value):
    with pytest.raises(ConfigError, match="Return True, False or 0 to 1"):
        evaluate(geographer(llm := atlas()), CASES, checks=lambda output: value, concurrency=1)
    assert len(llm.requests) == 1


def test_a_judge_sees_the_criteria_and_the_right_answer_and_keeps_its_own_model():
    judge = MockLLM([grade(8), grade(7)])
    options = {"checks": Judge(judge, "One word."), "concurrency": 1, "llm": atlas()}
    report = evaluate(geographer(MockLLM(), "A secret method."), CASES[:2], **options)
    assert (statuses(report), report.scores["judge"].mean) == (["passed", "failed"], 0.75)
    asked = judge.requests[0].text
    assert all(part in asked for part in ("France", "One word.", "right answer: Paris"))
    assert "secret" not in asked
    assert "Spain: judge: Worth 7." in str(report)
    assert report.judge_usage.successful_requests == report.token_usage.successful_requests == 2


def test_a_judges_failure_is_not_the_targets():
    judge = MockLLM([ModelError("Down."), grade(9)])
    report = evaluate(geographer(atlas()), CASES[:2], checks=Judge(judge), concurrency=1)
    assert statuses(report) == ["unfinished", "passed"]
    assert "France: ModelError: Down." in str(report)
    assert "Name the capital of France." in report.html


def test_a_judge_with_no_price_is_refused_before_a_cost_limit_is_spent():
    llm = atlas()
    limits = Limits(cost=1, prices={llm.model: (1, 1)})
    with pytest.raises(ConfigError, match="price"):
        evaluate(geographer(llm), CASES, checks=Judge(MockLLM(model="other")), limits=limits)
    assert not llm.requests


@tool
def refund(amount: int, reason: str = "") -> str:
    """Refund a customer."""
    if amount > 100:
        raise ToolError("Too much.")
    return "Refunded."


@pytest.mark.parametrize(
    ("amounts", "check", "is_met"),
    [
        ([5], called("refund"), True),
        ([5], called(refund, {"amount": 5}), True),
        ([5], called(refund, {"amount": 6}), False),
        ([5, 6], called(refund, times=1), False),
        ([5, 6], called(refund, {"amount": 6}, times=1), True),
        ([500], called(refund), False),
        ([500], not_called(refund), False),
        ([5], not_called("erase"), True),
        ([5], not_called(), False),
        ([], not_called(), True),
    ],
)
def test_checks_of_the_tools(amounts, check, is_met):
    calls = [ToolCall("refund", {"amount": each, "reason": "late"}) for each in amounts]
    agent = Agent("Support", llm=MockLLM([*calls, "Done."]), tools=[refund])
    report = evaluate(agent, [Case("Help.", "done", checks=check)])
    assert (bool(report), len(report.scores)) == (is_met, 2)
    assert is_met or f'It called refund({{"amount": {amounts[0]}' in str(report)


def test_one_question_to_a_judge_is_counted_once(journal):
    judge = Judge(llm := MockLLM([grade(9)]))
    report = evaluate(geographer(atlas()), CASES[:1], checks=[judge, judge], journal=journal)
    assert report.judge_usage.successful_requests == len(llm.requests) == 1


@pytest.mark.parametrize("expected", ['["Lima", "Cusco"]', {"Lima", "Cusco"}])
def test_contains_looks_for_each_item_of_a_set_or_of_a_list_in_a_cell(expected):
    assert passes("Cusco, and then Lima.", expected, contains)
    assert not passes("Only Lima.", expected, contains)


def test_contains_takes_a_citation_as_text():
    assert passes("It is Lima [1].", "[1]", contains)
    assert not passes("It has 1 capital.", "[1]", contains)


def test_a_bare_function_stands_for_its_tool():
    def look_up() -> str:
        """Look it up."""
        return "Lima"

    agent = Agent("Clerk", llm=MockLLM([ToolCall("look_up"), "Lima"]), tools=[look_up])
    report = evaluate(agent, [Case("Peru?")], checks=[called(look_up), not_called(look_up)])
    assert report.results[0].scores == {"called look_up": 1, "not called look_up": 0}


@pytest.mark.parametrize("maker", [called, not_called, Judge])
def test_the_maker_of_a_check_is_refused_before_anything_is_paid_for(maker):
    llm = atlas()
    with pytest.raises(ConfigError, match=rf"Write {maker.__name__}\(\.\.\.\)"):
        evaluate(geographer(llm), CASES, checks=maker)
    assert not llm.requests


@pytest.mark.parametrize("check", [equals, contains])
def test_a_crews_own_test_refuses_a_check_that_needs_an_expected_answer(check):
    with pytest.raises(ConfigError, match="needs an expected answer"):
        geographer(atlas()).test(1, inputs={"land": "Peru"}, checks=check)
