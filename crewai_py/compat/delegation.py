"""Delegation as CrewAI has it: two tools, and a manager who does each task by using them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

from crewai_py._util.json import Json
from crewai_py.engine.delegation import Delegate
from crewai_py.engine.history import TaskPrompt
from crewai_py.engine.spec import AgentSpec

MANAGER = {
    "role": "Crew Manager",
    "goal": "Get each task done well by the coworker who suits it.",
    "backstory": "You do no work yourself. You hand it out, check what comes back, and report it.",
}
NATIVE_KEYWORDS = frozenset({"max_reviews", "on_max_reviews", "max_delegation_depth"})
"""A crew that is given one of them delegates and manages as `crewai_py.Crew` does."""

_Role = Annotated[str, "The coworker's role."]
_Context = Annotated[str, "All that they need to know for it."]


class _ToCoworker(Delegate):
    asked: str
    """The argument that has the request."""

    def prompt_in(self, arguments: Json) -> TaskPrompt:
        """A manager cannot pass on the kickoff's files, so the coworker is given them."""
        return TaskPrompt(str(arguments[self.asked]), documents=self.crew.documents)

    def event_content(self, asker: AgentSpec, arguments: Json) -> Json:
        """With what the events of a tool's use have."""
        call = {"tool": self.name, "arguments": arguments, "asker": asker.role}
        return super().event_content(asker, arguments) | call


class _DelegateWork(_ToCoworker):
    asked = "task"
    name = "delegate_work_to_coworker"
    description = "Have a coworker do a task. They know only what you tell them. Coworkers:\n"

    def run(self, task: str, context: _Context = "", coworker: _Role = "") -> None:  # type: ignore[override]
        """Only its signature is used."""


class _AskQuestion(_ToCoworker):
    asked = "question"
    name = "ask_question_to_coworker"
    description = "Ask a coworker a question. They know only what you tell them. Coworkers:\n"

    def run(self, question: str, context: _Context = "", coworker: _Role = "") -> None:  # type: ignore[override]
        """Only its signature is used."""


def delegation_tools(only: Sequence[str] = ()) -> list[Delegate]:
    """`only` has the declared roles of those who may be asked, if not everyone."""
    kinds: list[type[Delegate]] = [_DelegateWork, _AskQuestion]
    tools = [kind.described_as(kind.description) for kind in kinds]
    for tool in tools:
        tool.only = only
    return tools
