"""One run of a crew, from its kickoff to its result."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from crewai_py.engine.planning import plan_crew
from crewai_py.llm.images import ImageSource
from crewai_py.llm.messages import Message
from crewai_py.process.casting import Casting
from crewai_py.process.scheduler import Scheduler
from crewai_py.run.findings import with_findings
from crewai_py.run.launch import Launch, as_listeners
from crewai_py.run.listeners import Listener, ProgressListener
from crewai_py.run.node import Sink
from crewai_py.run.outputs import CrewOutput, TaskOutput
from crewai_py.run.rates import RateLimit
from crewai_py.run.start import as_recorded, conduct, open_run, set_limits, set_reporting
from crewai_py.run.step import Step


@dataclasses.dataclass
class CrewRun:
    casting: Casting
    launch: Launch
    images: Sequence[ImageSource] = ()
    """For every task."""
    history: Sequence[Message] = ()
    """The earlier turns of a conversation."""

    async def run(self, sink: Sink | None = None) -> CrewOutput:
        casting, crew = self.casting, self.casting.crew
        launch = await as_recorded(dataclasses.replace(self.launch, sink=sink))
        team, jobs = casting.fill(launch.inputs, self.images)
        team.history = self.history
        if launch.user_messages and not casting.mentions("message"):
            team.message = launch.user_messages[-1]
        scheduler = Scheduler(casting, team, jobs)

        step = open_run(launch, crew.name)
        budget = set_limits(step, crew.limits)
        casting.check_ready(step, launch)
        listeners = self._watch(step, len(jobs))

        async def work(step: Step) -> TaskOutput | None:
            if casting.planner:
                team.plan = await plan_crew(step, team.workers[casting.planner], jobs)
            final = await scheduler.run(step)
            for overrun in budget.overruns() if budget else ():
                step.warn(overrun)
            step.check()
            step.content["answer"] = final.raw if final else ""
            return final

        def result(final: TaskOutput | None = None) -> CrewOutput:
            outputs = scheduler.outputs
            completed = (each for each in reversed(outputs) if each.status == "completed")
            final = final or next(completed, TaskOutput())
            output = CrewOutput(raw=final.raw, value=final.value, tasks_output=outputs)
            output.run_id, output.replayed = step.scope.run_id, step.is_only_read()
            crew.usage_metrics = with_findings(output, step).token_usage
            return output

        return result(await conduct(step, launch, work, result, listeners))

    def _watch(self, step: Step, tasks: int) -> list[Listener]:
        crew = self.casting.crew
        if isinstance(crew.max_rpm, RateLimit):
            step.rescope(rate_limits=(*step.scope.rate_limits, crew.max_rpm))
        set_reporting(step, crew.verbose, crew.logger)
        listeners = [Listener(function) for function in as_listeners(crew.on_event, "Crew")]
        if crew.on_progress:
            listeners.append(ProgressListener(crew.on_progress, step.key, tasks))
        return listeners
