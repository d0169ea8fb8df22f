"""Answers questions about a folder of documents, and names its sources.

    python3 -m examples.ask_documents [FOLDER QUESTION...]

Set MODEL to use a real model. Without one, a mock repeats the best passage.
"""

import os
import sys
from pathlib import Path

from crewai_py import Agent, CrewError, grounded
from crewai_py.knowledge import Knowledge
from crewai_py.testing import MockLLM

HANDBOOK = Path(__file__).parent / "data" / "handbook"
QUESTIONS = [
    "How many days of holiday do I get?",
    "How many desks does the Porto office have?",
    "How long must a password be?",
]


def main(folder: str | Path, *questions: str) -> None:
    if not questions:
        sys.exit(__doc__)
    knowledge = Knowledge(folder, limit=3)
    for question in questions:
        passages = knowledge.search(question)
        print(f"Q: {question}")
        if not passages:  # A model that is shown nothing would only guess.
            print("A: The documents say nothing about that.\n")
            continue
        llm = os.environ.get("MODEL") or MockLLM([passages[0].text])
        clerk = Agent("Clerk", "Answer briefly, from the documents", llm=llm, knowledge=knowledge)
        answer = clerk.kickoff(question, guardrails=[grounded()])
        print(f"A: {answer}", *(f"   from {fact.source_org}" for fact in answer.facts), sep="\n")
        print()
    print(*knowledge.ingest(lazy=True).warnings, sep="\n", file=sys.stderr)


sys.stdout.reconfigure(errors="replace")  # Not every console can show every character.
try:
    main(*sys.argv[1:] or [HANDBOOK, *QUESTIONS])
except CrewError as error:
    sys.exit(f"Error: {error}")
