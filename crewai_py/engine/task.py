"""One task: restore or skip it; or else answer, check, retry, and only then publish."""

from __future__ import annotations

import functools
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from crewai_py._util.frozen import changed
from crewai_py._util.json import Json, digest
from crewai_py._util.text import render
from crewai_py._util.threads import in_thread
from crewai_py.engine.history import TaskPrompt, Work
from crewai_py.engine.loop import AgentLoop, answer_format, briefed
from crewai_py.engine.model import open_token_stream
from crewai_py.engine.spec import AgentSpec, CrewSpec, TaskSpec
from crewai_py.engine.tools import Toolbox, ToolCache
from crewai_py.errors import CrewError, RunPaused, as_stored, rebuilt
from crewai_py.outputs import TaskOutput, ToolTrace, distinct
from crewai_py.run.calling import call_back, name_of, notify, outlasting_siblings
from crewai_py.run.step import PLAIN, Serializer, Step, label
from crewai_py.schema import InvalidValue
from crewai_py.tools.base import Tool

if TYPE_CHECKING:
    from crewai_py.engine.checks import Check, Checks


@dataclass(eq=False, repr=False)
class TaskRun:
    """A task in one run, or the share of one that a manager has handed to an agent."""

    crew: CrewSpec
    task: TaskSpec
    agent: AgentSpec
    step: Step
    cache: ToolCache
    seen: Sequence[TaskOutput]
    """The outputs in its context."""
    is_optional: bool = False
    blocked_by: str = ""
    """The name of a task in its context that failed, or was skipped for that reason."""
    answer: Callable[[TaskRun, TaskPrompt], Awaitable[TaskOutput]] | None = None
    """A manager's way to get the answer, in place of `answer_task`."""
    before_start: Callable[[], Awaitable[None]] | None = None
    output: TaskOutput | None = None
    works: list[Work] = field(default_factory=list)
    """One for each agent that has worked on it, in declared order."""
    blocks_others: bool = False
    """The tasks that name it in their context are skipped."""


async def run_task(run: TaskRun) -> None:
    """Leave the task's output in `run`: completed, skipped, or failed if the crew goes on."""
    task, step = run.task, run.step
    serializer = Serializer(functools.partial(_store, run), functools.partial(_load, run))
    try:
        step.compare(task.given)
        may_skip = (run.blocked_by or task.condition) and not step.will_replay(serializer)
        if may_skip and await _skip_if_unwanted(run, serializer):
            return
        if run.before_start:
            await run.before_start()
        async with run.agent.timed(step).gate(serializer):
            if not step.is_restored:
                if task.may_stand_in:
                    step.update(is_checked=True)
                answer, prompt = run.answer or answer_task, await _prompt_for(run)
                around = task.around
                output = await (around(run, prompt, answer) if around else answer(run, prompt))
                step.check()
                run.output = step.result = output
                step.content["answer"] = output.raw
                if not task.may_stand_in:
                    await _publish(run, output)
        run.output = step.result
        if step.is_restored:
            _catch_up(run, step.result)
    except CrewError as error:
        await _go_on_without(run, error, serializer)
    finally:
        if run.output:
            run.output._add_findings(step.span)
            run.blocks_others |= run.output.status == "failed" and not run.is_optional
            if task.declared:
                task.declared.output = run.output


async def answer_task(
    run: TaskRun, prompt: TaskPrompt, review: Check | None = None, *, is_aside: bool = False
) -> TaskOutput:
    """The answer that has passed every check, with no findings in it yet.

    `review` is a manager's check. An aside is only a part of the answer, so a stream shows it as
    reasoning.
    """
    task, agent, step = run.task, run.agent, run.step
    own_tools = task.tools_of(agent)
    step.compare(lambda: agent.given(own_tools) | {"context": _summary(prompt.context)})
    checks = _checks(run, review)
    if checks or task.shape:
        step.update(is_checked=True)
    loop = await _loop_for(run, prompt, own_tools, is_aside)
    may_use_tools = True
    try:
        while True:
            if task.shape:
                raw, value = await loop.typed_answer(task.shape, task.max_repairs, may_use_tools)
            else:
                answer = await loop.answer(may_use_tools=may_use_tools)
                raw, value = answer.text, None
                if answer.cut_off:  # Only in a journal whose run had already gone on with it.
                    told = f"An answer to {task.name!r} was cut off. Raise the model's max_tokens."
                    step.warn(told)
            if loop.agent is not run.agent:
                run.agent = loop.agent
                checks = _checks(run, review)
            if checks and loop.history.has_documents:
                from crewai_py.engine.files import texts_in

                step.update(read_files=functools.partial(texts_in, loop.history))
            output = task.new_output(run.agent.role, raw=raw, value=value)
            if not (checks and (rejection := await checks.first_rejection(output))):
                if loop.tokens:
                    loop.tokens.settle(output.raw)
                return output
            if loop.tokens:
                loop.tokens.discard()
            loop.tell(render(run.agent.prompts.rejected, feedback=rejection.feedback))
            may_use_tools = rejection.allows_tools
    except BaseException:
        if loop.tokens:
            loop.tokens.discard()
        raise
    finally:
        run.works.append(loop.history.work())


async def _loop_for(
    run: TaskRun, prompt: TaskPrompt, tools: Sequence[Tool], is_aside: bool
) -> AgentLoop:
    agent, step = run.agent, run.step
    toolbox = _toolbox(run, agent, tools)
    prompt = await _completed(run, prompt, toolbox)
    tokens = None if run.task.may_stand_in else open_token_stream(step, agent, is_aside=is_aside)
    if not agent.handoffs:
        return AgentLoop(step, agent, prompt, "task", toolbox, tokens)
    from crewai_py.engine.handoffs import HandoffLoop

    def toolbox_of(other: AgentSpec) -> Toolbox:
        has_the_tasks = other.key in (agent.key, run.task.handed_from)
        return _toolbox(run, other, run.task.tools_of(other) if has_the_tasks else other.tools)

    return HandoffLoop(step, agent, prompt, "task", toolbox, tokens, run.crew, toolbox_of)


def _checks(run: TaskRun, review: Check | None) -> Checks | None:
    task, agent = run.task, run.agent
    if not (task.guardrails or task.loop or agent.loop or review or task.human_input):
        return None
    from crewai_py.engine.checks import Checks

    return Checks.of_task(run.step, task, agent, run.crew, review)


# Before the answer


async def _skip_if_unwanted(run: TaskRun, serializer: Serializer[TaskOutput]) -> bool:
    task, step = run.task, run.step
    skipped = task.new_output(run.agent.role, status="skipped")
    if run.blocked_by:
        step.warn(f"The task {task.name!r} was skipped, since {run.blocked_by!r} gave no answer.")
        step.emit("task_skipped")
        run.output, run.blocks_others = skipped, True
        return True
    condition, last = task.condition, run.seen[-1] if run.seen else None
    assert condition, "a task that is not blocked is skipped only by its condition"

    async def decide(step: Step) -> bool:
        return bool(await call_back(step, "condition", condition, last))

    if await step.child("condition", name_of(condition)).run(decide, PLAIN):
        return False
    step.ending = step.span.status = "skipped"
    step.emit("task_skipped")
    run.output = await step.commit(serializer, skipped)
    return True


async def _prompt_for(run: TaskRun) -> TaskPrompt:
    task, crew, documents = run.task, run.crew, run.crew.documents
    if task.file_sources:
        from crewai_py.engine.files import load_files

        documents = [*await load_files(run.step, task.file_sources), *documents]
    # Passages that no tool fetched are left out, since each task is given its own.
    facts = [fact for output in run.seen for fact in output.facts if fact.tool]
    return TaskPrompt(
        task.description,
        task.expected_output,
        message=crew.message,
        plan=crew.plan,
        context=[(output.name, output.raw) for output in run.seen],
        facts="\n".join(f"- {fact}" for fact in distinct(facts)) if facts else "",
        images=task.images,
        documents=documents,
        past=crew.past,
    )


async def _completed(run: TaskRun, prompt: TaskPrompt, toolbox: Toolbox) -> TaskPrompt:
    """With the agent's briefing, its own plan, and the format of the answer."""
    task, agent, step = run.task, run.agent, run.step
    prompt = await briefed(step, agent, prompt)
    agentic_loop = task.loop or agent.loop
    if agent.reasoning or (agentic_loop and agentic_loop.plan and toolbox.offered()):
        from crewai_py.engine.planning import plan_task

        plan = await plan_task(step, agent, prompt, toolbox.offered())
        prompt = changed(prompt, plan=f"{prompt.plan}\n\n{plan}".strip())
    if task.shape:
        prompt = changed(prompt, answer_format=answer_format(agent, task.shape))
    return prompt


def _toolbox(run: TaskRun, agent: AgentSpec, tools: Sequence[Tool]) -> Toolbox:
    if agent.allow_delegation:
        from crewai_py.engine.delegation import toolbox_for

        return toolbox_for(run.crew, [agent], tools, run.cache)
    return Toolbox(agent, [*tools, *agent.extra_tools], run.cache)


def _summary(context: Sequence[tuple[str, str]]) -> Json:
    """Its text is in the entries of the tasks that it came from."""
    return {"from": [name for name, _ in context], "digest of their answers": digest(context)}


# After the answer


async def _publish(run: TaskRun, output: TaskOutput) -> None:
    """The task's file, then its callbacks."""
    path, observer = run.task.output_file, run.agent.step_callback
    callbacks = [each for each in (run.task.callback, run.crew.task_callback) if each]
    if run.step.context.is_read_only or not (path or observer or callbacks):
        return

    async def publish(step: Step) -> None:
        if path:
            from crewai_py.engine.paths import write_answer

            await in_thread(functools.partial(write_answer, path, output.raw, run.crew.output_mode))
        await notify(step, observer, output)
        for callback in callbacks:
            await call_back(step, "callback", callback, output)

    output._add_findings(run.step.span)
    step = run.step.child("publish")
    async with step.gate(PLAIN):
        if not step.is_restored:
            # If a failure beside it cut it short, a resume would call the callbacks again.
            work = publish(step)
            await (work if step.context.is_alone else outlasting_siblings(step, work))


async def publish_late(run: TaskRun) -> None:
    """An answer that was held back, since it might have had to stand in for the crew's."""
    assert run.output, "only a completed task is held back"
    _stream_whole(run, run.output)
    if not run.step.is_inherited():
        await _publish(run, run.output)


def _stream_whole(run: TaskRun, output: TaskOutput) -> None:
    if tokens := open_token_stream(run.step, run.agent, is_aside=False):
        tokens.settle(output.raw)


def _catch_up(run: TaskRun, output: TaskOutput) -> None:
    """What a task that the journal restored whole would have left behind by running."""
    traces = run.step.span.findings_of(ToolTrace)
    for agent in run.crew.agents.values() if traces else ():
        run.cache.relearn(traces, agent.roles, [*agent.tools, *run.task.tools_of(agent)])
    if output.status == "completed" and not run.task.may_stand_in:
        _stream_whole(run, output)


async def _go_on_without(
    run: TaskRun, error: CrewError, serializer: Serializer[TaskOutput]
) -> None:
    """Record the task as failed, or raise `error` if the crew cannot go on."""
    task, step = run.task, run.step
    if run.output:  # Publishing failed, and the answer is not lost.
        run.output.status, run.output.error = "failed", error
    if isinstance(error, RunPaused) or (step.parent and step.parent.stop_reason()):
        raise error
    if run.crew.fail_fast and not run.is_optional:
        error.add_note(f"In the task {task.name!r}, of the agent {step.context.agent!r}.")
        raise error
    step.warn_of(f"The task {task.name!r} failed with {type(error).__name__}.", error)
    failed = run.output or task.new_output(step.context.agent, status="failed", error=error)
    await step.commit_failure(serializer, failed, error)
    run.output = failed


# A task's output, as the journal holds it


def task_key(kickoff: Step | None, task: TaskSpec) -> str:
    return f"{kickoff.key if kickoff else ''}/{label('task', task.name)}#1"


def _store(run: TaskRun, output: TaskOutput) -> Json:
    task, is_conversation = run.task, run.crew.past.is_conversation
    stored: Json = {"raw": output.raw, "agent": output.agent, "status": output.status}
    if output.value is not None and not task.shape:  # A guardrail's replacement, which `raw` holds.
        stored["is_json"] = True
    if output.error:
        stored["error"] = as_stored(output.error)
    if works := [work for work in run.works if work.messages or is_conversation]:
        from crewai_py.engine.past import store_work

        traces = run.step.span.findings_of(ToolTrace)
        stored["works"] = [store_work(x, traces, is_conversation=is_conversation) for x in works]
    if is_conversation:
        stored["state"] = run.step.context.state
    return stored


def _load(run: TaskRun, stored: Json) -> TaskOutput:
    task = run.task
    if "works" in stored and not run.works:
        from crewai_py.engine.past import load_work

        traces = run.step.span.findings_of(ToolTrace)
        run.works += [load_work(each, traces) for each in stored["works"]]
    if "state" in stored:
        run.step.update(state=stored["state"])
    output = task.new_output(stored["agent"], raw=stored["raw"], status=stored["status"])
    if "error" in stored:
        output.error = rebuilt(*stored["error"])
    elif output.status == "completed" and (task.shape or stored.get("is_json")):
        try:
            data = json.loads(output.raw)
        except ValueError:  # A fork has given the task a type that its old answer never had.
            raise InvalidValue("the answer is not JSON") from None
        output.value = task.shape.load(data) if task.shape else data
    return output
