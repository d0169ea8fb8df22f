"""Tries `grounded()` on one source and one answer."""

import re

from crewai_py import GuardrailError, grounded
from crewai_py.testing import ToolCall
from tests.support.crews import crew_of


def unfounded(source, answer, **options):
    """The feedback of `grounded()`, or None if the answer passes."""

    def look():
        return source

    task = {"guardrail": grounded(max_retries=0, **options)}
    try:
        crew_of([ToolCall("look"), answer], [look], task=task).kickoff()
    except GuardrailError as error:
        return error.feedback
    return None


def read_pairs(path):
    """Each line's source, its answer, and whether the answer is right."""
    pairs = []
    for line in path.read_text(encoding="utf-8").splitlines():
        if line and not line.startswith("#"):
            line = line.replace(r"\n", "\n").replace(r"\r", "\r").replace(r"\t", "\t")
            source, verdict, answer = re.split(" (=>|!>) ", line)
            pairs.append((source, answer, verdict == "=>"))
    return pairs
