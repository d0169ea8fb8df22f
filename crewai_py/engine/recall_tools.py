"""The tools that come with an agent's memory and knowledge. None of them takes a scope."""

from __future__ import annotations

import copy
from typing import Annotated, Any

from crewai_py.engine.cast import Worker
from crewai_py.engine.memorize import MAX_NOTE_CHARS, take_note
from crewai_py.engine.recall import recall_memories
from crewai_py.engine.tool_call import Outcome
from crewai_py.engine.toolbox import AgentTool, prototype
from crewai_py.prompts import render
from crewai_py.run.step import Step
from crewai_py.tools.base import Tool


def recall_tools(worker: Worker) -> list[Tool]:
    searched = [each for each in worker.knowledge if each.mode != "prompt"]
    tools = [
        each.as_tool(name=f"search_knowledge_{number}".removesuffix("_1"))
        for number, each in enumerate(searched, 1)
    ]
    if worker.memory and worker.memory.tools:
        for kind, text in ((Remember, worker.prompts.remember), (Recall, worker.prompts.recall)):
            tool = copy.copy(prototype(kind))
            tool.description, tool.worker = render(text), worker
            tools.append(tool)
    return tools


class MemoryTool(AgentTool):
    """Memories are a model's words, so like a coworker's they are no evidence for `grounded`."""

    worker: Worker


class Remember(MemoryTool):
    name = "remember"

    def run(self, text: Annotated[str, "One fact, in a full sentence."]) -> None:
        """Only its signature is used."""

    async def perform(self, step: Step, arguments: dict[str, Any]) -> Outcome:
        text, prompts = arguments["text"].strip(), self.worker.prompts
        if not 0 < len(text) <= MAX_NOTE_CHARS:
            error = f"the text must have 1 to {MAX_NOTE_CHARS} characters"
            return Outcome(render(prompts.tool_failed, name=self.name, error=error), failed=True)
        take_note(step, text)
        return Outcome(render(prompts.remembered))


class Recall(MemoryTool):
    name = "recall_memory"

    def run(self, query: Annotated[str, "A few words that the memory would hold."]) -> None:
        """Only its signature is used."""

    async def perform(self, step: Step, arguments: dict[str, Any]) -> Outcome:
        found = await recall_memories(step, self.worker, arguments["query"])
        return Outcome(found or render(self.worker.prompts.nothing_recalled))
