"""A function and a sentence each check an answer. Set MODEL to use a real model."""

import os

from crewai_py import Agent, Crew, GuardrailError, Task, TaskOutput
from crewai_py.testing import MockLLM


def names_the_river(output: TaskOutput) -> bool | tuple[bool, str]:
    if "Seine" not in output.raw:
        return False, "Also say that the city lies on the Seine."
    return True


llm = os.environ.get("MODEL") or MockLLM(
    {
        "Guide": ["It is Paris.", "It is Paris, on the Seine."],
        "judge": [{"reason": "It names Paris.", "passed": True}],
    }
)
task = Task(
    "What is the capital of France? Answer in one short sentence.",
    guardrails=[names_the_river, "The answer names a city."],
)
try:
    print(Crew([Agent("Guide", llm=llm)], [task], verbose=True).kickoff())
except GuardrailError as error:
    raise SystemExit(f"No answer passed: {error.feedback}") from None
