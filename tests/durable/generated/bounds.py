"""Where the library is known to do less than the ideal, and the checks therefore ask less."""

from .edits import OF_AGENTS, OF_ORDER
from .programs import Body, Crew, Flow, Job, Kickoffs, Program, Task, Tool, locate, parts_of


def may_diverge(program, edit):
    """An edit of an agent may not, even one that replaces it: an agent with the message, the owner
    and the tools of a recorded one is taken to be that one reworded."""
    if edit.kind in OF_ORDER:
        return not _may_go_ahead(locate(program, edit.target)[0])
    return edit.kind not in OF_AGENTS


def _may_go_ahead(part):
    """In sequential code, a kickoff goes ahead of a recorded one only if it is plainly other work.

    That is so if it is for another owner. For the same owner, it must be of the same agent or
    crew, and its first effect must be the call that the other made, for a case from its own inputs.
    """
    if isinstance(part, Body):
        owners = [{owner for owner, _ in each.cases} for each in part.kickoffs]
        return len(set.union(*owners)) == sum(map(len, owners))
    if isinstance(part, Kickoffs) and part.way == "sequence":
        owners = {owner for owner, _ in part.cases}
        return len(owners) == len(part.cases) or _only_calls_tools_in_turn(part.target)
    return True


def _only_calls_tools_in_turn(target):
    return not (
        isinstance(target, Flow)
        or any(tool.body for tool in parts_of(target, Tool))
        or any(task.parallel or task.callback or task.review for task in parts_of(target, Task))
        or any(job.shares for job in parts_of(target, Job))
    )


def may_precede_divergence(program, edits, effect):
    """Whether an attempt may make `effect` before it finds that `edits` have lost a recorded one.

    It may if its work goes ahead of an edited part: a kickoff for another owner or case, a task or
    step that has a worker while the part is queued, or another row of a batch. So may a task or
    step that is inserted before a part that another edit has changed.
    """
    if len(edits) > 1 and any(edit.kind.startswith("insert") for edit in edits):
        return True
    located = [locate(program, edit.target) for edit in edits]
    around = [each for part, above in located for each in (*above, part)]
    return any(_lets_work_go_ahead(each) and locate(each, effect.id)[0] for each in around)


def may_strand(program, edits, effects):
    """Whether an attempt with these edits and effects may leave a run that no code can finish.

    One edit can let work go ahead while a second changes that work. Its effects then need the new
    code, and those that it overtook need the old.
    """
    edits = [edit for edit in edits if edit.kind not in OF_AGENTS]
    return len(edits) > 1 and any(may_precede_divergence(program, edits, e) for e in effects)


def _lets_work_go_ahead(part):
    if isinstance(part, Program):
        return bool(part.rows)
    if isinstance(part, Body):
        cases = [{*each.cases} for each in part.kickoffs]
        return len({owner for each in cases for owner, _ in each}) > 1
    if isinstance(part, Kickoffs):
        return len(part.cases) > 1
    if isinstance(part, Crew):
        return part.max_workers < len(part.tasks)
    return isinstance(part, Flow) and bool(part.max_workers)


def absorbs_outage(program, job):
    """Whether the run goes on without a job whose model is down, and so has another result."""
    for part in locate(program, job)[1]:
        match part:
            case Tool() | Job(shares=[]) | Crew(fail_fast=False) | Kickoffs(catches=True):
                return True
    return False


def may_fail_again(program, job):
    """Whether a later attempt may replay the failure that an outage gave this job.

    That is so if the run went on from it, or may have: a pool's job that was submitted after the
    failure may be an answer to it. The attempt that ends with it gives the job a new try.
    """
    in_pool = any(isinstance(x, Kickoffs) and x.way == "pool" for x in locate(program, job)[1])
    return in_pool or absorbs_outage(program, job)
