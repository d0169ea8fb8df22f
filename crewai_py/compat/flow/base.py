"""CrewAI's `Flow`: one shared state, which outlasts a kickoff, on the core's steps."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import functools
import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast

from crewai_py._util.checks import expect
from crewai_py.compat import checkpoints, events, streaming
from crewai_py.compat.checkpoints import CheckpointConfig
from crewai_py.compat.errors import ConfigValueError, familiar_errors
from crewai_py.compat.flow import feedback, models
from crewai_py.compat.flow.context import (
    announce,
    current_flow_id,
    current_flow_name,
    flow_input_files,
    name_of,
    setting,
)
from crewai_py.compat.flow.conversation import Conversational
from crewai_py.compat.flow.diagram import diagram_of
from crewai_py.compat.flow.graph import router, start
from crewai_py.compat.flow.messages import ConversationState
from crewai_py.compat.flow.pending import HumanFeedbackPending, PendingFeedbackContext
from crewai_py.compat.flow.persistence import (
    FlowPersistence,
    default_flow_persistence,
    first_store,
    marked_store,
    persist,
    store_of,
)
from crewai_py.compat.flow.run import Answer, FlowRunner
from crewai_py.compat.flow.state import (
    OF_A_SESSION,
    FlowState,
    copy_of,
    fields_of,
    first_state,
    id_of,
    load,
    merge,
)
from crewai_py.compat.hooks import Execution
from crewai_py.compat.interception import HookAborted
from crewai_py.compat.keywords import Extensible, added_fields, take_defaults, warn_if_idle
from crewai_py.compat.outputs import UsageMetrics
from crewai_py.compat.plain_data import state_data
from crewai_py.compat.translation import TRIGGER_INPUT
from crewai_py.errors import RunPaused
from crewai_py.flow.state import declared_type
from crewai_py.run.blocking import run_blocking

if TYPE_CHECKING:
    from crewai_py.compat.flow.definition import FlowDefinition

__all__ = ["Flow", "FlowState", "persist", "router", "start"]

State = TypeVar("State")
Inputs = Mapping[str, Any]

_SETTINGS = (
    "initial_state",
    "name",
    "max_method_calls",
    "stream",
    "memory",
    "checkpoint",
    "input_provider",
    "suppress_flow_events",
    "defer_trace_finalization",
)


class Flow(Conversational, Extensible, Generic[State]):
    initial_state: Any = None
    name: Any = None
    persistence: FlowPersistence | None = None
    max_method_calls: int = 100
    stream: bool = False
    checkpoint: CheckpointConfig | bool | None = None
    input_provider: feedback.InputProvider | None = None
    suppress_flow_events: bool = False
    last_human_feedback: feedback.HumanFeedbackResult | None = None
    pending_feedback: PendingFeedbackContext | None = None
    """What it waits for, if it is paused."""
    _flow_declared: type | None = None
    """In a flow that is made `from_declaration`, a class that holds the steps."""
    _flow_tools: Sequence[Any] = ()
    """Those that its declared steps call."""
    _flow_time: datetime.datetime | None = None
    """That of the kickoff, which is `now()` in its expressions."""
    __journal: Any = None
    __runner: FlowRunner | None = None
    __restored: CheckpointConfig | None = None
    """The checkpoint that the next kickoff goes on from."""
    __unused_state: Any = None
    """As it was before any kickoff, if the flow has a store."""

    def __init__(self, persistence: FlowPersistence | None = None, **keywords: Any) -> None:
        """Keywords that are neither settings nor the class's own fields go into the state."""
        take_defaults(self)
        self.persistence = first_store(
            persistence, self.persistence, marked_store(self._flow_class)
        )
        own = added_fields(self)
        for name in [*keywords]:
            if name in own or name in _SETTINGS:
                value = keywords.pop(name)
                if name in own or not (value is None or (name == "memory" and value is True)):
                    setattr(self, name, value)
            elif name == "journal":
                self.__journal = keywords.pop(name)
            elif name == "tracing":
                warn_if_idle("Flow", name, keywords.pop(name))
        if keywords:
            with familiar_errors():
                merge(self.state, keywords)
        self.model_post_init(None)
        if not self.suppress_flow_events:
            announce(self, events.FlowCreatedEvent)

    @classmethod
    def from_declaration(
        cls, *, contents: Any = None, path: str | os.PathLike[str] | None = None, **keywords: Any
    ) -> Self:
        """A flow from YAML or JSON, as text or a file, or from a dict or a `FlowDefinition`."""
        from crewai_py.compat.flow.declared import declare
        from crewai_py.compat.flow.definition import FlowDefinition

        flow = cls.__new__(cls)
        settings = declare(flow, FlowDefinition.from_declaration(contents=contents, path=path))
        Flow.__init__(flow, **settings | keywords)
        return flow

    @classmethod
    def flow_definition(cls) -> FlowDefinition:
        """The class as a declaration, whose steps name its methods."""
        from crewai_py.compat.flow.declared import definition_of

        return definition_of(cls, Flow)

    @classmethod
    def __made(cls, definition: Any, **keywords: Any) -> Self:
        if definition is None:
            return cls(**keywords)
        return cls.from_declaration(contents=definition, **keywords)

    @property
    def _flow_class(self) -> type:
        """The one that has the steps."""
        return self._flow_declared or type(self)

    def _flow_method(self, name: str) -> Any:
        return getattr(self._flow_declared or self, name)

    # What it holds. A subclass's `__init__` may not call ours, so these are made on first use.

    @functools.cached_property
    def state(self) -> State:
        template = self.initial_state
        if template is None:
            template = declared_type(type(self), Flow)
        if template is dict and self.conversational is True:
            template = ConversationState
        return cast(State, first_state(template))

    @property
    def _state(self) -> State:
        """CrewAI's `state` cannot be assigned, so projects assign this."""
        return self.state

    @_state.setter
    def _state(self, value: State) -> None:
        self.state = value

    @property
    def flow_id(self) -> str:
        return id_of(self.state)

    @property
    def method_outputs(self) -> list[Any]:
        """The results of the latest kickoff's steps, in the order in which they finished."""
        return list(self._flow_outputs)

    @functools.cached_property
    def _flow_outputs(self) -> list[Any]:
        return []

    @functools.cached_property
    def _flow_results(self) -> dict[str, Any]:
        """By step, its latest."""
        return {}

    @functools.cached_property
    def human_feedback_history(self) -> list[feedback.HumanFeedbackResult]:
        return []

    @functools.cached_property
    def input_history(self) -> list[dict[str, Any]]:
        """What `ask` has asked, with the answers."""
        return []

    @property
    def _input_history(self) -> list[dict[str, Any]]:
        return self.input_history

    @property
    def usage_metrics(self) -> UsageMetrics:
        """Of every model call in the latest kickoff, so far."""
        return UsageMetrics.of(self.__runner.usage) if self.__runner else UsageMetrics()

    # Running

    def kickoff(
        self,
        inputs: Inputs | None = None,
        input_files: Inputs | None = None,
        from_checkpoint: CheckpointConfig | None = None,
        restore_from_state_id: str | None = None,
        **options: Any,
    ) -> Any:
        """Merge `inputs` into the state, run the steps, and return the last result.

        `options` are those of the core's kickoffs, such as `journal=` and `run_id=`.
        """
        options |= _given(input_files, from_checkpoint, restore_from_state_id)
        if self.stream is True:
            return self.stream_events(inputs, **options)
        return run_blocking(self.kickoff_async(inputs, **options))

    async def kickoff_async(
        self,
        inputs: Inputs | None = None,
        input_files: Inputs | None = None,
        from_checkpoint: CheckpointConfig | None = None,
        restore_from_state_id: str | None = None,
        **options: Any,
    ) -> Any:
        options |= _given(input_files, from_checkpoint, restore_from_state_id)
        if self.stream is True:
            return self.astream(inputs, **options)
        return await self._flow_kickoff(inputs, **options)

    akickoff = kickoff_async

    def stream_events(self, inputs: Inputs | None = None, **options: Any) -> Any:
        """A kickoff as a `StreamSession` of frames."""
        return streaming.StreamSession.of(functools.partial(self._flow_kickoff, inputs, **options))

    def astream(self, inputs: Inputs | None = None, **options: Any) -> Any:
        return streaming.AsyncStreamSession.of(
            functools.partial(self._flow_kickoff, inputs, **options)
        )

    async def _flow_kickoff(
        self,
        inputs: Inputs | None,
        *,
        input_files: Inputs | None = None,
        from_checkpoint: CheckpointConfig | None = None,
        restore_from_state_id: str | None = None,
        answer: Answer | None = None,
        **options: Any,
    ) -> Any:
        expect(isinstance(inputs, Mapping | None), "kickoff(inputs=)", "a dict", inputs)
        if from_checkpoint and restore_from_state_id:
            raise ConfigValueError(
                "Cannot combine from_checkpoint= and restore_from_state_id=: each gives the state."
            )
        if from_checkpoint and from_checkpoint.restore_from:
            await self.__restore(from_checkpoint)
        elif from_checkpoint:
            self.checkpoint = from_checkpoint
        restored, self.__restored = self.__restored, None
        runner = FlowRunner(self, self._flow_marks(), answer, is_restored=bool(restored))
        self.__runner = runner
        if not restored:
            self._flow_outputs, self._flow_time = [], datetime.datetime.now(datetime.UTC)
            self._flow_results = dict(answer.request.results) if answer else {}
        for tool in self._flow_tools:
            tool.reset_usage_count()
        if restored and inputs:  # The steps after the checkpoint may now do other things.
            restored = dataclasses.replace(restored, branch=restored.branch or "main")
        options["journal"] = options.get("journal") or self.__journal
        with contextlib.ExitStack() as stack:
            execution = Execution(inputs, flow=self)
            try:
                inputs = stack.enter_context(execution).resolve(execution.inputs)
            except HookAborted as error:  # A listener still hears of the kickoff, and how it ended.
                self._flow_announce_start(execution.inputs)
                announce(self, events.FlowFailedEvent, error=error)
                raise
            with familiar_errors():
                self.__take_inputs(inputs or {}, restore_from_state_id, loads=not restored)
            recording = checkpoints.recording(restored or self.checkpoint, "flow", None, options)
            with setting(self.__variables(input_files, options)), recording as given:
                return await self.__reported(runner, execution, given.options)

    def __variables(self, input_files: Inputs | None, options: Inputs) -> dict[Any, Any]:
        can_ask = options["journal"] or options.get("reviewer") or feedback.run_asks.get()
        return {
            current_flow_id: current_flow_id.get() or self.flow_id,
            current_flow_name: current_flow_name.get() or name_of(self),
            flow_input_files: input_files,
            feedback.run_asks: bool(can_ask),
        }

    async def __reported(self, runner: FlowRunner, execution: Execution, options: Any) -> Any:
        self._flow_announce_start(execution.inputs)
        try:
            await self._flow_begin_turn()
            result = await runner.run(execution.inputs or {}, options)
            if isinstance(result, HumanFeedbackPending):
                return result
            result = execution.finish(result)
        except RunPaused:
            raise
        except Exception as error:
            announce(self, events.FlowFailedEvent, error=error)
            raise
        finally:
            if drain := getattr(vars(self).get("memory"), "drain_writes", None):
                drain()
        self._flow_end_turn(result, runner.last_step)
        self._flow_announce_finish(result)
        return result

    def __take_inputs(self, inputs: Inputs, source_id: str | None, *, loads: bool) -> None:
        """With `source_id`, a saved state is copied under a new id. With an input `id`, loaded."""
        values = dict(inputs)
        if not isinstance(self.state, dict) and TRIGGER_INPUT not in fields_of(self.state):
            values.pop(TRIGGER_INPUT, None)
        store = store_of(self)
        if store is not None and source_id and (saved := store.load_state(str(source_id))):
            values = {"id": str(uuid.uuid4()), **values}
        elif store is not None and loads and "id" in values:
            saved = store.load_state(str(values["id"]))
        else:
            saved = None
        if loads:
            self.__switch_to(values.get("id"))
        if saved:
            load(self.state, saved | values)
        else:
            merge(self.state, values)

    def __switch_to(self, id: object) -> None:
        """With a store, another id is another's state, which gets nothing of this one."""
        if self.__unused_state is None:
            self.__unused_state = None if store_of(self) is None else copy_of(self.state)
        elif id is not None and str(id) != self.flow_id:
            for name in OF_A_SESSION:
                vars(self).pop(name, None)
            self.state = copy_of(self.__unused_state)

    # Checkpoints

    @classmethod
    def from_checkpoint(cls, config: CheckpointConfig, *, definition: Any = None) -> Self:
        """A flow with the state of `config.restore_from`, whose kickoff goes on from there."""
        flow = cls.__made(definition)
        run_blocking(flow.__restore(config))
        return flow

    @classmethod
    def fork(
        cls, config: CheckpointConfig, branch: str | None = None, *, definition: Any = None
    ) -> Self:
        """The same with a new id, in a branch that leaves the first run as it is."""
        flow = cls.from_checkpoint(checkpoints.on_branch(config, branch), definition=definition)
        fields_of(flow.state)["id"] = str(uuid.uuid4())
        return flow

    async def __restore(self, config: CheckpointConfig) -> None:
        self.__switch_to(None)
        await FlowRunner(self, self._flow_marks()).restore(*checkpoints.as_log(config, "flow"))
        self.__restored = config

    # People

    def ask(self, message: str, timeout: float | None = None, metadata: Any = None) -> str | None:
        """In a step, ask a person. None if time runs out or the provider fails."""
        return feedback.ask(self, message, timeout, metadata).text

    @classmethod
    def from_pending(
        cls,
        flow_id: str,
        persistence: FlowPersistence | None = None,
        *,
        definition: Any = None,
        **keywords: Any,
    ) -> Self:
        """The flow that paused with `HumanFeedbackPending`, ready for `resume`."""
        if persistence is not None:
            keywords["persistence"] = persistence
        flow = cls.__made(definition, **keywords)
        if (store := flow.persistence) is None:
            store = flow.persistence = default_flow_persistence()
        if (paused := store.load_pending_feedback(flow_id)) is None:
            raise ConfigValueError(
                f"No pending feedback found for the flow {flow_id!r}. It has been resumed "
                "already, or was saved in another persistence=."
            )
        flow.__switch_to(flow_id)
        with familiar_errors():
            load(flow.state, paused[0])
        flow.pending_feedback = paused[1]
        return flow

    def resume(self, feedback: str = "", **options: Any) -> Any:
        return run_blocking(self.resume_async(feedback, **options))

    async def resume_async(self, feedback: str = "", **options: Any) -> Any:
        """Go on with a person's words. With its journal or checkpoints, it is the same run."""
        if (request := self.pending_feedback) is None:
            raise ConfigValueError("No pending feedback context. Get the flow with from_pending().")
        expect(isinstance(feedback, str), "resume(feedback=)", "a text", feedback)
        store = self.persistence
        paused = None if store is None else store.load_pending_feedback(request.flow_id)
        now = state_data(self.state)
        edited = [name for name in now if paused and now[name] != paused[0].get(name)]
        edits = {name: each for name, each in fields_of(self.state).items() if name in edited}
        return await self._flow_kickoff(None, answer=Answer(request, feedback, edits), **options)

    # Projects' tests patch these two, to stand in for the person and the model.

    def _request_human_feedback(
        self,
        message: str,
        output: Any,
        metadata: Any = None,
        emit: Any = None,
        method_name: str = "",
    ) -> str:
        request = PendingFeedbackContext(self.flow_id, "", method_name, output, message, emit)
        return feedback.ConsoleProvider().request_feedback(request, self)

    def _collapse_to_outcome(self, feedback: str, outcomes: Sequence[str], llm: Any) -> str:
        return models.choose_label(feedback, outcomes, llm)

    # Memory

    @functools.cached_property
    def memory(self) -> Any:
        from crewai_py.compat.memory import Memory
        from crewai_py.compat.memory_records import sanitize_scope_name

        return Memory(root_scope=f"/flow/{sanitize_scope_name(name_of(self))}")

    def remember(self, content: str | list[str], **options: Any) -> Any:
        if isinstance(content, list):
            return self.__memory().remember_many(content, **options)
        return self.__memory().remember(content, **options)

    def recall(self, query: str, **options: Any) -> Any:
        return self.__memory().recall(query, **options)

    def extract_memories(self, content: str) -> Any:
        return self.__memory().extract_memories(content)

    def __memory(self) -> Any:
        if self.memory is None:
            raise ConfigValueError("No memory configured for this flow. Give it a Memory().")
        return self.memory

    # The picture

    @classmethod
    def mermaid(cls) -> str:
        """The steps as the text of a Mermaid diagram."""
        return diagram_of(cls, cls.conversational is True).mermaid()

    def plot(self, filename: str | os.PathLike[str] = "crewai_flow.html", show: bool = True) -> str:
        """Draw the steps in an HTML file, open it, and return its path.

        A name with no folder goes into a temporary one, as in CrewAI.
        """
        from crewai_py.flow.plot import plot, temporary_folder

        announce(self, events.FlowPlotEvent)
        if isinstance(filename, str) and Path(filename).name == filename:
            filename = f"{temporary_folder()}/{filename}"
        return str(plot(diagram_of(self._flow_class, self.conversational is True), filename, show))


def _given(*values: Any) -> dict[str, Any]:
    """Without those that are None, which a subclass's `kickoff_async` may not take."""
    named = zip(("input_files", "from_checkpoint", "restore_from_state_id"), values, strict=True)
    return {name: value for name, value in named if value is not None}
