"""How `grounded()` reads figures: listed pairs, and generated ones."""

import decimal
import random
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path

import pytest

from tests.support.grounding import read_pairs, unfounded

PAIRS = read_pairs(Path(__file__).with_name("figure_pairs.txt"))


def misjudged(pairs):
    return [pair for pair in pairs if (unfounded(*pair[:2]) is None) != pair[2]]


def test_each_listed_pair_is_judged_rightly():
    assert len(PAIRS) > 100
    assert misjudged(PAIRS) == []


def grouped(number, group, point):
    return f"{number:,f}".translate({ord(","): group, ord("."): point})


LOCALES = [
    lambda n: f"The total is {grouped(n, ',', '.')}.",
    lambda n: f"The total is {'-' if n < 0 else ''}${grouped(abs(n), ',', '.')}.",
    lambda n: f"Die Summe ist {grouped(n, '.', ',')}.",
    lambda n: f"Le total est de {grouped(n, chr(0x202F), ',')} dollars.".replace("-", "−"),
    lambda n: f"Total: USD {grouped(n, '’', '.')}",
    lambda n: f"The total is {n:f}",
]
TOOLS = [
    *LOCALES,
    lambda n: f'{{"total": {float(n)}}}',
    lambda n: f"name,total,note\nlamps,{n:f},none",
    lambda n: f'name,total\nlamps,"{n:,f}"',
    lambda n: f"name;total\nlamps;{grouped(n, '', ',')}",
    lambda n: f"totals: [0,{n:f},0]",
    lambda n: f"| lamps | {n:,f} |",
]


def amounts(rng):
    number = Decimal(rng.randrange(1000, 10 ** rng.randint(4, 10))).scaleb(-rng.choice([0, 2]))
    number *= rng.choice([1, 1, -1])
    last_group = abs(number) % 1000
    wrong = [-number, number * 10, number / 100, number + rng.randint(2, 9)]
    if abs(number) >= 1000 and last_group > 1 and last_group != round(abs(number) / 1000):
        wrong.append(last_group)
    source, write = rng.choice(TOOLS)(number), rng.choice(LOCALES)
    return source, write(number), write(rng.choice(wrong))


def roundings(rng):
    number = Decimal(rng.randrange(10**5, 10**7)).scaleb(-5)
    place = Decimal(1).scaleb(-rng.randint(1, 2))
    short = number.quantize(place, ROUND_HALF_UP)
    scales = [(0, ""), (3, "k"), (6, " million"), (6, "M"), (9, "bn"), (12, " trillion"), (-2, "%")]
    power, suffix = rng.choice(scales)
    other = rng.choice([each for shift, each in scales if shift != power and shift > 0])
    wrong = rng.choice([f"{short + 2 * place}{suffix}", f"{short}{other}", f"-{short}{suffix}"])
    return f"value: {number.scaleb(power):f}", f"It is {short}{suffix}.", f"It is {wrong}."


DATES = ["%Y-%m-%d", "%d.%m.%Y", "%d %B %Y", "%B %d, %Y", "%a, %d %b %Y", "%Y/%m/%d", "%d-%b-%Y"]
TIMES = ["%H:%M", "%I:%M %p", "%H:%M:%S", "%H.%M Uhr", "%I.%M%p"]


def moments(rng):
    moment = datetime(1990, 1, 1) + timedelta(minutes=rng.randrange(25_000_000))
    shifts = [timedelta(days=1), timedelta(days=31), timedelta(days=365), timedelta(hours=-13)]
    wrong = moment + rng.choice([*shifts, timedelta(minutes=7)])
    source, answer = (f"{rng.choice(DATES)} {rng.choice(TIMES)}" for _ in "ab")
    source = rng.choice([source, "%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S.%f+01:00"])
    return f"Due {moment:{source}}", f"It is due {moment:{answer}}.", f"It is due {wrong:{answer}}."


@pytest.mark.slow
@pytest.mark.parametrize("generate", [amounts, roundings, moments])
def test_property_a_figure_passes_in_any_spelling_and_a_changed_one_in_none(generate):
    rng = random.Random(15)
    cases = [generate(rng) for _ in range(120)]
    assert misjudged((source, right, True) for source, right, _ in cases) == []
    assert misjudged((source, wrong, False) for source, _, wrong in cases) == []


@pytest.mark.slow
def test_property_any_text_is_grounded_in_itself():
    rng = random.Random(4)
    pieces = [*'01234567890123,,..  \n"()[]--+%kMm$€/:½', "e+", " million", "https://", "a", "٣"]
    pieces += [
        "²",
        "'",
        " May ",
        "2024",
        " pm",
        " to ",
        "fell ",
        "about ",
        "EUR",
        "five ",
        "İ",
        "ſ",
    ]
    for _ in range(300):
        text = "x " + "".join(rng.choices(pieces, k=rng.randrange(1, 25)))
        assert unfounded(text, text) is None, text


@pytest.mark.parametrize(
    ("source", "answer", "named"),
    [
        ("20 EUR", "It costs $20.", "$20"),
        ("3.5%", "It is -3.5%.", "-3.5%"),
        ("-40", "It is 40.", "40"),
        ("up 40", "It fell by 40.", "40 with that sign or scale"),
        ("2024-03-04", "On 3 April 2024.", "3 April 2024"),
    ],
)
def test_the_feedback_names_what_is_wrong_about_a_figure(source, answer, named):
    assert f"has: {named}." in unfounded(source, answer)


def test_the_programs_own_decimal_settings_change_nothing():
    with decimal.localcontext(prec=2, traps=[decimal.Inexact]):
        assert unfounded("1234.5", "1,234.50") is None
        assert unfounded("1234.5", "1,234.6")
