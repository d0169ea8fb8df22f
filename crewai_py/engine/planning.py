"""Plans written before the work: for a crew, and for one agent's task."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from crewai_py.engine.cast import Job, Worker
from crewai_py.engine.loop import AgentLoop
from crewai_py.engine.questions import answer_format, shape_of
from crewai_py.engine.transcript import Brief
from crewai_py.llm.messages import ToolSpec
from crewai_py.prompts import render
from crewai_py.run.step import Step


@dataclass(eq=False, repr=False)
class Draft:
    plan: str
    ready: Annotated[bool, "Whether this plan is good enough to start on."]


async def plan_crew(parent: Step, planner: Worker, jobs: Sequence[Job]) -> str:
    tasks = "\n\n".join(map(_outline, jobs))
    brief = Brief(render(planner.prompts.plan_crew, tasks=tasks))
    return await planner.step(parent, "plan", "").gate(functools.partial(_write, planner, brief))


async def plan_task(
    parent: Step, worker: Worker, job: Job, brief: Brief, tools: Sequence[ToolSpec]
) -> str:
    """Empty unless the agent reasons, or has both tools and an agentic loop that plans."""
    loop = job.loop_of(worker)
    if not worker.agent.reasoning and not (loop and loop.plan and tools):
        return ""
    question = render(
        worker.prompts.plan_task,
        description="\n".join(filter(None, (brief.description, brief.message, brief.instructions))),
        expected_output=brief.expected_output,
        tools="\n".join(f"- {tool.name}: {tool.description}" for tool in tools),
    )
    planning = Brief(question, context=brief.context, plan=brief.plan, history=brief.history)
    planning.memories, planning.passages = brief.memories, brief.passages
    work = _reason if worker.agent.reasoning else _write
    return await parent.child("plan").gate(functools.partial(work, worker, planning))


async def _write(worker: Worker, brief: Brief, step: Step) -> str:
    answer = await AgentLoop(step, worker, brief, "plan").answer()
    step.content["output"] = answer.text
    return answer.text


async def _reason(worker: Worker, brief: Brief, step: Step) -> str:
    shape = shape_of(Draft)
    brief.answer_format = answer_format(worker, shape)
    loop = AgentLoop(step, worker, brief, "plan")
    for _ in range(worker.agent.max_reasoning_attempts):
        _, draft = await loop.typed_answer(shape, repairs=1)
        if draft.ready:
            break
        loop.tell(render(worker.prompts.plan_again))
    else:
        step.warn(f"The agent {worker.role!r} never called its plan ready; the last one is used.")
    step.content["output"] = draft.plan
    return str(draft.plan)


def _outline(job: Job) -> str:
    who = ""
    if job.worker:
        tools = ", ".join(tool.name for tool in job.tools_of(job.worker))
        who = f" ({job.worker.role}; tools: {tools})" if tools else f" ({job.worker.role})"
    return f"{job.name}{who}: {job.description}\n{job.expected_output}".strip()
