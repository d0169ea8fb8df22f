"""Reads what stands around a number's digits: its sign, scale, unit and hedge."""

from __future__ import annotations

import re
from typing import NamedTuple, cast

from crewai_py.grounding import vocabulary as words
from crewai_py.grounding.figures import Hedge, Labels, Sign

_WIDTH = 48  # How far it looks to each side, which keeps the cost of a number fixed.

_ALSO_WORDS = ("TRY", "RUB", "MAD", "PEN", "GEL", "RON", "COP")  # Currencies only in capitals.
_SCALE, _UNIT = words.any_of(words.SCALES), words.any_of(words.UNITS)
_CURRENCY = words.any_of(word for word, units in words.UNITS.items() if units <= words.CURRENCIES)
_PREFIX = re.compile(
    rf"""
    (?P<bracket>\()?
    (?P<sign> (?: (?<![A-Za-zÀ-ÿ\d%)€£\0-]) | (?<=\d-) ) [-–+] )?     # not a hyphen or a range
    (?: (?=[^\d\s.,|]) (?<![A-Za-z])
        (?! (?:(?<=\d)|(?<=\d[ ])) \S+[ ] )                           # in "5 EUR 7", it is the 5's
        (?P<currency>(?i:{_CURRENCY})) \.?[ ]? (?P<inner_sign>[-–+(])? )?
    \Z
    """,
    re.VERBOSE,
)
_SUFFIX = re.compile(
    rf"""
    (?: [ -]? (?=[^\W\d]) (?P<scale>(?i:{_SCALE})) (?:\.(?=[ ]))?
        | (?P<gap>[ ]?) (?P<letter>MM|mm|[kKmMbBT]) (?![^\W\d_]|/) )?
    (?: (?![ -][^\d\s]{{1,3}}\d)                                      # in "5 $20", it is the 20's
        (?: [ ]de[ ] | [ ]d['’] | [ ]of[ ] | [ -] )?
        (?=[^\d\s.,|]) (?P<unit>(?i:{_UNIT})) (?!(?<=[$€£])\d) )?
    """,
    re.VERBOSE,
)
_LABEL = re.compile(
    rf"""
    (?<!\d) (?<!\d[ ]) (?:
        (?P<percent> %(?![\da-f]{{2}}) | percent | pct )
        | (?: \bin[ ] | [_(] | \b(?:usd|eur|gbp)[ ] | [$€£][ ]? )
          (?P<scale> thousands? | millions? | billions? | mio | cents ) (?![a-z])
        | \( (?:in[ ])? (?:[$€£]|usd|eur|gbp) [ ]? (?P<letter>[km]|bn) \)
    ) | currency \W{{1,4}} (?P<currency>{_CURRENCY})
    """,
    re.VERBOSE,
)
_TOKEN = re.compile(r"[^\W\d_]+|[^\s*_\"'.]|\.(?= )|\n")


class Scale(NamedTuple):
    power: int = 0
    units: frozenset[str] = frozenset()


class Affixes(NamedTuple):
    start: int
    scale_end: int
    end: int
    signs: tuple[Sign, ...]
    hedge: Hedge
    scales: tuple[Scale, ...]
    """Each that it may have: "5m" is million or metres."""


def read_affixes(text: str, start: int, end: int) -> Affixes:
    """Those of the digits `text[start:end]`."""
    prefix, suffix = _PREFIX.search(text, max(start - 8, 0), start), _SUFFIX.match(text, end)
    assert prefix and suffix, "both patterns match the empty text"
    before = text[max(prefix.start() - _WIDTH, 0) : prefix.start()].lower()
    after = text[suffix.end() : suffix.end() + _WIDTH]
    currency = _units(prefix["currency"])
    if key := re.search(r"_([a-z]{3})\W? ?[:=] ?\Z", before):  # As in "price_usd: 42".
        currency = currency or _units(key[1]) & words.CURRENCIES
    hedge, earlier = _hedge(_TOKEN.findall(before), after)
    written = text[prefix.start() : suffix.end()]
    return Affixes(
        start=prefix.start(),
        scale_end=max(end, suffix.end("scale"), suffix.end("letter")),
        end=suffix.end(),
        signs=_written_signs(prefix, before, written, after) or (_sign_in_words(earlier, after),),
        hedge=hedge,
        scales=_scales(currency, suffix, earlier, after),
    )


def read_labels(text: str) -> Labels:
    """Such as "fee_percent", "Revenue (in millions)", "amount_cents" and "currency: EUR"."""
    powers = words.SCALES | words.SCALE_LETTERS | {"cents": -2}
    labels = Labels()
    for found in _LABEL.finditer(text.lower()):
        if found["percent"]:
            labels = labels._replace(percent=True)
        elif found["currency"]:
            labels = labels._replace(currencies=labels.currencies | _units(found["currency"]))
        else:
            power = powers[found["scale"] or found["letter"]]
            labels = labels._replace(powers=labels.powers | {power})
    return labels


def _units(word: str | None) -> frozenset[str]:
    if word is None or (word.upper() in _ALSO_WORDS and not word.isupper()):
        return frozenset()
    return words.UNITS.get(word.lower(), frozenset())


def _scales(
    currency: frozenset[str], suffix: re.Match[str], earlier: list[str], after: str
) -> tuple[Scale, ...]:
    stated = _units(suffix["unit"])
    units = (currency & stated) or (currency | stated)
    power = words.SCALES.get((suffix["scale"] or "").lower(), 0)
    if letter := suffix["letter"]:
        power = words.SCALE_LETTERS[letter]
        # Unless it counts money or things, the letter may be a unit or a part of a name.
        is_money = units & words.CURRENCIES or not words.AMOUNT_WORDS.isdisjoint(earlier[-3:])
        is_counting = is_money or words.COUNTED_THINGS.match(after)
        if not is_counting and (suffix["gap"] or letter in ("m", "mm", "b", "T")):
            as_unit = Scale(0, _units(letter) if letter.islower() else frozenset())
            return (as_unit,) if letter == "mm" else (as_unit, Scale(power, units))
    larger = [words.SUBUNITS[unit] for unit in units if unit in words.SUBUNITS]
    return (Scale(power, units), *(Scale(power + shift, whole) for shift, whole in larger))


def _hedge(earlier: list[str], after: str) -> tuple[Hedge, list[str]]:
    """The hedge, and the words before it."""
    for length in (2, 1):
        if hedge := words.HEDGES.get(" ".join(earlier[-length:])):
            return cast(Hedge, hedge), earlier[:-length]
    return "over" if re.match(r"\+(?! ?\d)", after) else "none", earlier  # As in "10,000+".


def _written_signs(
    prefix: re.Match[str], before: str, written: str, after: str
) -> tuple[Sign, ...]:
    mark = prefix["inner_sign"] or prefix["sign"]
    if mark == "+":
        return ("up",)
    if re.match(r"[A-Za-z]+-", written):  # "EUR-40" may be a name.
        return ("minus", "none")
    if mark in ("-", "–"):
        return ("minus",)
    if (mark == "(" or prefix["bracket"]) and after.startswith(")"):
        # Accounts put a loss in brackets, and prose puts anything there.
        in_accounts = re.search(r"(?:[:|\t] ?|  )\Z", before) and not written[1:].isdecimal()
        return ("minus",) if mark == "(" or in_accounts else ("none", "minus")
    if re.match(r"-(?:\Z|[\r\n|;\t]| [A-Z]{3}\b)", after):  # As ledgers write it: "4200-".
        return ("minus",)
    return ()


def _sign_in_words(earlier: list[str], after: str) -> Sign:
    """As in "a loss of 40" and "a 4% drop"."""
    previous = next((word for word in reversed(earlier) if word not in words.LINKING_WORDS), "")
    if sign := words.SIGN_WORDS.get(previous):
        # In "10 minus 3", the 3 is not negative.
        is_operator = sign == "minus" and any(word.isdecimal() for word in earlier[-3:-1])
        return "down" if is_operator else cast(Sign, sign)
    if re.match(r"° ?[SW]\b", after):
        return "down"
    word = re.match(r"(?: degrees|°)? ([^\W\d]+)\b(?!:)", after)
    sign = words.SIGN_WORDS.get(word[1].lower(), "none") if word else "none"
    return "none" if sign == "minus" else cast(Sign, sign)
