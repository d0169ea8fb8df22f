"""What a figure in a text means, and when a source's figure supports an answer's."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Literal, NamedTuple

from crewai_py.grounding.vocabulary import CURRENCIES

Sign = Literal["minus", "down", "none", "up", "paid"]
"""In order: "-3", "fell by 3", "3", "+3" or "rose by 3", and "paid 3", which a ledger may have
with either sign."""
Hedge = Literal["none", "about", "over", "under"]

# For the sign of a claim, the signs that its source may have.
_SUPPORTED_BY: dict[Sign, tuple[Sign, ...]] = {
    "minus": ("minus", "down"),
    "down": ("minus", "down", "none", "paid"),
    "none": ("down", "none", "up", "paid"),
    "up": ("none", "up", "paid"),
    "paid": ("minus", "down", "none", "up", "paid"),
}
_MAX_ROUNDING_ERROR = Decimal("0.125")  # So 3.4 may become 3, but 1.4 may not become 1.
_MAX_GUESSING_ERROR = Decimal("0.02")  # For one digit and zeros: "about 400" is how guesses look.
_JUST_UNDER = Decimal("0.999999")  # 1,250 is as near to 1,200 as to 1,300, so it is about neither.


class Quantity(NamedTuple):
    size: Decimal
    """Without its sign. Its exponent is that of the last digit written: 1.20M is 1.20E+6."""
    sign: Sign = "none"
    units: frozenset[str] = frozenset()
    """Each unit that it may be in: "$" stands for several."""
    hedge: Hedge = "none"


class Date(NamedTuple):
    year: int | None
    month: int | None
    day: int | None
    year_unstated: bool = False
    """Tells a "4 March" that may be in any year from the "4 March" in "4 March 2023"."""


class Time(NamedTuple):
    hour: int
    minute: int
    second: int = 0


Value = Quantity | Date | Time | str
"""A text is a figure that has no value, such as the version 1.2.3."""


class Figure(NamedTuple):
    text: str
    readings: list[tuple[Value, ...]]
    """What it can claim: "3,5" is one number or two. With none, it is no claim."""
    supports: list[Value]
    """What it is a source for: a date is also one for its year."""
    phrase: str = ""
    """`text` with its unit and the words that give its sign."""


class Labels(NamedTuple):
    """What a text's headings and keys say of the numbers in it that have no unit."""

    percent: bool = False
    powers: frozenset[int] = frozenset()
    currencies: frozenset[str] = frozenset()


class KnownFigures:
    """The figures of all sources. Looking one up takes logarithmic time."""

    def __init__(self, values: Iterable[tuple[Value, Labels]]) -> None:
        self._exact: set[Value] = set()
        sizes: dict[tuple[str, Sign], set[Decimal]] = defaultdict(set)
        for value, labels in values:
            if isinstance(value, Quantity):
                for unit, size in _forms(value, labels):
                    sizes[unit, value.sign].add(size)
            else:
                self._exact.add(value)
        self._sizes = {key: sorted(each) for key, each in sizes.items()}

    def support(self, figure: Figure) -> bool:
        return any(all(map(self._has, reading)) for reading in figure.readings)

    def _has(self, claim: Value) -> bool:
        if not isinstance(claim, Quantity):
            return claim in self._exact
        low, high = _rounded_from(claim)
        signs = _SUPPORTED_BY[claim.sign] if claim.size else tuple(_SUPPORTED_BY)
        for unit in _source_units(claim):
            for sign in signs:
                sizes = self._sizes.get((unit, sign), [])
                if bisect.bisect_left(sizes, low) < bisect.bisect_right(sizes, high):
                    return True
        return False


def _forms(source: Quantity, labels: Labels) -> Iterator[tuple[str, Decimal]]:
    """The units under which a source's number is filed, each with its size in that unit."""
    size = source.size
    yield "any", size
    for unit in source.units or ["unstated", *(labels.currencies or ["unstated currency"])]:
        yield unit, size
    if "%" in source.units:
        yield "fraction", size.scaleb(-2)
    elif not source.units:
        # A bare 0.15 is 15%. It is 0.15% only under a label such as "fee_percent".
        if size >= 1 or not size or labels.percent:
            yield "%", size
        if size <= 1 or (size < 10 and size % 1):
            yield "%", size.scaleb(2)


def _source_units(claim: Quantity) -> Iterator[str]:
    """The units, as `_forms` files them, in which a source may have the claim's number."""
    if not claim.units:
        yield "any"
        if _last_place(claim.size) < 1:
            yield "fraction"
    for unit in claim.units:
        yield unit
        if unit != "%":
            yield "unstated currency" if unit in CURRENCIES else "unstated"


def _rounded_from(claim: Quantity) -> tuple[Decimal, Decimal]:
    """The least and the greatest size of which the claim is a fair rounding."""
    size, place = claim.size, _last_place(claim.size)
    most = size * _MAX_ROUNDING_ERROR
    if claim.hedge == "none":
        error = place / 2 if place < 1 else min(place / 2, most)
        return size - error, size + error
    # After a hedge, last zeros are not digits: "about 1,200" is rounded to hundreds.
    hedged_place = _last_place(size.normalize()) if place >= 1 else place
    if claim.hedge == "about":
        if size < 10 * hedged_place:
            most = size * _MAX_GUESSING_ERROR
        error = max(place / 2, min(hedged_place / 2 * _JUST_UNDER, most))
        return size - error, size + error
    error = max(place / 2, min(hedged_place * _JUST_UNDER, most))
    return (size, size + error) if claim.hedge == "over" else (size - error, size)


def _last_place(size: Decimal) -> Decimal:
    return Decimal(1).scaleb(int(size.as_tuple().exponent))
