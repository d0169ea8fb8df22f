"""Opens the sources of a run's tools, and gives each tool a name that is its alone."""

from __future__ import annotations

import copy
import functools
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

from crewai_py.engine.cast import Job, Team, Worker
from crewai_py.engine.delegation import DELEGATE
from crewai_py.run.asking import require_person
from crewai_py.run.step import PLAIN_EFFECT, Step
from crewai_py.tools.base import Tool, loose_name, portable_name
from crewai_py.tools.source import ToolSource


@asynccontextmanager
async def connected(step: Step, team: Team, jobs: Sequence[Job]) -> AsyncIterator[None]:
    async with AsyncExitStack() as closing:
        await _connect(step, team, jobs, closing)
        yield
        await step.save()  # Closing a connection can take seconds.


async def _connect(step: Step, team: Team, jobs: Sequence[Job], closing: AsyncExitStack) -> None:
    """Agents that share a source share its connection."""
    workers = [worker for worker in team.workers.values() if worker.agent.mcps]
    sources = dict.fromkeys(source for worker in workers for source in worker.agent.mcps)
    tools = {each: await _tools_of(each, step, closing) for each in sources}
    for worker in workers:
        offered = [(source, tool) for source in worker.agent.mcps for tool in tools[source]]
        worker.source_tools = _told_apart(offered, _taken_names(worker, jobs))
        names = Counter((source.name, tool.name) for source, tool in offered)
        if step.scope.record and (twins := [name for (name, _), n in names.items() if n > 1]):
            step.warn(
                f"Two servers are named {twins[0]!r}, so a resume can tell their tools apart only "
                "by their order. Give each its own name=."
            )


async def _tools_of(source: ToolSource, parent: Step, closing: AsyncExitStack) -> Sequence[Tool]:
    step = parent.child("connect", source.name)
    if not step.is_only_read():
        return await step.gate(functools.partial(_open, source, closing))
    if not step.will_replay(PLAIN_EFFECT):
        return ()
    return source._rebuilt(await step.keep(PLAIN_EFFECT, None))


async def _open(source: ToolSource, closing: AsyncExitStack, step: Step) -> Sequence[Tool]:
    toolset = await closing.enter_async_context(source._opened())
    for warning in toolset.warnings:
        step.warn(warning)
    for tool in toolset.tools:
        if tool.requires_approval:
            require_person(step, f"The tool {tool.name!r} requires approval")
    step.attrs["tools"] = len(toolset.tools)
    if not step.will_replay(PLAIN_EFFECT):
        await step.commit(PLAIN_EFFECT, toolset.catalog)
    return toolset.tools


def _taken_names(worker: Worker, jobs: Sequence[Job]) -> set[str]:
    names = [tool.name for tools in worker.declared_tools(jobs) for tool in tools]
    return set(map(_as_heard, [DELEGATE, *names]))


def _told_apart(offered: Sequence[tuple[ToolSource, Tool]], taken: set[str]) -> list[Tool]:
    counts = Counter(_as_heard(tool.name) for _, tool in offered) + Counter(taken)
    taken = taken | counts.keys()
    tools = []
    for source, tool in offered:
        if counts[_as_heard(tool.name)] > 1:
            stem = portable_name(f"{source.name}_{tool.name}")
            tool, number = copy.copy(tool), 1
            tool.name = stem
            while _as_heard(tool.name) in taken:
                number += 1
                tool.name = f"{stem[:58]}_{number}"
            taken.add(_as_heard(tool.name))
        tools.append(tool)
    return tools


def _as_heard(name: str) -> str:
    return loose_name(portable_name(name))
