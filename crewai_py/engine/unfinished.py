"""An unfinished answer: how its parts are joined, and the errors that carry it."""

from __future__ import annotations

from collections.abc import Sequence

from crewai_py.engine.parsers import Answer
from crewai_py.engine.tools import listed
from crewai_py.errors import CrewError, LimitExceeded, OutputError

_OVERLAP = 30  # Characters, before they are rounded up to whole words.
_LONGEST_WORD = 30


# A cut can fall inside a word or a number, and a model may skip or repeat some text when it goes
# on. So it is asked to repeat the last words first, and the parts are joined where they overlap.


def last_words(text: str) -> str:
    start = max(len(text) - _OVERLAP, 0)
    earliest = max(start - _LONGEST_WORD, 0)
    space = max(text.rfind(gap, earliest, start + 1) for gap in " \n")
    if space >= 0:
        return text[space:].lstrip()
    return text if earliest == 0 else text[start:]  # Not every script has spaces.


def joined_parts(begun: str, reply: str) -> str | None:
    """The answer so far, or None if `reply` does not take it any further."""
    ending = last_words(begun)
    for rest in (reply, reply.lstrip(".… ")):
        before, found, after = rest.partition(ending)
        if found and begun.endswith(before + found):
            return begun + after if after else None
    has_started_over = reply.startswith(begun[:_OVERLAP]) and not begun.startswith(reply)
    return reply if has_started_over else None


def no_answer(who: str, said: str) -> CrewError:
    return OutputError(
        f"{who} kept giving replies with no answer and no usable tool call. "
        "If they were cut off, raise the model's max_tokens; or try another tool_mode.",
        raw=said,
    )


def out_of_turns(who: str, said: str, max_iter: int) -> CrewError:
    return LimitExceeded(
        f"{who} had not finished after max_iter={max_iter} turns. "
        "Raise max_iter, or split the task. Its best answer is in this error's `raw`, and "
        'Agent(on_max_iter="accept") settles for that.',
        limit="max_iter",
        raw=said,
    )


def cut_off(who: str, said: str) -> CrewError:
    return OutputError(
        f"{who} was cut off by the token limit, and could neither finish its answer nor "
        "give a shorter one. Raise the model's max_tokens, or ask for less. What it wrote is "
        "in this error's `raw`.",
        raw=said,
    )


def invalid_answer(
    who: str, answer: Answer, problems: Sequence[str], attempts: int, *, is_task: bool
) -> CrewError:
    fix = "Raise max_repairs=, or simplify the type." if is_task else "Try a larger model."
    if answer.cut_off:
        fix = "Raise the model's max_tokens."
    return OutputError(
        f"{who} gave no valid JSON in {attempts} attempts:\n"
        f"{listed(problems)}\nThe last reply is in this error's `raw`. {fix}",
        raw=answer.text,
        problems=problems,
    )
