"""Lets an agent hand a request to a coworker."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Annotated, Any

from crewai_py.engine.cast import Team, Worker, find_worker, no_such_worker, roster
from crewai_py.engine.feed import feed_for
from crewai_py.engine.loop import AgentLoop
from crewai_py.engine.recall import informed
from crewai_py.engine.tool_call import KEEP_OUTCOME, Outcome
from crewai_py.engine.tool_memory import ToolMemory
from crewai_py.engine.toolbox import AgentTool, Toolbox, prototype
from crewai_py.engine.transcript import Brief
from crewai_py.errors import CrewError, public_description
from crewai_py.prompts import render
from crewai_py.run.step import Step
from crewai_py.tools.base import Tool

DELEGATE = "delegate_to_coworker"

# The asker went on from a failure, so a resume must meet the same one. A success just replays.
_KEEP_FAILURE = dataclasses.replace(KEEP_OUTCOME, by_itself=False)


def toolbox_for(
    team: Team, chain: Sequence[Worker], tools: Sequence[Tool], memory: ToolMemory
) -> Toolbox:
    """The tools of the last of `chain`, in which each agent was asked by the one before.

    Nobody in the chain is offered as a coworker, so there are no cycles.
    """
    worker = chain[-1]
    tools = [*tools, *worker.recall_tools]
    if worker.agent.allow_delegation and len(chain) <= team.max_delegation_depth:
        coworkers = [each for each in team.coworkers if each not in chain]
        if coworkers:
            tools = [*tools, prototype(Delegate).bound(team, chain, coworkers, memory)]
    return Toolbox(worker, tools, memory)


class Delegate(AgentTool):
    name = DELEGATE

    def run(
        self,
        coworker: Annotated[str, "The coworker's role."],
        request: Annotated[str, "What they should do or answer."],
        context: Annotated[str, "All that they need to know for it."] = "",
    ) -> None:
        """Only its signature is used."""

    def bound(
        self, team: Team, chain: Sequence[Worker], coworkers: Sequence[Worker], memory: ToolMemory
    ) -> Delegate:
        tool, prompts = copy.copy(self), chain[-1].prompts
        tool.description = render(prompts.delegate, coworkers=roster(coworkers, prompts))
        tool._team, tool._chain, tool._coworkers, tool._memory = team, chain, coworkers, memory
        return tool

    _team: Team
    _chain: Sequence[Worker]
    _coworkers: Sequence[Worker]
    _memory: ToolMemory

    async def perform(self, step: Step, arguments: dict[str, Any]) -> Outcome:
        asker = self._chain[-1]
        coworker = find_worker(arguments["coworker"], self._coworkers)
        if coworker is None:
            told = no_such_worker(arguments["coworker"], self._coworkers, asker.prompts)
            return Outcome(told, failed=True)
        context = [(asker.role, arguments["context"])] if arguments.get("context") else []
        brief = Brief(arguments["request"], context=context)
        delegation = coworker.delegation(step)
        delegation.content["request"] = brief.description
        work = functools.partial(self._work, coworker, brief)
        try:
            return await coworker.work(delegation, work, _KEEP_FAILURE)
        except CrewError as error:
            step.check()
            delegation.warn_of(f"A request to {coworker.role!r} failed.", error)
            told = render(asker.prompts.tool_failed, name=DELEGATE, error=public_description(error))
            return await delegation.commit_failure(_KEEP_FAILURE, Outcome(told, failed=True), error)

    async def _work(self, coworker: Worker, brief: Brief, step: Step) -> Outcome:
        step.compare(lambda: coworker.given(coworker.tools))
        chain = [*self._chain, coworker]
        toolbox = toolbox_for(self._team, chain, coworker.tools, self._memory)
        brief = await informed(step, coworker, brief)
        feed = feed_for(step, coworker, aside=True)
        answer = await AgentLoop(step, coworker, brief, "delegation", toolbox, feed).answer()
        step.content["output"] = answer.text
        return Outcome(answer.text)
