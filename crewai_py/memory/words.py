"""From text to search terms, the same for entries and queries, and for every store.

Stores keep these terms, so a change here needs a new format version that indexes again.
"""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Iterator

_MAX_WORD = 48  # Longer ones are hashes and encoded data, which their start tells apart.
_HAN = "\u3005\u3007\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
_KANA = "\u3041-\u3096\u309d\u309e\u30a1-\u30fa\u30fc-\u30fe"
_HANGUL = "\uac00-\ud7a3"  # It has spaces, but its particles are joined to the word.
_THAI_LAO_MYANMAR_KHMER = "\u0e01-\u0e3a\u0e40-\u0e4e\u0e81-\u0ecd\u1000-\u103f\u1780-\u17d3"
_UNSPACED = _HAN + _KANA + _HANGUL + _THAI_LAO_MYANMAR_KHMER
# `\w` leaves out the vowel signs of Indic scripts, and would cut their words to pieces.
_MARKS = "".join(c for c in map(chr, range(0x700, 0xE00)) if unicodedata.category(c)[0] == "M")
_PIECE = re.compile(rf"[{_UNSPACED}]+|(?:[^\W_{_UNSPACED}]+|[{_MARKS}]+)+")
_IS_UNSPACED = re.compile(f"[{_UNSPACED}]").match
_IS_WORD_ALONE = re.compile(f"[{_HAN}{_HANGUL}]").match
_CONTRACTION = re.compile(r"(?<=\w)['’](?:s|t|d|m|ll|re|ve)\b", re.IGNORECASE)
# What writers put in or leave out at will: accents, Hebrew and Arabic vowels, the tatweel, the
# nukta, soft hyphens, joiners and variation selectors.
_OPTIONAL = re.compile(
    "[\u00ad\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u0640\u064b-\u065f\u0670\u093c"
    "\u200c\u200d\ufe00-\ufe0f]"
)
_SAME_LETTERS = str.maketrans("øłđðıħىیکةँ", "olddihييكهं") | str.maketrans({"æ": "ae", "œ": "oe"})

_STOP_WORDS = """
    a about after again all also am an and any are aren as at be because been before being between
    both but by can could couldn did didn do does doesn doing during each for from had hadn has
    hasn have haven having he her here hers him his how i if in into is isn it its just me more
    most my no nor not of on only or other our ours out over please same she should shouldn so
    some such than that the their theirs them then there these they this those through to too until
    us very was wasn we were weren what when where which while who whom whose why with would
    wouldn you your yours
"""
_STOP = frozenset(_STOP_WORDS.split())
_PLURALS = {"children": "child", "people": "person", "men": "man", "women": "woman", "buses": "bus"}

_SHORT = "[^aeiou]*[aeiou][^aeiouwxy]"  # Here a last "e" makes another word: "car" and "care".
# For each script, by its first and last letter: patterns for whole words, each with what to make
# of a word that fits, applied in turn. A stem need not be a word, only the same for common forms.
_RULES = {
    ("a", "z"): [
        (r"(.{2,})(?:ies|ied|ie)", r"\1y"),
        (r"(.+[^su]|.*[^aeiou]{2}u|menu)s", r"\1"),
        (rf"({_SHORT})(?:ing|(?<!e)ed)", r"\1e"),
        (r"(.*[aeiouy].*?)(?:ing|(?<!e)ed)|(...ee)d", r"\1\2"),
        (r"(.{4,})(?:(?<![ip])ly|ness)|(.{5,})(?:ment|(?<=[st])ion)", r"\1\2"),
        (rf"(?!{_SHORT}e$)(.{{2,}})e", r"\1"),
        (r"(.{2,}([bdglmnprt]))\2", r"\1"),
    ],
    ("а", "џ"): [
        (r"(.{3,})с[яь]", r"\1"),
        (
            r"(.{3,}?)(?:и?[ая]ми|[ое]го|[ое]му|[иы]ми|[аяеи]ть|[аяе]?[еи]т|[ая]?[ую]т"
            r"|[аяеи]л[аои]|и?[аяоеиы][мх]|[ое]в|[аеиоуыэюяь]{1,2})",
            r"\1",
        ),
    ],
    ("ء", "ي"): [
        (r"(?:[وبكف]?ال|و?لل|و(?=...))(.{2,})", r"\1"),
        (r"(.{3,}?)(?:ها|ان|ات|ون|ين|يه|هم|ه|ي|ا)", r"\1"),
    ],
    ("ऀ", "ॿ"): [(r"(.{2,}?)(?:ियों|ियां|ाओं|ाएं|ों|ें|ीं|[ािीुूेो])", r"\1")],
}
_STEMMERS = {
    letters: [(re.compile(f"^(?:{pattern})$"), stem) for pattern, stem in rules]
    for letters, rules in _RULES.items()
}


def terms(text: str) -> list[str]:
    """English stop words are left out, unless they are in capitals ("IT") or all there is."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", _OPTIONAL.sub("", unicodedata.normalize("NFKD", text)))
    pieces = _PIECE.findall(_CONTRACTION.sub("", text))
    telling = [p for p in pieces if p.lower() not in _STOP or (len(p) > 1 and p.isupper())]
    found: list[str] = []
    for piece in telling or pieces:
        if _IS_UNSPACED(piece):
            found += _pairs(piece)
        else:
            found.append(_stem(piece[:_MAX_WORD]))
    return found


def _pairs(run: str) -> Iterator[str]:
    """With no dictionary to find the words, every two neighbouring letters stand for them."""
    letters: list[str] = []
    for character in run:
        if letters and len(letters[-1]) < 4 and unicodedata.category(character)[0] == "M":
            letters[-1] += character
        else:
            letters.append(character)
    yield from map(str.__add__, letters, letters[1:])
    yield from filter(_IS_WORD_ALONE, letters) if len(letters) > 1 else letters


@functools.lru_cache(maxsize=65_536)
def _stem(word: str) -> str:
    word = word.casefold().translate(_SAME_LETTERS)
    if not word.isascii():  # Every script's digits are the same numbers.
        word = "".join(str(unicodedata.decimal(character, character)) for character in word)
    if any(map(str.isdigit, word)):
        return word
    word = _PLURALS.get(word, word)
    for (first, last), rules in _STEMMERS.items():
        for pattern, stem in rules if first <= word[0] <= last else ():
            word = pattern.sub(stem, word) if pattern.match(word) else word
    return word
