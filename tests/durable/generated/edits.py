"""Changes to a program between attempts."""

import copy
from collections.abc import Callable
from typing import NamedTuple

from .programs import (
    Agent,
    Body,
    Call,
    Crew,
    Flow,
    Job,
    Kickoffs,
    Program,
    Solo,
    Step,
    Task,
    Tool,
    locate,
    walk,
)


class Edit(NamedTuple):
    kind: str
    target: str

    def __repr__(self):
        return f"{self.kind} ({self.target})"


class Kind(NamedTuple):
    of: type | tuple[type, ...]
    change: Callable
    """Of the part and its parent."""
    fits: Callable = lambda part, parent: True
    keeps_result: bool = True


def setting(name, value):
    return lambda part, _: setattr(part, name, value)


def rewording(name):
    return lambda part, _: setattr(part, name, f"new_{getattr(part, name)}")


def reversing(name):
    return lambda part, _: getattr(part, name).reverse()


def replace_agent(agent, _):
    agent.role, agent.goal, agent.model = f"Successor of {agent.id}", "Take over", "other"


def siblings(part, parent):
    return next(each for each in vars(parent).values() if isinstance(each, list) and part in each)


def remove(part, parent):
    siblings(part, parent).remove(part)


def new_work(beside):
    """A tool, and the actions of a job that calls it."""
    tool = Tool(f"tool_{beside.id}", f"tool_{beside.id}")
    return tool, [Call(f"call_{beside.id}", tool.id)]


def insert_task(task, crew):
    tool, actions = new_work(task)
    crew.agents[0].tools.append(tool)
    id, job = f"before_{task.id}", Job(f"job_{task.id}", crew.agents[0].id, actions)
    crew.tasks.insert(crew.tasks.index(task), Task(id, id, job, task.parallel))


def insert_step(step, flow):
    tool, actions = new_work(step)
    id = f"before_{step.id}"
    agent = Agent(f"agent_{id}", "Newcomer", tools=[tool])
    solo = Solo(f"solo_{id}", agent, Job(f"job_{id}", agent.id, actions))
    body = Body(f"body_{id}", [Kickoffs(f"k_{id}", "sequence", [(None, "")], solo)])
    flow.steps.insert(flow.steps.index(step), Step(id, id, body, step.wave - 0.5))


def is_inner(part, parent):
    return isinstance(parent, Kickoffs)


def can_reorder(kickoffs, _):
    return len(set(kickoffs.cases)) > 1 and kickoffs.way != "conversation"


# The manual allows these, so a run must simply go on.
OF_AGENTS = {
    "reword the role": Kind(Agent, rewording("role")),
    "reword the goal": Kind(Agent, rewording("goal")),
    "add a backstory": Kind(Agent, setting("backstory", "You are thorough.")),
    "change the model": Kind(Agent, rewording("model")),
    "change the prompts": Kind(Agent, setting("own_prompts", True)),
    "replace the agent": Kind(Agent, replace_agent),
}
OF_ORDER = {
    "reverse the cases": Kind(Kickoffs, reversing("cases"), can_reorder),
    "reverse the kickoffs": Kind(Body, reversing("kickoffs"), lambda body, _: body.kickoffs[1:]),
}
OF_STRUCTURE = {
    "rename the crew or flow": Kind((Crew, Flow), rewording("name")),
    "rename the task": Kind(Task, rewording("name")),
    "rename the step": Kind(Step, rewording("name")),
    "rename the tool": Kind(Tool, rewording("name")),
    "add an input": Kind((Program, Kickoffs), setting("extra_input", True)),
    "stamp the inputs": Kind(Kickoffs, setting("stamped", True)),
    "reword the message": Kind(Solo, setting("wording", "Please do"), is_inner),
    # A crew needs a task that completes, and its first always does.
    "remove the task": Kind(Task, remove, lambda task, crew: task != crew.tasks[0], False),
    "remove the step": Kind(Step, remove, keeps_result=False),
    "remove the tool": Kind(Tool, remove, keeps_result=False),
    "remove the kickoffs": Kind(Kickoffs, remove, keeps_result=False),
    "remove the first case": Kind(Kickoffs, lambda k, _: k.cases.pop(0), can_reorder, False),
    "remove the guardrail": Kind(
        Task, setting("guardrail", False), lambda task, _: task.guardrail, False
    ),
    "insert a task": Kind(Task, insert_task, keeps_result=False),
    "insert a step": Kind(Step, insert_step, keeps_result=False),
}
KINDS = OF_AGENTS | OF_ORDER | OF_STRUCTURE


def choose(rng, program, kinds):
    """An edit of one of `kinds`, or None if none fits."""
    for name in rng.sample(list(kinds), len(kinds)):
        kind = kinds[name]
        targets = [
            part.id
            for part, above in walk(program)
            if isinstance(part, kind.of) and kind.fits(part, above[-1] if above else None)
        ]
        if targets:
            return Edit(name, rng.choice(targets))
    return None


def edited(program, edits):
    program = copy.deepcopy(program) if edits else program
    for edit in edits:
        part, above = locate(program, edit.target)
        if part:  # An earlier edit may have removed it.
            KINDS[edit.kind].change(part, above[-1] if above else None)
    return program
