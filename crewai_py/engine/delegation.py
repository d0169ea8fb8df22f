"""Lets an agent hand a request to a coworker."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

from crewai_py._util.frozen import changed
from crewai_py._util.json import Json
from crewai_py._util.text import render
from crewai_py.engine.handoffs import HandoffLoop
from crewai_py.engine.history import TaskPrompt
from crewai_py.engine.loop import briefed
from crewai_py.engine.model import open_token_stream
from crewai_py.engine.prompts import Prompts
from crewai_py.engine.spec import DELEGATE, AgentSpec, CrewSpec
from crewai_py.engine.tool_call import OUTCOME_SERIALIZER, Outcome
from crewai_py.engine.tools import EngineTool, Toolbox, ToolCache
from crewai_py.errors import CrewError, public_description
from crewai_py.outputs import ToolTrace
from crewai_py.run.step import Step
from crewai_py.tools.base import Tool, loose_name

# The asker went on from a failure, so a resume must meet the same one. A success just replays.
_FAILURE = changed(OUTCOME_SERIALIZER, is_automatic=False)


def toolbox_for(
    crew: CrewSpec, chain: Sequence[AgentSpec], tools: Sequence[Tool], cache: ToolCache
) -> Toolbox:
    """The tools of the last of `chain`, in which each agent was asked by the one before.

    Nobody in the chain is offered as a coworker, so there are no cycles.
    """
    agent = chain[-1]
    declared = [tool for tool in tools if isinstance(tool, Delegate)]
    tools = [*(tool for tool in tools if tool not in declared), *agent.extra_tools]
    may_ask = agent.allow_delegation and len(chain) <= crew.max_delegation_depth
    others = [each for each in crew.coworker_specs() if may_ask and each not in chain]
    for given in declared or [Delegate.described_as("")]:
        if coworkers := [x for x in others if not given.only or x.declared_role in given.only]:
            listed, tool = roster(coworkers, agent.prompts), copy.copy(given)
            told = render(agent.prompts.delegate, coworkers=listed)
            tool.description = given.description + listed if declared else told
            tool.crew, tool.chain, tool.coworkers, tool.tool_cache = crew, chain, coworkers, cache
            tool.branches = {}
            tools.append(tool)
    return Toolbox(agent, tools, cache)


class Delegate(EngineTool):
    """A subclass among an agent's tools stands in for this one, with a signature of its own."""

    name = DELEGATE
    only: Sequence[str] = ()
    """The declared roles of those whom it may ask, if not everyone."""

    crew: CrewSpec
    chain: Sequence[AgentSpec]
    coworkers: Sequence[AgentSpec]
    tool_cache: ToolCache
    branches: dict[str, ToolCache]
    """By call, since calls may run side by side."""

    def run(
        self,
        coworker: Annotated[str, "The coworker's role."],
        request: Annotated[str, "What they should do or answer."],
        context: Annotated[str, "All that they need to know for it."] = "",
    ) -> None:
        """Only its signature is used."""

    def prompt_in(self, arguments: Json) -> TaskPrompt:
        return TaskPrompt(str(arguments["request"]))

    def event_content(self, asker: AgentSpec, arguments: Json) -> Json:
        return {"request": self.prompt_in(arguments).description}

    def _may_overlap(self, arguments: Any) -> bool:
        """If every tool that the request may lead to does."""
        role = arguments.get("coworker") if isinstance(arguments, dict) else None
        coworker = find_coworker(role, self.coworkers) if isinstance(role, str) else None
        reached = [coworker] if coworker else []
        for agent in reached:
            if agent.remote or not all(each._may_overlap(None) for each in agent.tools):
                return False
            others = [self.crew.agents[key] for key in agent.handoffs]
            others += self.coworkers if agent.allow_delegation else ()
            reached += [each for each in dict.fromkeys(others) if each not in reached]
        return bool(reached)

    def commit(self, step: Step, outcome: Outcome) -> None:
        if branch := self.branches.pop(step.key, None):
            self.tool_cache.merge(branch)

    async def perform(self, step: Step, agent: AgentSpec, arguments: Json) -> Outcome:
        role = arguments.get("coworker", "")
        is_implied = not role and len(self.coworkers) == 1
        coworker = self.coworkers[0] if is_implied else find_coworker(role, self.coworkers)
        if coworker is None:
            told = no_such_coworker(role, self.coworkers, agent.prompts)
            return Outcome(told, failed=True)
        context = [(agent.role, arguments["context"])] if arguments.get("context") else []
        prompt = changed(self.prompt_in(arguments), context=context)
        delegation = coworker.delegation(step)
        delegation.content.update(self.event_content(agent, arguments))
        cache = self.branches[step.key] = self.tool_cache.branch()
        work = functools.partial(self._work, coworker, prompt, cache)
        try:
            return await coworker.timed(delegation).run(work, _FAILURE)
        except CrewError as error:
            step.check()
            delegation.warn_of(f"A request to {coworker.role!r} failed.", error)
            why = failure_of_agent(error, delegation.span.findings_of(ToolTrace), agent.prompts)
            told = render(agent.prompts.tool_failed, name=self.name, error=why)
            return await delegation.commit_failure(_FAILURE, Outcome(told, failed=True), error)

    async def _work(
        self, coworker: AgentSpec, prompt: TaskPrompt, cache: ToolCache, step: Step
    ) -> Outcome:
        def toolbox_of(agent: AgentSpec) -> Toolbox:
            return toolbox_for(self.crew, [*self.chain, agent], agent.tools, cache)

        step.compare(lambda: coworker.given(coworker.tools))
        prompt = await briefed(step, coworker, prompt)
        tokens = open_token_stream(step, coworker, is_aside=True)
        toolbox = toolbox_of(coworker)
        loop = HandoffLoop(
            step, coworker, prompt, "delegation", toolbox, tokens, self.crew, toolbox_of
        )
        answer = await loop.answer()
        step.content["output"] = answer.text
        return Outcome(answer.text)


def failure_of_agent(error: Exception, traces: Iterable[ToolTrace], prompts: Prompts) -> str:
    """With the tools that it had run, or its caller would just ask for all of it again."""
    ran = ", ".join(dict.fromkeys(each.tool for each in traces if each.step and not each.failed))
    return f"{public_description(error)} {render(prompts.agent_had_run, tools=ran)}".strip()


def roster(coworkers: Sequence[AgentSpec], prompts: Prompts) -> str:
    lines = (render(prompts.coworker, role=each.role, goal=each.goal) for each in coworkers)
    return "\n".join(" ".join(line.split()).removesuffix(":") for line in lines)


def find_coworker(role: str, coworkers: Sequence[AgentSpec]) -> AgentSpec | None:
    """By role, whatever the case, quotes and spacing; or the only one that it is in or names.

    A recorded reply may have a role that has been reworded since.
    """
    wanted = loose_name(role)
    words = {loose_name(word) for word in role.split()} - {"", "the"}
    tests: list[Callable[[str], bool]] = [
        lambda own: loose_name(own) == wanted,
        lambda own: bool(words) and words <= set(map(loose_name, own.split())),
        lambda own: _words(own) in _words(role),
    ]
    for test in tests:
        if found := [each for each in coworkers if any(map(test, each.roles))]:
            return found[0] if len(found) == 1 else None
    return None


def _words(text: str) -> str:
    words = [word for word in map(loose_name, text.split()) if word]
    return f" {' '.join(words)} "


def no_such_coworker(role: str, coworkers: Sequence[AgentSpec], prompts: Prompts) -> str:
    choices = ", ".join(each.role for each in coworkers)
    return render(prompts.coworker_unknown, name=repr(role[:100]), choices=choices)
