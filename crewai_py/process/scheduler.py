"""One run of a crew: its waves in order, with a barrier after each.

A task sees only what was committed before its wave, and a wave commits in declared order. So a
successful run's result depends on neither timing nor the number of workers.
"""

from __future__ import annotations

import bisect
import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence

from crewai_py.engine.cast import Job, Worker
from crewai_py.engine.checks import guardrail_check
from crewai_py.engine.perform import blank_output, brief_for, first_rejection, perform
from crewai_py.engine.planning import plan_crew
from crewai_py.engine.publish import publish
from crewai_py.engine.toolbox import ToolMemory
from crewai_py.errors import CrewError
from crewai_py.llm.images import ImageSource
from crewai_py.llm.messages import Message
from crewai_py.process.casting import Casting
from crewai_py.process.manager import Manager
from crewai_py.process.schedule import Group
from crewai_py.run.context import call_back, name_of
from crewai_py.run.findings import with_findings
from crewai_py.run.listeners import Listener, ProgressListener
from crewai_py.run.outputs import CrewOutput, TaskOutput
from crewai_py.run.parallel import side_by_side, wave_step
from crewai_py.run.rates import RateLimit
from crewai_py.run.start import Launch, as_listeners, conduct, open_run, set_limits, set_reporting
from crewai_py.run.step import Sink, Step

DEFAULT_WORKERS = 8


class CrewRun:
    """Making one raises `ConfigError` for any mistake; nothing is called until `run`."""

    def __init__(
        self,
        casting: Casting,
        launch: Launch,
        images: Sequence[ImageSource] = (),
        history: Sequence[Message] = (),
    ) -> None:
        self._casting, self._crew, self._launch = casting, casting.crew, launch
        self._schedule = casting.schedule
        self._team, self._jobs = casting.fill(launch.inputs, images)
        self._team.history = history
        if launch.user_messages and not casting.mentions("message"):
            self._team.message = launch.user_messages[-1]
        workers = self._crew.max_workers
        self._workers = (
            (0 if self._crew.stages else DEFAULT_WORKERS) if workers is None else workers
        )
        self._manager = casting.manager and Manager(
            self._team.workers[casting.manager], self._team, self._crew.max_reviews, self._workers
        )
        self._memory = ToolMemory(cache_all=self._crew.cache)
        self._position = {name: index for index, name in enumerate(self._schedule.names)}
        self._outputs: dict[int, TaskOutput] = {}
        self._committed: list[TaskOutput] = []
        self._blocking: set[int] = set()
        """The tasks whose dependents are skipped."""

    async def run(self, sink: Sink | None = None) -> CrewOutput:
        launch = dataclasses.replace(self._launch, sink=sink) if sink else self._launch
        step = open_run(launch, self._crew.name)
        try:
            final = await conduct(step, launch.options, self._set_up(step), self._work)
        except CrewError as error:
            partial = self._result(step, None)
            # A stop from above is the enclosing run's error, and carries that run's output.
            if not (step.parent and error is step.parent.stop_reason()):
                error.run_id, error.partial = step.scope.run_id, partial
            raise
        return self._result(step, final)

    def _set_up(self, step: Step) -> list[Listener]:
        crew = self._crew
        self._budget = set_limits(step, crew.limits)
        self._casting.require_prices(step)
        if isinstance(crew.max_rpm, RateLimit):
            step.rescope(rate_limits=(*step.scope.rate_limits, crew.max_rpm))
        set_reporting(step, crew.verbose, crew.logger)
        step.rescope(earlier=self._committed)
        listeners = [Listener(function) for function in as_listeners(crew.on_event, "Crew")]
        if crew.on_progress:
            listeners.append(ProgressListener(crew.on_progress, step.key, len(self._jobs)))
        return listeners

    async def _work(self, step: Step) -> TaskOutput | None:
        if planner := self._casting.planner:
            self._team.plan = await plan_crew(step, self._team.workers[planner], self._jobs)
        for group in self._schedule.groups:
            if group.stage:
                stage = step.child("stage", group.stage.name, stage=group.stage.name)
                await stage.gate(functools.partial(self._run_group, group))
            else:
                await self._run_group(group, step)
        errors = [self._outputs[index].error for index in sorted(self._outputs)]
        if not self._committed and any(errors):
            raise next(filter(None, errors))  # With no answer at all, there is no result to give.
        final = await self._final_answer(step)
        for overrun in self._budget.overruns() if self._budget else ():
            step.warn(overrun)
        step.check()
        return final

    async def _run_group(self, group: Group, parent: Step) -> None:
        optional = bool(group.stage and group.stage.optional)
        for indices in group.waves:
            wave = wave_step(parent, len(indices), self._workers)
            memories = [self._memory.branch() for _ in indices]
            jobs = [
                functools.partial(
                    self._settle, index, self._task_step(wave, index), memory, optional
                )
                for index, memory in zip(indices, memories, strict=True)
            ]
            await side_by_side(wave, jobs, self._workers)
            for index, memory in zip(indices, memories, strict=True):
                if (output := self._outputs[index]).status == "completed":
                    bisect.insort(self._committed, output, key=lambda o: self._position[o.name])
                    self._memory.merge(memory, doubts=False)

    def _task_step(self, wave: Step, index: int) -> Step:
        job = self._jobs[index]
        step = self._owner(job).step(wave, "task", job.name, task=job.name)
        step.content["description"] = job.description
        return step

    def _owner(self, job: Job) -> Worker:
        owner = job.worker or (self._manager and self._manager.worker)
        assert owner, "casting gives every job an agent or a manager"
        return owner

    async def _settle(self, index: int, step: Step, memory: ToolMemory, optional: bool) -> None:
        """Leave the task's output in `_outputs`: completed, skipped, or failed if that may be."""
        job, owner = self._jobs[index], self._owner(self._jobs[index])
        try:
            if await self._is_wanted(index, step):
                await owner.work(step, functools.partial(self._do, index, memory))
            else:
                self._outputs[index] = blank_output(job, owner.role, status="skipped")
                step.emit("task_skipped")
        except CrewError as error:
            if answered := self._outputs.get(index):  # Publishing failed; the answer is not lost.
                answered.status, answered.error = "failed", error
            stopped = step.parent and step.parent.stop_reason()
            if stopped or (self._crew.fail_fast and not optional):
                if not stopped:
                    error.add_note(f"In the task {job.name!r}, of the agent {owner.role!r}.")
                raise
            step.warn(f"The task {job.name!r} failed with {type(error).__name__}.", str(error))
            self._outputs[index] = answered or blank_output(
                job, owner.role, status="failed", error=error
            )
            if not optional:
                self._blocking.add(index)
        finally:
            if index in self._outputs:
                with_findings(self._outputs[index], step)
                job.task.output = self._outputs[index]

    async def _is_wanted(self, index: int, step: Step) -> bool:
        job, links = self._jobs[index], self._schedule.links[index]
        if missing := [self._jobs[link].name for link in links or () if link in self._blocking]:
            self._blocking.add(index)
            step.warn(f"The task {job.name!r} was skipped, since {missing[0]!r} gave no answer.")
            return False
        if not (condition := job.task.condition):
            return True
        seen = self._seen_by(index)

        async def decide(step: Step) -> bool:
            return bool(await call_back(step, "condition", condition, seen[-1] if seen else None))

        return await step.child("condition", name_of(condition)).gate(decide)

    def _seen_by(self, index: int) -> Sequence[TaskOutput]:
        if (links := self._schedule.links[index]) is None:
            return self._committed
        return [each for link in links if (each := self._outputs[link]).status == "completed"]

    async def _do(self, index: int, memory: ToolMemory, step: Step) -> None:
        job, owner = self._jobs[index], self._owner(self._jobs[index])
        brief = brief_for(job, self._team, self._seen_by(index))
        if self._manager:
            output = await self._manager.manage(step, job, brief, memory)
        else:
            output = await perform(step, job, owner, self._team, brief, memory)
        step.check()
        self._outputs[index] = output
        step.content["answer"] = output.raw
        await publish(step, job, self._team, output, owner.step_callback)

    async def _final_answer(self, step: Step) -> TaskOutput | None:
        """The last task met the crew's guardrails. An answer that stands in for it must, too."""
        if not self._committed:
            return None
        final = self._committed[-1]
        job = self._jobs[self._position[final.name]]
        if job is self._jobs[-1]:
            return final
        rules = self._casting.final_guardrails
        checks = [guardrail_check(rule, judge, self._owner(job), 0) for rule, judge in rules]
        final = dataclasses.replace(final)
        await first_rejection(
            step, job, [dataclasses.replace(c, retries=0) for c in checks], final, Counter()
        )
        return final

    def _result(self, step: Step, final: TaskOutput | None) -> CrewOutput:
        outputs = [self._outputs[index] for index in sorted(self._outputs)]
        final = final or next(
            (o for o in reversed(outputs) if o.status == "completed"), TaskOutput()
        )
        result = CrewOutput(raw=final.raw, value=final.value, tasks_output=outputs)
        result.run_id = step.scope.run_id
        self._crew.usage_metrics = with_findings(result, step).token_usage
        return result
