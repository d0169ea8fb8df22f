"""One kickoff of a CrewAI flow: a run of the core's flow, whose steps call the project's methods.

With no journal, the methods work on the project's one state, side by side.

With one, the core's state holds the project's, and each method works on its step's draft of that.
So the core stores what a step changed, and drops the changes of one that did not finish. Those
steps run one at a time, because two `+=` on drafts cannot be merged as if they were on one state.

A flow that paused for feedback with no journal saves the results of the steps that had finished.
Giving them to a new run brings every join and loop back to where it was.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from crewai_py._util.frozen import changed
from crewai_py.compat import events, streaming
from crewai_py.compat.errors import familiar_errors
from crewai_py.compat.files import files_from, stored_files
from crewai_py.compat.flow import feedback
from crewai_py.compat.flow.context import (
    announce,
    current_flow_method_name,
    flow_input_files,
    name_of,
    setting,
)
from crewai_py.compat.flow.feedback import HumanFeedbackResult
from crewai_py.compat.flow.graph import (
    UNREVIEWED,
    Marks,
    core_flow,
    core_name,
    first_steps,
    is_unconditional,
    reachable,
    with_review,
)
from crewai_py.compat.flow.order import NotRecorded, OrderedRun, current_call
from crewai_py.compat.flow.pending import HumanFeedbackPending, PendingFeedbackContext
from crewai_py.compat.flow.persistence import default_flow_persistence, is_persisted, save_after
from crewai_py.compat.flow.state import fields_of
from crewai_py.compat.hooks import after_flow_step, before_flow_step
from crewai_py.compat.keywords import warn_once
from crewai_py.compat.plain_data import state_data
from crewai_py.compat.translation import TRIGGER_INPUT
from crewai_py.errors import ConfigError, LimitExceeded, RunNotFound, RunPaused
from crewai_py.flow.containers import is_container
from crewai_py.flow.graph import Graph, Mark
from crewai_py.journal import Journal
from crewai_py.outputs import Output, Usage
from crewai_py.run.calling import call_function, enclosing_step, is_async, running_step
from crewai_py.run.start import run_config
from crewai_py.run.step import Step

_KEPT = "(the project's)"
"""In the core's state, beside the inputs."""


@dataclass
class Answer:
    """A person's feedback, for the step at which a flow paused."""

    request: PendingFeedbackContext
    feedback: str
    edits: dict[str, Any]
    """What the project has changed in the state since the pause."""


class TooManyCalls(LimitExceeded, RecursionError):
    pass


class FlowRunner:
    def __init__(
        self, flow: Any, marks: Marks, answer: Answer | None = None, *, is_restored: bool = False
    ) -> None:
        """If the flow `is_restored`, its state is the journal's already, with the user's edits."""
        self._flow, self._answer, self._has_own_state = flow, answer, is_restored
        self._is_recorded = self._only_restores = False
        self._pending: HumanFeedbackPending | None = None
        self._root: Step | None = None
        self._inputs: Mapping[str, Any] = {}
        self._files: Mapping[str, Any] = {}
        self.last_step = ""
        """The method that finished last."""
        self._methods = marks
        self._marks, first = self._planned(marks)
        with familiar_errors():
            kind: Any = core_flow(flow._flow_class.__name__, self._marks, first)
            self._core: Any = kind(name=name_of(flow), max_passes=flow.max_method_calls)
            self._run = OrderedRun(
                self._core, Graph(kind), self._core._settings, self._core._holder
            )
        self._core.runner = self
        self._edits = answer.edits if answer else {}

    @property
    def usage(self) -> Usage:
        if self._run.output:
            return self._run.output.token_usage
        return Output()._add_findings(self._root.span).token_usage if self._root else Usage()

    async def run(self, inputs: Mapping[str, Any], options: Any) -> Any:
        """The last step's result, or the `HumanFeedbackPending` that has paused the flow."""
        self._inputs, outer = inputs, running_step()
        self._is_recorded = bool(options.get("journal") or (outer and outer.is_recorded))
        if self._is_recorded and (files := flow_input_files.get()):
            with familiar_errors():
                self._files = stored_files(files)
        if self._answer:
            options = self._going_on(self._answer.request, options)
        held = inputs if self._is_recorded and not self._has_own_state else None
        try:
            with familiar_errors():
                await self._run.run(
                    changed(run_config(held, options), queue=streaming.token_queue())
                )
        except (RunPaused, HumanFeedbackPending):
            if self._pending is None:
                raise
        except Exception as error:
            if isinstance(error.__cause__, SystemExit):  # A step called exit() on its thread.
                raise error.__cause__ from None
            if isinstance(error, LimitExceeded) and error.limit == "max_passes":
                raise _too_many_calls(error) from None
            raise
        finally:
            self._load()
        if self._pending:
            return self._saved(self._pending)
        if self._answer:
            raise ConfigError(
                f"The flow paused at {self._answer.request.method_name!r}, and no longer comes to "
                "that step. Undo the change to its steps; it is still paused."
            )
        return self._flow._flow_outputs[-1] if self._flow._flow_outputs else None

    def _going_on(self, request: PendingFeedbackContext, options: Any) -> Any:
        """The options for the paused run, if the journal has it, or else for one that follows."""
        journal, run_id = options.get("journal"), request.execution_uuid
        if isinstance(journal, Journal) and run_id and request.finished:
            with contextlib.suppress(RunNotFound):
                return {**options, "run_id": journal.run(run_id).run_id}
        self._edits = {}  # A new run starts from the flow's own state.
        if request.finished:
            self._run.go_on_after((core_name(name), result) for name, result in request.finished)
        return options

    async def restore(self, inputs: Mapping[str, Any], log: Any) -> None:
        """Give the flow its state after the steps that `log` holds, and run no other."""
        self._only_restores = True
        with contextlib.suppress(NotRecorded):
            await self.run(inputs, {"journal": log})

    # The graph

    def _planned(self, marks: Marks) -> tuple[Marks, list[str]]:
        """The core's steps, and the first of them."""
        for name in self._methods:
            if config := feedback.feedback_config(self._flow._flow_method(name)):
                marks = with_review(marks, name, bool(config.emit))
        first = first_steps(marks)
        live = reachable(marks, first)
        if idle := [name for name in self._methods if name not in live]:
            owner = self._flow._flow_class.__name__
            warn_once(f"Nothing can set off these steps of {owner}: {', '.join(idle)}.")
        if self._answer is None:
            return marks, first
        request = self._answer.request
        if (paused := marks.get(request.method_name)) is None:
            raise ConfigError(
                f"The flow paused at {request.method_name!r}, which is no step of "
                f"{type(self._flow).__name__}. Resume it with {request.flow_class}."
            )
        routes = paused.routes or bool(request.emit)
        marks = {**marks, request.method_name: Mark(paused.trigger, paused.starts, routes)}
        return marks, [request.method_name] if request.finished is None else first

    # The steps

    def begin(self) -> None:
        if self._is_recorded:
            self._store()
            if self._files:
                self._core.state[_KEPT]["files"] = self._files

    async def step(self, name: str, argument: Any) -> Any:
        """`name` is that of a method, or of the work of one whose result is then reviewed."""
        if self._only_restores:
            raise NotRecorded
        self._root = next(each for each in _step().lineage() if each.kind == "flow")
        self._load()
        fields_of(self._flow.state).update(self._edits)
        self._edits = {}
        self._has_own_state, method = False, name.removesuffix(UNREVIEWED)
        variables: Any = {current_flow_method_name: method, flow_input_files: self._input_files()}
        with setting(variables), self._reporting_errors(method):
            if self._answer and self._answer.request.method_name == name:
                result = await self._resume(name, self._answer)
            elif name + UNREVIEWED in self._marks:
                result = await self._review(name, argument)
            else:
                result = await self._call(method, argument)
                if name == method and not current_call.get().has_lost:
                    result = await self._finish(name, result)
        if self._is_recorded:
            self._store()
        return result

    async def _call(self, name: str, argument: Any) -> Any:
        arguments, keywords = self._arguments(name, argument)
        params = {f"_{index}": each for index, each in enumerate(arguments)} | keywords
        self._announce(events.MethodExecutionStartedEvent, name, params=params)
        if isinstance(edited := before_flow_step(self._flow, name, params), dict):
            params = edited
        by_place = sorted(each for each in params if re.fullmatch(r"_\d", each))
        keywords = {key: value for key, value in params.items() if key not in by_place}
        method = functools.partial(self._flow._flow_method(name), **keywords)
        # As in CrewAI, a plain function is not interrupted: only its result is dropped.
        async with (
            current_call.get().until_lost() if is_async(method) else contextlib.nullcontext()
        ):
            return await call_function(_step(), method, *(params[each] for each in by_place))

    def _arguments(self, name: str, argument: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        mark = self._methods[name]
        parameters = inspect.signature(self._flow._flow_method(name)).parameters
        if mark.starts and TRIGGER_INPUT in parameters:
            # A resume need not repeat the inputs, which the core's state then has.
            payload = self._inputs.get(TRIGGER_INPUT, self._core.state.get(TRIGGER_INPUT))
            return (), {} if payload is None else {TRIGGER_INPUT: payload}
        first = next(iter(parameters.values()), None)
        if not first or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
            return (), {}
        if not mark.trigger or (argument is None and is_unconditional(mark)):
            return (() if first.default is not first.empty else (None,)), {}
        for leaf in mark.trigger.leaves():
            is_label = leaf.name not in self._methods or leaf.name == name
            if is_label and isinstance(argument, str) and argument == core_name(leaf.name):
                return (self._flow.last_human_feedback or leaf.name,), {}
        return (argument,), {}

    async def _finish(
        self, name: str, result: Any, review: HumanFeedbackResult | None = None
    ) -> Any:
        """A review that routes gives its label, but the flow's own result is what was reviewed."""
        result = after_flow_step(self._flow, name, result)
        self._flow._flow_outputs.append(review.output if review and review.outcome else result)
        self._flow._flow_results[name] = review if review and review.outcome else result
        self.last_step = name
        if is_persisted(self._flow, name):
            await call_function(_step(), save_after, self._flow, name)
        self._announce(events.MethodExecutionFinishedEvent, name, result=result)
        return result

    @contextlib.contextmanager
    def _reporting_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except HumanFeedbackPending as pending:
            pending.context.method_name, self._pending = name, self._pending or pending
            self._announce(events.MethodExecutionPausedEvent, name, **_about(pending.context))
            if self._root and self._root.parent:  # The run around it is not to pause.
                raise
            raise RunPaused(str(pending)) from None  # The core lets the steps beside it finish.
        except RunPaused:
            raise
        except Exception as error:
            self._announce(events.MethodExecutionFailedEvent, name, error=error)
            raise

    def _announce(self, kind: type[events.BaseEvent], name: str, **fields: Any) -> None:
        if not self._flow.suppress_flow_events:
            announce(self._flow, kind, method_name=name, state=self._flow.state, **fields)

    # Feedback

    async def _review(self, name: str, output: Any) -> Any:
        loop = asyncio.get_running_loop()
        review = await call_function(_step(), feedback.review, self._flow, name, output, loop)
        return await self._finish(name, review.outcome or review, review)

    async def _resume(self, name: str, answer: Answer) -> Any:
        flow = self._flow
        self._announce(events.MethodExecutionStartedEvent, name, params={})
        review = await call_function(
            _step(), feedback.conclude, flow, answer.request, answer.feedback
        )
        result = await self._finish(name, review.outcome or review, review)
        await call_function(
            _step(), flow.persistence.clear_pending_feedback, answer.request.flow_id
        )
        self._answer = flow.pending_feedback = None
        return result

    def _saved(self, pending: HumanFeedbackPending) -> HumanFeedbackPending:
        flow, request, output = self._flow, pending.context, self._run.output
        names = {core_name(name): name for name in self._marks}
        request.finished = [(names[name], result) for name, result in self._run.finished]
        request.results = flow._flow_results if flow._flow_declared else {}
        request.execution_uuid = output.run_id if output and self._is_recorded else None
        if flow.persistence is None:
            flow.persistence = default_flow_persistence()
        flow.persistence.save_pending_feedback(request.flow_id, request, state_data(flow.state))
        flow.pending_feedback = request
        where = {"method_name": request.method_name, "state": flow.state}
        announce(flow, events.FlowPausedEvent, **where, **_about(request))
        return pending

    # Between the project's flow and the core's state

    def _store(self) -> None:
        flow, kept = self._flow, self._core.state.setdefault(_KEPT, {})
        kept["state"] = flow.state if is_container(type(flow.state)) else vars(flow.state)
        kept["outputs"], kept["feedback"] = flow._flow_outputs, flow.human_feedback_history
        if flow._flow_declared:
            kept["results"], kept["time"] = flow._flow_results, flow._flow_time

    def _input_files(self) -> Any:
        """A recorded run has its own copy of the kickoff's, so a resume need not be given them."""
        stored = self._files or self._core.state.get(_KEPT, {}).get("files")
        return files_from(stored) if stored else flow_input_files.get()

    def _load(self) -> None:
        if self._has_own_state or _KEPT not in self._core.state:
            return
        flow, kept = self._flow, self._core.state[_KEPT]
        if is_container(type(flow.state)):
            flow.state = kept["state"]
        else:
            flow.state.__dict__ = kept["state"]
        flow._flow_outputs, flow.human_feedback_history = kept["outputs"], kept["feedback"]
        if flow._flow_declared:
            flow._flow_results, flow._flow_time = kept["results"], kept["time"]
        flow.last_human_feedback = kept["feedback"][-1] if kept["feedback"] else None


def _step() -> Step:
    step = enclosing_step.get()
    assert step, "the core calls the runner in a step"
    return step


def _about(request: PendingFeedbackContext) -> dict[str, Any]:
    return {"flow_id": request.flow_id, "message": request.message, "emit": request.emit}


def _too_many_calls(error: LimitExceeded) -> TooManyCalls:
    text = str(error).replace("has run", "has been called")
    text = text.replace("max_passes=", "max_method_calls=, if it is no infinite loop")
    familiar = TooManyCalls(text)
    vars(familiar).update(vars(error))
    return familiar
