"""The four stages of a task in the JSON codec: how each may end, and the examples that teach it.

The name of the call that ends a task decides how readily a small model takes it. Offered "answer"
before it has a result, or after an error, it makes one up. The wording and the order here were
tuned on tests/benchmarks/small_model, so run that after any change.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from crewai_py.llm.messages import Message, ToolCall, ToolSpec

ANSWER = "answer"


@dataclass(frozen=True)
class Example:
    tools: Sequence[ToolSpec]
    task: str
    call: ToolCall
    then: str = ""
    """What needs the result of `call`, unless that ends the task."""
    results: Sequence[Message] = ()
    planned: str = ""
    """What was said to need the last of `results`."""


@dataclass(frozen=True, eq=False)
class Stage:
    ending: str
    """The name of the call that ends the task."""
    description: str
    examples: tuple[Example, ...]
    """Those of `FIRST` open every request, so that a server can cache them. Those of a later
    stage follow them, since the last examples count for most."""


def object_of(**properties: Any) -> dict[str, Any]:
    sealed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **sealed}


def _tool(name: str, description: str, **types: str) -> ToolSpec:
    return ToolSpec(name, description, object_of(**{k: {"type": v} for k, v in types.items()}))


def _call(name: str, **arguments: Any) -> ToolCall:
    return ToolCall(name, arguments)


def _result(call: ToolCall, text: str, failed: bool = False) -> list[Message]:
    return [Message("tool", text, answers=call, failed=failed)]


_BOOKS = [
    _tool("author", "The author of a book.", title="string"),
    _tool("birth_year", "The year in which a person was born.", person="string"),
]
_BUSES = [
    _tool("next_bus", "When the next bus leaves."),
    _tool("buy_ticket", "Buy a ticket.", stop="string"),
]
_CLUB = [_tool("chairperson", "The member who chairs the club this year.")]
_LOANS = [
    _tool("find_loan", "Look up a library loan.", loan_id="string"),
    _tool("renew_loan", "Renew a loan.", loan_id="string"),
]
_NOTES = [
    _tool("get_time", "The time of day."),
    _tool("delete_note", "Delete a note.", note_id="string"),
]
_RULES = [_tool("search_rules", "Search the library's rules.", query="string")]
_SONGS = [_tool("play_song", "Play a song.", title="string")]
_TRAILS = [
    _tool("length", "The length of a trail.", trail="string"),
    _tool("subtract", "Subtract b from a.", a="number", b="number"),
]
_BORN, _AUTHOR = "What is the birth year of Emma's author?", _call("author", title="Emma")
_DUE, _LOAN = "When is loan L-8 due?", _call("find_loan", loan_id="L-8")
_DUE_ON = _result(_LOAN, "Emma is due on 4 May. Return it at the front desk.")
_NO_LOAN = "ValueError: No loan '9'. The loans are L-8 and L-9."
_UNAIDED = "textbook_knowledge"

FIRST = Stage(
    _UNAIDED,
    "Do a task that none of the other functions is about.",
    (
        Example(_BOOKS, _BORN, _AUTHOR, "birth_year"),
        Example(_SONGS, "Name a yellow fruit.", _call(_UNAIDED, text="A banana.")),
        Example(_BUSES, "When does my bus go?", _call("next_bus"), ANSWER),
        Example(
            _RULES,
            "How long may members keep a book?",
            _call("search_rules", query="loan period"),
            ANSWER,
        ),
        Example(
            _NOTES,
            "Write a line to thank my neighbour Bo.",
            _call(_UNAIDED, text="Thank you for your help, Bo!"),
        ),
        Example(_CLUB, "Who chairs the club?", _call("chairperson"), ANSWER),
        Example(
            _TRAILS,
            "I have walked 12 km of the Ridgeway. How much is left?",
            _call("length", trail="Ridgeway"),
            "subtract",
        ),
        Example(_LOANS, _DUE, _LOAN, ANSWER),
    ),
)
NEXT = Stage(
    "stop_early",
    "Answer without that call.",
    (
        Example(
            _BOOKS,
            _BORN,
            _call("birth_year", person="Jane Austen"),
            ANSWER,
            _result(_AUTHOR, "Jane Austen"),
            planned="birth_year",
        ),
    ),
)
FAILED = Stage(
    "give_up",
    "Say why the task cannot be done.",
    (
        Example(
            _LOANS,
            "When is loan 9 due?",
            _call("find_loan", loan_id="L-9"),
            ANSWER,
            _result(_call("find_loan", loan_id="9"), _NO_LOAN, failed=True),
        ),
    ),
)
RESULT = Stage(
    ANSWER,
    "Give the final answer.",
    (
        Example(
            _LOANS,
            "When are loans L-8 and L-9 due?",
            _call("find_loan", loan_id="L-9"),
            ANSWER,
            _DUE_ON,
        ),
        Example(_LOANS, _DUE, _call(ANSWER, text="It is due on 4 May."), results=_DUE_ON),
    ),
)
