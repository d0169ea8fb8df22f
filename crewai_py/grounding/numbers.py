"""Reads numbers with their sign, separators, scale and unit.

It takes linear time: one pass finds the digits, and each find looks at a fixed width around it.
"""

from __future__ import annotations

import csv
import re
import unicodedata
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import NamedTuple, cast

from crewai_py.grounding import vocabulary as words
from crewai_py.grounding.figures import Figure, Hedge, Labels, Quantity, Sign, Value

_WIDTH = 48
_MAX_DIGITS = 60


def _any_of(choices: Iterable[str]) -> str:
    """The longest that fits, and not as the start of a longer word."""
    ordered = sorted(choices, key=len, reverse=True)
    return rf"(?:{'|'.join(map(re.escape, ordered))})(?!(?<=[a-zа-я])[a-zà-ÿа-я])"


_SCALE, _UNIT = _any_of(words.SCALES), _any_of(words.UNITS)
_CURRENCY = _any_of(word for word, units in words.UNITS.items() if units <= words.CURRENCIES)
_WORD = _any_of(words.NUMBER_WORDS)
_HASH = r"""
    \b (?=\d{0,64}[a-f]) (?=[a-f]{0,64}\d) [\da-f]{7,64} \b
    (?: (?:-[\da-f]{4}){4} [\da-f]{8} )?                      # the rest of a UUID
"""
_DIGITS = r"""
    (?<![^\s($€£:=+-]) \.\d+ (?![.,]?\d)                                 # .5
    | (?<![A-Za-z]) \d{1,3} (?:[ ]\d{3}(?!\d)){1,9} (?:[.,]\d+)?         # 1 250,5
    | \d+ (?: [.,]\d+ | ['’_]\d{3}(?!\d) )*                              # 1,250.5 and 1'250
"""
_MODIFIER = r"""
    [eE] (?P<power>[+-]?\d{1,3}) \b
    | [ ]?[×x*][ ]?10 (?P<times> \^-?\d{1,3} | ⁻?[⁰¹²³⁴-⁹]{1,3} )
    | [ ]? (?P<fraction>[¼½¾])
"""
_SPELT = rf"""
    (?: {_WORD} | (?:half[ ])?an? (?=[ ](?:hundred|thousand|[mb]illion|dozen)) )
    (?: (?: [- ] | (?<=hundred)[ ]and[ ] | (?<=thousand)[ ]and[ ] )
        (?: {_WORD} | hundred | thousand | dozen ) ){{0,12}}
"""
_NUMBER = re.compile(
    rf"(?P<hash>{_HASH}) | (?P<digits>{_DIGITS})(?:{_MODIFIER})? | \b(?P<spelt>(?ai:{_SPELT}))\b",
    re.VERBOSE,
)
_BEFORE = re.compile(
    rf"""
    (?P<bracket>\()?
    (?P<sign> (?: (?<![A-Za-zÀ-ÿ\d%)€£\0-]) | (?<=\d-) ) [-–+] )?     # not a hyphen or a range
    (?: (?=[^\d\s.,|]) (?<![A-Za-z]) (?P<currency>(?i:{_CURRENCY}))
        \.?[ ]? (?P<inner_sign>[-–+(])? )?
    \Z
    """,
    re.VERBOSE,
)
_AFTER = re.compile(
    rf"""
    (?: [ -]? (?=[^\W\d]) (?P<scale>(?i:{_SCALE})) (?:\.(?=[ ]))?
        | (?P<gap>[ ]?) (?P<letter>MM|mm|[kKmMbBT]) (?![^\W\d_]|/) )?
    (?: (?P<link> [ ]de[ ] | [ ]d['’] | [ ]of[ ] | [ -] )? (?=[^\d\s.,|]) (?P<unit>(?i:{_UNIT})) )?
    """,
    re.VERBOSE,
)
_RANGE = re.compile(r" ?[-–] ?| (?:to|bis|à) |(?P<maybe> (?:and|or|und|et) )")
_TOKEN = re.compile(r"[^\W\d_]+|[^\s*_\"'.]|\.(?= [A-Z])|\n")
_SAME_MARKS = str.maketrans("\u00a0\u202f\u2009\u2007−‑‒－．٫٬", "    ----..,")


def plain_marks(text: str) -> str:
    """With one kind of space and of minus, and the cells of rows and lists set apart."""
    text = "\n".join(_with_cells_apart(text.translate(_SAME_MARKS).split("\n")))
    return re.sub(r"\[[-\d.,eE+]*\](?!\()", lambda found: found[0].replace(",", ", "), text)


def _with_cells_apart(lines: list[str]) -> Iterator[str]:
    """Under the header "id,quantity", "7,120" is two numbers."""
    columns = 0
    for line in lines:
        try:
            cells = next(csv.reader([line])) if "," in line else []
        except csv.Error:
            cells = []
        if columns and len(cells) == columns:
            yield " | ".join(cells)
        else:
            columns = len(cells) if re.search(r"[^\d\s],\S|,[^\d\s]", line) else 0
            yield line


_LABEL = re.compile(
    r"(?<!\d)(?<!\d )(?:(?P<percent>%(?![\da-f]{2})|percent|pct)"
    r"|(?:\bin |[_(]|\b(?:usd|eur|gbp) |[$€£] ?)"
    r"(?P<scale>thousands?|millions?|billions?|mio|cents)(?![a-z])"
    r"|\((?:in )?(?:[$€£]|usd|eur|gbp) ?(?P<letter>[km]|bn)\))"
    rf"|currency\W{{1,4}}(?P<currency>{_CURRENCY})"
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
        elif power := powers.get(found["scale"] or found["letter"]):
            labels = labels._replace(exponents=labels.exponents | {power})
    return labels


class _Affixes(NamedTuple):
    """What stands around a number's digits."""

    start: int
    end: int
    signs: tuple[Sign, ...]
    hedge: Hedge
    scales: tuple[tuple[int, frozenset[str]], ...]
    """Each power of ten that it may have, with its units then: "5m" is million or metres."""


_BARE = ((0, frozenset[str]()),)


def read_numbers(text: str, labels: Labels) -> Iterator[Figure]:
    """`text` has been through `plain_marks`."""
    finds = list(_NUMBER.finditer(text))
    around = [_affixes(found) for found in finds]
    decimal_comma = _may_have_decimal_comma(text)
    for index, (found, affixes) in enumerate(zip(finds, around, strict=True)):
        if found["hash"]:  # People cite a hash by its start.
            starts: list[Value] = [found[0][:length] for length in range(7, len(found[0]) + 1)]
            yield Figure(found[0], [(found[0],)], starts)
            continue
        if affixes.scales == _BARE:
            labelled = tuple((power, frozenset[str]()) for power in labels.exponents)
            affixes = affixes._replace(scales=_BARE + labelled)
        if index + 1 < len(finds):
            affixes = _as_start_of_range(found, affixes, finds[index + 1], around[index + 1])
        yield _figure(found, affixes, decimal_comma)


def _figure(found: re.Match[str], affixes: _Affixes, decimal_comma: bool) -> Figure:
    text = found.string
    units = {unit for _, each in affixes.scales for unit in each}
    is_bare = affixes.scales[0] == _BARE[0]
    if found["spelt"]:
        sizes = [_spelt(found["spelt"])]
        # "One of the two options" is prose, and claims nothing.
        is_claim = (
            sizes[0] > 12 or affixes.scales[0][0] > 0 or bool(units & {"%", *words.CURRENCIES})
        )
    else:
        # Few prices have three decimals, so "1.250 €" may be a thousand and more in any text.
        continental = decimal_comma or bool(units & words.CURRENCIES and not units & {"USD", "GBP"})
        sizes = _sizes(found, continental, decimal_comma)
        in_a_name = re.fullmatch(r"[A-Za-z]\d\d?", text[max(found.start() - 1, 0) : found.end()])
        is_claim = not in_a_name or bool(units & {"%", *words.CURRENCIES})
    readings: list[tuple[Value, ...]] = [
        (Quantity(size.scaleb(power), sign, scale_units, affixes.hedge),)
        for size in sizes
        for sign in affixes.signs
        for power, scale_units in affixes.scales
    ]
    if found["digits"] and (not sizes or (is_bare and _may_be_cells(found))):
        readings.append(_cells(found["digits"], affixes.signs[0]))
    if re.fullmatch(r"(?:19|20)\d\d[-–/]\d\d", text[max(found.start() - 5, 0) : found.end()]):
        year = text[found.start() - 5 : found.start() - 3] + found[0]  # As in "2023-24".
        readings.append((Quantity(Decimal(year)),))
    scale = _AFTER.match(text, found.end())
    end = max(found.end(), scale.end("scale"), scale.end("letter")) if scale else found.end()
    supports = [value for reading in readings for value in reading]
    phrase = text[affixes.start : affixes.end]
    return Figure(text[found.start() : end], readings if is_claim else [], supports, phrase)


# Digits


def _may_have_decimal_comma(text: str) -> bool:
    if re.search(r"[À-ÖØ-öø-žА-я]|(?<![\d,])\d{1,9},\d\d?(?![.,]?\d)|\d\.\d{3}[.,]\d", text):
        return True
    return not words.DECIMAL_COMMA_WORDS.isdisjoint(re.findall("[a-z]+", text.lower()))


def _sizes(found: re.Match[str], grouping_point: bool, decimal_comma: bool) -> list[Decimal]:
    """What the digits mean as one number. Only the likes of "1.250" and "1,250" can mean two."""
    digits = re.sub("[ '’_]", "", found["digits"])
    if len(digits) > _MAX_DIGITS:
        return []
    english = digits.replace(",", "")
    continental = digits.replace(".", "").replace(",", ".")
    if digits.isdecimal():
        plain = [digits]
    elif re.fullmatch(r"(?!0)\d{1,3}[.,]\d{3}", digits):
        both = grouping_point if "." in digits else decimal_comma
        plain = [english, continental] if both else [english]
    elif re.fullmatch(
        r"(?!0)\d{1,3}(?:(?:,\d{3})+|(?:,\d\d)+,\d{3})(?:\.\d+)?|(?:\d*\.)?\d+", digits
    ):
        plain = [english]
    elif re.fullmatch(r"(?!0)\d{1,3}(?:\.\d{3})+(?:,\d+)?|\d+,\d+", digits):
        plain = [continental]
    else:
        return []
    power = int(
        unicodedata.normalize("NFKC", found["power"] or found["times"] or "0")
        .lstrip("^")
        .replace("−", "-")
    )
    sizes = [Decimal(each).scaleb(power) for each in plain]
    if found["fraction"]:
        return [size + Decimal(unicodedata.numeric(found["fraction"])) for size in sizes]
    return sizes


def _may_be_cells(found: re.Match[str]) -> bool:
    """Whether digits that can be one number can also be several, as in "lamps,12,250"."""
    text, digits = found.string, found["digits"]
    before, after = (
        text[max(found.start() - 2, 0) : found.start()],
        text[found.end() : found.end() + 2],
    )
    if digits.isdecimal() or re.search(r"[ ,]0\d", digits):
        return False
    if " " in digits:
        in_a_row = re.fullmatch(r"\d ", before) or re.fullmatch(r" \d", after)
        ends_a_row = after.startswith("\n") or (
            not after and text.find("\n", max(found.start() - _WIDTH, 0)) >= 0
        )
        is_labelled = re.search(r"[:=|;\t]", before)
        return bool(
            in_a_row or re.fullmatch(r"\d{3}( \d{3})+", digits) or (ends_a_row and not is_labelled)
        )
    is_pair = before.endswith("(") and after.startswith(")") and "." not in digits
    return "," in digits and bool(is_pair or before.endswith(",") or re.fullmatch(r",\S", after))


def _cells(digits: str, first_sign: Sign) -> tuple[Value, ...]:
    """A cell that is no number, such as the version "1.2.3", stays text."""
    cells: list[Value] = []
    for cell in re.split("[ ,]", digits):
        is_number = len(cell) <= _MAX_DIGITS and re.fullmatch(r"(?:\d*\.)?\d+", cell)
        cells.append(
            Quantity(Decimal(cell), "none" if cells else first_sign) if is_number else cell
        )
    return tuple(cells)


def _spelt(phrase: str) -> Decimal:
    thousands = rest = Decimal(0)
    for word in re.split("[- ]", phrase.casefold()):
        if word == "thousand":
            thousands, rest = rest * 1000, Decimal(0)
        elif word in ("hundred", "dozen"):
            rest *= 100 if word == "hundred" else 12
        elif word == "half":
            rest = Decimal("0.5")
        elif word in ("a", "an"):
            rest = rest or Decimal(1)
        else:
            rest += words.NUMBER_WORDS.get(word, 0)
    return thousands + rest


# What stands around the digits


def _affixes(found: re.Match[str]) -> _Affixes:
    text = found.string
    before = _BEFORE.search(text, max(found.start() - 8, 0), found.start())
    after = _AFTER.match(text, found.end())
    assert before and after, "both patterns match the empty text"
    currency = _units(before["currency"])
    # In "5 EUR 7 USD", the EUR is the 5's.
    if (
        re.search(r"\d ?\Z", text[max(before.start() - 2, 0) : before.start()])
        and text[found.start() - 1] == " "
    ):
        currency = frozenset()
    earlier = _TOKEN.findall(text[max(before.start() - _WIDTH, 0) : before.start()].lower())
    hedge, earlier = _hedge(earlier)
    signs = _written_signs(before, after) or (_sign_in_words(earlier, after),)
    return _Affixes(before.start(), after.end(), signs, hedge, _scales(currency, after))


def _units(word: str | None) -> frozenset[str]:
    if word in ("try", "Try", "rub", "php"):  # As currencies, these are in capitals.
        return frozenset()
    return words.UNITS.get((word or "").lower(), frozenset())


def _scales(
    currency: frozenset[str], after: re.Match[str]
) -> tuple[tuple[int, frozenset[str]], ...]:
    stated = _units(after["unit"])
    if (
        after["unit"]
        and re.match(r"\d", after.string[after.end() : after.end() + 1])
        and after["link"]
    ):
        stated = frozenset()  # In "5 $20 notes", the $ is the 20's.
    units = (currency & stated) or currency or stated
    power = words.SCALES.get((after["scale"] or "").lower(), 0)
    if letter := after["letter"]:
        power = words.SCALE_LETTERS[letter]
        if not units & words.CURRENCIES and (after["gap"] or letter in ("m", "mm", "b", "T")):
            # Away from money, the letter may be a unit or a part of a name. Not in "5m users".
            counts = re.match(
                r" (?:people|[a-z]{3,}s)\b", after.string[after.end() : after.end() + 20]
            )
            if not counts:
                as_unit = (0, _units(letter) if letter.islower() else frozenset())
                return (as_unit,) if letter == "mm" else (as_unit, (power, units))
    larger = [words.SUBUNITS[unit] for unit in units if unit in words.SUBUNITS]
    return ((power, units), *((power + shift, whole) for shift, whole in larger))


def _hedge(earlier: list[str]) -> tuple[Hedge, list[str]]:
    """The hedge that `earlier` ends with, and the words before it."""
    for length in (2, 1):
        if hedge := words.HEDGES.get(" ".join(earlier[-length:])):
            return cast(Hedge, hedge), earlier[:-length]
    return "none", earlier


def _written_signs(before: re.Match[str], after: re.Match[str]) -> tuple[Sign, ...]:
    text = before.string
    following = text[after.end() : after.end() + 2]
    mark = before["inner_sign"] or before["sign"]
    if mark == "+":
        return ("up",)
    if (
        mark == "-"
        and before["inner_sign"]
        and before["currency"].isalpha()
        and " " not in before[0]
    ):
        return ("minus", "none")  # "EUR-40" may be a name.
    if mark in ("-", "–"):
        return ("minus",)
    if (mark == "(" or before["bracket"]) and following.startswith(")"):
        # Accounts put a loss in brackets, and prose puts anything there.
        is_amount = re.search(r"[^\d(]", text[before.start() : after.end()])
        in_a_cell = re.search(
            r"(?:[:|\t] ?|  )\Z", text[max(before.start() - 2, 0) : before.start()]
        )
        return ("minus",) if mark == "(" or (is_amount and in_a_cell) else ("none", "minus")
    if re.fullmatch(r"-(?:\n.?|[|;\t].?)?", following) or re.match(
        r"- [A-Z]{3}\b", text[after.end() : after.end() + 6]
    ):
        return ("minus",)  # As ledgers write it: "4200-".
    return ()


def _sign_in_words(earlier: list[str], after: re.Match[str]) -> Sign:
    """As in "a loss of 40" and "a 4% drop"."""
    previous = next((word for word in reversed(earlier) if word not in words.LINKING_WORDS), "")
    if sign := words.SIGN_WORDS.get(previous):
        # In "10 minus 3", the 3 is not negative.
        is_operator = sign == "minus" and any(word.isdecimal() for word in earlier[-3:-1])
        return "down" if is_operator else cast(Sign, sign)
    following = re.match(
        r"(?: degrees|°)? ([^\W\d]+)\b(?!:)", after.string[after.end() : after.end() + 24]
    )
    sign = words.SIGN_WORDS.get(following[1].lower()) if following else None
    return cast(Sign, sign) if sign in ("down", "up") else "none"


def _as_start_of_range(
    first: re.Match[str], affixes: _Affixes, last: re.Match[str], last_affixes: _Affixes
) -> _Affixes:
    """In "5-10%" and "$5 to 10 million", the scale and the unit at the end go for both."""
    link = _RANGE.fullmatch(first.string, affixes.end, last_affixes.start)
    power, units = affixes.scales[0]
    if not link or power or affixes.end != first.end():
        return affixes
    # In "500 to 2 million" they do not.
    whole_digits = [len(re.split(r"[.,]\d\d?$", each[0])[0]) for each in (first, last)]
    if last_affixes.scales[0][0] and whole_digits[0] > whole_digits[1]:
        return affixes
    shared = tuple((power, units or last_units) for power, last_units in last_affixes.scales)
    return affixes._replace(scales=affixes.scales + shared if link["maybe"] else shared)
