"""How well entries answer a query: by words (BM25), by vectors, by both, and within a budget."""

from __future__ import annotations

import collections
import heapq
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from crewai_py.memory.entry import MemoryEntry
from crewai_py.memory.words import terms

_K1, _B = 1.2, 0.75  # BM25's usual constants.
_MAX_TERMS = 64
_POSTINGS, _LEAST_DEPTH = 20_000, 500  # For a whole query, and for each of its terms.
_VECTOR_SHARE = 0.5
_LEAST_SHARE = 40  # Characters. Fewer would tell a reader nothing.

Posting = tuple[int, int, int]
"""An entry's number, how often it has a term, and its length."""


def term_weights(holders: Mapping[str, int], entries: int) -> dict[str, float]:
    """From how many of a scope's `entries` hold each term. A long query keeps its rarest."""
    rarest = heapq.nsmallest(_MAX_TERMS, ((n, term) for term, n in holders.items() if n))
    return {term: math.log(1 + (entries - n + 0.5) / (n + 0.5)) for n, term in rarest}


def damping(entries: int, length: int) -> tuple[float, float]:
    """BM25's `base` and `slope`, for a scope of so many entries with so many terms in all.

    A term adds `weight * count / (count + base + slope * the entry's length)` to a score.
    """
    return _K1 * (1 - _B), _K1 * _B * entries / max(length, 1)


def search_depth(terms: int, limit: int) -> int:
    """How many of each term's holders a search reads, so that its cost has a bound."""
    return max(_POSTINGS // terms, _LEAST_DEPTH, limit)


def best_by_words(
    holders: Mapping[str, int],
    totals: tuple[int, int],
    limit: int,
    newest: Callable[[list[str], int], Iterable[Sequence[Posting]]],
    among: Callable[[str, list[int]], Iterable[Posting]],
) -> list[tuple[float, int]]:
    """The best scores, each with its entry's number. The higher number wins a tie.

    `totals` is what `damping` takes. `newest` gives so many postings of each term, newest first,
    and `among` gives one term's postings for these entries. A term with more holders than
    `search_depth` counts for its newest, and for as many older entries: those that rarer terms
    have put in the lead. `redis/scope.lua` does the same.
    """
    if not (weights := term_weights(holders, totals[0])):
        return []
    base, slope = damping(*totals)
    depth = search_depth(len(weights), limit)
    scores: dict[int, float] = collections.defaultdict(float)
    for (term, weight), found in zip(weights.items(), newest(list(weights), depth), strict=True):
        if holders[term] > len(found) == depth:
            oldest = found[-1][0]
            older = sorted((score, n) for n, score in scores.items() if n < oldest)[-depth:]
            found = [*found, *among(term, [n for _, n in older])] if older else found
        for number, count, length in found:
            scores[number] += weight * count / (count + base + slope * length)
    return heapq.nlargest(limit, zip(scores.values(), scores, strict=True))


class WordIndex:
    """Postings in memory."""

    def __init__(self) -> None:
        self._postings: dict[str, dict[int, Posting]] = collections.defaultdict(dict)
        self._unsorted: set[str] = set()

    def add(self, number: int, counts: Mapping[str, int], length: int) -> None:
        by_count = {count: (number, count, length) for count in set(counts.values())}
        for term, count in counts.items():
            postings = self._postings[term]
            if next(reversed(postings), number) > number:
                self._unsorted.add(term)
            postings[number] = by_count[count]

    def remove(self, number: int, terms: Iterable[str]) -> None:
        for term in set(terms):
            del self._postings[term][number]
            if not self._postings[term]:
                del self._postings[term]
                self._unsorted.discard(term)

    def best(
        self, terms: Sequence[str], totals: tuple[int, int], limit: int
    ) -> list[tuple[float, int]]:
        holders = {term: len(self._postings.get(term, ())) for term in terms}
        return best_by_words(holders, totals, limit, self._newest, self._among)

    def _newest(self, terms: list[str], depth: int) -> Iterator[list[Posting]]:
        for term in terms:
            if term in self._unsorted:
                self._unsorted.remove(term)
                self._postings[term] = dict(sorted(self._postings[term].items()))
            yield list(itertools.islice(reversed(self._postings[term].values()), depth))

    def _among(self, term: str, numbers: list[int]) -> Iterable[Posting]:
        return filter(None, map(self._postings[term].get, numbers))


def cosine(one: Sequence[float], other: Sequence[float]) -> float:
    """Of vectors of length 1 or 0. `math.dist` is the fastest loop that Python 3.11 has."""
    return 1 - math.dist(one, other) ** 2 / 2 if any(one) and any(other) else 0.0


def closest(
    vector: Sequence[float], others: Iterable[tuple[int, Sequence[float]]], limit: int
) -> list[tuple[float, int]]:
    """The best cosines, each with its vector's number. The higher number wins a tie."""
    query = tuple(vector)
    scored = ((cosine(query, other), n) for n, other in others if len(other) == len(query))
    return heapq.nlargest(limit, scored)


def nearest_of(
    vector: Sequence[float], entries: Mapping[int, MemoryEntry], limit: int
) -> list[MemoryEntry]:
    """`closest` for entries by their numbers, each with its cosine as its score."""
    ranked = closest(vector, ((n, e.vector) for n, e in entries.items() if e.vector), limit)
    return [replace(entries[number], score=score) for score, number in ranked]


def combine(
    by_text: Sequence[MemoryEntry], by_vector: Sequence[MemoryEntry], vector: Sequence[float]
) -> list[MemoryEntry]:
    """Both searches' hits by a weighted sum of their scores, each scaled from 0 to 1.

    Unlike a merge by rank, this lets a search that is sure outvote one that is guessing.
    """
    hits = {hit.id: hit for hit in (*by_text, *(hit for hit in by_vector if hit.score > 1e-6))}
    text = {hit.id: hit.score / by_text[0].score for hit in by_text}
    near = {
        hit.id: cosine(vector, hit.vector)
        for hit in hits.values()
        if hit.vector and len(hit.vector) == len(vector)
    }
    low, high = min(near.values(), default=0), max(near.values(), default=0)

    def score(id: str) -> float:
        words = text.get(id, 0.0)
        if id not in near:  # Having no vector says nothing against it.
            return words
        meaning = (near[id] - low) / (high - low) if high - low > 1e-6 else 1.0
        return _VECTOR_SHARE * meaning + (1 - _VECTOR_SHARE) * words

    return [replace(hits[id], score=score(id)) for id in sorted(hits, key=score, reverse=True)]


def fit(hits: Sequence[MemoryEntry], budget: int, wanted: Collection[str]) -> list[MemoryEntry]:
    """Each hit gets an equal share of `budget`, and the long ones share what the short leave."""
    if sum(len(hit.content) for hit in hits) <= budget:
        return list(hits)
    hits = hits[: max(1, budget // _LEAST_SHARE)]
    shares = {}
    for served, hit in enumerate(sorted(hits, key=lambda hit: len(hit.content))):
        shares[hit.id] = min(len(hit.content), budget // (len(hits) - served))
        budget -= shares[hit.id]
    return [replace(hit, content=_passage(hit.content, shares[hit.id], wanted)) for hit in hits]


def _passage(text: str, size: int, wanted: Collection[str]) -> str:
    """The stretch with the most of the `wanted` terms, with an ellipsis where it was cut."""
    if len(text) <= size:
        return text
    if (width := size - 2) < 2:
        return "…"
    last = len(text) - width
    starts = [*range(0, last, width // 2), last] if wanted else [0]
    found = [len({t for t in terms(text[at : at + width]) if t in wanted}) for at in starts]
    best = found.index(max(found))
    if best and found[best + 1 : best + 2] == [found[best]]:  # Keep what follows the words, too.
        start = (starts[best] + starts[best + 1]) // 2
    else:
        start = starts[best]
    return "…" * (start > 0) + text[start : start + width] + "…" * (start < last)
