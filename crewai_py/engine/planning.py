"""Plans written before the work: for a crew, and for one agent's task."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from crewai_py._util.frozen import changed
from crewai_py._util.text import render
from crewai_py.engine.checks import shape_of
from crewai_py.engine.history import TaskPrompt
from crewai_py.engine.loop import AgentLoop, answer_format
from crewai_py.engine.spec import AgentSpec, CrewSpec, TaskSpec
from crewai_py.errors import OutputError
from crewai_py.llm.messages import ToolSpec
from crewai_py.run.step import Step


@dataclass(eq=False, repr=False)
class Draft:
    plan: str
    ready: Annotated[bool, "Whether this plan is good enough to start on."]


async def plan_crew(parent: Step, crew: CrewSpec) -> str:
    planner = crew.agents[crew.planner]
    tasks = "\n\n".join(_outline(task, crew.agents.get(task.agent)) for task in crew.tasks)
    prompt = TaskPrompt(render(planner.prompts.plan_crew, tasks=tasks))
    return await planner.step(parent, "plan", "").run(functools.partial(_write, planner, prompt))


async def plan_task(
    parent: Step, agent: AgentSpec, prompt: TaskPrompt, tools: Sequence[ToolSpec]
) -> str:
    question = render(
        agent.prompts.plan_task,
        description=prompt.request,
        expected_output=prompt.expected_output,
        tools="\n".join(f"- {tool.name}: {tool.description}" for tool in tools),
    )
    planning = TaskPrompt(
        question,
        context=prompt.context,
        plan=prompt.plan,
        memories=prompt.memories,
        passages=prompt.passages,
        documents=prompt.documents,
        past=prompt.past,
        system=prompt.system,
    )
    work = _reason if agent.reasoning else _write
    return await parent.child("plan").run(functools.partial(work, agent, planning))


async def _write(agent: AgentSpec, prompt: TaskPrompt, step: Step) -> str:
    answer = await AgentLoop(step, agent, prompt, "plan").answer()
    step.content["output"] = answer.text
    return answer.text


async def _reason(agent: AgentSpec, prompt: TaskPrompt, step: Step) -> str:
    shape = shape_of(Draft)
    prompt = changed(prompt, answer_format=answer_format(agent, shape))
    loop = AgentLoop(step, agent, prompt, "plan")
    for _ in range(agent.max_reasoning_attempts):
        try:
            _, draft = await loop.typed_answer(shape, repairs=1)
        except OutputError as error:  # A plan in prose serves as well, and checks nothing.
            step.warn(f"The agent {agent.role!r} wrote no plan in JSON; its last reply is used.")
            draft = Draft(error.raw, ready=True)
        if draft.ready:
            break
        loop.tell(render(agent.prompts.plan_again))
    else:
        step.warn(f"The agent {agent.role!r} never called its plan ready; the last one is used.")
    step.content["output"] = draft.plan
    return str(draft.plan)


def _outline(task: TaskSpec, agent: AgentSpec | None) -> str:
    who = ""
    if agent:
        tools = ", ".join(tool.name for tool in task.tools_of(agent))
        who = f" ({agent.role}; tools: {tools})" if tools else f" ({agent.role})"
    return f"{task.name}{who}: {task.description}\n{task.expected_output}".strip()
