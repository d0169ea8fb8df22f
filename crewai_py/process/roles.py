"""Tells a resumed run's agents which roles they had before, so that a role may be reworded.

Recorded replies name a coworker by role, and so do the keys of delegated work.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from crewai_py.engine.cast import Job, Team, Worker
from crewai_py.run.step import Step


def recall_roles(step: Step, team: Team, jobs: Sequence[Job]) -> None:
    if not (record := step.scope.record):
        return
    workers = list(team.workers.values())
    roster, at_work = record.rosters.get(step.key), record.agents_at_work.get(step.key, {})
    gone = list(roster or ([role] for role in at_work))
    new = _without_namesakes(workers, gone)
    if roster and len(new) == len(gone):
        for worker in new:
            worker.former_roles = gone.pop(0)
    else:
        _match_by_tools(new, gone, at_work, jobs)
    # Those who have gone stay on it, since their removal may be undone.
    roles = [list(dict.fromkeys(worker.roles)) for worker in workers] + gone
    if roles[1:] and roles != roster:
        record.add({"type": "roster", "step": step.key, "roles": roles})


def _without_namesakes(workers: Sequence[Worker], recorded: list[list[str]]) -> list[Worker]:
    """The workers whose roles are new. The others take their entries out of `recorded`."""
    new = []
    for worker in workers:
        if own := next((roles for roles in recorded if worker.role in roles), None):
            recorded.remove(own)
            worker.former_roles = own
        else:
            new.append(worker)
    return new


def _match_by_tools(
    new: list[Worker],
    gone: list[list[str]],
    called: Mapping[str, Collection[str]],
    jobs: Sequence[Job],
) -> None:
    """Where position says nothing: a role goes to the only new agent with the tools it called."""
    for roles in list(gone):
        tools = {name for role in roles for name in called.get(role, ())}
        able = [each for each in new if each.agent.mcps or tools <= _tool_names(each, jobs)]
        if len(able) == 1:
            new.remove(able[0])
            gone.remove(roles)
            able[0].former_roles = roles


def _tool_names(worker: Worker, jobs: Sequence[Job]) -> set[str]:
    return {tool.name for tools in worker.declared_tools(jobs) for tool in tools}
