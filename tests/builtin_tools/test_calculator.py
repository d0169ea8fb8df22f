import random
from fractions import Fraction

import pytest

from crewai_py import ToolError
from crewai_py.tools import CalculatorTool
from tests.builtin_tools.helpers import crew_calling, refusal, traces

calculate = CalculatorTool()

SUMS = """
    0.1+0.2 → 0.3 | 8/2 → 4 | 2+3*4 → 14 | 10-4-3 → 3 | --+-2 → -2 | 1/3 → 0.333333333333333
    1/3*3 → 1 | 2^100 → 1267650600228229401496703205376 | 2**3**2 → 512 | -2^2 → -4 | 2^-2 → 0.25
    1e3 → 1000 | 1.5E-3 → 0.0015 | .5+5. → 5.5 | 007 → 7 | 7//2 → 3 | 1e-30 → 1e-30 | 0*-1.0 → 0
    10 % 3 → 1 | 10%3 → 1 | 10 % -3 → -2 | 10 mod 3 → 1 | 15% of 200 → 30 | 200 * 15% - 5 → 25
    80*(1+5%) → 84 | 200 + 200 * 10% → 220 | 200 + 10% of 200 → 220
    1,234,567.5 × 2 → 2469135 | $1,200 ÷ 4 = → 300 | 3 x 4 − 2 → 10 | 3x4 → 12
    round(1,234.567, 2) → 1234.57 | sqrt(1,000,000) → 1000 | max(100, 200) → 200 | min(3,2,9) → 2
    round(2.5) → 3 | round(-2.675, 2) → -2.68 | round(1250, -2) → 1300 | floor(-1.5) → -2
    sqrt(2) → 1.4142135623731 | sqrt(10^40) → 100000000000000000000 | math.sqrt(0.25) → 0.5
    log(1000, 10) → 3 | ln(e) → 1 | exp(0) → 1 | 2*π → 6.28318530717959 | sin(radians(30)) → 0.5
    floor(log(1000, 10)) → 3 | ceil(sqrt(2)^2) → 2 | round(sin(radians(30))) → 1
    factorial(20) → 2432902008176640000 | pow(2, 10) → 1024 | 8^(1/3) → 2 | ABS(-3) → 3
    10^20/3 → 33333333333333333333.333333 | round(1000*(1+0.05/365)^(365*30), 2) → 4481.23
    12345678901234567890 * 98765432109876543210 → 1219326311370217952237463801111263526900
"""


@pytest.mark.parametrize("case", SUMS.strip().replace("\n", "|").split("|"))
def test_it_works_out_sums_as_models_write_them(case):
    expression, answer = case.split("→")
    assert calculate(expression) == answer.strip()


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        *[(each, "divides by zero") for each in ("1/0", "1%0", "0^-1", "1//(2-2)")],
        *[
            (each, "too large")
            for each in ("9^9^9^9", "1e999999999", "factorial(10^9)", "9" * 5000)
        ],
        *[(each, "too large") for each in ("pi*1e308", "round(1, 10^9)", "10^3000*10^3000")],
        *[(each, "not defined") for each in ("sqrt(-4)", "ln(0)", "(-8)^0.3", "factorial(1.5)")],
        *[(each, "nested") for each in ("(" * 999, "-" * 999 + "1", "2^" * 999, "abs(" * 999)],
        *[(each, "ambiguous") for each in ("max(100,200)", "log(8,192)", "200 + 10%")],
        *[(each, "found ','") for each in ("3,5 + 1", "0,125", "1,2345")],
        ("", "found the end"),
        ("(1+2", "Expected ')'"),
        ("0x10", "Expected an operator"),
        ("2 3", "Expected an operator"),
        ("1.234.567", "Expected an operator"),
        ("open('notes')", "found 'open'"),
        ("sqrt(1, 2)", "cannot take 2"),
        ("1+" * 6000, "over 10,000 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_what_it_cannot_work_out_is_refused_with_the_cause(expression, cause):
    assert cause in refusal(calculate, expression)


def random_sum(rng, depth):
    """An expression with only the brackets that it needs, its value, and how tightly it binds."""
    if not depth or rng.random() < 0.2:
        cents = rng.randrange(1, 10**8)
        return f"{cents // 100:{rng.choice(['', ','])}}.{cents % 100:02}", Fraction(cents, 100), 3
    (left, a, left_rank), (right, b, right_rank) = (random_sum(rng, depth - 1) for _ in "ab")
    symbol, value, rank = rng.choice(
        [("+", a + b, 1), ("-", a - b, 1), ("×", a * b, 2), ("/", a / b, 2)]
    )
    left = f"({left})" if left_rank < rank else left
    right = f"({right})" if right_rank <= rank else right
    return left + rng.choice(["", " "]).join(["", symbol, ""]) + right, value, rank


def test_random_sums_agree_with_fractions():
    rng = random.Random(1)
    for _ in range(300):
        text, value, _ = random_sum(rng, 4)
        assert abs(Fraction(calculate(text)) - value) <= abs(value) / 10**14, text
        assert calculate(f"{text} - {value.numerator}/{value.denominator}") == "0", text


def test_nonsense_gives_a_number_or_a_tool_error():
    rng, answers = random.Random(2), 0
    pieces = [*"0129+-*/^%(),. e²٣", "999", "1e300", "round(", "sqrt(", "factorial(", "max(", "pi"]
    for _ in range(5000):
        try:
            Fraction(calculate("".join(rng.choices(pieces, k=rng.randrange(9)))))
        except ToolError:
            continue
        answers += 1
    assert answers > 100


def test_an_agent_reads_the_refusal_and_then_the_answer():
    result = crew_calling(calculate, {"expression": "1/0"}, {"expression": "6*7"}).kickoff()
    assert [(each.failed, each.output[:22]) for each in traces(result)] == [
        (True, "The expression divides"),
        (False, "42"),
    ]
