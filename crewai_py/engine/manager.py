"""The hierarchical process: a manager hands out a task, whole or in parts, and checks the work."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any

from crewai_py._util.frozen import changed
from crewai_py._util.text import render
from crewai_py.engine.checks import Check, Verdict, ask_for, shape_of
from crewai_py.engine.delegation import find_coworker, no_such_coworker, roster
from crewai_py.engine.history import TaskPrompt
from crewai_py.engine.prompts import Prompts
from crewai_py.engine.spec import AgentSpec, CrewSpec
from crewai_py.engine.structured import read_structured
from crewai_py.engine.task import TaskRun, answer_task
from crewai_py.outputs import TaskOutput
from crewai_py.run.step import Serializer, Step
from crewai_py.run.waves import side_by_side
from crewai_py.schema import InvalidValue, Shape

# A stored review that does not say is advisory: its run may have gone on from a rejection.
_REVIEW = Serializer[Verdict](asdict, lambda stored: Verdict(**{"advisory": True} | stored))
_FIX = 'Raise max_reviews, or take the last answer with Crew(on_max_reviews="accept").'
_APPROVAL = re.compile(
    r"(?:(?:(?:it|this|that|the \w+) (?:is|looks) |looks )?"
    r"(?:approved|accepted|acceptable|fine|good|great|excellent|correct|lgtm|ok|okay)"
    r"|no (?:changes|issues|problems|errors)(?: (?:are )?(?:needed|required|found))?"
    r"|(?:good|great|excellent) (?:work|job)|i approve)",
    re.I,
)
_OBJECTION = re.compile(
    r"n[o'’]t\b|\b(no|bad|denied|reject\w*|incorrect|incomplete|wrong|missing|lacks?|fails?|false|"
    r"too|but|however|except|should|must|needs?|please|revise|fix|add|"
    r"un(accept|approv)\w*)\b",
    re.I,
)


@dataclass
class Share:
    agent: str
    instructions: str = ""


@dataclass
class Assignment:
    """What is read, which is looser than what is asked for: one coworker, a list, or both."""

    skill: str = ""
    agent: str = ""
    instructions: str = ""
    must_be_split: bool = True
    assignments: list[Share] = field(default_factory=list)

    def shares(self) -> list[Share]:
        if self.assignments and (self.must_be_split or not self.agent):
            return self.assignments
        own = [share for share in self.assignments if share.agent == self.agent]
        return own or [Share(self.agent, self.instructions)]


@dataclass(kw_only=True)
class Review:
    feedback: Annotated[str, "What must change, if anything."] = ""
    approved: bool


async def manage(run: TaskRun, prompt: TaskPrompt) -> TaskOutput:
    task, crew, step = run.task, run.crew, run.step
    if task.agent:
        return await answer_task(run, prompt, _review(crew, prompt))
    manager = run.agent
    shares = await _assign(step, crew, manager, prompt)
    if len(shares) == 1:
        (output,) = await _hand_out(run, prompt, shares)
        return output
    # The task's type and checks are for the whole, which the manager puts together.
    if task.shape or task.guardrails or task.loop or manager.loop or task.human_input:
        step.update(is_checked=True)
    part = changed(task, shape=None, guardrails=(), loop=None, human_input=False)
    parts = await _hand_out(replace(run, task=part), prompt, shares)
    found = "".join(f"\n- {fact}" for each in parts for fact in each.facts)
    whole = changed(
        prompt,
        context=[*prompt.context, *((each.agent, each.raw) for each in parts)],
        facts=(prompt.facts + found).strip(),
        instructions=render(manager.prompts.combine),
    )
    return await answer_task(replace(run, task=changed(task, tools=())), whole)


async def _hand_out(
    run: TaskRun, prompt: TaskPrompt, shares: Mapping[AgentSpec, str]
) -> list[TaskOutput]:
    async def work(share: TaskRun) -> TaskOutput:
        own = changed(prompt, instructions=shares[share.agent])
        async with share.agent.timed(share.step).gate():
            review = _review(run.crew, own)
            output = await answer_task(share, own, review, is_aside=len(shares) > 1)
            share.step.content["output"] = output.raw
            return output._add_findings(share.step.span)

    wave = run.step.wave(len(shares), run.crew.max_workers)
    runs = []
    for agent, instructions in shares.items():
        step = agent.delegation(wave)
        if len(shares) == 1:  # The whole task is its own, and so is the state.
            step.update(state=run.step.context.state)
        step.content["request"] = instructions or prompt.description
        runs.append(replace(run, agent=agent, step=step, cache=run.cache.branch(), works=[]))
    jobs = [functools.partial(work, each) for each in runs]
    try:
        outputs = await side_by_side(wave, jobs, run.crew.max_workers)
    finally:
        run.works.extend(work for each in runs for work in each.works)
    if len(runs) == 1:
        run.step.update(state=runs[0].step.context.state)
    for each in runs:
        run.cache.merge(each.cache)
    return outputs


async def _assign(
    parent: Step, crew: CrewSpec, manager: AgentSpec, prompt: TaskPrompt
) -> dict[AgentSpec, str]:
    """Each coworker's instructions."""
    coworkers, prompts = crew.coworker_specs(), manager.prompts
    if len(coworkers) == 1:
        return {coworkers[0]: ""}
    question = render(
        prompts.assign,
        coworkers=roster(coworkers, prompts),
        description=f"{prompt.description}\n{prompt.message}".strip(),
        expected_output=prompt.expected_output,
    )
    by_role = {each.role: each for each in coworkers}
    shape = _assignment_shape(tuple(by_role))
    read = functools.partial(_read_assignment, coworkers, prompts)
    step = parent.child("assignment")
    async with step.gate():
        chosen = await ask_for(step, manager, question, shape, "assign", repairs=2, read=read)
        step.attrs["agents"] = [share["agent"] for share in chosen["assignments"]]
    shares: dict[AgentSpec, str] = {}
    for share in chosen["assignments"]:
        agent = by_role[share["agent"]]
        shares[agent] = f"{shares.get(agent, '')}\n{share['instructions']}".strip()
    return shares


def _read_assignment(coworkers: Sequence[AgentSpec], prompts: Prompts, text: str, _: Shape) -> Any:
    """With each role as the crew spells it. A bare role is an assignment too."""
    shape = shape_of(Assignment)
    given = shape.load(read_structured(text, shape)) if "{" in text else Assignment(agent=text)
    shares = given.shares()
    for share in shares:
        if not (coworker := find_coworker(share.agent, coworkers)):
            raise InvalidValue(no_such_coworker(share.agent, coworkers, prompts))
        share.agent = coworker.role
    # Only the list is used, but the loop holds the whole to the shape that was asked for.
    return {
        "skill": given.skill,
        "agent": shares[0].agent,
        "must_be_split": len(shares) > 1,
        "assignments": [vars(share) for share in shares],
    }


def _review(crew: CrewSpec, prompt: TaskPrompt) -> Check | None:
    if not crew.max_reviews:
        return None
    manager = crew.agents[crew.manager]

    async def judge(output: TaskOutput, step: Step) -> Verdict:
        question = render(
            manager.prompts.review,
            description=f"{prompt.description}\n{prompt.message}".strip(),
            instructions=prompt.instructions,
            expected_output=prompt.expected_output,
            answer=output.raw,
        )
        shape = shape_of(Review)
        review = await ask_for(step, manager, question, shape, "review", read=_read_review)
        feedback = review.feedback or "It does not do the task."
        return Verdict(review.approved, feedback, advisory=crew.on_max_reviews == "accept")

    return Check(manager.roles[0], judge, crew.max_reviews, manager, serializer=_REVIEW, fix=_FIX)


def _read_review(text: str, shape: Shape) -> Any:
    """Prose approves if it says nothing else, and rejects if it objects. The rest is unreadable."""
    try:
        return read_structured(text, shape)
    except InvalidValue:
        clauses = [each.strip() for each in re.split(r"[.,;!\n]", text) if each.strip()]
        others = [each for each in clauses if not _APPROVAL.fullmatch(each)]
        if "{" in text or (others and not any(map(_OBJECTION.search, others))):
            raise
        return {"approved": not others, "feedback": text if others else ""}


@functools.lru_cache(maxsize=64)
def _assignment_shape(roles: Sequence[str]) -> Shape:
    """The roles are an enum, so that a server which enforces schemas allows no other name.

    The order matters to a small model. It takes the first coworker unless it has named the skill,
    and it fills any list with the whole crew, so the list counts only after `must_be_split`.
    """
    role, text = {"enum": list(roles)}, {"type": "string"}
    share = {
        "type": "object",
        "properties": {"agent": role, "instructions": text},
        "required": ["agent"],
    }
    required = {"skill": text, "agent": role, "must_be_split": {"type": "boolean"}}
    shares = {"type": "array", "items": share, "maxItems": 2 * len(roles)}
    properties = {**required, "assignments": shares}
    return Shape({"type": "object", "properties": properties, "required": list(required)})
