"""Joins an answer that was cut off to the reply that continues it.

A cut can fall inside a word or a number, and a model may skip or repeat some text when it goes on.
So it is asked to repeat the last words first, and the two parts are joined only where they overlap.
"""

from __future__ import annotations

_OVERLAP = 30  # Characters, before they are rounded up to whole words.
_LONGEST_WORD = 30


def last_words(text: str) -> str:
    start = max(len(text) - _OVERLAP, 0)
    earliest = max(start - _LONGEST_WORD, 0)
    space = max(text.rfind(gap, earliest, start + 1) for gap in " \n")
    if space >= 0:
        return text[space:].lstrip()
    return text if earliest == 0 else text[start:]  # Not every script has spaces.


def continued(begun: str, reply: str) -> str | None:
    """The answer so far, or None if `reply` does not take it any further."""
    ending = last_words(begun)
    for rest in (reply, reply.lstrip(".… ")):
        before, found, after = rest.partition(ending)
        if found and begun.endswith(before + found):
            return begun + after if after else None
    has_started_over = reply.startswith(begun[:_OVERLAP]) and not begun.startswith(reply)
    return reply if has_started_over else None
