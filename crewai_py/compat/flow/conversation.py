"""A conversational flow: each message is one kickoff, whose router picks the step that answers."""

from __future__ import annotations

import functools
import inspect
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from crewai_py._util.checks import expect_choice
from crewai_py._util.threads import fork_safe_lock, in_thread
from crewai_py.compat import events, streaming
from crewai_py.compat.errors import ConfigValueError, familiar_errors
from crewai_py.compat.flow.context import announce
from crewai_py.compat.flow.graph import Marks, first_steps, is_unconditional, reachable, steps_of
from crewai_py.compat.flow.messages import (
    AgentMessage,
    ConversationEvent,
    Message,
    append_message,
    get_conversation_messages,
    message_text,
    message_to_llm_dict,
    revive,
    set_state_field,
    take_message,
    text_of,
)
from crewai_py.compat.flow.models import ask_model, label_in
from crewai_py.compat.flow.pending import HumanFeedbackPending
from crewai_py.compat.flow.persistence import is_persisted, save_after
from crewai_py.compat.flow.state import OF_A_SESSION, copy_of, fields_of, id_of
from crewai_py.compat.models import declared_model
from crewai_py.compat.plain_data import plain_data
from crewai_py.errors import log_error
from crewai_py.flow.containers import is_model
from crewai_py.flow.graph import Mark, Trigger
from crewai_py.run.blocking import run_blocking
from crewai_py.run.step import LOGGER

C = TypeVar("C", bound=type)

_SYSTEM_PROMPT = "You are a helpful assistant. Answer the user's last message briefly and truly."
_ROUTER_PROMPT = """Routes:
{routes}

Pick the route for the user's current message. A question or a remark about what has been said \
already is for "converse". Reply with JSON alone: {{"{field}": "<route>"}}"""
_HISTORY_PROMPT = "Answer the user's last message only from what this conversation already holds."
BUILT_IN_STEPS = {
    "converse_turn": "converse",
    "end_conversation": "end",
    "answer_from_history_turn": "answer_from_history",
}
_starting_turn = fork_safe_lock()


@dataclass
class RouterConfig:
    prompt: str | None = None
    response_format: Any = None
    llm: Any = None
    routes: Sequence[str] | None = None
    """By default, every label that a step listens for."""
    route_descriptions: Mapping[str, str] | None = None
    """By default, the first line of that step's docstring."""
    default_intent: str | None = "converse"
    fallback_intent: str | None = "converse"
    intent_field: str = "intent"


@dataclass
class ConversationConfig:
    """As a decorator, it makes a flow's class conversational."""

    system_prompt: str | None = None
    llm: Any = None
    router: RouterConfig | None = None
    answer_from_history_prompt: str | None = None
    default_intents: Sequence[str] | None = None
    intent_llm: Any = None
    answer_from_history_llm: Any = None
    """For a message with no route, it judges whether the history answers it, and then does."""
    visible_agent_outputs: Sequence[str] | str | None = None
    defer_trace_finalization: bool = True
    """One `FlowStartedEvent` and one `FlowFinishedEvent` for all the turns."""
    trace_scope: str | None = None

    def __post_init__(self) -> None:
        if self.trace_scope:
            with familiar_errors():
                expect_choice(self.trace_scope, ("turn", "session"), "trace_scope=")
            self.defer_trace_finalization = self.trace_scope == "session"

    def __call__(self, flow: C) -> C:
        marked: Any = flow
        marked.conversational, marked.conversational_config = True, self
        return flow


@dataclass
class _Turn:
    message: str
    intents: Sequence[str] | None = None
    intent_llm: Any = None
    intent: str | None = None
    """What the message was classified as."""
    agent_results: list[Any] = field(default_factory=list)


class Conversational:
    """The part of `Flow` that takes turns. It does nothing unless `conversational` is set.

    Private names here and in `Flow` are mangled or start with `_flow`, so that a project's own
    `_run` or `_config` does not take their place.
    """

    conversational: ClassVar[bool] = False
    conversational_config: ClassVar[ConversationConfig | None] = None
    builtin_routes: Sequence[str] = ("converse", "end")
    internal_routes: Sequence[str] = ("answer_from_history",)
    """The router's model is not offered these."""
    builtin_route_descriptions: ClassVar[Mapping[str, str]] = {
        "converse": "Ordinary talk, and anything that the conversation so far can answer.",
        "end": "The user says goodbye, or that they are done.",
    }
    defer_trace_finalization: bool = False
    __turn: _Turn | None = None
    __is_session_open = False
    __session_id: str | None = None
    __first_state: Any = None

    if TYPE_CHECKING:
        state: Any
        _flow_outputs: Any
        _flow_class: Any
        _flow_method: Callable[[str], Any]
        _flow_kickoff: Callable[..., Any]
        _collapse_to_outcome: Callable[..., str]

    # Taking a turn

    def handle_turn(self, message: str, **options: Any) -> Any:
        """Answer it. It takes `session_id`, `intents`, `intent_llm` and `kickoff`'s own."""
        self.__expect_conversational("handle_turn")
        return run_blocking(self.__take_turn(message, **options))

    def stream_turn(self, message: str, **options: Any) -> Any:
        self.__expect_conversational("stream_turn")
        return streaming.StreamSession.of(functools.partial(self.__take_turn, message, **options))

    def chat(
        self,
        *,
        prompt: str = "\nYou: ",
        assistant_prefix: str = "\nAssistant: ",
        exit_commands: Sequence[str] = ("exit", "quit"),
        input_fn: Callable[[str], str] | None = None,
        output_fn: Callable[[str], None] = print,
        skip_empty: bool = True,
        defer_trace_finalization: bool = True,
        **options: Any,
    ) -> None:
        """Talk on the terminal until the person leaves."""
        self.__expect_conversational("chat")
        deferred = self.defer_trace_finalization
        self.defer_trace_finalization = deferred or defer_trace_finalization
        try:
            while True:
                try:
                    message = (input_fn or input)(prompt).strip()
                except (EOFError, KeyboardInterrupt):
                    return output_fn("")
                if message.lower() in map(str.lower, exit_commands):
                    return None
                if message or not skip_empty:
                    output_fn(assistant_prefix + text_of(self.handle_turn(message, **options)))
        finally:
            self.finalize_session_traces()
            self.defer_trace_finalization = deferred

    def finalize_session_traces(self, *, discard: bool = False) -> None:
        """Send the `FlowFinishedEvent` that the turns have put off."""
        was_open, self.__is_session_open = self.__is_session_open, False
        if was_open and not discard:
            result = self._flow_outputs[-1] if self._flow_outputs else None
            announce(self, events.FlowFinishedEvent, result=result, state=self.state)

    async def __take_turn(
        self,
        message: str,
        session_id: str | None = None,
        intents: Sequence[str] | None = None,
        intent_llm: Any = None,
        **options: Any,
    ) -> Any:
        with _starting_turn:
            if self.__turn:  # Both would write to one state, and so see each other's messages.
                raise ConfigValueError(
                    f"This {type(self).__name__} is still taking a turn. Wait for it or close its "
                    "stream, or make an instance for each session."
                )
            self.__switch_to(session_id)
            self.__turn = _Turn(message_text(message), intents, intent_llm)
        about = {"session_id": self.__session_id}
        try:
            announce(self, events.ConversationTurnStartedEvent, **about)
            result = await self._flow_kickoff({"id": about["session_id"]}, **options)
        except Exception as error:
            announce(self, events.ConversationTurnFailedEvent, **about, error=error)
            raise
        finally:
            self.__turn = None
        if not isinstance(result, HumanFeedbackPending):
            announce(self, events.ConversationTurnCompletedEvent, **about)
        return result

    def __switch_to(self, session_id: str | None) -> None:
        """One instance may serve several sessions in turn, and none sees what another has said.

        A new one starts from the state before the first turn. None is the session of `state`.
        """
        own, session_id = vars(self), session_id or id_of(self.state)
        sessions: dict[str, dict[str, Any]] = own.setdefault("_flow_sessions", {})
        if self.__session_id is None:
            self.__first_state = copy_of(self.state)
        elif session_id not in (self.__session_id, id_of(self.state)):
            sessions[self.__session_id] = {x: own.pop(x) for x in OF_A_SESSION if x in own}
            own.update(sessions.pop(session_id, {}) or {"state": copy_of(self.__first_state)})
            fields_of(self.state)["id"] = session_id
        self.__session_id = session_id

    def __expect_conversational(self, method: str) -> None:
        if self.conversational is not True:
            raise ConfigValueError(
                f"Flow.{method}() is only available on conversational flows. Set "
                f"`conversational = True` in {type(self).__name__}."
            )

    # What each kickoff calls

    def _flow_marks(self) -> Marks:
        marks = steps_of(self._flow_class)
        return with_conversation(marks) if self.conversational is True else marks

    async def _flow_begin_turn(self) -> None:
        if not (turn := self.__turn) or not turn.message.strip():
            return
        if not is_model(type(self.state)):
            revive(self.state)
        given = (turn.message, turn.intents, turn.intent_llm, self.__config)
        await in_thread(functools.partial(take_message, self, *given))

    def _flow_end_turn(self, result: Any, last_step: str) -> None:
        """A text that the last step returns is the reply, unless a step has added one."""
        turn, text = self.__turn, getattr(result, "raw", result)
        if not turn or any(result is each for each in turn.agent_results):
            return
        roles = [
            m["role"] for m in self.conversation_messages if m["role"] in ("user", "assistant")
        ]
        if turn.message.strip() and roles[-1:] == ["assistant"]:
            return
        if isinstance(text, str) and text not in (self.state.last_intent, *BUILT_IN_STEPS.values()):
            self.append_assistant_message(text)
            if last_step and is_persisted(self, last_step):
                save_after(self, last_step)

    def _flow_announce_start(self, inputs: Any) -> None:
        if not self.__is_session_open:
            announce(self, events.FlowStartedEvent, inputs=inputs)
        config = self.conversational is True and self.conversational_config
        self.__is_session_open = self.defer_trace_finalization or bool(
            config and config.defer_trace_finalization
        )

    def _flow_announce_finish(self, result: Any) -> None:
        if not self.__is_session_open:
            announce(self, events.FlowFinishedEvent, result=result, state=self.state)

    @property
    def __config(self) -> ConversationConfig:
        return self.conversational_config or ConversationConfig()

    # The built-in steps, which a subclass may override

    def conversation_start(self) -> Any:
        """Called before each turn is routed."""
        return self.state.current_user_message

    def route_conversation(self) -> str:
        if "conversation_start" not in steps_of(self._flow_class):
            self.conversation_start()
        state, context = self.state, self.build_router_context()
        previous = state.last_intent
        route = self.route_turn(context) or (self.__turn and self.__turn.intent)
        if not route:
            route = "answer_from_history" if self.can_answer_from_history(context) else "converse"
        state.last_intent = route
        announce(
            self,
            events.ConversationRouteSelectedEvent,
            session_id=id_of(state),
            route=route,
            user_message=state.current_user_message,
            message_index=len(state.messages) - 1 if state.messages else None,
            previous_intent=previous,
        )
        return route

    def route_turn(self, context: Mapping[str, Any]) -> str | None:
        """The label for this message, or None for "converse". By default a model picks it."""
        config = self.__config
        router = config.router or RouterConfig()
        routes = self.__routes(router)
        has_choice = routes.keys() - self.builtin_routes and not config.default_intents
        if not (config.router or (self.conversational_config and has_choice)):
            return None
        if (llm := router.llm or config.intent_llm or config.llm) is None:
            return router.default_intent
        listed = "\n".join(f"- {n}: {text}".rstrip(": ") for n, text in sorted(routes.items()))
        prompt = _ROUTER_PROMPT.format(routes=listed, field=router.intent_field)
        asked = json.dumps(plain_data({**context, "available_routes": sorted(routes)}))
        messages = [
            {"role": "system", "content": f"{router.prompt or ''}\n\n{prompt}".lstrip()},
            {"role": "user", "content": asked},
        ]
        try:
            reply = ask_model(llm, messages, router.response_format)
            route = label_in(reply, [*routes], router.intent_field)
        except Exception as error:
            log_error(LOGGER, "The router's model failed.", error, logging.WARNING)
            route = None
        return route or router.fallback_intent or router.default_intent

    def converse_turn(self) -> str:
        config = self.__config
        llm = config.llm or config.answer_from_history_llm
        llm = llm or (config.router.llm if config.router else config.intent_llm)
        return self.__reply(llm, self.__system_prompt(), self.conversation_messages)

    def can_answer_from_history(self, context: Mapping[str, Any]) -> bool:
        llm, messages = self.__config.answer_from_history_llm, self.conversation_messages
        if llm is None or len(messages) < 2:
            return False
        text, labels = context["current_user_message"], ("answer_from_history", "route_to_flow")
        return self.classify_intent(text, labels, llm=llm, context=messages) == labels[0]

    def answer_from_history_turn(self) -> str:
        config, messages = self.__config, self.build_agent_context("answer_from_history")
        prompt = config.answer_from_history_prompt or _HISTORY_PROMPT
        return self.__reply(config.answer_from_history_llm or config.llm, prompt, messages)

    def __reply(self, llm: Any, prompt: str | None, messages: list[Message]) -> str:
        if (llm := declared_model(llm)) is None:
            reply = "To answer that I need a model: pass ConversationConfig an llm=."
        else:
            system = [{"role": "system", "content": prompt}] if prompt else []
            reply = text_of(ask_model(streaming.streaming_model(llm), system + messages))
        self.append_assistant_message(reply)
        return reply

    def end_conversation(self) -> str:
        self.state.ended, reply = True, "Conversation ended."
        self.append_assistant_message(reply)
        return reply

    def build_router_context(self) -> dict[str, Any]:
        return {
            "system_prompt": self.__system_prompt(),
            "current_user_message": self.state.current_user_message,
            "message_history": self.conversation_messages,
            "events": [each.model_dump() for each in self.state.events],
            "last_intent": self.state.last_intent,
        }

    def __system_prompt(self) -> str | None:
        given = self.__config.system_prompt
        return _SYSTEM_PROMPT if given is None else given or None

    def __routes(self, router: RouterConfig) -> dict[str, str]:
        """The labels that a message can be routed to, with their descriptions."""
        marks, described = steps_of(self._flow_class), {}
        for name, mark in reversed(marks.items()):
            summary = inspect.cleandoc(self._flow_method(name).__doc__ or "").partition("\n")[0]
            for leaf in mark.trigger.leaves() if mark.trigger and not mark.routes else ():
                if leaf.name not in marks or leaf.name == name:
                    described[leaf.name] = summary
        heard = [label for label in described if label not in self.internal_routes]
        labels = [*(router.routes or heard), *self.builtin_routes]
        described |= {**self.builtin_route_descriptions, **(router.route_descriptions or {})}
        return {label: described.get(label, "") for label in labels}

    # The messages

    @property
    def conversation_messages(self) -> list[Message]:
        """As a model's `call` takes them."""
        return [message_to_llm_dict(each) for each in get_conversation_messages(self)]

    def build_agent_context(self, agent_name: str) -> list[Message]:
        """The messages, then that agent's private results."""
        thread = self.state.agent_threads.get(agent_name, ())
        own = [{"role": each.role, "content": text_of(each.content)} for each in thread]
        return self.conversation_messages + own

    def append_message(self, role: str, content: Any, **extra: Any) -> None:
        append_message(self, role, content, **extra)

    def append_assistant_message(self, content: str, *, metadata: Any = None) -> None:
        self.__add_message("assistant", content, **{"metadata": metadata} if metadata else {})

    def append_agent_result(
        self, agent_name: str, result: Any, *, visibility: str = "private", metadata: Any = None
    ) -> None:
        """A private result is kept for that agent and for the router, and is no reply."""
        content, shown = text_of(result), self.__config.visible_agent_outputs or ()
        if shown == "all" or agent_name in shown:
            visibility = "public"
        payload = {"content": content, **(metadata or {})}
        self.state.events.append(ConversationEvent("agent_result", payload, agent_name, visibility))
        thread = self.state.agent_threads.setdefault(agent_name, [])
        thread.append(AgentMessage(content=content, metadata=metadata or {}))
        if self.__turn:
            self.__turn.agent_results.append(result)
        if visibility == "public":
            self.append_assistant_message(content)

    def receive_user_message(
        self, text: str, *, outcomes: Sequence[str] | None = None, llm: Any = None
    ) -> str:
        """Add it to the messages. Returns which of `outcomes` it means, or else the text."""
        self.__add_message("user", text)
        set_state_field(self, "last_user_message", text)
        if self.conversational is True:
            set_state_field(self, "current_user_message", text)
        if not outcomes or llm is None:
            return text
        intent = self.classify_intent(text, outcomes, llm=llm, context=self.conversation_messages)
        set_state_field(self, "last_intent", intent)
        if self.__turn:
            self.__turn.intent = intent
        return intent

    def classify_intent(
        self, text: str, outcomes: Sequence[str], *, llm: Any, context: Any = None
    ) -> str:
        if context:
            earlier = "\n".join(f"{each.get('role')}: {each.get('content')}" for each in context)
            text = f"{earlier}\n\nThe message to label: {text}"
        return self._collapse_to_outcome(text, tuple(outcomes), llm)

    def __add_message(self, role: str, content: Any, **extra: Any) -> None:
        append_message(self, role, content, **extra)
        index = len(get_conversation_messages(self)) - 1
        about = {"role": role, "content": content, "message_index": index}
        announce(self, events.ConversationMessageAddedEvent, session_id=id_of(self.state), **about)


def with_conversation(marks: Marks) -> Marks:
    """The router runs after the flow's own first steps and all that they lead to."""
    first = [name for name in first_steps(marks) if is_unconditional(marks[name])]
    before = tuple(Trigger("text", name) for name in reachable(marks, first, by_labels=False))
    route = Mark(Trigger("and", parts=before) if before else None, not before, routes=True)
    answers = {name: Mark(Trigger("text", label)) for name, label in BUILT_IN_STEPS.items()}
    return {"route_conversation": route, **answers, **marks}
